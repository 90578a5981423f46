"""Look past the user's start for a better place to begin, and for mirror images of the curve."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from pmnlme.data.cells import Array
from pmnlme.model.model import Model
from pmnlme.model.scales import Scales
from pmnlme.model.starts import Pooled
from pmnlme.model.stencil import curve_jacobian

_REACH = np.log(30)  # of the scatter around a start
_HOPELESS = 1.0  # the log-likelihood for each observation by which a start may trail the best
_STAGES = ((40, 4), (16, 8), (8, 30))  # how many least-squares fits go on, and for how many rounds

type Mirror = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Starts:
    """Where SAEM begins: `points` (start, param), on the working scale.

    `twins` are none or two values of the curve's parameters that give one and the same curve,
    with two rates changing places. The side that the `preferred` start is on wins a near tie
    between such solutions, and with `keep_order` any contest.
    """

    model: Model
    points: Array
    preferred: Array
    twins: tuple[Array, ...] = ()
    keep_order: bool = False

    @cached_property
    def pooled(self) -> Pooled:
        """One curve for a sample of the subjects."""
        return Pooled(self.model.graphs, self.model.observation, self.model.rows)

    def mirror(self, scales: Scales) -> Mirror | None:
        """The map from working values (..., param) to the others that give the same curve.

        The template may declare it. Between twins A and B it is ``B + J_B^+ J_A (phi - A)``, which
        is exact, and its own inverse, where rates on the log scale change places.
        """
        if self.model.template.mirror is not None:
            return self.model.template.mirrored
        if not self.twins:
            return None
        one, other = self.twins
        size, jacobian = len(one), _jacobian(self.pooled, np.array(self.twins), scales)
        turn = np.linalg.lstsq(jacobian[1], jacobian[0], rcond=1e-7)[0]
        turn *= scales.width[:size, None] / scales.width[:size]
        return lambda phi: np.concatenate(
            [other + (phi[..., :size] - one) @ turn.T, phi[..., size:]], axis=-1
        )


def _jacobian(pooled: Pooled, points: Array, scales: Scales) -> Array:
    """The pooled curve's derivatives (point, row, param), in units of `Scales.width`."""
    size = points.shape[1]
    return curve_jacobian(pooled.curve, points.T, 1e-3 * scales.unit[:size]) * scales.width[:size]


def _crosses_fold(pooled: Pooled, one: Array, other: Array, scales: Scales) -> bool:
    """Whether two rates meet on the way, where the curve's Jacobian changes its orientation."""
    jacobian = _jacobian(pooled, np.linspace(one, other, 40), scales)
    jacobian /= np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-300
    overlap = jacobian[:-1].mT @ jacobian[1:] + 1e-12 * np.eye(len(one))
    return bool((np.linalg.det(overlap) < 0).sum() % 2)


def explore(model: Model, rng: np.random.Generator) -> Starts:
    """The user's values unless hopeless, and the self-starter's or else the best pooled fit."""
    starts = Starts(model, model.starts, model.starts[0])
    if model.template.starter is not None and len(model.starts) == 1:
        return starts
    pooled, points, twins = starts.pooled, model.starts, tuple[Array, ...]()
    free = np.flatnonzero([param.estimate for param in model.template.params.values()])
    if model.template.starter is None and len(free):
        search = _PooledSearch(model, pooled, free)
        best, twin = search.solutions(rng)
        twins = () if twin is None else (best, twin)
        if search.distance(best) > 0.5:
            points = np.vstack([points, pooled.complete(best[:, None]).T])
    loglik = pooled.loglik(points.T)
    hopeful = loglik >= loglik.max() - _HOPELESS * len(pooled.rows.time)
    return Starts(model, points[hopeful], model.starts[0], twins)


