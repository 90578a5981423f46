"""The data, and the fitted curves on them."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from arviz_plots import PlotCollection

from pmnlme.data.columns import to_labels
from pmnlme.data.table import Data
from pmnlme.likelihood.labelled import observations
from pmnlme.model.model import Model
from pmnlme.report.checks import curves, spaced
from pmnlme.report.plots.canvas import BLUE, INK, ORANGE, RED, Canvas
from pmnlme.report.results import origin, takes_draws
from pmnlme.report.vpc import strata
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


@takes_draws
def plot_data(
    data: Any,
    *,
    by: str | None = None,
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
        A column to split the subjects by: its levels, or its thirds.
    log
        Whether the response is on a log scale.
    backend, figure_kwargs
        As in arviz-plots.
    """
    if not isinstance(data, Data):
        data = (data if isinstance(data, Model) else origin(data)).data
    names, stratum = strata(data, by)
    dataset = observations(data).assign(
        stratum=("obs", np.array(names)[stratum[data.rows.subject]])
    )
    canvas = Canvas(
        dataset, names, 3, (4, 3.2) if by else (6.5, 4), backend, figure_kwargs, sharey=True
    )
    for code, panel in enumerate(canvas.panels):
        rows = data.rows.pick(np.flatnonzero(stratum[data.rows.subject] == code))
        fade = float(np.clip(4 / np.sqrt((stratum == code).sum()), 0.08, 0.8))
        # Overlaps only darken between separate lines, so subjects are dealt into a few.
        for hand in range(12):
            own = rows.subject % 12 == hand
            panel.line(rows.time[own], rows.response[own], BLUE, 0.8, rows.period[own], alpha=fade)
        panel.observations(rows.time, rows.response, rows.censored, BLUE)
        if log:
            panel.log_y()
    canvas.label(data.names["time"], data.names["response"])
    return canvas.collection


@takes_draws
def plot_fit(
    result: Any,
    *,
    subjects: Sequence[Any] | None = None,
    log: bool = False,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The individual and population curves on each subject's data.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    subjects
        The labels to show; by default twelve, evenly spaced.
    log, backend, figure_kwargs
        As for `plot_data`.
    """
    data = origin(result).data
    shown = chosen_subjects(data, subjects, 12)
    found = curves(result, shown)
    found = found.isel(point=np.isin(found["subject"], shown))
    canvas = Canvas(
        found, list(data.subjects[shown]), 4, (2.5, 2), backend, figure_kwargs, sharey=True
    )
    for subject, panel in zip(shown, canvas.panels, strict=True):
        own, rows = (
            found.isel(point=found["subject"].to_numpy() == subject),
            data.rows.take(np.array([subject])),
        )
        for name, color in (("population", ORANGE), ("individual", BLUE)):
            values = own[name].where(own[name] > 0) if log else own[name]
            panel.line(own["time"], values, color, breaks=own["period"].to_numpy())
        panel.observations(rows.time, rows.response, rows.censored)
        if log:
            panel.log_y()
    canvas.label(str(data.names["time"]), str(data.names["response"]))
    censored = {"censored": RED} if data.rows.censored.any() else {}
    canvas.legend({"individual": BLUE, "population": ORANGE, "observed": INK} | censored)
    return canvas.collection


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
