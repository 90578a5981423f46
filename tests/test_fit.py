import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy import integrate, optimize, stats

import pmnlme as nl
from benchmarks import reference, starts
from benchmarks.designs import as_data, line, long_table, oral_model, oral_table
from model_templates import biexponential, one_compartment_oral
from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.criteria import criteria
from pmnlme.runtime.running import running
from tests.helpers import (
    QUIET,
    estimates,
    fit,
    linear,
    linear_loglik,
    linear_model,
    theophylline,
    theophylline_fit,
    theophylline_table,
)


@pytest.mark.parametrize("name", reference.MAXIMA)
def test_reaches_the_reference_maximum(name, request):
    if name.startswith("wheat"):
        request.getfixturevalue("reference_data")
    build, maximum = reference.MAXIMA[name]
    model = build()
    for seed in range(10):
        result = fit(model, seed)
        assert result.converged and result.loglik_se < 0.05
        assert result.loglik == pytest.approx(maximum, abs=0.05)


def test_theophylline_estimates_and_errors():
    table = nl.summary(theophylline_fit())
    assert list(table.columns) == ["estimate", "se", "lower", "upper"]
    assert list(table.index) == ["ka", "V", "CL", "omega[ka]", "omega[V]", "omega[CL]", "sigma_add"]
    np.testing.assert_allclose(
        table["estimate"], [1.579, 0.4577, 0.04, 0.652, 0.135, 0.265, 0.732], rtol=0.01
    )
    np.testing.assert_allclose(table["se"][:3], [0.315, 0.0203, 0.00348], rtol=0.06)


@pytest.mark.parametrize(
    ("template", "covariance"),
    [
        (line, "full"),
        (line, "diagonal"),
        (line.replace(b=nl.Param(1, random=False)), "diagonal"),
        (line.replace(a=nl.Param(1, random=False), b=nl.Param(1, random=False)), "diagonal"),
    ],
)
def test_linear_mixed_model_matches_its_closed_form(template, covariance):
    table, x = linear(3)
    result = fit(
        linear_model(
            table, x, template, covariates={"a": ["x0"], "b": ["x1"]}, covariance=covariance
        )
    )
    found = nl.summary(result)
    best, steps = found["estimate"], np.diag(0.05 * found["se"])

    def loglik(move):
        return linear_loglik(table, x, best + move)

    assert result.loglik == pytest.approx(loglik(0), abs=1e-3)
    assert np.abs([loglik(step) - loglik(-step) for step in steps]).max() / 0.1 < 0.02
    hessian = np.zeros(steps.shape)
    for i, j in zip(*np.tril_indices(len(steps)), strict=True):
        hessian[i, j] = hessian[j, i] = (
            sum(a * b * loglik(a * steps[i] + b * steps[j]) for a in (1, -1) for b in (1, -1)) / 4
        )
    np.testing.assert_allclose(
        found["se"], np.sqrt(np.diag(steps @ np.linalg.inv(-hessian) @ steps)), rtol=0.03
    )


@pytest.mark.parametrize("shrink", [1, 0.02])
def test_derivatives_match_differences_for_strong_and_weak_effects(shrink):
    model = theophylline(covariance="full", residual="combined", covariates={"V": ["Wt"]})
    with running() as progress:
        found = maximize(model, model.population(), np.random.default_rng(0), progress)[0]
        theta, rungs = found.theta.copy(), np.full(12, 6)
        theta[-4], theta[-1] = theta[-4] * shrink, 0.1 * shrink

        def at(values):
            return found.marginal.at(values, found.point.approximation, rungs, found.point.steps)

        point = at(theta)
        sides = [(at(theta + step), at(theta - step)) for step in 1e-3 * np.eye(len(theta))]
    assert point.logged[found.population.pivots].all() == (shrink == 1)
    np.testing.assert_allclose(
        point.gradient, [(a.objective - b.objective) / 2e-3 for a, b in sides], atol=0.1, rtol=0.01
    )
    scale = np.sqrt(np.abs(np.outer(np.diag(point.hessian), np.diag(point.hessian))))
    assert (
        np.abs((point.hessian - [(a.gradient - b.gradient) / 2e-3 for a, b in sides]) / scale).max()
        < 0.02
    )


