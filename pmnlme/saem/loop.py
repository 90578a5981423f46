"""MCMC-SAEM (Kuhn and Lavielle 2004): simulate, approximate and maximise until nothing drifts."""

from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from pmnlme.model.evaluator import Density, Derivatives
from pmnlme.model.graph import Graphs
from pmnlme.model.scales import find_jumps
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress
from pmnlme.saem.maximization import Penalty, Prior, Scoring, maximize
from pmnlme.saem.schedule import Schedule
from pmnlme.saem.simulation import Chains, follow, random_moves, simulate
from pmnlme.saem.spike_slab import SpikeAndSlab
from pmnlme.saem.statistics import (
    Conditional,
    Gains,
    Sample,
    Statistics,
    across_jumps,
    approximate,
    subject_derivatives,
)

_LEAST_DRAWS = 60  # subjects times chains
_SLOW = 0.3  # the highest gain of whatever shapes the proposals


class State(NamedTuple):
    """All that one iteration hands to the next. `effects` is the candidates' part of `mean`."""

    coef: Array
    chol: Array
    mean: Array
    effects: Array
    chains: Chains
    centre: Array
    statistics: Statistics


@dataclass(frozen=True)
class Run:
    """The iterates of theta, and the Gaussian approximation at the last but one."""

    population: PopulationModel
    iterates: Array
    burn_in: int
    converged: bool
    approximation: GaussianApproximation
    state: State


