"""Times to events, whose hazard is the curve."""

from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import xlogy

from pmnlme.data.records import Records
from pmnlme.observations.at_risk import AT_RISK
from pmnlme.observations.residual import ObservationModel, Values
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import check_switches

CUMULATIVE = "cumulative hazard"  # among the values: the integral over each row's time at risk


def hazard_mass(weight: Any, hazard: Any) -> Any:
    """A node's part of the integral of the hazard. A negative hazard is impossible."""
    return pt.where(weight > 0, pt.where(hazard < 0, np.inf, weight * hazard), 0)


class Event(ObservationModel):
    """Times to events. The curve is the hazard, and the library integrates it.

    The response is 1 at an event, and 0 where follow-up ends without one. A subject is at risk from
    time 0 to its last row of this output. Each row has the log-likelihood ``y log f(t) - H``, where
    H is the integral of the hazard since the row before.

    Parameters
    ----------
    repeated
        Whether a subject can have another event after its first, which matters only to simulation.
        By default it can, unless every event in the data ends its subject's follow-up.
    """

    name, equation = "event", "log p = y log f - integral of f since the row before"
    discrete = integrated = True

    def __init__(self, *, repeated: bool | None = None) -> None:
        if repeated is not None:
            check_switches(repeated=repeated)
        self.repeated, self.params = None if repeated is None else bool(repeated), {}

    @property
    def settings(self) -> dict[str, Any]:
        """See `ObservationModel`."""
        return {"repeated": self.repeated}

    def for_rows(self, rows: Records) -> Self:
        """Knowing whether events repeat."""
        if self.repeated is not None:
            return self
        return type(self)(repeated=bool(_after_event(rows).any() or not rows.response.any()))

    def check(self, rows: Records) -> tuple[Array, str]:
        """Responses of 0 and 1, at times that run on from 0."""
        back = (np.diff(rows.time, prepend=0) < 0) & (np.diff(rows.subject, prepend=-1) == 0)
        problems = {
            "the response of an Event is 1 at an event, and 0 where follow-up ends without one.": (
                ~np.isin(rows.response, (0, 1))
            ),
            "an Event takes no censoring flag. End follow-up with a response of 0.": (
                rows.censored != 0
            ),
            "a subject is at risk from time 0, so an event must come later than that.": (
                (rows.time < 0) | ((rows.time == 0) & (rows.response != 0))
            ),
            "time starts again, but an Event needs one clock for each subject.": back,
            "the subject has had its event, and Event(repeated=False) allows no later row.": (
                _after_event(rows) & (self.repeated is False)
            ),
        }
        return next(((at, text) for text, at in problems.items() if at.any()), super().check(rows))

    def logp(self, y: Any, f: Any, values: Values) -> TensorVariable:
        """``y log f - H``."""
        return pt.log(pt.where(y > 0, f, 1)) - values[CUMULATIVE]

    def log_tail(self, y: Any, side: Any, f: Any, values: Values) -> TensorVariable:
        """`check` refuses the rows that would need this."""
        raise NotImplementedError

    def information_root(self, inputs: Values, f: Any, values: Values, grad: Any) -> list[Any]:
        """A Poisson process has the information ``integral of (d f) ** 2 / f``."""
        return [pt.where(f > 0, pt.sqrt(inputs[f"column {AT_RISK}"][:, None] / f), 0)]

    def random(self, f: Any, values: Values, rng: Any, rows: Records | None = None) -> Any:
        """The number of events in each row's time at risk; the hazard, if that time is unknown."""
        if CUMULATIVE not in values:
            return f
        mean = np.broadcast_to(values[CUMULATIVE], np.shape(f))
        usable = (mean >= 0) & (mean < 1e15)
        return np.where(usable, rng.poisson(np.where(usable, mean, 0)), np.nan)

    def weighted(self, y: Array, f: Array, values: Values) -> Array:
        """Deviance residuals (Therneau, Grambsch and Fleming 1990)."""
        excess = y - values[CUMULATIVE]
        return np.sign(excess) * np.sqrt(np.abs(2 * (excess + xlogy(y, values[CUMULATIVE]))))

    def npde(self, rows: Records, simulated: Array, limits: Array, rng: Any) -> Array:
        """There are none, as simulated events fall at other times."""
        return np.full(len(rows.time), np.nan)

    def target(self, rows: Records) -> Array:
        """No response measures the hazard."""
        return np.full(len(rows.time), np.nan)

    def guess(self, rows: Records, f: Array) -> Values:
        """It has no parameter."""
        return {}

    def impossible(self, y: Array, f: Array) -> tuple[Array, str]:
        """Negative hazards, and events where there is none."""
        return (f < 0) | ((f == 0) & (y > 0)), (
            "the hazard is negative at the start values, or zero at an event. Write it so that it "
            "stays positive, as with pt.exp or a log transform."
        )


def _after_event(rows: Records) -> Array:
    same = np.diff(rows.subject, prepend=-1) == 0
    return same & (np.roll(rows.response, 1) == 1)