@pytest.mark.parametrize("residual", ["lognormal", "combined"])
def test_likelihood_and_conditionals_match_direct_integration(residual):
    rng, times = np.random.default_rng(1), np.array([1.0, 4])
    y = 10 * np.exp(-rng.lognormal(-1, 0.5, (15, 1)) * times + rng.normal(0, 0.2, (15, 2)))
    decay = nl.template(k=nl.Param(0.3, "log"))(lambda time, k: 10 * pt.exp(-k * time))
    result = fit(nl.Model(decay, as_data(long_table(times, y)), residual=residual))
    v, phi = estimates(result), np.linspace(-5, 2, 7001)
    f = 10 * np.exp(-np.exp(phi)[:, None, None] * times)
    if residual == "lognormal":
        each = stats.lognorm.pdf(y, v["sigma_log"], scale=f)
    else:
        each = stats.norm.pdf(y, f, v["sigma_add"] + v["sigma_prop"] * f)
    joint = each.prod(axis=2).T * stats.norm.pdf(phi, np.log(v["k"]), v["omega[k]"])
    marginal = integrate.trapezoid(joint, phi)
    assert result.loglik == pytest.approx(np.log(marginal).sum(), abs=0.01)
    mean, square = (
        integrate.trapezoid(joint * np.exp(power * phi), phi) / marginal for power in (1, 2)
    )
    np.testing.assert_allclose(
        result.individuals["mode"], np.exp(phi[joint.argmax(axis=1)]), rtol=0.005
    )
    np.testing.assert_allclose(result.individuals["mean"], mean, rtol=0.005)
    np.testing.assert_allclose(result.individuals["sd"], np.sqrt(square - mean**2), rtol=0.03)
    assert result.shrinkage["k"] == pytest.approx(
        1 - phi[joint.argmax(axis=1)].std(ddof=1) / v["omega[k]"], abs=0.01
    )


def test_numerical_error_is_honest():
    results = [fit(oral_model(oral_table(0, n=150, times=(0.5, 3, 12))), seed) for seed in range(8)]
    assert (
        np.std([each.loglik for each in results], ddof=1)
        < 2 * np.mean([each.loglik_se for each in results])
        < 0.07
    )


def test_same_seed_same_result():
    pd.testing.assert_frame_equal(
        nl.summary(fit(theophylline())), nl.summary(theophylline_fit()), check_exact=True
    )


def test_units_only_scale_the_estimates():
    table = theophylline_table()
    hours = fit(theophylline(covariates={"V": ["Wt"]}))
    seconds = fit(
        theophylline(
            table.assign(
                Time=table["Time"] * 3600, Wt=table["Wt"] * 1000, conc=table["conc"] / 1e6
            ),
            covariates={"V": ["Wt"]},
        )
    )
    np.testing.assert_allclose(
        estimates(seconds) / estimates(hours),
        [1 / 3600, 1e6, 1e6 / 3600, 1e-3, 1, 1, 1, 1e-6],
        rtol=0.01,
    )


@pytest.mark.parametrize("factor", [0.1, 10])
def test_starts_ten_times_off(factor):
    poor = {
        name: nl.Param(value * factor, "log")
        for name, value in {"ka": 1.6, "V": 0.46, "CL": 0.04}.items()
    }
    result = fit(theophylline(template=one_compartment_oral.replace(**poor)))
    assert result.loglik == pytest.approx(-172.392, abs=0.05)
    assert estimates(result)["ka"] > estimates(result)["CL"] / estimates(result)["V"]


@pytest.mark.parametrize("name", starts.CASES)
def test_each_self_starter_finds_the_maximum(name):
    found = starts.one(name, "no starts", seed=100)
    assert found["converged"] and abs(found["short"]) < 0.15


def test_a_zero_variance_in_a_full_omega_is_named():
    rng, times = np.random.default_rng(2), np.array([0.1, 0.3, 0.6, 1, 2, 4, 8, 16, 24])
    A1, k1, A2, k2 = (
        np.exp(rng.standard_normal((60, 4)) * [0.3, 0, 0.3, 0.3]) * [40, 1.2, 10, 0.08]
    ).T[..., None]
    y = (A1 * np.exp(-k1 * times) + A2 * np.exp(-k2 * times)) * rng.normal(1, 0.08, (60, 9))
    result = fit(
        nl.Model(
            biexponential, as_data(long_table(times, y)), residual="proportional", covariance="full"
        )
    )
    assert result.converged and result.convergence.collapsed == ("k1",)
    assert "'k1' collapsed" in result.convergence.reason


@pytest.mark.parametrize(
    ("transform", "random"), [("log", False), ("identity", False), ("log", True)]
)
def test_two_rates_that_enter_as_their_sum(transform, random):
    rng, times = np.random.default_rng(0), np.arange(1.0, 7)
    y = rng.lognormal(2, 0.2, (30, 1)) * np.exp(-0.4 * times) + rng.normal(0, 0.1, (30, 6))
    rates = {
        "k1": nl.Param(0.1, transform, random=random),
        "k2": nl.Param(0.2, transform, random=False),
    }
    summed = nl.template(size=nl.Param(5, "log"), **rates)(
        lambda time, size, k1, k2: size * pt.exp(-(k1 + k2) * time)
    )
    result = fit(nl.Model(summed, as_data(long_table(times, y))))
    assert {"k1", "k2"} <= set(result.convergence.unidentified)
    assert list(nl.summary(result)["se"][:3].isna()) == [False, True, True]


