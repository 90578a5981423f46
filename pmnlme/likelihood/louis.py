"""Each subject's score and Hessian from the moments of complete-data derivatives (Louis 1982).

The derivatives are taken in the subject's mean and in the free entries of the Cholesky factor.
A well-informed random effect is held fixed as phi, which needs no derivative of the curve. Any
other parameter is held fixed as z, where ``phi = mean + chol z``, which stays regular at a zero
variance and takes differences of the curve.
"""

import copy
from typing import Self

import numpy as np

from pmnlme.population.approximation import of
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array


class Louis:
    """The constant parts of the identity at one Cholesky factor, or at one for each subject."""

    def __init__(
        self,
        chol: Array,
        random: Array,
        entries: tuple[Array, ...],
        pattern: Array,
        centred: Array,
        scales: Scales,
    ) -> None:
        """`random` are the parameters of z, and `pattern` marks those that are correlated."""
        size, (rows, columns) = chol.shape[-2], entries
        # Local parameter a moves row[a] of phi by x[factor[a]], where x = (1, z).
        self._row = row = np.concatenate([np.arange(size), rows])
        self._factor = factor = np.concatenate([np.zeros(size, dtype=int), columns + 1])
        self.moving = np.setdiff1d(np.arange(size), random[centred])

        # The parameters that move carry the held ones along any ridge that they share.
        self.directions = np.eye(size)[:, self.moving]
        for at, param in enumerate(self.moving if scales.has_ridge else ()):
            apart = random[centred & ~pattern[param, random]]
            along = np.concatenate([apart, self.moving[: at + 1]])
            moves, width = scales.directions(along)
            self.directions[along, at] = moves[:, -1] * width[-1] / scales.width[param]
        read = np.linalg.solve(self.directions[self.moving], np.eye(size)[self.moving])

        pick = (np.eye(size) - self.directions @ read)[random] * centred[:, None]
        to_z = -np.linalg.solve(pick @ chol + np.diag(~centred), pick)
        to_phi = read @ (np.eye(size) + chol @ to_z)
        prior = (to_z.mT @ to_z)[..., row[:, None], row]
        padded = np.concatenate([np.zeros((*chol.shape[:-2], 1, size)), to_z], axis=-2)
        reach = to_phi[..., row]
        self._active = np.unique(factor[reach.reshape(-1, len(row)).any(axis=0)])
        spread = reach[..., None, :] * (self._active[:, None] == factor)
        spread = spread.reshape(*chol.shape[:-2], -1, len(row))
        self._parts = [to_z, to_phi, prior, padded[..., factor[:, None], row], spread]

    def take(self, subjects: Array) -> Self:
        """For some of the subjects."""
        other = copy.copy(self)
        other._parts = [of(each, subjects) for each in self._parts]
        return other

    def __call__(
        self, weight: Array, z: Array, gradient: Array, hessian: Array
    ) -> tuple[Array, Array]:
        """The score (subject, a) and Hessian (subject, a, a) of the marginal log-likelihood.

        `z` has axes (subject, effect, node); `gradient` and `hessian` are as `differences` gives
        them along `directions`.
        """
        row, factor, (subjects, _, nodes) = self._row, self._factor, z.shape
        to_z, to_phi, prior, mixed, spread = self._parts
        x = np.concatenate([np.ones((subjects, 1, nodes)), z], axis=1)
        psi = to_phi.mT @ gradient.swapaxes(0, 1) - to_z.mT @ z
        complete = np.concatenate(
            [psi, psi[:, row[len(psi[0]) :]] * x[:, factor[len(psi[0]) :]]], 1
        )
        weighted = x * weight[:, None]
        psi_x, x_x = psi @ weighted.mT, x @ weighted.mT
        score = psi_x[:, row, factor]

        complete -= score[..., None]
        total = (complete * weight[:, None]) @ complete.mT
        cross = psi_x[:, row[:, None], factor] * mixed
        total += cross + cross.mT - prior * x_x[:, factor[:, None], factor]
        total += mixed * mixed.mT

        count, active = len(self.moving), len(self._active)
        if count:
            pairs = (weighted[:, self._active, None] * x[:, None, self._active]).reshape(
                subjects, -1, nodes
            )
            second = hessian.reshape(count**2, subjects, nodes).swapaxes(0, 1) @ pairs.mT
            second = second.reshape(subjects, count, count, active, active).swapaxes(2, 3)
            total += spread.mT @ second.reshape(subjects, count * active, -1) @ spread
        return score + np.einsum("...aa->...a", mixed), total
