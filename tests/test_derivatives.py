"""Derivatives of curves, row by row, against high-order differences and closed forms."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest

import model_templates as templates
import pmnlme as nl
from benchmarks.designs import as_data, long_table
from pmnlme.curves.dose_op import DoseOp
from pmnlme.model.graph import arrays, trace_curve
from tests.test_dosing import LINEAR, alone, oral_rates, records

TIMES = np.array([0.9, 2.3, 5.1, 11.3, 13.7, 26.2, 41.9])
UNDOSED = as_data(long_table(np.append(0, TIMES), np.ones((2, 8))))
HISTORIES = [
    {"TIME": [0, 4], "AMT": [100, 50], "ADDL": [2, 0], "II": [12, 0]},
    {"TIME": [0, 10], "AMT": 100, "RATE": [30, 0], "DUR": [0, 3], "ADDL": 1, "II": 12},
    {"TIME": [0, 8], "AMT": 100, "SS": [1, 0], "II": [12, 0]},
    {"TIME": [0], "AMT": 100, "SS": 1, "II": 12, "RATE": 5.5},
    {"TIME": [0], "AMT": 100, "SS": 1, "II": 12, "DUR": 3},
    {"TIME": [0, 3], "AMT": [0, 50], "SS": [1, 0], "RATE": [6, 0]},
]
VALUES = {"ka": 1.1, "CL": 3, "V": 20, "V1": 20, "Q": 5, "V2": 40, "Vmax": 30, "Km": 4}


def dosed(histories):
    tables = [records(each, TIMES).assign(ID=at) for at, each in enumerate(histories)]
    return nl.Data.from_nonmem(pd.concat(tables, ignore_index=True))


def traced(template, data, values, shape=(None, None)):
    template = template.replace(**{name: nl.Param(value) for name, value in values.items()})
    rows = nl.Model(template, data).rows
    inputs = {name: pt.constant(values) for name, values in arrays(rows).items()}
    natural = {name: pt.tensor(name, shape=shape) for name in values}
    return list(natural.values()), trace_curve(template, inputs, natural, rows)


def functions(template, data, starts):
    """The curve and its Jacobian (param, row), at values that all rows share."""
    natural, curve = traced(template, data, starts)

    def bound(outputs):
        function = pytensor.function(natural, outputs, mode="FAST_COMPILE")
        return lambda values: np.array(
            function(*(np.full((data.n_obs, 1), float(values[name])) for name in starts))
        )[..., 0]

    return bound(curve), bound(pt.grad(curve.sum(), natural))


def richardson(curve, values, name, step):
    """Differences on the upper side, which a lag of zero needs, extrapolated to fifth order."""
    steps, centre = step / 2.0 ** np.arange(5), curve(values)
    table = [(curve(values | {name: values[name] + h}) - centre) / h for h in steps]
    for order in range(1, 5):
        table = [b + (b - a) / (2**order - 1) for a, b in pairwise(table)]
    return table[0]


def check(template, data, values, *changes, tolerance=1e-7, step=0.02):
    curve, jacobian = functions(template, data, values)
    for change in ({}, *changes):
        at = values | change
        for name, found in zip(values, jacobian(at), strict=True):
            exact = richardson(curve, at, name, step * abs(values[name]))
            size = np.abs(exact).max() + 1e-2 * np.abs(curve(at)).max() / abs(values[name])
            np.testing.assert_allclose(
                found, exact, rtol=0, atol=tolerance * size, err_msg=f"{name} at {change}"
            )


def near_zero(*names):
    return [{name: value} for name in names for value in (1e-11, 0)]


@pytest.mark.parametrize("name", sorted({*templates.__all__} - {*LINEAR, "michaelis_menten"}))
def test_curves_without_doses(name):
    template = getattr(templates, name)
    values = {key: 0.3 if key[0] in "kr" else 3.0 + at for at, key in enumerate(template.params)}
    free = [key for key in values if key not in ("scale", "EC50")]
    check(template, UNDOSED, values, *near_zero(*free), step=0.002)


@pytest.mark.parametrize("name", LINEAR)
def test_linear_kinetics(name):
    template = getattr(templates, name)
    values = {key: VALUES[key] for key in template.params} | {"lag": 0.4, "bioavailability": 0.8}
    check(template, dosed(HISTORIES), values, *near_zero("lag", "bioavailability"), {"lag": 12.6})
    rates = [key for key in values if key in ("CL", "ka", "Q")]
    check(template, dosed(HISTORIES[:2]), values, *near_zero(*rates), step=0.005)


@pytest.mark.parametrize(
    ("gap", "tolerance"), [(0, 1e-6), (1e-9, 1e-6), (9e-5, 2e-4), (2e-4, 1e-6)]
)
def test_where_absorption_meets_elimination(gap, tolerance):
    data = nl.Data.from_nonmem(alone(records({"TIME": [0], "AMT": 20}, TIMES)))
    values = {"ka": 0.15 * (1 + gap), "CL": 3, "V": 20}

    @nl.template()
    def series(time, dose, ka, CL, V):
        x = (ka - CL / V) * time
        return dose * ka / V * time * pt.exp(-CL / V * time) * (1 - x / 2 + x**2 / 6 - x**3 / 24)

    found, exact = (
        functions(each, data, values)[1](values)
        for each in (templates.one_compartment_oral, series)
    )
    assert (np.abs(found - exact).max(1) < tolerance * np.abs(exact).max(1)).all()


ROUTES = {"lags": {"depot": "lag"}, "bioavailabilities": {"depot": "bioavailability"}}


@pytest.mark.parametrize("stiff", [False, True])
def test_an_ode_has_the_derivatives_of_its_closed_form(stiff):
    states = dict.fromkeys(["depot", "central", "deep"], 0)
    ode = nl.ode_template(
        states=states, output=lambda central, V1: central / V1, stiff=stiff, **ROUTES
    )(oral_rates)
    closed = templates.two_compartment_oral
    values = {key: VALUES[key] for key in closed.params} | {"lag": 0.4, "bioavailability": 0.8}
    for data, changes in (
        (dosed(HISTORIES), [{}, {"lag": 12.6}, *near_zero("lag", "bioavailability")]),
        (dosed(HISTORIES[:2]), near_zero("CL", "Q")),
    ):
        found, exact = (functions(each, data, values)[1] for each in (ode, closed))
        for change in changes:
            for a, b in zip(found(values | change), exact(values | change), strict=True):
                np.testing.assert_allclose(a, b, atol=1e-5 * np.abs(b).max() + 1e-9, rtol=0)


def test_michaelis_menten():
    template = templates.michaelis_menten
    values = {key: VALUES[key] for key in template.params} | {"lag": 0.4, "bioavailability": 0.8}
    options = {"tolerance": 1e-3, "step": 0.02}  # as good as differences of a solver can be
    check(template, dosed(HISTORIES), values, *near_zero("lag"), **options)
    check(template, dosed(HISTORIES[:2]), values, *near_zero("Vmax"), **options)


def ode(rates, tolerance=1e-12, **states):
    return nl.ode_template(states=states, output=[*states][-1], tolerance=tolerance)(rates)


def test_initial_values_and_a_system_at_rest():
    def turnover(time, drug, x, base, k, effect, hill):
        return {"drug": -0.2 * drug, "x": k * (base * (1 + effect * drug**hill) - x)}

    values = {"base": 5, "k": 0.3, "effect": 0.1, "hill": 0.8}
    template = ode(turnover, drug=0, x=lambda base: base**2 / 5)
    data = dosed([{"TIME": [0, 4], "AMT": 10, "CMT": [2, 1]}, HISTORIES[2]])
    check(template, data, values, *near_zero("base", "effect"), tolerance=1e-6)


@pytest.mark.parametrize("data", [UNDOSED, dosed(HISTORIES[:3])], ids=["undosed", "dosed"])
def test_switches_that_parameters_move(data):
    def rates(time, x, k, start, width, late):
        daily = ((time - start) % 12 < width) + 2 * (time % 6 < width)
        return {"x": 9 * daily + 5 * (time >= late) - k * x + pt.maximum(time - late, 0) / 9}

    values = {"k": 0.3, "start": 1.3, "width": 2.6, "late": 7}
    ties = {"late": 1.3}, {"late": 4}, {"late": 0}, {"start": 0}, {"start": 1e-11}
    check(ode(rates, x=1), data, values, *ties, tolerance=1e-6, step=0.01)


def test_a_steady_state_keeps_what_the_system_conserves():
    def rates(time, x, free, bound, k, on):
        binding = on * x * free - 0.1 * bound
        return {"x": -k * x, "free": -binding, "bound": binding}

    def reduced(time, x, bound, k, on, total):
        return {"x": -k * x, "bound": on * x * (total + 1 - bound) - 0.1 * bound}

    data, values = dosed(HISTORIES[2:4]), {"k": 0.1, "on": 0.01, "total": 4}
    exact = ode(reduced, 1e-11, x=0, bound=1)
    check(exact, data, values, tolerance=1e-6)
    np.testing.assert_allclose(
        functions(ode(rates, 1e-7, x=0, free="total", bound=1), data, values)[1](values),
        functions(exact, data, values)[1](values),
        rtol=1e-4,
    )


@pytest.mark.parametrize("half_life", [0.5, 500, 50_000])
def test_steady_states_for_any_half_life(half_life):
    data, values = dosed(HISTORIES[2:]), {"k": np.log(2) / half_life}
    solved = ode(lambda time, x, k: {"x": -k * x}, 1e-7, x=0)
    closed = nl.template()(lambda time, doses, k: doses.remaining(k))
    found, exact = (functions(each, data, values)[1](values) for each in (solved, closed))
    np.testing.assert_allclose(found, exact, rtol=1e-5, atol=1e-8)


def test_a_switch_on_a_state_with_a_lag():
    def rates(time, x, k):
        return {"x": -k * x * pt.where(x > 1e6, 2, 1)}

    routes = {"lags": {"x": "lag"}, "bioavailabilities": {"x": lambda lag: 1 - lag / 2}}
    solved = nl.ode_template(states={"x": 0}, output="x", **routes)(rates)

    @nl.template()
    def closed(time, doses, k, lag):
        return doses.remaining(k, lag=lag, bioavailability=1 - lag / 2)

    data, values = dosed(HISTORIES), {"k": 0.2, "lag": 0.4}
    found, exact = (functions(each, data, values)[1] for each in (solved, closed))
    for change in ({}, *near_zero("lag")):
        np.testing.assert_allclose(found(values | change), exact(values | change), 1e-3, 1e-3)


def test_a_switch_on_a_state():
    def rates(time, x, k, level, drift):
        return {"x": (x < level) - k * x + drift}

    @nl.template()
    def closed(time, k, level, drift):
        return pt.minimum((1 + drift) / k * -pt.expm1(-k * time), level)

    solved = nl.ode_template(states={"x": 0}, output="x")(rates)
    values = {"k": 0.1, "level": 5, "drift": 0.1}
    found, exact = (functions(each, UNDOSED, values)[1] for each in (solved, closed))
    for change in ({}, *near_zero("drift")):
        np.testing.assert_allclose(found(values | change), exact(values | change), 1e-4, 1e-4)


@pytest.mark.parametrize("template", [templates.one_compartment_iv, templates.michaelis_menten])
def test_one_compiled_pass_serves_shared_parameters_and_any_weights(template):
    values = {key: VALUES[key] for key in template.params} | {"lag": 0.4, "bioavailability": 0.8}
    data = dosed(HISTORIES)
    natural, curve = traced(template, data, values, shape=(1, 1))
    weights = np.random.default_rng(0).normal(size=data.n_obs)
    gradient = pt.grad((curve[:, 0] * weights).sum(), natural)
    function = pytensor.function(natural, [curve, *gradient], mode="NUMBA")
    found = function(*(np.full((1, 1), float(each)) for each in values.values()))
    exact = functions(template, data, values)[1](values) @ weights
    np.testing.assert_allclose(np.ravel(found[1:]), exact, rtol=1e-8)

    def outputs(function):
        return [x.nout for x in function.maker.fgraph.apply_nodes if isinstance(x.op, DoseOp)]

    assert len(outputs(function)) == 1
    for mode in ("NUMBA", pytensor.compile.mode.Mode("py", "minimum_compile")):
        assert outputs(pytensor.function(natural, curve, mode=mode)) == [1]
