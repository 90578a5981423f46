"""Find a column wherever the user put it, with one value for each subject."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.alleles import alleles_of, take_alleles
from pmnlme.data.columns import changes_within, column_of, is_text, tidy, to_labels, unknown_column
from pmnlme.data.labels import fold
from pmnlme.data.matching import GroupTable
from pmnlme.data.missing import without_marks
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.partition import Partition


@dataclass(frozen=True, eq=False)
class Covariates:
    """The long table, with the subject number of each record, and the one-row-a-subject tables.

    `unobserved` holds the rows of `records` and of each of `tables` that are about subjects with no
    observation, for whom a prediction may be asked. `verbatim` cells are taken as they stand, as
    a file of format 1 was fitted: no mark is missing, text may be numbers, Unicode forms differ.
    `grouped` tables have one row for each group of subjects.
    """

    subjects: pd.Index
    records: pd.DataFrame
    owner: Array
    tables: tuple[pd.DataFrame, ...]
    unobserved: tuple[pd.DataFrame, ...]
    alleles: str = ""
    verbatim: bool = False
    grouped: tuple[GroupTable, ...] = ()

    @property
    def every_table(self) -> list[pd.DataFrame]:
        """Whatever their rows stand for."""
        return [self.records, *self.tables, *(each.table for each in self.grouped)]

    def __contains__(self, name: object) -> bool:
        return any(name in table.columns for table in self.every_table)

    def unknown(self, name: object) -> ValueError:
        """The error for a name that no table holds."""
        return unknown_column(name, chain(*self.every_table))

    def spelling(self, name: str) -> str:
        """The name of a column in the Unicode form that its table has."""
        if name.isascii() or name in self:
            return name
        alike = (x for x in chain(*self.every_table) if fold(str(x)) == fold(name))
        return str(next(alike, name))

    def keep(self, columns: Collection[str | None]) -> Self:
        """With only these of the subject tables' columns, and every record."""
        columns = [*columns, *(each.key for each in self.grouped)]
        grouped = tuple(
            replace(each, table=each.table.loc[:, each.table.columns.isin(columns)])
            for each in self.grouped
        )
        tables, others = (
            tuple(table.loc[:, table.columns.isin(columns)] for table in group)
            for group in (self.tables, self.unobserved[1:])
        )
        unobserved, alleles = (self.unobserved[0], *others), alleles_of(self.alleles, columns)
        return replace(self, tables=tables, unobserved=unobserved, alleles=alleles, grouped=grouped)

    def with_group_table(self, key: str, table: pd.DataFrame, strict: bool = True) -> Self:
        """With covariates that are matched on the column `key`, and held once for each label."""
        table = table.copy(deep=False)
        alleles = " ".join(filter(None, [self.alleles, take_alleles([table])]))
        matched = GroupTable.match(key, table, self.labels(key, strict), strict)
        return replace(self, grouped=(*self.grouped, matched), alleles=alleles)

    def labels(self, name: str, strict: bool = True) -> pd.Series:
        """Each subject's label in a column of groups. Unless `strict`, any may be missing."""
        name = self.spelling(name)
        if not strict and name not in self:
            return pd.Series(None, range(len(self.subjects)), dtype="str")
        return to_labels(self.by_subject(name, strict=strict))

    def held_by_group(self, names: pd.Index) -> Array:
        """Which of these columns only tables of groups hold."""
        found = np.zeros(len(names), dtype=bool)
        for each in self.grouped:
            found |= names.isin(each.table.columns)
        for table in (self.records, *self.tables) if found.any() else ():
            found &= ~names.isin(table.columns)
        return found

    def by_group(self, names: pd.Index, alike: Array) -> tuple[Self, Partition]:
        """Such columns by group, and the groups, which are split where `alike` differs."""
        holders = [each for each in self.grouped if each.table.columns.isin(names).any()]
        groups = Partition.of(*(each.rows for each in holders), alike)
        labels = holders[0].table.index[holders[0].rows[groups.first]]
        tables = tuple(replace(x, rows=x.rows[groups.first]).spread(names, labels) for x in holders)
        return type(self)(labels, pd.DataFrame(), groups.index[:0], tables, ()), groups

    def typed_only(self, key: str, names: pd.Index) -> pd.DataFrame:
        """These columns for the labels of `key` that have them all, but no observation."""
        keyed = [
            x.table[~np.isin(np.arange(len(x.table)), x.rows)] for x in self.grouped if x.key == key
        ]
        named = any(x.key == key for x in self.grouped) or key not in self.records
        own = (
            [] if named or self.labels(key).nunique() < len(self.subjects) else self.unobserved[1:]
        )
        for table in (each for each in (*keyed, *own) if len(each)):
            if table.columns.is_unique and names.isin(table.columns).all():
                table = pd.DataFrame(table)[names]
                if all(kind.kind in "biuf" for kind in table.dtypes.unique()):
                    return table[np.isfinite(table.to_numpy(np.float32).sum(axis=1))]
        return pd.DataFrame(np.zeros((0, len(names))), pd.Index([], dtype="str"))

    def _subject_tables(self, names: Sequence[str] | pd.Index) -> list[pd.DataFrame]:
        """Tables with a row for each subject, which hold these columns if any table does."""
        holders = (each for each in self.grouped if each.table.columns.isin(names).any())
        return [*self.tables, *(each.spread(names, self.subjects) for each in holders)]

    def cells(self, table: pd.DataFrame, name: str, levels: Collection[str] = ()) -> pd.Series:
        """A covariate, blank wherever it is missing; `levels` are known not to be."""
        column = tidy(column_of(table, name))
        return column if self.verbatim else without_marks(column, levels)

    def by_subject(self, name: str, levels: Collection[str] = (), strict: bool = True) -> pd.Series:
        """The column with one value for each subject; several tables that hold it must agree."""
        tables = self._subject_tables([name])
        found = [self.cells(table, name, levels) for table in tables if name in table.columns]
        if name in self.records.columns:
            found.append(self._collapse(self.cells(self.records, name, levels)))
        if not found:
            raise self.unknown(name)
        if any(not to_labels(other).equals(to_labels(found[0])) for other in found[1:]):
            raise ValueError(
                f"Column {name!r} is in more than one table, with different values. "
                "Rename or drop one of them."
            )
        if strict and found[0].isna().any():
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
        tables = self._subject_tables(names)
        holders = sum(names.isin(table.columns) * 1 for table in tables)
        alone = (holders == 1) & ~names.isin(self.records.columns)
        positions, blocks = [], []
        for table in tables:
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
