from functools import cache

import numpy as np
import pandas as pd
import pytest

import pmnlme as nl
from benchmarks.designs import as_data, line
from model_templates import one_compartment_iv, one_compartment_oral
from tests.helpers import QUIET, estimates, fit, linear, linear_model

OWN = {"level": "individual", "interval": None}
COMMON = nl.Param(0.2, "log", random=False)


@nl.ode_template(states={"x": 20}, output="x", top=nl.Param(5, "log"), k=COMMON)
def settling(time, x, top, k):
    return {"x": k * (top - x)}


@nl.template(top=nl.Param(5, "log"), k=COMMON)
def closed(time, doses, top, k):
    return top + doses.remaining(k)


def simulated(kind, rng):
    """Records of subjects who start early or late, together or apart, with doses or without."""
    parts = []
    for label in range(1, 7):
        start = {"late": 5, "early": -3, "apart": label - 3}[kind[1]]
        rows = pd.DataFrame({"ID": label, "TIME": start + np.array([0.0, 1, 3, 6, 10]), "AMT": 0})
        if kind[0] == "dosed" and label > 1:
            doses = pd.DataFrame({"ID": label, "TIME": start + np.array([1.0, 5]), "AMT": 10})
            rows = pd.concat([rows, doses]).sort_values("TIME", kind="stable")
        age, top = rows["TIME"] - start, 5 * rng.lognormal(0, 0.3)
        values = top + (20 - top) * np.exp(-0.2 * age) + rng.normal(0, 0.3, len(rows))
        parts.append(rows.assign(DV=values.where(rows["AMT"] == 0), WT=60.0 + 5 * label))
    table = pd.concat(parts, ignore_index=True)
    return table if kind[0] == "dosed" else table.drop(columns="AMT")


def as_kind(kind, table):
    if kind[0] == "long":
        return nl.Data(table, subject="ID", time="TIME", response="DV")
    return nl.Data.from_nonmem(table)


@cache
def fitted(kind, curve=settling):
    table = simulated(kind, np.random.default_rng(0))
    return table, fit(nl.Model(curve, as_kind(kind, table), covariates={"top": ["center(WT)"]}))


def test_an_ode_starts_with_the_fitted_records():
    table, result = fitted(("undosed", "late"))
    v, new = estimates(result), pd.DataFrame({"ID": [3, "new"], "TIME": 9, "WT": 77.5})
    for found in (nl.predict(result, new, interval=None), nl.predict(result, new, times=9)):
        exact = v["top"] + (20 - v["top"]) * np.exp(-4 * v["k"])
        np.testing.assert_allclose(found["estimate"], exact, rtol=1e-6)
    pd.testing.assert_frame_equal(nl.predict(result, table, **OWN), nl.predict(result, **OWN))


@pytest.mark.parametrize(
    ("kind", "curve"),
    [
        (("long", "early"), settling),
        (("long", "apart"), settling),
        (("undosed", "apart"), settling),
        (("dosed", "early"), settling),
        (("dosed", "apart"), closed),
    ],
    ids=lambda each: " ".join(each) if isinstance(each, tuple) else each.name,
)
@pytest.mark.parametrize("level", ["population", "individual"])
def test_a_prediction_does_not_depend_on_the_other_rows(kind, curve, level):
    (table, result), rng = fitted(kind, curve), np.random.default_rng(1)

    def predict(rows, **options):
        return nl.predict(result, rows, level=level, interval=None, **options)["estimate"]

    def assert_same(found, expected):
        np.testing.assert_allclose(found, expected, rtol=1e-4)

    # The fitted rows, in any selection, with or without their doses.
    expected, samples = predict(None), table.dropna(subset="DV")
    some = samples[rng.random(len(samples)) < 0.4]
    for rows in (table, some, some[["ID", "TIME"]].iloc[::-1], as_kind(kind, some)):
        found = predict(rows)
        assert_same(found, expected[found.index])

    # Known and new subjects with a history of doses and responses, and times to predict at.
    history = table[table["ID"] < 4]
    history = pd.concat([history, history.assign(ID=history["ID"] + 100, DV=history["DV"] + 1)])
    history = history.assign(DV=history["DV"].mask(history["ID"] == 2, history["DV"] - 1))
    times = np.sort(rng.uniform(-6, 20, 5))
    asked = history[["ID", "WT"]].drop_duplicates().merge(pd.DataFrame({"TIME": times}), "cross")

    def with_history(rows):
        own = history[history["ID"].isin(rows["ID"])].reset_index(drop=True)
        both = pd.concat([own.set_axis(-1 - own.index), rows])
        return predict(both.sort_values(["ID", "TIME"], kind="stable"))[rows.index]

    expected = with_history(asked)
    assert np.isfinite(expected).all()
    assert_same(predict(history, times=times), expected)
    assert_same(predict(as_kind(kind, history), times=times[3]), expected[3::5])
    for rows in (asked[rng.random(30) < 0.3], asked.iloc[[4]], asked.iloc[[18]], asked.iloc[[27]]):
        assert_same(with_history(rows), expected[rows.index])
    assert_same(predict(asked.iloc[:5], times=times), predict(None, times=times)[:5])


