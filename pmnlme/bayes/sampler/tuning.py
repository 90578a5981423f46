"""Tune a sweep in one run before any chain starts.

The chains share the result and never change it, so each is a Markov chain from its first draw.
"""

import time
from collections import Counter
from itertools import count as count_from
from typing import NamedTuple

import numpy as np

from pmnlme.bayes.convergence import effective_sizes
from pmnlme.bayes.sampler import moves
from pmnlme.bayes.sampler.reference import Reference
from pmnlme.bayes.sampler.sweep import Settings, Sweep
from pmnlme.bayes.sampler.target import State, Target
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress

_CHEAP = 1500  # observations and doses, up to which a closed form's sweep costs next to nothing
_WINDOWS = {True: (360, 3000), False: (180, 600)}  # the last one's sweeps, if cheap and if not
_GOOD = 1.2  # the least angle of the population's move at which it needs little help
_SLOW, _SLUGGISH = 25.0, 10.0  # autocorrelation times at which it needs much or some help anyway
_SURE = 0.04  # a candidate that is in for less than this share of the time is surely out
_EFFECTIVE = 1000  # the draws that the first run aims for


class Tuned(NamedTuple):
    """The `sweep`, some `states` that it visited, its autocorrelation `time` and its `seconds`."""

    sweep: Sweep
    states: list[State]
    time: float
    seconds: float

    def per_draw(self, draws: int) -> int:
        """The sweeps between two of this many draws. If they are cheap, they may be more."""
        wanted = int(np.ceil(self.time * min(1.2, _EFFECTIVE / draws)))
        return max(wanted, min(round(0.45 * self.time), 3) * _is_cheap(self.sweep.target))

    def starts(self, chains: int, rng: np.random.Generator) -> list[State]:
        """States from all over the tuning, moved farther than the posterior reaches by chance."""
        root, found = self.sweep.settings.reference.root, []
        for at in np.linspace(len(self.states) - 1, 0, chains).astype(int):
            start = state = self.states[at]
            for reach in (1.5, 0.7, 0.3):
                x = state.x.copy()
                x[: len(root)] += reach * root @ rng.standard_normal(len(root))
                if (
                    start := moves.walk_to(self.sweep.target, state, x, -25.0 - 5 * len(root))
                ) is not state:
                    break
            found.append(start)
        return found


class _Window(NamedTuple):
    """A stretch of tuning: the reference's coordinates, the values, and the candidates' shares."""

    path: Array
    values: Array
    shares: Array
    states: list[State]
    seconds: float


def tune(target: Target, rng: np.random.Generator, progress: Progress) -> Tuned:
    """Run in ever longer windows, until they hold enough draws to shape the reference."""
    state, reference = _first_state(target, rng), _first_reference(target)
    size, count = len(reference.mean), len(state.e)
    tuned = Settings(
        reference,
        np.ones(size),
        np.full(count, 0.3),
        moves.sides(target, state),
        np.zeros((2, count)),
    )
    sweep, (shortest, longest) = Sweep(target, tuned), _WINDOWS[_is_cheap(target)]
    length, earlier, needed = max(24, 3 * size), np.zeros((0, size)), 12
    counted = np.zeros(2)  # the sweeps and the effective draws of the window before
    for number in count_from():
        window = _run(sweep, state, length, rng, progress)
        # The first window starts at the fit, and its first half says little.
        state, latest = window.states[-1], window.path[0 if number else length // 2 :]
        path, earlier = np.vstack([earlier, latest]), latest
        # A covariance is learnt from the squares, which mix more slowly than the values.
        sizes = effective_sizes(np.hstack([path, (path - path.mean(axis=0)) ** 2]).T[:, None])
        effective = np.quantile(sizes, 0.15) if size else len(path)
        tuned.reference = tuned.reference.fitted(path, effective) if size else reference
        tuned.walks = (1 - 1.5 * (1 + tuned.tally[1]) / (2 + tuned.tally[0])).clip(0.05, 0.4)
        tuned.tally /= 2
        last = np.array([length, effective_sizes(window.values.T[:, None]).min(initial=length)])
        # Two windows are pooled, as one short stay in a tail would make a window look slow.
        tau, counted, before = np.divide(*(last + counted)), last, tuned.careful_every
        if length > 300:  # a shorter window cannot tell
            needed = min(needed, 1 if tau > _SLOW else 3 if tau > _SLUGGISH else needed)
        good = min(tuned.steps["population"], 2 * tuned.steps["groups"]) >= _GOOD
        tuned.careful_every, tuned.support_every = needed if good else 1, 4
        enough = effective > 20 + 4 * size and length >= shortest and tuned.careful_every <= before
        if number >= 2 and (enough or length >= longest):
            break
        length = min(2 * length, longest)
    unsure = ((window.shares > _SURE) & (window.shares < 1 - _SURE)).any()
    tuned.gain, tuned.support_every = 0.0, 2 if unsure else 4
    return Tuned(sweep, window.states, tau, window.seconds)


def _run(
    sweep: Sweep, state: State, length: int, rng: np.random.Generator, progress: Progress
) -> _Window:
    target, began, size = sweep.target, time.perf_counter(), len(sweep.settings.lengths)
    path, values, kept, visits = [], [], [], Counter[tuple[int, int]]()
    for at in range(length):
        sweep.settings.gain = 1.5 / (4 + at) ** 0.7
        state = sweep(state, rng, at + 1)
        variances, coef, regressors, _ = state.values
        path.append(state.x[:size])
        values.append(np.concatenate([variances, coef[: len(target.order)]]))
        visits.update((j, term) for j, terms in regressors.terms.items() for term in terms)
        if (length - 1 - at) % (length // 8) == 0:  # a copy, as the subjects move in place
            kept.append(target.locate(state.values, state.loglik.copy(), state.frame))
        progress.show("Tuning", at, length)
    shares, seconds = np.array(list(visits.values())) / length, time.perf_counter() - began
    return _Window(np.array(path), np.array(values), shares, kept, seconds / length)


def _is_cheap(target: Target) -> bool:
    model = target.spec.model
    solves = bool(model.levels) or not model.template.needs_doses  # a mixed model, or an ODE
    return not solves and len(model.rows.time) + model.rows.n_doses <= _CHEAP


def _first_reference(target: Target) -> Reference:
    """About the pilot fit, with its errors."""
    spec, population, near = target.spec, target.population, target.spec.approximation
    terms = zip(target.terms, target.counts, strict=True)
    sd = np.concatenate(
        [
            *(np.full(x.stop - x.start, count**-0.5) for (x, _), count in terms),
            np.ones(len(spec.coef)),
        ]
    )
    free = population.random[population.subject.held[population.random] == 0]
    shares = np.einsum("njj,jj->nj", near.weight, near.omega)[:, free]
    sd[: len(free)] = (1 + 2 * (shares**2).sum(axis=0)) ** -0.5  # from the information on log omega
    shared, mean = target.order[: target.n_shared], np.zeros(len(sd))
    own = slice(target.n_variances, target.n_variances + len(shared))
    mean[: own.stop] = np.append(target.variances(spec.chols), spec.coef[shared])
    sd[target.omegas] *= np.tanh(mean[target.omegas])
    root = np.diag(sd)
    root[own, own] = np.linalg.cholesky(spec.covariance[np.ix_(shared, shared)])
    return Reference.normal(mean, root)


def _first_state(target: Target, rng: np.random.Generator) -> State:
    """The pilot fit, with each subject at its conditional mean or else at a place nearby."""
    spec = target.spec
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
    raise ValueError("The posterior is zero all around the fit. Check the priors against the data.")
