"""The explanations that are cheaper than a candidate's effect, and compete with them.

Related subjects, replicates and a missing random effect all look like effects of markers. So on a
parameter with candidates a search may add a random effect of the subject's own, its correlations
with the others', an effect of the subjects whose candidates are identical, and a polygenic
background. Each variance or correlation costs log N.
"""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, cached_property
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.limits import check_size
from pmnlme.data.table import Data
from pmnlme.model.candidates import Candidates
from pmnlme.model.levels import Level, read_levels
from pmnlme.model.membership import REPLICATE
from pmnlme.model.model import Model
from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.population_model import canonical
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.partition import Partition
from pmnlme.selection.penalties import Choice

REPLICATES, BACKGROUND = "replicates", "background"
_MANY = 50  # columns, below which candidates make no background

type Added = tuple[str, int]  # a kind of level, and its parameter


class Adjustments:
    """The levels that a search may add, and the `Model` that any choice stands for."""

    def __init__(self, candidates: Candidates) -> None:
        self._candidates, self._model = candidates, candidates.model
        self._names = list(self._model.params)
        self.level, self.terms, self.allows = (
            cache(self._level),
            cache(self._terms),
            cache(self._allows),
        )
        self._kinship, self._replicates = cache(self._kinship_level), cache(self._replicate_labels)

    def moves(self, choice: Choice) -> Iterator[Choice]:
        """Every change of one adjustment, but for a new background, which is screened first."""
        written, blocks, searched = self._model.blocks, choice.blocks, set(self._candidates.pools)
        random = {j for block in blocks for j in block}
        parts = [*written, *((j,) for j in searched if not any(j in each for each in written))]
        options: list[Any] = [[*blocks, [j]] for j in sorted(searched - random)]
        for part in (each for each in parts if each[0] in random):
            rest = [[j for j in block if j not in part] for block in blocks]
            options += [[*rest, part]] + [rest] * (part not in written)
        for one, other in combinations([x for x in blocks if not searched.isdisjoint(x)], 2):
            options.append([*(x for x in blocks if x not in (one, other)), [*one, *other]])
        yield from (choice._replace(blocks=canonical(each)) for each in options)
        for each in sorted({(REPLICATES, j) for j in searched} | choice.levels):
            if self.allows(levels := choice.levels ^ {each}):
                yield choice._replace(levels=levels)

    def has_background(self, param: int) -> bool:
        """Whether a parameter's candidates may make one."""
        own = any(param in x.random and x.grouping.kinship for x in self._model.level_terms)
        return len(self._candidates.pools[param].matrix) >= _MANY and not own

    def _allows(self, added: frozenset[Added]) -> bool:
        """Whether all these levels exist, and can be estimated together."""
        try:
            return all(map(self.level, added)) and self.terms(added) is not None
        except ValueError as error:
            if any(kind == BACKGROUND for kind, _ in added):
                warnings.warn(
                    "A polygenic background would fit better than the candidates alone, so some "
                    f"may be false, but it cannot be added: {error}",
                    stacklevel=2,
                )
            return False

    def _level(self, added: Added) -> Level | None:
        """The level, unless there is none to add."""
        (kind, param), pool = added, self._candidates.pools[added[1]]
        if kind == BACKGROUND:
            return self._kinship(pool).on([self._names[param]])
        own = (x for x in self._model.level_terms if param in x.random and not x.grouping.kinship)
        if (by := self._group_column(pool)) is None or any(self._lies_within(x, pool) for x in own):
            return None
        return Level(by, [self._names[param]])

    def _lies_within(self, term: RandomTerm, pool: CandidateMatrix) -> bool:
        """Whether a level of the user's already stands for the replicates."""
        groups = term.grouping.groups
        return groups.determines(pool.twins.index) and len(groups) < 1.2 * len(pool.twins)

    def _levels(self, added: frozenset[Added]) -> list[Level]:
        return list(filter(None, map(self.level, sorted(added, reverse=True))))

    def _read(self, levels: list[Level]) -> tuple[RandomTerm, ...]:
        model = self._model
        return read_levels(
            [*model.levels, *levels], self._data, model.template.params, model.params
        )

    def _terms(self, added: frozenset[Added]) -> tuple[RandomTerm, ...]:
        """The model's levels with these."""
        return self._read(self._levels(added)) if added else self._model.level_terms

    def _replicate_labels(self, pool: CandidateMatrix) -> pd.Series | None:
        """Each subject's group of identical candidates, from a column of the data if any fits."""
        data, twins = self._model.data, pool.twins
        if not pool.replicated:
            return None
        covariates, roles = data.covariates, {*data.names.values(), *self._model.columns_of_terms}
        narrow = (x for table in covariates.every_table if table.shape[1] <= 30 for x in table)
        for name in dict.fromkeys([*(x.key for x in covariates.grouped), *narrow]):
            if name in roles or name in pool.design.terms or covariates.varies(name):
                continue
            labels = covariates.labels(name, strict=False).rename(name)
            codes, distinct = pd.factorize(labels.mask(labels.str.fullmatch(r"-?\d*\.\d+(e.*)?")))
            # A few accessions may be typed alike.
            fine = len(distinct) < min(1.2 * len(twins), data.n_subjects)
            if fine and codes.min() >= 0 and Partition(codes).determines(twins.index):
                return labels
        first = next(j for j, x in self._candidates.pools.items() if _same(x.twins, twins))
        name = REPLICATE + f" on {self._names[first]}" * (first != min(self._candidates.pools))
        return pd.Series(data.subjects[twins.first][twins.index], name=name)

    def _group_column(self, pool: CandidateMatrix) -> str | None:
        return None if (labels := self._replicates(pool)) is None else str(labels.name)

    @cached_property
    def _data(self) -> Data:
        """With a column for any replicates that it does not name."""
        data = self._model.data
        for labels in map(self._replicates, self._candidates.pools.values()):
            if labels is not None and labels.name not in data.covariates:
                data = data.with_column(labels)
        return data

    def _kinship_level(self, pool: CandidateMatrix) -> Level:
        """The candidates' kinship, which takes in any lines that were typed but not observed."""
        data, column = self._model.data, self._group_column(pool)
        # A kinship of the subjects themselves tells apart any that a made-up column would not.
        by = str(column if column in data.covariates else data.names["subject"])
        own = data.subjects if by == data.names["subject"] else data.covariates.labels(by)
        first = np.unique(pd.factorize(own)[0], return_index=True)[1]
        check_size("labels in a kinship", len(first))
        labels, others = pd.Index(own)[first], data.covariates.typed_only(by, pool.design.labels)
        units = np.arange(pool.matrix.shape[1])[pool.index][first]
        labels = labels.append(others.index)
        matrix: Array = pool.kinship(units, others.to_numpy())
        return Level(by, self._names[:1], kinship=pd.DataFrame(matrix, labels, labels, copy=False))

    def model(self, choice: Choice) -> Model:
        """The user's model with the random effects of a choice."""
        return self._model.replace(**changes) if (changes := self.changes(choice)) else self._model

    def changes(self, choice: Choice) -> dict[str, Any]:
        """The arguments in which that differs."""
        model, changes = self._model, dict[str, Any]()
        if choice.blocks != model.blocks:
            random = {self._names[j] for block in choice.blocks for j in block}
            params = {k: replace(x, random=k in random) for k, x in model.template.params.items()}
            blocks = [[self._names[j] for j in block] for block in choice.blocks if len(block) > 1]
            changes = {"template": model.template.replace(**params)}
            changes["covariance"] = blocks or "diagonal"
            gone = {f"omega[{name}]" for name in params if name not in random}
            changes["priors"] = {k: x for k, x in (model.priors or {}).items() if k not in gone}
        if levels := self._levels(choice.levels):
            needed = any(level.by not in model.data.covariates for level in levels)
            changes |= {"levels": [*model.levels, *levels]} | (
                {"data": self._data} if needed else {}
            )
        return changes

    def describe(self, choice: Choice) -> Iterator[tuple[str, Callable[..., bool]]]:
        """Each adjustment in words, with a test of whether any other choice holds it too."""
        written, names = self._model.blocks, self._names
        for block in choice.blocks:
            for j in (j for j in block if not any(j in each for each in written)):
                yield f"a random effect on {names[j]}", lambda x, j=j: any(j in b for b in x.blocks)
            if len(block) > 1 and block not in written:
                *first, last = (names[j] for j in block)
                words = "correlations" if first[1:] else "a correlation"
                words += f" between {', '.join(first)} and {last}"
                yield words, lambda x, block=block: any(set(block) <= set(b) for b in x.blocks)
        for added in sorted(choice.levels, reverse=True):
            level = self.level(added)
            assert level is not None
            words = "a polygenic background"
            if added[0] == REPLICATES:
                made = level.by.startswith(REPLICATE)
                words = f"an effect of {'subjects with identical candidates' if made else level.by}"
            yield f"{words} on {names[added[1]]}", lambda x, added=added: added in x.levels


def _same(one: Partition, other: Partition) -> bool:
    return len(one) == len(other) and one.determines(other.index)
