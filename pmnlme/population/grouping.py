"""The groups of a level above the subject, and how several levels lie within one another."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.population.kinship import Kinship
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.partition import Partition


@dataclass(frozen=True, eq=False)
class Grouping:
    """The subjects' `groups`, whose `labels` come from the column `by`. `name` is for `summary`."""

    name: str
    by: str
    labels: pd.Index
    groups: Partition
    kinship: Kinship | None = None

    @cached_property
    def root(self) -> Array | None:
        """R (group, component), with orthogonal columns and ``R R' = K``; None for the identity."""
        return None if self.kinship is None else self.kinship.root(self.kinship.find(self.labels))

    @property
    def rank(self) -> int:
        """The number of independent effects."""
        return len(self.groups) if self.root is None else self.root.shape[1]

    @cached_property
    def scale(self) -> float:
        """The mean of the subjects' diagonal entries in K."""
        if self.kinship is None:
            return 1.0
        return float(
            np.diag(self.kinship.matrix)[self.kinship.find(self.labels)][self.groups.index].mean()
        )

    def effects(self, components: Array) -> Array:
        """The groups' effects (group, ...), from independent ones (component, ...)."""
        return components if self.root is None else np.tensordot(self.root, components, 1)

    def components(self, effects: Array) -> Array:
        """The inverse of `effects`."""
        return effects if self.root is None else np.tensordot(self._dual.T, effects, 1)

    def dual(self, components: Array) -> Array:
        """``K^-1`` times the `effects` of these components."""
        return components if self.root is None else np.tensordot(self._dual, components, 1)

    @cached_property
    def _dual(self) -> Array:
        assert self.root is not None
        return self.root / (self.root**2).sum(axis=0)

    def spread(self, values: Array) -> Array:
        """``Z K Z'`` times values (subject, ...), where Z marks each subject's group."""
        total = self.groups.sum(values)
        if self.root is not None:
            total = np.tensordot(self.root, np.tensordot(self.root.T, total, 1), 1)
        return total[self.groups.index]

    def take(self, subjects: Array, copies: Array) -> Self:
        """For a resample of the subjects, in which other `copies` of a group are other groups."""
        groups = Partition.of(copies, self.groups.index[subjects])
        return replace(self, labels=pd.RangeIndex(len(groups)), groups=groups)


@dataclass(frozen=True, eq=False)
class Nesting:
    """The order in which the effects of some levels are integrated out.

    A cell holds the subjects that share every label, and `within` has each level's groups of
    cells. Each level in `chain` is nested in the next, so these are solved group by group. The
    others, which are crossed or have a kinship, are `dense`.
    """

    groupings: Sequence[Grouping]
    cells: Partition
    within: Sequence[Partition]
    chain: Sequence[int]
    dense: Sequence[int]

    @classmethod
    def of(cls, groupings: Sequence[Grouping]) -> Self:
        """The chain starts from the level with the most groups."""
        cells = Partition.of(*(each.groups.index for each in groupings))
        within = [Partition(each.groups.index[cells.first]) for each in groupings]
        chain, dense = list[int](), list[int]()
        for at in sorted(range(len(within)), key=lambda at: -len(within[at])):
            nests = not chain or within[chain[-1]].determines(within[at].index)
            (chain if nests and groupings[at].kinship is None else dense).append(at)
        return cls(groupings, cells, within, chain, dense)

    def by_cell(self, components: Sequence[Array]) -> Array:
        """The levels' effects side by side for each cell, from their `Grouping.components`."""
        levels = zip(self.groupings, self.within, components, strict=True)
        return np.hstack([each.effects(own)[groups.index] for each, groups, own in levels])

    @property
    def top(self) -> Grouping | None:
        """The level whose groups are independent of one another, if there is one."""
        return None if self.dense else self.groupings[self.chain[-1]]
