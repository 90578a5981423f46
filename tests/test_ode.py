"""Switches, steady states and units, each against a closed form."""

import numba
import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy import integrate, optimize

import model_templates as templates
import pmnlme as nl
from benchmarks.designs import as_data, long_table
from pmnlme.curves import cyrk_api
from tests.helpers import curve_at, estimates, fit
from tests.test_dosing import VALUES, alone, oral_rates, predict, records


def solved(rates, times, states=None, table=None, stiff=False, **values):
    """The last state of the first subject."""
    states = states or {"x": 0}
    template = nl.ode_template(states=states, output=[*states][-1], stiff=stiff)(rates)
    if table is None:
        data = as_data(long_table(np.array(times, float), np.ones((2, len(times)))))
    else:
        data = nl.Data.from_nonmem(alone(records(table, times)))
    return curve_at(template, data, **values)[: len(times)]


def window(times, k, start, end):
    """The solution of x' = [start <= t < end] - k x, from rest."""
    times = np.asarray(times, float)
    on, off = np.minimum(start, times), np.minimum(end, times)
    return (np.exp(-k * (times - off)) - np.exp(-k * (times - on))) / k


def pulse(time, x, k, start, end):
    return {"x": k * (10 * (1 + 2 * ((start <= time) & (time < end))) - x)}


@pytest.mark.parametrize("stiff", [False, True])
def test_a_pulse_reaches_a_system_at_rest(stiff):
    found = solved(pulse, [30], {"x": 10}, stiff=stiff, k=0.1, start=24, end=26)
    assert found[0] == pytest.approx(10 + 2 * window(30, 0.1, 24, 26), rel=1e-6)


@pytest.mark.parametrize("seed", range(8))
def test_random_switching_times_match_the_closed_form(seed):
    rng = np.random.default_rng(seed)
    unit, k, start = 10.0 ** rng.integers(-6, 7), rng.uniform(0.02, 0.3), rng.uniform(0, 30)
    period = rng.uniform(3, 30)
    width = period * 10 ** rng.uniform(-3, -0.1)
    times = np.sort([*rng.uniform(0, 300, 5), start, start + width, start + period])

    def rates(time, x, k, start, period, width):
        return {"x": k * ((time >= start) * ((time - start) % period < width) - x)}

    values = {"k": k / unit, "start": start * unit, "period": period * unit, "width": width * unit}
    found = solved(rates, times * unit, stiff=seed % 4 == 3, **values)
    exact = sum(k * window(times, k, at, at + width) for at in start + period * np.arange(101))
    np.testing.assert_allclose(found, exact, rtol=2e-5, atol=1e-10)


DAYS = np.arange(1, 8)


@pytest.mark.parametrize(
    ("drive", "daily"),
    [
        (lambda t: pt.where(t % 24 < 12, 1, 0.1), 13.2),
        (lambda t: pt.sin(2 * np.pi * t / 24) > 0.999, 24 * np.arccos(0.999) / np.pi),
        (lambda t: pt.floor(t) - 24 * pt.floor(t / 24) == 7, 1),
        (lambda t: pt.maximum(0, 1 - 10 * abs(t - 24 * pt.round(t / 24))), 0.1),
    ],
)
def test_daily_inputs_add_up(drive, daily):
    found = solved(lambda time, x, a: {"x": a * drive(time)}, 24 * DAYS, a=1)
    np.testing.assert_allclose(found, daily * DAYS, rtol=1e-6)


@pytest.mark.parametrize("stiff", [False, True])
def test_a_narrow_smooth_pulse_is_not_missed(stiff):
    def rates(time, x, peak):
        return {"x": pt.exp(-(((time - peak) / 0.05) ** 2))}

    found = solved(rates, [100], {"x": 1}, stiff=stiff, peak=61.3)
    assert found[0] == pytest.approx(1 + 0.05 * np.sqrt(np.pi), rel=1e-5)


def test_a_window_on_a_state_is_not_missed():
    def rates(time, clock, x, k):
        return {"clock": 1, "x": ((clock > 24) & (clock < 24.5)) - k * x}

    found = solved(rates, [60], {"clock": 0, "x": 0}, k=0.1)
    assert found[0] == pytest.approx(window(60, 0.1, 24, 24.5), rel=1e-5)


@pytest.mark.parametrize("stiff", [False, True])
def test_a_state_rests_on_its_threshold(stiff):
    def rates(time, x, k):
        return {"x": pt.where(x < 5, 1, 0) - k * x}

    found = solved(rates, [3, 15, 200], stiff=stiff, k=0.1)
    np.testing.assert_allclose(found, [10 * -np.expm1(-0.3), 5, 5], rtol=1e-6)


