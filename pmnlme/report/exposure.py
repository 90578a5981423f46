"""Exposure under any regimen, for given subjects or over new ones."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.columns import column_of, sort_labels, to_labels
from pmnlme.data.table import Data
from pmnlme.model.estimates import Estimates
from pmnlme.report.results import Inference, estimate, new_effects, takes_draws
from pmnlme.report.subject_values import SubjectValues
from pmnlme.report.targets import Targets
from pmnlme.report.window import METRICS, Window, read_window
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress, Seed, running

_NEW = 1000  # simulated subjects behind each group's percentiles


@takes_draws
def exposure(
    result: Any,
    data: Data | pd.DataFrame | None = None,
    *,
    window: tuple[float, float],
    output: str | None = None,
    level: str = "population",
    percentiles: Sequence[float] = (5, 50, 95),
    by: str | None = None,
    probability: float = 0.95,
    draws: int = 200,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """The curve's ``auc``, ``peak``, ``time_of_peak`` and ``trough``, with no residual error.

    The trough is the value at the end of the window, before any dose then. The columns are
    estimate, lower and upper, where the interval carries the uncertainty of the estimates.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    data
        The regimens and covariates, as for `predict`; by default those of the fit.
    window
        The start and the end, which may be infinite.
    output
        With several outputs, which one.
    level
        ``"population"`` and ``"individual"`` are as for `predict`, and give a row for each subject
        and metric. ``"new"`` gives percentiles over 1,000 simulated subjects, who take the regimens
        and covariates of the subjects of `data` in turn.
    percentiles, by
        For ``"new"``: which percentiles, and a column whose groups each get their own.
    probability, draws
        The interval's coverage, and the number of simulations behind it.
    random_seed, progressbar
        As for `fit`.
    """
    if level not in ("population", "individual", "new"):
        raise ValueError(f"level must be 'population', 'individual' or 'new', not {level!r}.")
    if by is not None and level != "new":
        raise ValueError(
            "by groups the percentiles of level='new'. Other levels list each subject."
        )
    if not 0 < probability < 1 or draws < 2:
        raise ValueError("probability must be between 0 and 1, with at least 2 draws.")
    rng = np.random.default_rng(random_seed)
    with running(progressbar) as progress:
        found = estimate(result)
        targets, pieces = read_window(found.point, data, window, output)
        endless = bool(np.isinf(window[1]))
        if level == "new":
            groups, shares = _groups(found, targets, by), np.atleast_1d(percentiles) / 100
            grid = Window.fitted(found.model, pieces)
            sets = _over_new(found, targets, grid, groups, shares, endless, draws, rng, progress)
            rows = {
                str(by): list(groups),
                "metric": METRICS,
                "percentile": np.atleast_1d(percentiles),
            }
        else:
            values = SubjectValues(found, targets, level == "individual")
            grid = Window.fitted(found.model, pieces, values.point)
            sets = grid.metrics(np.vstack([values.point, values.draws(draws, rng)]), endless)
            rows = {"subject": targets.subjects, "metric": METRICS}
    sets = sets.reshape(1 + draws, -1)
    if np.isinf(sets[0]).any():
        raise ValueError("The curve does not die away, so it has no area. Give the window an end.")
    tails = [(1 - probability) / 2, (1 + probability) / 2]
    lower, upper = np.nanquantile(sets[1:], tails, axis=0, method="nearest")
    index = pd.MultiIndex.from_product(list(rows.values()), names=list(rows))
    table = pd.DataFrame({"estimate": sets[0], "lower": lower, "upper": upper}, index)
    return table.droplevel(0) if level == "new" and by is None else table


def _groups(found: Inference, targets: Targets, by: str | None) -> dict[str, Array]:
    """The numbers of the subjects with each label."""
    if by is None:
        return {"": np.arange(len(targets.subjects))}
    data = found.model.data
    if by == data.names["subject"]:
        labels = pd.Series(targets.subjects)
    elif by in targets.records:
        own = to_labels(targets.records[str(data.names["subject"])])
        cells = to_labels(column_of(targets.records, by)).groupby(own)
        if (cells.nunique() > 1).any():
            raise ValueError(f"{by!r} changes within a subject. Give each regimen its own subject.")
        labels = cells.first().reindex(targets.subjects)
    else:
        column = to_labels(data.covariates.by_subject(by)).set_axis(data.subjects)
        labels = column.reindex(targets.subjects)
    if labels.isna().any():
        raise ValueError(f"{by!r} is blank or missing for some subjects. Fill it in.")
    return {label: np.flatnonzero(labels == label) for label in sort_labels(labels)}


def _over_new(
    found: Inference,
    targets: Targets,
    grid: Window,
    groups: dict[str, Array],
    shares: Array,
    endless: bool,
    draws: int,
    rng: np.random.Generator,
    progress: Progress,
) -> Array:
    """The percentiles (set, group, metric, percentile) at the estimates and then at each draw.

    All sets share their random numbers, so that they differ by the estimates alone.
    """
    drawn, seed = found.draws(draws, rng)[0], rng.integers(2**63)
    members = [np.resize(rng.permutation(each), _NEW) for each in groups.values()]
    grids, sets = [grid.take(each) for each in members], []

    def effects(estimates: Estimates) -> Array:
        same = np.random.default_rng(seed)
        own = new_effects(estimates, _NEW, 1, same)[0]
        for (chol,), term in zip(estimates.level_chols, found.model.level_terms, strict=True):
            own += term.scale**0.5 * same.standard_normal((_NEW, chol.shape[1])) @ chol.T
        return own

    means = np.vstack([x.mean(targets.covariates) for x in (found.point, drawn)])
    for at, mean in enumerate(means):
        own = effects(drawn.take(slice(at - 1, at)) if at else found.point)
        metrics = [
            x.metrics((mean[i] + own)[None], endless)[0]
            for x, i in zip(grids, members, strict=True)
        ]
        sets.append(np.moveaxis(np.nanquantile(metrics, shares, axis=1, method="nearest"), 0, -1))
        progress.show("Percentiles", at, len(means))
    return np.array(sets)
