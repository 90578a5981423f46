"""The tables of any result."""

from typing import Any

import numpy as np
import pandas as pd

from pmnlme.bayes.counts import Counts
from pmnlme.bayes.posterior import draws_of, rows_of_summary
from pmnlme.likelihood.bootstrap import Bootstrap
from pmnlme.likelihood.result import Fit
from pmnlme.report.results import is_posterior, takes_draws
from pmnlme.selection.result import Selection

POSTERIOR_KIND = "posterior inclusion probability"


@takes_draws
def summary(result: Any) -> pd.DataFrame:
    """Estimates with standard errors and 95% intervals.

    The rows are typical values on the natural scale at zero covariates, ``beta[V, Wt]`` per unit
    of the covariate, ``omega[V]`` as a standard deviation, ``corr[CL, V]`` and the residual's.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` (its best fit), a `Bootstrap`, or a posterior, which gives means,
        standard deviations and equal-tailed intervals.
    """
    if isinstance(result, Fit | Selection | Bootstrap):
        return (result.best if isinstance(result, Selection) else result).estimates.copy()
    draws = population_draws(result)
    flat = np.array([values.ravel() for values in draws.values()])
    lower, upper = np.quantile(flat, [0.025, 0.975], axis=1)
    columns = {
        "estimate": flat.mean(axis=1),
        "se": flat.std(axis=1, ddof=1) if flat.shape[1] > 1 else np.nan,
        "lower": lower,
        "upper": upper,
    }
    table = pd.DataFrame(columns, pd.Index(list(draws), name="quantity"))
    if "held" in result.children:
        held = result["held"]["value"].to_series()
        table = table.reindex(list(dict.fromkeys([*table.index, *held.index])))
        table.loc[held.index] = np.nan
        table.loc[held.index, "estimate"] = held
    return table


def population_draws(idata: Any) -> dict[str, np.ndarray]:
    """The draws (chain, draw) of each row of `summary`."""
    if not is_posterior(idata):
        raise ValueError(
            "Expected the result of fit, select, stepwise, scan or sample, not "
            f"{type(idata).__name__}."
        )
    return rows_of_summary(idata)


@takes_draws
def inclusion_probabilities(result: Any) -> pd.Series:
    """The probability that each candidate acts on its parameter, indexed by (param, covariate).

    The Series' name says which kind. From `select` and `scan` it is conditional on the MAP, and at
    or near 0 or 1. From `sample` it is the posterior probability, which for a slice of the draws is
    their share. Candidates set aside are absent.
    """
    if isinstance(result, Selection) and result.inclusion is not None:
        return result.inclusion.copy()
    if is_posterior(result) and "inclusion" in result.children:
        from pmnlme.likelihood.labelled import probabilities

        return probabilities(result["inclusion"], Counts(result).probabilities(), POSTERIOR_KIND)
    if is_posterior(result):  # from pm.sample, with no trace of its model
        counted = {
            str(name).removeprefix("included_"): values.mean(("chain", "draw")).to_series()
            for name, values in draws_of(result).data_vars.items()
            if str(name).startswith("included_")
        }
        if counted:
            return pd.concat(counted, names=["param", "covariate"]).rename(POSTERIOR_KIND)
    if is_posterior(result) and "effects" in result.children:
        raise ValueError(
            "A prior in place of the spike and slab, such as a horseshoe, has no exact zeros and "
            "gives no inclusion probabilities; see the effects in summary."
        )
    raise ValueError(
        "Inclusion probabilities come from select, scan or sample, on a model with candidates."
    )


def _counts(idata: Any) -> Counts:
    if not is_posterior(idata) or "inclusion" not in idata.children:
        raise ValueError(
            "This needs a posterior of a model with candidates under a spike and slab."
        )
    return Counts(idata)


@takes_draws
def inclusion_groups(idata: Any) -> pd.DataFrame:
    """The posterior probability that at least one of each group of correlated candidates is in.

    A group is a likely candidate and those correlated with it at 0.8 or more. ``chain_range`` is
    the largest difference between two chains. A slice keeps the groups of the whole run.
    """
    from pmnlme.likelihood.labelled import dataset_to_frame

    return _counts(idata).groups(dataset_to_frame(idata["groups"]))


@takes_draws
def commonest_supports(idata: Any) -> pd.DataFrame:
    """The twenty likeliest sets of candidates, with ``chain_range`` as in `inclusion_groups`."""
    return _counts(idata).supports()
