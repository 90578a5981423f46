"""The compiled step: accept or reject a move, tune its length, and update the statistics."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.fg import FrozenFunctionGraph

from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import compile_graph

_TARGET_ACCEPTANCE = 0.38


@cache
def transition() -> Callable[..., Any]:
    """One Metropolis decision for every subject and chain, then the stochastic approximation.

    The curve enters through the two log-likelihoods, which come from its own compiled graph, so
    this part is compiled once for all models. Axes are (effect, subject, chain). `threshold` is
    the log of a uniform draw, less the log of the Hastings ratio.
    """

    def tensor(*axes: int) -> Any:
        shape = tuple(None if axis in axes else 1 for axis in range(4))
        return pt.tensor(dtype="float64", shape=shape)

    phi, proposal, mean, length, first = (tensor(1, 2, 3) for _ in range(5))
    loglik, proposed, threshold = (tensor(2, 3) for _ in range(3))
    precision, second, tuning, gain = tensor(0, 1, 3), tensor(0, 1, 2, 3), tensor(1), tensor()
    phi_across, proposal_across = tensor(0, 2, 3), tensor(0, 2, 3)

    # For symmetric P, x'Px - y'Py = (x - y)'P(x + y).
    terms = (proposal_across - phi_across) * precision * (proposal + phi - 2 * mean)
    accepted = proposed - loglik - terms.sum(axis=(0, 1), keepdims=True) / 2 > threshold
    moved = pt.where(accepted, proposal, phi)
    outputs = [
        moved,
        pt.where(accepted, proposed, loglik),
        length * (1 + tuning * (accepted - _TARGET_ACCEPTANCE)),
        first + gain * (moved - first),
        second + gain * (pt.where(accepted, proposal_across, phi_across) * moved - second),
    ]
    inputs = [
        phi,
        loglik,
        length,
        first,
        second,
        proposal,
        proposed,
        threshold,
        mean,
        precision,
        tuning,
        gain,
    ]
    compiled = compile_graph(
        FrozenFunctionGraph.from_io([*inputs, phi_across, proposal_across], outputs)
    )

    # Each reshape inside the graph would be one more function to compile; outside it is free.
    def step(*values: Array) -> list[Array]:
        shaped = [
            _shaped(value, each.type.shape) for value, each in zip(values, inputs, strict=True)
        ]
        found = compiled(*shaped, values[0][:, None], values[5][:, None])
        return [new.reshape(old.shape) for new, old in zip(found, values, strict=False)]

    return step


def _shaped(value: Array, shape: tuple[int | None, ...]) -> Array:
    sizes = iter(value.shape)
    return value.reshape([size or next(sizes) for size in shape])
