"""The maximisation step: Fisher scoring in the linear mixed model that the statistics define.

EM climbs as if the random effects had been seen, and crawls where the data say little about them.
Scoring uses the information that is really there. The Cholesky factor of Omega moves by
``chol (I + E)``, with E triangular, which is a parameter expansion (Liu, Rubin and Wu 1998): it
keeps Omega positive, and a variance of any size can shrink or grow by the same factor in a step.
"""

from typing import Any

import pytensor.tensor as pt

from pmnlme.runtime.compiler import kernel
from pmnlme.saem.algebra import cholesky, product

_NUMBER, _VECTOR, _MATRIX = "1 1 1", "entry 1 1", "entry entry 1"
_EACH = "effect effect subject"
_PICK = "entry effect 1"


@kernel(
    slope="param 1 subject",
    weight="param param subject",
    centre="effect 1 subject",
    covariance=_EACH,
    excess="effect effect 1",
    design="param entry subject",
    rows=_PICK,
    columns=_PICK,
    identity="effect effect 1",
    ones="effect 1 1",
    same=_MATRIX,
)
def scores(
    slope: Any,
    weight: Any,
    centre: Any,
    covariance: Any,
    excess: Any,
    design: Any,
    rows: Any,
    columns: Any,
    identity: Any,
    ones: Any,
    same: Any,
) -> list[Any]:
    """The score and information of the coefficients, then those of the free entries of E.

    For the coefficients they are ``sum X' slope`` and ``sum X' weight X``. With W = I - C, entry
    jk has the score ``sum (E[z z'] - I)_jk``, and the information ``sum W_jl W_km + W_jm W_kl``
    with entry lm. `rows` and `columns` pick each entry's j and k.
    """
    explained = identity - covariance
    by_row, by_column = product(rows, explained), product(columns, explained)
    across = [
        product(one, other, "right") for one in (rows, columns) for other in (by_row, by_column)
    ]
    second = product(centre, centre, "right", total=True, onto=excess)
    second = product(identity, explained, total=True, onto=second, sign=-1)
    # The excess is symmetric only on average.
    picked = (product(rows, second) * columns + product(columns, second) * rows) / 2
    return [
        product(design, slope, "left", total=True),
        product(design, product(weight, design), "left", total=True),
        product(picked, ones),
        product(same, across[0] * across[3] + across[1] * across[2], total=True),
    ]


@kernel(score=_VECTOR, information=_MATRIX, radius=_VECTOR, identity=_MATRIX, ones=_VECTOR)
def scoring_step(score: Any, information: Any, radius: Any, identity: Any, ones: Any) -> list[Any]:
    """``information^-1 score``, damped so that no entry moves by more than its `radius`.

    Also returns the damped information. Only an entry that asks for more than its radius is
    damped, so a variance on its way to zero does not hold the others back.
    """
    own = product(information * identity, ones)
    damping = pt.maximum(pt.abs(score) / radius - own, 0) + 0.005 / radius**2 + 1e-12 * own
    information += identity * damping
    inverse = cholesky(information)[1]
    step = product(inverse, product(inverse, score), "left")
    length = pt.sqrt(product(step / radius, step / radius, "left"))
    return [pt.clip(step / pt.maximum(length / 2, 1), -radius, radius), information]


@kernel(
    z="effect chain subject",
    proposed="effect 1 subject",
    centre="effect 1 subject",
    factor=_EACH,
    inverse=_EACH,
    pull="effect param subject",
    shift="param 1 subject",
    expansion="effect effect 1",
    gain=_NUMBER,
)
def follow(
    z: Any,
    proposed: Any,
    centre: Any,
    factor: Any,
    inverse: Any,
    pull: Any,
    shift: Any,
    expansion: Any,
    gain: Any,
) -> list[Any]:
    """The `Chains` and conditional means, once the means have moved by `shift` and chol by `expansion`.

    The chains move as the conditional means do, so they need no time to catch up. The centre of
    the proposals follows only by `gain`: one that leant on the latest draw would bias the next.
    """
    proposed += gain * (centre - proposed)
    root = cholesky(product(expansion, expansion, "left"))[1]
    undo = product(product(root, root, "left"), expansion, "right")
    after = [product(undo, product(pull, shift, onto=x, sign=-1)) for x in (proposed, centre)]
    return [
        product(factor, z - proposed, "left"),
        after[0],
        product(undo, inverse, "right"),
        after[1],
    ]
