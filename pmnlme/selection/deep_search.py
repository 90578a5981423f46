"""Search far among one parameter's candidates, in the linear model that approximates a fit.

Many effects hide one another: each is small beside the variance that the rest leave. So forward
selection goes on to N / 2 terms, long after eBIC would stop, and backward elimination prunes them.
With the variance estimated anew, a support has ``-2 loglik = N log RSS``.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg

from pmnlme.likelihood.criteria import informant
from pmnlme.likelihood.maximum import Maximum
from pmnlme.likelihood.screening import RESOLVED, wald_test
from pmnlme.population.gains import Gains
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.partition import Partition
from pmnlme.selection.guard import Guard

_LEAST_WEIGHT = 0.05  # of the mean: a subject's working response is its gradient over its weight
_DEPTH = 100  # steps that are enough with many subjects, unless they still find effects
_WORKING, _STEPS = 2000, 10  # the likeliest terms, and the steps among them before all are weighed
_BACKGROUNDS = np.geomspace(1e-3, 1e2, 40)  # variances to try, over that which is left without one

type Charge = Callable[[list[int]], float]


class Found(NamedTuple):
    """Terms, the strongest first, and their criterion up to a constant."""

    terms: list[int]
    value: float


class WorkingRegression:
    """The subjects' values of `param` as a generalised regression on its candidates.

    Where a level holds the candidates constant within its groups, only those inform the effects. N
    is then their number, and the response is what lies between them.
    """

    def __init__(self, guard: Guard, maximum: Maximum, param: int) -> None:
        self._guard, self._param, self._pool = guard, param, guard.candidates.pools[param]
        population, pool = maximum.population, self._pool
        self._mixed = mixed = maximum.mixed_model().along(param, least=_LEAST_WEIGHT)
        always = guard.candidates.population.columns(param)
        self._always = self._orthonormal(always, always[:, :0])
        mean = population.mean(population.unpack(maximum.point.theta)[0]) - population.offset
        own = mixed.near.gradient[:, 0] / mixed.near.weight[:, 0, 0] + mean[:, param]
        self._response, self._count = self._residual(own[:, None])[:, 0], len(own)
        self._spent = always.shape[1]
        level = informant(population, param, pool.twins.index, len(own))[0]
        for groups in (x.grouping.groups for x in population.levels if x.name == level):
            if len(groups) < self._count:
                self._response, self._count = self._between(groups), len(groups)
                self._spent = sum(map(groups.determines, always.T))
        self._pulled = self._weigh(self._response[:, None])[:, 0]
        self._squares = max(float(self._response @ self._pulled), 1e-300)

    def _weigh(self, columns: Array) -> Array:
        """The precision P times columns (subject, k)."""
        return self._mixed.times(columns[:, None])[:, 0]

    def _orthonormal(self, columns: Array, basis: Array) -> Array:
        """What `columns` add to a `basis`, with both orthonormal under P."""
        columns = columns - basis @ (basis.T @ self._weigh(columns))
        gram = columns.T @ self._weigh(columns)
        values, vectors = (gram[0], gram**0) if len(gram) == 1 else np.linalg.eigh(gram)
        return columns @ (vectors / np.sqrt(values.clip(min=1e-12 * values.max(initial=1e-288))))

    def _residual(self, columns: Array) -> Array:
        return columns - self._always @ (self._always.T @ self._weigh(columns))

    def _between(self, groups: Partition) -> Array:
        """The response's projection on the groups' indicators."""

        def normal(values: Array) -> Array:
            return groups.sum(self._weigh(self._residual(values[groups.index, None])))[:, 0]

        pulled = groups.sum(self._weigh(self._response[:, None]))[:, 0]
        operator = LinearOperator((len(groups),) * 2, normal, dtype=float)
        return self._residual(cg(operator, pulled, rtol=1e-6)[0][groups.index, None])[:, 0]

    def _columns(self, terms: list[int]) -> Array:
        return self._pool.by_subject(self._pool.design.columns(terms)).T.astype(float)

    def search(self, entry: Array, charge: Charge) -> Found:
        """The best admitted support. `entry` is about what each term adds to the `charge`."""
        order, squares = self._forward(entry)
        most = self._guard.most(self._param, self._count)
        sizes = range(min(most, len(order)) + 1)
        best = min(sizes, key=lambda k: self._count * np.log(squares[k]) + entry[order[:k]].sum())
        # A long list can lose a weak effect to the noise that it fits, so prune a short one too.
        found = [*self._prune(order, most), *self._prune(order[: best + 2], most)]
        return min((Found(x, value + charge(x)) for x, value in found), key=lambda x: x.value)

    def _forward(self, entry: Array) -> tuple[list[int], list[float]]:
        """The terms in the order of their entry, and the RSS before and after each."""
        pool, design, count = self._pool, self._pool.design, self._count
        precision = self._mixed.precision(0, design.groups)
        every = Gains.alone(pool, pool.times(self._pulled[:, None])[:, 0], precision)
        floor, barred = RESOLVED * every.total, np.zeros(len(pool), dtype=bool)
        basis, known, order, squares = self._always, 0, list[int](), [self._squares]
        room = max((count - self._spent) // 2, min(count - self._spent - 1, 3))
        depth, value, lowest = _DEPTH, 0.0, 0.0

        def changes(gains: Gains, at: Array | slice) -> Array:
            left = (1 - gains.chi_square(floor[at]) / squares[-1]).clip(min=1e-14)
            useless = (gains.total <= floor[at]) | barred[at]
            return np.where(useless, np.inf, count * np.log(left) + entry[at])

        while True:
            new, known = basis[:, known:], basis.shape[1]
            every = every.adjust(pool.times(self._weigh(new)), self._pulled @ new)
            top = np.arange(len(pool))
            if len(pool) > _WORKING:
                top = np.sort(np.argpartition(changes(every, slice(None)), _WORKING)[:_WORKING])
            gains = every.take(top)
            for _ in range(_STEPS if len(pool) > _WORKING else len(pool) + 1):
                change = changes(gains, top)
                term = int(top[change.argmin()])
                full = basis.shape[1] - self._always.shape[1] + design.widths[term] > room
                if full or len(order) >= depth or np.isinf(change.min()):
                    return order, squares
                barred[term] = True
                if self._guard.twin(self._param, term, order) is not None:
                    continue
                new = self._orthonormal(self._columns([term]), basis)
                shift, basis = self._pulled @ new, np.hstack([basis, new])
                gains = gains.adjust(gains.pool.times(self._weigh(new)), shift)
                order.append(term)
                squares.append(max(squares[-1] - float(shift @ shift), 1e-14 * self._squares))
                if (value := value + change.min()) < lowest:
                    lowest, depth = value, max(_DEPTH, 3 * len(order))

    def _prune(self, terms: list[int], most: int) -> Iterator[Found]:
        """Drop the weakest term in turn, and yield each support that the guard would admit."""
        columns, left = self._residual(self._columns(terms)), np.array(terms, dtype=int)
        widths, levels = self._pool.design.widths[left], self._guard.levels[self._param]
        covariance = np.linalg.pinv(columns.T @ self._weigh(columns), 1e-13, hermitian=True)
        beta, owner = covariance @ (pulled := self._pulled @ columns), left.repeat(widths)
        squares = max(self._squares - float(pulled @ beta), 1e-14 * self._squares)
        first = np.cumsum(widths) - widths
        while len(left):
            wald = beta[first] ** 2 / covariance[first, first]
            for at in np.flatnonzero(widths > 1):
                own = owner == left[at]
                wald[at] = beta[own] @ np.linalg.solve(covariance[np.ix_(own, own)], beta[own])
            weakness = -wald / widths
            if len(left) <= most:
                spent = self._spent + widths.sum()
                p_values = wald_test(wald * self._count / squares, widths, self._count, spent)[1]
                weakness = p_values / levels[left] + 1e-300 / (1 + wald)
                whole = (self._squares / squares - 1) * self._count
                joint = wald_test(whole, widths.sum(), self._count, spent)[1]
                if weakness.max() <= 1 and joint <= self._guard.joint_level(self._param, left):
                    yield Found(left[np.argsort(weakness)].tolist(), self._count * np.log(squares))
            at = weakness.argmax()
            own = slice(first[at], first[at] + widths[at])
            pull = covariance[:, own] @ np.linalg.inv(covariance[own, own])
            beta, covariance = beta - pull @ beta[own], covariance - pull @ covariance[own]
            squares, kept = squares + wald[at], left != left[at]
            left, widths, first = left[kept], widths[kept], first[kept]
        yield Found([], self._count * np.log(self._squares))

    @cached_property
    def _spectrum(self) -> tuple[Array, Array]:
        """With R a root of the candidates' kinship: the eigenvalues of ``R'PR``, and PR rotated."""
        root = self._pool.kinship_root()[self._pool.index]
        values, vectors = np.linalg.eigh(root.T @ (weighted := self._weigh(root)))
        return values.clip(min=0), weighted @ vectors

    def with_background(self, terms: list[int], charge: Charge) -> Found:
        """The best few of the first `terms`, if the covariance gains a multiple g of the kinship.

        Then ``-2 loglik = N log RSS + sum log(1 + g eigenvalue)``, and by Woodbury's identity the
        products of any columns lose a term for each eigenvector (Kang et al. 2008).
        """
        (values, rotated), widths = self._spectrum, self._pool.design.widths[terms]
        columns = np.column_stack([self._always, self._columns(terms), self._response])
        variances = _BACKGROUNDS[:, None] * self._count / values.sum()
        inner = rotated.T @ columns
        shrunk = (variances / (1 + variances * values))[..., None] * inner
        gram = columns.T @ self._weigh(columns) - inner.T @ shrunk
        last = np.linalg.cholesky(gram + 1e-10 * gram * np.eye(len(gram[0])))[:, -1]
        # The factor's last row holds what each column in turn takes from the RSS.
        squares = np.cumsum(last[:, ::-1] ** 2, axis=1)[:, ::-1]
        ends = self._always.shape[1] + np.append(0, np.cumsum(widths))
        volume = np.log1p(variances * values).sum(axis=1, keepdims=True)
        best = (self._count * np.log(squares[:, ends]) + volume).min(axis=0)
        found = (Found(terms[:k], x + charge(terms[:k])) for k, x in enumerate(best))
        return min(found, key=lambda each: each.value)

    def value(self, terms: list[int]) -> float:
        """``N log RSS`` of a support."""
        shift = self._pulled @ self._orthonormal(self._columns(terms), self._always)
        return self._count * np.log(max(self._squares - shift @ shift, 1e-14 * self._squares))
