"""The candidates that are worth searching, and why the others are not."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.data.design import Design
from pmnlme.model.model import Model
from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.inclusion import Inclusion, check_params, for_param
from pmnlme.population.population_model import Effects, PopulationModel
from pmnlme.runtime.arrays import chunks

DUPLICATE = "duplicate of "

type Pair = tuple[int, int]  # a parameter, and one of the terms in its pool


@dataclass(frozen=True, eq=False)
class Candidates:
    """Each searched parameter's pool of candidates, and the reason for each one left out."""

    model: Model
    pools: Mapping[int, CandidateMatrix]
    set_aside: Mapping[str, str]
    least: Mapping[int, int]  # each pool's `min_carriers`

    @classmethod
    def prepare(cls, model: Model, min_carriers: int | None) -> Self:
        """Set aside the constant, the rare, the duplicated and those already in the model."""
        if not isinstance(min_carriers, int | np.integer | None) or (min_carriers or 0) < 0:
            raise ValueError(f"min_carriers must be a whole number, not {min_carriers!r}.")
        population, reasons = model.population(), dict[str, str]()
        screened: dict[tuple[Design, bool], CandidateMatrix] = {}
        pools, least = {}, {}
        for name, design in model.candidate_designs.items():
            index, default = population.names.index(name), min(5, -(-len(design.values) // 10))
            least[index] = default if min_carriers is None else int(min_carriers)
            if (key := (design, model.params[name].estimate)) not in screened:
                common = _common(design, least[index], reasons)
                screened[key] = _distinct(
                    CandidateMatrix.standardise(common, centred=key[1]), reasons
                )
            pool = screened[key]
            explained = pool.times(population.basis(index)) ** 2
            inside = explained.sum(axis=1) > (1 - 5e-6) * pool.norms
            known = np.bincount(pool.design.term_of, inside, len(pool)) > 0
            known |= pool.design.terms.isin(list(model.held.get(name, ())))
            for term in pool.design.terms[known]:
                reasons[term] = f"already on {name}, or collinear with the covariates that are"
            if not known.all():
                pools[index] = pool.take(np.flatnonzero(~known))
        return cls(model, pools, reasons, least)

    @property
    def count(self) -> int:
        """The number of (parameter, candidate) pairs searched."""
        return sum(map(len, self.pools.values()))

    @cached_property
    def population(self) -> PopulationModel:
        """That of the model, with no candidate in."""
        return self.model.population()

    def inclusion(self, given: Any = None) -> dict[int, Inclusion]:
        """The inclusion prior of each pool."""
        names, designs = list(self.model.params), self.model.candidate_designs
        given = self.model.checked_priors.inclusion if given is None else given
        check_params("The inclusion prior", given, designs)
        return {
            param: Inclusion.read(
                for_param(given, names[param]), pool.design.terms, designs[names[param]].terms
            )
            for param, pool in self.pools.items()
        }

    def name(self, pair: Pair) -> tuple[str, str]:
        """The names of a pair's parameter and term."""
        return list(self.model.params)[pair[0]], self.pools[pair[0]].design.terms[pair[1]]

    def names(self, support: Iterable[Pair]) -> dict[str, list[str]]:
        """The chosen terms of every parameter that had candidates, sorted by name."""
        chosen: dict[str, list[str]] = {name: [] for name in self.model.candidate_designs}
        for name, term in map(self.name, sorted(support)):
            chosen.setdefault(name, []).append(term)
        return chosen

    def effects(self, support: Iterable[Pair]) -> list[Effects]:
        """The columns of a support, as the user gave them, in sorted order."""
        found = []
        for param, term in sorted(support):
            design = self.pools[param].design
            at = slice(design.bounds[term], design.bounds[term + 1])
            found.append(Effects(param, list(design.labels[at]), design.by_subject(at)))
        return found

    @cached_property
    def index(self) -> pd.MultiIndex:
        """Every pair, pool by pool."""
        names = list(self.model.params)
        sizes = [len(pool) for pool in self.pools.values()]
        terms = pd.Index([], dtype="str").append([p.design.terms for p in self.pools.values()])
        params = np.repeat([names[param] for param in self.pools], sizes)
        return pd.MultiIndex.from_arrays([params, terms], names=["param", "covariate"])


def _common(design: Design, least: int, reasons: dict[str, str]) -> Design:
    """The terms that differ from their commonest value in enough units, sorted by name."""
    values = design.values
    # A value that all but a few subjects share is the median of any dozen of them.
    head = np.sort(values[: 2 * max(least, 1) + 1], axis=0)
    differing = np.empty(values.shape[1], dtype=np.int64)
    for part in chunks(values.shape[1], len(values)):
        block = values[:, part]
        commonest, called = [head[len(head) // 2, part]], True
        if block.dtype.kind == "f":
            # A call that was imputed with the mean carries nothing, however many there are.
            gap = np.abs(block - block.mean(axis=0, dtype=float))
            commonest, called = (
                [*commonest, block.min(axis=0), block.max(axis=0)],
                gap > 1e-6 * gap.max(axis=0),
            )
        differing[part] = np.min(
            [((block != each) & called).sum(axis=0) for each in commonest], axis=0
        )
    carriers = differing[design.bounds[:-1]]
    for term in np.flatnonzero(design.widths > 1):
        levels = np.unique(values[:, design.columns([int(term)])], axis=0, return_counts=True)[1]
        carriers[term] = len(values) - levels.max()
    units = "subjects" if design.groups is None else "groups"
    for count in range(max(least, 1)):
        why = f"rare: it differs from its commonest value in {count} {units}, under {least}"
        reasons |= dict.fromkeys(design.terms[carriers == count], why if count else "constant")
    order = design.terms.argsort()
    return design.take(order[carriers[order] >= max(least, 1)])


def _distinct(pool: CandidateMatrix, reasons: dict[str, str]) -> CandidateMatrix:
    """One of each set of columns that are equal up to sign, origin and unit: the first by name."""
    single = np.flatnonzero(pool.design.widths == 1)
    rows, subjects = pool.design.bounds[single], pool.matrix.shape[1]
    probe = np.random.default_rng(0).standard_normal((subjects, 3)) / np.sqrt(subjects)
    keys = np.vstack(
        [np.abs(pool.matrix[part] @ probe) for part in chunks(*pool.matrix.shape)] or [probe[:0]]
    )[rows]
    group = np.zeros(len(rows), dtype=np.int64)
    for key in keys.T:
        order = np.lexsort((key, group))
        split = (np.diff(key[order], prepend=-1) > 1e-6) | (np.diff(group[order], prepend=-1) > 0)
        group[order] = np.cumsum(split) - 1
    twin = np.unique(group, return_index=True)[1][group]
    copies = np.flatnonzero(twin != np.arange(len(rows)))
    terms, dropped = pool.design.terms, np.zeros(len(pool), dtype=bool)
    for part in chunks(len(copies), subjects):
        at = copies[part]
        own, other = pool.matrix[rows[at]], pool.matrix[rows[twin[at]]]
        at = at[np.minimum(np.abs(own - other).max(axis=1), np.abs(own + other).max(axis=1)) < 1e-4]
        reasons |= zip(terms[single[at]], DUPLICATE + terms[single[twin[at]]], strict=True)
        dropped[single[at]] = True
    return pool.take(np.flatnonzero(~dropped))


def describe_support(names: Mapping[str, list[str]]) -> str:
    """Such as ``"V: Wt; CL: Age, Sex"``."""
    return (
        "; ".join(f"{name}: {', '.join(terms)}" for name, terms in names.items() if terms) or "none"
    )
