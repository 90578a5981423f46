"""What each candidate term would gain in a Gaussian approximation of the likelihood."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from pmnlme.population.candidate_matrix import CandidateMatrix, Precision
from pmnlme.runtime.arrays import Array


@dataclass(frozen=True)
class Gains:
    """The score and information of every term, when its columns X join one parameter's mean.

    With the gradient g and precision P of the subjects' means, these are ``X'g`` and ``X'PX``.
    Screening, forward selection and the collapsed sampler differ only in what they `adjust` for.
    """

    pool: CandidateMatrix
    score: Array  # (column,)
    information: list[Array]  # (term, width, width) for each group of `pool.by_width`

    @classmethod
    def alone(
        cls, pool: CandidateMatrix, score: Array, precision: Precision, squares: Array | None = None
    ) -> Self:
        """With all else held. The `squares` of the pool's matrix trade memory for speed."""
        if squares is None or precision.factors:
            return cls(pool, score, [pool.gram(at, precision) for _, at in pool.by_width])
        weight = precision.weight
        own = squares @ (weight / weight.max()).astype(squares.dtype) * weight.max()
        grams = [
            own[at, None] if at.shape[1] == 1 else pool.gram(at, precision)
            for _, at in pool.by_width
        ]
        return cls(pool, score, grams)

    def adjust(self, shared: Array, shift: Array, sign: int = 1) -> Self:
        """With other coefficients estimated too; or with `sign` -1, no longer.

        Those are in coordinates of unit information, in which they move by `shift` and have the
        information `shared` (column, k) in common with the candidates. This gives the efficient
        score ``s - shared shift`` and information ``I - shared shared'`` (Rao 1948).
        """
        left = [
            own - sign * np.einsum("twk,tvk->twv", each, each)
            for own, each in zip(self.information, self._by_width(shared), strict=True)
        ]
        return replace(self, score=self.score - sign * (shared @ shift), information=left)

    def take(self, terms: Array) -> Self:
        """Those of some terms, in increasing order."""
        groups = zip(self.information, self.pool.by_width, strict=True)
        kept = [each[np.isin(own, terms)] for each, (own, _) in groups]
        score = self.score[self.pool.design.columns(terms)]
        return type(self)(self.pool.take(terms), score, [each for each in kept if len(each)])

    def _by_width(self, values: Array) -> list[Array]:
        """Values (column, ...) as (term, width, ...) for each group of `pool.by_width`."""
        if len(groups := self.pool.by_width) == 1:
            return [values.reshape(*groups[0][1].shape, *values.shape[1:])]
        return [values[at] for _, at in groups]

    def _by_term(self, values: list[Array]) -> Array:
        if len(values) == 1:
            return values[0]
        found = np.empty(len(self.pool))
        for (terms, _), each in zip(self.pool.by_width, values, strict=True):
            found[terms] = each
        return found

    @cached_property
    def total(self) -> Array:
        """The trace of each term's information."""
        return self._by_term([np.einsum("tww->t", each) for each in self.information])

    def chi_square(self, floor: Array) -> Array:
        """The fall in -2 loglik, ``s' I^-1 s``, with eigenvalues of I at least the term's floor."""
        values = []
        for information, (terms, at) in zip(self.information, self.pool.by_width, strict=True):
            eigenvalues, score = _diagonalised(information, self.score[at])
            values.append(
                (score**2 / np.maximum(np.abs(eigenvalues), floor[terms, None])).sum(axis=1)
            )
        return self._by_term(values)

    def log_bayes_factors(self, slab: float) -> Array:
        """For each term, as `log_bayes_factors`."""
        groups = zip(self.information, self._by_width(self.score), strict=True)
        return self._by_term([log_bayes_factors(*each, slab) for each in groups])


def log_bayes_factors(information: Array, score: Array, slab: float) -> Array:
    """Effects from N(0, slab) against none: ``(s' P^-1 s - log det(slab P)) / 2``.

    P is the `information` (..., w, w) plus the slab's precision, and s the `score` (..., w).
    """
    eigenvalues, score = _diagonalised(information, score)
    precision = np.maximum(eigenvalues, 0) + 1 / slab
    return (score**2 / precision - np.log(precision * slab)).sum(axis=-1) / 2


def _diagonalised(information: Array, score: Array) -> tuple[Array, Array]:
    if score.shape[-1] == 1:
        return information[..., 0], score
    eigenvalues, eigenvectors = np.linalg.eigh(information)
    return eigenvalues, (score[..., None, :] @ eigenvectors)[..., 0, :]
