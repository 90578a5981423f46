"""Concentrations in compartment models with linear elimination."""

from typing import Any

import numpy as np
import pandas as pd

from pmnlme import Doses, Param, template

POSITIVE = Param(None, "log")


def _scales(table: pd.DataFrame) -> tuple[float, float]:
    """The volume that a dose seems to fill, and a rate as slow as the sampling is long."""
    dosed = table[(table["dose"] > 0) & (table["response"] > 0)]
    return 1 / (dosed["response"] / dosed["dose"]).quantile(0.9), 1 / dosed["since_dose"].max()


def _start_one_compartment(table: pd.DataFrame) -> dict[str, Any]:
    volume, slow = _scales(table)
    V, k, faster = np.ix_(
        volume * np.geomspace(0.4, 6, 5), slow * np.geomspace(0.1, 30, 7), [2, 6, 20, 60]
    )
    # Swapping ka and CL / V gives the same curve, so only ka > CL / V is tried.
    return {"ka": k * faster, "V": V, "CL": k * V}


@template(ka=POSITIVE, V=POSITIVE, CL=POSITIVE)
def one_compartment_oral(
    time: Any, doses: Doses, ka: Any, V: Any, CL: Any, lag: Any = 0, bioavailability: Any = 1
) -> Any:
    """One compartment with first-order absorption; CMT 1 is the depot and 2 the blood.

    f = dose ka / (V (ka - k)) (exp(-k time) - exp(-ka time)), with k = CL / V
    """
    doses.measured_in(2)
    oral = doses.absorbed(ka, CL / V, lag=lag, bioavailability=bioavailability)
    return (oral + doses.remaining(CL / V, compartment=2)) / V


one_compartment_oral = one_compartment_oral.with_starter(_start_one_compartment)
