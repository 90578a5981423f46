"""Ordered categories and times to events."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt
import pytest
from scipy import integrate, optimize, special, stats

import pmnlme as nl
from benchmarks import outcomes

QUIET = {"random_seed": 0, "progressbar": False}
FIXED = {"random": False}


def as_data(table, **more):
    return nl.Data(table, subject="id", time="t", response="y", **more)


def loglik(model, **values):
    """The subjects' log-likelihoods at one set of natural values."""
    phi = np.array([param.working(values[name]) for name, param in model.params.items()])
    return model.density()(np.tile(phi[:, None, None], (1, model.data.n_subjects, 1)))[:, 0]


@nl.template(a=nl.Param(0.0), b=nl.Param(0.0, **FIXED))
def line(time, a, b):
    return a + b * time


@nl.template(scale=nl.Param(5, "log"), shape=nl.Param(1, "log", **FIXED))
def weibull(time, scale, shape):
    return shape / scale * (time / scale) ** (shape - 1)


def scores(count=80):
    rng, time = np.random.default_rng(0), np.tile(np.arange(5.0), count)
    latent = rng.normal(0.5, 1.5, count).repeat(5) + 0.5 * time + rng.logistic(size=len(time))
    y = np.array([0, 2, 3, 7])[np.digitize(latent, [0, 1, 3])]
    return pd.DataFrame({"id": np.arange(count).repeat(5), "t": time, "y": y})


def survival(count=200, seed=0):
    rng = np.random.default_rng(seed)
    time, end = 4 * rng.weibull(1.5, count), rng.uniform(1, 9, count)
    return pd.DataFrame({"id": range(count), "t": np.minimum(time, end), "y": 1 * (time < end)})


def test_an_ordinal_fit_is_the_maximum_of_the_integrated_likelihood(tmp_path):
    table, (nodes, weights) = scores(), special.roots_hermitenorm(60)
    fit, k = (
        nl.fit(nl.Model(line, as_data(table), residual=nl.Ordinal()), **QUIET),
        table["y"].rank(method="dense").to_numpy(int),
    )

    def deviance(x):
        cuts = np.array([-np.inf, 0, x[3], x[3] + x[4], np.inf])
        f = x[0] + x[1] * table["t"].to_numpy() + x[2] * nodes[:, None]
        p = special.expit(cuts[k] - f) - special.expit(cuts[k - 1] - f)
        return -np.log(weights / weights.sum() @ p.reshape(60, -1, 5).prod(axis=2)).sum()

    best = optimize.minimize(deviance, [0.5, 0.5, 1.5, 1, 2])
    assert fit.loglik == pytest.approx(-best.fun, abs=0.03)
    assert nl.summary(fit)["estimate"].to_numpy() == pytest.approx(best.x, abs=0.03)
    nl.save(fit, path := tmp_path / "fit.nc")
    check = nl.plot_vpc(nl.load(path), backend="none").data
    shares = pd.crosstab(table["t"], table["y"], normalize="index").to_numpy()
    assert check["observed"].to_numpy() == pytest.approx(shares)
    assert check["median"].to_numpy() == pytest.approx(shares, abs=0.13)
    with pytest.raises(ValueError, match="no category"):
        nl.predict(nl.load(path, line), table[:2].assign(y=1), level="individual")


@pytest.mark.parametrize(
    ("y", "residual", "message"),
    [(2.5, nl.Ordinal(), "no categories"), (5, nl.Ordinal([0, 2, 3, 7]), "no category")],
)
def test_a_response_that_is_no_category_is_refused(y, residual, message):
    table = scores(10)
    with pytest.raises(ValueError, match=message):
        nl.Model(line, as_data(table.assign(y=[y, *table["y"][1:]])), residual=residual)


@pytest.mark.parametrize("shape", [0.4, 1, 1.5, 4])
def test_repeated_weibull_events_have_their_closed_form(shape):
    table = pd.DataFrame(
        {"id": [1, 1, 1, 1, 2, 3], "t": [0, 0.01, 2, 7, 5, 3], "y": [0, 1, 1, 0, 1, 0]}
    )
    model, law = (
        nl.Model(weibull, as_data(table), residual=nl.Event()),
        stats.weibull_min(shape, 0, 4),
    )
    events, ends = table.query("y == 1"), table.groupby("id")["t"].max()
    hazards = (law.logpdf(events["t"]) - law.logsf(events["t"])) + 0 * events["t"]
    expected = law.logsf(ends) + hazards.groupby(events["id"]).sum().reindex(ends.index).fillna(0)
    assert loglik(model, scale=4, shape=shape) == pytest.approx(expected.to_numpy(), abs=2e-4)


