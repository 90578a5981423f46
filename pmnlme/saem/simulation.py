"""The simulation step: Metropolis-Hastings on each subject's random effects.

A subject's values are ``phi = mean + chol z``, and its chains live in ``u``, where
``z = centre + root u`` is the Gaussian approximation to its conditional distribution. One move
draws from that approximation (Karimi, Lavielle and Moulines 2020), and two walk, which serves
where it is poor. Arrays have the axes (effect or param, chain, subject).
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pmnlme.model.evaluator import Density
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import kernel
from pmnlme.saem.algebra import (
    Draws,
    Matrices,
    Matrix,
    Number,
    PerChain,
    Vectors,
    cholesky,
    product,
)
from pmnlme.saem.statistics import Conditional

_FREEDOM = 5.0  # of the Student draw, whose tails let a chain come home from far away
_BLOCK = 8  # iterations whose random numbers are drawn at once


class Chains(NamedTuple):
    """Where the chains are, and the approximation that they are measured from."""

    u: Draws
    centre: Vectors
    root: Matrices


class Move(NamedTuple):
    """The proposal ``keep u + noise``, and the log of the uniform number that decides it."""

    keep: Number
    noise: Draws
    threshold: PerChain


class Position(NamedTuple):
    """A value of u, with what the Metropolis-Hastings ratio needs: u'u, z'z and log p(y | phi)."""

    u: Draws
    uu: PerChain
    zz: PerChain
    loglik: PerChain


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


@kernel
def propose(
    chains: Chains, move: Move, mean: Vectors, chol: Matrix, ones: Annotated[Any, "1 effect 1"]
) -> list[Any]:
    """The proposed u, u'u, z'z, z and phi."""
    u = move.keep * chains.u + move.noise
    z = product(chains.root, u, onto=chains.centre)
    return [u, product(ones, u * u), product(ones, z * z), z, product(chol, z, onto=mean)]


@kernel
def accept(old: Position, new: Position, move: Move, size: Number) -> list[Any]:
    """Keep each proposal whose Metropolis-Hastings ratio passes its threshold.

    The target is ``p(y | phi) exp(-z'z / 2)``. An independent draw of `size` effects has the
    density ``(freedom + u'u) ** (-(freedom + size) / 2)``; a walk is symmetric.
    """
    hastings = (_FREEDOM + size) / 2 * pt.log((_FREEDOM + new.uu) / (_FREEDOM + old.uu))
    ratio = new.loglik - old.loglik - (new.zz - old.zz) / 2 + (1 - move.keep) * hastings
    return [pt.where(ratio > move.threshold, x, y) for x, y in zip(new, old, strict=True)]


def simulate(
    density: Density, chains: Chains, mean: Array, chol: Array, moves: list[Move]
) -> tuple[Array, Array, Array]:
    """The chains' z, phi and log-likelihoods after these moves."""
    u, centre, root = chains
    place, size = (mean, chol, np.ones((1, len(u), 1))), np.full((1, 1, 1), float(len(u)))

    def reach(u: Array, move: Move) -> Position:
        u, uu, zz, _, phi = propose(Chains(u, centre, root), move, *place)
        return Position(u, uu, zz, np.ascontiguousarray(density(phi.swapaxes(1, 2)).T[None]))

    stay = Move(np.ones((1, 1, 1)), np.zeros(u.shape), moves[0].threshold)
    at = reach(u, stay)
    for move in moves:
        at = Position(*accept(at, reach(at.u, move), move, size))
    z, phi = propose(Chains(at.u, centre, root), stay, *place)[3:]
    return z, phi, at.loglik


@kernel
def follow(
    z: Draws, proposed: Vectors, found: Conditional, shift: Vectors, expansion: Matrix, gain: Number
) -> list[Any]:
    """The `Chains` and conditional means, once the means move by `shift` and chol by `expansion`.

    The chains move as the conditional means do, so they need no time to catch up. The centre of
    the proposals follows only by `gain`: one that leant on the latest draw would bias the next.
    """
    proposed += gain * (found.centre - proposed)
    root = cholesky(product(expansion, expansion, "left"))[1]
    undo = product(product(root, root, "left"), expansion, "right")
    new_proposed, new_centre = (
        product(undo, product(found.pull, shift, onto=x, sign=-1)) for x in (proposed, found.centre)
    )
    u = product(found.factor, z - proposed, "left")
    return [u, new_proposed, product(undo, found.inverse, "right"), new_centre]
