"""The groups of a posterior that ArviZ's model checks and comparisons read."""

import numpy as np
import xarray as xr

from pmnlme.bayes.posterior import subject_draws
from pmnlme.likelihood.maximum import Maximum
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.model.estimates import Estimates
from pmnlme.model.evaluator import Evaluator
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress


def by_observation(idata: xr.DataTree, estimates: Estimates) -> Array:
    """Each observation's log-probability given its subject's values and other rows."""
    model = estimates.model
    pointwise = Evaluator(model.graphs.pointwise, model.rows, compiled=False)
    observation, found = model.observation, []
    for _, _, phi in subject_draws(idata, estimates):
        found.append(pointwise(phi.T).T)
        if observation.autocorrelated:
            curve, values = model.curve(model.rows)(phi.T).T, observation.values(phi[:, :1])
            found[-1] = observation.held_out(model.rows, found[-1], curve, values)
    return np.vstack(found)


def by_subject(
    idata: xr.DataTree, estimates: Estimates, base: Maximum, progress: Progress
) -> Array:
    """The log-likelihood of each subject given its groups, with its own effect integrated out."""
    everyone, marginal = np.arange(len(base.rungs)), base.marginal
    rungs, found = base.rungs.clip(min=1), list[Array]()
    for batch, means, _ in subject_draws(idata, estimates):
        for mean, chol in zip(means, batch.chol, strict=True):
            nodes = base.point.approximation.moved(mean, chol @ chol.T).conditional(chol)
            integrals = Integrals(marginal.density, marginal.shifts, mean, chol, nodes)
            integrals.evaluate(everyone, rungs)
            found.append(integrals.loglik)
        progress.show("Marginal likelihoods", len(found), len(estimates))
    return np.array(found)


def replicates(idata: xr.DataTree, estimates: Estimates, rng: np.random.Generator) -> Array:
    """New responses of the same subjects, censored like the data: (draw, obs)."""
    model, rows = estimates.model, estimates.model.rows
    return np.vstack(
        [
            rows.censor(model.draw(rows, phi, rng)[1])[0]
            for *_, phi in subject_draws(idata, estimates)
        ]
    )
