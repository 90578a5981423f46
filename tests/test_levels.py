"""Fits with groups, kinships and autocorrelated errors."""

import pickle
from functools import cache

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from scipy import optimize, stats

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import line, long_table
from benchmarks.trials import (
    dense_errors,
    dense_loglik,
    dense_moments,
    importance_loglik,
    linear_model,
    linear_trial,
    nested_growth,
    related_markers,
)
from tests.helpers import QUIET, estimates, fit

TABLE, MARKERS = linear_trial(1)
KINSHIP = nl.kinship(MARKERS)
LINE, FAMILY = nl.Level("line", ["a", "b"]), nl.Level("family", ["a"])
TRAY, RELATED = nl.Level("tray", ["a"]), nl.Level("line", ["a"], kinship=KINSHIP)
AUTOCORRELATED = nl.Gaussian("additive", autocorrelated=True)
CASES = {
    "nested": ([LINE, FAMILY], {}),
    "crossed": ([LINE, TRAY], {}),
    "kinship": ([RELATED], {}),
    "correlated": ([nl.Level("line", ["a", "b"], covariance="full")], {"covariance": "full"}),
    "no effect of its own": ([LINE], {"template": line.replace(b=nl.Param(1, random=False))}),
    "everything": ([nl.Level("line", ["b"]), RELATED, TRAY], {}),
}


@cache
def fitted(case):
    levels, options = CASES[case]
    return fit(linear_model(TABLE, levels, **options))


def assert_is_the_dense_maximum(result, table, levels):
    summary = nl.summary(result)
    assert result.converged
    assert result.loglik == pytest.approx(
        dense_loglik(table, levels, summary["estimate"].to_dict()), abs=0.01
    )
    errors, gain = dense_errors(table, levels, summary)
    assert gain < 0.01
    np.testing.assert_allclose(summary["se"], errors, rtol=0.03)


@pytest.mark.parametrize("case", CASES)
def test_linear_levels_match_the_dense_form(case):
    assert_is_the_dense_maximum(fitted(case), TABLE, CASES[case][0])


@pytest.mark.parametrize("levels", [[], [LINE]], ids=["alone", "with a level"])
def test_autocorrelation_at_uneven_times_matches_the_dense_form(levels):
    table = linear_trial(2, lines=40, tau=1.0)[0].sample(frac=1, random_state=0)
    result = fit(linear_model(table, levels, residual=AUTOCORRELATED))
    assert_is_the_dense_maximum(result, table, levels)


@pytest.mark.parametrize("name", reference.LEVEL_MAXIMA)
def test_real_data_reach_their_maxima(name, request):
    if "soybean" not in name:
        request.getfixturevalue("reference_data")
    build, maximum, below, above = reference.LEVEL_MAXIMA[name]
    result = fit(build())
    assert result.converged and maximum - below < result.loglik < maximum + above


def test_a_sparse_nonlinear_likelihood_matches_importance_sampling():
    model = nested_growth(0, families=20, plants=3, keep=2)
    result = fit(model)
    exact, error = importance_loglik(model.data.table, estimates(result), draws=20_000)
    assert error < 0.03 and result.loglik == pytest.approx(exact, abs=0.1)


def test_group_effects_are_the_best_linear_predictions():
    result, levels = fitted("everything"), CASES["everything"][0]
    values, found = estimates(result), nl.group_effects(result)
    mean, covariance = dense_moments(TABLE, levels, values.to_dict())
    lines = TABLE["line"].unique()
    between = values["omega[a | kinship]"] ** 2 * KINSHIP.loc[lines, TABLE["line"]].to_numpy()
    own = found.xs(("kinship", "a"), level=["level", "param"]).loc[lines]
    np.testing.assert_allclose(
        own["estimate"], between @ np.linalg.solve(covariance, TABLE["y"] - mean), atol=2e-3
    )
    prior = values["omega[a | kinship]"] ** 2 * KINSHIP.loc[lines, lines]
    left = np.diag(prior - between @ np.linalg.solve(covariance, between.T))
    design = np.column_stack([TABLE["x"] ** 0, TABLE["time"], TABLE["x"]])
    weighted = np.linalg.solve(covariance, design)
    left = left + np.diag(
        between @ weighted @ np.linalg.solve(design.T @ weighted, (between @ weighted).T)
    )
    np.testing.assert_allclose(own["se"], np.sqrt(left), rtol=0.01)


