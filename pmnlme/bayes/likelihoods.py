"""The groups of a posterior that ArviZ's model checks and comparisons read."""

from collections.abc import Mapping

import numpy as np
import xarray as xr

from pmnlme.bayes.posterior import subject_draws
from pmnlme.likelihood.modes import integrate
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.model.estimates import Estimates
from pmnlme.model.evaluator import Evaluator
from pmnlme.observations import at_risk
from pmnlme.observations.event import CUMULATIVE
from pmnlme.population.approximation import GaussianApproximation, Modes
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress

_COMPILED = 5_000_000  # values, from which compiling a graph takes less time than it saves
_BLOCK = 100_000  # values that are worked on at once
_ERROR = 0.02  # of a subject's integrated log-likelihood


def by_observation(
    idata: xr.DataTree, estimates: Estimates, scored: bool, rng: np.random.Generator | None
) -> tuple[Array, Array]:
    """Two arrays (draw, obs), either of which is empty if it is not wanted.

    If `scored`, each observation's log-probability given its subject's values and other rows. With
    `rng`, new responses of the same subjects, censored like the data.
    """
    model, end = estimates.model, 0
    observation, rows = model.observation, model.rows
    shape = len(estimates), len(rows.time)
    function = Evaluator(model.graphs.with_curve, rows, compiled=shape[0] * shape[1] > _COMPILED)
    nodes = function.rows
    logp, replicates = (np.empty(shape if x else 0) for x in (scored, rng is not None))
    for _, _, batch in subject_draws(idata, estimates) if scored or rng else ():
        for phi in np.array_split(
            batch, min(len(batch), 1 + len(batch) * len(nodes.time) // _BLOCK)
        ):
            at, end = slice(end, end + len(phi)), end + len(phi)
            values, (own, curve) = observation.values(rows, phi), function.outputs(phi.T)
            if observation.integration.outputs:
                values[CUMULATIVE] = at_risk.cumulative(nodes, curve).T
                own, curve = at_risk.by_observation(nodes, own), curve[at_risk.observed(nodes)]
            if scored:
                logp[at] = observation.held_out(rows, own.T, curve.T, values)
            if rng is not None:
                replicates[at] = observation.replicate(rows, curve.T, values, rng)
    return logp, replicates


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