def test_a_route_can_be_asked_for_alone():
    rows = pd.DataFrame({"TIME": [0, 1, 4], "AMT": [10, 0, 0], "DV": [np.nan, 1, 0.5]})
    table = pd.concat([rows.assign(ID=at, CMT=[at, 0, 0]) for at in (1, 2)], ignore_index=True)
    model = nl.Model(one_compartment_oral, nl.Data.from_nonmem(table))
    values = {"ka": 1, "V": 5, "CL": 1, "sigma_add": 1e-9}
    values |= {f"omega[{name}]": 1e-9 for name in ("ka", "V", "CL")}
    for design in (table[3:], table[4:]):
        drawn = nl.simulate(model, design, params=values, random_seed=0)["DV"].dropna()
        np.testing.assert_allclose(drawn, 2 * np.exp([-0.2, -0.8]), rtol=1e-6)


def test_one_dose_is_given_between_the_rows():
    rows = pd.DataFrame({"TIME": [0, 0, 2, 5], "AMT": [0, 10, 0, 0], "DV": [0.1, np.nan, 6, 4]})
    table = pd.concat([rows.assign(ID=at, DV=rows["DV"] + at / 9) for at in (1, 2)])
    curve = nl.template(a=nl.Param(1, random=False))(lambda time, dose, a: a * dose + 0 * time)
    result = fit(nl.Model(curve, nl.Data.from_nonmem(table)))
    found = nl.predict(result, times=[0, 1], interval=None)["estimate"]
    np.testing.assert_allclose(found, np.tile([0, 10 * estimates(result)["a"]], 2))


@cache
def lines():
    table, x = linear(0)
    return table, x, fit(linear_model(table, x, covariates={"a": ["x0"]}, covariance="full"))


def exact(values, x0, rows, time, now=None):
    """The conditional mean and standard deviation of a line, given `rows` and their x0."""
    sd = np.array([values["omega[a]"], values["omega[b]"]])
    omega = np.outer(sd, sd) * [[1, values["corr[b, a]"]], [values["corr[b, a]"], 1]]
    z, at = np.column_stack([np.ones(len(rows)), rows["time"]]), np.array([1, time])
    gain = omega @ z.T @ np.linalg.inv(z @ omega @ z.T + values["sigma_add"] ** 2 * np.eye(len(z)))
    typical = np.array([values["a"], values["b"]])
    eta = gain @ (rows["y"] - z @ typical - values["beta[a, x0]"] * x0)
    mean = at @ (typical + eta) + values["beta[a, x0]"] * (x0 if now is None else now)
    return mean, np.sqrt(at @ (omega - gain @ z @ omega) @ at)


@pytest.mark.parametrize("level", [10, 60])
def test_a_returning_subject_is_conditioned_on_old_and_new_responses(level):
    table, x, result = lines()
    old, new = table[table["id"] == 3], pd.DataFrame({"id": [3], "time": 8.0, "y": level})
    both = pd.concat([old, new])
    mean, sd = exact(estimates(result), x.loc[3, "x0"], both, 10)
    for given in (new, both, both[2:], as_data(new), as_data(both, x)):
        found = nl.predict(result, given, times=10, **OWN)["estimate"].item()
        assert found == pytest.approx(mean, abs=0.01)
    found = nl.predict(result, new, times=10, level="individual", draws=8000, **QUIET).iloc[0]
    assert (found["upper"] + found["lower"]) / 2 == pytest.approx(mean, abs=0.1)
    assert found["upper"] - found["lower"] == pytest.approx(3.92 * sd, rel=0.06)


def test_a_response_counts_once_and_a_corrected_one_replaces_it():
    table, x, result = lines()
    options, values = {"level": "individual", **QUIET}, estimates(result)
    expected = nl.predict(result, **options)
    for given in (table, table.round(12).iloc[::-1], table[::3]):
        found = nl.predict(result, given, **options)
        pd.testing.assert_frame_equal(found, expected.loc[given.index])
    old = table[table["id"] == 3]
    corrected = old.assign(y=old["y"] + 5 * (old["time"] == 0))
    found = nl.predict(result, corrected[:1], times=2, **OWN)["estimate"].item()
    assert found == pytest.approx(exact(values, x.loc[3, "x0"], corrected, 2)[0], abs=0.01)


