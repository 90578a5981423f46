"""Line covariate tables up with the subjects, by their own labels or by those of their groups."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.columns import column_of, to_labels
from pmnlme.data.genotypes import Genotypes
from pmnlme.data.labels import as_id, as_value, recode
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

type _Table = pd.DataFrame | Genotypes
type Tables = _Table | Sequence[_Table] | Mapping[str, _Table | Sequence[_Table]] | None


@dataclass(frozen=True, eq=False)
class GroupTable:
    """Covariates for each label of the column `key`. `rows` has each subject's row, or -1."""

    key: str
    table: pd.DataFrame
    rows: Array

    @classmethod
    def match(cls, key: str, table: pd.DataFrame, wanted: pd.Series, strict: bool) -> Self:
        """By the table's own `key` column, or else its index. `strict` refuses a missing label."""
        table, labels, source = _labelled(table, key, pd.Index(wanted.dropna().unique()))
        if (twice := labels.duplicated() & labels.isin(wanted.dropna())).any():
            raise ValueError(
                f"A covariate table lists {key} {listing(labels[twice].unique())} more than once. "
                f"Keep one row for each {key}."
            )
        if not (usable := labels.notna() & ~labels.duplicated(keep=False)).all():
            table, labels = table[usable.to_numpy()], labels[usable]
        rows = pd.Index(labels).get_indexer(pd.Index(wanted))
        if strict and (rows < 0).any():
            raise ValueError(
                f"A covariate table lacks {key} {listing(wanted[rows < 0].unique())}. Its "
                f"{source} holds {listing(labels)}."
            )
        return cls(key, table.set_axis(pd.Index(labels)), rows)

    def spread(self, names: Sequence[str] | pd.Index, subjects: pd.Index) -> pd.DataFrame:
        """Those of these columns that it holds, with a row for each of the `subjects`."""
        own = self.table.loc[:, self.table.columns.isin(names)].reset_index(drop=True)
        return own.reindex(self.rows).set_axis(subjects)


def text_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The table as a plain DataFrame, with its column names as text."""
    if table.columns.nlevels > 1:
        raise ValueError("A table has several levels of column names. Flatten them into one.")
    plain = pd.DataFrame(table).set_axis(table.columns.astype("str"), axis=1)
    plain.attrs = table.attrs
    return plain


def _labelled(
    table: pd.DataFrame, key: str, wanted: pd.Index, exact: bool = False, ids: bool = False
) -> tuple[pd.DataFrame, pd.Series, str]:
    """A table without its `key` column, its rows' labels, and in words where those came from.

    With `ids` the labels are those of event records, where 01 is 1.
    """
    if key not in table.columns and len(alike := subject_columns(table, key)) == 1:
        table = table.rename(columns={alike[0]: key})
    by_column = key in table.columns
    cells = column_of(table, key) if by_column else table.index
    labels = to_labels(cells, exact=exact)
    if not by_column and isinstance(table.index, pd.RangeIndex) and table.index.name is None:
        _check_no_other_labels(table, key, wanted)
    if ids:
        labels = recode(labels, wanted, as_value if cells.dtype.kind == "f" else as_id)
    if by_column:
        return table.drop(columns=key), labels, f"column {key!r}"
    return table, labels, f"index (it has no {key!r} column)"


def _check_no_other_labels(table: pd.DataFrame, key: str, wanted: pd.Index) -> None:
    """Refuse to match on row numbers where a column looks like the real labels."""
    for name, column in table.iloc[:, :5].items():
        labels = to_labels(column)
        if (
            len(wanted) > 3
            and wanted.isin(labels).all()
            and not labels.equals(to_labels(table.index))
        ):
            raise ValueError(
                f"A covariate table has no column {key!r}, but {name!r} looks like the "
                f"subjects' labels. Rename it {key!r}, or name the index if that holds them."
            )


def as_tables(tables: Tables, subject: str) -> list[tuple[str, pd.DataFrame]]:
    """The user's covariate tables, each with the column that it is matched on."""
    found = []
    for key, given in tables.items() if isinstance(tables, Mapping) else [(subject, tables)]:
        for each in [] if given is None else given if isinstance(given, list | tuple) else [given]:
            table = each.table if isinstance(each, Genotypes) else each
            if not isinstance(table, pd.DataFrame):
                raise ValueError(
                    "covariates must be a pandas DataFrame, Genotypes or a list of them, with one "
                    "row for each subject, or a mapping from a group column to those; got "
                    f"{type(table).__name__}."
                )
            found.append((str(key), text_columns(table)))
    return found


def subject_columns(table: pd.DataFrame, subject: str) -> list[str]:
    """The columns of a covariate table that may hold the subjects' labels."""
    return list(table.columns[table.columns.str.lower() == subject.lower()])


def match_tables(
    tables: Sequence[pd.DataFrame],
    subject: str,
    subjects: pd.Index,
    *,
    ids: Mapping[str, str] | None = None,
    exact: bool = False,
) -> tuple[tuple[pd.DataFrame, ...], tuple[pd.DataFrame, ...]]:
    """Line each table up with `subjects`, by its subject column or else its index.

    Also returns each table's other rows. With `ids` the subjects are those of event records: 01 is
    1, and a subject that the table lacks takes the row of its ID in `ids`.
    """
    matched, others = [], []
    for table in tables:
        table, labels, source = _labelled(table, subject, subjects, exact, ids is not None)
        keys = subjects
        if ids is not None:
            keys = subjects.where(subjects.isin(labels), [ids.get(x, x) for x in subjects])
        wanted = labels.isin(keys).to_numpy()
        if (twice := wanted & labels.duplicated().to_numpy()).any():
            raise ValueError(
                f"A covariate table lists subjects {listing(labels[twice].unique())} more than "
                "once. Keep one row for each subject."
            )
        at = pd.Index(labels[wanted]).get_indexer(keys)
        if (at < 0).any():
            raise ValueError(
                f"A covariate table lacks subjects {listing(subjects[at < 0])}. Its {source} "
                f"holds {listing(chain(labels[~wanted], labels[wanted]))}. If those are groups, "
                "name their column, as in covariates={'accession': table}."
            )
        matched.append(table.iloc[np.flatnonzero(wanted)[at]].set_axis(subjects))
        spare = ~wanted & (labels.notna() & ~labels.duplicated(keep=False)).to_numpy()
        others.append(table.iloc[np.flatnonzero(spare)].set_axis(pd.Index(labels[spare])))
    return tuple(matched), tuple(others)
