"""Derivatives of the subjects' log-likelihoods by central differences.

Differences need no second compiled graph, and work alike for closed forms, ODEs and any
observation model.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from pmnlme.data.cells import Array
from pmnlme.model.compiled import Density
from pmnlme.model.params import Param
from pmnlme.model.starts import sample_subjects


def differences(
    density: Callable[[Array], Array], phi: Array, value: Array, which: Array, steps: Array
) -> tuple[Array, Array]:
    """The gradient (p, subject, column) and Hessian (p, p, ...) in the parameters `which`.

    `value` is the density at `phi`. Where a neighbour is impossible, both are zero.
    """
    count, (size, subjects, columns) = len(which), phi.shape
    row, column = np.tril_indices(count, -1)
    axes = np.eye(size)[which] * steps[which, None]
    moves = np.vstack([axes, axes[row] + axes[column]])
    moves = np.vstack([moves, -moves]).T
    if phi.size * moves.shape[1] < 100_000:
        moved = (phi[:, :, None, :] + moves[:, None, :, None]).reshape(size, subjects, -1)
        around = density(moved).reshape(subjects, -1, columns).swapaxes(0, 1)
    else:
        around = np.array([density(phi + move[:, None, None]) for move in moves.T])
    usable = np.isfinite(around).all(axis=0) & np.isfinite(value)
    with np.errstate(invalid="ignore"):
        up, down = np.split(np.where(usable, around - value, 0.0), 2)
    bend, step = up + down, steps[which, None, None]
    hessian = np.empty((count, count, subjects, columns))
    hessian[np.diag_indices(count)] = bend[:count] / step**2
    mixed = (bend[count:] - bend[row] - bend[column]) / (2 * step[row] * step[column])
    hessian[row, column] = hessian[column, row] = mixed
    return (up[:count] - down[:count]) / (2 * step), hessian


@dataclass(frozen=True)
class Scales:
    """Lengths on each parameter's working scale, measured from the data so that units cancel.

    `unit` is a move that one subject's data just notice. `width` is a generous guess at the
    spread between subjects, and the longest move that an update may make.
    """

    unit: Array
    width: Array

    @classmethod
    def measure(cls, params: Mapping[str, Param], density: Density, at: Array) -> Self:
        """Lengthen a move from `at` until it costs about one unit of log-likelihood."""
        subjects = sample_subjects(density.rows)
        free = np.array([param.transform == "identity" for param in params.values()])
        base = np.where(free & (at != 0), np.abs(at), 1.0)
        ladder = 4.0 ** (np.arange(-12, 9) if free.any() else np.arange(-6, 1))
        sample, unit, scale = density.take(subjects), base.copy(), base.copy()
        pending = np.arange(len(at))
        for _ in range(4):
            moves = (np.diag(scale)[:, pending, None] * ladder).reshape(len(at), -1)
            points = at[:, None] + np.hstack([moves, -moves, np.zeros((len(at), 1))])
            values = sample(np.repeat(points[:, None], len(subjects), axis=1))
            with np.errstate(invalid="ignore"):
                up, down = np.split(values[:, :-1] - values[:, -1:], 2, axis=1)
                cost = np.nan_to_num(np.abs(up + down), nan=16, posinf=16).mean(axis=0)
            cost = cost.reshape(len(pending), -1)
            rung, felt = np.argmax(cost > 0.5, axis=1), (cost > 0.5).any(axis=1)
            reached = cost[np.arange(len(pending)), rung].clip(0.5, 16)
            unit[pending[felt]] = (scale[pending] * ladder[rung] / np.sqrt(reached))[felt]
            # A start says nothing of the units if it is zero or far off, so the ladder moves on.
            scale[pending] *= np.where(felt, 4.0**-19, 4.0**20)
            if not len(pending := pending[(rung == 0) & free[pending]]):
                break
        width = 1.5 * unit * np.sqrt(density.rows.counts.mean())
        return cls(
            np.where(free, unit, unit.clip(max=1)),
            np.where(free, width.clip(max=np.maximum(base, unit)), 1.0),
        )

    def steps(self, curvature: Array | None = None) -> Array:
        """Steps for `differences`, given the typical second derivative where it is known."""
        if curvature is None:
            return 0.01 * self.unit
        return 0.01 / np.sqrt(np.abs(curvature) + 1 / self.width**2)
