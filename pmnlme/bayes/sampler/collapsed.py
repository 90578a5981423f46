"""Moves between supports in a weighted linear regression, with the coefficients integrated out."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np
from scipy.linalg.lapack import dpotrf, dtrtri

from pmnlme.bayes.specification import Chosen, Searched
from pmnlme.population.candidate_matrix import CandidateMatrix, Precision
from pmnlme.population.gains import Gains, log_bayes_factors
from pmnlme.population.mixed_model import MixedModel
from pmnlme.runtime.arrays import Array, chunks

_PAIRED_SHARE = 0.4  # of the moves, once there are pairs
_SCANNED = 1200  # the likeliest terms, each tried with every other
_LEAST_ODDS, _LEAST_SYNERGY = np.log(5e-3), np.log(30)
_MOST_FOUND, _MOST_HELD = 40, 10


@dataclass(frozen=True, eq=False)
class SpikeSlabRegression:
    """One parameter's candidates, and the always-in columns whose effects move with them."""

    searched: Searched
    always: Array  # (column, subject)
    prior_mean: Array
    prior_sd: Array

    @property
    def pool(self) -> CandidateMatrix:
        """The candidates."""
        return self.searched.pool

    @cached_property
    def squares(self) -> Array:
        """The squared candidates, which turn their weighted norms into one product."""
        return self.pool.matrix**2

    def mean(self, always: Array, chosen: Chosen) -> Array:
        """The part of the subjects' means that these effects make."""
        columns = self.pool.by_subject(self.pool.design.columns(chosen.terms))
        return always @ self.always + chosen.values @ columns


class Weights(NamedTuple):
    """The precision W of one parameter's means: its product with (k, subject), and each X'WX."""

    times: Callable[[Array], Array]
    information: list[Array]

    @classmethod
    def diagonal(cls, regression: SpikeSlabRegression, weight: Array) -> Self:
        """For independent subjects."""
        precision = Precision(regression.pool.by_unit(weight))
        alone = Gains.alone(regression.pool, weight[:0], precision, regression.squares)
        return cls(weight.__rmul__, alone.information)

    @classmethod
    def of(cls, pool: CandidateMatrix, mixed: MixedModel, param: int) -> Self:
        """With the groups' effects integrated out."""
        axis = np.eye(mixed.shift.shape[1])[:, [param]]

        def times(values: Array) -> Array:
            moves = axis * np.atleast_2d(values).T[:, None]
            return mixed.times(moves)[:, param].T.reshape(values.shape) if values.size else values

        alone = Gains.alone(pool, axis[:0], mixed.precision(param, pool.design.groups))
        return cls(times, alone.information)


