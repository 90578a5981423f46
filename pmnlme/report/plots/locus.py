"""What one marker does to the curve."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection

from pmnlme.data.alleles import read_alleles
from pmnlme.data.design import Design
from pmnlme.model.estimates import Estimates
from pmnlme.report.bins import bin_numbers
from pmnlme.report.checks import shown_curves, spaced
from pmnlme.report.plots.canvas import BLUE, Canvas
from pmnlme.report.results import estimate, takes_draws
from pmnlme.report.strata import chosen_outputs
from pmnlme.report.targets import Targets
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import running

_TIMES, _SUBJECTS, _DRAWS = 60, 60, 300


@takes_draws
def plot_locus(
    result: Any,
    marker: str,
    *,
    output: str | None = None,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """The fitted curves by genotype at a marker, and the effect of one copy over time.

    On the left, a line is the mean of the fitted curves of the subjects with one genotype, and the
    points are their mean responses. Whatever else sets those subjects apart shows there too. On the
    right is the marker's own effect, with a 95% band: the mean change in a subject's curve for one
    more copy, with all else held.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    marker
        A numeric covariate or term that has an effect in the result, on any of the parameters.
    output
        With several outputs, the one to show; by default the first that the marker moves.
    backend, figure_kwargs
        As in arviz-plots.
    """
    with running():
        found = estimate(result)
        data, known = found.model.data, found.point.effects.get_level_values(1).unique()
        if marker not in (known := known[~known.str.contains(r" vs .*\]$")]):
            raise ValueError(
                f"marker must be a numeric term that has an effect in this result, not "
                f"{marker!r}. The effects are those of {listing(known) or 'nothing'}."
            )
        values = Design.build(data.covariates, [marker]).values[:, 0].astype(float)
        model, outputs = found.model, chosen_outputs(data, output)
        moved = model.graphs.acts @ (
            _slopes(found.point, marker)[0, : len(model.template.params)] != 0
        )
        acted = [x.number for x, acts in zip(model.observation.parts, moved, strict=True) if acts]
        number = next((each for each in acted if each in outputs), next(iter(outputs)))
        measured = data.rows.pick(np.flatnonzero(data.rows.output == number))
        times = np.linspace(measured.time.min(), measured.time.max(), _TIMES)
        targets = Targets.read(found.point, None, times, outputs[number])
        rows = targets.rows.pick(targets.order)
        own = shown_curves(model, rows, found.both[1:]).reshape(data.n_subjects, _TIMES)

        some, counts = spaced(data.n_subjects, _SUBJECTS), np.isin(values, (0, 1, 2))
        theirs, (low, high) = rows.take(some), (values.min(), values.max())

        def effect(estimates: Estimates, phi: Array) -> Array:
            """From the least to the most copies, for each copy: (time, set)."""
            slope = _slopes(estimates, marker)[:, None]
            ends = (phi[:, some] + (x - values[some])[:, None] * slope for x in (low, high))
            least, most = (
                shown_curves(model, theirs, each).T.reshape(len(some), _TIMES, -1) for each in ends
            )
            return np.nanmean(most - least, axis=0) / (high - low)

        drawn, eta = found.draws(_DRAWS, np.random.default_rng(0))
        band = np.quantile(effect(drawn, drawn.given_groups() + eta), [0.025, 0.975], axis=1)
        centre = effect(found.point, found.both[1:])[:, 0]
    classes = _classes(values, counts, read_alleles(data.covariates.alleles), marker)
    curves = pd.DataFrame(own).groupby(classes, observed=True).mean()
    columns = {"effect": centre, "lower": band[0], "upper": band[1]}
    dataset = xr.Dataset(
        {name: ("time", each) for name, each in columns.items()}
        | {"curve": (("genotype", "time"), curves.to_numpy())},
        {"time": times, "genotype": list(curves.index)},
    )
    titles = [f"Curves by {marker}", f"Effect of one {'copy' if counts.mean() > 0.5 else 'unit'}"]
    canvas = Canvas(dataset, titles, 2, (4.8, 3.6), backend, figure_kwargs)
    (left, right), legend = canvas.panels, {}
    seen = pd.DataFrame({"time": measured.time, "y": measured.response})
    for at, (name, line) in enumerate(curves.iterrows()):
        members = np.asarray(classes == name)
        legend[f"{name} ({members.sum()})"] = color = f"C{at}"
        among = members[measured.subject] & (number not in model.observation.integration.outputs)
        means = seen[among].groupby(bin_numbers(measured.time, None)[among]).mean()
        left.line(times, line, color, 2)
        left.points(means["time"], means["y"], color, 22)
    right.band(times, band[0], band[1], BLUE)
    right.line(times, centre, BLUE, 2)
    right.rule("y", 0)
    time, response = str(data.names["time"]), outputs[number]
    left.label(time, response)
    right.label(time, f"change in {response}")
    canvas.legend(legend)
    return canvas.collection


def _slopes(estimates: Estimates, marker: str) -> Array:
    """The marker's effects (set, param)."""
    params, labels = (estimates.effects.get_level_values(level) for level in (0, 1))
    acts = params.to_numpy()[:, None] == np.array(list(estimates.model.params))
    return estimates.beta @ (acts * (labels == marker)[:, None]).astype(float)


def _classes(values: Array, counts: Array, alleles: pd.DataFrame, marker: str) -> pd.Categorical:
    """Each subject's genotype, missing where it was imputed; or the thirds of another covariate."""
    if counts.mean() <= 0.5:
        return pd.qcut(values, 3, duplicates="drop", precision=2).rename_categories(str)
    names = ["0", "1", "2"]
    if marker in alleles.index:
        counted, other = alleles.loc[marker]
        names = [f"{other}/{other}", f"{other}/{counted}", f"{counted}/{counted}"]
    return pd.Categorical.from_codes(np.where(counts, values, -1).astype(int), names)
