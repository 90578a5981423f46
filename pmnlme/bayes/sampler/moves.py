"""The Metropolis-Hastings moves of a sweep. Each leaves the posterior as it is.

`subjects`, `population` and `groups` move in the coordinates of `Target`, where the data hold
little back. `Centred` moves leave the subjects' values in place, which serves where the Gaussian
approximation fails, as at a change point. Taking turns between the two is interweaving (Yu and
Meng 2011).
"""

from typing import Any

import numpy as np

from pmnlme.bayes.sampler import kernels
from pmnlme.bayes.sampler.reference import Reference
from pmnlme.bayes.sampler.sites import Modes
from pmnlme.bayes.sampler.support import SupportProposal
from pmnlme.bayes.sampler.target import State, Target, Values
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.grouping import Nesting
from pmnlme.population.mixed_model import MixedModel
from pmnlme.runtime.arrays import Array

type Rng = np.random.Generator

_PROBES = 2.0, 4.0, 8.0  # in conditional standard deviations
_HEAVY = 0.2  # of the population's proposals


def subjects(
    target: Target, state: State, walks: Array, sides: Array, rng: Rng
) -> tuple[Array, Array]:
    """Move every subject at once, in place, as they are independent given the rest.

    Returns which had an independent proposal, and which moved.
    """
    noise = rng.standard_normal(state.e.shape), rng.random((len(walks), 6))
    e, bar, drawn = kernels.propose_subjects(state.e, walks, sides, *noise)
    return drawn, _try_subjects(target, state, e, bar)


def sides(target: Target, state: State) -> Array:
    """For each subject and entry of e, how wide its distribution is below and above zero.

    That is the widest normal which falls as fast as the log-density does, at some distances along
    the axis (Geweke 1989). It finds the long tail of a rate that is too fast for the data to see.
    """
    frame, (count, size) = state.frame, state.e.shape
    steps = np.vstack(
        [np.zeros(size), *(x * np.eye(size) for x in np.outer([-1, 1], _PROBES).ravel())]
    )
    given = state.centre, frame.root, state.mean, frame.chols[0], target.sites.random
    z, phi, _ = zip(*(kernels.place(np.tile(e, (count, 1)), *given) for e in steps), strict=True)
    logp = target.density(np.dstack(phi)) - (np.array(z) ** 2).sum(axis=2).T / 2
    fall = (logp[:, :1] - logp[:, 1:]).reshape(count, 2, len(_PROBES), size)
    widths = np.nan_to_num(np.array(_PROBES)[:, None] / np.sqrt(2 * fall.clip(min=0.5)), nan=1)
    return np.ascontiguousarray(widths.max(axis=2).mT.clip(0.6, 4))


def single_effects(target: Target, state: State, rng: Rng) -> None:
    """Move one effect of every subject as its prior would, which reaches into flat tails."""
    noise = rng.standard_normal(len(state.e)), rng.random((len(state.e), 3))
    z, bar = kernels.propose_effects(state.values.effects[0], *noise)
    _try_subjects(target, state, kernels.standardise(z, state.centre, state.frame.root), bar)


def _try_subjects(target: Target, state: State, e: Array, bar: Array) -> Array:
    frame = state.frame
    z, phi, _ = kernels.place(
        e, state.centre, frame.root, state.mean, frame.chols[0], target.sites.random
    )
    old = state.e, state.values.effects[0], state.phi, state.loglik
    passed, rise = kernels.accept_subjects(old, (e, z, phi, target.density(phi)), bar)
    state.log_density += rise
    return passed


def between_modes(target: Target, state: State, modes: Modes, rng: Rng) -> None:
    """Carry each subject that has several modes from one to another, by an affine map."""
    at, random = modes.subjects, target.sites.random
    one = rng.integers(modes.counts)
    one, other = (
        modes.first + one,
        modes.first + (one + rng.integers(1, modes.counts)) % modes.counts,
    )
    change = modes.root[other] @ np.linalg.inv(modes.root[one])
    phi = modes.centre[other] + np.matvec(change, state.phi[random][:, at, 0].T - modes.centre[one])
    z, bar = state.values.effects[0].copy(), np.full(len(state.e), np.inf)
    z[at] = np.linalg.solve(state.frame.chols[0], (phi - state.mean[at][:, random]).T).T
    bar[at] = -np.linalg.slogdet(change)[1] - rng.standard_exponential(len(at))
    _try_subjects(target, state, kernels.standardise(z, state.centre, state.frame.root), bar)


