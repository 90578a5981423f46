"""Complete a table to predict with what the fit knows of its subjects.

Every rule here looks at one subject alone, and only at its doses, covariates and responses. So a
prediction does not depend on which other subjects or times are asked for.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.columns import changes_within, to_labels, to_numbers
from pmnlme.data.events import DOSE_COLUMNS, Events, event_names, numbers_of
from pmnlme.data.table import Data
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


@dataclass(frozen=True)
class Timeline:
    """A table of records, and beside it `facts` about each.

    These are the subject's number, the time, the response, EVID, whether the row `starts` a
    period, and its `source`: a row of the request, or -1 for one that is borrowed from the fit.
    """

    table: pd.DataFrame
    facts: dict[str, Array]

    @classmethod
    def read(
        cls, table: pd.DataFrame, subject: Array, time: str, response: str, events: bool
    ) -> Self:
        """The records of the subjects whose number is not -1."""
        source = np.flatnonzero(subject >= 0)
        table, none = table.iloc[source], np.zeros(len(source))
        if events and len(source):
            read = Events(table)
            evid, starts, values = read.evid, read.starts, read.response
        else:
            evid, starts, values = none, none > 0, to_numbers(table[response])
        facts = {"subject": subject[source], "time": to_numbers(table[time]), "response": values}
        facts |= {"evid": evid, "starts": starts, "source": source}
        return cls(table.reset_index(drop=True), facts)

    @classmethod
    def fitted(cls, data: Data, subjects: pd.Index, columns: Sequence[str]) -> Self:
        """The records that `data` holds of these subjects, observed or not."""
        covariates = data.covariates
        subject, time, response = (str(data.names[x]) for x in ("subject", "time", "response"))
        read = [*columns, subject, time, response]
        read += event_names(covariates.records).values() if data.events else ()
        numbered = [(covariates.records, subjects.get_indexer(data.subjects)[covariates.owner])]
        if len(idle := covariates.unobserved[0]):
            labels = to_labels(idle[subject], exact=covariates.verbatim)
            numbered.append((idle, subjects.get_indexer(pd.Index(labels))))
        parts = [
            cls.read(table.loc[:, table.columns.isin(read)], number, time, response, data.events)
            for table, number in numbered
        ]
        return cls.join(parts).assign(source=-1)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One after another."""
        parts = [each for each in parts if len(each.table)] or parts[:1]
        if len(parts) == 1:
            return parts[0]
        facts = {fact: np.concatenate([each[fact] for each in parts]) for fact in parts[0].facts}
        return cls(pd.concat([each.table for each in parts], ignore_index=True), facts)

    def __getitem__(self, fact: str) -> Array:
        return self.facts[fact]

    def take(self, rows: Array) -> Self:
        """Some of the rows, by number or by a mask."""
        facts = {fact: values[rows] for fact, values in self.facts.items()}
        return type(self)(self.table.iloc[rows].reset_index(drop=True), facts)

    def assign(self, **facts: Array | float) -> Self:
        """With more facts, or other values for some."""
        more = {fact: np.full(len(self.table), values) for fact, values in facts.items()}
        return replace(self, facts=self.facts | more)

    def nearest(self, subject: Array, time: Array, evid: Array, usable: Array) -> Array:
        """The subject's last `usable` record at or before each time, else its first; or else -1.

        It is looked for in the same period first, where a dose takes a dose's record and a sample
        a sample's.
        """
        own, times = self["subject"], self["time"]
        period = np.cumsum(self["starts"]) * (own.max(initial=0) + 1) + own
        during = np.append(period, -1)[_nearest(own, times, subject, time)]
        kinds = 2 * period + np.isin(self["evid"], (1, 4)), 2 * during + np.isin(evid, (1, 4))
        found, times = np.full(len(time), -1), np.where(usable, times, np.nan)
        for group, wanted in (kinds, (period, during), (own, subject)):
            left = found < 0
            found[left] = _nearest(group, times, wanted[left], time[left])
        return found

    def at(self, times: Array, subjects: int) -> Self:
        """Samples of every subject at these times, whose other columns carry forward."""
        subject, time = np.repeat(np.arange(subjects), len(times)), np.tile(times, subjects)
        rows = self.nearest(subject, time, np.zeros(len(time)), self["subject"] >= 0)
        return self.take(rows).assign(time=time, evid=0.0, response=np.nan, starts=False)


