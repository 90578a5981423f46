"""The forward sensitivity equations of an ODE, from the graph of its right-hand side.

For y' = f(t, y, theta), the derivative S = dy/dtheta solves S' = f_y S + f_theta. Where the slope
changes from f- to f+ at a time tau(theta), S jumps by (f- - f+) dtau/dtheta (Galan, Feehery and
Barton 1999, Applied Numerical Mathematics 31, 17-47).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.gradient import NullType
from pytensor.graph import Apply, graph_replace
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MethodNotDefined

from pmnlme.curves.ode_system import System
from pmnlme.curves.switches import downstream, is_whole

_ZERO = ps.constant(np.float64(0))


@dataclass(frozen=True)
class Equations:
    """A system of `size` states, followed by as many sensitivities for each direction.

    Attributes
    ----------
    rates
        `System.rates`, with the partial derivatives that are not zero as further outputs.
    terms
        Each (i, output, j) adds that output times element j, or 1 if j is -1, to the slope of i.
    jumps
        From a time just before a switch, and the inputs of `rates` just after it, to the jump of
        each sensitivity. None if no direction moves a switch.
    """

    rates: FrozenFunctionGraph
    size: int
    n_directions: int = 0
    terms: tuple[tuple[int, int, int], ...] = ()
    jumps: FrozenFunctionGraph | None = None


@lru_cache(maxsize=64)
def sensitivity_equations(system: System, arguments: tuple[int, ...]) -> Equations | None:
    """Each direction moves the argument with its number, or none if that is negative.

    Returns None if the right-hand side switches on a state, or PyTensor cannot differentiate it.
    """
    size = len(system.rates.outputs)
    if not arguments:
        return Equations(system.rates, size)
    graph = system.rates.unfreeze()
    (time, *rest), rates, before = graph.inputs, graph.outputs, ps.float64("before")
    nodes, states, count = list(toposort(rates)), rest[:size], len(arguments)
    if system.watched or any(x.owner and _is_step(x.owner) for x in downstream(states, nodes)):
        return None
    outputs, terms, jumps = list(rates), [], [_ZERO] * (size * count)
    try:
        for j, state in enumerate(states):
            found = _derivatives(rates, state)
            for i in (i for i in range(size) if rates[i] in found):
                terms += [(k * size + i, len(outputs), k * size + j) for k in range(1, count + 1)]
                outputs.append(found[rates[i]])
        for k, at in ((k, at) for k, at in enumerate(arguments) if at >= 0):
            found = _derivatives(rates, rest[size + at])
            for i in (i for i in range(size) if rates[i] in found):
                terms.append(((k + 1) * size + i, len(outputs), -1))
                outputs.append(found[rates[i]])
            jumps[k * size : (k + 1) * size] = _jumps(rates, time, before, rest[size + at])
    except (NotImplementedError, MethodNotDefined):
        return None
    freeze, moves = FrozenFunctionGraph.from_io, any(each is not _ZERO for each in jumps)
    return Equations(
        freeze(graph.inputs, outputs, dedup_nodes=True),
        size,
        count,
        tuple(terms),
        freeze([before, *graph.inputs], jumps, dedup_nodes=True) if moves else None,
    )


def _is_step(node: Apply) -> bool:
    """Whether an operation jumps as a continuous input moves."""
    continuous = any(each.dtype.startswith("float") for each in node.inputs)
    return continuous and (is_whole(node) or isinstance(node.op, ps.Mod))


def _derivatives(outputs: Sequence[Any], source: Any) -> dict[Any, Any]:
    """The derivative in `source` of each value that it moves between switches, in forward mode."""
    found = {source: ps.constant(np.float64(1))}
    for node in toposort(outputs):
        for at, x in enumerate(node.inputs):
            if x in found and not is_whole(node):
                # On scalars, the chain rule is the same product in either direction.
                term = node.op.pullback(node.inputs, node.outputs, [found[x]])[at]
                if isinstance(term.type, NullType):
                    raise NotImplementedError
                if isinstance(term.type, ps.ScalarType):
                    term = ps.cast(term, "float64")
                    found[node.out] = found[node.out] + term if node.out in found else term
    return found


def _jumps(rates: Sequence[Any], time: Any, before: Any, theta: Any) -> list[Any]:
    """(f- - f+) dtau/dtheta, for a switch in time between `before` and `time`.

    A step switches where some g(t, theta) crosses a level, so dtau/dtheta = -g_theta / g_t.
    """
    nodes = list(toposort(rates))
    timed = downstream([time], nodes)
    moved = timed & downstream([theta], nodes)
    steps = [node.out for node in nodes if node.out in moved and _is_step(node)]
    if not steps:
        return [_ZERO] * len(rates)
    shift = _ZERO
    # One step can set off those that read it, so the first that changes decides.
    for node in reversed(list(toposort(steps))):
        if node.out in timed and _is_step(node):
            (g, *rest), mark = node.inputs, node.out
            if isinstance(node.op, ps.Mod | ps.IntDiv):
                g, mark = g / rest[0], g // rest[0]
            elif rest:
                g = g - rest[0]
            g_theta, g_t = (_derivatives([g], x).get(g, _ZERO) for x in (theta, time))
            changed = ps.neq(mark, graph_replace(mark, {time: before}))
            shift = ps.switch(changed, ps.switch(ps.eq(g_t, 0), _ZERO, -g_theta / g_t), shift)
    # Only these steps are put back, as another switch may fall at the same time.
    earlier = dict(zip(steps, graph_replace(steps, {time: before}), strict=True))
    for node in nodes:
        if node.out not in earlier and not earlier.keys().isdisjoint(node.inputs):
            earlier[node.out] = node.op(*(earlier.get(x, x) for x in node.inputs))
    return [ps.switch(ps.eq(shift, 0), _ZERO, (earlier.get(f, f) - f) * shift) for f in rates]
