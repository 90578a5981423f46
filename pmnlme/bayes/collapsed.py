"""Moves between supports in a weighted linear regression, with the coefficients integrated out."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmnlme.data.cells import Array
from pmnlme.model.candidates import Pool
from pmnlme.model.inclusion import Inclusion


def log_bayes_factors(gram: Array, score: Array, slab: float) -> Array:
    """Slab against nothing, from each term's information (..., w, w) and score (..., w)."""
    if score.shape[-1] == 1:
        strength, rotated = gram[..., 0], score
    else:
        strength, axes = np.linalg.eigh(gram)
        rotated = (score[..., None, :] @ axes)[..., 0, :]
    precision = strength.clip(min=0) + 1 / slab
    return (rotated**2 / precision - np.log(precision * slab)).sum(axis=-1) / 2


@dataclass(frozen=True, eq=False)
class Regressors:
    """One parameter's candidates, and the always-in columns whose effects move with them."""

    pool: Pool
    slab: float
    inclusion: Inclusion
    always: Array  # (column, subject)
    prior_mean: Array
    prior_sd: Array

    @cached_property
    def squares(self) -> Array:
        """The squared candidates, which turn their weighted norms into one product."""
        return self.pool.matrix**2


class Collapsed:
    """The posterior of the support when the mean ``m`` has log-likelihood ``h'm - m'Wm / 2``.

    Every move weighs all the candidates at once, at the cost of one product with their matrix.
    """

    def __init__(self, regressors: Regressors, h: Array, weight: Array) -> None:
        self._given, self._h, self._weight = regressors, h, weight
        pool = regressors.pool
        products = pool.times(np.vstack([h, regressors.always * weight]).T)
        self._score, self._with_always = products[:, 0], products[:, 1:]
        self._with_term: dict[int, Array] = {}
        self._groups = []
        for terms, at in pool.by_width:
            if at.shape[1] == 1:
                own = (regressors.squares @ (weight / weight.max()).astype(pool.matrix.dtype))[
                    at, None
                ] * weight.max()
            else:
                own = pool.gram(at, weight)
            self._groups.append((terms, at, own))

    def _posterior(self, support: list[int]) -> tuple[Array, Array]:
        """The mean of the always-in and chosen coefficients, and a root of their covariance."""
        given = self._given
        columns = np.vstack([given.always, given.pool.matrix[given.pool.design.columns(support)]])
        precision, pulled = np.full(len(columns), 1 / given.slab), columns @ self._h
        precision[: len(given.always)] = given.prior_sd**-2
        pulled[: len(given.always)] += given.prior_mean / given.prior_sd**2
        root = np.linalg.inv(
            np.linalg.cholesky(columns * self._weight @ columns.T + np.diag(precision))
        ).T
        return root @ (pulled @ root), root

    def log_odds(self, support: list[int]) -> Array:
        """The log posterior odds of adding each term to `support`."""
        given, pool = self._given, self._given.pool
        for term in support:
            if term not in self._with_term:
                self._with_term[term] = pool.times(
                    (pool.matrix[pool.design.columns([term])] * self._weight).T
                )
        cross = np.hstack([self._with_always, *(self._with_term[term] for term in support)])
        mean, root = self._posterior(support)
        score, explained = self._score - cross @ mean, cross @ root
        odds = given.inclusion.entry_log_odds(given.inclusion.shared[support].sum())
        for terms, at, own in self._groups:
            left = own - np.einsum("twk,tvk->twv", explained[at], explained[at])
            odds[terms] += log_bayes_factors(left, score[at], given.slab)
        odds[support] = -np.inf
        return odds

    def move(self, support: list[int], rng: np.random.Generator) -> list[int]:
        """One reversible move: half the time a birth, otherwise a death or else a swap.

        A birth or a swap draws its term in proportion to the posterior, which carries a signal
        between correlated candidates in one step.
        """
        birth, count = rng.random() < 0.5, len(support)
        if not birth and not count:
            return support
        rest = list(support)
        if not birth:
            del rest[rng.integers(count)]
        odds = self.log_odds(rest)
        peak = odds.max()
        if peak == -np.inf:
            return support
        cumulative = np.cumsum(np.exp(odds - peak))
        # Adding to `rest` is accepted with probability min(1, e^gain), and the reverse with e^-gain.
        gain = peak + np.log(cumulative[-1] / (len(rest) + 1))
        if (gain if birth else -gain) > -rng.standard_exponential():
            if not birth:
                return rest
        elif birth:
            return support
        grown = sorted([*rest, int(np.searchsorted(cumulative, rng.random() * cumulative[-1]))])
        return grown if self._given.pool.design.widths[grown].sum() <= len(self._h) else support

    def draw(self, support: list[int], rng: np.random.Generator) -> tuple[Array, Array]:
        """The always-in coefficients, and a slab value for every column: the prior's if it is out."""
        given = self._given
        mean, root = self._posterior(support)
        drawn = mean + root @ rng.standard_normal(len(mean))
        slab = np.sqrt(given.slab) * rng.standard_normal(len(given.pool.matrix))
        slab[given.pool.design.columns(support)] = drawn[len(given.always) :]
        return drawn[: len(given.always)], slab

    def log_density(self, support: list[int], always: Array, slab: Array) -> tuple[float, Array]:
        """The joint log-density that these moves leave invariant, and the mean that it implies."""
        given = self._given
        at = given.pool.design.columns(support)
        mean = always @ given.always + slab[at] @ given.pool.matrix[at]
        squares = (
            ((always - given.prior_mean) / given.prior_sd) ** 2
        ).sum() + slab @ slab / given.slab
        included = np.zeros(len(given.pool))
        included[support] = 1
        likelihood = mean @ (self._h - self._weight * mean / 2)
        return float(likelihood - squares / 2 + given.inclusion.logp(included)), mean