def _nearest(groups: Array, times: Array, group: Array, time: Array) -> Array:
    """The last row of each `group` at or before each `time`, else its first; or else -1."""
    rows, distinct = np.flatnonzero(~np.isnan(times)), np.unique(times)
    keys, wanted = (
        each * (len(distinct) + 1) + np.searchsorted(distinct, when, side="right")
        for each, when in ((groups[rows], times[rows]), (group, time))
    )
    order = np.argsort(keys, kind="stable")
    after = np.searchsorted(keys[order], wanted, side="right")
    rows, groups = np.append(rows[order], -1), np.append(groups[rows[order]], -2)
    first = np.where(groups[after] == group, rows[after], -1)
    return np.where(groups[after - 1] == group, rows[after - 1], first)


def among_events(samples: Timeline, history: Timeline, subjects: pd.Index) -> Timeline:
    """The samples in their places among the other events of the history.

    A sample that has a `place`, a record of the history, keeps it. Another takes the place of the
    subject's sample at that time, or else is `free`: it follows every dose given by then.
    """
    subject, time, place = samples["subject"], samples["time"], samples["place"].copy()
    times, sampled = np.append(history["time"], np.inf), history["evid"] == 0

    def take_place(groups: Array, group: Array, usable: Array) -> None:
        twin = _nearest(groups, np.where(usable, history["time"], np.nan), group, time)
        np.copyto(place, twin, where=np.isnan(place) & (times[twin] == time))

    # A sample with the same response comes first, as it can be told even where time starts again.
    value = pd.factorize(np.append(history["response"], samples["response"]))[0] + 1
    pairs = value * len(subjects) + np.append(history["subject"], subject)
    take_place(pairs[: len(sampled)], pairs[len(sampled) :], ~np.isnan(history["response"]))
    _refuse_restarts(history, subject[np.isnan(place)], subjects)
    take_place(history["subject"], subject, sampled)
    free, before = np.isnan(place), _nearest(history["subject"], history["time"], subject, time)
    place[free] = np.where(times[before] <= time, before + 0.5, -1)[free]

    others = history.assign(place=np.arange(len(sampled)), free=False, asked=-1).take(~sampled)
    both = Timeline.join([others, samples.assign(place=place, free=free)])
    return both.take(np.lexsort((both["time"], both["place"], both["subject"])))


def _refuse_restarts(history: Timeline, wanted: Array, subjects: pd.Index) -> None:
    order = np.argsort(history["subject"], kind="stable")
    subject, time = history["subject"][order], history["time"][order]
    back = subject[1:][(np.diff(time) < 0) & (np.diff(subject) == 0)]
    if len(unsure := np.intersect1d(back, wanted)):
        raise ValueError(
            f"Time starts again within subjects {listing(subjects[unsure])}, so a time alone is "
            "ambiguous. Pass event records."
        )


def with_covariates(
    records: Timeline,
    given: Timeline,
    past: Timeline,
    old: Data,
    subjects: pd.Index,
    names: list[str],
    needed: Collection[str | None],
) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """The records' table and tables of subjects, with the columns that the request leaves out.

    Those of the `names` that are not `needed` may stay blank.
    """
    covariates, table = old.covariates, records.table.copy(deep=False)
    stored = []
    for fitted, others in zip(covariates.tables, covariates.unobserved[1:], strict=True):
        parts = [each.loc[:, each.columns.isin(names)] for each in (fitted, others)]
        parts = [each[each.index.isin(subjects)] for each in parts]
        stored.append(pd.concat([x for x in parts if len(x)] or parts[:1]).reindex(subjects))
    # Markers may be thousands, so those that only one subject table holds stay in it.
    holders = Counter(name for x in (table, past.table, *stored) for name in x.columns.tolist())
    alone = [name for name in names if holders[name] == 1]
    tables = [each.loc[:, each.columns.isin(alone)] for each in stored]
    gaps = {name: x[name].isna().to_numpy() for x in tables for name in x.columns[x.isna().any()]}

    subject, borrowed = records["subject"], records["source"] < 0
    apart = {name for each in tables for name in each.columns.tolist()}
    for name in (name for name in names if name not in apart):
        column = table[name] if name in table else pd.Series(np.nan, table.index)
        if name in given.table and not borrowed.any() and column.notna().all():
            continue
        column, told = column.astype(object), np.zeros(len(table), dtype=bool)
        levels = _fitted_words(old, name)
        if name in given.table:
            cells = covariates.cells(given.table, name, levels)
            filled = cells.notna().to_numpy()
            told = np.isin(subject, given["subject"][filled])
            column = column.mask(~told & ~borrowed)
            if (told & borrowed).any() and not covariates.varies(name):
                column = column.mask(told & borrowed)
            made = borrowed | records["made"]
            column = _filled(column, told & made, records, given, cells)
        if name in past.table:
            cells = covariates.cells(past.table, name, levels)
            untold = ~told & ~borrowed
            if old.events:
                changing = changes_within(cells, past["subject"])
                _refuse_restarts(past, np.intersect1d(changing, subject[untold]), subjects)
            column = _filled(column, untold, records, past, cells)
        for each in (each for each in stored if name in each):
            column = column.mask(column.isna() & ~told, each[name].to_numpy(object)[subject])
        table[name] = column.infer_objects()
        known = np.bincount(subject, column.notna(), len(subjects)) > 0
        if name not in given.table and not known.all():
            gaps[name] = ~known
    if gaps := {name: where for name, where in gaps.items() if name in needed}:
        lacking = subjects[np.any(list(gaps.values()), axis=0)]
        raise ValueError(f"New subjects {listing(lacking)} need the columns {listing(gaps)}.")
    return table, tables


