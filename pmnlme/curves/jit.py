"""Numba's decorators for routines that only compiled code calls.

These get no wrapper for Python and no cache of their own, which shortens their compilation. A call
from Python crashes, so a test calls their `py_func`.
"""

from typing import Any

import numba

_OPTIONS: Any = {"error_model": "numpy", "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
inner = numba.njit(**_OPTIONS)
inlined = numba.njit(forceinline=True, **_OPTIONS)