def population(target: Target, state: State, reference: Reference, angle: float, rng: Rng) -> State:
    """Move the variances and all the coefficients."""
    # Now and then a draw is independent with heavy tails, so that a chain comes home from afar.
    size, afresh = len(reference.mean), rng.random() < _HEAVY
    angle, freedom = (np.pi / 2, 4.0) if afresh else (angle, 8.0 + 4 * size)
    noise = rng.chisquare(freedom + size * (not afresh)), afresh, rng.standard_normal(len(state.x))
    x, bar = kernels.rotate(state.x, reference.shape, angle, freedom, *noise)
    return walk_to(target, state, x, bar - rng.standard_exponential())


def walk_to(target: Target, state: State, x: Array, bar: float) -> State:
    """The state at `x`, if its log-density rises by more than `bar`."""
    try:
        new = target.at(x, state.white, state.e, state.values.regressors)
    except np.linalg.LinAlgError:  # a variance too large for floating point
        return state
    rise = new.log_density + new.log_volume - state.log_density - state.log_volume
    return new if rise > bar else state


def groups(target: Target, state: State, angle: float, rng: Rng) -> State:
    """Move the effects of all the levels together."""
    white = np.cos(angle) * state.white + np.sin(angle) * rng.standard_normal(len(state.white))
    bar = (state.white @ state.white - white @ white) / 2 - rng.standard_exponential()
    regressors = state.values.regressors
    new = target.within(state.frame, state.regression, state.x, white, state.e, regressors)
    return new if new.log_density - state.log_density > bar else state


def each_group(target: Target, state: State, level: int, rng: Rng) -> State:
    """Move the independent groups of one level, and accept or reject each by itself."""
    term, frame, effects = target.population.levels[level], state.frame, list(state.values.effects)
    index, old, z = term.grouping.groups.index, effects[1 + level], effects[0]
    assert frame.mixed is not None
    loading = frame.mixed.factors[level]
    # The groups' conditional distributions, with the subjects' own effects integrated out.
    rest = state.mean - frame.known - old[index] @ loading.T
    near = GaussianApproximation(
        rest, np.zeros(()), frame.gradient - np.matvec(frame.weight, rest), frame.weight
    )
    mixed = MixedModel(near, Nesting.of([term.grouping]), [loading])
    before = mixed.whiten((old - mixed.effects)[..., None]).reshape(old.shape)
    angle = np.pi / 2 * rng.random((len(old), 1)) ** 0.5
    after = np.cos(angle) * before + np.sin(angle) * rng.standard_normal(old.shape)
    new = mixed.effects + mixed.colour(after.reshape(-1, 1))[..., 0]

    change = (new - old)[index] @ loading.T
    centre = state.centre - np.matvec(frame.pull, change)
    moved, phi, _ = kernels.place(
        state.e, centre, frame.root, state.mean + change, frame.chols[0], target.sites.random
    )
    loglik = target.density(phi)
    rise = np.bincount(index, (loglik - state.loglik)[:, 0] + (z**2 - moved**2).sum(axis=1) / 2)
    rise += (old**2 - new**2 + after**2 - before**2).sum(axis=1) / 2
    passed = (rise > -rng.standard_exponential(len(rise)))[:, None]
    effects[0], effects[1 + level] = np.where(passed[index], moved, z), np.where(passed, new, old)
    loglik = np.where(passed[index], loglik, state.loglik)
    return target.locate(state.values._replace(effects=effects), loglik, frame)


