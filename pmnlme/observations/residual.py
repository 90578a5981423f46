"""How observations scatter around the curve."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import ndtri

from pmnlme.curves.params import Param
from pmnlme.data.records import Records
from pmnlme.runtime.arrays import Array

type Values = Mapping[str, Any]


class ObservationModel(ABC):
    """The response given the curve's value ``f``: its density, simulation and residuals."""

    name: str
    equation: str
    params: Mapping[str, Param]
    columns: Sequence[str] = ()  # of the data; they come among the `values`, as parameters do
    discrete: bool = False
    autocorrelated: bool = False
    integrated: bool = False  # whether the curve is a hazard
    categories: tuple[float, ...] = ()

    @property
    def settings(self) -> dict[str, Any] | None:
        """The arguments that make this model again, but for its parameters; None if one is code."""
        return None

    def for_rows(self, rows: Records) -> Self:
        """With whatever it learns from the fitted rows."""
        return self

    @abstractmethod
    def logp(self, y: Any, f: Any, values: Values) -> TensorVariable:
        """The log-density of an exact observation."""

    @abstractmethod
    def log_tail(self, y: Any, side: Any, f: Any, values: Values) -> TensorVariable:
        """The log-probability of falling below `y` where `side` is 1, and above it where -1."""

    @abstractmethod
    def random(self, f: Any, values: Values, rng: Any, rows: Records | None = None) -> Any:
        """Simulated responses, in NumPy; `f` (..., row) may be the curve at `rows`."""

    @abstractmethod
    def guess(self, rows: Records, f: Array) -> Values:
        """Rough parameters for each column of predictions."""

    def information_root(
        self, inputs: Values, f: Any, values: Values, grad: Any
    ) -> list[Any] | None:
        """Roots of the expected information about `f` and each parameter, if it has a closed form.

        `grad(of, by)` differentiates row by row.
        """
        return None

    def decorrelate(self, inputs: Values, errors: Any, values: Values) -> Any:
        """The linear map of the rows that makes standardised errors (row, set) independent."""
        return errors

    def held_out(self, rows: Records, logp: Array, f: Array, values: Values) -> Array:
        """Each row's log-probability (set, row) given all the others, from `log_density`."""
        return logp

    def check(self, rows: Records) -> tuple[Array, str]:
        """The rows that this model cannot be fitted to, whatever the curve, and why."""
        return np.zeros(len(rows.time), dtype=bool), ""

    def target(self, rows: Records) -> Array:
        """The values of the curve that would suit the responses, to start from; or NaN."""
        return rows.response

    def expected(self, f: Array, values: Values) -> Array:
        """The curve as it is set against the responses."""
        return f

    def weighted(self, y: Array, f: Array, values: Values) -> Array:
        """The errors in units of their standard deviation, here found by simulation."""
        draws = self.random(np.tile(f, (400, 1)), values, np.random.default_rng(0))
        return (y - draws.mean(axis=0)) / np.where(draws.std(axis=0) > 0, draws.std(axis=0), np.nan)

    def iwres(self, rows: Records, f: Array, values: Values) -> Array:
        """Individual weighted residuals, which a censored row does not have."""
        return np.where(rows.censored == 0, self.weighted(rows.response, f, values), np.nan)

    def npde(
        self, rows: Records, simulated: Array, limits: Array, rng: np.random.Generator
    ) -> Array:
        """Normalised prediction distribution errors (Brendel et al. 2006).

        The data are treated exactly like one more simulation, so under the model each value is
        standard normal however few the simulations. A censored value, real or simulated, is
        replaced by a simulated one from beyond the same limit (Nguyen et al. 2012). `limits` holds
        each row's lower and upper one.
        """
        flags = (simulated < limits[0]).astype(np.int8) - (simulated > limits[1])
        series, flags = np.vstack([rows.response, simulated]), np.vstack([rows.censored, flags])
        for side in (1, -1):
            for row in np.flatnonzero(
                (flags == side).any(axis=0) & (flags[1:] == side).any(axis=0)
            ):
                beyond = flags[:, row] == side
                series[beyond, row] = rng.choice(simulated[beyond[1:], row], beyond.sum())
        if self.discrete:
            series += rng.uniform(-0.5, 0.5, series.shape)
        series -= series.mean(axis=0)
        series /= series.std(axis=0) + 1e-300
        below = np.empty(len(rows.time))
        for size in np.unique(rows.counts[rows.counts > 0]):
            at = rows.starts[rows.counts == size, None] + np.arange(size)
            # A long series takes overlapping windows, and each row the one that it is latest in.
            width = size if 2 * size < len(series) else len(series) // 4
            for start in [*range(0, size - width, width // 2 + 1), size - width][::-1]:
                block = series.T[window := at[:, start : start + width]]
                root = np.linalg.cholesky(block @ block.mT / len(series) + 1e-8 * np.eye(width))
                block = np.linalg.inv(root) @ block
                below[window] = (block[..., 1:] < block[..., :1]).sum(axis=-1)
        return ndtri((below + rng.uniform(0.05, 0.95, len(below))) / len(series))

    def impossible(self, y: Array, f: Array) -> tuple[Array, str]:
        """The rows that this model cannot describe, and why."""
        return np.zeros(len(y), dtype=bool), ""

    def log_density(self, rows: Records, inputs: Values, y: Any, f: Any, values: Values) -> Any:
        """The log-probability (row, set), with only the censoring terms that `rows` need."""
        exact = self.logp(y, f, values)
        if not rows.censored.any():
            return exact
        side, limit = inputs["censored"][:, None], inputs["limit"][:, None]
        tail = self.log_tail(y, side, f, values)
        if np.isfinite(rows.limit).any():
            # Placeholders keep the unused branches, and so the gradient, finite.
            bounded = ~pt.isinf(limit)
            beyond = self.log_tail(pt.where(bounded, limit, y), side, f, values)
            tail += pt.log1mexp(pt.where(bounded, beyond - tail, -800.0))
        return pt.where(pt.eq(side, 0), exact, tail)


def root_mean_square(errors: Array) -> Array:
    """Of each column; never exactly zero, as it is used on a log scale."""
    return np.sqrt(np.mean(errors**2, axis=0)) + 1e-150