def test_the_integral_follows_doses_columns_and_fixed_jumps():
    @nl.template(k=nl.Param(0.5, "log"), late=nl.Param(1.0, "log"))
    def hazard(time, doses, load, k, late):
        return 0.01 * load * (1 + doses.remaining(k)) * pt.where(time < 7.3, 1, late)

    columns = {"TIME": [1, 6, 20], "AMT": [10, 0, 0], "II": [4, 0, 0], "ADDL": [3, 0, 0]}
    table = pd.DataFrame({**columns, "DV": [0, 1, 0], "load": [2, 2, 5]})
    data = nl.Data.from_nonmem(pd.concat([table.assign(ID=x) for x in (1, 2)]))

    def h(t):
        left = sum(10 * np.exp(-0.7 * (t - x)) for x in (1, 5, 9, 13) if t >= x)
        return 0.01 * (2 if t <= 6 else 5) * (1 + left) * (1 if t < 7.3 else 3)

    total = integrate.quad(h, 0, 20, points=[1, 5, 6, 7.3, 9, 13])[0]
    found = loglik(nl.Model(hazard, data, residual=nl.Event()), k=0.7, late=3)
    assert found == pytest.approx(np.log(h(6)) - total, abs=1e-3)


def test_a_changing_column_holds_until_its_record_and_survives_simulation():
    @nl.template(rate=nl.Param(0.1, "log", **FIXED))
    def hazard(time, x, rate):
        return rate * pt.exp(x)

    columns = {"TIME": [0, 6, 10], "EVID": [2, 2, 0], "x": [5, 0, 1], "DV": 0}
    table = pd.Series(range(400), name="ID").to_frame().merge(pd.DataFrame(columns), how="cross")
    model = nl.Model(hazard, nl.Data.from_nonmem(table), residual=nl.Event())
    assert loglik(model, rate=0.1) == pytest.approx(-0.6 - 0.4 * np.e)
    drawn = nl.simulate(model, params={"rate": 0.1}, **QUIET)
    events = drawn.query("DV == 1")
    assert (events["x"] == (events["TIME"] > 6)).all()
    again = loglik(model.replace(data=nl.Data.from_nonmem(drawn)), rate=1).sum()
    assert again == pytest.approx(events["x"].sum() - 400 * (6 + 4 * np.e))


def test_the_hazard_of_an_ode_runs_from_time_zero():
    @nl.ode_template(states={"a": 1}, output="a", k=nl.Param(0.3, "log"))
    def fading(time, a, k):
        return {"a": -k * a}

    table = pd.DataFrame({"ID": [1, 1, 2, 2], "TIME": [0, 4, 0, 8], "EVID": [2, 0] * 2, "DV": 0})
    model = nl.Model(fading, nl.Data.from_nonmem(table), residual=nl.Event())
    assert loglik(model, k=0.5) == pytest.approx(np.expm1([-2, -4]) / 0.5, rel=1e-5)
    with pytest.raises(ValueError, match="record at TIME 0"):
        model.replace(data=nl.Data.from_nonmem(table.query("EVID == 0")))


def test_competing_risks_share_their_follow_up():
    @nl.template(rate=nl.Param(0.1, "log", **FIXED))
    def causes(time, rate):
        return {"one": rate, "other": rate}

    time = np.random.default_rng(0).exponential(10, (1000, 2))
    end = time.min(axis=1, keepdims=True).clip(max=10)
    columns = {"t": end.repeat(2), "y": (time == end).ravel() * 1, "cause": ["one", "other"] * 1000}
    data = as_data(pd.DataFrame({"id": np.arange(1000).repeat(2), **columns}), output="cause")
    drawn = nl.simulate(nl.Model(causes, data, residual=nl.Event()), params={"rate": 0.1}, **QUIET)
    assert drawn["y"].sum() == pytest.approx(1000 * (1 - np.exp(-2)), abs=35)
    assert (drawn.groupby("id")["t"].nunique() == 1).all()


def test_a_survival_fit_and_its_reports():
    table, curve = survival(), weibull.replace(scale=nl.Param(50, "log", **FIXED))
    fit = nl.fit(nl.Model(curve, as_data(table), residual=nl.Event()), **QUIET)
    censored = stats.CensoredData.right_censored(table["t"], table["y"] == 0)
    shape, _, scale = stats.weibull_min.fit(censored, floc=0)
    assert nl.summary(fit)["estimate"].tolist() == pytest.approx([scale, shape], rel=5e-3)

    check = nl.plot_vpc(fit, backend="none").data.squeeze()
    assert check["observed"].to_numpy() == pytest.approx(
        stats.ecdf(censored).sf.evaluate(check["x"])
    )
    law = stats.weibull_min(shape, 0, scale)
    assert check["median"].to_numpy()[:60] == pytest.approx(law.sf(check["x"][:60]), abs=0.02)

    drawn = nl.simulate(fit, replicates=30, **QUIET)
    assert len(drawn) == 30 * len(table)
    assert drawn["y"].mean() == pytest.approx(table["y"].mean(), abs=0.04)
    again = stats.CensoredData.right_censored(drawn["t"], drawn["y"] == 0)
    assert stats.ecdf(again).sf.evaluate([1, 3, 5]) == pytest.approx(law.sf([1, 3, 5]), abs=0.03)
    for kind in ("parametric", "subjects"):
        spread = nl.bootstrap(fit, replicates=20, kind=kind, **QUIET).estimates["se"]
        assert spread.tolist() == pytest.approx(nl.summary(fit)["se"].tolist(), rel=0.5)


