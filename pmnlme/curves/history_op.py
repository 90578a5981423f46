"""What the PyTensor operations that read a dosing history have in common."""

from collections.abc import Sequence
from typing import Any

import pytensor.tensor as pt
from pytensor.gradient import disconnected_type
from pytensor.graph import Apply, Op


class HistoryOp(Op):
    """A function of a dosing history, whose outputs have the shape of its first input.

    The inputs come in four groups.

    1. `n_values` values with a row for each observation, on which the outputs depend elementwise.
    2. `n_routes` lags and bioavailabilities, with a row for each dose.
    3. The arrays of data named in `history`.
    4. For the gradient alone, each parameter that the routes depend on, followed by the routes
       with that parameter a `step` higher. One difference then serves all of a subject's doses.
    """

    history: tuple[str, ...]
    n_values: int
    n_routes: int
    n_outputs: int = 1
    relative_step: float

    @property
    def n_read(self) -> int:
        """The number of inputs in the first three groups."""
        return self.n_values + self.n_routes + len(self.history)

    def step(self, parameter: Any) -> Any:
        """The move in a parameter of the routes."""
        return self.relative_step * (pt.abs(parameter) + 1e-3)

    def make_node(self, *inputs: Any) -> Apply:
        """See PyTensor's `Op`."""
        tensors = [pt.as_tensor_variable(x) for x in inputs]
        tensors = [x.astype("int64") if x.dtype.startswith("int") else x for x in tensors]
        return Apply(self, tensors, [tensors[0].type() for _ in range(self.n_outputs)])

    def infer_shape(self, node: Apply, shapes: Sequence[Any]) -> list[Any]:
        """See PyTensor's `Op`."""
        return [shapes[0]] * self.n_outputs

    def _differentiable(self, count: int) -> list[int]:
        return [*range(self.n_values), *range(self.n_read, count, self.n_routes + 1)]

    def connection_pattern(self, node: Apply) -> list[list[bool]]:
        """Only the values and the routes' parameters are differentiable."""
        connected = self._differentiable(len(node.inputs))
        return [[index in connected] * self.n_outputs for index in range(len(node.inputs))]

    def pullback(self, inputs: Sequence[Any], outputs: Sequence[Any], cotangents: Any) -> list[Any]:
        """Central differences, which spare a second copy of the dosing logic."""
        gradients = [disconnected_type() for _ in inputs]
        for index in self._differentiable(len(inputs)):
            value = inputs[index]
            if index < self.n_values:
                step = self.relative_step * (pt.abs(value) + 1e-3 * pt.eq(value, 0))
                moves = {index: step}
            else:
                step, nudged = self.step(value), inputs[index + 1 : index + 1 + self.n_routes]
                moves = {at: each - inputs[at] for at, each in enumerate(nudged, self.n_values)}
            read = list(enumerate(inputs[: self.n_read]))
            up, down = (
                self.make_node(*(x + sign * moves[at] if at in moves else x for at, x in read))
                for sign in (1, -1)
            )
            change = sum(
                weight * (high - low)
                for weight, high, low in zip(cotangents, up.outputs, down.outputs, strict=True)
                if weight.type != disconnected_type
            )
            axes = [axis for axis, single in enumerate(value.type.broadcastable) if single]
            gradients[index] = (change / (2 * step)).sum(axes, keepdims=True)
        return gradients
