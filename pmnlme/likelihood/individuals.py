"""What each subject's own data say about its parameters."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pmnlme.data.cells import Array
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.model.stencil import differences
from pmnlme.model.structure import Structure


@dataclass(frozen=True)
class Individuals:
    """Conditional distributions. The first axis is the subject, and the second the parameter."""

    expected: Array  # the population's mean for this subject's covariates, on the working scale
    mode: Array  # on the working scale
    centre: Array  # the conditional mean on the working scale
    factor: Array  # (subject, param, effect): a square root of the conditional covariance
    mean: Array  # on the natural scale
    sd: Array  # on the natural scale
    pull: Array  # (subject, param, param): how much of a change in `expected` its data undo

    @classmethod
    def at(cls, structure: Structure, found: Integrals, steps: Array, weight: Array) -> Self:
        """From evaluated integrals; `weight` is as in `Surrogate`."""
        centre, factor = found.mean + found.centre @ found.chol.T, found.chol @ found.factor
        peak, (mean, sd) = found.centre.copy(), found.moments
        mode = (
            found.mean + _modes(found, structure.random, steps.copy(), peak) @ found.chol.T
            if found.dimension
            else centre
        )
        return cls(found.mean, mode, centre, factor, mean, sd, found.chol @ found.chol.T @ weight)


def _modes(found: Integrals, random: Array, steps: Array, z: Array) -> Array:
    """Newton's method from the conditional means, for all subjects at once."""
    chol, fractions = found.chol, np.array([0, 1, 0.4, 0.1])
    spread = np.median(np.linalg.norm(chol @ found.factor, axis=2), axis=0)
    steps[random] = np.maximum(0.02 * spread, 1e-3 * steps)[random]

    def phi(z: Array) -> Array:
        return (found.mean[..., None] + chol @ z).swapaxes(0, 1)

    value = found.density(phi(z[..., None]))
    for _ in range(20):
        gradient, hessian = differences(found.density, phi(z[..., None]), value, random, steps)
        slope = gradient[..., 0].T @ chol[random] - z
        bend = np.eye(len(random)) - chol[random].T @ hessian[..., 0].T @ chol[random]
        strength, axes = np.linalg.eigh(bend)
        step = axes / np.abs(strength).clip(min=0.3)[:, None] @ axes.mT @ slope[..., None]
        trials = z[..., None] + step * fractions
        values = found.density(phi(trials))
        height = values - (trials**2).sum(axis=1) / 2
        best = np.arange(len(z)), height.argmax(axis=1)
        z, value = trials[best[0], :, best[1]], values[best][:, None]
        if (height[best] - height[:, 0]).max() < 1e-3:
            break
    return z
