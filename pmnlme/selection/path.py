"""The spike-and-slab MAP along a grid of spike variances (SAEMVS; Naveau et al. 2024).

``beta | delta ~ N(0, spike or slab)``, ``delta ~ Bernoulli(alpha)`` and ``alpha ~ Beta(a, b)``, on
standardised candidates. The grid is the batch dimension of one SAEM run.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import logit

from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.population.inclusion import Inclusion, for_param, variances
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress
from pmnlme.saem.loop import State, run_saem
from pmnlme.saem.schedule import Schedule
from pmnlme.selection.ridge import SampleSpace

_GRID = np.geomspace(1e-6, 1e-2, 20)  # spike over slab
_SCHEDULE = Schedule(window=10, least_burn_in=20, most_burn_in=60, smoothing=12, newton_every=8)
_WIDE = 0.01  # below this probability a column's prior variance is taken as the spike's


@dataclass(frozen=True)
class Setting:
    """The prior of one parameter's candidates."""

    space: SampleSpace
    spikes: Array
    slab: float
    inclusion: Inclusion


class Shrinkage:
    """The MAP of one parameter's candidate effects, for each spike variance."""

    def __init__(self, setting: Setting, spikes: Array, columns: Array, beta: Array) -> None:
        self.setting, self.spikes, self.slab = setting, spikes, setting.slab
        self._log_odds = setting.inclusion.log_odds[setting.space.pool.design.term_of]
        self._shared = np.isnan(self._log_odds)
        self.beta = np.zeros((len(spikes), len(self._shared)))
        self.beta[:, columns] = beta
        self.alpha = np.full(len(spikes), (len(columns) + 0.5) / (len(self._shared) + 1))
        self.chosen = np.zeros(self.beta.shape, dtype=bool)

    def probability(self) -> Array:
        """The chance that each coefficient comes from the slab: (spike, column)."""
        prior = logit(self.alpha)[:, None]
        if not self._shared.all():
            prior = np.where(self._shared, prior, self._log_odds)
        odds = self.beta**2 * ((1 / self.spikes - 1 / self.slab) / 2)[:, None]
        odds += prior + np.log(self.spikes / self.slab)[:, None] / 2
        return 1 / (1 + np.exp(-odds))

    def threshold(self) -> Array:
        """The size of coefficient at which that chance is one half, under the shared rate."""
        odds = np.log(self.slab / self.spikes) / 2 - logit(self.alpha)
        return np.sqrt(2 * odds.clip(min=0) / (1 / self.spikes - 1 / self.slab))

    def update(self, target: Array, noise: Array) -> tuple[Array, bool]:
        """One EM step; returns the fitted values, and whether the supports stayed as they were."""
        inclusion, slab = self.setting.inclusion, self.probability()
        total = slab @ self._shared + inclusion.a - 1
        count = self._shared.sum()
        self.alpha = (total / max(count + inclusion.a + inclusion.b - 2, 1)).clip(1e-12, 1 - 1e-12)
        highest = slab.max(axis=0)
        wide = np.flatnonzero(highest > _WIDE)
        wide = wide[np.argsort(-highest[wide], kind="stable")[: target.shape[1]]]
        spikes = self.spikes[:, None]
        extra = 1 / ((1 - slab[:, wide]) / spikes + slab[:, wide] / self.slab) - spikes
        self.beta, fitted = self.setting.space.solve(
            target, noise, self.spikes, wide, extra.clip(min=0)
        )
        before, self.chosen = self.chosen, slab >= 0.5
        return fitted, np.array_equal(before, self.chosen)


