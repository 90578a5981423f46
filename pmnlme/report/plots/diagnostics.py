"""Whether the model describes the data."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from scipy.special import betaincinv, ndtri

from pmnlme.data.columns import is_factor, sort_labels, to_labels
from pmnlme.data.events import EVENT_COLUMNS
from pmnlme.data.table import Data
from pmnlme.data.terms import Term
from pmnlme.report.checks import checks, npde_p_value
from pmnlme.report.plots.canvas import BLUE, GREY, INK, ORANGE, RED, Canvas, Panel
from pmnlme.report.results import origin, takes_draws
from pmnlme.report.vpc import bin_numbers
from pmnlme.runtime.arrays import Array

_MOST_PAIRS = 6  # panels of random effects against covariates, unless the user names them
_LAGS = 10


@takes_draws
def plot_diagnostics(
    result: Any,
    *,
    covariates: Sequence[str] | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Observed against predicted, weighted residuals, npde, and random effects against covariates.

    Orange lines are running means. Under the right model npde are standard normal: their
    quantiles stay in the band, and the p-value in the title is not small. The last panel has
    the autocorrelation of a subject's residuals. If it starts above its band, try
    ``Gaussian(kind, autocorrelated=True)``.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    covariates
        Columns or terms to set against each random effect. By default the six strongest pairs
        among the model's terms and the table's other subject-level columns.
    backend, figure_kwargs
        As in arviz-plots.
    """
    found, data = checks(result).drop_dims("replicate"), origin(result).data
    values = {
        name: found[name].to_numpy()
        for name in ("y", "time", "censored", "population", "individual", "iwres", "npde")
    }
    pairs = _pairs(found, data, covariates)
    errors, censored = values["npde"], values["censored"]
    found.attrs["npde_p_value"] = p_value = npde_p_value(errors)
    titles = [
        "Population predictions",
        "Individual predictions",
        "Individual weighted residuals",
        "npde by time",
        "npde by prediction",
    ]
    titles += [f"npde: mean {errors.mean():.2f}, sd {errors.std():.2f}, p {p_value:.2g}"]
    titles += [f"Random effect on {param}" for param, _, _ in pairs] + ["Residual autocorrelation"]
    canvas = Canvas(found, titles, 3, (3.5, 2.8), backend, figure_kwargs)
    response, time = str(data.names["response"]), str(data.names["time"])
    axes = [
        ("population", "y", "population prediction", response),
        ("individual", "y", "individual prediction", response),
        ("individual", "iwres", "individual prediction", "IWRES"),
        ("time", "npde", time, "npde"),
        ("population", "npde", "population prediction", "npde"),
    ]
    for panel, (x, y, *labels) in zip(canvas.panels, axes, strict=False):
        panel.observations(values[x], values[y], censored, BLUE)
        ends = np.array([np.nanmin(values[x]), np.nanmax(values[x])])
        panel.line(ends, ends * (y == "y"), INK, 1)
        _trend(panel, values[x], values[y])
        panel.label(*labels)
    _quantiles(canvas.panels[5], errors, p_value < 0.05)
    for panel, (param, name, column) in zip(canvas.panels[6:-1], pairs, strict=True):
        _against(panel, column, found["eta"].sel(param=param).to_numpy())
        panel.label(name, "eta")
    _autocorrelation(canvas.panels[-1], errors, data.rows.subject)
    return canvas.collection


def _autocorrelation(panel: Panel, errors: Array, subject: Array) -> None:
    """The correlation of residuals that are some observations apart, and a band for none."""
    errors, found = (errors - np.nanmean(errors)) / np.nanstd(errors), []
    for lag in range(1, _LAGS + 1):
        products = (errors[lag:] * errors[:-lag])[subject[lag:] == subject[:-lag]]
        if (count := np.isfinite(products).sum()) >= 5:
            found.append((lag, np.nanmean(products), ndtri(0.975) / np.sqrt(count)))
    if found:
        lags, correlation, limit = np.array(found).T
        edges = np.column_stack([lags - 0.5, lags + 0.5]).ravel()
        panel.band(edges, -limit.repeat(2), limit.repeat(2), GREY, 0.5)
        panel.line(lags, correlation, BLUE, 1)
        panel.points(lags, correlation, BLUE, 25, alpha=1)
        panel.ticks("x", lags, [f"{lag:g}" for lag in lags])
    panel.rule("y", 0)
    panel.label("observations apart", "correlation of npde")