def test_fitted_responses_keep_the_covariates_that_they_had():
    table, x, result = lines()
    old, new = table[table["id"] == 3], pd.DataFrame({"id": [3], "time": 8.0, "y": 30, "x0": 4})
    x0 = np.append(np.full(len(old), x.loc[3, "x0"]), 4)
    mean = exact(estimates(result), x0, pd.concat([old, new]), 10, now=4)[0]
    found = nl.predict(result, new, times=10, **OWN)["estimate"].item()
    assert found == pytest.approx(mean, abs=0.01)


def test_a_returning_patient_keeps_the_doses():
    table = nl.load_data("phenobarbital")
    result = fit(nl.Model(one_compartment_iv, nl.Data.from_nonmem(table)))
    own, found = table[table["ID"] == 1], []
    for level in (10, 60):
        new = pd.DataFrame({"ID": [1], "TIME": 130.0, "DV": level})
        whole = pd.concat([own, new.assign(EVID=0, MDV=0, AMT=0)])
        found += [
            nl.predict(result, given, times=140, **OWN)["estimate"].item()
            for given in (new, whole, nl.Data.from_nonmem(whole), whole.assign(ID=900))
        ]
    np.testing.assert_allclose(found, np.repeat(found[::4], 4), rtol=1e-3)
    assert found[4] > 1.5 * found[0]


@pytest.mark.parametrize("beside", [False, True])
def test_covariates_of_a_subject_with_no_observation_are_used(beside, tmp_path):
    table, x, _ = lines()
    table = table.assign(y=table["y"].mask(table["id"] == 5))
    data = as_data(table.join(x, on="id")) if beside else as_data(table.dropna(), x)
    result = fit(nl.Model(line, data, covariates={"a": ["x0"]}))
    nl.save(result, tmp_path / "fit.nc")
    v, x0 = estimates(result), [x.loc[5, "x0"], x.loc[6, "x0"], 2]
    asked = pd.DataFrame({"id": [5, 6, 99], "time": 0, "x0": [np.nan, np.nan, 2]})
    for each in (result, nl.load(tmp_path / "fit.nc", line)):
        for given in (asked, asked[:2].drop(columns="x0")):
            found = nl.predict(each, given, interval=None)["estimate"]
            np.testing.assert_allclose(
                found, v["a"] + v["beta[a, x0]"] * np.array(x0[: len(given)])
            )
        with pytest.raises(ValueError, match="subjects '99' need the columns 'x0'"):
            nl.predict(each, asked.drop(columns="x0"))


def test_doses_of_a_subject_with_no_observation_are_used():
    table = simulated(("dosed", "late"), np.random.default_rng(0))
    table = table.assign(DV=table["DV"].mask(table["ID"] == 4))
    result = fit(nl.Model(closed, nl.Data.from_nonmem(table), covariates={"top": ["WT"]}))
    v, found = estimates(result), nl.predict(result, pd.DataFrame({"ID": [4]}), times=7, **OWN)
    assert found["estimate"].item() == pytest.approx(
        v["top"] * np.exp(80 * v["beta[top, WT]"]) + 10 * np.exp(-v["k"])
    )


def test_a_posterior_conditions_a_returning_subject():
    table, x, result = lines()
    idata = nl.sample(result.model, draws=200, tune=200, chains=1, **QUIET)
    values, options = estimates(idata), {"level": "individual", **QUIET}
    new = pd.DataFrame({"id": [3], "time": 8.0, "y": 30})
    found = nl.predict(idata, new, times=10, **options).iloc[0]
    mean, sd = exact(values, x.loc[3, "x0"], pd.concat([table[table["id"] == 3], new]), 10)
    assert found["estimate"] == pytest.approx(mean, abs=0.1)
    assert found["upper"] - found["lower"] == pytest.approx(3.92 * sd, rel=0.15)
    pd.testing.assert_frame_equal(nl.predict(idata, table, **options), nl.predict(idata, **options))


def test_a_column_carries_forward_within_its_period():
    rows = pd.DataFrame({"TIME": [0, 2, 10, 14], "EVID": [1, 0, 4, 0], "X": [1, 1, 3, 3]})
    rows = rows.assign(AMT=(rows["EVID"] > 0) * 1, DV=[0, 2.1, 0, 5.9])
    curve = nl.template(a=nl.Param(1, random=False))(
        lambda time, doses, X, a: a * X * doses.remaining(1e-9)
    )
    result = fit(nl.Model(curve, nl.Data.from_nonmem(rows.assign(ID=1))))
    found = nl.predict(result, times=[1, 9, 11], interval=None)["estimate"]
    np.testing.assert_allclose(found / estimates(result)["a"], [1, 1, 3])
