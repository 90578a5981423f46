"""A posterior as users handle it: sliced, copied, interrupted, and given to ArviZ and PyMC."""

import copy
import gc
import os
import pickle
import signal
import threading
import weakref
from functools import cache

import arviz as az
import numpy as np
import nutpie
import pandas as pd
import pymc as pm
import pytest
import xarray as xr

import pmnlme as nl
from benchmarks.designs import as_data, line
from pmnlme.bayes import effects as effects_module
from tests.helpers import QUIET, linear, linear_model

LIMIT = 3.0
BRIEF = {"draws": 40, "tune": 60, "chains": 2, "cores": 1, **QUIET}
pytestmark = [
    pytest.mark.slow,
    pytest.mark.filterwarnings("ignore:This posterior has not converged"),
]


@cache
def censored_model():
    """Two near twins compete for the intercept, and the slope has no random effect."""
    table, x = linear(0, n=16, q=4)
    table = table.assign(low=table["y"] < LIMIT, y=table["y"].clip(lower=LIMIT))
    x = x.assign(x1=x["x0"] + 0.2 * x["x1"]).rename(columns={"x2": "x0, x1"})
    return nl.Model(
        line.replace(b=nl.Param(1, random=False)),
        as_data(table, x, censored="low"),
        candidates={"a": x.columns, "b": ["x3"]},
        priors={"inclusion": (2, 2)},
    )


@cache
def posterior():
    return nl.sample(censored_model(), adjust=False, **BRIEF | {"chains": 3})


@cache
def plain_model():
    return linear_model(*linear(0, n=6))


def held(idata, chains, draws):
    """The set of (param, covariate) in each of these draws, read from the documented group."""
    effects = idata["effects"]
    names = list(zip(effects["param"].values, effects["covariate"].values, strict=True))
    which = effects["which"].values
    return [[{names[at] for at in which[c, d] if at >= 0} for d in draws] for c in chains]


SLICES = {
    "burn-in": (lambda x: x.sel(draw=slice(10, None)), range(3), range(10, 40)),
    "twice": (
        lambda x: x.sel(draw=slice(10, 29)).sel(draw=slice(20, None)),
        range(3),
        range(20, 30),
    ),
    "thinned back": (lambda x: x.isel(draw=slice(None, None, -3)), range(3), range(39, -1, -3)),
    "two chains": (lambda x: x.sel(chain=[2, 0]).sel(chain=[2]), [2], range(40)),
    "one chain": (lambda x: x.sel(chain=1), [1], range(40)),
    "one draw": (lambda x: x.isel(chain=2, draw=7, drop=True), [2], [7]),
    "one group": (
        lambda x: x.assign(posterior=x["posterior"].isel(chain=[0, 2], draw=[5, 5, 9])),
        [0, 2],
        [5, 5, 9],
    ),
    "deep copy": (copy.deepcopy, range(3), range(40)),
    "pickle": (lambda x: pickle.loads(pickle.dumps(x.isel(draw=slice(5)))), range(3), range(5)),
}


def check_slice(part, whole, chains, draws):
    """The tables of a slice against sums over those draws of the whole."""
    own = whole["posterior"].isel(chain=list(chains), draw=list(draws))
    assert nl.summary(part).loc["a", "estimate"] == pytest.approx(float(own["a"].mean()))
    sets, found = held(whole, chains, draws), nl.inclusion_probabilities(part)
    if len(draws) == whole["posterior"].sizes["draw"]:
        expected = whole["inclusion"]["probability"].values[list(chains)].mean(axis=0)
    else:
        expected = [np.mean([[key in each for each in row] for row in sets]) for key in found.index]
    np.testing.assert_allclose(found, expected)
    groups = nl.inclusion_groups(part)
    twins = groups[groups["size"] == 2].iloc[0]
    shares = [np.mean([bool(each & {("a", "x0"), ("a", "x1")}) for each in row]) for row in sets]
    assert twins["probability"] == pytest.approx(np.mean(shares))
    assert twins["chain_range"] == pytest.approx(np.ptp(shares))
    for row in groups[groups["size"] == 1].itertuples():
        assert row.probability == pytest.approx(
            np.mean([[(row.param, row.lead) in each for each in chain] for chain in sets])
        )
    counts = pd.Series([frozenset(each) for row in sets for each in row]).value_counts(True)
    np.testing.assert_allclose(nl.commonest_supports(part)["probability"], counts[:20])
    return own


