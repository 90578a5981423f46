"""The subjects' parameters, in coordinates that sample well on rich and sparse data alike.

The sampler sees how far each value is from where its own data and the population put it, in
conditional standard deviations. That is the centred form for a subject with much data and the
non-centred form for one with little. It is a change of variables, so the model is untouched.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array


def _walk(
    mean: Any, chol: Any, pattern: Array, value: Callable[[int, Any, Any], Any]
) -> Iterator[tuple[Any, Any, Any]]:
    """Visit the effects in order, yielding each one's conditional mean, sd and `value`."""
    standard: list[Any] = []
    for j in range(len(pattern)):
        centre = sum((chol[j, k] * standard[k] for k in range(j) if pattern[j, k]), mean[:, j])
        phi = value(j, centre, chol[j, j])
        standard.append((phi - centre) / chol[j, j])
        yield centre, chol[j, j], phi


@dataclass(frozen=True, eq=False)
class Conditioned:
    """Each subject's data as one normal `estimate` of each effect, with its `precision`."""

    estimate: Any
    precision: Any
    pattern: Array

    @classmethod
    def from_fit(cls, near: GaussianApproximation, variance: Array, term: RandomTerm) -> Self:
        """From a fit's approximation, given a variance for each parameter."""
        random, pattern = term.random, term.pattern
        there = near.moved(near.mean, np.diag(variance * np.diag(pattern)))
        variance = variance[random]
        share = np.nan_to_num(np.einsum("njj->nj", there.weight)[:, random] * variance).clip(
            0, 1 - 1e-12
        )
        estimate = there.mean[:, random] + variance * np.nan_to_num(
            there.gradient[:, random]
        ) / share.clip(min=0.1)
        return cls(estimate, share / (1 - share) / variance, pattern[np.ix_(random, random)])

    def _blend(self, j: int, centre: Any, sd: Any) -> tuple[Any, Any]:
        kept = 1 / (1 + self.precision[:, j] * sd**2)
        return self.estimate[:, j] + kept * (centre - self.estimate[:, j]), sd * kept**0.5

    def to_latent(self, phi: Any, mean: Any, chol: Any) -> list[Any]:
        """The columns that the sampler sees; for NumPy or PyTensor."""
        columns = []
        for j, (centre, sd, value) in enumerate(
            _walk(mean, chol, self.pattern, lambda j, *_: phi[:, j])
        ):
            location, scale = self._blend(j, centre, sd)
            columns.append((value - location) / scale)
        return columns

    def to_phi(self, latent: Any, mean: Any, chol: Any) -> list[Any]:
        """The inverse of `to_latent`."""

        def value(j: int, centre: Any, sd: Any) -> Any:
            location, scale = self._blend(j, centre, sd)
            return location + scale * latent[:, j]

        return [phi for _, _, phi in _walk(mean, chol, self.pattern, value)]

    def log_volume(self, chol: Any) -> Any:
        """The log-determinant of `to_phi`, which is triangular."""
        return sum(
            pt.log(self._blend(j, 0.0, chol[j, j])[1]).sum() for j in range(len(self.pattern))
        )


@dataclass(frozen=True, eq=False)
class ConditionedTransform(Transform):
    """`Conditioned` for PyMC. The variable's last inputs are mean, chol, estimate and precision."""

    pattern: Array
    name = "conditioned"
    ndim_supp = 2

    def forward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        return pt.stack(
            Conditioned(inputs[-2], inputs[-1], self.pattern).to_latent(value, *inputs[-4:-2]),
            axis=1,
        )

    def backward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        return pt.stack(
            Conditioned(inputs[-2], inputs[-1], self.pattern).to_phi(value, *inputs[-4:-2]), axis=1
        )

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        return Conditioned(inputs[-2], inputs[-1], self.pattern).log_volume(inputs[-3])


def subject_values(name: str, mean: Any, chol: Any, sites: Conditioned, dims: Any) -> Any:
    """Register ``phi_i ~ N(mean_i, chol chol')``. The sites ride along only for the transform.

    The rows are subjects, or the groups of a level.
    """
    pattern, transform = sites.pattern, ConditionedTransform(sites.pattern)

    def logp(value: Any, mean: Any, chol: Any, *_: Any) -> Any:
        steps = _walk(mean, chol, pattern, lambda j, *_: value[:, j])
        density = sum(
            (-0.5 * ((phi - centre) / sd) ** 2 - pt.log(sd * np.sqrt(2 * np.pi))).sum()
            for centre, sd, phi in steps
        )
        # Where phi cannot be told from its mean in floating point, a chain would be trapped.
        return pt.where(pt.all(pt.diagonal(chol) > 1e-11 * pt.abs(mean[0])), density, -np.inf)

    def random(mean: Array, chol: Array, *_: Any, rng: Any = None, size: Any = None) -> Array:
        return mean + rng.standard_normal((*(size or ()), *mean.shape[-2:])) @ chol.mT

    def support_point(rv: Any, size: Any, *inputs: Any) -> Any:
        return transform.backward(pt.zeros(inputs[0].shape), *inputs)

    return pm.CustomDist(
        name,
        mean,
        chol,
        sites.estimate,
        sites.precision,
        logp=logp,
        random=random,
        support_point=support_point,
        signature="(n,r),(r,r),(n,r),(n,r)->(n,r)",
        default_transform=transform,
        dims=dims,
        class_name="MvNormal",
    )