def _trend(panel: Panel, x: Array, y: Array) -> None:
    x, y = x[np.isfinite(y)], y[np.isfinite(y)]
    if len(x) >= 20:
        means = pd.DataFrame({"x": x, "y": y}).groupby(bin_numbers(x, None)).mean()
        panel.line(means["x"], means["y"], ORANGE, 2)


def _quantiles(panel: Panel, errors: Array, flagged: bool) -> None:
    """A normal quantile plot, with the pointwise 95% band of the order statistics."""
    count = len(errors)
    expected = ndtri((np.arange(count) + 0.5) / count)
    rank = np.unique(
        np.searchsorted(expected, np.linspace(expected[0], expected[-1], 80)).clip(max=count - 1)
    )
    band = [ndtri(betaincinv(rank + 1, count - rank, tail)) for tail in (0.025, 0.975)]
    panel.band(expected[rank], band[0], band[1], GREY, 0.5)
    panel.points(expected, np.sort(errors), RED if flagged else BLUE, 8, alpha=0.8)
    panel.label("normal quantile", "npde")


def _pairs(
    found: xr.Dataset, data: Data, names: Sequence[str] | None
) -> list[tuple[str, str, pd.Series]]:
    """(parameter, covariate, its values) for each panel."""
    tables = [table for table in data.covariates.every_table if table.shape[1] <= 100]
    others = [
        name
        for table in tables
        for name in table
        if name not in data.names.values() and not (data.events and name.upper() in EVENT_COLUMNS)
    ]
    columns = {}
    for name in dict.fromkeys(
        [*found["terms"].to_numpy(), *others] if names is None else np.atleast_1d(names).tolist()
    ):
        try:
            columns[name] = _column(data, name)
        except ValueError:
            if names is not None:
                raise
    pairs = [
        (str(param), name, column)
        for param in found["param"].to_numpy()
        for name, column in columns.items()
    ]
    if names is not None:
        return pairs

    def explained(pair: tuple[str, str, pd.Series]) -> float:
        eta, column = (
            pd.Series(found["eta"].sel(param=pair[0]).to_numpy()),
            pair[2].reset_index(drop=True),
        )
        fitted = eta.groupby(column).transform("mean") if is_factor(column) else column
        return (
            float(np.nan_to_num(eta.corr(fitted) ** 2)) if min(eta.std(), fitted.std()) > 0 else 0.0
        )

    usable = [
        pair for pair in pairs if 1 < pair[2].nunique() <= (12 if is_factor(pair[2]) else np.inf)
    ]
    return sorted(usable, key=explained, reverse=True)[:_MOST_PAIRS]


def _column(data: Data, name: str) -> pd.Series:
    term = Term(name)
    values = term.evaluate(data.covariates)[1]
    if "levels" in term.learnt:
        return to_labels(data.covariates.by_subject(next(iter(term.columns)))).astype("category")
    return pd.Series(values[:, 0])


def _against(panel: Panel, column: pd.Series, eta: Array) -> None:
    if is_factor(column):
        levels = sort_labels(column.astype("str"))
        codes = levels.get_indexer(pd.Index(column.astype("str")))
        panel.points(codes + np.random.default_rng(0).uniform(-0.15, 0.15, len(codes)), eta, BLUE)
        panel.points(
            np.arange(len(levels)), np.bincount(codes, eta) / np.bincount(codes), ORANGE, 60
        )
        panel.ticks("x", np.arange(len(levels)), list(levels))
    else:
        panel.points(column, eta, BLUE)
        _trend(panel, column.to_numpy(), eta)
    panel.rule("y", 0)
