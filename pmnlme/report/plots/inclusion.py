"""Inclusion probabilities, ranked or along the genome."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection

from pmnlme.data.columns import column_of, to_labels, to_numbers
from pmnlme.data.genotypes import Genotypes
from pmnlme.report.plots.canvas import BLUE, GREY, ORANGE, Canvas
from pmnlme.report.tables import POSTERIOR_KIND, inclusion_probabilities
from pmnlme.runtime.messages import listing


def plot_inclusion(
    *results: Any,
    positions: Genotypes | pd.DataFrame | pd.Series | None = None,
    top: int = 20,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Inclusion probabilities, with a panel for each result.

    Parameters
    ----------
    *results
        Results of `select`, `scan` or `sample`; give two to see the MAP beside the posterior.
    positions
        Draw along the genome: `Genotypes`, a table with columns position and chromosome that is
        indexed by marker or has a marker column, or a Series of positions.
    top
        Without positions, how many candidates to rank.
    backend, figure_kwargs
        As in arviz-plots.
    """
    if not results:
        raise ValueError("plot_inclusion needs at least one result.")
    series = [inclusion_probabilities(each) for each in results]
    titles = [
        "Posterior" if each.name == POSTERIOR_KIND else "Conditional on the MAP" for each in series
    ]
    table = pd.concat(series, axis=1, keys=range(len(series)))
    if positions is None:
        table = table.loc[table.mean(axis=1).nlargest(top).index]
    params, names = (table.index.get_level_values(level) for level in (0, 1))
    labels = {
        "result": titles,
        "param": ("candidate", params.to_numpy(object)),
        "covariate": ("candidate", names.to_numpy(object)),
    }
    dataset = xr.Dataset({"probability": (("candidate", "result"), table.to_numpy())}, labels)
    if positions is None:
        canvas = Canvas(
            dataset, titles, len(series), (5.2, 0.9 + 0.24 * len(table)), backend, figure_kwargs
        )
        for panel, (at, values) in zip(canvas.panels, table.items(), strict=True):
            panel.bars(
                values, list(names + " on " + params if params.nunique() > 1 else names), f"C{at}"
            )
            panel.limits("x", -0.03, 1.03)
            panel.label("probability", None)
        return canvas.collection

    x, chromosome, middles = _genome(positions, names)
    panels = [(at, param) for param in params.unique() for at in range(len(series))]
    titles = [f"{titles[at]}: {param}" for at, param in panels]
    canvas = Canvas(
        dataset.assign(x=("candidate", x)),
        titles,
        1,
        (10, 2.4),
        backend,
        figure_kwargs,
        sharex=True,
    )
    for panel, (at, param) in zip(canvas.panels, panels, strict=True):
        values = np.where(params == param, table[at], np.nan)
        for parity, color in enumerate((BLUE, GREY if len(middles) > 1 else BLUE)):
            own = (chromosome % 2 == parity) & (values <= 0.5)
            panel.points(x[own], values[own], color, 10, alpha=0.8)
        high = np.flatnonzero(values > 0.5)
        panel.points(x[high], values[high], ORANGE, 40, alpha=1)
        for rank, index in enumerate(high[np.argsort(x[high])][:12]):
            side = "right" if x[index] > 0.75 * x.max() else "left"
            panel.note(x[index], values[index] + 0.02 + 0.09 * (rank % 3), names[index], side)
        panel.limits("y", -0.04, 1.33)
        panel.ticks("y", [0, 0.5, 1], ["0", "0.5", "1"])
        if len(middles) > 1:
            panel.ticks(
                "x", middles, list(middles.index), rotation=90 * (middles.index.str.len().max() > 3)
            )
    canvas.label(
        "chromosome" if len(middles) > 1 else f"position {middles.index[0]}".strip(), "probability"
    )
    return canvas.collection


def _genome(positions: Any, names: pd.Index) -> tuple[np.ndarray, np.ndarray, pd.Series]:
    """With the chromosomes end to end: each candidate's place and chromosome, and their middles."""
    places = positions.markers if isinstance(positions, Genotypes) else positions
    places = places.to_frame("position") if isinstance(places, pd.Series) else places
    places = places.set_index("marker") if "marker" in places else places
    places = places.set_axis(places.index.astype("str"))
    if places.index.has_duplicates:
        raise ValueError(
            f"positions lists {listing(places.index[places.index.duplicated()])} more than once."
        )
    places = places.reindex(names)
    position = to_numbers(column_of(places, "position"))
    if np.isnan(position).any():
        raise ValueError(f"positions has none for {listing(names[np.isnan(position)])}.")
    labels = (
        to_labels(places["chromosome"]).fillna("")
        if "chromosome" in places
        else pd.Series([""] * len(names))
    )
    order = pd.Index(labels.unique()).sort_values(
        key=lambda each: each.str.replace(r"\d+", lambda m: m[0].zfill(6), regex=True)
    )
    chromosome = order.get_indexer(pd.Index(labels))
    lengths = pd.Series(position).groupby(chromosome).max().to_numpy() * 1.02
    starts = np.cumsum(lengths) - lengths
    return position + starts[chromosome], chromosome, pd.Series(starts + lengths / 2, order)
