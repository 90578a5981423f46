"""The groups of a posterior that ArviZ's model checks and comparisons read."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pmnlme.bayes.posterior import subject_draws
from pmnlme.likelihood.modes import integrate
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.model.estimates import Estimates
from pmnlme.model.evaluator import Evaluator
from pmnlme.population.approximation import GaussianApproximation, Modes
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress

_ERROR = 0.02  # of a subject's integrated log-likelihood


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
    idata: xr.DataTree, estimates: Estimates, name: str, progress: Progress
) -> xr.Dataset:
    """The log-likelihood of each subject given its groups, with its own effect integrated out."""
    model, found = estimates.model, list[Array]()
    density, everyone = model.density(), np.arange(model.data.n_subjects)
    # The nodes are placed once, at the posterior means, and then follow each draw.
    omega, random = (estimates.chol @ estimates.chol.mT).mean(axis=0), model.population().random
    centre = sum(mean.sum(axis=0) for _, mean, _ in subject_draws(idata, estimates))
    chol = model.population().subject.unpack(model.population().subject.pack(omega))
    first = integrate(density, np.asarray(centre) / len(estimates), chol)
    rungs = np.ones(len(everyone), dtype=int)
    first.refine(rungs, _ERROR * len(everyone) ** 0.5)
    near = _approximation(first, random)
    for batch, means, _ in subject_draws(idata, estimates):
        for mean, chol in zip(means, batch.chol, strict=True):
            nodes = near.moved(mean, chol @ chol.T).conditional(chol)
            integrals = Integrals(density, first.shifts, mean, chol, nodes)
            integrals.evaluate(everyone, rungs)
            found.append(integrals.loglik)
        progress.show("Marginal likelihoods", len(found), len(estimates))
    return labelled(idata, name, np.array(found), {"subject": model.data.subjects.to_numpy(object)})


def _approximation(found: Integrals, random: Array) -> GaussianApproximation:
    """From the moments of each mode."""
    nodes, chol = found.nodes, found.chol
    mean, root = found.mean[nodes.owner], chol[random] @ nodes.factor
    first = mean[:, random] + nodes.centre @ chol[random].T
    each = GaussianApproximation.from_moments(mean, chol @ chol.T, random, first, root @ root.mT)
    gradient, hessian = nodes.mix(each.gradient, -each.weight)
    modes = Modes(nodes.owner, nodes.log_share, each) if len(mean) > len(found.mean) else None
    return GaussianApproximation(found.mean, each.omega, gradient, -hessian, modes)


def labelled(idata: xr.DataTree, name: str, values: Array, rows: Mapping[str, Array]) -> xr.Dataset:
    """A group with these values (draw, row), at the posterior's chains and draws."""
    sample = {dim: np.atleast_1d(idata["posterior"][dim].to_numpy()) for dim in ("chain", "draw")}
    shaped = values.reshape(*map(len, sample.values()), -1)
    return xr.Dataset({name: ((*sample, *rows), shaped)}, {**sample, **rows})


def replicates(idata: xr.DataTree, estimates: Estimates, rng: np.random.Generator) -> Array:
    """New responses of the same subjects, censored like the data: (draw, obs)."""
    model, rows = estimates.model, estimates.model.rows
    return np.vstack(
        [
            rows.censor(model.draw(rows, phi, rng)[1])[0]
            for *_, phi in subject_draws(idata, estimates)
        ]
    )
