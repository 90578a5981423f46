"""Selection among markers that are held once for each group."""

import tracemalloc
from functools import cache

import numpy as np
import pandas as pd
import pytest

import pmnlme as nl
from benchmarks.designs import as_data, line
from benchmarks.trials import linear_model, linear_trial, related_markers
from tests.helpers import QUIET, estimates, fit

TABLE, MARKERS = linear_trial(3, lines=100)
TABLE = TABLE.assign(y=TABLE["y"] + 2.5 * MARKERS.loc[TABLE["line"], "m77"].to_numpy())
LEVELS = [nl.Level("line", ["a", "b"]), nl.Level("line", "a", kinship=nl.kinship(MARKERS))]
BY_PLANT = TABLE.groupby("id")[["line"]].first().join(MARKERS, on="line").drop(columns="line")


def searched(tables=None, levels=LEVELS, columns=MARKERS.columns):
    tables = {"line": MARKERS} if tables is None else tables
    return linear_model(TABLE, levels, tables=tables, candidates={"a": columns})


@cache
def selection():
    return nl.select(searched(), **QUIET)


def test_levels_keep_relatives_and_replicates_from_becoming_markers():
    assert selection().selected == {"a": ["m77"]}
    assert len(nl.select(searched(levels=[]), adjust=False, **QUIET).selected["a"]) > 3
    assert nl.select(searched(), search=False, **QUIET).selected == {"a": ["m77"]}
    refit = fit(linear_model(TABLE, LEVELS, tables=BY_PLANT, covariates={"a": ["x", "m77"]}))
    assert selection().best.loglik == pytest.approx(refit.loglik, abs=0.01)
    np.testing.assert_allclose(nl.summary(selection()), nl.summary(refit), atol=0.02)


@pytest.mark.parametrize("levels", [[], LEVELS], ids=["no level", "levels"])
def test_markers_by_group_give_what_their_copies_give(levels):
    one, other = (
        nl.select(searched(tables, levels), min_carriers=1, **QUIET) for tables in (None, BY_PLANT)
    )
    assert one.selected == other.selected
    assert one.criterion == pytest.approx(other.criterion, abs=0.05)


def test_a_kinship_can_explain_every_marker_away():
    for seed in range(4):
        table, markers = linear_trial(seed, lines=60)
        options = {"tables": {"line": markers}, "candidates": {"a": markers.columns}}
        levels = [nl.Level("line", "a", kinship=nl.kinship(markers)), nl.Level("line", "a")]
        assert len(nl.select(linear_model(table, levels, **options), **QUIET).selected["a"]) < 2


def test_candidates_of_a_few_groups_mix_with_those_of_subjects():
    sites = pd.DataFrame({"altitude": [1.0, 4, 2, 8, 5, 7]}, pd.Index(range(6), name="tray"))
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(300, 5))).add_prefix("z")
    table = TABLE.assign(y=TABLE["y"] + 3 * sites["altitude"].to_numpy()[TABLE["tray"]])
    options = {"tables": {"tray": sites, "id": noise}, "covariates": {"a": noise.columns}}
    for terms in (["altitude"], ["x > 0", "altitude", "I(altitude > 6)"]):
        model = linear_model(table, [], candidates={"a": terms}, **options)
        assert "altitude" in nl.stepwise(model, **QUIET).selected["a"]
        design, plants = model.candidate_designs["a"], table.groupby("id").first()
        assert len(design.values) <= 12 and list(design.terms) == terms
    altitude = sites["altitude"].to_numpy()[plants["tray"]]
    np.testing.assert_array_equal(
        design.by_subject(slice(None)).T, [plants["x"] > 0, altitude, altitude > 6]
    )


def test_scan_and_stepwise_keep_the_levels():
    groups = pd.Series(np.arange(200) // 50, MARKERS.columns)
    scanned = nl.scan(searched(), groups, **QUIET)
    assert scanned.criterion == pytest.approx(selection().criterion, abs=0.05)
    stepped = nl.stepwise(searched(columns=["m3", "m77", "m120"]), **QUIET)
    assert stepped.selected == {"a": ["m77"]} and "omega[a | kinship]" in estimates(stepped)


def test_a_line_with_no_plant_is_predicted_from_its_markers(tmp_path):
    new = pd.DataFrame({"line": MARKERS.index[-5:], "x": 0.0})
    values = estimates(selection())
    expected = values["a"] + values["beta[a, m77]"] * MARKERS["m77"].iloc[-5:].to_numpy()
    nl.save(selection(), tmp_path / "selection.nc")
    for result in (selection(), nl.load(tmp_path / "selection.nc", template=line)):
        found = nl.predict(result, new, times=[0], interval=None)
        np.testing.assert_allclose(found["estimate"], expected)
    own = nl.predict(selection(), new.assign(m77=7), times=[0], interval=None)
    np.testing.assert_allclose(own["estimate"], values["a"] + 7 * values["beta[a, m77]"])
    with pytest.raises(ValueError, match="lacks line 'other'"):
        nl.predict(selection(), new.assign(line="other"), times=[0])


def test_markers_are_not_copied_for_each_plant():
    table, peaks = linear_trial(0, lines=20, plants=100)[0], []
    for count in (200, 20_200):
        markers = related_markers(np.random.default_rng(0), 20, count)
        tracemalloc.start()
        options = {"tables": {"line": markers}, "candidates": {"a": markers.columns}}
        nl.select(linear_model(table, [nl.Level("line", "a")], **options), **QUIET)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] - peaks[0] < 2000 * 20_000 / 2  # half a byte for each plant and marker


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"line": MARKERS.drop(index="L5")}, "lacks line 'L5'"),
        ({"line": MARKERS.rename(index={"L6": "L5"})}, "line 'L5' more than once"),
        ({"variety": MARKERS}, "'variety'"),
        ({"time": MARKERS}, "changes within subjects"),
        ({"line": MARKERS.to_numpy()}, "must be a pandas DataFrame"),
    ],
)
def test_a_table_that_does_not_match_its_groups_is_refused(tables, message):
    with pytest.raises(ValueError, match=message):
        as_data(TABLE, tables)
