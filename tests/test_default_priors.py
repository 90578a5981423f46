"""The default priors are weak, whatever a parameter's origin, unit or start."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from pytensor.graph import graph_replace
from scipy import stats

import pmnlme as nl
from benchmarks.designs import as_data, line, long_table

N, TIMES = 12, np.linspace(-1, 1, 60)


def priors(model):
    """The location and scale of each prior, as the generated model has them at no effect."""
    generated = nl.to_pymc(model)
    zero = {each: pt.zeros(1) for each in generated.free_RVs if each.name == "beta"}
    return {
        each.name: np.array(
            [
                graph_replace(x, zero, strict=False).eval(mode="FAST_COMPILE").item()
                for x in each.owner.inputs[2:]
            ]
        )
        for each in generated.free_RVs
        if each.name != "phi"
    }


def intercepts(origin=0.0, unit=1.0, start=0.0, effect=0.0):
    """They spread by 15 around zero, and each is known to within 0.13."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame({"x": stats.zscore(rng.standard_normal(N))})
    a = 15 * stats.zscore(rng.standard_normal(N)) + effect * x["x"].to_numpy()
    y = a[:, None] + 2 * TIMES + rng.standard_normal((N, len(TIMES)))
    return nl.Model(
        line.replace(a=nl.Param(origin + unit * start), b=nl.Param(unit, random=False)),
        as_data(long_table(TIMES, origin + unit * y), x),
        covariates={"a": ["x"]},
    )


@pytest.mark.parametrize(
    ("origin", "unit", "start"), [(100, 1, 0), (-1e5, 1, 0), (0, 1e-4, 0), (5e3, 1e3, 40)]
)
def test_origin_unit_and_start_leave_them_alone(origin, unit, start):
    base, moved = priors(intercepts()), priors(intercepts(origin, unit, start))
    assert (moved["a"][0] - origin) / unit == pytest.approx(base["a"][0], abs=0.5)
    for name in ("a", "b", "omega", "beta"):
        np.testing.assert_allclose(moved[name][1] / unit, base[name][1], rtol=0.03)
    assert moved["sigma_add"][0] - np.log(unit) == pytest.approx(0, abs=0.1)


def test_the_posterior_of_omega_is_the_likelihoods():
    """With flat priors, the sum of squares over omega squared is chi-square on N - 2."""
    model = intercepts().replace(covariates=None)
    omega = np.linspace(5, 80, 2000)
    flat = omega ** (1 - N) * np.exp(-N * 15**2 / (2 * omega**2))
    weight = flat * stats.halfnorm.pdf(omega, scale=priors(model)["omega"][1])
    assert omega @ weight / weight.sum() == pytest.approx(omega @ flat / flat.sum(), rel=0.04)


def test_large_effects_and_large_spreads_on_a_log_scale_are_covered():
    assert priors(intercepts(effect=1000))["beta"][1] > 1000
    rng = np.random.default_rng(0)
    level = np.exp(4 * stats.zscore(rng.standard_normal(N)))
    y = level[:, None] * np.exp(rng.normal(0, 0.1, (N, 4)))
    curve = nl.template(level=nl.Param(1e4, "log"))(lambda time, level: level + 0 * time)
    found = priors(nl.Model(curve, as_data(long_table(np.arange(4), y)), residual="lognormal"))
    assert found["omega"][1] == pytest.approx(8, rel=0.05)
    assert abs(found["level"][0]) < found["level"][1]


def test_a_variance_of_zero_keeps_a_prior_as_wide_as_a_subjects_error():
    noise = np.random.default_rng(0).standard_normal((N, 4))
    table = long_table(np.arange(4), noise - noise.mean(axis=1, keepdims=True))
    model = nl.Model(line.replace(a=nl.Param(0, estimate=False), b=0), as_data(table))
    assert priors(model)["omega"][1] == pytest.approx(2 * table["y"].std() / np.sqrt(4), rel=0.1)


def test_a_model_says_where_its_priors_come_from():
    text = repr(intercepts())
    assert "Normal(m, 5 s)" in text and "HalfNormal(2 s)" in text and "quick fit" in text
