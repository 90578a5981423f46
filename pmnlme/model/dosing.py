"""The dosing history as a curve sees it."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmnlme.data.doses import Schedule
from pmnlme.model.superposition import Superpose

# Rates closer than this, relatively, are pushed apart. It costs about 1e-9 in accuracy.
_CLOSEST = 5e-5


class UnsupportedError(ValueError):
    """The curve and the data ask for something that cannot be done; the message says what."""


@dataclass
class Doses:
    """The ``doses`` argument of a curve.

    Its methods add up boluses, infusions, repeats and steady states for linear kinetics. Their
    arguments are numbers or elementwise PyTensor expressions. The data may dose only the
    compartments that the curve asks about.
    """

    inputs: dict[str, TensorVariable]
    like: TensorVariable
    schedule: Schedule
    varying: frozenset[str]  # the curve's data columns that change within a subject
    used: set[int] = field(default_factory=set)
    observed: int | None = None

    def remaining(
        self, rate: Any, *, compartment: int = 1, lag: Any = 0.0, bioavailability: Any = 1.0
    ) -> Any:
        """The amount left of the doses into `compartment`, if it is lost at `rate`.

        For boluses this is ``sum(bioavailability * amount * exp(-rate * (time - given - lag)))``.
        """
        self.used.add(compartment)
        if compartment not in self.schedule.compartments:
            return np.float64(0)
        rate, lag, bioavailability = (
            pt.atleast_2d(pt.cast(x, "float64")) for x in (rate, lag, bioavailability)
        )
        if any(rate.type.broadcastable):
            rate = pt.second(self.like, rate)
        history = [self.inputs[name] for name in ("time", "first", "last", "doses")]
        return Superpose(int(compartment))(rate, lag, bioavailability, *history)

    def absorbed(self, ka: Any, rate: Any, **route: Any) -> Any:
        """The amount that has left the dosed compartment at `ka` and is not yet lost at `rate`.

        This is ``ka / (ka - rate) * (remaining(rate) - remaining(ka))``, which stays finite and
        smooth where the rates meet. `route` takes the keywords of `remaining`.
        """
        middle, half = (ka + rate) / 2, (ka - rate) / 2
        least = _CLOSEST * pt.abs(middle)
        close = pt.abs(half) < least
        fast, slow = pt.where(close, middle + least, ka), pt.where(close, middle - least, rate)
        return ka / (fast - slow) * (self.remaining(slow, **route) - self.remaining(fast, **route))

    def measured_in(self, compartment: int) -> None:
        """Declare the curve's compartment, so that observations of others are refused."""
        self.observed = compartment
