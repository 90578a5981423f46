"""The observations as plain arrays, with their subjects, segments, outputs and doses."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.data.doses import AMOUNT, DoseHistory
from pmnlme.runtime.arrays import Array, ranges

_BY_ROW = (
    "subject",
    "segment",
    "output",
    "time",
    "response",
    "censored",
    "limit",
    "period",
    "last",
)


@dataclass(frozen=True)
class Records:
    """One entry for each observation, sorted by subject and segment.

    A segment is a run of one subject's records over which the parameters are constant, so ``phi``
    has a row for each. `labels` (segment, level) numbers its group at each level, the first level
    being the subject. `output` numbers the output that a row measures, among `outputs` if
    they have names.

    `limit` is the far end of a censored interval, infinite where it has none. `period` and
    `last` place the row in `schedule`: the doses of that period before index `last` precede it.

    `columns` are those that the curve reads. Any that changes within a subject also has its
    value at each dose of `schedule` in `dose_columns`, and is in `changing` unless it changes
    only at resets. `histories` holds its subject of the data, time and value on every record.
    """

    subject: Array
    segment: Array
    output: Array
    time: Array
    response: Array
    censored: Array
    limit: Array
    period: Array
    last: Array
    labels: Array
    schedule: DoseHistory
    columns: Mapping[str, Array] = field(default_factory=dict)
    dose_columns: Mapping[str, Array] = field(default_factory=dict)
    changing: frozenset[str] = frozenset()
    histories: Mapping[str, tuple[Array, Array, Array]] = field(default_factory=dict)
    outputs: tuple[str, ...] = ()

    @property
    def n_subjects(self) -> int:
        """The number of subjects, with any whose rows `pick` has left out."""
        return int(self.labels[-1, 0]) + 1 if len(self.labels) else 0

    @cached_property
    def counts(self) -> Array:
        """The number of observations of each subject."""
        return np.bincount(self.subject)

    @cached_property
    def starts(self) -> Array:
        """The first row of each subject."""
        return np.cumsum(self.counts) - self.counts

    @cached_property
    def series(self) -> dict[str, Array]:
        """Each row's ``previous`` row of its subject and output, and the ``gap`` in time since.

        The first row of a period is its own previous one, an infinite gap away. ``turn`` alternates
        between 0 and 1 along a series.
        """
        order = np.argsort(self.output, kind="stable")
        gap = np.diff(self.time[order], prepend=np.inf)
        first = gap < 0
        for each in (self.subject, self.period, self.output):
            first |= np.diff(each[order], prepend=-1) != 0
        before, back = np.arange(len(order)) - ~first, np.argsort(order)
        found = {"previous": order[before], "gap": np.where(first, np.inf, gap), "turn": before % 2}
        return {name: values[back] for name, values in found.items()}

    def rows_of(self, subjects: Array) -> Array:
        """The rows of these subjects, in the order given."""
        return ranges(self.starts[subjects], self.counts[subjects])

    def pick(self, rows: Array, **changes: Array) -> Self:
        """These rows, which keep their subject and segment numbers, with any fields changed."""
        fields = {name: getattr(self, name)[rows] for name in _BY_ROW if name not in changes}
        return type(self)(
            **{"labels": self.labels, **fields, **changes},
            schedule=self.schedule,
            columns={name: values[rows] for name, values in self.columns.items()},
            dose_columns=self.dose_columns,
            changing=self.changing,
            histories=self.histories,
            outputs=self.outputs,
        )

    def followed_by(self, other: Self) -> Self:
        """These rows and then others of the same data."""
        both: dict[str, Any] = {x: np.append(getattr(self, x), getattr(other, x)) for x in _BY_ROW}
        columns = {name: np.append(x, other.columns[name]) for name, x in self.columns.items()}
        return replace(self, **both, columns=columns)

    def for_outputs(self, numbers: Sequence[int]) -> Self:
        """Every row once for each of these outputs."""
        rows = np.arange(len(self.time)).repeat(len(numbers))
        return self.pick(rows, output=np.tile(numbers, len(self.time)))

    def take(self, subjects: Array) -> Self:
        """These subjects and their segments, renumbered from 0; one listed twice becomes two.

        The labels of the other levels are kept.
        """
        rows, numbers = self.rows_of(subjects), np.arange(len(subjects))
        segment = subject = numbers.repeat(self.counts[subjects])
        segments = subjects
        if len(self.labels) > self.n_subjects:
            first, end = np.searchsorted(self.labels[:, 0], [subjects, subjects + 1])
            counts = end - first
            segment = self.segment[rows] + (counts.cumsum() - counts - first)[subject]
            segments, numbers = ranges(first, counts), numbers.repeat(counts)
        labels = self.labels.take(segments, axis=0)
        labels[:, 0] = numbers
        return self.pick(rows, subject=subject, segment=segment, labels=labels)

    @property
    def n_doses(self) -> int:
        """The number of doses in the data that these rows come from."""
        return len(self.schedule.doses)

    @property
    def compartments(self) -> frozenset[int]:
        """The compartments that receive a dose."""
        return self.schedule.compartments

    @property
    def dosed(self) -> Array:
        """Whether each row's period has a dose."""
        return np.diff(self.schedule.bounds)[self.period] > 0

    @property
    def origin(self) -> Array:
        """When each row's period starts, which is when an ODE has its initial values."""
        return self.schedule.origin[self.period]

    @property
    def first_origin(self) -> Array:
        """When each subject of the data starts its first period."""
        return self.schedule.origin[self.schedule.first_periods]

    def with_first_origin(self, times: Array) -> Self:
        """The same rows, with each subject of the data starting at its time."""
        origin = self.schedule.origin.copy()
        origin[self.schedule.first_periods] = times
        return replace(self, schedule=replace(self.schedule, origin=origin))

    def after_doses(self, where: Array | bool = True) -> Self:
        """The same rows, of which these follow every dose given up to and at their times."""
        last = self.schedule.given_by(self.period, self.time)
        return replace(self, last=np.where(where, last, self.last))

    def shares_doses(self, other: "Records") -> bool:
        """Whether both are rows of the same data, so that one graph serves them."""
        return self.schedule is other.schedule and self.dose_columns is other.dose_columns

    @cached_property
    def own_doses(self) -> tuple[Array, Array, Array]:
        """The doses of these rows' periods, listed anew for each subject that shares them.

        Returns each one's place in `schedule`, a row of its period, and for each row the place
        in this list at which its period's doses begin.
        """
        opens = np.ones(len(self.time), dtype=bool)
        opens[1:] = (self.subject[1:] != self.subject[:-1]) | (self.period[1:] != self.period[:-1])
        row, bounds = np.flatnonzero(opens), self.schedule.bounds
        begin = bounds[self.period[row]]
        counts = bounds[self.period[row] + 1] - begin
        first = (np.cumsum(counts) - counts)[np.cumsum(opens) - 1]
        return ranges(begin, counts), np.repeat(row, counts), first

    def dose_arrays(self) -> dict[str, Array]:
        """`own_doses` as a graph reads them: doses ``first:last`` precede each row."""
        dose, dose_row, first = self.own_doses
        last, doses = first + self.last - self.schedule.bounds[self.period], self.schedule.doses
        return dict(
            first=first, last=last, origin=self.origin, doses=doses[dose], dose_row=dose_row
        )

    @property
    def latest_dose(self) -> Array:
        """The row of `DoseHistory.doses` that last preceded each observation; NaN if none did."""
        dosed = self.last > self.schedule.bounds[self.period]
        latest = np.full((len(dosed), self.schedule.doses.shape[1]), np.nan)
        latest[dosed] = self.schedule.doses[self.last[dosed] - 1]
        return latest

    def censor(self, values: Array, like: "Records | None" = None) -> tuple[Array, Array]:
        """Simulated responses (..., row) as they would be recorded, and their censoring flags.

        A row that was not censored is given the nearest of its output's limits that it passed.
        Rows with no limits of their own take the lowest and the highest of `like`.
        """
        flags = np.zeros(values.shape, dtype=np.int8)
        for side in (1, -1):
            own, passed = side * self.response, np.empty(len(self.time))
            for output in np.unique(self.output):
                at = self.output == output
                limits = np.append(-np.inf, np.unique(own[at & (self.censored == side)]))
                passed[at] = limits[np.searchsorted(limits, own[at], side="right") - 1]
                if like is not None and not self.censored[at].any():
                    known = side * like.response[(like.censored == side) & (like.output == output)]
                    passed[at] = known.min() if len(known) else -np.inf
            beyond = side * values < passed
            values, flags = np.where(beyond, side * passed, values), np.where(beyond, side, flags)
        return values, flags

    def digest(self) -> str:
        """A digest of the observations and doses, whatever the order of rows and subjects."""
        schedule, totals = self.schedule, np.zeros(self.n_subjects, dtype=np.uint64)
        given = schedule.doses[:, AMOUNT] > 0
        for owner, part in (
            (self.subject, np.column_stack([self.time, self.response, self.censored, self.limit])),
            (schedule.subject[schedule.period[given]], schedule.doses[given]),
        ):
            hashes = pd.util.hash_pandas_object(pd.DataFrame(part + 0.0), index=False)
            np.add.at(totals, owner, hashes)
        return hashlib.sha256(np.sort(totals).tobytes()).hexdigest()
