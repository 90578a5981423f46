"""The user's priors as a term of the objective, which makes its maximum a MAP."""

from dataclasses import dataclass

import numpy as np

from pmnlme.model.differences import differences
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.priors import Priors
from pmnlme.runtime.arrays import Array

_OUTSIDE = 1e7  # the charge for straying one width beyond a prior's support


@dataclass(frozen=True)
class Bounds:
    """Linear limits on a step in theta: ``normals @ step <= slack``."""

    normals: Array
    slack: Array

    def nearest(self, step: Array, information: Array) -> Array:
        """The step within the limits that is closest in this metric, found through its dual."""
        if (self.normals @ step <= self.slack).all():
            return step
        from scipy.optimize import nnls

        whiten = np.linalg.inv(np.linalg.cholesky(information))
        normals = self.normals @ whiten.T
        length = np.linalg.norm(normals, axis=1) + 1e-300
        normals, excess = normals / length[:, None], (self.normals @ step - self.slack) / length
        gram = np.linalg.cholesky(normals @ normals.T + 1e-10 * np.eye(len(normals)))
        return step - nnls(gram.T, np.linalg.solve(gram, excess))[0] @ normals @ whiten


class LogPrior:
    """The sum of the priors' log-densities on their natural scales, with no Jacobian."""

    def __init__(self, priors: Priors, population: PopulationModel, width: Array) -> None:
        self._population, self._lkj = population, priors.lkj or 1.0
        labels = population.labels
        # A level that a search adds takes the prior that the user gave every omega.
        levels = [x.label for x in population.quantities if x.level and x.kind == "omega"]
        given = {label: priors.omega for label in levels if priors.omega} | dict(priors.given)
        self.at = np.array([at for at, label in enumerate(labels) if label in given], dtype=int)
        self._priors = [given[labels[at]] for at in self.at]
        self.active = bool(self._priors) or (self._lkj != 1 and len(population.where("corr")) > 0)
        if not self.active:
            return
        self._steps = 1e-5 * width[population.acts_on]
        widths = width[[each.params[0] for each in population.quantities]]
        widths[: len(population.owner)] *= np.diag(population.to_user)
        self._width = widths[self.at]
        limits = np.array([prior.support for prior in self._priors]).reshape(-1, 2)
        for row, at in enumerate(self.at):
            if at < population.n_typical:
                param = population.params[labels[at]]
                limits[row] = param.working(limits[row].clip(*param.range))
        margin = 1e-7 * np.minimum(self._width, np.ptp(limits, axis=1))
        self._low, self._high = limits[:, 0] + margin, limits[:, 1] - margin

    def _each(self, working: Array) -> Array:
        """The log-densities of working values (point, prior)."""
        full = np.zeros((len(working), self._population.size))
        full[:, self.at] = working
        natural = self._population.natural_values(full)[:, self.at]
        return np.array(
            [prior.logp(x.copy()) for prior, x in zip(self._priors, natural.T, strict=True)]
        ).T.reshape(working.shape)

    def _correlations(self, theta: Array) -> Array:
        """The LKJ term, ``(eta - 1) log det R``, for each row of `theta`."""
        if self._lkj == 1:
            return np.zeros(len(theta))
        total = np.zeros(len(theta))
        for term, entries in self._population.parts(theta):
            chol = term.unpack(entries)[:, term.random]
            total += np.log(np.einsum("kjj->kj", chol) ** 2 / (chol**2).sum(axis=2)).sum(axis=1)
        return (self._lkj - 1) * total

    def __call__(self, theta: Array) -> float:
        """The value at `theta`."""
        if not self.active:
            return 0.0
        working = self._population.working_values(theta)[self.at]
        inside = working.clip(self._low, self._high)
        stray = (np.abs(working - inside) / self._width - 1e-4).clip(min=0).sum()
        return float(
            self._each(inside[None]).sum() + self._correlations(theta[None])[0] - _OUTSIDE * stray
        )

    def expand(self, theta: Array) -> tuple[Array, Array, Bounds]:
        """The gradient, the Hessian and the priors' supports, near `theta`."""
        values, steps = self._population.working_values, self._steps
        working = values(theta)[self.at]
        inside = working.clip(self._low, self._high)
        room = np.minimum(inside - self._low, self._high - inside)
        step = np.minimum(1e-4 * self._width, (room / 3).clip(min=1e-6 * self._width))
        inside = inside.clip(self._low + step, self._high - step)
        down, middle, up = self._each(inside + np.array([[-1], [0], [1]]) * step)
        slope, second = (up - down) / (2 * step), (up + down - 2 * middle) / step**2

        def quadratic(points: Array) -> Array:
            change = values(points[:, 0].T)[:, self.at] - working
            return (change @ slope + change**2 @ second / 2 + self._correlations(points[:, 0].T))[
                None
            ]

        here = theta[:, None, None]
        gradient, hessian = differences(quadratic, here, quadratic(here), np.eye(len(theta)), steps)
        normals = self._population.jacobian(theta)[self.at]
        slack = np.concatenate([self._high - working, working - self._low])
        # The sign of a Cholesky entry is free, so zero is no barrier to a standard deviation,
        # unless its prior has a corner there, as an exponential has.
        zero = (self.at >= len(self._population.owner)) & (self._low < 1e-6 * self._width)
        zero &= (slope - second * inside) * self._width > -0.01
        real = np.isfinite(slack) & np.concatenate([np.ones(len(zero), dtype=bool), ~zero])
        return (
            gradient[:, 0, 0],
            hessian[..., 0, 0],
            Bounds(np.vstack([normals, -normals])[real], slack[real]),
        )
