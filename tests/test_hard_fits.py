"""Likelihoods with jumps, ridges, several modes or several maxima."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import optimize, special, stats

import pmnlme as nl
from benchmarks import hard
from benchmarks.designs import as_data, line, long_table, oral_model
from model_templates import logistic, one_compartment_oral, two_compartment_oral
from tests.helpers import (
    QUIET,
    curve_at,
    estimates,
    fit,
    linear,
    linear_loglik,
    linear_model,
    theophylline,
)


def from_the_truth(model, truth):
    return fit(model.replace(template=hard.started(model.template, **truth)))


def jump_loglik(table, value):
    """Exact: given the interval that k lies in, the responses are jointly normal."""
    times, y = np.arange(20.0), table["y"].to_numpy().reshape(-1, 20)
    chances = np.diff(stats.norm.cdf([-np.inf, *times, np.inf], value["k"], value["omega[k]"]))
    terms = []
    for first, chance in enumerate(chances):
        after = (np.arange(20) >= first) * 1.0
        covariance = value["omega[a]"] ** 2 + value["omega[c]"] ** 2 * np.outer(after, after)
        normal = stats.multivariate_normal(
            value["a"] + value["c"] * after, covariance + value["sigma_add"] ** 2 * np.eye(20)
        )
        terms.append(np.log(chance) + normal.logpdf(y))
    return special.logsumexp(terms, axis=0).sum()


@pytest.mark.parametrize("start", [10, 7])
@pytest.mark.parametrize("seed", [0, 4])
def test_a_change_point_started_on_a_sampling_time(start, seed):
    model = hard.change_point(seed)[0]
    result = fit(model.replace(template=hard.started(model.template, k=start)))
    assert result.converged and estimates(result)["omega[k]"] == pytest.approx(3, abs=0.8)
    assert result.loglik == pytest.approx(jump_loglik(model.data.table, estimates(result)), abs=0.2)
    assert result.loglik == pytest.approx(from_the_truth(model, {"k": 9.5}).loglik, abs=0.2)


def test_a_common_change_point_is_found_between_irregular_times():
    rng = np.random.default_rng(0)
    time = np.sort(rng.uniform(0, 20, (40, 12)), axis=1)
    y = rng.normal(2, 1, (40, 1)) + 3 * (time > 11.3) + rng.normal(0, 0.4, time.shape)
    table = pd.DataFrame({"id": np.repeat(range(40), 12), "time": time.ravel(), "y": y.ravel()})
    result = fit(nl.Model(hard.jump.replace(k=nl.Param(5, random=False)), as_data(table)))
    assert result.converged
    assert time[time <= 11.3].max() <= estimates(result)["k"] < time[time > 11.3].min()


@pytest.mark.parametrize("data", [1, 5])
def test_an_outlying_pair_has_one_maximum(data):
    model = hard.outlying_pair(data)[0]
    for seed in range(6):
        result = fit(model, seed)
        assert result.individuals["mode"].xs("midpoint", level="param").min() < 4
        assert estimates(result)["sigma_add"] == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize("seed", [2, 3])
def test_both_modes_of_each_subject_are_integrated(seed):
    result = fit(hard.two_modes(seed)[0])
    assert result.converged
    assert result.loglik == pytest.approx(hard.brute_force_oral(result), abs=0.1)


@pytest.mark.parametrize("seed", [0, 3], ids=["catalogue", "written"])
def test_slow_absorption_wins_when_clearly_better_and_the_loser_is_named(seed):
    result = fit(hard.absorption_order(seed)[0])
    np.testing.assert_allclose(estimates(result)[["ka", "V", "CL"]], [0.05, 30, 15], rtol=0.2)
    (rival,) = result.convergence.rivals
    assert "other order" in rival and "lower" in rival and rival in result.convergence.reason


@pytest.mark.parametrize("starts", [(1, 50, 5), (0.1, 10, 10), (0.3, 1, 0.2), (3, 3, 30)])
def test_a_written_curve_keeps_the_order_of_its_starts_on_a_tie(starts):
    truth = {"ka": 1.5, "V": 30, "CL": 10}
    table = hard.oral_study(np.random.default_rng(0), truth, (0.4, 0.2, 0.3), 0.1)
    curve = hard.started(hard.bateman, **dict(zip(truth, starts, strict=True)))
    result = fit(oral_model(table, covariance="full").replace(template=curve))
    ka, V, CL = estimates(result)[list(truth)]
    assert (ka > CL / V) == (starts[0] > starts[2] / starts[1])
    assert "about as high" in result.convergence.rivals[0]


@pytest.mark.parametrize("template", [one_compartment_oral, two_compartment_oral])
@pytest.mark.parametrize("ka", [0.01, 0.2, 0.5, 9.0])
def test_the_catalogues_mirrors_give_the_same_curve(template, ka):
    known = {"ka": ka, "V": 30, "CL": 4, "V1": 30, "Q": 15, "V2": 60}
    values = np.array([known[name] for name in template.params], dtype=float)
    image = np.exp(template.mirrored(np.log(values)))
    data = theophylline().data
    one, other = (
        curve_at(template, data, **dict(zip(template.params, each, strict=True)))
        for each in (values, image)
    )
    assert image[0] != pytest.approx(ka)
    np.testing.assert_allclose(one, other, rtol=1e-7)


@pytest.mark.parametrize("seed", range(8))
def test_a_period_started_at_20_or_30(seed):
    result = fit(hard.period(seed)[0])
    assert result.converged and estimates(result)["period"] == pytest.approx(24, abs=0.5)
    assert estimates(result)["sigma_add"] == pytest.approx(0.8, abs=0.08)


@pytest.mark.parametrize(("origin", "unit"), [(2010, 1), (1.7e9, 86400), (1.7e9, 3.15e7)])
@pytest.mark.parametrize("random_slope", [True, False])
def test_the_origin_of_time_does_not_matter(origin, unit, random_slope):
    table, x = linear(3, n=40)
    curve = line.replace(b=nl.Param(1, random=random_slope))
    options = {"covariance": "full", "covariates": {"a": ["x0"], "b": ["x0"]}}
    plain, far = (
        fit(linear_model(table.assign(time=start + step * table["time"]), x, curve, **options))
        for start, step in ((0, 1), (origin, unit))
    )
    assert far.converged and not far.convergence.unidentified and not far.convergence.collapsed
    assert far.loglik == pytest.approx(linear_loglik(table, x, estimates(plain)), abs=0.02)
    np.testing.assert_allclose(nl.summary(far).loc["b"] * unit, nl.summary(plain).loc["b"], 0.01)


def test_a_variance_that_few_subjects_show_has_not_collapsed():
    rng, times = np.random.default_rng(0), np.array([0, 0.02, 0.04, 0.06, 2, 4, 6, 9])
    size, rate = (np.exp(rng.standard_normal((60, 2)) * [0.2, 0.4]) * [10, 0.2]).T[..., None]
    table = long_table(times, size * np.exp(-rate * times) + rng.normal(0, 0.3, (60, 8)))
    decay = nl.template(size=nl.Param(5, "log"), rate=nl.Param(0.1, "log"))(
        lambda time, size, rate: size * pt.exp(-rate * time)
    )
    result = fit(nl.Model(decay, as_data(table.query("id < 12 or time < 1"))))
    assert nl.random_effect_test(result, "rate", **QUIET)["p_value"] < 1e-10
    assert result.convergence.collapsed == ()


@pytest.mark.parametrize("seed", range(12))
def test_collapsed_means_that_dropping_it_costs_nothing(seed):
    table, x = linear(seed, sd=(1, 0.02 * seed))
    result = fit(linear_model(table, x))
    loss = (
        result.loglik
        - fit(linear_model(table, x, line.replace(b=nl.Param(1, random=False)))).loglik
    )
    assert result.convergence.collapsed == (("b",) if loss < 1 else ())


@pytest.mark.parametrize("seed", [0, 1], ids=["random", "common"])
def test_a_lag_started_at_the_first_sample(seed):
    model, truth = hard.lag(seed)
    result = fit(model.replace(template=hard.started(model.template, lag=0.5)))
    assert result.converged and estimates(result)["lag"] == pytest.approx(0.25, abs=0.04)
    assert result.loglik == pytest.approx(from_the_truth(model, truth).loglik, abs=0.15)


@pytest.mark.parametrize("name", ["Poisson", "Bernoulli"])
def test_counts_when_every_parameter_is_random(name):
    rng, times = np.random.default_rng(0), np.arange(2.0, 39, 1 if name == "Bernoulli" else 4)
    midpoint = rng.lognormal(np.log(20), 0.25, (30, 1))
    mean, top = special.expit((times - midpoint) / 4), 1 if name == "Bernoulli" else 100
    y = rng.binomial(1, mean) if name == "Bernoulli" else rng.poisson(top * mean)
    residual = nl.Observation(lambda f: getattr(pm, name).dist(f))
    result = fit(
        nl.Model(
            logistic.replace(asymptote=top, scale=4),
            as_data(long_table(times, y)),
            residual=residual,
        )
    )
    value, phi = estimates(result), np.linspace(1.5, 4.5, 3001)
    each = getattr(stats, name.lower()).logpmf(
        y[:, None], top * special.expit((times - np.exp(phi)[:, None]) / 4)
    )
    prior = stats.norm.logpdf(phi, np.log(value["midpoint"]), value["omega[midpoint]"])
    exact = (special.logsumexp(each.sum(axis=2) + prior, axis=1) + np.log(1e-3)).sum()
    assert result.converged and result.loglik == pytest.approx(exact, abs=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"random": 0.5}, "omega="),
        ({"estimate": "no"}, "True or False"),
        ({"omega": 0}, "random=False"),
        ({"omega": 0.5, "random": False}, "random=True"),
    ],
)
def test_a_number_is_not_a_switch(options, message):
    with pytest.raises(ValueError, match=message):
        nl.Param(1, **options)


@pytest.mark.parametrize("covariance", ["diagonal", "full"])
@pytest.mark.parametrize("held", ["a", "b"])
def test_a_held_omega_is_exact_and_uncharged(covariance, held):
    table, x = linear(3)
    curve, label = line.replace(**{held: nl.Param(1, omega=0.8)}), f"omega[{held}]"
    result = fit(linear_model(table, x, curve, covariance=covariance))
    found = nl.summary(result)
    assert found.loc[label, "estimate"] == 0.8 and found.loc[label, ["se", "lower"]].isna().all()
    assert sorted(result.charges.index) == sorted(found.index.drop(label))
    assert result.criteria["aic"] == pytest.approx(-2 * result.loglik + 2 * (len(found) - 1))

    free = found.drop(label)

    def deviance(moves):
        return -linear_loglik(table, x, {label: 0.8, **(free["estimate"] + moves * free["se"])})

    steps = 0.05 * np.eye(len(free))
    assert result.loglik == pytest.approx(-deviance(0), abs=1e-3)
    assert np.abs(optimize.approx_fprime(steps[0] * 0, deviance, 1e-5)).max() < 0.03
    hessian = [
        [deviance(a + b) - deviance(a - b) - deviance(b - a) + deviance(-a - b) for a in steps]
        for b in steps
    ]
    np.testing.assert_allclose(np.diag(np.linalg.inv(np.array(hessian) / 0.01)), 1, rtol=0.06)


def test_a_held_omega_goes_through_every_verb(tmp_path):
    table, x = linear(3)
    curve = line.replace(b=nl.Param(1, omega=0.8))
    model = linear_model(table, x, curve, candidates={"a": x.columns}, covariance="full")
    results = [verb(model, **QUIET) for verb in (nl.fit, nl.select, nl.stepwise)]
    results.append(nl.sample(model, draws=40, tune=100, chains=1, **QUIET))
    for result in results:
        nl.save(result, tmp_path / "held.nc")
        again = nl.load(tmp_path / "held.nc", template=curve)
        assert estimates(again)["omega[b]"] == 0.8
        simulated = nl.simulate(again, replicates=150, **QUIET).query("time == 4")
        pd.testing.assert_frame_equal(nl.predict(again, **QUIET), nl.predict(result, **QUIET))
        assert simulated["y"].std() > 4 * 0.8 * 0.9
        with pytest.raises(ValueError, match="different template"):
            nl.load(tmp_path / "held.nc", template=line)
    assert estimates(nl.bootstrap(results[0], replicates=4, **QUIET))["omega[b]"] == 0.8
    assert len(nl.simulate(model, params=estimates(results[0]), **QUIET)) == len(table)
    assert "held" in repr(model)
    with pytest.raises(ValueError, match="held"):
        nl.random_effect_test(results[0], "b")
    with pytest.raises(ValueError, match=r"omega\[b\]"):
        model.replace(priors={"omega[b]": pm.HalfNormal.dist(1)})


@pytest.mark.parametrize("start", [2, 10, 12, 30])
@pytest.mark.parametrize("phase", [0, 3])
def test_a_period_from_irregular_times(start, phase):
    rng = np.random.default_rng(start)
    times, (level, size, own) = np.sort(rng.uniform(0, 60, 18)), rng.standard_normal((3, 16, 1))
    y = 10 + level + 3 * np.exp(0.2 * size) * np.cos(2 * np.pi * times / 7 + phase + 0.4 * own)
    curve = hard.rhythm.replace(peak=nl.Param(0), period=nl.Param(start, "log", random=False))
    result = fit(nl.Model(curve, as_data(long_table(times, y + rng.normal(0, 0.7, y.shape)))))
    assert estimates(result)["period"] == pytest.approx(7, abs=0.05)


def test_common_change_points_move_together_and_with_a_covariate():
    rng, times, x = np.random.default_rng(0), np.arange(30.0), np.arange(24) % 2
    (a, c), noise = rng.normal(4, 1, (2, 24, 1)), rng.normal(0, 0.7, (24, 30))
    shifted = long_table(times, a + c * (times > 11.5 + 6 * x[:, None]) + noise)
    curve = hard.jump.replace(k=nl.Param(3, random=False))
    data = as_data(shifted, pd.DataFrame({"x": x}))
    k, effect = estimates(fit(nl.Model(curve, data, covariates={"k": ["x"]})))[["k", "beta[k, x]"]]
    assert (np.floor(k), np.floor(k + effect)) == (11, 17)
    with pytest.raises(ValueError, match="Give it a random effect"):
        nl.select(nl.Model(curve, data, candidates={"k": ["x"]}))

    @nl.template(**curve.params, w=nl.Param(3, "log", random=False))
    def box(time, a, c, k, w):
        return a + c * ((time > k) & (time < k + w))

    table = long_table(times, a + c * (np.abs(times - 20) < 2.5) + noise)
    for seed in range(4):
        k, w = estimates(fit(nl.Model(box, as_data(table)), seed))[["k", "w"]]
        assert (np.floor(k), np.ceil(k + w)) == (17, 23)


def test_stepwise_finds_an_effect_on_a_slope_in_calendar_years():
    table, x = linear(0, n=40)
    table = table.assign(y=table["y"] + 0.6 * table["time"] * x["x0"].to_numpy()[table["id"]])
    options = {"covariance": "full", "covariates": {"a": ["x0"]}, "candidates": {"b": x.columns}}
    model = linear_model(table.assign(time=table["time"] + 2015), x, **options)
    assert "x0" in nl.stepwise(model, **QUIET).selected["b"]


def test_a_mirror_must_name_the_parameters():
    wrong = one_compartment_oral.with_mirror(lambda ka, V, CL: {"Ka": CL / V})
    with pytest.raises(ValueError, match="'Ka'"):
        fit(theophylline(template=wrong))


def test_a_start_that_ends_on_a_needle_is_passed_over():
    model = hard.absorption_order(205)[0]
    assert fit(model, 3).loglik == pytest.approx(fit(model, 0).loglik, abs=0.5)


def test_one_large_subject_does_not_hold_a_variance_at_zero():
    model = hard.outlying_pair(201)[0]  # simulated with 0.2
    assert all(estimates(fit(model, seed))["omega[scale]"] > 0.1 for seed in range(3))
