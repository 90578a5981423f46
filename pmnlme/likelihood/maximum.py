"""A maximum of the likelihood, and the Newton steps that refine it or move it to another model."""

from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from pmnlme.likelihood.marginal import MarginalLikelihood, Point
from pmnlme.likelihood.modes import seek_modes
from pmnlme.likelihood.newton import Climb, Step, climb
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.likelihood.warm_start import forecast, warm_starts
from pmnlme.population.mixed_model import MixedModel
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array
from pmnlme.saem.exploration import Mirror

_FALL = 10.0  # a loss in log-likelihood which shows that a last, short step crossed a jump
_BEHIND, _HOPELESS = 0.3, 5.0  # by which a refit trails, to go without derivatives and lattices
FINE, ROUGH = 0.03, 0.15  # numerical errors of a reported and of a screened log-likelihood


@dataclass(frozen=True)
class Rival:
    """Another maximum: by how much it is lower, and its estimates, in the order of the labels."""

    deficit: float
    values: Array
    swapped: bool  # whether two rates have changed places


@dataclass(frozen=True, eq=False)
class Maximum:
    """A fitted structure.

    `point` holds the derivatives, from at most one short step before `theta`. `remaining` is
    the rise that may be left, and `error` the standard error of `loglik`: NaN if not measured.
    """

    marginal: MarginalLikelihood
    point: Point
    theta: Array
    rungs: Array
    integrals: Integrals
    error: float
    remaining: float
    steps: int
    rivals: tuple[Rival, ...] | None = None  # None until the subjects' modes have been sought
    slack: float = 0.05  # what may remain of a fit that has converged
    finished: bool = True  # by Newton's method

    @property
    def population(self) -> PopulationModel:
        """What was fitted."""
        return self.marginal.population

    @property
    def loglik(self) -> float:
        """The marginal log-likelihood."""
        return self.integrals.total

    @property
    def values(self) -> Array:
        """The estimates on the scales of `summary`, in the order of the structure's labels."""
        return self.population.natural_values(self.population.working_values(self.theta))

    @property
    def typical(self) -> Array:
        """The working values of the average subject."""
        return self.integrals.mean.mean(axis=0)

    @property
    def converged(self) -> bool:
        """Whether the maximum was reached, to within the numerical error."""
        return bool(
            np.isfinite(self.loglik) and self.remaining < np.fmax(self.slack, 2 * self.error)
        )

    @property
    def between_variance(self) -> Array:
        """Each parameter's variance between subjects, groups included; see `felt`."""
        return self.felt(np.diag(self.population.total_omega(self.point.theta)))

    def felt(self, variance: Array) -> Array:
        """These variances of the parameters, or at least ones that the data just feel."""
        near, width = self.point.approximation, self.marginal.scales.width
        return np.maximum(variance, np.minimum(0.05 / near.informed, width**2))

    def mixed_model(self) -> MixedModel:
        """The Gaussian approximation with the groups' effects, which is too large to keep."""
        population, point = self.population, self.point
        return MixedModel(
            point.approximation, population.nesting, population.factors(point.theta)[1:]
        )

    def polish(self, tolerance: float = FINE) -> "Maximum":
        """The same maximum to a tighter tolerance, on nodes fine enough for standard errors."""
        rungs = self.rungs.clip(min=1)
        point = self.marginal.at(self.theta, self.point.approximation, rungs, self.point.steps)
        if not point.objective > self.point.objective - _FALL:
            point = self.marginal.at(
                self.point.theta, self.point.approximation, rungs, self.point.steps
            )
        if self.rivals is None:
            point = with_all_modes(self.marginal, point, rungs, None)
        fine = _finish(self.marginal, point, rungs, tolerance, self.steps)
        return replace(fine, rivals=self.rivals or ())

    def measure(self, settled: bool) -> "Maximum":
        """SAEM's own estimates, with the log-likelihood and its derivatives on fine nodes."""
        marginal, rungs, count = self.marginal, self.rungs.clip(min=1), len(self.rungs)
        point = marginal.at(self.theta, self.point.approximation, rungs, self.point.steps)
        point = with_all_modes(marginal, point, rungs, None)
        integrals, size = point.integrals.copy(), max(1, count / 1000)
        error = integrals.refine(rungs, FINE * size)[0]
        remaining = Step(marginal, point).gain(1e-3)
        found = point.theta, rungs, integrals, error, remaining
        return Maximum(marginal, point, *found, 0, (), slack=0.5 * size * settled, finished=False)

    def refit(
        self, population: PopulationModel, bar: float = -np.inf, finish: bool = True
    ) -> "Maximum":
        """The maximum of another structure, warm-started from this one.

        A fit that falls well short of the log-likelihood `bar` is left on its coarse nodes.
        Without `finish` it is left at the warm start.
        """
        marginal, near = replace(self.marginal, population=population), self.point.approximation
        same = np.array_equal(population.varying, self.population.varying)
        rungs = self.rungs if same else np.zeros_like(self.rungs)
        starts = warm_starts(marginal, self.population, self.point)
        if population.levels:
            expected = forecast(marginal, self.marginal, self.point)
            if loser := _as_forecast(marginal, expected, rungs, bar):
                return loser
            starts = chain([expected.theta], starts)
        for theta in starts:
            point = marginal.at(theta, near, rungs, self.point.steps)
            if np.isfinite(point.objective):
                break
        if not finish:
            return Maximum(marginal, point, point.theta, rungs, point.integrals, np.nan, np.nan, 0)
        return _finish(marginal, point, rungs, ROUGH, 0, bar)


