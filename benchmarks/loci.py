"""False and true loci under default settings, and the calibration of scores and credible sets."""

import warnings

import numpy as np
import pandas as pd
from scipy import stats

import pmnlme as nl
from benchmarks import reference
from benchmarks.panels import DESIGNS, genetic, independent, judge, panel, study
from benchmarks.runner import options, percent, run, show, with_error
from model_templates import four_parameter_logistic

SAMPLED = ("polygenic rice", "polygenic wheat", "replicates", "thirty effects")


def one_selection(design, seed):
    found = study(design, seed)
    selection = nl.select(found.model, random_seed=seed, progressbar=False)
    return judge(found, selection.selected["midpoint"])


def one_posterior(design, seed):
    """Two short chains, which are enough to tell whether a probability is over 0.9."""
    found, brief = study(design, seed), {"chains": 2, "cores": 1, "tune": 100, "draws": 100}
    brief |= {"log_likelihood": None, "posterior_predictive": False, "progressbar": False}
    with warnings.catch_warnings(action="ignore"):
        chance = nl.inclusion_probabilities(nl.sample(found.model, random_seed=seed, **brief))
    chance = chance["midpoint"]
    return judge(found, chance.index[chance > (0.5 if found.true else 0.9)])


def tabulate(title, rows):
    rows = rows.assign(some=rows["false"] > 0, whole=(rows["found"] == 30) & (rows["false"] <= 2))
    columns = {
        "data sets": ("seed", "count"),
        "% with a false pick": ("some", percent),
        "false": ("false", with_error),
        "found": ("found", with_error),
        "% with all 30, and at most 2 false": ("whole", percent),
    }
    show(title, rows.groupby("design", sort=False).agg(**columns))


def selections(given):
    jobs = [{"design": design, "seed": seed} for seed in given.seeds for design in DESIGNS]
    tabulate("select", run("loci", one_selection, jobs, given.workers))


def posteriors(given):
    jobs = [{"design": design, "seed": seed} for seed in given.seeds for design in SAMPLED]
    tabulate("sample", run("posterior_loci", one_posterior, jobs, given.workers))


def one_null(name, polygenic, seed):
    """Candidates on two parameters. A polygenic trait is null given its background."""
    rng = np.random.default_rng([seed, 1])
    markers = independent(rng, 200, 2000) if name == "independent" else panel(name)
    model = genetic(rng, markers, polygenic=polygenic).model
    model = model.replace(candidates=dict.fromkeys(["asymptote", "midpoint"], markers.columns))
    p_values = nl.scores(nl.select(model, random_seed=seed, progressbar=False))["p_value"]
    return {
        f"{param} {level}": (p_values[param] < level).mean()
        for param in ("midpoint", "any")
        for level in (0.01, 0.5)
    }


def calibration(given):
    """The data sets are pooled, as linked markers leave each one's own median very noisy."""
    cells = [("independent", 0.0), ("wheat", 0.0), ("rice", 0.0), ("rice", 0.6)]
    jobs = [{"name": x, "polygenic": h, "seed": seed} for seed in given.seeds for x, h in cells]
    rows, table = run("null_scores", one_null, jobs, given.workers), {}
    for param in ("midpoint", "any"):
        shares = rows.groupby(["name", "polygenic"])[[f"{param} 0.5", f"{param} 0.01"]]
        half, error = shares.mean().iloc[:, 0], shares.sem().iloc[:, 0]
        inflation, more = (
            stats.chi2.median(1) / stats.chi2.isf(x, 1) for x in (half, half + error)
        )
        texts = [f"{x:.2f} ± {y - x:.2f}" for x, y in zip(inflation, more, strict=True)]
        table[f"{param}: inflation"] = pd.Series(texts, half.index)
        table[f"{param}: % under 0.01"] = 100 * shares.mean().iloc[:, 1]
    show("Scores under the null", pd.DataFrame(table))


def one_set(name, verb, seed):
    found = genetic(np.random.default_rng([seed, 2]), panel(name), (0.2, 0.15), 0.2)
    more = {"chains": 2, "cores": 1, "tune": 100, "draws": 200} if verb == "sample" else {}
    with warnings.catch_warnings(action="ignore"):
        result = getattr(nl, verb)(found.model, random_seed=seed, progressbar=False, **more)
    sets = [each.split(", ") for each in nl.loci(result)["credible_set"]]
    held = sum(not set(each).isdisjoint(found.true) for each in sets)
    return {"sets": len(sets), "held": held, "members": sum(map(len, sets))}


def sets(given):
    cells = [("wheat", "select"), ("rice", "select"), ("wheat", "sample")]
    jobs = [{"name": x, "verb": verb, "seed": seed} for seed in given.seeds for x, verb in cells]
    rows = run("credible_sets", one_set, jobs, given.workers).groupby(["name", "verb"]).sum()
    table = {"sets": rows["sets"], "% with a causal marker": 100 * rows["held"] / rows["sets"]}
    show("Credible sets", pd.DataFrame(table | {"mean size": rows["members"] / rows["sets"]}))


def real(_):
    """From the files to a table of loci."""
    folder = reference.FOLDER
    markers = nl.read_genotypes(folder / "root_markers.csv", positions=folder / "root_map.csv")
    table = pd.read_csv(folder / "root_angle.csv")
    data = nl.Data(table, subject="line", time="minute", response="angle", covariates=markers)
    curve = four_parameter_logistic.replace(baseline=0)  # the angle is measured from the start
    roots = nl.Model(curve, data, candidates=dict.fromkeys(curve.params, markers.table.columns))

    genotypes = nl.read_plink(folder / "rice")
    searched = dict.fromkeys(["size", "rate"], genotypes.table.columns)
    for model, typed in (
        (roots, markers),
        (reference.rice(None, genotypes, candidates=searched), genotypes),
    ):
        selection = nl.select(model, random_seed=1, progressbar=False)
        print(selection, nl.loci(selection, typed).to_string(max_colwidth=40), sep="\n\n")
        best = nl.scores(selection).join(typed.markers, on="covariate").sort_values("p_value")
        print(best.loc["any"].groupby("chromosome").head(1).head().to_string())
    plain = nl.select(roots, adjust=False, random_seed=1, progressbar=False)
    print(nl.loci(plain, markers).to_string(max_colwidth=40))


if __name__ == "__main__":
    parts = {each.__name__: each for each in (selections, posteriors, calibration, sets, real)}
    given = options(__doc__, 50, *parts)
    for part in given.parts:
        parts[part](given)
