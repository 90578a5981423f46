"""The groups' effects in a PyMC model, in coordinates that sample well.

As for the subjects, the sampler sees how far each effect is from where the data put it, given the
fixed effects and the levels above. So a group's effect follows a move of the intercept, in place
of forming a ridge with it. With a kinship the variables are the independent components of
``u = root v``.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pytensor
import pytensor.tensor as pt

from pmnlme.bayes.subjects import Conditioned
from pmnlme.likelihood.maximum import Maximum
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array


@dataclass(frozen=True, eq=False)
class LevelSites:
    """Each subject's data as a normal `estimate` (subject, effect) of one level's effects.

    `weight` is its precision once the random effects below this level are integrated out. `root`
    is the kinship's, as an array or as a PyTensor variable.
    """

    term: RandomTerm
    estimate: Any
    weight: Any
    root: Any

    @classmethod
    def top_down(cls, base: Maximum, sites: Conditioned) -> list[Self]:
        """For each level of a fit, from the fewest groups to the most."""
        population, found = base.population, []
        own, *factors = population.factors(base.theta)
        levels = sorted(
            zip(population.levels, factors, strict=True),
            key=lambda each: (len(each[0].grouping.groups), each[0].grouping.kinship is None),
        )
        for at, (term, _) in enumerate(levels):
            below = np.tile((own**2).sum(axis=1), (len(population.design), 1))
            for lower, chol in levels[at + 1 :]:
                groups = lower.grouping.groups
                if groups.determines(term.grouping.groups.index):
                    below += np.outer(
                        groups.sizes[groups.index], lower.scale * (chol**2).sum(axis=1)
                    )
            columns = np.searchsorted(population.varying, term.random)
            precision = sites.precision[:, columns] + 1e-12 / base.between_variance[term.random]
            weight = 1 / (1 / precision + below[:, term.random])
            found.append(
                cls(
                    term.with_blocks(term.blocks),
                    sites.estimate[:, columns],
                    weight,
                    term.grouping.root,
                )
            )
        return found

    @cached_property
    def precision(self) -> Array:
        """That of each variable, were the others known."""
        total, root = self.term.grouping.groups.sum(self.weight), self.term.grouping.root
        return total if root is None else (root**2).T @ total

    def conditioned(self, mean: Any, number: Any = np.asarray) -> Conditioned:
        """Given the subjects' `mean` so far (subject, effect); `number` wraps the other arrays."""
        groups, random = self.term.grouping.groups, self.term.random
        pulled = number(self.weight) * (number(self.estimate) - mean)
        if isinstance(pulled, np.ndarray):
            total = groups.sum(pulled)
        else:
            total = pt.zeros((len(groups), len(random)))[groups.index].inc(pulled)
        total, precision = (
            total if self.root is None else self.root.T @ total,
            number(self.precision),
        )
        return Conditioned(total / precision, precision, self.term.pattern[np.ix_(random, random)])

    def effects(self, variables: Any) -> Any:
        """The groups' effects (group, effect)."""
        return variables if self.root is None else self.root @ variables

    def variables(self, effects: Array) -> Array:
        """The inverse of `effects`."""
        return effects if self.root is None else self.root.T @ effects / self._eigenvalues

    @cached_property
    def _eigenvalues(self) -> Array:
        return (self.root**2).sum(axis=0)[:, None]

    def symbolic(self) -> Self:
        """With the root outside the graph, where it would be slow to compile."""
        if self.root is None:
            return self
        root = pytensor.shared(self.root, f"root of {self.term.name}", shape=self.root.shape)
        return replace(self, root=root)


def shared_part(levels: Sequence[LevelSites], variables: Sequence[Array], like: Array) -> Array:
    """What these values of the levels' variables add to the subjects' means."""
    total = np.zeros(like.shape)
    for level, values in zip(levels, variables, strict=True):
        total[:, level.term.random] += level.effects(values)[level.term.grouping.groups.index]
    return total
