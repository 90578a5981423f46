"""Time the verbs against their goals, from a cold start, and on small and large inputs."""

import os
import subprocess
import sys
import tempfile
import time
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

import model_templates as templates
import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import logistic_design, oral_model, oral_table
from benchmarks.runner import options, show

# job: (verb, model, the peer's seconds and the goal, both on the reference machine)
GOALS = {
    "select: logistic, q 500": (nl.select, partial(logistic_design, 901), 431, 4.3),
    "select: logistic, q 2000": (nl.select, partial(logistic_design, 902, q=2000), 168, 8),
    "select: step_curve": (nl.select, reference.step_curve, 301, 10),
    "select: wheat 6A": (nl.select, reference.wheat, np.nan, 10),
    "fit: theophylline": (nl.fit, reference.theophylline, 3.5, 0.35),
    "fit: oral_1000": (nl.fit, reference.oral_1000, 52, 2.6),
    "fit: phenobarbital": (nl.fit, reference.phenobarbital, 23.5, 1.2),
    "fit: infusion_2cpt": (nl.fit, reference.infusion, 110, 4),
    "fit: Michaelis-Menten": (nl.fit, reference.michaelis_menten, 69, 14),
    "stepwise: soybean": (nl.stepwise, reference.soybean_search, 897, 18),
}
FIRST_FIT = """
import pmnlme as nl, pytensor.tensor as pt
from model_templates import one_compartment_oral as curve
if {novel}:
    @nl.template(ka=nl.Param(1, "log"), V=nl.Param(0.5, "log"), CL=nl.Param(0.05, "log"))
    def curve(time, dose, ka, V, CL):
        return {novel} + dose * ka / (V * ka - CL) * (pt.exp(-CL / V * time) - pt.exp(-ka * time))
table = nl.load_data("theophylline").query("Time > 0")
data = nl.Data(table, subject="Subject", time="Time", response="conc", dose="Dose")
nl.fit(nl.Model(curve, data), progressbar=False)
"""


def seconds(call, *arguments, **keywords):
    began = time.perf_counter()
    call(*arguments, **keywords)
    return time.perf_counter() - began


def goals(factor):
    rows = {}
    for job, (verb, build, peer, goal) in GOALS.items():
        model = build()
        first, *later = (
            seconds(verb, model, random_seed=seed, progressbar=False) for seed in range(4)
        )
        rows[job] = (
            first,
            np.median(later),
            goal * factor,
            round(peer * factor / np.median(later), -1),
        )
    show(
        "Goals",
        pd.DataFrame(
            rows, ["first call, s", "later, s", "goal, s", "times the peer"]
        ).T.rename_axis("job"),
    )


def startup(factor):
    rows = {}
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"PYTENSOR_FLAGS": f"base_compiledir={cache}", "NUMBA_CACHE_DIR": cache}
        for case, novel, goal in (
            ("empty cache", 0, 40),
            ("filled cache", 0, 8),
            ("a new curve", 1e-9, 15),
        ):
            command = [sys.executable, "-c", FIRST_FIT.format(novel=novel)]
            rows[case] = seconds(subprocess.run, command, env=env, check=True), goal * factor
    rows["importing PyTensor, Numba and pandas alone"] = (
        seconds(
            subprocess.run, [sys.executable, "-c", "import pandas, pytensor.link.numba.dispatch"]
        ),
        np.nan,
    )
    show(
        "From starting Python to a theophylline fit",
        pd.DataFrame(rows, ["s", "goal, s"]).T.rename_axis("case"),
    )


