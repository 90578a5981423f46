"""Find a column wherever the user put it, with one value for each subject."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.alleles import alleles_of
from pmnlme.data.columns import changes_within, column_of, is_text, tidy, to_labels, unknown_column
from pmnlme.data.genotypes import Genotypes
from pmnlme.data.labels import as_id, as_value, fold, recode
from pmnlme.data.missing import without_marks
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

type Tables = pd.DataFrame | Genotypes | Sequence[pd.DataFrame | Genotypes] | None


@dataclass(frozen=True, eq=False)
class Covariates:
    """The long table, with the subject number of each record, and the one-row-a-subject tables.

    `unobserved` holds the rows of `records` and of each of `tables` that are about subjects with no
    observation, for whom a prediction may be asked. `verbatim` cells are taken as they stand, as
    a file of format 1 was fitted: no mark is missing, text may be numbers, Unicode forms differ.
    """

    subjects: pd.Index
    records: pd.DataFrame
    owner: Array
    tables: tuple[pd.DataFrame, ...]
    unobserved: tuple[pd.DataFrame, ...]
    alleles: str = ""
    verbatim: bool = False

    def __contains__(self, name: object) -> bool:
        return any(name in table.columns for table in (self.records, *self.tables))

    def unknown(self, name: object) -> ValueError:
        """The error for a name that no table holds."""
        return unknown_column(name, chain(self.records, *self.tables))

    def spelling(self, name: str) -> str:
        """The name of a column in the Unicode form that its table has."""
        if name.isascii() or name in self:
            return name
        alike = (x for x in chain(self.records, *self.tables) if fold(str(x)) == fold(name))
        return str(next(alike, name))

    def keep(self, columns: Collection[str | None]) -> Self:
        """With only these of the subject tables' columns, and every record."""
        tables, others = (
            tuple(table.loc[:, table.columns.isin(columns)] for table in group)
            for group in (self.tables, self.unobserved[1:])
        )
        unobserved, alleles = (self.unobserved[0], *others), alleles_of(self.alleles, columns)
        return replace(self, tables=tables, unobserved=unobserved, alleles=alleles)

    def cells(self, table: pd.DataFrame, name: str, levels: Collection[str] = ()) -> pd.Series:
        """A covariate, blank wherever it is missing; `levels` are known not to be."""
        column = tidy(column_of(table, name))
        return column if self.verbatim else without_marks(column, levels)

    def by_subject(self, name: str, levels: Collection[str] = ()) -> pd.Series:
        """The column with one value for each subject; several tables that hold it must agree."""
        found = [self.cells(table, name, levels) for table in self.tables if name in table.columns]
        if name in self.records.columns:
            found.append(self._collapse(self.cells(self.records, name, levels)))
        if not found:
            raise self.unknown(name)
        if any(not to_labels(other).equals(to_labels(found[0])) for other in found[1:]):
            raise ValueError(
                f"Column {name!r} is in more than one table, with different values. "
                "Rename or drop one of them."
            )
        if found[0].isna().any():
            raise self.blank(name, found[0].isna().to_numpy())
        return found[0]

    def blank(self, name: object, where: Array) -> ValueError:
        """The error for a covariate that some subjects lack."""
        return ValueError(
            f"Column {name!r} is missing or not finite for subjects "
            f"{listing(self.subjects[where])}. Fill it in or leave those subjects out."
        )

    def varies(self, name: str) -> bool:
        """Whether a column changes within some subject's records."""
        held = name in self.records
        return held and len(changes_within(self.cells(self.records, name), self.owner)) > 0

    def _collapse(self, column: pd.Series) -> pd.Series:
        filled = column.notna().to_numpy()
        column, owner = column[filled], self.owner[filled]
        worded = is_text(column) or isinstance(column.dtype, pd.CategoricalDtype)
        if len(changing := changes_within(to_labels(column) if worded else column, owner)):
            raise ValueError(
                f"Column {column.name!r} changes within subjects "
                f"{listing(self.subjects[changing])}, but it must have one value "
                "for each subject: covariates that vary over time or between occasions are not "
                "supported on a parameter. Use a baseline or mean value."
            )
        present, first = np.unique(owner, return_index=True)
        return column.iloc[first].set_axis(self.subjects[present]).reindex(self.subjects)

    def numeric_block(self, names: pd.Index) -> tuple[Array, Array]:
        """Read in bulk those of `names` that are plain numbers in exactly one subject table.

        Returns their positions in `names` and their values, in the tables' own compact type.
        """
        holders = sum(names.isin(table.columns) * 1 for table in self.tables)
        alone = (holders == 1) & ~names.isin(self.records.columns)
        positions, blocks = [], []
        for table in self.tables:
            kinds = table.dtypes
            plain = [k for k in kinds.unique() if isinstance(k, np.dtype) and k.kind in "biuf"]
            usable = np.flatnonzero(kinds.isin(plain) & ~table.columns.duplicated(keep=False))
            at = table.columns[usable].get_indexer(names)
            wanted = np.flatnonzero(alone & (at >= 0))
            if len(wanted):
                positions.append(wanted)
                block = table.iloc[:, usable[at[wanted]]]
                blocks.append(block.to_numpy(np.result_type(np.int8, *block.dtypes.unique())))
        if not blocks:
            return np.zeros(0, dtype=int), np.zeros((len(self.subjects), 0), dtype=np.int8)
        position = np.concatenate(positions)
        values = blocks[0] if len(blocks) == 1 else np.hstack(blocks)
        if len(bad := np.flatnonzero(~np.isfinite(values.sum(axis=0)))):
            raise self.blank(names[position[bad[0]]], ~np.isfinite(values[:, bad[0]]))
        return position, values


