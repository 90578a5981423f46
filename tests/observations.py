"""Student-t, Poisson and Bernoulli responses around a line with a random intercept."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt
from scipy import special, stats

import pmnlme as nl
from benchmarks.designs import as_data, long_table


class Case(NamedTuple):
    observation: nl.Observation
    symbolic: Any
    link: Any
    density: Any
    draw: Any


OBSERVATIONS = {
    "student": Case(
        nl.Observation(
            lambda f, nu, sigma: pm.StudentT.dist(nu, mu=f, sigma=sigma),
            nu=nl.Param(8, "log"),
            sigma=nl.Param(None, "log"),
        ),
        lambda x: x,
        lambda x: x,
        lambda y, f, v: stats.t.pdf(y, v["nu"], f, v["sigma"]),
        lambda rng, f: f + 0.5 * rng.standard_t(3, f.shape),
    ),
    "poisson": Case(
        nl.Observation(lambda f: pm.Poisson.dist(f)),
        pt.exp,
        np.exp,
        lambda y, f, v: stats.poisson.pmf(y, f),
        lambda rng, f: rng.poisson(f),
    ),
    "bernoulli": Case(
        nl.Observation(lambda f: pm.Bernoulli.dist(f)),
        pt.sigmoid,
        special.expit,
        lambda y, f, v: stats.bernoulli.pmf(y, f),
        lambda rng, f: rng.binomial(1, f),
    ),
}


def observed_model(name, n=70):
    case, rng, times = OBSERVATIONS[name], np.random.default_rng(1), np.linspace(-1, 1, 10)
    x = pd.DataFrame(rng.standard_normal((n, 30))).add_prefix("x")
    y = case.draw(
        rng, case.link((0.5 + x["x0"].to_numpy() + rng.normal(0, 0.5, n))[:, None] + 0.8 * times)
    )
    curve = nl.template(a=nl.Param(0.0), b=nl.Param(0.1, random=False))(
        lambda time, a, b: case.symbolic(a + b * time)
    )
    return (
        nl.Model(
            curve,
            as_data(long_table(times, y), x),
            candidates={"a": x.columns},
            residual=case.observation,
        ),
        times,
        y,
    )
