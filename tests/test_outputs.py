"""Several outputs, observation models that read columns, and covariates on the residual."""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
import pytest
from scipy import stats

import pmnlme as nl
from pmnlme.report.bins import bin_numbers

QUIET = {"random_seed": 0, "progressbar": False}
TIMES = np.array([0.5, 1, 2, 4, 8, 12])
STARTS = {"V": nl.Param(20, "log"), "k": nl.Param(0.2, "log"), "EC50": nl.Param(1, "log")}
RESIDUAL = {"conc": "lognormal", "effect": "additive"}


@nl.template(**STARTS)
def direct(time, doses, V, k, EC50):
    conc = doses.remaining(k) / V
    return {"conc": conc, "effect": 100 * EC50 / (EC50 + conc) - 50}


@nl.ode_template(
    states={"other": 0, "amount": 0},
    output={"effect": lambda other: other, "conc": lambda amount, V: amount / V},
    V=nl.Param(20, "log"),
    k=nl.Param(0.2, "log"),
)
def chain(time, amount, k):
    return {"other": k * amount, "amount": -k * amount}


@nl.template(a=nl.Param(1.0), b=nl.Param(1.0))
def lines(time, a, b):
    return {"up": a + b * time, "down": a - b * time}


def study(count=30, seed=0):
    rng, parts = np.random.default_rng(seed), []
    for at in range(count):
        V, k, EC50 = np.array([25, 0.15, 1.5]) * rng.lognormal(0, 0.25, 3)
        conc = 100 / V * np.exp(-k * TIMES)
        effect = 100 * EC50 / (EC50 + conc) - 50 + rng.normal(0, 3, 6)
        values = [np.nan, *conc * rng.lognormal(0, 0.1, 6), *effect]
        columns = {"TIME": [0, *TIMES, *TIMES], "AMT": [100] + [0] * 12, "DV": values}
        own = pd.DataFrame({"ID": at, **columns, "DVID": [1] * 7 + [2] * 6})
        parts.append(own.sort_values("TIME", kind="stable"))
    return pd.concat(parts, ignore_index=True)


@pytest.fixture(scope="module")
def fitted():
    return nl.fit(nl.Model(direct, nl.Data.from_nonmem(study()), residual=RESIDUAL), **QUIET)


def test_linear_outputs_match_the_dense_likelihood():
    """With autocorrelation in one output, and a covariate on the residual of the other."""
    rng, time, up = (
        np.random.default_rng(1),
        np.repeat([0, 1, 2.5, 3, 5], 2),
        np.arange(10) % 2 == 0,
    )
    design = np.column_stack([np.ones(10), np.where(up, time, -time)])

    def covariance(v, arm):
        near = np.exp(-np.abs(time[:, None] - time) / v["autocorrelation_time[up]"])
        down = v["sigma_add[down]"] * np.exp(v["beta[sigma_add[down], arm]"] * arm)
        own = np.outer(up, up) * near * v["sigma_add[up]"] ** 2 + np.diag(~up * down**2)
        return own + design * [v["omega[a]"] ** 2, v["omega[b]"] ** 2] @ design.T

    truth = {"omega[a]": 1, "omega[b]": 0.3, "sigma_add[up]": 0.7, "sigma_add[down]": 2}
    truth |= {"autocorrelation_time[up]": 1.5, "beta[sigma_add[down], arm]": 0.7}
    arms = np.arange(60) % 2
    y = np.array([rng.multivariate_normal(design @ [3, 1], covariance(truth, x)) for x in arms])
    table = pd.DataFrame({"id": np.arange(60).repeat(10), "t": np.tile(time, 60), "y": y.ravel()})
    table = table.assign(kind=np.tile(np.where(up, "up", "down"), 60), arm=arms.repeat(10))
    model = nl.Model(
        lines,
        nl.Data(
            table.sample(frac=1, random_state=0),
            subject="id",
            time="t",
            response="y",
            output="kind",
        ),
        residual={"up": nl.Gaussian("additive", autocorrelated=True), "down": "additive"},
        covariates={"sigma_add[down]": ["arm"]},
    )
    fit = nl.fit(model, **QUIET)
    v = nl.summary(fit)["estimate"]
    mean = design @ v[["a", "b"]]
    dense = sum(
        stats.multivariate_normal(mean, covariance(v, x)).logpdf(y[arms == x]).sum() for x in (0, 1)
    )
    assert fit.loglik == pytest.approx(dense, abs=0.02)
    assert v["beta[sigma_add[down], arm]"] == pytest.approx(0.7, abs=0.25)
    spread = nl.residuals(fit).join(table["arm"]).groupby(["output", "arm"])["npde"].std()
    assert spread.to_numpy() == pytest.approx(1, abs=0.2)

    # Responses that come later give what they would have given at the same estimates.
    later = table.query("id == 0").assign(t=lambda x: x["t"] + 5.5)
    both = pd.concat([table.query("id == 0"), later]).assign(id="new")
    found = [
        nl.predict(fit, x, times=[4], level="individual", interval=None) for x in (later, both)
    ]
    assert found[0]["estimate"].to_numpy() == pytest.approx(found[1]["estimate"], abs=1e-3)


