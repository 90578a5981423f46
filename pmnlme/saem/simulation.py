"""The simulation step: Metropolis-Hastings on each subject's random effects.

A subject's values are ``phi = mean + chol z``, and its chains live in ``u``, where
``z = centre + root u`` is the Gaussian approximation to its conditional distribution. One move
draws from that approximation (Karimi, Lavielle and Moulines 2020), and two walk, which serves
where it is poor. Arrays have the axes (effect or param, chain, subject).
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pmnlme.model.evaluator import Density
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import kernel
from pmnlme.saem.algebra import product

_FREEDOM = 5.0  # of the Student draw, whose tails let a chain come home from far away
_DRAWS, _ROW, _NUMBER = "effect chain subject", "1 chain subject", "1 1 1"
_BLOCK = 8  # iterations whose random numbers are drawn at once


class Chains(NamedTuple):
    """Where the chains are, and the approximation that they are measured from."""

    u: Array
    centre: Array
    root: Array


class Move(NamedTuple):
    """The proposal ``keep u + noise``, and the log of the uniform number that decides it."""

    keep: Array
    noise: Array
    threshold: Array


def random_moves(
    rng: np.random.Generator, size: int, chains: int, subjects: int
) -> Iterator[list[Move]]:
    """Each iteration's three moves: an independent draw, a walk in one effect, and one in all."""
    keep, shape = np.array([0.0, 1, 1]).reshape(3, 1, 1, 1), (_BLOCK, 1, chains, subjects)
    while True:
        noise = rng.standard_normal((3, _BLOCK, size, chains, subjects))
        noise[0] *= np.sqrt(_FREEDOM / rng.chisquare(_FREEDOM, shape))
        # The walks are of many lengths, so that nothing needs tuning.
        chosen = rng.integers(size, size=shape) == np.arange(size)[:, None, None]
        noise[1] *= chosen * np.exp(rng.uniform(0, 3, shape))
        noise[2] *= np.exp(rng.uniform(-1.5, 0.3, shape))
        thresholds = -rng.standard_exponential((3, *shape))
        for at in range(_BLOCK):
            yield list(map(Move, keep, noise[:, at], thresholds[:, at]))


@kernel(
    u=_DRAWS,
    keep=_NUMBER,
    noise=_DRAWS,
    centre="effect 1 subject",
    root="effect effect subject",
    mean="param 1 subject",
    chol="param effect 1",
    ones="1 effect 1",
)
def propose(
    u: Any, keep: Any, noise: Any, centre: Any, root: Any, mean: Any, chol: Any, ones: Any
) -> list[Any]:
    """The proposed u with its squared length, that of its z, and its z and phi."""
    u = keep * u + noise
    z = product(root, u, onto=centre)
    return [u, product(ones, u * u), product(ones, z * z), z, product(chol, z, onto=mean)]


@kernel(
    u=_DRAWS,
    new_u=_DRAWS,
    size=_NUMBER,
    keep=_NUMBER,
    **dict.fromkeys(["uu", "zz", "loglik", "new_uu", "new_zz", "new_loglik", "threshold"], _ROW),
)
def accept(
    u: Any,
    uu: Any,
    zz: Any,
    loglik: Any,
    new_u: Any,
    new_uu: Any,
    new_zz: Any,
    new_loglik: Any,
    keep: Any,
    threshold: Any,
    size: Any,
) -> list[Any]:
    """Keep each proposal whose Metropolis-Hastings ratio passes its threshold.

    The target is ``p(y | phi) exp(-z'z / 2)``. An independent draw has the density
    ``(freedom + u'u) ** (-(freedom + size) / 2)``; a walk is symmetric.
    """
    hastings = (1 - keep) * (_FREEDOM + size) / 2 * pt.log((_FREEDOM + new_uu) / (_FREEDOM + uu))
    accepted = new_loglik - loglik - (new_zz - zz) / 2 + hastings > threshold
    pairs = (new_u, u), (new_uu, uu), (new_zz, zz), (new_loglik, loglik)
    return [pt.where(accepted, new, old) for new, old in pairs]


def simulate(
    density: Density, chains: Chains, mean: Array, chol: Array, moves: list[Move]
) -> tuple[Array, Array, Array]:
    """The chains' z, phi and log-likelihoods after these moves."""
    count = len(chains.u)
    place, size = (
        (*chains[1:], mean, chol, np.ones((1, count, 1))),
        np.full((1, 1, 1), float(count)),
    )

    def evaluate(u: Array, keep: Array, noise: Array) -> tuple[Array, ...]:
        *found, _, phi = propose(u, keep, noise, *place)
        return *found, np.ascontiguousarray(density(phi.swapaxes(1, 2)).T[None])

    stay = np.ones((1, 1, 1)), np.zeros(chains.u.shape)
    state = evaluate(chains.u, *stay)
    for keep, noise, threshold in moves:
        state = accept(*state, *evaluate(state[0], keep, noise), keep, threshold, size)
    return *propose(state[0], *stay, *place)[3:], state[3]
