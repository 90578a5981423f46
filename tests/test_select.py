from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy.special import betaln, comb

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import line, logistic_design, two_parameter_design
from examples import amikacin_like
from pmnlme.likelihood.maximum import Maximum
from tests.helpers import QUIET, estimates, fit, linear, linear_model

TRUE = {"midpoint": ["x1", "x2", "x3"]}


def on_intercept(table, x, **options):
    return linear_model(table, x, candidates={"a": x.columns}, **options)


@pytest.mark.parametrize("search", [True, False])
def test_logistic_design(search):
    model = logistic_design(1000)
    selection = nl.select(model, search=search, **QUIET)
    assert selection.selected == TRUE
    loglik = fit(model.replace(covariates=TRUE)).loglik
    assert selection.criterion == pytest.approx(
        -2 * loglik + 3 * np.log(200) + 2 * np.log(comb(500, 3)), abs=0.05
    )
    assert selection.criterion == selection.table["ebic"].min() == selection.best.criteria["ebic"]
    assert ("search" in set(selection.table["source"])) == search
    assert not selection.table["covariates"].duplicated().any()
    found = nl.inclusion_probabilities(selection)
    assert "MAP" in found.name and sorted(found["midpoint"].index[found > 0.5]) == TRUE["midpoint"]
    assert (
        "posterior" not in selection.idata.children
        and "posterior" not in selection.best.idata.children
    )


def test_path_supports_are_those_over_the_threshold():
    selection = nl.select(logistic_design(1001, n=100, q=300), **QUIET)
    path = selection.path["midpoint"]
    for beta, threshold, row in zip(path.beta, path.threshold, path.models, strict=True):
        assert (np.abs(beta) >= threshold).sum() == selection.table["size"][row]
    assert len(set(path.models)) > 2


def test_no_effect_gives_the_empty_model():
    assert nl.select(logistic_design(1002, effects=(0,)), **QUIET).selected == {"midpoint": []}


def test_two_parameters_with_sparse_subjects():
    selection = nl.select(two_parameter_design(1000), **QUIET)
    assert selection.selected == {"ka": ["x1", "x2", "x3"], "CL": ["x3", "x4", "x5"]}


@pytest.mark.parametrize("seed", range(5))
def test_wheat(reference_data, seed):
    assert nl.select(reference.wheat(), random_seed=seed, progressbar=False).criterion <= 23264.2


def test_step_curve(reference_data):
    model = reference.step_curve()
    selection, true = (
        nl.select(model, **QUIET),
        fit(model.replace(covariates={"a": ["x1", "x2", "x3"], "c": ["x1", "x3"]})),
    )
    assert selection.selected["a"] == ["x1", "x2", "x3"]
    assert (
        selection.criterion <= -2 * true.loglik + 5 * np.log(100) + 2 * np.log(comb(100, 5)) + 0.5
    )


def test_order_and_units_do_not_matter():
    table, x = linear(2, n=60, q=80, effects=(3, 1.5))
    plain = nl.select(on_intercept(table, x), **QUIET)
    other = nl.select(
        on_intercept(
            table.assign(time=table["time"] * 24).iloc[::-1],
            x.assign(x1=x["x1"] * 1000).iloc[::-1, ::-1],
        ),
        **QUIET,
    )
    assert plain.selected == other.selected == {"a": ["x0", "x1"]}
    assert other.criterion == pytest.approx(plain.criterion, abs=0.02)
    assert estimates(other)["beta[a, x1]"] == pytest.approx(
        estimates(plain)["beta[a, x1]"] / 1000, rel=0.01
    )


def test_useless_candidates_are_set_aside_by_name():
    table, x = linear(2, n=60, q=20, effects=(2,))
    rare, imputed = np.arange(60) < 3, np.where(np.arange(60) < 10, 0.04, np.arange(60) >= 58)
    x = (
        x.assign(
            zero=0,
            level="a",
            rare=rare,
            imputed=imputed,
            y_flipped=1 - 2 * x["x0"],
            known=x["x5"] + 1,
        )
        .drop(columns="x5")
        .assign(always=x["x5"])
    )
    selection = nl.select(
        linear_model(
            table, x, covariates={"a": ["always"]}, candidates={"a": x.columns.drop("always")}
        ),
        **QUIET,
    )
    reasons = {name: reason.split()[0] for name, reason in selection.set_aside.items()}
    assert reasons == {
        "zero": "constant",
        "level": "constant",
        "rare": "rare:",
        "imputed": "rare:",
        "y_flipped": "duplicate",
        "known": "already",
    }
    assert selection.set_aside["y_flipped"] == "duplicate of x0" and selection.selected == {
        "a": ["x0"]
    }


