"""Predict what adding, dropping or swapping a candidate would gain, without fitting it."""

from collections.abc import Iterator

import numpy as np

from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


class Screen:
    """Score and Wald statistics from the surrogate of one fit, as changes in -2 loglik."""

    def __init__(self, candidates: Candidates, maximum: Maximum, support: frozenset[Pair]) -> None:
        self._candidates, self._population = candidates, maximum.population
        self._near = near = maximum.point.approximation
        population, self._ridge = maximum.population, maximum.marginal.scales.has_ridge
        score, information = population.contract(near.slope, near.weight)
        scale = np.sqrt(np.abs(np.diag(information))) + 1e-150
        eigenvalues, axes = np.linalg.eigh(information / scale[:, None] / scale)
        axes /= scale[:, None]
        self._covariance = axes / np.abs(eigenvalues).clip(min=1e-8) @ axes.T
        self._shift = self._covariance @ score
        coef = population.unpack(maximum.point.theta)[0] + self._shift

        # For each chosen term: its coefficients' positions, whitener and whitened values.
        self._dropped: dict[Pair, tuple[Array, Array, Array]] = {}
        for pair, effects in zip(sorted(support), candidates.effects(support), strict=True):
            at = population.positions(effects)
            whiten = np.linalg.inv(np.linalg.cholesky(self._covariance[np.ix_(at, at)]))
            self._dropped[pair] = at, whiten, whiten @ coef[at]

    def drop(self, pair: Pair) -> float:
        """The change from dropping a chosen term."""
        return float(self._ratio((self._dropped[pair][2] ** 2).sum()))

    def entries(self, param: int, swaps: bool) -> Iterator[tuple[Pair | None, Array]]:
        """The change from adding each term of a pool: alone, and in place of each chosen term."""
        pool, population, weight = (
            self._candidates.pools[param],
            self._population,
            self._near.weight,
        )
        weighted = weight[:, param, population.owner] * population.design
        products = pool.times(np.column_stack([self._near.slope[:, param], weighted]))
        cross = products[:, 1:]
        score, explained = products[:, 0] - cross @ self._shift, cross @ self._covariance
        groups = []
        for terms, at in pool.by_width:
            own = pool.gram(at, weight[:, param, param])
            left = own - np.einsum("twp,tvp->twv", explained[at], cross[at])
            groups.append((terms, at, left, 1e-4 * np.abs(np.einsum("tww->t", own)) + 1e-300))
        for pair in [None, *(self._dropped if swaps else ())]:
            lost, freed, moved = 0.0, explained[:, :0], score
            if pair is not None:
                positions, whiten, values = self._dropped[pair]
                freed = explained[:, positions] @ whiten.T
                lost, moved = float(values @ values), score + freed @ values
            gain = np.empty(len(pool))
            for terms, at, left, floor in groups:
                information = left + np.einsum("twk,tvk->twv", freed[at], freed[at])
                gain[terms] = _quadratic(information, moved[at], floor)
                # Along a ridge the screen's precision is not enough, so such a term is fitted.
                unresolved = np.abs(np.einsum("tww->t", information)) < floor
                gain[terms[unresolved & self._ridge]] = len(weight)
            yield pair, self._ratio(lost - gain)

    def _ratio(self, statistic: Array) -> Array:
        """Allow for the variance that is estimated anew, as in a linear model."""
        count = len(self._near.slope)
        return count * np.log(np.maximum(1 + statistic / count, 0.2)) + 1e-3 * statistic


def check_searchable(candidates: Candidates, maximum: Maximum) -> None:
    """Refuse candidates on a parameter in which the likelihood has no slope to screen them by."""
    population, flat = maximum.population, maximum.marginal.flat(maximum.point)
    if stuck := [
        population.names[j] for j in candidates.pools if flat[j] and j not in population.random
    ]:
        raise ValueError(
            f"The likelihood has no slope in {listing(stuck)}, as with a change point that is "
            "common to all subjects. Give it a random effect to search its candidates."
        )


def _quadratic(information: Array, score: Array, floor: Array) -> Array:
    """``score' information^-1 score`` for each term, where the information may be indefinite."""
    if score.shape[1] == 1:
        return score[:, 0] ** 2 / np.maximum(np.abs(information[:, 0, 0]), floor)
    eigenvalues, axes = np.linalg.eigh(information)
    return (
        (score[:, None] @ axes)[:, 0] ** 2 / np.maximum(np.abs(eigenvalues), floor[:, None])
    ).sum(axis=1)