@pytest.mark.parametrize("name", SLICES)
def test_a_slice_outlives_its_posterior_and_is_honoured(name, tmp_path):
    cut, chains, draws = SLICES[name]
    part = cut(posterior())
    own = check_slice(part, posterior(), chains, draws)
    intercepts = nl.predict(part, times=[0], level="individual", interval=None)["estimate"]
    np.testing.assert_allclose(intercepts, own["phi"].mean(("chain", "draw"))[:, 0])
    assert len(nl.simulate(part, replicates=2, **QUIET)) == 2 * part["observed_data"].sizes["obs"]
    nl.plot_convergence(part, backend="none")
    if name in ("burn-in", "one draw", "one group"):
        nl.save(part, tmp_path / "part.nc")
        loaded = nl.load(tmp_path / "part.nc", censored_model().template).copy()
        gc.collect()
        check_slice(loaded, posterior(), chains, draws)
        pd.testing.assert_frame_equal(nl.residuals(loaded), nl.residuals(part))


def test_a_slice_of_a_file_needs_the_template_only_to_simulate(tmp_path):
    first, second = tmp_path / "whole.nc", tmp_path / "part.nc"
    nl.save(posterior(), first)
    cut, chains, draws = SLICES["burn-in"]
    nl.save(cut(nl.load(first)), second)
    check_slice(nl.load(second), posterior(), chains, draws)
    with pytest.raises(ValueError, match=r"other draws.*template=line"):
        nl.residuals(nl.load(second))
    pd.testing.assert_frame_equal(
        nl.residuals(nl.load(second, censored_model().template)), nl.residuals(cut(posterior()))
    )


def test_a_model_lives_only_as_long_as_its_draws(tmp_path):
    model = censored_model().replace()
    idata, alive = nl.sample(model, **BRIEF | {"draws": 5, "tune": 5}), weakref.ref(model)
    part = idata.isel(draw=slice(2, None))
    idata.to_netcdf(tmp_path / "arviz.nc")
    assert az.extract(part, var_names="a").size == 6
    del model, idata
    gc.collect()
    assert len(nl.predict(part, times=[1], **QUIET)) == 16
    del part
    gc.collect()
    assert alive() is None


@pytest.mark.parametrize("cut", [{"subject": slice(None, None, -1)}, {"subject": slice(5)}])
def test_a_slice_of_the_subjects_is_refused(cut):
    with pytest.raises(ValueError, match="only by chain and draw"):
        nl.predict(posterior().isel(cut))


def test_replicates_are_censored_like_the_data():
    replicates = posterior()["posterior_predictive"]["y"]
    share = (posterior()["observed_data"]["y"] == LIMIT).mean()
    assert replicates.min() == LIMIT and share > 0.08
    assert float((replicates == LIMIT).mean()) == pytest.approx(float(share), abs=0.04)


def check_labels(idata):
    table = az.summary(idata, var_names=["phi", "omega"], kind="stats", round_to="none")["mean"]
    means = idata["posterior"]["phi"].mean(("chain", "draw")).to_series()
    assert means.index.levshape[1] > 1
    np.testing.assert_allclose(table[[f"phi[{s}, {p}]" for s, p in means.index]], means)


def test_pm_sample_on_the_generated_model_has_right_labels_and_no_padding():
    with nl.to_pymc(plain_model()):
        idata = pm.sample(10, tune=10, chains=2, cores=1, quiet=True, nuts_sampler="pymc")
    check_labels(idata)
    assert nl.summary(idata.sel(chain=1)).loc["b", "estimate"] == idata["posterior"]["b"][1].mean()


@pytest.mark.parametrize("report", [nl.summary, nl.predict, nl.inclusion_probabilities, nl.save])
def test_padded_draws_are_refused(report, tmp_path):
    idata = posterior().copy(deep=True)
    for values in idata["posterior"].data_vars.values():
        values[1, 30:] = np.nan
    with pytest.raises(ValueError, match=r"NaN.*\[40, 30, 40\]"):
        report(idata, *[tmp_path / "padded.nc"] * (report is nl.save))


def interrupt_at(chain, step):
    def callback(trace, draw):
        callback.steps += 1
        if (draw.chain, draw.draw_idx) == (chain, step):
            signal.raise_signal(signal.SIGINT)

    callback.steps = 0
    return callback


def test_an_interrupt_ends_every_chain():
    callback = interrupt_at(0, 79)
    with pytest.warns(UserWarning, match="20 draws from 1 of the 2 chains"):
        idata = nl.sample(censored_model(), callback=callback, **BRIEF)
    assert callback.steps == 80 and idata["log_likelihood"]["y"].shape[:2] == (1, 20)
    assert np.isfinite(nl.summary(idata)).all(axis=None)
    for options in ({}, {"discard_tuned_samples": False}):
        with pytest.raises(KeyboardInterrupt):
            nl.sample(censored_model(), callback=interrupt_at(0, 10), **BRIEF, **options)


