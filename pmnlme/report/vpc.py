"""The numbers of a visual predictive check."""

from typing import Any

import numpy as np
import xarray as xr

from pmnlme.model.event_times import kaplan_meier
from pmnlme.report.bins import bin_numbers
from pmnlme.report.checks import categories_of, checks, hazards_of
from pmnlme.report.results import origin
from pmnlme.report.strata import Wanted, chosen_outputs, strata
from pmnlme.runtime.arrays import Array

STATISTICS = ("5%", "50%", "95%", "censored")
SURVIVAL = "no event"
_TIMES = 80  # on a Kaplan-Meier curve

type Bin = tuple[
    float, int, dict[str, Array]
]  # x, rows, and statistics of the data and simulations


def vpc(
    result: Any,
    prediction_corrected: bool,
    stratify: str | None,
    bins: Any,
    since_dose: bool,
    output: Wanted = None,
) -> xr.Dataset:
    """Statistics of each bin of each output, with their 95% range under the model.

    They are percentiles and the censored share, or each category's share, or the share of subjects
    with no event yet. Simulations are censored like the data before percentiles are taken.
    Prediction correction scales both by the bin's median population prediction over the row's
    (Bergstrand et al. 2011).
    """
    found, data = checks(result), origin(result).data
    if (
        bins is not None
        and not np.ndim(bins)
        and not (isinstance(bins, int | np.integer) and bins > 0)
    ):
        raise ValueError(f"bins must be a positive whole number or a list of edges, not {bins!r}.")
    x, rows = found["since_dose" if since_dose else "time"].to_numpy(), data.rows
    if np.isnan(x).all():
        raise ValueError("since_dose needs data with doses.")
    values, flags = rows.censor(found["simulated"].to_numpy())
    values, flags = np.vstack([rows.response, values]), np.vstack([rows.censored, flags]) != 0
    (names, stratum), typical = strata(data, stratify), found["population"].to_numpy()
    outputs, places, statistics = chosen_outputs(data, output), [], []

    def binned(at: Array, categories: Array) -> Bin:
        own = {f"share of {each:g}": (values[:, at] == each).mean(axis=1) for each in categories}
        if not own:
            scale = np.ones(len(at))
            if prediction_corrected:
                np.divide(np.median(typical[at]), typical[at], out=scale, where=typical[at] != 0)
            percentiles = np.quantile(values[:, at] * scale, [0.05, 0.5, 0.95], axis=1)
            own = dict(zip(STATISTICS, [*percentiles, flags[:, at].mean(axis=1)], strict=True))
        return np.median(x[at]), len(at), own

    for number, label in outputs.items():
        measured, categories = rows.output == number, categories_of(found, number)
        hazard = number in hazards_of(found)
        if prediction_corrected and (hazard or len(categories)):
            raise ValueError(
                f"Prediction correction is for continuous outputs, which {label} is not. Choose "
                "others with output=, or use stratify=."
            )
        if prediction_corrected and typical[measured].min() < 0 < typical[measured].max():
            raise ValueError("Prediction correction needs population predictions of one sign.")
        for code, name in enumerate(names):
            at = np.flatnonzero(measured & (stratum == code) & (hazard | ~np.isnan(x)))
            if hazard:
                own = _survival(found, rows.subject, np.flatnonzero(measured), at)
            else:
                bin_of = bin_numbers(x[at], bins) if len(at) else at
                own = [binned(at[bin_of == each], categories) for each in np.unique(bin_of)]
            places += [(label, name, *each[:2]) for each in own]
            statistics += [each[2] for each in own]
    return _dataset(places, statistics).assign(
        row_x=("obs", x),
        row_y=("obs", rows.response),
        row_stratum=("obs", np.array(names)[stratum]),
        row_output=("obs", np.array([outputs.get(each, "") for each in rows.output])),
    )


def _survival(found: xr.Dataset, subject: Array, rows: Array, chosen: Array) -> list[Bin]:
    """Kaplan-Meier curves of the first event, for the subjects whose last row is `chosen`."""
    last = np.intersect1d(rows[np.diff(subject[rows], append=-1) != 0], chosen)
    if not len(last):
        return []
    time, first = found["time"].to_numpy(), np.full(subject[-1] + 1, np.inf)
    events = rows[found["y"].to_numpy()[rows] == 1]
    np.minimum.at(first, subject[events], time[events])
    first, own = first[subject[last]], found.sel(follow_up=last)
    times = np.vstack([np.minimum(first, time[last]), own["first_time"]])
    happened = np.vstack([np.isfinite(first), own["first_event"]]) > 0
    grid = np.linspace(0, times[0].max(), _TIMES)
    curves = np.array([kaplan_meier(*each, grid) for each in zip(times, happened, strict=True)])
    return [
        (x, int((times[0] >= x).sum()), {SURVIVAL: each})
        for x, each in zip(grid, curves.T, strict=True)
    ]


def _dataset(places: list[Any], statistics: list[dict[str, Array]]) -> xr.Dataset:
    """By bin and statistic; one that the bin's output lacks is NaN."""
    names = list(dict.fromkeys(name for each in statistics for name in each))
    table = np.full((4, len(places), len(names)), np.nan)
    for at, own in enumerate(statistics):
        for name, values in own.items():
            band = np.quantile(values[1:], [0.025, 0.5, 0.975], method="weibull")
            table[:, at, names.index(name)] = values[0], *band
    variables = dict(zip(("observed", "lower", "median", "upper"), table, strict=True))
    (observed, lower, _, upper), slack = table, 1e-6 * np.abs(table[3])
    variables["outside"] = (observed < lower - slack) | (observed > upper + slack)
    keys = ("output", "stratum", "x", "count")
    labels = {key: ("bin", list(x)) for key, x in zip(keys, zip(*places, strict=True), strict=True)}
    return xr.Dataset(
        {key: (("bin", "statistic"), value) for key, value in variables.items()},
        labels | {"statistic": names},
    )
