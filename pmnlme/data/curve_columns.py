"""The data columns that a curve reads, at its observations and at its doses."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pmnlme.data.columns import column_of, to_numbers
from pmnlme.data.doses import AMOUNT
from pmnlme.data.rows import Rows
from pmnlme.data.table import Data
from pmnlme.runtime.arrays import Array


def with_columns(data: Data, names: Sequence[str]) -> Rows:
    """The rows of `data` with these columns."""
    rows, schedule = data.rows, data.rows.schedule
    dosed = len(schedule.doses) > 0
    columns, dose_columns, changing = {}, {}, set()
    for name in names:
        amounts = dosed and name == "dose"
        recorded, varies = _recorded(data, name), False
        if recorded is not None:
            owner, period = data.covariates.owner, schedule.record_period
            varies = _changes(recorded, owner)
            if varies and _changes(recorded, owner if period is None else period):
                changing.add(name)
        try:
            if name not in data.covariates and not amounts:
                raise ValueError(
                    f"The curve's argument {name!r} has no Param or number, so it is read from "
                    f"the data. {data.covariates.unknown(name)}"
                )
            columns[name] = data.column(name)
        except ValueError:
            if not (varies and schedule.dose_record is not None):
                raise
            # The observations need no value if only the doses read it, which tracing will tell.
            columns[name] = np.full(len(rows.time), np.nan)
        if not varies and not _changes(columns[name], rows.subject):
            continue
        if _changes(columns[name], rows.period):
            changing.add(name)
        if amounts:
            dose_columns[name] = schedule.doses[:, AMOUNT]
        elif recorded is None or schedule.dose_record is None:
            dose_columns[name] = np.full(len(schedule.doses), np.nan)
        else:
            dose_columns[name] = _filled(recorded, data.covariates.owner)[schedule.dose_record]
    return replace(rows, columns=columns, dose_columns=dose_columns, changing=frozenset(changing))


def _recorded(data: Data, name: str) -> Array | None:
    """The column on every record; None if it is not theirs."""
    records = data.covariates.records
    if name not in records.columns or (name == "dose" and len(data.rows.schedule.doses)):
        return None
    if data.events:
        return to_numbers(column_of(records, name))
    # A long table's rows with no response are left out, whatever else they hold.
    values = np.full(len(records), np.nan)
    values[data.observed] = to_numbers(column_of(data.table, name))
    return values


def _changes(values: Array, groups: Array) -> bool:
    """Whether any group holds two values. A blank is no value."""
    return bool(pd.Series(values).groupby(groups).nunique().max() > 1)


def _filled(values: Array, owner: Array) -> Array:
    """The column, in which a subject with only one value has it on the blank records too."""
    by_subject = pd.Series(values).groupby(owner)
    return np.where(by_subject.transform("nunique") == 1, by_subject.transform("first"), values)