def _as_forecast(
    marginal: MarginalLikelihood, point: Point, rungs: Array, bar: float
) -> Maximum | None:
    """A model that falls short of `bar`, if quadrature bears its forecast out.

    That spares the derivatives, which cost far more than the value.
    """
    if not point.objective - marginal.log_prior(point.theta) < bar - _BEHIND or (
        (remaining := Step(marginal, point).gain(1e-4)) > ROUGH
    ):
        return None
    integrals, near = marginal.place(point.theta, point.approximation)
    integrals.evaluate(np.arange(len(rungs)), rungs)
    objective = integrals.total + marginal.log_prior(point.theta)
    if not abs(objective - point.objective) < ROUGH:
        return None
    point = replace(point, objective=objective, approximation=near, integrals=integrals.copy())
    error = integrals.refine(rungs, ROUGH)[0] if integrals.total > bar - _HOPELESS else np.nan
    return Maximum(marginal, point, point.theta, rungs, integrals, error, remaining, 0)


def _ascend(
    marginal: MarginalLikelihood,
    point: Point,
    rungs: Array,
    close: float,
    noise: float,
    length: float,
) -> tuple[MarginalLikelihood, Climb]:
    """Climb in short stages, between which any collapsing effect moves to the end of its block."""
    steps = 0
    for most in (4, 8, 20, 50):
        if np.isfinite(point.objective) and (other := marginal.pivoted(point)) is not marginal:
            omegas = (chol @ chol.T for chol in marginal.population.factors(point.theta))
            theta = other.population.pack(marginal.population.unpack(point.theta)[0], *omegas)
            marginal, point = other, other.at(theta, point.approximation, rungs, point.steps)
        top = climb(marginal, point, rungs, close, noise, most, length)
        point, steps = top.point, steps + top.steps
        if not np.isfinite(point.objective) or (
            top.steps < most and marginal.pivoted(point) is marginal
        ):
            break
    return marginal, replace(top, steps=steps)


def _finish(
    marginal: MarginalLikelihood,
    point: Point,
    rungs: Array,
    tolerance: float,
    steps: int,
    bar: float = -np.inf,
) -> Maximum:
    """Climb, measure the numerical error, and climb again if the nodes were too coarse."""
    count = len(rungs)
    fine = tolerance <= FINE
    length = 0.01 if fine else np.inf
    tolerance *= max(1, count / 1000)
    # With many subjects the surface is so nearly quadratic that the last step can be long.
    close, noise = min(tolerance * max(0.2, count / 30), 1.0), tolerance
    if marginal.population.levels:  # whose Hessian is only roughly right
        close = min(close, tolerance)
    for attempt in range(4):
        marginal, top = _ascend(marginal, point, rungs, close, noise, length)
        point, theta, steps, remaining = top.point, top.theta, steps + top.steps, top.remaining
        if not np.isfinite(point.objective) or point.integrals.total < bar - _HOPELESS:
            return Maximum(
                marginal, point, point.theta, rungs, point.integrals, np.nan, remaining, steps
            )
        integrals = marginal.place(theta, point.approximation)[0]
        if not rungs.all():
            integrals.evaluate(np.flatnonzero(rungs == 0), rungs)
        achieved = integrals.total + marginal.log_prior(theta) - point.objective
        if remaining < close:
            # Gauss-Hermite nodes show whether the last step kept its promise. Lattices are too
            # noisy for that, and Newton's method is trusted to square what is left.
            left = remaining**2 / 50 if rungs.any() else 2 * abs(achieved - remaining)
            remaining = min(remaining, left)
        error, missed = integrals.refine(rungs, tolerance)
        if (
            not integrals.total + marginal.log_prior(theta) > point.objective - 3 * noise - 1
            and theta is not point.theta
        ):
            theta, integrals, remaining = point.theta, point.integrals, top.remaining
            error, missed = integrals.refine(rungs, tolerance)

        # The estimates feel the nodes' errors only through a mean over the subjects.
        own = missed[rungs, np.arange(count)]
        if 30 * (own**2).mean() + 0.5 * count * own.mean() ** 2 > tolerance:
            enough = np.abs(missed) <= np.sqrt(tolerance / max(30, count / 2))
            needed = np.argmax(enough, axis=0).clip(min=rungs)
        else:
            needed = rungs
        # Across a jump the derivatives are far noisier than the value, and can fake a slope.
        if fine and attempt < 2 and (remaining > tolerance or Step(marginal, point).saddle):
            needed = np.maximum(needed, rungs + 2).clip(max=integrals.top)
        if (needed == rungs).all() and (remaining < tolerance or top.remaining > close):
            break
        noise = tolerance + 2 * np.sqrt(np.nansum(missed[needed, np.arange(count)] ** 2))
        point = marginal.differentiate(
            theta,
            integrals.copy(),
            marginal.place(theta, point.approximation)[1],
            needed,
            point.steps,
        )
        rungs, close = needed, tolerance / 2
    return Maximum(marginal, top.point, theta, rungs, integrals, error, remaining, steps)


def with_all_modes(
    marginal: MarginalLikelihood, point: Point, rungs: Array, mirror: Mirror | None
) -> Point:
    """The point again, if its nodes missed a mode of some subject."""
    if not np.isfinite(point.objective) or (nodes := seek_modes(point.integrals, mirror)) is None:
        return point
    integrals = point.integrals.copy()
    integrals.nodes = nodes
    other = marginal.differentiate(point.theta, integrals, point.approximation, rungs, point.steps)
    return other if other.objective > point.objective - 1 else point
