"""The objective of one population model, with its gradient and Hessian."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmnlme.likelihood.louis import Louis
from pmnlme.likelihood.propagation import Coupling, derivatives
from pmnlme.likelihood.quadrature import Derivatives, Integrals
from pmnlme.model.evaluator import Density
from pmnlme.model.log_prior import Bounds, LogPrior
from pmnlme.population.approximation import GaussianApproximation, Modes, of
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.priors import Priors
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array

_WEAK = 0.05  # the share of an effect's variance that the data explain, below which it is weak
_FADING = 0.5  # the same, below which it should not lead a block
_SETTLED = 0.003  # the `Coupling.mismatch` at which the subjects are not integrated again
_MOST_SWEEPS = 6


@dataclass(frozen=True)
class Point:
    """The objective and its derivatives at `theta`, which `PopulationModel.unpack` reads."""

    theta: Array
    objective: float
    bounds: Bounds | None
    gradient: Array
    hessian: Array
    logged: Array  # which entries of theta are standard deviations that are well informed
    approximation: GaussianApproximation
    steps: Array
    integrals: Integrals


@dataclass(frozen=True)
class MarginalLikelihood:
    """The marginal log-likelihood plus the user's priors, as a function of the parameters.

    `shifts` are the random numbers of the lattice rules, common to every model of a search. With
    levels, the subjects are integrated until their cavities settle, or else `sweeps` times.
    """

    population: PopulationModel
    density: Density
    scales: Scales
    shifts: Array
    priors: Priors
    sweeps: int | None = None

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
        if self.population.levels:
            coupling = Coupling.at(self.population, theta, near)
            return self._against(coupling), coupling.mixed.near
        coef, chol = self.population.unpack(theta)
        moved = near.moved(self.population.mean(coef), chol @ chol.T)
        return self._integrals(moved, chol), moved

    def _integrals(self, near: GaussianApproximation, chol: Array, between: float = 0) -> Integrals:
        nodes, params = near.conditional(chol), list(self.population.params.values())
        return Integrals(self.density, self.shifts, near.mean, chol, nodes, params, between)

    def _against(self, coupling: Coupling) -> Integrals:
        mixed, cavities, chol = coupling
        return self._integrals(cavities, chol, mixed.loglik - mixed.near.rise(cavities))

    def pivoted(self, point: Point) -> "MarginalLikelihood":
        """This objective, or one that factorises each covariance with its collapsing effects last.

        A zero pivot leaves the entries below it undetermined, and Newton's method then crawls.
        """
        population, found, orders = self.population, point.integrals, []
        for term, chol in zip(
            population.random_terms, population.factors(point.theta), strict=True
        ):
            random = term.random
            leads = np.bincount(term.entries[1], minlength=len(random)) > 1
            felt = np.diag(chol[random]) ** 2 * point.approximation.informed[random]
            if (felt * term.scale > _FADING)[leads].all():
                orders.append(term.order)
                continue
            # In units of its conditional spread, a well-informed effect is large.
            roots = found.chol[..., random, :] @ found.heaviest[1]
            scaled = chol[random] / np.sqrt((roots**2).sum(axis=2).mean(axis=0))[:, None]
            orders.append(_largest_first(scaled @ scaled.T))
        if all(x is term.order for x, term in zip(orders, population.random_terms, strict=True)):
            return self
        other = population.reordered(orders)
        same = other.theta_labels == population.theta_labels
        return self if same else replace(self, population=other)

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
        theta = population.normalised(theta)
        if population.levels:
            return self._propagate(theta, integrals, moved, rungs, steps)
        point, size = self._subjects(integrals, moved, rungs, steps), len(population.names)
        score, second, near = point.gradient, point.hessian, point.approximation
        by_coef, information = population.contract(near.gradient, near.weight)
        cross = np.einsum("np,npa->pa", population.design, second[:, population.owner, size:])
        hessian = np.block([[-information, cross], [cross.T, second[:, size:, size:].sum(axis=0)]])
        gradient = np.concatenate([by_coef, score[:, size:].sum(axis=0)])
        found = self.with_priors(point, theta, integrals.total, gradient, hessian)
        found.logged[population.pivots] = point.logged
        return found

    def _subjects(
        self, integrals: Integrals, near: GaussianApproximation, rungs: Array, steps: Array
    ) -> Point:
        """Integrate the subjects. The point has each one's derivatives, and no theta yet."""
        population, chol, nodes = self.population, integrals.chol, integrals.nodes
        (count, size), random, informed = near.mean.shape, population.varying, near.informed
        pivots = np.einsum("...jj->...j", chol[..., random, :]) ** 2
        centred = (np.median(pivots, axis=0) if pivots.ndim > 1 else pivots) * informed[
            random
        ] > _WEAK
        # With levels the variances get their derivatives from the mixed model.
        entries = (random[:0],) * 2 if population.levels else population.entries
        pattern = np.any([term.pattern for term in population.random_terms], axis=0)
        louis, local = (
            Louis(chol, random, entries, pattern, centred, self.scales),
            size + len(entries[0]),
        )
        shapes = [
            (len(nodes.owner), *rest) for rest in ([local], [local, local], louis.moving.shape)
        ]
        found = Derivatives(louis, steps, *map(np.empty, shapes))
        integrals.evaluate(np.arange(count), rungs, found)

        def approximate(at: Array, score: Array, second: Array) -> GaussianApproximation:
            given = near.mean[at], of(near.omega, at)
            return GaussianApproximation(*given, score[:, :size], -second[:, :size, :size])

        score, second = nodes.mix(found.score, found.hessian)
        approximation = approximate(np.arange(count), score, second)
        if len(nodes.owner) > count:
            each = approximate(nodes.owner, found.score, found.hessian)
            modes = Modes(nodes.owner, nodes.log_share.copy(), each)
            approximation = replace(approximation, modes=modes)
        informed[louis.moving] = np.abs(found.curvature).mean(axis=0)
        steps = self.scales.steps(np.nan_to_num(informed))
        return Point(
            score[:0], -np.inf, None, score, second, centred, approximation, steps, integrals
        )

    def _propagate(
        self,
        theta: Array,
        integrals: Integrals,
        moved: GaussianApproximation,
        rungs: Array,
        steps: Array,
    ) -> Point:
        """Integrate the subjects against their cavities, and solve the mixed model, in turn."""
        left = self.sweeps or _MOST_SWEEPS
        while True:
            cavities = moved.moved(integrals.mean, integrals.chol @ integrals.chol.mT)
            point, left = self._subjects(integrals, cavities, rungs, steps), left - 1
            if not (np.isfinite(integrals.total) and np.isfinite(point.hessian).all()):
                unknown = np.zeros((len(theta),) * 2)
                lost = replace(point, approximation=moved)
                return self.with_priors(lost, theta, -np.inf, unknown[0], unknown)
            coupling = Coupling.at(self.population, theta, point.approximation)
            moved, settled = coupling.mixed.near, coupling.mismatch(point.approximation) < _SETTLED
            if not left or (settled and not self.sweeps):
                integrals.between = coupling.between(integrals.mean, integrals.chol)
                found = derivatives(self.population, theta, coupling.mixed)
                point = replace(point, approximation=moved)
                return self.with_priors(point, theta, integrals.total, *found)
            integrals = self._against(coupling)
            del coupling  # a large kinship leaves no room for two

    def with_priors(
        self, like: Point, theta: Array, loglik: float, gradient: Array, hessian: Array
    ) -> Point:
        """The point with the integrals of `like`, from the log-likelihood and its derivatives."""
        population, logged = self.population, np.zeros(len(theta), dtype=bool)
        # A standard deviation is well informed if it is more than two of its errors from zero.
        logged[population.pivots] = (-np.diag(hessian) * theta**2)[population.pivots] > 4
        objective, bounds = loglik + self.log_prior(theta), None
        if self.log_prior.active:
            first, second, bounds = self.log_prior.expand(theta)
            gradient, hessian = gradient + first, hessian + second
        gradient, hessian = population.restrain(theta, gradient, hessian)
        if not (np.isfinite(hessian).all() and objective < np.inf):
            objective = -np.inf
        own = like.approximation, like.steps, like.integrals
        return Point(theta, objective, bounds, gradient, hessian, logged, *own)


def _largest_first(covariance: Array) -> Array:
    """The order of a pivoted Cholesky factorisation."""
    left, order = covariance, list[int]()
    for _ in covariance:
        variances = np.diag(left).copy()
        variances[order] = -np.inf
        order.append(at := int(variances.argmax()))
        left = left - np.outer(left[at], left[at]) / (abs(left[at, at]) + 1e-300)
    return np.array(order)
