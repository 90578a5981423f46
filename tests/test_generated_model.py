"""PyMC's habits on the generated model: each is right or refused, for every documented variable."""

from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from pymc.model.transform.conditioning import remove_value_transforms
from scipy import special, stats

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, long_table
from tests.helpers import QUIET

pytestmark = pytest.mark.filterwarnings("ignore:This posterior has not converged")
QUICK = {"compile_kwargs": {"mode": "FAST_COMPILE"}, "random_seed": 1}
N, TIMES = 24, np.array([0.5, 1, 2, 4])
RNG = np.random.default_rng(0)
X = pd.DataFrame(
    {"Wt": RNG.normal(70, 10, N), "m1": RNG.integers(0, 3, N), "m2": RNG.integers(0, 3, N)}
)
X["site"] = np.arange(N) % 6


@nl.template(
    top=nl.Param(10, "log"),
    rate=nl.Param(0.5, "logit", bounds=(0, 2)),
    base=nl.Param(1, random=False),
)
def decay(time, top, rate, base):
    return base + top * pt.exp(-rate * time)


@cache
def model():
    top = 10 * np.exp(0.01 * (X["Wt"] - 70) + 0.1 * np.sin(X["site"]) + RNG.normal(0, 0.2, N))
    rate = 2 * special.expit(RNG.normal(-1, 0.3, N))
    y = X[["m1"]].to_numpy() + top.to_numpy()[:, None] * np.exp(-rate[:, None] * TIMES)
    return nl.Model(
        decay,
        as_data(long_table(TIMES, y + RNG.normal(0, 0.2, y.shape)), X),
        covariates={"top": ["Wt"]},
        candidates={"base": ["m1", "m2"]},
        covariance="full",
        levels=[nl.Level("site", ["top", "rate"], covariance="full")],
    )


@cache
def generated():
    return nl.to_pymc(model(), adjust=False)


@cache
def posterior():
    return nl.sample(model(), adjust=False, draws=60, chains=2, cores=1, **QUIET)


POINT = {
    "top": 5.0,
    "rate": 0.6,
    "base": 0.2,
    "beta": np.array([0.012]),
    "omega": np.array([0.2, 0.3]),
    "corr": np.array([0.4]),
    "level_omega": np.array([0.1, 0.15]),
    "level_corr": np.array([-0.3]),
    "u_site": RNG.normal(0, 0.1, (6, 2)),
    "included_base": np.array([1, 0]),
    "slab_base": np.array([0.8, -0.5]),
    "phi": RNG.normal([2.3, -1], 0.2, (N, 2)),
    "sigma_add": 0.25,
}
DERIVED = {"beta_base": np.array([0.3, 0.6]), "mu": RNG.normal([2.3, -1], 0.1, (N, 2))}


def covariance(sd, corr):
    return np.outer(sd, sd) * [[1, corr[0]], [corr[0], 1]]


def by_hand(v, x=X, time=None):
    """The mean of phi and the curve, as a textbook has them."""
    mu = np.column_stack(
        [np.log(v["top"]) + v["beta"] * x["Wt"], np.full(N, special.logit(v["rate"] / 2))]
    )
    mu = v.get("mu", mu + v["u_site"][X["site"]])
    beta = v.get(
        "beta_base", v["included_base"] * v["slab_base"] / X[["m1", "m2"]].std(ddof=0).to_numpy()
    )
    base = v["base"] + x[["m1", "m2"]].to_numpy() @ beta
    top, rate = np.exp(v["phi"][:, :1]), 2 * special.expit(v["phi"][:, 1:])
    return mu, (base[:, None] + top * np.exp(-rate * (TIMES if time is None else time))).ravel()


