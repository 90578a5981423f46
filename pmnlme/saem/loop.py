"""MCMC-SAEM (Kuhn and Lavielle 2004): simulate, approximate and maximise until nothing drifts."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from pmnlme.model.evaluator import Density, Derivatives
from pmnlme.model.graph import Graphs
from pmnlme.model.log_prior import Bounds
from pmnlme.model.scales import find_jumps
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress
from pmnlme.saem.maximization import follow, scores, scoring_step
from pmnlme.saem.schedule import Schedule
from pmnlme.saem.simulation import Chains, random_moves, simulate
from pmnlme.saem.statistics import Conditional, Statistics, approximate, subject_derivatives

_LEAST_DRAWS = 60  # subjects times chains
_SLOW = 0.3  # the highest gain of whatever shapes the proposals
# The most by which a standard deviation changes in a step, the residual's too. Falling slowly from
# a wide start anneals the run.
_COOLING = 0.25

type Prior = Callable[[Array], tuple[Array, Array, Bounds | None]]  # gradient and Hessian in theta


class Effects(Protocol):
    """A part of the subjects' means that has an update of its own."""

    values: Array  # (param, 1, subject)

    def update(self, centre: Array, chol: Array) -> bool:
        """Refit `values` to the conditional means of z, and say whether they have settled."""


