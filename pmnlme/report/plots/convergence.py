"""The iterates of a fit, or the chains of a posterior."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pmnlme.report.plots.canvas import ORANGE, Canvas
from pmnlme.report.results import is_posterior, origin, takes_draws
from pmnlme.report.tables import population_draws
from pmnlme.selection.result import Selection

_MOST_TRACES = 16


@takes_draws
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
