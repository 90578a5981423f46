"""Simulation-based calibration of `sample`, and its results on the logistic design and on wheat."""

import time
import warnings

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy import stats

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, logistic_design, long_table, standardise
from benchmarks.runner import options, run, show

THINNED, SLAB = 49, 0.3**2


def calibration(seed):
    """Ranks of the truth among the draws, for a small decay model with four candidates."""
    import pymc as pm

    @nl.template(
        size=nl.Param(10, "log", random=False, prior=pm.LogNormal.dist(2.3, 0.3)),
        rate=nl.Param(0.3, "log", prior=pm.LogNormal.dist(-1.2, 0.3)),
    )
    def decay(time, size, rate):
        return size * pt.exp(-rate * time)

    rng, times = np.random.default_rng(seed), np.array([0.5, 2, 6])
    x = standardise(rng.standard_normal((15, 4)) + rng.standard_normal((15, 1)))
    beta = (rng.random(4) < 0.4) * rng.normal(0, np.sqrt(SLAB), 4)
    truth = {
        "size": rng.lognormal(2.3, 0.3),
        "rate": rng.lognormal(-1.2, 0.3),
        "omega": abs(rng.normal(0, 0.3)),
        "sigma_add": rng.lognormal(-0.5, 0.3),
    }
    rate = truth["rate"] * np.exp(x @ beta + rng.normal(0, truth["omega"], 15))
    y = truth["size"] * np.exp(-rate[:, None] * times) + rng.normal(0, truth["sigma_add"], (15, 3))
    priors = {
        "omega": pm.HalfNormal.dist(0.3),
        "sigma_add": pm.LogNormal.dist(-0.5, 0.3),
        "inclusion": 0.4,
        "slab": SLAB,
    }
    model = nl.Model(
        decay,
        as_data(long_table(times, y), pd.DataFrame(x, columns=list("abcd"))),
        candidates={"rate": list("abcd")},
        priors=priors,
    )
    with warnings.catch_warnings(action="ignore"):
        idata = nl.sample(
            model,
            draws=10 * THINNED,
            tune=250,
            chains=1,
            log_likelihood=None,
            posterior_predictive=False,
            random_seed=seed,
            progressbar=False,
        )
    draws = {name: idata["posterior"][name].to_numpy().ravel()[::10] for name in truth}
    draws["count"], truth["count"] = (
        (idata["effects"]["which"].to_numpy() >= 0).sum(axis=2).ravel()[::10],
        np.count_nonzero(beta),
    )
    ranks = {
        name: (draws[name] < value).sum() + rng.integers((draws[name] == value).sum() + 1)
        for name, value in truth.items()
    }
    return ranks | {
        "probability": nl.inclusion_probabilities(idata).tolist(),
        "included": (beta != 0).tolist(),
    }


def logistic(seed, q):
    import arviz as az

    idata = nl.sample(logistic_design(seed, q=q), cores=1, random_seed=seed, progressbar=False)
    found, true = nl.inclusion_probabilities(idata)["midpoint"], ["x1", "x2", "x3"]
    rows = [
        "asymptote",
        "midpoint",
        "scale",
        "omega[midpoint]",
        "sigma_add",
        *(f"beta[midpoint, {x}]" for x in true),
    ]
    table = az.summary(idata, var_names=idata.attrs["quantities"].split("\n"), round_to="none").loc[
        rows
    ]
    omega = nl.summary(idata).loc["omega[midpoint]"]
    return {
        "least true": found[true].min(),
        "sum of others": found.drop(true).sum(),
        "covers": omega["lower"] < np.sqrt(200) < omega["upper"],
        "R-hat": table["r_hat"].max(),
        "ESS": table["ess_bulk"].min(),
    }


def main():
    given = options(__doc__, 10, "calibration", "logistic", "wheat")
    if "calibration" in given.parts:
        rows = run(
            "calibration",
            calibration,
            [{"seed": seed} for seed in range(15 * given.count)],
            given.workers,
        )
        names = ["size", "rate", "omega", "sigma_add", "count"]
        uniform = {
            name: stats.chisquare(np.bincount(rows[name].astype(int) // 5, minlength=10)).pvalue
            for name in names
        }
        show(
            f"p-values that the ranks are uniform, over {len(rows)} data sets",
            pd.DataFrame([uniform]),
        )
        each = rows[["probability", "included"]].explode(["probability", "included"]).astype(float)
        show(
            "Calibration of inclusion",
            each.groupby(
                pd.cut(each["probability"], [0, 0.15, 0.3, 0.7, 1]).rename("range")
            ).mean(),
        )
    if "logistic" in given.parts:
        rows = run(
            "posterior",
            logistic,
            [{"seed": seed, "q": q} for seed in given.seeds for q in (500, 2000)],
            given.workers,
        )
        worst = {
            "least true": "min",
            "sum of others": "max",
            "covers": "sum",
            "R-hat": lambda x: f"{x.max():.4f}",
            "ESS": "min",
        }
        show(
            f"The worst of {given.count} data sets, and how many cover omega",
            rows.groupby("q").agg(worst),
        )
    for seed in given.seeds[:3] if "wheat" in given.parts else ():
        began = time.perf_counter()
        groups = nl.inclusion_groups(
            nl.sample(reference.wheat(), random_seed=seed, progressbar=False)
        )
        print(
            f"wheat, seed {seed}: chains within {groups['chain_range'].max():.3f} on every "
            f"group, {time.perf_counter() - began:.0f} s"
        )


if __name__ == "__main__":
    main()
