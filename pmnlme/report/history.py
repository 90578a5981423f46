"""Complete a table to predict with what the fit knows of its subjects.

Every rule here looks at one subject alone, and only at its doses, covariates and responses. So a
prediction does not depend on which other subjects or times are asked for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.columns import to_labels, to_numbers
from pmnlme.data.events import DOSE_COLUMNS, EVENT_COLUMNS, Events, event_names
from pmnlme.data.table import Data
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


@dataclass(frozen=True)
class Records:
    """A table, and beside it `facts` about each of its rows.

    These are the subject's number, the time, the response, EVID, whether the row `starts` a
    period, and its `source`: a row of the request, or -1 for one that is borrowed from the fit.
    """

    table: pd.DataFrame
    facts: pd.DataFrame

    @classmethod
    def read(
        cls, table: pd.DataFrame, subject: Array, time: str, response: str, events: bool
    ) -> Self:
        """The records of the subjects whose number is not -1."""
        source = np.flatnonzero(subject >= 0)
        table, none = table.iloc[source], np.zeros(len(source))
        evid, starts, seen = none, none > 0, none == 0
        if events:
            read = Events(table)
            evid, starts, seen = read.evid, read.starts, read.seen
        facts = {
            "subject": subject[source],
            "time": to_numbers(table[time]),
            "response": to_numbers(table[response].mask(~seen)),
            "evid": evid,
            "starts": starts,
            "source": source,
        }
        return cls(table.reset_index(drop=True), pd.DataFrame(facts))

    @classmethod
    def fitted(cls, data: Data, subjects: pd.Index, columns: Sequence[str]) -> Self:
        """The records that `data` holds of these subjects, observed or not."""
        covariates, (subject, time, response) = data.covariates, _roles(data)
        idle = covariates.unobserved[0]
        numbers = (
            subjects.get_indexer(data.subjects)[covariates.owner],
            subjects.get_indexer(pd.Index(to_labels(idle[subject], exact=covariates.verbatim))),
        )
        parts = []
        for table, number in zip((covariates.records, idle), numbers, strict=True):
            read = table.columns.isin([*columns, subject, time, response])
            read |= table.columns.str.upper().isin(EVENT_COLUMNS) & data.events
            parts.append(cls.read(table.loc[:, read], number, time, response, data.events))
        return cls.join(parts).assign(source=-1)

    @classmethod
    def join(cls, parts: Sequence[Self]) -> Self:
        """One after another."""
        parts = [each for each in parts if len(each.facts)] or parts[:1]
        return cls(
            pd.concat([each.table for each in parts], ignore_index=True),
            pd.concat([each.facts for each in parts], ignore_index=True),
        )

    def __getitem__(self, fact: str) -> Array:
        return self.facts[fact].to_numpy()

    def take(self, rows: Array) -> Self:
        """Some of the rows, by number or by a mask."""
        table, facts = (each.iloc[rows].reset_index(drop=True) for each in (self.table, self.facts))
        return type(self)(table, facts)

    def assign(self, **facts: Array | float) -> Self:
        """With more facts, or other values for some."""
        return replace(self, facts=self.facts.assign(**facts))

    def nearest(self, wanted: pd.DataFrame, usable: Array | bool = True) -> Array:
        """The subject's last record at or before each time, else its first; -1 if it has none.

        It is looked for in the same period first, where a dose takes a dose's record and a sample
        a sample's.
        """
        timed = ~np.isnan(self["time"])
        own = self.facts.assign(at=self.facts.index, period=self.facts["starts"].cumsum())
        wanted = wanted[["subject", "time", "evid"]].reset_index(drop=True)
        own, wanted = (each.assign(dose=each["evid"].isin((1, 4))) for each in (own, wanted))
        periods = _nearest(own[timed], wanted, [["subject"]])
        wanted["period"] = np.append(own["period"], -1)[periods]
        levels = [["subject", "period", "dose"], ["subject", "period"], ["subject"]]
        return _nearest(own[timed & usable], wanted, levels)

    def at(self, times: Array, subjects: int) -> Self:
        """Samples of every subject at these times, whose other columns carry forward."""
        grid = pd.DataFrame(
            {
                "subject": np.repeat(np.arange(subjects), len(times)),
                "time": np.tile(times, subjects),
            }
        ).assign(evid=0.0, response=np.nan, starts=False)
        return self.take(self.nearest(grid)).assign(**grid)


def _nearest(own: pd.DataFrame, wanted: pd.DataFrame, levels: list[list[str]]) -> Array:
    found = np.full(len(wanted), -1)
    own, wanted = (each.sort_values("time", kind="stable") for each in (own, wanted))
    for by in levels:
        for way in ("backward", "forward"):
            if len(left := wanted[found[wanted.index] < 0]):
                at = pd.merge_asof(left, own, on="time", by=by, direction=way)["at"]
                found[left.index] = at.fillna(-1)
    return found


def _roles(data: Data) -> list[str]:
    return [str(data.names[role]) for role in ("subject", "time", "response")]


def among_events(samples: Records, history: Records, subjects: pd.Index) -> Records:
    """The samples in their places among the other events of the history.

    A sample that has a `place`, a record of the history, keeps it. Another takes the place of the
    subject's sample at that time, or else is `free`: it follows every dose given by then.
    """
    own, facts = history.facts.assign(place=np.arange(len(history.facts))), samples.facts
    taken, place = own[own["evid"] == 0], samples["place"]
    for keys in (["subject", "time", "response"], ["subject", "time"]):
        if "response" not in keys:
            _refuse_restarts(own, samples["subject"][np.isnan(place)], subjects)
        twins = taken.dropna(subset=keys).drop_duplicates(keys, keep="last")
        place = np.where(np.isnan(place), facts[keys].merge(twins, "left", keys)["place"], place)
    free = np.isnan(place)
    before = _nearest(
        own.assign(at=own["place"]), facts[free].reset_index(drop=True), [["subject"]]
    )
    passed = np.append(history["time"], np.inf)[before] <= samples["time"][free]
    place[free] = np.where(passed, before + 0.5, -1)

    others = history.assign(place=own["place"].to_numpy(), free=False, asked=-1)
    both = Records.join(
        [others.take(own["evid"].to_numpy() != 0), samples.assign(place=place, free=free)]
    )
    return both.take(np.lexsort((both["time"], both["place"], both["subject"])))


def _refuse_restarts(history: pd.DataFrame, wanted: Array, subjects: pd.Index) -> None:
    back = history["subject"][history.groupby("subject")["time"].diff() < 0]
    if len(unsure := np.intersect1d(back, wanted)):
        raise ValueError(
            f"Time starts again within subjects {listing(subjects[unsure])}, so a time alone is "
            "ambiguous. Pass event records."
        )


def with_covariates(
    records: Records, given: Records, past: Records, old: Data, subjects: pd.Index, names: list[str]
) -> tuple[pd.DataFrame, list[pd.DataFrame]]:
    """The records' table and tables of subjects, with the columns that the request leaves out."""
    covariates, table = old.covariates, records.table.copy(deep=False)
    stored = []
    for fitted, others in zip(covariates.tables, covariates.unobserved[1:], strict=True):
        parts = [each.loc[:, each.columns.isin(names)] for each in (fitted, others)]
        parts = [each[each.index.isin(subjects)] for each in parts]
        stored.append(pd.concat([x for x in parts if len(x)] or parts[:1]).reindex(subjects))
    # Markers may be thousands, so those that only one subject table holds stay in it.
    holders = sum(pd.Index(names).isin(each.columns) * 1 for each in (table, past.table, *stored))
    alone = pd.Index(names)[holders == 1]
    tables = [each.loc[:, each.columns.isin(alone)] for each in stored]
    lacking = [each.isna() for each in tables]

    subject, borrowed = records["subject"], records["source"] < 0
    for name in pd.Index(names).difference([name for each in tables for name in each], sort=False):
        column = table[name] if name in table else pd.Series(np.nan, table.index)
        if name in given.table and not borrowed.any() and column.notna().all():
            continue
        column, told = column.astype(object), np.zeros(len(table), dtype=bool)
        if name in given.table:
            cells = covariates.cells(given.table, name, _present(old, name))
            filled = cells.notna().to_numpy()
            told = np.isin(subject, given["subject"][filled])
            column = column.mask(~told & ~borrowed)
            if (told & borrowed).any() and not _varies(old, name):
                column = column.mask(told & borrowed)
            made = borrowed | records.facts.get("made", False)
            column = _filled(column, told & made, records, given, cells)
        if name in past.table:
            cells = covariates.cells(past.table, name, _present(old, name))
            untold = ~told & ~borrowed
            if old.events:
                changing = cells.groupby(past["subject"]).nunique().loc[lambda n: n > 1].index
                _refuse_restarts(past.facts, np.intersect1d(changing, subject[untold]), subjects)
            column = _filled(column, untold, records, past, cells)
        for each in (each for each in stored if name in each):
            column = column.mask(column.isna() & ~told, each[name].to_numpy(object)[subject])
        table[name] = column.infer_objects()
        if name not in given.table:
            lacking.append(column.isna().groupby(subject).all().to_frame(name).set_axis(subjects))
    if lacking and (gaps := pd.concat(lacking, axis=1)).any(axis=None):
        raise ValueError(
            f"New subjects {listing(subjects[gaps.any(axis=1)])} need the columns "
            f"{listing(gaps.columns[gaps.any()])}."
        )
    return table, tables


