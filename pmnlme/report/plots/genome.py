"""The evidence for the candidates, ranked or along the genome."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection
from scipy.special import betaincinv, chdtri

from pmnlme.report.loci import Positions, chromosome_ranks, places, scores
from pmnlme.report.plots.canvas import BLUE, GREY, INK, ORANGE, RED, Canvas, Panel
from pmnlme.report.results import takes_draws
from pmnlme.report.tables import POSTERIOR_KIND, inclusion_probabilities
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.selection.result import Selection
from pmnlme.selection.scores import ANY

_LEVEL = 0.05  # of the Bonferroni line
_DENSE = 20_000  # points, past which those that would hide one another are left out


@takes_draws
def plot_inclusion(
    *results: Any,
    positions: Positions | None = None,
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

    genome = _Genome(positions, names)
    panels = [(at, param) for param in params.unique() for at in range(len(series))]
    titles = [f"{titles[at]}: {param}" for at, param in panels]
    canvas = genome.canvas(dataset, titles, backend, figure_kwargs, "probability")
    for panel, (at, param) in zip(canvas.panels, panels, strict=True):
        values = np.where(params == param, table[at], np.nan)
        genome.draw(panel, values, values > 0.5, 1.35)
        panel.ticks("y", [0, 0.5, 1], ["0", "0.5", "1"])
    return canvas.collection


@takes_draws
def plot_manhattan(
    selection: Selection,
    positions: Positions | None = None,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The p-values of `scores` along the genome, with a panel for each parameter.

    Chosen markers are orange. The dashed line is Bonferroni's 5% for one panel.

    Parameters
    ----------
    selection
        A `Selection`.
    positions
        As for `plot_inclusion`. By default the candidates are in the order of the model.
    backend, figure_kwargs
        As in arviz-plots.
    """
    dataset, params, chosen = _p_values(selection)
    names = pd.Index(dataset["covariate"].to_numpy())
    if positions is None:
        order = pd.Index([], dtype="str").append(list(selection.candidates.values())).unique()
        positions = pd.Series(np.arange(len(order)), order)
    genome = _Genome(positions, names)
    canvas = genome.canvas(dataset, list(map(_title, params)), backend, figure_kwargs, "-log10 p")
    for panel, param in zip(canvas.panels, params, strict=True):
        own = dataset["param"].to_numpy() == param
        values, line = (
            np.where(own, _heights(dataset["p_value"]), np.nan),
            np.log10(own.sum() / _LEVEL),
        )
        genome.draw(
            panel,
            values,
            own & (chosen | (values > line)),
            1.3 * max(np.nanmax(values), line),
            chosen,
        )
        panel.rule("y", line, RED)
    return canvas.collection


