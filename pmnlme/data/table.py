"""The data of an analysis."""

import copy
import hashlib
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.columns import column_of, sort_labels, to_labels, to_numbers
from pmnlme.data.covariates import (
    Covariates,
    Tables,
    as_tables,
    match_tables,
    take_alleles,
    text_columns,
)
from pmnlme.data.doses import AMOUNT, COMPARTMENT, TIME, no_doses, single_doses
from pmnlme.data.event_files import read_events
from pmnlme.data.event_reader import EventReader, plain_header
from pmnlme.data.events import Events, check_flags
from pmnlme.data.limits import check_size
from pmnlme.data.missing import LeftOut, with_numbers, without_codes
from pmnlme.data.rows import Rows
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_ROLES = {"subject": "ID", "time": "TIME", "response": "DV", "censored": "CENS", "limit": "LIMIT"}


class Data:
    """Repeated measurements on subjects.

    Parameters
    ----------
    table
        A long table with one row for each observation. Its other columns can be used by name,
        as covariates or as arguments of the curve.
    subject, time, response
        Column names. Rows with no response are left out and counted in `left_out`.
    dose
        The column that holds each subject's one dose, given at time 0.
    censored
        A column that is 1 where the response holds a lower limit that the value fell below,
        -1 where it holds an upper limit, and 0 otherwise.
    covariates
        One table or a list of them, with one row for each subject, matched by label on the
        subject column or else on the index. `Genotypes` stand for their table.

    Attributes
    ----------
    subjects : pandas.Index
        The subjects' labels as text, sorted.
    left_out : dict
        How many ``"rows"`` had no response or were commented out or ignored, how many
        ``"subjects"`` had no observation, and any values of DV on records that are no
        observations. ``left_out.reasons`` has a count for each reason.
    """

    subjects: pd.Index
    covariates: Covariates
    rows: Rows
    names: Mapping[str, str | None]
    left_out: LeftOut
    events: bool = False  # whether the records are NONMEM's
    reader: EventReader = EventReader()  # how they were read
    observed: Array  # the position in `covariates.records` of each row

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        subject: str,
        time: str,
        response: str,
        dose: str | None = None,
        censored: str | None = None,
        covariates: Tables = None,
    ) -> None:
        if not isinstance(table, pd.DataFrame):
            raise ValueError(f"table must be a pandas DataFrame, not {type(table).__name__}.")
        check_size("observations", len(table))
        table, subject, time, response = text_columns(table), str(subject), str(time), str(response)
        dose, censored = (None if name is None else str(name) for name in (dose, censored))
        self.names = dict(
            subject=subject, time=time, response=response, dose=dose, censored=censored
        )
        for name in (subject, time, response, censored):
            if name is not None:
                column_of(table, name)
        if censored is not None:
            blank = table[np.isnan(to_numbers(table[response]))]
            if len(lost := blank.index[np.nan_to_num(to_numbers(blank[censored])) != 0]):
                raise ValueError(
                    f"Rows {listing(lost)} are censored by {censored!r}, but {response!r} is "
                    "missing. Put the limit there, or drop those rows."
                )
        tables = [with_numbers(each, _spellings(each, subject)) for each in as_tables(covariates)]
        self._lay_out_table(with_numbers(table, [subject, time, response, censored]), tables)
        self._check_some_are_measured()

    def _lay_out_table(
        self, table: pd.DataFrame, tables: Sequence[pd.DataFrame], verbatim: bool = False
    ) -> None:
        time, response = str(self.names["time"]), str(self.names["response"])
        dose, censored = self.names["dose"], self.names["censored"]
        seen = ~np.isnan(to_numbers(table[response]))
        self._index(table, seen, tables, {"no response": int((~seen).sum())}, None, verbatim)

        times = self._complete(time)
        order = np.lexsort((times, self.covariates.owner[self.observed]))
        self.observed, times = self.observed[order], times[order]
        owner = self.covariates.owner[self.observed]
        first_time = times[np.searchsorted(owner, np.arange(self.n_subjects))]
        schedule = no_doses(first_time)
        if dose is not None:
            schedule = single_doses(self._single_dose(dose), first_time)
        flags, limit = self._censoring(censored, None)
        values = self._complete(response)
        self.rows = Rows(
            owner, times, values, flags, limit, owner, schedule.bounds[owner + 1], schedule
        )

    @classmethod
    def from_nonmem(
        cls,
        table_or_path: pd.DataFrame | str | PathLike[str],
        *,
        covariates: Tables = None,
        columns: Mapping[str, str | None] | None = None,
        ignore: str | Sequence[str] | None = None,
        returning_ids: str | None = None,
        date_order: str | None = None,
        missing: float | Sequence[float] | None = -99,
    ) -> Self:
        """Read NONMEM-style event records from a table or a text file.

        ID, TIME, DV, AMT, EVID, MDV, CMT, RATE, DUR, ADDL, II, SS, CENS, LIMIT and DATE (or DAT1,
        DAT2, DAT3) have NONMEM's meanings, in any letter case. Other columns can be used as
        covariates. Dates and clock times become hours since the subject's first record.

        Parameters
        ----------
        table_or_path
            The records. Rows that are commented out with a C are left out and counted.
        covariates
            As for `Data`.
        columns
            New names for columns, such as ``{"CONC": "DV"}``. None drops a column.
        ignore
            A condition or a list of them, such as ``"BLQ == 1"`` or ``"BLQ.EQ.1"``. Rows that meet
            any are left out and counted. A single character leaves out rows that start with it.
        returning_ids
            What an ID means that comes back after other subjects' records: ``"new"`` for another
            subject, as in NONMEM, or ``"same"``. By default it is an error.
        date_order
            ``"mdy"``, ``"dmy"``, ``"ymd"`` or ``"ydm"``, in place of the order that the name of
            the date column implies.
        missing
            The numbers that stand for a missing value, here and in `covariates`.
        """
        reader = EventReader.checked(columns, ignore, returning_ids, date_order, missing)
        source = table_or_path
        if isinstance(source, str | PathLike):
            source = read_events(source, reader.columns, reader.marks)
        table = plain_header(source)
        found = reader.resolve(table).clean(table, untyped=source is not table_or_path)
        check_flags(found.table)
        events, self = Events(found.table), cls.__new__(cls)
        events.check_nothing_is_lost()
        tables = []
        for each in as_tables(covariates):
            ids = _spellings(each, "ID")
            tables.append(without_codes(with_numbers(each, ids), reader.missing, ids))
        self._lay_out_events(events, tables, found.renamed)
        self._check_some_are_measured()
        limits = self.rows.response[self.rows.censored == 1]
        renamed = "CENS" in (str(name).upper() for name in found.reader.columns.values())
        if renamed and (limits == 0).any() and self.rows.response.min() == 0:
            raise ValueError(
                "DV is 0 on rows that are flagged as below the limit, where it must hold the "
                "limit. Put it there; if the limit is 0, call the column CENS in the table itself."
            )

        own, unused = self.left_out, {k: n for k, n in events.unused_responses.items() if n}
        rows, subjects = own["rows"] + sum(found.reasons.values()), own["subjects"] + found.subjects
        self.reader, self.left_out = (
            found.reader,
            LeftOut(
                {"rows": rows, "subjects": subjects, **unused},
                {
                    **found.reasons,
                    **own.reasons,
                    **unused,
                    "subjects ignored whole": found.subjects,
                },
            ),
        )
        return self

    @classmethod
    def _of_records(
        cls,
        records: pd.DataFrame,
        names: Mapping[str, str | None] | None,
        tables: Sequence[pd.DataFrame],
        verbatim: bool,
    ) -> Self:
        """From records that have been read already, so that no rule of reading applies twice.

        `names` gives the columns of a long table, and is None for event records.
        """
        self = cls.__new__(cls)
        if names is None:
            self._lay_out_events(Events(records), tables, None, verbatim)
        else:
            self.names = dict(names)
            self._lay_out_table(records, tables, verbatim)
        return self

    def _lay_out_events(
        self,
        events: Events,
        tables: Sequence[pd.DataFrame],
        ids: Mapping[str, str] | None,
        verbatim: bool = False,
    ) -> None:
        check_size("observations", events.seen.sum())
        self.names = {role: events.names.get(key) for role, key in _ROLES.items()} | {"dose": None}
        self.events = True
        unseen, flagged = events.samples & ~events.seen, events.values["MDV"] == 1
        reasons = {"no response": (unseen & ~flagged).sum(), "MDV is 1": (unseen & flagged).sum()}
        kept = self._index(events.table, events.seen, tables, reasons, ids, verbatim)
        schedule, period, last = events.schedule(kept, self.covariates.owner)
        at = self.observed
        measured = events.values["TIME"][kept][at], self._complete(events.names["DV"])
        censoring = self._censoring(self.names["censored"], self.names["limit"])
        self.rows = Rows(
            self.covariates.owner[at], *measured, *censoring, period[at], last[at], schedule
        )

    def _index(
        self,
        table: pd.DataFrame,
        seen: Array,
        tables: Sequence[pd.DataFrame],
        reasons: Mapping[str, int],
        ids: Mapping[str, str] | None,
        verbatim: bool,
    ) -> Array:
        """Number the subjects that have an observation; return the records that are theirs."""
        subject = str(self.names["subject"])
        labels = to_labels(table[subject], exact=verbatim)
        if (nameless := seen & labels.isna().to_numpy()).any():
            raise ValueError(
                f"Column {subject!r} is blank in rows {listing(table.index[nameless])}."
            )
        if not seen.any():
            raise ValueError(f"Column {self.names['response']!r} holds no observation.")
        self.subjects = sort_labels(labels[seen]).rename("subject")
        check_size("subjects", len(self.subjects))
        idle = labels.nunique() - len(self.subjects)
        self.left_out = LeftOut(
            {"subjects": idle, "rows": sum(reasons.values())},
            {**reasons, "subjects with no observation": idle},
        )
        owner = self.subjects.get_indexer(pd.Index(labels))
        kept = np.flatnonzero(owner >= 0)
        kept = kept[np.argsort(owner[kept], kind="stable")]
        table, *tables = (each.copy(deep=False) for each in (table, *tables))
        alleles = take_alleles([table, *tables])
        matched, others = match_tables(tables, subject, self.subjects, ids=ids, exact=verbatim)
        unobserved = (table[(owner < 0) & labels.notna().to_numpy()], *others)
        self.covariates = Covariates(
            self.subjects, table.iloc[kept], owner[kept], matched, unobserved, alleles, verbatim
        )
        self.observed = np.flatnonzero(seen[kept])
        return kept

    def _check_some_are_measured(self) -> None:
        if self.rows.censored.all():
            flag = self.names["censored"]
            raise ValueError(f"Column {flag!r} marks every observation as censored.")

    def _complete(self, name: str) -> Array:
        cells = column_of(self.table, name)
        values = to_numbers(cells)
        if np.isnan(values).any():
            raise ValueError(
                f"Column {name!r} is blank in rows {listing(cells.index[np.isnan(values)])}. "
                "Fill it in or drop those rows."
            )
        return values

    def _single_dose(self, name: str) -> Array:
        try:
            amount = to_numbers(self.covariates.by_subject(name))
        except ValueError as error:
            raise ValueError(
                "dose= needs one amount for each subject; use Data.from_nonmem "
                f"for several. {error}"
            ) from None
        if (amount < 0).any():
            raise ValueError(
                f"{name!r} is negative for subjects {listing(self.subjects[amount < 0])}."
            )
        return amount

    def _censoring(self, flag: str | None, limit: str | None) -> tuple[Array, Array]:
        table = self.table
        flags = np.nan_to_num(to_numbers(table[flag])) if flag else np.zeros(len(table))
        if (bad := ~np.isin(flags, (-1, 0, 1))).any():
            raise ValueError(
                f"Column {flag!r} must be 1 (below the limit), -1 (above it) or 0, but rows "
                f"{listing(table.index[bad])} hold {listing(np.unique(flags[bad]))}."
            )
        far = to_numbers(table[limit]) if limit else np.full(len(table), np.nan)
        if (bad := flags * (to_numbers(table[str(self.names["response"])]) - far) < 0).any():
            raise ValueError(
                f"{limit} lies on the wrong side of the response in rows "
                f"{listing(table.index[bad])}: it is the far end of the censored interval."
            )
        return flags, np.where(
            np.isnan(far) | (flags == 0), np.where(flags < 0, np.inf, -np.inf), far
        )

    @property
    def table(self) -> pd.DataFrame:
        """The user's rows that hold an observation, in the order used by every result."""
        return self.covariates.records.iloc[self.observed]

    @property
    def n_subjects(self) -> int:
        """The number of subjects with an observation."""
        return len(self.subjects)

    @property
    def n_obs(self) -> int:
        """The number of observations, censored ones included."""
        return len(self.observed)

    def column(self, name: str) -> Array:
        """A numeric argument of a curve, with one value for each observation."""
        if name == "dose" and len(self.rows.schedule.doses):
            return self._dose_column()
        if name in self.covariates.records.columns:
            values = pd.Series(to_numbers(column_of(self.table, name)))
            if values.notna().all() or values.groupby(self.rows.subject).nunique().max() > 1:
                return self._complete(name)
        return to_numbers(self.covariates.by_subject(name))[self.rows.subject]

    def _dose_column(self) -> Array:
        schedule = self.rows.schedule
        plain = np.delete(schedule.doses, [AMOUNT, COMPARTMENT], axis=1)
        if plain.any() or (np.diff(schedule.bounds) != 1).any() or len(schedule.compartments) > 1:
            raise ValueError(
                "The curve's `dose` argument stands for one bolus at time 0, but these records "
                "hold other dosing. Give the curve a `doses` argument and use doses.remaining()."
            )
        given = self.rows.last > schedule.bounds[self.rows.period]
        doses = schedule.doses[self.rows.period]
        return doses[:, AMOUNT] * (given | (self.rows.time > doses[:, TIME]))

    def keep(self, columns: Iterable[str]) -> Self:
        """The same data with only these of the subject tables' columns, and every record."""
        other = copy.copy(self)
        other.covariates = self.covariates.keep([*columns, self.names["dose"]])
        return other

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the observations and doses, whatever the order of rows and subjects."""
        rows = self.rows
        doses = rows.schedule.doses
        given = doses[:, AMOUNT] > 0
        totals = np.zeros(self.n_subjects, dtype=np.uint64)
        for owner, part in (
            (rows.subject, np.column_stack([rows.time, rows.response, rows.censored, rows.limit])),
            (rows.schedule.subject[rows.schedule.period[given]], doses[given]),
        ):
            np.add.at(
                totals, owner, pd.util.hash_pandas_object(pd.DataFrame(part + 0.0), index=False)
            )
        return hashlib.sha256(np.sort(totals).tobytes()).hexdigest()

    def __repr__(self) -> str:
        text = f"Data: {self.n_subjects} subjects, {self.n_obs} observations"
        if censored := np.count_nonzero(self.rows.censored):
            text += f" ({censored} censored)"
        if doses := len(self.rows.schedule.doses):
            text += f", {doses} doses"
        if any(self.left_out.values()):
            text += f"; left out {self.left_out.describe()}"
        return text


def _spellings(table: pd.DataFrame, subject: str) -> list[str]:
    """The columns of a covariate table that may hold the subjects' labels."""
    return list(table.columns[table.columns.str.lower() == subject.lower()])
