"""The visual predictive check."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from arviz_plots import PlotCollection

from pmnlme.report.plots.canvas import BLUE, GREY, INK, ORANGE, RED, Canvas, Panel
from pmnlme.report.results import origin, takes_draws
from pmnlme.report.strata import Wanted, chosen_outputs
from pmnlme.report.vpc import STATISTICS, SURVIVAL, vpc


@takes_draws
def plot_vpc(
    result: Any,
    *,
    prediction_corrected: bool = False,
    output: Wanted = None,
    stratify: str | None = None,
    bins: int | Sequence[float] | None = None,
    since_dose: bool = False,
    log: bool = False,
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """A visual predictive check: the data's 5th, 50th and 95th percentiles against the model's.

    Bands hold 95% of the simulations, and a percentile outside its band is marked red. With
    censoring, further panels do the same for the share that is censored. Categories are checked by
    their shares, and an `Event` by the Kaplan-Meier curve of the first event.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    prediction_corrected
        Take out the differences that doses and covariates make within a bin.
    stratify
        A column to split the rows by: its levels, or its thirds. It may change within a subject,
        as the dose does in a crossover; AMT is the latest dose.
    bins
        A number of equally full bins, or their edges.
    since_dose
        Use the time since the latest dose.
    output, log, backend, figure_kwargs
        As for `plot_data`.
    """
    found = vpc(result, prediction_corrected, stratify, bins, since_dose, output)
    data, panels, legend = origin(result).data, [], dict[str, str]()
    for number, name in chosen_outputs(data, output).items():
        own = found.isel(bin=found["output"] == name, obs=found["row_output"] == name)
        own = own.dropna("statistic", how="all", subset=["observed"])
        kinds = own["statistic"].to_numpy().tolist()
        if SURVIVAL in kinds:
            views = [(f"{name}: share with no event", {SURVIVAL: ORANGE})]
        elif "50%" in kinds:
            label = f"{name}{', prediction-corrected' * prediction_corrected}"
            views = [(label, dict(zip(STATISTICS, (BLUE, ORANGE, BLUE), strict=False)))]
            legend |= {"simulated median": ORANGE, "simulated 5%, 95%": BLUE}
            if data.rows.censored[data.rows.output == number].any():
                views.append(("share censored", {"censored": BLUE}))
        else:
            views = [(f"{name}: {kind}", {kind: BLUE}) for kind in kinds]
        for label, colors in views:
            for stratum in dict.fromkeys(own["stratum"].to_numpy()):
                at = {"bin": own["stratum"] == stratum, "obs": own["row_stratum"] == stratum}
                panels.append((stratum, label, colors, own.isel(at)))
    count = len(np.unique(found["stratum"]))
    columns = count if count < len(panels) and (count > 1 or len(panels) == 2) else 3
    size = (6.5, 3.6) if min(columns, len(panels)) == 1 else (4, 3)
    canvas = Canvas(found, [each[0] for each in panels], columns, size, backend, figure_kwargs)
    for panel, (_, label, colors, own) in zip(canvas.panels, panels, strict=True):
        if "50%" in colors and not prediction_corrected:
            panel.points(own["row_x"], own["row_y"], GREY, 8)
        for statistic, color in colors.items():
            _draw(panel, own.sel(statistic=statistic), color)
        shifted = since_dose and SURVIVAL not in colors
        panel.label("time since dose" if shifted else str(data.names["time"]), label)
        if log and "50%" in colors:
            panel.log_y()
    band = {"simulated": next(iter(panels[0][2].values()))}
    canvas.legend({"observed": INK, **(legend or band), "outside its band": RED})
    return canvas.collection


def _draw(panel: Panel, one: Any, color: str) -> None:
    panel.band(one["x"], one["lower"], one["upper"], color, 0.3)
    panel.line(one["x"], one["observed"], INK, 1.8 if color == ORANGE else 1)
    size = 40 if len(one["x"]) < 40 else 12
    panel.points(one["x"][one["outside"]], one["observed"][one["outside"]], RED, size, alpha=1)
