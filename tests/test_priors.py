import numpy as np
import pymc as pm
import pytest
from scipy import integrate, optimize, stats

import pmnlme as nl
from benchmarks.designs import as_data, line, long_table
from tests.helpers import QUIET, estimates, fit, linear, linear_loglik, linear_model
from tests.observations import OBSERVATIONS, observed_model


def test_fit_maximises_the_likelihood_times_the_given_priors():
    table, x = linear(0, n=15)
    priors = {
        "omega[b]": pm.Gamma.dist(20, 20),
        "beta[a, x0]": pm.Normal.dist(0, 0.2),
        "sigma_add": pm.LogNormal.dist(0, 0.1),
        "corr": 3,
    }
    template = line.replace(a=nl.Param(1, prior=pm.Normal.dist(2, 0.3)))
    found = estimates(
        fit(
            linear_model(
                table, x, template, covariates={"a": ["x0"]}, covariance="full", priors=priors
            )
        )
    )

    def objective(v):
        return (
            linear_loglik(table, x, v)
            + stats.norm.logpdf([v["a"], v["beta[a, x0]"]], [2, 0], [0.3, 0.2]).sum()
            + stats.gamma.logpdf(v["omega[b]"], 20, scale=1 / 20)
            + stats.lognorm.logpdf(v["sigma_add"], 0.1)
            + 2 * np.log(1 - v["corr[b, a]"] ** 2)
        )

    for step in 0.02 * np.eye(len(found)):
        assert objective(found) > max(objective(found + step), objective(found - step))


@pytest.mark.parametrize(("low", "high"), [(3, 4), (0, 1.5), (0, 10)])
def test_a_bounded_prior_holds_the_estimate(low, high):
    table, x = linear(0)
    free = estimates(fit(linear_model(table, x)))["b"]
    bounded = fit(linear_model(table, x, priors={"b": pm.Uniform.dist(low, high)}))
    held = fit(
        linear_model(table, x, line.replace(b=nl.Param(np.clip(free, low, high), estimate=False)))
    )
    assert bounded.converged and low <= estimates(bounded)["b"] <= high
    assert bounded.loglik == pytest.approx(held.loglik, abs=0.02)


@pytest.mark.parametrize(
    ("priors", "message"),
    [
        ({"omega[c]": 1}, r"'omega\[a\]'"),
        ({"a": stats.norm()}, "PyMC distribution"),
        ({"a": pm.Poisson.dist(1)}, "continuous"),
        ({"omega": pm.Normal.dist()}, "positive prior"),
        ({"a": pm.Normal.dist(pm.Normal.dist(), 1)}, "hyperpriors"),
        ({"corr": 0.2}, "LKJ"),
    ],
)
def test_bad_priors(priors, message):
    with pytest.raises(ValueError, match=message):
        linear_model(*linear(0), priors=priors)


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observation_models_match_direct_integration_and_select(name):
    model, times, y = observed_model(name)
    result, phi = fit(model), np.linspace(-7, 7, 1401)
    v = estimates(result)
    each = OBSERVATIONS[name].density(
        y, OBSERVATIONS[name].link(phi[:, None, None] + v["b"] * times), v
    )
    marginal = integrate.trapezoid(
        each.prod(axis=2).T * stats.norm.pdf(phi, v["a"], v["omega[a]"]), phi
    )
    assert result.converged and result.loglik == pytest.approx(np.log(marginal).sum(), abs=0.05)
    assert nl.select(model, **QUIET).selected == {"a": ["x0"]}


def test_an_invalid_proposal_rejects_that_subject_alone():
    counts = nl.Observation(lambda f: pm.Poisson.dist(f))
    model = nl.Model(line, as_data(long_table([0, 1], [[1, 2], [3, 4]])), residual=counts)
    loglik = model.density()(np.array([[[2.0], [-5]], [[1], [1]]]))
    assert (
        loglik[0, 0] == pytest.approx(stats.poisson.logpmf([1, 2], [2, 3]).sum())
        and loglik[1, 0] == -np.inf
    )
    with pytest.raises(ValueError, match="whole numbers"):
        nl.Model(line, as_data(long_table([0, 1], [[1, 2.5], [3, 4]])), residual=counts)


def test_censored_counts():
    table = long_table([1], [[3], [2], [6]]).assign(flag=[1, 0, -1])
    rate = nl.template(a=nl.Param(3, "log", random=False))(lambda time, a: a * time)
    result = fit(
        nl.Model(
            rate,
            as_data(table, censored="flag"),
            residual=nl.Observation(lambda f: pm.Poisson.dist(f)),
        )
    )
    best = optimize.minimize_scalar(
        lambda a: (
            -np.log(stats.poisson.cdf(2, a) * stats.poisson.pmf(2, a) * stats.poisson.sf(6, a))
        ),
        bounds=(1, 9),
    )
    assert result.loglik == pytest.approx(-best.fun, abs=1e-3)
