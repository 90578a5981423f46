"""The tables of a result that has levels."""

from typing import Any

import pandas as pd

from pmnlme.bayes.names import level_names
from pmnlme.bayes.posterior import draws_of, flat, levels_of
from pmnlme.likelihood.level_estimates import LevelEstimates, describe_draws, shares
from pmnlme.report.results import is_posterior, origin, takes_draws
from pmnlme.report.tables import summary
from pmnlme.selection.result import Selection

_NONE = "This result has no levels. Give its model some, as in Model(levels=[Level(...)])."


@takes_draws
def group_effects(result: Any) -> pd.DataFrame:
    """Each group's own effects on the working scale, indexed by (level, group, param).

    From a fit these are the best linear unbiased predictions in the Gaussian approximation, with
    their errors of prediction and 95% intervals, which take the variances as known.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior, of a model with levels.
    """
    if not is_posterior(result):
        return _of_fit(result).effects.copy()
    posterior, tables = draws_of(result), []
    for level, variable in levels_of(result).items():
        labels = [posterior[dim].to_numpy() for dim in level_names(level)]
        index = pd.MultiIndex.from_product([[level], *labels], names=["level", "group", "param"])
        tables.append(describe_draws(flat(posterior, variable).reshape(-1, len(index)), index))
    if not tables:
        raise ValueError(_NONE)
    return pd.concat(tables)


@takes_draws
def variance_shares(result: Any) -> pd.DataFrame:
    """Each level's share of a parameter's variance, with a 95% interval, indexed by (param, level).

    The variance is that of the random effects on the working scale, so it leaves out what the
    covariates explain. A kinship's ``omega ** 2`` counts times the mean of its diagonal, and its
    share is the parameter's genomic heritability. The column ``variance`` has the level's own.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior, of a model with levels.
    """
    if not is_posterior(result):
        return _of_fit(result).shares.copy()
    if not levels_of(result):
        raise ValueError(_NONE)
    posterior = draws_of(result)
    (name,) = (str(x) for x, values in posterior.data_vars.items() if "variance_of" in values.dims)
    labels = [tuple(each.split(" | ", 1)) for each in posterior["variance_of"].to_numpy()]
    index = pd.MultiIndex.from_tuples(labels, names=["param", "level"])
    variances = flat(posterior, name)
    return describe_draws(shares(index, variances), index).assign(variance=variances.mean(axis=0))


def random_variances(result: Any) -> dict[str, float]:
    """Each parameter's variance from the random effects of all levels."""
    omegas = summary(result)["estimate"].filter(regex=r"^omega\[")
    found = {label[len("omega[") : -1]: value**2 for label, value in omegas.items()}
    if any(" | " in label for label in found):
        found |= variance_shares(result)["variance"].groupby("param").sum().to_dict()
    return found


def _of_fit(result: Any) -> LevelEstimates:
    origin(result)
    if (found := (result.best if isinstance(result, Selection) else result).levels) is None:
        raise ValueError(_NONE)
    return found
