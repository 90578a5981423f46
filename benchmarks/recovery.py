"""The simulations of Naveau et al. (2024), with default settings and shuffled columns."""

import numpy as np
import pandas as pd
from scipy.special import gammaln

import pmnlme as nl
from benchmarks.designs import logistic_design, two_parameter_design
from benchmarks.runner import options, percent, run, show, with_error

SIZES = (500, 2000, 5000)
# Percent exact, counted from the authors' saved results.
PAPER = {
    (100, 200): (65, 63, 59),
    (100, 1000): (59, 52, 48),
    (100, 2000): (44, 33, 29),
    (200, 200): (91, 90, 89),
    (200, 1000): (90, 88, 85),
    (200, 2000): (85, 78, 77),
}
PAPER_CORRELATED = (70, 66, 60)
PAPER_SPARSE = {0.0: (88, 88), 0.1: (89, 89), 0.2: (89, 89), 0.3: (90, 86), 0.4: (91, 69)}


def score(model, truth, seed, search=True):
    selection, found = nl.select(model, search=search, random_seed=seed, progressbar=False), {}
    for param, true in truth.items():
        chosen = set(selection.selected[param])
        found[f"exact {param}"] = chosen == set(true)
        found[f"sensitivity {param}"] = len(chosen & set(true)) / max(1, len(true))
        found[f"false {param}"] = len(chosen - set(true))
    # The true support is scored apart from the search, by a fit of its own.
    loglik = nl.fit(
        model.replace(covariates=truth, candidates=None), random_seed=seed, progressbar=False
    ).loglik
    size, searched = sum(map(len, truth.values())), len(selection.inclusion)
    ways = gammaln(searched + 1) - gammaln(size + 1) - gammaln(searched - size + 1)
    true_ebic = -2 * loglik + size * np.log(model.data.n_subjects) + 2 * ways
    return found | {
        "adjusted": len(selection.adjustments) > 0,
        "excess": selection.criterion - true_ebic,
    }


def one_logistic(seed, n, q, variance, correlation=0.0, null=False, search=True):
    model = logistic_design(seed, n, q, variance, (0,) if null else (100, 50, 20), correlation)
    return score(model, {"midpoint": [] if null else ["x1", "x2", "x3"]}, seed, search)


def one_sparse(seed, sparse):
    truth = {"ka": ["x1", "x2", "x3"], "CL": ["x3", "x4", "x5"]}
    return score(two_parameter_design(seed, sparse), truth, seed)


def summarise(rows, param="midpoint"):
    return pd.Series(
        {
            "exact %": percent(rows[f"exact {param}"]),
            "sensitivity": with_error(rows[f"sensitivity {param}"]),
            "false positives": with_error(rows[f"false {param}"]),
        }
    )


def main():
    given = options(__doc__, 50, "logistic", "correlated", "sparse", "null", "path")

    def study(name, work, cells):
        rows = run(
            name,
            work,
            [{"seed": seed} | cell for seed in given.seeds for cell in cells],
            given.workers,
        )
        print(
            f"\n{name}: eBIC within 0.5 of the truth's or lower in "
            f"{(rows['excess'] <= 0.5).sum()} of {len(rows)}; adjusted in {rows['adjusted'].sum()}"
        )
        return rows

    if "logistic" in given.parts:
        rows = study(
            "logistic",
            one_logistic,
            [{"n": n, "variance": v, "q": q} for n, v in PAPER for q in SIZES],
        )
        table = rows.groupby(["n", "variance", "q"]).apply(summarise)
        show("Logistic", table.assign(paper=np.ravel(list(PAPER.values()))))
        print(f"mean exact {100 * rows['exact midpoint'].mean():.1f}")
    if "path" in given.parts:
        cells = [{"n": n, "variance": v, "q": q, "search": False} for n, v in PAPER for q in SIZES]
        print(
            "search=False: mean exact",
            percent(study("path", one_logistic, cells)["exact midpoint"]),
        )
    if "correlated" in given.parts:
        rows = study(
            "correlated",
            one_logistic,
            [{"n": 200, "variance": 200, "q": q, "correlation": 0.6} for q in SIZES],
        )
        show(
            "AR(1) correlation 0.6",
            rows.groupby("q").apply(summarise).assign(paper=PAPER_CORRELATED),
        )
    if "sparse" in given.parts:
        rows = study("sparse", one_sparse, [{"sparse": share} for share in PAPER_SPARSE])
        for at, param in enumerate(("ka", "CL")):
            table = rows.groupby("sparse").apply(summarise, param)
            show(
                f"Two parameters: {param}",
                table.assign(paper=[each[at] for each in PAPER_SPARSE.values()]),
            )
    if "null" in given.parts:
        cells = [
            {"n": n, "variance": 200, "q": q, "null": True} for n, q in ((200, 500), (100, 2000))
        ]
        rows = study("null", one_logistic, cells)
        show(
            "No true effect: the empty model, %",
            rows.groupby(["n", "q"])[["exact midpoint"]].agg(percent),
        )


if __name__ == "__main__":
    main()
