"""The posterior of models with levels or autocorrelated errors."""

from functools import cache

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import stats

import pmnlme as nl
from benchmarks.designs import line
from benchmarks.trials import dense_moments, enumerable_trial, linear_model, linear_trial
from tests.helpers import QUIET, fit

pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This posterior has not converged"),
]
TABLE, MARKERS = linear_trial(2, lines=60, tau=1.0)
LEVELS = [
    nl.Level("line", ["a", "b"], covariance="full"),
    nl.Level("line", ["a"], kinship=nl.kinship(MARKERS)),
]
MODEL = linear_model(TABLE, LEVELS, residual=nl.Gaussian("additive", autocorrelated=True))


@cache
def posterior():
    return nl.sample(MODEL, draws=600, chains=2, **QUIET)


def test_inclusion_probabilities_with_a_kinship_match_enumeration():
    model, exact = enumerable_trial(0)
    assert ((exact > 0.15) & (exact < 0.85)).sum() >= 3
    found = nl.inclusion_probabilities(nl.sample(model, draws=2500, **QUIET))
    np.testing.assert_allclose(found["a"], exact, atol=0.03)


def test_the_posterior_agrees_with_the_fit():
    result = fit(MODEL)
    assert (
        len(az.psense_summary(posterior()))
        == len(az.summary(posterior()))
        == len(nl.summary(result))
    )
    for table in (nl.summary, nl.variance_shares, nl.group_effects):
        drawn, fitted = table(posterior()), table(result)
        assert drawn.index.equals(fitted.index)
        # A maximum on the edge of its range has no error, and a posterior mean cannot lie there.
        apart = ((drawn["estimate"] - fitted["estimate"]) / drawn["se"])[fitted["se"].notna()]
        assert (apart.abs() < 1.2).all()
    new = pd.DataFrame({"line": ["L3", "L62"], "x": 0.0})
    drawn, fitted = (
        nl.predict(each, new, times=[0, 2], level="individual", **QUIET).iloc[:, 2:]
        for each in (posterior(), result)
    )
    width = fitted["upper"] - fitted["lower"]
    assert (drawn - fitted).div(width, axis=0).abs().max(axis=None) < 0.15


def test_the_stored_likelihood_of_an_observation_is_given_all_the_others():
    draw = posterior().isel(chain=0, draw=5)
    own, values = TABLE[TABLE["id"] == 7], draw["posterior"]
    keys = {name: values[name].item() for name in ("sigma_add", "autocorrelation_time")}
    a, b = values["phi"].sel(subject="7").to_numpy()
    mean, covariance = dense_moments(own, [], keys | {"a": a, "b": b})
    precision = np.linalg.inv(covariance)
    sd = np.diag(precision) ** -0.5
    expected = stats.norm.logpdf(precision @ (own["y"] - mean) * sd**2, 0, sd)
    found = draw["log_likelihood"]["y"].to_numpy()[TABLE["id"] == 7]
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_the_prior_predictive_has_the_dense_covariance():
    table = TABLE[TABLE["id"] < 9]
    levels = [nl.Level("line", ["b"]), LEVELS[1]]
    values = {"a": 3, "b": 2, "omega[a]": 0.5, "omega[b]": 0.2, "omega[b | line]": 0.4}
    values |= {"omega[a | kinship]": 1.5, "sigma_add": 0.7, "autocorrelation_time": 1.5}
    priors = {name: pm.Uniform.dist(x * 0.999, x * 1.001) for name, x in values.items()}
    model = linear_model(table, levels, residual=MODEL.residual, priors=priors, covariates=None)
    y = pm.draw(nl.to_pymc(model)["y"], 4000, random_seed=1)
    mean, covariance = dense_moments(table, levels, values)
    white = np.linalg.solve(np.linalg.cholesky(covariance), (y - mean).T)
    np.testing.assert_allclose(white @ white.T / 4000, np.eye(len(mean)), atol=0.08)


def test_a_saved_posterior_keeps_its_levels(tmp_path):
    nl.save(posterior(), tmp_path / "draws.nc")
    bare, whole = nl.load(tmp_path / "draws.nc"), nl.load(tmp_path / "draws.nc", template=line)
    for table in (nl.summary, nl.group_effects, nl.variance_shares):
        pd.testing.assert_frame_equal(table(bare), table(posterior()), check_index_type=False)
    new = pd.DataFrame({"line": ["L3", "L62"], "x": 0.0})
    pd.testing.assert_frame_equal(
        *(nl.predict(x, new, times=[1], level="individual", **QUIET) for x in (whole, posterior()))
    )