def test_nothing_left_to_search():
    table, x = linear(2)
    assert nl.select(on_intercept(table, x * 0), **QUIET).selected == {"a": []}


def test_a_factor_enters_whole_and_a_common_parameter_is_searched():
    table, x = linear(3, n=60, q=10, effects=(0,), sd=(1, 0))
    x["site"] = np.array(["a", "b", "c"])[np.arange(60) % 3]
    table = table.assign(
        y=table["y"]
        + 3 * (table["id"] % 3 == 1)
        + 0.5 * x["x4"][table["id"]].to_numpy() * table["time"]
    )
    model = linear_model(
        table,
        x,
        line.replace(b=nl.Param(1, random=False)),
        candidates=dict.fromkeys("ab", x.columns),
    )
    selection = nl.select(model, **QUIET)
    assert selection.selected == {"a": ["site"], "b": ["x4"]}
    assert selection.criterion + 2 * selection.best.loglik == pytest.approx(
        3 * np.log(60) + 2 * np.log(comb(22, 2))
    )


def test_own_grid_slab_and_prior():
    model = on_intercept(*linear(4, n=60, q=200, effects=(2, 0.35)))
    plain = nl.select(model, spikes=[1e-4, 1e-3], slab=5, prior=(1, 10), **QUIET)
    assert list(plain.path["a"].spikes) == [1e-4, 1e-3] and plain.path["a"].slab == 5
    assert plain.selected == {"a": ["x0"]}
    assert nl.select(model, prior={"a": {"x1": 0.8}}, **QUIET).selected == {"a": ["x0", "x1"]}
    for options in (
        {"spikes": [-1]},
        {"spikes": [9], "slab": 1},
        {"slab": {"b": 1}},
        {"prior": 2},
        {"prior": {"a": {"z": 0.5}}},
    ):
        with pytest.raises(ValueError, match=r"spike|slab|prior|Prior"):
            nl.select(model, **options)


@pytest.mark.parametrize("verb", ["select", "scan"])
def test_a_beta_prior_on_the_rate_reaches_the_criterion(verb):
    table, x = linear(4, n=60, q=12, effects=(2, 0.6, 0.3))
    model, sizes = on_intercept(table, x), []
    options = QUIET | ({"by": lambda name: int(name[1:]) % 2} if verb == "scan" else {})
    for a, b in [(1, 1e9), (1, 1), (1000, 1)]:
        found = getattr(nl, verb)(model.replace(priors={"inclusion": (a, b)}), **options)
        size, loglik = found.table["size"], found.table["loglik"]
        odds = betaln(a + size, b + 12 - size) - betaln(a, b + 12)
        np.testing.assert_allclose(
            found.table["ebic"], -2 * loglik + size * np.log(60) - 2 * odds, atol=1e-3
        )
        sizes.append(len(found.selected["a"]))
    assert sizes[0] == 1 <= sizes[1] < sizes[2]
    assert getattr(nl, verb)(model, prior=(1, 1e9), **options).selected == {"a": ["x0"]}


@pytest.mark.parametrize("start", ["empty", "full"])
def test_stepwise_on_soybean(start):
    selection = nl.stepwise(reference.soybean_search(), start=start, **QUIET)
    assert selection.criterion <= 687.3
    assert selection.criterion == pytest.approx(
        fit(selection.best.model).criteria["bic_hybrid"], abs=0.1
    )
    assert not selection.table.duplicated(["covariates", "random_effects"]).any()