def _filled(
    column: pd.Series, where: Array, records: Records, source: Records, cells: pd.Series
) -> pd.Series:
    """The column with its blanks carried forward from the `cells` of other records."""
    blank, usable = np.flatnonzero(where & column.isna()), cells.notna().to_numpy()
    values = column.to_numpy(object, copy=True)
    # A covariate may stand on a row that has no time.
    source = source.assign(time=np.nan_to_num(source["time"], nan=np.inf))
    at = source.nearest(records.facts.iloc[blank], usable)
    values[blank[at >= 0]] = cells.to_numpy(object)[at[at >= 0]]
    return pd.Series(values, column.index, dtype=object)


def _present(data: Data, name: str) -> list[str]:
    """The words that are values of a fitted column, though alone they might mark a missing one."""
    covariates = data.covariates
    holders = [table for table in (covariates.records, *covariates.tables) if name in table]
    words = [covariates.cells(table, name) for table in holders if table[name].dtype.kind == "O"]
    return [str(word) for column in words for word in column.dropna().unique()]


def _varies(data: Data, name: str) -> bool:
    """Whether a column belongs to the records, and not to the subjects."""
    covariates = data.covariates
    if name not in covariates.records:
        return False
    cells = covariates.cells(covariates.records, name)
    return bool(cells.groupby(covariates.owner).nunique().max() > 1)


