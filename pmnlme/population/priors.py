"""The priors that a user gives, keyed like the rows of `summary`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import graph_replace
from pytensor.tensor import TensorVariable

from pmnlme.curves.params import Param
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import interpret_graph
from pmnlme.runtime.messages import listing
from pmnlme.runtime.pytensor_internals import FrozenFunctionGraph

# The default priors of `sample`.
LKJ = 2.0
SPREAD = 2.5  # the prior standard deviation of a typical value, in units
_SETTINGS = ("omega", "corr", "inclusion", "slab")


class ScalarPrior:
    """A scalar, continuous PyMC distribution that can also be evaluated in NumPy."""

    def __init__(self, label: str, distribution: Any) -> None:
        import pymc as pm

        from pmnlme.runtime.pymc_internals import rvs_in_graph, support_point, without_checks

        if not (
            isinstance(distribution, TensorVariable)
            and hasattr(getattr(distribution.owner, "op", None), "ndim_supp")
            and distribution.name is None
            and (distribution.ndim, distribution.dtype) == (0, "float64")
        ):
            raise ValueError(
                f"The prior on {label} must be a scalar, continuous PyMC distribution made with "
                f".dist(), such as pm.LogNormal.dist(0, 1); got {distribution!r}."
            )
        self.distribution, values = distribution, pt.dvector("values")
        logp = pm.logp(distribution, values, warn_rvs=False)
        if rvs_in_graph([logp]):
            raise ValueError(
                f"The prior on {label} has random parameters. For hyperpriors, edit the model "
                "that to_pymc returns."
            )
        self._graph = FrozenFunctionGraph.from_io([values], [without_checks(logp)])
        self.inside = float(support_point(distribution).eval(mode="FAST_COMPILE"))
        if not np.isfinite(self.logp(np.array([self.inside]))).all():
            raise ValueError(f"The prior on {label} has invalid parameters.")

    def logp(self, values: Array) -> Array:
        """The log-density of each natural value."""
        return interpret_graph(self._graph)(values)[0]

    def symbolic(self, values: TensorVariable) -> TensorVariable:
        """The same in PyTensor."""
        graph = self._graph.unfreeze()
        return graph_replace(graph.outputs, {graph.inputs[0]: values})[0]

    @cached_property
    def support(self) -> tuple[float, float]:
        """The interval on which the density is positive."""
        return self._edge(-1), self._edge(1)

    def _edge(self, side: int) -> float:
        points = self.inside + side * np.append(0, np.geomspace(1e-12, 1e12, 97)) * (
            abs(self.inside) or 1
        )
        for _ in range(8):
            outside = ~np.isfinite(self.logp(points))
            if not outside.any():
                return side * np.inf
            points = np.linspace(points[outside.argmax() - 1], points[outside.argmax()], 100)
        return float(points[0])

    def __str__(self) -> str:
        from pymc.printing import str_for_dist

        return str_for_dist(self.distribution).split("~ ")[-1]


@dataclass(frozen=True)
class Priors:
    """The checked priors of a model. `lkj` is None unless the user gave it."""

    given: Mapping[str, ScalarPrior] = field(default_factory=dict)
    lkj: float | None = None
    inclusion: Any = None
    slab: Any = None
    omega: ScalarPrior | None = None  # for every omega that has none of its own

    def flattened(self, shared: Sequence[str]) -> Self:
        """Without those on the omegas of these parameters, for when their levels are added in."""
        totals = {f"omega[{name}]" for name in shared}
        return replace(self, given={k: x for k, x in self.given.items() if k not in totals})

    @classmethod
    def read(
        cls, priors: Mapping[str, Any], params: Mapping[str, Param], labels: Sequence[str]
    ) -> Self:
        """From `Model`'s argument and the parameters' own. `labels` are what is estimated."""
        known = [label for label in labels if not label.startswith("corr[")]
        if wrong := [key for key in priors if key not in (*known, *_SETTINGS)]:
            raise ValueError(
                f"priors names {listing(wrong)}; it takes {listing([*known, *_SETTINGS], 40)}."
            )
        own = {name: param.prior for name, param in params.items() if param.prior is not None}
        if twice := set(own) & set(priors):
            raise ValueError(f"{listing(twice)} has a prior both in its Param and in priors.")
        given = {
            key: ScalarPrior(key, value)
            for key, value in (own | dict(priors)).items()
            if key in known
        }
        every = None
        if "omega" in priors and "omega" not in params:
            every = ScalarPrior("omega", priors["omega"])
            omegas = [f"omega[{name}]" for name in params if params[name].omega is None]
            omegas += [label for label in labels if label.startswith("omega[")]
            given = dict.fromkeys(omegas, every) | given
        for label, prior in given.items():
            if label.startswith("omega[") and prior.support[0] < -1e-9 * abs(prior.inside):
                raise ValueError(
                    f"{label} is a standard deviation: give it a positive prior, "
                    "such as HalfNormal."
                )
            if label in params and np.ptp(np.clip(prior.support, *params[label].range)) == 0:
                raise ValueError(
                    f"The prior on {label} lies outside its range, {params[label].range}."
                )
        lkj = priors.get("corr")
        if lkj is not None and not (isinstance(lkj, Real) and float(lkj) >= 1):
            raise ValueError(f"priors['corr'] is the eta of an LKJ prior, at least 1; not {lkj!r}.")
        lkj = None if lkj is None else float(lkj)
        return cls(given, lkj, priors.get("inclusion"), priors.get("slab"), every)
