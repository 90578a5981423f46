"""Scores, the table of loci, and their plots."""

from functools import cache
from itertools import combinations

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import pmnlme as nl
from benchmarks import panels
from benchmarks.designs import as_data, line, long_table
from model_templates import logistic
from tests.helpers import QUIET, estimates, fit

TIMES = np.array([-1.0, 0, 1])


@cache
def lines():
    """Balanced lines, for which the subjects' own estimates give exact tests."""
    rng = np.random.default_rng(0)
    x = pd.DataFrame(rng.normal(5, 3, (40, 8))).add_prefix("x").assign(site=list("pqrs") * 10)
    own = rng.normal(size=(40, 2)) @ [[1, 0.7], [0, 0.7]] + np.outer(x["x0"], [0.8, 0])
    y = own[:, :1] + own[:, 1:] * TIMES + rng.normal(0, 0.3, (40, 3))
    return as_data(long_table(TIMES, y), x), x, np.polyfit(TIMES, y.T, 1)[::-1].T


def least_squares(y, *columns):
    design = np.column_stack([np.ones(len(y)), *columns])
    beta = np.linalg.lstsq(design, y)[0]
    return beta, np.atleast_2d((y - design @ beta).T @ (y - design @ beta)), design


def test_scores_are_the_tests_of_a_linear_model():
    data, x, own = lines()
    found = nl.scores(nl.select(nl.Model(line, data, candidates={"a": x.columns}), **QUIET))
    for name in x.columns.drop("site"):
        beta, squares, design = least_squares(
            own[:, 0], *x[list(dict.fromkeys(["x0", name]))].T.values
        )
        freedom = 40 - design.shape[1]
        se = np.sqrt(squares.item() / freedom * np.linalg.inv(design.T @ design)[-1, -1])
        p_value = 2 * stats.t.sf(abs(beta[-1]) / se, freedom)
        np.testing.assert_allclose(found.loc["a", name][:2], [beta[-1], se], rtol=0.01, atol=1e-4)
        assert np.log(found.loc["a", name]["p_value"]) == pytest.approx(
            np.log(p_value), rel=0.02, abs=0.01
        )
    less, more = (
        least_squares(own[:, 0], x["x0"], *extra)[1].item()
        for extra in ([], [pd.get_dummies(x["site"]).iloc[:, 1:]])
    )
    exact = stats.f.sf((less / more - 1) * 35 / 3, 3, 35)
    assert found.loc["a", "site"]["p_value"] == pytest.approx(exact, rel=0.01)
    assert found.loc["a", "site"][:2].isna().all()
    assert found.loc["any", "p_value"].equals(found.loc["a", "p_value"])


def test_the_score_on_any_parameter_is_hotellings():
    data, x, own = lines()
    searched = dict.fromkeys("ab", x.columns[1:-1])
    options = {"covariates": {"a": ["x0"], "b": ["x0"]}, "covariance": "full"}
    selection = nl.select(nl.Model(line, data, candidates=searched, **options), **QUIET)
    assert selection.selected == {"a": [], "b": []}
    for name in searched["a"]:
        less, more = (
            np.linalg.det(least_squares(own, *x[z].T.values)[1]) for z in (["x0"], ["x0", name])
        )
        exact = stats.f.sf((less / more - 1) * 36 / 2, 2, 36)
        assert nl.scores(selection).loc["any", name]["p_value"] == pytest.approx(exact, rel=0.02)