def test_repeated_events_are_simulated_and_inform_a_subject_once():
    design = pd.DataFrame({"id": range(150), "t": 10.0, "y": 0})
    model = nl.Model(weibull, as_data(design), residual=nl.Event())
    table = nl.simulate(model, params={"scale": 5, "shape": 1.5, "omega[scale]": 0.4}, **QUIET)
    assert table["y"].sum() / 150 == pytest.approx(2**1.5 * np.exp(0.6**2 / 2), rel=0.2)
    assert (table.groupby("id")["t"].last() == 10).all()
    fit = nl.fit(model.replace(data=as_data(table)), **QUIET)
    later = pd.DataFrame({"id": 0, "t": [11, 12.0], "y": [1, 0]})
    whole = pd.concat([table.query("id == 0"), later]).assign(id="new")
    found = [
        nl.predict(fit, x, times=[3], level="individual", interval=None) for x in (later, whole)
    ]
    assert found[0]["estimate"].item() == pytest.approx(found[1]["estimate"].item(), rel=1e-3)


@pytest.fixture(scope="module")
def joint():
    @nl.template(a=nl.Param(0.0), b=nl.Param(0.0), rate=nl.Param(0.1, "log", **FIXED))
    def both(time, a, b, rate):
        return {"marker": a + b * time, "death": rate * pt.exp(a + b * time)}

    rows = pd.DataFrame(
        {"t": [0, 1, 2, 3, 4, 5, 5.5], "kind": ["marker"] * 6 + ["death"], "y": 0.0}
    )
    design = rows.merge(pd.Series(range(200), name="id"), how="cross")
    residual = {"marker": "additive", "death": nl.Event(repeated=False)}
    model = nl.Model(both, as_data(design, output="kind"), residual=residual)
    params = {"a": 0, "b": 0.2, "rate": 0.1, "omega[a]": 1, "omega[b]": 0.2}
    table = nl.simulate(model, params=params | {"sigma_add[marker]": 0.3}, **QUIET)
    return table, nl.fit(model.replace(data=as_data(table, output="kind")), **QUIET)


def test_a_joint_model_allows_for_those_who_died(joint):
    table, fit = joint
    assert (table.groupby("id")["kind"].last() == "death").all()
    assert table.query("t == 5")["y"].mean() < 0.3  # it would be 1 had all lived
    assert nl.summary(fit)["estimate"][["b", "rate"]].tolist() == pytest.approx(
        [0.2, 0.1], rel=0.25
    )
    check = nl.plot_vpc(fit, output="marker", backend="none").data.sel(statistic="50%")
    assert check["median"].to_numpy() == pytest.approx(check["observed"].to_numpy(), abs=0.25)


@pytest.mark.slow
def test_the_posterior_of_a_joint_model_lies_about_its_fit(joint, tmp_path):
    fit = joint[1]
    idata = nl.sample(fit.model, draws=300, chains=2, **QUIET)
    found, expected = nl.summary(idata), nl.summary(fit)
    assert ((found["estimate"] - expected["estimate"]).abs() < 0.6 * expected["se"]).all()
    deaths = idata["posterior_predictive"]["y"][..., fit.model.rows.output == 1].sum("obs").mean()
    assert deaths == pytest.approx(joint[0].query("kind == 'death'")["y"].sum(), rel=0.05)
    nl.save(idata, path := tmp_path / "draws.nc")
    assert nl.summary(nl.load(path)).index.equals(found.index)
    assert nl.plot_prior(fit.model, draws=20, backend="none").viz["plot"].size == 6


@pytest.mark.parametrize(
    ("curve", "change", "message"),
    [
        (weibull, {"y": 2}, "1 at an event"),
        (weibull, {"t": 0, "y": 1}, "at risk from time 0"),
        (line.replace(a=nl.Param(-0.5), b=nl.Param(1.0)), {"t": 3}, "hazard is negative"),
    ],
)
def test_impossible_events_are_refused(curve, change, message):
    with pytest.raises(ValueError, match=message):
        nl.Model(curve, as_data(survival(10).assign(**change)), residual=nl.Event())


@pytest.mark.parametrize("name", ["knee", "cgd", "pbc"])
def test_real_data_reach_their_maxima(name, reference_data):
    above = nl.fit(getattr(outcomes, name)(), **QUIET).loglik - outcomes.MAXIMA[name]
    assert -0.3 < above < 0.7
