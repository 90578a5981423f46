from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
import pytensor.tensor as pt
import pytest
from scipy.linalg import expm

import model_templates as templates
import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, long_table
from tests.helpers import curve_at, estimates, fit, theophylline, theophylline_table

LINEAR = [
    "one_compartment_iv",
    "one_compartment_oral",
    "two_compartment_iv",
    "two_compartment_oral",
]
VALUES = {"ka": 1.1, "CL": 3, "V1": 20, "Q": 5, "V2": 40}


def oral_rates(time, depot, central, deep, ka, CL, V1, Q, V2):
    exchange = Q * (central / V1 - deep / V2)
    return {
        "depot": -ka * depot,
        "central": ka * depot - CL / V1 * central - exchange,
        "deep": exchange,
    }


def oral_ode(**options):
    routes = {
        "lags": {"depot": "lag"},
        "bioavailabilities": {"depot": "bioavailability"},
        "lag": 0,
        "bioavailability": 1,
    }
    states = dict.fromkeys(["depot", "central", "deep"], 0)
    return nl.ode_template(
        states=states, output=lambda central, V1: central / V1, tolerance=1e-10, **routes, **options
    )(oral_rates)


def predict(name, records, lag=0, bioavailability=1, **changes):
    template = (
        oral_ode(stiff=name == "stiff") if name in ("ode", "stiff") else getattr(templates, name)
    )
    values = VALUES | changes
    values = {
        key: value
        for key, value in (values | {"V": values["V1"]}).items()
        if key in (*template.params, *template.columns)
    }
    return curve_at(
        template.replace(lag=lag, bioavailability=bioavailability),
        nl.Data.from_nonmem(records),
        **values,
    )


def records(doses, times, **columns):
    samples = pd.DataFrame({"TIME": times, "DV": 1.0, "EVID": 0})
    table = pd.concat(
        [pd.DataFrame(doses).assign(**{"EVID": 1} | columns), samples], ignore_index=True
    )
    return table.assign(ID=1).sort_values("TIME", kind="stable")


def alone(table):
    """With a second subject, as random effects need."""
    return pd.concat([table, table.assign(ID=2)], ignore_index=True)


def by_matrix_exponential(name, doses, times, values, lag, share):
    """Each dose on its own, through the exact solution of the linear system."""
    ka, CL, V1, Q, V2 = values.values()
    Q *= not name.startswith("one")
    system = np.zeros((4, 4))
    system[:3, :3] = [[-ka, 0, 0], [ka, -(CL + Q) / V1, Q / V2], [0, Q / V1, -Q / V2]]
    total = np.zeros(len(times))
    for dose in doses.itertuples():
        into, delay, part = (
            dose.CMT - 1 + name.endswith("iv"),
            lag * (dose.CMT == 1),
            share if dose.CMT == 1 else 1,
        )
        amount, duration = part * dose.AMT, part * dose.AMT / dose.RATE if dose.RATE else dose.DUR
        infusing = system.copy()
        infusing[into, 3] = amount / (duration or 1)
        for repeat in range(dose.ADDL + 1):
            for at, age in enumerate(times - dose.TIME - delay - repeat * dose.II):
                if age > 0:
                    state = (
                        expm(infusing * min(age, duration))[:, 3]
                        if duration
                        else amount * np.eye(4)[into]
                    )
                    total[at] += (expm(system * max(age - duration, 0)) @ state)[1] / V1
    return total


@pytest.mark.parametrize("name", [*LINEAR, "ode", "stiff"])
@pytest.mark.parametrize("seed", range(6))
def test_random_histories_match_the_exact_solution(name, seed):
    rng, count = np.random.default_rng(seed), 6
    kind = rng.integers(3, size=count)
    doses = pd.DataFrame(
        {
            "TIME": np.sort(rng.uniform(0, 40, count)),
            "AMT": rng.uniform(10, 100, count),
            "RATE": (kind == 1) * rng.uniform(3, 50, count),
            "DUR": (kind == 2) * rng.uniform(0.2, 12, count),
            "ADDL": rng.integers(0, 3, count),
            "II": rng.uniform(2, 12, count),
            "CMT": 1 if name.endswith("iv") else np.append(1, rng.integers(1, 3, count - 1)),
        }
    )
    values = {key: value * rng.lognormal(0, 0.7) for key, value in VALUES.items()}
    if seed == 0:
        values["ka"] = values["CL"] / values["V1"]
    times, lag, share = (
        np.sort(rng.uniform(0, 70, 25)),
        rng.uniform(0, 2) * (seed % 2),
        rng.uniform(0.4, 1),
    )
    found = predict(name, alone(records(doses, times)), lag, share, **values)[:25]
    np.testing.assert_allclose(
        found, by_matrix_exponential(name, doses, times, values, lag, share), rtol=1e-6, atol=1e-9
    )


