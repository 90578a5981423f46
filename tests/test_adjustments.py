"""What keeps false loci out by default, and what finds many true ones."""

from functools import cache
from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pmnlme as nl
from benchmarks import panels, reference
from benchmarks.designs import as_data, line
from benchmarks.panels import study
from benchmarks.trials import related_markers
from model_templates import logistic
from pmnlme.data.limits import LIMITS
from pmnlme.likelihood.approach import maximize
from pmnlme.model.candidates import Candidates
from pmnlme.runtime.running import Progress
from pmnlme.selection.deep_search import WorkingRegression
from pmnlme.selection.guard import Guard
from tests.helpers import QUIET, estimates, fit, linear, linear_model


@cache
def polygenic(shares=()):
    rng = np.random.default_rng(0)
    found = panels.genetic(rng, panels.linked(rng, 150, 600), shares, 0.8 - sum(shares))
    return found, nl.select(found.model, **QUIET)


def test_a_background_wins_over_false_markers_and_the_result_says_so():
    found, selection = polygenic()
    plain = nl.select(found.model, adjust=False, **QUIET)
    assert selection.selected == {"midpoint": []} and len(plain.selected["midpoint"]) > 1
    assert plain.adjustments.empty and not plain.best.model.levels
    ((gain, size),) = selection.adjustments.loc[["a polygenic background on midpoint"]].to_numpy()
    assert gain > 0 and size > 0 and selection.criterion < plain.criterion
    assert f"Added a polygenic background on midpoint: eBIC is {gain:.1f} lower" in repr(selection)
    again = fit(selection.best.model)
    assert selection.criterion == pytest.approx(np.log(150) - 2 * again.loglik, abs=0.1)
    assert selection.best.charges["ebic"].sum() == pytest.approx(np.log(150))
    assert not nl.select(found.model, search=False, **QUIET).best.model.levels


