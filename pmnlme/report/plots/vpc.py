"""The visual predictive check."""

from collections.abc import Mapping, Sequence
from typing import Any

from arviz_plots import PlotCollection

from pmnlme.report.plots.canvas import BLUE, GREY, INK, ORANGE, RED, Canvas
from pmnlme.report.results import origin, takes_draws
from pmnlme.report.vpc import STATISTICS, vpc


@takes_draws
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
