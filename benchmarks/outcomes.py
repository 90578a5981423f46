"""Real data with two outputs, ordered categories, repeated events and a joint model.

Each is fitted from rough starts, and set against a maximum found by importance sampling.
"""

import time

import numpy as np
import pandas as pd
import pytensor.tensor as pt

import pmnlme as nl
from benchmarks.reference import FOLDER
from benchmarks.runner import options, show


def warfarin():
    starts = {"ka": 1, "V": 10, "CL": 0.1, "base": 100, "kout": 0.1, "IC50": 1}

    @nl.ode_template(
        states={"depot": 0, "central": 0, "pca": "base"},
        output={"cp": lambda central, V: central / V, "pca": "pca"},
        **{name: nl.Param(start, "log") for name, start in starts.items()},
    )
    def turnover(time, depot, central, pca, ka, V, CL, base, kout, IC50):
        return {
            "depot": -ka * depot,
            "central": ka * depot - CL / V * central,
            "pca": kout * (base * IC50 / (IC50 + central / V) - pca),
        }

    data = nl.Data.from_nonmem(FOLDER / "warfarin_pkpd.csv")
    return nl.Model(turnover, data, residual={"cp": "combined", "pca": "additive"})


def knee():
    @nl.template(level=nl.Param(1.0), slope=nl.Param(0.0))
    def line(time, level, slope):
        return level + slope * time

    data = nl.Data(pd.read_csv(FOLDER / "knee.csv"), subject="id", time="time", response="pain")
    return nl.Model(line, data, covariates={"slope": ["treatment"]}, residual=nl.Ordinal())


def cgd():
    @nl.template(scale=nl.Param(100, "log"), shape=nl.Param(1, "log", random=False))
    def weibull(day, scale, shape):
        return shape / scale * (day / scale) ** (shape - 1)

    table = pd.read_csv(FOLDER / "cgd.csv")
    data = nl.Data(table, subject="id", time="day", response="infection")
    return nl.Model(weibull, data, covariates={"scale": ["treat"]}, residual=nl.Event())


def pbc():
    @nl.template(
        a=nl.Param(1.0),
        b=nl.Param(0.0),
        rate=nl.Param(0.1, "log", random=False),
        link=nl.Param(0.0, random=False),
    )
    def joint(year, a, b, rate, link):
        return {"log_bilirubin": a + b * year, "death": rate * pt.exp(link * (a + b * year))}

    table = pd.read_csv(FOLDER / "pbc.csv")
    data = nl.Data(table, subject="id", time="year", response="value", output="output")
    residual = {"log_bilirubin": "additive", "death": nl.Event()}
    return nl.Model(joint, data, residual=residual, covariance="full")


MAXIMA = {"warfarin": -1154.49, "knee": -430.37, "cgd": -530.13, "pbc": -1919.88}


def main():
    given, rows = options(__doc__, 5, *MAXIMA), {}
    for name in given.parts:
        found = []
        for seed in range(given.count):
            began = time.perf_counter()
            fit = nl.fit(globals()[name](), random_seed=seed, progressbar=False)
            found.append((fit.loglik - MAXIMA[name], time.perf_counter() - began))
        above, seconds = np.array(found).T
        rows[name] = MAXIMA[name], above.min(), above.max(), np.median(seconds)
    columns = ["reference", "least above it", "most", "s"]
    show("outcomes", pd.DataFrame(rows, columns).T.rename_axis("data"))


if __name__ == "__main__":
    main()
