"""The private parts of CyRK that the ODE solver uses: its C entry points for Numba."""

from functools import cache
from typing import Any

import numpy as np

from pmnlme.curves.jit import inlined
from pmnlme.runtime.arrays import Array


@cache
def load(*methods: str) -> tuple[tuple[Any, ...], Array]:
    """The entry points, and the numbers of `methods`.

    Passed as arguments, the entry points let Numba keep its code on disk.
    """
    try:
        from CyRK import find_ode_method_int
        from CyRK.nb import numba_solver as api
    except ModuleNotFoundError as error:
        raise ImportError(
            "ODE templates need CyRK: install pmnlme with its 'ode' extra."
        ) from error
    entries = api.c_numba_cysolve_ivp, api.c_get_success, api.c_get_size, api.c_get_y_ptr
    return (*entries, api.c_free), np.array([find_ode_method_int(name) for name in methods])


@inlined
def solve(
    entries: Any,
    address: int,
    method: int,
    most_steps: int,
    rtol: Array,
    atol: Array,
    y: Array,
    args: Array,
    stops: Array,
    out: Array,
) -> bool:
    """Solve from `y` at time 0, and on success write the states at `stops` to `out`.

    `address` is that of the right-hand side, a C function ``void(dy, time, y, args)``.
    """
    solve_ivp, succeeded, size, states, free = entries
    result = solve_ivp(
        address, 0.0, stops[-1], y.ctypes.data, y.size, method,
        len(stops) + 1, 0, args.ctypes.data, args.size * 8, most_steps, 100, False,
        stops.ctypes.data, stops.size, 0, 0, 0, rtol.ctypes.data, 1,
        atol.ctypes.data, atol.size, np.inf, 0.0, False,
    )  # fmt: skip
    good = succeeded(result) and size(result) == len(stops)
    if good:
        found = states(result)
        for stop in range(len(stops)):
            for state in range(len(y)):
                out[stop, state] = found[stop * len(y) + state]
    free(result)
    return good
