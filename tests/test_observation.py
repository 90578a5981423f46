"""Observation models with categories or components, against SciPy's densities."""

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import special, stats

import pmnlme as nl
from benchmarks.designs import as_data, long_table
from pmnlme.model.evaluator import Density
from tests.helpers import QUIET, estimates, fit

TIMES = np.linspace(-1, 1, 8)
LINE = nl.template(a=nl.Param(0.5), b=nl.Param(0.1, random=False))(lambda time, a, b: a + b * time)


def ordered(link, *cuts):
    edges = np.array([-np.inf, *cuts, np.inf])
    return lambda y, f: link(edges[y + 1] - f) - link(edges[y] - f)


def odds(y, f):
    return np.exp(y * f) / (1 + np.exp(f) + np.exp(2 * f))


# The user's function, its parameters' values, and the probability of y given f.
FORMS = {
    "list": (
        lambda f, low, high: pm.OrderedLogistic.dist(f, [low, high]),
        {"low": -0.5, "high": 1},
        ordered(special.expit, -0.5, 1),
    ),
    "stack": (
        lambda f, gap: pm.OrderedProbit.dist(f, pt.stack([0, gap, 2 * gap])),
        {"gap": 0.7},
        ordered(special.ndtr, 0, 0.7, 1.4),
    ),
    "scalar": (lambda f: pm.Categorical.dist(logit_p=[0, f, 2 * f]), {}, odds),
    "vector": (lambda f: pm.Categorical.dist(logit_p=f[:, None] * np.arange(3)), {}, odds),
    "binomial": (
        lambda f: pm.Binomial.dist(5, logit_p=f),
        {},
        lambda y, f: stats.binom.pmf(y, 5, special.expit(f)),
    ),
    "inflated": (
        lambda f, alpha: pm.ZeroInflatedNegativeBinomial.dist(0.7, mu=pt.exp(f), alpha=alpha),
        {"alpha": 2},
        lambda y, f: 0.3 * (y == 0) + 0.7 * stats.nbinom.pmf(y, 2, 2 / (2 + np.exp(f))),
    ),
    "mixture": (
        lambda f, w: pm.Mixture.dist([w, 1 - w], [pm.Poisson.dist(pt.exp(f)), pm.Poisson.dist(4)]),
        {"w": 0.6},
        lambda y, f: 0.6 * stats.poisson.pmf(y, np.exp(f)) + 0.4 * stats.poisson.pmf(y, 4),
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_probabilities_and_draws(form):
    function, values, exact = FORMS[form]
    observation, y = nl.Observation(function, **values), np.arange(3)
    model = nl.Model(LINE, as_data(long_table(np.zeros(3), [y, y])), residual=observation)
    phi = np.tile(model.starts[0][:, None, None], (1, 2, 3))
    phi[0] = f = np.array([-0.5, 0.2, 1])
    density = Density(model.graphs.density, model.rows, compiled=False)
    np.testing.assert_allclose(density(phi)[0], np.log(exact(y[:, None], f)).sum(0), rtol=1e-6)
    drawn = observation.random(np.tile(f, (4000, 1)), values, np.random.default_rng(0))
    shares = (drawn == y[:, None, None]).mean(axis=1)
    np.testing.assert_allclose(shares, exact(y[:, None], f), atol=0.03)


def scores():
    rng = np.random.default_rng(0)
    latent = rng.normal(1, 1, (60, 1)) + 1.5 * TIMES + rng.logistic(size=(60, 8))
    return np.digitize(latent, [0, 1, 2.5])


def ordinal(y):
    observation = nl.Observation(
        lambda f, low, high: pm.OrderedLogistic.dist(f, [0, low, high]),
        low=nl.Param(),
        high=nl.Param(),
    )
    return nl.Model(LINE, as_data(long_table(TIMES, y)), residual=observation)


def test_ordered_categories_from_no_starts():
    y = scores()
    result = fit(ordinal(y))
    found = estimates(result)
    assert result.converged
    np.testing.assert_allclose(found[["a", "b", "low", "high"]], [1, 1.5, 1, 2.5], atol=0.35)
    nodes, weights = special.roots_hermitenorm(60)
    f = found["a"] + found["omega[a]"] * nodes[:, None, None] + found["b"] * TIMES
    each = ordered(special.expit, 0, found["low"], found["high"])(y, f).prod(axis=2)
    assert result.loglik == pytest.approx(np.log(weights @ each / weights.sum()).sum(), abs=0.05)
    simulated = nl.simulate(result, replicates=20, **QUIET)["y"]
    shares = [np.bincount(np.ravel(x).astype(int)) / np.size(x) for x in (simulated, y)]
    np.testing.assert_allclose(*shares, atol=0.03)


def test_categories_are_numbered_from_zero():
    with pytest.raises(ValueError, match="numbered 0 to 3"):
        ordinal(scores() + 1)


def test_a_branch_in_an_observation_model_says_what_to_write():
    with pytest.raises(ValueError, match=r"pt\.where"):
        nl.Observation(lambda f: pm.Normal.dist(f, 1 if f == 0 else 2))
