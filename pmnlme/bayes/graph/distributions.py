"""The distributions of the population's parameters, with coordinates that NUTS samples well.

Each variable is on the scale that `summary` reports. Only its transform knows of the pilot fit,
and a transform does not change the model.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pymc.distributions.transforms import Transform

from pmnlme.bayes.specification import Chosen, Searched, lkj_constant
from pmnlme.curves.params import Param
from pmnlme.runtime.arrays import Array

NORMAL = Param()


@dataclass(frozen=True, eq=False)
class Standardised(Transform):
    """The working value less its prior mean, in standard errors from the pilot's estimate.

    A typical value's prior mean moves with the effects, so this is the average subject's value.
    """

    param: Param
    estimate: Any
    error: Any
    name = "standardised"
    ndim_supp = 0

    def forward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        return (self.param.symbolic_working(value) - inputs[-2] - self.estimate) / self.error

    def backward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        return self.param.symbolic(inputs[-2] + self.estimate + self.error * value)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        working = inputs[-2] + self.estimate + self.error * value
        return self.param.log_slope(working) + np.log(self.error)


def typical_value(name: str, param: Param, mean: Any, sd: float, transform: Any) -> Any:
    """A variable whose working value is Normal(`mean`, `sd`). Chains start at its median."""
    if param.transform == "identity":
        return pm.Normal(name, mean, sd, default_transform=transform)

    def logp(value: Any, mean: Any, sd: Any) -> Any:
        working = param.symbolic_working(value)
        density = pm.logp(pm.Normal.dist(mean, sd), working) - param.log_slope(working)
        return pt.where(pt.isnan(density), -np.inf, density)

    return pm.CustomDist(
        name,
        mean,
        sd,
        logp=logp,
        random=lambda mean, sd, rng=None, size=None: param.natural(rng.normal(mean, sd, size)),
        support_point=lambda rv, size, mean, sd: param.symbolic(mean),
        default_transform=transform,
        class_name=f"{param.transform.capitalize()}Normal",
    )


@dataclass(frozen=True, eq=False)
class Correlations(Transform):
    """The entries (`rows`, `columns`) of a correlation matrix, from their partial correlations.

    The sampler sees the inverse tanh of those. Under an LKJ prior each is an independent Beta
    variable on (-1, 1), with one of these `shapes` (Lewandowski, Kurowicka and Joe 2009).
    """

    size: int
    rows: Array
    columns: Array
    shapes: Array
    eta: float
    name = "partial"
    ndim_supp = 1

    def factor(self, corr: Any) -> Any:
        """The Cholesky factor of the matrix."""
        lower = pt.zeros((self.size, self.size))[self.rows, self.columns].set(corr)
        return pt.linalg.cholesky(lower + lower.T + np.eye(self.size))

    def forward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        factor = self.factor(value)
        rest = factor**2 @ np.tril(np.ones((self.size, self.size)))
        return pt.arctanh(factor[self.rows, self.columns] / rest[self.rows, self.columns] ** 0.5)

    def backward(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        return self._from_partial(pt.tanh(value), pt)

    def log_jac_det(self, value: Any, *inputs: Any) -> Any:
        """See PyMC's `Transform`."""
        return -2 * ((self.shapes - self.eta + 1) * pt.log(pt.cosh(value))).sum()

    def _from_partial(self, partial: Any, math: Any) -> Any:
        place = np.eye(self.size**2)[self.rows * self.size + self.columns]
        entries = (partial @ place).reshape((*tuple(partial.shape)[:-1], self.size, self.size))
        left = math.exp(math.log1p(-(entries**2)) @ np.triu(np.ones((self.size,) * 2), 1) / 2)
        factor = (entries + np.eye(self.size)) * left
        return (factor[..., self.rows, :] * factor[..., self.columns, :]).sum(axis=-1)

    def register(self, name: str, dims: str, transformed: bool) -> Any:
        """The variable, with an LKJ prior on each block of the matrix."""

        def logp(value: Any, _: Any) -> Any:
            volume = 2 * pt.log(pt.diagonal(self.factor(value))).sum()
            return pt.where(pt.isnan(volume), -np.inf, (self.eta - 1) * volume) - constant

        def random(_: Array, rng: Any = None, size: Any = None) -> Array:
            drawn = rng.beta(self.shapes, self.shapes, (*(size or ()), len(self.shapes)))
            return self._from_partial(2 * drawn - 1, np)

        constant = lkj_constant(self.shapes)
        return pm.CustomDist(
            name,
            np.full(len(self.shapes), self.eta),
            logp=logp,
            random=random,
            support_point=lambda rv, size, eta: pt.zeros(eta.shape),
            signature="(p)->(p)",
            default_transform=self if transformed else None,
            dims=dims,
            class_name="LKJCorr",
        )


def spike_and_slab(
    names: tuple[str, str], dims: tuple[str, str], searched: Searched, start: Chosen
) -> tuple[Any, Any]:
    """The indicators, with their rate integrated out, and the effects per sd were they in."""
    pool, slab, inclusion = searched
    first = searched.dense(start, np.zeros(len(pool.matrix)))

    def logp(value: Any) -> Any:
        outside = ((value < 0) | (value > 1)).any()
        total = pt.where(outside, -np.inf, inclusion.logp(value, pt.gammaln))
        return total / len(pool) + pt.zeros(value.shape)

    included = pm.CustomDist(
        names[0],
        logp=logp,
        random=lambda rng=None, size=None: inclusion.random(rng, size),
        support_point=lambda rv, size: pt.constant(first[0]),
        dtype="int64",
        dims=dims[0],
        class_name="BetaBernoulli",
    )
    effects = pm.CustomDist(
        names[1],
        0.0,
        np.sqrt(slab),
        logp=lambda value, mean, sd: pm.logp(pm.Normal.dist(mean, sd), value),
        random=lambda mean, sd, rng=None, size=None: rng.normal(mean, sd, size),
        support_point=lambda rv, size, *_: pt.constant(first[1]),
        dims=dims[1],
        class_name="Normal",
    )
    return included, effects
