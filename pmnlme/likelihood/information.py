"""The observed information of a fit."""

from dataclasses import replace

import numpy as np

from pmnlme.likelihood.maximum import Maximum
from pmnlme.runtime.arrays import Array

_STEP = 0.05  # in standard errors


def observed_hessian(maximum: Maximum) -> Array:
    """The Hessian of the objective in theta.

    Without levels Louis's identity has given it. With them the climb had only the average
    information, so the gradient is differenced in the variances, and in the typical values that
    have no random effect. Those change the subjects' factors, and so take a second sweep.
    """
    population, point, theta = maximum.population, maximum.point, maximum.theta
    if not population.levels:
        return point.hessian
    moves, width = maximum.marginal.directions
    hessian = moves.T @ point.hessian @ moves
    steps = _STEP / np.sqrt(np.abs(np.diag(hessian)) + 1 / width**2)
    common = np.setdiff1d(
        population.where("typical"), population.where("typical", on=population.varying)
    )
    places, rungs = (
        np.append(common, population.where("omega", "corr")),
        maximum.rungs * (maximum.rungs > 1),
    )
    found = hessian[:, places]
    for column, at in enumerate(places):
        marginal = replace(maximum.marginal, sweeps=1 + (at in common))
        up, down = (
            marginal.at(theta + step * moves[:, at], point.approximation, rungs, point.steps)
            for step in (steps[at], -steps[at])
        )
        # Beyond the edge of a prior's support or of the curve's range, the climb's column stands.
        if abs(up.objective - down.objective) < 1:
            found[:, column] = (up.gradient - down.gradient) @ moves / (2 * steps[at])
    found[places] = (found[places] + found[places].T) / 2
    hessian[:, places], hessian[places] = found, found.T
    back = np.linalg.inv(moves)
    return population.restrain(theta, 0 * theta, back.T @ hessian @ back)[1]