def support(
    target: Target, state: State, move: SupportProposal, rng: Rng, scan: bool = False
) -> State:
    """Move one parameter's candidates. The random effects follow, or the subjects' values stay."""
    frame, values, j = state.frame, state.values, move.param
    regressors, mean, z = values.regressors, state.mean, values.effects[0]
    if held := move.holds(rng):
        mixed = move.given_values(mean, frame.chols[0], z)
    else:
        near = GaussianApproximation(frame.known, np.zeros(()), frame.gradient, frame.weight)
        mixed = move.given_data(near, frame.chols[1:])
        if frame.mixed is not None:
            assert target.population.nesting is not None
            cells = target.population.nesting.by_cell(values.effects[1:])
            mean = mean - cells[frame.mixed.cells.index] @ frame.mixed.loading.T
    moving, chosen = np.argsort(target.order)[move.moving], values.chosen()
    proposal = move.propose(mixed, mean, values.coef[moving], chosen[j], rng, scan)
    always, chosen[j] = values.coef[: len(target.order)].copy(), proposal.chosen
    always[moving], regression = proposal.coef, state.regression
    coef = np.concatenate([always, *(each.values for each in chosen.values())])
    if proposal.chosen.terms != regressors.terms[j]:
        regressors = target.regressors({key: each.terms for key, each in chosen.items()})
        regression = target.regression(frame, regressors)
    if held:
        along = np.linalg.solve(frame.chols[0], 1.0 * (target.sites.random == j))
        effects = [z - np.outer(proposal.change, along), *values.effects[1:]]
        new = target.locate(
            Values(values.variances, coef, regressors, effects), state.loglik, frame
        )
    else:
        x = target.position(values.variances, coef, regression)
        new = target.within(frame, regression, x, state.white, state.e, regressors)
    rise = new.log_density - state.log_density + proposal.correction
    return new if rise > -rng.standard_exponential() else state


class Centred:
    """Moves that hold every random parameter of every subject where it is.

    Those that need no likelihood are made at once.
    """

    def __init__(self, target: Target, state: State, rng: Rng) -> None:
        self._target, self._rng = target, rng
        self._variances, self._coef, self._regressors, effects = state.values
        self._effects, self._chols = list(effects), list(state.frame.chols)
        self._phi, self._loglik = state.phi, state.loglik
        self._log_prior = target.log_prior(self._variances, self._coef, self._regressors)
        self._covariances()
        self._coefficients()

    def state(self) -> State:
        """Where the moves have led."""
        values = Values(self._variances, self._coef, self._regressors, self._effects)
        return self._target.locate(values, self._loglik)

    def _covariances(self) -> None:
        """Each term's covariance, given its effects."""
        for number, (own, layout) in enumerate(self._target.terms):
            variances, freedom = self._variances.copy(), self._target.freedom[number]
            normal, chi = (
                self._rng.standard_normal(self._chols[number].shape),
                np.array([*map(self._rng.chisquare, freedom)]),
            )
            variances[own], chol, effects, fall = kernels.propose_covariance(
                variances[own], self._chols[number], self._effects[number], layout, normal, chi
            )
            if self._accepts(variances, self._coef, fall):
                self._chols[number], self._effects[number] = chol, effects

    def _coefficients(self) -> None:
        """The coefficients of the random parameters, given the subjects' values."""
        given, random = self._regressors, self._target.sites.random
        own = given.columns, given.owner, given.prior, given.pulled
        noise = self._rng.standard_normal(len(given.pulled))
        coef, z, fall = kernels.propose_coefficients(
            self._coef, self._effects[0], self._chols[0], random, len(self._phi), own, noise
        )
        if self._accepts(self._variances, coef, fall):
            self._effects[0] = z

    def shared(self, step: Array) -> bool:
        """Add a symmetric `step` to the shared coefficients."""
        regressors, coef, phi = self._regressors, self._coef.copy(), self._phi.copy()
        coef[: len(step)] += step
        for owner, column, each in zip(regressors.owner, regressors.columns, step, strict=False):
            phi[owner, :, 0] += each * column
        loglik = self._target.density(phi)
        if passed := self._accepts(self._variances, coef, (loglik - self._loglik).sum()):
            self._phi, self._loglik = phi, loglik
        return passed

    def _accepts(self, variances: Array, coef: Array, rest: Any) -> bool:
        """Decide on the rise in the log prior plus `rest`, and take the values if they pass."""
        log_prior = self._target.log_prior(variances, coef, self._regressors)
        if passed := bool(log_prior - self._log_prior + rest > -self._rng.standard_exponential()):
            self._variances, self._coef, self._log_prior = variances, coef, log_prior
        return passed
