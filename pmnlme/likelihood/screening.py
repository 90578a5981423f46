"""Predict what adding, dropping or swapping a candidate would gain, without fitting it."""

from collections.abc import Iterator

import numpy as np

from pmnlme.likelihood.criteria import multiplicity
from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.gains import Gains
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_RESOLVED = 1e-4  # the least share of a term's information that single precision can tell from none
_BEYOND = 2  # terms that forward selection adds past its best
_LEAST_WEIGHT = 0.05  # of the mean: a subject's working response is its gradient over its weight


class Screen:
    """Score and Wald statistics from a fit's Gaussian approximation, as changes in -2 loglik."""

    def __init__(self, candidates: Candidates, maximum: Maximum, support: frozenset[Pair]) -> None:
        self._candidates = candidates
        self._mixed = mixed = maximum.mixed_model()
        population, self._ridge = maximum.population, maximum.marginal.scales.has_ridge
        self._weighted = mixed.times(design := population.mean_jacobian)
        score = np.tensordot(mixed.gradient, design)
        information = np.tensordot(design, self._weighted, ([0, 1], [0, 1]))
        scale = np.sqrt(np.abs(np.diag(information))) + 1e-150
        eigenvalues, eigenvectors = np.linalg.eigh(information / scale[:, None] / scale)
        # A root of the coefficients' covariance, and what is left of Newton's step in its terms.
        self._root = root = (
            eigenvectors / scale[:, None] / np.abs(eigenvalues).clip(min=1e-8) ** 0.5
        )
        self._shift = score @ root
        coef = population.unpack(maximum.point.theta)[0] + root @ self._shift

        # For each chosen term: its directions in those terms, and its Wald statistics along them.
        self._dropped: dict[Pair, tuple[Array, Array]] = {}
        for pair, effects in zip(sorted(support), candidates.effects(support), strict=True):
            at = population.positions(effects)
            whiten = np.linalg.inv(np.linalg.cholesky(root[at] @ root[at].T))
            self._dropped[pair] = (whiten @ root[at]).T, whiten @ coef[at]

    def drop(self, pair: Pair) -> float:
        """The change from dropping a chosen term."""
        return float(self._ratio((self._dropped[pair][1] ** 2).sum()))

    def entries(self, param: int, swaps: bool) -> Iterator[tuple[Pair | None, Array]]:
        """The change from adding each term of a pool: alone, and in place of each chosen term."""
        pool, mixed, weighted = self._candidates.pools[param], self._mixed, self._weighted[:, param]
        products = pool.times(np.column_stack([mixed.gradient[:, param], weighted]))
        alone = Gains.alone(pool, products[:, 0], mixed.precision(param, pool.design.groups))
        shared, floor = products[:, 1:] @ self._root, _RESOLVED * np.abs(alone.total) + 1e-300
        added = alone.adjust(shared, self._shift)
        for pair in [None, *(self._dropped if swaps else ())]:
            values, gains = np.zeros(0), added
            if pair is not None:
                directions, values = self._dropped[pair]
                gains = added.adjust(shared @ directions, values, sign=-1)
            gain = gains.chi_square(floor)
            if self._ridge:  # along which the precision is not enough, so such a term is fitted
                gain[np.abs(gains.total) < floor] = len(weighted)
            yield pair, self._ratio(values @ values - gain)

    def _ratio(self, statistic: Array) -> Array:
        """Allow for the variance that is estimated anew, as in a linear model."""
        count = len(self._weighted)
        return count * np.log(np.maximum(1 + statistic / count, 0.2)) + 1e-3 * statistic


def check_searchable(candidates: Candidates, maximum: Maximum) -> None:
    """Refuse candidates on a parameter in which the likelihood has no gradient to screen by."""
    population, flat = maximum.population, maximum.marginal.flat(maximum.point)
    if stuck := [
        population.names[j] for j in candidates.pools if flat[j] and j not in population.varying
    ]:
        raise ValueError(
            f"The likelihood has no slope in {listing(stuck)}, as with a change point that is "
            "common to all subjects. Give it a random effect to search its candidates."
        )


def forward_columns(maximum: Maximum, param: int, pool: CandidateMatrix, most: int) -> Array:
    """The columns of the terms that forward selection on eBIC picks, a little beyond its best.

    In the Gaussian approximation a parameter's mean is a generalised regression, here with its
    variance estimated anew: ``eBIC = N log RSS + k log N + 2 log C(q, k)`` (Chen and Chen 2008).
    The search stops once it has `most` columns.
    """
    mixed = maximum.mixed_model().along(param, least=_LEAST_WEIGHT)
    gradient, count, chosen = mixed.gradient[:, 0], len(mixed.gradient), list[int]()
    precision = mixed.precision(0, pool.design.groups)
    gains = Gains.alone(pool, pool.times(gradient[:, None])[:, 0], precision)
    floor, basis = _RESOLVED * gains.total, np.zeros((count, 0))
    squares = float(gradient @ (mixed.near.gradient[:, 0] / mixed.near.weight[:, 0, 0]))
    columns, scores = maximum.population.basis(param), list[float]()
    while True:
        # The basis is orthonormal under the precision of the means.
        columns = columns - basis @ (basis.T @ mixed.times(columns[:, None])[:, 0])
        weighted = mixed.times(columns[:, None])[:, 0]
        values, vectors = np.linalg.eigh(columns.T @ weighted)
        whiten = vectors / np.sqrt(values.clip(min=1e-12 * values.max(initial=0)))
        shift, basis = gradient @ columns @ whiten, np.hstack([basis, columns @ whiten])
        gains = gains.adjust(pool.times(weighted @ whiten), shift)
        size, squares = (
            pool.design.widths[chosen].sum(),
            max(squares - float(shift @ shift), 1e-14 * squares, 1e-300),
        )
        charge = size * np.log(count) + multiplicity(len(pool), len(chosen))
        scores.append(count * np.log(squares) + charge)
        left = (1 - gains.chi_square(floor) / squares).clip(min=1e-300)
        change = count * np.log(left) + pool.design.widths * np.log(count)
        change[gains.total <= floor] = np.inf
        if size >= most or len(chosen) >= np.argmin(scores) + _BEYOND or np.isinf(change.min()):
            return pool.design.columns(chosen)
        chosen.append(int(change.argmin()))
        columns = pool.by_subject(pool.design.columns(chosen[-1:])).T
