"""Integrate every subject's dosing history with CyRK, in one compiled loop."""

import ctypes
from collections.abc import Callable
from functools import cache, lru_cache
from typing import Any

import numba
import numpy as np
import pytensor
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.link.numba.dispatch.basic import numba_funcify_ensure_cache

from pmnlme.data.doses import AMOUNT, BY_RATE, COMPARTMENT, DURATION, INTERVAL, TIME
from pmnlme.runtime.arrays import Array

_EXPLICIT_STEPS = 150  # between two doses; a system that needs more is taken to be stiff
_MOST_STEPS = 10_000
_SWITCHING_STEPS = 150  # more if the states switch, as the steps shorten at each crossing
_MOST_PIECES = 50_000  # between two doses
_MOST_BOUNDS = 1000  # on the way to one switch
_ROUNDING = 16 * np.finfo(float).eps  # times that are relatively closer than this are the same
_DEPTH = 1e-6  # states are followed this far below their scale, as proportional error needs
_WINDOW = 1e-6  # the share of a piece within which a switch on the states is located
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


def _jit(graph: FrozenFunctionGraph) -> Any:
    # With fast maths, a right-hand side and its marks could disagree on the side of a switch.
    with pytensor.config.change_flags(numba__fastmath=False):
        return numba_funcify_ensure_cache(graph.unfreeze())[0]


@lru_cache(maxsize=64)
def callback(rates: FrozenFunctionGraph) -> Any:
    """The right-hand side as a C function of the time since a piece began.

    Its arguments end with the infusion rates, the piece's start, and the two times between which
    the clock is kept, so that each end of a piece sees its own side of a switch.
    """
    from numba.np.unsafe.ndarray import to_fixed_tuple

    function, states = _jit(rates), len(rates.outputs)
    others = len(rates.inputs) - 1 - states
    pointer, clock = numba.types.CPointer(numba.float64), others + states

    @numba.cfunc(numba.void(pointer, numba.float64, pointer, pointer), error_model="numpy")
    def derivative(dy: Any, elapsed: float, y: Any, args: Any) -> None:
        time = min(max(args[clock] + elapsed, args[clock + 1]), args[clock + 2])
        values = to_fixed_tuple(numba.carray(y, states), states)
        found = function(time, *values, *to_fixed_tuple(numba.carray(args, others), others))
        for at in range(states):
            dy[at] = found[at] + args[others + at]

    return derivative


@lru_cache(maxsize=64)
def regime_callback(regime: FrozenFunctionGraph | None) -> Any:
    """`System.regime` as a C function, or a stand-in that is never called."""
    from numba.np.unsafe.ndarray import to_fixed_tuple

    kind = ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double, ctypes.c_double, ctypes.c_void_p)
    if regime is None:
        return kind(lambda *_: 0.0)
    function, others, number = _jit(regime), len(regime.inputs) - 2, numba.float64

    @numba.cfunc(number(number, number, numba.types.CPointer(number)), error_model="numpy")
    def between(time: float, until: float, args: Any) -> float:
        return function(time, until, *to_fixed_tuple(numba.carray(args, others), others))[0]

    pointer = kind(between.address)
    pointer.code = between  # type: ignore[attr-defined]  # which must live as long as the pointer
    return pointer


@numba.njit(cache=True, error_model="numpy")
def _last_before_switch(regime: Any, args: Array, left: float, end: float, gap: float) -> float:
    """Bisect for the first change of regime after `left`, to within `gap`; `end` if none."""
    at, step, coarse, grow = args.ctypes.data, end - left, (end - left) / _MOST_BOUNDS, False
    current, tries = regime(left, left, at), 0
    while left < end:
        right, tries = min(left + step, end), tries + 1
        same = regime(left, right, at) == current
        # Bounds cannot tell `a * time` from `b * time` if a is close to b, so then the ends decide.
        if not same and step <= (gap if tries < _MOST_BOUNDS else max(gap, coarse)):
            same = regime(right, right, at) == current
            if not same and step <= gap:
                break
        if same:
            left, step = right, step * (2 if grow else 1)
        else:
            step /= 2
        grow = same
    return left


