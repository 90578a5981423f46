"""Simulate the times of events, which unlike other responses have no rows to fill."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pmnlme.data.limits import check_size
from pmnlme.data.pieces import Pieces
from pmnlme.data.records import Records
from pmnlme.model.model import Model
from pmnlme.observations.at_risk import AT_RISK
from pmnlme.observations.outputs import Output
from pmnlme.runtime.arrays import Array

_FINER = 3  # than the likelihood's rule, as the hazard is taken as constant about each node


def kaplan_meier(time: Array, event: Array, at: Array) -> Array:
    """The product-limit estimate of the share with no event by each time in `at`."""
    times, counts = np.unique(time[event], return_counts=True)
    at_risk = len(time) - np.searchsorted(np.sort(time), times)
    return np.append(1, np.cumprod(1 - counts / at_risk))[np.searchsorted(times, at, side="right")]


class _Hazard:
    """One output's events for the subjects of `rows`, each followed until its last row there.

    If an event cut a follow-up short, its planned end is unknown. It is drawn from those of the
    subjects who were followed for longer (Davison and Hinkley 1997, section 3.5).
    """

    def __init__(self, model: Model, rows: Records, part: Output, ended: Array) -> None:
        """`ended` is the time of each subject's event that ends every output, or infinity."""
        self.rows = own = np.flatnonzero(rows.output == part.number)
        self.last = own[np.diff(rows.subject[own], append=-1) != 0]  # each subject's row
        self.repeated, self.subjects = _repeats(part), rows.subject[self.last]
        self._end = rows.time[self.last]
        self._cut_short = (rows.response[self.last] == 1) & (not self.repeated)
        self._cut_short |= self._end >= ended[self.subjects]
        self._ends = np.unique(self._end)
        self._followed = kaplan_meier(self._end, ~self._cut_short, self._ends)
        whole = rows.pick(self.last, time=np.where(self._cut_short, self._ends[-1], self._end))
        rule = model.observation.integration
        nodes = replace(rule, fineness=_FINER * rule.fineness).with_nodes(whole)
        nodes = nodes.pick(np.flatnonzero(nodes.columns[AT_RISK] > 0))
        self._hazard, self._width = model.curve(nodes), nodes.columns[AT_RISK]
        self._whose = np.searchsorted(self.subjects, nodes.subject)
        self._until = pd.Series(self._width).groupby(self._whose).cumsum().to_numpy()

    def draw(
        self, phi: Array, rng: np.random.Generator, stay: Array, once: bool
    ) -> tuple[Array, Array, Array]:
        """Each new row's place in `last`, its time and its response, at `phi` (subject, param).

        `stay` is a uniform number for each subject, which sets its planned end.
        """
        mass = self._hazard(phi.T[..., None])[:, 0] * self._width
        if not (mass >= 0).all():
            raise ValueError("The hazard is negative or undefined for a simulated subject.")
        if once := once or not self.repeated:
            mass = mass.clip(max=50)
        else:
            check_size("observations", mass.sum())
        node = np.arange(len(mass)).repeat(rng.poisson(mass))
        time, whose = (
            self._until[node] - self._width[node] * rng.random(len(node)),
            self._whose[node],
        )
        level = self._followed[np.searchsorted(self._ends, self._end)] * stay[self.subjects]
        planned = self._ends[np.searchsorted(-self._followed, -level).clip(max=len(self._ends) - 1)]
        end = np.where(self._cut_short, np.maximum(planned, self._end), self._end)
        seen = time < end[whose]
        whose, time = np.append(whose[seen], np.arange(len(end))), np.append(time[seen], end)
        order = np.lexsort((time, whose))
        if once:
            order = order[np.diff(whose[order], prepend=-1) > 0]
        return whose[order], time[order], (order < seen.sum()).astype(float)


def _repeats(part: Output) -> bool:
    return bool(getattr(part.model, "repeated", True))