def test_a_fraction_near_its_bound_stays_inside():
    rng, times = np.random.default_rng(0), np.arange(1.0, 5)
    share = nl.template(p=nl.Param(0.5, "logit"))(lambda time, p: p * time)
    table = nl.summary(
        fit(nl.Model(share, as_data(long_table(times, 0.98 * times + rng.normal(0, 0.2, (20, 4))))))
    )
    assert 0 < table.loc["p", "lower"] < 0.98 < table.loc["p", "upper"] < 1
    assert (table["lower"] >= 0).all()


def test_a_third_censored_leaves_the_residual_unbiased():
    table = oral_table(4, n=200)
    limit = table["y"].quantile(0.3)
    table = table.assign(low=table["y"] < limit, y=table["y"].clip(lower=limit))
    data = as_data(table, dose="dose", censored="low")
    assert estimates(fit(nl.Model(one_compartment_oral, data, residual="proportional")))[
        "sigma_prop"
    ] == pytest.approx(0.15, abs=0.008)


def test_censoring_on_both_sides_and_intervals():
    y = np.random.default_rng(0).normal(1, 1, 200)
    flags = np.select([y < 0.3, y > 2], [1, -1])
    records = pd.DataFrame(
        {
            "ID": np.arange(200),
            "TIME": 1,
            "DV": y.clip(0.3, 2),
            "CENS": flags,
            "LIMIT": np.where(flags == 1, -1, np.nan),
        }
    )
    level = nl.template(m=nl.Param(1, random=False))(lambda time, m: m * time)
    result = fit(nl.Model(level, nl.Data.from_nonmem(records)))

    def deviance(values):
        normal = stats.norm(*values)
        return -np.log(
            np.select(
                [flags == 1, flags == -1],
                [normal.cdf(0.3) - normal.cdf(-1), normal.sf(2)],
                normal.pdf(y),
            )
        ).sum()

    assert result.loglik == pytest.approx(-optimize.minimize(deviance, [1, 1]).fun, abs=1e-3)


def test_hybrid_bic_matches_pharmpy():
    assert criteria(-586.2760563 / 2, np.array([59] * 5 + [155]), 59, 155)[
        "bic_hybrid"
    ] == pytest.approx(611.7071686, abs=1e-6)


def test_a_covariate_is_charged_by_its_parameter():
    model = theophylline(
        template=one_compartment_oral.replace(ka=reference.COMMON),
        covariates={"V": ["Wt"], "ka": ["Wt"]},
    )
    result = fit(model)
    charged = result.charges["bic_hybrid"]
    assert (charged["beta[V, Wt]"], charged["beta[ka, Wt]"]) == (np.log(12), np.log(120))
    assert result.criteria["bic_hybrid"] == pytest.approx(
        -2 * result.loglik + 5 * np.log(12) + 3 * np.log(120)
    )


def test_compare_ranks_and_refuses_other_data():
    fits = {
        "additive": theophylline_fit(),
        "combined": fit(theophylline(theophylline_table()[::-1], residual="combined")),
    }
    table = nl.compare(fits, criterion="aic")
    assert list(table.index) == ["combined", "additive"]
    assert table["weight"].iloc[1] == pytest.approx(
        1 / (1 + np.exp(172.392 - 170.706 - 1)), abs=0.01
    )
    with pytest.raises(ValueError, match="different data"):
        nl.compare(
            fits
            | {
                "other": fit(
                    theophylline(theophylline_table().assign(conc=lambda x: x["conc"] * 1.01))
                )
            }
        )


@pytest.mark.parametrize(("covariance", "freedom"), [("diagonal", 0), ("full", 1)])
def test_boundary_test_uses_the_right_mixture(covariance, freedom):
    table, x = linear(5, sd=(1, 0.15))
    full = fit(linear_model(table, x, covariance=covariance))
    found = nl.random_effect_test(full, "b", **QUIET)
    statistic = 2 * (
        full.loglik - fit(linear_model(table, x, line.replace(b=nl.Param(1, random=False)))).loglik
    )
    assert found["statistic"] == pytest.approx(statistic, abs=0.01) and statistic > 0.5
    assert found["p_value"] == pytest.approx(
        (np.nan_to_num(stats.chi2.sf(statistic, freedom)) + stats.chi2.sf(statistic, freedom + 1))
        / 2,
        rel=0.02,
    )


def test_long_work_shows_a_bar(monkeypatch, capsys):
    monkeypatch.setattr("pmnlme.runtime.running._PATIENCE", 0)
    nl.fit(theophylline(), progressbar=False)
    assert capsys.readouterr().err == ""
    nl.fit(theophylline())
    assert "━" in capsys.readouterr().err


@pytest.mark.parametrize("unit", [1e-12, 1e12])
def test_starts_of_zero_in_extreme_units(unit):
    table, x = linear(0)
    result = fit(
        linear_model(
            table.assign(y=table["y"] * unit), x, line.replace(a=nl.Param(0), b=nl.Param(0))
        )
    )
    assert result.loglik + len(table) * np.log(unit) == pytest.approx(
        fit(linear_model(table, x)).loglik, abs=0.02
    )