class _PooledSearch:
    """A global least-squares fit of one curve to the pooled data. Points are rows."""

    def __init__(self, model: Model, pooled: Pooled, free: Array) -> None:
        params = model.template.params
        self._pooled, self._free, self._start = pooled, free, model.starts[0, : len(params)]
        self._scales = scales = Scales.measure(model.params, pooled.density, model.starts[0])
        self._width = scales.width[free]
        self._noticed = scales.unit[free] * np.sqrt(pooled.rows.counts.mean())
        self._plain = np.array([param.transform == "identity" for param in params.values()])[free]

    def distance(self, point: Array) -> float:
        """The largest move from the start, in widths."""
        return float(np.abs((point - self._start)[self._free] / self._width).max())

    def solutions(self, rng: np.random.Generator) -> tuple[Array, Array | None]:
        """Of the values that give the best curve, the nearest to the start and any twin of it."""
        start, scanned = self._start[self._free], self._scan()
        scattered = self._scatter(rng, 160)
        cost = np.nan_to_num((self._errors(scattered) ** 2).sum(axis=1), nan=np.inf)
        # A period found by the scan still needs its phase, so the rest is tried at other values.
        around = np.repeat(scanned, 4, axis=0)
        around += (around == start) * self._noticed * rng.normal(0, 2, around.shape)
        points = np.vstack([start, scanned, around, scattered[np.argsort(cost)]])
        for count, rounds in _STAGES:
            points, cost = self._least_squares(points[:count], rounds)
            points = points[self._distinct(points, cost)]
        errors = self._errors(points)
        tolerance = (errors[0] ** 2).mean() / 2
        same = ((errors - errors[0]) ** 2).sum(axis=1) <= tolerance
        found = np.tile(self._start, (same.sum(), 1))
        found[:, self._free] = points[same]
        found = np.array(sorted(found, key=self.distance))
        if len(found) > 1:
            # A faster rhythm that agrees only at the sampling times is an alias, not a twin.
            curves = self._pooled.between_samples(found.T)
            found = found[((curves - curves[:, :1]) ** 2).sum(axis=0) <= 4 * tolerance]
        swapped = (x for x in found[1:] if _crosses_fold(self._pooled, found[0], x, self._scales))
        return found[0], next(swapped, None)

    def _errors(self, points: Array) -> Array:
        full = np.repeat(self._start[:, None], len(points), axis=1)
        full[self._free] = points.T
        return (self._pooled.curve(full).T - self._pooled.rows.response).clip(-1e100, 1e100)

    def _linearise(self, points: Array) -> tuple[Array, Array, Array, Array]:
        """The sums of squares, and the singular values, errors and moves of Gauss-Newton steps."""
        count, size = points.shape
        step = 1e-5 * self._noticed
        nudged = points[:, None] + np.vstack([np.zeros(size), np.diag(step)])
        around = self._errors(nudged.reshape(-1, size)).reshape(count, size + 1, -1)
        usable = np.isfinite(around).all(axis=(1, 2))
        around[~usable] = 0
        around[:, 1:] -= around[:, :1]
        norm = np.sqrt(np.einsum("kjn,kjn->kj", around, around)) + 1e-150
        # A parameter that the curve barely feels must not be sent far by rounding.
        scale = np.maximum(norm[:, 1:], 1e-3 * norm[:, 1:].max(axis=1, keepdims=True))
        columns = np.concatenate([around[:, 1:] / scale[..., None], around[:, :1]], axis=1)
        triangle = np.linalg.qr(columns.mT, mode="r")
        left, singular, right = np.linalg.svd(triangle[:, :size, :size], full_matrices=False)
        error = (triangle[:, None, :size, size] @ left)[:, 0] * (singular > 1e-8)
        moves = right * (step / scale)[:, None]
        return np.where(usable, norm[:, 0] ** 2, np.inf), singular, error, moves

    def _scan(self) -> Array:
        """The best few points on a line through the start along each parameter.

        Each is judged with the other parameters refitted to first order. For a period that is
        the periodogram, and for a change point the profile of the sum of squares.
        """
        start, lines = self._start[self._free], []
        reach = np.where(self._plain, np.maximum(np.abs(start), 3 * self._noticed), np.log(3))
        for j, spacing in enumerate(self._noticed / 2):
            count = int(np.clip(reach[j] / spacing, 2, 60))
            along = np.arange(-count, count + 1) * min(spacing, reach[j] / 2)
            lines.append(start + np.outer(along, np.eye(len(start))[j]))
        points = np.vstack(lines)
        cost, singular, error, _ = self._linearise(points)
        profile = cost - (error**2 * (singular > 1e-3)).sum(axis=1)
        padded = np.pad(profile, 1, constant_values=np.inf)
        dips = np.flatnonzero((profile <= padded[:-2]) & (profile < padded[2:]))
        return points[dips[np.argsort(profile[dips])[:3]]]

    def _scatter(self, rng: np.random.Generator, count: int) -> Array:
        """Random points, most within a factor of 30, which keeps each sign and unit."""
        start = self._start[self._free]
        moves = rng.uniform(-_REACH, _REACH, (count, len(start)))
        by_factor = self._plain & (start != 0) & (rng.random(moves.shape) < 0.7)
        return np.where(
            by_factor, start * np.exp(moves), start + moves * np.where(self._plain, self._width, 1)
        )

    def _distinct(self, points: Array, cost: Array) -> list[int]:
        """The points from best to worst, without those that repeat a better one."""
        apart = np.abs((points[:, None] - points) / self._width).max(axis=2) > 0.1
        kept: list[int] = []
        for index in np.argsort(cost, kind="stable"):
            if apart[index, kept].all():
                kept.append(index)
        return kept

    def _least_squares(self, points: Array, rounds: int) -> tuple[Array, Array]:
        """Levenberg-Marquardt from every point at once."""
        points, rows = points.copy(), len(self._pooled.rows.time)
        cost, singular, error, moves = self._linearise(points)
        damping, radius = np.full(len(points), 0.01), np.full(len(points), 1.0)
        for _ in range(rounds):
            at = np.flatnonzero(((error**2).sum(axis=1) > 0.01 * cost / rows) & (damping < 1e3))
            if not len(at):
                break
            kept = singular[at] / (singular[at] ** 2 + damping[at, None])
            step = ((error[at] * kept)[:, None] @ moves[at])[:, 0]
            # Only a curve that has proved linear may take long steps, and none on the log scale.
            length = np.abs(step / self._width / np.where(self._plain, radius[at, None], 1)).max(
                axis=1
            )
            step, kept = step / length[:, None].clip(min=1), kept / length[:, None].clip(min=1)
            promised = (error[at] ** 2 * (1 - (1 - kept * singular[at]) ** 2)).sum(axis=1)
            trial = self._linearise(points[at] - step)
            better = trial[0] < cost[at]
            exact = np.abs(cost[at] - trial[0] - promised) < 1e-3 * promised
            radius[at] = np.where(exact, radius[at] * np.where(length > 1, 300, 1), 1)
            damping[at] *= np.where(better, np.where(exact, 1e-3, 0.25), 8)
            damping[at[~better]] = np.maximum(damping[at], singular[at, -1] ** 2)[~better]
            points[at[better]] -= step[better]
            for old, new in zip((cost, singular, error, moves), trial, strict=True):
                old[at[better]] = new[better]
        return points, cost
