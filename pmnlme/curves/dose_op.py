"""What the PyTensor operations that follow the doses have in common: their derivatives."""

from collections.abc import Sequence
from copy import copy
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile import optdb
from pytensor.gradient import DisconnectedType, disconnected_type, grad_not_implemented
from pytensor.graph import Apply, FunctionGraph, Op, node_rewriter
from pytensor.graph.rewriting.basic import in2out


class DoseOp(Op):
    """The amounts that a dosing history leaves at each observation, and their derivatives.

    The inputs come in four groups.

    1. `n_values` values with a row for each observation, on which the amounts depend elementwise.
    2. `n_routes` lags and bioavailabilities, with a row for each dose.
    3. The arrays of data named in `history`.
    4. Each parameter that the routes depend on, followed by the routes' derivatives in it.

    The outputs have the shape of the first input. The `n_amounts` amounts come first, and then
    their derivatives in each *direction*: the values numbered in `varied`, and the parameters of
    the fourth group. One pass gives them all, and compiling drops the directions that nothing uses.
    """

    history: tuple[str, ...]
    n_values: int
    n_routes: int
    n_amounts: int = 1
    varied: tuple[int, ...] = ()

    @property
    def n_read(self) -> int:
        """The number of inputs in the first three groups."""
        return self.n_values + self.n_routes + len(self.history)

    def varying(self, varied: Sequence[int]) -> "DoseOp":
        """The same operation, with derivatives in these values."""
        op = copy(self)
        op.varied = tuple(varied)
        return op

    def directions(self, inputs: Sequence[Any]) -> list[int]:
        """The places of the inputs in which derivatives are taken."""
        return [*self.varied, *range(self.n_read, len(inputs), self.n_routes + 1)]

    def derivatives(self, inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[int, Any]:
        """The outputs that belong to each direction."""
        size = self.n_amounts
        return {at: outputs[k * size :][:size] for k, at in enumerate(self.directions(inputs), 1)}

    def make_node(self, *inputs: Any) -> Apply:
        """See PyTensor's `Op`."""
        tensors = [pt.as_tensor_variable(x) for x in inputs]
        tensors = [x.astype("int64") if x.dtype.startswith("int") else x for x in tensors]
        count = self.n_amounts * (1 + len(self.directions(inputs)))
        return Apply(self, tensors, [tensors[0].type() for _ in range(count)])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        """See PyTensor's `Op`."""
        return [shapes[0]] * len(node.outputs)

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only the directions are differentiable."""
        connected = self.directions(node.inputs)
        return [[at in connected] * len(node.outputs) for at in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        """The chain rule, row by row."""
        used = [k for k, x in enumerate(cotangents) if not isinstance(x.type, DisconnectedType)]
        gradients = [disconnected_type() for _ in inputs]
        for at, derivatives in self.derivatives(inputs, outputs).items():
            moved = inputs[at + 1 :][: self.n_routes * (at >= self.n_read)]
            unknown = any(np.isnan(getattr(each, "data", 0)).any() for each in moved)
            if unknown or used[-1] >= self.n_amounts:
                reason = "A lag or a bioavailability has no derivative in PyTensor."
                reason = reason if unknown else "Doses and ODEs have first derivatives only."
                gradients[at] = grad_not_implemented(self, at, inputs[at], reason)
                continue
            total = reduce(add, (cotangents[k] * derivatives[k] for k in used))
            single = zip(inputs[at].type.broadcastable, total.type.broadcastable, strict=True)
            axes = [axis for axis, (wanted, found) in enumerate(single) if wanted and not found]
            gradients[at] = total.sum(axes, keepdims=True) if axes else total
        return gradients


@node_rewriter([DoseOp])
def _drop_unused_directions(graph: FunctionGraph, node: Any) -> dict[Any, Any] | None:
    op, derivatives = node.op, node.op.derivatives(node.inputs, node.outputs)
    kept = [at for at, each in derivatives.items() if any(graph.clients[x] for x in each)]
    if len(kept) == len(derivatives):
        return None
    inputs, outputs = node.inputs[: op.n_read], node.outputs[: op.n_amounts]
    for at in kept:
        inputs += node.inputs[at : at + op.n_routes + 1] if at >= op.n_read else []
        outputs += derivatives[at]
    smaller = op.varying([at for at in kept if at < op.n_read]).make_node(*inputs)
    return dict(zip(outputs, smaller.outputs, strict=True))


# In every mode, but not among the rewrites that PyMC makes before it takes a gradient.
optdb.register(
    "pmnlme_drop_unused_directions",
    in2out(_drop_unused_directions),
    *("fast_run", "fast_compile", "minimum_compile"),
    position=0.5,
)
