"""The speed of `sample`, beside PyMC models written by hand and beside an earlier checkout.

A speed is the lowest bulk ESS of the rows of `summary`, per second of the whole call. Each side
runs in a fresh process, one after the other. `PMNLME_BASELINE` is the earlier checkout's folder.
"""

import json
import os
import subprocess
import sys
import time
import warnings
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import logistic_design
from benchmarks.runner import options, show
from examples.select_markers import simulate_trial, trial_model


def phenobarbital_ode():
    @nl.ode_template(
        states={"x": 0}, output=lambda x, V: x / V, V=nl.Param(1, "log"), CL=nl.Param(0.005, "log")
    )
    def bolus(time, x, V, CL):
        return {"x": -CL / V * x}

    return reference.phenobarbital().replace(template=bolus)


# job: (the model, the arguments of `sample`)
JOBS = {
    "theophylline": (reference.theophylline, {}),
    "soybean": (reference.soybean, {}),
    "infusion_2cpt": (reference.infusion, {}),
    "oral_1000": (reference.oral_1000, {}),
    "phenobarbital": (reference.phenobarbital, {}),
    "logistic, q 500": (lambda: logistic_design(904), {}),
    "phenobarbital as an ODE": (phenobarbital_ode, {"draws": 300, "tune": 300, "chains": 2}),
    "25,000 markers": (lambda: trial_model(*simulate_trial(7, count=25_000)[:2]), {}),
}


def oral(table, ka, V, CL):
    t, exp = table["Time"].to_numpy(), pm.math.exp
    return table["Dose"].to_numpy() * ka / (V * ka - CL) * (exp(-CL / V * t) - exp(-ka * t))


def growth(table, asymptote, midpoint, scale):
    return asymptote * pm.math.sigmoid((table["Time"].to_numpy() - midpoint) / scale)


def infused(table, CL, V1, Q, V2):
    t, rate, length = (table[key].to_numpy() for key in ("TIME", "rate", "length"))
    total, back = (CL + Q) / V1 + Q / V2, Q / V2
    gap, on, found = pm.math.sqrt(total**2 - 4 * CL / V1 * back), np.minimum(t, length), 0
    for sign in (1, -1):
        k = (total + sign * gap) / 2
        found += (
            sign * (k - back) / gap / k * (1 - pm.math.exp(-k * on)) * pm.math.exp(k * (on - t))
        )
    return rate * found / V1


def infusions():
    table = pd.read_csv(reference.FOLDER / "infusion_2cpt.csv")
    doses = table[table["AMT"] > 0].set_index("ID")
    table = table[table["AMT"] == 0]
    rate, amount = (table["ID"].map(doses[key]) for key in ("RATE", "AMT"))
    return table.assign(rate=rate, length=amount / rate)


# job: (table, subject, response, curve, rough typical values, whether the error is proportional)
BY_HAND = {
    "theophylline": (
        lambda: nl.load_data("theophylline").query("Time > 0"),
        *("Subject", "conc", oral, [1.5, 0.5, 0.04], False),
    ),
    "soybean": (lambda: nl.load_data("soybean"), "Plot", "weight", growth, [17, 52, 7.5], True),
    "infusion_2cpt": (infusions, "ID", "DV", infused, [4, 70, 4, 50], True),
}


def by_hand(job, seed):
    """The centred and the non-centred model; the faster of them counts."""
    load, subject, response, curve, typical, proportional = BY_HAND[job]
    table, found = load(), []
    index = pd.factorize(table[subject])[0]
    for centred in (True, False):
        began, shape = time.perf_counter(), (index.max() + 1, len(typical))
        with pm.Model():
            mu, sigma = pm.Normal("mu", np.log(typical), 0.5), pm.HalfNormal("sigma", 1)
            omega = pm.HalfNormal("omega", 1, shape=len(typical))
            if centred:
                phi = pm.Normal("phi", mu, omega, shape=shape)
            else:
                phi = mu + omega * pm.Normal("z", shape=shape)
            f = curve(table, *(pm.math.exp(phi[:, j])[index] for j in range(len(typical))))
            pm.Normal("y", f, sigma * f if proportional else sigma, observed=table[response])
            idata = pm.sample(chains=4, cores=2, quiet=True, random_seed=seed)
        took = time.perf_counter() - began
        found.append((took, least_ess(idata, ["mu", "omega", "sigma"])))
    return max(found, key=lambda each: each[1] / each[0]), found[0][0]


def by_pmnlme(job, seed):
    model, began = JOBS[job][0](), time.perf_counter()
    idata = nl.sample(model, random_seed=seed, progressbar=False, **JOBS[job][1])
    took = time.perf_counter() - began
    return (took, least_ess(idata, idata.attrs["quantities"].split("\n"))), took


def least_ess(idata, names):
    return min(float(x.min()) for x in az.ess(idata, var_names=names).data_vars.values())


def measure(side, job, calls):
    """Print the first call's seconds, and the seconds and ESS of the median later call."""
    with warnings.catch_warnings(action="ignore"):
        found = [globals()[side](job, seed) for seed in range(int(calls))]
    later = sorted((each[0] for each in found[1:] or found), key=lambda each: each[1] / each[0])
    best = later[len(later) // 2]
    print(json.dumps([found[0][1], *best]))


def elsewhere(folder, *arguments):
    """`measure` in a new process, on the checkout in `folder`."""
    code = f"import runpy; runpy.run_path({__file__!r})['measure'](*{arguments!r})"
    env = os.environ | {"PYTHONPATH": str(folder), "PMNLME_REFERENCE_DATA": str(reference.FOLDER)}
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=folder, env=env, stdout=subprocess.PIPE, check=True
    )
    return json.loads(done.stdout.splitlines()[-1])


def main():
    given, here, rows = options(__doc__, 4, *JOBS), Path(__file__).parents[1], {}
    for job in given.parts:
        own = elsewhere(here, "by_pmnlme", job, given.count)
        calls = 1 if job in ("oral_1000", "25,000 markers", "phenobarbital as an ODE") else 2
        if job in BY_HAND:
            peer, other = (
                "by hand",
                elsewhere(here, "by_hand", job, given.count if job == "theophylline" else 2),
            )
        else:
            peer, other = (
                "baseline",
                elsewhere(os.environ["PMNLME_BASELINE"], "by_pmnlme", job, calls),
            )
        rows[job] = *own, peer, *other, own[2] / own[1] / (other[2] / other[1])
        print(job, rows[job], file=sys.stderr)
    columns = ["first, s", "s", "ESS"]
    table = pd.DataFrame(rows, [*columns, "beside", *columns, "ratio"]).T
    show("sample", table.rename_axis("job"))


if __name__ == "__main__":
    main()
