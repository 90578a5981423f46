"""The gains of the stochastic approximation, and when to stop."""

from dataclasses import dataclass

import numpy as np

from pmnlme.runtime.arrays import Array


@dataclass(frozen=True)
class Schedule:
    """Gain 1 until the iterates stop drifting, then ``k ** (-2/3)`` while they settle."""

    window: int = 15
    least_burn_in: int = 60
    most_burn_in: int = 450
    smoothing: int = 24
    cooling: float = 0.9  # the least share of a variance that one burn-in iteration keeps
    newton_every: int = 3

    def gain(self, iteration: int, burn_in: int | None) -> float:
        """The weight of this iteration's draws."""
        return 1.0 if burn_in is None else float(iteration - burn_in + 2) ** (-2 / 3)

    def stationary(self, iterates: list[Array], error: Array) -> bool:
        """Whether the last two windows agree, to within their noise and the standard errors."""
        if len(iterates) < self.least_burn_in or len(iterates) % self.window:
            return False
        recent = np.array(iterates[-2 * self.window :])
        drift = recent[self.window :].mean(axis=0) - recent[: self.window].mean(axis=0)
        noise = np.diff(recent, axis=0).std(axis=0)
        return bool((np.abs(drift) < error + 3 * noise).all())
