"""The modes of each subject's conditional distribution, of which there may be several."""

from typing import NamedTuple

import numpy as np

from pmnlme.likelihood.quadrature import Integrals
from pmnlme.model.differences import differences
from pmnlme.model.evaluator import Density
from pmnlme.population.approximation import Nodes, of, square_root
from pmnlme.runtime.arrays import Array
from pmnlme.saem.exploration import Mirror

_FRACTIONS = np.array([1, 2.5, 0.3, 0.05])  # of a Newton step, all tried at once
_KEPT = 10.0  # a mode is integrated if its log mass is within this of the best one's
_MOST_MODES = 4
_PILOT, _SUSPECTS = 6, 2  # subjects taken evenly, and for each sign of a wrong mode
_PILOT_STARTS, _STARTS = 3, 8


class Peaks(NamedTuple):
    """Local maxima of ``log p(y | z) - z'z / 2``; `root` is a root of the Laplace covariance."""

    z: Array
    root: Array
    height: Array


def ascend(
    density: Density,
    mean: Array,
    chol: Array,
    subjects: Array,
    z: Array,
    root: Array,
    tolerance: float = 0.02,
) -> Peaks:
    """Newton's method from each row of `z`, where ``phi = mean[subject] + chol z``.

    Derivatives are taken along the columns of `root`, which follows the curvature, so narrow and
    tilted peaks are as easy as round ones. A start that falls far behind its subject's best stops.
    """
    z, root, (count, size) = z.copy(), root.copy(), z.shape
    height, best = np.full(count, np.nan), np.full(len(mean), -np.inf)
    at, going = np.arange(count), np.ones(count, dtype=bool)
    own = density.take(subjects)
    # The step along each axis is also tried alone, or a jump in one would block the others.
    trials = np.hstack([np.tile(_FRACTIONS, (size, 1)), np.eye(size)])

    def log_joint(u: Array) -> Array:
        points = z[at, :, None] + root[at] @ u.swapaxes(0, 1)
        phi = (mean[subjects[at], :, None] + of(chol, subjects[at]) @ points).swapaxes(0, 1)
        return own(phi) - np.einsum("njk,njk->nk", points, points) / 2

    height[:] = log_joint(np.zeros((size, count, 1)))[:, 0]
    for turn in range(25):
        origin = np.zeros((size, len(at), 1))
        gradient, hessian = differences(
            log_joint, origin, height[at, None], np.eye(size), np.full(size, 0.03)
        )
        curvature, axes = np.linalg.eigh(-hessian[..., 0].T)
        turned = root[at] @ axes
        # No direction is taken to be much flatter than the population's own spread.
        curvature = np.maximum(np.abs(curvature), 0.3 * (turned**2).sum(axis=1))
        slope = (gradient[..., 0].T[:, None] @ axes)[:, 0] / np.sqrt(curvature)
        root[at] = turned / np.sqrt(curvature)[:, None]
        step = (root[at] @ slope[..., None])[..., 0]
        steps = (
            slope[..., None]
            * trials
            * (3 / np.sqrt((step**2).sum(axis=1)).clip(min=3))[:, None, None]
        )
        values = log_joint(steps.swapaxes(0, 1))
        rise = np.nan_to_num(values.max(axis=1) - height[at], nan=0).clip(min=0)
        taken = steps[np.arange(len(at)), :, values.argmax(axis=1)] * (rise > 0)[:, None]
        z[at] += (root[at] @ taken[..., None])[..., 0]
        height[at] = np.maximum(height[at], values.max(axis=1))
        np.maximum.at(best, subjects[at], height[at])
        hopeless = (turn > 2) & (height[at] + 10 * rise < best[subjects[at]] - 2 * _KEPT)
        going[at] &= (rise > tolerance) & ~hopeless
        if not going.any():
            break
        if going.sum() < 0.6 * len(at):
            at = np.flatnonzero(going)
            own = density.take(subjects[at])
    return Peaks(z, root, height)


def distances(apart: Array, root: Array) -> Array:
    """The lengths of `apart` (..., effect) in the standard deviations of ``root root'``."""
    return np.linalg.norm(np.linalg.solve(root, apart[..., None])[..., 0], axis=-1)


