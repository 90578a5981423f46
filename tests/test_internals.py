"""The private parts of other libraries, on which the upper bounds in pyproject.toml rest.

A failure here names the one module to mend for a new version.
"""

from importlib import import_module

import arviz as az
import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
import xarray as xr

from pmnlme.bayes.posterior import HIDDEN


def test_runtime_pymc_internals():
    internals = import_module("pmnlme.runtime.pymc_internals")
    assert internals.distribution_name(pm.StudentT.dist(4)) == "StudentT"
    assert internals.support_point(pm.Normal.dist(3)).eval(mode="FAST_COMPILE") == 3
    assert internals.rvs_in_graph([pm.logp(pm.Normal.dist(pm.Normal.dist()), 0, warn_rvs=False)])
    logp = internals.without_checks(pm.logp(pm.Normal.dist(0, pt.as_tensor([1.0, -1.0])), 0))
    assert logp.eval(mode="FAST_COMPILE") == pytest.approx([-np.log(2 * np.pi) / 2, -np.inf])
    assert pm.NUTS in internals.STEP_METHODS and issubclass(pm.NUTS, internals.BlockedStep)
    assert "mode" in internals.resolve_backend_compile_kwargs("numba", None)
    assert internals.multiprocessing_context("spawn").get_start_method() == "spawn"


def test_runtime_arviz_internals():
    import_module("pmnlme.runtime.arviz_internals").leave_out_unless_named(HIDDEN)
    sample = ("chain", "draw"), np.random.default_rng(0).random((2, 30))
    draws = xr.DataTree.from_dict(
        {"posterior": xr.Dataset({"a": sample, "b": (*sample, {HIDDEN: 1})})}
    )
    assert list(az.summary(draws).index) == ["a"]
    assert list(az.summary(draws, var_names=["b"]).index) == ["b"]
    assert list(az.plot_dist(draws, backend="none").data) == ["a"]
    assert list(az.extract(draws)) == ["a", "b"]


def test_runtime_pytensor_internals():
    internals = import_module("pmnlme.runtime.pytensor_internals")
    assert internals.is_jitted("NUMBA") and not internals.is_jitted("FAST_COMPILE")
    x, normal = pt.dscalar(), pm.Normal.dist()
    one, other = (internals.FrozenFunctionGraph.from_io([v], [v + 1]) for v in (x, pt.dscalar()))
    assert one == other
    assert internals.category_probabilities(normal) is None
    assert internals.category_probabilities(pm.Categorical.dist([0.2, 0.8])).type.shape == (2,)
    assert len(internals.stacks(pt.stack([x, x]) + 1)) == 1
    # Each row and each copy must have random numbers of its own.
    rows = internals.for_rows(x + pm.Normal.dist(), [x], [np.zeros(3)])
    drawn = pm.draw([rows, normal, internals.independent_copy(normal)], mode="FAST_COMPILE")
    assert len(set(np.hstack(drawn))) == 5
    seen = set()
    internals.before_compiling("test", lambda graph: seen.update(v.name for v in graph.inputs))
    pytensor.function([y := pt.dscalar("watched")], y + 1, mode="FAST_COMPILE")
    assert "watched" in seen


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh", "none"])
def test_report_plots_canvas(backend):
    canvas = import_module("pmnlme.report.plots.canvas")
    data, x = xr.Dataset({"x": ("obs", [1.0, 2.0])}), np.array([1.0, 2.0])
    drawn = canvas.Canvas(data, ["a", "b"], 2, (4, 3), backend, None)
    panel = drawn.panels[1]
    panel.bars(x, ["p", "q"], canvas.BLUE)
    panel.band(x, x, x + 1, canvas.GREY)
    panel.rule("x", 1)
    panel.notes([0.1], [1], ["a"], (0, 2), (0, 2))
    drawn.panels[0].log_y()
    drawn.label("x", "y")
    drawn.legend({"one": canvas.BLUE})
    assert drawn.collection.data is data


def test_runtime_compiler():
    compiler = import_module("pmnlme.runtime.compiler")
    algebra = import_module("pmnlme.saem.algebra")

    @compiler.kernel
    def gram(x: algebra.Matrices):
        return [*algebra.cholesky(algebra.product(x, x, "left"))]

    x = np.random.default_rng(0).standard_normal((5, 4, 3))
    factor, inverse = (each.transpose(2, 0, 1) for each in gram(x))
    expected = np.linalg.cholesky(np.einsum("ijn,ikn->njk", x, x))
    np.testing.assert_allclose(factor, expected, atol=1e-12)
    np.testing.assert_allclose(inverse, np.linalg.inv(expected), atol=1e-10)
    v = pt.dvector()
    for power in (2.0, 3.0):  # Graphs that differ in a constant must not share their machine code.
        graph = compiler.FrozenFunctionGraph.from_io([v], [v**power + 1])
        np.testing.assert_allclose(compiler.compile_graph(graph)(np.array([2.0]))[0], 2**power + 1)
