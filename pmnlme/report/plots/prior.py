"""The curves that the priors allow."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr
from arviz_plots import PlotCollection

from pmnlme.bayes.edited import adopt
from pmnlme.bayes.posterior import origin_of, population_of, subject_draws
from pmnlme.bayes.verbs import specification_of, to_pymc
from pmnlme.model.model import Model, attached
from pmnlme.report.checks import on_grid, shown_curves
from pmnlme.report.plots.canvas import BLUE, GREY, INK
from pmnlme.report.plots.profiles import by_output, chosen_subjects
from pmnlme.report.strata import Wanted, chosen_outputs
from pmnlme.runtime.running import Seed, running

_LINES = 30


def plot_prior(
    model: Any,
    *,
    subjects: Sequence[Any] | None = None,
    output: Wanted = None,
    draws: int = 200,
    log: bool = False,
    random_seed: Seed = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """Prior predictive curves on some subjects' data, with their middle 50% and 90%.

    The curves have random effects and no residual error. The axis follows the data, so a band
    that fills its panel shows a prior far wider than the data. Potentials have no effect here.

    Parameters
    ----------
    model
        A `Model`, or a model from `to_pymc` with any edits.
    subjects
        The labels to show; by default six, evenly spaced.
    draws
        The number of draws from the prior. Thirty of them are drawn as lines.
    random_seed
        As for `fit`.
    output, log, backend, figure_kwargs
        As for `plot_data`.
    """
    import pymc as pm

    if not isinstance(draws, int | np.integer) or draws < 2:
        raise ValueError(f"draws must be a whole number, at least 2; not {draws!r}.")
    generated = to_pymc(model) if isinstance(model, Model) else model
    data, seed = (
        specification_of(generated).model.data,
        np.random.default_rng(random_seed).integers(2**31),
    )
    outputs = chosen_outputs(data, output)
    shown = chosen_subjects(data, subjects, 6 if len(outputs) == 1 else 3)
    with running():
        names = [each.name for each in generated.unobserved_RVs]
        drawn = pm.sample_prior_predictive(
            draws,
            generated,
            var_names=names,
            random_seed=seed,
            compile_kwargs={"mode": "FAST_COMPILE"},
        )
        drawn["posterior"] = drawn["prior"].to_dataset()
        fitted = attached(origin_of(drawn := adopt(drawn)))
        phi = np.vstack([each for *_, each in subject_draws(drawn, population_of(drawn, fitted))])
        points = on_grid(fitted, fitted.rows.pick(fitted.rows.rows_of(np.sort(shown))), shown)
        values = shown_curves(fitted, points, phi).T
    where = {
        "subject": ("point", data.subjects.to_numpy(object)[points.subject]),
        "time": ("point", points.time),
    }
    if points.outputs:
        where["output"] = "point", np.array(points.outputs, dtype=object)[points.output]
    dataset = xr.Dataset({"curve": (("point", "draw"), values)}, where)
    titles = list(data.subjects[shown])
    canvas, panels = by_output(dataset, data, outputs, titles, 3, (3, 2.3), backend, figure_kwargs)
    for number, place, panel in panels:
        subject = shown[place]
        for period in np.unique(points.period[points.subject == subject]):
            at = (points.period == period) & (points.output == number)
            limits = np.nanquantile(values[at], [0.05, 0.95, 0.25, 0.75], axis=1, method="nearest")
            panel.band(points.time[at], limits[0], limits[1], BLUE, 0.15)
            panel.band(points.time[at], limits[2], limits[3], BLUE, 0.3)
            lines = values[at, :_LINES].T
            breaks = np.repeat(np.arange(len(lines)), at.sum())
            panel.line(np.tile(points.time[at], len(lines)), lines.ravel(), GREY, 0.5, breaks)
        own, hazard = data.rows.output == number, number in fitted.observation.integration.outputs
        panel.responses(
            data.rows.pick(np.flatnonzero(own & (data.rows.subject == subject))), hazard
        )
        if log or hazard:
            panel.log_y()
        if hazard:
            continue
        seen = data.rows.response[own & ((data.rows.response > 0) | (not log))]
        margin = np.ptp(seen) or 1.0
        low = (
            seen.min() / 100
            if log
            else max(seen.min() - margin, min(np.nanmin(values), seen.min()) - margin / 20)
        )
        panel.limits("y", low, seen.max() * 100 if log else seen.max() + margin)
    canvas.legend({"50% and 90%": BLUE, "prior draws": GREY, "observed": INK})
    return canvas.collection
