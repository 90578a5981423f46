"""The quick fit from which a PyMC model takes its slab, its coordinates and its starts."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.maximum import ROUGH, Maximum
from pmnlme.likelihood.screening import Screen, check_searchable
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress


@dataclass(frozen=True)
class PilotFit:
    """A fit with no candidates, but for the clear ones on parameters with no random effect.

    A random effect absorbs a missing covariate. Without one the residual does, and that fit's
    Gaussian approximation would be too far from the posterior to propose anything acceptable.
    """

    maximum: Maximum
    support: frozenset[Pair]
    slab: Array  # each parameter's default: its variance between subjects with no candidate in

    @classmethod
    def fit(cls, candidates: Candidates, progress: Progress) -> Self:
        """With a fixed seed, so that one `Model` always gives the same PyMC model."""
        model, support = candidates.model, frozenset[Pair]()
        population, count = model.population(), model.data.n_subjects
        maximum = maximize(model, population, np.random.default_rng(0), progress, ROUGH)[0]
        check_searchable(candidates, maximum)
        near = maximum.point.approximation
        apparent = np.maximum((near.gradient**2).mean(axis=0) / near.informed, 1) / near.informed
        varies = np.isin(np.arange(len(apparent)), population.varying)
        slab = np.where(varies, maximum.between_variance, apparent)

        common = [param for param in candidates.pools if not varies[param]]
        while common and len(support) < count // 2:
            screen = Screen(candidates, maximum, support)
            changes = {param: next(screen.entries(param, swaps=False))[1] for param in common}
            param = min(changes, key=lambda each: changes[each].min())
            larger = support | {(param, int(changes[param].argmin()))}
            if (
                larger == support
                or not (wider := model.population(candidates.effects(larger))).full_rank
            ):
                break
            refit = maximum.refit(wider)
            if not 2 * (refit.loglik - maximum.loglik) > np.log(count * candidates.count**2):
                break
            maximum, support = refit, larger
        return cls(maximum, support, slab)

    def effects(self) -> dict[str, float]:
        """By label: typical working values at zero covariates, and effects per unit."""
        population, theta = self.maximum.population, self.maximum.theta
        return dict(zip(population.labels, population.working_values(theta), strict=True))
