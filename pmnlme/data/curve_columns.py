"""The data columns that a curve reads, at its observations and at its doses."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from pmnlme.data.columns import changes_within, column_of, complete, numbers_in, to_numbers
from pmnlme.data.doses import AMOUNT, COMPARTMENT, TIME
from pmnlme.data.records import Records
from pmnlme.data.table import Data
from pmnlme.runtime.arrays import Array


def with_columns(data: Data, names: Sequence[str], gapped: Collection[str] = ()) -> Records:
    """The rows of `data` with these columns, of which the `gapped` may have blanks."""
    rows, covariates, schedule = data.rows, data.covariates, data.rows.schedule
    columns, dose_columns, changing, histories = {}, {}, set(), {}
    period: Array | None
    for name in names:
        if name == "dose" and rows.n_doses:
            columns[name], at_doses = _bolus(rows), schedule.doses[:, AMOUNT]
            values, subject, period, time = columns[name], rows.subject, rows.period, rows.time
        elif name in covariates.records:
            # A long table's rows with no response are left out, whatever else they hold.
            cells, subject = column_of(covariates.records, name), covariates.owner
            values, period = np.full(len(cells), np.nan), schedule.record_period
            counted = slice(None) if data.events else data.observed
            values[counted] = to_numbers(cells.iloc[counted])
            time = numbers_in(covariates.records[str(data.names["time"])])
            columns[name], at_doses = values[data.observed], np.full(rows.n_doses, np.nan)
            if data.events:
                at_doses = _filled(values, subject)[schedule.dose_record]
        elif name in covariates:
            columns[name] = to_numbers(covariates.by_subject(name))[rows.subject]
            continue
        else:
            raise ValueError(
                f"The {'observation model' if name in gapped else 'curve'}'s argument {name!r} has "
                f"no Param or number, so it is read from the data. {covariates.unknown(name)}"
            )
        varies = len(changes_within(values, subject)) > 0
        if not varies and np.isnan(columns[name]).any():
            own = covariates.by_subject(name, strict=name not in gapped)
            columns[name] = to_numbers(own)[rows.subject]
        if varies:
            # Event records need no value on observations if only doses read it, as tracing tells.
            if not data.events and name not in gapped and np.isnan(columns[name]).any():
                complete(data.table[name])
            dose_columns[name], known = at_doses, ~np.isnan(values)
            histories[name] = subject[known], time[known], values[known]
            if period is None or len(changes_within(values, period)):
                changing.add(name)
    return replace(
        rows,
        columns=columns,
        dose_columns=dose_columns,
        changing=frozenset(changing),
        histories=histories,
    )


def _bolus(rows: Records) -> Array:
    """The amount of each row's one dose, or 0 before it is given."""
    schedule = rows.schedule
    plain = np.delete(schedule.doses, [AMOUNT, COMPARTMENT], axis=1)
    if plain.any() or (np.diff(schedule.bounds) != 1).any() or len(rows.compartments) > 1:
        raise ValueError(
            "The curve's `dose` argument stands for one bolus at time 0, but these records "
            "hold other dosing. Give the curve a `doses` argument and use doses.remaining()."
        )
    doses, given = schedule.doses[rows.period], rows.last > schedule.bounds[rows.period]
    return doses[:, AMOUNT] * (given | (rows.time > doses[:, TIME]))


def _filled(values: Array, owner: Array) -> Array:
    """The column, in which a subject with only one value has it on the blank records too."""
    by_subject = pd.Series(values).groupby(owner)
    return np.where(by_subject.transform("nunique") == 1, by_subject.transform("first"), values)
