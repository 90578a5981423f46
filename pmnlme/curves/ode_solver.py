"""Integrate every subject's dosing history with CyRK, in one compiled loop."""

from typing import Any, NamedTuple

import numba
import numpy as np

from pmnlme.curves.cyrk_api import solve
from pmnlme.curves.jit import inlined, inner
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
_END, _BOLUS, _START = -1, 0, 1  # the kinds of event, by their effect on the running infusions


class Solver(NamedTuple):
    """What `cyrk_api`, `ode_callbacks` and `System` say of an ODE, and room to work in."""

    entries: Any
    methods: Array
    slopes: Any
    address: int  # of `slopes`
    regime: Any
    jumps: Any
    size: int  # the number of states, after which come their sensitivities
    switches: bool
    moves_switches: bool
    moves_doses: bool
    watched: int
    ramped: int
    rtol: Array
    atol: Array
    peak: Array


@inner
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


@inlined
def _integrate(solver: Solver, y: Array, args: Array, stops: Array, out: Array) -> bool:
    """Move `y` through one piece, and write it to `out` at `stops`, counted from its start."""
    methods, rtol, atol, peak = solver.methods, solver.rtol, solver.atol, solver.peak
    watched, ramped = solver.watched, solver.ramped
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
        method = methods[min(attempt, len(methods) - 1)]
        if solve(solver.entries, solver.address, method, most, relative, atol, y, args, stops, out):
            for stop in range(len(stops)):
                for state in range(len(y)):
                    y[state] = out[stop, state]
                    peak[state] = max(peak[state], abs(y[state]))
            return True
    return False


@inlined
def _advance(solver: Solver, y: Array, args: Array, start: float, stops: Array, out: Array) -> bool:
    """Move `y` from `start` through the increasing `stops`, and write it to `out` at each.

    The way is cut into pieces at the switches in time. `stops` is overwritten.
    """
    end, done = stops[-1], 0
    gap = _ROUNDING * max(abs(start), abs(end))
    for _ in range(_MOST_PIECES):
        before = args[-1]
        reach, args[-3], args[-2], args[-1] = end, start, start, end
        if solver.switches and end - start > 8 * gap:
            last = _last_before_switch(solver.regime, args, start + 2 * gap, end - 2 * gap, gap)
            args[-2], args[-1] = start + 2 * gap, last
            if last < end - 2 * gap:
                reach = last
        if solver.moves_switches:
            solver.jumps(y.ctypes.data, before, y.ctypes.data, args.ctypes.data)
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


@inner
def _events(doses: Array, begin: int, end: int, now: float, routes: Array) -> list[Any]:
    """Each (time, dose, kind), in order, and one that never comes.

    A steady state brings its doses from `now` on.
    """
    found = [(0.0, 0, 0)][:0]
    for d in range(begin, end):
        given, interval, lag = doses[d, TIME], doses[d, INTERVAL], routes[d, 0, 0]
        if interval == np.inf:
            found.append((-np.inf, d, _START))
            found.append((given, d, _END))
            continue
        duration = doses[d, DURATION] * (routes[d, 0, 1] if doses[d, BY_RATE] else 1.0)
        earlier = 0
        if interval > 0:
            earlier = int(min((given - now + lag + duration) / interval, 1e4)) + 1
        for back in range(earlier, -1, -1):
            at = given + (lag - back * interval)
            found.append((at, d, _START if duration > 0 else _BOLUS))
            if duration > 0:
                found.append((at + duration, d, _END))
    # They are nearly in order, so insertion is quick, and `sort` takes seconds to compile.
    for place in range(1, len(found)):
        while place > 0 and found[place] < found[place - 1]:
            found[place], found[place - 1] = found[place - 1], found[place]
            place -= 1
    found.append((np.inf, end, _BOLUS))
    return found


