"""The right-hand side of an ODE, as graphs on plain scalars."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import ancestors, toposort
from pytensor.tensor.elemwise import Elemwise

from pmnlme.curves.switches import regime_in_states, regime_in_time, with_ramps
from pmnlme.curves.tracing import UnsupportedError
from pmnlme.runtime.messages import listing


@dataclass(frozen=True)
class System:
    """What the solver needs to know of a right-hand side.

    Attributes
    ----------
    rates
        From time, the states and the other arguments to the derivatives. If `watched`, there is
        one more state than the user's, whose derivative is `regime_in_states`. If `ramped`, the
        arguments end with the bands of `with_ramps`: a relative one, and one for each state.
    regime
        From two times and the other arguments to `regime_in_time`, if there is one.
    settling
        The states that have a steady state, as against those that only add up others.
    timed
        Whether the derivatives of those depend on time itself.
    """

    rates: FrozenFunctionGraph
    regime: FrozenFunctionGraph | None
    n_arguments: int
    watched: bool
    ramped: bool
    settling: tuple[int, ...]
    timed: bool

    @classmethod
    def trace(
        cls, function: Callable[..., Any], states: Sequence[str], others: Sequence[str]
    ) -> Self:
        """Call the user's function, which takes time and some of these names."""
        clock, *wanted = inspect.signature(function).parameters
        tensors = {name: pt.dscalar(name) for name in [clock, *states, *others]}
        found = function(tensors[clock], **{name: tensors[name] for name in wanted})
        if not isinstance(found, Mapping) or set(found) != set(states):
            raise UnsupportedError(
                f"The right-hand side must return a dict with the keys {listing(states)}."
            )
        scalars = {tensor: ps.float64(name) for name, tensor in tensors.items()}
        rates = _on_scalars([pt.as_tensor_variable(found[name]) for name in states], scalars)
        time, *rest = scalars.values()
        y, arguments, until = rest[: len(states)], rest[len(states) :], ps.float64("until")

        # A state settles if it acts on itself, or on a state that settles.
        reads = [set(ancestors([each])) for each in rates]
        acts = np.array([[state in each for each in reads] for state in y])
        for _ in y:
            acts |= acts @ acts
        settling = np.flatnonzero(acts[:, acts.diagonal()].any(axis=1)).tolist()

        regime, watch = regime_in_time(rates, time, until, y), regime_in_states(rates, y)
        if watch is not None:
            y, rates = [*y, ps.float64("watch")], [*rates, watch]
        relative, *floors = bands = [ps.float64() for _ in range(1 + len(y))]
        widths = {state: relative * abs(state) + x for state, x in zip(y, floors, strict=True)}
        rates[: len(states)] = with_ramps(rates[: len(states)], widths)
        ramped = relative in set(ancestors(rates))
        freeze = FrozenFunctionGraph.from_io
        return cls(
            freeze([time, *y, *arguments, *bands * ramped], rates),
            None if regime is None else freeze([time, until, *arguments], [regime]),
            len(others),
            watch is not None,
            ramped,
            tuple(settling),
            any(time in reads[at] for at in settling),
        )


def _on_scalars(outputs: Sequence[Any], inputs: Mapping[Any, Any]) -> list[Any]:
    """The same graph on plain scalars, which compile to code that allocates nothing."""
    scalars = dict(inputs)

    def scalar(tensor: Any) -> Any:
        if tensor in scalars:
            return scalars[tensor]
        return ps.constant(tensor.data[()], dtype=tensor.dtype)

    for node in toposort(outputs):
        if not isinstance(node.op, Elemwise) or node.outputs[0].ndim:
            raise UnsupportedError(
                f"The right-hand side must be elementwise, but it uses {node.op}."
            )
        lowered = node.op.scalar_op.make_node(*map(scalar, node.inputs))
        scalars |= zip(node.outputs, lowered.outputs, strict=True)
    return [ps.cast(scalar(each), "float64") for each in outputs]