def loglik_by_hand(v, y=None, **data):
    """Of the groups' effects, the subjects' values and the responses."""
    mu, curve = by_hand(v, **data)
    normal = stats.multivariate_normal
    return (
        normal.logpdf(v["u_site"], cov=covariance(v["level_omega"], v["level_corr"])).sum()
        + normal.logpdf(v["phi"] - mu, cov=covariance(v["omega"], v["corr"])).sum()
        + stats.norm.logpdf(model().rows.response if y is None else y, curve, v["sigma_add"]).sum()
    )


def loglik(edited):
    plain = remove_value_transforms(edited)
    terms = [each for each in plain.basic_RVs if each.name in ("u_site", "phi", "y")]
    function = plain.compile_fn(
        plain.logp(terms), inputs=plain.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
    )
    return function({each.name: POINT[each.name] for each in plain.value_vars})


def other_value(name):
    if name in DERIVED:
        return DERIVED[name]
    return 1 - POINT[name] if name == "included_base" else 1.3 * POINT[name]


def test_the_variables_are_the_documented_ones():
    assert {each.name for each in generated().free_RVs} == set(POINT)
    assert {each.name for each in generated().deterministics} == set(DERIVED)
    assert "top ~ LogNormal" in generated().str_repr()
    assert loglik(generated()) == pytest.approx(loglik_by_hand(POINT))


@pytest.mark.parametrize("name", sorted({*POINT, *DERIVED} - {"phi", "u_site"}))
def test_do_sets_a_variable_and_all_below_it_follows(name):
    expected = loglik_by_hand(POINT | {name: other_value(name)})
    assert abs(expected - loglik_by_hand(POINT)) > 1e-3
    assert loglik(pm.do(generated(), {name: other_value(name)})) == pytest.approx(expected)


@pytest.mark.parametrize("name", POINT)
def test_observe_conditions_on_a_variable(name):
    edited = pm.observe(generated(), {name: other_value(name)})
    assert name in [each.name for each in edited.observed_RVs]
    assert loglik(edited) == pytest.approx(loglik_by_hand(POINT | {name: other_value(name)}))


@pytest.mark.parametrize("name", DERIVED)
def test_observing_a_deterministic_is_refused(name):
    with pytest.raises((NotImplementedError, RuntimeError, ValueError)):
        pm.observe(generated(), {name: DERIVED[name]}).logp()


def test_set_data_takes_values_in_their_own_units():
    edited, x = generated().copy(), X.assign(Wt=X["Wt"] + 15, m1=2 - X["m1"])
    assert {each.name for each in edited.data_vars} == {
        "Wt",
        "candidates_base",
        "time",
        "subject_index",
        "response",
        "model_id",
    }
    y, times = model().rows.response[::-1], 2 * TIMES
    new = {
        "Wt": x["Wt"],
        "candidates_base": x[["m1", "m2"]].astype(float),
        "response": y,
        "time": np.tile(times, N),
    }
    pm.set_data(new, model=edited)
    assert loglik(edited) == pytest.approx(loglik_by_hand(POINT, y, x=x, time=times))


def test_data_that_alone_would_give_a_wrong_model_are_not_offered():
    def offered(model):
        return {each.name for each in nl.to_pymc(model).data_vars} - {"model_id"}

    twice = reference.phenobarbital(covariates={"V": ["WT"], "CL": ["log(WT)"]})
    assert offered(twice) == {"log_WT", "response"}
    assert offered(reference.theophylline(limit=2)) == set()


@pytest.mark.parametrize("kept", ["y", "phi", "u_site"])
def test_prior_prediction_follows_the_variables_above(kept):
    """With all else fixed, a variable has the textbook's distribution."""
    edited = pm.do(generated(), {name: x for name, x in POINT.items() if name != kept})
    drawn = pm.draw(edited[kept], 400, mode="FAST_COMPILE", random_seed=1)
    mu, curve = by_hand(POINT)
    centre, spread = {
        "y": (curve[:, None], np.array([[POINT["sigma_add"] ** 2]])),
        "phi": (mu, covariance(POINT["omega"], POINT["corr"])),
        "u_site": (0, covariance(POINT["level_omega"], POINT["level_corr"])),
    }[kept]
    apart = (drawn.reshape(400, -1, len(spread)) - centre).reshape(-1, len(spread))
    white = np.linalg.solve(np.linalg.cholesky(spread), apart.T)
    np.testing.assert_allclose(white @ white.T / len(apart), np.eye(len(spread)), atol=0.09)


