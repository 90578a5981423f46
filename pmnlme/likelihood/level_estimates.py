"""What a fit says of its levels: each group's effect, and each level's share of a variance."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pmnlme.likelihood.uncertainty import Uncertainty
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.mixed_model import MixedModel
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array

_FACTORS = {
    "mean": ("subject", "every_param"),
    "omega": ("every_param", "other_param"),
    "gradient": ("subject", "every_param"),
    "weight": ("subject", "every_param", "other_param"),
}


@dataclass(frozen=True, eq=False)
class LevelEstimates:
    """The tables of `group_effects` and `variance_shares`, and the subjects' Gaussian factors."""

    effects: pd.DataFrame
    shares: pd.DataFrame
    factors: GaussianApproximation

    @classmethod
    def of(cls, population: PopulationModel, mixed: MixedModel, found: Uncertainty) -> Self:
        """An effect's error includes what the errors of the coefficients do to its prediction."""
        tables, effects, count = [], mixed.by_group(mixed.effects[..., None]), len(population.owner)
        covariance = found.point.covariance.to_numpy()[:count, :count]
        pulls = mixed.by_group(mixed.response(population.mean_jacobian))
        errors = [
            own + (pull * np.tensordot(covariance, pull, 1)).sum(axis=0).clip(min=0)
            for own, pull in zip(mixed.variances(), pulls, strict=True)
        ]
        for term, mean, variance in zip(population.levels, effects, errors, strict=True):
            names = [population.names[j] for j in term.random]
            index = pd.MultiIndex.from_product([[term.name], term.grouping.labels, names])
            estimate, se = (
                mean[0][:, term.random].ravel(),
                np.sqrt(variance[:, term.random]).ravel(),
            )
            half = ndtri(0.975) * se
            columns = {
                "estimate": estimate,
                "se": se,
                "lower": estimate - half,
                "upper": estimate + half,
            }
            tables.append(pd.DataFrame(columns, index))
        index, variances = components(population, found.omegas)
        drawn = shares(index, variances)
        table = describe_draws(drawn[1:], index).assign(estimate=drawn[0], variance=variances[0])
        # A share of zero or one is the end of its own interval.
        table = table.assign(
            lower=np.fmin(table["lower"], drawn[0]), upper=np.fmax(table["upper"], drawn[0])
        )
        effects_table = pd.concat(tables).rename_axis(["level", "group", "param"])
        return cls(effects_table, table, replace(mixed.near, modes=None))

    def groups(self) -> dict[str, Any]:
        """As groups of a DataTree."""
        import xarray as xr

        from pmnlme.likelihood.labelled import frame_to_dataset

        tables = {"group_effects": self.effects, "variance_shares": self.shares}
        factors = xr.Dataset(
            {name: (dims, getattr(self.factors, name)) for name, dims in _FACTORS.items()}
        )
        found = {k: frame_to_dataset(x.reset_index().rename_axis("row")) for k, x in tables.items()}
        return found | {"gaussian_factors": factors}

    @classmethod
    def from_tree(cls, tree: Any) -> Self:
        """The inverse of `groups`."""
        from pmnlme.likelihood.labelled import dataset_to_frame

        return cls(
            dataset_to_frame(tree["group_effects"]).set_index(["level", "group", "param"]),
            dataset_to_frame(tree["variance_shares"]).set_index(["param", "level"]),
            GaussianApproximation(**{x: tree["gaussian_factors"][x].to_numpy() for x in _FACTORS}),
        )


def components(population: PopulationModel, omegas: Array) -> tuple[pd.MultiIndex, Array]:
    """The variances (set, component) of the parameters that have a level, from their omegas."""
    effects = [(j, term) for term in population.random_terms for j in term.random]
    params, shared = np.array([j for j, _ in effects]), [j for j, term in effects if term.name]
    variances = omegas**2 * [term.scale for _, term in effects] + 1e-300
    order = [at for at in np.argsort(params, kind="stable") if params[at] in shared]
    labels = [(population.names[params[at]], effects[at][1].name or "subject") for at in order]
    return pd.MultiIndex.from_tuples(labels, names=["param", "level"]), variances[..., order]


def shares(index: pd.MultiIndex, variances: Array) -> Array:
    """Each of the `components` as a share of its parameter's variance."""
    params = index.get_level_values("param").to_numpy()
    return np.round(variances / (variances @ (params[:, None] == params)), 15)


def describe_draws(draws: Array, index: pd.Index) -> pd.DataFrame:
    """The mean, standard deviation and equal-tailed 95% interval of each column."""
    lower, upper = np.quantile(draws, [0.025, 0.975], axis=0)
    se = draws.std(axis=0, ddof=1) if len(draws) > 1 else np.nan
    return pd.DataFrame(
        {"estimate": draws.mean(axis=0), "se": se, "lower": lower, "upper": upper}, index
    )
