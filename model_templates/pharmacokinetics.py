"""Concentrations in compartment models.

Each takes any dosing history. `lag` and `bioavailability` act on the doses into CMT 1, and are
constants until replaced, as in ``one_compartment_oral.replace(lag=Param(0.2, "log"))``.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import pytensor.tensor as pt

from model_templates.growth import POSITIVE
from pmnlme import Doses, ode_template, template


def _scales(table: pd.DataFrame) -> tuple[float, float]:
    """The volume that a dose seems to fill, and a rate as slow as the sampling is long."""
    dosed = table[(table["dose"] > 0) & (table["response"] > 0)]
    return 1 / (dosed["response"] / dosed["dose"]).quantile(0.9), 1 / (
        dosed["since_dose"].max() or 1
    )


def _start_one(table: pd.DataFrame, faster: tuple[float, ...] = (1,)) -> dict[str, Any]:
    volume, slow = _scales(table)
    V, k, ratio = np.ix_(volume * np.geomspace(0.4, 10, 6), slow * np.geomspace(0.1, 30, 7), faster)
    return {"ka": k * ratio, "V": V, "CL": k * V}


def _start_one_oral(table: pd.DataFrame) -> dict[str, Any]:
    # Swapping ka and CL / V gives the same curve, so the start has ka > CL / V.
    return _start_one(table, (2, 6, 20, 60))


def _start_two(table: pd.DataFrame, faster: tuple[float, ...] = (1,)) -> dict[str, Any]:
    volume, slow = _scales(table)
    V1, k, exchange, deeper, ratio = np.ix_(
        volume * np.geomspace(0.4, 3, 4),
        slow * np.geomspace(0.5, 40, 6),
        [0.5, 2],
        [0.8, 3],
        faster,
    )
    ka = k * (1 + exchange) * ratio
    return {"ka": ka, "CL": k * V1, "V1": V1, "Q": exchange * k * V1, "V2": deeper * V1}


def _start_two_oral(table: pd.DataFrame) -> dict[str, Any]:
    # Absorption can swap roles with distribution, so the start has a faster absorption.
    return _start_two(table, (2.5, 8))


def _start_saturable(table: pd.DataFrame) -> dict[str, Any]:
    linear = _start_one(table)
    Km = table["response"].quantile([0.3, 0.8]).to_numpy()
    return {"Vmax": linear["CL"] * Km, "Km": Km, "V": linear["V"]}


def _swap_one(ka: Any, V: Any, CL: Any) -> dict[str, Any]:
    """The same curve, with the rates of absorption and elimination changing places."""
    return {"ka": CL / V, "V": CL / ka}


def _swap_two(ka: Any, CL: Any, V1: Any, Q: Any, V2: Any) -> dict[str, Any]:
    """The same curve, with absorption in place of the phase on its side of k21."""
    k10, k12, k21 = CL / V1, Q / V1, Q / V2
    fast = (k10 + k12 + k21 + np.sqrt((k10 + k12 - k21) ** 2 + 4 * k12 * k21)) / 2
    slow = k10 * k21 / fast
    swapped, kept = np.where(ka > k21, fast, slow), np.where(ka > k21, slow, fast)
    volume, exchange = V1 * swapped / ka, (ka - k21) * (k21 - kept) / k21
    return {"ka": swapped, "V1": volume, "Q": exchange * volume, "V2": exchange * volume / k21}


def _central(phase: Callable[[Any], Any], CL: Any, V1: Any, Q: Any, V2: Any) -> Any:
    """The central concentration, as a weighted mean of a fast and a slow one-compartment phase."""
    k10, k12, k21 = CL / V1, Q / V1, Q / V2
    # Written as a sum of squares, the gap between the rates neither cancels nor vanishes.
    gap = pt.sqrt((k10 + k12 - k21) ** 2 + 4 * k12 * k21)
    fast = (k10 + k12 + k21 + gap) / 2
    share = (fast - k21) / gap
    return (share * phase(fast) + (1 - share) * phase(k10 * k21 / fast)) / V1


@template(V=POSITIVE, CL=POSITIVE)
def one_compartment_iv(
    time: Any, doses: Doses, V: Any, CL: Any, lag: Any = 0, bioavailability: Any = 1
) -> Any:
    """One compartment, dosed by bolus or infusion.

    f = dose / V exp(-CL / V time), summed over the doses
    """
    doses.measured_in(1)
    return doses.remaining(CL / V, lag=lag, bioavailability=bioavailability) / V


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


@template(CL=POSITIVE, V1=POSITIVE, Q=POSITIVE, V2=POSITIVE)
def two_compartment_iv(
    time: Any,
    doses: Doses,
    CL: Any,
    V1: Any,
    Q: Any,
    V2: Any,
    lag: Any = 0,
    bioavailability: Any = 1,
) -> Any:
    """Two compartments, dosed by bolus or infusion into the central one.

    V1 f' = input - CL f - Q (f - g), and V2 g' = Q (f - g)
    """
    doses.measured_in(1)
    return _central(
        lambda rate: doses.remaining(rate, lag=lag, bioavailability=bioavailability), CL, V1, Q, V2
    )


@template(ka=POSITIVE, CL=POSITIVE, V1=POSITIVE, Q=POSITIVE, V2=POSITIVE)
def two_compartment_oral(
    time: Any,
    doses: Doses,
    ka: Any,
    CL: Any,
    V1: Any,
    Q: Any,
    V2: Any,
    lag: Any = 0,
    bioavailability: Any = 1,
) -> Any:
    """Two compartments with first-order absorption; CMT 1 is the depot and 2 the blood.

    V1 f' = ka depot - CL f - Q (f - g), V2 g' = Q (f - g), and depot' = -ka depot
    """
    doses.measured_in(2)

    def phase(rate: Any) -> Any:
        oral = doses.absorbed(ka, rate, lag=lag, bioavailability=bioavailability)
        return oral + doses.remaining(rate, compartment=2)

    return _central(phase, CL, V1, Q, V2)


@ode_template(
    states={"amount": 0},
    output=lambda amount, V: amount / V,
    lags={"amount": "lag"},
    bioavailabilities={"amount": "bioavailability"},
    measured_in="amount",
    Vmax=POSITIVE,
    Km=POSITIVE,
    V=POSITIVE,
    lag=0,
    bioavailability=1,
)
def michaelis_menten(time: Any, amount: Any, Vmax: Any, Km: Any, V: Any) -> Any:
    """One compartment with saturable elimination, dosed by bolus or infusion.

    V f' = input - Vmax f / (Km + f)
    """
    return {"amount": -Vmax * amount / (Km * V + amount)}


one_compartment_iv = one_compartment_iv.with_starter(_start_one)
one_compartment_oral = one_compartment_oral.with_starter(_start_one_oral).with_mirror(_swap_one)
two_compartment_iv = two_compartment_iv.with_starter(_start_two)
two_compartment_oral = two_compartment_oral.with_starter(_start_two_oral).with_mirror(_swap_two)
michaelis_menten = michaelis_menten.with_starter(_start_saturable)
