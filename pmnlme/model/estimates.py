"""Sets of population parameters, from a fit or a posterior, that apply to any subjects."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from pmnlme.data.covariates import Covariates
from pmnlme.data.design import Design
from pmnlme.model.model import Model
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


@dataclass(frozen=True)
class Estimates:
    """The first axis of each array is the set.

    `beta` holds effects per unit, with a column for each (param, label) in `effects`. It is
    sparse because a posterior visits many candidates, a few at a time.
    """

    model: Model
    typical: Array  # (set, param), on the working scale; zero where it is held
    beta: csr_array
    effects: pd.MultiIndex
    chol: Array  # (set, param, effect)
    designs: Mapping[str, Design]  # the candidates among `effects`

    @classmethod
    def from_theta(cls, model: Model, order: Array, theta: Array) -> Self:
        """From rows that `PopulationModel.unpack` reads, under this order of the effects."""
        population = model.population().reordered(order)
        coef, chol = population.unpack(theta)
        user, count = coef @ population.to_user.T, population.n_typical
        typical = user[:, :count] @ population.loading[:count]
        return cls(model, typical, csr_array(user[:, count:]), population.effects, chol, {})

    @classmethod
    def from_values(cls, model: Model, values: Mapping[str, float] | pd.Series) -> Self:
        """From a value for each estimated row of `summary`."""
        population, held = model.population(), model.held_values
        given = dict(values) | {key: held[key] for key in population.labels if key in held}
        wrong = [
            key for key in given if key not in population.labels and key not in model.held_values
        ]
        if wrong or any(label not in given for label in population.labels):
            raise ValueError(
                f"params must give exactly {listing(population.estimated_labels, 50)}; it has "
                f"{listing(given, 50)}."
            )
        working = np.array([given[label] for label in population.labels], dtype=float)
        for at, name in enumerate(population.labels[: population.n_typical]):
            working[at] = model.params[name].working(working[at])
        user, sd, corr = np.split(
            working, np.cumsum([len(population.owner), len(population.random)])
        )
        matrix = np.eye(len(sd))
        matrix[*np.searchsorted(population.random, population.pairs)] = corr
        if (
            not np.isfinite(working).all()
            or (sd < 0).any()
            or (np.linalg.eigvalsh(matrix) <= 0).any()
        ):
            raise ValueError(
                "params holds a value outside its range, or correlations that cannot hold together."
            )
        chol = np.zeros((len(model.params), len(sd)))
        chol[population.random] = sd[:, None] * np.linalg.cholesky(matrix)
        return cls.from_theta(
            model,
            population.order,
            np.append(np.linalg.solve(population.to_user, user), chol[population.entries])[None],
        )

    def __len__(self) -> int:
        return len(self.typical)

    def take(self, sets: Array | slice) -> Self:
        """Some of the sets."""
        return replace(self, typical=self.typical[sets], beta=self.beta[sets], chol=self.chol[sets])

    def mean(self, covariates: Covariates | None = None) -> Array:
        """The expected working values (set, subject, param) of these or the fitted subjects."""
        model, always, chosen = self.model, self.model.designs, self.designs
        count = model.data.n_subjects
        if covariates is not None:
            count = len(covariates.subjects)
            always, chosen = (
                {
                    name: Design.build(covariates, each.terms, each.formulas)
                    for name, each in group.items()
                }
                for group in (always, chosen)
            )
        mean = model.effects(always, count)[0] + self.typical[:, None]
        owners, labels = self.effects.get_level_values(0), self.effects.get_level_values(1)
        for index, name in enumerate(model.params):
            for design in (group[name] for group in (always, chosen) if name in group):
                at = np.where(owners == name, design.labels.get_indexer(labels), -1)
                mean[..., index] += self.beta[:, at >= 0] @ design.values[:, at[at >= 0]].T
        return mean