def test_a_locus_is_found_beside_a_background_and_the_path_leads_to_it():
    found, selection = polygenic((0.3,))
    assert panels.judge(found, selection.selected["midpoint"]) == {"found": 1, "false": 0}
    path = selection.path["midpoint"]
    assert selection.table["best"].to_numpy()[path.models].any()
    assert (np.abs(path.beta[0]) > path.threshold[0]).tolist() == path.chosen.tolist()
    groups = pd.Series(np.arange(found.markers.shape[1]) // 200, found.markers.columns)
    scanned = nl.scan(found.model, groups, **QUIET)
    assert scanned.criterion <= selection.criterion + 0.05 and len(scanned.adjustments) == 1
    chance = nl.inclusion_probabilities(scanned)["midpoint"]
    assert list(chance.index[chance > 0.5]) == scanned.selected["midpoint"]


def test_the_pymc_model_has_the_same_adjustments():
    model = polygenic()[0].model
    assert "u_kinship" in nl.to_pymc(model) and "u_kinship" not in nl.to_pymc(model, adjust=False)
    with pytest.raises(ValueError, match="adjust must be True or False"):
        nl.to_pymc(model, adjust="no")


def test_a_background_predicts_the_lines_that_were_only_typed(tmp_path):
    rng = np.random.default_rng(1)
    markers = panels.linked(rng, 200, 400)
    values = panels.trait(rng, markers, polygenic=0.9)[0]
    table = panels.growth(rng, {"midpoint": values})
    seen = table[table["id"] % 4 > 0]
    nl.save(nl.select(panels.on_midpoint(seen, markers).model, **QUIET), tmp_path / "s.nc")
    selection, new = nl.load(tmp_path / "s.nc", logistic), pd.DataFrame({"id": range(0, 200, 4)})
    found = nl.predict(selection, new, times=[20], level="individual", interval=None)
    assert np.corrcoef(found["estimate"], values[::4])[0, 1] < -0.5
    assert "Added a polygenic background" in repr(selection)


@pytest.mark.parametrize("named", [False, True])
def test_replicates_get_an_effect_of_their_own(named, tmp_path):
    found = panels.replicated(np.random.default_rng(0), accessions=60, plants=4, width=300)
    table = found.model.data.table
    table = table.assign(line=table["id"] // 4) if named else table
    selection = nl.select(panels.on_midpoint(table, found.markers).model, **QUIET)
    level = "line" if named else "(replicate)"
    assert selection.selected == {"midpoint": []}
    assert estimates(selection)[f"omega[midpoint | {level}]"] == pytest.approx(0.12, abs=0.04)
    nl.save(selection, tmp_path / "s.nc")
    new = table[table["id"] < 8].assign(id=lambda x: x["id"] + 1000)
    assert nl.simulate(nl.load(tmp_path / "s.nc", logistic), new, **QUIET)["y"].notna().all()


@pytest.mark.parametrize("design", ["missing random effect", "autocorrelated"])
def test_a_missing_random_effect_is_added(design):
    selection = nl.select(study(design, 0).model, **QUIET)
    assert selection.selected == {"midpoint": []}
    assert list(selection.adjustments.index) == ["a random effect on midpoint"]
    assert "midpoint" in selection.best.model.random_effects


def test_a_correlation_is_added_only_where_it_pays():
    for slope, added in ((0.5, ["a correlation between a and b"]), (0, [])):
        table, x = linear(0, n=150, q=6)
        own = np.random.default_rng(1).normal(size=(2, 150))[:, table["id"]]
        signal = x["x0"].to_numpy()[table["id"]] * (1 + table["time"])
        table["y"] = own[0] + (0.5 * own[1] + slope * own[0]) * table["time"] + signal
        table["y"] += np.random.default_rng(2).normal(0, 0.5, len(table))
        selection = nl.select(
            linear_model(table, x, candidates=dict.fromkeys("ab", x.columns)), **QUIET
        )
        assert selection.selected == {"a": ["x0"], "b": ["x0"]}
        assert list(selection.adjustments.index) == added


def test_few_subjects_rarely_give_an_effect():
    found = [nl.select(study("10 subjects", seed).model, **QUIET) for seed in range(25)]
    sizes = np.array([len(each.selected["midpoint"]) for each in found])
    assert (sizes > 0).sum() <= 5 and sizes.max() <= 2


def test_thirty_effects_that_hide_one_another_are_found():
    found = study("thirty effects", 0)
    judged = panels.judge(found, nl.select(found.model, **QUIET).selected["midpoint"])
    assert judged["found"] == 30 and judged["false"] <= 2


def test_near_twins_cannot_single_out_a_few_subjects():
    table, x = linear(0, n=80, q=20, effects=(0,))
    one = np.arange(80) % 2
    x = x.assign(one=one, twin=np.where(np.arange(80) < 6, 0, one))
    table = table.assign(y=table["y"] + 15 * table["id"].isin([1, 3, 5]))
    model = linear_model(table, x, candidates={"a": x.columns})
    assert nl.select(model, min_carriers=3, **QUIET).selected == {"a": ["one", "twin"]}
    assert nl.select(model, **QUIET).selected == {"a": []}


def regression(table, x):
    """Of balanced intercepts, where it is ordinary least squares on the subjects' means."""
    model = linear_model(table, x, line.replace(b=2), candidates={"a": x.columns})
    candidates = Candidates.prepare(model, 1)
    maximum = maximize(model, model.population(), np.random.default_rng(0), Progress())[0]
    means = (table["y"] - 2 * table["time"]).groupby(table["id"]).mean().to_numpy()
    guard = Guard(candidates, candidates.inclusion())
    return WorkingRegression(guard, maximum, 0), candidates.pools[0].design, means


def balanced(a, rng):
    table = pd.DataFrame({"id": np.arange(len(a)).repeat(3), "time": np.tile([0.0, 1, 2], len(a))})
    return table.assign(y=a.repeat(3) + 2 * table["time"] + rng.normal(0, 0.2, len(table)))


@pytest.mark.parametrize("seed", range(3))
def test_the_deep_search_finds_the_best_of_all_supports(seed):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(60, 8))).add_prefix("x").assign(z=list("pqr") * 20)
    x["x1"] = x["x0"] + 0.2 * x["x1"]  # only the difference of these two matters
    a = 6 * (x["x0"] - x["x1"]) + 1.5 * (x["z"] == "q") + rng.normal(0, 0.5, 60)
    working, design, means = regression(balanced(a.to_numpy(), rng), x)

    def value(terms):
        columns = np.column_stack([np.ones(60), design.values[:, design.columns(terms)]])
        return (
            60 * np.log(np.linalg.lstsq(columns, means)[1].item()) + 8 * design.widths[terms].sum()
        )

    best = min((list(each) for k in range(6) for each in combinations(range(9), k)), key=value)
    found = working.search(8.0 * design.widths, lambda terms: 8 * design.widths[terms].sum())
    assert sorted(found.terms) == best and list(design.terms[best]) == ["x0", "x1", "z"]
    assert found.value - working.value([]) == pytest.approx(value(best) - value([]), abs=0.01)


