"""Simulated growth curves on real and simulated markers, with known loci."""

from functools import cache
from typing import NamedTuple

import numpy as np
import pandas as pd

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, long_table, standardise
from model_templates import logistic

TIMES = np.arange(2.0, 40, 4)
OMEGA = {"asymptote": 0.2, "midpoint": 0.15, "scale": 0.2}


class Study(NamedTuple):
    """A model, its candidates, and the names of those that have an effect."""

    model: nl.Model
    markers: pd.DataFrame
    true: list[str]


@cache
def panel(name):
    """The wheat markers, or every third of rice, that have at least 10 carriers."""
    if name == "rice":
        table = pd.DataFrame(nl.read_plink(reference.FOLDER / "rice").table).iloc[:, ::3]
    else:
        table = pd.read_csv(reference.FOLDER / "wheat_chr6A_markers.csv", index_col="variety")
    table = pd.DataFrame(table.to_numpy(), columns=table.columns)
    carriers = np.minimum((table == table.max()).sum(), (table == table.min()).sum())
    return table.loc[:, carriers >= 10]


def independent(rng, count, width):
    return pd.DataFrame(rng.standard_normal((count, width))).add_prefix("x")


def linked(rng, count, width):
    """Inbred lines in families of ten, whose neighbouring markers are linked."""
    draws, parents = np.empty((width, count)), rng.random((width, count // 10 + 1, 2))
    side = rng.integers(2, size=count)
    for at in range(width):
        if at:
            parents[at] = np.where(
                rng.random(parents[0].shape) < 0.85, parents[at - 1], parents[at]
            )
        side ^= rng.random(count) < 0.05
        draws[at] = parents[at, np.arange(count) // 10, side]
    calls = 2 * (draws < rng.uniform(0.3, 0.5, (width, 1))).T.astype(np.int8)
    return pd.DataFrame(calls).add_prefix("m").loc[:, lambda table: table.std() > 0.5]


def growth(rng, standard, omega=OMEGA, correlation=0.0, early=0.0):
    """A table of curves. Some parameters get these `standard` values in place of normal ones.

    A share of the subjects is seen only at the three `early` times.
    """
    count = len(next(iter(standard.values())))
    top, middle, scale = (
        typical * np.exp(omega[name] * standard.get(name, rng.standard_normal(count)))[:, None]
        for name, typical in zip(OMEGA, (100, 20, 4), strict=True)
    )
    errors = rng.standard_normal((count, len(TIMES)))
    for at in range(1, len(TIMES)):
        errors[:, at] = (
            correlation * errors[:, at - 1] + (1 - correlation**2) ** 0.5 * errors[:, at]
        )
    table = long_table(TIMES, top / (1 + np.exp((middle - TIMES) / scale)) + 3 * errors)
    return table[(rng.random(count) >= early)[table["id"]] | (table["time"] <= TIMES[2])]


def trait(rng, markers, shares=(), polygenic=0.0):
    """Values of variance 1, of which some markers and all together have these shares."""
    z = standardise(markers.to_numpy(float))
    true, small = (
        rng.choice(z.shape[1], len(shares), replace=False),
        z @ rng.normal(size=z.shape[1]),
    )
    values = z[:, true] @ (np.sqrt(shares) * rng.choice([-1, 1], len(shares)))
    values += standardise(small) * polygenic**0.5
    values += rng.normal(0, np.sqrt(1 - sum(shares) - polygenic), len(z))
    return values, list(markers.columns[true])


def on_midpoint(table, markers, true=(), template=logistic, **options):
    options = {"candidates": {"midpoint": markers.columns}} | options
    return Study(nl.Model(template, as_data(table, markers), **options), markers, list(true))


def genetic(rng, markers, shares=(), polygenic=0.0):
    values, true = trait(rng, markers, shares, polygenic)
    return on_midpoint(growth(rng, {"midpoint": values}), markers, true)


def replicated(rng, accessions=200, plants=5, width=1000):
    """Plants as plain subjects. Their accessions differ, but not through any marker."""
    markers = pd.DataFrame(rng.binomial(1, 0.3, (accessions, width)).astype(np.int8))
    markers = markers.add_prefix("m").loc[markers.index.repeat(plants)].reset_index(drop=True)
    values = 0.8 * rng.normal(size=accessions).repeat(plants) + rng.normal(0, 0.6, len(markers))
    return on_midpoint(growth(rng, {"midpoint": values}), markers)


def common_midpoint(rng, varies, correlation=0.0):
    """The model gives the midpoint no random effect."""
    table = growth(rng, {"midpoint": varies * rng.normal(size=100)}, correlation=correlation)
    template = logistic.replace(midpoint=nl.Param(20, "log", random=False))
    return on_midpoint(table, independent(rng, 100, 200), template=template)


def few_subjects(rng, count, width):
    return on_midpoint(
        growth(rng, {"midpoint": rng.normal(size=count)}), independent(rng, count, width)
    )


def thirty(rng):
    """Thirty effects of 0.0365 among 500 candidates, beside an omega of 0.03."""
    markers = independent(rng, 200, 500)
    true = list(rng.choice(markers.columns, 30, replace=False))
    values = markers[true].to_numpy() @ np.resize([0.0365, -0.0365], 30) + rng.normal(0, 0.03, 200)
    return on_midpoint(growth(rng, {"midpoint": values / OMEGA["midpoint"]}), markers, true)


DESIGNS = {
    "polygenic rice": lambda rng: genetic(rng, panel("rice"), polygenic=0.7),
    "polygenic wheat": lambda rng: genetic(rng, panel("wheat"), polygenic=0.7),
    "replicates": replicated,
    "missing random effect": lambda rng: common_midpoint(rng, 1),
    "autocorrelated": lambda rng: common_midpoint(rng, 0, 0.9),
    "10 subjects": lambda rng: few_subjects(rng, 10, 200),
    "16 subjects": lambda rng: few_subjects(rng, 16, 1000),
    "three loci in rice": lambda rng: genetic(rng, panel("rice"), (0.1,) * 3, 0.4),
    "thirty effects": thirty,
}


def study(design, seed):
    return DESIGNS[design](np.random.default_rng([seed, list(DESIGNS).index(design)]))


def judge(found, chosen):
    """The true markers that a pick tags, with an r squared of 0.5, and the picks that tag none."""
    z = standardise(found.markers[[*found.true, *chosen]].to_numpy(float))
    tags = (z[:, : len(found.true)].T @ z[:, len(found.true) :] / len(z)) ** 2 >= 0.5
    return {"found": int(tags.any(axis=1).sum()), "false": int((~tags.any(axis=0)).sum())}