def test_shares_add_up_and_do_not_depend_on_the_scale_of_a_kinship():
    result = fitted("kinship")
    shares, values = nl.variance_shares(result), estimates(result)
    scale = np.diag(KINSHIP.loc[TABLE.groupby("id")["line"].first()].T.loc[lambda x: x.columns])
    genetic = values["omega[a | kinship]"] ** 2 * scale.mean()
    assert shares.loc[("a", "kinship"), "estimate"] == pytest.approx(
        genetic / (genetic + values["omega[a]"] ** 2)
    )
    assert shares["estimate"].sum() == pytest.approx(1)
    assert (shares["lower"] > 0).all() and (shares["upper"] < 1).all()
    other = fit(linear_model(TABLE, [nl.Level("line", ["a"], kinship=1e4 * KINSHIP)]))
    assert estimates(other)["omega[a | kinship]"] == pytest.approx(
        values["omega[a | kinship]"] / 100, rel=0.01
    )
    np.testing.assert_allclose(nl.variance_shares(other), shares, atol=0.01, rtol=0.01)


def test_intervals_in_a_balanced_trial_are_those_of_the_analysis_of_variance():
    rng, times = np.random.default_rng(0), np.arange(3.0)
    a = (rng.normal(5, 2, (6, 1)) + rng.normal(0, 0.5, (6, 10))).reshape(-1, 1)
    table = long_table(times, a + times + rng.normal(0, 0.5, (60, 3)))
    table["site"] = table["id"] // 10
    model = linear_model(table, [nl.Level("site", "a")], line.replace(b=1), covariates=None)
    found, means = (
        nl.summary(fit(model)),
        (table["y"] - table["time"]).groupby(table["site"]).mean(),
    )
    exact = stats.t.interval(0.95, 5, means.mean(), means.sem())
    np.testing.assert_allclose(found.loc["a", ["lower", "upper"]], exact, rtol=0.01)
    noise = means.var(ddof=0) - found.loc["omega[a | site]", "estimate"] ** 2
    exact = np.sqrt(5 * means.var() / stats.chi2.ppf([0.975, 0.025], 5) - noise)
    np.testing.assert_allclose(found.loc["omega[a | site]", ["lower", "upper"]], exact, rtol=0.02)


def test_the_order_of_rows_levels_and_labels_does_not_matter():
    shuffled = KINSHIP.sample(frac=1, random_state=1).T.sample(frac=1, random_state=2)
    levels = [TRAY, nl.Level("line", ["a"], kinship=shuffled), nl.Level("line", ["b"])]
    other = fit(linear_model(TABLE.sample(frac=1, random_state=3), levels), seed=5)
    expected = nl.summary(fitted("everything"))
    apart = (estimates(other) - expected["estimate"]) / expected["se"]
    assert apart.abs().max(skipna=False) < 0.03


def test_a_singular_kinship_of_clones_is_a_plain_level():
    line_of = TABLE.groupby("id")["line"].first()
    clones = pd.DataFrame(np.equal.outer(*[line_of.to_numpy()] * 2), line_of.index, line_of.index)
    one = fit(linear_model(TABLE, [nl.Level("id", ["a"], kinship=clones * 1.0)]))
    other = fit(linear_model(TABLE, [nl.Level("line", ["a"])]))
    assert one.loglik == pytest.approx(other.loglik, abs=0.01)
    np.testing.assert_allclose(
        *(nl.summary(x)[["estimate", "se"]] for x in (one, other)), rtol=0.01
    )


