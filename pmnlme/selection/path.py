"""The spike-and-slab MAP along a grid of spike variances (SAEMVS; Naveau et al. 2024)."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.population.inclusion import Inclusion, for_param, variances
from pmnlme.population.mixed_model import MixedModel
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress
from pmnlme.saem.loop import Saem
from pmnlme.saem.schedule import Schedule
from pmnlme.saem.spike_slab import CandidateEffects, SampleSpace, SpikeAndSlab

_NARROWEST, _WIDEST, _SPIKES = 1e-6, 1e-2, 20  # spike over slab, and how many
_LEAST_SHARE = 0.05  # of a variance that counts as the subject's own, as its estimate has an error

type Map = Mapping[int, CandidateEffects]  # the MAP at one spike variance, by parameter


@dataclass(frozen=True)
class Setting:
    """The prior of one parameter's candidates."""

    space: SampleSpace
    spikes: Array
    slab: float
    inclusion: Inclusion


class Path:
    """MAP fits for the candidates on parameters that have a random effect.

    With levels, SAEM follows each parameter's total variance, and the candidates' regression allows
    for the shares that the levels have of it in the `base` fit.
    """

    def __init__(
        self,
        candidates: Candidates,
        base: Maximum,
        inclusion: Mapping[int, Inclusion],
        spikes: Any,
        slab: Any,
    ) -> None:
        self.candidates, self.base, self._variance = candidates, base, base.between_variance
        population = base.population
        given = (for_param(spikes, population.names[j]) for j in candidates.pools)
        default = np.geomspace(
            _NARROWEST, _WIDEST, next((np.size(x) for x in given if x is not None), _SPIKES)
        )
        self.settings: dict[int, Setting] = {}
        for param in filter(population.varying.__contains__, candidates.pools):
            name = population.names[param]
            own_slab, own_spikes = for_param(slab, name), for_param(spikes, name)
            wide = self._variance[param] if own_slab is None else variances("slab", own_slab)[0]
            grid = (
                wide * default if own_spikes is None else np.sort(variances("spikes", own_spikes))
            )
            if grid[-1] >= wide:
                raise ValueError(f"Every spike variance must be under {name}'s slab, {wide:.4g}.")
            space = SampleSpace(
                candidates.pools[param], population.basis(param), self._metric(param)
            )
            self.settings[param] = Setting(space, grid, wide, inclusion[param])
        if len({len(setting.spikes) for setting in self.settings.values()}) > 1:
            raise ValueError("spikes must hold as many values for each parameter.")

    def _metric(self, param: int) -> Callable[[Array], Array]:
        """The inverse of the correlation between the subjects' values of one parameter."""
        population, total = self.base.population, self._variance[param]
        if not population.levels:
            return np.asarray
        own, *rows = (each[param] / total**0.5 for each in population.factors(self.base.theta))
        weight = np.full(len(population.design), 1 / max(own @ own, _LEAST_SHARE))
        mixed = MixedModel.scalar(0 * weight, weight, population.nesting, rows)
        return lambda values: mixed.times(values[:, None])[:, 0]

    def run(
        self, support: frozenset[Pair], rng: np.random.Generator, progress: Progress
    ) -> list[Map]:
        """The MAP at each spike variance, from a start that has `support` in."""
        base, found, pools = self.base, self.base.integrals, self.candidates.pools
        population, marginal = base.population.flattened(), base.marginal
        random, (centre, root) = population.random, found.conditional
        coef = base.population.unpack(base.theta)[0]
        eta, effects, starts = found.values(centre) - population.mean(coef), 0 * found.mean, {}
        for param, setting in self.settings.items():
            columns = pools[param].design.columns([x for j, x in sorted(support) if j == param])
            beta, effects[:, param] = setting.space.least_squares(eta[:, param], columns)
            starts[param] = columns, beta
        root, eta = (found.chol @ root)[:, random], (eta - effects)[:, random]
        variance = (eta**2 + (root**2).sum(axis=2)).mean(axis=0) + 1e-4 * self._variance[random]
        omega, sd = np.zeros(population.pattern.shape), np.sqrt(variance)
        omega[random, random] = variance
        saem = Saem(
            population,
            marginal.density,
            self.candidates.model.graphs,
            marginal.scales,
            base.typical,
        )
        theta = population.pack(coef, omega)
        state = saem.start(theta, eta / sd, root / sd[:, None] + 1e-3 * np.eye(len(sd)))

        priors = marginal.priors.flattened(base.population.shared_names)
        maps, given = list[Map](), replace(marginal, population=population, priors=priors).log_prior
        for at in range(len(next(iter(self.settings.values())).spikes)):
            parts = {
                param: CandidateEffects(
                    each.space,
                    each.inclusion,
                    pools[param].design.term_of,
                    each.spikes[at],
                    each.slab,
                    *starts[param],
                )
                for param, each in self.settings.items()
            }
            slab = SpikeAndSlab(population, parts, effects.T[:, None], variance)
            # Only the support is wanted of each run, and it settles long before the estimates do.
            schedule = Schedule(len(eta) / 50, window=2, least=2, most=20)
            saem.run(state, schedule, rng, progress, given.expand if given.active else None, slab)
            maps.append(parts)
        return maps

    def probabilities(self, parts: Map) -> dict[int, Array]:
        """The slab probability of each term, which for a factor is that of its likeliest column."""
        bounds = {param: self.candidates.pools[param].design.bounds[:-1] for param in parts}
        return {j: np.maximum.reduceat(part.probability, bounds[j]) for j, part in parts.items()}

    def supports(self, maps: Sequence[Map]) -> list[frozenset[Pair]]:
        """The terms that pass the threshold, for each spike variance."""
        return [
            frozenset(
                (param, term)
                for param, chances in self.probabilities(parts).items()
                for term in np.flatnonzero(chances >= 0.5).tolist()
            )
            for parts in maps
        ]