def test_a_switch_that_differs_by_subject_is_fitted():
    rng, times = np.random.default_rng(0), np.array([10.0, 28, 32, 40, 55])
    start, k = rng.uniform(18, 25, (30, 1)), 0.1 * rng.lognormal(0, 0.2, (30, 1))
    y = 10 + 20 * k * window(times, k, start, start + 2) + rng.normal(0, 0.1, (30, 5))
    data = as_data(
        long_table(times, y), pd.DataFrame({"start": start[:, 0], "end": start[:, 0] + 2})
    )

    @nl.template(k=nl.Param(0.2, "log"))
    def closed(time, k, start, end):
        on, off = pt.minimum(start, time), pt.minimum(end, time)
        return 10 + 20 * (pt.exp(-k * (time - off)) - pt.exp(-k * (time - on)))

    ode = nl.ode_template(states={"x": 10}, output="x", **closed.params)(pulse)
    exact, found = fit(nl.Model(closed, data)), fit(nl.Model(ode, data))
    assert found.converged and found.loglik == pytest.approx(exact.loglik, abs=0.05)
    np.testing.assert_allclose(estimates(found), estimates(exact), rtol=0.01)


def decay(time, x, k):
    return {"x": -k * x}


@pytest.mark.parametrize("unit", [1e-6, 1, 3.6e6])
@pytest.mark.parametrize("half_life", [0.01, 500, 50_000])
def test_steady_states_for_any_half_life_and_time_unit(half_life, unit):
    k, times = np.log(2) / half_life / unit, np.array([0, 0.01]) * unit
    infusion = {"TIME": [0], "AMT": 0, "RATE": 10 / unit, "SS": 1}
    found = solved(decay, times, table=infusion, k=k)
    np.testing.assert_allclose(found, 10 / unit / k * np.exp(-k * times), rtol=1e-6)
    found = solved(decay, times, table={"TIME": [0], "AMT": 10, "II": 6 * unit, "SS": 1}, k=k)
    np.testing.assert_allclose(found, 10 * np.exp(-k * times) / -np.expm1(-6 * k * unit), rtol=1e-6)


@pytest.mark.parametrize("name", ["one_compartment_iv", "two_compartment_oral", "ode", "stiff"])
def test_a_constant_infusion_takes_no_bioavailability_and_no_lag(name):
    table = alone(records({"TIME": [0], "AMT": 0, "RATE": 10, "SS": 1}, [0, 1, 3]))
    found = predict(name, table, 2, 0.5, CL=2)
    assert found[0] == pytest.approx(5, rel=1e-6)
    np.testing.assert_allclose(found, predict(name, table, CL=2), rtol=1e-6)


def test_a_saturable_steady_state_or_none():
    table = alone(records({"TIME": [0], "AMT": 100, "II": 12, "SS": 1}, [0]))
    data, values = nl.Data.from_nonmem(table), {"Km": 5, "V": 10}
    peak = optimize.brentq(lambda x: 100 + 50 * np.log(x / (x - 100)) - 12 * 8.5, 101, 1e6)
    found = curve_at(templates.michaelis_menten, data, Vmax=8.5, **values)
    assert found[0] == pytest.approx(peak / 10, rel=1e-5)
    with pytest.raises(ValueError, match="NaN"):
        curve_at(templates.michaelis_menten, data, Vmax=8.2, **values)


def test_a_steady_state_is_the_one_that_the_system_reaches():
    def rates(time, x, free, bound, size, k):
        binding = 0.01 * x * free - 0.1 * bound
        growth = 0.01 * size * (1 - size / bound) * (bound > 0)
        return {"x": -k * x, "free": -binding, "bound": binding, "size": growth}

    states, times = {"x": 0, "free": 4, "bound": 1, "size": 1e-3}, np.array([1.0, 9])
    dose = {"TIME": [0], "AMT": 100, "II": 12}
    np.testing.assert_allclose(
        solved(rates, times, states, dose | {"SS": 1}, k=0.1),
        solved(rates, times + 4800, states, dose | {"ADDL": 400}, k=0.1),
        rtol=1e-5,
    )


def test_an_area_counts_from_the_steady_state_dose():
    table = {"TIME": [0], "AMT": 100, "II": 12, "SS": 1}
    rates = lambda time, x, k: {"x": -k * x, "area": x}  # noqa: E731
    found = solved(rates, [0, 12], {"x": 0, "area": 0}, table, k=0.01)
    np.testing.assert_allclose(found, [0, 100 / 0.01], rtol=1e-6)


