"""The times at which a hazard is evaluated to integrate it.

The log-likelihood of events, ``sum of log h(t_i) - integral of h``, is a sum over rows once the
nodes of a quadrature rule are rows too, each with response 0 and its weight as time at risk
(Berman and Turner 1992). So every method that works row by row serves events as it stands.
"""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd

from pmnlme.data.limits import check_size
from pmnlme.data.pieces import Pieces
from pmnlme.data.records import Records
from pmnlme.runtime.arrays import Array

AT_RISK = "time at risk"  # the column of weights, which are zero on the observations

# A hazard may be infinite at time 0, as Weibull's is, and changes fastest just after a dose. So
# Gauss's rule is applied in ``u = (t - t0) ** (1 / power)``, t0 being the latest such time.
_POWER, _NODES = 4, 20  # from time 0, with the nodes for the whole follow-up
_DOSED_POWER, _DOSED_NODES = 2, 8  # the same from one dose to the next
_FEWEST = 3


@dataclass(frozen=True)
class Integration:
    """The rule for the `outputs` that are hazards. Each may jump at the times in `breaks`."""

    outputs: tuple[int, ...] = ()
    breaks: tuple[float, ...] = ()
    fineness: int = 1

    def with_nodes(self, rows: Records, since: Array | None = None) -> Records:
        """The rows, with the nodes of each one's time at risk among them in order of time.

        That time starts at the row before it, or at 0; and not before a row's entry in `since`.
        """
        if not self.outputs or AT_RISK in rows.columns:
            return rows
        own = np.flatnonzero(np.isin(rows.output, self.outputs))
        by_series = pd.Series(rows.time[own]).groupby([rows.subject[own], rows.output[own]])
        start = np.fmax(by_series.shift().to_numpy(), 0 if since is None else since[own])
        pieces = Pieces.between(rows, own, start, rows.time[own], self.breaks)
        piece, time, weight = self._rule(pieces)
        nodes, size = pieces.rows(piece, time), len(rows.time)
        check_size("observations", size + len(time))
        nodes = replace(nodes, response=0 * time, censored=0 * time, limit=time - np.inf)
        both = rows.followed_by(nodes)
        both = replace(both, columns={**both.columns, AT_RISK: np.append(np.zeros(size), weight)})
        return both.pick(np.lexsort((both.last, both.time, both.period, both.subject)))

    def _rule(self, pieces: Pieces) -> tuple[Array, Array, Array]:
        """Each node's piece, time and weight."""
        zero = np.fmax(pieces.latest_change, 0)
        power = np.where(zero > 0, _DOSED_POWER, _POWER)
        low, high = ((each - zero) ** (1 / power) for each in (pieces.start, pieces.end))
        # Pieces that share their t0 share its nodes, in proportion to their lengths in u.
        series = pieces.records.subject[pieces.source], pieces.records.output[pieces.source], zero
        reach = pd.Series(high).groupby(list(series)).transform("max").to_numpy()
        wanted = np.where(zero > 0, _DOSED_NODES, _NODES) * (high - low) / reach
        counts = self.fineness * np.ceil(wanted).clip(min=_FEWEST).astype(int)
        piece, first = np.arange(len(counts)).repeat(counts), np.cumsum(counts) - counts
        place, share = np.empty((2, len(piece)))
        for count in np.unique(counts):
            at = first[counts == count, None] + np.arange(count)
            place[at], share[at] = _gauss(int(count))
        u, power = low[piece] + (high - low)[piece] * place, power[piece]
        weight = share * (high - low)[piece] * power * u ** (power - 1)
        return piece, zero[piece] + u**power, weight.clip(min=1e-300)


@cache
def _gauss(count: int) -> tuple[Array, Array]:
    nodes, weights = np.polynomial.legendre.leggauss(count)
    return (nodes + 1) / 2, weights / 2


def observed(rows: Records) -> Array:
    """Which rows are observations and not nodes."""
    return np.flatnonzero(rows.columns.get(AT_RISK, 0 * rows.time) == 0)


def owners(rows: Records) -> Array:
    """For each row, the number of the observation that it is, or in whose time at risk it lies."""
    number = np.full(len(rows.time), np.nan)
    own = observed(rows)
    number[own] = np.arange(len(own))
    return pd.Series(number).groupby([rows.subject, rows.output]).bfill().to_numpy(int)


def by_observation(rows: Records, values: Array) -> Array:
    """Values (row, set) with those of the nodes added to their observation's."""
    if AT_RISK not in rows.columns:
        return values
    order = np.argsort(owner := owners(rows), kind="stable")
    return np.add.reduceat(values[order], np.flatnonzero(np.diff(owner[order], prepend=-1)))


def cumulative(nodes: Records, hazard: Array) -> Array:
    """The integral (observation, set) over each one's time at risk, of a hazard (row, set)."""
    weight = nodes.columns[AT_RISK][:, None]
    return by_observation(nodes, np.where(weight > 0, hazard, 0) * weight)
