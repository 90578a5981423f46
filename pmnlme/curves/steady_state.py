"""The steady state of an ODE under repeated doses or a constant infusion.

With P(y) the states one dosing interval after y, the trough solves P(y) = y. Repeating P takes as
many cycles as the half-life is long, so it is solved by Newton's method, damped as in
pseudo-transient continuation: y += (I / n - (P' - I))^-1 (P(y) - y). That is an implicit step of
n cycles, and n grows. It follows the way that the system itself takes, so it keeps what the system
conserves and does not end at an unstable equilibrium.
"""

from dataclasses import replace

import numpy as np

from pmnlme.curves.ode_problems import BEGIN, END, Problems
from pmnlme.curves.sensitivities import Equations
from pmnlme.data.doses import AMOUNT, COMPARTMENT, INTERVAL, TIME
from pmnlme.runtime.arrays import Array

_MOST_STEPS = 60
_MOST_CYCLES = 1e10  # in one step; a state that needs more has no steady state
_NUDGE = 1e-4  # for P', as a share of each state's peak
# A right-hand side that depends on time may repeat only after several doses, as a daily rhythm
# does under doses every 8 hours. These numbers of cycles are tried until two agree.
_BLOCKS = (12, 24, 168)


def settle(problems: Problems) -> Problems:
    """Start each problem that opens with a steady-state dose from its trough; NaN if it has none.

    A state that only adds up others, such as an AUC, starts from its initial value.
    """
    first, end = problems.places[:, BEGIN], problems.places[:, END]
    which = np.flatnonzero((end > first) & (np.append(problems.doses[:, INTERVAL], 0)[first] > 0))
    if not len(which):
        return problems
    own, tolerance = problems.pick(which), problems.tolerance
    own.places[:, END] = own.places[:, BEGIN] + 1
    # An error in one cycle is repeated over as many as the system remembers.
    whole, size = replace(own, tolerance=max(tolerance / 100, 1e-13)), problems.equations.size
    own = replace(
        whole,
        equations=Equations(own.system.rates, size),
        routes=own.routes[:, :, :1].copy(),
        initial=own.initial[:, :size].copy(),
        scale=own.scale[:, :size].copy(),
    )
    interval, states = _intervals(own), list(problems.system.settling)
    own.initial[:] = _fixed_points(own, interval, tolerance)
    active, length = np.arange(len(which)), interval.copy()
    for count in _BLOCKS if problems.system.timed else ():
        found, peak = _cycle(own.pick(active), count * interval[active])
        moved = np.abs(found - own.initial[active]) > 10 * tolerance * peak
        active = active[(moved | np.isnan(found))[:, states].any(axis=1)]
        length[active] = count * interval[active]
        own.initial[active] = _fixed_points(own.pick(active), length[active], tolerance)

    initial = problems.initial.copy()
    initial[which[:, None], states] = own.initial[:, states]
    if problems.equations.n_directions and states:
        whole.initial[:, states] = own.initial[:, states]
        initial[which] = _with_sensitivities(whole, length)
    # Doses into a state that never loses them pile up without end.
    initial[which[~np.isin(own.doses[first[which], COMPARTMENT] - 1, states)]] = np.nan
    return replace(problems, initial=initial)


def _with_sensitivities(problems: Problems, length: Array) -> Array:
    """The initial values, with the sensitivities that a cycle leaves as they were.

    A cycle takes S to P' S + P_theta, which is linear, so the steps need no further solve. They
    stay damped, as a longer one would magnify rounding in what the system conserves.
    """
    states, size = np.array(problems.system.settling), problems.equations.size
    places = states[:, None] + np.arange(size, problems.initial.shape[1], size)
    after, peak = _cycle(problems, length)
    unit = np.where(peak > 0, peak, 1.0)[:, states]
    # P' is the response to a first sensitivity so large that P_theta is lost beside it.
    large = 1e30 * unit
    slope = np.empty((len(length), len(states), len(states)))
    for at, place in enumerate(places[:, 0]):
        start, scale = problems.initial.copy(), problems.scale.copy()
        start[:, place], scale[:, size : 2 * size] = large[:, at], 1e30 * scale[:, :size]
        found = _cycle(replace(problems, initial=start, scale=scale), length)[0]
        slope[..., at] = found[:, places[:, 0]] / large
    slope, result = np.nan_to_num(slope) - np.eye(len(states)), problems.initial.copy()
    for each in places.T:
        gap = (after - problems.initial)[:, each] / unit
        for _ in range(8):
            step = _step(slope, gap, np.full(len(length), 1e6))
            result[:, each] += unit * step
            gap = step / 1e6
    return result