def test_the_gain_from_a_background_matches_a_dense_likelihood():
    rng = np.random.default_rng(0)
    x = related_markers(rng, 60, 90).reset_index(drop=True)
    working, design, means = regression(balanced(panels.trait(rng, x, polygenic=0.7)[0], rng), x)
    kinship = nl.kinship(pd.DataFrame(design.values * 1.0)).to_numpy() + 1 / 60

    def deviance(variance):
        root = np.linalg.cholesky(np.eye(60) + variance * kinship)
        ones, y = np.linalg.solve(root, np.column_stack([np.ones(60), means])).T
        return (
            60 * np.log(y @ y - (y @ ones) ** 2 / (ones @ ones)) + 2 * np.log(np.diag(root)).sum()
        )

    exact = min(map(deviance, np.geomspace(0.01, 100, 200))) - deviance(0)
    found = working.with_background([], len).value - working.value([])
    assert exact < -5 and found == pytest.approx(exact, abs=0.1)


def test_every_chosen_term_passes_its_exact_test():
    rng = np.random.default_rng(3)
    x = pd.DataFrame(rng.normal(size=(14, 100))).add_prefix("x")
    table = balanced(4 * x["x7"].to_numpy() + rng.normal(size=14), rng)
    selection = nl.select(
        linear_model(table, x, line.replace(b=2), candidates={"a": x.columns}), **QUIET
    )
    exact = stats.linregress(x["x7"], table.groupby("id")["y"].mean())
    assert selection.selected == {"a": ["x7"]} and exact.pvalue < 0.1 / 100
    charge = np.log(14) + 2 * np.log(special.comb(100, 1))
    assert selection.criterion == pytest.approx(charge - 2 * selection.best.loglik)


def test_stepwise_keeps_no_collapsed_effect_and_no_correlation_of_one():
    selection = nl.stepwise(reference.soybean_search(), **QUIET)
    assert selection.best.model.random_effects == ("asymptote",)
    assert selection.table["bic_hybrid"].min() < selection.criterion - 5
    for seed in range(6):
        table, x = linear(seed, q=2, sd=(1, 0))
        best = nl.stepwise(
            linear_model(table, x, candidates=dict.fromkeys("ab", x.columns)), **QUIET
        ).best
        assert not best.convergence.collapsed
        assert (estimates(best).filter(like="corr[").abs() < 0.99).all()


@pytest.mark.parametrize("regions", [6, 12])
def test_the_cells_of_a_design_do_not_take_the_place_of_its_factors(regions):
    rng = np.random.default_rng(0)
    sex, region = rng.integers(2, size=300), rng.integers(regions, size=300)
    a = 1.5 * sex + rng.normal(size=regions)[region] + rng.normal(size=300)
    x = pd.DataFrame({"sex": sex, "region": pd.Categorical(region)})
    model = linear_model(balanced(a, rng), x, line.replace(b=2), candidates={"a": x.columns})
    selection = nl.select(model, **QUIET)
    assert selection.selected == {"a": ["region", "sex"]} and selection.adjustments.empty


def test_a_background_past_the_limit_is_a_warning(monkeypatch):
    model = polygenic()[0].model
    monkeypatch.setitem(LIMITS, "effects of kinships and crossed levels", 100)
    with pytest.warns(UserWarning, match="some may be false.*past the limit"):
        assert nl.select(model, **QUIET).adjustments.empty


@pytest.mark.parametrize("keyed", [True, False])
@pytest.mark.parametrize(("width", "treatment"), [(20, False), (60, True), (100, False)])
def test_a_few_replicated_lines_give_few_false_markers(width, treatment, keyed):
    false = 0
    for seed in range(4):
        rng = np.random.default_rng([seed, width])
        markers = pd.DataFrame(rng.integers(0, 3, (30, width))).add_prefix("m")
        table = balanced(2 * rng.normal(size=30).repeat(4) + rng.normal(size=120), rng)
        table = table.assign(line=table["id"] // 4, dose=rng.normal(size=120).repeat(3))
        x = {"line": markers} if keyed else markers.loc[np.arange(120) // 4].reset_index(drop=True)
        searched = {"a": [*markers.columns, *["dose"] * treatment]}
        model = linear_model(table, x, line.replace(b=2), candidates=searched)
        false += len(nl.select(model, **QUIET).selected["a"])
    assert false <= 2


def test_a_few_subjects_keep_their_large_effects():
    for seed in range(4):
        rng = np.random.default_rng(seed)
        x = panels.independent(rng, 12, 8)
        values = (2 * x[["x0", "x1", "x2"]].sum(axis=1) + rng.normal(0, 0.2, 12)).to_numpy()
        data = as_data(panels.growth(rng, {"asymptote": values}), x)
        selection = nl.select(
            nl.Model(logistic, data, candidates={"asymptote": x.columns}), **QUIET
        )
        assert selection.selected["asymptote"][:3] == ["x0", "x1", "x2"]
