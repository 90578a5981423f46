"""Growth and decay curves."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from pmnlme import Param, template


def _ends(table: pd.DataFrame) -> tuple[float, float]:
    """The mean response over the earliest and the latest fifth of the times."""
    time, response = table["time"].to_numpy(), table["response"].to_numpy()
    early, late = np.quantile(time, [0.2, 0.8])
    return response[time <= early].mean(), response[time >= late].mean()


def _sigmoid_grid(table: pd.DataFrame) -> tuple[Any, Any, Any]:
    """Axes of headroom above the data, midpoints and scales; negative scales for a decline."""
    time = table["time"].to_numpy()
    span = np.ptp(time) or 1.0
    midpoints = time.min() + span * np.linspace(0.05, 0.95, 10)
    scales = span * np.array([0.02, 0.05, 0.1, 0.2, -0.05, -0.15])
    return np.ix_([1.0, 1.3], midpoints, scales)


def _start_logistic(table: pd.DataFrame) -> dict[str, Any]:
    headroom, midpoint, scale = _sigmoid_grid(table)
    plateau = max(_ends(table), key=abs)
    return {"asymptote": plateau * headroom, "midpoint": midpoint, "scale": scale}


@template(asymptote=Param(None, "log"), midpoint=Param(None, "log"), scale=Param(None, "log"))
def logistic(time: Any, asymptote: Any, midpoint: Any, scale: Any) -> Any:
    """Logistic growth.

    f = asymptote / (1 + exp(-(time - midpoint) / scale))
    """
    return asymptote * pt.sigmoid((time - midpoint) / scale)


logistic = logistic.with_starter(_start_logistic)