@pytest.mark.parametrize("name", [*LINEAR, "ode"])
@pytest.mark.parametrize("lagged", [False, True])
def test_matches_rxode2(name, lagged):
    table = pd.read_csv(Path(__file__).parent / "fixtures" / "rxode2.csv", na_values=".")
    table = table.assign(DV=table[name.replace("ode", "two_compartment_oral") + " lagged" * lagged])
    if name == "ode":
        table = table[table["ID"] != 7]
    found = predict(name, table, *((0.7, 0.8) if lagged else (0, 1)))
    np.testing.assert_allclose(found, table["DV"].dropna(), rtol=1e-6, atol=1e-9)


@pytest.mark.parametrize("name", ["two_compartment_iv", "two_compartment_oral", "ode"])
@pytest.mark.parametrize(("duration", "lag"), [(0, 1.5), (2, 0), (2, 11), (30, 1)])
def test_steady_state_equals_200_doses(name, duration, lag):
    dose, times = {"AMT": [100], "DUR": duration, "II": 12}, np.array([0.5, 1.7, 6, 11.5, 20])
    steady = predict(name, alone(records(dose, times, TIME=0, SS=1)), lag)
    np.testing.assert_allclose(
        steady, predict(name, alone(records(dose, times + 2400, TIME=0, ADDL=200)), lag), rtol=1e-6
    )


def test_constant_infusion_at_steady_state():
    found = predict(
        "one_compartment_iv", alone(records({"AMT": [0], "RATE": 6, "SS": 1, "TIME": 0}, [0, 4]))
    )
    np.testing.assert_allclose(found[:2], 2 * np.exp([0, -0.6]))


@pytest.mark.parametrize("template", [templates.one_compartment_iv, templates.michaelis_menten])
def test_row_order_decides_a_tie_and_a_reset_empties(template):
    table = pd.DataFrame(
        [
            (0, 0, 0, 0),
            (0, 1, 100, 1),
            (0, 0, 0, 0),
            (12, 0, 0, 0),
            (0, 4, 50, 0),
            (0, 0, 0, 0),
            (1, 3, 0, 0),
            (2, 0, 0, 0),
        ],
        columns=["TIME", "EVID", "AMT", "ADDL"],
    ).assign(ID=1, DV=1, II=12)
    values = {"CL": 1} if "CL" in template.params else {"Vmax": 1e8, "Km": 1e8}
    found = curve_at(template, nl.Data.from_nonmem(alone(table)), V=10, **values)
    np.testing.assert_allclose(found[:5], [0, 10, 10 * np.exp(-1.2), 5, 0], rtol=1e-5)


def test_curve_and_gradient_are_smooth_where_the_rates_meet():
    model = theophylline()
    graph = model.graphs.curve.frozen.unfreeze()
    function = pytensor.function(
        graph.inputs,
        [graph.outputs[0], pt.grad(graph.outputs[0].sum(), graph.inputs[0])],
        mode="FAST_COMPILE",
    )
    time, dose = model.rows.time, theophylline_table()["Dose"].to_numpy()
    for gap in (0, 1e-9, 9e-5, 1.1e-4):
        phi = np.tile(np.log([0.2 * (1 + gap), 0.5, 0.1, 1])[:, None, None], (1, 12, 1))
        curve, gradient = function(phi, *model.graphs.curve.arguments(model.rows))
        exact = dose * 0.2 * time * np.exp(-0.2 * time) / 0.5
        np.testing.assert_allclose(curve[:, 0], exact, rtol=1e-7 + 2 * gap)
        assert gradient[0].sum() == pytest.approx((exact * (1 - 0.1 * time)).sum(), rel=1e-3)


def test_one_dose_is_the_same_as_its_records():
    table = theophylline_table().rename(columns={"Subject": "id", "Time": "time", "conc": "dv"})
    doses = (
        table.groupby("id", as_index=False)["Dose"]
        .first()
        .rename(columns={"Dose": "amt"})
        .assign(time=0)
    )
    data = nl.Data.from_nonmem(pd.concat([doses, table]).sort_values(["id", "time"]))
    assert fit(theophylline().replace(data=data)).loglik == fit(theophylline()).loglik


@pytest.mark.parametrize(
    "rewrite",
    [
        lambda text: "\ufeffA title\n\n#" + text.lower().replace("\n", "\r\n"),
        lambda text: text.replace(",", ";").replace("\n2;", "\n# a comment, with commas\n\n2;", 1),
        lambda text: text.replace(",", "   ").replace("   0   1   1", "   .   1   1"),
        lambda text: (
            "C," + text.replace("\n", "\n.,").removesuffix(".,") + "C,1,0,999,1.4,7,0,1,1\n"
        ),
    ],
)
def test_files_as_people_write_them(tmp_path, rewrite):
    table, path = nl.load_data("phenobarbital"), tmp_path / "records.txt"
    path.write_text(rewrite(table.to_csv(index=False)), encoding="utf-8")
    assert nl.Data.from_nonmem(path).fingerprint == nl.Data.from_nonmem(table).fingerprint


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"RATE": -1}, "modelled rate"),
        ({"EVID": 5}, "EVID must be"),
        ({"EVID": 0}, "AMT is set"),
        ({"SS": 3, "II": 12}, "SS must be"),
        ({"ADDL": 2}, "need an interval"),
        ({"II": 12}, "no ADDL or SS"),
        ({"RATE": 10, "DUR": 1}, "disagree"),
        ({"TINF": 1}, "'TINF' is not supported"),
        ({"CMT": 2}, "dose compartment 2"),
        ({"ADDL": 1e9, "II": 1}, "expanded doses is past the limit"),
    ],
)
def test_unsupported_records_are_refused(columns, message):
    with pytest.raises(ValueError, match=message):
        predict("one_compartment_iv", alone(records({"TIME": [0], "AMT": 100}, [1, 2], **columns)))


