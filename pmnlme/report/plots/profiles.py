"""The data, and the fitted curves on them."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pmnlme.data.columns import to_labels
from pmnlme.data.table import Data
from pmnlme.likelihood.labelled import observations
from pmnlme.model.model import Model
from pmnlme.report.checks import curves, hazards_of, spaced
from pmnlme.report.plots.canvas import BLUE, INK, ORANGE, RED, Canvas, Panel
from pmnlme.report.results import origin, takes_draws
from pmnlme.report.strata import Wanted, chosen_outputs, strata
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


@takes_draws
def plot_data(
    data: Any,
    *,
    by: str | None = None,
    output: Wanted = None,
    log: bool = False,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Each subject's profile; censored values are red, at their limit.

    Parameters
    ----------
    data
        A `Data`, a `Model` or a result.
    by
        A column to split the rows by: its levels, or its thirds.
    output
        With several outputs, the one or more to show; by default all.
    log
        Whether the response is on a log scale.
    backend, figure_kwargs
        As in arviz-plots.
    """
    if not isinstance(data, Data):
        data = (data if isinstance(data, Model) else origin(data)).data
    (names, stratum), outputs = strata(data, by), chosen_outputs(data, output)
    dataset = observations(data).assign(stratum=("obs", np.array(names)[stratum]))
    size = (4, 3.2) if len(names) * len(outputs) > 1 else (6.5, 4)
    canvas, panels = by_output(dataset, data, outputs, names, 3, size, backend, figure_kwargs)
    for number, code, panel in panels:
        rows = data.rows.pick(np.flatnonzero((stratum == code) & (data.rows.output == number)))
        fade = float(np.clip(4 / np.sqrt(len(np.unique(rows.subject)) or 1), 0.08, 0.8))
        # Overlaps only darken between separate lines, so subjects are dealt into a few.
        for hand in range(12):
            own = rows.subject % 12 == hand
            panel.line(rows.time[own], rows.response[own], BLUE, 0.8, rows.period[own], alpha=fade)
        panel.observations(rows.time, rows.response, rows.censored, BLUE)
        if log:
            panel.log_y()
    return canvas.collection


@takes_draws
def plot_fit(
    result: Any,
    *,
    subjects: Sequence[Any] | None = None,
    output: Wanted = None,
    log: bool = False,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The individual and population curves on each subject's data.

    `Ordinal` shows the mean category, and `Event` the hazard with a rule at each event.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    subjects
        The labels to show; by default twelve, evenly spaced, or four with several outputs.
    output, log, backend, figure_kwargs
        As for `plot_data`.
    """
    data = origin(result).data
    outputs = chosen_outputs(data, output)
    shown = chosen_subjects(data, subjects, 12 if len(outputs) == 1 else 4)
    found = curves(result, shown)
    found = found.isel(point=np.isin(found["subject"], shown))
    titles = list(data.subjects[shown])
    canvas, panels = by_output(found, data, outputs, titles, 4, (2.5, 2), backend, figure_kwargs)
    for number, at, panel in panels:
        own = found.isel(point=(found["subject"] == shown[at]) & (found.get("output", 0) == number))
        for name, color in (("population", ORANGE), ("individual", BLUE)):
            values = own[name].where(np.isfinite(own[name]) & ((own[name] > 0) | (not log)))
            panel.line(own["time"], values, color, breaks=own["period"].to_numpy())
        seen = (data.rows.subject == shown[at]) & (data.rows.output == number)
        panel.responses(data.rows.pick(np.flatnonzero(seen)), number in hazards_of(found))
        if log:
            panel.log_y()
    censored = {"censored": RED} if data.rows.censored.any() else {}
    canvas.legend({"individual": BLUE, "population": ORANGE, "observed": INK} | censored)
    return canvas.collection


def by_output(
    dataset: Any,
    data: Data,
    outputs: Mapping[int, str],
    titles: Sequence[str],
    columns: int,
    *style: Any,
) -> tuple[Canvas, list[tuple[int, int, Panel]]]:
    """A panel for each output and title, with the output's number and the title's place."""
    several, places = len(outputs) > 1, list(product(outputs, range(len(titles))))
    columns = min(columns, len(titles)) if len(titles) > 1 else columns
    canvas = Canvas(dataset, [titles[at] for _, at in places], columns, *style, sharey=not several)
    canvas.label(str(data.names["time"]), next(iter(outputs.values())))
    for (number, _), panel in zip(places, canvas.panels if several else (), strict=False):
        panel.label(None, outputs[number])
    return canvas, [(*place, panel) for place, panel in zip(places, canvas.panels, strict=True)]


def chosen_subjects(data: Data, subjects: Sequence[Any] | None, count: int) -> Array:
    """The numbers of the subjects with these labels, or of `count` evenly spaced ones."""
    if subjects is None:
        return spaced(data.n_subjects, count)
    labels = to_labels(pd.Index(np.atleast_1d(np.array(subjects, dtype=object)))).drop_duplicates()
    shown = data.subjects.get_indexer(pd.Index(labels))
    if (shown < 0).any() or not len(shown):
        raise ValueError(
            f"There are no subjects {listing(labels[shown < 0])}; there are "
            f"{listing(data.subjects)}."
        )
    return shown
