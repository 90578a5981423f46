"""Each built-in template from poor starts, in other units, and with sparse subjects."""

from dataclasses import replace

import numpy as np
import pandas as pd

import model_templates as templates
import pmnlme as nl
from benchmarks.designs import as_data, long_table
from benchmarks.runner import options, run, show

DOSED = (0.15, 0.4, 0.8, 1.5, 3, 5, 8, 12, 24, 48)
GROWN = tuple(np.linspace(2, 60, 10))
GIVEN = (0, 0.3, 1, 2, 4, 8, 15, 30, 60, 150)
# name: times, residual, and each parameter's value with its powers of the time and response units
CASES = {
    "logistic": (
        GROWN,
        "additive",
        {"asymptote": (50, 0, 1), "midpoint": (28, 1, 0), "scale": (6, 1, 0)},
    ),
    "gompertz": (
        GROWN,
        "additive",
        {"asymptote": (50, 0, 1), "midpoint": (22, 1, 0), "scale": (8, 1, 0)},
    ),
    "four_parameter_logistic": (
        GROWN,
        "additive",
        {
            "baseline": (60, 0, 1),
            "asymptote": (15, 0, 1),
            "midpoint": (28, 1, 0),
            "scale": (5, 1, 0),
        },
    ),
    "asymptotic": (
        GROWN,
        "additive",
        {"baseline": (10, 0, 1), "asymptote": (50, 0, 1), "rate": (0.08, -1, 0)},
    ),
    "biexponential": (
        DOSED,
        "proportional",
        {"A1": (40, 0, 1), "k1": (1.2, -1, 0), "A2": (10, 0, 1), "k2": (0.06, -1, 0)},
    ),
    "emax": (GIVEN, "additive", {"E0": (10, 0, 1), "Emax": (40, 0, 1), "EC50": (8, 1, 0)}),
    "sigmoid_emax": (
        GIVEN,
        "additive",
        {"E0": (60, 0, 1), "Emax": (-40, 0, 1), "EC50": (8, 1, 0), "hill": (2, 0, 0)},
    ),
    "one_compartment_iv": (DOSED, "proportional", {"V": (30, 0, -1), "CL": (2.5, -1, -1)}),
    "one_compartment_oral": (
        DOSED,
        "combined",
        {"ka": (1.3, -1, 0), "V": (30, 0, -1), "CL": (2.5, -1, -1)},
    ),
    "two_compartment_iv": (
        DOSED,
        "lognormal",
        {"CL": (4, -1, -1), "V1": (20, 0, -1), "Q": (10, -1, -1), "V2": (45, 0, -1)},
    ),
    "two_compartment_oral": (
        DOSED,
        "proportional",
        {
            "ka": (2.5, -1, 0),
            "CL": (4, -1, -1),
            "V1": (25, 0, -1),
            "Q": (6, -1, -1),
            "V2": (60, 0, -1),
        },
    ),
    "michaelis_menten": (
        DOSED,
        "proportional",
        {"Vmax": (35, -1, 0), "Km": (8, 0, 1), "V": (30, 0, -1)},
    ),
}
TRIALS = ("no starts", "poor starts", "other units", "sparse", "no starter")


def simulate(name, rng, trial):
    """A model started at the truth, on 40 simulated subjects."""
    times, residual, values = CASES[name]
    clock, unit = 10.0 ** rng.integers(-3, 4, 2) if trial == "other units" else (1, 1)
    truth = {key: value * clock**a * unit**b for key, (value, a, b) in values.items()}
    template = getattr(templates, name)
    template = template.replace(
        **{key: replace(each, start=truth[key]) for key, each in template.params.items()}
    )
    table = long_table(np.array(times) * clock, np.ones((40, len(times))))
    dose = {"dose": "dose"} if "doses" in template.columns else {}
    table["dose"] = np.where(table["id"] % 2, 1000, 300)
    if trial == "sparse":
        table = table[(table["id"] < 10) | (rng.random(len(table)) < 0.25)]
    model = nl.Model(template, as_data(table, **dose), residual=residual)
    for key in model.random_effects:
        truth[f"omega[{key}]"] = (
            0.2 if template.params[key].transform == "log" else 0.1 * abs(truth[key])
        )
    noise = {"sigma_add": (0.2 if dose else 1.5) * unit, "sigma_prop": 0.1, "sigma_log": 0.1}
    truth |= {key: noise[key] for key in model.observation.params}
    return model.replace(data=as_data(nl.simulate(model, params=truth, random_seed=rng), **dose))


def one(name, trial, seed):
    rng = np.random.default_rng([seed, list(CASES).index(name), TRIALS.index(trial)])
    model = simulate(name, rng, trial)
    params, template = model.template.params, model.template
    factors = 10 ** rng.uniform(-1, 1, len(params))
    starts = [
        None if trial == "no starts" else each.start * factor
        for each, factor in zip(params.values(), factors, strict=True)
    ]
    poor = template.replace(
        **{
            key: replace(params[key], start=start)
            for key, start in zip(params, starts, strict=True)
        }
    )
    best = nl.fit(model, random_seed=seed + 1, progressbar=False)
    try:
        fit = nl.fit(
            model.replace(template=replace(poor, starter=None) if trial == "no starter" else poor),
            random_seed=seed,
            progressbar=False,
        )
    except ValueError as error:
        return {"short": np.inf, "converged": False, "reason": str(error)}
    return {
        "short": best.loglik - fit.loglik,
        "converged": fit.converged,
        "reason": fit.convergence.reason,
    }


def main():
    given = options(__doc__, 10)
    jobs = [
        {"name": name, "trial": trial, "seed": seed}
        for name in CASES
        for trial in TRIALS
        for seed in given.seeds
    ]
    rows = run("starts", one, jobs, given.workers)
    rows["reached"] = rows["short"] < 0.2
    show(
        f"Of {given.count} fits, those within 0.2 of the fit started at the truth",
        pd.pivot_table(rows, "reached", "name", "trial", "sum", sort=False),
    )
    print(
        f"\nreached {rows['reached'].sum()} of {len(rows)}; of the rest, "
        f"{(rows['converged'] & ~rows['reached']).sum()} claimed to converge"
    )
    print(f"reached but did not claim to: {(~rows['converged'] & rows['reached']).sum()}")
    print(rows[~rows["reached"] | ~rows["converged"]].to_string(max_colwidth=90))


if __name__ == "__main__":
    main()