class State(NamedTuple):
    """All that one iteration hands to the next."""

    coef: Array
    chol: Array
    mean: Array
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
        derivatives = Derivatives(graphs, density.rows, scales.steps())
        self._jumps = np.intersect1d(find_jumps(density, at, scales), population.random)
        self._population, self._density, self._derivatives = population, density, derivatives
        self._scales = scales
        count, random = len(population.owner), population.random
        self.subjects, self.size = len(population.design), max(len(random), 1)
        self.chains = -(-_LEAST_DRAWS // self.subjects)
        moves, width = population.theta_directions(scales)
        self._moves = moves[:count, :count]
        design = population.loading.T[:, None] * population.design @ self._moves
        self._design = np.ascontiguousarray(design.swapaxes(1, 2))
        self._radius = np.where(derivatives.residual[population.owner], _COOLING, width[:count] / 2)

        rows, columns = population.entries
        self._entries = np.searchsorted(random, rows), columns
        identity, entries = np.eye(self.size), len(rows)
        self._identity = identity[..., None]
        self._picks = tuple(identity[at, :, None] for at in self._entries)
        self._sizes = [(np.eye(n)[..., None], np.ones((n, 1, 1))) for n in (count, entries)]
        # The curve and the residual share next to no information, and its noise would bias both.
        self._mask = (derivatives.residual[:, None] == derivatives.residual)[
            ..., None
        ] / self.chains
        self._bounds = np.append(density.rows.starts, len(density.rows.time))
        self._average = np.full((self.chains, 1, self.subjects), 1 / self.chains)

    def start(self, theta: Array, centre: Array | None = None, root: Array | None = None) -> State:
        """At `theta`, with each subject's z about `centre` by `root`; by default close to zero."""
        coef, chol = self._population.unpack(theta)
        chol = np.hstack([chol, np.zeros((len(chol), self.size - chol.shape[1]))])
        size, count, params = self.size, self.subjects, len(chol)
        centre = np.zeros((size, 1, count)) if centre is None else centre.T[:, None].copy()
        root = (
            np.repeat(self._identity / 4, count, 2)
            if root is None
            else root.transpose(1, 2, 0).copy()
        )
        shapes = (params, 1, count), (params, 1, count), (params, params, count), (size, size, 1)
        chains = Chains(np.zeros((size, self.chains, count)), centre, root)
        mean = self._population.mean(coef).T[:, None].copy()
        return State(coef, chol, mean, chains, centre, Statistics(*map(np.zeros, shapes)))

    def run(
        self,
        state: State,
        schedule: Schedule,
        rng: np.random.Generator,
        progress: Progress,
        prior: Prior | None = None,
        effects: Effects | None = None,
    ) -> Run:
        """Iterate until the schedule is content."""
        if effects is not None:
            state = state._replace(mean=state.mean + effects.values)
        iterates, trust, safe, converged = list[Array](), 1.0, None, False
        moves = random_moves(rng, self.size, self.chains, self.subjects)
        while not converged and len(iterates) < schedule.most:
            z, phi, loglik = simulate(
                self._density, state.chains, state.mean, state.chol[..., None], next(moves)
            )
            fit = loglik.clip(min=-1e12).sum() / self.chains
            # A step that ruins the fit, as when a lag passes a sample, is taken again shorter.
            if (
                safe is not None
                and fit < safe[0] - len(self._density.rows.time) - 10
                and trust > 0.01
            ):
                (fit, state, z, phi), trust = safe, trust / 4
            else:
                safe, trust = (fit, state, z, phi), min(1.0, 1.5 * trust)
            slow = max(min(schedule.gain, _SLOW), 1 / (len(iterates) + 1))
            statistics, found = self.approximate(state, z, phi, schedule.gain, slow)
            step, information = self.maximize(state, statistics, found, trust, prior)
            before, shift, settled = state, 0.0, True
            if effects is not None:
                old, settled = effects.values, effects.update(found.centre, state.chol)
                shift = effects.values - old
            state = self.advance(
                state._replace(statistics=statistics), z, found, step, shift, max(_SLOW, slow)
            )
            iterates.append(self.theta(state))
            converged = schedule.has_converged(step, information) and settled
            progress.show(f"SAEM iteration {len(iterates)}")
        slope, weight = found.slope[:, 0].T, found.weight.transpose(2, 0, 1)
        near = GaussianApproximation(
            before.mean[:, 0].T, before.chol @ before.chol.T, slope, weight
        )
        return Run(self._population, np.array(iterates), schedule.burn_in, converged, near)

    def theta(self, state: State) -> Array:
        """The state's parameters, as the population model lays them out."""
        return np.concatenate([state.coef, state.chol[self._population.entries]])

    def approximate(
        self, state: State, z: Array, phi: Array, gain: float, slow: float
    ) -> tuple[Statistics, Conditional]:
        """Move the statistics towards those of these draws."""
        gradient, information = subject_derivatives(
            *self._derivatives(phi), self._bounds, self._mask
        )
        blind = 0 * self._identity
        if len(self._jumps):
            blind = self._across_jumps(state, z, phi, gradient, information, slow)
        numbers = np.array([gain, slow, 1 / self.chains]).reshape(3, 1, 1, 1)
        found = approximate(
            *state.statistics,
            z,
            phi,
            gradient,
            information,
            state.centre,
            state.mean,
            state.chol[..., None],
            self._identity,
            blind,
            gain * self._average,
            *numbers,
        )
        return Statistics(*found[:4]), Conditional(*found[4:])

    def _across_jumps(
        self, state: State, z: Array, phi: Array, gradient: Array, information: Array, gain: float
    ) -> Array:
        """Let the draws speak for themselves where Stein's identity fails, as it does at a jump.

        The gradient is replaced by one that adds nothing to the draw, and the information by that
        which takes the running variance of the draws for the conditional variance. Returns the
        projection of z on those directions.
        """
        jumps, old = self._jumps, state.statistics
        whiten = np.linalg.pinv(state.chol).T[jumps]
        gradient[jumps] = np.tensordot(whiten, z, 1)
        prior, known = (whiten**2).sum(axis=1)[:, None], old.information[jumps, jumps]
        variance = 1 / (known + prior)
        if gain < 1:
            variance += gain * (((phi - old.phi)[jumps] ** 2).mean(axis=1) - variance)
        information[jumps], information[:, jumps] = 0, 0
        information[jumps, jumps] = known + ((1 / variance - prior).clip(min=0) - known) / gain
        return (state.chol[jumps].T @ whiten)[..., None]

    def maximize(
        self,
        state: State,
        statistics: Statistics,
        found: Conditional,
        trust: float,
        prior: Prior | None,
    ) -> tuple[Array, Array]:
        """The step in the coefficients and in the entries of E, and its information."""
        count, ones = len(state.coef), np.ones((self.size, 1, 1))
        terms = scores(
            found.slope,
            found.weight,
            found.centre,
            found.covariance,
            statistics.excess,
            self._design,
            *self._picks,
            self._identity,
            ones,
            self._sizes[1][0],
        )
        systems, bounds = [terms[:2], terms[2:]], None
        if prior is not None or self._population.held_omega.any():
            systems, bounds = self._with_prior(state, systems, prior)
        radii = trust * self._radius[:, None, None], trust * _COOLING * self._sizes[1][1]
        (coef, first), (entries, second) = (
            scoring_step(*system, radius, *sizes)
            for system, radius, sizes in zip(systems, radii, self._sizes, strict=True)
        )
        step, information = (
            np.concatenate([coef, entries])[:, 0, 0],
            np.zeros((count + len(entries),) * 2),
        )
        information[:count, :count], information[count:, count:] = first[..., 0], second[..., 0]

        # An effect stays where the data can just feel it, or it could never grow back; unless a
        # prior has a say.
        rows, columns = self._entries
        share = 1 - np.einsum("jjn->j", found.covariance)[rows] / self.subjects
        floor = np.sqrt(0.1 / np.sqrt(self.subjects) / share.clip(min=1e-12)) - 1
        free = (rows == columns) & (np.diag(systems[1][1][..., 0]) == np.diag(terms[3][..., 0]))
        np.maximum(step[count:], floor.clip(max=_COOLING), out=step[count:], where=free)
        return (step if bounds is None else bounds.nearest(step, information)), information

    def _with_prior(
        self, state: State, systems: list[tuple[Array, Array]], prior: Prior | None
    ) -> tuple[list[tuple[Array, Array]], Bounds | None]:
        """Add the priors' scores and curvatures, and that which holds a standard deviation."""
        population, theta, (rows, columns) = self._population, self.theta(state), self._entries
        gradient, hessian, bounds = (
            prior(theta) if prior else (0 * theta, np.zeros((len(theta),) * 2), None)
        )
        expand = state.chol[population.entries[0]][:, rows] * (columns[:, None] == columns)
        moves, count = np.zeros(hessian.shape), len(state.coef)
        moves[:count, :count], moves[count:, count:] = self._moves, expand
        gradient, information = gradient @ moves, -moves.T @ hessian @ moves
        for j in np.flatnonzero(population.held_omega):
            along = np.append(0 * state.coef, population.entries[0] == j) * theta @ moves
            information += (
                1e3 * self.subjects * np.outer(along, along) / population.held_omega[j] ** 4
            )
        parts = slice(count), slice(count, None)
        # A prior that curves upward there still must not turn the step around.
        return [
            (score + gradient[at, None, None], own + _magnitude(information[at, at])[..., None])
            for (score, own), at in zip(systems, parts, strict=True)
        ], bounds and Bounds(bounds.normals @ moves, bounds.slack)

    def advance(
        self,
        state: State,
        z: Array,
        found: Conditional,
        step: Array,
        shift: Array | float,
        gain: float,
    ) -> State:
        """Take a step, and carry the chains along. `shift` moves the means further."""
        count, expansion = len(state.coef), np.eye(self.size)
        expansion[self._entries] += step[count:]
        shift = shift + (step[:count] @ self._design)[:, None]
        *chains, centre = follow(
            z,
            state.chains.centre,
            found.centre,
            found.factor,
            found.inverse,
            found.pull,
            shift,
            expansion[..., None],
            np.full((1, 1, 1), gain),
        )
        chol, held = state.chol @ expansion, self._population.held_omega[:, None]
        if held.any():
            chol *= np.where(held, held / np.linalg.norm(chol, axis=1, keepdims=True), 1)
        return State(
            state.coef + self._moves @ step[:count],
            chol,
            state.mean + shift,
            Chains(*chains),
            centre,
            state.statistics,
        )


def _magnitude(matrix: Array) -> Array:
    """A symmetric matrix with its eigenvalues made positive."""
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.abs(eigenvalues) @ eigenvectors.T
