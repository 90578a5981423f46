"""Information criteria.

``bic_hybrid = -2 loglik + k_R log N + k_F log n_tot`` (Delattre, Lavielle and Poursat 2014).
k_R counts what the subjects inform: Omega, and the typical values and covariate effects of
parameters with a random effect. k_F counts the rest.
"""

import numpy as np
from scipy.special import gammaln

from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array

CRITERIA = ("aic", "bic", "bic_ntot", "bic_hybrid")


def charges(by_subjects: Array, n_subjects: int, n_obs: int) -> dict[str, Array]:
    """What each criterion charges for each quantity."""
    each = np.ones(len(by_subjects))
    return {
        "aic": 2 * each,
        "bic": np.log(n_subjects) * each,
        "bic_ntot": np.log(n_obs) * each,
        "bic_hybrid": np.log(np.where(by_subjects, n_subjects, n_obs)),
    }


def informed_by_subjects(population: PopulationModel) -> Array:
    """For each estimated quantity, whether it counts in k_R."""
    random = set(population.random)
    return np.array([x.params[0] in random for x in population.quantities], bool)[
        population.estimated
    ]


def criteria(loglik: float, by_subjects: Array, n_subjects: int, n_obs: int) -> dict[str, float]:
    """Every criterion; lower is better."""
    charged = charges(by_subjects, n_subjects, n_obs)
    return {name: float(-2 * loglik + each.sum()) for name, each in charged.items()}


def multiplicity(searched: int, chosen: int) -> float:
    """eBIC's charge for the size of the search, ``2 log C(searched, chosen)``.

    It is held at its peak past half of the candidates, where it would otherwise reward size.
    """
    chosen = min(chosen, searched // 2)
    return float(2 * (gammaln(searched + 1) - gammaln(chosen + 1) - gammaln(searched - chosen + 1)))
