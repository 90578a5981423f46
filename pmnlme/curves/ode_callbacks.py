"""The graphs of an ODE, compiled to the C functions that its solver calls.

Their `args` holds the system's arguments, an infusion rate for each state, the time at which the
piece began, and the two times between which the clock is kept, so that each end of a piece sees
its own side of a switch.
"""

import ctypes
from functools import lru_cache
from typing import Any

import numba
import numpy as np
import pytensor
from numba.np.unsafe.ndarray import to_fixed_tuple
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache

from pmnlme.curves.sensitivities import Equations

_NUMBER, _VECTOR = numba.float64, numba.types.CPointer(numba.float64)
# The slopes and the jumps take (out, time, y, args).
_POINTER = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_double, *[ctypes.c_void_p] * 2)
_UNUSED = _POINTER(lambda *_: None)


def _jit(graph: FrozenFunctionGraph) -> Any:
    # With fast maths, a right-hand side and its marks could disagree on the side of a switch.
    with pytensor.config.change_flags(numba__fastmath=False):
        return numba_funcify_ensure_cache(graph.unfreeze())[0]


def _pointer(function: Any) -> Any:
    code = numba.cfunc(numba.void(_VECTOR, _NUMBER, _VECTOR, _VECTOR), error_model="numpy")(
        function
    )
    pointer: Any = _POINTER(code.address)
    pointer.code = code  # which must live as long as the pointer
    return pointer


@lru_cache(maxsize=64)
def slopes(equations: Equations) -> Any:
    """The slopes of the states and of their sensitivities, at a time since the piece began."""
    function, size = _jit(equations.rates), equations.size
    others, total = len(equations.rates.inputs) - 1 - size, size * (1 + equations.n_directions)
    terms, clock = np.array(equations.terms, dtype=np.int64).reshape(-1, 3), others + total

    def callback(dy: Any, elapsed: float, y: Any, args: Any) -> None:
        time = min(max(args[clock] + elapsed, args[clock + 1]), args[clock + 2])
        values = to_fixed_tuple(numba.carray(y, size), size)
        found = function(time, *values, *to_fixed_tuple(numba.carray(args, others), others))
        for at in range(size):
            dy[at] = found[at] + args[others + at]
        if total > size:
            for at in range(size, total):
                dy[at] = args[others + at]
            for at in range(len(terms)):
                term = found[terms[at, 1]] * (y[terms[at, 2]] if terms[at, 2] >= 0 else 1.0)
                # A root or a Hill term has no finite slope at an empty state, which nothing moves.
                dy[terms[at, 0]] += term if abs(term) < np.inf else 0.0

    return _pointer(callback)


@lru_cache(maxsize=64)
def jumps(equations: Equations) -> Any:
    """Add `Equations.jumps` from the time `before` to the first time of the piece."""
    if equations.jumps is None:
        return _UNUSED
    function, size = _jit(equations.jumps), equations.size
    others, count = len(equations.rates.inputs) - 1 - size, size * equations.n_directions

    def callback(out: Any, before: float, y: Any, args: Any) -> None:
        after, values = args[others + size + count + 1], to_fixed_tuple(numba.carray(y, size), size)
        found = function(
            before, after, *values, *to_fixed_tuple(numba.carray(args, others), others)
        )
        for at in range(count):
            out[size + at] += found[at]

    return _pointer(callback)


@lru_cache(maxsize=64)
def regime(graph: FrozenFunctionGraph | None) -> Any:
    """`System.regime` from `time` to `until`, or a stand-in that is never called."""
    kind = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_double, ctypes.c_void_p)
    if graph is None:
        return kind(lambda *_: 0.0)
    function, others = _jit(graph), len(graph.inputs) - 2

    @numba.cfunc(_NUMBER(_NUMBER, _NUMBER, _VECTOR), error_model="numpy")
    def between(time: float, until: float, args: Any) -> float:
        return function(time, until, *to_fixed_tuple(numba.carray(args, others), others))[0]

    pointer: Any = kind(between.address)
    pointer.code = between
    return pointer