@pytest.mark.parametrize("seed", range(3))
def test_stepwise_matches_the_exhaustive_search(seed):
    table, x = linear(seed, q=2, sd=(1, 0.3 * seed))
    model = linear_model(table, x, candidates=dict.fromkeys("ab", x.columns))
    joint, everything = (
        nl.stepwise(model, **QUIET),
        nl.stepwise(model, direction="exhaustive", **QUIET),
    )
    assert len(everything.table) == 16 * 5 > len(joint.table)
    assert joint.criterion == pytest.approx(everything.criterion, abs=0.02)


def test_the_better_of_two_huge_effects_enters_first():
    table, x = linear(0, n=50, effects=(30, 60))
    for columns in (x.columns, x.columns[::-1]):
        steps = nl.stepwise(
            linear_model(table, x, candidates={"a": columns}),
            random_effects=False,
            direction="forward",
            **QUIET,
        ).table
        assert list(steps["move"][steps["accepted"]][1:3]) == ["add x1 on a", "add x0 on a"]


def test_exhaustive_search_has_a_limit():
    with pytest.raises(ValueError, match="4,096"):
        nl.stepwise(on_intercept(*linear(0, q=40)), direction="exhaustive")


def test_a_failed_refit_is_recorded_and_the_search_goes_on(monkeypatch):
    refit = Maximum.refit

    def failing(self, structure, bar):
        if "beta[a, x1]" in structure.labels:
            raise np.linalg.LinAlgError("singular")
        return refit(self, structure, bar)

    monkeypatch.setattr(Maximum, "refit", failing)
    selection = nl.stepwise(on_intercept(*linear(0, n=60, effects=(2, 2))), **QUIET)
    assert selection.selected == {"a": ["x0"]} and "LinAlgError: singular" in set(
        selection.table["error"]
    )


def test_an_interrupt_stops_the_search_and_its_queue(monkeypatch):
    calls = []

    def interrupted(self, structure, bar):
        calls.append(structure)
        raise KeyboardInterrupt

    monkeypatch.setattr(Maximum, "refit", interrupted)
    with ThreadPoolExecutor(1) as pool, pytest.raises(KeyboardInterrupt):
        nl.stepwise(on_intercept(*linear(0, q=9)), direction="exhaustive", executor=pool, **QUIET)
    assert 0 < len(calls) < 10


def test_amikacin_like_study():
    data = nl.Data.from_nonmem(amikacin_like.simulate_study(50))
    assert (data.n_subjects, data.n_obs) == (53, 247)
    selection = nl.stepwise(amikacin_like.search_model(data), **QUIET)
    assert selection.criterion <= fit(amikacin_like.true_model(data)).criteria["bic_hybrid"] + 0.5
    assert "log(CRCL/80)" in selection.selected["CL"]


def test_candidates_keep_their_origin_on_a_held_typical_value():
    table, x = linear(0, n=40, q=8, effects=(0,))
    x = x.assign(treated=x.index % 2, control=1 - x.index % 2, weight=70 + 3 * x["x1"])
    held = line.replace(a=nl.Param(3, estimate=False))
    for name, effect in (("treated", 4), ("weight", 0.1)):
        shifted = table.assign(y=table["y"] + effect * x[name][table["id"]].to_numpy())
        for verb in (nl.select, nl.stepwise):
            assert name in verb(on_intercept(shifted, x, template=held), **QUIET).selected["a"]


def test_few_subjects_still_take_candidates():
    table, x = linear(0, n=12, q=1, effects=(30,))
    model = linear_model(
        table, x.assign(g=x.index % 6), covariates={"a": ["C(g)"]}, candidates={"a": ["x0"]}
    )
    assert nl.stepwise(model, random_effects=False, **QUIET).selected == {"a": ["x0"]}


def test_ebic_ranks_only_selections_with_the_same_base():
    model = on_intercept(*linear(0, n=60, q=12, effects=(2,)))
    plain, padded = (
        nl.select(each, **QUIET)
        for each in (model, model.replace(covariates={"b": [f"x{at}" for at in range(12)]}))
    )
    assert nl.compare({"a": plain, "b": plain.best}).attrs["criterion"] == "ebic"
    table = nl.compare({"padded": padded, "plain": plain})
    assert table.index[0] == "plain" and "ebic" in table