def plot_qq(
    selection: Selection,
    *,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The p-values of `scores` against uniform ones, for the candidates that were not chosen.

    The title has the inflation: their median chi-square over what chance gives, which should be
    near 1. The band is the pointwise 95% one of independent tests, which linked markers stray from.

    Parameters
    ----------
    selection
        A `Selection`.
    backend, figure_kwargs
        As in arviz-plots.
    """
    dataset, params, chosen = _p_values(selection)
    found = [np.sort(dataset["p_value"][(dataset["param"] == x) & ~chosen]) for x in params]
    if not all(map(len, found)):
        raise ValueError("Every candidate of a parameter was chosen, so none is left to plot.")
    inflation = [chdtri(1, np.median(each)) / chdtri(1, 0.5) for each in found]
    dataset = dataset.assign(inflation=("panel", inflation))
    titles = [
        f"{_title(param)}: inflation {x:.2f}" for param, x in zip(params, inflation, strict=True)
    ]
    canvas = Canvas(dataset, titles, 3, (3.6, 3.3), backend, figure_kwargs)
    for panel, p_values in zip(canvas.panels, found, strict=True):
        count = len(p_values)
        rank = np.unique(np.geomspace(1, count, 1500).round().astype(int))
        expected = _heights((rank - 0.5) / count)
        low, high = (_heights(betaincinv(rank, count + 1 - rank, x)) for x in (0.975, 0.025))
        panel.band(expected, low, high, GREY, 0.5)
        panel.line(expected, expected, INK, 1)
        panel.points(expected, _heights(p_values[rank - 1]), BLUE, 14, alpha=0.9)
    canvas.label("expected -log10 p", "observed -log10 p")
    return canvas.collection


def _title(param: str) -> str:
    return "Any parameter" if param == ANY else param


def _heights(p_values: Any) -> Array:
    return -np.log10(np.clip(np.asarray(p_values), 1e-300, 1))


def _p_values(selection: Selection) -> tuple[xr.Dataset, list[str], Array]:
    """The scores, the parameters to show, and which candidates are chosen."""
    table = scores(selection)
    if len(params := list(table.index.get_level_values("param").unique())) == 2:
        table = table.drop(index=params.pop(), level="param")  # which repeats the only other
    if not params:
        raise ValueError("This selection searched no candidate.")
    pairs = [
        (x, term) for param, own in selection.selected.items() for term in own for x in (param, ANY)
    ]
    labels = {
        key: ("candidate", table.index.get_level_values(key).to_numpy(object))
        for key in table.index.names
    }
    dataset = xr.Dataset({"p_value": ("candidate", table["p_value"].to_numpy())}, labels)
    return dataset, params, table.index.isin(pairs)


class _Genome:
    """Some candidates' places, with the chromosomes end to end."""

    def __init__(self, positions: Positions, names: pd.Index) -> None:
        found, self._names = places(positions, names), names
        if (blank := found["position"].isna().to_numpy()).any():
            raise ValueError(f"positions has none for {listing(names[blank])}.")
        self._chromosome, self._labels = chromosome_ranks(found["chromosome"])
        position = found["position"].groupby(self._chromosome)
        low, high = position.min().to_numpy(), position.max().to_numpy()
        lengths = high - low + (0.005 * (high - low).sum() or 1)
        shifts = np.cumsum(lengths) - lengths - low + low[0]
        self._x = found["position"].to_numpy() + shifts[self._chromosome]
        self._middles = shifts + (low + high) / 2

    def canvas(
        self,
        dataset: xr.Dataset,
        titles: list[str],
        backend: str | None,
        figure_kwargs: Any,
        y: str,
    ) -> Canvas:
        """A panel for each title, one above the other."""
        dataset = dataset.assign(x=("candidate", self._x))
        canvas = Canvas(dataset, titles, 1, (10, 2.4), backend, figure_kwargs, sharex=True)
        canvas.label(
            "chromosome" if len(self._labels) > 1 else f"position {self._labels[0]}".strip(), y
        )
        return canvas

    def draw(
        self, panel: Panel, values: Array, named: Array, top: float, marked: Array | None = None
    ) -> None:
        """The values that are not NaN. Those that are `marked`, or else `named`, stand out."""
        x, marked = self._x, named if marked is None else named & marked
        rest = np.flatnonzero(np.isfinite(values) & ~marked)
        if len(rest) > _DENSE:
            cells = np.round(x[rest] / x.max() * 1000) * 1000 + np.round(values[rest] / top * 200)
            rest = rest[np.unique(cells, return_index=True)[1]]
        for parity, color in enumerate((BLUE, GREY)):
            own = rest[self._chromosome[rest] % 2 == parity]
            panel.points(x[own], values[own], color, 10, alpha=0.8)
        panel.points(x[marked], values[marked], ORANGE, 40, alpha=1)
        at = np.flatnonzero(named)[np.lexsort((-values[named], ~marked[named]))]
        margin = 0.02 * (np.ptp(x) or 1)
        limits = (x.min() - margin, x.max() + margin), (-0.03 * top, top)
        panel.notes(x[at], values[at], list(self._names[at]), *limits)
        if len(self._labels) > 1:
            # A short contig next to another goes without its name.
            room = np.diff(self._middles, prepend=-np.inf) > margin
            turned = 90 * (self._labels.str.len().max() > 3)
            panel.ticks("x", self._middles[room], list(self._labels[room]), rotation=turned)
