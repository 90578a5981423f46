"""The observations as plain arrays."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np

from pmnlme.data.doses import Schedule
from pmnlme.runtime.arrays import Array, ranges

ROW_FIELDS = ("subject", "time", "response", "censored", "limit", "period", "last")


@dataclass(frozen=True)
class Rows:
    """One entry for each observation, sorted by subject.

    `limit` is the far end of a censored interval, infinite where it has none. `period` and
    `last` place the row in `schedule`: the doses of that period before index `last` precede it.

    `columns` are those that the curve reads. Any that changes within a subject also has its
    value at each dose of `schedule` in `dose_columns`, and is in `changing` unless it changes
    only at resets.
    """

    subject: Array
    time: Array
    response: Array
    censored: Array
    limit: Array
    period: Array
    last: Array
    schedule: Schedule
    columns: Mapping[str, Array] = field(default_factory=dict)
    dose_columns: Mapping[str, Array] = field(default_factory=dict)
    changing: frozenset[str] = frozenset()

    @cached_property
    def counts(self) -> Array:
        """The number of observations of each subject."""
        return np.bincount(self.subject)

    @cached_property
    def starts(self) -> Array:
        """The first row of each subject."""
        return np.cumsum(self.counts) - self.counts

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

    def pick(self, rows: Array) -> Self:
        """These rows, which keep their subject numbers."""
        fields = {name: getattr(self, name)[rows] for name in ROW_FIELDS}
        columns = {name: values[rows] for name, values in self.columns.items()}
        return replace(self, **fields, columns=columns)

    @property
    def latest_dose(self) -> Array:
        """The row of `Schedule.doses` that last preceded each observation; NaN if none did."""
        dosed = self.last > self.schedule.bounds[self.period]
        latest = np.full((len(dosed), self.schedule.doses.shape[1]), np.nan)
        latest[dosed] = self.schedule.doses[self.last[dosed] - 1]
        return latest

    def censor(self, values: Array, like: "Rows | None" = None) -> tuple[Array, Array]:
        """Simulated responses (..., row) as they would be recorded, and their censoring flags.

        A row that was not censored is given the nearest of the data's limits that it passed.
        Rows with no limits of their own take the lowest and the highest of `like`.
        """
        flags = np.zeros(values.shape, dtype=np.int8)
        for side in (1, -1):
            own, limited = side * self.response, self.censored == side
            limits = np.append(-np.inf, np.unique(own[limited]))
            passed = limits[np.searchsorted(limits, own, side="right") - 1]
            if like is not None and not self.censored.any() and (like.censored == side).any():
                passed[:] = (side * like.response[like.censored == side]).min()
            beyond = side * values < passed
            values, flags = np.where(beyond, side * passed, values), np.where(beyond, side, flags)
        return values, flags

    def rows_of(self, subjects: Array) -> Array:
        """The rows of these subjects, in the order given."""
        return ranges(self.starts[subjects], self.counts[subjects])

    def take(self, subjects: Array) -> Self:
        """These subjects, renumbered from 0; one listed twice becomes two."""
        renumbered = np.repeat(np.arange(len(subjects)), self.counts[subjects])
        return replace(self.pick(self.rows_of(subjects)), subject=renumbered)
