"""Simulate the times of events, which unlike other responses have no rows to fill."""

from dataclasses import replace
from typing import Any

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


class EventTimes:
    """One output's events for the subjects of `rows`, each followed until its last row there.

    If an event that cannot repeat cut a follow-up short, its planned end is unknown. It is drawn
    from those of the subjects who were followed for longer (Davison and Hinkley 1997, section 3.5).
    """

    def __init__(self, model: Model, rows: Records, part: Output) -> None:
        own = np.flatnonzero(rows.output == part.number)
        self.last = own[np.diff(rows.subject[own], append=-1) != 0]  # each subject's row
        self.repeated = bool(getattr(part.model, "repeated", True))
        self._end = rows.time[self.last]
        self._cut_short = (rows.response[self.last] == 1) & (not self.repeated)
        self._ends = np.unique(self._end)
        self._followed = kaplan_meier(self._end, ~self._cut_short, self._ends)
        longest = np.where(self._cut_short, self._ends[-1], self._end)
        rule = model.observation.integration
        # The other rows stay for the sake of their columns.
        others = rows.pick(np.setdiff1d(np.arange(len(rows.time)), self.last))
        others = replace(others, output=np.full(len(others.time), -1))
        both = others.followed_by(rows.pick(self.last, time=longest))
        both = both.pick(np.lexsort((both.time, both.subject)))
        nodes = replace(rule, fineness=_FINER * rule.fineness).with_nodes(both)
        nodes = nodes.pick(np.flatnonzero(nodes.columns[AT_RISK] > 0))
        self._hazard, self._width = model.curve(nodes), nodes.columns[AT_RISK]
        self._whose = np.searchsorted(rows.subject[self.last], nodes.subject)
        self._until = pd.Series(self._width).groupby(self._whose).cumsum().to_numpy()

    def first(self, phi: Array, rng: np.random.Generator) -> Array:
        """The time and the response of each subject's first new row."""
        return np.array(self.draw(phi, rng, once=True)[1:])

    def draw(
        self, phi: Array, rng: np.random.Generator, once: bool = False
    ) -> tuple[Array, Array, Array]:
        """For `phi` (subject, param): each new row's place in `last`, its time and its response."""
        mass = self._hazard(phi.T[..., None])[:, 0] * self._width
        if not (mass >= 0).all():
            raise ValueError("The hazard is negative or undefined for a simulated subject.")
        once = once or not self.repeated
        if not once:
            check_size("observations", mass.sum())
        else:
            mass = mass.clip(max=50)
        node = np.arange(len(mass)).repeat(rng.poisson(mass))
        time, whose = (
            self._until[node] - self._width[node] * rng.random(len(node)),
            self._whose[node],
        )
        level = self._followed[np.searchsorted(self._ends, self._end)] * rng.random(len(self._end))
        planned = self._ends[np.searchsorted(-self._followed, -level).clip(max=len(self._ends) - 1)]
        end = np.where(self._cut_short, np.maximum(planned, self._end), self._end)
        seen = time < end[whose]
        whose, time = np.append(whose[seen], np.arange(len(end))), np.append(time[seen], end)
        order = np.lexsort((time, whose))
        if once:
            order = order[np.diff(whose[order], prepend=-1) > 0]
        return whose[order], time[order], (order < seen.sum()).astype(float)


class Redraw:
    """Simulated data sets on the design of `rows`."""

    def __init__(self, model: Model, rows: Records) -> None:
        self._rows, fitted = rows, model.rows
        parts = [
            x for x in model.observation.parts if x.model.integrated and x.number in rows.output
        ]
        self._kept = np.flatnonzero(~np.isin(rows.output, [part.number for part in parts]))
        self._events: list[tuple[EventTimes, bool]] = []
        for part in parts:
            # An event such as death, which nothing follows in the fitted data, ends every output.
            at = np.flatnonzero((fitted.output == part.number) & (fitted.response == 1))
            ends = np.maximum.reduceat(fitted.time, fitted.starts)[fitted.subject[at]]
            events = EventTimes(model, rows, part)
            self._events.append((events, not events.repeated and (ends == fitted.time[at]).all()))

    def __call__(self, phi: Array, rng: np.random.Generator) -> tuple[Array, Array, Array, Array]:
        """The rows that each new one copies, with its time and, for events, its response.

        Last comes each subject's end: the time of an event that ends every output, or infinity.
        """
        rows, end = self._rows, np.full(len(phi), np.inf)
        found: list[Any] = [(self._kept, rows.time[self._kept], np.full(len(self._kept), np.nan))]
        for events, final in self._events:
            whose, time, response = events.draw(phi, rng)
            found.append((events.last[whose], time, response))
            if final:
                np.minimum.at(
                    end, rows.subject[events.last[whose[response == 1]]], time[response == 1]
                )
        source, time, response = map(np.concatenate, zip(*found, strict=True))
        over = time > (until := end[rows.subject[source]])
        # The follow-up for other events is closed at that time.
        closing = pd.Series(over).groupby(source).cumsum().to_numpy() == 1
        kept = ~over | (closing & ~np.isnan(response))
        return source[kept], np.minimum(time, until)[kept], np.where(over, 0, response)[kept], end

    def records(self, rows: Records, phi: Array, rng: np.random.Generator) -> Records:
        """`rows`, whose other responses have been simulated, with new events."""
        if not self._events:
            return rows
        source, time, response, _ = self(phi, rng)
        kept, new = np.isnan(response), ~np.isnan(response) & (time > 0)
        instant = Pieces.between(rows, source[new], np.nextafter(time[new], 0), time[new])
        events = replace(instant.rows(np.arange(new.sum()), time[new]), response=response[new])
        both = rows.pick(source[kept]).followed_by(events)
        return both.pick(np.lexsort((both.last, both.time, both.period, both.subject)))