@pytest.mark.parametrize("interval", [24, 8])
def test_a_daily_switch_at_steady_state(interval):
    def rates(time, x, k):
        return {"x": -k * pt.where(time % 24 < 3, 4, 1) * x}

    dose, times = {"TIME": [0], "AMT": 100, "II": interval}, np.array([1.0, 7])
    np.testing.assert_allclose(
        solved(rates, times, table=dose | {"SS": 1}, k=0.01),
        solved(rates, times + 2400, table=dose | {"ADDL": 2400 // interval}, k=0.01),
        rtol=1e-5,
    )


@pytest.mark.parametrize("seed", range(10))
def test_a_random_history_is_the_same_as_an_ode_in_any_time_unit(seed):
    rng, count = np.random.default_rng(seed), 6
    unit, kind = 10.0 ** rng.integers(-8, 8), rng.integers(6, size=count)
    endless = kind == 5
    doses = pd.DataFrame(
        {
            "TIME": np.sort(rng.uniform(0, 60, count)) * unit,
            "AMT": rng.uniform(10, 100, count) * ~endless,
            "RATE": np.isin(kind, (1, 5)) * rng.uniform(3, 50, count) / unit,
            "DUR": (kind == 2) * rng.uniform(0.2, 12, count) * unit,
            "ADDL": rng.integers(0, 3, count) * ~endless,
            "II": rng.uniform(2, 12, count) * ~endless * unit,
            "SS": 1 * (endless | (rng.random(count) < 0.25)),
            "CMT": np.append(1, rng.integers(1, 3, count - 1)),
        }
    )
    table = records(doses, np.sort(rng.uniform(0, 80, 25)) * unit, EVID=np.where(kind == 3, 4, 1))
    data = nl.Data.from_nonmem(alone(table))
    values = {key: value * rng.lognormal(0, 1) for key, value in VALUES.items()}
    values |= {key: values[key] / unit for key in ("ka", "CL", "Q")}
    values |= {"lag": rng.uniform(0, 3) * unit, "bioavailability": rng.uniform(0.4, 1)}
    ode = nl.ode_template(
        states=dict.fromkeys(["depot", "central", "deep"], 0),
        output=lambda central, V1: central / V1,
        lags={"depot": "lag"},
        bioavailabilities={"depot": "bioavailability"},
    )(oral_rates)
    closed = curve_at(templates.two_compartment_oral, data, **values)
    np.testing.assert_allclose(curve_at(ode, data, **values), closed, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize("size", [1e-18, 1, 1e18])
def test_the_unit_of_a_state_does_not_matter(size):
    def rates(time, other, x, size):
        return {"other": 0, "x": size * pt.exp(-time / 20) - 0.7 * x * (1 + x / size)}

    times = [1, 5, 40]
    exact = integrate.solve_ivp(
        lambda t, x: np.exp(-t / 20) - 0.7 * x * (1 + x),
        (0, 40),
        [0],
        t_eval=times,
        rtol=1e-11,
        atol=1e-14,
    )
    found = solved(rates, times, {"other": 1e3, "x": 0}, size=size)
    np.testing.assert_allclose(found / size, exact.y[0], rtol=1e-5)


def test_a_row_does_not_depend_on_later_doses():
    table = {"TIME": [0, 50], "AMT": [1e-7, 1e7]}
    found = solved(decay, [20, 60], table=table, k=0.3)
    assert found[0] == pytest.approx(1e-7 * np.exp(-6), rel=1e-5, abs=0)


def test_the_private_parts_of_cyrk_are_where_they_were():
    moved = "CyRK's entry points for Numba have changed: mend pmnlme/curves/cyrk_api.py."
    try:
        entries, methods = cyrk_api.load("dop853", "lsoda", "radau")
    except (ImportError, AttributeError) as error:
        pytest.fail(f"{moved} {error}")
    assert [len(each.argtypes) for each in entries] == [25, 1, 1, 1, 1], moved
    vector = numba.types.CPointer(numba.float64)

    @numba.cfunc(numba.void(vector, numba.float64, vector, vector))
    def slopes(dy, time, y, args):
        dy[0], dy[1] = -args[0] * y[0], time

    t, solve = np.array([1.0, 3]), numba.njit(cyrk_api.solve.py_func)
    for method in methods:
        out, tolerances = np.zeros((2, 2)), (np.full(1, 1e-9), np.full(2, 1e-12))
        problem = np.ones(2), np.full(1, 0.5), t, out
        assert solve(entries, slopes.address, method, 9999, *tolerances, *problem), moved
        np.testing.assert_allclose(out.T, [np.exp(-t / 2), 1 + t**2 / 2], 1e-6, err_msg=moved)
        assert not solve(entries, slopes.address, method, 2, *tolerances, *problem), moved
