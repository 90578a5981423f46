"""Candidate columns, standardised and held once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from pmnlme.data.design import Design
from pmnlme.runtime.arrays import Array, chunks


@dataclass(frozen=True, eq=False)
class CandidateMatrix:
    """Candidate terms, sorted by name so that their order in the data cannot matter.

    `matrix` has one row for each column of `design`, with mean 0 and variance 1, in single
    precision. `centre` and `spread` undo that.
    """

    design: Design
    matrix: Array
    centre: Array
    spread: Array

    @classmethod
    def standardise(cls, design: Design, centred: bool) -> Self:
        """From terms that all vary."""
        subjects, count = design.values.shape
        matrix, (centre, spread) = np.empty((count, subjects), np.float32), np.empty((2, count))
        for part in chunks(count, subjects):
            values = design.values[:, part].T.astype(float, order="C")
            centre[part] = values.mean(axis=1)
            values -= centre[part, None]
            spread[part] = np.sqrt(np.einsum("qn,qn->q", values, values) / subjects)
            matrix[part] = values / spread[part, None]
        pool = cls(design, matrix, centre, spread)
        return pool if centred else pool.uncentred()

    def uncentred(self) -> Self:
        """With the columns' own origins, for a mean that has no free intercept to absorb them."""
        matrix = self.matrix + (self.centre / self.spread)[:, None]
        return type(self)(self.design, matrix, np.zeros_like(self.centre), self.spread)

    @property
    def norms(self) -> Array:
        """The sum of squares of each column."""
        return np.einsum("qn,qn->q", self.matrix, self.matrix).astype(float)

    def __len__(self) -> int:
        return len(self.design.terms)

    def take(self, terms: Array) -> Self:
        """These terms alone."""
        if len(terms) == len(self):
            return self
        at = self.design.columns(terms)
        return type(self)(
            self.design.take(terms), self.matrix[at], self.centre[at], self.spread[at]
        )

    def times(self, vectors: Array) -> Array:
        """Every column's product with `vectors` (subject, k), whatever their units."""
        size = np.abs(vectors).max(axis=0) + 1e-300
        return self.matrix @ (vectors / size).astype(self.matrix.dtype) * size

    def gram(self, at: Array, weight: Array) -> Array:
        """The weighted Gram matrix of each row of column numbers."""
        size = np.abs(weight).max() + 1e-300
        scaled, blocks = (weight / size).astype(self.matrix.dtype), []
        for part in chunks(len(at), at.shape[1] * len(weight)):
            columns = self.matrix[at[part]]
            blocks.append(np.einsum("twn,tvn->twv", columns * scaled, columns))
        return np.concatenate(blocks).astype(float) * size

    @cached_property
    def by_width(self) -> list[tuple[Array, Array]]:
        """For each number of columns: the terms that have it, and their columns (term, width)."""
        groups = [
            np.flatnonzero(self.design.widths == width) for width in np.unique(self.design.widths)
        ]
        return [(terms, self.design.columns(terms).reshape(len(terms), -1)) for terms in groups]
