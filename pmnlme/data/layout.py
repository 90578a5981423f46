"""From records that have been read to numbered subjects, their covariates and their rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pmnlme.data.alleles import take_alleles
from pmnlme.data.columns import column_of, complete, sort_labels, to_labels, to_numbers
from pmnlme.data.covariates import Covariates
from pmnlme.data.doses import DoseHistory, single_doses
from pmnlme.data.events import ROLES, Events
from pmnlme.data.limits import check_size
from pmnlme.data.matching import match_tables
from pmnlme.data.missing import LeftOut
from pmnlme.data.outputs import number_outputs, output_column
from pmnlme.data.records import Records
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

type Names = Mapping[str, str | None]  # the column in each role: subject, time, response, ...
type Keyed = Sequence[tuple[str | None, pd.DataFrame]]  # by a column; None is the subject's


@dataclass(eq=False, repr=False)
class Layout:
    """What `Data` holds."""

    subjects: pd.Index
    covariates: Covariates
    observed: Array  # the position in `covariates.records` of each row
    rows: Records
    names: Names
    left_out: LeftOut
    events: bool  # whether the records are NONMEM's


def lay_out_table(
    table: pd.DataFrame, names: Names, tables: Keyed, verbatim: bool = False
) -> Layout:
    """A long table, with each subject's rows sorted by time."""
    seen = ~np.isnan(to_numbers(table[names["response"]]))
    reasons = {"no response": int((~seen).sum())}
    covariates, kept, left_out = _number_subjects(
        table, names, seen, tables, reasons, None, verbatim
    )
    observed = np.flatnonzero(seen[kept])
    time = complete(column_of(covariates.records, str(names["time"])).iloc[observed])
    order = np.lexsort((time, covariates.owner[observed]))
    observed, time = observed[order], time[order]
    subject = covariates.owner[observed]
    amount = None if names["dose"] is None else _single_dose(covariates, names["dose"])
    schedule = single_doses(amount, time[np.flatnonzero(np.diff(subject, prepend=-1))])
    rows = _rows(covariates, observed, names, time, schedule, subject, schedule.bounds[subject + 1])
    return Layout(covariates.subjects, covariates, observed, rows, names, left_out, False)


def lay_out_events(
    events: Events,
    tables: Keyed,
    ids: Mapping[str, str] | None = None,
    verbatim: bool = False,
) -> Layout:
    """Event records, with each subject's in their own order. `ids` is as for `match_tables`."""
    check_size("observations", events.seen.sum())
    names = {role: events.names.get(key) for role, key in ROLES.items()} | {"dose": None}
    names["output"] = output_column(events.table[events.seen])
    unseen, flagged = events.samples & ~events.seen, events.values["MDV"] == 1
    reasons = {"no response": (unseen & ~flagged).sum(), "MDV is 1": (unseen & flagged).sum()}
    covariates, kept, left_out = _number_subjects(
        events.table, names, events.seen, tables, reasons, ids, verbatim
    )
    schedule, period, last = events.schedule(kept, covariates.owner)
    at = np.flatnonzero(events.seen[kept])
    time = events.values["TIME"][kept[at]]
    rows = _rows(covariates, at, names, time, schedule, period[at], last[at])
    return Layout(covariates.subjects, covariates, at, rows, names, left_out, True)


def _number_subjects(
    table: pd.DataFrame,
    names: Names,
    seen: Array,
    keyed: Keyed,
    reasons: Mapping[str, int],
    ids: Mapping[str, str] | None,
    verbatim: bool,
) -> tuple[Covariates, Array, LeftOut]:
    """The subjects with a record that is `seen`, their records' positions, and what is left."""
    subject = str(names["subject"])
    labels = to_labels(table[subject], exact=verbatim)
    named = labels.notna().to_numpy()
    if (blank := seen & ~named).any():
        raise ValueError(f"Column {subject!r} is blank in rows {listing(table.index[blank])}.")
    if not seen.any():
        raise ValueError(f"Column {names['response']!r} holds no observation.")
    subjects = sort_labels(labels[seen]).rename("subject")
    check_size("subjects", len(subjects))
    idle = labels.nunique() - len(subjects)
    totals = {"subjects": idle, "rows": sum(reasons.values())}
    owner = subjects.get_indexer(pd.Index(labels))
    kept = np.argsort(owner, kind="stable")[(owner < 0).sum() :]
    own = (each for key, each in keyed if key in (None, subject))
    table, *tables = (each.copy(deep=False) for each in (table, *own))
    alleles = take_alleles([table, *tables])
    matched, others = match_tables(tables, subject, subjects, ids=ids, exact=verbatim)
    unobserved = (table[(owner < 0) & named], *others)
    covariates = Covariates(
        subjects, table.iloc[kept], owner[kept], matched, unobserved, alleles, verbatim
    )
    for key, each in keyed:
        if key is not None and key != subject:
            covariates = covariates.with_group_table(key, each)
    return covariates, kept, LeftOut(totals, {**reasons, "subjects with no observation": idle})


def _single_dose(covariates: Covariates, name: str) -> Array:
    try:
        amount = to_numbers(covariates.by_subject(name))
    except ValueError as error:
        raise ValueError(
            f"dose= needs one amount for each subject; use Data.from_nonmem for several. {error}"
        ) from None
    if len(wrong := covariates.subjects[amount < 0]):
        raise ValueError(f"{name!r} is negative for subjects {listing(wrong)}.")
    return amount


def _rows(
    covariates: Covariates,
    observed: Array,
    names: Names,
    time: Array,
    schedule: DoseHistory,
    period: Array,
    last: Array,
) -> Records:
    """The `observed` records, with one segment for each subject and one level."""
    table, subject = covariates.records.iloc[observed], covariates.owner[observed]
    response = to_numbers(column_of(table, str(names["response"])))
    flag, limit = names["censored"], names.get("limit")
    side = np.nan_to_num(to_numbers(table[flag])) if flag else np.zeros(len(table))
    if (bad := ~np.isin(side, (-1, 0, 1))).any():
        raise ValueError(
            f"Column {flag!r} must be 1 (below the limit), -1 (above it) or 0, but rows "
            f"{listing(table.index[bad])} hold {listing(np.unique(side[bad]))}."
        )
    far = to_numbers(table[limit]) if limit else np.full(len(table), np.nan)
    if (bad := side * (response - far) < 0).any():
        raise ValueError(
            f"{limit} lies on the wrong side of the response in rows "
            f"{listing(table.index[bad])}: it is the far end of the censored interval."
        )
    far = np.where(np.isnan(far) | (side == 0), np.where(side < 0, np.inf, -np.inf), far)
    output, outputs = number_outputs(table, names.get("output"))
    labels = np.arange(len(covariates.subjects))[:, None]
    fields = subject, subject, output, time, response, side, far, period, last, labels, schedule
    return Records(*fields, outputs=outputs)