@numba.njit(cache=True, error_model="numpy")
def _integrate(solver: Any, y: Array, args: Array, stops: Array, out: Array) -> bool:
    """Move `y` through one piece, and write it to `out` at `stops`, counted from its start."""
    (solve, succeeded, size, states, free), address, methods, rtol, atol, peak = solver[:6]
    watched, ramped, good = solver[8], solver[9], False
    bands, relative = args[len(args) - 2 * len(y) - 4 :], rtol.copy() if ramped else rtol
    for attempt in range(len(methods) + watched):
        most = _MOST_STEPS
        if attempt < len(methods) - 1:
            most = _EXPLICIT_STEPS + len(stops) + (watched | ramped) * _SWITCHING_STEPS
        if ramped:
            # A ramp is stiff, so only the stiff method gets one, and a tolerance to resolve it.
            stiff = attempt >= len(methods) - 1
            bands[0], relative[0] = stiff * rtol[0], max(rtol[0] / (100 if stiff else 1), 1e-13)
            for state in range(len(y)):
                bands[1 + state] = stiff * 1e4 * atol[state]
        if watched:
            # A state that rests on its threshold switches without end; the last try lets it.
            y[-1], atol[-1] = 0.0, stops[-1] * (_WINDOW if attempt < len(methods) else 1e100)
        result = solve(
            address, 0.0, stops[-1], y.ctypes.data, y.size, methods[min(attempt, len(methods) - 1)],
            len(stops) + 1, 0, args.ctypes.data, args.size * 8, most, 100, False,
            stops.ctypes.data, stops.size, 0, 0, 0, relative.ctypes.data, 1,
            atol.ctypes.data, atol.size, np.inf, 0.0, False,
        )  # fmt: skip
        good = succeeded(result) and size(result) == len(stops)
        if good:
            found = states(result)
            for stop in range(len(stops)):
                for state in range(len(y)):
                    y[state] = out[stop, state] = found[stop * len(y) + state]
                    peak[state] = max(peak[state], abs(y[state]))
        free(result)
        if good:
            break
    return good


@numba.njit(cache=True, error_model="numpy")
def _advance(solver: Any, y: Array, args: Array, start: float, stops: Array, out: Array) -> bool:
    """Move `y` from `start` through the increasing `stops`, and write it to `out` at each.

    The way is cut into pieces at the switches in time. `stops` is overwritten.
    """
    regime, switches = solver[6], solver[7]
    end, done = stops[-1], 0
    gap = _ROUNDING * max(abs(start), abs(end))
    for _ in range(_MOST_PIECES):
        reach, args[-3], args[-2], args[-1] = end, start, start, end
        if switches and end - start > 8 * gap:
            last = _last_before_switch(regime, args, start + 2 * gap, end - 2 * gap, gap)
            args[-2], args[-1] = start + 2 * gap, last
            if last < end - 2 * gap:
                reach = last
        while done < len(stops) and stops[done] <= start + gap:
            for state in range(len(y)):
                out[done, state] = y[state]
            done += 1
        if done == len(stops):
            return True
        # The piece's end borrows the place of the first stop that is not before it.
        final = done
        while stops[final] < reach:
            final += 1
        kept, stops[final] = stops[final], reach
        for stop in range(done, final + 1):
            stops[stop] -= start
        if not _integrate(solver, y, args, stops[done : final + 1], out[done : final + 1]):
            return False
        if reach == end:
            return True
        stops[final], start, done = kept, reach, final
    return False


