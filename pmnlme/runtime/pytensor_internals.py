"""What models, priors and samplers use of PyTensor beyond its public interface."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.compile.mode import get_mode, optdb
from pytensor.gradient import NullTypeGradError
from pytensor.graph import clone_replace, graph_inputs, graph_rewriter, vectorize_graph
from pytensor.graph.fg import FrozenFunctionGraph as FrozenFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable
from pytensor.tensor.random.type import RandomGeneratorType

NO_DERIVATIVE = NullTypeGradError, NotImplementedError, MethodNotDefined
_STACKS = (pt.basic.Join, pt.basic.MakeVector)


def is_jitted(mode: Any) -> bool:
    """Whether a mode compiles with Numba or JAX."""
    return type(get_mode(mode).linker).__name__ in ("NumbaLinker", "JAXLinker")


def before_compiling(name: str, inspect: Callable[[Any], None]) -> None:
    """Hand every function's graph to `inspect` from here on, before any other rewrite."""
    if name not in optdb:
        optdb.register(name, graph_rewriter(inspect), "fast_run", "fast_compile", position=-1)


def independent_copy(distribution: TensorVariable) -> TensorVariable:
    """The same distribution with random generators of its own."""
    shared = [x for x in graph_inputs([distribution]) if isinstance(x.type, RandomGeneratorType)]
    return clone_replace(distribution, {each: pt.random.shared_rng(seed=None) for each in shared})


def category_probabilities(variable: TensorVariable) -> TensorVariable | None:
    """Those of a categorical distribution, and None for any other."""
    return variable.owner.inputs[-1] if isinstance(variable.owner.op, CategoricalRV) else None


def stacks(graph: TensorVariable) -> list[TensorVariable]:
    """The arrays within a graph that are joined from parts."""
    return [node.out for node in toposort([graph]) if isinstance(node.op, _STACKS)]


def for_rows(graph: Any, scalars: Sequence[Any], arrays: Sequence[Any]) -> TensorVariable:
    """The graph of one observation, for each element of the `arrays`, which broadcast."""
    given = [pt.as_tensor_variable(each).astype("float64") for each in arrays]
    rows, like = pt.dscalar(), reduce(pt.second, given)
    graph = _row_shaped(rows, [graph], {})[0]
    graph = pt.specify_shape(graph, (1,) * graph.ndim).squeeze() if graph.ndim else graph
    return vectorize_graph(graph, dict(zip([rows, *scalars], [like, *given], strict=True)))


def _row_shaped(rows: Any, outputs: Sequence[Any], known: dict[Any, Any]) -> list[Any]:
    """The same graph, in which random numbers and the parts of stacks take the shape of `rows`.

    Each row then gets its own random numbers, and a stack is one operation for all rows.
    """
    for node in toposort(outputs):
        inputs = [known.get(each, each) for each in node.inputs]
        if isinstance(node.op, OpFromGraph):
            inner = dict(zip(node.op.inner_inputs, inputs, strict=True))
            found = _row_shaped(rows, node.op.inner_outputs, inner)
        else:
            if isinstance(node.op, RandomVariable):
                inputs[2] = pt.second(rows, inputs[2])
            elif isinstance(node.op, _STACKS) and node.out.dtype.startswith("float"):
                inputs = [pt.second(rows, each) for each in inputs]
            found = node.op.make_node(*inputs).outputs
        known |= zip(node.outputs, found, strict=True)
    return [known.get(each, each) for each in outputs]
