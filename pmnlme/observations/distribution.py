"""A user's PyMC distribution for one observation, applied to many at once."""

from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.builders import OpFromGraph
from pytensor.graph import rewrite_graph, vectorize_graph
from pytensor.graph.traversal import toposort
from pytensor.tensor import TensorVariable
from pytensor.tensor.random.basic import CategoricalRV
from pytensor.tensor.random.op import RandomVariable

from pmnlme.curves.tracing import UnsupportedError, tracing

# The dimensions of the curve's value and of the parameters that a function may be written for.
_LAYOUTS = ((0, 0), (1, 0), (1, 1), (2, 2))
_STACKS = (pt.basic.Join, pt.basic.MakeVector)
_COUNTED = {"logp": pt.eq, "logcdf": pt.le, "logccdf": pt.gt}
_PROBE = 101  # a number of observations that no number of categories or components will equal


class Distribution:
    """A function of the curve's value and of named parameters that returns a ``.dist()``.

    It is traced on one observation, so that a list of cutpoints or a stack of probabilities has
    only the axis that its author had in mind. PyTensor then adds the axes of rows and proposals.
    """

    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        self._function, self._names, errors = function, names, []
        for self._layout in _LAYOUTS:
            try:
                self.single()
                return
            except UnsupportedError as error:
                errors.append(error)
        raise errors[0]

    def _call(self, f: Any, *values: Any) -> TensorVariable:
        with tracing("The observation model"):
            variable = self._function(f, **dict(zip(self._names, values, strict=True)))
        op = getattr(getattr(variable, "owner", None), "op", None)
        if getattr(op, "ndim_supp", None) != 0:
            raise UnsupportedError(
                "The observation model must return a univariate PyMC distribution made with "
                ".dist(), such as pm.Poisson.dist(f)."
            )
        return variable

    def single(self) -> tuple[TensorVariable, list[TensorVariable]]:
        """The distribution of one observation, and the scalars that it depends on."""
        f, *values = scalars = [pt.dscalar(name) for name in ("f", *self._names)]
        padded = (x[(None,) * self._layout[1]] for x in values)
        variable = self._call(f[(None,) * self._layout[0]], *padded)
        if any(length not in (1, None) for length in variable.type.shape):
            raise UnsupportedError(
                "The observation model must give one response for each value of the curve, but "
                f"it gives {variable.type.shape}. Put categories or components on the last axis."
            )
        return variable, scalars

    def log_probability(self, kind: str, y: Any, *arguments: Any) -> TensorVariable:
        """PyMC's ``logp``, ``logcdf`` or ``logccdf``, elementwise; minus infinity if invalid."""
        import pymc as pm

        variable, scalars = self.single()
        response = pt.dscalar("y")
        if isinstance(variable.owner.op, CategoricalRV):
            # PyMC indexes the probabilities, which PyTensor would do in a loop over the rows.
            p = variable.owner.inputs[-1]
            counted = _COUNTED[kind](pt.arange(p.type.shape[-1] or p.shape[-1]), response)
            valid = (p >= 0).all(axis=-1) & (pt.abs(p.sum(axis=-1) - 1) < 1e-5)
            graph = pt.where(valid, pt.log(pt.where(counted, p, 0).sum(axis=-1)), -np.inf)
        else:
            graph = getattr(pm, kind)(variable, response.astype(variable.dtype))
            graph = without_checks(graph, single=True)
        graph = _for_rows(graph, [response, *scalars], [y, *arguments])
        return pt.second(arguments[0], graph)

    def draw(self, arguments: Iterable[Any], seed: int) -> Any:
        """One response for each entry of these equally long vectors."""
        import pymc as pm

        vectors = [pt.constant(np.asarray(each, float)) for each in arguments]
        if self._takes_vectors():
            variable = self._call(*vectors)
        else:
            variable = _for_rows(*self.single(), vectors)
        return pm.draw(variable, random_seed=seed, mode="FAST_COMPILE").ravel()

    def _takes_vectors(self) -> bool:
        """Whether the function is elementwise as it stands, as most are."""
        probes = [pt.vector(shape=(_PROBE,)) for _ in range(1 + len(self._names))]
        try:
            variable = self._call(*probes)
        except UnsupportedError:
            return False
        joins = [node for node in toposort([variable]) if isinstance(node.op, _STACKS)]
        rows_first = all(node.out.ndim < 2 or node.out.type.shape[0] == _PROBE for node in joins)
        return variable.type.shape == (_PROBE,) and rows_first


def _for_rows(graph: Any, scalars: Sequence[Any], arrays: Sequence[Any]) -> TensorVariable:
    """The graph of one observation, for each element of the `arrays`, which broadcast."""
    given = [pt.as_tensor_variable(each).astype("float64") for each in arrays]
    anchor, like = pt.dscalar(), reduce(pt.second, given)
    graph = _anchored(anchor, [graph], {})[0]
    graph = pt.specify_shape(graph, (1,) * graph.ndim).squeeze() if graph.ndim else graph
    return vectorize_graph(graph, dict(zip([anchor, *scalars], [like, *given], strict=True)))


def _anchored(anchor: Any, outputs: Sequence[Any], known: dict[Any, Any]) -> list[Any]:
    """The same graph, in which random numbers and the parts of stacks take `anchor`'s shape.

    Each row then gets its own random numbers, and a stack is one operation for all rows.
    """
    for node in toposort(outputs):
        inputs = [known.get(each, each) for each in node.inputs]
        if isinstance(node.op, OpFromGraph):
            inner = dict(zip(node.op.inner_inputs, inputs, strict=True))
            found = _anchored(anchor, node.op.inner_outputs, inner)
        else:
            if isinstance(node.op, RandomVariable):
                inputs[2] = pt.second(anchor, inputs[2])
            elif isinstance(node.op, _STACKS) and node.out.dtype.startswith("float"):
                inputs = [pt.second(anchor, each) for each in inputs]
            found = node.op.make_node(*inputs).outputs
        known |= zip(node.outputs, found, strict=True)
    return [known.get(each, each) for each in outputs]


def without_checks(graph: TensorVariable, single: bool = False) -> TensorVariable:
    """A PyMC log-density in which an invalid parameter rejects that element alone.

    PyMC raises if any element is invalid, which would stop a whole batch of proposals. If the graph
    is of a `single` observation, a condition's axes are those of its categories or components.
    """
    from pymc.logprob.utils import CheckParameterValue
    from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter

    @node_rewriter([CheckParameterValue])
    def by_element(fgraph: Any, node: Any) -> list[TensorVariable]:
        value, *conditions = node.inputs
        for condition in conditions:
            for test in _elementwise_tests(condition):
                value = pt.where(test.all() if single and test.ndim else test, value, -np.inf)
        return [value.astype(node.outputs[0].dtype)]

    return rewrite_graph(graph, include=(), custom_rewrite=dfs_rewriter(by_element), clone=True)


def _elementwise_tests(condition: TensorVariable) -> list[TensorVariable]:
    """Undo the ``all`` that PyMC wraps around its conditions."""
    wrappers = ("All", "MakeVector", "ScalarFromTensor", "TensorFromScalar")
    if condition.owner is None or type(condition.owner.op).__name__ not in wrappers:
        return [condition]
    return [test for inner in condition.owner.inputs for test in _elementwise_tests(inner)]