def with_every_route(table: pd.DataFrame, old: Data) -> pd.DataFrame:
    """Event records that dose each compartment that the fitted ones do, where nothing sees it.

    A curve is traced for the routes that are dosed, and is refused if a parameter then goes
    unused. That would refuse the placebo or the intravenous subjects when asked for alone.
    """
    events, names = Events(table), event_names(table)
    dosed = np.fmax(events.values["CMT"], 1)[events.values["AMT"] > 0]
    if not (lacking := sorted(old.rows.schedule.compartments - set(dosed))):
        return table
    values = dict.fromkeys(DOSE_COLUMNS, 0) | {"AMT": 1, "EVID": 4, "CMT": lacking}
    extra = table.iloc[[-1] * len(lacking)]
    extra = extra.assign(**{names.get(key, key): value for key, value in values.items()})
    return pd.concat([table, extra], ignore_index=True)


def start_times(records: Records, given: Records, old: Data, known: Array, events: bool) -> Array:
    """When each subject's first period starts, which is when an ODE has its initial values.

    A subject of the fit starts when it did there, and a new one when all those did. If they
    differed, it starts as they did: with its first event or response. A time that is only asked
    for is no event.
    """
    schedule, everyone = old.rows.schedule, pd.RangeIndex(len(known))
    fitted = schedule.origin[np.searchsorted(schedule.subject, np.arange(old.n_subjects))]

    def earliest(facts: pd.DataFrame, counted: pd.Series) -> Array:
        first_period = ~facts["starts"].groupby(facts["subject"]).cummax()
        times = facts["time"][counted & first_period].groupby(facts["subject"]).min()
        return times.reindex(everyone).to_numpy()

    event = np.fmin(*(earliest(x, x["evid"] != 0) for x in (records.facts, given.facts)))
    start = np.full(len(known), fitted.min())
    if np.ptp(fitted) > 0:
        own = np.fmin(event, earliest(given.facts, given.facts["response"].notna()))
        start = np.where(np.isnan(own), start, own) if events else np.fmin(own, 0)
    start = np.fmin(np.where(known >= 0, fitted[known], start), event)
    first = records.facts.drop_duplicates("subject").set_index("subject").reindex(everyone)
    return np.where(first["starts"], first["time"], start)
