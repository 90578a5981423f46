import subprocess
import sys
from functools import cache
from pathlib import Path

import matplotlib.text
import numpy as np
import pandas as pd
import pytest
import xarray as xr
from arviz_plots import PlotCollection

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import line, oral_table
from model_templates import one_compartment_oral
from tests.helpers import QUIET, estimates, fit, linear, linear_model, theophylline_fit
from tests.observations import OBSERVATIONS, observed_model

NAMES = ["<b>x</b>", "a$b$", "SEN-%F1.1", "AX/89", "poids (kg) é"]
OF_FITS = [nl.plot_data, nl.plot_fit, nl.plot_diagnostics, nl.plot_vpc, nl.plot_convergence]
KINDS = ["fit", "select", "stepwise", "scan", "sample"]
RESIDUALS = ["additive", "proportional", "combined", "lognormal"]
pytestmark = pytest.mark.filterwarnings("ignore:This posterior has not converged")


@cache
def result_of(kind, residual="additive", censored=False):
    """Results whose covariates, columns and subjects all have awkward names."""
    x = pd.DataFrame(np.random.default_rng(0).standard_normal((25, 5)), columns=NAMES)
    table = oral_table(0, n=25, shift=np.outer(x[NAMES[:2]].sum(axis=1), [0, 0, 0.5]))
    table = table.assign(
        low=censored & (table["y"] < 2),
        y=table["y"].clip(lower=2 * censored),
        id=table["id"].map("<i>${}$".format),
    )
    x.index = table["id"].unique()
    data = nl.Data(
        table.rename(columns={"y": "$\\frac$"}),
        subject="id",
        time="time",
        response="$\\frac$",
        dose="dose",
        censored="low",
        covariates=x,
    )
    model = nl.Model(
        one_compartment_oral,
        data,
        covariates={"V": NAMES[4:]},
        candidates={"CL": NAMES},
        residual=residual,
    )
    options = {"scan": {"by": len}, "sample": {"draws": 100, "tune": 100, "chains": 1}}.get(
        kind, {}
    )
    return getattr(nl, kind)(model, **options, **QUIET)


def plots_of(kind):
    searched = (
        [nl.plot_selection, nl.plot_compare] if kind in ("select", "stepwise", "scan") else []
    )
    return (
        OF_FITS + searched + ([nl.plot_inclusion] if kind in ("select", "scan", "sample") else [])
    )


@pytest.mark.parametrize("censored", [False, True])
@pytest.mark.parametrize("residual", RESIDUALS)
def test_every_plot_under_every_residual(residual, censored):
    # Each posterior compiles its own model, so they take turns at censoring.
    for kind in KINDS[: 4 + (RESIDUALS.index(residual) % 2 != censored)]:
        result = result_of(kind, residual, censored)
        for plot in plots_of(kind):
            assert isinstance(plot(result, backend="none"), PlotCollection)
        found = nl.residuals(result)
        assert np.isfinite(found["npde"]).all() and found["censored"].any() == censored
        assert np.corrcoef(found["individual"], found["response"])[0, 1] > 0.85


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_plots_under_other_observation_models(name):
    result = fit(observed_model(name)[0])
    for plot in OF_FITS:
        plot(result, backend="none")
    assert nl.residuals(result)["npde"].std() == pytest.approx(1, abs=0.12)


