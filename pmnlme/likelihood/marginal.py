"""The objective of one population model, with its gradient and Hessian."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmnlme.likelihood.louis import Louis
from pmnlme.likelihood.quadrature import Derivatives, Integrals
from pmnlme.model.evaluator import Density
from pmnlme.model.log_prior import Bounds, LogPrior
from pmnlme.population.approximation import GaussianApproximation, Modes
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.priors import Priors
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array

_WEAK = 0.05  # the share of an effect's variance that the data explain, below which it is weak
_FADING = 0.5  # the same, below which it should not lead a block


@dataclass(frozen=True)
class Point:
    """The objective and its derivatives at `theta`, which `PopulationModel.unpack` reads."""

    theta: Array
    objective: float
    bounds: Bounds | None
    gradient: Array
    hessian: Array
    centred: Array  # which random effects are well informed
    approximation: GaussianApproximation
    steps: Array
    integrals: Integrals


@dataclass(frozen=True)
class MarginalLikelihood:
    """The marginal log-likelihood plus the user's priors, as a function of the parameters.

    `shifts` are the random numbers of the lattice rules, common to every model of a search.
    """

    population: PopulationModel
    density: Density
    scales: Scales
    shifts: Array
    priors: Priors

    @cached_property
    def log_prior(self) -> LogPrior:
        """The priors' part of the objective."""
        return LogPrior(self.priors, self.population, self.scales.width)

    @cached_property
    def directions(self) -> tuple[Array, Array]:
        """Moves of theta (columns) that follow any ridge, and how many of each make one width."""
        return self.population.theta_directions(self.scales)

    def flat(self, point: Point) -> Array:
        """Which parameters the likelihood has no curvature in, as with a common change point."""
        return point.approximation.informed * self.scales.width**2 < 1e-3

    def place(
        self, theta: Array, near: GaussianApproximation
    ) -> tuple[Integrals, GaussianApproximation]:
        """Nodes for `theta`, put where the approximation expects the conditional distributions."""
        coef, chol = self.population.unpack(theta)
        moved = near.moved(self.population.mean(coef), chol @ chol.T)
        nodes, params = moved.conditional(chol), list(self.population.params.values())
        return Integrals(self.density, self.shifts, moved.mean, chol, nodes, params), moved

    def pivoted(self, point: Point) -> "MarginalLikelihood":
        """This objective, or one that factorises Omega with its collapsing effects last.

        A zero pivot leaves the entries below it undetermined, and Newton's method then crawls.
        """
        population, near = self.population, point.approximation
        random, chol = population.random, point.integrals.chol
        leads = np.bincount(population.entries[1], minlength=len(random)) > 1
        if (np.diag(chol[random]) ** 2 * near.informed[random] > _FADING)[leads].all():
            return self
        # In units of its conditional spread, a well-informed effect is large.
        spread = np.sqrt(
            ((chol[random] @ point.integrals.heaviest[1]) ** 2).sum(axis=2).mean(axis=0)
        )
        left, order = near.omega[np.ix_(random, random)] / spread[:, None] / spread, list[int]()
        for _ in population.random:
            order.append(
                int(
                    np.argmax(
                        np.where(np.isin(np.arange(len(left)), order), -np.inf, np.diag(left))
                    )
                )
            )
            left = left - np.outer(left[order[-1]], left[order[-1]]) / (
                abs(left[order[-1], order[-1]]) + 1e-300
            )
        other = population.reordered(np.array(order))
        return (
            self
            if np.array_equal(other.entries, population.entries)
            else replace(self, population=other)
        )

    def at(self, theta: Array, near: GaussianApproximation, rungs: Array, steps: Array) -> Point:
        """Evaluate and differentiate."""
        return self.differentiate(theta, *self.place(theta, near), rungs, steps)

    def differentiate(
        self,
        theta: Array,
        integrals: Integrals,
        moved: GaussianApproximation,
        rungs: Array,
        steps: Array,
    ) -> Point:
        """The same on nodes that are already placed."""
        population = self.population
        theta = np.append(theta[: len(population.owner)], integrals.chol[population.entries])
        (count, size), random = moved.mean.shape, population.random
        informed = moved.informed
        centred = np.diag(integrals.chol[random]) ** 2 * informed[random] > _WEAK
        louis = Louis(population, integrals.chol, centred, self.scales)
        local = size + len(population.entries[0])
        nodes = integrals.nodes
        shapes = [
            (len(nodes.owner), *rest) for rest in ([local], [local, local], louis.moving.shape)
        ]
        derivatives = Derivatives(louis, steps, *map(np.empty, shapes))
        integrals.evaluate(np.arange(count), rungs, derivatives)

        def approximate(mean: Array, score: Array, second: Array) -> GaussianApproximation:
            return GaussianApproximation(
                mean, moved.omega, score[:, :size], -second[:, :size, :size]
            )

        score, second = nodes.mix(derivatives.score, derivatives.hessian)
        approximation = approximate(moved.mean, score, second)
        if len(nodes.owner) > count:
            each = approximate(moved.mean[nodes.owner], derivatives.score, derivatives.hessian)
            approximation = replace(
                approximation, modes=Modes(nodes.owner, nodes.log_share.copy(), each)
            )
        by_coef, information = population.contract(approximation.gradient, approximation.weight)
        cross = np.einsum("np,npa->pa", population.design, second[:, population.owner, size:])
        hessian = np.block([[-information, cross], [cross.T, second[:, size:, size:].sum(axis=0)]])
        gradient = np.concatenate([by_coef, score[:, size:].sum(axis=0)])

        curvature = informed
        curvature[louis.moving] = np.abs(derivatives.curvature).mean(axis=0)
        objective, bounds = float(integrals.loglik.sum()) + self.log_prior(theta), None
        if self.log_prior.active:
            first, second, bounds = self.log_prior.expand(theta)
            gradient, hessian = gradient + first, hessian + second
        gradient, hessian = population.restrain(theta, gradient, hessian)
        if not np.isfinite(hessian).all():
            objective = -np.inf
        steps = self.scales.steps(np.nan_to_num(curvature))
        return Point(
            theta, objective, bounds, gradient, hessian, centred, approximation, steps, integrals
        )
