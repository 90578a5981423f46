"""Which criterion finds the true model, and does the joint search match the exhaustive one?

The curve is Emax with three parameters. Each data set draws which have a random effect (at least
one) and which depend on the one covariate; all 120 models of that space are fitted.
"""

import numpy as np
import pandas as pd

import pmnlme as nl
from benchmarks.designs import as_data, long_table
from benchmarks.runner import options, percent, run, show
from model_templates import emax

NAMES, CRITERIA = ("E0", "Emax", "EC50"), ("bic_hybrid", "bic", "bic_ntot")


def one(seed, n, per_subject):
    rng = np.random.default_rng([seed, n, per_subject])
    random, affected = (rng.integers(1, 8) >> np.arange(3)) % 2 == 1, rng.random(3) < 0.5
    x, given = rng.standard_normal(n), np.append(0, np.geomspace(0.5, 100, per_subject - 1))
    phi = (
        [10, 40, np.log(8)]
        + random * rng.standard_normal((n, 3)) * [1.5, 4, 0.3]
        + affected * np.outer(x, [1, 2.5, 0.2])
    )
    y = (
        phi[:, :1]
        + phi[:, 1:2] * given / (np.exp(phi[:, 2:]) + given)
        + rng.normal(0, 2, (n, per_subject))
    )
    model = nl.Model(
        emax,
        as_data(long_table(given, y), pd.DataFrame({"x": x})),
        candidates=dict.fromkeys(NAMES, ("x",)),
    )
    quiet = {"random_seed": seed, "progressbar": False}
    everything, joint = (
        nl.stepwise(model, direction="exhaustive", **quiet),
        nl.stepwise(model, **quiet),
    )

    table = everything.table
    blocks = table["random_effects"].map(
        lambda text: [] if text == "none" else [each.count("~") + 1 for each in text.split(", ")]
    )
    size = (
        4 + table["size"] + blocks.map(lambda sizes: sum(each * (each + 1) // 2 for each in sizes))
    )
    values = {
        "bic_hybrid": table["bic_hybrid"],
        "bic": size * np.log(n) - 2 * table["loglik"],
        "bic_ntot": size * np.log(n * per_subject) - 2 * table["loglik"],
    }
    covariates = "; ".join(f"{name}: x" for name in np.array(NAMES)[affected]) or "none"
    effects = ", ".join(np.array(NAMES)[random])

    def is_true(rows):
        return (rows["covariates"] == covariates) & (rows["random_effects"] == effects)

    return {name: is_true(table)[each.idxmin()] for name, each in values.items()} | {
        "default": is_true(joint.table)[joint.table["best"]].item(),
        "matches": joint.criterion <= everything.criterion + 0.1,
        "fits": len(joint.table),
        "of": len(table),
        "failed": (table["error"] != "").sum(),
    }


def main():
    given = options(__doc__, 50)
    jobs = [
        {"seed": seed, "n": n, "per_subject": each}
        for seed in given.seeds
        for n in (20, 100)
        for each in (5, 50)
    ]
    rows = run("criteria", one, jobs, given.workers)
    cells = rows.groupby(["n", "per_subject"])
    show(
        "% that pick the true model, and % of joint searches that match",
        cells[["default", *CRITERIA, "matches"]].agg(percent).join(cells[["fits", "of"]].mean()),
    )
    print(
        "\noverall:",
        {name: percent(rows[name]) for name in ["default", *CRITERIA, "matches"]},
        "failed refits:",
        rows["failed"].sum(),
    )


if __name__ == "__main__":
    main()