@pytest.mark.parametrize("kind", KINDS)
def test_saved_results_come_back_whole_and_names_stay_text(kind, tmp_path):
    result, path = result_of(kind, "additive", True), tmp_path / "résultat.nc"
    nl.save(result, path)
    loaded = nl.load(path)
    pd.testing.assert_frame_equal(nl.summary(loaded), nl.summary(result), check_exact=True)
    if kind == "fit":
        for table in ("individuals", "charges", "iterates"):
            pd.testing.assert_frame_equal(
                getattr(loaded, table), getattr(result, table), check_exact=True
            )
        assert (loaded.convergence, loaded.criteria) == (result.convergence, result.criteria)
    elif kind != "sample":
        pd.testing.assert_frame_equal(loaded.table, result.table, check_exact=True)
        assert loaded.selected == result.selected and set(NAMES[:2]) <= set(result.selected["CL"])
        assert "<b>" not in loaded._repr_html_() and "&lt;b&gt;x" in loaded._repr_html_()
    if nl.plot_inclusion in plots_of(kind):
        pd.testing.assert_series_equal(
            nl.inclusion_probabilities(loaded), nl.inclusion_probabilities(result)
        )
    for plot in plots_of(kind):
        drawn = plot(loaded)
        drawn.savefig(tmp_path / "plot.png", dpi=40)
        texts = [
            each.get_text() for each in drawn.viz["figure"].item().findobj(matplotlib.text.Text)
        ]
        assert not any("a$b$" in text or "<i>$" in text for text in texts)
        xr.testing.assert_allclose(drawn.data, plot(result, backend="none").data)

    with pytest.raises(ValueError, match="template=one_compartment_oral"):
        nl.predict(loaded)
    nl.save(loaded, path)
    whole = nl.load(path, one_compartment_oral)
    pd.testing.assert_frame_equal(
        nl.predict(whole, times=[2], level="individual", **QUIET),
        nl.predict(result, times=[2], level="individual", **QUIET),
    )
    assert nl.simulate(whole, random_seed=1)["$\\frac$"].equals(
        nl.simulate(result, random_seed=1)["$\\frac$"]
    )


@pytest.mark.parametrize("backend", ["plotly", "bokeh"])
def test_other_back_ends(backend, tmp_path):
    for plot in plots_of("select"):
        drawn = plot(result_of("select"), backend=backend)
        assert drawn.backend == backend
    if backend == "plotly":
        assert "&lt;b&gt;x&lt;/b&gt;" in drawn.viz["figure"].item().layout.yaxis.ticktext


def test_numbers_behind_the_plots():
    result = theophylline_fit()
    curves = nl.plot_fit(result, subjects=[3], backend="none").data
    expected = nl.predict(
        result,
        pd.DataFrame({"Subject": 3, "Time": curves["time"]}),
        level="individual",
        interval=None,
    )
    np.testing.assert_allclose(curves["individual"], expected["estimate"])
    np.testing.assert_array_equal(
        nl.plot_data(result, backend="none").data["y"], result.model.data.table["conc"]
    )
    iterates = nl.plot_convergence(result, backend="none").data["value"]
    np.testing.assert_allclose(
        iterates.isel(chain=0, iteration=-1).to_series(),
        estimates(result)[iterates["quantity"].values],
        rtol=0.15,
    )

    selection = result_of("select")
    delta = nl.plot_compare(selection, backend="none").data["delta"]
    admitted = selection.table.query("refused == ''")["ebic"]
    np.testing.assert_allclose(delta, np.sort(admitted) - selection.criterion)
    assert (
        nl.plot_selection(result_of("stepwise"), backend="none")
        .data["chosen"]
        .sel(param="CL", covariate="a$b$")
        == 1
    )
    places = pd.DataFrame(
        {
            "marker": NAMES,
            "chromosome": ["10", "2", "2", "10", "2"],
            "position": [5, 100, 50, 1, 10],
        }
    )
    along = nl.plot_inclusion(selection, result_of("sample"), positions=places, backend="none").data
    assert list(along["covariate"][np.argsort(along["x"].values)].values) == [
        NAMES[at] for at in (4, 2, 1, 3, 0)
    ]
    np.testing.assert_array_equal(along["probability"][:, 0], nl.inclusion_probabilities(selection))


