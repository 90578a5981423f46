"""What the PyTensor operations that read a dosing history have in common."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op


class HistoryOp(Op):
    """Takes parameters with a row for each observation, and then `n_data` arrays of data.

    Each output has the shape of the first parameter, and depends on the parameters elementwise.
    """

    n_data: int
    n_outputs: int = 1
    relative_step: float

    def make_node(self, *inputs: Any) -> Apply:
        """See PyTensor's `Op`."""
        tensors = [pt.as_tensor_variable(x) for x in inputs]
        tensors = [x.astype("int64") if x.dtype.startswith("int") else x for x in tensors]
        return Apply(self, tensors, [tensors[0].type() for _ in range(self.n_outputs)])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        """See PyTensor's `Op`."""
        return [shapes[0]] * self.n_outputs

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only the parameters are differentiable."""
        count = len(node.inputs) - self.n_data
        return [[index < count] * self.n_outputs for index in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        """Central differences, which spare a second copy of the dosing logic."""
        gradients = []
        for index, value in enumerate(inputs[: -self.n_data]):
            step = self.relative_step * (pt.abs(value) + 1e-3 * pt.eq(value, 0))
            up, down = (
                self.make_node(*inputs[:index], value + move, *inputs[index + 1 :]).outputs
                for move in (step, -step)
            )
            change = sum(
                weight * (high - low)
                for weight, high, low in zip(cotangents, up, down, strict=True)
                if weight.type != disconnected_type
            )
            axes = [axis for axis, single in enumerate(value.type.broadcastable) if single]
            gradients.append((change / (2 * step)).sum(axes, keepdims=True))
        return gradients + [disconnected_type() for _ in range(self.n_data)]
