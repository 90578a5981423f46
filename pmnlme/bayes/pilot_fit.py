"""The quick fit from which a PyMC model takes its slab, its coordinates and its starts."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.maximum import ROUGH, Maximum
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import check_switches
from pmnlme.runtime.running import Progress
from pmnlme.selection.conclusion import adjustment_table
from pmnlme.selection.penalties import Extended
from pmnlme.selection.search import Search


@dataclass(frozen=True)
class PilotFit:
    """The winner of the search of `select`, and the `empty` model with its random effects.

    The model of the `candidates` has the `adjustments` that won.
    """

    candidates: Candidates
    maximum: Maximum
    support: frozenset[Pair]
    empty: Maximum
    adjustments: pd.DataFrame

    @classmethod
    def fit(cls, candidates: Candidates, adjust: bool, progress: Progress) -> Self:
        """With a fixed seed, so that one `Model` always gives the same PyMC model."""
        check_switches(adjust=adjust)
        model, rng = candidates.model, np.random.default_rng(0)
        base = maximize(model, candidates.population, rng, progress, ROUGH)[0]
        search = Search(Extended(candidates, candidates.inclusion()), base, progress, adjust=adjust)
        if candidates.pools:
            search.run()
        empty, best = search.empty(), search.models.best
        assert best.maximum is not None
        assert empty.maximum is not None
        adjusted = replace(candidates, model=search.models.adjustments.model(best.choice))
        table = adjustment_table(search.models)
        return cls(adjusted, best.maximum, best.choice.support, empty.maximum, table)

    @property
    def slab(self) -> Array:
        """Each parameter's default: its variance between subjects with no candidate in."""
        near = self.empty.point.approximation
        apparent = np.maximum((near.gradient**2).mean(axis=0) / near.informed, 1) / near.informed
        varies = np.isin(np.arange(len(apparent)), self.empty.population.varying)
        return np.where(varies, self.empty.between_variance, apparent)

    def effects(self) -> dict[str, float]:
        """By label: typical working values at zero covariates, and effects per unit."""
        population, theta = self.maximum.population, self.maximum.theta
        return dict(zip(population.labels, population.working_values(theta), strict=True))
