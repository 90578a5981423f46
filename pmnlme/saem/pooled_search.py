"""A global least-squares fit of one curve to the pooled data, which gives SAEM its start."""

import numpy as np

from pmnlme.model.model import Model
from pmnlme.model.scales import measure_scales
from pmnlme.model.starts import Pooled
from pmnlme.runtime.arrays import Array

_REACH = np.log(30)  # of the scatter around a start
_STAGES = ((30, 4), (10, 6), (6, 30))  # how many least-squares fits go on, and for how many rounds
_MOST_SCANNED = 500  # points on one line
_MOST_EFFECTS = 4


def _measured(model: Model) -> Array:
    """Which of the curve's parameters act on an output that is no hazard."""
    return model.graphs.acts[[not x.model.integrated for x in model.observation.parts]].any(axis=0)


def searchable(model: Model) -> Array:
    """The typical values that least squares can find."""
    return np.flatnonzero(_measured(model) & [x.estimate for x in model.template.params.values()])


class PooledSearch:
    """Points are rows: the typical values that are estimated, then some effects.

    A random effect lets SAEM find the effects on its parameter. Those on a parameter with none,
    such as a common period or change point, are searched here.
    """

    def __init__(self, model: Model, pooled: Pooled) -> None:
        params, population = list(model.template.params.values()), model.population()
        owner, self._pooled = population.owner, pooled
        self._first = model.starts[0, : len(params)]
        self._target, self._weight = model.observation.target(pooled.rows)
        self._free = searchable(model)
        measured = np.flatnonzero(_measured(model))
        effects = np.flatnonzero(~np.isin(owner, population.random) & np.isin(owner, measured))
        effects = effects[effects >= population.n_typical][:_MOST_EFFECTS]
        # Each covariate runs from 0 to 1, so that its effect moves one end and leaves the other.
        columns = population.design[:, effects] - population.design[:, effects].min(axis=0)
        self._tilts = (columns / columns.max(axis=0))[..., None] * population.loading[
            effects, : len(params)
        ]
        self._start = np.append(self._first[self._free], np.zeros(len(effects)))

        self.scales = measure_scales(model.params, pooled.density, model.starts[0])
        at = np.append(self._free, owner[effects])
        self._width, self._size = self.scales.width[at], np.abs(self._first[at])
        self._noticed = self.scales.unit[at] * np.sqrt(pooled.rows.counts.mean())
        self._plain = np.array([param.transform == "identity" for param in params])[at]

    def values(self, points: Array) -> tuple[Array, Array]:
        """The average subject's working values (point, param), and the subjects' own less those."""
        shift = np.einsum("ke,nep->knp", points[:, len(self._free) :], self._tilts)
        typical = np.tile(self._first, (len(points), 1))
        typical[:, self._free] = points[:, : len(self._free)]
        return typical + shift.mean(axis=1), shift - shift.mean(axis=1, keepdims=True)

    def distance(self, point: Array) -> float:
        """The largest move from the start, in widths."""
        return float(np.abs((point - self._start) / self._width).max())

    def solutions(self, rng: np.random.Generator) -> Array:
        """The points that give the best curve, nearest to the start first."""
        scattered = self._scatter(rng, 160)
        scattered = scattered[np.argsort(self._squares(scattered))]
        points, cost = self._descend(
            np.vstack([self._start, self._scan(self._start, rng), scattered]), _STAGES
        )
        # One parameter can hide the best value of another, so the scan is repeated from the best.
        for _ in range(4):
            found, lower = self._descend(self._scan(points[0], rng, cost[0]), _STAGES[1:])
            if not (len(found) and lower[0] < cost[0] * (1 - 1 / len(self._pooled.rows.time))):
                break
            points, cost = found, lower
        errors = self._errors(points)
        tolerance = (errors[0] ** 2).mean() / 2
        same = points[((errors - errors[0]) ** 2).sum(axis=1) <= tolerance]
        same = np.array(sorted(same, key=self.distance))
        if len(same) > 1:
            # A faster rhythm that agrees only at the sampling times is an alias, not a solution.
            curves = self._pooled.between_samples(self.values(same)[0].T)
            curves = np.where(self._weight > 0, curves.T * self._weight, 0).T
            same = same[((curves - curves[:, :1]) ** 2).sum(axis=0) <= 4 * tolerance]
        return same

    def _descend(self, points: Array, stages: tuple[tuple[int, int], ...]) -> tuple[Array, Array]:
        """Least squares from ever fewer of the points; the distinct results, best first."""
        cost = np.zeros(0)
        for count, rounds in stages if len(points) else ():
            points, cost = self._least_squares(points[:count], rounds)
            # Before they converge, points on one hill must not crowd out those on another.
            kept = self._distinct(points, cost, 0.1 if rounds == stages[-1][1] else 0.5)
            points, cost = points[kept], cost[kept]
        return points, cost

    def _errors(self, points: Array) -> Array:
        typical, subjects = np.tile(self._first, (len(points), 1)), self._pooled.subjects
        typical[:, self._free] = points[:, : len(self._free)]
        shift = np.einsum("ke,nep->pnk", points[:, len(self._free) :], self._tilts[subjects])
        curves = self._pooled.curve(typical.T, shift)
        errors = np.where(self._weight > 0, curves.T - self._target, 0)
        return errors.clip(-1e100, 1e100) * self._weight

    def _squares(self, points: Array) -> Array:
        return np.nan_to_num((self._errors(points) ** 2).sum(axis=1), nan=np.inf)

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

    def _scan(self, origin: Array, rng: np.random.Generator, bar: float = np.inf) -> Array:
        """The best few points on the lines through `origin`, if under `bar`, and some around them.

        Each is judged with the other parameters refitted to first order. For a period that is
        the periodogram, and for a change point the profile of the sum of squares.
        """
        beside, nudges = origin + 1e-5 * self._noticed, np.diag(1e-7 * self._noticed)
        nudged = self._errors(np.vstack([beside, beside + nudges]))
        flat = (nudged[1:] == nudged[0]).all(axis=1)
        points, line = self._lines(origin, flat)
        if flat.sum() > 1:
            points = np.vstack([points, self._together(origin, points, line, flat, rng)])
            line = np.append(line, len(origin))
        profile = self._profile(points)
        before = np.where(np.diff(line, prepend=-1), np.inf, np.roll(profile, 1))
        after = np.where(np.diff(line, append=-1), np.inf, np.roll(profile, -1))
        dips = np.flatnonzero((profile <= before) & (profile < after) & (profile < 0.98 * bar))
        best = points[dips[np.argsort(profile[dips])[:3]]]
        # A period still needs its phase, so the other parameters are tried at other values.
        around = np.repeat(best, 24, axis=0)
        length = self._noticed * 10 ** (rng.random(around.shape) * self._plain)
        moved = (around == origin) & (rng.random(around.shape) < 0.5)
        around += moved * length * rng.standard_normal(around.shape)
        if len(around):
            order = np.argsort(self._squares(around).reshape(len(best), -1))[:, :2]
            around = around[(order + 24 * np.arange(len(best))[:, None]).ravel()]
        return np.vstack([best, around])

    def _profile(self, points: Array) -> Array:
        """The sums of squares that one Gauss-Newton step from each point would leave."""
        cost, singular, error, _ = self._linearise(points)
        return cost - (error**2 * (singular > 1e-3)).sum(axis=1)

    def _together(
        self, origin: Array, points: Array, line: Array, flat: Array, rng: np.random.Generator
    ) -> Array:
        """The best mix of several change points, since no slope leads from one to another."""
        mixed, spread = np.tile(origin, (400, 1)), np.zeros(len(origin))
        for j in np.flatnonzero(flat):
            own = points[line == j]
            changes = np.flatnonzero(np.diff(self._errors(own), axis=0).any(axis=1))
            low, high = own[[changes[0], changes[-1] + 1], j] if len(changes) else (origin[j],) * 2
            mixed[:, j], spread[j] = rng.uniform(low, high, len(mixed)), high - low
        for share in (0.05, 0.02):
            best = mixed[np.argsort(self._profile(mixed))[:12]].repeat(10, axis=0)
            mixed = best + share * spread * rng.standard_normal(best.shape)
        return mixed[np.argmin(self._profile(mixed))]

    def _lines(self, origin: Array, flat: Array) -> tuple[Array, Array]:
        """Points that move one parameter by up to a factor of ten, and which parameter that is.

        Where the curve changes much between neighbours, as a rhythm's does, more are put between.
        """
        even, axes = np.linspace(-1, 1, 7), np.eye(len(origin))
        moves = [
            np.union1d(even * max(size, 3 * noticed), own * (10 ** even[-2:] - 1))
            if plain
            else even * np.log(10)
            for plain, size, noticed, own in zip(
                self._plain, self._size, self._noticed, origin, strict=True
            )
        ]
        line, move = np.repeat(np.arange(len(moves)), list(map(len, moves))), np.concatenate(moves)
        errors = np.nan_to_num(self._errors(origin + axes[line] * move[:, None]))
        farthest = np.zeros(len(origin))
        np.maximum.at(farthest, line, ((errors - errors[np.argmin(np.abs(move))]) ** 2).sum(axis=1))
        for _ in range(8):
            gap = (np.diff(errors, axis=0) ** 2).sum(axis=1)
            # Only a curve that comes back on itself, or jumps, can hide a dip between two points.
            travelled = np.bincount(line[1:], np.sqrt(gap) * (np.diff(line) == 0))
            winding = (flat | (travelled > 2.5 * np.sqrt(farthest))) & (
                np.bincount(line) < _MOST_SCANNED
            )
            at = np.flatnonzero(
                (np.diff(line) == 0) & (gap > farthest[line[1:]] / 12) & winding[line[1:]]
            )
            if not len(at):
                break
            middle = (move[at] + move[at + 1]) / 2
            found = np.nan_to_num(self._errors(origin + axes[line[at]] * middle[:, None]))
            line, move, errors = (
                np.insert(old, at + 1, new, axis=0)
                for old, new in ((line, line[at]), (move, middle), (errors, found))
            )
        return origin + axes[line] * move[:, None], line

    def _scatter(self, rng: np.random.Generator, count: int) -> Array:
        """Random points, most within a factor of 30, which keeps each sign and unit."""
        start = self._start
        moves = rng.uniform(-_REACH, _REACH, (count, len(start)))
        by_factor = self._plain & (start != 0) & (rng.random(moves.shape) < 0.7)
        return np.where(
            by_factor, start * np.exp(moves), start + moves * np.where(self._plain, self._width, 1)
        )

    def _distinct(self, points: Array, cost: Array, widths: float) -> list[int]:
        """The points from best to worst, without those that repeat a better one."""
        apart = np.abs((points[:, None] - points) / self._width).max(axis=2) > widths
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