class Saem:
    """The iteration for one population model and its data."""

    def __init__(
        self,
        population: PopulationModel,
        density: Density,
        graphs: Graphs,
        scales: Scales,
        at: Array,
    ) -> None:
        """`at` are typical working values, near which the likelihood is searched for jumps."""
        self._population, self._density = population, density
        self._derivatives = Derivatives(graphs, density.rows, scales.steps())
        self._jumps = np.intersect1d(find_jumps(density, at, scales), population.random)
        residual, self._subjects = graphs.residual, len(population.design)
        self._scoring = Scoring(population, scales, residual)
        self._identity = np.eye(max(len(population.random), 1))[..., None]
        self._sighted = 0 * self._identity
        self._chains = -(-_LEAST_DRAWS // self._subjects)
        # The curve and the residual share next to no information, and its noise would bias both.
        self._mask = (residual[:, None] == residual)[..., None] / self._chains
        self._bounds = np.append(density.rows.starts, len(density.rows.time))

    def start(self, theta: Array, centre: Array | None = None, root: Array | None = None) -> State:
        """At `theta`, with each subject's z about `centre` by `root`; by default close to zero."""
        (coef, chol), size, count = (
            self._population.unpack(theta),
            len(self._identity),
            self._subjects,
        )
        chol = np.hstack([chol, np.zeros((len(chol), size - chol.shape[1]))])
        centre = np.zeros((size, 1, count)) if centre is None else centre.T[:, None].copy()
        root = np.repeat(self._identity / 4, count, 2) if root is None else np.moveaxis(root, 0, 2)
        chains = Chains(np.zeros((size, self._chains, count)), centre, root.copy())
        mean = self._population.mean(coef).T[:, None].copy()
        shapes = mean.shape, mean.shape, (len(mean), len(mean), count), (size, size, 1)
        return State(coef, chol, mean, 0 * mean, chains, centre, Statistics(*map(np.zeros, shapes)))

    def run(
        self,
        state: State,
        schedule: Schedule,
        rng: np.random.Generator,
        progress: Progress,
        prior: Prior | None = None,
        candidates: SpikeAndSlab | None = None,
    ) -> Run:
        """Iterate until the schedule is content."""
        if candidates is not None:
            effects = candidates.start
            state = state._replace(mean=state.mean - state.effects + effects, effects=effects)
        thetas, trust, safe, converged = [self._theta(state)], 1.0, None, False
        moves, ruin = random_moves(rng, *state.chains.u.shape), len(self._density.rows.time) + 10
        reach, last = self._scoring.radius, 0 * thetas[0]
        base = self._scoring.wishart(0 if candidates is None else candidates.FREEDOM)
        while not converged and len(thetas) <= schedule.most:
            chol = state.chol[..., None]
            z, phi, loglik = simulate(self._density, state.chains, state.mean, chol, next(moves))
            fit = float(np.maximum(loglik, -1e12).sum()) / self._chains
            # A step that ruins the fit, as when a lag passes a sample, is taken again shorter.
            if safe is not None and fit < safe[0] - ruin and trust > 0.01:
                trust /= 4
            else:
                safe, trust = (fit, state, thetas[-1], z, phi), min(1.0, 1.5 * trust)
            _, before, theta, z, phi = safe

            slow = max(min(schedule.gain, _SLOW), 1 / len(thetas))
            if candidates is not None:
                base = Penalty(*base[:3], candidates.weigh_omega(before.chol))
            penalty, bounds = self._scoring.penalty(theta, prior, base)
            statistics, found = self._approximate(before, z, phi, schedule.gain, slow)
            radius = (reach * trust)[:, None, None]
            step, information = maximize(
                found,
                statistics.excess,
                theta[:, None, None],
                radius,
                self._scoring.layout,
                penalty,
            )
            step, information = step[:, 0, 0], information[..., 0]
            if bounds is not None:
                step = bounds.nearest(step, information)
            coef, chol, shift, expansion = self._scoring.take(step, before.coef, before.chol)
            effects, settled = before.effects, True
            if candidates is not None:
                effects, settled = candidates.update(effects, found.centre)
                shift += effects - before.effects

            gain = np.array([[[max(_SLOW, slow)]]])
            *chains, centre = follow(z, before.chains.centre, found, shift, expansion, gain)
            state = State(
                coef, chol, before.mean + shift, effects, Chains(*chains), centre, statistics
            )
            thetas.append(self._theta(state))
            converged = schedule.has_converged(step, information) and settled
            if prior is not None:
                # An entry that swings, as across the corner of a Laplace prior, gets shorter steps.
                swings = step * last * np.diag(information) < -schedule.tolerance / 10
                longest, reach = self._scoring.radius, np.where(swings, reach / 2, 1.2 * reach)
                reach, last = reach.clip(1e-6 * longest, longest), step
            progress.show(f"SAEM iteration {len(thetas) - 1}")
        near = GaussianApproximation(
            before.mean[:, 0].T,
            before.chol @ before.chol.T,
            found.gradient[:, 0].T,
            found.weight.transpose(2, 0, 1),
        )
        return Run(self._population, np.array(thetas[1:]), schedule.burn_in, converged, near, state)

    def _theta(self, state: State) -> Array:
        return np.concatenate([state.coef, state.chol[self._population.entries]])

    def _approximate(
        self, state: State, z: Array, phi: Array, gain: float, slow: float
    ) -> tuple[Statistics, Conditional]:
        """Move the statistics towards those of these draws."""
        each = self._derivatives(phi)
        gradient, information = subject_derivatives(*each, self._bounds, self._mask)
        old, new = state.statistics, Sample(z, phi, gradient, information, self._sighted)
        if len(self._jumps):
            new = across_jumps(old, new, self._jumps, state.chol, slow)
        gains = _gains(gain, slow, self._chains, self._subjects)
        found = approximate(
            old, new, gains, state.centre, state.mean, state.chol[..., None], self._identity
        )
        return Statistics(*found[:4]), Conditional(*found[4:])


@lru_cache(maxsize=1)
def _gains(gain: float, slow: float, chains: int, subjects: int) -> Gains:
    numbers = [np.array([[[each]]]) for each in (gain, slow, gain / chains)]
    return Gains._make([*numbers, np.full((chains, 1, subjects), gain / chains)])
