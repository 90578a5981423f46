"""Whether the model describes the data."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
from pmnlme.report.bins import bin_numbers
from pmnlme.report.checks import checks, hazards_of, npde_p_value
from pmnlme.report.plots.canvas import BLUE, GREY, INK, ORANGE, RED, Canvas, Panel
from pmnlme.report.results import origin, takes_draws
from pmnlme.report.strata import Wanted, chosen_outputs
from pmnlme.runtime.arrays import Array

_MOST_PAIRS = 6  # panels of random effects against covariates, unless the user names them
_LAGS = 10
_SHORT = {"Individual weighted residuals": "IWRES"}  # beside the name of an output

type View = tuple[str, Callable[[Panel], None]]  # a title, and what draws its panel


@takes_draws
def plot_diagnostics(
    result: Any,
    *,
    covariates: Sequence[str] | None = None,
    output: Wanted = None,
    log: bool = False,
    since_dose: bool = False,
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
    output
        With several outputs, the one or more to show; by default each has its own panels. An
        `Event` has its deviance residuals.
    log
        Whether responses and predictions are on log scales.
    since_dose
        Set the npde against the time since the latest dose.
    backend, figure_kwargs
        As in arviz-plots.
    """
    found, data = checks(result).drop_dims("replicate"), origin(result).data
    if since_dose and np.isnan(found["since_dose"]).all():
        raise ValueError("since_dose needs data with doses.")
    across = ("since_dose", "time since dose") if since_dose else ("time", str(data.names["time"]))
    views, last, p_values = list[View](), list[View](), []
    for number, name in chosen_outputs(data, output).items():
        at, prefix = data.rows.output == number, f"{name}: " * bool(data.rows.outputs)
        own = found.isel(obs=at)
        if number in hazards_of(found):
            own["number"] = "obs", data.rows.subject[at] + 1
            draw = partial(
                _scatter, own, ("number", "subjects in order"), ("iwres", "residual"), False
            )
            last.append((f"{prefix}Deviance residuals", draw))
            continue
        p_values.append(npde_p_value(errors := own["npde"].to_numpy()))
        for title, fill in _views(own, name, across, log, p_values[-1]):
            short = _SHORT.get(title, title.removeprefix("npde: "))
            views.append((prefix + short if prefix else title, fill))
        draw = partial(_autocorrelation, errors=errors, subject=data.rows.subject[at])
        last.append((f"{prefix}Residual autocorrelation", draw))
    found.attrs["npde_p_value"] = (
        np.minimum(1.0, len(p_values) * np.min(p_values)) if p_values else np.nan
    )
    for param, name, column in _pairs(found, data, covariates):
        eta = found["eta"].sel(param=param).to_numpy()
        views.append(
            (f"Random effect on {param}", partial(_against, name=name, column=column, eta=eta))
        )
    views += last
    canvas = Canvas(found, [title for title, _ in views], 3, (3.5, 2.8), backend, figure_kwargs)
    for panel, (_, fill) in zip(canvas.panels, views, strict=True):
        fill(panel)
    return canvas.collection


def _views(own: xr.Dataset, name: str, time: tuple[str, str], log: bool, p: float) -> list[View]:
    """The six panels of one output."""
    typical, individual = ((x, f"{x} prediction") for x in ("population", "individual"))
    axes = {
        "Population predictions": (typical, ("y", name)),
        "Individual predictions": (individual, ("y", name)),
        "Individual weighted residuals": (individual, ("iwres", "IWRES")),
        "npde by time": (time, ("npde", "npde")),
        "npde by prediction": (typical, ("npde", "npde")),
    }
    errors = own["npde"].to_numpy()
    return [
        *(
            (title, partial(_scatter, own, x, y, log and x != time))
            for title, (x, y) in axes.items()
        ),
        (
            f"npde: mean {errors.mean():.2f}, sd {errors.std():.2f}, p {p:.2g}",
            partial(_quantiles, errors=errors, flagged=p < 0.05),
        ),
    ]


def _scatter(
    own: xr.Dataset, across: tuple[str, str], up: tuple[str, str], log: bool, panel: Panel
) -> None:
    """One variable against another, each given with its label."""
    x, y, censored = (own[name].to_numpy() for name in (across[0], up[0], "censored"))
    response = up[0] == "y"
    kept = np.isfinite(x) & (((x > 0) & ((y > 0) | (not response))) | (not log))
    if kept.any():
        panel.observations(x[kept], y[kept], censored[kept], BLUE)
        ends = np.array([x[kept].min(), x[kept].max()])
        panel.line(ends, ends * response, INK, 1)
        _trend(panel, x[kept], y[kept])
    if log:
        panel.log_x()
    if log and response:
        panel.log_y()
    panel.label(across[1], up[1])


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


def _against(panel: Panel, name: str, column: pd.Series, eta: Array) -> None:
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
    panel.label(name, "eta")
