"""Measure the lengths and ridges of the parameters from the data."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from pmnlme.curves.params import Param
from pmnlme.model.differences import curve_jacobian
from pmnlme.model.evaluator import Density
from pmnlme.model.starts import sample_subjects
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array

_WIDTH = 1.5  # residual standard deviations by which one width moves the curve
# A parameter lies on a ridge if the others can mimic all but this share of its effect on the
# curve. Below the second share, what is left is rounding, and it is not identifiable.
_RIDGE, _ROUNDING = 0.1, 1e-9


def measure_scales(params: Mapping[str, Param], density: Density, at: Array) -> Scales:
    """Lengthen a move from `at` until it shifts the curve by more than the residual."""
    sample, per_subject = (density.take(sample_subjects(density.rows)), density.rows.counts.mean())
    free = np.array([param.transform == "identity" for param in params.values()])
    ladder = 4.0 ** (np.arange(-8, 7) if free.any() else np.arange(-6, 1))
    # A transformed parameter has no unit, so its ladder ends at 1.
    scale = np.where(free, np.where(at == 0, 1.0, np.abs(at)), 1 / ladder[-1])
    length, pending = np.where(free, scale, 1.0), np.arange(len(at))
    for _ in range(4):
        moves = (np.diag(scale)[:, pending, None] * ladder).reshape(len(at), -1)
        points = at[:, None] + np.hstack([moves, -moves, np.zeros((len(at), 1))])
        values = sample(np.repeat(points[:, None], len(sample.rows.counts), axis=1))
        rung, too_short, too_long = _crossing(values, len(pending), _WIDTH**2 * per_subject)
        too_short &= free[pending]
        length[pending] = np.where(too_short, length[pending], scale[pending] * ladder[0] * rung)
        # A start says nothing of the units if it is zero or far off, so the ladder moves on.
        scale[pending] *= np.where(too_long, 4.0**2 * ladder[0] / ladder[-1], 4.0**12)
        if not len(pending := pending[too_short | too_long]):
            break
    width = np.where(free, length, np.minimum(1.0, 4 * length))
    return Scales(length / (_WIDTH * np.sqrt(per_subject)), width, np.diag(1 / width))


def with_ridges(scales: Scales, curve: Callable[[Array], Array], at: Array) -> Scales:
    """The scales, knowing the straight ridges of a pooled curve whose parameters are `at`."""
    size, root = len(at), scales.root.copy()
    jacobian = curve_jacobian(curve, at[:, None], 1e-3 * scales.unit[:size])[0]
    norm, kept = np.linalg.norm(jacobian, axis=0), list[int]()
    for j in np.flatnonzero(norm).tolist():
        mimic = np.linalg.lstsq(jacobian[:, kept] / norm[kept], jacobian[:, j])[0] / norm[kept]
        left = jacobian[:, j] - jacobian[:, kept] @ mimic
        share = np.linalg.norm(left) / norm[j]
        if share < _ROUNDING:
            continue
        if share < _RIDGE:
            move = np.eye(size)[j]
            move[kept] = -mimic
            length = scales.width[j] / share
            here, there = curve(np.column_stack([at, at + length * move])).T
            if np.linalg.norm(there - here - length * left) < 0.5 * scales.width[j] * norm[j]:
                root[:, j] = root[:, kept] @ mimic
                root[j, j] = 1 / length
        kept.append(j)
    return replace(scales, root=root)


def find_jumps(density: Density, at: Array, scales: Scales) -> Array:
    """The parameters in which some subject's likelihood jumps, or all but, near `at`.

    A first grid finds the step that is least like its neighbours. On a finer grid there, the steps
    of a smooth likelihood are all alike. A fall to zero, as where a lag passes a sample under
    proportional error, is no jump: no chain comes near it.
    """
    sample, size = density.take(sample_subjects(density.rows)[:12]), len(at)
    count, grid = len(sample.rows.counts), np.linspace(0, 1, 14)
    low, span = np.tile(-0.503 * scales.width, (count, 1)), scales.width
    possible = np.ones((count, size), dtype=bool)
    for _ in range(2):
        moves = (low[..., None] + span[:, None] * grid) * np.eye(size)[:, None, :, None]
        values = sample(at[:, None, None] + moves.reshape(size, count, -1)).reshape(count, size, -1)
        possible &= values.min(axis=2) > values.max(axis=2) - 1e6
        odd = np.abs(np.nan_to_num(np.diff(values, 3), nan=0, posinf=0, neginf=0))
        low, span = low + span * (odd.argmax(axis=2) + 0.5) / 13, span * 2 / 13
    steps = np.abs(np.nan_to_num(np.diff(values), nan=0, posinf=0, neginf=0))
    usual = np.maximum(np.median(steps, axis=2), steps[..., [0, -1]].max(axis=2))
    sudden = steps.max(axis=2) > 0.02 + 10 * usual
    return np.flatnonzero(sudden.any(axis=0) & possible.all(axis=0))


def _crossing(values: Array, count: int, wanted: float) -> tuple[Array, Array, Array]:
    """Where on each ladder a move costs `wanted`, as a multiple of its first rung.

    `values` are the subjects' log-likelihoods up the ladders, down them, and at the start. Also
    returns which ladders are too short and which too long to tell.
    """
    with np.errstate(invalid="ignore"):
        up, down = np.split(values[:, :-1] - values[:, -1:], 2, axis=1)
        # The sum leaves out the slope, which the start's own misfit gives.
        both = np.nan_to_num([np.abs(up + down), np.abs(up) + np.abs(down)], nan=np.inf)
    both = both.clip(max=16 * wanted).mean(axis=1).reshape(2, count, -1)
    # A start that sits on a jump pays for it at every rung, which says nothing of the scale.
    first, second, last = both[1, :, 0], both[1, :, 1], both[1, :, -1]
    on_jump = (np.abs(second - first) < 0.1 * first) & (last > 1.2 * first)
    cost, change = np.abs(both - both[..., :1] * on_jump[:, None])
    # A bounded curve may never move that far; it then counts a share of what it can.
    highest = change.max(axis=1)
    unfelt = highest < 1e-9
    progress = np.maximum(cost / wanted, 2 * change / (highest[:, None] + 1e-300))
    rung = np.argmax(progress >= 1, axis=1)
    found = 4.0**rung / np.sqrt(progress[np.arange(count), rung].clip(1, 16))
    rising = (cost.max(axis=1) < wanted) & (change[:, -1] > 2 * change[:, :-1].max(axis=1))
    return (
        np.where(unfelt, 4.0 ** (cost.shape[1] - 1), found),
        rising | unfelt,
        (rung == 0) & ~unfelt,
    )
