"""The gains of the stochastic approximation, and when to stop."""

from bisect import bisect
from dataclasses import dataclass, field

import numpy as np

from pmnlme.runtime.arrays import Array


@dataclass
class Schedule:
    """The gain stays at 1 while the steps keep their direction, and falls each time that they turn.

    That is Kesten's (1958) rule. The run has converged when no iterate of the latest window lies
    more than `tolerance` from the last, measured as a log-likelihood by the information. Its gains
    add up to `window`, which is how many full steps a drift has to show itself.
    """

    tolerance: float
    window: float = 3.0
    least: int = 4
    most: int = 1500
    burn_in: int = 0  # the iterations with gain 1
    _turns: int = 0
    _clock: list[float] = field(default_factory=lambda: [0.0])  # the running sum of the gains
    _steps: list[Array] = field(default_factory=list)

    @property
    def gain(self) -> float:
        """The weight of the next draws."""
        return (1 + self._turns) ** -0.8

    def has_converged(self, step: Array, information: Array) -> bool:
        """Take note of a step, and say whether the run may stop."""
        steps, clock, pushed = self._steps, self._clock, information.dot(step)
        clock.append(clock[-1] + self.gain)
        self.burn_in += not self._turns
        self._turns += len(steps) >= self.least and bool(pushed.dot(steps[-1]) < 0)
        steps.append(step)
        count = max(self.least, len(clock) - bisect(clock, clock[-1] - self.window))
        if count > len(steps) or pushed.dot(step) > 2 * self.tolerance:
            return False
        back = np.array(steps[: -count - 1 : -1]).cumsum(axis=0)
        return max(np.vecdot(back.dot(information), back).tolist()) < 2 * self.tolerance
