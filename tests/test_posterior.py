from itertools import product

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import special, stats

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, line, long_table
from pmnlme.bayes.sampler.collapsed import Collapsed, SpikeSlabRegression, Weights
from pmnlme.bayes.specification import Searched
from pmnlme.model.candidates import Candidates
from tests.helpers import QUIET, linear, linear_loglik, linear_model, theophylline, theophylline_fit
from tests.observations import OBSERVATIONS, observed_model

SLAB, SIGMA, TIMES = 0.6, 1.0, np.arange(3.0)
BRIEF = {"draws": 150, "tune": 150, "chains": 1, **QUIET}
pytestmark = pytest.mark.filterwarnings("ignore:This posterior has not converged")


def enumerable(seed=0, n=40, duplicate=False):
    """Random intercepts with ten candidates, some of them correlated and none centred."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((n, 10))
    x[:, 1] = x[:, 0] + (0.02 if duplicate else 0.5) * x[:, 1]
    x[:, 3] = 0.8 * x[:, 2] + 0.6 * x[:, 3]
    a = x[:, [0, 2, 5]] @ [1.2 if duplicate else 0.5, 0.4, 0.35] + rng.normal(0, 0.6, n)
    y = a[:, None] + TIMES + rng.normal(0, SIGMA, (n, 3))
    x = pd.DataFrame(x + 1).add_prefix("x")
    model = nl.Model(
        line.replace(a=nl.Param(1, prior=pm.Normal.dist(0, 2)), b=1),
        as_data(long_table(TIMES, y), x),
        candidates={"a": x.columns},
        residual=nl.Gaussian("additive", sigma_add=SIGMA),
        priors={"omega": pm.HalfNormal.dist(1), "slab": SLAB, "inclusion": (1, 3)},
    )
    return model, (x / x.std(ddof=0)).to_numpy(), (y - TIMES).mean(axis=1)


def enumerate_supports(x, means, tilt=0.0):
    """Exact inclusion probabilities: everything is normal given the support and omega."""
    supports, omega = np.array(list(product([0, 1], repeat=10))), np.linspace(0.005, 2.5, 250)
    weights = []
    for support in supports:
        strength, axes = np.linalg.eigh(4 + SLAB * (x * support) @ x.T)
        variance = strength + omega[:, None] ** 2 + SIGMA**2 / 3
        loglik = stats.norm.logpdf(means @ axes, 0, np.sqrt(variance)).sum(axis=1)
        size = support.sum()
        weights.append(
            special.logsumexp(loglik - omega**2 / 2)
            + special.betaln(1 + size, 13 - size)
            + tilt * support[7]
        )
    return special.softmax(weights) @ supports


def test_inclusion_probabilities_match_enumeration():
    model, x, means = enumerable()
    idata = nl.sample(model, draws=2500, **QUIET)
    found, exact = nl.inclusion_probabilities(idata), enumerate_supports(x, means)
    assert ((exact > 0.2) & (exact < 0.8)).sum() >= 2 and "posterior" in found.name
    np.testing.assert_allclose(found["a"], exact, atol=0.03)


@pytest.mark.slow
def test_an_edited_model_under_plain_pm_sample_is_still_exact():
    model, x, means = enumerable()
    with nl.to_pymc(model) as edited:
        pm.Normal("extra", edited["a"], 1)
        pm.Potential("favour", 2.0 * edited["included_a"][7])
        idata = pm.sample(
            6000,
            tune=500,
            chains=2,
            cores=2,
            quiet=True,
            compute_convergence_checks=False,
            random_seed=1,
        )
    exact = enumerate_supports(x, means, tilt=2.0)
    assert exact[7] > enumerate_supports(x, means)[7] + 0.15
    np.testing.assert_allclose(nl.inclusion_probabilities(idata)["a"], exact, atol=0.045)


def test_an_edit_that_breaks_the_step_is_refused():
    edited = pm.do(nl.to_pymc(enumerable()[0]), {"slab_a": np.ones(10)})
    with edited, pytest.raises(ValueError, match="needs slab_a"):
        pm.sample(quiet=True)


def test_a_noisy_duplicate_shares_its_probability():
    idata = nl.sample(
        enumerable(duplicate=True)[0].replace(
            priors={"slab": SLAB, "omega": pm.HalfNormal.dist(1)}
        ),
        **QUIET,
    )
    by_chain = idata["inclusion"]["probability"].to_numpy()[:, :2]
    assert by_chain.mean(axis=0).sum() == pytest.approx(1, abs=0.2) and by_chain.min() > 0.25
    assert np.ptp(by_chain, axis=0).max() < 0.12
    group = nl.inclusion_groups(idata).iloc[0]
    assert sorted(group["members"].split(", ")) == ["x0", "x1"] and group["probability"] > 0.99
    assert nl.commonest_supports(idata)["probability"].is_monotonic_decreasing


def test_single_pair_and_factor_moves_keep_the_enumerated_posterior():
    rng, (table, x) = np.random.default_rng(0), linear(0, q=5)
    x = x.assign(
        x1=x["x0"] + 0.3 * x["x1"],
        x3=x["x2"] + 0.4 * x["x3"],
        z=np.array(list("abc"))[np.arange(30) % 3],
    )
    candidates = Candidates.prepare(linear_model(table, x, candidates={"a": x.columns}), None)
    pool, inclusion = candidates.pools[0], candidates.inclusion({"a": {"x4": 0.6}})[0]
    y, weight = (
        1.3 * (x["x0"] - x["x1"]).to_numpy()
        + 0.3 * (x["z"] == "b").to_numpy()
        + rng.normal(0, 0.5, 30),
        rng.uniform(2, 6, 30),
    )
    given = SpikeSlabRegression(
        Searched(pool, 1.0, inclusion), np.ones((1, 30)), np.zeros(1), np.ones(1)
    )
    collapsed, supports = (
        Collapsed(
            given,
            weight * y,
            Weights.diagonal(given, weight),
            np.array([[0, 1], [1, 2], [2, 3], [3, 4]]),
        ),
        np.array(list(product([0, 1], repeat=6))),
    )
    columns = [
        pool.matrix[pool.design.columns(np.flatnonzero(each))].astype(float) for each in supports
    ]
    shared = supports[:, [0, 1, 2, 3, 5]].sum(axis=1)
    prior = special.betaln(1 + shared, 10 - shared) + supports[:, 4] * special.logit(0.6)
    exact = special.softmax(
        prior
        + [
            stats.multivariate_normal.logpdf(y, cov=1 + c.T @ c + np.diag(1 / weight))
            for c in columns
        ]
    )
    support, counts = [], np.zeros(64)
    for _ in range(60_000):
        support = collapsed.move(support, rng)
        counts[sum(2 ** (5 - term) for term in support)] += 1
    assert exact.max() < 0.7 and np.abs(counts / counts.sum() - exact).max() < 0.015


@pytest.mark.parametrize(
    "build",
    [
        lambda: reference.theophylline(
            limit=2, residual="combined", covariance="full", covariates={"V": ["Wt"]}
        ),
        reference.phenobarbital,
    ],
)
def test_pymc_and_saem_share_their_log_densities(build):
    model, rng = build(), np.random.default_rng(0)
    generated = nl.to_pymc(model)
    point = {
        name: value + 0.1 * rng.standard_normal(value.shape)
        for name, value in generated.initial_point().items()
    }
    names = [each.name for each in generated.unobserved_RVs]
    outputs = [
        *generated.replace_rvs_by_values(generated.unobserved_RVs),
        *generated.logp([generated["y"], generated["phi"]], jacobian=False, sum=False),
    ]
    *values, by_row, of_phi = generated.compile_fn(
        outputs, inputs=generated.value_vars, on_unused_input="ignore", mode="FAST_COMPILE"
    )(point)
    v = dict(zip(names, values, strict=True))
    phi = np.column_stack(
        [v["phi"], *(np.full(len(v["phi"]), np.log(v[name])) for name in model.observation.params)]
    )
    np.testing.assert_allclose(
        np.bincount(model.rows.subject, by_row), model.density()(phi.T[:, :, None])[:, 0], rtol=1e-9
    )
    mean, corr = (
        np.tile(np.log([v[name] for name in model.random_effects]), (len(phi), 1)),
        np.eye(len(v["omega"])),
    )
    if "beta" in v:
        mean[:, 1] += v["beta"] * model.data.covariates.by_subject("Wt").to_numpy()
        corr[np.tril_indices(3, -1)] = corr[np.triu_indices(3, 1)] = v["corr"]
    assert of_phi == pytest.approx(
        stats.multivariate_normal.logpdf(
            v["phi"] - mean, cov=corr * np.outer(v["omega"], v["omega"])
        ).sum()
    )


def test_prior_predictive_graph_and_lkj():
    generated = nl.to_pymc(
        theophylline(
            covariance="full",
            candidates={"V": ["Wt", "Dose"]},
            priors={"corr": 1, "omega": pm.HalfNormal.dist(0.3)},
        )
    )
    assert "included_V" in pm.model_to_graphviz(generated).source
    with generated:
        drawn = pm.sample_prior_predictive(
            1500, random_seed=1, compile_kwargs={"mode": "FAST_COMPILE"}
        )
    assert drawn["prior_predictive"]["y"].shape == (1, 1500, 120)
    # Under LKJ(1) in three dimensions every correlation has variance 1/4.
    np.testing.assert_allclose(drawn["prior"]["corr"].var(("chain", "draw")), 0.25, atol=0.025)
    assert abs(np.corrcoef(drawn["prior"]["omega"][0].T)[0, 1]) < 0.1
    assert float(drawn["prior"]["included_V"].mean()) == pytest.approx(1 / 3, abs=0.04)


def test_theophylline_posterior_and_arviz():
    model = theophylline()
    idata = nl.sample(model, **QUIET)
    assert idata["posterior"].attrs["inference_library"] == "pymc"
    assert sorted(az.summary(idata).index) == sorted(nl.summary(idata).index)
    assert len(az.psense_summary(idata)) == 7 and (az.psense_summary(idata)["prior"] < 0.05).all()
    table, maximum = nl.summary(idata), nl.summary(theophylline_fit())
    assert (abs(table["estimate"] - maximum["estimate"]) < maximum["se"]).all()
    assert az.summary(idata, round_to="none")["r_hat"].max() < 1.01
    assert 15 < az.loo(idata).p < 40  # about one for each of the 36 subject-level values
    for plot in (az.plot_trace, az.plot_rank):
        plot(idata, var_names=["ka", "omega"])
    az.plot_ppc_dist(idata)
    with nl.to_pymc(model):
        again = pm.sample_posterior_predictive(idata, random_seed=1, progressbar=False)
    np.testing.assert_allclose(
        *(each["posterior_predictive"]["y"].mean(("chain", "draw")) for each in (again, idata)),
        atol=0.1,
    )


def test_subject_log_likelihood_is_the_marginal():
    table, x = linear(0, n=12)
    idata = nl.sample(
        linear_model(table, x, covariance="full", covariates={"a": ["x0"]}),
        log_likelihood="subject",
        **BRIEF,
    )
    one = idata["posterior"].isel(chain=0, draw=17)
    values = {
        "a": one["a"],
        "b": one["b"],
        "sigma_add": one["sigma_add"],
        "beta[a, x0]": one["beta"][0],
        "corr[b, a]": one["corr"][0],
    }
    values = {
        name: float(value)
        for name, value in (
            values | {"omega[a]": one["omega"][0], "omega[b]": one["omega"][1]}
        ).items()
    }
    assert float(idata["log_likelihood"]["y"][0, 17].sum()) == pytest.approx(
        linear_loglik(table, x, values), abs=0.01
    )
    assert az.loo(idata).n_data_points == 12
    assert nl.loo(idata, progressbar=False).elpd == pytest.approx(az.loo(idata).elpd, abs=0.1)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observation_models_sample(name):
    model = observed_model(name)[0]
    idata = nl.sample(model, **BRIEF)
    found = nl.inclusion_probabilities(idata)["a"]
    assert found["x0"] > 0.95 and found.drop("x0").sum() < 1
    assert nl.summary(idata).loc["b", "estimate"] == pytest.approx(0.8, abs=0.3)
    assert max(each.size for each in idata["posterior"].data_vars.values()) == 150 * 70


@pytest.mark.slow
def test_dosing_and_odes_sample():
    table = nl.load_data("phenobarbital").query("ID <= 12")
    system = nl.ode_template(
        states={"x": 0}, output=lambda x, V: x / V, V=nl.Param(1, "log"), CL=nl.Param(0.005, "log")
    )(lambda time, x, V, CL: {"x": -CL / V * x})
    model = nl.Model(
        system,
        nl.Data.from_nonmem(table),
        covariates={"V": ["log(WT)"]},
        candidates={"V": ["APGR"]},
    )
    table, maximum = nl.summary(nl.sample(model, **BRIEF)), nl.summary(nl.select(model, **QUIET))
    for row in ("CL", "sigma_add", "beta[V, log(WT)]"):
        assert (
            abs(table.loc[row, "estimate"] - maximum.loc[row, "estimate"])
            < 1.5 * maximum.loc[row, "se"]
        )


def test_a_common_parameter_and_a_far_off_origin():
    """`beta` has no random effect, and the logit of `y` is about 200 in year zero."""
    rng, times = np.random.default_rng(0), np.arange(6.0)
    x = pd.DataFrame(
        {
            "x": rng.standard_normal(30),
            "z": rng.standard_normal(30),
            "year": rng.integers(2000, 2020, 30),
        }
    )
    share = special.expit(-0.1 * (x["year"] - 2010) + rng.normal(0, 0.2, 30)).to_numpy()
    y = 10 * share[:, None] + np.outer(1 + 0.3 * x["x"], times) + rng.normal(0, 0.3, (30, 6))
    curve = nl.template(y=nl.Param(0.5, "logit"), beta=nl.Param(1, random=False))(
        lambda time, y, beta: 10 * y + beta * time
    )
    model = nl.Model(
        curve, as_data(long_table(times, y), x), candidates={"y": ["year", "z"], "beta": ["x", "z"]}
    )
    idata, selection = nl.sample(model, **BRIEF), nl.select(model, **QUIET)
    found, maximum = (nl.summary(each).loc["beta[beta, x]"] for each in (idata, selection))
    assert found["estimate"] == pytest.approx(maximum["estimate"], abs=0.5 * maximum["se"])
    assert found["se"] == pytest.approx(maximum["se"], rel=0.35)
    assert list(nl.inclusion_probabilities(idata) > 0.9) == [True, False, True, False]
    np.testing.assert_allclose(
        *(nl.predict(each, interval=None)["estimate"] for each in (idata, selection)), atol=0.15
    )