def _filled(
    column: pd.Series, where: Array, records: Timeline, source: Timeline, cells: pd.Series
) -> pd.Series:
    """The column with its blanks carried forward from the `cells` of other records."""
    blank, usable = np.flatnonzero(where & column.isna().to_numpy()), cells.notna().to_numpy()
    values = column.to_numpy(object, copy=True)
    # A covariate may stand on a row that has no time.
    source = source.assign(time=np.nan_to_num(source["time"], nan=np.inf))
    at = source.nearest(
        records["subject"][blank], records["time"][blank], records["evid"][blank], usable
    )
    values[blank[at >= 0]] = cells.to_numpy(object)[at[at >= 0]]
    return pd.Series(values, column.index, dtype=object)


def _fitted_words(data: Data, name: str) -> list[str]:
    """The words that are values of a fitted column, though alone they might mark a missing one."""
    covariates = data.covariates
    holders = [table for table in covariates.every_table if name in table]
    words = [covariates.cells(table, name) for table in holders if table[name].dtype.kind == "O"]
    return [str(word) for column in words for word in column.dropna().unique()]


def with_every_route(table: pd.DataFrame, old: Data) -> pd.DataFrame:
    """Event records that dose each compartment that the fitted ones do, where nothing sees it.

    A curve is traced for the routes that are dosed, and is refused if a parameter then goes
    unused. That would refuse the placebo or the intravenous subjects when asked for alone.
    """
    names = event_names(table)
    amount, route = (numbers_of(table, names.get(key)) for key in ("AMT", "CMT"))
    dosed = np.fmax(route, 1)[amount > 0]
    if not (lacking := sorted(old.rows.compartments - set(dosed))):
        return table
    values = dict.fromkeys(DOSE_COLUMNS, 0) | {"AMT": 1, "EVID": 4, "CMT": lacking}
    extra = table.iloc[[-1] * len(lacking)]
    extra = extra.assign(**{names.get(key, key): value for key, value in values.items()})
    return pd.concat([table, extra], ignore_index=True)


def start_times(records: Timeline, given: Timeline, old: Data, known: Array, events: bool) -> Array:
    """When each subject's first period starts, which is when an ODE has its initial values.

    A subject of the fit starts when it did there, and a new one when all those did. If they
    differed, it starts as they did: with its first event or response. A time that is only asked
    for is no event.
    """
    fitted = old.rows.first_origin

    def earliest(x: Timeline, counted: Array) -> Array:
        """Each subject's first time among the `counted` records of its first period."""
        reset, times = np.full(len(known), len(counted)), np.full(len(known), np.nan)
        np.minimum.at(reset, x["subject"][x["starts"]], np.flatnonzero(x["starts"]))
        counted = counted & (np.arange(len(counted)) < reset[x["subject"]])
        np.fmin.at(times, x["subject"][counted], x["time"][counted])
        return times

    event = np.fmin(*(earliest(x, x["evid"] != 0) for x in (records, given)))
    start = np.full(len(known), fitted.min())
    if np.ptp(fitted) > 0:
        own = np.fmin(event, earliest(given, ~np.isnan(given["response"])))
        start = np.where(np.isnan(own), start, own) if events else np.fmin(own, 0)
    start = np.fmin(np.where(known >= 0, fitted[known], start), event)
    first = np.unique(records["subject"], return_index=True)[1]
    return np.where(records["starts"][first], records["time"][first], start)
