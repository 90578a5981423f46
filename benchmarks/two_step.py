"""Power beside the two-step method: a curve for each subject, then a kinship GWAS or susieR.

One wheat marker acts on the oral curve of Naveau et al., beside a polygenic background. A method
finds it if a marker that tags it passes the method's threshold. Each threshold lets through a false
marker in 5% of the same number of data sets with no such marker, or as often as `select` does.
"""

import io
import shutil
import subprocess
from functools import cache

import numpy as np
import pandas as pd
from scipy import optimize, stats

import pmnlme as nl
from benchmarks.designs import absorption, as_data, long_table, standardise
from benchmarks.panels import Study, judge, panel
from benchmarks.runner import options, percent, run, show

TIMES = np.array([0.05, 0.15, 0.25, 0.4, 0.5, 0.8, 1, 2, 7, 12, 24, 40])
# The share of subjects that are seen only three times, the marker's shares of the variances of ka
# and of CL, and that of the background.
CASES = {
    "full data": (0, (0, 0.15), 0.2),
    "40% sparse": (0.4, (0, 0.2), 0.2),
    "two parameters": (0, (0.05, 0.05), 0.2),
    "two parameters, no background": (0, (0.05, 0.05), 0),
    "two parameters, strong background": (0, (0.05, 0.05), 0.5),
}
SUSIE = """d <- as.matrix(read.csv(file("stdin")))
sets <- suppressWarnings(susieR::susie(d[, -1], d[, 1]))
cat("lead", sapply(sets$sets$cs, function(x) x[which.max(sets$pip[x])] - 1), sep = "\n")"""


def curve(ka, CL, times):
    return 100 * ka / (30 * ka - CL) * (np.exp(-CL * times / 30) - np.exp(-ka * times))


def simulate(case, null, seed):
    rng, markers = np.random.default_rng([seed, null, list(CASES).index(case)]), panel("wheat")
    (sparse, shares, polygenic), z = CASES[case], standardise(markers.to_numpy(float))
    at, shares = rng.integers(z.shape[1]), np.multiply(shares, not null)
    values = np.outer(z[:, at], shares**0.5 * rng.choice([-1, 1], 2))
    values += polygenic**0.5 * standardise(z @ rng.normal(size=(z.shape[1], 2)))
    values += (
        rng.normal(size=values.shape)
        * (1 - polygenic - shares) ** 0.5
        @ np.linalg.cholesky([[1, 0.35], [0.35, 1]]).T
    )
    y = curve(*([6, 8] + values * [0.45, 0.32]).T[..., None], TIMES)
    table = long_table(TIMES, y + rng.normal(0, 0.001**0.5, y.shape))
    table = table[(rng.random(len(z)) >= sparse)[table["id"]] | (table["time"] < 0.3)]
    searched = dict.fromkeys(["ka", "CL"]["two parameters" not in case :], markers.columns)
    model = nl.Model(absorption, as_data(table, markers), candidates=searched, covariance="full")
    return Study(model, markers, [] if null else [markers.columns[at]])


def own_estimates(table):
    def one(rows):
        times, y = rows["time"].to_numpy(), rows["y"].to_numpy()
        found = optimize.least_squares(lambda x: curve(*x, times) - y, [6, 8], bounds=(0.5, 50))
        return pd.Series([*found.x, len(y)], ["ka", "CL", "count"])

    return table.groupby("id").apply(one)


@cache
def kinship():
    return nl.kinship(panel("wheat")).to_numpy()


def gwas(y):
    """P-values of a linear mixed model whose heritability is that of REML with no marker."""
    values, vectors = np.linalg.eigh(kinship()[np.ix_(y.index, y.index)])
    columns = vectors.T @ np.column_stack([np.ones(len(y)), y, panel("wheat").loc[y.index]])

    def whitened(share, count):
        variance = share * values.clip(min=0) + 1 - share
        ones, *rest = columns[:, :count].T / np.sqrt(variance)
        volume = np.log(variance).sum() + np.log(ones @ ones)
        return rest - np.outer(np.dot(rest, ones) / (ones @ ones), ones), volume

    def loss(share):
        (errors,), volume = whitened(share, 2)
        return (len(y) - 1) * np.log(errors @ errors) + volume

    found = whitened(optimize.minimize_scalar(loss, bounds=(0, 0.99)).x, None)[0]
    r2 = (found[1:] @ found[0]) ** 2 / ((found[1:] ** 2).sum(axis=1) + 1e-9) / (found[0] @ found[0])
    return pd.Series(
        stats.f.sf((len(y) - 2) * r2 / (1 - r2), 1, len(y) - 2), panel("wheat").columns
    )


def susie(y):
    """The leads of its credible sets, with five principal components taken out first."""
    markers = panel("wheat").loc[y.index]
    basis = np.linalg.qr(nl.principal_components(markers.astype(float)).assign(one=1))[0]
    table = np.column_stack([y, markers])
    text = pd.DataFrame(table - basis @ (basis.T @ table)).to_csv(index=False, float_format="%.4g")
    found = subprocess.check_output(["Rscript", "-e", SUSIE], input=text, text=True)
    return list(markers.columns[pd.read_csv(io.StringIO(found))["lead"].to_numpy(int)])


def one(case, null, seed):
    found = simulate(case, null, seed)
    selection = nl.select(found.model, random_seed=seed, progressbar=False)
    own, params = own_estimates(found.model.data.table), list(found.model.candidates)
    rich = own[own["count"] > 3]
    p_values = {"scores": nl.scores(selection)["p_value"]["any"]}
    for name, table in (("two-step", own), ("two-step, sparse subjects left out", rich)):
        p_values[name] = pd.concat([gwas(table[param]) for param in params])
    row = {}
    for name, each in p_values.items():
        best = each.nsmallest(50)
        tags = [bool(null) or judge(found, [marker])["found"] > 0 for marker in best.index]
        row[name] = best[tags].min() if any(tags) else 1.0
    picks = {"select": [x for each in selection.selected.values() for x in each]}
    if shutil.which("Rscript") and len(params) == 1:
        picks["susieR"] = susie(own["CL"])
    return row | {
        name: float(not judge(found, x)["false" if null else "found"]) for name, x in picks.items()
    }


def main():
    given = options(__doc__, 50)
    jobs = [
        {"case": x, "null": null, "seed": seed}
        for seed in given.seeds
        for x in CASES
        for null in (0, 1)
    ]
    table = {}
    for case, rows in run("two_step", one, jobs, given.workers).groupby("case", sort=False):
        rows = rows.drop(columns=["case", "seed"]).dropna(axis=1).set_index("null")
        level = max(0.05, 1 - rows.loc[1, "select"].mean())
        limits = rows.loc[1].quantile(level).mask(rows.columns.isin(["select", "susieR"]), 0.5)
        table[f"{case}: found"] = (rows.loc[0] < limits).agg(percent)
        table[f"{case}: false"] = (rows.loc[1] < limits).agg(percent)
    show("% of data sets", pd.DataFrame(table).fillna("").T.rename_axis("case"))


if __name__ == "__main__":
    main()