class SpikeAndSlab:
    """The prior's share of the SAEM update, one parameter at a time given the others."""

    freedom = 3.0

    def __init__(
        self, parts: Mapping[int, Shrinkage], random: Array, effects: Array, variance: Array
    ) -> None:
        self.parts, self.effects, self._random = parts, effects, random
        self.scatter = np.diag(0.01 * variance)

    def update(self, residual: Array, precision: Array) -> bool:
        """See `pmnlme.saem.maximization.Prior`."""
        settled = True
        for param, part in self.parts.items():
            j = np.searchsorted(self._random, param)
            noise = 1 / precision[:, j, j]
            own = (residual @ precision[:, :, j, None])[..., 0] * noise[:, None]
            fitted, same = part.update(own + self.effects[..., j], noise)
            residual[..., j] -= fitted - self.effects[..., j]
            self.effects[..., j] = fitted
            settled &= same
        return settled


class Path:
    """MAP fits for the candidates on parameters that have a random effect."""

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
        self.settings: dict[int, Setting] = {}
        for param in filter(population.random.__contains__, candidates.pools):
            name = population.names[param]
            own_slab, own_spikes = for_param(slab, name), for_param(spikes, name)
            wide = self._variance[param] if own_slab is None else variances("slab", own_slab)[0]
            grid = wide * _GRID if own_spikes is None else np.sort(variances("spikes", own_spikes))
            if grid[-1] >= wide:
                raise ValueError(f"Every spike variance must be under {name}'s slab, {wide:.4g}.")
            space = SampleSpace(candidates.pools[param], population.basis(param))
            self.settings[param] = Setting(space, grid, wide, inclusion[param])
        if len({len(setting.spikes) for setting in self.settings.values()}) > 1:
            raise ValueError("spikes must hold as many values for each parameter.")

    def run(
        self,
        rng: np.random.Generator,
        progress: Progress,
        grid: slice = slice(None),
        support: frozenset[Pair] | None = None,
    ) -> dict[int, Shrinkage]:
        """The MAP at these grid positions, from forward selection or else from `support`."""
        base, population, random = self.base, self.base.population, self.base.population.random
        found = base.integrals
        centre, root = found.conditional
        first, factor = (found.mean + centre @ found.chol.T)[:, random], found.chol[random] @ root
        eta, effects, parts = first - found.mean[:, random], np.zeros_like(first), {}
        for param, setting in self.settings.items():
            j, space = np.searchsorted(random, param), setting.space
            if support is None:
                columns = space.forward(eta[:, j], most=len(eta) // 5 + 1)
            else:
                columns = space.pool.design.columns(
                    [term for p, term in sorted(support) if p == param]
                )
            beta, effects[:, j] = space.least_squares(eta[:, j], columns)
            parts[param] = Shrinkage(setting, setting.spikes[grid], columns, beta)
        variance = factor @ factor.mT + np.diag(1e-4 * self._variance[random])
        omega = np.diag(((eta - effects) ** 2 + np.einsum("njj->nj", variance)).mean(axis=0))

        def each_run(values: Array) -> Array:
            return np.repeat(values[None], len(next(iter(parts.values())).spikes), axis=0)

        start = State(*map(each_run, (population.unpack(base.theta)[0], omega, first, variance)))
        prior = SpikeAndSlab(parts, random, each_run(effects), np.diag(omega))
        n_curve, marginal = len(self.candidates.model.template.params), base.marginal
        run_saem(
            marginal.density,
            population,
            marginal.scales,
            start,
            n_curve,
            rng,
            progress,
            prior,
            _SCHEDULE,
        )
        return parts


def term_probabilities(part: Shrinkage) -> Array:
    """The slab probability of each term, which for a factor is that of its likeliest column."""
    return np.maximum.reduceat(
        part.probability(), part.setting.space.pool.design.bounds[:-1], axis=1
    )


def supports(parts: Mapping[int, Shrinkage]) -> list[frozenset[Pair]]:
    """The terms that pass the threshold, for each spike variance."""
    passed = {param: term_probabilities(part) >= 0.5 for param, part in parts.items()}
    return [
        frozenset(
            (param, int(term))
            for param, rows in passed.items()
            for term in np.flatnonzero(rows[run])
        )
        for run in range(len(next(iter(passed.values()), ())))
    ]
