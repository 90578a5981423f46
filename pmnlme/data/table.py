"""The data of an analysis."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from os import PathLike
from types import MappingProxyType
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.columns import column_of, to_numbers
from pmnlme.data.event_files import read_events
from pmnlme.data.event_reader import EventReader, plain_header
from pmnlme.data.events import Events, check_flags
from pmnlme.data.layout import Keyed, Layout, Names, lay_out_events, lay_out_table
from pmnlme.data.limits import check_size
from pmnlme.data.matching import Tables, as_tables, subject_columns, text_columns
from pmnlme.data.missing import LeftOut, with_numbers, without_codes
from pmnlme.data.outputs import number_outputs, output_labels
from pmnlme.runtime.messages import listing


class Data(Layout):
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
    output
        For a curve with several outputs, the column that says which one a row measures: by its
        name, or by its number counted from 1.
    covariates
        One table or a list of them, with one row for each subject, matched by label on the
        subject column or else on the index. `Genotypes` stand for their table. A mapping such as
        ``{"accession": genotypes}`` matches tables on another column, with one row for each group.

    Attributes
    ----------
    subjects : pandas.Index
        The subjects' labels as text, sorted.
    left_out : dict
        How many ``"rows"`` had no response or were commented out or ignored, how many
        ``"subjects"`` had no observation, and any values of DV on records that are no
        observations. ``left_out.reasons`` has a count for each reason.
    """

    reader: EventReader = EventReader()  # how event records were read
    output_of: Mapping[str, str] = MappingProxyType({})  # in a model, each label's output

    def __init__(
        self,
        table: pd.DataFrame,
        *,
        subject: str,
        time: str,
        response: str,
        dose: str | None = None,
        censored: str | None = None,
        output: str | None = None,
        covariates: Tables = None,
    ) -> None:
        if not isinstance(table, pd.DataFrame):
            raise ValueError(f"table must be a pandas DataFrame, not {type(table).__name__}.")
        check_size("observations", len(table))
        table, subject, time, response = text_columns(table), str(subject), str(time), str(response)
        dose, censored, output = (x if x is None else str(x) for x in (dose, censored, output))
        names = dict(subject=subject, time=time, response=response, dose=dose, censored=censored)
        names["output"] = output
        for name in (subject, time, response, censored, output):
            if name is not None:
                column_of(table, name)
        if censored is not None:
            blank = table[np.isnan(to_numbers(table[response]))]
            if len(lost := blank.index[np.nan_to_num(to_numbers(blank[censored])) != 0]):
                raise ValueError(
                    f"Rows {listing(lost)} are censored by {censored!r}, but {response!r} is "
                    "missing. Put the limit there, or drop those rows."
                )
        tables = [
            (key, with_numbers(x, subject_columns(x, key)))
            for key, x in as_tables(covariates, subject)
        ]
        table = with_numbers(table, [subject, time, response, censored])
        vars(self).update(vars(lay_out_table(table, names, tables)))
        self._check_rows()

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
        DAT2, DAT3) have NONMEM's meanings, in any letter case. DVID, or else YTYPE or CMT, says
        which output an observation is of. Other columns can be used as covariates. Dates and
        clock times become hours since the subject's first record.

        Parameters
        ----------
        table_or_path
            The records. Rows that are commented out with a C are left out and counted.
        covariates
            As for `Data`.
        columns
            New names for columns, such as ``{"CONC": "DV"}``. None drops a column.
        ignore
            A condition or a list of them, such as ``"BLQ == 1"`` or ``"BLQ.EQ.1"``. Rows that
            meet any are left out and counted. A single character leaves out rows that start with
            it.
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
        for key, each in as_tables(covariates, "ID"):
            ids = subject_columns(each, key)
            each = without_codes(with_numbers(each, ids), reader.missing, ids)
            tables.append((None if key.upper() == "ID" else key, each))
        vars(self).update(vars(lay_out_events(events, tables, found.renamed)))
        self._check_rows()
        limits = self.rows.response[self.rows.censored == 1]
        renamed = "CENS" in (str(name).upper() for name in found.reader.columns.values())
        if renamed and (limits == 0).any() and self.rows.response.min() == 0:
            raise ValueError(
                "DV is 0 on rows that are flagged as below the limit, where it must hold the "
                "limit. Put it there; if the limit is 0, call the column CENS in the table itself."
            )

        own, unused = self.left_out, {k: n for k, n in events.unused_responses.items() if n}
        rows, subjects = own["rows"] + sum(found.reasons.values()), own["subjects"] + found.subjects
        reasons = {
            **found.reasons,
            **own.reasons,
            **unused,
            "subjects ignored whole": found.subjects,
        }
        self.left_out = LeftOut({"rows": rows, "subjects": subjects, **unused}, reasons)
        self.reader = found.reader
        return self

    @classmethod
    def _of_records(
        cls,
        records: pd.DataFrame,
        names: Names | None,
        tables: Keyed,
        verbatim: bool,
    ) -> Self:
        """From records that have been read already, so that no rule of reading applies twice.

        `names` gives the columns of a long table, and is None for event records.
        """
        self = cls.__new__(cls)
        if names is None:
            vars(self).update(vars(lay_out_events(Events(records), tables, None, verbatim)))
        else:
            vars(self).update(vars(lay_out_table(records, names, tables, verbatim)))
        return self

    def _check_rows(self) -> None:
        if self.rows.censored.all():
            flag = self.names["censored"]
            raise ValueError(f"Column {flag!r} marks every observation as censored.")
        if (blank := self.rows.output < 0).any():
            raise ValueError(
                f"Column {self.names['output']!r} says which output a row measures, but it names "
                f"none in rows {listing(self.table.index[blank])}. Fill it in."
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

    def keep(self, columns: Iterable[str]) -> Self:
        """The same data with only these of the subject tables' columns, and every record."""
        other = copy.copy(self)
        other.covariates = self.covariates.keep([*columns, self.names["dose"]])
        return other

    def with_column(self, values: pd.Series) -> Self:
        """The same data with one more covariate, whose `values` are in the order of `subjects`."""
        other, old, table = copy.copy(self), self.covariates, values.to_frame()
        tables, unobserved = (
            (*old.tables, table.set_axis(self.subjects)),
            (*old.unobserved, table[:0]),
        )
        other.covariates = replace(old, tables=tables, unobserved=unobserved)
        return other

    def with_outputs(self, names: Sequence[str], output_of: Mapping[str, str]) -> Self:
        """The same data, with the rows numbered by a curve's outputs. With no `names`, as read."""
        other, column = copy.copy(self), self.names.get("output")
        output, outputs = number_outputs(self.table, column)
        if names:
            labels = output_labels(self.table, column).map(output_of).fillna(names[0])
            output, outputs = pd.Index(names).get_indexer(pd.Index(labels)), tuple(names)
        other.rows, other.output_of = replace(self.rows, output=output, outputs=outputs), output_of
        return other

    @cached_property
    def fingerprint(self) -> str:
        """A digest of the observations and doses, whatever the order of rows and subjects."""
        return self.rows.digest()

    def __repr__(self) -> str:
        text = f"Data: {self.n_subjects} subjects, {self.n_obs} observations"
        if censored := np.count_nonzero(self.rows.censored):
            text += f" ({censored} censored)"
        if outputs := self.rows.outputs:
            text += f" of {listing([outputs[at] for at in np.unique(self.rows.output)])}"
        if doses := self.rows.n_doses:
            text += f", {doses} doses"
        if any(self.left_out.values()):
            text += f"; left out {self.left_out.describe()}"
        return text
