"""The compiled step: accept or reject a move, tune its length, and update the statistics."""

from collections.abc import Callable
from functools import cache
from typing import Any

import pytensor.tensor as pt
from pytensor.graph.fg import FrozenFunctionGraph

from pmnlme.model.compiled import compile_graph

_TARGET_ACCEPTANCE = 0.38


@cache
def transition() -> Callable[..., Any]:
    """One Metropolis decision for every subject and chain, then the stochastic approximation.

    The curve enters through the two log-likelihoods, which come from its own compiled graph, so
    this part is compiled once for all models. Axes are (effect, subject, chain). `threshold` is
    the log of a uniform draw, less the log of the Hastings ratio.
    """

    def tensor(name: str, ndim: int) -> Any:
        return pt.tensor(name, dtype="float64", shape=(None,) * ndim)

    phi, proposal, mean, length, first = (
        tensor(name, 3) for name in ("phi", "proposal", "mean", "length", "first")
    )
    loglik, proposed, threshold = (tensor(name, 2) for name in ("loglik", "proposed", "threshold"))
    precision, second = tensor("precision", 3), tensor("second", 4)
    tuning, gain = tensor("tuning", 1), tensor("gain", 0)

    # For symmetric P, x'Px - y'Py = (x - y)'P(x + y).
    apart, together = proposal - phi, proposal + phi - 2 * mean
    penalty = (apart[:, None] * precision[:, :, None, :] * together[None]).sum(axis=(0, 1)) / 2
    accepted = proposed - loglik - penalty > threshold
    moved = pt.where(accepted, proposal, phi)
    outputs = [
        moved,
        pt.where(accepted, proposed, loglik),
        length * (1 + tuning[:, None, None] * (accepted - _TARGET_ACCEPTANCE)),
        first + gain * (moved - first),
        second + gain * (moved[:, None] * moved[None] - second),
    ]
    state = [phi, loglik, length, first, second]
    inputs = [*state, proposal, proposed, threshold, mean, precision, tuning, gain]
    return compile_graph(FrozenFunctionGraph.from_io(inputs, outputs))
