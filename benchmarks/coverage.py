"""Do the intervals cover, does the boundary test keep its level, and are npde normal?"""

import pandas as pd

import pmnlme as nl
from benchmarks.designs import ORAL_TRUTH, oral_model, oral_table
from benchmarks.runner import options, percent, run, show


def intervals(seed):
    fit = nl.fit(oral_model(oral_table(seed)), random_seed=seed, progressbar=False)
    table, truth = nl.summary(fit), pd.Series(ORAL_TRUTH)
    npde = nl.residuals(fit)["npde"]
    return dict((table["lower"] < truth) & (truth < table["upper"])) | {
        "npde mean": npde.mean(),
        "npde sd": npde.std(),
    }


def boundary(seed, correlated):
    table = oral_table([seed, correlated], n=60, omega=(0.5, 0, 0.3))
    fit = nl.fit(
        oral_model(table, covariance=[["V", "CL"]] if correlated else "diagonal"),
        random_seed=seed,
        progressbar=False,
    )
    return {"p": nl.random_effect_test(fit, "V", random_seed=seed, progressbar=False)["p_value"]}


def main():
    given = options(__doc__, 200)
    rows = run("intervals", intervals, [{"seed": seed} for seed in given.seeds], given.workers)
    show("Coverage of 95% intervals, %", (100 * rows[list(ORAL_TRUTH)].mean()).to_frame().T)
    print(
        f"\nnpde over all data sets: mean {rows['npde mean'].mean():.3f}, sd "
        f"{rows['npde sd'].mean():.3f}"
    )
    seeds = range(given.first, given.first + 2 * given.count)
    rows = run(
        "boundary",
        boundary,
        [{"seed": s, "correlated": c} for s in seeds for c in (0, 1)],
        given.workers,
    )
    rejected = pd.DataFrame(
        {
            level: (rows["p"] < level).groupby(rows["correlated"]).agg(percent)
            for level in (0.01, 0.05, 0.1)
        }
    )
    show("A true variance of zero: % rejected at each level", rejected)


if __name__ == "__main__":
    main()
