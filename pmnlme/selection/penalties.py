"""What a search charges for a model, on top of -2 loglik."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

import numpy as np

from pmnlme.likelihood.criteria import charges, informant, informants, multiplicity
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.population.inclusion import Inclusion
from pmnlme.population.population_model import Blocks, PopulationModel
from pmnlme.runtime.arrays import Array


class Choice(NamedTuple):
    """One model of a search: the chosen candidates, the blocks of random effects, added levels."""

    support: frozenset[Pair]
    blocks: Blocks
    levels: frozenset[tuple[str, int]] = frozenset()  # each with its kind and its parameter


class Penalty(Protocol):
    """A criterion, less its -2 loglik."""

    @property
    def name(self) -> str:
        """The criterion's name."""

    def total(self, choice: Choice, population: PopulationModel) -> float:
        """The charge for a model."""

    def entry(self, choice: Choice, param: int) -> Array:
        """What adding each term of one pool to a model would add to it."""


@dataclass(frozen=True)
class Counted:
    """A criterion that charges each estimated quantity: see `pmnlme.likelihood.criteria`."""

    name: str
    candidates: Candidates
    _populations: dict[Blocks, PopulationModel] = field(default_factory=dict)

    def _charges(self, units: Array) -> Array:
        data = self.candidates.model.data
        return charges(units, data.n_subjects, data.n_obs)[self.name]

    def total(self, choice: Choice, population: PopulationModel) -> float:
        """See `Penalty`."""
        return float(
            self._charges(informants(population, self.candidates.model.data.n_obs)[1]).sum()
        )

    def entry(self, choice: Choice, param: int) -> Array:
        """See `Penalty`."""
        design, n_obs = self.candidates.pools[param].design, self.candidates.model.data.n_obs
        if (population := self._populations.get(choice.blocks)) is None:
            population = self._populations[choice.blocks] = self.candidates.model.population(
                blocks=choice.blocks
            )
        # Without levels every candidate is charged alike.
        terms = range(len(design.terms) if population.levels else 1)
        columns = (design.by_subject(design.columns([term])) for term in terms)
        units = [informant(population, param, each, n_obs)[1] for each in columns]
        return self._charges(np.array(units)) * design.widths


@dataclass(frozen=True)
class Extended:
    """``eBIC = -2 loglik + |S| log N + 2 log C(Q, |S|)`` (Chen and Chen 2008).

    N is the number of subjects. A factor counts its columns in the first charge, and once in the
    second. The second stands for a prior on the support, so candidates whose prior the user gave
    pay twice that prior's log odds against them in its place. `elsewhere` counts the other pairs
    that belong to the same search but not to these pools. Each variance or correlation that a
    search adds costs log N too, and `added` counts those that the candidates' model has already.
    """

    candidates: Candidates
    inclusion: Mapping[int, Inclusion]
    elsewhere: int = 0
    added: int = 0
    name: str = "ebic"

    def _size(self, support: frozenset[Pair], more: int | None = None) -> float:
        """The charges that depend on how many are in, with one more on the parameter `more`."""
        searched, chosen, log_odds = self.elsewhere, 0, 0.0
        for param, prior in self.inclusion.items():
            terms = [term for owner, term in support if owner == param]
            count = int(prior.shared[terms].sum()) + (param == more)
            searched += int(prior.unstated.sum())
            chosen += 0 if prior.stated_for else count
            log_odds += prior.stated_log_odds(count)
        return multiplicity(searched, chosen) - 2 * log_odds

    def _own(self, param: int, terms: list[int] | slice) -> Array:
        widths = self.candidates.pools[param].design.widths[terms]
        stated = np.nan_to_num(self.inclusion[param].log_odds[terms])
        return widths * np.log(self.candidates.model.data.n_subjects) - 2 * stated

    def total(self, choice: Choice, population: PopulationModel) -> float:
        """See `Penalty`."""
        own = sum(float(self._own(j, [term])[0]) for j, term in sorted(choice.support))
        written = self.candidates.population
        added = self.added + population.size - len(population.owner)
        added -= written.size - len(written.owner)
        return own + self._size(choice.support) + added * np.log(len(written.design))

    def of_terms(self, others: frozenset[Pair], param: int, terms: list[int]) -> float:
        """The charge for one parameter's terms beside the `others`, up to a constant."""
        support = others | {(param, term) for term in terms}
        return float(self._own(param, terms).sum()) + self._size(support)

    def entry(self, choice: Choice, param: int) -> Array:
        """See `Penalty`."""
        rise = self._size(choice.support, param) - self._size(choice.support)
        return self._own(param, slice(None)) + rise * self.inclusion[param].shared
