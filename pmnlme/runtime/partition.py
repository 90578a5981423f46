"""Sums over groups."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
from scipy.sparse import csr_array

from pmnlme.runtime.arrays import Array


@dataclass(frozen=True, eq=False)
class Partition:
    """Members in groups: `index` gives each member's group, numbered from 0 with none empty."""

    index: Array

    @classmethod
    def of(cls, *codes: Array) -> Self:
        """The groups of members that agree in all these whole numbers, none of them negative."""
        index = np.zeros(len(codes[0]), dtype=np.int64)
        for each in codes:
            index = np.unique(index * (each.max() + 1) + each, return_inverse=True)[1]
        return cls(index)

    @cached_property
    def sizes(self) -> Array:
        """The number of members in each group."""
        return np.bincount(self.index)

    @cached_property
    def first(self) -> Array:
        """The first member of each group."""
        return np.unique(self.index, return_index=True)[1]

    def __len__(self) -> int:
        return len(self.sizes)

    @cached_property
    def matrix(self) -> csr_array:
        """Ones (group, member)."""
        count = len(self.index)
        return csr_array((np.ones(count), (self.index, np.arange(count))), (len(self), count))

    def sum(self, values: Array) -> Array:
        """Add up the first axis within each group."""
        if len(self) == len(self.index):
            return values[self.first]
        flat = values.reshape(len(values), values[0].size)
        return (self.matrix @ flat).reshape(len(self), *values.shape[1:])

    def determines(self, values: Array) -> bool:
        """Whether these values (member, ...) are constant within each group."""
        return bool((values[self.first][self.index] == values).all())
