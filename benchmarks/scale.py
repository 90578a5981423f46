"""Whole genomes, many subjects, clusters and a joint search: time, memory and results."""

import time

import numpy as np
import pandas as pd

import pmnlme as nl
from benchmarks.designs import logistic_design, oral_model, oral_table
from benchmarks.runner import alone, options, run, show
from benchmarks.speed import seconds
from examples import amikacin_like
from examples.select_markers import simulate_trial, trial_model

QUIET = {"random_seed": 1, "progressbar": False}


def chromosomes(markers):
    return pd.Series(np.arange(markers.shape[1]) * 21 // markers.shape[1] + 1, markers.columns)


def one_genome(count, verb):
    nl.fit(trial_model(*simulate_trial(count=10)[:2]), **QUIET)
    scores, markers, true = simulate_trial(7, count=count)
    began = time.perf_counter()
    result = getattr(nl, verb)(trial_model(scores, markers), **QUIET)
    took, found = time.perf_counter() - began, nl.inclusion_probabilities(result)["midpoint"]
    chosen = found.index[found > 0.5]
    nearest = np.abs(np.corrcoef(markers[true].T, markers[chosen].T)[: len(true), len(true) :]).max(
        axis=1
    )
    return {"s": took, "chosen": len(chosen), "least r to a planted marker": nearest.min()}


def genome(_):
    jobs = [(26_189, "select"), (260_000, "select"), (25_000, "sample")]
    rows = {f"{verb}, {count}": alone(one_genome, count, verb) for count, verb in jobs}
    show("220 varieties, 18 days, 3 planted markers", pd.DataFrame(rows).T.rename_axis("markers"))


def subjects(_):
    rows = {}
    for name, verb, build, small in (
        ("select, q 500", nl.select, lambda n: logistic_design(5, n), 500),
        ("fit, oral", nl.fit, lambda n: oral_model(oral_table(5, n)), 1000),
    ):
        times = [
            min(seconds(verb, model, **QUIET) for _ in range(2))
            for model in map(build, (small, 10 * small))
        ]
        rows[name] = small, *times, times[1] / times[0]
    show(
        "Ten times the subjects",
        pd.DataFrame(rows, ["N", "s", "s at 10 N", "ratio"], dtype=object).T.rename_axis("job"),
    )


def cluster(_):
    from distributed import Client, LocalCluster

    scores, markers, _ = simulate_trial(7, count=26_189)
    model, rows = trial_model(scores, markers), {}
    for workers in (1, 2):
        with (
            LocalCluster(
                n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
            ) as local,
            Client(local) as client,
        ):
            times = [
                seconds(
                    nl.scan,
                    model,
                    chromosomes(markers),
                    executor=client.get_executor(),
                    random_seed=seed,
                    progressbar=False,
                )
                for seed in range(3)
            ]
        rows[workers] = times[0], min(times[1:])
    show(
        "A scan of 21 chromosomes on Dask",
        pd.DataFrame(rows, ["first call, s", "later, s"]).T.rename_axis("workers"),
    )
    print(f"\ntwo workers are {rows[1][1] / rows[2][1]:.2f} times as fast as one")


def one_null(seed):
    scores, markers, _ = simulate_trial(seed, count=4200, effects=())
    return {
        "empty": not nl.scan(
            trial_model(scores, markers), chromosomes(markers), random_seed=seed, progressbar=False
        ).selected["midpoint"]
    }


def null(given):
    rows = run("null_scans", one_null, [{"seed": seed} for seed in given.seeds], given.workers)
    print(
        f"\nWith no true marker, {rows['empty'].sum()} of {len(rows)} scans of 21 "
        "groups chose nothing"
    )


def one_study(seed):
    data = nl.Data.from_nonmem(amikacin_like.simulate_study(seed))
    true = nl.fit(amikacin_like.true_model(data), **QUIET).criteria["bic_hybrid"]
    began = time.perf_counter()
    selection = nl.stepwise(amikacin_like.search_model(data), **QUIET)
    return {
        "s": time.perf_counter() - began,
        "models": len(selection.table),
        "criterion less the truth's": selection.criterion - true,
    }


def joint(given):
    rows = run(
        "amikacin_like", one_study, [{"seed": seed} for seed in given.seeds[:10]], given.workers
    )
    show(
        "stepwise on ten amikacin-like studies",
        rows.drop(columns="seed").agg(["min", "median", "max"]).rename_axis("over seeds"),
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (genome, subjects, cluster, null, joint)}
    given = options(__doc__, 40, *parts)
    for part in given.parts:
        parts[part](given)
