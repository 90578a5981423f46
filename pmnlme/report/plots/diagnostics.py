"""Whether the model describes the data, and whether the fit settled."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from scipy.special import betaincinv, ndtri

from pmnlme.data.cells import Array, is_factor, sort_labels, to_labels
from pmnlme.data.events import EVENT_COLUMNS
from pmnlme.data.table import Data
from pmnlme.data.terms import Term
from pmnlme.report.checks import checks, npde_p_value
from pmnlme.report.plots.canvas import BLUE, GREY, INK, ORANGE, RED, Canvas, Panel
from pmnlme.report.results import is_posterior, origin
from pmnlme.report.tables import population_draws
from pmnlme.report.vpc import STATISTICS, vpc
from pmnlme.selection.result import Selection

_MOST_PAIRS = 6  # panels of random effects against covariates, unless the user names them
_MOST_TRACES = 16


def plot_diagnostics(
    result: Any,
    *,
    covariates: Sequence[str] | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Observed against predicted, weighted residuals, npde, and random effects against covariates.

    Orange lines are running means. Under the right model npde are standard normal: their
    quantiles stay in the band, and the p-value in the title is not small.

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
    titles += [f"Random effect on {param}" for param, _, _ in pairs]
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
    for panel, (param, name, column) in zip(canvas.panels[6:], pairs, strict=True):
        _against(panel, column, found["eta"].sel(param=param).to_numpy())
        panel.label(name, "eta")
    return canvas.collection


def _trend(panel: Panel, x: Array, y: Array) -> None:
    order = np.argsort(x[np.isfinite(y)], kind="stable")
    x, y = x[np.isfinite(y)][order], y[np.isfinite(y)][order]
    if len(x) >= 20:
        parts = np.array_split(np.arange(len(x)), min(10, len(x) // 10))
        panel.line([x[at].mean() for at in parts], [y[at].mean() for at in parts], ORANGE, 2)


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
    tables = [
        table
        for table in (data.covariates.records, *data.covariates.tables)
        if table.shape[1] <= 100
    ]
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


def plot_vpc(
    result: Any,
    *,
    prediction_corrected: bool = False,
    stratify: str | None = None,
    bins: int | Sequence[float] | None = None,
    since_dose: bool = False,
    log: bool = False,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A visual predictive check: the data's 5th, 50th and 95th percentiles against the model's.

    Bands hold 95% of the simulations, and a percentile outside its band is marked red. With
    censoring, a second row does the same for the share that is censored.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    prediction_corrected
        Take out the differences that doses and covariates make within a bin.
    stratify
        A column to split the subjects by: its levels, or its thirds.
    bins
        A number of equally full bins, or their edges.
    since_dose
        Use the time since the latest dose.
    log, backend, figure_kwargs
        As for `plot_data`.
    """
    found, data = vpc(result, prediction_corrected, stratify, bins, since_dose), origin(result).data
    names, shares = list(dict.fromkeys(found["stratum"].to_numpy())), bool(data.rows.censored.any())
    size = (6.5, 3.6) if len(names) == 1 else (4, 3)
    canvas = Canvas(
        found,
        names + [""] * len(names) * shares,
        len(names) if shares else 3,
        size,
        backend,
        figure_kwargs,
    )
    across = "time since dose" if since_dose else str(data.names["time"])
    for at, panel in enumerate(canvas.panels):
        name, upper = names[at % len(names)], at < len(names)
        own = found.isel(
            bin=found["stratum"].to_numpy() == name, obs=found["row_stratum"].to_numpy() == name
        )
        if upper and not prediction_corrected:
            panel.points(own["row_x"], own["row_y"], GREY, 8)
        for statistic in STATISTICS[:3] if upper else STATISTICS[3:]:
            one = own.sel(statistic=statistic)
            panel.band(
                one["x"], one["lower"], one["upper"], ORANGE if statistic == "50%" else BLUE, 0.3
            )
            panel.line(one["x"], one["observed"], INK, 1.8 if statistic == "50%" else 1)
            panel.points(
                one["x"][one["outside"]], one["observed"][one["outside"]], RED, 40, alpha=1
            )
        response = f"{data.names['response']}{', prediction-corrected' * prediction_corrected}"
        panel.label(across, response if upper else "share censored")
        if log and upper:
            panel.log_y()
    canvas.legend(
        {
            "observed": INK,
            "simulated median": ORANGE,
            "simulated 5%, 95%": BLUE,
            "outside its band": RED,
        }
    )
    return canvas.collection


def plot_convergence(
    result: Any,
    *,
    quantities: Sequence[str] | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The SAEM iterates, with the end of burn-in and the final estimate; or a posterior's chains.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` (its best fit) or a posterior.
    quantities
        Rows of `summary`; by default up to sixteen, effects last.
    backend, figure_kwargs
        As in arviz-plots.
    """
    fit = None
    if is_posterior(result):
        traces = population_draws(result)
    else:
        origin(result)
        fit = result.best if isinstance(result, Selection) else result
        traces = {name: column.to_numpy()[None] for name, column in fit.iterates.items()}
    names = list(
        quantities or sorted(traces, key=lambda name: name.startswith("beta["))[:_MOST_TRACES]
    )
    if wrong := [name for name in names if name not in traces]:
        raise ValueError(f"There is no quantity {wrong[0]!r}; there are {list(traces)}.")
    values = np.array([traces[name] for name in names])
    steps = np.arange(1, values.shape[2] + 1)
    dataset = xr.Dataset(
        {"value": (("quantity", "chain", "iteration"), values)},
        {"quantity": names, "iteration": steps},
    )
    canvas = Canvas(dataset, names, 4, (2.6, 1.9), backend, figure_kwargs)
    for name, chains, panel in zip(names, values, canvas.panels, strict=True):
        for at, chain in enumerate(chains):
            panel.line(steps, chain, f"C{at % 8}", 1.2 if fit else 0.4)
        if fit is not None:
            panel.rule("x", fit.convergence.burn_in)
            panel.rule("y", fit.estimates.loc[name, "estimate"], ORANGE)
    canvas.label("iteration" if fit else "draw", "")
    return canvas.collection
