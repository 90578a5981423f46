"""The rows at which to predict or simulate."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.data.cells import Array, listing, to_labels, to_numbers
from pmnlme.data.covariates import Covariates, text_columns
from pmnlme.data.rows import Rows
from pmnlme.data.table import Data
from pmnlme.likelihood.population import Population


@dataclass(frozen=True)
class Targets:
    """Rows to evaluate, with their subjects' covariates.

    `known` is each subject's number in the fitted data, or -1. `measured` marks the rows that
    hold a real response. `order` puts the rows in the order that the user gave, under `index`.
    """

    data: Data
    rows: Rows
    covariates: Covariates | None  # None for the fitted subjects as they were
    known: Array
    measured: Array
    order: Array
    index: pd.Index

    @classmethod
    def read(
        cls, population: Population, new: Data | pd.DataFrame | None, times: Any = None
    ) -> Self:
        """The fitted rows, new data or a new table; at `times` for each subject if given."""
        model, old = population.model, population.model.data
        if isinstance(new, pd.DataFrame):
            targets = cls._from_table(population, new, times is not None)
        elif new is None or isinstance(new, Data):
            data = new or old
            known, rows = old.subjects.get_indexer(data.subjects), model.rows_for(data)
            covariates = None if new is None else data.covariates
            targets = cls(
                data,
                rows,
                covariates,
                known,
                np.ones(data.n_obs, bool),
                np.arange(data.n_obs),
                data.table.index,
            )
        else:
            raise ValueError(f"New data must be a DataFrame or a Data, not {type(new).__name__}.")
        return targets if times is None else targets._at(times)

    def _at(self, times: Any) -> Self:
        times = to_numbers(pd.Series(np.atleast_1d(times), name="times"))
        if not len(times) or np.isnan(times).any():
            raise ValueError("times must hold numbers.")
        count = len(self.known)
        rows = at_times(
            self.rows,
            self.data.subjects,
            np.repeat(np.arange(count), len(times)),
            np.tile(times, count),
        )
        order = np.arange(len(rows.time))
        return replace(
            self, rows=rows, measured=order < 0, order=order, index=pd.RangeIndex(len(order))
        )

    @classmethod
    def _from_table(cls, population: Population, table: pd.DataFrame, any_time: bool) -> Self:
        model, old = population.model, population.model.data
        subject, time, response = (str(old.names[role]) for role in ("subject", "time", "response"))
        wanted = [
            *model.columns_read,
            *(name for each in population.designs.values() for name in each.columns_read),
        ]
        wanted += filter(None, [old.names["dose"]])
        index, table = table.index, _respell(table, [*wanted, *filter(None, old.names.values())])
        records = old.events and "AMT" in table.columns.str.upper()
        if subject not in table:
            table[subject] = (
                [f"new {at + 1}" for at in table.index] if any_time and not records else "new"
            )
        if any_time and time not in table:
            table[time] = 0.0
        if any_time and records:
            # A regimen needs no observation, but a subject of `Data` does.
            last = table.drop_duplicates(subject, keep="last")[[subject, time]]
            table = pd.concat([table, last]).sort_index(kind="stable").reset_index(drop=True)
            index = table.index
        given = (
            to_numbers(table[response]).copy() if response in table else np.full(len(table), np.nan)
        )
        table[response] = np.nan_to_num(given)
        for name in filter(table.__contains__, (old.names["censored"], old.names.get("limit"))):
            table[name] = np.where(np.isnan(given), np.nan, to_numbers(table[name]))

        # Subjects of the fit bring along whatever the table leaves out.
        labels = to_labels(table[subject])
        lacking = [name for name in dict.fromkeys(wanted) if name not in table]
        familiar = labels.isin(old.subjects).all()
        if lacking and not familiar:
            raise ValueError(
                f"New subjects {listing(labels[~labels.isin(old.subjects)].unique())} need the "
                f"columns {listing(lacking)}."
            )
        borrowed = (
            pd.DataFrame({name: old.covariates.by_subject(name) for name in lacking})
            if lacking
            else None
        )
        if records:
            flags = [name for name in table if name.upper() == "MDV"]
            given[
                np.any(
                    [to_numbers(table[name]) == 1 for name in flags]
                    or [np.zeros(len(table), bool)],
                    axis=0,
                )
            ] = np.nan
            data = Data.from_nonmem(table.drop(columns=flags), covariates=borrowed)
        else:
            censored = old.names["censored"] if old.names["censored"] in table else None
            data = Data(
                table,
                subject=subject,
                time=time,
                response=response,
                dose=old.names["dose"],
                censored=censored,
                covariates=borrowed,
            )
        known = old.subjects.get_indexer(data.subjects)
        if old.events and not records and len(old.rows.schedule.doses):
            if not familiar:
                raise ValueError(
                    "New subjects need their dose records: give AMT, as in the fitted data."
                )
            dosed = at_times(old.rows, old.subjects, known[data.rows.subject], data.rows.time)
            data.rows = replace(
                data.rows, period=dosed.period, last=dosed.last, schedule=dosed.schedule
            )
        position = data.table.index.to_numpy()
        order = np.argsort(position)
        return cls(
            data,
            model.rows_for(data),
            data.covariates,
            known,
            ~np.isnan(given[position]),
            order,
            index[position[order]],
        )

    def frame(self, **columns: Array) -> pd.DataFrame:
        """Values for each row, beside its subject and time."""
        place = {"subject": self.data.subjects[self.rows.subject], "time": self.rows.time}
        return pd.DataFrame(place | columns).iloc[self.order].set_axis(self.index)


def _respell(table: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """A fresh table in which these names are found even in another case, or in the index."""
    table = text_columns(table)
    spelling = {name.lower(): name for name in names if name not in table}
    table = table.reset_index(drop=str(table.index.name).lower() not in spelling)
    return table.rename(
        columns=lambda name: name if name in names else spelling.get(name.lower(), name)
    )


def at_times(rows: Rows, labels: pd.Index, subject: Array, time: Array) -> Rows:
    """Rows of the same subjects and doses at other times; data columns carry forward.

    A time that a row already has keeps that row's place among the doses. Any other follows a
    dose that is given at the same time.
    """
    same, origin = np.diff(rows.subject) == 0, rows.schedule.origin
    if (
        restarts := same & (np.diff(rows.period) > 0) & (origin[rows.period[1:]] < rows.time[:-1])
    ).any():
        raise ValueError(
            "Time starts again within subjects "
            f"{listing(labels[np.unique(rows.subject[1:][restarts])])}, "
            "so a time alone is ambiguous. Pass event records."
        )
    pairs = np.dtype([("subject", np.int64), ("time", float)])

    def latest(owner: Array, when: Array) -> Array:
        """The subject's last entry at or before each time, or else its first."""
        found = np.searchsorted(
            np.rec.fromarrays([owner, when], pairs),
            np.rec.fromarrays([subject, time], pairs),
            side="right",
        )
        return np.maximum(found - 1, np.searchsorted(owner, subject))

    period = latest(rows.schedule.subject, origin)
    picked = rows.pick(latest(rows.subject, rows.time))
    same = picked.time == time
    last = np.where(same, picked.last, rows.schedule.given_by(period, time))
    return replace(picked, time=time, period=np.where(same, picked.period, period), last=last)