@inlined
def _give(y: Array, rates: Array, dose: Array, route: Array, kind: int, due: bool) -> None:
    """Give a bolus if it is `due`, or start or end an infusion.

    The amount is linear in the bioavailability F, so each sensitivity gets the same dose with F's
    derivative in its place. At a given rate, F moves the end of an infusion instead.
    """
    for layer in range(len(route)):
        state = layer * (len(y) // len(route)) + int(dose[COMPARTMENT]) - 1
        amount = dose[AMOUNT] * route[layer, 1]
        if dose[INTERVAL] == np.inf:
            # As in NONMEM, a constant infusion takes no lag and no bioavailability.
            rates[state] += kind * dose[AMOUNT] * (layer == 0)
        elif kind == _BOLUS:
            y[state] += amount * due
        elif layer == 0 or not dose[BY_RATE]:
            rates[state] += kind * amount / (dose[DURATION] * (route[0, 1] if dose[BY_RATE] else 1))


@inner
def _shift(
    slopes: Any, y: Array, args: Array, dose: Array, route: Array, kind: int, at: float, sign: float
) -> None:
    """Add ``sign * f * dtime`` to the sensitivities, for an event that a parameter moves.

    Called on both sides of the event, this gives their jump (f- - f+) dtime.
    """
    size, slope, clock = len(y) // len(route), np.empty(len(y)), args[-1]
    args[-2], args[-1] = at, at
    slopes(slope.ctypes.data, 0.0, y.ctypes.data, args.ctypes.data)
    args[-1] = clock
    for layer in range(1, len(route)):
        shift = route[layer, 0] + dose[DURATION] * dose[BY_RATE] * (kind == _END) * route[layer, 1]
        for state in range(size if shift else 0):
            y[layer * size + state] += sign * slope[state] * shift


@inner
def _run(
    solver: Solver,
    initial: Array,
    y: Array,
    args: Array,
    now: float,
    events: list[Any],
    doses: Array,
    routes: Array,
    time: Array,
    last: Array,
    out: Array,
) -> bool:
    """Follow the events from `now`, and write the states at each row to `out`."""
    rates, peak, row, flowing = args[len(args) - len(y) - 3 : len(args) - 3], solver.peak, 0, 0
    rates[:] = 0
    args[-1] = now - _ROUNDING * max(abs(now), abs(time[-1]))  # a switch at the start counts too
    for state in range(len(y)):
        y[state], peak[state] = initial[state], abs(initial[state])
    stops, found = np.empty(len(time) + 1), np.empty((len(time) + 1, len(y)))
    for e in range(len(events)):
        at, d, kind = events[e]
        end = row
        while end < len(time) and (time[end] < at or (time[end] == at and last[end] <= d)):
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
        due, state = at >= reached, int(doses[d, COMPARTMENT]) - 1
        moves = solver.moves_doses and due and doses[d, INTERVAL] < np.inf
        if moves:
            _shift(solver.slopes, y, args, doses[d], routes[d], kind, at, 1.0)
        _give(y, rates, doses[d], routes[d], kind, due)
        if moves:
            _shift(solver.slopes, y, args, doses[d], routes[d], kind, at, -1.0)
        peak[state] = max(peak[state], abs(y[state]))
        row, now, flowing = end, reached, flowing + kind
        if not flowing:
            rates[:] = 0  # exactly, whatever the rounding
    return True


@numba.njit(cache=True, nogil=True, error_model="numpy")
def solve_all(
    solver: Solver,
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
    rtol, atol, peak, watched = solver.rtol, solver.atol, solver.peak, solver.watched
    size, others = initial.shape[1], arguments.shape[1]
    args = np.empty(others + solver.ramped * (1 + size) + size + 3)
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
                good &= 0 <= routes[column, d, 0, at] < np.inf
        if good:
            events = _events(doses, begin, end, now[p], routes[column])
            run = solver, initial[p], y, args, now[p], events, doses, routes[column], times, lasts
            good = _run(*run, target)
            # A state that proves far smaller than its scale, in other units say, gets its own.
            for _ in range(3):
                coarse = False
                for state in range(solver.size - watched):
                    peaks[p, state], own = peak[state], _DEPTH * rtol[0] * peak[state]
                    if 1e-300 < own < 1e-4 * atol[state]:
                        for each in range(state + solver.size, size, solver.size):
                            atol[each] *= own / atol[state]
                        coarse, atol[state] = True, own
                if not (good and coarse):
                    break
                if not _run(*run, target):
                    break  # it is rounding noise, and the rows that were not reached stand
        if not good:
            target[:] = np.nan
    return peaks
