"""An observation model from any PyMC distribution."""

import inspect
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmnlme.curves.params import Param
from pmnlme.data.records import Records
from pmnlme.observations.distribution import Distribution
from pmnlme.observations.residual import ObservationModel, Values, root_mean_square
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import interpret_graph
from pmnlme.runtime.messages import listing
from pmnlme.runtime.pytensor_internals import FrozenFunctionGraph, category_probabilities

_ROWS = 200  # are enough for a start
_IMPOSSIBLE = -1e6  # in place of minus infinity, so that fewer impossible rows are better


class Observation(ObservationModel):
    """A residual model given by a PyMC distribution.

    Parameters
    ----------
    distribution
        Takes the curve's value and then the parameters by name, and returns a ``.dist()``.
        Write it for one observation. Arguments that get no `Param` or number are data columns.
    **params
        A `Param` for each, which never has a random effect, or a number to hold it at. One
        with no start is given one from the data.

    Examples
    --------
    >>> Observation(lambda f, sigma: pm.StudentT.dist(4, mu=f, sigma=sigma),
    ...             sigma=Param(None, "log"))
    >>> Observation(lambda f: pm.Poisson.dist(f))
    >>> Observation(lambda f, n: pm.Binomial.dist(n, logit_p=f))
    >>> Observation(lambda f, top: pm.OrderedLogistic.dist(f, [0, top]), top=Param(None, "log"))
    """

    def __init__(self, distribution: Callable[..., Any], **params: Param | float) -> None:
        from pmnlme.runtime.pymc_internals import distribution_name

        names = list(inspect.signature(distribution).parameters)[1:]
        if set(params) - set(names):
            raise ValueError(
                f"After the curve's value the distribution takes [{listing(names)}], but was "
                f"given [{listing(params)}]."
            )
        self.params = {
            name: replace(value, random=False)
            if isinstance(value, Param)
            else Param(value, random=False, estimate=False)
            for name, value in params.items()
        }
        self.columns = [name for name in names if name not in params]
        self._reads = [*self.params, *self.columns]
        self._distribution = Distribution(distribution, self._reads)
        variable = self._distribution.single()[0]
        self.name = distribution_name(variable)
        self.equation = f"y ~ {self.name}({', '.join(['f', *names])})"
        self.discrete = not variable.dtype.startswith("float")
        shares = category_probabilities(variable)
        self._categories = None if shares is None else shares.type.shape[-1]
        count = 2 if self.name == "Bernoulli" else self._categories
        self.categories = tuple(map(float, range(count or 0)))

    def logp(self, y: Any, f: Any, values: Values) -> TensorVariable:
        """PyMC's log-density, with minus infinity in place of its errors."""
        return self._through("logp", y, f, values)

    def log_tail(self, y: Any, side: Any, f: Any, values: Values) -> TensorVariable:
        """The limit itself belongs to neither tail of a discrete distribution."""
        below = self._through("logcdf", pt.ceil(y) - 1 if self.discrete else y, f, values)
        above = self._through("logccdf", pt.floor(y) if self.discrete else y, f, values)
        return pt.where(side < 0, above, below)

    def _through(self, kind: str, y: Any, f: Any, values: Values) -> TensorVariable:
        try:
            return self._distribution.log_probability(kind, y, f, *map(values.get, self._reads))
        except NotImplementedError:
            raise ValueError(
                f"PyMC has no {kind} for {self.name}, which these data need."
            ) from None

    def random(self, f: Any, values: Values, rng: Any, rows: Records | None = None) -> Any:
        """Simulated responses."""
        arguments = np.array(np.broadcast_arrays(f, *(values[name] for name in self._reads)))
        usable, drawn = np.isfinite(arguments).all(axis=0), np.full(arguments.shape[1:], np.nan)
        drawn[usable] = self._distribution.draw(arguments[:, usable], int(rng.integers(2**31)))
        return drawn

    def guess(self, rows: Records, f: Array) -> Values:
        """A rough maximum of the pooled likelihood, in the parameters that have no start.

        It sets out from the root mean square error, which suits a scale, or from values spread
        in order about the curve, which suit cutpoints.
        """
        y = rows.response[:, None]
        error, params = root_mean_square(y - f), list(self.params.values())
        free = [at for at, param in enumerate(params) if param.start is None]
        if not free:
            return {}
        some = slice(None, None, 1 + len(y) // _ROWS)
        y, f, unit = y[some], f[some], np.maximum(f.std(axis=0), 1)
        columns = [rows.columns[name][some, None] for name in self.columns]

        def loglik(working: Array) -> Array:
            natural = [param.natural(x)[None] for param, x in zip(params, working, strict=True)]
            logp = interpret_graph(self._pointwise)(y, f, *natural, *columns)[0]
            return np.where(np.isfinite(logp), logp, _IMPOSSIBLE).sum(axis=0)

        given = [param.working(error if param.start is None else param.start) for param in params]
        best = np.nan_to_num(np.broadcast_arrays(*given, error)[:-1], posinf=0, neginf=0)
        plain = [at for at in free if params[at].transform == "identity"]
        cutpoints = plain if self.name == "Categorical" else []
        height = loglik(best)

        def consider(which: Any, values: Any) -> None:
            proposed = best.copy()
            proposed[which] = values
            # A small gain is not followed, or a rare zero would send its share to the boundary.
            better = (found := loglik(proposed)) > height + 1
            best[:, better], height[better] = proposed[:, better], found[better]

        spread = unit * (np.arange(len(cutpoints)) - (len(cutpoints) - 1) / 2)[:, None]
        for order in (1, -1) if cutpoints else ():
            consider(cutpoints, np.median(f, axis=0) + order * spread)
        for at in plain:
            consider(at, 0.5)  # it may be a probability
        for step, at, sign in product((2, 2, 1, 1, 0.5), free, (1, -1)):
            if at in plain and not cutpoints:
                consider(at, best[at] * np.exp(sign * step))
            else:
                consider(at, best[at] + sign * step * (unit if at in plain else 1))
        return {name: params[at].natural(best[at]) for at, name in enumerate(self.params)}

    @cached_property
    def _pointwise(self) -> FrozenFunctionGraph:
        y, f, values = pt.dcol("y"), pt.dmatrix("f"), {name: pt.drow(name) for name in self.params}
        values |= {name: pt.dcol(name) for name in self.columns}
        return FrozenFunctionGraph.from_io([y, f, *values.values()], [self.logp(y, f, values)])

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_pointwise"}

    def impossible(self, y: Array, f: Array) -> tuple[Array, str]:
        """Fractions, under a discrete distribution, and categories that it does not have."""
        count = self._categories
        if count is not None:
            problem = f"the {count} categories must be numbered 0 to {count - 1}."
            return ~np.isin(y, range(count)), problem
        return self.discrete & (y != np.round(y)), f"{self.name} responses must be whole numbers."
