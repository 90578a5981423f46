"""The area, peak and trough of each subject's curve over a window of time."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pmnlme.data.columns import to_numbers
from pmnlme.data.doses import TIME
from pmnlme.data.limits import check_size
from pmnlme.data.pieces import Pieces
from pmnlme.data.records import Records
from pmnlme.model.estimates import Estimates
from pmnlme.model.model import Model
from pmnlme.report.strata import chosen_outputs
from pmnlme.report.targets import Targets
from pmnlme.runtime.arrays import Array, chunks, ranges

METRICS = ("auc", "peak", "time_of_peak", "trough")
_WEIGHT = "weight in the window"

# Lobatto's rule of 4 points on (0, 1) within Kronrod's of 7 (Gander and Gautschi 2000). Both take
# in the ends, where a bolus has its peak and a dosing interval its trough.
_NODES = (1 + np.array([-1, -((2 / 3) ** 0.5), -(5**-0.5), 0, 5**-0.5, (2 / 3) ** 0.5, 1])) / 2
_FINE = np.array([77, 432, 625, 672, 625, 432, 77]) / 2940
_COARSE = np.array([1, 0, 5, 0, 5, 0, 1]) / 12
_TOLERANCE, _ROUNDS = 1e-7, 26
_PARTS, _FEWEST_PARTS = 16, 4  # of a window at first, and of each of its dosing intervals
_DOUBLINGS = 14  # of the data's span of time, by which a curve must have died away


def read_window(
    estimates: Estimates, data: Any, window: Any, output: str | None
) -> tuple[Targets, Pieces]:
    """The subjects of `data`, and the window cut at their doses; a piece's span is its subject."""
    model, bounds = estimates.model, np.array(window, dtype=float)
    if bounds.shape != (2,) or not -np.inf < bounds[0] < bounds[1]:
        raise ValueError(
            f"window must be a start and a later end, such as (0, 24), not {window!r}."
        )
    outputs = chosen_outputs(model.data, output, measured=False)
    if len(outputs) > 1:
        raise ValueError(f"Choose one output, such as output={next(iter(outputs.values()))!r}.")
    times = bounds[np.isfinite(bounds)]
    targets = Targets.read(estimates, data, times, output)
    if any(map(model.data.covariates.varies, model.template.columns)) or targets.rows.dose_columns:
        # A column of the curve may change at any record.
        tables = model.data.covariates.records, targets.records
        name = model.data.names["time"]
        every = np.concatenate([to_numbers(x[name]) for x in tables if name in x])
        times = np.union1d(times, every[(bounds[0] < every) & (every < bounds[1])])
        targets = Targets.read(estimates, data, times, output)
    rows = targets.rows.pick(np.sort(targets.order))
    start, end, breaks = *bounds, np.zeros(0)
    if np.isinf(end):
        latest = max(start, rows.schedule.doses[:, TIME].max(initial=start))
        breaks = latest + (np.ptp(model.rows.time) or 1) * 2.0 ** np.arange(_DOUBLINGS)
        end = breaks[-1]
    start, end = (np.full(len(rows.starts), each) for each in (start, end))
    return targets, Pieces.between(rows, rows.starts, start, end, breaks.tolist())


@dataclass(frozen=True)
class Window:
    """Each subject's nodes in the window, as rows with a column of weights."""

    model: Model
    rows: Records

    @classmethod
    def fitted(cls, model: Model, pieces: Pieces, phi: Array | None = None) -> Self:
        """A grid that is dense after each dose, and refined for the curves of `phi` if it is given.

        A piece is halved while its area is unsure, or while it may hide the peak.
        """
        counts = np.maximum(_PARTS // np.bincount(pieces.span), _FEWEST_PARTS)[pieces.span]
        check_size("observations", counts.sum() * len(_NODES))
        pieces = _divided(pieces, counts, 2)
        for _ in range(0 if phi is None else _ROUNDS):
            assert phi is not None
            values = model.curve(_nodes(pieces))(phi.T).reshape(-1, len(_NODES))
            width, span = pieces.end - pieces.start, pieces.span
            area = np.bincount(span, np.abs(values) @ _FINE * width)[span]
            unsure = np.abs(values @ (_FINE - _COARSE)) * width > _TOLERANCE * area
            top, rise = values.max(axis=1), np.ptp(values, axis=1)
            peak = np.maximum.reduceat(top, np.flatnonzero(np.diff(span, prepend=-1)))[span]
            unsure |= (top + rise / 5 > peak) & (rise > _TOLERANCE * np.abs(peak))
            if not unsure.any():
                break
            pieces = _divided(pieces, 1 + unsure, 1)
        return cls(model, _nodes(pieces))

    def take(self, subjects: Array) -> Self:
        """For these subjects, of which any may come again."""
        return replace(self, rows=self.rows.take(subjects))

    def metrics(self, phi: Array, endless: bool = False) -> Array:
        """The `METRICS` (set, subject, metric) at `phi` (set, subject, param).

        An `endless` window has no area unless the curve has died away by its last node.
        """
        rows, found = self.rows, []
        curve, last = self.model.curve(rows), rows.starts + rows.counts - 1
        for sets in chunks(len(phi), max(1, len(rows.time) // 8)):
            values = curve(phi[sets].T)
            area = np.add.reduceat(rows.columns[_WEIGHT][:, None] * values, rows.starts)
            if endless:
                left = np.abs(values[last]) * np.abs(rows.time[last, None])
                area[left > 1e-3 * np.abs(area)] = np.inf
            peak = np.maximum.reduceat(values, rows.starts)
            times = np.where(values < peak[rows.subject], np.inf, rows.time[:, None])
            found.append(
                np.array([area, peak, np.minimum.reduceat(times, rows.starts), values[last]]).T
            )
        return np.concatenate(found)


def _divided(pieces: Pieces, counts: Array, power: int) -> Pieces:
    """Each piece in this many parts, whose edges lie at ``(k / count) ** power`` of it."""
    at, k = np.arange(len(counts)).repeat(counts), ranges(0, counts)
    shares = (np.array([k, k + 1]) / counts[at]) ** power
    return pieces.take(at, *_between(pieces.start[at], pieces.end[at], shares))


def _between(start: Array, end: Array, share: Array) -> Array:
    return np.where(share == 1, end, start + (end - start) * share)


def _nodes(pieces: Pieces) -> Records:
    time = _between(pieces.start[:, None], pieces.end[:, None], _NODES).ravel()
    rows = pieces.rows(np.arange(len(pieces.span)).repeat(len(_NODES)), time)
    weight = np.outer(pieces.end - pieces.start, _FINE).ravel()
    return replace(rows, columns={**rows.columns, _WEIGHT: weight})