def test_each_output_has_its_own_residual(fitted):
    found = nl.summary(fitted)["estimate"]
    truth = {"V": 25, "k": 0.15, "EC50": 1.5, "sigma_log[conc]": 0.1, "sigma_add[effect]": 3}
    assert found[list(truth)].to_dict() == pytest.approx(truth, rel=0.2)


def test_predictions_by_output(fitted):
    v = nl.summary(fitted)["estimate"]
    conc = 100 / v["V"] * np.exp(-3 * v["k"])
    found = nl.predict(fitted, times=[3], interval="prediction", **QUIET).iloc[:2]
    assert found["output"].tolist() == ["conc", "effect"]
    assert found["estimate"].tolist() == pytest.approx([conc, 100 / (1 + conc / v["EC50"]) - 50])
    new = pd.DataFrame({"ID": "x", "TIME": [0, 3], "AMT": [100, 0]})
    one = nl.predict(fitted, new, output="conc", interval=None)
    assert one["estimate"].tolist() == pytest.approx([conc])
    labelled = nl.predict(fitted, new.assign(DVID=2), interval=None)
    assert labelled["estimate"].tolist() == pytest.approx([found["estimate"].iloc[1]])
    with pytest.raises(ValueError, match="holds '3'"):
        nl.predict(fitted, new.assign(DVID=3))
    with pytest.raises(ValueError, match="which output"):
        nl.predict(fitted, new.assign(DV=[0, 2.0]))
    with pytest.raises(ValueError, match="output must be"):
        nl.predict(fitted, output="dose")


def test_a_limit_belongs_to_its_output(fitted):
    table = study()
    low = (table["DVID"] == 1) & (table["DV"] < 1)
    data = nl.Data.from_nonmem(table.assign(CENS=low * 1, DV=table["DV"].mask(low, 1)))
    model, params = nl.Model(direct, data, residual=RESIDUAL), nl.summary(fitted)["estimate"]
    drawn = nl.simulate(model, params=params, replicates=3, **QUIET).groupby("DVID")
    assert drawn["DV"].min()[1] == 1
    assert drawn["DV"].min()[2] < -20
    assert drawn["CENS"].max().tolist() == [1, 0]


def test_cmt_is_the_state_that_an_output_reads():
    table = study(4)
    table["CMT"] = np.where(table["AMT"] > 0, 2, 3 - table.pop("DVID"))
    model = nl.Model(chain.replace(), nl.Data.from_nonmem(table))
    params = {"V": 20, "k": 0.2, "omega[V]": 0, "omega[k]": 0}
    params |= {"sigma_add[conc]": 1e-9, "sigma_add[effect]": 1e-9}
    drawn = nl.simulate(model, params=params, **QUIET).query("AMT == 0")
    left = 100 * np.exp(-0.2 * drawn["TIME"])
    assert drawn["DV"].to_numpy() == pytest.approx(
        np.where(drawn["CMT"] == 2, left / 20, 100 - left), rel=1e-5
    )


@pytest.mark.parametrize(
    ("change", "residual", "message"),
    [
        (lambda x: x.replace({"DVID": {2: 3}}), RESIDUAL, "holds '3'"),
        (lambda x: x.assign(DVID=x["DVID"].map({1: "conc", 2: "pca"})), RESIDUAL, "holds 'pca'"),
        (lambda x: x.drop(columns="DVID"), RESIDUAL, "do not say which"),
        (lambda x: x.assign(DVID=x["DVID"].mask(x.index == 3)), RESIDUAL, "none in rows 3"),
        (lambda x: x.query("DVID == 1"), RESIDUAL, "does not depend on 'EC50'"),
        (lambda x: x, {"conc": "additive"}, "no model for the output 'effect'"),
        (lambda x: x, RESIDUAL | {"pca": "additive"}, "residual names 'pca'"),
        (lambda x: x, "lognormal", "positive response"),
    ],
)
def test_unclear_outputs_are_refused(change, residual, message):
    with pytest.raises(ValueError, match=message):
        nl.Model(direct, nl.Data.from_nonmem(change(study(4))), residual=residual)


