"""An observation model from any PyMC distribution."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import rewrite_graph
from pytensor.tensor import TensorVariable

from pmnlme.data.cells import Array, listing
from pmnlme.model.params import Param
from pmnlme.model.residual import Residual, Values, root_mean_square


class Observation(Residual):
    """A residual model given by a PyMC distribution.

    Parameters
    ----------
    distribution
        Takes the curve's value and then the parameters by name, and returns a ``.dist()``.
    **params
        A `Param` for each, which never has a random effect, or a number to hold it at. One
        with no start begins at the root mean square error, which suits a scale.

    Examples
    --------
    >>> Observation(lambda f, sigma: pm.StudentT.dist(4, mu=f, sigma=sigma),
    ...             sigma=Param(None, "log"))
    >>> Observation(lambda f: pm.Poisson.dist(f))
    """

    def __init__(self, distribution: Callable[..., Any], **params: Param | float) -> None:
        names = list(inspect.signature(distribution).parameters)[1:]
        if set(names) != set(params):
            raise ValueError(
                f"After the curve's value the distribution takes [{listing(names)}], but was "
                f"given [{listing(params)}]. Give each a Param or a number."
            )
        self._distribution = distribution
        self.params = {
            name: replace(value, random=False)
            if isinstance(value, Param)
            else Param(value, random=False, estimate=False)
            for name, value in params.items()
        }
        probe = distribution(pt.matrix("f"), **{name: pt.matrix(name) for name in names})
        op = getattr(getattr(probe, "owner", None), "op", None)
        if getattr(op, "ndim_supp", None) != 0:
            raise ValueError(
                "The observation model must return a univariate PyMC distribution made with "
                ".dist(), such as pm.Poisson.dist(f)."
            )
        self.name = getattr(op, "_print_name", (type(op).__name__,))[0]
        self.equation = f"y ~ {self.name}({', '.join(['f', *names])})"
        self.discrete = not probe.dtype.startswith("float")

    def logp(self, y: Any, f: Any, values: Values) -> TensorVariable:
        """PyMC's log-density, with minus infinity in place of its errors."""
        return self._through("logp", y, f, values)

    def log_tail(self, y: Any, side: Any, f: Any, values: Values) -> TensorVariable:
        """The limit itself belongs to neither tail of a discrete distribution."""
        below = self._through("logcdf", pt.ceil(y) - 1 if self.discrete else y, f, values)
        above = self._through("logccdf", pt.floor(y) if self.discrete else y, f, values)
        return pt.where(side < 0, above, below)

    def _through(self, function: str, y: Any, f: Any, values: Values) -> TensorVariable:
        import pymc as pm

        variable = self._distribution(f, **values)
        try:
            graph = getattr(pm, function)(variable, pt.second(f, y).astype(variable.dtype))
        except NotImplementedError:
            raise ValueError(
                f"PyMC has no {function} for {self.name}, which these data need."
            ) from None
        return without_checks(graph)

    def random(self, f: Any, values: Values, rng: Any) -> Any:
        """Simulated responses."""
        import pymc as pm

        usable = np.isfinite(f)
        chosen = {
            name: np.broadcast_to(value, usable.shape)[usable] for name, value in values.items()
        }
        drawn = np.full(usable.shape, np.nan)
        variable = self._distribution(pt.constant(np.asarray(f)[usable]), **chosen)
        drawn[usable] = pm.draw(variable, random_seed=int(rng.integers(2**31)), mode="FAST_COMPILE")
        return drawn

    def guess(self, y: Array, f: Array) -> Values:
        """The root mean square error."""
        return dict.fromkeys(self.params, root_mean_square(y - f))

    def impossible(self, y: Array, f: Array) -> tuple[Array, str]:
        """Fractions, under a discrete distribution."""
        return self.discrete & (y != np.round(y)), f"{self.name} responses must be whole numbers."


def without_checks(graph: TensorVariable) -> TensorVariable:
    """A PyMC log-density in which an invalid parameter rejects that element alone.

    PyMC raises if any element is invalid, which would stop a whole batch of proposals.
    """
    from pymc.logprob.utils import CheckParameterValue
    from pytensor.graph.rewriting.basic import dfs_rewriter, node_rewriter

    @node_rewriter([CheckParameterValue])
    def by_element(fgraph: Any, node: Any) -> list[TensorVariable]:
        value, *conditions = node.inputs
        for condition in conditions:
            for test in _elementwise_tests(condition):
                value = pt.where(test, value, -np.inf)
        return [value.astype(node.outputs[0].dtype)]

    return rewrite_graph(graph, include=(), custom_rewrite=dfs_rewriter(by_element), clone=True)


def _elementwise_tests(condition: TensorVariable) -> list[TensorVariable]:
    """Undo the ``all`` that PyMC wraps around its conditions."""
    wrappers = ("All", "MakeVector", "ScalarFromTensor", "TensorFromScalar")
    if condition.owner is None or type(condition.owner.op).__name__ not in wrappers:
        return [condition]
    return [test for inner in condition.owner.inputs for test in _elementwise_tests(inner)]
