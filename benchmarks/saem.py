"""SAEM with no Newton finish: how near it ends to the maximum, and where its time goes."""

import time
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pandas as pd

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import oral_model
from benchmarks.runner import options, run, show
from pmnlme.model import evaluator
from pmnlme.saem import loop, simulation, spike_slab

MODELS = {name: build for name, (build, _) in reference.MAXIMA.items()} | {
    "infusion": reference.infusion,
    "step curve": reference.step_curve,
    "oral_1000": reference.oral_1000,
}
KERNELS = {
    simulation: ["noise", "transition"],
    loop: ["subject_derivatives", "approximate", "maximize", "follow"],
    spike_slab: ["slab_probabilities", "slab_update"],
}


def one(name, seed):
    model = MODELS[name]()
    known = name in reference.MAXIMA
    best = (
        reference.MAXIMA[name][1]
        if known
        else nl.fit(model, random_seed=seed, progressbar=False).loglik
    )
    fit = nl.fit(model, finish=False, random_seed=seed, progressbar=False)
    return {"short": best - fit.loglik, "iterations": len(fit.iterates), "converged": fit.converged}


def compiled_share(verb, model):
    """The share of SAEM's time that compiled functions take; for `select`, on the path."""
    calls, inside, total = [], [], []

    def timed(function):
        def call(*arguments):
            start = time.perf_counter()
            found = function(*arguments)
            calls.append(time.perf_counter() - start)
            return found

        return call

    def timed_run(saem, state, schedule, rng, progress, prior=None, candidates=None):
        calls.clear()
        start = time.perf_counter()
        found = saem_run(saem, state, schedule, rng, progress, prior, candidates)
        if verb is nl.fit or candidates is not None:
            total.append(time.perf_counter() - start)
            inside.append(sum(calls))
        return found

    verb(model, random_seed=0, progressbar=False)
    saem_run, compile_graph = loop.Saem.run, evaluator.compile_graph
    with ExitStack() as stack:
        stack.enter_context(patch.object(loop.Saem, "run", timed_run))
        stack.enter_context(
            patch.object(evaluator, "compile_graph", lambda x: timed(compile_graph(x)))
        )
        for module, names in KERNELS.items():
            for name in names:
                stack.enter_context(patch.object(module, name, timed(getattr(module, name))))
        for seed in range(3):
            verb(model.replace(), random_seed=seed, progressbar=False)
    return sum(inside) / sum(total)


def main():
    given = options(__doc__, 10)
    jobs = [{"name": name, "seed": seed} for name in MODELS for seed in given.seeds]
    rows = run("saem", one, jobs, given.workers).groupby("name", sort=False)
    table = rows.agg({"short": "max", "iterations": "median", "converged": "sum"})
    show(f"The most by which {given.count} runs fell short", table)

    table = pd.read_csv(reference.FOLDER / "oral_1000.csv")
    noise = np.random.default_rng(0).standard_normal((1000, 500))
    noise = pd.DataFrame(noise, table["id"].unique()).add_prefix("x")
    searched = oral_model(table, noise, candidates={"CL": noise.columns})
    for name, model in (("wheat", reference.wheat()), ("oral_1000", searched)):
        shares = [compiled_share(verb, model) for verb in (nl.fit, nl.select)]
        print(
            f"{name}: compiled functions take {shares[0]:.0%} of SAEM, {shares[1]:.0%} of the path"
        )


if __name__ == "__main__":
    main()