def test_a_level_that_is_not_there_collapses_and_is_not_significant():
    table = TABLE.assign(half=TABLE["id"] % 3)  # each line has a plant in each
    table["y"] -= table.groupby("half")["y"].transform("mean") - table["y"].mean()
    result = fit(linear_model(table, [LINE, nl.Level("half", ["a"])]))
    assert result.converged and "a | half" in result.convergence.collapsed
    assert nl.random_effect_test(result, "a", level="half", **QUIET)["p_value"] > 0.2


def test_the_test_of_a_level_refits_without_it():
    found = nl.random_effect_test(fitted("crossed"), "a | tray", **QUIET)
    assert found["loglik_without"] == pytest.approx(
        fit(linear_model(TABLE, [LINE])).loglik, abs=0.01
    )
    assert found["p_value"] == pytest.approx(stats.chi2.sf(found["statistic"], 1) / 2)
    with pytest.raises(ValueError, match=r"'b \| tray' has no random effect"):
        nl.random_effect_test(fitted("crossed"), "b", level="tray")


def test_the_hybrid_bic_counts_the_units_that_inform_each_quantity():
    charges = fitted("nested").charges
    units = {"a": 4, "b": 20, "beta[a, x]": 60, "omega[a]": 60, "omega[b | line]": 20}
    units |= {"omega[a | family]": 4, "sigma_add": len(TABLE)}
    np.testing.assert_allclose(np.exp(charges.loc[list(units), "bic_hybrid"]), list(units.values()))
    np.testing.assert_allclose(charges["bic"], np.log(60))


def test_a_prior_on_a_level_moves_it_to_the_dense_maximum():
    priors = {"omega[a | tray]": pm.Gamma.dist(20, 40)}
    found = estimates(fit(linear_model(TABLE, [TRAY], priors=priors)))

    def loss(values):
        given = dict(zip(found.index, values, strict=True))
        prior = stats.gamma.logpdf(given["omega[a | tray]"], 20, scale=1 / 40)
        return -dense_loglik(TABLE, [TRAY], given) - prior

    assert loss(found) - optimize.minimize(loss, found, options={"maxiter": 10}).fun < 0.01


def test_saem_alone_comes_near_the_maximum():
    model = nested_growth(3)
    alone = nl.fit(model, finish=False, **QUIET)
    assert alone.converged and alone.loglik == pytest.approx(fit(model).loglik, abs=0.5)


def test_the_bootstrap_resamples_the_top_units_or_simulates():
    result = fit(linear_model(linear_trial(4, lines=40)[0], [LINE]))
    resampled = nl.bootstrap(result, replicates=40, **QUIET)
    assert resampled.kind == "line" and not resampled.failures
    # Plants alone would give the typical value about 0.6 of its error.
    ratio = resampled.estimates["se"] / nl.summary(result)["se"]
    assert 0.75 < ratio["a"] < 1.35 and ratio.between(0.5, 1.6).all()
    simulated = nl.bootstrap(fitted("kinship"), replicates=20, **QUIET)
    assert simulated.kind == "parametric" and not simulated.failures
    assert (simulated.estimates["se"] / nl.summary(fitted("kinship"))["se"]).between(0.5, 1.7).all()


def test_kinship_is_the_scaled_cross_product():
    markers = MARKERS.assign(constant=1)
    z = stats.zscore(MARKERS.loc[:, MARKERS.nunique() > 1].to_numpy(float))
    found = nl.kinship(markers)
    np.testing.assert_allclose(found, z @ z.T / z.shape[1], atol=1e-12)
    assert found.index.equals(MARKERS.index) and found.columns.equals(MARKERS.index)


def edited(row, column, value, mirrored=True):
    kinship = KINSHIP.copy()
    kinship.iloc[row, column] = value
    kinship.iloc[column, row] = value if mirrored else kinship.iloc[column, row]
    return kinship


