"""What is left of a dosing history under first-order loss, as a PyTensor operation."""

import hashlib
import inspect
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any

import numba
import numpy as np
from pytensor.graph import Apply
from pytensor.link.numba.dispatch.basic import numba_njit, register_funcify_and_cache_key

from pmnlme.curves.history_op import HistoryOp
from pmnlme.data.doses import AMOUNT, BY_RATE, COMPARTMENT, DURATION, INTERVAL, TIME
from pmnlme.runtime.arrays import Array


@numba.njit(inline="always", error_model="numpy")
def _left(rate: float, age: float, duration: float) -> float:
    """The share of one dose that is present at `age`."""
    if duration == 0:
        return np.exp(-rate * age)
    infused = min(age, duration)
    kept = -np.expm1(-rate * infused) / rate if rate != 0 else infused
    return kept / duration * np.exp(-rate * (age - infused))


@numba.njit(inline="always", error_model="numpy")
def _left_at_steady_state(rate: float, age: float, duration: float, interval: float) -> float:
    """The same for an endless run of doses: the finished ones form a geometric series."""
    if not (duration - age) / interval < 1e4 or rate <= 0:
        return np.nan
    total = 0.0
    while age <= duration and (age < 0 or duration > 0):
        if age > 0:
            total += _left(rate, age, duration)
        age += interval
    return total - _left(rate, age, duration) / np.expm1(-rate * interval)


def _superpose(
    rate: Array,
    lag: Array,
    fraction: Array,
    time: Array,
    first: Array,
    last: Array,
    doses: Array,
    into: int,
) -> Array:
    """Add up doses ``first[i]:last[i]`` at each row, in time linear in rows plus doses.

    Doses that have wholly entered are carried forward as one amount, for as long as the rows
    move on in time within a period and the rate stays the same. `lag` and `fraction` have a row
    for each dose, or one for all.
    """
    count, width = rate.shape
    out = np.empty((count, width))
    carried, pending = np.zeros(width), np.zeros(width, dtype=np.int64)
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
                carried[k] *= np.exp(-rate[i, k] * elapsed)
        else:
            for k in range(width):
                carried[k], pending[k] = 0.0, first[i]
        earliest = last[i]
        for k in range(width):
            out[i, k], earliest = carried[k], min(earliest, pending[k])
        for d in range(earliest, last[i]):
            given, amount, interval = doses[d, TIME], doses[d, AMOUNT], doses[d, INTERVAL]
            for k in range(width):
                if d < pending[k]:
                    continue
                part = fraction[d * part_d, k * part_k]
                age = time[i] - lag[d * lag_d, k * lag_k] - given
                duration = doses[d, DURATION] * (part if doses[d, BY_RATE] else 1.0)
                if doses[d, COMPARTMENT] != into:
                    left = 0.0
                elif interval == np.inf:
                    # As in NONMEM, a constant infusion takes no lag and no bioavailability.
                    age = time[i] - given
                    level = amount / rate[i, k] if rate[i, k] > 0 else np.nan
                    left = level * np.exp(-rate[i, k] * age)
                elif interval > 0:
                    left = (
                        part * amount * _left_at_steady_state(rate[i, k], age, duration, interval)
                    )
                else:
                    left = 0.0 if age < 0 else part * amount * _left(rate[i, k], age, duration)
                out[i, k] += left
                if d == pending[k] and age >= duration:
                    carried[k] += left
                    pending[k] += 1
    return out


@cache
def _compiled() -> Any:
    """Compiled for one signature, which serves graphs and direct calls alike."""
    matrix, vector, index = (
        numba.types.Array(kind, ndim, "C", readonly=True)
        for kind, ndim in ((numba.float64, 2), (numba.float64, 1), (numba.int64, 1))
    )
    signature = matrix, matrix, matrix, vector, index, index, matrix, numba.int64
    return numba.njit([signature], cache=True, error_model="numpy")(_superpose)


class Superpose(HistoryOp):
    """What is left in a compartment, given the rate of loss, the lag and the bioavailability."""

    __props__ = ("compartment",)
    history = ("time", "first", "last", "doses")
    n_values, n_routes, relative_step = 1, 2, 1e-5

    def __init__(self, compartment: int) -> None:
        self.compartment = compartment

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        """Evaluate outside a compiled graph."""
        read = map(np.ascontiguousarray, inputs[: self.n_read])
        output_storage[0][0] = _compiled()(*read, self.compartment)


@register_funcify_and_cache_key(Superpose)
def _compile(op: Superpose, node: Apply | None = None, **kwargs: Any) -> tuple[Any, str]:
    function, into, packed = _compiled(), op.compartment, np.ascontiguousarray

    @numba_njit
    def superpose(
        rate: Any, lag: Any, fraction: Any, time: Any, first: Any, last: Any, doses: Any, *_: Any
    ) -> Any:
        return function(
            packed(rate),
            packed(lag),
            packed(fraction),
            packed(time),
            packed(first),
            packed(last),
            packed(doses),
            into,
        )

    source = inspect.getsource(sys.modules[__name__])
    return superpose, hashlib.sha256(f"{source}{into}".encode()).hexdigest()
