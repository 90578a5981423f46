"""Files: nothing changes in them, old ones open, and large ones stay within reach."""

import json
import stat
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import pmnlme as nl
from benchmarks.designs import as_data, line, long_table
from tests.fixtures.format_1 import values
from tests.helpers import QUIET, fit, linear, linear_model
from tests.test_draws import check_labels, check_slice
from tests.test_report import plots_of

FIXTURES = Path(__file__).parent / "fixtures"
AWKWARD = ["a, b", "é/ü", "<i>", "007", "a b", "x[1]", "1e3", "漢字", "'q'", "p: q; r"]
pytestmark = pytest.mark.filterwarnings("ignore:This posterior has not converged")


def random_result(kind, seed):
    """Of a random design, labelling and model."""
    rng = np.random.default_rng([seed, len(kind)])
    count, names = int(rng.integers(12, 20)), list(rng.choice(AWKWARD, 4, replace=False))
    table, x = linear(seed, n=count, q=3, effects=(rng.choice([0, 2]),))
    x = x.assign(site=np.resize(rng.choice(AWKWARD[:3], 2, replace=False), count))
    x.columns = names
    labels = [
        rng.permutation(count) * 7 - 20,
        np.arange(count) + 0.5,
        np.array([f"{rng.choice(AWKWARD)} {at}" for at in range(count)]),
    ][seed % 3]
    limit = table["y"].quantile(0.15) if rng.random() < 0.5 else -np.inf
    table = table.assign(id=labels[table["id"]], low=table["y"] < limit, y=table["y"].clip(limit))
    model = nl.Model(
        line.replace(b=nl.Param(1, random=kind == "sample" or bool(rng.random() < 0.5))),
        as_data(table.sample(frac=1, random_state=seed), x.set_axis(labels), censored="low"),
        covariates={"b": {names[2]: rng.choice([None, 0.1])}},
        candidates={"a": names},
        covariance=rng.choice(["diagonal", "full"]),
    )
    options = {"scan": {"by": len}, "sample": {"draws": 20, "tune": 20, "chains": 2, "cores": 1}}
    return getattr(nl, kind)(model, **options.get(kind, {}), **QUIET)


def tables(result, attached):
    found = [nl.summary(result), nl.residuals(result)]
    if isinstance(result, nl.Fit):
        found += [result.individuals, result.charges, result.iterates, result.shrinkage.to_frame()]
    elif isinstance(result, nl.Selection):
        found += [result.table, result.best.individuals, pd.DataFrame([result.selected])]
    else:
        found += [nl.inclusion_groups(result), nl.commonest_supports(result)]
    if getattr(result, "inclusion", None) is not None:
        found.append(nl.inclusion_probabilities(result).to_frame())
    if attached:
        found += [
            nl.predict(result, times=[1.5], level="individual", draws=20, **QUIET),
            nl.predict(result, interval="prediction", draws=20, **QUIET),
            nl.simulate(result, **QUIET)[["y", "low"]],
        ]
    return found


@pytest.mark.parametrize(
    ("kind", "seed"),
    [
        ("fit", 0),
        ("fit", 1),
        ("fit", 2),
        ("select", 3),
        ("stepwise", 4),
        ("scan", 5),
        ("sample", 8),
    ],
)
def test_a_save_and_load_changes_nothing(kind, seed, tmp_path):
    result, path = random_result(kind, seed), tmp_path / "saved.nc"
    expected, loaded = tables(result, True), result
    for template in (None, line):
        nl.save(loaded, path)
        loaded = nl.load(path, template)
        for one, other in zip(tables(loaded, template), expected, strict=False):
            pd.testing.assert_frame_equal(one, other, rtol=1e-12)
        xr.testing.assert_equal(*(getattr(each, "idata", each) for each in (loaded, result)))


@pytest.mark.parametrize("kind", ["selection", "posterior"])
def test_files_of_format_1_open_whole(kind, tmp_path):
    path = FIXTURES / f"format_1_{kind}.nc"
    recorded = json.loads((FIXTURES / "format_1_values.json").read_text())[kind]
    for plot in plots_of("select" if kind == "selection" else "sample"):
        plot(nl.load(path), backend="none")
    nl.save(nl.load(path), tmp_path / "again.nc")
    for each in (path, tmp_path / "again.nc"):
        for name, table in values(nl.load(each, line)).items():
            pd.testing.assert_frame_equal(pd.DataFrame(table), pd.DataFrame(recorded[name]))


def test_a_posterior_of_format_1_can_be_sliced_and_tabled():
    whole = nl.load(FIXTURES / "format_1_posterior.nc")
    check_labels(whole)
    assert whole["posterior_predictive"]["y"].min() == 2
    check_slice(whole.sel(draw=slice(5, 19)), whole, [0, 1], range(5, 20))
    check_slice(whole.sel(chain=1), whole, [1], range(30))


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_replaced_file_keeps_its_mode_and_its_links(mode, tmp_path):
    path, link = tmp_path / "saved.nc", tmp_path / "link.nc"
    path.touch()
    path.chmod(mode)
    link.symlink_to(path)
    nl.save(fit(linear_model(*linear(0))), link)
    assert stat.S_IMODE(path.stat().st_mode) == mode and link.is_symlink()
    assert nl.load(path).converged


def test_a_large_result_is_saved_a_block_at_a_time(tmp_path):
    """200 simulations of these data would take 96 MB for each copy."""
    rng, times = np.random.default_rng(0), np.arange(6.0)
    y = rng.normal(3, 1, (10_000, 1)) + 2 * times + rng.normal(0, 0.5, (10_000, 6))
    table = long_table(times, y.clip(min=2.5)).assign(low=(y < 2.5).ravel())
    result = fit(nl.Model(line.replace(b=2), as_data(table, censored="low")))
    tracemalloc.start()
    nl.save(result, tmp_path / "large.nc")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200e6
    loaded = nl.load(tmp_path / "large.nc")
    errors = nl.residuals(loaded)["npde"]
    assert abs(errors.mean()) < 0.02 and errors.std() == pytest.approx(1, abs=0.02)
    assert nl.plot_vpc(loaded, backend="none").data["outside"].mean() < 0.25
    drawn = nl.plot_fit(loaded, subjects=range(5), backend="none").data
    own = result.individuals["mode"].to_numpy()[drawn["subject"]]
    np.testing.assert_allclose(drawn["individual"], own + 2 * drawn["time"])
    assert nl.load(tmp_path / "large.nc", result.model.template).loglik == result.loglik