@pytest.mark.parametrize(
    ("kinship", "message"),
    [
        (edited(0, 1, 5, mirrored=False), "not symmetric.*L0.*L1"),
        (edited(0, 1, 5), "not positive semi-definite"),
        (edited(2, 1, np.nan), "missing or not finite in rows"),
        (KINSHIP.drop(index="L3", columns="L3"), "lacks line 'L3'"),
        (KINSHIP.iloc[:, 1:], "must be square"),
        (KINSHIP.to_numpy(), "matched by label"),
        (KINSHIP.rename(columns={"L3": "other"}), "same labels"),
        (KINSHIP.rename(index={"L3": "L4"}, columns={"L3": "L4"}), "more than once"),
        (0 * KINSHIP + 1, "only one group"),
    ],
)
def test_a_bad_kinship_is_refused(kinship, message):
    with pytest.raises(ValueError, match=message):
        linear_model(TABLE, [nl.Level("line", ["a"], kinship=kinship)])


@pytest.mark.parametrize(
    ("levels", "message"),
    [
        ([nl.Level("site", ["a"])], "only one group"),
        ([nl.Level("id", ["a"])], "cannot be told from the subject"),
        ([nl.Level("pot", ["a"])], "cannot be told from the subject"),
        ([nl.Level("id", ["a"], kinship=pd.DataFrame(np.eye(60)))], "unrelated"),
        ([LINE, nl.Level("alias", ["a"])], "group the subjects alike"),
        ([LINE, nl.Level("line", ["a"])], "given twice"),
        ([nl.Level("line", ["c"])], "names 'c'"),
        ([nl.Level("lines", ["a"])], "'lines'"),
        ([nl.Level("gappy", ["a"])], "missing"),
        (LINE, "must be a list"),
    ],
)
def test_a_level_that_cannot_be_estimated_is_refused(levels, message):
    table = TABLE.assign(site="A", pot=TABLE["id"] + 100, alias="x" + TABLE["line"])
    with pytest.raises(ValueError, match=message):
        linear_model(table.assign(gappy=TABLE["tray"].where(TABLE["id"] > 0)), levels)


def test_a_large_singular_kinship_may_be_rounded_and_pickled():
    kinship = nl.kinship(related_markers(np.random.default_rng(0), 600, 200)).round(4)
    stored = pickle.dumps(nl.Level("line", "a", kinship=kinship))
    assert len(stored) < 1.1 * kinship.to_numpy().nbytes
    np.testing.assert_array_equal(pickle.loads(stored).kinship, kinship)


def test_a_reset_starts_a_new_series():
    columns = {"TIME": [0, 1, 2, 0, 2.1], "EVID": [1, 0, 0, 4, 0], "AMT": [9, 0, 0, 9, 0]}
    rows = nl.Data.from_nonmem(pd.DataFrame(columns).assign(ID=1, DV=[0, 3, 2, 0, 2])).rows
    assert rows.series["gap"].tolist() == [np.inf, 1, np.inf]


def test_a_kinship_past_the_limit_is_refused_before_it_is_read():
    huge = pd.DataFrame(np.broadcast_to(np.float64(0), (10_001, 10_001)), copy=False)
    with pytest.raises(ValueError, match="10,000"):
        nl.Level("line", ["a"], kinship=huge)
    with pytest.raises(ValueError, match="10,000"):
        nl.kinship(huge.iloc[:, :3])


def test_autocorrelation_refuses_what_it_cannot_express():
    with pytest.raises(ValueError, match="another observation at this time"):
        linear_model(pd.concat([TABLE, TABLE.iloc[:1]]), [], residual=AUTOCORRELATED)
    table = TABLE.assign(low=TABLE["y"] < 0, y=TABLE["y"].clip(lower=0))
    data = nl.Data(table, subject="id", time="time", response="y", censored="low")
    with pytest.raises(ValueError, match="censored"):
        nl.Model(line, data, residual=AUTOCORRELATED)
