"""The linear mixed model in which the subjects' Gaussian factors share the effects of groups.

Subject i has the factor ``exp(h's - s'Ts / 2)`` in the sum s of its groups' effects, with its own
random effect integrated out. Stack the standardised effects of its groups, one level after
another, as v. Then ``s = loading v`` and ``v = U b``, where ``b ~ N(0, I)`` and U picks a group's
entries, or its row of a kinship's root (Bates et al. 2015).

Given the data b has the precision ``I + U'AU``, with ``A = loading' T loading``. A Cholesky
factorisation, one level at a time, gives the covariance of v as a sum of terms ``F F'``.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.sparse import csc_array, csr_array

from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.candidate_matrix import Precision
from pmnlme.population.grouping import Nesting
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.partition import Partition

_PANEL = 256  # columns of the dense part that are worked on at once


class MixedModel:
    """The groups' effects given the subjects' factors `near`, under each level's Cholesky factor.

    With no levels the subjects are independent, and nothing is solved.

    Attributes
    ----------
    effects
        The conditional mean of v for each cell.
    shift
        That of s for each subject.
    gradient, loglik
        The log-likelihood's gradient in the subjects' means, and what the levels add to its value.
    log_volume
        Half the log-determinant of the conditional covariance of b.
    """

    def __init__(
        self, near: GaussianApproximation, nesting: Nesting | None, factors: Sequence[Array]
    ) -> None:
        self.near, self.factors, self._nesting = near, factors, nesting
        self.shift, self.gradient, self.loglik = np.zeros(near.mean.shape), near.gradient, 0.0
        if nesting is None:
            return
        self.cells, self.loading = nesting.cells, np.hstack(factors)
        ends = np.cumsum([each.shape[1] for each in factors])
        self.rows = np.split(np.arange(ends[-1]), ends[:-1])  # each level's place in v
        self._felt = near.weight @ self.loading
        self._precision = self.cells.sum(self.loading.T @ self._felt)
        self._nested: list[tuple[Partition, Array]] = []
        self._dense = np.zeros((len(self.cells) * ends[-1], 0))
        for at in nesting.chain:
            self._add_nested(nesting.within[at], self.rows[at])
        if nesting.dense:
            self._add_dense(nesting)
        pulled = self.cells.sum(near.gradient @ self.loading)
        self.effects = self._solve(pulled[..., None])[..., 0]
        self.log_volume = self.loglik
        self.loglik += float(np.vdot(pulled, self.effects)) / 2
        own = self.effects[self.cells.index]
        self.shift = own @ self.loading.T
        self.gradient = near.gradient - (self._felt @ own[..., None])[..., 0]

    def _solve(self, pulled: Array) -> Array:
        """The covariance of v, as far as it is factorised, times `pulled` (cell, effect, k)."""
        flat = pulled.reshape(len(self._dense), pulled.shape[2])
        found = (self._dense @ (self._dense.T @ flat)).reshape(pulled.shape)
        for groups, root in self._nested:
            found += root @ groups.sum(root.mT @ pulled)[groups.index]
        return found

    def _add_nested(self, groups: Partition, rows: Array) -> None:
        """Factorise a level whose groups hold whole groups of every level before it."""
        left = np.eye(self.loading.shape[1])[:, rows] - self._solve(self._precision[..., rows])
        root = np.linalg.cholesky(np.eye(len(rows)) + groups.sum(self._precision[:, rows] @ left))
        self.loglik -= np.log(np.einsum("gjj->gj", root)).sum()
        self._nested.append((groups, left @ np.linalg.inv(root).mT[groups.index]))

    def _add_dense(self, nesting: Nesting) -> None:
        """Factorise the crossed levels and kinships together."""
        blocks, count = [], 0
        for at in nesting.dense:
            groups, basis = nesting.within[at], nesting.groupings[at].root
            basis = np.eye(len(groups)) if basis is None else basis
            for row in self.rows[at]:
                blocks.append((row, groups, basis, count))
                count += basis.shape[1]
        left = np.zeros((*self._precision.shape[:2], count))
        system = np.eye(count, order="F")
        for at, (row, groups, basis, first) in enumerate(blocks):
            for start in range(0, basis.shape[1], _PANEL):
                columns = basis[groups.index, start : start + _PANEL]
                panel = slice(first + start, first + start + columns.shape[1])
                left[:, row, panel] = columns
                if self._nested:
                    left[..., panel] -= self._solve(
                        self._precision[..., row, None] * columns[:, None]
                    )
                pulled = np.einsum("cjk,ckm->cjm", self._precision, left[..., panel])
                for other, own, roots, top in blocks[at:]:  # the lower triangle is enough
                    skip = max(0, panel.start - top)
                    below = slice(top + skip, top + roots.shape[1])
                    system[below, panel] += roots[:, skip:].T @ own.sum(pulled[:, other])
        root = cholesky(system, lower=True, overwrite_a=True, check_finite=False)
        self.loglik -= np.log(np.diag(root)).sum()
        flat = left.reshape(-1, count).T
        self._dense = solve_triangular(
            root, flat, lower=True, overwrite_b=True, check_finite=False
        ).T

    @cached_property
    def covariance(self) -> Array:
        """The conditional covariance of v for each cell."""
        dense = self._dense.reshape(*self._precision.shape[:2], self._dense.shape[1])
        return sum((root @ root.mT for _, root in self._nested), dense @ dense.mT)

    @cached_property
    def spread(self) -> Array:
        """The conditional covariance of s for each subject."""
        if self._nesting is None:
            return np.zeros(self.near.weight.shape)
        return (self.loading @ self.covariance @ self.loading.T)[self.cells.index]

    @cached_property
    def cavity(self) -> tuple[Array, Array]:
        """The mean and covariance of each subject's s, given only the other subjects' data."""
        system = np.eye(self.shift.shape[1]) - self.spread @ self.near.weight
        covariance = np.linalg.solve(system, self.spread)
        covariance = (covariance + covariance.mT) / 2
        return self.shift - (covariance @ self.gradient[..., None])[..., 0], covariance

    def response(self, moves: Array) -> Array:
        """The change in `effects` (cell, effect, k) if the means move (subject, param, k)."""
        return -self._solve(self.cells.sum(self._felt.mT @ moves))

    def times(self, moves: Array) -> Array:
        """P times `moves` (subject, param, k), where -P is the Hessian in the subjects' means."""
        own = self.near.weight @ moves
        if self._nesting is None:
            return own
        return own + self._felt @ self.response(moves)[self.cells.index]

    def precision(self, along: int | Array, units: Partition | None) -> Precision:
        """P along a parameter or a direction, if the subjects of each of the `units` move alike."""
        axis = np.eye(self.shift.shape[1])[along] if np.ndim(along) == 0 else np.asarray(along)
        at = np.flatnonzero(axis)
        weight = self.near.weight[:, at[:, None], at] @ axis[at] @ axis[at]
        if self._nesting is None and units is None:
            return Precision(weight)
        units = Partition(np.arange(len(weight))) if units is None else units
        weight, factors = units.sum(weight), list[Any]()
        if self._nesting is None:
            return Precision(weight)
        link = units.matrix @ _scattered(axis[None, at] @ self._felt[:, at], self.cells)
        for groups, root in self._nested:
            factor = csc_array(link @ _scattered(root, groups))
            # A group that lies within one unit changes only that unit's weight.
            alone = np.diff(factor.indptr) <= 1
            weight = weight - (factor[:, alone] ** 2).sum(axis=1)
            factors.append(factor[:, ~alone])
        factors.append(link @ self._dense)
        return Precision(weight, tuple(each for each in factors if each.shape[1]))

    @classmethod
    def scalar(
        cls, gradient: Array, weight: Array, nesting: Nesting | None, rows: Sequence[Array]
    ) -> Self:
        """The model of one parameter, whose `rows` of the levels' factors are given."""
        near = GaussianApproximation(
            np.zeros((len(weight), 1)), np.zeros((1, 1)), gradient[:, None], weight[:, None, None]
        )
        return cls(near, nesting, [each[None] for each in rows])

    def along(self, param: int, least: float) -> Self:
        """For one parameter, with the others' effects held; see `GaussianApproximation.along`."""
        weight = self.near.along(param, least)[1]
        gradient = np.nan_to_num(self.gradient[:, param]) + weight * self.shift[:, param]
        return self.scalar(gradient, weight, self._nesting, [each[param] for each in self.factors])

    @property
    def size(self) -> int:
        """The number of independent effects, which is the length of b."""
        return self._dense.shape[1] + sum(len(x) * root.shape[2] for x, root in self._nested)

    def colour(self, white: Array) -> Array:
        """v less its conditional mean (cell, effect, k), from standard normals (`size`, k)."""
        end = self._dense.shape[1]
        found = (self._dense @ white[:end]).reshape(len(self.cells), -1, white.shape[1])
        for groups, root in self._nested:
            start, end = end, end + len(groups) * root.shape[2]
            found += root @ white[start:end].reshape(len(groups), root.shape[2], -1)[groups.index]
        return found

    def whiten(self, values: Array) -> Array:
        """The inverse of `colour`: the transposed root times the precision times the values."""
        assert self._nesting is not None
        pulled = self._precision @ values
        levels = self._nesting.groupings, self._nesting.within, self.rows, self.components(values)
        for grouping, groups, rows, own in zip(*levels, strict=True):
            pulled[groups.first[:, None], rows] += grouping.dual(own)
        parts = [self._dense.T @ pulled.reshape(len(self._dense), -1)]
        parts += [groups.sum(root.mT @ pulled) for groups, root in self._nested]
        return np.vstack([each.reshape(-1, values.shape[2]) for each in parts])

    def noise(self, count: int, rng: np.random.Generator) -> Array:
        """Draws (cell, effect, count) of v less its conditional mean."""
        return self.colour(rng.standard_normal((self.size, count)))

    def components(self, values: Array) -> list[Array]:
        """Each level's part of b (component, effect, ...), from v (cell, effect, ...)."""
        assert self._nesting is not None
        levels = zip(self._nesting.groupings, self._nesting.within, self.rows, strict=True)
        return [each.components(values[groups.first][:, rows]) for each, groups, rows in levels]

    def by_group(self, values: Array) -> list[Array]:
        """Each level's effects (k, group, param) on the working scale, from v (cell, effect, k)."""
        assert self._nesting is not None
        return [
            (factor @ values[groups.first][:, rows]).transpose(2, 0, 1)
            for groups, rows, factor in zip(
                self._nesting.within, self.rows, self.factors, strict=True
            )
        ]

    def variances(self) -> list[Array]:
        """The conditional variances (group, param) of each level's effects."""
        assert self._nesting is not None
        return [
            np.einsum(
                "pj,gjk,pk->gp", factor, self.covariance[np.ix_(x.first, rows, rows)], factor
            ).clip(min=0)
            for x, rows, factor in zip(self._nesting.within, self.rows, self.factors, strict=True)
        ]

    def factor_scores(self) -> list[Array]:
        """The gradient of the log-likelihood in each level's factor: ``sum E[(h - T s) v']``."""
        if self._nesting is None:
            return []
        index = self.cells.index
        score = self.gradient.T @ self.effects[index] - (self._felt @ self.covariance[index]).sum(
            axis=0
        )
        return [score[:, rows] for rows in self.rows]


def _scattered(blocks: Array, groups: Partition) -> csr_array:
    """The sparse matrix that has each member's block (row, column) in its group's columns."""
    count, rows, width = blocks.shape
    columns = (groups.index[:, None] * width + np.arange(width)).repeat(rows, axis=0)
    bounds, shape = np.arange(count * rows + 1) * width, (count * rows, len(groups) * width)
    return csr_array((blocks.ravel(), columns.ravel(), bounds), shape)
