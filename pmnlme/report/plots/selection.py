"""How a search went, and how its models compare."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection

from pmnlme.likelihood.labelled import frame_to_dataset, plain
from pmnlme.report.plots.canvas import BLUE, GREY, INK, ORANGE, RED, Canvas, Panel
from pmnlme.selection.comparison import compare
from pmnlme.selection.result import PathRecord, Selection

_MOST_LINES, _MOST_COLUMNS, _MOST_MODELS = 40, 24, 20


def plot_selection(
    selection: Selection,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """How the models were found and scored.

    For `select`: each parameter's regularisation path with its threshold, and eBIC against the
    spike variance, with the search's models beside it. For `stepwise` and `scan`: the criterion
    by step or by group, and the grid of parameters and covariates.

    Parameters
    ----------
    selection
        A `Selection`.
    backend, figure_kwargs
        As in arviz-plots.
    """
    if not isinstance(selection, Selection):
        raise ValueError(
            "plot_selection takes the result of select, stepwise or scan, not "
            f"{type(selection).__name__}."
        )
    table, name = selection.table, selection.criterion_name
    dataset = frame_to_dataset(table[["step", "source", "covariates", name]])
    if selection.path:
        for param, record in selection.path.items():
            coords = {f"spike_{param}": record.spikes, f"column_{param}": plain(record.columns)}
            own = {
                f"beta_{param}": (tuple(coords), record.beta),
                f"threshold_{param}": (f"spike_{param}", record.threshold),
            }
            dataset = dataset.assign_coords(coords).assign(own)
        titles = [*(f"Effects on {param}" for param in selection.path), "eBIC"]
        canvas = Canvas(dataset, titles, 3, (4.8, 4), backend, figure_kwargs)
        for panel, record in zip(canvas.panels, selection.path.values(), strict=False):
            _path(panel, record)
        _scores(canvas.panels[-1], selection, next(iter(selection.path.values())))
        canvas.legend(
            {"selected": BLUE, "not selected": GREY, "threshold": RED, "off the path": ORANGE}
        )
        return canvas.collection
    grid = _grid(selection)
    dataset = dataset.assign(chosen=(("param", "covariate"), grid.to_numpy())).assign_coords(
        param=list(grid.index), covariate=list(grid.columns)
    )
    titles = [f"{name} by {'step' if selection.groups is None else 'group'}", "Chosen model"]
    canvas = Canvas(dataset, titles, 2, (5.2, 4.2), backend, figure_kwargs)
    (_steps if selection.groups is None else _groups)(canvas.panels[0], selection)
    rows, columns = np.indices(grid.shape)
    for state, color, size in ((0, GREY, 30), (1, BLUE, 170)):
        canvas.panels[1].points(columns[grid == state], -rows[grid == state], color, size, alpha=1)
    canvas.panels[1].ticks("x", columns[0], list(grid.columns), rotation=90)
    canvas.panels[1].ticks("y", -rows[:, 0], list(grid.index))
    canvas.panels[1].limits("x", -0.6, grid.shape[1] - 0.4)
    canvas.panels[1].limits("y", -grid.shape[0] + 0.4, 0.6)
    return canvas.collection


def _path(panel: Panel, record: PathRecord) -> None:
    x, beta = np.log10(record.spikes), record.beta
    order = np.argsort(-np.where(record.chosen, np.inf, np.abs(beta).max(axis=0)), kind="stable")
    if len(rest := order[_MOST_LINES:]):
        panel.band(x, beta[:, rest].min(axis=1), beta[:, rest].max(axis=1), GREY, 0.6)
    shown = order[:_MOST_LINES]
    for at, color, width in (
        (shown[~record.chosen[shown]], GREY, 0.8),
        (shown[record.chosen[shown]], BLUE, 2),
    ):
        panel.line(np.tile(x, len(at)), beta[:, at].T.ravel(), color, width, np.repeat(at, len(x)))
    for side in (1, -1):
        panel.line(x, side * record.threshold, RED, 1.2, linestyle="C1")
    labelled = shown[record.chosen[shown]]
    labelled = labelled[np.argsort(-np.abs(beta[0, labelled]))]
    reach, span = 1.15 * max(np.abs(beta).max(), record.threshold.max()), np.ptp(x) or 1
    starts, names = np.full(len(labelled), x[0]), list(record.columns[labelled])
    # The names get a margin of their own, which grows with the longest.
    margin = min(0.04 + 0.033 * max(map(len, names), default=0), 0.6)
    across = x[0] - span * margin / (1 - margin), x[-1] + 0.03 * span
    panel.notes(starts, beta[0, labelled], names, across, (-reach, reach), right=False)
    ticks = np.arange(np.ceil(x[0]), x[-1] + 1e-9)
    if len(ticks) > 1:
        panel.ticks("x", ticks, [f"{each:g}" for each in ticks])
    panel.label("log10 spike variance", "effect per sd of the candidate")


def _scores(panel: Panel, selection: Selection, record: PathRecord) -> None:
    x, table = np.log10(record.spikes), selection.table
    values = table["ebic"].to_numpy()[record.models]
    panel.line(x, values, INK, 1.2)
    panel.points(x, values, INK)
    beside, searched = x[-1] + 0.12 * (np.ptp(x) or 1), table.drop(index=np.unique(record.models))
    panel.points(np.full(len(searched), beside), searched["ebic"], ORANGE, 30)
    best = table["best"].to_numpy()[record.models]
    places = x[best] if best.any() else [beside]
    panel.points(places, np.full(len(places), selection.criterion), BLUE, 60, alpha=1)
    panel.rule("y", selection.criterion, BLUE)
    panel.label("log10 spike variance", "eBIC")


def _steps(panel: Panel, selection: Selection) -> None:
    table, name = selection.table, selection.criterion_name
    for effects, color in ((False, GREY), (True, ORANGE)):
        rows = table[(table["source"] == "random effects") == effects]
        panel.points(rows["step"], rows[name], color)
    best = table[table["accepted"]].groupby("step")[name].min()
    panel.line(best.index, best, BLUE, 2)
    panel.points(table["step"][table["best"]], [selection.criterion], BLUE, 70, alpha=1)
    panel.label("step (orange: random effects tried; grey: covariates)", name)


def _groups(panel: Panel, selection: Selection) -> None:
    assert selection.groups is not None
    groups, empty = selection.groups, selection.table["ebic"].iloc[0]
    at, failed = np.arange(len(groups)), groups["ebic"].isna().to_numpy()
    panel.points(at[~failed], groups["ebic"][~failed], BLUE, 40)
    panel.points(at[failed], np.full(failed.sum(), empty), RED, 40)
    panel.rule("y", selection.criterion, ORANGE)
    every = slice(None, None, -(-len(groups) // 25))
    panel.ticks("x", at[every], list(groups.index[every]), rotation=90)
    panel.label("group (red: failed; dashed: all together)", "eBIC")


def _grid(selection: Selection) -> pd.DataFrame:
    """1 where a term or random effect is in, 0 where it is out, NaN where it was no candidate."""
    chosen = list(dict.fromkeys(term for terms in selection.selected.values() for term in terms))
    others = [
        term
        for terms in selection.candidates.values()
        if len(terms) <= _MOST_COLUMNS
        for term in terms
    ]
    terms = list(
        dict.fromkeys([*others, *chosen] if len({*others, *chosen}) <= _MOST_COLUMNS else chosen)
    )
    params = selection.best.individuals.index.get_level_values("param").unique()
    grid = pd.DataFrame(np.nan, params, ["(random effect)", *terms])
    grid.iloc[:, 0] = params.isin(selection.best.origin.random_effects) * 1.0
    for param, candidates in selection.candidates.items():
        own = [term for term in terms if term in candidates]
        grid.loc[param, own] = np.isin(own, selection.selected[param]) * 1.0
    return grid


def plot_compare(
    fits: Any,
    *,
    criterion: str | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Each model's criterion less the best, for the twenty best.

    Parameters
    ----------
    fits
        What `compare` takes or returns, or a `Selection` for its `contenders`.
    criterion
        As for `compare`.
    backend, figure_kwargs
        As in arviz-plots.
    """
    if isinstance(fits, Selection):
        table, default = fits.contenders, fits.criterion_name
        varied = table["random_effects"].nunique() > 1
        table = table.set_axis(
            table["covariates"] + (" | " + table["random_effects"] if varied else "")
        )
    else:
        table = fits if isinstance(fits, pd.DataFrame) else compare(fits, criterion=criterion)
        default = table.attrs.get("criterion", "bic_hybrid")
    if (criterion := criterion or default) not in table:
        raise ValueError(f"These models have no criterion {criterion!r}.")
    delta = (table[criterion] - table[criterion].min()).dropna().nsmallest(_MOST_MODELS)
    dataset = xr.Dataset(
        {"delta": ("model", delta.to_numpy())}, {"model": list(map(str, delta.index))}
    )
    width = 5 + min(110, delta.index.astype("str").str.len().max()) / 13
    canvas = Canvas(dataset, [""], 1, (width, 0.8 + 0.28 * len(delta)), backend, figure_kwargs)
    canvas.panels[0].bars(delta, list(delta.index), BLUE, 110)
    canvas.panels[0].label(f"{criterion} above the best", None)
    return canvas.collection