def _calls(n, q, folder):
    """Every verb and plot, as (name, call), on `n` subjects with `q` candidates."""
    rng = np.random.default_rng(n)
    markers = pd.DataFrame(rng.integers(0, 3, (n, q), dtype=np.int8)).add_prefix("m")
    table = oral_table(n, n, shift=np.outer(markers["m0"] - 1, [0, 0, 0.4]))
    positions = pd.DataFrame(
        {"position": np.arange(q), "chromosome": np.arange(q) * 4 // q}, markers.columns
    )
    quiet, path = {"random_seed": 1, "progressbar": False}, Path(folder, "saved.nc")
    yield "Data and Model", lambda: oral_model(table, markers, candidates={"CL": markers.columns})
    model = oral_model(table, markers, candidates={"CL": markers.columns})
    few = model.replace(candidates=dict.fromkeys(["V", "CL"], markers.columns[:6]))
    for verb, argument in ((nl.fit, model), (nl.select, model), (nl.stepwise, few)):
        yield verb.__name__, partial(verb, argument, **quiet)
    yield "scan", partial(nl.scan, model, positions["chromosome"], **quiet)
    selection = nl.select(model, **quiet)
    yield "bootstrap, 10 refits", partial(nl.bootstrap, selection.best, replicates=10, **quiet)
    yield "random_effect_test", partial(nl.random_effect_test, selection.best, "V", **quiet)
    yield "compare", partial(nl.compare, {"a": selection, "b": selection})
    for verb in (
        nl.summary,
        nl.inclusion_probabilities,
        nl.scores,
        nl.loci,
        nl.predict,
        nl.simulate,
        nl.residuals,
    ):
        yield verb.__name__, partial(verb, selection)
    yield "to_pymc", partial(nl.to_pymc, model)
    yield "save", partial(nl.save, selection, path)
    yield "load", partial(nl.load, path, templates.one_compartment_oral)
    for name in (name for name in dir(nl) if name.startswith("plot_") and name != "plot_prior"):
        extra = {"positions": positions} if name in ("plot_inclusion", "plot_manhattan") else {}
        extra |= {"marker": "m0"} if name == "plot_locus" else {}
        yield (
            name,
            lambda name=name, extra=extra: getattr(nl, name)(selection, **extra).savefig(
                Path(folder, "plot.png")
            ),
        )


def verbs(_):
    import matplotlib.pyplot as plt

    rows = {}
    with tempfile.TemporaryDirectory() as folder:
        for size, (n, q) in {"small": (30, 24), "large": (1000, 25_000)}.items():
            for name, call in _calls(n, q, folder):
                row = rows.setdefault(name, {})
                row[f"{size}, first"], row[f"{size}, later"] = seconds(call), seconds(call)
                if size == "large":
                    tracemalloc.start()
                    call()
                    row["large, peak MB"] = round(tracemalloc.get_traced_memory()[1] / 1e6)
                    tracemalloc.stop()
                plt.close("all")
    show(
        "Seconds on 30 subjects with 24 candidates, and 1,000 with 25,000",
        pd.DataFrame(rows).T.rename_axis("call"),
    )


def doses(_):
    rows = {}
    for count in (10, 100, 1000):
        rng = np.random.default_rng(count)
        given = np.cumsum(rng.uniform(8, 16, (40, count)), axis=1)
        seen = rng.uniform(given[:, :1] + 0.1, given[:, -1:] + 24, (40, 10))
        table = pd.DataFrame(
            {"ID": np.repeat(np.arange(40), count + 10), "TIME": np.hstack([given, seen]).ravel()}
        )
        table = table.assign(AMT=np.tile([100] * count + [0] * 10, 40), DV=1.0).sort_values(
            ["ID", "TIME"]
        )
        model = nl.Model(
            templates.one_compartment_iv, nl.Data.from_nonmem(table), residual="proportional"
        )
        truth = {"V": 30, "CL": 2, "omega[V]": 0.2, "omega[CL]": 0.3, "sigma_prop": 0.1}
        model = model.replace(
            data=nl.Data.from_nonmem(nl.simulate(model, params=truth, random_seed=1))
        )
        rows[count] = min(
            seconds(nl.fit, model, random_seed=seed, progressbar=False) for seed in range(2)
        )
    show(
        "fit with irregular doses: 40 subjects, 10 samples each",
        pd.Series(rows, name="s").rename_axis("doses a subject").to_frame(),
    )


if __name__ == "__main__":
    parts = {each.__name__: each for each in (goals, startup, verbs, doses)}
    given = options(__doc__, 0, *parts)
    for part in given.parts:
        # This machine's time on a fixed workload over the reference machine's scales the goals.
        parts[part](float(os.environ.get("PMNLME_MACHINE_FACTOR", 1)))