def text_columns(table: pd.DataFrame) -> pd.DataFrame:
    """The table as a plain DataFrame, with its column names as text."""
    if table.columns.nlevels > 1:
        raise ValueError("A table has several levels of column names. Flatten them into one.")
    plain = pd.DataFrame(table).set_axis(table.columns.astype("str"), axis=1)
    plain.attrs = table.attrs
    return plain


def _check_no_other_labels(table: pd.DataFrame, subject: str, subjects: pd.Index) -> None:
    """Refuse to match on row numbers where a column looks like the real labels."""
    for name, column in table.iloc[:, :5].items():
        labels = to_labels(column)
        if (
            len(subjects) > 3
            and subjects.isin(labels).all()
            and not labels.equals(to_labels(table.index))
        ):
            raise ValueError(
                f"A covariate table has no column {subject!r}, but {name!r} looks like the "
                f"subjects' labels. Rename it {subject!r}, or name the index if that holds them."
            )


def as_tables(tables: Tables) -> list[pd.DataFrame]:
    """The user's covariates as a list of tables, with their column names as text."""
    given = [] if tables is None else tables if isinstance(tables, list | tuple) else [tables]
    found = [each.table if isinstance(each, Genotypes) else each for each in given]
    for table in found:
        if not isinstance(table, pd.DataFrame):
            raise ValueError(
                "covariates must be a pandas DataFrame, Genotypes or a list of them, with one row "
                f"for each subject; got {type(table).__name__}."
            )
    return [text_columns(table) for table in found]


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
        alike = subject_columns(table, subject)
        if subject not in table.columns and len(alike) == 1:
            table = table.rename(columns={alike[0]: subject})
        by_column = subject in table.columns
        cells = column_of(table, subject) if by_column else table.index
        labels = to_labels(cells, exact=exact)
        if not by_column and isinstance(table.index, pd.RangeIndex) and table.index.name is None:
            _check_no_other_labels(table, subject, subjects)
        keys = subjects
        if ids is not None:
            labels = recode(labels, subjects, as_value if cells.dtype.kind == "f" else as_id)
            keys = subjects.where(subjects.isin(labels), [ids.get(x, x) for x in subjects])
        wanted = labels.isin(keys).to_numpy()
        if (twice := wanted & labels.duplicated().to_numpy()).any():
            raise ValueError(
                f"A covariate table lists subjects {listing(labels[twice].unique())} more than "
                "once. Keep one row for each subject."
            )
        at = pd.Index(labels[wanted]).get_indexer(keys)
        if (at < 0).any():
            source = f"column {subject!r}" if by_column else f"index (it has no {subject!r} column)"
            raise ValueError(
                f"A covariate table lacks subjects {listing(subjects[at < 0])}. Its {source} "
                f"holds {listing(chain(labels[~wanted], labels[wanted]))}."
            )
        table = table.drop(columns=subject) if by_column else table
        matched.append(table.iloc[np.flatnonzero(wanted)[at]].set_axis(subjects))
        spare = ~wanted & (labels.notna() & ~labels.duplicated(keep=False)).to_numpy()
        others.append(table.iloc[np.flatnonzero(spare)].set_axis(pd.Index(labels[spare])))
    return tuple(matched), tuple(others)
