"""Derivatives of the subjects' log-likelihoods by central differences.

Differences need no second compiled graph, and work alike for closed forms, ODEs and any
observation model.
"""

from collections.abc import Callable

import numpy as np

from pmnlme.runtime.arrays import Array


def differences(
    density: Callable[[Array], Array], phi: Array, value: Array, directions: Array, steps: Array
) -> tuple[Array, Array]:
    """The gradient (p, subject, column) and Hessian (p, p, ...) along `directions` (param, p).

    `value` is the density at `phi`. Where a neighbour is impossible, both are zero. So
    they are beside a jump, which shows as a change on one side and none at all on the other.
    """
    count, (size, subjects, columns) = len(steps), phi.shape
    hessian = np.empty((count, count, subjects, columns))
    if not count:
        return np.empty((0, subjects, columns)), hessian
    row, column = np.nonzero(np.tri(count, k=-1))
    axes = directions.T * steps[:, None]
    moves = np.concatenate([axes, axes[row] + axes[column]])
    moves = np.concatenate([moves, -moves]).T
    if phi.size * moves.shape[1] < 100_000:
        moved = (phi[:, :, None, :] + moves[:, None, :, None]).reshape(size, subjects, -1)
        around = density(moved).reshape(subjects, -1, columns).swapaxes(0, 1)
    else:
        around = np.array([density(phi + move[:, None, None]) for move in moves.T])
    usable = np.isfinite(around).all(axis=0) & np.isfinite(value)
    with np.errstate(invalid="ignore"):
        rise = np.where(usable, around - value, 0.0)
    up, down = rise[: len(rise) // 2], rise[len(rise) // 2 :]
    second, step, each = up + down, steps[:, None, None], np.arange(count)
    hessian[each, each] = second[:count] / step**2
    mixed = (second[count:] - second[row] - second[column]) / (2 * step[row] * step[column])
    hessian[row, column] = hessian[column, row] = mixed
    gradient = (up[:count] - down[:count]) / (2 * step)
    if (jump := (up[:count] == 0) != (down[:count] == 0)).any():
        gradient[jump], hessian[jump[:, None] | jump] = 0, 0
    return gradient, hessian


def curve_jacobian(curve: Callable[[Array], Array], at: Array, steps: Array) -> Array:
    """The derivatives (point, row, param) of a pooled curve at the points `at` (param, point)."""
    moves = np.diag(steps)
    points = at[:, :, None] + np.hstack([moves, -moves])[:, None]
    values = curve(points.reshape(len(at), -1)).reshape(-1, at.shape[1], 2, len(at))
    slopes = (values[:, :, 0] - values[:, :, 1]).swapaxes(0, 1) / (2 * steps)
    return np.nan_to_num(slopes, posinf=0, neginf=0)
