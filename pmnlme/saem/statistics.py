"""The stochastic approximation: running statistics that make each subject a Gaussian factor.

Plain SAEM averages the draws of phi. Here they are averaged together with the gradient g and the
information H of the subject's log-likelihood, which define the factor

    log p(y | phi) ~ b'(phi - mean) - (phi - mean)' H (phi - mean) / 2,   b = E[g + H (phi - mean)].

Under that factor z has the covariance ``C = (I + chol' H chol)^-1`` and the mean ``C chol' b``.
Since ``E[chol' g - z] = 0`` (Stein 1981), that mean is the exact conditional mean for any H, and
for a Gaussian likelihood it has no Monte Carlo error at all. What C misses of the conditional
covariance is averaged as `excess`. So the fixed point is the exact maximum, not an approximation.
"""

from typing import Any, NamedTuple

from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import kernel
from pmnlme.saem.algebra import by_subject, cholesky, product

_VECTOR, _MATRIX, _NUMBER = "param 1 subject", "param param subject", "1 1 1"


class Statistics(NamedTuple):
    """Running means of phi, g and H for each subject, and `excess` summed over the subjects."""

    phi: Array
    gradient: Array
    information: Array
    excess: Array


class Conditional(NamedTuple):
    """Each subject's z given its data, and its log marginal likelihood as a quadratic in its mean.

    z has the mean `centre` and the `covariance`, whose inverse is ``factor factor'`` and which is
    ``inverse' inverse``. A change in the mean changes z by ``-pull`` times as much. `slope` and
    `weight` are as in `GaussianApproximation`.
    """

    centre: Array
    covariance: Array
    factor: Array
    inverse: Array
    pull: Array
    slope: Array
    weight: Array


@kernel(
    mean_phi=_VECTOR, mean_gradient=_VECTOR, information=_MATRIX, excess="effect effect 1",
    z="effect chain subject", phi="param chain subject", gradient="param chain subject", drawn=_MATRIX,
    before="effect 1 subject", mean=_VECTOR, chol="param effect 1", identity="effect effect 1",
    blind="effect effect 1", average="chain 1 subject", gain=_NUMBER, slow_gain=_NUMBER, share=_NUMBER,
)  # fmt: skip
def approximate(
    mean_phi: Any, mean_gradient: Any, information: Any, excess: Any,
    z: Any, phi: Any, gradient: Any, drawn: Any,
    before: Any, mean: Any, chol: Any, identity: Any, blind: Any, average: Any, gain: Any, slow_gain: Any, share: Any,
) -> list[Any]:  # fmt: skip
    """``s += gain (S(draws) - s)``; returns the `Statistics` and then the `Conditional`.

    `before` is the last conditional mean, each chain has a `share` of the draws, and
    `average` holds that times the gain.
    `blind` projects z on the directions in which the gradient says nothing.
    """
    mean_phi = product(phi - mean_phi, average, onto=mean_phi)
    mean_gradient = product(gradient - mean_gradient, average, onto=mean_gradient)
    information += slow_gain * (drawn - information)

    felt = product(chol, information, "left")
    factor, inverse = cholesky(product(chol, felt, "both", onto=identity))
    covariance = product(inverse, inverse, "left")
    linear = product(information, mean_phi - mean, onto=mean_gradient)
    centre, pull = product(covariance, product(chol, linear, "left")), product(covariance, felt)
    slope = product(felt, centre, "left", onto=linear, sign=-1)
    weight = product(felt, pull, "left", onto=information, sign=-1)

    # Welford's update of the covariance between z and its estimate from one draw, both negated.
    apart, moved = (product(identity, x, onto=before, sign=-1) for x in (z, centre))
    estimate = product(covariance, product(chol, gradient, "left", onto=z, sign=-1), onto=apart)
    fresh = product(blind, covariance, "left", total=True, onto=excess)
    excess += gain * (share * product(apart, estimate, "right", total=True) - fresh)
    excess = product(moved, moved, "right", total=True, onto=excess, sign=-1)
    statistics = [mean_phi, mean_gradient, information, excess]
    return [*statistics, centre, covariance, factor, inverse, pull, slope, weight]


@kernel(
    gradient="param chain row", root="param chain row", bounds="subject:int64", mask="param param 1"
)
def subject_derivatives(gradient: Any, root: Any, bounds: Any, mask: Any) -> list[Any]:
    """Each subject's sums of its observations' gradients, and of ``mask * root root'``."""
    return [by_subject(gradient, bounds), mask * by_subject(product(root, root, "right"), bounds)]
