"""Graphs bound to data."""

from functools import cached_property
from typing import Any, Self

import numpy as np

from pmnlme.data.records import Records
from pmnlme.model.graph import Graph, Graphs
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import compile_graph, interpret_graph

_LARGEST = 1e100  # a derivative whose square does not overflow
_BLOCK = 60_000  # rows or doses times columns in one call, so that temporaries stay in the cache


class Evaluator:
    """A graph bound to data: call it with ``phi`` of shape (param, segment, column)."""

    def __init__(self, graph: Graph, rows: Records, *, compiled: bool) -> None:
        rows = graph.integration.with_nodes(rows)
        self.graph, self.rows, self.compiled = graph, rows, compiled
        self._function = (compile_graph if compiled else interpret_graph)(graph.frozen)
        self._arguments = graph.arguments(rows)
        self._width = max(8, _BLOCK // max(len(rows.time), len(rows.own_doses[0])))

    def __call__(self, phi: Array) -> Array:
        """The graph's output, with one column for each column of `phi`."""
        if phi.shape[2] <= self._width:
            return self._block(np.ascontiguousarray(phi))
        starts = range(0, phi.shape[2], self._width)
        return np.hstack([self(phi[:, :, at : at + self._width]) for at in starts])

    def _block(self, phi: Array) -> Array:
        return self.outputs(phi)[0]

    def outputs(self, phi: Array) -> list[Array]:
        """All of the graph's outputs, in one call."""
        return self._function(np.ascontiguousarray(phi), *self._arguments)

    def take(self, subjects: Array) -> Self:
        """The same function on some of the subjects."""
        return type(self)(self.graph, self.rows.take(subjects), compiled=self.compiled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.graph, self.rows, self.compiled)


def _rebuild(kind: type[Evaluator], graph: Graph, rows: Records, compiled: bool) -> Evaluator:
    return kind(graph, rows, compiled=compiled)


class Density(Evaluator):
    """The log-likelihood of each subject; minus infinity where the curve fails."""

    def _block(self, phi: Array) -> Array:
        zeros = np.zeros((len(self.rows.starts), phi.shape[2]))
        values = self._function(phi, *self._arguments, zeros)[0]
        values[~(values < np.inf)] = -np.inf
        return values


class Derivatives:
    """`Graphs.derivatives` on data: gradients and roots (param, chain, row) at phi in that order.

    Where the graph gives none, as the unused branch of a ``where`` can cause, a difference does.
    """

    def __init__(self, graphs: Graphs, rows: Records, steps: Array) -> None:
        self._graphs, self._rows, self._steps = graphs, rows, steps
        self._function = compile_graph(graphs.derivatives.frozen)
        self._arguments = graphs.derivatives.arguments(rows)

    def __call__(self, phi: Array) -> tuple[Array, Array]:
        """The same for each chain."""
        size, phi = len(phi), np.ascontiguousarray(phi.mT)
        found = np.array([each.T for each in self._function(phi, *self._arguments)], order="C")
        found = found.reshape(2, size, *found.shape[1:])
        if not np.vdot(found, found) < _LARGEST**2:
            wrong = ~(np.abs(found) < _LARGEST).all(axis=0)
            for j in np.flatnonzero(wrong.any(axis=(1, 2))):
                move = np.eye(size)[j, :, None, None] * self._steps[j]
                slope = (self._pointwise(phi + move) - self._pointwise(phi - move)).T / (
                    2 * self._steps[j]
                )
                found[:, j] = np.where(
                    wrong[j], np.where(np.abs(slope) < _LARGEST, slope, 0), found[:, j]
                )
        return found[0], found[1]

    @cached_property
    def _pointwise(self) -> Evaluator:
        return Evaluator(self._graphs.pointwise, self._rows, compiled=True)
