"""What is left of a dosing history under first-order loss, as a PyTensor operation.

Linear kinetics add up over the doses (Gibaldi and Perrier, Pharmacokinetics, 1982, chapter 3):
A(t) = sum of F a L(t - given - lag), with a the amount, F the bioavailability and L from `_left`.
"""

import hashlib
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from pytensor.graph import Apply
from pytensor.link.numba.cache import compile_numba_function_src
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pmnlme.curves.dose_op import DoseOp
from pmnlme.curves.jit import inlined
from pmnlme.data.doses import AMOUNT, BY_RATE, COMPARTMENT, DURATION, INTERVAL, TIME
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import source_key


@inlined
def _left(k: float, age: float, duration: float, interval: float) -> tuple[float, ...]:
    """The share L of a dose that is present at `age`, dL/dk, dL/d(age), and d(D L)/dD.

    A bolus has L = exp(-k age). An infusion of duration D that has run for u = min(age, D) has
    L = (1 - exp(-k u)) / (k D) exp(-k (age - u)). At steady state the doses that are still
    entering are added one by one, and the rest form a geometric series, L / (1 - exp(-k interval)).
    """
    if interval > 0 and not (k > 0 and (duration - age) / interval < 1e4):
        return np.nan, np.nan, np.nan, np.nan
    total = by_k = inflow = ended = 0.0
    while True:
        final = not (interval > 0 and (age < 0 or (age <= duration and duration > 0)))
        if not age < 0:
            u = duration if age > duration else age
            decay = left = np.exp(-k * (age - u))
            slope = -age * left
            if duration != 0:
                x = k * u
                kept = -np.expm1(-x) / k if k != 0 else u
                if -1e-3 < x < 1e-3:  # Taylor's series, where the exact form cancels
                    slope = -u * u * (1 / 2 - x * (1 / 3 - x * (1 / 8 - x * (1 / 30))))
                else:
                    slope = (u - x * kept - kept) / k
                left = kept / duration * decay
                slope = slope / duration * decay - (age - u) * left
            if final and interval > 0:
                series = -1 / np.expm1(-k * interval)
                slope = series * (slope - interval * (series - 1) * left)
                left, decay = left * series, decay * series
            total, by_k = total + left, by_k + slope
            if age < duration:
                inflow += 1 / duration
            else:
                ended += decay
        if final:
            return total, by_k, inflow - k * total, ended
        age += interval


@inlined
def _superpose(
    layers: int,
    rate: Array,
    lag: Array,
    fraction: Array,
    time: Array,
    first: Array,
    last: Array,
    doses: Array,
    into: int,
    routes: Array,
    out: Array,
) -> None:
    """Add up doses ``first[i]:last[i]`` at each row, in time linear in rows plus doses.

    `out` (layer, row, column) takes the amount. If there are more `layers`, they take the
    derivative in the rate, and then in each parameter of the routes. `routes` (layer, dose, column)
    holds the derivatives of the lag and of the fraction in the first of those parameters, and so
    on.

    Doses that have wholly entered are carried forward as one amount, for as long as the rows
    move on in time within a period and the rate stays the same. `lag` and `fraction` have a row
    for each dose, or one for all.
    """
    count, width = rate.shape
    carried, pending = np.empty((layers, width)), np.empty(width, dtype=np.int64)
    lag_d, lag_k = int(lag.shape[0] > 1), int(lag.shape[1] > 1)
    part_d, part_k = int(fraction.shape[0] > 1), int(fraction.shape[1] > 1)
    for i in range(count):
        onward = i > 0 and first[i] == first[i - 1] and last[i] >= last[i - 1]
        onward = onward and time[i] >= time[i - 1]
        if onward:
            same = True
            for k in range(width):
                same &= rate[i, k] == rate[i - 1, k]
            onward = same
        if onward:
            elapsed = time[i] - time[i - 1]
            for k in range(width):
                decay = np.exp(-rate[i, k] * elapsed)
                for j in range(layers):
                    aging = elapsed * carried[0, k] if j == 1 else 0.0
                    out[j, i, k] = carried[j, k] = carried[j, k] * decay - aging
        else:
            for k in range(width):
                pending[k] = first[i]
                for j in range(layers):
                    out[j, i, k] = carried[j, k] = 0.0
        earliest = last[i]
        for k in range(width):
            earliest = pending[k] if pending[k] < earliest else earliest
        for d in range(earliest, last[i]):
            given, amount, interval = doses[d, TIME], doses[d, AMOUNT], doses[d, INTERVAL]
            length, at_rate = doses[d, DURATION], doses[d, BY_RATE] != 0
            elsewhere, now = doses[d, COMPARTMENT] != into, time[i]
            for k in range(width):
                if d < pending[k]:
                    continue
                part, loss = fraction[d * part_d, k * part_k], rate[i, k]
                age = now - lag[d * lag_d, k * lag_k] - given
                duration = length * (part if at_rate else 1.0)
                left = by_rate = by_lag = by_part = 0.0
                if elsewhere:
                    pass
                elif interval == np.inf:
                    # As in NONMEM, a constant infusion takes no lag and no bioavailability.
                    age = now - given
                    left = (amount / loss if loss > 0 else np.nan) * np.exp(-loss * age)
                    by_rate = -(age + 1 / loss) * left
                elif layers == 1 and interval == 0:  # the common case, with no loop left in it
                    left = part * amount * _left(loss, age, duration, 0.0)[0]
                else:
                    share, by_k, by_age, stretched = _left(loss, age, duration, interval)
                    left, by_rate = part * amount * share, part * amount * by_k
                    by_lag = -part * amount * by_age
                    by_part = amount * (stretched if at_rate else share)
                entered = d == pending[k] and age >= duration
                out[0, i, k] += left
                if entered:
                    carried[0, k] += left
                    pending[k] += 1
                for j in range(1, layers):
                    change = by_rate
                    if j > 1:
                        change = (
                            by_lag * routes[2 * j - 4, d, k] + by_part * routes[2 * j - 3, d, k]
                        )
                    out[j, i, k] += change
                    carried[j, k] += change if entered else 0.0


