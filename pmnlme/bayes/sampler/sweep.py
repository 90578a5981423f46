"""One sweep of all the moves, and the settings that tuning gives them."""

from dataclasses import dataclass, field

import numpy as np

from pmnlme.bayes.sampler import moves
from pmnlme.bayes.sampler.reference import Reference
from pmnlme.bayes.sampler.sites import Modes
from pmnlme.bayes.sampler.support import SupportProposal
from pmnlme.bayes.sampler.target import State, Target
from pmnlme.runtime.arrays import Array

_ACCEPTANCE = 0.3  # that the steps are tuned to
# The longest steps. An angle past a right one makes successive values correlate negatively.
_LONGEST = {"population": 2.0, "groups": np.pi / 2, "shared": 3.0}
_SCAN_EVERY = 8  # sweeps of tuning, between searches for pairs of candidates


@dataclass
class Settings:
    """All that tuning changes.

    Attributes
    ----------
    reference, steps, lengths
        The population's proposal, each move's step, and that of a walk in one coordinate.
    walks, sides
        Each subject's share of random walks, and the stretch of its independent proposals.
    tally
        How many of those each subject was offered, and how many it took.
    careful_every, support_every
        The sweeps between the moves that need no good approximation, and between the candidates'.
    gain
        How fast the steps learn. It is zero once tuning is over.
    """

    reference: Reference
    lengths: Array
    walks: Array
    sides: Array
    tally: Array
    steps: dict[str, float] = field(default_factory=lambda: dict.fromkeys(_LONGEST, 1.0))
    careful_every: int = 1
    support_every: int = 1
    gain: float = 0.0

    def learn(self, move: str, passed: bool) -> None:
        """Lengthen or shorten a move's step, by stochastic approximation."""
        if self.gain:
            step = self.steps[move] * np.exp(self.gain * (passed - _ACCEPTANCE))
            self.steps[move] = min(step, _LONGEST[move])


class Sweep:
    """Call it to move a `State`."""

    def __init__(self, target: Target, settings: Settings) -> None:
        self.target, self.settings, spec = target, settings, target.spec
        population, self._modes = spec.population, Modes.fit(spec)
        self._supports = [
            SupportProposal(
                spec, j, x, population.where("typical", "beta", on=[j]), target.normal_priors
            )
            for j, x in spec.searched.items()
        ]
        self._independent = [
            at for at, x in enumerate(population.levels) if x.grouping.kinship is None
        ]

    def __call__(self, state: State, rng: np.random.Generator, count: int) -> State:
        """The `count`-th sweep of a chain."""
        target, tuned = self.target, self.settings
        if len(target.sites.random):
            offered, moved = moves.subjects(target, state, tuned.walks, tuned.sides, rng)
            if tuned.gain:
                tuned.tally += offered, offered * moved
            if self._modes is not None:
                moves.between_modes(target, state, self._modes, rng)
        if count % tuned.careful_every == 0:
            state = self._carefully(state, rng)
        elif len(target.sites.random) and not len(state.white):  # levels would be solved again
            state = moves.Centred(target, state, rng).state()
        for _ in range(2 if len(state.white) else 0):
            old, state = state, moves.groups(target, state, tuned.steps["groups"], rng)
            tuned.learn("groups", state is not old)
        for each in self._supports if count % tuned.support_every == 0 else ():
            scan = tuned.gain > 0 and count % _SCAN_EVERY == 0
            state = moves.support(target, state, each, rng, scan)
        if len(state.x):
            old = state
            state = moves.population(target, state, tuned.reference, tuned.steps["population"], rng)
            tuned.learn("population", state is not old)
        return state

    def _carefully(self, state: State, rng: np.random.Generator) -> State:
        """The moves that do not lean on the Gaussian approximation."""
        target, tuned, root = self.target, self.settings, self.settings.reference.root
        for _ in target.sites.random:
            moves.single_effects(target, state, rng)
        for level in self._independent:
            state = moves.each_group(target, state, level, rng)
        centred = moves.Centred(target, state, rng)
        if target.n_shared:
            own = slice(target.n_variances, target.n_variances + target.n_shared)
            step = tuned.steps["shared"] * root[own, own] @ rng.standard_normal(target.n_shared)
            tuned.learn("shared", centred.shared(step))
        state = centred.state()
        if len(root):
            at, x = rng.integers(len(root)), state.x.copy()
            x[at] += tuned.lengths[at] * root[at, at] * rng.standard_normal()
            old, state = state, moves.walk_to(target, state, x, -rng.standard_exponential())
            tuned.lengths[at] *= np.exp(min(1, 3 * tuned.gain) * ((state is not old) - _ACCEPTANCE))
        return state
