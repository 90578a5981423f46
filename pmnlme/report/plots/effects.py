"""A forest plot of the covariates' effects."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from arviz_plots import PlotCollection

from pmnlme.data.columns import is_factor, sort_labels, to_labels
from pmnlme.data.events import EVENT_COLUMNS
from pmnlme.report.plots.canvas import BLUE, Canvas
from pmnlme.report.results import Inference, estimate, takes_draws
from pmnlme.report.targets import Targets
from pmnlme.report.window import METRICS, Window, read_window
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import running

_DRAWS = 1000
_LIKELY = 0.1  # the share of a posterior's draws in which a candidate must be in to be shown


@takes_draws
def plot_effects(
    result: Any,
    regimen: pd.DataFrame | None = None,
    *,
    window: tuple[float, float] | None = None,
    output: str | None = None,
    metrics: Sequence[str] = ("auc", "peak", "trough"),
    backend: str | None = None,
    figure_kwargs: Mapping[str, Any] | None = None,
) -> PlotCollection:
    """What each covariate does to the parameters, or to exposure, with 95% intervals.

    The reference subject has each covariate's median or commonest value. One covariate at a time
    moves to its 5th and 95th percentiles, or to its other levels. The plot shows ratios to the
    reference, or differences for a parameter with no transform and for what is not positive.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    regimen
        One subject's records, as for `predict`, with its doses.
    window, output, metrics
        With a window, the plot is of these metrics of `exposure` under the regimen.
    backend, figure_kwargs
        As in arviz-plots.
    """
    if window is None and (regimen is not None or output is not None):
        raise ValueError("A regimen and an output are for exposure, which needs a window too.")
    if not len(metrics := list(np.atleast_1d(metrics))) or set(metrics) - set(METRICS):
        raise ValueError(f"metrics must be among {listing(METRICS)}.")
    with running():
        found = estimate(result)
        model, drawn = found.model, found.draws(_DRAWS, np.random.default_rng(0))[0]
        cases, labels = _cases(found, (drawn.beta != 0).mean(axis=0) >= _LIKELY)
        table = _with_regimen(cases, regimen, found, dosed=window is not None)
        if window is None:
            targets = Targets.read(found.point, table, model.rows.time[:1])
        else:
            targets, pieces = read_window(found.point, table, window, output)
        phi = np.vstack([each.mean(targets.covariates) for each in (found.point, drawn)])
        if window is None:
            values = {
                name: x.natural(phi[..., j]) for j, (name, x) in enumerate(model.params.items())
            }
        else:
            own = Window.fitted(model, pieces, phi[:1]).metrics(phi, bool(np.isinf(window[1])))
            values = {name: own[..., METRICS.index(name)] for name in metrics}
    order = targets.subjects.get_indexer(cases.index)
    plain = [name for name, each in values.items() if (each[0] <= 0).any()]
    if window is None:
        plain += [name for name, each in model.params.items() if each.transform == "identity"]
    changes = {}
    for name, each in values.items():
        reference, others = np.hsplit(each[:, order], [1])
        if window is not None or (others != reference).any():
            change = others - reference if name in plain else others / reference
            changes[name] = [change[0], *np.nanquantile(change[1:], [0.025, 0.975], axis=0)]
    stacked = np.array(list(changes.values())).swapaxes(0, 1)
    dataset = xr.Dataset(
        {
            k: (("quantity", "case"), x)
            for k, x in zip(("estimate", "lower", "upper"), stacked, strict=True)
        },
        {"quantity": list(changes), "case": labels},
    )
    size = 4.6 if len(changes) == 1 else 3.4, 1 + 0.32 * len(labels)
    canvas, at = (
        Canvas(dataset, list(changes), 3, size, backend, figure_kwargs),
        -np.arange(len(labels)),
    )
    for place, (panel, name) in enumerate(zip(canvas.panels, changes, strict=True)):
        centre, *ends = changes[name]
        panel.rule("x", name not in plain)
        panel.line(np.column_stack(ends).ravel(), at.repeat(2), BLUE, 2, at.repeat(2))
        panel.points(centre, at, BLUE, 40, alpha=1)
        panel.ticks("y", at, [""] * len(at) if place % canvas.columns else labels)
        panel.limits("y", -len(at) + 0.4, 0.6)
        panel.label(
            "difference from the reference" if name in plain else "ratio to the reference", None
        )
    return canvas.collection


def _cases(found: Inference, shown: Any) -> tuple[pd.DataFrame, list[str]]:
    """The reference subject's covariates and those of each other case, and the others' labels."""
    model, effects = found.model, found.point.effects
    designs, likely = [*model.designs.values(), *found.point.designs.values()], effects[shown]
    moved = [name for design in model.designs.values() for name in design.columns_read]
    for param, design in found.point.designs.items():
        columns = design.labels.isin([label for owner, label in likely if owner == param])
        moved += design.take(np.unique(design.term_of[columns])).columns_read
    reference, cases, labels = {}, [], []
    for name in dict.fromkeys(name for design in designs for name in design.columns_read):
        column = model.data.covariates.by_subject(name).dropna()
        if is_factor(column) or column.nunique() <= 5:
            codes = to_labels(column)
            first = {x: column.iloc[(codes == x).argmax()] for x in sort_labels(codes)}
            reference[name] = first.pop(codes.mode()[0])
            others = list(first.values())
        else:
            low, reference[name], high = pd.to_numeric(column).quantile(
                [0.05, 0.5, 0.95], "nearest"
            )
            others = [each for each in (low, high) if each != reference[name]]
        for value in others if name in moved else ():
            cases.append({name: value})
            texts = (f"{x:.4g}" if isinstance(x, float) else x for x in (value, reference[name]))
            labels.append("{} {} vs {}".format(name, *texts))
    if not cases:
        raise ValueError("This result has no effect of a covariate to show.")
    table = pd.DataFrame([reference, *(reference | each for each in cases)])
    return table.set_axis([f"case {at}" for at in table.index]), labels


def _with_regimen(
    cases: pd.DataFrame, regimen: pd.DataFrame | None, found: Inference, dosed: bool
) -> pd.DataFrame:
    """A table to predict, in which each case is a subject with the regimen's records."""
    data = found.model.data
    subject = str(data.names["subject"])
    if regimen is None:
        if dosed and data.rows.n_doses:
            raise ValueError("Exposure needs a regimen: one subject's records with its doses.")
        # Any subject's records will do where the doses play no part.
        regimen = data.covariates.records[data.covariates.owner == 0]
        read = {*data.names.values(), *found.model.template.columns}
        regimen = regimen.loc[
            :,
            regimen.columns.isin(read)
            | (regimen.columns.str.upper().isin(EVENT_COLUMNS) & data.events),
        ]
        for name in set(found.model.columns_of_terms) - set(regimen) - set(cases):
            regimen = regimen.assign(**{name: data.covariates.by_subject(name).iloc[0]})
    elif subject in regimen and regimen[subject].nunique() > 1:
        raise ValueError("The regimen must hold one subject's records.")
    regimen = regimen.drop(columns=[subject, *cases], errors="ignore")
    return cases.rename_axis(subject).reset_index().merge(regimen, how="cross")