def _is_final(part: Output, fitted: Records) -> bool:
    """Whether, like death, this event happens once and nothing follows it in the fitted data."""
    at = np.flatnonzero((fitted.output == part.number) & (fitted.response == 1))
    ends = np.maximum.reduceat(fitted.time, fitted.starts)[fitted.subject[at]]
    return not _repeats(part) and bool((ends == fitted.time[at]).all())


class Redrawn(NamedTuple):
    """The row that each new one copies, its time, and its response: NaN but for a hazard.

    `end` is the time of each subject's event that ends every output, or infinity.
    """

    source: Array
    time: Array
    response: Array
    end: Array


class Redraw:
    """Simulated events on the design of `rows`."""

    def __init__(self, model: Model, rows: Records) -> None:
        parts = [
            x for x in model.observation.parts if x.model.integrated and x.number in rows.output
        ]
        self._rows, self._final = rows, [_is_final(part, model.rows) for part in parts]
        self._others = np.flatnonzero(~np.isin(rows.output, [part.number for part in parts]))
        final = [part.number for part, is_final in zip(parts, self._final, strict=True) if is_final]
        at, ended = (
            np.isin(rows.output, final) & (rows.response == 1),
            np.full(rows.n_subjects, np.inf),
        )
        np.minimum.at(ended, rows.subject[at], rows.time[at])
        self._hazards = [_Hazard(model, rows, part, ended) for part in parts]

    @property
    def follow_ups(self) -> Array:
        """Each subject's last row of each hazard."""
        return np.concatenate([each.last for each in self._hazards])

    def first_events(self, phi: Array, rng: np.random.Generator) -> Array:
        """The time and the response of the first new row of each of `follow_ups`."""
        drawn = self(phi, rng, once=True)
        events = np.isin(drawn.source, self.follow_ups)
        return np.array([drawn.time[events], drawn.response[events]])

    def __call__(self, phi: Array, rng: np.random.Generator, once: bool = False) -> Redrawn:
        """For `phi` (subject, param); with `once`, only up to each hazard's first event."""
        rows, end, stay = self._rows, np.full(len(phi), np.inf), rng.random(len(phi))
        drawn = [each.draw(phi, rng, stay, once) for each in self._hazards]
        for each, final, (whose, time, response) in zip(
            self._hazards, self._final, drawn, strict=True
        ):
            ending = (response == 1) & final
            np.minimum.at(end, each.subjects[whose[ending]], time[ending])
        others = self._others[rows.time[self._others] <= end[rows.subject[self._others]]]
        found = [(others, rows.time[others], np.full(len(others), np.nan))]
        for each, (whose, time, response) in zip(self._hazards, drawn, strict=True):
            # The first row past the subject's end closes its follow-up there.
            over = time > (until := end[each.subjects[whose]])
            kept = pd.Series(over).groupby(whose).cumsum().to_numpy() <= 1
            whose, time = whose[kept], np.minimum(time, until)[kept]
            found.append((each.last[whose], time, np.where(over, 0, response)[kept]))
            if rows.histories and not once:  # the old rows stay for the sake of their columns
                closed = time[np.diff(whose, append=-1) != 0]
                at = np.searchsorted(each.subjects, rows.subject[each.rows])
                old = each.rows[rows.time[each.rows] < closed[at]]
                found.append((old, rows.time[old], np.zeros(len(old))))
        source, time, response = map(np.concatenate, zip(*found, strict=True))
        return Redrawn(source, time, response, end)

    def records(self, rows: Records, phi: Array, rng: np.random.Generator) -> Records:
        """`rows`, whose other responses have been simulated, with new events."""
        if not self._hazards:
            return rows
        source, time, response, _ = self(phi, rng)
        kept, new = np.isnan(response), ~np.isnan(response) & (time > 0)
        instant = Pieces.between(rows, source[new], np.nextafter(time[new], 0), time[new])
        events = replace(instant.rows(np.arange(new.sum()), time[new]), response=response[new])
        both = rows.pick(source[kept]).followed_by(events)
        return both.pick(np.lexsort((both.last, both.time, both.period, both.subject)))
