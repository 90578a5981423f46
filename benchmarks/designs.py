"""Simulated data with known truth, for the studies and the tests."""

import numpy as np
import pandas as pd
import pytensor.tensor as pt

import pmnlme as nl
from model_templates import logistic, one_compartment_oral

ORAL_TIMES = (0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24)
ORAL_TRUTH = {
    "ka": 1.5,
    "V": 32,
    "CL": 2.8,
    "omega[ka]": 0.5,
    "omega[V]": 0.2,
    "omega[CL]": 0.3,
    "sigma_prop": 0.15,
}


def long_table(times, responses):
    """Columns id, time and y, from a row of responses for each subject."""
    count = len(responses)
    columns = {"id": np.repeat(np.arange(count), len(times)), "time": np.tile(times, count)}
    return pd.DataFrame(columns | {"y": np.ravel(responses)})


def as_data(table, covariates=None, **names):
    return nl.Data(table, subject="id", time="time", response="y", covariates=covariates, **names)


def shuffled(values, rng):
    """Columns x1, x2, ... in a random order, so that the true ones are not the first."""
    order = rng.permutation(values.shape[1])
    return pd.DataFrame(values[:, order], columns=[f"x{at + 1}" for at in order])


def standardise(values):
    return (values - values.mean(axis=0)) / values.std(axis=0)


def logistic_design(seed, n=200, q=500, variance=200, effects=(100, 50, 20), correlation=0.0):
    """The logistic design of Naveau et al. (2024): x1, x2 and x3 act on the midpoint."""
    rng = np.random.default_rng([seed, n, q, variance])
    x = rng.standard_normal((n, q))
    for at in range(1, q if correlation else 0):
        x[:, at] = correlation * x[:, at - 1] + np.sqrt(1 - correlation**2) * x[:, at]
    x, times = standardise(x), np.linspace(150, 3000, 10)
    midpoint = 1200 + x[:, : len(effects)] @ effects + rng.normal(0, np.sqrt(variance), n)
    y = 200 / (1 + np.exp(-(times - midpoint[:, None]) / 300)) + rng.normal(0, np.sqrt(30), (n, 10))
    curve = logistic.replace(
        asymptote=nl.Param(random=False), midpoint=nl.Param(), scale=nl.Param(random=False)
    )
    covariates = shuffled(x, rng)
    return nl.Model(
        curve,
        as_data(long_table(times, y), covariates),
        candidates={"midpoint": covariates.columns},
    )


@nl.template(ka=nl.Param(10.0), CL=nl.Param(10.0))
def absorption(time, ka, CL):
    return 100 * ka / (30 * ka - CL) * (pt.exp(-CL * time / 30) - pt.exp(-ka * time))


def two_parameter_design(seed, sparse=0.4, n=200, q=500):
    """Their design with x1 to x3 on ka, x3 to x5 on CL, and a share seen only three times."""
    rng = np.random.default_rng([seed, int(100 * sparse)])
    x = standardise(rng.binomial(1, 0.2, (n, q)))
    eta = rng.multivariate_normal([0, 0], [[0.2, 0.05], [0.05, 0.1]], n)
    ka, CL = (np.column_stack([6 + x[:, :3] @ [3, 2, 1], 8 + x[:, 2:5] @ [3, 2, 1]]) + eta).T[
        ..., None
    ]
    times = np.array([0.05, 0.15, 0.25, 0.4, 0.5, 0.8, 1, 2, 7, 12, 24, 40])
    y = 100 * ka / (30 * ka - CL) * (np.exp(-CL * times / 30) - np.exp(-ka * times))
    table = long_table(times, y + rng.normal(0, np.sqrt(0.001), y.shape))
    covariates = shuffled(x, rng)
    data = as_data(table[(table["id"] >= sparse * n) | (table["time"] < 0.3)], covariates)
    return nl.Model(
        absorption,
        data,
        candidates=dict.fromkeys(["ka", "CL"], covariates.columns),
        covariance="full",
    )


def oral_table(seed, n=100, times=ORAL_TIMES, omega=(0.5, 0.2, 0.3), shift=0.0):
    """One oral dose under `ORAL_TRUTH`; `shift` (subject, param) is added on the log scale."""
    rng, times = np.random.default_rng(seed), np.array(times)
    ka, V, CL = (np.exp(rng.standard_normal((n, 3)) * omega + shift) * [1.5, 32, 2.8]).T[..., None]
    f = 320 * ka / (V * ka - CL) * (np.exp(-CL / V * times) - np.exp(-ka * times))
    return long_table(times, f * (1 + 0.15 * rng.standard_normal(f.shape))).assign(dose=320)


def oral_model(table, covariates=None, **options):
    data = as_data(table, covariates, dose="dose")
    return nl.Model(one_compartment_oral, data, **{"residual": "proportional"} | options)


@nl.template(a=nl.Param(1.0), b=nl.Param(1.0))
def line(time, a, b):
    return a + b * time
