"""Standardised errors that correlate as ``exp(-|t - t'| / tau)``: a continuous-time AR(1) process.

The process is Markov. With ``rho = exp(-gap / tau)``, an error given all those before it is
``N(rho e_previous, 1 - rho^2)`` (Pinheiro and Bates 2000, section 5.3). A `series` is as in
`Records.series`, and errors have the axes (row, set) unless stated otherwise. The functions that
work in NumPy alone take the rows of one output.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmnlme.runtime.arrays import Array

TIME = "autocorrelation_time"
_FAR = 1e150  # stands for the infinite gap before a first row, whose gradient must stay finite


def _step(series: Mapping[str, Any], tau: Any, math: Any) -> tuple[Any, Any, Any]:
    """The gap in units of tau, rho, and the root of ``1 - rho^2``."""
    gap = math.minimum(math.minimum(series["gap"][:, None], _FAR) / tau, 300.0)
    return gap, math.exp(-gap), math.sqrt(-math.expm1(-2 * gap))


def innovations(series: Mapping[str, Any], errors: Any, tau: Any, math: Any) -> tuple[Any, Any]:
    """Independent standard errors, and the spread that they were divided by; NumPy or PyTensor."""
    _, rho, spread = _step(series, tau, math)
    return (errors - rho * errors[series["previous"]]) / spread, spread


def log_dependence(series: Mapping[str, Any], errors: Array, tau: Any) -> Array:
    """What each row's log-density gains from being given the one before."""
    new, spread = innovations(series, errors, tau, np)
    return (errors**2 - new**2) / 2 - np.log(spread)


def information_root(series: Mapping[str, Any], tau: Any) -> Any:
    """Each row's root of the information about tau.

    One part comes through the spread, and is shared with sigma. The part that comes through the
    mean is not, so its sign alternates and their products cancel in the sum over the rows.
    """
    gap, rho, spread = _step(series, tau, pt)
    slope, sign = rho * gap / tau, 1 - 2 * series["turn"][:, None]
    return slope / spread * (sign - np.sqrt(2) * rho / spread)


def correlate(series: Mapping[str, Any], noise: Array, tau: Any) -> Array:
    """The inverse of `innovations`, for noise (..., row)."""
    rho = np.exp(-series["gap"] / tau) * np.ones(noise.shape)
    errors, reach = noise * np.sqrt(1 - rho**2), 1
    # Each round doubles the number of earlier rows that an error has taken in.
    while rho[..., reach:].any():
        errors[..., reach:] += rho[..., reach:] * errors[..., :-reach]
        rho[..., reach:] = rho[..., reach:] * rho[..., :-reach]
        reach *= 2
    return errors


def later_evidence(series: Mapping[str, Any], errors: Array, tau: Array) -> Array:
    """``log p(e | all others) - log p(e | previous)``, by Bayes's rule with the next error."""
    gap, before = series["gap"], errors[series["previous"]]
    after, onward = np.roll(errors, -1, axis=0), np.roll(gap, -1)

    def logp(given: Array, gaps: Array) -> Array:
        _, rho, spread = _step({"gap": gaps}, tau, np)
        return -(((after - rho * given) / spread) ** 2) / 2 - np.log(spread)

    return logp(errors, onward) - logp(before, gap + onward)
