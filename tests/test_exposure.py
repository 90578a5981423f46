"""Exposure and the forest plot, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pmnlme as nl
from model_templates import one_compartment_iv, one_compartment_oral

QUIET = {"random_seed": 0, "progressbar": False}
STEADY = pd.DataFrame({"TIME": [0], "AMT": 5, "SS": 1, "II": 12})


@pytest.fixture(scope="module")
def infants():
    data, weight = nl.Data.from_nonmem(nl.load_data("phenobarbital")), ["log(WT)"]
    model = nl.Model(one_compartment_iv, data, covariates={"V": weight, "CL": weight})
    return nl.fit(model, **QUIET)


def typical(fit, WT):
    v = nl.summary(fit)["estimate"]
    return (v[x] * WT ** v[f"beta[{x}, log(WT)]"] for x in ("V", "CL"))


@pytest.mark.parametrize("start", [0, 24])
def test_a_steady_state_has_its_closed_form(infants, start):
    regimen, (V, CL) = STEADY.assign(ADDL=5, WT=2.0), typical(infants, 2.0)
    found = nl.exposure(infants, regimen, window=(start, start + 12), **QUIET).loc["new"]
    peak = 5 / V / (1 - np.exp(-12 * CL / V))
    assert found["estimate"].tolist() == pytest.approx([5 / CL, peak, start, peak - 5 / V])
    assert (found["lower"] <= found["estimate"]).all()
    assert (found["upper"] >= found["estimate"]).all()


def test_an_infusion_peaks_at_its_end(infants):
    regimen = pd.DataFrame({"TIME": [1], "AMT": 10, "RATE": 4, "WT": 1.0})
    found = nl.exposure(infants, regimen, window=(0, np.inf), **QUIET)["estimate"]
    V, CL = typical(infants, 1.0)
    assert found.tolist() == pytest.approx([10 / CL, 4 / CL * (1 - np.exp(-2.5 * CL / V)), 3.5, 0])


def test_individual_oral_exposure_with_a_lag():
    table = nl.load_data("theophylline").query("Time > 0")
    data = nl.Data(table, subject="Subject", time="Time", response="conc", dose="Dose")
    fit = nl.fit(nl.Model(one_compartment_oral.replace(lag=0.137), data), **QUIET)
    found = nl.exposure(fit, window=(0, 30), level="individual", **QUIET)["estimate"].unstack()
    own = fit.individuals["mode"].unstack().loc[found.index]
    dose = table.groupby(table["Subject"].astype(str))["Dose"].first()[found.index]
    ka, k, end = own["ka"], own["CL"] / own["V"], 30 - 0.137
    size, when = dose * ka / own["V"] / (ka - k), np.log(ka / k) / (ka - k)
    area = size * (np.expm1(-ka * end) / ka - np.expm1(-k * end) / k)
    assert found["auc"].to_numpy() == pytest.approx(area, rel=1e-6)
    assert found["peak"].to_numpy() == pytest.approx(dose / own["V"] * np.exp(-k * when), rel=1e-6)
    assert found["time_of_peak"].to_numpy() == pytest.approx(when + 0.137, rel=1e-3)


def test_percentiles_over_new_subjects_are_lognormal(infants):
    table = pd.DataFrame({"ID": ["a", "b"], "WT": [1.0, 2.0]}).merge(STEADY, how="cross")
    found = nl.exposure(infants, table, window=(0, 12), level="new", by="WT", draws=20, **QUIET)
    law = stats.lognorm(nl.summary(infants)["estimate"]["omega[CL]"])
    for WT in (1, 2):
        expected = 5 / [*typical(infants, WT)][1] * law.ppf([0.05, 0.5, 0.95])
        assert found.loc[str(WT), "auc", :]["estimate"].to_numpy() == pytest.approx(
            expected, rel=0.05
        )


def test_effects_are_ratios_to_the_median_subject(infants):
    weights = infants.model.data.covariates.by_subject("WT")
    low, middle, high = weights.quantile([0.05, 0.5, 0.95], "nearest")
    ratio = (np.array([low, high]) / middle) ** nl.summary(infants)["estimate"]["beta[CL, log(WT)]"]
    assert nl.plot_effects(infants).data["estimate"].sel(quantity="CL").data == pytest.approx(ratio)
    shown = nl.plot_effects(infants, STEADY, window=(0, 12)).data
    assert shown["estimate"].sel(quantity="auc").data == pytest.approx(1 / ratio)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"window": (5, 1)}, "later end"), ({"window": (0, 1), "by": "WT"}, "level='new'")],
)
def test_bad_requests_are_refused(infants, options, message):
    with pytest.raises(ValueError, match=message):
        nl.exposure(infants, **options)
