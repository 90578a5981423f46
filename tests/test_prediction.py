import numpy as np
import pandas as pd
import pytest

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, line, oral_model, oral_table
from tests.helpers import (
    QUIET,
    estimates,
    fit,
    linear,
    linear_model,
    theophylline,
    theophylline_fit,
)


def oral(v, dose, time):
    return (
        dose
        * v["ka"]
        / (v["V"] * v["ka"] - v["CL"])
        * (np.exp(-v["CL"] / v["V"] * time) - np.exp(-v["ka"] * time))
    )


def test_population_prediction_at_new_doses_and_covariates():
    result = fit(theophylline(covariates={"V": ["center(Wt)"]}))
    new = pd.DataFrame(
        {"Subject": ["b", "a", "b"], "Time": [5, 1, 2], "Dose": [8, 2, 8], "Wt": [100, 50, 100]},
        index=[7, 3, 5],
    )
    found, v = nl.predict(result, new, **QUIET), dict(estimates(result))
    v["V"] = v["V"] * np.exp(
        v["beta[V, center(Wt)]"] * (new["Wt"] - nl.load_data("theophylline")["Wt"].mean())
    )
    pd.testing.assert_series_equal(
        found["estimate"], oral(v, new["Dose"], new["Time"]), check_names=False
    )
    assert ((found["lower"] < found["estimate"]) & (found["estimate"] < found["upper"])).all()
    with pytest.raises(ValueError, match="need the columns 'Wt'"):
        nl.predict(result, new.drop(columns="Wt"))


def test_individual_prediction_keeps_the_subjects_dose():
    result = theophylline_fit()
    found = nl.predict(
        result, pd.DataFrame({"Subject": 3, "Time": [1.5, 30]}), level="individual", **QUIET
    )
    np.testing.assert_allclose(
        found["estimate"], oral(result.individuals.loc["3", "mode"], 4.53, np.array([1.5, 30]))
    )
    grid = nl.predict(result, times=[1.5, 30], level="individual", interval=None)
    np.testing.assert_allclose(grid.query("subject == '3'")["estimate"], found["estimate"])


def test_a_new_subject_is_conditioned_on_its_responses():
    result = theophylline_fit()
    rows = result.model.data.table.query("Subject == 9")
    new = pd.concat([rows, rows.iloc[:1].assign(Time=40, conc=np.nan)]).assign(Subject="new")
    found = nl.predict(result, new, level="individual", **QUIET)
    np.testing.assert_allclose(
        found["estimate"], oral(result.individuals.loc["9", "mode"], 3.1, new["Time"]), rtol=0.01
    )


def test_intervals_match_the_linear_closed_form():
    table, x = linear(0, n=80)
    result = fit(linear_model(table, x, line.replace(b=nl.Param(1, random=False))))
    found, start = nl.summary(result), pd.DataFrame({"time": [0.0]})
    confidence, prediction = (
        nl.predict(result, start, interval=kind, draws=20_000, **QUIET).iloc[0]
        for kind in ("confidence", "prediction")
    )
    assert confidence["upper"] - confidence["lower"] == pytest.approx(
        3.92 * found.loc["a", "se"], rel=0.03
    )
    spread = np.linalg.norm(
        [found.loc["a", "se"], *found.loc[["omega[a]", "sigma_add"], "estimate"]]
    )
    assert prediction["upper"] - prediction["lower"] == pytest.approx(3.92 * spread, rel=0.03)


def test_prediction_under_new_dose_records():
    result = fit(reference.phenobarbital())
    v, records = (
        estimates(result),
        pd.DataFrame({"ID": 900, "TIME": [0, 6], "AMT": [20, 0], "SS": [1, 0], "II": [12, 0]}),
    )
    rate = v["CL"] / v["V"]
    assert nl.predict(result, records, **QUIET)["estimate"].item() == pytest.approx(
        20 / v["V"] * np.exp(-6 * rate) / -np.expm1(-12 * rate)
    )
    own = nl.predict(result, pd.DataFrame({"ID": [1], "TIME": [13]}), interval=None)[
        "estimate"
    ].item()
    assert own == pytest.approx((25 * np.exp(-13 * rate) + 3.5 * np.exp(-0.5 * rate)) / v["V"])


def test_an_unseen_level_is_refused():
    result = fit(reference.soybean(covariates={"asymptote": ["C(Year)"]}))
    early, late = (
        nl.predict(result, pd.DataFrame({"Year": [year]}), times=500, interval=None)[
            "estimate"
        ].item()
        for year in (1988, 1990)
    )
    assert np.log(late / early) == pytest.approx(
        estimates(result)["beta[asymptote, C(Year)[1990 vs 1988]]"]
    )
    with pytest.raises(ValueError, match="not '1991'"):
        nl.predict(result, pd.DataFrame({"Year": [1991]}), times=50)


