"""Integrate every subject's dosing history with CyRK, in one compiled loop."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache

from pmnlme.data.cells import Array
from pmnlme.data.doses import AMOUNT, BY_RATE, COMPARTMENT, DURATION, INTERVAL, TIME

_EXPLICIT_STEPS = 150  # between two doses; a system that needs more is taken to be stiff
_MOST_STEPS = 10_000
_MOST_CYCLES = 5000  # on the way to a steady state
_AT, _DOSE, _STATE, _BOLUS, _RATE = range(5)  # the columns of an event


@cache
def cyrk() -> tuple[tuple[Any, ...], Callable[[str], int]]:
    """CyRK's entry points. Passed as arguments, they let Numba keep the loop on disk."""
    try:
        from CyRK import find_ode_method_int
        from CyRK.nb import numba_solver as api
    except ModuleNotFoundError as error:
        raise ImportError(
            "ODE templates need CyRK: install pmnlme with its 'ode' extra."
        ) from error
    return (
        api.c_numba_cysolve_ivp,
        api.c_get_success,
        api.c_get_size,
        api.c_get_y_ptr,
        api.c_free,
    ), find_ode_method_int


@lru_cache(maxsize=64)
def callback(rates: FrozenFunctionGraph) -> Any:
    """The right-hand side as a C function; its arguments end with the infusion rates."""
    from numba.np.unsafe.ndarray import to_fixed_tuple

    function = numba_funcify_ensure_cache(rates.unfreeze())[0]
    states = len(rates.outputs)
    others = len(rates.inputs) - 1 - states
    pointer = numba.types.CPointer(numba.float64)

    @numba.cfunc(numba.void(pointer, numba.float64, pointer, pointer), error_model="numpy")
    def derivative(dy: Any, time: float, y: Any, args: Any) -> None:
        values = to_fixed_tuple(numba.carray(y, states), states)
        found = function(time, *values, *to_fixed_tuple(numba.carray(args, others), others))
        for at in range(states):
            dy[at] = found[at] + args[others + at]

    return derivative


@numba.njit(cache=True, error_model="numpy")
def _advance(solver: Any, y: Array, args: Array, start: float, stops: Array, out: Array) -> bool:
    """Move `y` from `start` through the increasing `stops`, and write it to `out` at each."""
    (solve, succeeded, size, states, free), address, methods, tolerances = solver
    rtol, atol, good = tolerances[:1], tolerances[1:], False
    for attempt in range(len(methods)):
        most = _MOST_STEPS if attempt == len(methods) - 1 else _EXPLICIT_STEPS + len(stops)
        result = solve(
            address, start, stops[-1], y.ctypes.data, y.size, methods[attempt], len(stops) + 1, 0,
            args.ctypes.data, args.size * 8, most, 100, False, stops.ctypes.data, stops.size,
            0, 0, 0, rtol.ctypes.data, 1, atol.ctypes.data, 1, np.inf, 0.0, False,
        )  # fmt: skip
        good = succeeded(result) and size(result) == len(stops)
        if good:
            found = states(result)
            for stop in range(len(stops)):
                for state in range(len(y)):
                    y[state] = out[stop, state] = found[stop * len(y) + state]
        free(result)
        if good:
            break
    return good


@numba.njit(cache=True, error_model="numpy")
def _events(doses: Array, begin: int, end: int, lag: Array, fraction: Array) -> Array:
    """Boluses and changes of rate, in order. A steady state brings its unfinished doses."""
    found = [(0.0, 0.0, 0.0, 0.0, 0.0)][:0]
    for d in range(begin, end):
        state = int(doses[d, COMPARTMENT]) - 1
        amount = doses[d, AMOUNT] * fraction[state]
        duration = doses[d, DURATION] * (fraction[state] if doses[d, BY_RATE] else 1.0)
        interval = doses[d, INTERVAL]
        earlier = int(min((lag[state] + duration) / interval, 1e3)) + 1 if interval > 0 else 0
        for back in range(earlier + 1):
            at = doses[d, TIME] + lag[state] - back * interval
            if duration > 0:
                found.append((at, float(d), float(state), 0.0, amount / duration))
                found.append((at + duration, float(d), float(state), 0.0, -amount / duration))
            else:
                found.append((at, float(d), float(state), amount, 0.0))
    found.sort()
    events = np.empty((len(found), 5))
    for row in range(len(found)):
        for column in range(5):
            events[row, column] = found[row][column]
    return events