def _value(inputs: Any) -> Array:
    # Given a constant, the compiler leaves the derivatives out of this copy.
    out = np.empty((1, *inputs[0].shape))
    _superpose(np.int64(1), *inputs, out, out)
    return out[0]


def _with_derivatives(inputs: Any, routes: Array) -> Array:
    out = np.empty((2 + len(routes) // 2, *inputs[0].shape))
    _superpose(len(out), *inputs, routes, out)
    return out


@cache
def _compiled(derivatives: bool) -> Any:
    """Compiled for one signature, which serves graphs and direct calls alike."""
    matrix, vector, index = (
        numba.types.Array(kind, ndim, "C", readonly=True)
        for kind, ndim in ((numba.float64, 2), (numba.float64, 1), (numba.int64, 1))
    )
    inputs = numba.types.Tuple((matrix, matrix, matrix, vector, index, index, matrix, numba.int64))
    if derivatives:
        return numba.njit([(inputs, numba.float64[:, :, ::1])], cache=True)(_with_derivatives)
    return numba.njit([(inputs,)], cache=True)(_value)


@numba.njit
def _spread(values: Array, out: Array) -> None:
    """``out[:] = values``, which Numba takes seconds to compile."""
    for d in range(out.shape[0]):
        for k in range(out.shape[1]):
            out[d, k] = values[d * (values.shape[0] > 1), k * (values.shape[1] > 1)]


class Superpose(DoseOp):
    """What is left in a compartment, given the rate of loss, the lag and the bioavailability."""

    __props__ = ("compartment", "varied")
    history = ("time", "first", "last", "doses")
    n_values, n_routes = 1, 2

    def __init__(self, compartment: int) -> None:
        self.compartment = compartment

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        """Evaluate outside a compiled graph."""
        found = _caller(self, len(inputs))(*inputs)
        for storage, each in zip(output_storage, found if node.nout > 1 else [found], strict=True):
            storage[0] = each


@cache
def _caller(op: Superpose, count: int) -> Any:
    """A function from the inputs to the outputs. Numba needs them written out."""
    names = [f"x{at}" for at in range(count)]
    routes = [name for at, name in enumerate(names[op.n_read :]) if at % 3]
    layers = [0, *[1] * len(op.varied), *range(2, 2 + len(routes) // 2)]
    read = ", ".join(f"np.ascontiguousarray({name})" for name in names[: op.n_read])
    body = [
        f"routes = np.empty(({len(routes)}, x6.shape[0], x0.shape[1]))",
        *(f"spread({name}, routes[{at}])" for at, name in enumerate(routes)),
        f"out = add_up(({read}, {op.compartment}), routes)",
        "return " + ", ".join(f"out[{layer}]" for layer in layers),
    ]
    if len(layers) == 1:
        body = [f"return add_up(({read}, {op.compartment}))"]
    lines = [f"def superpose({', '.join(names)}):", *body]
    known = {"np": np, "spread": _spread, "add_up": _compiled(len(layers) > 1)}
    return compile_numba_function_src("\n    ".join(lines), "superpose", known)


@register_funcify_and_cache_key(Superpose)
def _compile(op: Superpose, node: Apply, **kwargs: Any) -> tuple[Any, str]:
    key = f"{source_key()}{op.compartment}{op.varied}{node.nin}"
    return numba_njit(_caller(op, node.nin)), hashlib.sha256(key.encode()).hexdigest()
