"""How observations scatter around the curve."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmnlme.curves.params import Param
from pmnlme.runtime.arrays import Array

type Values = Mapping[str, Any]


class ObservationModel(ABC):
    """An observation model: a density for the response, given the curve's value ``f``."""

    name: str
    equation: str
    params: Mapping[str, Param]
    discrete: bool = False

    @abstractmethod
    def logp(self, y: Any, f: Any, values: Values) -> TensorVariable:
        """The log-density of an exact observation."""

    @abstractmethod
    def log_tail(self, y: Any, side: Any, f: Any, values: Values) -> TensorVariable:
        """The log-probability of falling below `y` where `side` is 1, and above it where -1."""

    @abstractmethod
    def random(self, f: Any, values: Values, rng: Any) -> Any:
        """Simulated responses, in NumPy."""

    @abstractmethod
    def guess(self, y: Array, f: Array) -> Values:
        """Rough parameters for each column of predictions."""

    def weighted(self, y: Array, f: Array, values: Values) -> Array:
        """The errors in units of their standard deviation, here found by simulation."""
        draws = self.random(np.tile(f, (400, 1)), values, np.random.default_rng(0))
        return (y - draws.mean(axis=0)) / np.where(draws.std(axis=0) > 0, draws.std(axis=0), np.nan)

    def impossible(self, y: Array, f: Array) -> tuple[Array, str]:
        """The rows that this model cannot describe, and why."""
        return np.zeros(len(y), dtype=bool), ""

    def censored_logp(self, y: Any, side: Any, limit: Any, f: Any, values: Values) -> Any:
        """The log-probability of each row; `side` and `limit` are None where the data have none."""
        exact = self.logp(y, f, values)
        if side is None:
            return exact
        tail = self.log_tail(y, side, f, values)
        if limit is not None:
            # Placeholders keep the unused branches, and so the gradient, finite.
            bounded = ~pt.isinf(limit)
            beyond = self.log_tail(pt.where(bounded, limit, y), side, f, values)
            tail += pt.log1mexp(pt.where(bounded, beyond - tail, -800.0))
        return pt.where(pt.eq(side, 0), exact, tail)


def root_mean_square(errors: Array) -> Array:
    """Of each column; never exactly zero, as it is used on a log scale."""
    return np.sqrt(np.mean(errors**2, axis=0)) + 1e-150