def test_simulation_has_the_models_moments():
    table, x = linear(0)
    values = {
        "a": 1,
        "b": 2,
        "beta[a, x0]": 3,
        "omega[a]": 1,
        "omega[b]": 0.5,
        "corr[b, a]": -0.6,
        "sigma_add": 0.7,
    }
    model = linear_model(table, x, covariates={"a": ["x0"]}, covariance="full")
    drawn = nl.simulate(model, params=values, replicates=400, random_seed=0)
    error = drawn["y"] - 1 - 3 * x["x0"][drawn["id"]].to_numpy() - 2 * drawn["time"]
    time = np.arange(5)
    np.testing.assert_allclose(error.groupby(drawn["time"]).mean(), 0, atol=0.06)
    np.testing.assert_allclose(
        error.groupby(drawn["time"]).var(), 1.49 - 0.6 * time + 0.25 * time**2, rtol=0.05
    )
    with pytest.raises(ValueError, match="exactly"):
        nl.simulate(model, params={"a": 1})


def test_simulation_is_censored_like_the_data():
    drawn = nl.simulate(fit(reference.theophylline(limit=2)), replicates=50, random_seed=0)
    assert drawn["conc"].min() == 2 and (drawn["low"] == (drawn["conc"] == 2)).all()
    assert drawn["low"].mean() == pytest.approx(15 / 120, abs=0.04)


@pytest.mark.parametrize("kind", ["subjects", "parametric"])
def test_bootstrap_agrees_with_the_information(kind):
    result = fit(linear_model(*linear(1, n=100), covariates={"a": ["x0"]}))
    found = nl.bootstrap(result, replicates=120, kind=kind, **QUIET)
    assert not found.failures
    np.testing.assert_allclose(nl.summary(found)["se"], nl.summary(result)["se"], rtol=0.3)


def test_failed_replicates_are_counted():
    table, x = linear(1, n=15)
    found = nl.bootstrap(
        fit(linear_model(table, x.assign(one=x.index == 0), covariates={"a": ["one"]})),
        replicates=20,
        **QUIET,
    )
    assert 0 < len(found.failures) == found.replicates["a"].isna().sum() < 20
    assert f"{len(found.failures)} failed" in repr(found) and "constant" in next(
        iter(found.failures.values())
    )


@pytest.mark.parametrize("censored", [False, True])
def test_npde_are_standard_normal_under_the_model(censored):
    table = oral_table(11, n=200)
    if censored:
        table = table.assign(low=table["y"] < 3, y=table["y"].clip(lower=3))
    model = oral_model(table).replace(
        data=as_data(table, dose="dose", censored="low" if censored else None)
    )
    result = fit(model)
    found = nl.residuals(result)
    assert abs(found["npde"].mean()) < 0.07 and found["npde"].std() == pytest.approx(1, abs=0.05)
    assert nl.plot_diagnostics(result, backend="none").data.attrs["npde_p_value"] > 0.01
    assert nl.plot_vpc(result, backend="none").data["outside"].mean() < 0.15
    expected = (found["response"] / found["individual"] - 1) / estimates(result)["sigma_prop"]
    pd.testing.assert_series_equal(
        found["iwres"], expected.where(found["censored"] == 0), check_names=False
    )


def test_a_wrong_model_is_flagged_by_npde_and_the_vpc():
    from model_templates import one_compartment_iv

    wrong = fit(oral_model(oral_table(11, n=200)).replace(template=one_compartment_iv))
    assert nl.plot_diagnostics(wrong, backend="none").data.attrs["npde_p_value"] < 1e-4
    assert nl.plot_vpc(wrong, backend="none").data["outside"][:, :3].mean() > 0.5


def test_tables_in_other_forms_predict_the_same():
    result = fit(theophylline(covariates={"V": ["Wt"]}))
    new = pd.DataFrame({"Subject": [1, 2], "Time": 1.0, "Dose": 40, "Wt": [60, 90]})
    expected = nl.predict(result, new, level="individual", interval=None)["estimate"]
    for other in (
        new.astype({"Wt": "category"}),
        new.rename(columns=str.upper),
        new.set_index("Subject"),
        new,
    ):
        np.testing.assert_allclose(
            nl.predict(result, other, level="individual", interval=None)["estimate"], expected
        )


def test_event_records_predict_their_own_rows_troughs_and_bare_regimens():
    table = nl.load_data("phenobarbital")
    troughs = table.query("EVID == 1 and TIME == 12").assign(EVID=0, MDV=0, AMT=0, DV=20.0)
    table = pd.concat([troughs, table], ignore_index=True).sort_values(
        ["ID", "TIME"], kind="stable"
    )
    result = fit(reference.phenobarbital().replace(data=nl.Data.from_nonmem(table)))
    expected = nl.predict(result, interval=None)
    for new in (table, table.query("EVID == 0")[["ID", "TIME"]]):
        pd.testing.assert_frame_equal(nl.predict(result, new, interval=None), expected)
    regimens = pd.DataFrame({"ID": ["a", "b"], "TIME": 0, "AMT": [10, 20], "ADDL": 3, "II": 12})
    low, high = nl.predict(result, regimens, times=[40], interval=None)["estimate"]
    assert high == pytest.approx(2 * low) and low > 25


def test_a_new_design_is_censored_at_the_fitted_limit():
    result = fit(reference.theophylline(limit=2))
    for dropped in (["conc"], ["conc", "low"]):
        drawn = nl.simulate(
            result, result.model.data.table.drop(columns=dropped), replicates=5, random_seed=0
        )
        assert drawn["conc"].min() == 2 and drawn["low"].any()
