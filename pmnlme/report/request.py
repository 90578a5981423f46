"""A table to predict, read as the fitted data were: in their names, labels and alleles."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.alleles import align, take_alleles, warn_of_unknown_alleles
from pmnlme.data.clock import ORDERS
from pmnlme.data.columns import column_of, tidy, to_labels, to_numbers
from pmnlme.data.event_reader import plain_header
from pmnlme.data.events import EVENT_COLUMNS, ROLES, Events, check_flags, event_names
from pmnlme.data.labels import as_id, as_text, as_value, fold, recode
from pmnlme.data.matching import text_columns
from pmnlme.data.missing import with_numbers
from pmnlme.data.outputs import output_names
from pmnlme.data.table import Data
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


@dataclass(frozen=True)
class Request:
    """Plain records, numbered from 0, whose subject column holds labels in the fit's spelling.

    `asked` lists the records to predict, in the order of the answer, under `index`. The response
    is a number on the records that hold a real one, and NaN on the rest. `shown` is the same
    records with all the user's columns.
    """

    table: pd.DataFrame
    tables: Sequence[pd.DataFrame]  # with one row for each subject
    names: Mapping[str, str | None]
    events: bool
    asked: Array
    index: pd.Index
    shown: pd.DataFrame
    labelled: bool = True  # whether the subjects' labels are the user's

    @classmethod
    def from_data(cls, new: Data, old: Data, wanted: Sequence[str]) -> Self:
        """The observations of other data."""
        covariates, names = new.covariates, dict(new.names)
        subjects = _subjects(
            pd.Series(new.subjects), covariates.records[str(names["subject"])], old
        )
        spread = (each.spread(wanted, new.subjects) for each in covariates.grouped)
        table, *tables = (
            _respell(each, wanted) for each in (covariates.records, *covariates.tables, *spread)
        )
        table = table.reset_index(drop=True)
        table[str(names["subject"])] = subjects.array[covariates.owner]
        if new.reader.zero:
            table[str(names["time"])] = _on_fitted_clock(new, old, subjects)
        response = np.full(len(table), np.nan)
        response[new.observed] = new.rows.response
        table[str(names["response"])] = response
        # A long table with no dose of its own holds more samples of whatever was fitted.
        events = new.events or (old.events and names["dose"] is None)
        if events and not new.events:
            moves = {names[role]: key for role, key in ROLES.items() if names.get(role)}
            unmeant = table.columns.str.upper().isin(EVENT_COLUMNS) & ~table.columns.isin(moves)
            table = table.loc[:, ~unmeant].rename(columns=moves)
        elif not events:
            names["dose"] = names["dose"] or old.names["dose"]
        tables = [each.set_axis(pd.Index(subjects, name="subject")) for each in tables]
        request = cls(
            table, tables, names, events, new.observed, new.table.index, covariates.records
        )
        return request._narrowed(old, wanted, covariates.alleles)

    @classmethod
    def from_table(
        cls,
        given: pd.DataFrame,
        old: Data,
        wanted: Sequence[str],
        timed: bool,
        groups: Sequence[str],
    ) -> Self:
        """The rows of a table, which needs no response; and no time unless it is `timed`.

        With no subject column, rows that differ in any column of `groups` are of other subjects.
        """
        subject, time, response = (str(old.names[role]) for role in ("subject", "time", "response"))
        table = text_columns(given)
        alleles = take_alleles([table])
        table = plain_header(table) if old.events else table
        spelt = [*wanted, *filter(None, old.names.values())]
        table = _with_index(table, [*spelt, *old.reader.columns], subject)
        renamed = {fold(name) for name in old.reader.rename(table).columns.tolist()}
        dosed = old.events and "amt" in renamed
        if not (labelled := fold(subject) in renamed):
            apart = not timed and not dosed
            table[subject] = [f"new {at + 1}" for at in table.index] if apart else "new"
            for name in () if apart else filter(table.__contains__, groups):
                table[subject] += " " + to_labels(table[name]).ffill().bfill().fillna("")
        if not timed and fold(time) not in renamed:
            table = table.loc[:, ~table.columns.str.upper().isin(ORDERS)] if old.events else table
            table[time] = 0.0
        if old.events:
            table = old.reader.clean(table, subjects=known_labels(old)).table
        table = _respell(table, spelt)
        index, shown = given.index[table.index], table.reset_index(drop=True)
        table = with_numbers(shown, [subject, time, response])
        labels = to_labels(column_of(table, subject), exact=True)
        if labels.isna().any():
            raise ValueError(
                f"Column {subject!r} is blank in rows {listing(index[labels.isna()])}."
            )
        table[subject] = _subjects(labels, table[subject], old)
        table[time] = to_numbers(column_of(table, time))
        if response not in table:
            table[response] = shown[response] = np.nan
        for name in filter(table.__contains__, (old.names["censored"], old.names.get("limit"))):
            table[name] = table[name].mask(tidy(table[response]).isna())
        asked = np.ones(len(table), dtype=bool)
        if old.events:
            events = Events(table)
            check_flags(table[events.seen])
            events.check_nothing_is_lost()
            asked = events.samples
        table[response] = events.response if old.events else to_numbers(table[response])
        names = {**old.names} | {
            x: None for x in ("censored", "output") if old.names.get(x) not in table
        }
        rows = np.flatnonzero(asked)
        request = cls(table, [], names, old.events, rows, index[rows], shown, labelled)
        return request._narrowed(old, wanted, alleles)

    def _narrowed(self, old: Data, wanted: Sequence[str], alleles: str) -> Self:
        """With only the columns that are read, and markers counted as in the fit."""
        table, names = self.table, self.names
        if self.events:
            fitted = event_names(old.covariates.records) if old.events else {}
            table = table.rename(
                columns={name: fitted.get(key, key) for key, name in event_names(table).items()}
            )
            own = event_names(table)
            output = next((x for x in table if x.upper() == str(names.get("output")).upper()), None)
            names = {"subject": own["ID"], "time": own["TIME"], "response": own["DV"], "dose": None}
            names["output"] = output
            wanted = [*wanted, *own.values(), *output_names(table)]
        read = [*wanted, *names.values()]
        parts = [each.loc[:, each.columns.isin(read)] for each in (table, *self.tables)]
        fitted_alleles = old.covariates.alleles
        table, *tables = (align(each, alleles, fitted_alleles) for each in parts)
        columns = table.columns.append([each.columns for each in tables])
        warn_of_unknown_alleles(columns, alleles, fitted_alleles)
        return replace(self, table=table, tables=tables, names=names)


def _on_fitted_clock(new: Data, old: Data, subjects: pd.Series) -> Array:
    """The times of records read from dates, counted from the fit's start for its own subjects."""
    old.reader.check_clock(new.reader, subjects[subjects.isin(known_labels(old))])
    own = [new.reader.zero[label] for label in new.subjects]
    fitted = [old.reader.zero.get(label, zero) for label, zero in zip(subjects, own, strict=True)]
    later = np.subtract(own, fitted) @ [24, 1]
    times = to_numbers(new.covariates.records[str(new.names["time"])])
    return np.round(times + later[new.covariates.owner], 10)


