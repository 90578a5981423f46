"""The updates of the population parameters."""

from typing import Protocol

import numpy as np

from pmnlme.model.differences import differences
from pmnlme.population.population_model import PopulationModel, raise_variances
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array
from pmnlme.saem.simulation import Chains


class Prior(Protocol):
    """The prior's share of the update, which is all that sets MAP apart from maximum likelihood."""

    scatter: Array  # added to the sum of squares of the random effects
    freedom: float  # added to their number
    effects: Array  # the candidates' part of the mean: (run, subject, effect)

    def update(self, residual: Array, precision: Array) -> bool:
        """Refit `effects`, given what the mean leaves over; say whether they are settled."""


class LinearUpdate:
    """Closed forms for the parameters with a random effect: least squares, then Omega."""

    def __init__(self, population: PopulationModel, scales: Scales) -> None:
        random = population.random
        self._moves = population.effect_directions(scales)[0]
        self._back, self._floor = np.linalg.inv(self._moves), 1e-8 * scales.unit[random] ** 2
        self.which = np.flatnonzero(np.isin(population.owner, random))
        self.owner = np.searchsorted(random, population.owner[self.which])
        self._design = population.design[:, self.which]
        self._gram = self._design.T @ self._design
        self._held = population.held_omega[random]
        self._pattern = population.pattern[np.ix_(random, random)]

    def coefficient_step(self, residual: Array, precision: Array) -> Array:
        """The generalised least squares fit of `residual` (run, subject, effect)."""
        owner = self.owner
        score = (self._design.T @ residual @ precision)[:, np.arange(len(owner)), owner]
        information = self._gram * precision[:, owner[:, None], owner]
        return np.linalg.solve(information, score[..., None])[..., 0]

    def omega(self, chains: Chains, mean: Array, prior: Prior | None, least: Array) -> Array:
        """The covariance of the random effects, with no variance under that of `least`."""
        first = chains.first
        eta = first - mean
        scatter = chains.second.sum(axis=1) - first.mT @ first + eta.mT @ eta
        if prior is None:
            omega = scatter * self._pattern / eta.shape[1]
        else:
            omega = (scatter * self._pattern + prior.scatter) / (eta.shape[1] + prior.freedom)
        if self._held.any():
            scale = np.where(
                self._held, self._held / np.sqrt(np.einsum("rjj->rj", omega) + 1e-300), 1
            )
            omega *= scale[:, :, None] * scale[:, None]
        lowest = np.einsum("rjk,jk->rj", self._back @ least, self._back) + self._floor
        return raise_variances(omega, lowest, self._moves, self._back, 1e-4)


class NewtonUpdate:
    """Newton steps on the complete-data likelihood, for parameters with no random effect.

    These have no sufficient statistic. With gains that decrease as in the stochastic
    approximation, this is a Robbins-Monro scheme whose fixed point zeroes the marginal score.
    """

    _FRACTIONS = (1.0, 0.25, 0.05)

    def __init__(self, population: PopulationModel, scales: Scales, n_curve: int) -> None:
        self.which = np.flatnonzero(~np.isin(population.owner, population.random))
        self._params, self._owner = np.unique(population.owner[self.which], return_inverse=True)
        self._design, self._loading = (
            population.design[:, self.which],
            population.loading[self.which],
        )
        self._width = scales.width[population.owner[self.which]]
        self._annealed = (population.owner[self.which] >= n_curve) & (
            self.which < population.n_typical
        )
        self._axes = np.eye(len(population.names))[:, self._params]
        self._scales, self._steps = scales, scales.steps()
        self.error = self._width.copy()  # a rough standard error of each coefficient

    def step(self, chains: Chains, gain: float, fall: float) -> Array:
        """Move the chains and return the change in the coefficients (run, coefficient).

        The residual's parameters drop by at most `fall`, which anneals them.
        """
        gradient, hessian = differences(
            chains.density, chains.phi, chains.loglik, self._axes, self._steps[self._params]
        )
        design, owner, width = self._design, self._owner, self._width
        score = (chains.narrow(gradient)[..., owner] * design).sum(axis=1) * width
        local = chains.narrow(hessian)
        information = -np.stack(
            [design[:, p] @ (local[..., owner[p], owner] * design) for p in range(len(owner))],
            axis=1,
        )
        curvature = np.zeros(len(self._steps))
        curvature[self._params] = np.einsum("rnjj->j", local) / (len(local) * len(design))
        self._steps = self._scales.steps(curvature)
        eigenvalues, axes = np.linalg.eigh(information * width[:, None] * width)
        inverse = axes / (np.abs(eigenvalues)[:, None] + 1) @ axes.mT
        self.error = np.sqrt(np.einsum("rpp->rp", inverse)) * width
        step = (inverse @ score[..., None])[..., 0]
        step = np.where(self._annealed, step.clip(-fall, 1), step)
        step *= gain * width / np.abs(step).max(axis=1, keepdims=True).clip(min=1)

        taken = np.zeros_like(step)
        pending = np.ones(len(step), dtype=bool)
        for fraction in self._FRACTIONS:
            trial = chains.phi + chains.widen(design @ (fraction * step[..., None] * self._loading))
            loglik = chains.density(trial)
            change = np.where(loglik == chains.loglik, 0, loglik - chains.loglik)
            better = pending & (chains.narrow(change.sum(axis=0)) > -0.01)
            columns = np.repeat(better, chains.count)
            chains.phi = np.where(columns, trial, chains.phi)
            chains.loglik = np.where(columns, loglik, chains.loglik)
            taken[better] = fraction * step[better]
            pending &= ~better
            if not pending.any():
                break
        return taken
