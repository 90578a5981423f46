"""The groups that some subjects belong to, and so the effects that they take from each level."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

REPLICATE = "(replicate)"  # starts the name of a column that a search made, which new tables lack


class _Members:
    """At one level. A group is fitted, or only in the kinship, or unrelated to any other."""

    def __init__(self, term: RandomTerm, labels: pd.Series | pd.Index) -> None:
        self.term, self._grouping, kinship = term, term.grouping, term.grouping.kinship
        codes, distinct = pd.factorize(pd.Index(labels), sort=True)
        # A subject with no label is in a group of its own.
        self.index = np.where(codes < 0, len(distinct) + np.cumsum(codes < 0) - 1, codes)
        self.unlabelled = codes < 0
        blank = np.full((codes < 0).sum(), -1)
        self._fitted = np.append(term.grouping.labels.get_indexer(distinct), blank)
        self.fitted = self._fitted[self.index]  # each subject's group in the fit, or -1
        self._rows = np.full(len(self._fitted), -1)
        self.variance = np.full(len(self._fitted), term.scale)
        if kinship is not None:
            self._rows[: len(distinct)] = kinship.find(distinct)
            self.variance[self._rows >= 0] = np.diag(kinship.matrix)[self._rows[self._rows >= 0]]
        self._related = (self._rows >= 0) & (self._fitted < 0)

    @cached_property
    def _regression(self) -> tuple[Array, Array]:
        """``K_new,fitted K^+`` as ``A B'``, where A holds the relatives' rows of the root."""
        root, kinship = self._grouping.root, self._grouping.kinship
        assert root is not None
        assert kinship is not None
        between = kinship.matrix[
            np.ix_(self._rows[self._related], kinship.find(self._grouping.labels))
        ]
        inverse = root / (root**2).sum(axis=0)
        return between @ inverse, inverse

    def expected(self, fitted: Array) -> Array:
        """These groups' expected effects (set, group, effect), given those of the fitted groups."""
        found = fitted[:, self._fitted] * (self._fitted >= 0)[:, None]
        if self._related.any():
            rows, inverse = self._regression
            found[:, self._related] = np.moveaxis(
                np.tensordot(rows @ inverse.T, fitted, (1, 1)), 0, 1
            )
        return found

    @property
    def unexplained(self) -> Array:
        """What is left of each group's `variance`, given the effects of the fitted groups."""
        left = self.variance * (self._fitted < 0)
        if self._related.any():
            left[self._related] -= (self._regression[0] ** 2).sum(axis=1)
        return left.clip(min=0)

    def standard(self, count: int, rng: np.random.Generator) -> Array:
        """Draws (set, group, effect) whose covariance between the groups is the kinship."""
        shape, kinship = (count, len(self.term.random)), self._grouping.kinship
        found = rng.standard_normal((len(self._rows), *shape)) * self.term.scale**0.5
        if kinship is not None and (known := np.flatnonzero(self._rows >= 0)).size:
            if np.array_equal(np.sort(self._fitted), np.arange(len(self._grouping.labels))):
                known, root = np.argsort(self._fitted), self._grouping.root
            else:
                root = kinship.square_root(kinship.matrix[np.ix_(*[self._rows[known]] * 2)])
            assert root is not None
            found[known] = np.tensordot(root, rng.standard_normal((root.shape[1], *shape)), 1)
        return found.swapaxes(0, 1)


@dataclass(frozen=True)
class Membership:
    """Some subjects' groups at every level. Each method's result adds to their working values.

    `chols` are the levels' factors (set, param, effect), with one set or as many as are drawn.
    """

    levels: Sequence[_Members]
    shape: tuple[int, int]  # subjects and parameters

    @classmethod
    def of(
        cls, terms: Sequence[RandomTerm], shape: tuple[int, int], labels: Sequence[pd.Series] = ()
    ) -> Self:
        """From the subjects' `labels` at each level; by default those of the fitted subjects."""
        own = labels or [x.grouping.labels[x.grouping.groups.index] for x in terms]
        return cls(list(map(_Members, terms, own)), shape)

    def missing_labels(self, subjects: pd.Index, made_up: bool) -> str:
        """In words, any subjects whose group is not given, in a `made_up` column too if asked."""
        return " ".join(
            f"New subjects {listing(subjects[level.unlabelled])} need the column "
            f"{level.term.grouping.by!r}, which says who shares a group."
            for level in self.levels
            if level.unlabelled.any()
            and (made_up or not level.term.grouping.by.startswith(REPLICATE))
        )

    def check_unmoved(self, subjects: pd.Index, known: Array) -> None:
        """Refuse fitted subjects, whose numbers are `known`, in other groups than in the fit."""
        for level in self.levels:
            grouping = level.term.grouping
            if (moved := (known >= 0) & (level.fitted != grouping.groups.index[known])).any():
                raise ValueError(
                    f"Subjects {listing(subjects[moved])} were fitted with another {grouping.by}. "
                    "If they are new subjects, give them labels of their own."
                )

    def expected(self, effects: Sequence[Array]) -> Array:
        """The sum (set, subject, param) that the fitted groups' `effects` imply."""
        total = np.zeros((len(effects[0]) if effects else 1, *self.shape))
        for level, fitted in zip(self.levels, effects, strict=True):
            total[..., level.term.random] += level.expected(fitted)[:, level.index]
        return total

    def roots(self, chols: Sequence[Array], given: bool) -> list[tuple[Array, Array]]:
        """For each level: the factor, and what each subject multiplies it by.

        That is the spread of a new group's effect; or if the fitted effects are `given`, of what
        they leave open.
        """
        return [
            (chol, np.sqrt(level.unexplained if given else level.variance)[level.index])
            for level, chol in zip(self.levels, chols, strict=True)
        ]

    def draw(self, chols: Sequence[Array], count: int, rng: np.random.Generator) -> Array:
        """The sum (set, subject, param) when every group is drawn anew."""
        total = np.zeros((count if chols else 1, *self.shape))
        for level, chol in zip(self.levels, chols, strict=True):
            total += (level.standard(count, rng) @ chol.mT)[:, level.index]
        return total