@numba.njit(cache=True, error_model="numpy")
def _events(doses: Array, begin: int, end: int, now: float, routes: Array) -> Array:
    """Boluses and changes of rate, in order. A steady state brings its doses from `now` on."""
    found = [(0.0, 0.0, 0.0, 0.0, 0.0)][:0]
    for d in range(begin, end):
        state, lag, fraction = doses[d, COMPARTMENT] - 1, routes[d, 0], routes[d, 1]
        given, interval = doses[d, TIME], doses[d, INTERVAL]
        if interval == np.inf:
            # As in NONMEM, a constant infusion takes no lag and no bioavailability.
            found.append((-np.inf, float(d), state, 0.0, doses[d, AMOUNT]))
            found.append((given, float(d), state, 0.0, -doses[d, AMOUNT]))
            continue
        amount = doses[d, AMOUNT] * fraction
        duration = doses[d, DURATION] * (fraction if doses[d, BY_RATE] else 1.0)
        earlier = 0
        if interval > 0:
            earlier = int(min((given - now + lag + duration) / interval, 1e4)) + 1
        for back in range(earlier + 1):
            at = given + (lag - back * interval)
            if duration > 0:
                found.append((at, float(d), state, 0.0, amount / duration))
                found.append((at + duration, float(d), state, 0.0, -amount / duration))
            else:
                found.append((at, float(d), state, amount, 0.0))
    found.sort()
    events = np.empty((len(found), 5))
    for row in range(len(found)):
        for column in range(5):
            events[row, column] = found[row][column]
    return events


@numba.njit(cache=True, error_model="numpy")
def _run(
    solver: Any,
    initial: Array,
    y: Array,
    args: Array,
    now: float,
    events: Array,
    time: Array,
    last: Array,
    out: Array,
) -> bool:
    """Follow the events from `now`, and write the states at each row to `out`."""
    rates, peak, row, flowing = args[len(args) - len(y) - 3 : len(args) - 3], solver[5], 0, 0
    rates[:] = 0
    for state in range(len(y)):
        y[state], peak[state] = initial[state], abs(initial[state])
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
            stop += i > row and time[i] > time[i - 1]
            for state in range(len(y)):
                out[i, state] = found[stop, state]
        if end == len(time):
            break
        row, now, state = end, reached, int(events[e, _STATE])
        y[state] += events[e, _BOLUS] * (at >= now)
        peak[state] = max(peak[state], abs(y[state]))
        rates[state] += events[e, _RATE]
        flowing += int(np.sign(events[e, _RATE]))
        if not flowing:
            rates[:] = 0  # exactly, whatever the rounding
    return True


@numba.njit(cache=True, nogil=True, error_model="numpy")
def solve_all(
    solver: Any,
    initial: Array,
    scale: Array,
    arguments: Array,
    now: Array,
    places: Array,
    time: Array,
    last: Array,
    doses: Array,
    routes: Array,
    out: Array,
) -> Array:
    """Write the states to `out` (column, row, state), or NaN where a solve fails.

    The arguments are those of `Problems`. Returns the largest size that each state was seen at.
    """
    rtol, atol, peak, watched = solver[3], solver[4], solver[5], solver[8]
    size, others = initial.shape[1], arguments.shape[1]
    args = np.empty(others + solver[9] * (1 + size) + size + 3)
    y, peaks = np.empty(size), np.zeros(initial.shape)
    for p in range(len(initial)):
        begin, end, column = places[p, 0], places[p, 1], places[p, 2]
        rows = slice(places[p, 3], places[p, 4])
        times, lasts, target = time[rows], last[rows], out[places[p, 5], rows]
        good = True
        for at in range(others):
            args[at] = arguments[p, at]
            good &= np.isfinite(args[at])
        for state in range(size):
            atol[state] = _DEPTH * rtol[0] * scale[p, state]
            good &= np.isfinite(initial[p, state])
        for d in range(begin, end):
            for at in range(2):
                good &= 0 <= routes[column, d, at] < np.inf
        if good:
            events = _events(doses, begin, end, now[p], routes[column])
            good = _run(solver, initial[p], y, args, now[p], events, times, lasts, target)
            # A state that proves far smaller than its scale, in other units say, gets its own.
            for _ in range(3):
                coarse = False
                for state in range(size - watched):
                    peaks[p, state], own = peak[state], _DEPTH * rtol[0] * peak[state]
                    if 1e-300 < own < 1e-4 * atol[state]:
                        coarse, atol[state] = True, own
                if not (good and coarse):
                    break
                if not _run(solver, initial[p], y, args, now[p], events, times, lasts, target):
                    break  # it is rounding noise, and the rows that were not reached stand
        if not good:
            target[:] = np.nan
    return peaks
