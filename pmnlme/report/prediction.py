"""Predict and simulate from a result."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.columns import to_numbers
from pmnlme.data.genotypes import Genotypes
from pmnlme.data.pieces import columns_at
from pmnlme.data.records import Records
from pmnlme.data.table import Data
from pmnlme.model.estimates import Estimates
from pmnlme.model.event_times import Redraw
from pmnlme.model.model import Model
from pmnlme.report.results import estimate, is_posterior, new_effects, takes_draws
from pmnlme.report.strata import Wanted
from pmnlme.report.subject_values import SubjectValues
from pmnlme.report.targets import Targets
from pmnlme.runtime.arrays import Array, chunks
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Seed, running

_INTERVALS = ("confidence", "prediction", None)


@takes_draws
def predict(
    result: Any,
    data: Data | pd.DataFrame | Genotypes | None = None,
    *,
    times: Any = None,
    output: Wanted = None,
    level: str = "population",
    interval: str | None = "confidence",
    probability: float = 0.95,
    draws: int = 1000,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """The curve, with columns subject, time, estimate, lower and upper.

    Parameters
    ----------
    result
        A `Fit`, a `Selection` or a posterior.
    data
        Where to predict: by default the fitted rows. A table has the fitted column names and
        needs no response. Subjects that the fitted `Data` were told about keep the doses and
        covariates that it leaves out.
    times
        Predict at these times for every subject, in place of the rows' own.
    output
        With several outputs, the one or more to predict; the table then has a column ``output``.
        A row that names no output, as with `times`, is predicted for each that the data measure.
    level
        ``"population"`` sets the random effects to zero. ``"individual"`` uses each subject's
        own, given its responses in the fit and in `data`. One that is in both counts once, and a
        new one at the time of a fitted one replaces it. It also uses every level that is known: a
        new subject takes its group's effect, and a group that is only in the kinship is predicted
        from its relatives.
    interval
        ``"confidence"`` for the curve, ``"prediction"`` for a new observation (at the population
        level, of a new subject in new groups), or None. Both carry the uncertainty of the
        estimates. For a hazard, ``"prediction"`` is about a new subject's hazard.
    probability, draws
        The interval's coverage, and the number of simulations behind it.
    random_seed, progressbar
        As for `fit`.
    """
    if level not in ("population", "individual"):
        raise ValueError(f"level must be 'population' or 'individual', not {level!r}.")
    if interval not in _INTERVALS or not 0 < probability < 1 or draws < 2:
        raise ValueError(
            f"interval must be one of {listing(_INTERVALS)}, with a probability between 0 and "
            "1 and at least 2 draws."
        )
    rng = np.random.default_rng(random_seed)
    with running(progressbar) as progress:
        found = estimate(result)
        model, targets = found.model, Targets.read(found.point, data, times, output)
        rows, values = targets.rows, SubjectValues(found, targets, level == "individual")
        if interval == "prediction":
            _check_observed(model, rows)
        columns = {"estimate": model.curve(rows)(values.point.T)[:, 0]}
        if interval is None:
            return targets.frame(**columns)
        phi = values.draws(draws, rng, varying=interval == "prediction")
        tails, bounds = [(1 - probability) / 2, (1 + probability) / 2], []
        for part in chunks(len(rows.time), max(1, draws // 4)):
            some = rows.pick(np.arange(len(rows.time))[part])
            drawn = (
                model.curve(some)(phi.T).T
                if interval == "confidence"
                else model.draw(some, phi, rng)[1]
            )
            quantile = np.nanquantile if np.isnan(drawn).any() else np.quantile
            bounds.append(quantile(drawn, tails, axis=0))
            progress.show("Intervals", part.start, len(rows.time))
        lower, upper = np.hstack(bounds)
        return targets.frame(**columns, lower=lower, upper=upper)


@takes_draws
def simulate(
    result: Any,
    data: Data | pd.DataFrame | None = None,
    *,
    params: Mapping[str, float] | pd.Series | None = None,
    replicates: int = 1,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.DataFrame:
    """The data's records with simulated responses for new subjects, and a column ``replicate``.

    The groups of every level get new effects too. Responses are censored at the data's limits. An
    `Event` gets new rows, within each subject's follow-up. The table can be passed back to `Data`.

    Parameters
    ----------
    result
        A `Fit` or `Selection`; a posterior, which gives each replicate its own draw; or a
        `Model` with `params`.
    data
        The design, as for `predict`; by default that of the fit.
    params
        For a `Model`: a value for each row of `summary`.
    replicates
        How many data sets.
    random_seed, progressbar
        As for `fit`.
    """
    if isinstance(result, Model) == (params is None):
        raise ValueError("Give either a result, or a Model with params={row of summary: value}.")
    if not isinstance(replicates, int | np.integer) or replicates < 1:
        raise ValueError(f"replicates must be a positive whole number, not {replicates!r}.")
    rng = np.random.default_rng(random_seed)
    with running(progressbar):
        if params is not None:
            estimates = Estimates.from_values(result, params)
        else:
            found = estimate(result)
            estimates = found.draws(replicates, rng)[0] if is_posterior(result) else found.point
        model, targets = estimates.model, Targets.read(estimates, data)
        if problem := targets.membership.missing_labels(targets.subjects, made_up=False):
            raise ValueError(problem)
        if len(np.unique(targets.source)) < len(targets.source):
            raise ValueError(
                f"Each row must say in {model.data.names['output']!r} which output it is."
            )
        _check_observed(model, targets.rows)
        effects = new_effects(estimates, len(targets.known), replicates, rng)
        effects += targets.membership.draw(estimates.level_chols, replicates, rng)
        phi = estimates.mean(targets.covariates) + effects
        response, flags = targets.rows.censor(model.draw(targets.rows, phi, rng)[1], model.rows)
    records, names = targets.records, (data if isinstance(data, Data) else model.data).names
    table = records.iloc[np.tile(np.arange(len(records)), replicates)].reset_index(drop=True)
    for role, values in (("response", response), ("censored", flags)):
        if (name := names[role] or model.data.names[role]) is not None:
            column = np.full((replicates, len(records)), np.nan if role == "response" else 0)
            column[:, targets.source] = values
            table[name] = column.ravel()
    name = "replicate_" if "replicate" in table else "replicate"
    table[name] = np.repeat(np.arange(replicates), len(records))
    if not np.isin(targets.rows.output, model.observation.integration.outputs).any():
        return table
    with running():
        return _with_events(table, names, Redraw(model, targets.rows), targets, phi, rng)


def _with_events(
    table: pd.DataFrame,
    names: Mapping[str, Any],
    redraw: Redraw,
    targets: Targets,
    phi: Array,
    rng: np.random.Generator,
) -> pd.DataFrame:
    """The replicates' records with new rows for the events, each subject's in order of time."""
    records, found = targets.records, []
    times, subject = to_numbers(records[names["time"]]), pd.factorize(records[names["subject"]])[0]
    others = np.setdiff1d(np.arange(len(records)), targets.source)
    for replicate, own in enumerate(phi):
        source, time, response, end = redraw(own, rng)
        ends = np.full(subject.max() + 1, np.inf)
        ends[subject[targets.source]] = end[targets.rows.subject]
        kept = others[~(times[others] > ends[subject[others]])]
        at, time = np.append(targets.source[source], kept), np.append(time, times[kept])
        order = np.lexsort((at, time, subject[at]))
        response = np.append(response, np.full(len(kept), np.nan))
        source = np.append(source, np.zeros(len(kept), int))
        found.append([x[order] for x in (at + replicate * len(records), source, time, response)])
    at, source, time, response = map(np.concatenate, zip(*found, strict=True))
    table = table.iloc[at].reset_index(drop=True)
    for name, values in columns_at(targets.rows, source, time).items():
        if name in table:
            table[name] = table[name].where(np.isnan(response), values)
    table[names["time"]] = time
    table[names["response"]] = np.where(np.isnan(response), table[names["response"]], response)
    return table


def _check_observed(model: Model, rows: Records) -> None:
    if len(lacking := np.setdiff1d(rows.output, model.rows.output)):
        raise ValueError(
            f"The fitted data do not measure {listing([rows.outputs[at] for at in lacking])}, so "
            "it has a curve but no observation model."
        )
