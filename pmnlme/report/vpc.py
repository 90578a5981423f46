"""The numbers of a visual predictive check."""

from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmnlme.data.columns import sort_labels, to_labels
from pmnlme.data.table import Data
from pmnlme.data.terms import Term
from pmnlme.report.checks import checks
from pmnlme.report.results import origin
from pmnlme.runtime.arrays import Array

STATISTICS = ("5%", "50%", "95%", "censored")


def strata(data: Data, by: str | None) -> tuple[list[str], Array]:
    """Group the subjects by a column's levels, or by thirds if it has many numeric values."""
    if by is None:
        return [""], np.zeros(data.n_subjects, dtype=int)
    column = (
        data.covariates.by_subject(by)
        if by in data.covariates
        else pd.Series(Term(by).evaluate(data.covariates)[1][:, 0])
    )
    labels = to_labels(column)
    levels, numbers = sort_labels(labels), pd.to_numeric(labels, errors="coerce")
    if len(levels) > 8 and numbers.notna().all():
        codes, edges = pd.qcut(numbers, 3, labels=False, retbins=True, duplicates="drop")
        return [f"{by} {low:.3g} to {high:.3g}" for low, high in pairwise(edges)], codes.to_numpy()
    if len(levels) > 12:
        raise ValueError(
            f"{by!r} has {len(levels)} levels, too many to draw apart. Group them first."
        )
    return [f"{by} = {level}" for level in levels], levels.get_indexer(pd.Index(labels))


def bin_numbers(x: Array, bins: Any) -> Array:
    """Each row's bin. By default designed times stay apart, and others fall in equal counts."""
    if bins is not None and np.ndim(bins):
        return np.digitize(x, np.sort(bins))
    distinct, codes = np.unique(x, return_inverse=True)
    if bins is None and len(distinct) <= min(25, len(x) / 5):
        return codes
    count = bins or int(np.clip(len(x) // 12, 1, 12))
    return np.digitize(x, np.unique(np.quantile(x, np.arange(1, count) / count)), right=True)


def vpc(
    result: Any, prediction_corrected: bool, stratify: str | None, bins: Any, since_dose: bool
) -> xr.Dataset:
    """Percentiles and the censored share in each bin, with their 95% range under the model.

    Simulations are censored like the data before percentiles are taken. Prediction correction
    scales both by the bin's median population prediction over the row's (Bergstrand et al. 2011).
    """
    found, data = checks(result), origin(result).data
    if (
        bins is not None
        and not np.ndim(bins)
        and not (isinstance(bins, int | np.integer) and bins > 0)
    ):
        raise ValueError(f"bins must be a positive whole number or a list of edges, not {bins!r}.")
    x, typical = (
        found["since_dose" if since_dose else "time"].to_numpy(),
        found["population"].to_numpy(),
    )
    if np.isnan(x).all():
        raise ValueError("since_dose needs data with doses.")
    if prediction_corrected and (typical < 0).any() and (typical > 0).any():
        raise ValueError("Prediction correction needs population predictions of one sign.")
    values, flags = data.rows.censor(found["simulated"].to_numpy())
    values, flags = (
        np.vstack([data.rows.response, values]),
        np.vstack([data.rows.censored, flags]) != 0,
    )
    names, stratum = strata(data, stratify)
    places, statistics = [], []
    for code, name in enumerate(names):
        rows = np.flatnonzero((stratum[data.rows.subject] == code) & ~np.isnan(x))
        bin_of = bin_numbers(x[rows], bins) if len(rows) else rows
        for each in np.unique(bin_of):
            at = rows[bin_of == each]
            scale = np.ones(len(at))
            if prediction_corrected:
                np.divide(np.median(typical[at]), typical[at], out=scale, where=typical[at] != 0)
            percentiles = np.quantile(values[:, at] * scale, [0.05, 0.5, 0.95], axis=1)
            statistics.append(np.vstack([percentiles, flags[:, at].mean(axis=1)]))
            places.append((name, np.median(x[at]), len(at)))
    stacked, dims = np.array(statistics), ("bin", "statistic")
    lower, median, upper = np.quantile(
        stacked[..., 1:], [0.025, 0.5, 0.975], axis=-1, method="weibull"
    )
    observed, slack = stacked[..., 0], 1e-6 * np.abs(upper)
    outside = (observed < lower - slack) | (observed > upper + slack)
    variables = {
        "observed": observed,
        "lower": lower,
        "median": median,
        "upper": upper,
        "outside": outside,
    }
    labels = {
        key: ("bin", list(column))
        for key, column in zip(("stratum", "x", "count"), zip(*places, strict=True), strict=True)
    }
    dataset = xr.Dataset(
        {key: (dims, value) for key, value in variables.items()},
        labels | {"statistic": list(STATISTICS)},
    )
    return dataset.assign(
        row_x=("obs", x),
        row_y=("obs", data.rows.response),
        row_stratum=("obs", np.array(names)[stratum[data.rows.subject]]),
    )
