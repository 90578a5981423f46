"""Run a user's function on symbolic arguments, so that Python's habits work or are refused.

PyTensor keeps ``==`` and hashing for the identity of a symbol. Left so, ``arm == 1`` and
``arm in {1, 2}`` are plain False, and the curve silently takes one branch for every row. Any
expression can be compared, ``pt.floor(time) == 3`` too, so wrapping the arguments is not enough:
the operators themselves are replaced while the function runs, for its own code alone.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

# These compare symbols for their own ends.
_LIBRARIES = {
    *("pmnlme", "pytensor", "pymc", "pymc_extras", "numba", "cachetools"),
    *sys.stdlib_module_names,
}
_LOCK = threading.RLock()


class UnsupportedError(ValueError):
    """The curve and the data ask for something that cannot be done; the message says what."""


def _compare(function: Callable[..., Any], with_none: bool) -> Callable[..., Any]:
    def compare(value: Any, other: Any) -> Any:
        if isinstance(other, str):
            raise TypeError(f"its arguments are numbers, and cannot be compared with {other!r}")
        return with_none if other is None else function(value, other)

    return compare


def _look_up(value: Any) -> int:
    raise TypeError("a symbolic value cannot be looked up in a set or a dict")


_OPERATORS = {
    "__eq__": _compare(pt.eq, False),
    "__ne__": _compare(pt.neq, True),
    "__hash__": _look_up,
}


def _for_users(name: str) -> Callable[..., Any]:
    thread = threading.get_ident()

    def operator(value: Any, *others: Any) -> Any:
        package = sys._getframe(1).f_globals.get("__name__", "").partition(".")[0]
        if package in _LIBRARIES or threading.get_ident() != thread:
            return getattr(super(TensorVariable, value), name)(*others)
        return _OPERATORS[name](value, *others)

    return operator


@contextmanager
def tracing(what: str) -> Iterator[None]:
    """Within this, ``==`` and ``!=`` compare values, and a failure says what to write."""
    with _LOCK:
        added = [name for name in _OPERATORS if name not in vars(TensorVariable)]
        for name in added:
            setattr(TensorVariable, name, _for_users(name))
        try:
            yield
        except UnsupportedError:
            raise
        except (TypeError, ValueError, NotImplementedError, AttributeError, LookupError) as error:
            raise UnsupportedError(
                f"{what} could not be traced ({error}). Its arguments are symbolic: use "
                "pytensor.tensor functions (pt.exp, pt.sigmoid, pt.erf, pt.maximum) in place of "
                "math, SciPy or max; pt.where(pt.eq(a, 1), x, y) in place of `if`; and &, | and ~ "
                "in place of `and`, `or`, `not` and `in`, as in (a < time) & (time < b)."
            ) from error
        finally:
            for name in added:
                delattr(TensorVariable, name)
