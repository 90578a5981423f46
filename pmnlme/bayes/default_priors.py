"""Weak default priors, scaled by a quick fit."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.priors import SPREAD
from pmnlme.runtime.arrays import Array

_FLAT = 1e-6  # the least eigenvalue of the information, as a correlation matrix, that is believed


@dataclass(frozen=True)
class Defaults:
    """The default priors, by parameter and on its working scale.

    The average subject's value is Normal(`centre`, `spread`), a standardised effect is
    Normal(0, `unit`), and omega is HalfNormal(`unit`).
    """

    centre: Array
    spread: Array
    unit: Array

    @classmethod
    def around(
        cls,
        population: PopulationModel,
        start: Array,
        coef: Array,
        information: Array,
        near: GaussianApproximation,
        width: Array,
    ) -> Self:
        """From a fit's coefficients, their information and its Gaussian approximation.

        The unit is twice the spread between subjects, from random effects and covariates alike.

        A normal parameter has no scale or origin of its own, so all of its prior comes from the
        fit. Its spread takes in the error of an estimate from one subject, as a unit-information
        prior does; `width` stands in for that where the likelihood has no curvature at all.

        Under a transform 1 is already a large move, so the unit is at least that. An estimate may
        there run off to the end of its range, and is trusted only as far as it is precise:
        otherwise the centre stays at the `start`, and an effect at zero.
        """
        each = population.by_coefficient
        normal = np.array([param.transform == "identity" for param in population.params.values()])
        error, guess = _variances(information), each(start - population.offset.mean(axis=0))
        guess[population.where("beta")] = 0
        trust = np.where(each(normal), 1, SPREAD**2 / (SPREAD**2 + error))
        coef = guess + trust * (coef - guess)
        variance = np.diag(near.omega) + population.by_param(coef**2, "beta")
        # The coefficients' errors show what correlated parameters cost. A typical value that is
        # held, or has a tight prior, shows nothing, so the subjects' own information is a floor.
        acts = each(np.eye(len(normal), dtype=bool))
        alone = np.where(acts, len(population.design) * error, 0).max(axis=1, initial=0)
        alone = np.maximum(alone, 1 / near.informed)
        alone = np.where(np.isfinite(alone), alone, width**2)
        unit = 2 * np.sqrt(np.maximum(variance, np.where(normal, alone, 1 / 4)))
        return cls(population.by_param(coef, "typical"), SPREAD * np.where(normal, unit, 1), unit)


def _variances(information: Array) -> Array:
    """The diagonal of the inverse, in any units; infinite where there is no information."""
    own = np.sqrt(np.abs(np.diag(information)))
    felt = np.flatnonzero(own > 0)
    eigenvalues, eigenvectors = np.linalg.eigh(
        information[np.ix_(felt, felt)] / np.outer(own[felt], own[felt])
    )
    variances = np.full(len(own), np.inf)
    variances[felt] = eigenvectors**2 @ (1 / np.abs(eigenvalues).clip(min=_FLAT)) / own[felt] ** 2
    return variances
