"""Stretches of a subject's time over which its doses and columns do not change."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.doses import DURATION, TIME
from pmnlme.data.records import Records
from pmnlme.runtime.arrays import Array, ranges


@dataclass(frozen=True)
class Pieces:
    """Intervals of time, each a part of the one that was asked for under its number in `span`.

    A piece is of the subject and the output of the row `source` of `records`. `latest_change` is
    the last time by its start at which a dose began or ended, or NaN.
    """

    records: Records
    span: Array
    source: Array
    start: Array
    end: Array
    period: Array
    latest_change: Array

    @classmethod
    def between(
        cls, rows: Records, source: Array, start: Array, end: Array, breaks: Sequence[float] = ()
    ) -> Self:
        """Cut each interval at `breaks`, at the subject's doses and resets, and where columns move.

        Each subject's time must run forwards throughout.
        """
        schedule = rows.schedule
        # The schedule numbers the subjects of the whole data, of which `rows` may repeat some.
        whose = schedule.subject[rows.period[source]]
        given, dosed = schedule.doses[:, TIME], schedule.subject[schedule.period]
        changes = np.tile(dosed, 2), np.append(given, given + schedule.doses[:, DURATION])
        cuts = [
            _within(*changes, whose, start, end),
            _within(schedule.subject, schedule.origin, whose, start, end),
            _within(np.zeros(len(breaks), int), np.array(breaks, float), 0 * whose, start, end),
        ]
        cuts += [_within(*each[:2], whose, start, end) for each in rows.histories.values()]
        each = np.flatnonzero(start < end)
        span, time = map(
            np.concatenate, zip((each, start[each]), (each, end[each]), *cuts, strict=True)
        )
        order = np.lexsort((time, span))
        span, time = span[order], time[order]
        at = np.flatnonzero((np.diff(span) == 0) & (np.diff(time) > 0))
        span, start, end = span[at], time[at], time[at + 1]

        whose = whose[span]
        period = _latest(schedule.subject, schedule.origin, whose, start)
        period = np.where(period < 0, schedule.first_periods[whose], period)
        change = np.append(changes[1], np.nan)[_latest(*changes, whose, start)]
        return cls(rows, span, source[span], start, end, period, change)

    def take(self, at: Array, start: Array, end: Array) -> Self:
        """Parts of these pieces."""
        names = ("span", "source", "period", "latest_change")
        return replace(self, start=start, end=end, **{x: getattr(self, x)[at] for x in names})

    def rows(self, piece: Array, time: Array) -> Records:
        """Rows at times within their pieces. One at a piece's end comes before any dose then."""
        records, last = self.records, self.records.schedule.given_by(self.period, self.start)
        found = records.pick(
            self.source[piece], time=time, period=self.period[piece], last=last[piece]
        )
        columns = columns_at(records, self.source, self.end)
        return replace(
            found, columns={**found.columns, **{k: x[piece] for k, x in columns.items()}}
        )


def columns_at(rows: Records, source: Array, time: Array) -> dict[str, Array]:
    """The columns that change, at these times of the subjects of these rows.

    As in NONMEM, a record's value holds over the interval that ends at it. The last one stays.
    """
    found, whose = {}, rows.schedule.subject[rows.period[source]]
    for name, (subject, times, values) in rows.histories.items():
        after = _latest(subject[::-1], -times[::-1], whose, -time)
        at = np.where(after < 0, _latest(subject, times, whose, time), len(times) - 1 - after)
        found[name] = np.append(values, np.nan)[at]
    return found


def _keys(groups: Array, times: Array, group: Array, *wanted: Array) -> list[Array]:
    """Whole numbers in the order of (group, time): for the first pair, and for each of `wanted`."""
    ranks = pd.factorize(np.concatenate([times, *wanted]), sort=True)[0]
    keys = np.concatenate([groups, *[group] * len(wanted)]) * (len(ranks) + 1) + ranks
    return np.split(keys, len(times) + len(group) * np.arange(len(wanted)))


def _within(
    groups: Array, times: Array, group: Array, start: Array, end: Array
) -> tuple[Array, Array]:
    """The `times` of its group strictly inside each interval, and the interval's number."""
    keys, low, high = _keys(groups, times, group, start, end)
    order = np.argsort(keys)
    first = np.searchsorted(keys[order], low, side="right")
    counts = (np.searchsorted(keys[order], high) - first).clip(min=0)
    return np.arange(len(group)).repeat(counts), times[order[ranges(first, counts)]]


def _latest(groups: Array, times: Array, group: Array, time: Array) -> Array:
    """The place of its group's last entry at or before each time, or -1."""
    keys, wanted = _keys(groups, times, group, time)
    order = np.append(np.argsort(keys, kind="stable"), -1)
    at = order[np.searchsorted(keys[order[:-1]], wanted, side="right") - 1]
    return np.where(np.append(groups, -1)[at] == group, at, -1)
