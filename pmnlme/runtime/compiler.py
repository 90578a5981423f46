"""Turn graphs into functions: compiled once, or interpreted where that is quick enough.

This module holds what the project uses of PyTensor's Numba back end beyond its public interface.
"""

import hashlib
import inspect
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from pathlib import Path
from typing import Any, get_type_hints

import numba
import numpy as np
import pytensor
import pytensor.tensor as pt
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target
from pytensor.compile.mode import Mode, get_mode
from pytensor.graph import Apply, Op
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.link.numba.cache import compile_numba_function_src

from pmnlme.runtime.arrays import Array

# Numba calls back into this module while it compiles, so a second lock could deadlock with its own.
_LOCK = global_compiler_lock
_PLAIN = {
    f"pytensor.{name}"
    for name in ("scalar.basic", "scalar.math", "tensor.elemwise", "tensor.subtensor")
} | {"pmnlme.curves.superposition"}


def _lower(inputs: Sequence[Any], outputs: Sequence[Any], keep: bool) -> Any:
    """The bare Numba function of a graph, which holds no state, so threads can share it."""
    from pytensor.link.numba.dispatch.basic import numba_funcify

    numba_funcify.register(NumbaOp, lambda op, **_: _routine(op))
    # With fast maths, fresh and cached code round differently, and a seed would not repeat.
    with _LOCK, pytensor.config.change_flags(numba__fastmath=False, numba__cache=keep):
        results = [pytensor.Out(each, borrow=True) for each in outputs]
        function = pytensor.function(
            list(inputs), results, mode=get_mode("NUMBA"), on_unused_input="ignore"
        )
    return function.vm.jit_fn  # type: ignore[attr-defined]


def _on_demand(
    name: str, sizes: Sequence[int], key: str, build: Callable[[], tuple[Any, Any]], share: bool
) -> Any:
    """A Numba function that is kept on disk under `key`, and built only if it is not there.

    PyTensor's own cache is found only after a graph has been rewritten, which would take most of
    the time from starting Python to a first fit. With `share` its parts are kept too, for other
    graphs. `sizes` holds each argument's number of fields, or 0 if it is no tuple.
    """

    class Names(dict[str, Any]):
        def __missing__(self, wanted: str) -> Any:
            if wanted != "graph":
                raise KeyError(wanted)
            whole = _lower(*build(), keep=share).py_func
            # What PyTensor keeps is a wrapper, which would be one more function to compile.
            whole = getattr(whole.__globals__.get("jitable_func"), "py_func", whole)
            # Numba cannot inline a call of more than 30 arguments.
            inline = "always" if whole.__code__.co_argcount <= 30 else "never"
            self.update(whole.__globals__ | self, graph=numba.njit(whole, inline=inline))
            cpu_target.target_context.refresh()  # to learn of the overloads just made
            return self[wanted]

    given = ", ".join(f"x{at}" for at in range(len(sizes)))
    passed = ", ".join(
        x
        for at, size in enumerate(sizes)
        for x in [f"x{at}[{k}]" for k in range(size)] or [f"x{at}"]
    )
    source, key = f"def {name}({given}): return graph({passed})", _digest(source_key(), key)
    with _LOCK:
        stub = compile_numba_function_src(source, name, Names(__name__=__name__), cache_key=key)
        return numba.njit(stub, cache=pytensor.config.numba__cache)


@lru_cache(maxsize=256)
def compile_graph(frozen: FrozenFunctionGraph) -> Callable[..., Any]:
    """Compile with Numba. Equal graphs share the result, which is also kept on disk."""

    def build() -> tuple[Any, Any]:
        graph = frozen.unfreeze()
        return graph.inputs, graph.outputs

    if (key := _graph_key(frozen)) is None:
        return _lower(*build(), keep=True)
    return _on_demand("curve", [0] * len(frozen.inputs), key, build, share=True)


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


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function of PyTensor variables into one of arrays, once on a machine.

    Each argument is annotated as ``Annotated[Any, "param 1 subject"]``: the names of its axes,
    with 1 for one that broadcasts, and any dtype after a colon. It may also be a named tuple of
    such fields. The function returns a flat list.
    """
    hints = get_type_hints(function, include_extras=True)
    kinds = [hints[name] for name in inspect.signature(function).parameters]
    fields = [
        get_type_hints(x, include_extras=True) if hasattr(x, "_fields") else None for x in kinds
    ]

    def build() -> tuple[Any, Any]:
        arguments = [
            kind(*map(_variable, own.values())) if own else _variable(kind)
            for kind, own in zip(kinds, fields, strict=True)
        ]
        flat = [x for each in arguments for x in (each if isinstance(each, tuple) else [each])]
        return flat, function(*arguments)

    name = f"{function.__module__}.{function.__name__} {function.__code__.co_code.hex()}"
    return _on_demand(function.__name__, [len(x or ()) for x in fields], name, build, share=False)


class NumbaOp(Op):
    """An operation of a `kernel`, given by a Numba `routine` and its `signature`."""

    routine: Any
    signature: Any

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        """See PyTensor's `Op`."""
        found = type(self).routine(*inputs)
        for storage, value in zip(
            output_storage, found if len(node.outputs) > 1 else [found], strict=True
        ):
            storage[0] = value


@cache
def _routine(op: NumbaOp) -> Any:
    kind = type(op)
    return numba.njit(
        [kind.signature], error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True
    )(kind.routine)


def _variable(kind: Any) -> Any:
    if kind is np.random.Generator:
        return pt.random.rng()
    axes, _, dtype = kind.__metadata__[0].partition(":")
    shape = tuple(1 if axis == "1" else None for axis in axes.split())
    return pt.tensor(dtype=dtype or "float64", shape=shape)


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


@cache
def source_key() -> str:
    """Changes with PyTensor's version, and with any source that machine code is made from."""
    root = Path(__file__).parents[1]
    patterns = "runtime/compiler.py", "saem/*.py", "curves/*.py", "data/doses.py"
    sources = [each.read_bytes() for pattern in patterns for each in sorted(root.glob(pattern))]
    return _digest(pytensor.__version__, pytensor.config.floatX, sources)


def _graph_key(graph: FrozenFunctionGraph) -> str | None:
    """A digest of a graph, or None if it has an operation that its name does not fully describe."""
    numbers = {each: at for at, each in enumerate(graph.inputs)}
    parts: list[Any] = [str(each.type) for each in graph.inputs]

    def name(x: Any) -> Any:
        return numbers[x] if x in numbers else (str(x.type), np.asarray(x.data).tolist())

    for node in graph.toposort():
        op = getattr(node.op, "scalar_op", node.op)
        if type(op).__module__ not in _PLAIN or hasattr(op, "fgraph"):
            return None
        props = [getattr(op, each) for each in getattr(op, "__props__", ())]
        parts.append(
            (
                type(op),
                str(node.op),
                props,
                list(map(name, node.inputs)),
                [str(x.type) for x in node.outputs],
            )
        )
        numbers |= {each: (len(parts), at) for at, each in enumerate(node.outputs)}
    return _digest(parts, list(map(name, graph.outputs)))
