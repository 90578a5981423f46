"""Small models, and closed forms to check them against."""

from functools import cache

import numpy as np
import pandas as pd
from scipy import stats

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, line, long_table
from model_templates import one_compartment_oral

QUIET = {"random_seed": 1, "progressbar": False}


def fit(model, seed=1):
    return nl.fit(model, random_seed=seed, progressbar=False)


def estimates(result):
    return nl.summary(result)["estimate"]


def theophylline_table():
    return nl.load_data("theophylline").query("Time > 0")


def theophylline(table=None, tables=None, template=one_compartment_oral, **options):
    table = theophylline_table() if table is None else table
    data = nl.Data(
        table, subject="Subject", time="Time", response="conc", dose="Dose", covariates=tables
    )
    return nl.Model(template, data, **options)


@cache
def theophylline_fit():
    return fit(reference.theophylline())


def linear(seed, n=30, q=3, effects=(1.0,), sd=(1.0, 0.5), **options):
    """Unbalanced straight lines, whose intercept depends on the first covariates."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.standard_normal((n, q)), columns=[f"x{at}" for at in range(q)])
    times, eta = np.arange(5.0), rng.standard_normal((n, 2)) * sd
    a = 3 + x.iloc[:, : len(effects)].to_numpy() @ effects + eta[:, 0]
    y = (
        a[:, None]
        + (2 + eta[:, 1:] + 0.5 * sd[1] * eta[:, :1]) * times
        + rng.normal(0, 0.7, (n, 5))
    )
    table = long_table(times, y)
    return table[(rng.random(len(table)) < 0.8) | (table["time"] == 0)], x


def linear_model(table, x, template=line, **options):
    return nl.Model(template, as_data(table, x), **options)


def linear_loglik(table, x, values):
    """The exact log-likelihood of `line`, from values keyed like the rows of `summary`."""
    sd = np.array([values.get("omega[a]", 0), values.get("omega[b]", 0)])
    corr = values.get("corr[b, a]", 0)
    omega, total = np.outer(sd, sd) * [[1, corr], [corr, 1]], 0
    for subject, rows in table.groupby("id"):
        mean = [
            values[p] + sum(values.get(f"beta[{p}, {c}]", 0) * x.loc[subject, c] for c in x)
            for p in "ab"
        ]
        z = np.column_stack([np.ones(len(rows)), rows["time"]])
        total += stats.multivariate_normal.logpdf(
            rows["y"], z @ mean, z @ omega @ z.T + values["sigma_add"] ** 2 * np.eye(len(z))
        )
    return total


def curve_at(template, data, **values):
    """The template's predictions at these parameters, for each observation of `data`."""
    model = nl.Model(
        template.replace(**{name: nl.Param(value) for name, value in values.items()}), data
    )
    phi = np.tile(model.starts[0][:, None, None], (1, data.n_subjects, 1))
    return model.curve(model.rows)(phi)[:, 0]