@pytest.mark.parametrize(
    "name", ["top", "rate", "base", "sigma_add", "corr", "level_corr", "slab_base"]
)
def test_prior_draws_have_the_density_that_is_sampled(name):
    edited = pm.do(generated(), {k: x for k, x in POINT.items() if k != name})
    drawn = np.sort(
        pm.draw(edited[name], 2000, mode="FAST_COMPILE", random_seed=1).reshape(2000, -1)[:, 0]
    )
    value = edited[name].type()
    function = pm.pytensorf.compile(
        [value], pm.logp(edited[name], value).ravel()[0], mode="FAST_COMPILE"
    )
    grid = np.interp(np.linspace(200, 1800, 401), np.arange(2000), drawn)
    density = np.exp([function(np.full(np.shape(POINT[name]), x)) for x in grid])
    assert np.trapezoid(density, grid) == pytest.approx(0.8, abs=0.035)


def test_posterior_prediction_keeps_the_effects_of_candidates():
    idata = posterior()
    assert nl.inclusion_probabilities(idata)["base", "m1"] > 0.95
    with generated():
        names = ["y", "mu", "beta_base"]
        again = pm.sample_posterior_predictive(idata, var_names=names, progressbar=False, **QUICK)[
            "posterior_predictive"
        ]
        new = pm.sample_posterior_predictive(
            idata, sample_vars=["phi", "y"], progressbar=False, **QUICK
        )["posterior_predictive"]
    draws = idata["posterior"].to_dataset()
    curves = []
    for chain, draw in np.ndindex(2, 60):
        one = {name: draws[name][chain, draw].to_numpy() for name in POINT}
        mu, curve = by_hand(one | {"beta": one["beta"][:1]})
        np.testing.assert_allclose(again["mu"][chain, draw], mu)
        curves.append(curve)
    errors = (again["y"] - np.reshape(curves, (2, 60, -1))) / draws["sigma_add"]
    assert float(errors.std()) == pytest.approx(1, abs=0.03)
    np.testing.assert_allclose(again["beta_base"][..., 0], draws["beta"].sel(effect="base, m1"))
    spread = ((new["phi"] - again["mu"]) / draws["omega"]).std(("chain", "draw", "subject"))
    np.testing.assert_allclose(spread, 1, atol=0.06)


def test_a_far_origin_keeps_the_working_value():
    x = pd.DataFrame({"year": 2000 + np.arange(N) % 9})
    data = as_data(long_table(TIMES, model().rows.response.reshape(N, -1)), x)
    far = nl.Model(decay, data, covariates={"rate": ["year"]})
    assert "rate" not in (edited := nl.to_pymc(far)) and "mu_rate_at_zero" in edited
    assert np.isfinite(pm.draw(edited["phi"], 200, mode="FAST_COMPILE", random_seed=1)).all()


def test_prior_curves_are_the_models():
    priors = {
        k: pm.Uniform.dist(x, x * 1.001) for k, x in {"ka": 1.5, "V": 0.5, "CL": 0.04}.items()
    }
    tight = reference.theophylline(priors=priors | {"omega": pm.HalfNormal.dist(1e-4)})
    found = nl.plot_prior(tight, subjects=[1], draws=20, random_seed=1, backend="none").data
    t = found["time"].to_numpy()
    exact = 4.02 * 1.5 / (0.5 * 1.5 - 0.04) * (np.exp(-0.08 * t) - np.exp(-1.5 * t))
    np.testing.assert_allclose(found["curve"], np.tile(exact, (20, 1)).T, rtol=0.01, atol=1e-9)
