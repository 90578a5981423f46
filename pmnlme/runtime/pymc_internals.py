"""All that pmnlme uses of PyMC beyond its public interface. Importing this imports PyMC."""

from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.backends.ndarray import NDArray
from pymc.distributions.distribution import support_point
from pymc.logprob.utils import CheckParameterValue
from pymc.pytensorf import resolve_backend_compile_kwargs, rvs_in_graph
from pymc.sampling.parallel import _initialize_multiprocessing_context as multiprocessing_context
from pymc.step_methods import STEP_METHODS
from pymc.step_methods.compound import BlockedStep, Competence
from pytensor.graph import node_rewriter, rewrite_graph
from pytensor.graph.rewriting.basic import dfs_rewriter
from pytensor.tensor import TensorVariable

__all__ = [
    "STEP_METHODS", "BlockedStep", "Competence", "NDArray", "multiprocessing_context",
    "resolve_backend_compile_kwargs", "rvs_in_graph", "support_point",
]  # fmt: skip

STILL_TUNING = "Not enough samples"  # in the error of a run that was interrupted before any draw


def distribution_name(variable: TensorVariable) -> str:
    """Such as ``"StudentT"``."""
    op = variable.owner.op
    return getattr(op, "_print_name", (type(op).__name__,))[0]


def without_checks(graph: TensorVariable, single: bool = False) -> TensorVariable:
    """A PyMC log-density in which an invalid parameter rejects that element alone.

    PyMC raises if any element is invalid, which would stop a whole batch of proposals. If the graph
    is of a `single` observation, a condition's axes are those of its categories or components.
    """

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