def test_other_unsupported_studies_are_refused():
    table = alone(records({"TIME": [0, 0.5], "AMT": 100}, [1, 2]))
    with pytest.raises(ValueError, match="backwards"):
        nl.Data.from_nonmem(table[::-1])
    with pytest.raises(ValueError, match="several outputs"):
        predict("one_compartment_iv", table.assign(DVID=table["TIME"]))
    with pytest.raises(ValueError, match="describes compartment 2"):
        predict("one_compartment_oral", table.assign(CMT=1))
    with pytest.raises(ValueError, match="SS=2"):
        predict("ode", table.assign(SS=2 * table["EVID"], II=12))
    with pytest.raises(ValueError, match=r"doses\.remaining"):
        nl.Model(
            nl.template(k=nl.Param(1))(lambda time, dose, k: dose * k), nl.Data.from_nonmem(table)
        )


def test_ode_with_initial_values_and_no_doses():
    @nl.ode_template(
        states={"size": "first"}, output="size", first=nl.Param(1, "log"), rate=nl.Param(1, "log")
    )
    def growth(time, size, rate):
        return {"size": rate * size * time}

    times = np.array([0, 0.5, 2])
    found = curve_at(growth, as_data(long_table(times, np.ones((3, 3)))), first=2, rate=0.7)
    np.testing.assert_allclose(found, np.tile(2 * np.exp(0.35 * times**2), 3), rtol=1e-6)


def test_a_failed_solve_rejects_the_proposal():
    blow_up = nl.ode_template(states={"y": 1}, output="y", k=nl.Param(0.1, "log"))(
        lambda time, y, k: {"y": k * y**2}
    )
    model = nl.Model(blow_up, as_data(long_table([1.0, 2], [[1.1, 1.2], [1.2, 1.4]])))
    loglik = model.density()(np.log([[[0.1], [5]], [[1], [1]]]))
    assert np.isfinite(loglik[0, 0]) and loglik[1, 0] == -np.inf


def test_infusion_as_closed_form_and_as_an_ode(reference_data):
    closed = fit(reference.infusion())
    assert closed.loglik == pytest.approx(-11939.82, abs=0.5)
    np.testing.assert_allclose(
        estimates(closed), [3.914, 67.93, 3.816, 52.43, 0.307, 0.305, 0.377, 0.29, 0.195], rtol=0.02
    )

    @nl.ode_template(
        states={"c": 0, "p": 0}, output=lambda c, V1: c / V1, **templates.two_compartment_iv.params
    )
    def system(time, c, p, CL, V1, Q, V2):
        return {"c": -CL / V1 * c - Q * (c / V1 - p / V2), "p": Q * (c / V1 - p / V2)}

    solved = fit(reference.infusion(system.with_starter(templates.two_compartment_iv.starter)))
    assert solved.loglik == pytest.approx(closed.loglik, abs=0.1)
    np.testing.assert_allclose(estimates(solved), estimates(closed), rtol=0.01)


def test_michaelis_menten(reference_data):
    model = reference.michaelis_menten()
    result, peer = fit(model), {"Vmax": 975, "Km": 247, "V": 65.3}
    np.testing.assert_allclose(
        estimates(result)[[*peer, "sigma_prop"]], [*peer.values(), 0.198], rtol=0.08
    )
    held = model.template.replace(
        **{name: nl.Param(value, "log", estimate=False) for name, value in peer.items()}
    )
    assert result.loglik > fit(model.replace(template=held)).loglik


def test_real_records_are_not_taken_for_comments(tmp_path):
    table = nl.load_data("phenobarbital")
    assert nl.Data.from_nonmem(table.assign(C="Control")).n_obs == 155
    path = tmp_path / "records.csv"
    path.write_text(
        "# ID and TIME as "
        "agreed\nC;ID;TIME;AMT;DV\n;S1;0;100;.\n;S1;1;.;5\nC;S1;2;.;9\n;2.00;0;50;.\n;2.0000E+00;1;.;3\n"
    )
    data = nl.Data.from_nonmem(path)
    assert list(data.subjects) == ["2", "S1"] and len(data.rows.schedule.doses) == 2
    assert data.left_out == {"rows": 1, "subjects": 0}
