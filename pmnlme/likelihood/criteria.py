"""Information criteria.

``bic_hybrid = -2 loglik + k_R log N + k_F log n_tot`` (Delattre, Lavielle and Poursat 2014).
k_R counts what the subjects inform: Omega, and the typical values and covariate effects of
parameters with a random effect. k_F counts the rest. With levels, a quantity that only the groups
of a level inform is charged the log of their number. N is the number of subjects throughout.
"""

from itertools import compress

import numpy as np
from scipy.special import gammaln

from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array

CRITERIA = ("aic", "bic", "bic_ntot", "bic_hybrid")


def charges(units: Array, n_subjects: int, n_obs: int) -> dict[str, Array]:
    """What each criterion charges for quantities that are informed by so many `units`."""
    each = np.ones(len(units))
    return {
        "aic": 2 * each,
        "bic": np.log(n_subjects) * each,
        "bic_ntot": np.log(n_obs) * each,
        "bic_hybrid": np.log(units),
    }


def informants(population: PopulationModel, n_obs: int) -> tuple[list[str], Array]:
    """For each estimated quantity, the units that inform it and their number."""
    groups, found = {x.name: len(x.grouping.groups) for x in population.levels}, []
    for at, (_, kind, (param, *_), level) in enumerate(population.quantities):
        column = population.design[:, at] if kind in ("typical", "beta") else None
        found.append(
            (level, groups[level]) if level else informant(population, param, column, n_obs)
        )
    found = list(compress(found, population.estimated))
    return [name for name, _ in found], np.array([count for _, count in found], dtype=int)


def informant(
    population: PopulationModel, param: int, columns: Array | None, n_obs: int
) -> tuple[str, int]:
    """The fewest units with a random effect on `param`, within which `columns` are constant."""
    found = [("subjects", len(population.design))] if param in population.random else []
    for term in population.levels if columns is not None else ():
        if param in term.random and term.grouping.groups.determines(np.asarray(columns)):
            found.append((term.name, len(term.grouping.groups)))
    return min(found, key=lambda each: each[1], default=("observations", n_obs))


def criteria(loglik: float, units: Array, n_subjects: int, n_obs: int) -> dict[str, float]:
    """Every criterion; lower is better."""
    charged = charges(units, n_subjects, n_obs)
    return {name: float(-2 * loglik + each.sum()) for name, each in charged.items()}


def multiplicity(searched: int, chosen: int) -> float:
    """eBIC's charge for the size of the search, ``2 log C(searched, chosen)``.

    It is held at its peak past half of the candidates, where it would otherwise reward size.
    """
    chosen = min(chosen, searched // 2)
    return float(2 * (gammaln(searched + 1) - gammaln(chosen + 1) - gammaln(searched - chosen + 1)))
