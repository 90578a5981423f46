"""Which supports a search on eBIC may return.

With many candidates eBIC's true minimum is often a support of about N / 2 false terms, which fit
the noise. So a support is admitted only if it has at most N / 5 terms on a parameter, and each
passes an F test at the level 0.1 / Q given the others. With few subjects some sets of k false terms
still do, so the k together must also pass at 0.1 / (k C(Q, k)).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.special import gammaln

from pmnlme.likelihood.maximum import Maximum
from pmnlme.likelihood.screening import Screen
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.population.inclusion import Inclusion
from pmnlme.runtime.arrays import Array

_FAMILYWISE = 0.1
_UNITS_A_TERM = 5
_CALLED = 0.8  # the share of whole numbers that makes a column a marker, whose others are imputed


class Refusal(NamedTuple):
    """Why a model is not admitted, and the terms to blame, the weakest first."""

    reason: str
    terms: Sequence[Pair] = ()


@dataclass(frozen=True)
class Guard:
    """`elsewhere` counts the other pairs that belong to the same search but not to these pools."""

    candidates: Candidates
    inclusion: Mapping[int, Inclusion]
    elsewhere: int = 0

    @cached_property
    def levels(self) -> dict[int, Array]:
        """Each term's level: 0.1 times its prior odds, which by default are 1 / Q."""
        count = self.elsewhere + sum(each.unstated.sum() for each in self.inclusion.values())
        return {
            param: _FAMILYWISE
            * np.where(
                prior.unstated,
                1 / max(count, 1),
                np.where(prior.shared, prior.a / prior.b, np.exp(prior.log_odds)),
            )
            for param, prior in self.inclusion.items()
        }

    def joint_level(self, param: int, terms: Sequence[int] | Array) -> float:
        """The level for these terms together, which takes C(Q, k) as ``Q^k / k!``."""
        odds = np.log(self.levels[param][terms] / _FAMILYWISE).sum() + gammaln(len(terms))
        return _FAMILYWISE * np.exp(np.clip(odds, -600, 10))

    def most(self, param: int, units: int) -> int:
        """The most terms on one parameter. A few candidates cannot fit the noise."""
        pool = self.candidates.pools[param]
        count = len(pool) + self.elsewhere
        if pool.replicated:  # whose groups alone can tell the candidates apart
            units = min(units, len(pool.twins))
        return count if count * (1 + pool.replicated) <= units else max(1, units // _UNITS_A_TERM)

    def twin(self, param: int, term: int, others: Sequence[int]) -> int | None:
        """Any of `others` that differs from a marker in just a few units, which they single out."""
        design = self.candidates.pools[param].design
        single = np.array([each for each in others if design.widths[each] == 1], dtype=int)
        own = design.values[:, [design.bounds[term]]].astype(float)
        if design.widths[term] > 1 or not len(single) or (own % 1 == 0).mean() < _CALLED:
            return None
        theirs, least = design.values[:, design.bounds[single]], self.candidates.least[param]
        called = (own % 1 == 0) & (theirs % 1 == 0)
        for apart in (theirs - own, theirs + own):
            # A value that all but a few units share is the median of any dozen of them.
            head = np.sort(apart[: 2 * least + 11], axis=0)
            differing = ((apart != head[len(head) // 2]) & called).sum(axis=0)
            if (close := (differing < least) & (called.mean(axis=0) >= _CALLED**2)).any():
                return int(single[close.argmax()])
        return None

    def __call__(self, support: frozenset[Pair], maximum: Maximum) -> Refusal | None:
        """Why this fitted support is not admitted, if it is not."""
        if not support:
            return None
        screen, name = Screen(self.candidates, maximum, support), self.candidates.name
        tests = {pair: screen.test(pair) for pair in sorted(support)}
        excess = {(j, term): x.p_value / self.levels[j][term] for (j, term), x in tests.items()}
        ranked = sorted(excess, key=excess.__getitem__, reverse=True)
        if weak := [pair for pair in ranked if not excess[pair] <= 1]:
            return Refusal(
                "{1} on {0} has p {2:.2g}".format(*name(weak[0]), tests[weak[0]].p_value), weak
            )
        for j in self.candidates.pools:
            own = [pair for pair in ranked if pair[0] == j]
            if len(own) > 1 and screen.test(*own).p_value > self.joint_level(
                j, [x for _, x in own]
            ):
                return Refusal(f"the terms on {name(own[0])[0]} fit no better than chance", own[:1])
        for at, (j, term) in enumerate(ranked):
            own = [each for each in ranked[at:] if each[0] == j]
            if (spare := len(own) - self.most(j, tests[j, term].units)) > 0:
                return Refusal(f"{len(own)} terms on {name(own[0])[0]} are too many", own[:spare])
            if (twin := self.twin(j, term, [each[1] for each in own[1:]])) is not None:
                names = name((j, term))[1], name((j, twin))[1]
                return Refusal("{} and {} are near twins".format(*names), [(j, term)])
        return None