@cache
def cross():
    """Two loci among linked markers, the first of which has a copy with its alleles flipped."""
    rng = np.random.default_rng(4)
    calls = (
        2 * ((rng.random((120, 120)) < 0.02).cumsum(axis=1) + rng.integers(2, size=(120, 1))) % 4
    )
    calls[:, 119] = 2 - calls[:, 20]
    places = pd.DataFrame({"chromosome": 10 - 4 * (np.arange(120) // 60), "position": range(120)})
    letters = pd.DataFrame(np.where(calls, "GG", "AA")).add_prefix("m").rename_axis("id")
    genotypes = nl.read_genotypes(letters.reset_index(), positions=places.rename("m{}".format))
    values = 0.8 * calls[:, 20] - 0.6 * calls[:, 90] + rng.normal(0, 0.7, 120)
    data = as_data(panels.growth(rng, {"midpoint": values}), genotypes)
    model = nl.Model(logistic, data, candidates={"midpoint": genotypes.table.columns})
    return model, genotypes, nl.select(model, **QUIET)


def test_loci_describe_each_signal(tmp_path):
    _, genotypes, selection = cross()
    found, summary = nl.loci(selection, genotypes).loc["midpoint"], nl.summary(selection)
    assert sorted(found.index) == selection.selected["midpoint"] and len(found) == 2
    assert list(found["chromosome"]) == sorted(found["chromosome"], key=int)
    parts = genotypes.table[found.index] * found["effect"]
    total = parts.var(ddof=0).sum() + summary.loc["omega[midpoint]", "estimate"] ** 2
    np.testing.assert_allclose(found["share"], parts.var(ddof=0) / total)
    for marker, row in found.iterrows():
        own = summary.loc[f"beta[midpoint, {marker}]", ["estimate", "lower", "upper"]]
        assert row[["effect", "lower", "upper"]].tolist() == own.tolist()
        assert row["frequency"] == genotypes.table[marker].mean() / 2
        assert row[["counted", "other", "position"]].tolist() == ["G", "A", int(marker[1:])]
        assert row["start"] <= row["position"] <= row["end"]
    sets = sorted(
        (set(each.split(", ")) for each in found["credible_set"]), key=lambda x: "m90" in x
    )
    assert {"m20", "m119"} <= sets[0] and "m90" in sets[1] and len(sets[0] | sets[1]) < 30
    nl.save(selection, tmp_path / "s.nc")
    again = nl.load(tmp_path / "s.nc")
    pd.testing.assert_frame_equal(nl.loci(again, genotypes), nl.loci(selection, genotypes))
    pd.testing.assert_frame_equal(nl.scores(again), nl.scores(selection))
    assert nl.loci(again)["position"].isna().all()


def test_a_credible_set_weighs_its_members_by_their_exact_likelihoods():
    model, _, selection = cross()
    chosen, table = selection.selected["midpoint"], selection.stand_ins
    own = table[table["marker"] == table["marker"].value_counts().idxmax()]
    rest = [each for each in chosen if each != own["marker"].iloc[0]]
    logliks = [
        fit(model.replace(covariates={"midpoint": [*rest, x]})).loglik for x in own["member"]
    ]
    assert len(own) > 2 and 0.95 <= own["probability"].sum() <= 1
    np.testing.assert_allclose(
        own["probability"] / own["probability"].sum(), special.softmax(logliks), atol=0.03
    )


@pytest.mark.filterwarnings("ignore:This posterior has not converged")
@pytest.mark.slow
def test_a_posterior_gives_the_same_loci():
    model, genotypes, selection = cross()
    idata = nl.sample(model, draws=300, tune=150, chains=2, **QUIET)
    drawn, chosen = (nl.loci(each, genotypes) for each in (idata, selection))
    assert len(drawn) == 2 and (drawn["probability"] > 0.9).all()
    assert sorted(drawn["share"]) == pytest.approx(sorted(chosen["share"]), abs=0.06)
    members = ", ".join(drawn["credible_set"]).split(", ")
    assert {"m20", "m119", "m90"} <= set(members) and len(members) < 30
    assert len(nl.loci(idata.sel(chain=[1], draw=slice(100, None)))) == 2
    with pytest.raises(ValueError, match="inclusion_probabilities"):
        nl.scores(idata)


def test_a_locus_plot_has_the_effect_of_one_copy():
    data, x, _ = lines()
    marker = pd.DataFrame({"m": np.arange(40) % 3})
    result = fit(nl.Model(line, as_data(data.table, marker), covariates={"a": ["m"], "b": ["m"]}))
    found, values = nl.plot_locus(result, "m").data, estimates(result)
    exact = values["beta[a, m]"] + values["beta[b, m]"] * found["time"]
    np.testing.assert_allclose(found["effect"], exact, atol=1e-9)
    se = nl.summary(result).loc["beta[a, m]", "se"]
    middle = found.sel(time=0, method="nearest")
    assert (middle["upper"] - middle["lower"]).item() == pytest.approx(3.92 * se, rel=0.15)
    assert list(found["genotype"]) == ["0", "1", "2"] and len(x) == 40
    with pytest.raises(ValueError, match="effects are those of 'm'"):
        nl.plot_locus(result, "other")


def test_labels_never_overprint():
    found = panels.study("thirty effects", 0)
    selection = nl.select(found.model, **QUIET)
    crowded = pd.Series(
        np.arange(500.0) ** 4, pd.Index(found.true).union(found.markers.columns, sort=False)
    )
    for plot in (
        nl.plot_selection(selection),
        nl.plot_manhattan(selection, crowded),
        nl.plot_inclusion(selection, positions=crowded),
    ):
        figure = plot.viz["figure"].item()
        figure.canvas.draw()
        boxes = [text.get_window_extent() for text in figure.axes[0].texts]
        assert len(boxes) >= 8 and not any(x.overlaps(y) for x, y in combinations(boxes, 2))
        plt.close(figure)


@pytest.mark.parametrize("backend", ["matplotlib", "plotly", "bokeh"])
def test_plots_of_scores_draw(backend):
    _, genotypes, selection = cross()
    drawn = nl.plot_manhattan(selection, genotypes, backend=backend).data
    np.testing.assert_array_equal(drawn["p_value"], nl.scores(selection).loc["midpoint", "p_value"])
    assert 0.2 < nl.plot_qq(selection, backend=backend).data["inflation"].item() < 2.5
    curves = nl.plot_locus(selection, selection.selected["midpoint"][0], backend=backend).data
    assert list(curves["genotype"]) == ["A/A", "G/G"]
