"""What a curve may do with its arguments: columns that change, and Python's comparisons."""

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest

import pmnlme as nl
from benchmarks.designs import as_data, long_table
from tests.helpers import QUIET, curve_at, estimates, fit


def closed(time, doses, k, theta, FED):
    return doses.remaining(k, lag=theta * FED, bioavailability=1 - theta * FED)


FOOD = {
    "closed": nl.template()(closed),
    "ode": nl.ode_template(
        states={"x": 0},
        output="x",
        lags={"x": lambda theta, FED: theta * FED},
        bioavailabilities={"x": lambda theta, FED: 1 - theta * FED},
    )(lambda time, x, k: {"x": -k * x}),
}
CLEARED = {
    "closed": nl.template()(lambda time, doses, k, X: doses.remaining(k * X)),
    "ode": nl.ode_template(states={"x": 0}, output="x")(lambda time, x, k, X: {"x": -k * X * x}),
}
TIMES = np.array([2.0, 6, 14, 20, 26, 34])


def meals(fed, on_samples=0):
    """A dose at 0, and one at 12 that is repeated at 24."""
    parts = []
    for subject, flags in enumerate(fed):
        doses = pd.DataFrame({"TIME": [0, 12], "AMT": 100, "ADDL": [0, 1], "II": 12, "FED": flags})
        samples = pd.DataFrame({"TIME": TIMES, "DV": 1.0, "FED": on_samples})
        parts.append(pd.concat([doses, samples]).sort_values("TIME").assign(ID=subject))
    return pd.concat(parts, ignore_index=True)


def after_meals(fed, k, theta, times=TIMES):
    effect = theta * np.array(fed)[:, None, [0, 1, 1]]
    age = times[:, None] - [0, 12, 24] - effect
    return (
        (100 * (1 - effect) * np.exp(-np.reshape(k, (-1, 1, 1)) * age) * (age >= 0)).sum(2).ravel()
    )


@pytest.mark.parametrize("kind", FOOD)
@pytest.mark.parametrize("on_samples", [0, np.nan])
def test_lag_and_bioavailability_are_those_of_the_dose_record(kind, on_samples):
    fed = [(1, 0), (0, 1), (1, 1), (0, 0)]
    found = curve_at(FOOD[kind], nl.Data.from_nonmem(meals(fed, on_samples)), k=0.1, theta=0.4)
    np.testing.assert_allclose(found, after_meals(fed, 0.1, 0.4), rtol=1e-6)


def food_model(kind):
    rng = np.random.default_rng(0)
    fed, table = (fed := rng.integers(2, size=(20, 2))), meals(fed)
    curve = after_meals(fed, 0.1 * rng.lognormal(0, 0.2, 20), 0.4)
    table.loc[table["DV"].notna(), "DV"] = curve + rng.normal(0, 2, len(curve))
    params = {"k": nl.Param(0.2, "log"), "theta": nl.Param(0.2, "logit", random=False)}
    return nl.Model(FOOD[kind].replace(**params), nl.Data.from_nonmem(table)), fed


def test_a_food_effect_through_the_verbs(tmp_path):
    model, fed = food_model("closed")
    result, times = fit(model), np.array([1.0, 13, 40])
    k, theta = estimates(result)[["k", "theta"]]
    assert theta == pytest.approx(0.4, abs=0.02)
    nl.save(result, tmp_path / "fit.nc")
    again = nl.load(tmp_path / "fit.nc", template=model.template)
    found = nl.predict(again, times=times, interval=None)["estimate"]
    np.testing.assert_allclose(found, after_meals(fed, k, theta, times))
    found = nl.predict(result, meals([(0, 1)]).assign(ID="new"), interval=None)["estimate"]
    np.testing.assert_allclose(found, after_meals([(0, 1)], k, theta))
    replicates = nl.bootstrap(result, replicates=3, **QUIET).replicates
    np.testing.assert_allclose(replicates["theta"], 0.4, atol=0.04)


@pytest.mark.parametrize("kind", FOOD)
def test_the_gradient_passes_through_each_dose(kind):
    model, fed = food_model(kind)
    graph = model.graphs.curve.frozen.unfreeze()
    slope = pt.grad(graph.outputs[0].sum(), graph.inputs[0])
    function = pytensor.function(graph.inputs, slope, mode="FAST_COMPILE")
    phi = np.tile(np.array([np.log(0.1), 0, 0])[:, None, None], (1, 20, 1))
    found = function(phi, *model.graphs.curve.arguments(model.rows))[1, :, 0]
    change = after_meals(fed, 0.1, 0.5001) - after_meals(fed, 0.1, 0.4999)
    np.testing.assert_allclose(found, change.reshape(20, -1).sum(1) / 8e-4, rtol=1e-3)


