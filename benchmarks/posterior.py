"""What `sample` gives by default on the logistic design, on wheat, and on a lag and a step."""

import time

import numpy as np
import pandas as pd

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import logistic_design
from benchmarks.runner import options, run, show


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
    table = az.summary(idata, round_to="none").loc[rows]
    omega = nl.summary(idata).loc["omega[midpoint]"]
    return {
        "least true": found[true].min(),
        "sum of others": found.drop(true).sum(),
        "covers": omega["lower"] < np.sqrt(200) < omega["upper"],
        "R-hat": table["r_hat"].max(),
        "ESS": table["ess_bulk"].min(),
    }


def warfarin(residual):
    records = pd.read_csv(reference.FOLDER / "warfarin_pkpd.csv").query("DVID == 'cp'")
    records = records.drop(columns="DVID").query(
        "EVID == 1 or DV > 0" if residual == "combined" else "ID > 0"
    )
    lagged = reference.templates.one_compartment_oral.replace(lag=nl.Param(0.5, "log"))
    return nl.Model(lagged, nl.Data.from_nonmem(records), residual=residual)


HARD = {
    "warfarin with a lag, additive": lambda: warfarin("additive"),
    "the same, combined, without the zeros": lambda: warfarin("combined"),
    "step_curve": reference.step_curve,
}


def hard(name, seed):
    import arviz as az

    model, began = HARD[name](), time.perf_counter()
    idata = nl.sample(model, random_seed=seed, progressbar=False)
    took, table = time.perf_counter() - began, az.summary(idata, round_to="none")
    diverging = int(idata["sample_stats"]["diverging"].sum())
    return {
        "s": took,
        "divergences": diverging,
        "R-hat": table["r_hat"].max(),
        "ESS": table["ess_bulk"].min(),
    }


def main():
    given = options(__doc__, 10, "logistic", "wheat", "hard")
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
    if "hard" in given.parts:
        jobs = [{"name": name, "seed": seed} for name in HARD for seed in given.seeds[:3]]
        worst = {
            "s": "median",
            "divergences": "sum",
            "R-hat": lambda x: f"{x.max():.4f}",
            "ESS": "min",
        }
        show(
            "The worst of three seeds",
            run("hard posterior", hard, jobs, 1).groupby("name").agg(worst),
        )


if __name__ == "__main__":
    main()
