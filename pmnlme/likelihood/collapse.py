"""Which random effects the data have no use for."""

import numpy as np
from scipy.special import chdtrc

from pmnlme.likelihood.maximum import Maximum
from pmnlme.population.random_term import Quantity
from pmnlme.runtime.arrays import Array

_NOTHING = 1.0  # a loss of log-likelihood that AIC would accept for one quantity less


def boundary_p_value(statistic: float, covariances: int) -> float:
    """Of dropping a variance and its covariances: a chi-square mixture (Stram and Lee 1994)."""
    tail = chdtrc(covariances, statistic) if covariances else 0.0
    return float(tail + chdtrc(covariances + 1, statistic)) / 2


def vanishing_effects(
    maximum: Maximum, se: Array, unidentified: Array
) -> tuple[list[Quantity], list[Quantity]]:
    """The omegas of the random effects that have collapsed, and of those that are sums of others.

    An effect has collapsed if a refit without it loses nothing. `se` are theta's standard errors,
    which spare most refits: where a pivot of the Cholesky factor is z of them from zero, setting
    it to zero costs between ``z**2 / 8``, if the likelihood is quadratic in the variance, and
    about ``z**2 / 2``.
    """
    kept, loglik = maximum.population, maximum.loglik
    omegas, pivots = [kept.quantities[at] for at in kept.where("omega")], kept.pivots
    squares = np.nan_to_num((maximum.theta[pivots] / se[pivots]) ** 2, nan=0, posinf=0)
    collapsed, dependent = list[int](), list[int]()
    # Each is tested without those that have collapsed, as two effects can stand in for each other.
    # Far from the origin a slope can mimic an intercept, so on a ridge the later one goes first.
    ridge = maximum.marginal.scales.has_ridge
    for at in np.argsort([-x.params[0] for x in omegas] if ridge else squares).tolist():
        (param,), level, square, flat = (
            omegas[at].params,
            omegas[at].level,
            squares[at],
            unidentified[at],
        )
        if (square / 8 > _NOTHING and not flat) or (kept.held_omega[param] and not level):
            continue
        covariances, smaller = (
            len(kept.where("corr", on=[param], level=level)),
            kept.without(level, param),
        )
        if not (covariances or flat or collapsed) and square / 2 < _NOTHING / 4:
            collapsed, kept = [at], smaller
            continue
        # Chance covariances alone raise the likelihood, so in a block the loss is put to a test.
        # A level may have too few groups for a real variance to pass one.
        without = maximum.refit(smaller, loglik - _NOTHING - 2 * covariances)
        loss = max(0.0, loglik - without.loglik)
        if (
            boundary_p_value(2 * loss, covariances) > 0.01
            if covariances and not level
            else loss < _NOTHING
        ):
            collapsed, kept, loglik = [*collapsed, at], smaller, without.loglik
        elif covariances and square / 2 < _NOTHING:
            dependent.append(at)
    return [omegas[at] for at in sorted(collapsed)], [omegas[at] for at in sorted(dependent)]