def test_an_interrupted_nutpie_gives_the_draws_so_far(monkeypatch):
    run, sent, calls = nutpie.sample, threading.Event(), []

    def interrupted(compiled, **settings):
        def progress(chains):
            if max(each.finished_draws for each in chains) > 200 and not sent.is_set():
                sent.set()
                os.kill(os.getpid(), signal.SIGINT)

        calls.append(settings)
        return run(compiled, **settings | {"progress_callback": progress, "progress_rate": 10})

    monkeypatch.setattr(nutpie, "sample", interrupted)
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {3, 5}, raising=False)
    with pytest.warns(UserWarning, match="interrupted"):
        idata = nl.sample(
            plain_model(),
            draws=100_000,
            tune=100,
            initvals={"omega": [1, 1]},
            var_names=["a"],
            nuts_sampler="nutpie",
            random_seed=np.random.RandomState(0),
            progressbar=False,
        )
    assert calls[0]["cores"] == 2 and 100 <= idata["posterior"].sizes["draw"] < 100_000
    for group in ("posterior", "log_likelihood", "posterior_predictive"):
        assert all(np.isfinite(each).all() for each in idata[group].data_vars.values())
    check_labels(idata)


def test_a_start_that_an_adjustment_leaves_too_short_is_refused():
    with pytest.raises(ValueError, match=r"'omega' the shape \(1,\).*\(2,\)"):
        nl.sample(censored_model(), initvals={"omega": [2]}, **BRIEF)


def test_the_arguments_of_pm_sample_work_with_candidates(tmp_path, monkeypatch):
    starts = []
    idata = nl.sample(
        censored_model(),
        var_names=["a", "included_a", "slab_a", "included_b", "slab_b"],
        idata_kwargs={"log_likelihood": True},
        adjust=False,
        initvals=[{"omega": [2]}, None],
        discard_tuned_samples=False,
        keep_warning_stat=True,
        compute_convergence_checks=True,
        nuts_sampler=None,
        nuts={"max_treedepth": 3},
        callback=lambda trace, draw: starts.append(draw.chain),
        **BRIEF | {"random_seed": np.random.RandomState(0)},
    )
    assert len(starts) == 200 and idata["sample_stats"]["tree_depth"].max() <= 3
    assert set(idata["warmup_posterior"].data_vars) == set(idata["posterior"].data_vars)
    assert az.loo(idata).n_data_points == idata["observed_data"].sizes["obs"]
    nl.save(idata, tmp_path / "saved.nc")
    xr.testing.assert_equal(nl.load(tmp_path / "saved.nc")["posterior"], idata["posterior"])

    # With the effects stored in full PyMC can replicate the data, and without them it must not.
    quick = {"compile_kwargs": {"mode": "FAST_COMPILE"}, **QUIET}
    monkeypatch.setattr(effects_module, "_MOST_DENSE", 0)
    sparse = nl.sample(censored_model(), adjust=False, **BRIEF)
    with nl.to_pymc(censored_model(), adjust=False):
        again = pm.sample_posterior_predictive(idata, **quick)
        with pytest.raises(ValueError, match=r"from their prior.*var_names=\['included_a'"):
            pm.sample_posterior_predictive(sparse, **quick)
    own, other = (each["posterior_predictive"]["y"].clip(LIMIT) for each in (idata, again))
    assert abs((own - other).mean(("chain", "draw"))).max() < 0.7


@pytest.mark.parametrize(
    "options",
    [
        {"var_names": ["nothing"]},
        {"initvals": {"mu": 1}},
        {"initvals": [{}]},
        {"idata_kwargs": {"dims": {"omega": ["other"]}}},
        {"return_inferencedata": False},
        {"nuts_sampler": "nutpie"},
        {"init": "advi"},
        {"step": []},
        {"draws": 0},
        {"drawz": 20},
    ],
)
def test_other_arguments_are_refused_before_sampling(options, monkeypatch):
    monkeypatch.setattr(pm, "sample", None)
    with pytest.raises(ValueError, match=next(iter(options))):
        nl.sample(censored_model(), **BRIEF | options)


def test_a_random_state_seeds_every_verb():
    model = linear_model(*linear(0, n=12), candidates={"a": ["x0", "x1"]})

    def tables():
        quiet = {"random_seed": np.random.RandomState(0), "progressbar": False}
        fit = nl.fit(model, **quiet)
        results = [fit, nl.bootstrap(fit, replicates=3, **quiet), nl.scan(model, len, **quiet)]
        results += [verb(model, **quiet) for verb in (nl.select, nl.stepwise)]
        return [*map(nl.summary, results), nl.predict(fit, **quiet), nl.simulate(fit, **quiet)]

    for one, other in zip(tables(), tables(), strict=True):
        pd.testing.assert_frame_equal(one, other)
