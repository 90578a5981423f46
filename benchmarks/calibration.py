"""Simulation-based calibration of `sample` (Talts et al. 2018).

Each data set is simulated from the prior. If the sampler is exact, the rank of each true value
among its posterior draws is uniform.
"""

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import stats

import pmnlme as nl
from benchmarks.designs import as_data, long_table, standardise
from benchmarks.runner import options, run, show
from model_templates import one_compartment_oral

KEPT, APART, SLAB = 49, 4, 0.3**2


def from_prior(rng, typical, omegas):
    """Lognormal priors of sd 0.3 and half-normal ones, and a draw from them."""
    priors = {name: pm.LogNormal.dist(np.log(x), 0.3) for name, x in typical.items()}
    priors |= {name: pm.HalfNormal.dist(x) for name, x in omegas.items()}
    truth = {name: x * rng.lognormal(0, 0.3) for name, x in typical.items()}
    return priors, truth | {name: abs(rng.normal(0, x)) for name, x in omegas.items()}


@nl.template(size=nl.Param(10, "log", random=False), rate=nl.Param(0.3, "log"))
def decay(time, size, rate):
    return size * pt.exp(-rate * time)


def decaying(rng, truth, log_rate):
    times = np.array([0.5, 2, 6])
    rate = truth["rate"] * np.exp(log_rate + rng.normal(0, truth["omega[rate]"], len(log_rate)))
    curve = truth["size"] * np.exp(-rate[:, None] * times)
    return long_table(times, curve + rng.normal(0, truth["sigma_add"], curve.shape))


def candidates(rng):
    """Fifteen decay curves, with four correlated candidates on the rate."""
    priors, truth = from_prior(
        rng, {"size": 10, "rate": 0.3, "sigma_add": 0.6}, {"omega[rate]": 0.3}
    )
    x = standardise(rng.standard_normal((15, 4)) + rng.standard_normal((15, 1)))
    beta = (rng.random(4) < 0.4) * rng.normal(0, np.sqrt(SLAB), 4)
    data = as_data(decaying(rng, truth, x @ beta), pd.DataFrame(x, columns=list("abcd")))
    priors |= {"inclusion": 0.4, "slab": SLAB}
    model = nl.Model(decay, data, candidates={"rate": list("abcd")}, priors=priors)
    return model, truth | {"count": np.count_nonzero(beta)}


def lag(rng):
    """Twelve oral profiles, whose random lags often pass the first samples."""
    typical = {"ka": 1.5, "V": 10, "CL": 1, "lag": 0.7, "sigma_add": 0.4}
    priors, truth = from_prior(rng, typical, {"omega[CL]": 0.3, "omega[lag]": 0.5})
    times, ka, V = np.array([0.5, 1, 2, 4, 12]), truth["ka"], truth["V"]
    CL, late = (truth[x] * rng.lognormal(0, truth[f"omega[{x}]"], (12, 1)) for x in ("CL", "lag"))
    since = (times - late).clip(min=0)
    curve = 100 * ka / (V * ka - CL) * (np.exp(-CL / V * since) - np.exp(-ka * since))
    table = long_table(times, curve + rng.normal(0, truth["sigma_add"], curve.shape)).assign(
        dose=100
    )
    params = {
        x: nl.Param(typical[x], "log", random=x in ("CL", "lag")) for x in ("ka", "V", "CL", "lag")
    }
    return nl.Model(
        one_compartment_oral.replace(**params), as_data(table, dose="dose"), priors=priors
    ), truth


def level(rng):
    """Six families of three decay curves, with a family effect on the rate and on the size."""
    omegas = {"omega[rate]": 0.3, "omega[size | family]": 0.2, "omega[rate | family]": 0.3}
    priors, truth = from_prior(rng, {"size": 10, "rate": 0.3, "sigma_add": 0.6}, omegas)
    family = np.arange(6).repeat(3)
    size, rate = (rng.normal(0, truth[f"omega[{x} | family]"], 6)[family] for x in ("size", "rate"))
    table = decaying(rng, truth | {"size": truth["size"] * np.exp(size)[:, None]}, rate)
    levels = [nl.Level("family", ["size", "rate"])]
    return nl.Model(
        decay, as_data(table.assign(family=family.repeat(3))), levels=levels, priors=priors
    ), truth


def ranks(design, seed):
    from pmnlme.bayes.posterior import rows_of_summary

    rng = np.random.default_rng([seed, len(design)])
    model, truth = globals()[design](rng)
    idata = nl.sample(
        model,
        draws=APART * KEPT,
        chains=1,
        adjust=False,
        log_likelihood=None,
        posterior_predictive=False,
        compute_convergence_checks=False,
        random_seed=seed,
        progressbar=False,
    )
    draws = rows_of_summary(idata)
    if "count" in truth:
        draws["count"] = (idata["effects"]["which"].to_numpy() >= 0).sum(axis=2)
    kept = {name: draws[name].ravel()[::APART] for name in truth}
    return {
        name: (kept[name] < value).sum() + rng.integers((kept[name] == value).sum() + 1)
        for name, value in truth.items()
    }


def main():
    given = options(__doc__, 300, "candidates", "lag", "level")
    for design in given.parts:
        jobs = [{"design": design, "seed": seed} for seed in given.seeds]
        rows = run("ranks", ranks, jobs, given.workers).drop(columns=["design", "seed"])
        counts = {name: np.bincount(x.astype(int) // 5, minlength=10) for name, x in rows.items()}
        table = pd.DataFrame([{name: stats.chisquare(x).pvalue for name, x in counts.items()}])
        show(f"{design}: p-values that the ranks are uniform, over {len(rows)} data sets", table)


if __name__ == "__main__":
    main()
