import pickle

import numpy as np
import pytensor.tensor as pt
import pytest
from scipy import special

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, line, logistic_design, long_table
from model_templates import one_compartment_oral
from pmnlme.runtime.compiler import compile_graph
from tests.helpers import QUIET, estimates, fit, linear, linear_model, theophylline


@pytest.mark.parametrize(
    "param",
    [
        nl.Param(),
        nl.Param(None, "log"),
        nl.Param(None, "logit", bounds=(-2, 5)),
        nl.Param(None, "probit"),
    ],
)
def test_transforms_agree_and_invert(param):
    working = np.linspace(-3, 3, 7)
    natural = param.natural(working)
    np.testing.assert_allclose(param.working(natural), working, atol=1e-12)
    np.testing.assert_allclose(
        param.symbolic(pt.constant(working)).eval(mode="FAST_COMPILE"), natural
    )
    np.testing.assert_allclose(
        param.symbolic_working(pt.constant(natural)).eval(mode="FAST_COMPILE"), working, atol=1e-12
    )


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: nl.Param(-1, "log"), "strictly inside"),
        (lambda: nl.Param(1, "sqrt"), "'identity', 'log'"),
        (lambda: nl.Param(estimate=False), "needs its value"),
        (lambda: line.replace(c=1), "no argument 'c'"),
        (lambda: theophylline(covariates={"v": ["Wt"]}), "'ka', 'V', 'CL'"),
        (lambda: theophylline(residual="constant"), "'additive', 'proportional'"),
        (lambda: theophylline(covariance=[["V", "CL"], ["CL", "ka"]]), "'CL'.*once"),
        (lambda: theophylline(covariance=["V", "CL"]), "list of blocks"),
        (lambda: reference.phenobarbital().replace(template=line), "hold doses"),
        (lambda: linear_model(*linear(0), one_compartment_oral), "needs doses"),
        (lambda: linear_model(*linear(0), line.replace(a=nl.Param())), "no start for 'a'"),
    ],
)
def test_bad_specification_is_refused_before_compiling(build, message):
    before = compile_graph.cache_info()
    with pytest.raises(ValueError, match=message):
        build()
    assert compile_graph.cache_info() == before


@pytest.mark.parametrize(
    ("curve", "message"),
    [
        (lambda time, a: a * time if a > 1 else time, "pt.where"),
        (lambda time, a: special.gammainc(a, time), "pytensor.tensor"),
        (lambda time, a: a * (time - time.cumsum(axis=0)), "elementwise"),
        (lambda time, a: [a * time, a], "return a dict"),
        (lambda time, a: time, "does not depend on 'a'"),
        (lambda time, a: pt.sqrt(time - a), r"subjects '0', '1'.*NaN"),
        (lambda time, a, weight: a * weight, "no column 'weight'"),
    ],
)
def test_bad_curve_says_what_to_write(curve, message):
    with pytest.raises(ValueError, match=message):
        linear_model(*linear(0), nl.template(a=nl.Param(2.0))(curve))


def test_proposals_where_the_curve_is_undefined_are_rejected():
    rng, times = np.random.default_rng(0), np.arange(1.0, 6)
    y = np.sqrt(rng.normal(4, 1, (40, 1))) * times + rng.normal(0, 0.3, (40, 5))
    root = nl.template(a=nl.Param(0.5))(lambda time, a: pt.sqrt(a) * time)
    result = fit(nl.Model(root, as_data(long_table(times, y))))
    assert result.converged and estimates(result)["a"] == pytest.approx(4, abs=0.5)


def test_a_redefined_curve_is_never_stale():
    found = []
    for factor in (1.0, 2.0):
        scaled = nl.template(a=nl.Param(1), b=nl.Param(1))(lambda time, a, b: a + factor * b * time)  # noqa: B023
        found.append(estimates(fit(linear_model(*linear(0), scaled)))["b"])
    assert found[0] == pytest.approx(2 * found[1], rel=1e-3)


def test_one_compilation_serves_every_fit_and_search():
    before = compile_graph.cache_info().misses
    new = nl.template(a=nl.Param(1), b=nl.Param(1))(lambda time, a, b: a + 1.25 * b * time)
    model = linear_model(*linear(1), new, candidates=dict.fromkeys("ab", ("x0", "x1", "x2")))
    nl.select(model, **QUIET)
    nl.stepwise(model, **QUIET)
    fit(
        linear_model(
            *linear(2, n=50), new.replace(b=nl.Param(3, random=False)), covariates={"b": ["x1"]}
        )
    )
    assert compile_graph.cache_info().misses - before == 2  # the density and its derivatives


def test_a_model_is_immutable_and_travels():
    model = logistic_design(0, n=20, q=5)
    with pytest.raises(AttributeError):
        model.residual = "combined"
    assert model.random_effects == ("midpoint",)
    assert fit(pickle.loads(pickle.dumps(model))).loglik == fit(model).loglik


def test_a_model_shows_its_equations_and_priors():
    text = repr(
        theophylline(covariates={"V": ["Wt"]}, candidates={"CL": ["Dose"]}, covariance="full")
    )
    for part in (
        "log(V) = mu + beta Wt + eta",
        "exp(-ka time)",
        "HalfNormal(1)",
        "LKJ(2)",
        "Beta(1,",
    ):
        assert part in text
