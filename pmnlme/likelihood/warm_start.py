"""Where the Newton steps begin when a fit is moved to another population model."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from pmnlme.likelihood.marginal import MarginalLikelihood, Point
from pmnlme.likelihood.newton import climb
from pmnlme.likelihood.propagation import derivatives
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.mixed_model import MixedModel
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array


def warm_starts(
    marginal: MarginalLikelihood, old: PopulationModel, point: Point
) -> Iterator[Array]:
    """Thetas near `point`. Without levels, the first nearly maximises its approximation."""
    population, near, scales = marginal.population, point.approximation, marginal.scales
    if not population.levels:
        yield from (near.warm_start(population, scales, rounds) for rounds in (3, 0))
        return
    omegas = zip(population.random_terms, _shared_out(population, old, point.theta), strict=True)
    floored = [near.within_reach(term, omega, scales) for term, omega in omegas]
    yield population.pack(population.project(near.mean), *floored)


def forecast(marginal: MarginalLikelihood, old: MarginalLikelihood, point: Point) -> Point:
    """The maximum of `marginal` as the Gaussian factors at a point of `old` predict it.

    It needs no quadrature. The parameters that have no random effect are held, as the factors
    describe them only nearby, but the gradient and the Hessian include them.
    """
    population, rungs = marginal.population, np.zeros(0)
    origin = replace(point, approximation=point.approximation.concave(population.varying))

    def gaussian(of: MarginalLikelihood, held: bool) -> _Gaussian:
        fields = of.population, of.density, of.scales, of.shifts, of.priors
        return _Gaussian(*fields, origin=origin, held=held)

    given = origin.approximation, rungs, point.steps
    climbing = gaussian(marginal, True)
    start = climbing.at(next(warm_starts(marginal, old.population, point)), *given)
    top = gaussian(marginal, False).at(climb(climbing, start, rungs, 0.02, 1e-6, 40).theta, *given)
    rise = top.objective - gaussian(old, False).at(point.theta, *given).objective
    return replace(top, objective=point.objective + rise)


def _shared_out(population: PopulationModel, old: PopulationModel, theta: Array) -> list[Array]:
    """Each term's covariance: as it was, but that new levels get equal shares of the total."""
    known = {
        x.name: chol @ chol.T for x, chol in zip(old.random_terms, old.factors(theta), strict=True)
    }
    terms, total = population.random_terms, old.total_omega(theta)
    has = np.array([np.diag(term.pattern) for term in terms])
    share = 1 / has.sum(axis=0).clip(min=1)
    new = has[[term.name not in known for term in terms]].sum(axis=0)
    kept, given = (np.sqrt(np.outer(x, x)) for x in (np.abs(1 - new * share), share))
    return [known[x.name] * kept if x.name in known else total * given / x.scale for x in terms]


@dataclass(frozen=True, kw_only=True)
class _Gaussian(MarginalLikelihood):
    """The likelihood of the Gaussian factors at `origin`, up to a constant."""

    origin: Point
    held: bool  # whether the parameters that have no random effect are

    def at(self, theta: Array, near: GaussianApproximation, rungs: Array, steps: Array) -> Point:
        """See `MarginalLikelihood`; only `theta` is read."""
        population, near = self.population, self.origin.approximation
        own, *factors = population.factors(theta := population.normalised(theta))
        moved = near.moved(population.mean(population.unpack(theta)[0]), own @ own.T)
        try:
            mixed = MixedModel(moved, population.nesting, factors)
        except np.linalg.LinAlgError:
            return replace(self.origin, theta=theta, objective=-np.inf)
        loglik = near.rise(moved) + mixed.loglik
        point = self.with_priors(self.origin, theta, loglik, *derivatives(population, theta, mixed))
        free = np.isin(population.acts_on, population.varying) | (not self.held)
        hessian = point.hessian * np.outer(free, free) - np.diag(
            np.abs(np.diag(point.hessian)) * ~free
        )
        return replace(point, gradient=point.gradient * free, hessian=hessian)
