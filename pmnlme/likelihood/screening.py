"""Predict what adding, dropping or swapping a candidate would gain, without fitting it."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.special import fdtrc

from pmnlme.likelihood.criteria import informant
from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.gains import Gains
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_FULL = 0.25  # the share of the mean information at which a subject counts in full
RESOLVED = 1e-4  # the least share of a term's information that single precision can tell from none


def wald_test(statistic: Any, width: Any, units: int, spent: Any) -> tuple[Array, Array]:
    """F and its p-value, from a Wald statistic whose variance is by maximum likelihood.

    As in a linear model with `spent` coefficients, ``F = W / width (units - spent) / units``.
    """
    freedom = np.maximum(units - spent, 1)
    f_statistic = np.maximum(statistic, 0) / width * freedom / units
    return f_statistic, fdtrc(width, freedom, f_statistic)


class Test(NamedTuple):
    """Of a chosen term: its F statistic, its p-value, and the subjects or groups that inform it."""

    f_statistic: float
    p_value: float
    units: int


class Screen:
    """Score and Wald statistics from a fit's Gaussian approximation, as changes in -2 loglik."""

    def __init__(self, candidates: Candidates, maximum: Maximum, support: frozenset[Pair]) -> None:
        self._candidates, self._population = candidates, maximum.population
        self._known: dict[int, tuple[Gains, Gains, Array]] = {}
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

    def units(self, param: int, columns: Array) -> tuple[int, int]:
        """How many units inform an effect of these columns, and how many coefficients they bear.

        A subject that has under a quarter of the mean information counts in proportion to it.
        """
        population, n_obs = self._population, self._candidates.model.data.n_obs
        level, count = informant(population, param, columns, n_obs)
        own = population.columns(param).T
        for groups in (x.grouping.groups for x in population.levels if x.name == level):
            return count, sum(map(groups.determines, own))
        weight = self._mixed.near.along(param, least=0)[1]
        effective = round((weight / weight.mean() / _FULL).clip(max=1).sum())
        return effective if param in population.random else count, len(own)

    def test(self, *pairs: Pair) -> Test:
        """Of dropping some chosen terms of one parameter."""
        param, (statistic, width) = pairs[0][0], self.wald(pairs)
        design = self._candidates.pools[param].design
        columns = design.by_subject(design.columns([term for _, term in pairs]))
        units, spent = self.units(param, columns)
        f_statistic, p_value = wald_test(statistic, width, units, spent)
        return Test(
            float(f_statistic),
            float(p_value),
            informant(self._population, param, columns, len(self._weighted))[1],
        )

    def wald(self, pairs: Iterable[Pair]) -> tuple[float, int]:
        """The Wald statistic of some chosen terms together, and the number of their columns."""
        directions, values = map(
            np.hstack, zip(*map(self._dropped.__getitem__, pairs), strict=True)
        )
        return float(values @ np.linalg.solve(directions.T @ directions, values)), len(values)

    def _added(self, param: int, pool: CandidateMatrix) -> tuple[Gains, Gains, Array]:
        """A pool's gains with all else held, and estimated; and what it shares with all else."""
        mixed = self._mixed
        products = pool.times(np.column_stack([mixed.gradient[:, param], self._weighted[:, param]]))
        alone = Gains.alone(pool, products[:, 0], mixed.precision(param, pool.design.groups))
        shared = products[:, 1:] @ self._root
        return alone, alone.adjust(shared, self._shift), shared

    def gains(self, param: int) -> tuple[Gains, Array]:
        """Of adding each term of a parameter's pool, and the least information that counts."""
        alone, added, _ = self._own(param)
        return added, RESOLVED * np.abs(alone.total) + 1e-300

    def _own(self, param: int) -> tuple[Gains, Gains, Array]:
        if param not in self._known:
            self._known[param] = self._added(param, self._candidates.pools[param])
        return self._known[param]

    def entries(self, param: int, swaps: Iterable[Pair]) -> Iterator[tuple[Pair | None, Array]]:
        """The change from adding each term of a pool: alone, and in place of some chosen terms."""
        (added, floor), shared = self.gains(param), self._own(param)[2]
        for pair in [None, *swaps]:
            values, gains = np.zeros(0), added
            if pair is not None:
                directions, values = self._dropped[pair]
                gains = added.adjust(shared @ directions, values, sign=-1)
            gain = gains.chi_square(floor)
            if self._ridge:  # along which the precision is not enough, so such a term is fitted
                gain[np.abs(gains.total) < floor] = len(self._weighted)
            yield pair, self._ratio(values @ values - gain)

    def jointly(self, pool: CandidateMatrix, params: Sequence[int]) -> tuple[Array, Array]:
        """Each term's score statistic on all these parameters at once, and its degrees of freedom.

        The information between two parameters comes from that along each, and along their sum.
        """
        alone, added, shared = zip(*(self._added(j, pool) for j in params), strict=True)
        scale = [np.abs(each.total).mean() ** -0.5 for each in alone]
        axes, (statistic, freedom) = (
            np.eye(self._weighted.shape[1])[params],
            np.zeros((2, len(pool))),
        )
        for group, (terms, at) in enumerate(pool.by_width):
            blocks = {(j, j): x.information[group] * scale[j] ** 2 for j, x in enumerate(added)}
            for j, k in combinations(range(len(params)), 2):
                both = self._mixed.precision(
                    scale[j] * axes[j] + scale[k] * axes[k], pool.design.groups
                )
                own = sum(alone[each].information[group] * scale[each] ** 2 for each in (j, k))
                known = (
                    np.einsum("twk,tvk->twv", shared[j][at], shared[k][at]) * scale[j] * scale[k]
                )
                blocks[j, k] = (pool.gram(at, both) - own) / 2 - known
                blocks[k, j] = blocks[j, k].mT
            every = range(len(params))
            values, vectors = np.linalg.eigh(
                np.block([[blocks[j, k] for k in every] for j in every])
            )
            score = np.vecmat(np.hstack([added[j].score[at] * scale[j] for j in every]), vectors)
            statistic[terms] = (score**2 / np.where(values > RESOLVED, values, np.inf)).sum(axis=1)
            freedom[terms] = (values > RESOLVED).sum(axis=1)
        return statistic, freedom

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
