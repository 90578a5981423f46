"""Graphs bound to data."""

from typing import Any, Self

import numpy as np

from pmnlme.data.rows import Rows
from pmnlme.model.graph import Graph
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import compile_graph, interpret_graph

_BLOCK = 60_000  # rows or doses times columns in one call, so that temporaries stay in the cache


class Evaluator:
    """A graph bound to data: call it with ``phi`` of shape (param, subject, column)."""

    def __init__(self, graph: Graph, rows: Rows, *, compiled: bool) -> None:
        self.graph, self.rows, self.compiled = graph, rows, compiled
        self._function = (compile_graph if compiled else interpret_graph)(graph.frozen)
        self._arguments = graph.arguments(rows)
        self._width = max(8, _BLOCK // max(len(rows.time), len(rows.own_doses[0])))

    def __call__(self, phi: Array) -> Array:
        """The graph's output, with one column for each column of `phi`."""
        blocks = [
            self._block(np.ascontiguousarray(phi[:, :, at : at + self._width]))
            for at in range(0, phi.shape[2], self._width)
        ]
        return blocks[0] if len(blocks) == 1 else np.hstack(blocks)

    def _block(self, phi: Array) -> Array:
        return self._function(phi, *self._arguments)[0]

    def take(self, subjects: Array) -> Self:
        """The same function on some of the subjects."""
        return type(self)(self.graph, self.rows.take(subjects), compiled=self.compiled)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuild, (type(self), self.graph, self.rows, self.compiled)


def _rebuild(kind: type[Evaluator], graph: Graph, rows: Rows, compiled: bool) -> Evaluator:
    return kind(graph, rows, compiled=compiled)


class Density(Evaluator):
    """The log-likelihood of each subject; minus infinity where the curve fails."""

    def _block(self, phi: Array) -> Array:
        values = self._function(phi, *self._arguments, np.zeros(phi.shape[1:]))[0]
        values[~(values < np.inf)] = -np.inf
        return values
