"""Prediction, simulation, plots and files of models with levels or autocorrelated errors."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import pmnlme as nl
from benchmarks.designs import as_data, line, long_table
from benchmarks.trials import dense_moments, linear_model, linear_trial
from tests.helpers import QUIET, estimates, fit

TABLE, MARKERS = linear_trial(1)
KINSHIP = nl.kinship(MARKERS)
LEVELS = [nl.Level("line", ["b"]), nl.Level("line", ["a"], kinship=KINSHIP), nl.Level("tray", "a")]
AUTOCORRELATED = nl.Gaussian("additive", autocorrelated=True)
# A fitted plant, and new plants of a fitted line, of one that only the kinship has, in a new tray.
NEW = pd.DataFrame(
    {
        "id": [0, 100, 101, 102],
        "line": ["L0", "L7", "L22", "L7"],
        "tray": [TABLE["tray"].iloc[0], 1, 2, 99],
        "x": [TABLE["x"].iloc[0], 0.5, -1, 0],
        "time": [6.0, 1, 2, 3],
    }
)


@cache
def fitted():
    return fit(linear_model(TABLE, LEVELS, tables={"line": MARKERS}))


def dense_prediction(seen, new):
    """The mean and standard deviation of the curve at `new`, given the responses `seen`."""
    values, count = estimates(fitted()), len(seen)
    mean, covariance = dense_moments(pd.concat([seen, new]), LEVELS, values.to_dict())
    signal = dense_moments(pd.concat([seen, new]), LEVELS, {**values, "sigma_add": 0})[1]
    weights = np.linalg.solve(covariance[:count, :count], signal[:count, count:]).T
    left = np.diag(signal[count:, count:] - weights @ signal[:count, count:])
    return mean[count:] + weights @ (seen["y"] - mean[:count]), np.sqrt(left)


def test_individual_predictions_use_every_level_that_is_known():
    found = nl.predict(fitted(), NEW, level="individual", draws=4000, **QUIET)
    mean, sd = dense_prediction(TABLE, NEW)
    np.testing.assert_allclose(found["estimate"], mean, atol=5e-3)
    # The intervals also carry the uncertainty of the estimates.
    assert ((found["upper"] - found["lower"]) / (3.92 * sd)).between(0.93, 1.25).all()
    values, typical = estimates(fitted()), nl.predict(fitted(), NEW, interval=None)
    np.testing.assert_allclose(
        typical["estimate"], dense_moments(NEW, LEVELS, values.to_dict())[0], rtol=1e-9
    )


@pytest.mark.parametrize("row", range(len(NEW)))
def test_a_new_response_informs_its_subject(row):
    new = NEW.iloc[[row]]
    seen = new.assign(time=5.0, y=15.0)
    found = nl.predict(fitted(), seen, times=new["time"], level="individual", interval=None)
    mean, sd = dense_prediction(pd.concat([TABLE, seen]), new)
    assert found["estimate"].item() == pytest.approx(mean.item(), abs=0.15 * sd.item())


def test_rows_with_no_subject_are_answered_in_their_order():
    new = pd.DataFrame({"line": MARKERS.index[::-1], "tray": 1, "x": 0.0, "id": range(100, 125)})
    found = nl.predict(fitted(), new.drop(columns="id"), times=[2], level="individual", **QUIET)
    expected = dense_prediction(TABLE, new.assign(time=2.0))[0]
    np.testing.assert_allclose(found["estimate"], expected, atol=5e-3)


def test_genotypes_to_predict_are_of_groups_and_not_of_subjects():
    numbered = MARKERS.set_axis(pd.Index(range(25), name="subject"))
    table = TABLE.assign(line=TABLE["line"].str[1:].astype(int))
    levels = [nl.Level("line", "a", kinship=nl.kinship(numbered))]
    for tables in (None, {"line": numbered}):
        result = fit(linear_model(table, levels, tables=tables, covariates=None))
        found, expected = (
            nl.predict(result, new, times=[0], level="individual", interval=None)["estimate"]
            for new in (numbered.loc[[21, 22]], pd.DataFrame({"line": [21, 22]}))
        )
        assert found.tolist() == expected.tolist() and found.std() > 0


def test_a_new_response_joins_the_autocorrelated_series_of_its_subject():
    table = linear_trial(2, tau=1.0)[0]
    result, own = fit(linear_model(table, [], residual=AUTOCORRELATED)), table[table["id"] == 3]
    seen = own.iloc[-1:].assign(time=own["time"].max() + 0.1, y=own["y"].iloc[-1] + 1)
    found, expected = (
        nl.predict(result, new, times=[6], level="individual", interval=None)["estimate"].item()
        for new in (seen, pd.concat([own, seen]).assign(id=999))
    )
    assert found == pytest.approx(expected, abs=1e-3)
    with pytest.raises(ValueError, match="another observation at this time"):
        nl.predict(result, pd.concat([seen, seen]).assign(id=999), level="individual")


def test_a_label_that_is_unknown_or_not_given_has_no_effect():
    stranger = pd.DataFrame({"line": ["other"], "tray": [99], "x": [1.0]})
    typical = nl.predict(fitted(), stranger, times=[2], interval=None)["estimate"].item()
    options = {"times": [2], "level": "individual", "interval": None}
    with pytest.warns(UserWarning, match="need the column 'line'"):
        unlabelled = nl.predict(fitted(), stranger[["x"]], **options)
    for own in (unlabelled, nl.predict(fitted(), stranger, **options)):
        assert own["estimate"].item() == pytest.approx(typical)
    one, other = (nl.predict(fitted(), stranger.assign(tray=x), **options) for x in (1, "001"))
    assert one["estimate"].item() == other["estimate"].item() != typical
    with pytest.raises(ValueError, match="fitted with another line"):
        nl.predict(fitted(), stranger.assign(id=0), **options)


def test_npde_of_long_series_are_nearly_independent():
    rng, times = np.random.default_rng(0), np.linspace(0, 10, 700)
    y = rng.normal(3, 2, (12, 1)) + rng.normal(2, 0.5, (12, 1)) * times + rng.normal(size=(12, 700))
    npde = nl.residuals(fit(nl.Model(line, as_data(long_table(times, y)))))["npde"]
    assert abs(npde.autocorr()) < 0.05 and npde.std() == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("new", [False, True], ids=["the fitted design", "a new one"])
def test_simulations_have_the_dense_covariance(new):
    table = TABLE[TABLE["id"] < 12]
    table = table.assign(line=table["line"].replace({"L1": "L21", "L2": "L23"})) if new else table
    model = linear_model(TABLE if new else table, LEVELS, residual=AUTOCORRELATED)
    values = {**estimates(fitted()), "autocorrelation_time": 1.5}
    drawn = nl.simulate(model, table if new else None, params=values, replicates=6000, **QUIET)
    y, (mean, covariance) = (
        drawn["y"].to_numpy().reshape(6000, -1),
        dense_moments(table, LEVELS, values),
    )
    # Whitening shows an error in the small residual part as clearly as one in the groups'.
    white = np.linalg.solve(np.linalg.cholesky(covariance), (y - mean).T)
    np.testing.assert_allclose(white @ white.T / 6000, np.eye(len(mean)), atol=0.07)


def test_a_simulation_needs_the_groups_of_new_subjects():
    with pytest.raises(ValueError, match="need the column 'tray'"):
        nl.simulate(fitted(), NEW.drop(columns="tray"))


def test_npde_are_standard_and_independent_within_groups():
    table, levels = linear_trial(5, lines=100, tau=2.0)[0], [nl.Level("line", ["a", "b"])]
    right = fit(linear_model(table, levels, residual=AUTOCORRELATED))
    found = nl.residuals(right).join(table["line"])
    assert abs(found["npde"].mean()) < 0.1 and found["npde"].std() == pytest.approx(1, abs=0.06)
    totals = found.groupby("line")["npde"].agg(lambda each: each.sum() / len(each) ** 0.5)
    assert totals.std() == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize("name", ["fit", "diagnostics", "vpc", "convergence", "data"])
def test_plots_draw(name, tmp_path):
    getattr(nl, f"plot_{name}")(fitted()).savefig(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").stat().st_size > 10_000


def test_a_file_keeps_the_levels(tmp_path):
    nl.save(fitted(), tmp_path / "fit.nc")
    bare, whole = nl.load(tmp_path / "fit.nc"), nl.load(tmp_path / "fit.nc", template=line)
    for table in (nl.summary, nl.group_effects, nl.variance_shares, nl.residuals):
        pd.testing.assert_frame_equal(table(bare), table(fitted()), check_index_type=False)
    pd.testing.assert_frame_equal(
        *(nl.predict(each, NEW, level="individual", **QUIET) for each in (whole, fitted()))
    )
    assert fit(whole.model).loglik == pytest.approx(fitted().loglik, abs=0.01)
    nl.save(bare, tmp_path / "again.nc")
    assert nl.load(tmp_path / "again.nc", template=line).model.levels[1].kinship.equals(KINSHIP)


def test_a_file_keeps_the_autocorrelation(tmp_path):
    result = fit(linear_model(linear_trial(2, tau=1.0)[0], [], residual=AUTOCORRELATED))
    nl.save(result, tmp_path / "fit.nc")
    again = nl.load(tmp_path / "fit.nc", template=line)
    assert fit(again.model).loglik == pytest.approx(result.loglik, abs=0.01)


def test_the_tables_of_levels_need_levels():
    with pytest.raises(ValueError, match="no levels"):
        nl.group_effects(fit(linear_model(TABLE, [])))
