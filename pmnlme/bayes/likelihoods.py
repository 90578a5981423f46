"""The groups of a posterior that ArviZ's model checks and comparisons read."""

import numpy as np
import xarray as xr

from pmnlme.bayes.posterior import subject_draws
from pmnlme.data.cells import Array
from pmnlme.likelihood.maximum import Maximum
from pmnlme.likelihood.population import Population
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.model.compiled import Evaluator
from pmnlme.model.running import Progress


def by_observation(idata: xr.DataTree, population: Population) -> Array:
    """The log-probability of each observation given its subject's values: (draw, obs)."""
    model = population.model
    pointwise = Evaluator(model.graphs.pointwise, model.rows, compiled=False)
    return np.vstack([pointwise(phi.T).T for _, _, phi in subject_draws(idata, population)])


def by_subject(
    idata: xr.DataTree, population: Population, base: Maximum, progress: Progress
) -> Array:
    """The log-likelihood of each subject with its own values integrated out: (draw, subject)."""
    everyone, surface = np.arange(len(base.levels)), base.surface
    levels, found = base.levels.clip(min=1), list[Array]()
    for batch, means, _ in subject_draws(idata, population):
        for mean, chol in zip(means, batch.chol, strict=True):
            nodes = base.point.surrogate.moved(mean, chol @ chol.T).conditional(chol)
            integrals = Integrals(surface.density, surface.shifts, mean, chol, nodes)
            integrals.evaluate(everyone, levels)
            found.append(integrals.loglik)
        progress.show("Marginal likelihoods", len(found), len(population))
    return np.array(found)


def replicates(idata: xr.DataTree, population: Population, rng: np.random.Generator) -> Array:
    """New responses of the same subjects, censored like the data: (draw, obs)."""
    model, rows = population.model, population.model.rows
    return np.vstack(
        [
            rows.censor(model.draw(rows, phi, rng)[1])[0]
            for *_, phi in subject_draws(idata, population)
        ]
    )
