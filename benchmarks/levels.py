"""Groups, kinships and autocorrelation: accuracy, coverage, prediction, time and memory."""

import io
import subprocess
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.optimize import minimize_scalar

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, line, long_table
from benchmarks.runner import alone, options, run, show
from benchmarks.speed import seconds
from benchmarks.trials import (
    GROWTH,
    NESTED_TRUTH,
    enumerable_trial,
    importance_loglik,
    nested_growth,
    related_markers,
)

QUIET = {"random_seed": 1, "progressbar": False}


def fit(model, seed=1):
    return nl.fit(model, random_seed=seed, progressbar=False)


def maxima(given):
    rows = {}
    for name, (build, maximum, *_) in reference.LEVEL_MAXIMA.items():
        model = build()
        found = [fit(model, seed).loglik - maximum for seed in given.seeds[:5]]
        rows[name] = {"least": min(found), "most": max(found)}
    show("loglik less the reference, over 5 seeds", pd.DataFrame(rows).T.rename_axis("data"))


@nl.template(a=nl.Param(10.0))
def flat(time, a):
    return a + 0 * time


def peers(_):
    """lme4 and nlme on their own examples, which `levels.R` writes out with its results."""
    common, correlated = nl.Param(10, random=False), nl.Gaussian("additive", autocorrelated=True)
    mean, intercept = flat.replace(a=common), line.replace(b=nl.Param(1, random=False))
    models = {
        "Pastes": (flat, {"levels": [nl.Level("batch", "a")]}),
        "Penicillin": (mean, {"levels": [nl.Level("plate", "a"), nl.Level("sample", "a")]}),
        "Oats": (intercept, {"levels": [nl.Level("Block", "a")]}),
        "Pixel": (
            line.replace(a=nl.Param(1000), b=nl.Param(1, random=False)),
            {"levels": [nl.Level("Dog", ["a", "b"], covariance="full")]},
        ),
        "BodyWeight": (line, {"covariance": "full", "residual": correlated}),
    }
    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        script = Path(__file__).with_suffix(".R")
        theirs = pd.read_csv(
            io.StringIO(subprocess.check_output(["Rscript", script, folder], text=True))
        )
        for name, own in theirs.groupby("data", sort=False):
            (template, more), own = models[name], own.set_index("quantity")["value"]
            data = as_data(pd.read_csv(Path(folder) / f"{name}.csv"))
            result = fit(nl.Model(template, data, **more))
            table = nl.summary(result)
            apart = (table["estimate"] - own.drop(["loglik", "se"])) / table["se"].fillna(1)
            rows[name] = {
                "loglik": f"{result.loglik:.3f}",
                "the peer's": f"{own['loglik']:.3f}",
                "estimates apart, in se": apart.abs().max(skipna=False),
                "se of a, over the peer's": table.loc["a", "se"] / own["se"],
            }
    show("Beside lme4 and nlme", pd.DataFrame(rows).T.rename_axis("data"))


def one_sparse(seed, keep):
    model = nested_growth(seed, families=20, plants=3, keep=keep)
    result = fit(model, seed)
    exact, error = importance_loglik(model.data.table, nl.summary(result)["estimate"])
    return {"apart": abs(result.loglik - exact), "error": error, "converged": result.converged}


def sparse(given):
    jobs = [{"seed": seed, "keep": keep} for seed in given.seeds[:5] for keep in (1, 2, 3)]
    rows = run("sparse_levels", one_sparse, jobs, given.workers)
    worst = rows.groupby("keep").agg({"apart": "max", "error": "max", "converged": "sum"})
    show("loglik beside importance sampling, by observations a plant", worst)


def one_interval(seed):
    result, truth = fit(nested_growth(seed), seed), pd.Series(NESTED_TRUTH)
    shares = nl.variance_shares(result).xs("family", level="level")
    for name in shares.index:
        own, shared = truth[f"omega[{name}]"] ** 2, truth[f"omega[{name} | family]"] ** 2
        truth[f"share[{name}]"] = shared / (own + shared)
    table = pd.concat([nl.summary(result), shares.rename("share[{}]".format)])
    return dict((table["lower"] < truth) & (truth < table["upper"]))


def coverage(given):
    rows = run("level_intervals", one_interval, [{"seed": x} for x in given.seeds], given.workers)
    covered = 100 * rows.drop(columns="seed").mean().rename_axis("quantity")
    show("Coverage of 95% intervals in 30 families of 4 plants", covered.to_frame("%"))


def posterior(given):
    rows = {}
    for seed in given.seeds[:3]:
        model, exact = enumerable_trial(seed)
        found = nl.inclusion_probabilities(nl.sample(model, random_seed=seed, progressbar=False))
        rows[seed] = np.abs(found["a"] - exact).max()
    show("Most apart from enumeration", pd.Series(rows).rename_axis("seed").to_frame("apart"))