@numba.njit(cache=True, error_model="numpy")
def _run(
    solver: Any,
    y: Array,
    args: Array,
    now: float,
    events: Array,
    time: Array,
    last: Array,
    out: Array,
) -> bool:
    """Follow the events from `now`, and write the states at each row to `out`."""
    rates, row, flowing = args[len(args) - len(y) :], 0, 0
    rates[:] = 0
    stops, found = np.empty(len(time) + 1), np.empty((len(time) + 1, len(y)))
    for e in range(len(events) + 1):
        at = events[e, _AT] if e < len(events) else np.inf
        end = row
        while end < len(time) and (
            time[end] < at or (time[end] == at and last[end] <= events[e, _DOSE])
        ):
            end += 1
        count, reached = 0, now
        for i in range(row, min(end + 1, len(time))):
            target = time[i] if i < end else at
            if target > reached:
                stops[count] = reached = target
                count += 1
        while row < end and time[row] <= now:
            for state in range(len(y)):
                out[row, state] = y[state]
            row += 1
        if count and not _advance(solver, y, args, now, stops[:count], found):
            return False
        stop = 0
        for i in range(row, end):
            stop += stops[stop] < time[i]
            for state in range(len(y)):
                out[i, state] = found[stop, state]
        if end == len(time):
            break
        row, now, state = end, reached, int(events[e, _STATE])
        y[state] += events[e, _BOLUS] * (at >= now)
        rates[state] += events[e, _RATE]
        flowing += int(np.sign(events[e, _RATE]))
        if not flowing:
            rates[:] = 0  # exactly, whatever the rounding
    return True


@numba.njit(cache=True, error_model="numpy")
def _steady(solver: Any, y: Array, args: Array, doses: Array, d: int, events: Array) -> bool:
    """Repeat dose `d` until the state just before it stops changing."""
    time, last = np.full(1, doses[d, TIME] + doses[d, INTERVAL]), np.full(1, d + 1)
    rtol, atol = solver[3][0], solver[3][1]
    before, out = y.copy(), np.empty((1, len(y)))
    for _ in range(_MOST_CYCLES):
        if not _run(solver, y, args, doses[d, TIME], events, time, last - 1, out):
            return False
        settled = True
        for state in range(len(y)):
            settled &= abs(y[state] - before[state]) <= 0.1 * rtol * abs(y[state]) + atol
            before[state] = y[state]
        if settled:
            return True
    return False


@numba.njit(cache=True, nogil=True, error_model="numpy")
def solve_all(
    solver: Any,
    values: Array,
    size: int,
    bounds: Array,
    time: Array,
    first: Array,
    last: Array,
    origin: Array,
    doses: Array,
) -> Array:
    """The states (column, row, state); NaN where a solve fails.

    Rows ``bounds[r]:bounds[r + 1]`` are one run of increasing times. `values` (run, column, .)
    holds its initial states, lags, bioavailabilities and then the right-hand side's arguments.
    """
    out = np.empty((values.shape[1], len(time), size))
    tolerances, args = solver[3], np.empty(values.shape[2] - 2 * size)
    for run in range(len(bounds) - 1):
        rows = slice(bounds[run], bounds[run + 1])
        begin, end = first[bounds[run]], last[bounds[run + 1] - 1]
        for k in range(values.shape[1]):
            own = values[run, k]
            y, lag, fraction = own[:size].copy(), own[size : 2 * size], own[2 * size : 3 * size]
            good, largest = True, 0.0
            for at in range(len(own)):
                good &= np.isfinite(own[at]) and (own[at] >= 0 or not size <= at < 3 * size)
                if at < size:
                    largest = max(largest, abs(own[at]))
                elif at >= 3 * size:
                    args[at - 3 * size] = own[at]
            for d in range(begin, end):
                largest = max(largest, doses[d, AMOUNT])
            # States are followed far below the doses, as proportional error needs.
            tolerances[1] = 1e-6 * tolerances[0] * (largest if largest > 0 else 1.0)
            now = origin[bounds[run]]
            if good and end > begin and doses[begin, INTERVAL] > 0:
                now = doses[begin, TIME]
                good = _steady(
                    solver, y, args, doses, begin, _events(doses, begin, begin + 1, lag, fraction)
                )
            if not (
                good
                and _run(
                    solver,
                    y,
                    args,
                    now,
                    _events(doses, begin, end, lag, fraction),
                    time[rows],
                    last[rows],
                    out[k, rows],
                )
            ):
                out[k, rows] = np.nan
    return out
