"""Turn graphs into functions: compiled once, or interpreted where that is quick enough."""

import threading
from collections.abc import Callable
from functools import lru_cache
from typing import Any

import numpy as np
import pytensor
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph.fg import FrozenFunctionGraph

from pmnlme.runtime.arrays import Array

_LOCK = threading.RLock()


@lru_cache(maxsize=256)
def compile_graph(frozen: FrozenFunctionGraph) -> Callable[..., Any]:
    """Compile with Numba. Equal graphs share the result, and PyTensor keeps it on disk."""
    # With fast maths, fresh and cached code round differently, and a seed would not repeat.
    with _LOCK, pytensor.config.change_flags(numba__fastmath=False):
        graph = frozen.unfreeze()
        function = pytensor.function(graph.inputs, graph.outputs, mode=get_mode("NUMBA"))
    # The bare Numba function holds no state, so threads can share it.
    return function.vm.jit_fn  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def interpret_graph(frozen: FrozenFunctionGraph) -> Callable[..., Any]:
    """Run node by node in NumPy, with nothing to compile."""
    graph = frozen.unfreeze()
    mode = Mode(linker="py", optimizer="minimum_compile")
    function = pytensor.function(graph.inputs, graph.outputs, mode=mode, on_unused_input="ignore")

    def run(*inputs: Array) -> Any:
        with _LOCK, np.errstate(all="ignore"):
            return function(*inputs)

    return run
