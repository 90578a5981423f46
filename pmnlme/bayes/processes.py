"""Run chains in other processes where that pays, however those are started."""

import multiprocessing
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any

from pmnlme.runtime.pymc_internals import multiprocessing_context
from pmnlme.runtime.running import processors

# The seconds of work from which processes pay. One that is not forked must import PyMC first.
_FORKED, _SPAWNED = 1.0, 30.0


def worthwhile_cores(seconds: float, mp_ctx: Any) -> int:
    """For chains that would take this long in all. The draws do not depend on it."""
    forks = multiprocessing_context(mp_ctx).get_start_method() == "fork"
    if multiprocessing.current_process().daemon or seconds < (_FORKED if forks else _SPAWNED):
        return 1
    return processors()


@contextmanager
def without_script() -> Iterator[None]:
    """Keep spawned processes from running the user's script again.

    They need nothing from it, as PyMC sends them the steps by value. So a script works without
    ``if __name__ == "__main__"``.
    """
    script = sys.modules["__main__"]
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = script
