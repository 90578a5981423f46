"""Sets of population parameters, from a fit or a posterior, that apply to any subjects."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from pmnlme.data.covariates import Covariates
from pmnlme.data.design import Design
from pmnlme.model.model import Model
from pmnlme.population.population_model import PopulationModel, population_mean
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
    level_chols: Sequence[Array] = ()  # like `chol`, for each level
    group_effects: Sequence[Array] = ()  # (set, group, effect) for each level, if they are known
    # (set, subject, param), if new subjects are to be drawn from these and not from a normal law
    subject_effects: Array | None = None

    @classmethod
    def _of(
        cls, model: Model, population: PopulationModel, per_unit: Array, chols: Sequence[Array]
    ) -> Self:
        typical, beta = (
            population.by_param(per_unit, "typical"),
            per_unit[:, population.where("beta")],
        )
        return cls(model, typical, csr_array(beta), population.effects, chols[0], {}, chols[1:])

    @classmethod
    def from_table(cls, model: Model, values: pd.DataFrame) -> Self:
        """From a row for each set, labelled like a `PointEstimate`."""
        coef, chols = (population := model.population()).read(values)
        return cls._of(model, population, population.per_unit(coef), chols)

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
        for at in population.where("typical"):
            working[at] = model.params[population.labels[at]].working(working[at])
        if np.isfinite(working).all() and (working[population.where("omega")] >= 0).all():
            with suppress(np.linalg.LinAlgError):
                chols = [term.factor(x) for term, x in population.parts(working[None])]
                return cls._of(model, population, working[None], chols)
        raise ValueError(
            "params holds a value outside its range, or correlations that cannot hold together."
        )

    def __len__(self) -> int:
        return len(self.typical)

    def take(self, sets: Array | slice) -> Self:
        """Some of the sets."""
        levels = {"level_chols": self.level_chols, "group_effects": self.group_effects}
        own: dict[str, Any] = {name: [x[sets] for x in each] for name, each in levels.items()}
        if self.subject_effects is not None:
            own["subject_effects"] = self.subject_effects[sets]
        return replace(
            self, typical=self.typical[sets], beta=self.beta[sets], chol=self.chol[sets], **own
        )

    def given_groups(self) -> Array:
        """`mean` of the fitted subjects, plus the effects of their groups."""
        return self.mean() + self.model.membership.expected(self.group_effects)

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
        terms = []
        for name, design in (*always.items(), *chosen.items()):
            at = np.where(owners == name, design.labels.get_indexer(labels), -1)
            columns = design.by_subject(at[at >= 0]).T
            terms.append((list(model.params).index(name), self.beta[:, at >= 0], columns))
        population_mean(np.moveaxis(mean, -1, 0), terms)
        return mean


@dataclass(frozen=True)
class PointEstimate:
    """A fit's labelled estimates and their covariance, on scales where they are nearly normal.

    A typical value is the working value of the average subject, an effect is per standard deviation
    of its covariate, and ``chol[a, b]`` is an entry of a square root of Omega.
    """

    values: pd.Series
    covariance: pd.DataFrame

    @classmethod
    def labelled(cls, labels: Sequence[str], values: Array, covariance: Array) -> Self:
        """From arrays in the order of the labels."""
        return cls(pd.Series(values, labels), pd.DataFrame(covariance, labels, labels))

    def estimates(self, model: Model) -> Estimates:
        """As one set."""
        return Estimates.from_table(model, self.values.to_frame().T)

    def draws(self, model: Model, count: int, rng: np.random.Generator) -> Estimates:
        """Sets from the normal approximation to the sampling distribution."""
        drawn = rng.multivariate_normal(self.values, self.covariance, count, check_valid="ignore")
        return Estimates.from_table(model, pd.DataFrame(drawn, columns=self.values.index))
