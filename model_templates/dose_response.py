"""Effect against concentration. The column given to `Data` as time holds the concentration."""

from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from model_templates.growth import POSITIVE, SIGNED, ends
from pmnlme import Param, template


def _start(table: pd.DataFrame) -> dict[str, Any]:
    (first, last), given = ends(table), table["time"][table["time"] > 0]
    headroom, EC50 = np.ix_([1, 1.3, 2], np.geomspace(given.min(), given.max(), 12))
    return {"E0": first, "Emax": (last - first) * headroom, "EC50": EC50}


def _start_sigmoid(table: pd.DataFrame) -> dict[str, Any]:
    return _start(table) | {"hill": np.array([0.7, 1.5, 3])[:, None, None]}


@template(E0=SIGNED, Emax=SIGNED, EC50=POSITIVE)
def emax(concentration: Any, E0: Any, Emax: Any, EC50: Any) -> Any:
    """A saturating effect.

    f = E0 + Emax concentration / (EC50 + concentration)
    """
    return E0 + Emax * concentration / (EC50 + concentration)


@template(E0=SIGNED, Emax=SIGNED, EC50=POSITIVE, hill=Param(None, "log", random=False))
def sigmoid_emax(concentration: Any, E0: Any, Emax: Any, EC50: Any, hill: Any) -> Any:
    """A saturating effect of any steepness.

    f = E0 + Emax concentration^hill / (EC50^hill + concentration^hill)
    """
    # The stand-in for a zero concentration keeps the gradient finite.
    log_ratio = pt.log(pt.where(pt.eq(concentration, 0), EC50, concentration) / EC50)
    return E0 + Emax * pt.neq(concentration, 0) * pt.sigmoid(hill * log_ratio)


emax = emax.with_starter(_start)
sigmoid_emax = sigmoid_emax.with_starter(_start_sigmoid)