def gblup(kinship, known):
    """The predictions for all labels, with the heritability estimated by REML."""
    values, vectors = np.linalg.eigh(kinship.loc[known.index, known.index])
    y, ones = known.to_numpy() @ vectors, vectors.sum(axis=0)

    def parts(share):
        weight = 1 / (share * values.clip(min=0) + 1 - share)
        return weight, y - ones * (weight * ones @ y) / (weight @ ones**2)

    def loss(share):
        weight, errors = parts(share)
        fixed = np.log(weight @ ones**2) - np.log(weight).sum()
        return (len(y) - 1) * np.log(weight @ errors**2) + fixed

    share = minimize_scalar(loss, bounds=(0, 0.999)).x
    return share * kinship[known.index] @ (vectors @ np.multiply(*parts(share)))


def prediction(given):
    """Five folds of the rice accessions. The truth is an accession's mean of its plants' values."""
    table = pd.read_csv(reference.FOLDER / "rice_growth.csv")
    kinship = nl.kinship(nl.read_plink(reference.FOLDER / "rice"))
    related = nl.Level("accession", ["size", "rate"], kinship=kinship, covariance="full")
    levels = [replace(reference.ACCESSIONS[0], covariance="full"), related]
    plants, slow = table.groupby("plant")[["accession", "experiment"]].first(), 0.0285
    table["clock"] = (1 - np.exp(-slow * (table["day"] - 10))) / slow
    lines = table.groupby("plant").apply(lambda x: np.polyfit(x["clock"], np.log(x["area"]), 1))
    own = pd.DataFrame({"size": lines.str[1], "rate": np.log(lines.str[0])})
    own -= own.groupby(plants["experiment"]).transform("mean")
    truth, rows = own.groupby(plants["accession"]).mean(), []
    for seed in given.seeds[:3]:
        folds, found = np.random.default_rng(seed).permutation(len(truth)) % 5, []
        for unseen in (truth.index[folds == at] for at in range(5)):
            seen = table[~table["accession"].isin(unseen)]
            result = fit(reference.rice(seen, levels=levels, covariance="full"))
            new = pd.DataFrame({"accession": unseen, "experiment": "E1"})
            at = [
                np.log(nl.predict(result, new, times=[10, 11], level=x, interval=None)["estimate"])
                .to_numpy()
                .reshape(-1, 2)
                for x in ("individual", "population")
            ]
            ours = [at[0][:, 0] - at[1][:, 0], np.log(np.diff(at[0]) / np.diff(at[1]))[:, 0]]
            theirs = [gblup(kinship, truth[name].drop(unseen))[unseen] for name in truth]
            columns = pd.MultiIndex.from_product([["pmnlme", "GBLUP"], truth.columns])
            found.append(pd.DataFrame(np.transpose([*ours, *theirs]), unseen, columns))
        rows.append(pd.concat(found).apply(lambda x: x.corr(truth[x.name[1]])))
    show(
        "Correlation with unseen accessions", pd.DataFrame(rows).mean().unstack().rename_axis("by")
    )


def one_rice():
    genotypes = nl.read_plink(reference.FOLDER / "rice")
    searched = dict.fromkeys(["size", "rate"], genotypes.table.columns)
    jobs = {
        "fit, plants alone": (nl.fit, reference.rice(levels=[]), 4),
        "fit, both levels": (nl.fit, reference.rice(), 4),
        "select, both levels": (nl.select, reference.rice(None, genotypes, candidates=searched), 2),
    }
    return {
        name: min(seconds(verb, model, **QUIET) for _ in range(count))
        for name, (verb, model, count) in jobs.items()
    }


def one_nested(families):
    fit(nested_growth(0))
    model = nested_growth(5, families)
    return {"s": min(seconds(nl.fit, model, **QUIET) for _ in range(2))}


def one_kinship(count):
    rng, times = np.random.default_rng(0), np.arange(2.0, 40, 4)
    markers = related_markers(rng, count, 2 * count)
    genetic = (markers.to_numpy(np.float32) - 1) @ rng.standard_normal((2 * count, 1), np.float32)
    phi = np.log([100, 20]) + rng.normal(0, (0.12, 0.08), (count, 2))
    top, middle = np.exp(phi + genetic / genetic.std() * [0, 0.1]).T[..., None]
    table = long_table(
        times, top / (1 + np.exp((middle - times) / 4)) + rng.normal(0, 3, (count, 10))
    )
    data, began = as_data(table.assign(id=markers.index[table["id"]])), time.perf_counter()
    level = nl.Level("id", ["midpoint"], kinship=nl.kinship(markers))
    result = fit(nl.Model(GROWTH, data, levels=[level]))
    assert result.converged
    return {"s": time.perf_counter() - began}


def times(_):
    show("Rice, s", pd.DataFrame([alone(one_rice)]))


def scale(_):
    jobs = {f"{x} families of 4": (one_nested, x) for x in (30, 300, 3000)}
    jobs |= {f"a kinship of {x} subjects": (one_kinship, x) for x in (500, 5000)}
    rows = {name: alone(*job) for name, job in jobs.items()}
    show("fit", pd.DataFrame(rows).T.rename_axis("job"))


if __name__ == "__main__":
    every = maxima, peers, sparse, coverage, posterior, prediction, times, scale
    parts = {each.__name__: each for each in every}
    given = options(__doc__, 200, *parts)
    for part in given.parts:
        parts[part](given)
