"""The deterministic finish: damped Newton steps on the marginal likelihood."""

from dataclasses import dataclass, replace

import numpy as np

from pmnlme.likelihood.marginal import MarginalLikelihood, Point
from pmnlme.runtime.arrays import Array

_LEAST_DAMPING = 1e-7
_MOST_ESCAPES = 8


class Step:
    """The quadratic model at a point, in coordinates where it is nearly right.

    Well-informed standard deviations move on the log scale. Weak ones move on their own scale,
    where zero is an ordinary point that one step can reach.
    """

    def __init__(self, marginal: MarginalLikelihood, point: Point) -> None:
        (self._moves, width), self._theta = marginal.directions, point.theta
        self._logged = point.logged
        moves = self._moves * np.where(self._logged, point.theta, 1.0)
        gradient = point.gradient @ moves
        information = -moves.T @ point.hessian @ moves - np.diag(gradient * self._logged)

        self._reach = np.where(self._logged, 1.0, width)
        self._scale = np.sqrt(np.abs(np.diag(information)) + 1e-3 / self._reach**2)
        self._eigenvalues, self._axes = np.linalg.eigh(
            information / self._scale[:, None] / self._scale
        )
        self._slope = self._axes.T @ (gradient / self._scale)
        self._bounds = point.bounds and replace(
            point.bounds, normals=point.bounds.normals @ moves / self._scale @ self._axes
        )

    def _solve(self, slope: Array, damping: float) -> Array:
        """The best step along the eigenvectors that stays within the priors' supports."""
        curvature = np.abs(self._eigenvalues) + damping
        if self._bounds is None:
            return slope / curvature
        return self._bounds.nearest(slope / curvature, np.diag(curvature))

    @property
    def saddle(self) -> bool:
        """Whether the likelihood curves upward in some direction."""
        return bool((self._eigenvalues < -1e-2).any())

    def gain(self, damping: float) -> float:
        """The rise in the objective that the model promises."""
        return float(
            self._solve(self._slope, damping) ** 2 @ (np.abs(self._eigenvalues) + damping) / 2
        )

    @property
    def length(self) -> float:
        """The full step's largest move, as a share of the longest allowed."""
        step = self._axes @ self._solve(self._slope, 1e-4) / self._scale
        return float(np.abs(step / self._reach).max(initial=0))

    def target(self, damping: float, escape: bool = False) -> Array:
        """The next parameters. With `escape`, also move off a saddle that has no slope."""
        slope = self._slope
        if escape:
            push = np.copysign(np.abs(slope) + 0.3 * np.sqrt(np.abs(self._eigenvalues)), slope)
            slope = np.where(self._eigenvalues < -1e-2, push, slope)
        while True:
            step = self._axes @ self._solve(slope, damping) / self._scale
            excess = np.abs(step / self._reach).max(initial=0)
            if excess < 2 or damping > 0.01:
                break
            damping *= 4
        # A flat parameter that wants a long step must not hold the others back.
        alone = np.abs(step) * self._scale < 1
        step = np.where(alone, step.clip(-self._reach, self._reach), step)
        step /= max(1.0, np.abs(step / self._reach).max(initial=0))
        step = np.where(self._logged, self._theta * np.expm1(step * self._logged), step)
        return self._theta + self._moves @ step


@dataclass(frozen=True)
class Climb:
    """The best point evaluated, the next step from it, and what that step should still gain."""

    point: Point
    theta: Array
    remaining: float
    steps: int


def climb(
    marginal: MarginalLikelihood,
    point: Point,
    rungs: Array,
    tolerance: float,
    noise: float,
    most: int = 80,
    length: float = np.inf,
    bar: float = -np.inf,
) -> Climb:
    """Step until less than `tolerance` is left to gain, or `noise` hides any further rise.

    The step that is left must also be under `length`, so that the last Hessian is the maximum's.
    A climb that has no prospect of reaching `bar` is given up.
    """
    if not np.isfinite(point.objective):
        return Climb(point, point.theta, np.inf, 0)
    damping, escapes, idle, highest, taken = _LEAST_DAMPING, 0, 0, point.objective, 0
    step = Step(marginal, point)
    while taken < most:
        gain = step.gain(_LEAST_DAMPING)
        flat = gain < tolerance and (step.length < length or gain < 2e-3)
        if flat and (not step.saddle or escapes == _MOST_ESCAPES):
            return Climb(point, step.target(1e-4), gain, taken)
        if point.objective + 3 * gain < bar:
            return Climb(point, point.theta, gain, taken)
        if idle >= 3 and not flat:
            # On a ridge, noise in the slope promises gains that are not there.
            return Climb(point, point.theta, step.gain(1e-3), taken)
        escapes, taken = escapes + flat, taken + 1
        trial = marginal.at(step.target(damping, flat), point.approximation, rungs, point.steps)
        onward = Step(marginal, trial) if trial.objective > highest - noise - 2 else None
        # On rough integrands the slope is a surer guide than the value.
        flatter = onward is not None and gain < 2 and onward.gain(_LEAST_DAMPING) < gain / 2
        if onward is not None and (flatter or trial.objective > highest - noise):
            idle += not flatter and trial.objective < highest + min(tolerance, noise) / 4
            point, step, damping = trial, onward, max(damping / 10, _LEAST_DAMPING)
            highest = trial.objective if flatter else max(highest, trial.objective)
        else:
            idle += step.gain(damping) < 10 * noise
            damping = max(damping * 10, 0.01 if step.gain(0.01) < 0.8 * gain else 1.0)
            escapes = _MOST_ESCAPES if flat else escapes
    return Climb(point, point.theta, step.gain(_LEAST_DAMPING), taken)
