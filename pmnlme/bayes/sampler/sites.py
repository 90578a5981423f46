"""Gaussian stand-ins for the subjects' likelihoods and for the user's priors.

They shape the proposals and the sampler's coordinates. Every proposal is accepted or rejected on
the true density, so a poor stand-in costs time and nothing else.
"""

from typing import NamedTuple, Self

import numpy as np

from pmnlme.bayes.specification import Specification
from pmnlme.model.evaluator import Derivatives
from pmnlme.population.approximation import GaussianApproximation, square_root
from pmnlme.runtime.arrays import Array

_MOST_SHARE = 1 - 1e-10  # of a random effect's variance that a subject's data may explain


class Sites(NamedTuple):
    """Each subject's log-likelihood as ``slope' d - d' curvature d / 2``, with d = phi - location.

    The terms in the curve's parameters alone, which are `scaled`, are divided by
    ``(1 + scaling' d)^2``: data say less when the residual is large. For a residual parameter
    that is `logged`, d is its relative change. `offset` is the known part of the mean, and `random`
    lists the parameters with an effect of the subject's own.
    """

    offset: Array
    location: Array
    slope: Array
    curvature: Array
    scaling: Array
    scaled: Array
    logged: Array
    random: Array

    @classmethod
    def fit(cls, spec: Specification, linear: Array) -> Self:
        """From the pilot fit, with no upward curvature in the `linear` parameters."""
        base, random = spec.base, spec.population.random
        near = base.point.approximation
        near = _main_modes(near.moved(near.mean + base.mixed_model().shift, near.omega))
        gradient, weight = np.nan_to_num(near.gradient), np.nan_to_num(near.weight)
        location = near.mean + gradient @ near.omega
        # The subject's effect is integrated out of W, so T = W + W L (I - L'WL)^-1 L'W.
        chol = base.population.factors(base.point.theta)[0]
        share, axes = np.linalg.eigh(chol.T @ weight @ chol)
        reach, share = weight @ chol @ axes, share[:, None]
        over = np.where(share > _MOST_SHARE, _MOST_SHARE / np.maximum(share, 1e-300), 1)
        weight = (
            weight
            + reach * (over**2 / (1 - share * over) - (1 - over) / (share + 1e-300)) @ reach.mT
        )
        curvature = (
            GaussianApproximation(location, near.omega, gradient, weight).concave(linear).weight
        )
        curvature[:, linear, linear] *= 1 + 1e-12
        scaling, scaled = _scaling(spec, location), ~spec.model.graphs.residual
        # The scaling already makes this part of the slope's change with the residual.
        cross = (gradient * scaled)[:, :, None] * scaling[:, None]
        curvature = (curvature + curvature.mT) / 2 - 2 * (cross + cross.mT)
        logged = ~scaled & [each.transform == "log" for each in spec.model.params.values()]
        arrays = (
            spec.population.offset,
            location,
            gradient,
            curvature,
            scaling,
            scaled,
            logged,
            random,
        )
        return cls._make(map(np.ascontiguousarray, arrays))


def _main_modes(near: GaussianApproximation) -> GaussianApproximation:
    """With each subject's heaviest mode in place of the mixture of its modes."""
    if (modes := near.modes) is None:
        return near
    order = np.lexsort((-modes.log_share, modes.owner))
    at = order[np.diff(modes.owner[order], prepend=-1) > 0]
    each = modes.each.moved(near.mean[modes.owner], near.omega)
    return GaussianApproximation(near.mean, near.omega, each.gradient[at], each.weight[at])


def _scaling(spec: Specification, location: Array) -> Array:
    """How the log of each subject's error in the curve moves with the residual's parameters."""
    model, unit = spec.model, spec.base.marginal.scales.unit
    residual, found = model.graphs.residual, np.zeros(location.shape)
    own = np.flatnonzero(residual)
    moves = np.hstack([np.diag(0.01 * unit)[:, own], np.zeros((len(unit), 1))])
    rows = model.density().rows
    derivatives = Derivatives(model.graphs, rows, spec.base.marginal.scales.steps())
    roots = derivatives(location.T[:, None] + moves[..., None])[1][~residual]
    by_row = (roots**2 * unit[~residual, None, None] ** 2).sum(axis=0)
    information = np.log(np.add.reduceat(by_row, rows.starts, axis=1))
    slopes = (information[-1] - information[:-1]).T / (0.02 * unit[own])
    found[:, own] = np.nan_to_num(slopes, posinf=0, neginf=0)
    return found


class Modes(NamedTuple):
    """The modes of the `subjects` that have several, of which each has `counts` from `first` on.

    A mode has a `centre` in the subject's random parameters and a `root` of their covariance.
    """

    subjects: Array
    first: Array
    counts: Array
    centre: Array
    root: Array

    @classmethod
    def fit(cls, spec: Specification) -> Self | None:
        """Those that the pilot fit found, if any."""
        modes, random = spec.base.point.approximation.modes, spec.population.random
        if modes is None or not len(random) or (counts := np.bincount(modes.owner)).max() < 2:
            return None
        each, subjects = modes.each, np.flatnonzero(counts > 1)
        centre = each.mean + np.matvec(each.omega, each.gradient)
        covariance = (each.omega - each.omega @ each.weight @ each.omega)[
            :, random[:, None], random
        ]
        first = (np.cumsum(counts) - counts)[subjects]
        return cls(subjects, first, counts[subjects], centre[:, random], square_root(covariance))


def normal_priors(spec: Specification) -> tuple[Array, Array]:
    """A mean and an sd for each coefficient: its default prior, or one like the user's.

    That is the parabola which fits the log of the prior near the estimate. A bounded prior is also
    taken to say as much as a normal one with the variance of a uniform between its bounds.
    """
    population, count = spec.population, len(spec.coef)
    mean, sd = spec.centre[:count].copy(), spec.spread[:count].copy()
    grid = np.linspace(-3, 3, 41)
    for at in np.flatnonzero(spec.stated[:count]):
        label, error = population.labels[at], np.sqrt(spec.covariance[at, at])
        prior, param, working = (
            spec.priors[label],
            population.params.get(label),
            spec.coef[at] + error * grid,
        )
        logp, bounds = (
            prior.logp(working if param is None else param.natural(working)),
            np.array(prior.support),
        )
        if param is not None:
            logp, bounds = logp + param.log_slope(working), param.working(bounds.clip(*param.range))
        inside = np.isfinite(logp)
        bend, slope, _ = (
            np.polyfit(grid[inside], logp[inside], 2) if inside.sum() > 3 else np.zeros(3)
        )
        precision, pulled = max(-2 * bend, 1e-6) / error**2, slope / error
        if np.isfinite(width := np.ptp(bounds)):
            precision, pulled = (
                precision + 12 / width**2,
                pulled + 12 / width**2 * (bounds.mean() - spec.coef[at]),
            )
        mean[at], sd[at] = spec.coef[at] + pulled / precision, precision**-0.5
    return mean, sd
