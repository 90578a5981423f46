"""The simulation step: Metropolis-Hastings on each subject's random effects.

A subject's values are ``phi = mean + chol z``, and its chains live in ``u``, where
``z = centre + root u`` is the Gaussian approximation to its conditional distribution. One move
draws from that approximation (Karimi, Lavielle and Moulines 2020), and two walk, which serves
where it is poor. Arrays have the axes (effect or param, chain, subject).
"""

from collections.abc import Iterator
from typing import Annotated, Any, NamedTuple

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply

from pmnlme.model.evaluator import Density
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import NumbaOp, kernel
from pmnlme.saem.algebra import (
    ARRAY,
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

_FREEDOM = 4.0  # of the Student draw, whose tails let a chain come home from far away


class Chains(NamedTuple):
    """Where the chains are, and the approximation that they are measured from."""

    u: Draws
    centre: Vectors
    root: Matrices


class Place(NamedTuple):
    """What takes u to z and to phi, and a row of ones that adds up over the effects."""

    centre: Vectors
    root: Matrices
    mean: Vectors
    chol: Matrix
    ones: Annotated[Any, "1 effect 1"]


class Move(NamedTuple):
    """The proposal ``keep u + noise``."""

    keep: Number
    noise: Draws


class Rule(NamedTuple):
    """What decides a proposal: the log of a uniform number, and the power in its Hastings term."""

    threshold: PerChain
    power: Number


class Position(NamedTuple):
    """A value of u, with what the Metropolis-Hastings ratio needs: u'u, z'z and log p(y | phi)."""

    u: Draws
    uu: PerChain
    zz: PerChain
    loglik: PerChain


def _noise(rng: np.random.Generator, like: Array) -> tuple[Array, ...]:
    size, chains, subjects = like.shape
    draw, one, walk = np.empty(like.shape), np.empty(like.shape), np.empty(like.shape)
    shape = 1, chains, subjects
    first, second, third = np.empty(shape), np.empty(shape), np.empty(shape)
    for c in range(chains):
        for n in range(subjects):
            # A chi-square is twice a sum of exponentials.
            spread = np.sqrt(
                _FREEDOM / 2 / (rng.standard_exponential() + rng.standard_exponential())
            )
            # The walks are of many lengths, so that nothing needs tuning.
            place = rng.random() * size
            length = np.exp(place - int(place))
            for j in range(size):
                draw[j, c, n] = spread * rng.standard_normal()
                one[j, c, n] = (
                    length * length * length * rng.standard_normal() if j == int(place) else 0.0
                )
                walk[j, c, n] = 0.22 * length * length * rng.standard_normal()
            first[0, c, n] = -rng.standard_exponential()
            second[0, c, n] = -rng.standard_exponential()
            third[0, c, n] = -rng.standard_exponential()
    return draw, one, walk, first, second, third


class _Noise(NumbaOp):
    __props__, routine, signature = (), _noise, (numba.typeof(np.random.default_rng()), ARRAY)

    def make_node(self, rng: Any, like: Any) -> Apply:
        return Apply(self, [rng, like], [like.type() for _ in range(6)])


@kernel
def noise(rng: np.random.Generator, like: Draws) -> list[Any]:
    """The noise of an independent draw, a walk in one effect and one in all; their thresholds."""
    return _Noise()(rng, like)


def random_moves(
    rng: np.random.Generator, size: int, chains: int, subjects: int
) -> Iterator[tuple[list[Move], list[Rule]]]:
    """Each iteration's three moves.

    An independent draw has the density ``(freedom + u'u) ** -power``; a walk is symmetric.
    """
    keep, like = list(np.array([0.0, 1, 1]).reshape(3, 1, 1, 1)), np.empty((size, chains, subjects))
    power = [(_FREEDOM + size) / 2 * (1 - each) for each in keep]
    while True:
        drawn = noise(rng, like)
        yield list(map(Move, keep, drawn)), list(map(Rule, drawn[3:], power))


def accept(old: Position, new: Position, rule: Rule) -> Position:
    """Keep each proposal whose Metropolis-Hastings ratio passes its threshold.

    The target is ``p(y | phi) exp(-z'z / 2)``.
    """
    hastings = rule.power * pt.log((_FREEDOM + new.uu) / (_FREEDOM + old.uu))
    passes = new.loglik - old.loglik - (new.zz - old.zz) / 2 + hastings > rule.threshold
    return Position(*(pt.where(passes, x, y) for x, y in zip(new, old, strict=True)))


@kernel
def transition(old: Position, new: Position, rule: Rule, move: Move, place: Place) -> list[Any]:
    """Decide on `new` and propose again. Returns the `Position`; the next u, u'u, z'z, z, phi."""
    at = accept(old, new, rule)
    u = move.keep * at.u + move.noise
    z = product(place.root, u, onto=place.centre)
    squares = [product(place.ones, x * x) for x in (u, z)]
    return [*at, u, *squares, z, product(place.chol, z, onto=place.mean)]


def simulate(
    density: Density, chains: Chains, mean: Array, chol: Array, moves: tuple[list[Move], list[Rule]]
) -> tuple[Array, Array, Array]:
    """The chains' z, phi and log-likelihoods after these moves."""
    (proposals, rules), (u, centre, root) = moves, chains
    place = Place(centre, root, mean, chol, np.ones((1, len(u), 1)))
    stay = Move(proposals[-1].keep, np.zeros(u.shape))
    # Staying put gives the first position its density, and the last one its z and phi.
    old = new = Position(u, *[stay.noise[:1]] * 3)
    for turn, move in enumerate([stay, *proposals, stay]):
        found = transition(old, new, rules[turn - 2], move, place)
        if turn > len(proposals):
            break
        new = Position._make([*found[4:7], np.ascontiguousarray(density(found[8].mT).T[None])])
        old = Position(*found[:4]) if turn else new
    return found[7], found[8], found[3]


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
