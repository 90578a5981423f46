"""The draws of an edited model: they are exact, and the reports take them or say why not."""

import gc

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pmnlme as nl
from benchmarks.designs import line
from pmnlme.bayes import registry
from tests.helpers import QUIET, linear, linear_model

pytestmark = pytest.mark.filterwarnings("ignore:This posterior has not converged")
TABLE, X = linear(0, n=12)
PRIORS = {"omega": pm.HalfNormal.dist(1), "sigma_add": pm.HalfNormal.dist(1), "inclusion": 0.5}


def generated(**options):
    options = {"covariates": {"a": ["x0"]}, "candidates": {"b": ["x1", "x2"]}} | options
    return nl.to_pymc(linear_model(TABLE, X, priors=PRIORS, **options), adjust=False)


def draws_of(edited):
    """Prior draws that stand in for those of pm.sample, as they need no compiling."""
    names = [each.name for each in edited.unobserved_RVs]
    quick = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "random_seed": 1}
    idata = pm.sample_prior_predictive(200, edited, var_names=names, **quick)
    idata["posterior"] = idata["prior"].to_dataset()
    return idata


def population_line(draws, time):
    a = draws["a"].to_numpy()[..., None] + draws["beta"].to_numpy() * X["x0"].to_numpy()
    b = draws["b"].to_numpy()[..., None] + draws["beta_b"].to_numpy() @ X[["x1", "x2"]].to_numpy().T
    return (a + b * time).mean(axis=(0, 1))


def test_plain_draws_go_into_every_report(tmp_path):
    with generated() as model:
        pm.Deterministic("ratio", model["a"] / model["b"])
    idata = draws_of(model)
    del model
    gc.collect()
    draws, table = idata["posterior"], nl.summary(idata)["estimate"]
    assert table["beta[b, x2]"] == pytest.approx(float(draws["beta_b"][..., 1].mean()))
    assert table["ratio"] == pytest.approx(float(draws["ratio"].mean()))
    np.testing.assert_allclose(
        nl.inclusion_probabilities(idata), draws["included_b"].mean(("chain", "draw"))
    )
    np.testing.assert_allclose(
        nl.predict(idata, times=[2], interval=None)["estimate"], population_line(draws, 2)
    )
    part = idata.sel(draw=slice(50, 59))
    np.testing.assert_allclose(
        nl.predict(part, times=[2], interval=None)["estimate"],
        population_line(part["posterior"], 2),
    )
    for plot in (nl.plot_fit, nl.plot_inclusion, nl.plot_convergence, nl.plot_vpc):
        plot(idata, backend="none")
    nl.save(idata, tmp_path / "edited.nc")
    pd.testing.assert_series_equal(nl.summary(nl.load(tmp_path / "edited.nc"))["estimate"], table)
    assert "effects" not in idata.children


@pytest.mark.parametrize("group", ["constant_data", "observed_data"])
def test_a_fixed_variable_is_reported_at_its_value(group):
    """pm.do leaves it in the first group, and pm.observe in the second."""
    held = line.replace(b=nl.Param(1, omega=0.3))
    idata = draws_of(
        pm.do(generated(template=held), {"a": 7.0, "beta": [0.5], "omega": [1.0, 2.0]})
    )
    fixed = idata["constant_data"].to_dataset()[["a", "beta"]]
    idata["constant_data"] = idata["constant_data"].to_dataset().drop_vars(["a", "beta"])
    idata[group] = idata[group].to_dataset().merge(fixed)
    table = nl.summary(idata).loc[["a", "beta[a, x0]", "omega[b]"]]
    assert list(table["estimate"]) == [7, 0.5, 2] and table["se"].isna().all()
    np.testing.assert_allclose(
        nl.predict(idata, times=[0], interval=None)["estimate"], 7 + 0.5 * X["x0"]
    )


def test_replaced_effects_are_noticed_and_a_users_own_quantities_are_not():
    table = TABLE.assign(site=TABLE["id"] % 4)
    with nl.to_pymc(linear_model(table, X, levels=[nl.Level("site", ["a"])])) as model:
        pm.Deterministic("area", pm.math.exp(model["phi"][:, 0]), dims="subject")
    assert nl.loo(draws_of(model).sel(draw=slice(100)), progressbar=False).n_data_points == 12
    with model.copy() as other:
        z, w = (
            pm.Normal("z", dims=("subject", "param")),
            pm.Gamma("w", 2, 2, dims=("subject", "param")),
        )
        heavy = pm.StudentT("heavy", 3, shape=(4, 1))
    with pytest.raises(ValueError, match="normal random effects"):
        nl.loo(draws_of(pm.do(other, {"phi": other["mu"] + other["omega"] * z / w**0.5})))
    with pytest.raises(ValueError, match=r"u_site.* was replaced"):
        nl.predict(draws_of(pm.do(other, {"u_site": heavy})))


def test_a_horseshoe_has_effects_and_no_probabilities():
    with generated() as model:
        shrunk = 0.1 * pm.HalfCauchy("local", 1, dims="column_b") * pm.Normal("z", dims="column_b")
    idata = draws_of(pm.do(model, {"beta_b": shrunk}, prune_vars=True))
    assert "beta[b, x1]" in nl.summary(idata).index
    np.testing.assert_allclose(
        nl.predict(idata, times=[2], interval=None)["estimate"],
        population_line(idata["posterior"], 2),
    )
    with pytest.raises(ValueError, match="horseshoe"):
        nl.inclusion_probabilities(idata)
    with pm.do(model, {"beta_b": shrunk}), pytest.raises(ValueError, match="prune_vars"):
        pm.sample(quiet=True)


