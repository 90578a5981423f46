"""One sweep of all the moves, and the run that tunes them before any chain starts.

The chains share the tuned sweep and never change it, so each is a Markov chain from its first draw.
"""

import time
from collections import Counter
from itertools import count as count_from

import numpy as np

from pmnlme.bayes.convergence import effective_sizes
from pmnlme.bayes.sampler import moves
from pmnlme.bayes.sampler.reference import Reference
from pmnlme.bayes.sampler.sites import Modes
from pmnlme.bayes.sampler.support import SupportProposal
from pmnlme.bayes.sampler.target import State, Target
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress

_ACCEPTANCE = 0.3  # that the steps are tuned to
_WIDEST = 2.0  # an angle past a right one, which makes successive values correlate negatively
_GOOD = 1.2  # the least angle at which the Gaussian approximation needs little help
_RARELY = 12  # the sweeps between centred moves, if so
_CHEAP = 1500  # observations and doses, up to which a closed form's sweep costs next to nothing
_EFFECTIVE = 1000
_SURE = 0.04
_SLOW = 12.0  # the autocorrelation time, in sweeps, at which it needs help all the same
_SHORTEST, _LONGEST = 180, 3000  # the sweeps in the last window of tuning


class Sweep:
    """Call it to move a `State`. `autocorrelation_time` is in sweeps, as tuning found it."""

    def __init__(self, target: Target) -> None:
        self.target, spec = target, target.spec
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
        # The reference of the population's move: its first guess is the pilot fit's.
        shared, sizes = target.order[: target.n_shared], target.counts
        sd = [
            np.full(x.stop - x.start, size**-0.5)
            for (x, _), size in zip(target.terms, sizes, strict=True)
        ]
        root = np.diag(np.concatenate([*sd, np.ones(len(spec.coef))]))
        near, free = spec.approximation, population.subject.held[population.random] == 0
        shares = np.einsum("njj,jj->nj", near.weight, near.omega)[:, population.random[free]]
        at = np.arange(free.sum())
        root[at, at] = (1 + 2 * (shares**2).sum(axis=0)) ** -0.5  # from Fisher's information
        self._shared = own = slice(target.n_variances, target.n_variances + len(shared))
        root[own, own] = np.linalg.cholesky(spec.covariance[np.ix_(shared, shared)])
        mean, self._size = np.zeros(len(root)), len(root)
        mean[: own.stop] = np.append(target.variances(spec.chols), spec.coef[shared])
        root[target.omegas, target.omegas] *= np.tanh(mean[target.omegas])  # from the log scale
        self._reference = Reference.normal(mean, root)
        self._walks, self._tally = (
            np.full(len(population.design), 0.3),
            np.zeros((2, len(population.design))),
        )
        self._sides = np.ones((len(population.design), len(population.random), 2))
        self._steps = dict.fromkeys(("population", "groups", "shared"), 1.0)
        self._lengths = np.ones(len(root))  # of the walks in single coordinates
        rows, solved = (
            spec.model.rows,
            not spec.model.template.needs_doses or bool(population.levels),
        )
        self._cheap = len(rows.time) + rows.n_doses <= _CHEAP and not solved
        self._careful, self._period, self._gain = True, 1, 0.0
        self.autocorrelation_time, self.seconds = 1.0, 0.0

    def per_draw(self, draws: int) -> int:
        """The sweeps between two of this many draws, for about a thousand effective ones.

        Where sweeps cost next to nothing, the draws are all made nearly independent.
        """
        time = self.autocorrelation_time
        wanted = int(np.ceil(time * min(0.75, _EFFECTIVE / draws)))
        return max(wanted, min(round(0.45 * time), 3) * self._cheap)

    def __call__(self, state: State, rng: np.random.Generator, count: int) -> State:
        """The `count`-th sweep of a chain."""
        target, steps = self.target, self._steps
        if len(target.sites.random):
            found = moves.subjects(target, state, self._walks, self._sides, rng)
            if self._gain:
                self._tally += found[0], found[0] * found[1]
            if self._modes is not None:
                moves.between_modes(target, state, self._modes, rng)
        if self._careful or count % _RARELY == 0:
            state = self._carefully(state, rng)
        elif len(target.sites.random) and not len(state.white):  # levels would be solved again
            state = moves.Centred(target, state, rng).state()
        if len(state.white):
            for _ in range(2):
                old, state = state, moves.groups(target, state, steps["groups"], rng)
                self._learn("groups", state is not old, np.pi / 2)
        if count % self._period == 0:
            for each in self._supports:
                state = moves.support(
                    target, state, each, rng, scan=self._gain > 0 and count % 8 == 0
                )
        if len(state.x):
            old = state
            state = moves.population(target, state, self._reference, steps["population"], rng)
            self._learn("population", state is not old, _WIDEST)
        return state

    def _carefully(self, state: State, rng: np.random.Generator) -> State:
        """The moves that do not lean on the Gaussian approximation."""
        target = self.target
        for _ in target.sites.random[: None if self._careful else 1]:
            moves.single_effects(target, state, rng)
        for level in self._independent:
            state = moves.each_group(target, state, level, rng)
        centred = moves.Centred(target, state, rng)
        if target.n_shared:
            step = self._reference.root[self._shared, self._shared] @ rng.standard_normal(
                target.n_shared
            )
            self._learn("shared", centred.shared(self._steps["shared"] * step), 3.0)
        state = centred.state()
        if self._size:
            at, x = rng.integers(self._size), state.x.copy()
            x[at] += self._lengths[at] * self._reference.root[at, at] * rng.standard_normal()
            old, state = state, moves.walk_to(target, state, x, -rng.standard_exponential())
            self._lengths[at] *= np.exp(min(1, 3 * self._gain) * ((state is not old) - _ACCEPTANCE))
        return state

    def _learn(self, move: str, passed: bool, most: float) -> None:
        """Lengthen or shorten a move's step, by stochastic approximation."""
        if self._gain:
            self._steps[move] = min(
                most, self._steps[move] * np.exp(self._gain * (passed - _ACCEPTANCE))
            )

    def tune(self, rng: np.random.Generator, progress: Progress) -> list[State]:
        """Run in ever longer windows, until they hold enough draws to shape the reference.

        Returns states from all over the last window.
        """
        state, length, count = self._first(rng), max(24, 3 * self._size), 0
        self._sides = moves.sides(self.target, state)
        seen, slow, shortest = list[Array](), False, _SHORTEST * (1 + self._cheap)
        for window in count_from():
            began, kept, path, values, supports = time.perf_counter(), [], [], [], []
            for at in range(length):
                self._gain, count = 1.5 / (4 + at) ** 0.7, count + 1
                state = self(state, rng, count)
                path.append(state.x[: self._size])
                values.append(
                    np.append(state.values.variances, state.values.coef[: len(self.target.order)])
                )
                supports.append(state.values.regressors.terms)
                if at % (length // 8) == 0:
                    kept.append(self.target.locate(state.values, state.loglik.copy(), state.frame))
                progress.show("Tuning", at, length)
            self.seconds = (time.perf_counter() - began) / length
            # The first window starts at the fit, and says little of what follows.
            both = np.array(path[length // 2 :] if window == 0 else seen + path)
            seen = path[length // 2 :] if window == 0 else path
            # A covariance is learnt from the squares, which mix more slowly than the values.
            squares = (both - both.mean(axis=0)) ** 2
            effective = effective_sizes(np.hstack([both, squares]).T[:, None]).min(
                initial=len(both)
            )
            self._reference = self._reference.fitted(both, effective)
            self._walks = (1 - 1.5 * (1 + self._tally[1]) / (2 + self._tally[0])).clip(0.05, 0.4)
            self._tally /= 2
            least = effective_sizes(np.array(values).T[:, None]).min(initial=length)
            self.autocorrelation_time, careful = length / least, self._careful
            slow |= length > _SHORTEST * 2 and self.autocorrelation_time > _SLOW
            self._careful = (
                slow or min(self._steps["population"], 2 * self._steps["groups"]) < _GOOD
            )
            self._period = 4 if window else 1
            enough = effective > 20 + 4 * self._size and careful == self._careful
            if window >= 2 and ((enough and length >= shortest) or length >= _LONGEST):
                break
            length = min(2 * length, _LONGEST)
        # Candidates that are surely in or out need few moves.
        visits = Counter((j, term) for each in supports for j in each for term in each[j])
        unsure = any(_SURE < each / length < 1 - _SURE for each in visits.values())
        self._gain, self._period = 0.0, 2 if unsure else 4
        return kept

    def _first(self, rng: np.random.Generator) -> State:
        """The pilot fit, with each subject at its conditional mean or else at a place nearby."""
        target, spec = self.target, self.target.spec
        regressors = target.regressors({j: each.terms for j, each in spec.chosen.items()})
        coef = np.concatenate([spec.coef[target.order], *(x.values for x in spec.chosen.values())])
        variances = target.variances(spec.chols)
        frame = target.frame(variances, coef[: target.n_shared], regressors)
        regression = target.regression(frame, regressors)
        white = np.zeros(0 if frame.mixed is None else frame.mixed.size)
        x, e = target.position(variances, coef, regression), np.zeros(frame.centre.shape)
        for _ in range(100):
            state = target.within(frame, regression, x, white, e, regressors)
            if np.isfinite(state.log_density):
                return state
            lost = ~np.isfinite(state.loglik[:, 0])
            e[lost] = 2 * rng.standard_normal(e[lost].shape)
        raise ValueError(
            "The posterior is zero all around the fit. Check the priors against the data."
        )

    def scatter(self, state: State, rng: np.random.Generator) -> State:
        """A chain's start: this state, moved farther than the posterior reaches by chance."""
        size = self._size
        for reach in (1.5, 0.7, 0.3):
            x = state.x.copy()
            x[:size] += reach * self._reference.root @ rng.standard_normal(size)
            if (new := moves.walk_to(self.target, state, x, -25.0 - 5 * size)) is not state:
                return new
        return state
