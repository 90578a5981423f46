"""What every verb needs while it runs: a progress bar, one BLAS thread and quiet arithmetic."""

import gc
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController

type Seed = int | Sequence[int] | np.random.Generator | np.random.RandomState | None

_PATIENCE = 0.5  # seconds of work before a bar appears


class Progress:
    """A bar that appears only once the work has proved long."""

    def __init__(self, stack: ExitStack | None = None) -> None:
        self._stack, self._began = stack, time.monotonic()
        self._bar: Any = None

    def show(self, text: str, done: int = 0, total: int | None = None) -> None:
        """Say what is happening, and how far along it is if that is known."""
        if self._stack is None or time.monotonic() - self._began < _PATIENCE:
            return
        if self._bar is None:
            from rich import console, progress

            self._bar = progress.Progress(
                progress.TextColumn("{task.description}", markup=False),
                progress.BarColumn(),
                progress.TimeElapsedColumn(),
                console=console.Console(stderr=True),
            )
            self._stack.enter_context(self._bar).add_task(text)
            self._stack.callback(self.show, "Done", 1, 1)
        self._bar.tasks[0].total = total
        self._bar.update(self._bar.task_ids[0], description=text, completed=done)


def processors() -> int:
    """How many processors this process may use, which a cluster's scheduler may have limited."""
    if hasattr(os, "sched_getaffinity"):  # not on macOS or Windows
        return len(os.sched_getaffinity(0))
    return getattr(os, "process_cpu_count", os.cpu_count)() or 1


@cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def running(progressbar: bool = False) -> Iterator[Progress]:
    """Run a verb.

    The matrices are too small for BLAS threads to pay, and one thread gives the same sums in
    every worker. Overflow and NaN in rejected proposals are expected, so NumPy stays quiet.
    """
    # Once glibc has seen a large block freed it stops returning smaller ones to the system, which
    # would otherwise cost a third of a large fit in page faults.
    np.empty(30_000_000, dtype=np.uint8)
    with ExitStack() as stack:
        stack.enter_context(_thread_pools().limit(limits=1, user_api="blas"))
        stack.enter_context(np.errstate(all="ignore"))
        # While Numba compiles, full collections of garbage would take a tenth of the time.
        stack.callback(gc.set_threshold, *gc.get_threshold())
        gc.set_threshold(*gc.get_threshold()[:2], 1000)
        yield Progress(stack if progressbar else None)