def test_a_column_that_is_needed_and_blank_is_refused():
    with pytest.raises(ValueError, match=r"'FED'.*every dose record"):
        table = meals([(1, np.nan), (0, 0)])
        curve_at(FOOD["closed"], nl.Data.from_nonmem(table), k=0.1, theta=0.4)
    with pytest.raises(ValueError, match=r"'FED'.*every observation"):
        scaled = nl.template()(lambda time, doses, k, FED: doses.remaining(k) + FED)
        curve_at(scaled, nl.Data.from_nonmem(meals([(1, 0), (0, 0)], np.nan)), k=0.1)


def study(*rows):
    table = pd.DataFrame(rows, columns=["TIME", "EVID", "AMT", "X"]).assign(DV=1)
    table["DV"] = table["DV"].where(table["EVID"] == 0)
    return nl.Data.from_nonmem(pd.concat([table.assign(ID=1), table.assign(ID=2)]))


@pytest.mark.parametrize("kind", CLEARED)
@pytest.mark.parametrize("X", [(2, 2, 2, 1), (2, 1, 1, 1), (1, 1, 2, 1)])
def test_a_changing_column_may_not_rewrite_the_history(kind, X):
    data = study((0, 1, 100, X[0]), (5, 0, 0, X[1]), (10, 2, 0, X[2]), (11, 0, 0, X[3]))
    with pytest.raises(ValueError, match="'X' changes within a subject"):
        curve_at(CLEARED[kind], data, k=0.1)


@pytest.mark.parametrize("kind", CLEARED)
def test_a_column_may_change_at_a_reset(kind):
    data = study((0, 1, 100, 2), (5, 0, 0, 2), (0, 4, 100, 1), (5, 0, 0, 1))
    found = curve_at(CLEARED[kind], data, k=0.1)
    np.testing.assert_allclose(found[:2], 100 * np.exp([-1, -0.5]), rtol=1e-6)


def test_time_and_changing_columns_outside_the_rate():
    data = study((0, 1, 100, 2), (5, 0, 0, 2), (10, 1, 100, 1), (15, 0, 0, 1))
    with pytest.raises(ValueError, match="Time enters"):
        curve_at(nl.template()(lambda time, doses, k: doses.remaining(k * time)), data, k=0.1)

    def waning(time, doses, k, X):
        return X * doses.remaining(k * pt.ones_like(time), bioavailability=1 - time / 20)

    exact = 100 * np.array([2 * np.exp(-0.5), np.exp(-1.5) + 0.5 * np.exp(-0.5)])
    np.testing.assert_allclose(curve_at(nl.template()(waning), data, k=0.1)[:2], exact)
    ode = nl.ode_template(
        states={"x": 0},
        output=lambda x, X: X * x,
        bioavailabilities={"x": lambda time: 1 - time / 20},
    )(lambda time, x, k: {"x": -k * x})
    np.testing.assert_allclose(curve_at(ode, data, k=0.1)[:2], exact, rtol=1e-6)


def arms():
    return as_data(long_table([1.0], np.ones((3, 1))), pd.DataFrame({"arm": [0, 1, 2]}))


@pytest.mark.parametrize(
    "chosen",
    [
        lambda a, arm: pt.where(arm == 1, a, 0),
        lambda a, arm: a * (np.float64(1) == arm),
        lambda a, arm: a * ~(pt.floor(arm + 0.5) != 1),
        lambda a, arm: a * (a == arm + 2),
    ],
)
def test_equality_compares_values(chosen):
    curve = nl.template()(lambda time, a, arm: chosen(a, arm))
    np.testing.assert_allclose(curve_at(curve, arms(), a=3), [0, 3, 0])
    assert (pt.scalar() == 1) is False


def test_equality_in_every_part_of_an_ode():
    ode = nl.ode_template(
        states={"x": lambda arm: 5 * (arm == 0)}, output=lambda x, arm: x + 7 * (arm == 2)
    )(lambda time, a, arm: {"x": a * (arm == 1)})
    np.testing.assert_allclose(curve_at(ode, arms(), a=3), [5, 3, 7])


@pytest.mark.parametrize(
    "chosen",
    [
        lambda a, arm: a if arm == 1 else 2 * a,
        lambda a, arm: a if a != 1 else 2 * a,
        lambda a, arm: a if arm in (1, 2) else 2 * a,
        lambda a, arm: a if arm in {1, 2} else 2 * a,
        lambda a, arm: a * {1: 2.0}.get(arm, 1.0),
        lambda a, arm: a * (1 + np.isin(arm, [1, 2])),
        lambda a, arm: a if arm == "placebo" else 2 * a,
        lambda a, arm: a * (0 < arm < 2),
        lambda a, arm: max(a, arm),
    ],
)
def test_a_branch_in_python_says_what_to_write(chosen):
    closed_form = nl.template()(lambda time, a, arm: chosen(a, arm))
    ode = nl.ode_template(states={"x": 0}, output="x")(lambda time, a, arm: {"x": chosen(a, arm)})
    for template in (closed_form, ode):
        with pytest.raises(ValueError, match=r"pt\.where"):
            curve_at(template, arms(), a=3)