def test_new_subjects_follow_a_replaced_distribution():
    with generated(candidates=None, covariates=None) as model:
        apart = pm.Uniform("apart", 5, 6, dims=("subject", "param"))
    fixed = {"a": 0.0, "b": 0.0, "sigma_add": 0.01, "omega": np.ones(2), "phi": apart}
    idata = draws_of(pm.do(model, fixed))
    found = nl.predict(idata, times=[0], interval="prediction", **QUIET)
    assert found["lower"].min() > 4.9 and found["upper"].max() < 6.1
    with pytest.raises(ValueError, match="normal random effects"):
        nl.loo(idata)


@pytest.mark.parametrize("change", ["x0", "response", "mu"])
def test_draws_that_the_model_no_longer_describes_give_tables_only(change):
    model = generated()
    if change == "mu":
        model = pm.do(model, {"mu": np.ones((12, 2))})
    else:
        pm.set_data({change: model[change].get_value() + 1}, model=model)
    idata = draws_of(model)
    assert np.isfinite(nl.summary(idata)["estimate"]).all()
    with pytest.raises(ValueError, match=f"{change}.* was (changed|replaced)"):
        nl.predict(idata)


def test_draws_from_another_process_need_their_model_again(monkeypatch):
    idata = draws_of(generated())
    monkeypatch.setattr(registry, "_GENERATED", {})
    generated(covariance="full")
    with pytest.raises(ValueError, match="to_pymc on the same Model"):
        nl.summary(idata)
    generated()
    assert "beta[b, x1]" in nl.summary(idata).index


@pytest.mark.slow
def test_student_effects_and_a_hyperprior_agree_with_a_model_written_by_hand():
    def spread():
        return pm.HalfNormal("pooled", pm.HalfNormal("scale", 1), shape=2)

    typical = {name: pm.Normal.dist(0, 5) for name in "ab"}
    priors = typical | {"sigma_add": pm.HalfNormal.dist(1)}
    with nl.to_pymc(linear_model(TABLE, X, priors=priors)) as model:
        omega = spread()
        heavy = pm.StudentT("heavy", 3, mu=model["mu"], sigma=omega, dims=("subject", "param"))
    found = nl.sample(
        pm.do(model, {"omega": omega, "phi": heavy}),
        draws=3000,
        target_accept=0.9,
        **QUIET,
    )
    with pm.Model():
        mean = pm.math.stack([pm.Normal(name, 0, 5) for name in "ab"])
        phi = pm.StudentT(
            "phi", 3, mu=mean, sigma=pm.Deterministic("omega", spread()), shape=(12, 2)
        )
        curve = phi[TABLE["id"], 0] + phi[TABLE["id"], 1] * TABLE["time"].to_numpy()
        pm.Normal("y", curve, pm.HalfNormal("sigma_add", 1), observed=TABLE["y"])
        plain = pm.sample(8000, chains=4, target_accept=0.9, quiet=True, random_seed=2)
    names = ["a", "b", "omega", "sigma_add", "scale"]
    one, other = (
        az.summary(x, var_names=names, round_to="none").to_numpy() for x in (found, plain)
    )
    assert (abs(one[:, 0] - other[:, 0]) < 4 * np.hypot(one[:, -2], other[:, -2])).all()
    np.testing.assert_allclose(one[:, 1], other[:, 1], rtol=0.08)


@pytest.mark.slow
@pytest.mark.parametrize("fixed", [False, True])
def test_the_step_for_edited_models_agrees_with_the_sweep(fixed):
    """On a log scale, with a level and uncentred candidates; and with the typical value held."""
    table, x = linear(1, n=18, effects=(0.5,))
    table, x = table.assign(family=table["id"] % 6), x + 1.5
    held = line.replace(a=nl.Param(2.5, "log", estimate=not fixed))
    options = {"candidates": {"a": x.columns}, "levels": [nl.Level("family", ["a"])]}
    options["priors"] = PRIORS | {"slab": 0.02, "b": pm.Normal.dist(2, 1)}
    exact = nl.sample(linear_model(table, x, held, **options), adjust=False, draws=2000, **QUIET)
    options["priors"] = options["priors"] | {"slab": 0.02 / (4 if fixed else 1)}
    model = nl.to_pymc(
        linear_model(table, x, line.replace(a=nl.Param(2.5, "log")), **options), adjust=False
    )
    # A slab of a quarter of the variance, whose effects are doubled, is the same model.
    doubled = 2 * model["included_a"] * model["slab_a"] / x.std(ddof=0).to_numpy()
    edited = pm.do(model, {"a": 2.5, "beta_a": doubled}) if fixed else model
    found = nl.sample(edited, draws=2500, tune=500, chains=2, **QUIET)
    np.testing.assert_allclose(*map(nl.inclusion_probabilities, (found, exact)), atol=0.05)
    one, other = (
        nl.summary(each).loc[["a", "omega[a]", "omega[a | family]"]] for each in (found, exact)
    )
    assert (abs(one["estimate"] - other["estimate"]) <= 0.15 * one["se"].fillna(1e-9)).all()
