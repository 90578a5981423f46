"""Growth and decay curves."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from pmnlme import Param, template

POSITIVE, SIGNED = Param(None, "log"), Param()


def ends(table: pd.DataFrame) -> tuple[float, float]:
    """The mean response over the earliest and the latest tenth of the times."""
    time, response = table["time"].to_numpy(), table["response"].to_numpy()
    early, late = np.quantile(time, [0.1, 0.9])
    return response[time <= early].mean(), response[time >= late].mean()


def _sigmoid_grid(table: pd.DataFrame) -> tuple[Any, ...]:
    """Axes of headroom above the data, midpoints and scales; negative scales for a decline."""
    time = table["time"].to_numpy()
    span = np.ptp(time) or 1.0
    midpoints = time.min() + span * np.linspace(0.05, 0.95, 10)
    return np.ix_([1.0, 1.3], midpoints, span * np.array([0.02, 0.05, 0.1, 0.2, -0.05, -0.15]))


def _rates(table: pd.DataFrame) -> Any:
    """Rates from one that the sampling barely shows to one that it barely catches."""
    time = table["time"].abs()
    return np.geomspace(0.3 / time.max(), 1 / time[time > 0].quantile(0.05), 12)


def _start_sigmoid(table: pd.DataFrame) -> dict[str, Any]:
    headroom, midpoint, scale = _sigmoid_grid(table)
    return {"asymptote": max(ends(table), key=abs) * headroom, "midpoint": midpoint, "scale": scale}


def _start_four_parameter(table: pd.DataFrame) -> dict[str, Any]:
    (first, last), (headroom, midpoint, scale) = ends(table), _sigmoid_grid(table)
    final = first + (last - first) * headroom
    return {"baseline": first, "asymptote": final, "midpoint": midpoint, "scale": abs(scale)}


def _start_asymptotic(table: pd.DataFrame) -> dict[str, Any]:
    (first, last), (before, after, rate) = ends(table), np.ix_([0, 0.3], [0, 0.3, 1], _rates(table))
    return {
        "baseline": first - before * (last - first),
        "asymptote": last + after * (last - first),
        "rate": rate,
    }


def _start_biexponential(table: pd.DataFrame) -> dict[str, Any]:
    size, share, slow, faster = np.ix_(
        ends(table)[0] * np.array([1, 1.6]), [0.03, 0.15, 0.5], _rates(table)[:8], [4, 12, 40]
    )
    # The two phases can swap roles, so only a faster first one is tried.
    return {"A1": size * (1 - share), "k1": slow * faster, "A2": size * share, "k2": slow}


@template(asymptote=POSITIVE, midpoint=POSITIVE, scale=POSITIVE)
def logistic(time: Any, asymptote: Any, midpoint: Any, scale: Any) -> Any:
    """Logistic growth.

    f = asymptote / (1 + exp(-(time - midpoint) / scale))
    """
    return asymptote * pt.sigmoid((time - midpoint) / scale)


@template(baseline=SIGNED, asymptote=SIGNED, midpoint=SIGNED, scale=POSITIVE)
def four_parameter_logistic(
    time: Any, baseline: Any, asymptote: Any, midpoint: Any, scale: Any
) -> Any:
    """A logistic rise or fall between two levels.

    f = baseline + (asymptote - baseline) / (1 + exp(-(time - midpoint) / scale))
    """
    return baseline + (asymptote - baseline) * pt.sigmoid((time - midpoint) / scale)


@template(asymptote=POSITIVE, midpoint=POSITIVE, scale=POSITIVE)
def gompertz(time: Any, asymptote: Any, midpoint: Any, scale: Any) -> Any:
    """Gompertz growth, which is fastest at the midpoint.

    f = asymptote exp(-exp(-(time - midpoint) / scale))
    """
    return asymptote * pt.exp(-pt.exp(pt.minimum((midpoint - time) / scale, 6.5)))


@template(baseline=SIGNED, asymptote=SIGNED, rate=POSITIVE)
def asymptotic(time: Any, baseline: Any, asymptote: Any, rate: Any) -> Any:
    """An exponential approach to a plateau.

    f = asymptote + (baseline - asymptote) exp(-rate time)
    """
    return asymptote + (baseline - asymptote) * pt.exp(-rate * time)


@template(A1=POSITIVE, k1=POSITIVE, A2=POSITIVE, k2=POSITIVE)
def biexponential(time: Any, A1: Any, k1: Any, A2: Any, k2: Any) -> Any:
    """A fast and a slow phase of decay.

    f = A1 exp(-k1 time) + A2 exp(-k2 time)
    """
    return A1 * pt.exp(-k1 * time) + A2 * pt.exp(-k2 * time)


logistic = logistic.with_starter(_start_sigmoid)
four_parameter_logistic = four_parameter_logistic.with_starter(_start_four_parameter)
gompertz = gompertz.with_starter(_start_sigmoid)
asymptotic = asymptotic.with_starter(_start_asymptotic)
biexponential = biexponential.with_starter(_start_biexponential)
