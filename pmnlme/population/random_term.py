"""One level of random effects, and the entries of theta that describe its covariance."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd

from pmnlme.population.grouping import Grouping
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array

type Blocks = tuple[tuple[int, ...], ...]


def canonical(blocks: Iterable[Sequence[int]]) -> Blocks:
    """Blocks in the one order by which they are compared."""
    return tuple(sorted(tuple(sorted(block)) for block in blocks if block))


class Quantity(NamedTuple):
    """A row of `summary`. Its kind is typical, beta, omega or corr; a corr has two `params`.

    An omega or a corr is the subject's, unless it has the name of a `level`.
    """

    label: str
    kind: str
    params: tuple[int, ...]
    level: str = ""


class RandomTerm:
    """Effects ``u ~ N(0, chol chol')`` on some of the parameters, correlated within `blocks`.

    `chol` has a row for every parameter and a column for each effect, and is triangular when the
    effects are taken in `order`. Its free `entries` are the term's part of theta (Bates et al.
    2015). Where a standard deviation is `held`, they give only the direction of that row.

    The term is the subject's own, unless it is that of a `level`, with a `name` and a `grouping`.
    """

    name, suffix = "", ""
    grouping: Grouping

    def __init__(
        self, names: Sequence[str], blocks: Blocks, held: Array, order: Array | None = None
    ) -> None:
        self.names, self.blocks = names, blocks
        self.random = random = np.array(sorted(j for block in blocks for j in block), dtype=int)
        self.pattern = np.zeros((len(names), len(names)), dtype=bool)
        for block in blocks:
            self.pattern[np.ix_(block, block)] = True
        self.pairs = np.nonzero(np.tril(self.pattern, -1))
        self.held = held * np.diag(self.pattern)
        self.order = np.arange(len(random)) if order is None else order
        rank = np.zeros(len(names), dtype=int)
        rank[random[self.order]] = np.arange(len(random))
        self.entries = np.nonzero((self.pattern & (rank[:, None] >= rank))[:, random])

    @classmethod
    def level(cls, names: Sequence[str], blocks: Blocks, grouping: Grouping) -> Self:
        """The term of a level above the subject."""
        term = cls(names, blocks, np.zeros(len(names)))
        term.grouping, term.name, term.suffix = grouping, grouping.name, f" | {grouping.name}"
        return term

    def with_blocks(self, blocks: Blocks, order: Array | None = None) -> Self:
        """The term of the same level, with other effects or another order of them."""
        other = type(self)(self.names, blocks, self.held, order)
        if self.name:
            other.grouping, other.name, other.suffix = self.grouping, self.name, self.suffix
        return other

    @property
    def scale(self) -> float:
        """What its covariance is multiplied by, in the average subject."""
        return self.grouping.scale if self.name else 1.0

    @property
    def quantities(self) -> list[Quantity]:
        """The standard deviations and then the correlations, as many as there are `entries`."""
        names, end = self.names, f"{self.suffix}]"
        return [
            Quantity(f"omega[{names[j]}{end}", "omega", (j,), self.name) for j in self.random
        ] + [
            Quantity(f"corr[{names[j]}, {names[k]}{end}", "corr", (j, k), self.name)
            for j, k in zip(*self.pairs, strict=True)
        ]

    def directions(self, scales: Scales) -> tuple[Array, Array]:
        """`Scales.directions` for the effects, which move together only within a block."""
        return scales.within([np.searchsorted(self.random, x) for x in self.blocks], self.random)

    def labels(self, entries: Sequence[Array]) -> list[str]:
        """Names for entries (rows and columns) of `chol`."""
        names = self.names
        return [
            f"chol[{names[j]}, {names[self.random[k]]}{self.suffix}]"
            for j, k in zip(*entries, strict=True)
        ]

    def read(self, table: pd.DataFrame) -> Array:
        """`chol` for each row of entries under their `labels`, in whatever order it was made."""
        shape = len(self.names), len(self.random)
        every = table.reindex(columns=self.labels(np.nonzero(np.ones(shape))), fill_value=0.0)
        return self._hold(every.to_numpy(float, copy=True).reshape(len(table), *shape))

    def pack(self, omega: Array) -> Array:
        """The entries for a covariance matrix over all the parameters."""
        effects = self.random[self.order]
        block = (omega * self.pattern)[..., effects[:, None], effects]
        chol = np.zeros((*omega.shape[:-1], len(effects)))
        chol[..., effects[:, None], self.order] = np.linalg.cholesky(
            block * (1 + 1e-14 * np.eye(len(effects)))
        )
        return self._hold(chol)[..., self.entries[0], self.entries[1]]

    def unpack(self, values: Array) -> Array:
        """`chol` from the values of its entries."""
        chol = np.zeros((*values.shape[:-1], len(self.names), len(self.random)))
        chol[..., self.entries[0], self.entries[1]] = values
        return self._hold(chol)

    def _hold(self, chol: Array) -> Array:
        for j in np.flatnonzero(self.held):
            chol[..., j, :] *= self.held[j] / np.linalg.norm(chol[..., j, :], axis=-1)[..., None]
        return chol

    def factor(self, values: Array) -> Array:
        """`chol` from the values of the `quantities`."""
        sd, corr = np.split(values, [len(self.random)], axis=-1)
        matrix = np.tile(np.eye(len(self.random)), (*sd.shape[:-1], 1, 1))
        matrix[..., *np.searchsorted(self.random, self.pairs)] = corr
        chol = np.zeros((*sd.shape[:-1], len(self.names), len(self.random)))
        chol[..., self.random, :] = sd[..., None] * np.linalg.cholesky(matrix)
        return chol

    def values(self, entries: Array) -> Array:
        """The values of the `quantities`."""
        chol, (one, other) = self.unpack(entries), self.pairs
        omega = chol @ chol.mT
        sd = np.sqrt(np.diagonal(omega, axis1=-2, axis2=-1))
        corr = omega[..., one, other] / (sd[..., one] * sd[..., other] + 1e-300)
        return np.concatenate([sd[..., self.random], corr], axis=-1)

    def jacobian(self, entries: Array) -> Array:
        """Of `values`. In unit rows r: an sd has ``r_j``, a corr ``(r_k - corr r_j) / sd_j``."""
        (rows, columns), (one, other), chol = self.entries, self.pairs, self.unpack(entries)
        sd = np.linalg.norm(chol, axis=1, keepdims=True) + 1e-300
        unit, own = chol / sd, np.arange(len(chol))[:, None] == rows
        corr = (unit[one] * unit[other]).sum(axis=1, keepdims=True)
        by_corr = sum(
            ((unit[k] - corr * unit[j]) / sd[j])[:, columns] * own[j]
            for j, k in ((one, other), (other, one))
        )
        by_sd = unit[:, columns] * own * (self.held == 0)[:, None]
        return np.vstack([by_sd[self.random], by_corr])
