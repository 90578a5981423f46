"""Candidate columns, standardised and held once."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from scipy.linalg.lapack import dpstrf

from pmnlme.data.design import Design
from pmnlme.population import replicates
from pmnlme.runtime.arrays import Array, chunks
from pmnlme.runtime.partition import Partition


class Precision(NamedTuple):
    """Between units, ``diag(weight)`` less ``F F'`` for each of the `factors`, dense or sparse."""

    weight: Array
    factors: tuple[Any, ...] = ()


def _sizes(design: Design) -> Array:
    """The number of subjects in each unit."""
    return np.ones(len(design.values)) if design.groups is None else design.groups.sizes


@dataclass(frozen=True, eq=False)
class CandidateMatrix:
    """Candidate terms, sorted by name so that their order in the data cannot matter.

    `matrix` has one row for each column of `design`, with mean 0 and variance 1, in single
    precision. `centre` and `spread` undo that. Like the design it has a value for each unit, which
    is a subject or a group, but its moments are those over the subjects.
    """

    design: Design
    matrix: Array
    centre: Array
    spread: Array

    @classmethod
    def standardise(cls, design: Design, centred: bool) -> Self:
        """From terms that all vary."""
        subjects, count = design.values.shape
        share = _sizes(design) / _sizes(design).sum()
        matrix, (centre, spread) = np.empty((count, subjects), np.float32), np.empty((2, count))
        for part in chunks(count, subjects):
            values = design.values[:, part].T.astype(float, order="C")
            centre[part] = values @ share
            values -= centre[part, None]
            spread[part] = np.sqrt(values**2 @ share)
            matrix[part] = values / spread[part, None]
        pool = cls(design, matrix, centre, spread)
        return pool if centred else pool.uncentred()

    def uncentred(self) -> Self:
        """With the columns' own origins, for a mean that has no free intercept to absorb them."""
        matrix = self.matrix + (self.centre / self.spread)[:, None]
        return type(self)(self.design, matrix, np.zeros_like(self.centre), self.spread)

    @cached_property
    def mean(self) -> Array:
        """The mean of each column over the subjects."""
        sizes = _sizes(self.design)
        return (self.matrix @ (sizes / sizes.sum()).astype(self.matrix.dtype)).astype(float)

    @property
    def norms(self) -> Array:
        """The sum of squares of each column."""
        return (1 + self.mean**2) * _sizes(self.design).sum()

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

    @property
    def index(self) -> Array | slice:
        """Each subject's unit."""
        return slice(None) if self.design.groups is None else self.design.groups.index

    def by_subject(self, columns: Array | int) -> Array:
        """Some rows of `matrix`, with a value for each subject."""
        return self.matrix[columns][..., self.index]

    def by_unit(self, values: Array) -> Array:
        """Values (subject, ...) added up within each unit."""
        return values if self.design.groups is None else self.design.groups.sum(values)

    def times(self, vectors: Array) -> Array:
        """Every column's product with `vectors` (subject, k), of whatever size."""
        vectors = self.by_unit(vectors)
        size = np.abs(vectors).max(axis=0) + 1e-300
        return self.matrix @ (vectors / size).astype(self.matrix.dtype) * size

    def gram(self, at: Array, precision: Precision) -> Array:
        """``X' P X`` for each row of column numbers."""
        (weight, factors), blocks = precision, []
        size = np.abs(weight).max() + 1e-300
        # A difference of two terms needs double precision.
        scaled = (weight / size).astype(float if factors else self.matrix.dtype)
        for part in chunks(len(at), at.shape[1] * len(weight)):
            columns = self.matrix[at[part]].astype(scaled.dtype, copy=False)
            blocks.append(np.einsum("twn,tvn->twv", columns * scaled, columns).astype(float) * size)
            for factor in factors:
                shared = (columns.reshape(-1, len(weight)) @ factor).reshape(*columns.shape[:2], -1)
                blocks[-1] -= np.einsum("twk,tvk->twv", shared, shared)
        return np.concatenate(blocks)

    @cached_property
    def root(self) -> Array:
        """Columns (unit, k), no more of them than units, whose outer product is ``X X'``."""
        count, units = self.matrix.shape
        if count < units:
            return self.matrix.T.astype(float)
        blocks = (self.matrix[part].astype(float) for part in chunks(count, units))
        root, order, rank, _ = dpstrf(sum(x.T @ x for x in blocks), lower=1)
        return np.tril(root)[np.argsort(order), :rank]

    def kinship_root(self) -> Array:
        """R, with ``R R' = Z Z' / q + 1 / units`` for the centred columns Z.

        Without the constant the kinship would have no variance along the intercept, and maximum
        likelihood would favour it for that alone, even among unrelated subjects.
        """
        sizes = _sizes(self.design)
        centred = (self.root - sizes @ self.root / sizes.sum()) / len(self.matrix) ** 0.5
        return np.column_stack([centred, np.full(len(sizes), len(self.twins) ** -0.5)])

    def kinship(self, units: Array, others: Array) -> Array:
        """That product among some `units`, and `others` (row, column) that are not standardised."""
        root, count = self.kinship_root()[units], len(self.matrix)
        rest = np.zeros((len(units) + len(others), len(others)))
        for part in chunks(count, len(rest)) if len(others) else ():
            new = (others[:, part] - self.centre[part]) / self.spread[part]
            every = np.vstack([self.matrix[part][:, units].T, new]) - self.mean[part]
            rest += every @ every[len(units) :].T / count
        rest += 1 / len(self.twins)
        return np.block([[root @ root.T, rest[: len(units)]], [rest.T]])

    @cached_property
    def twins(self) -> Partition:
        """The subjects whose candidates are equal."""
        return replicates.twins(self.design)

    @cached_property
    def replicated(self) -> bool:
        """Whether those are replicates."""
        return replicates.are_replicates(self.design, self.twins)

    @cached_property
    def by_width(self) -> list[tuple[Array, Array]]:
        """For each number of columns: the terms that have it, and their columns (term, width)."""
        groups = [
            np.flatnonzero(self.design.widths == width) for width in np.unique(self.design.widths)
        ]
        return [(terms, self.design.columns(terms).reshape(len(terms), -1)) for terms in groups]
