"""The subjects' parameters, in coordinates that NUTS samples well on rich and sparse data alike.

NUTS sees how far each value is from where its own data and the population put it, in conditional
standard deviations. That is the centred form for a subject with much data and the non-centred form
for one with little. It is a change of variables, so the model is untouched.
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
class Conditioned(Transform):
    """Each subject's data as one normal `estimate` of each effect, with its `precision`.

    The variable's last inputs are its mean and its Cholesky factor.
    """

    estimate: Array
    precision: Array
    pattern: Array
    name = "conditioned"
    ndim_supp = 2

    @classmethod
    def from_fit(cls, near: GaussianApproximation, variance: Array, term: RandomTerm) -> Self:
        """From a fit's approximation, given a variance for each parameter."""
        random, pattern = term.random, term.pattern
        there = near.moved(near.mean, np.diag(variance * np.diag(pattern)))
        variance = variance[random]
        weight = np.einsum("njj->nj", there.weight)[:, random]
        share = np.nan_to_num(weight * variance).clip(0, 1 - 1e-12)
        pull = variance * np.nan_to_num(there.gradient[:, random]) / share.clip(min=0.1)
        precision = share / (1 - share) / variance
        return cls(there.mean[:, random] + pull, precision, pattern[np.ix_(random, random)])

    def _blend(self, j: int, centre: Any, sd: Any) -> tuple[Any, Any]:
        kept = 1 / (1 + sd**2 * self.precision[:, j])
        return kept * (centre - self.estimate[:, j]) + self.estimate[:, j], sd * kept**0.5

    def forward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        steps, columns = _walk(inputs[-2], inputs[-1], self.pattern, lambda j, *_: value[:, j]), []
        for j, (centre, sd, phi) in enumerate(steps):
            location, scale = self._blend(j, centre, sd)
            columns.append((phi - location) / scale)
        return pt.stack(columns, axis=1)

    def backward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""

        def column(j: int, centre: Any, sd: Any) -> Any:
            location, scale = self._blend(j, centre, sd)
            return location + scale * value[:, j]

        steps = _walk(inputs[-2], inputs[-1], self.pattern, column)
        return pt.stack([phi for _, _, phi in steps], axis=1)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """The Jacobian is triangular."""
        scales = (self._blend(j, 0.0, inputs[-1][j, j])[1] for j in range(len(self.pattern)))
        return sum(pt.log(each).sum() for each in scales)


def normal_rows(
    name: str, mean: Any, chol: Any, pattern: Array, transform: Conditioned | None, dims: Any
) -> Any:
    """Register rows ``N(mean_i, chol chol')``: the subjects, or the groups of a level."""

    def logp(value: Any, mean: Any, chol: Any) -> Any:
        steps = _walk(mean, chol, pattern, lambda j, *_: value[:, j])
        density = sum(
            (-0.5 * ((phi - centre) / sd) ** 2 - pt.log(sd * np.sqrt(2 * np.pi))).sum()
            for centre, sd, phi in steps
        )
        # Where phi cannot be told from its mean in floating point, a chain would be trapped.
        return pt.where(pt.all(pt.diagonal(chol) > 1e-11 * pt.abs(mean[0])), density, -np.inf)

    def random(mean: Array, chol: Array, rng: Any = None, size: Any = None) -> Array:
        return mean + rng.standard_normal((*(size or ()), *mean.shape[-2:])) @ chol.mT

    def support_point(rv: Any, size: Any, mean: Any, chol: Any) -> Any:
        return mean if transform is None else transform.backward(pt.zeros(mean.shape), mean, chol)

    return pm.CustomDist(
        name,
        mean,
        chol,
        logp=logp,
        random=random,
        support_point=support_point,
        signature="(n,r),(r,r)->(n,r)",
        default_transform=transform,
        dims=dims,
        class_name="MvNormal",
    )