def test_vpc_numbers():
    table, x = linear(0, n=100)
    result = fit(
        linear_model(
            table,
            x.assign(side=x["x0"] > 0),
            line.replace(b=nl.Param(1, random=False)),
            covariates={"a": ["x0"]},
        )
    )
    found = nl.plot_vpc(result, stratify="side", backend="none").data
    medians = table.groupby([(x["x0"] > 0)[table["id"]].to_numpy(), "time"])["y"].median()
    np.testing.assert_allclose(found["observed"].sel(statistic="50%"), medians)
    corrected, rows = (
        nl.plot_vpc(result, prediction_corrected=True, bins=[3.5], backend="none").data,
        nl.residuals(result).query("time == 4"),
    )
    expected = (rows["response"] * rows["population"].median() / rows["population"]).quantile(0.95)
    assert corrected["observed"].sel(statistic="95%")[-1] == pytest.approx(expected)
    shares = nl.plot_vpc(fit(reference.theophylline(limit=2)), bins=1, backend="none").data.sel(
        statistic="censored"
    )
    assert shares["lower"] < shares["observed"].item() == 15 / 120 < shares["upper"]


def test_tables_are_identical_in_a_new_process(tmp_path):
    nl.save(result_of("select"), tmp_path / "saved.nc")
    program = (
        "import sys, pmnlme as nl; s = nl.load(sys.argv[1]); "
        "print(ascii(nl.summary(s).to_csv() + s.table.to_csv()))"
    )
    printed = subprocess.run(
        [sys.executable, "-c", program, tmp_path / "saved.nc"],
        capture_output=True,
        text=True,
        check=True,
    ).stdout
    assert printed.strip() == ascii(
        nl.summary(result_of("select")).to_csv() + result_of("select").table.to_csv()
    )


def test_format_1_still_opens():
    path = Path(__file__).parent / "fixtures" / "format_1.nc"
    selection = nl.load(path, line)
    assert selection.selected == {"a": ["x0", "x2"]}
    assert selection.best.loglik == pytest.approx(fit(selection.best.model).loglik, abs=0.01)
    for plot in plots_of("select"):
        plot(nl.load(path), backend="none")


def test_event_records_survive_a_file(tmp_path):
    result = fit(reference.phenobarbital(covariates={"V": {"log(WT)": 1}}))
    nl.save(result, tmp_path / "saved.nc")
    loaded = nl.load(tmp_path / "saved.nc", result.model.template)
    assert (
        nl.compare({"a": result, "b": loaded})["delta"].max() == 0
        and fit(loaded.model).loglik == result.loglik
    )


def test_bad_files_and_other_templates_are_refused(tmp_path):
    path, other = tmp_path / "saved.nc", tmp_path / "other.nc"
    nl.save(fit(linear_model(*linear(0))), path)
    steeper = nl.template(**line.params)(lambda time, a, b: a + 1.01 * b * time)
    for template in (steeper, line.replace(b=nl.Param(1, "log")), one_compartment_oral):
        with pytest.raises(ValueError, match="different template"):
            nl.load(path, template)
    writers = {
        "cut off": lambda: other.write_bytes(path.read_bytes()[:20_000]),
        "not a netCDF": lambda: other.write_text("a,b\n1,2\n"),
        "not written by": lambda: xr.Dataset({"a": 1}).to_netcdf(other),
        "format 3.*Upgrade": lambda: xr.Dataset(attrs={"pmnlme_format": 3}).to_netcdf(other),
    }
    for message, write in writers.items():
        write()
        with pytest.raises(ValueError, match=message):
            nl.load(other)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "saved.nc"
    nl.save(theophylline_fit(), path)
    before = path.read_bytes()

    def full_disk(self, scratch, **_):
        scratch.write_bytes(b"half")
        raise OSError("no space")

    monkeypatch.setattr(xr.DataTree, "to_netcdf", full_disk)
    with pytest.raises(OSError, match="no space"):
        nl.save(theophylline_fit(), path)
    assert path.read_bytes() == before and list(tmp_path.iterdir()) == [path]
