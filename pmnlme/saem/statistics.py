"""The stochastic approximation: running statistics that make each subject a Gaussian factor.

Plain SAEM averages the draws of phi. Here they are averaged together with the gradient g and the
information H of the subject's log-likelihood, which define the factor

    log p(y | phi) ~ b'(phi - mean) - (phi - mean)' H (phi - mean) / 2,   b = E[g + H (phi - mean)].

Under that factor z has the covariance ``C = (I + chol' H chol)^-1`` and the mean ``C chol' b``.
Since ``E[chol' g - z] = 0`` (Stein 1981), that mean is the exact conditional mean for any H, and
for a Gaussian likelihood it has no Monte Carlo error at all. What C misses of the conditional
covariance is averaged as `excess`. So the fixed point is the exact maximum, not an approximation.
"""

from typing import Annotated, Any, NamedTuple

import numpy as np

from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import kernel
from pmnlme.saem.algebra import (
    Draws,
    Matrices,
    Matrix,
    Number,
    Vectors,
    by_subject,
    cholesky,
    product,
)


class Statistics(NamedTuple):
    """Running means of phi, g and H for each subject, and `excess` summed over the subjects."""

    phi: Vectors
    gradient: Vectors
    information: Matrices
    excess: Matrix


class Sample(NamedTuple):
    """One iteration's draws with their g, and H averaged over the chains.

    `blind` projects z on the directions in which g says nothing.
    """

    z: Draws
    phi: Draws
    gradient: Draws
    information: Matrices
    blind: Matrix


class Gains(NamedTuple):
    """The weight of the new draws: in all, in H, for each chain, and that as an array."""

    gain: Number
    slow: Number
    each: Number
    spread: Annotated[Any, "chain 1 subject"]


class Conditional(NamedTuple):
    """Each subject's z given its data, and its log marginal likelihood as a quadratic in its mean.

    z has the mean `centre` and the `covariance`, whose inverse is ``factor factor'`` and which is
    ``inverse' inverse``. A change in the mean changes z by ``-pull`` times as much. `gradient` and
    `weight` are as in `GaussianApproximation`.
    """

    centre: Vectors
    covariance: Matrices
    factor: Matrices
    inverse: Matrices
    pull: Matrices
    gradient: Vectors
    weight: Matrices


@kernel
def subject_derivatives(
    gradient: Draws, root: Draws, bounds: Annotated[Any, "subject:int64"], mask: Matrix
) -> list[Any]:
    """Each subject's sums of its observations' gradients, and of ``mask * root root'``."""
    return [by_subject(gradient, bounds), mask * by_subject(product(root, root, "right"), bounds)]


@kernel
def approximate(
    old: Statistics,
    new: Sample,
    gains: Gains,
    before: Vectors,
    mean: Vectors,
    chol: Matrix,
    identity: Matrix,
) -> list[Any]:
    """``s += gain (S(draws) - s)``; returns the `Statistics` and then the `Conditional`.

    `before` is the last conditional mean of z.
    """
    phi = product(new.phi - old.phi, gains.spread, onto=old.phi)
    gradient = product(new.gradient - old.gradient, gains.spread, onto=old.gradient)
    information = old.information + gains.slow * (new.information - old.information)

    felt = product(chol, information, "left")
    factor, inverse = cholesky(product(chol, felt, "both", onto=identity))
    covariance = product(inverse, inverse, "left")
    linear = product(information, phi - mean, onto=gradient)
    centre, pull = product(covariance, product(chol, linear, "left")), product(covariance, felt)
    slope = product(felt, centre, "left", onto=linear, sign=-1)
    weight = product(felt, pull, "left", onto=information, sign=-1)

    # Welford's update of the covariance between z and its estimate from one draw, both negated.
    apart, moved = (product(identity, x, onto=before, sign=-1) for x in (new.z, centre))
    stein = product(chol, new.gradient, "left", onto=new.z, sign=-1)
    drawn = product(apart, product(covariance, stein, onto=apart), "right", total=True)
    replaced = product(new.blind, covariance, "left", total=True, onto=old.excess)
    excess = old.excess + gains.each * drawn - gains.gain * replaced
    excess = product(moved, moved, "right", total=True, onto=excess, sign=-1)
    statistics = [phi, gradient, information, excess]
    return [*statistics, centre, covariance, factor, inverse, pull, slope, weight]


def across_jumps(old: Statistics, new: Sample, jumps: Array, chol: Array, gain: float) -> Sample:
    """Let the draws speak for themselves where Stein's identity fails, as it does at a jump.

    For the parameters `jumps`, g is replaced by a gradient that adds nothing to the draw, and H by
    the information that takes the running variance of the draws for the conditional variance.
    """
    whiten, information = np.linalg.pinv(chol).T[jumps], new.information
    new.gradient[jumps] = np.tensordot(whiten, new.z, 1)
    prior, known = (whiten**2).sum(axis=1)[:, None], old.information[jumps, jumps]
    variance = 1 / (known + prior)
    if gain < 1:
        variance += gain * (((new.phi - old.phi)[jumps] ** 2).mean(axis=1) - variance)
    information[jumps], information[:, jumps] = 0, 0
    information[jumps, jumps] = known + ((1 / variance - prior).clip(min=0) - known) / gain
    return new._replace(blind=(chol[jumps].T @ whiten)[..., None])