def _cycle(problems: Problems, length: Array) -> tuple[Array, Array]:
    """The states and their peaks, after the stretch of time that leads up to the first dose."""
    given = problems.doses[problems.places[:, BEGIN], TIME]
    return replace(problems, now=given - length).until(given)


def _intervals(problems: Problems) -> Array:
    """The dosing intervals. A constant infusion gets the time in which most of it is lost again."""
    dose = problems.doses[problems.places[:, BEGIN]]
    endless = np.isinf(dose[:, INTERVAL])
    interval, active = np.where(endless, 1.0, dose[:, INTERVAL]), np.flatnonzero(endless)
    state = dose[:, COMPARTMENT].astype(int) - 1
    for _ in range(16):
        if not len(active):
            break
        own = problems.pick(active)
        gain = (_cycle(own, interval[active])[0] - own.initial)[range(len(active)), state[active]]
        kept = np.abs(gain) / (dose[active, AMOUNT] * interval[active])
        factor = np.where(kept > 0.45, 8.0, np.where(kept > 0.05, 1.0, 1 / 8))
        interval[active] *= factor
        active = active[factor != 1]
    return interval


def _fixed_points(problems: Problems, length: Array, tolerance: float) -> Array:
    """The states that a cycle of each `length` leaves as they were."""
    states = np.array(problems.system.settling, dtype=int)
    size, identity = len(states), np.eye(len(states))
    y, result = problems.initial.copy(), np.full(problems.initial.shape, np.nan)
    if not size or not len(y):
        return y

    def cycle(which: Array, start: Array) -> tuple[Array, Array]:
        found, peak = _cycle(replace(problems.pick(which), initial=start), length[which])
        return found[:, states], peak[:, states]

    active, cycles, previous = np.arange(len(y)), np.full(len(y), 30.0), np.full(len(y), np.inf)
    for _ in range(2):  # the fast states settle by themselves
        y[:, states] = cycle(active, y)[0]
    for _ in range(_MOST_STEPS):
        # Each state is measured against its peak, so that units cancel.
        after, peak = cycle(active, y[active])
        before, unit = y[active][:, states], np.where(peak > 0, peak, 1.0)
        nudged = np.repeat(y[active, None], size, axis=1)
        nudged[:, range(size), states] += _NUDGE * peak
        moved = cycle(np.repeat(active, size), nudged.reshape(-1, y.shape[1]))[0]
        slope = (moved.reshape(-1, size, size) - after[:, None]).mT / (_NUDGE * unit[..., None])
        good = np.isfinite(slope).all(axis=(1, 2))
        active, before, after, unit = active[good], before[good], after[good], unit[good]
        slope, gap = slope[good] - identity, (after - before) / unit

        newton = _step(slope, gap, np.full(len(active), _MOST_CYCLES))
        error = np.abs(newton).max(axis=1)
        # The solver's own error sets a floor, at which the steps stop shrinking.
        stalled = (error > previous[active] / 2) & (error < min(1e3 * tolerance, 1e-3))
        done, previous[active] = (error < tolerance) | stalled, error
        result[active[done]] = y[active[done]]
        result[active[done, None], states] = (before + unit * newton)[done]

        growth = np.linalg.eigvals(slope).real.max(axis=1)
        count = np.minimum(cycles[active], 0.5 / np.maximum(growth, 0.5 / _MOST_CYCLES))
        # A long step may overshoot to a negative amount; a plain cycle never does.
        for _ in range(6):
            proposed = before + unit * _step(slope, gap, count)
            crosses = (proposed * np.sign(after) < -_NUDGE * unit).any(axis=1)
            if not crosses.any():
                break
            count = np.where(crosses, count / 8, count)
        y[active[:, None], states] = np.where((crosses | (count < 1))[:, None], after, proposed)
        cycles[active] = 30 * np.maximum(count, 1)
        if not len(active := active[~done]):
            break
    return result


def _step(slope: Array, gap: Array, cycles: Array) -> Array:
    matrix = np.eye(gap.shape[1]) / cycles[:, None, None] - slope
    return np.linalg.solve(matrix, gap[..., None])[..., 0]
