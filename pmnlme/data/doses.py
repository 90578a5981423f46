"""Dose records, expanded into the flat schedule that curves read."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmnlme.data.limits import check_size
from pmnlme.runtime.arrays import Array, ranges

# Columns of `DoseHistory.doses`. INTERVAL is positive for a dose at steady state. BY_RATE is 1
# where the record gave a rate, so that bioavailability stretches the infusion. A constant infusion
# at steady state has an infinite INTERVAL, has its rate as AMOUNT, and ends at TIME.
TIME, AMOUNT, DURATION, BY_RATE, INTERVAL, COMPARTMENT = range(6)


@dataclass(frozen=True)
class DoseHistory:
    """Every dose, sorted by period and time.

    A period is a run of one subject's records between two resets. Period ``p`` starts at
    ``origin[p]``, is of ``subject[p]``, and owns ``doses[bounds[p]:bounds[p + 1]]``. For event
    records, `dose_record` is the record that gave each dose, and `record_period` is the period of
    each record.
    """

    doses: Array
    bounds: Array
    origin: Array
    subject: Array
    measured_in: int | None = None
    dose_record: Array | None = None
    record_period: Array | None = None

    @cached_property
    def compartments(self) -> frozenset[int]:
        """The compartments that receive a dose."""
        return frozenset(np.unique(self.doses[:, COMPARTMENT]).astype(int).tolist())

    @property
    def period(self) -> Array:
        """The period of each dose."""
        return np.repeat(np.arange(len(self.origin)), np.diff(self.bounds))

    @property
    def first_periods(self) -> Array:
        """The first period of each subject."""
        return np.flatnonzero(np.diff(self.subject, prepend=-1))

    @property
    def opened_at_steady_state(self) -> int:
        """The number of periods whose first dose is at steady state."""
        return int((self.doses[self.bounds[:-1][np.diff(self.bounds) > 0], INTERVAL] > 0).sum())

    def given_by(self, period: Array, time: Array) -> Array:
        """The end of the doses given up to and including each time of each period."""
        given = self.doses[:, TIME]
        return _merge(self.period, given, np.zeros(len(given)), period, time, 1)[1]


def _merge(
    dose_period: Array,
    dose_time: Array,
    dose_rank: Array,
    period: Array,
    time: Array,
    rank: Array | int,
) -> tuple[Array, Array]:
    """Sort doses among other records: the doses' order, and how many precede each record."""
    count = len(dose_time)
    order = np.lexsort(
        (
            np.concatenate([dose_rank, np.broadcast_to(rank, time.shape)]),
            np.concatenate([dose_time, time]),
            np.concatenate([dose_period, period]),
        )
    )
    before = np.empty(len(order), dtype=np.int64)
    before[order] = np.cumsum(order < count)
    return order[order < count], before[count:]


def _meet(times: Array, records: Array, slack: Array) -> Array:
    """Move each time onto a record's that is within `slack`, so that 3 * 0.1 meets 0.3."""
    known = np.append(-np.inf, np.unique(records))
    latest = known[np.searchsorted(known, times + slack, side="right") - 1]
    return np.where(latest >= times - slack, latest, times)


def expand_records(
    opens: Array, subject: Array, time: Array, doses: Array, additional: Array, spacing: Array
) -> tuple[DoseHistory, Array, Array]:
    """Build the schedule from records in file order.

    `opens` marks the records that start a period. `doses` has a row for every record, with a
    zero amount where it gives no dose. Returns the schedule and, for every record, its period
    and the end of the doses that precede it. An additional dose follows any record that shares
    its time, so an observation there is a trough.
    """
    period = np.cumsum(opens) - 1
    source = np.flatnonzero(doses[:, AMOUNT] > 0)
    check_size("expanded doses", (additional[source] + 1.0).sum())
    copies = additional[source].astype(np.int64) + 1
    source = np.repeat(source, copies)
    repeat = ranges(0, copies)
    expanded = doses[source]
    later = repeat > 0
    interval = spacing[source][later]
    given = expanded[later, TIME] + repeat[later] * interval
    expanded[later, TIME] = _meet(given, time, 1e-10 * interval + 4 * np.spacing(np.abs(given)))
    expanded[later, INTERVAL] = 0
    rank = np.where(later, len(time), source)
    order, last = _merge(
        period[source], expanded[:, TIME], rank, period, time, np.arange(len(time))
    )
    bounds = np.searchsorted(period[source][order], np.arange(opens.sum() + 1))
    schedule = DoseHistory(
        expanded[order], bounds, time[opens], subject[opens], None, source[order], period
    )
    return schedule, period, last


def single_doses(amount: Array | None, first_time: Array) -> DoseHistory:
    """One period for each subject, with any `amount` as a bolus at time 0 into compartment 1."""
    subjects, dosed = np.arange(len(first_time) + 1), amount is not None
    doses = np.zeros((len(first_time) * dosed, 6))
    doses[:, AMOUNT], doses[:, COMPARTMENT] = amount, 1
    return DoseHistory(doses, subjects * dosed, np.minimum(first_time, 0.0), subjects[:-1])