class Collapsed:
    """The posterior of the support when the mean ``m`` has log-likelihood ``h'm - m'Wm / 2``.

    Every move weighs all the candidates at once, at the cost of one product with their matrix.
    """

    def __init__(
        self,
        regression: SpikeSlabRegression,
        h: Array,
        weights: Weights,
        pairs: Array,
        first: Sequence[int] = (),
    ) -> None:
        """`pairs` (pair, 2) lists single-column terms that may enter and leave together.

        The products with the terms of the `first` support are made in the same pass as the rest.
        """
        self._given, self._h, self._weigh, self._pairs = regression, h, weights.times, pairs
        pool, count = regression.pool, len(regression.always)
        own = np.vstack([regression.always, pool.by_subject(pool.design.columns(first))])
        products = pool.times(np.vstack([h, weights.times(own)]).T)
        self._alone = Gains(pool, products[:, 0], weights.information)
        ends = 1 + count + np.cumsum([0, *pool.design.widths[list(first)]])
        self._with_always = products[:, 1 : 1 + count]
        self._with_term = {
            term: products[:, a:b] for term, a, b in zip(first, ends, ends[1:], strict=False)
        }
        self._known: dict[tuple[int, ...], tuple[Gains, Array]] = {}
        self._posteriors: dict[tuple[int, ...], tuple[Array, Array]] = {}
        self._cumulative: dict[tuple[bool, tuple[int, ...]], tuple[Array, float]] = {}
        if len(pairs):
            one, other = pool.by_subject(pool.design.bounds[pairs.T])
            self._paired = (one * weights.times(other)).sum(axis=1)

    def _posterior(self, support: list[int]) -> tuple[Array, Array]:
        """The always-in and chosen coefficients are ``root (shift + z)``: `shift` and `root`."""
        if (key := tuple(support)) not in self._posteriors:
            given, count = self._given, len(self._given.always)
            columns = np.concatenate(
                [given.always, given.pool.by_subject(given.pool.design.columns(support))]
            )
            precision, pulled = np.full(len(columns), 1 / given.searched.slab), columns @ self._h
            precision[:count] = given.prior_sd**-2
            pulled[:count] += given.prior_mean * precision[:count]
            root = self._weigh(columns) @ columns.T + np.diag(precision)
            if len(root):
                root = dtrtri(dpotrf(root)[0])[0]
            self._posteriors[key] = pulled @ root, root
        return self._posteriors[key]

    def _gains(self, support: list[int]) -> tuple[Gains, Array]:
        """The gains given `support`, and the information that each column shares with it."""
        if (key := tuple(support)) not in self._known:
            pool = self._given.pool
            for term in set(support) - set(self._with_term):
                columns = pool.by_subject(pool.design.columns([term]))
                self._with_term[term] = pool.times(self._weigh(columns).T)
            cross = np.concatenate([self._with_always, *map(self._with_term.get, support)], axis=1)
            shift, root = self._posterior(support)
            shared = cross @ root
            self._known[key] = self._alone.adjust(shared, shift), shared
        return self._known[key]

    def log_odds(self, support: list[int]) -> Array:
        """The log posterior odds of adding each term to `support`."""
        given = self._given
        odds = self._gains(support)[0].log_bayes_factors(given.searched.slab)
        odds += given.searched.inclusion.entry_log_odds(
            int(given.searched.inclusion.shared[support].sum())
        )
        odds[support] = -np.inf
        return odds

    def _choices(self, support: list[int], paired: bool) -> tuple[Array, float]:
        """The running sum of the odds of each term or pair, in any unit; and their total's log."""
        if (key := (paired, tuple(support))) not in self._cumulative:
            odds = self.pair_log_odds(support) if paired else self.log_odds(support)
            if math.isfinite(total := odds.max()):
                odds = np.exp(odds - total).cumsum()
                total += math.log(odds[-1])
            self._cumulative[key] = odds, total
        return self._cumulative[key]

    def _both(self, support: list[int], first: Array, second: Array, between: Array) -> Array:
        """The log odds of adding two terms, given the information that they share."""
        given, gains = self._given, self._gains(support)[0]
        one, other = given.pool.design.bounds[first], given.pool.design.bounds[second]
        score, left = gains.score, (gains.total[first], gains.total[second])
        overlap = between / (left[0].clip(min=0) + 1 / given.searched.slab)
        shared = given.searched.inclusion.shared
        before, after = (
            given.searched.inclusion.entry_log_odds(shared[support].sum() + more) for more in (0, 1)
        )
        odds = before[first] + np.where(shared[first], after[second], before[second])
        for information, own in (
            (left[0], score[one]),
            (left[1] - overlap * between, score[other] - overlap * score[one]),
        ):
            odds = odds + log_bayes_factors(
                information[..., None, None], own[..., None], given.searched.slab
            )
        return odds

    def pair_log_odds(self, support: list[int]) -> Array:
        """The log posterior odds of adding both terms of each pair."""
        explained = self._gains(support)[1][self._given.pool.design.bounds[self._pairs]]
        odds = self._both(
            support,
            self._pairs[:, 0],
            self._pairs[:, 1],
            self._paired - explained.prod(axis=1).sum(axis=1),
        )
        return np.where(self._within(support).any(axis=1), -np.inf, odds)

    def find_pairs(self, support: list[int]) -> Array:
        """Pairs that could join `support`, those in it that need each other, and their rivals."""
        found = [self._joining(support)]
        singles = [term for term in support if self._given.pool.design.widths[term] == 1]
        for pair in combinations(singles[:_MOST_HELD], 2):
            rest = [term for term in support if term not in pair]
            alone = self.log_odds(rest)[list(pair)]
            if (
                alone.max() < _LEAST_SYNERGY
                and self.log_odds(sorted([*rest, pair[0]]))[pair[1]] > alone[1] + _LEAST_SYNERGY
            ):
                found += [np.array([pair]), self._joining(rest)]
        return np.vstack(found)

    def _joining(self, support: list[int]) -> Array:
        """Pairs that are likely to join `support` together, and far less so one at a time."""
        pool, explained, alone = (self._given.pool, self._gains(support)[1], self.log_odds(support))
        terms = np.flatnonzero((pool.design.widths == 1) & np.isfinite(alone))
        at, likeliest = pool.design.bounds[terms], terms[np.argsort(-alone[terms])[:_SCANNED]]
        found, values = [np.zeros((0, 2), dtype=int)], [np.zeros(0)]
        for part in chunks(len(likeliest), max(1, len(terms))):
            first = likeliest[part]
            rows = pool.design.bounds[first]
            between = (
                pool.times(self._weigh(pool.by_subject(rows)).T)[at].T
                - explained[rows] @ explained[at].T
            )
            odds = self._both(support, first[:, None], terms, between)
            good = (odds > _LEAST_ODDS) & (
                odds > alone[first, None] + alone[terms] + _LEAST_SYNERGY
            )
            row, column = np.nonzero(good & (first[:, None] != terms))
            found.append(np.column_stack([first[row], terms[column]]))
            values.append(odds[row, column])
        return np.sort(
            np.concatenate(found)[np.argsort(-np.concatenate(values))[:_MOST_FOUND]], axis=1
        )

    def _within(self, support: list[int]) -> Array:
        included = np.zeros(len(self._given.pool), dtype=bool)
        included[support] = True
        return included[self._pairs]

    def move(self, support: list[int], rng: np.random.Generator) -> list[int]:
        """One reversible move: a birth, or a death or else a swap; of one term or of a pair.

        A birth or a swap draws in proportion to the posterior, which carries a signal between
        correlated candidates in one step. Pairs enter together because the difference of two
        close candidates can matter where neither does alone.
        """
        pairs = self._pairs
        paired, birth = rng.random() < _PAIRED_SHARE * bool(len(pairs)), rng.random() < 0.5

        def members(terms: list[int]) -> list[list[int]]:
            return (
                pairs[self._within(terms).all(axis=1)].tolist() if paired else [[x] for x in terms]
            )

        rest = support
        if not birth:
            if not len(present := members(support)):
                return support
            rest = sorted(set(support) - set(present[int(rng.random() * len(present))]))
        cumulative, total = self._choices(rest, paired)
        if not math.isfinite(total):
            return support
        drawn = int(cumulative.searchsorted(rng.random() * cumulative[-1]))
        grown = sorted([*rest, *(pairs[drawn].tolist() if paired else [drawn])])

        def dies(terms: list[int]) -> float:
            """The chance that a death from `terms` to `rest` is accepted, before capping at 1."""
            return math.exp(min(math.log(len(members(terms))) - total, 700))

        if birth:
            if rng.random() * dies(grown) > 1:
                return support
        elif rng.random() < dies(support):
            return rest
        elif paired:
            # Supports hold different numbers of pairs, so a swap is not symmetric.
            back, forth = ((1 - dies(each)) / len(members(each)) for each in (grown, support))
            if rng.random() * forth > back:
                return support
        return (
            grown
            if self._given.pool.design.widths[grown].sum() <= self._given.pool.matrix.shape[1]
            else support
        )

    def draw(self, support: list[int], rng: np.random.Generator) -> tuple[Array, Chosen]:
        """The always-in coefficients and the candidates' effects, given the support."""
        shift, root = self._posterior(support)
        drawn, count = root @ (shift + rng.standard_normal(len(shift))), len(self._given.always)
        return drawn[:count], Chosen(support, drawn[count:])

    def log_density(self, always: Array, chosen: Chosen, mean: Array) -> float:
        """The joint log-density that these moves leave invariant, at values that give `mean`."""
        given = self._given
        squares = (((always - given.prior_mean) / given.prior_sd) ** 2).sum()
        squares += chosen.values @ chosen.values / given.searched.slab
        prior = given.searched.log_prior(chosen.terms)
        return float(mean @ (self._h - self._weigh(mean) / 2) - squares / 2 + prior)
