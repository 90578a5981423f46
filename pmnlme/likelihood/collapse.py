"""Which random effects the data have no use for."""

import numpy as np
from scipy.special import chdtrc

from pmnlme.likelihood.maximum import Maximum
from pmnlme.population.population_model import canonical
from pmnlme.runtime.arrays import Array

_NOTHING = 1.0  # a loss of log-likelihood that AIC would accept for one quantity less


def boundary_p_value(statistic: float, covariances: int) -> float:
    """Of dropping a variance and its covariances: a chi-square mixture (Stram and Lee 1994)."""
    tail = chdtrc(covariances, statistic) if covariances else 0.0
    return float(tail + chdtrc(covariances + 1, statistic)) / 2


def vanishing_effects(
    maximum: Maximum, se: Array, unidentified: Array
) -> tuple[list[int], list[int]]:
    """The parameters whose random effect has collapsed, and those whose effect is a sum of others.

    An effect has collapsed if a refit without it loses nothing. `se` are theta's standard errors,
    which spare most refits: where a pivot of the Cholesky factor is z of them from zero, setting
    it to zero costs between ``z**2 / 8``, if the likelihood is quadratic in the variance, and
    about ``z**2 / 2``.
    """
    population, loglik, found = maximum.population, maximum.loglik, (list[int](), list[int]())
    pivots = population.pivots
    squares = np.nan_to_num((maximum.theta[pivots] / se[pivots]) ** 2, nan=0, posinf=0)
    # Each is tested without those that have collapsed, as two effects can stand in for each other.
    # Far from the origin a slope can mimic an intercept, so on a ridge the later one goes first.
    ridge = maximum.marginal.scales.has_ridge
    for at in np.argsort(-population.random if ridge else squares).tolist():
        param, square, flat = int(population.random[at]), squares[at], unidentified[at]
        if (square / 8 > _NOTHING and not flat) or population.held_omega[param]:
            continue
        kept = canonical([j for j in block if j not in found[0]] for block in population.blocks)
        covariances = next(len(block) for block in kept if param in block) - 1
        if not (covariances or flat or found[0]) and square / 2 < _NOTHING / 4:
            found[0].append(param)
            continue
        blocks = canonical([j for j in block if j != param] for block in kept)
        # Chance covariances alone raise the likelihood, so in a block the loss is put to a test.
        without = maximum.refit(population.with_blocks(blocks), loglik - _NOTHING - 2 * covariances)
        loss = max(0.0, loglik - without.loglik)
        if boundary_p_value(2 * loss, covariances) > 0.01 if covariances else loss < _NOTHING:
            found[0].append(param)
            loglik = without.loglik
        elif covariances and square / 2 < _NOTHING:
            found[1].append(param)
    return sorted(found[0]), sorted(found[1])