def known_labels(data: Data) -> pd.Index:
    """The subjects that the data were told about, with or without an observation."""
    records, *tables = data.covariates.unobserved
    if not any(map(len, data.covariates.unobserved)):
        return data.subjects
    idle = to_labels(records[str(data.names["subject"])], exact=data.covariates.verbatim)
    others = [pd.Index(each, dtype="str") for each in (idle, *(table.index for table in tables))]
    return data.subjects.append(others).unique()


def _subjects(labels: pd.Series, column: pd.Series, old: Data) -> pd.Series:
    """The labels as the fit spells them. 01 is 1 only where one table holds numbers, not text."""
    fitted = old.covariates.records[str(old.names["subject"])]
    numbers = any(each.dtype.kind in "iuf" for each in (column, fitted))
    if old.events:
        numbers = "f" in (column.dtype.kind, fitted.dtype.kind)
    known = known_labels(old)
    labels = recode(labels, known, as_value if numbers else as_id if old.events else as_text)
    return labels.where(known.get_indexer(pd.Index(labels)) >= 0, to_labels(labels))


def _with_index(table: pd.DataFrame, names: Sequence[str], subject: str) -> pd.DataFrame:
    """The table numbered from 0, with those levels of its index that are `names` as columns."""
    present, table = set(map(fold, table.columns.tolist())), table.copy(deep=False)
    for at, level in enumerate(table.index.names):
        # Genotypes and principal components call their index "subject".
        name = subject if level == "subject" else str(level)
        if fold(name) in set(map(fold, names)) - present:
            table[name] = table.index.get_level_values(at)
    return table.reset_index(drop=True)


def _respell(table: pd.DataFrame, names: Sequence[str]) -> pd.DataFrame:
    """The table with these names found even in another letter case or Unicode form."""
    exact, spelling = set(names), {fold(name): name for name in names if name not in table}
    if not spelling:
        return table
    return table.rename(columns=lambda x: x if x in exact else spelling.get(fold(x), x))
