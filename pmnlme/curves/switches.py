"""Where the right-hand side of an ODE switches, read from its graph.

An adaptive solver sees the right-hand side at a few points of each step, so it can step over
whatever happens between them. Each operation therefore gets *marks*: whole numbers that change
where it jumps, has a kink or turns. While no mark changes, every operation is smooth and monotone
in each argument. Its range over an interval of time is then spanned by its values at the ends of
its arguments' ranges, which is interval arithmetic, and shows whether the later marks can change.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import reduce
from itertools import product
from typing import Any

import numpy as np
import pytensor.scalar as ps
from pytensor.graph import Apply, graph_replace
from pytensor.graph.traversal import ancestors, toposort

_STAIRS = (ps.Floor, ps.Ceil, ps.Trunc, ps.RoundHalfToEven, ps.RoundHalfAwayFromZero, ps.IntDiv)


def is_whole(node: Apply) -> bool:
    """Whether an operation gives whole numbers, and so changes only by jumps."""
    return isinstance(node.op, (*_STAIRS, ps.Sign)) or not node.out.dtype.startswith("float")


def _jumps(node: Apply) -> list[Any]:
    """The marks of an operation's jumps and kinks."""
    op, (x, *rest) = node.op, node.inputs
    if isinstance(op, ps.EQ | ps.NEQ):
        return [x < rest[0], x > rest[0]]
    if isinstance(op, ps.Maximum | ps.Minimum | ps.Clip):
        return [x < each for each in rest]
    if isinstance(op, ps.Mod):
        return [x // rest[0]]
    if isinstance(op, ps.Abs):
        return [x < 0]
    is_test = isinstance(op, ps.Switch) or (isinstance(op, ps.Cast) and node.out.dtype == "bool")
    if is_test and x.dtype.startswith("float"):
        return [x < 0, x > 0]
    logical = isinstance(op, ps.AND | ps.OR | ps.Invert)
    return [node.out] if is_whole(node) and not logical else []


def _turns(node: Apply, moving: Sequence[bool]) -> list[Any]:
    """The marks of turning points and poles, and of the middle of a smooth pulse or ramp.

    A pulse is centred where a shifted time, such as ``time - peak``, is zero, or where a scaled
    one is 1. A solver that stops there cannot miss it, however narrow it is.
    """
    op, x = node.op, node.inputs[0]
    if isinstance(op, ps.Sin | ps.Cos | ps.Tan):
        return [ps.floor(x / np.pi + (0.0 if isinstance(op, ps.Cos) else 0.5))]
    if isinstance(op, ps.Sqr | ps.Cosh | ps.Reciprocal):
        return [x < 0]
    if isinstance(op, ps.Pow) and moving[0]:
        return [x < 0] + [x < 1] * bool(getattr(node.inputs[1], "data", None) != 2)
    if isinstance(op, ps.Log | ps.Log2 | ps.Log10):
        return [x < 1]
    if isinstance(op, ps.TrueDiv) and moving[1]:
        return [node.inputs[1] < 0]
    return [node.out < 0] if isinstance(op, ps.Add | ps.Sub) and sum(moving) == 1 else []


def downstream(sources: Iterable[Any], nodes: Sequence[Apply]) -> set[Any]:
    """The `sources` and all that is computed from them."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(node.inputs):
            reached.update(node.outputs)
    return reached


def _number(mark: Any) -> Any:
    value = ps.cast(mark, "float64")
    return value if mark.dtype == "bool" else ps.switch(abs(value) < np.inf, value, 0.0)


def _combined(marks: Sequence[Any]) -> Any:
    """One number that changes when any mark does, as the weights have no common measure."""
    return reduce(ps.add, (np.sqrt(2 + np.pi * at) * _number(x) for at, x in enumerate(marks)))


def regime_in_time(rates: Sequence[Any], time: Any, until: Any, states: Sequence[Any]) -> Any:
    """A number that names the regime from `time` to `until`; NaN if it may change between them.

    Returns None if the right-hand side has no marks that depend on time alone.
    """
    nodes = list(toposort(rates))
    timed = downstream([time], nodes) - downstream(states, nodes)
    marks = []
    for node in nodes:
        if node.out in timed:
            marks += _jumps(node) + _turns(node, [each in timed for each in node.inputs])
    if not marks:
        return None
    ends, held = {time: (time, until)}, set(marks)
    tests = [ps.constant(False)]
    for node in toposort(marks):
        corners = [node.op(*each) for each in product(*(ends.get(x, (x,)) for x in node.inputs))]
        if len(corners) > 2:
            corners = [reduce(ps.minimum, corners), reduce(ps.maximum, corners)]
        if node.out in held and len(corners) > 1:
            tests.append(ps.neq(*map(_number, corners)))
        # A mark that changes has already answered, so the rest may take it to be constant.
        if node.out not in held and len(corners) > 1:
            ends[node.out] = tuple(corners)
    return ps.switch(reduce(ps.or_, tests), np.float64(np.nan), _combined(marks))


def regime_in_states(rates: Sequence[Any], states: Sequence[Any]) -> Any:
    """A number that changes at each switch on the states; None if no two can hide each other.

    One switch leaves the right-hand side changed, which a solver notices. Two can open and close
    a window within one step. A solver that also integrates this number must resolve each.
    """
    nodes = list(toposort(rates))
    reached = downstream(states, nodes)

    def guards_zero(node: Apply) -> bool:
        # A state that has died away crosses zero at random, within the tolerance.
        return all(x in states or getattr(x, "data", None) == 0 for x in node.inputs)

    marks = [x for n in nodes if n.out in reached and not guards_zero(n) for x in _jumps(n)]
    return _combined(marks) if len(marks) > 1 else None


def with_ramps(rates: Sequence[Any], bands: Mapping[Any, Any]) -> list[Any]:
    """The right-hand side with each comparison of states turned into a ramp from 0 to 1.

    A state that is pushed towards its threshold from both sides, as by a thermostat, switches
    without end. On a ramp it comes to rest, at the mixture of the two sides that holds it there
    (Filippov's solution). A ramp is as wide as the states' `bands`, and a step if they are zero.
    """
    nodes = list(toposort(rates))
    reached = downstream(bands, nodes)
    ramped: dict[Any, Any] = {}

    def value(x: Any) -> Any:
        return ramped[x] if x in ramped else ps.cast(x, "float64")

    def above(a: Any, b: Any) -> Any:
        gap = value(a) - value(b)
        read = set(ancestors([gap]))
        moved = (graph_replace(gap, {y: y + band}) for y, band in bands.items() if y in read)
        width = reduce(ps.add, (abs(each - gap) for each in moved))
        return ps.switch(gap > 0, ps.switch(gap < width, gap / width, 1.0), 0.0)

    for node in nodes:
        op, (x, *rest), logical = node.op, node.inputs, node.out.dtype == "bool"
        if node.out in reached and isinstance(op, ps.GT | ps.LE | ps.LT | ps.GE):
            share = above(x, rest[0]) if isinstance(op, ps.GT | ps.LE) else above(rest[0], x)
            ramped[node.out] = share if isinstance(op, ps.GT | ps.LT) else 1 - share
        elif node.out in reached and isinstance(op, ps.Sign):
            ramped[node.out] = above(x, ps.constant(0.0)) - above(ps.constant(0.0), x)
        elif ramped.keys().isdisjoint(node.inputs):
            continue
        elif isinstance(op, ps.Switch):
            share, (yes, no) = value(x if x.dtype == "bool" else ps.neq(x, 0)), map(value, rest)
            mixed = no + share * (yes - no)  # NaN where the test guards a root or a logarithm
            usable = (share > 0) & (share < 1) & (abs(mixed) < np.inf)
            ramped[node.out] = ps.switch(usable, mixed, ps.switch(x, yes, no))
        elif logical and isinstance(op, ps.AND | ps.Mul):
            ramped[node.out] = reduce(ps.mul, map(value, node.inputs))
        elif logical and isinstance(op, ps.OR | ps.Invert):
            none = reduce(ps.mul, (1 - value(each) for each in node.inputs))
            ramped[node.out] = 1 - none if rest else none
        elif not is_whole(node) or (isinstance(op, ps.Add | ps.Sub | ps.Mul) and not logical):
            ramped[node.out] = op(*map(value, node.inputs))
    return [value(each) for each in rates]