def seek_modes(found: Integrals, mirror: Mirror | None) -> Nodes | None:
    """Nodes that cover every mode, if those of `found` do not.

    Every subject is tried at its mirror image. Random starts are tried for a few ordinary
    subjects and for those that lie farthest out or fit worst, and the farthest also from the
    opposite side. A find among the first extends the search to everyone, and a find among the
    others to the next in line.
    """
    count, size = len(found.mean), found.dimension
    if not size:
        return None
    rng = np.random.default_rng(int(found.shifts[0, 0] * 2**53))
    peak, everyone = found.heaviest[0], np.arange(count)
    squares = (peak**2).sum(axis=1)
    images = np.full(peak.shape, np.nan)
    if mirror is not None:
        images = np.matvec(np.linalg.pinv(found.chol), mirror(found.values(peak)) - found.mean)
    near = (images**2).sum(axis=1) < squares + 2 * _KEPT
    tries = np.flatnonzero(near), images[near]

    even = np.linspace(0, count - 1, min(count, _PILOT)).astype(int)
    ranked = np.argsort([-squares, found.loglik / found.density.rows.counts])
    tried, starts, suspects = np.union1d(even, ranked[:, :_SUSPECTS]), _PILOT_STARTS, _SUSPECTS
    while True:
        random = np.repeat(tried, starts), rng.normal(0, 1.3, (len(tried) * starts, size))
        opposite = ranked[0, :suspects], -1.2 * peak[ranked[0, :suspects]]
        nodes, changed = _gather(
            found, *map(np.concatenate, zip(tries, random, opposite, strict=True))
        )
        surprise = changed & ~near
        if starts == _STARTS and (
            len(tried) == count or not surprise[ranked[:, suspects // 2 : suspects]].any()
        ):
            break
        if not surprise.any():
            break
        # The modes found so far are kept as starts.
        tries = nodes.owner[changed[nodes.owner]], nodes.centre[changed[nodes.owner]]
        suspects, starts = 4 * suspects, _STARTS
        tried = everyone if surprise[even].any() else np.unique(ranked[:, :suspects])
    return nodes if changed.any() else None


def _gather(found: Integrals, subjects: Array, starts: Array) -> tuple[Nodes, Array]:
    """Climb from these starts and the present nodes; the new nodes, and whose they changed."""
    old, count = found.nodes, len(found.mean)
    present = np.flatnonzero(np.isin(old.owner, subjects))
    owner = np.concatenate([old.owner[present], subjects])
    z, root, height = ascend(
        found.density,
        found.mean,
        found.chol,
        owner,
        np.concatenate([old.centre[present], starts]),
        np.concatenate([old.factor[present], found.heaviest[1][subjects]]),
    )
    mass = height + np.linalg.slogdet(root)[1]
    order = np.lexsort((-height, owner))
    left, picks, top = order[np.isfinite(mass[order])], list[Array](), np.full(count, -np.inf)
    while len(left) and len(picks) < _MOST_MODES:
        tried, first, own = np.unique(owner[left], return_index=True, return_inverse=True)
        picks.append(left[first])
        top[tried] = np.maximum(top[tried], mass[picks[-1]])
        lead = picks[-1][own]
        apart = z[left] - z[lead]
        distinct = (distances(apart, root[lead]) > 2.5) & (distances(apart, root[left]) > 1.5)
        left = left[distinct & (mass[left] > top[owner[left]] - _KEPT)]
    if not picks:
        return old, np.zeros(count, dtype=bool)
    modes, best = np.concatenate(picks), picks[0]
    modes = modes[mass[modes] > top[owner[modes]] - _KEPT]

    known = np.full(count, -np.inf)
    np.maximum.at(known, owner[: len(present)], height[: len(present)])
    changed = np.bincount(owner[modes], minlength=count) > np.bincount(old.owner)
    changed[owner[best]] |= height[best] > known[owner[best]] + 1
    modes, stay = modes[changed[owner[modes]]], ~changed[old.owner]
    new = (
        owner[modes],
        z[modes],
        square_root(root[modes] @ root[modes].mT),
        mass[modes] - top[owner[modes]],
    )
    parts = [np.concatenate([before[stay], after]) for before, after in zip(old, new, strict=True)]
    return Nodes(*(each[np.argsort(parts[0], kind="stable")] for each in parts)), changed


def integrate(density: Density, mean: Array, chol: Array) -> Integrals:
    """The integrals of subjects about which nothing is known yet, over all their modes."""
    count, size = len(mean), chol.shape[-1]
    shifts, everyone = np.random.default_rng(0).random((1, size)).repeat(count, 0), np.arange(count)
    found = Integrals(
        density,
        shifts,
        mean,
        chol,
        Nodes.single(np.zeros((count, size)), np.tile(np.eye(size), (count, 1, 1))),
    )
    found.evaluate(everyone, np.zeros(count, dtype=int))
    # Each subject gets the same starts, so that its result does not depend on the others.
    starts = np.random.default_rng(0).normal(0, 1.3, (2 * _STARTS, size))
    found.nodes = _gather(found, np.repeat(everyone, len(starts)), np.tile(starts, (count, 1)))[0]
    found.evaluate(everyone, np.full(count, 2))
    return found