def test_a_file_keeps_the_outputs(fitted, tmp_path):
    nl.save(fitted, path := tmp_path / "fit.nc")
    alone, whole = nl.load(path), nl.load(path, direct)
    pd.testing.assert_frame_equal(nl.residuals(alone), nl.residuals(fitted))
    pd.testing.assert_frame_equal(*(nl.predict(x, times=[1], **QUIET) for x in (whole, fitted)))
    check = nl.plot_vpc(alone, stratify="AMT", backend="none").data
    medians = check["observed"].sel(statistic="50%").groupby("output").first().to_numpy()
    assert medians == pytest.approx(study().query("TIME == 0.5").groupby("DVID")["DV"].median())
    for plot, count in ((nl.plot_fit, 8), (nl.plot_data, 2)):
        assert plot(alone, backend="none").viz["plot"].size == count
    options = {"covariates": [], "log": True, "since_dose": True}
    assert nl.plot_diagnostics(alone, output="conc", **options).viz["plot"].size == 7


def test_the_pymc_model_has_the_same_likelihood(fitted):
    generated, rows = nl.to_pymc(fitted.model), fitted.model.rows
    point = generated.initial_point()
    values = generated.replace_rvs_by_values(
        [generated[x] for x in ("phi", *fitted.model.observation.params)]
    )
    outputs = [*values, *generated.logp([generated["y"]], sum=False)]
    options = {"inputs": generated.value_vars, "on_unused_input": "ignore", "mode": "FAST_COMPILE"}
    phi, log, add, logp = generated.compile_fn(outputs, **options)(point)
    V, k, EC50 = np.exp(phi[rows.subject]).T
    conc = 100 / V * np.exp(-k * rows.time)
    effect = stats.norm(100 * EC50 / (EC50 + conc) - 50, add).logpdf(rows.response)
    expected = np.where(rows.output, effect, stats.lognorm(log, 0, conc).logpdf(rows.response))
    assert logp == pytest.approx(expected)


def test_an_observation_model_reads_a_column():
    rng, time = np.random.default_rng(0), np.tile([0.0, 1, 2], 40)
    table = pd.DataFrame({"id": np.arange(40).repeat(3), "t": time, "n": rng.integers(1, 30, 120)})
    table["y"] = rng.binomial(table["n"], 1 / (1 + np.exp(1 - time)))

    @nl.template(a=nl.Param(0.0, random=False), b=nl.Param(0.5, random=False))
    def line(time, a, b):
        return pt.sigmoid(a + b * time)

    def build(table):
        data = nl.Data(table, subject="id", time="t", response="y")
        return nl.Model(line, data, residual=nl.Observation(lambda f, n: pm.Binomial.dist(n, f)))

    fit = nl.fit(build(table), **QUIET)
    logp = stats.binom(table["n"], nl.predict(fit, interval=None)["estimate"]).logpmf(table["y"])
    assert fit.loglik == pytest.approx(logp.sum())
    drawn = nl.simulate(fit, table.assign(n=1000), **QUIET)
    assert drawn.query("t == 1")["y"].mean() == pytest.approx(500, abs=40)
    new = pd.DataFrame({"id": ["new"], "t": [1]})
    assert nl.predict(fit, new, **QUIET)["estimate"].item() == pytest.approx(0.5, abs=0.04)
    with pytest.raises(ValueError, match="needs 'n'"):
        nl.predict(fit, new, interval="prediction")
    with pytest.raises(ValueError, match="needs 'n'"):
        build(table.assign(n=table["n"].mask(table.index == 4)))


@pytest.mark.parametrize("seed", range(3))
def test_bins_follow_the_planned_times(seed):
    rng, planned = np.random.default_rng(seed), np.array([0.25, 0.5, 1, 2, 4, 8, 24, 72])
    visit = np.tile(np.arange(8), 40)[rng.random(320) < 0.8]
    assert (bin_numbers(planned[visit] * rng.lognormal(0, 0.04, len(visit)), None) == visit).all()
    assert bin_numbers(np.append(planned[visit], 9), None)[-1] == 5
    assert np.ptp(np.bincount(bin_numbers(rng.exponential(size=600), None))) <= 1
