"""The predictions and simulations that the diagnostic plots are drawn from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import softmax

from pmnlme.bayes.posterior import same_draws
from pmnlme.data.doses import TIME
from pmnlme.data.records import Records
from pmnlme.likelihood.labelled import observations, plain
from pmnlme.model.estimates import Estimates
from pmnlme.model.evaluator import Evaluator
from pmnlme.model.event_times import Redraw
from pmnlme.model.model import Detached, Model
from pmnlme.report.results import (
    Inference,
    estimate,
    is_posterior,
    new_effects,
    origin,
    takes_draws,
)
from pmnlme.runtime.arrays import Array, ranges
from pmnlme.runtime.running import running

SOURCE = "source_posterior"  # among a file's stored groups, the draws behind the others
_GRID = 120  # points on each curve
_POINTS = 500_000  # on the fine curves of all subjects together, and again on the coarse ones
_BLOCK = 1_000_000  # simulated values that are worked on at once
_KEPT = 8_000_000  # simulated values kept for predictive checks, unless that is too few data sets
_HISTORIES = 200  # simulated data sets of events
_FEWEST = 39  # data sets: their range holds one more with probability 0.95


def _stored_or(result: Any, group: str, compute: Any) -> xr.Dataset:
    """A group from the file if the result has no template, and otherwise computed afresh."""
    if isinstance(source := origin(result), Detached):
        if is_posterior(result) and not same_draws(
            result["posterior"].dataset, source.stored[SOURCE]
        ):
            raise ValueError(
                "The file's predictions and simulations were made from other draws than this "
                f"slice. To make them afresh, use load(path, template={source.name})."
            )
        return source.stored[group]
    with running():
        return compute(estimate(result))


def checks(result: Any) -> xr.Dataset:
    """Predictions, residuals, random effects and simulated data sets. The seed is fixed."""

    def compute(found: Inference) -> xr.Dataset:
        model, rows, rng = found.model, found.model.rows, np.random.default_rng(0)
        mean, count = found.point.mean(), int(np.clip(3_000_000 // model.data.n_obs, 200, 1000))
        typical, own = model.curve(rows)(found.both.T).T
        observation, individual = model.observation, found.both[1:]
        values = observation.values(rows, mean[0])
        values |= {name: each[0] for name, each in model.cumulative_hazard(individual).items()}
        estimates = found.draws(count, rng)[0] if is_posterior(result) else found.point
        size = len(rows.time)
        kept = np.empty((np.clip(_KEPT // size, _FEWEST, count), size), np.float32)
        iwres, errors = observation.iwres(rows, own, values), np.empty(size)
        typical, own = (observation.expected(rows, each, values) for each in (typical, own))
        kinds = _kinds(estimates.take(slice(_HISTORIES)), rng)
        limits = rows.censor(np.full((2, size), [[-np.inf], [np.inf]]))[0]
        if model.levels:
            # The predictive checks draw new groups. The npde would then be correlated within a
            # group, so they take one draw of the fitted effects as given, which leaves them
            # independent and standard normal under the model.
            sets = estimates.take(slice(len(kept)))
            means = sets.mean() + model.membership.draw(sets.level_chols, len(kept), rng)
            for at, _, simulated in _simulations(sets, means, len(kept), rng):
                kept[:, at] = simulated
            estimates = found.given(1, rng)
        for at, part, simulated in _simulations(estimates, estimates.given_groups(), count, rng):
            if not model.levels:
                kept[:, at] = simulated[: len(kept)]
            errors[at] = observation.npde(part, simulated, limits[:, at], rng)
        by_obs = {
            "since_dose": rows.time - rows.latest_dose[:, TIME],
            "population": typical,
            "individual": own,
            "iwres": iwres,
            "npde": errors,
        }
        terms = [term for design in model.designs.values() for term in design.terms]
        return (
            observations(model.data)
            .rename(subject="label")
            .assign({name: ("obs", column) for name, column in by_obs.items()})
            .assign(
                simulated=(("replicate", "obs"), kept),
                eta=(("subject", "param"), found.eta[:, model.population().random]),
                terms=("term", np.array(list(dict.fromkeys(terms)), dtype=object)),
            )
            .merge(kinds)
            .assign_coords(
                subject=plain(model.data.subjects),
                param=np.array(model.random_effects, dtype=object),
            )
        )

    return _stored_or(result, "checks", compute)


def _kinds(estimates: Estimates, rng: np.random.Generator) -> xr.Dataset:
    """The categories of the outputs that have them, and simulated first events of the hazards.

    A ``follow_up`` is a subject's last row of a hazard.
    """
    model, found = estimates.model, xr.Dataset()
    parts = model.observation.parts
    if pairs := [(part.number, each) for part in parts for each in part.model.categories]:
        found["categories"] = ("category", "output_and_value"), np.array(pairs)
    if not model.observation.integration.outputs:
        return found
    phi = estimates.mean() + new_effects(estimates, model.data.n_subjects, _HISTORIES, rng)
    phi += model.membership.draw(estimates.level_chols, _HISTORIES, rng)
    redraw = Redraw(model, model.rows)
    first = np.array([redraw.first_events(own, rng) for own in phi])
    found.coords["follow_up"] = redraw.follow_ups
    found["first_time"], found["first_event"] = (
        (("history", "follow_up"), first[:, k]) for k in (0, 1)
    )
    return found.assign(hazards=("hazard", list(model.observation.integration.outputs)))


def categories_of(found: xr.Dataset, output: int) -> Array:
    """An output's categories, from `checks`; a continuous one has none."""
    pairs = np.asarray(found.get("categories", np.zeros((0, 2))))
    return pairs[pairs[:, 0] == output, 1]


def hazards_of(found: xr.Dataset) -> list[int]:
    """The numbers of the outputs that are hazards, from `checks` or `curves`."""
    return np.asarray(found.get("hazards", [])).tolist()


def _simulations(
    estimates: Estimates, mean: Array, count: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Records, Array]]:
    """`count` data sets of new subjects, a block at a time: its row numbers, rows and responses."""
    model, rows, step = estimates.model, estimates.model.rows, _BLOCK // count
    ends = np.flatnonzero(np.diff(rows.starts // step)) + 1
    for subjects in np.split(np.arange(len(rows.starts)), ends):
        phi = mean[:, subjects] + new_effects(estimates, len(subjects), count, rng)
        block, numbers = rows.take(subjects), rows.rows_of(subjects)
        if 0 < len(model.observation.integration.outputs) < len(model.observation.parts):
            phi = _given_events(model, block, phi, rng)
        # Only a subject with too many rows for one window of `npde` reaches past the first cut.
        for at in np.split(np.arange(len(numbers)), np.arange(step + count, len(numbers), step)):
            part = block.pick(at)
            simulated = model.draw(part, phi, rng)[1]
            if not (usable := np.isfinite(simulated)).all():
                # Where the curve is undefined for a simulated subject, another replicate stands in.
                simulated = pd.DataFrame(simulated).where(usable).ffill().bfill().to_numpy()
            yield numbers[at], part, simulated


def _given_events(model: Model, rows: Records, phi: Array, rng: np.random.Generator) -> Array:
    """Each subject's draws (set, subject, param), resampled by the likelihood of its events.

    Only those who survive are measured late, so the other outputs must be checked among such.
    """
    pointwise = Evaluator(model.graphs.pointwise, rows, compiled=False)
    events = np.isin(pointwise.rows.output, model.observation.integration.outputs)
    logp = np.add.reduceat(np.where(events[:, None], pointwise(phi.T), 0), pointwise.rows.starts)
    shares = softmax(np.nan_to_num(logp, nan=-1e300, neginf=-1e300), axis=1)
    picks = np.column_stack([rng.choice(len(phi), len(phi), p=each) for each in shares])
    return phi[picks, np.arange(len(shares))]


def spaced(count: int, most: int = 12) -> Array:
    """The numbers of evenly spaced subjects."""
    return np.unique(np.linspace(0, count - 1, most).round().astype(int))


def finely_drawn(rows: Records) -> Array:
    """The subjects whose curves keep the full grid when everyone's are drawn: all, if they fit."""
    count, periods = len(rows.counts), len(np.unique(rows.period))
    return np.union1d(
        spaced(count), spaced(count, min(count, count * _POINTS // (_GRID * periods)))
    )


def on_grid(model: Model, rows: Records, fine: Array) -> Records:
    """The rows and a grid through each period, which is coarse but for the subjects in `fine`.

    Each point comes once for each output that is measured.
    """
    first = np.flatnonzero(np.diff(rows.period, prepend=-1))
    begin = np.where(rows.dosed, rows.origin, rows.time)[first]
    if model.observation.integration.outputs:
        begin = np.minimum(begin, rows.origin[first])
    end = np.maximum.reduceat(rows.time, first)
    sizes = np.where(
        np.isin(rows.subject[first], fine), _GRID, np.clip(_POINTS // len(first), 2, _GRID)
    )
    of, place = np.repeat(np.arange(len(first)), sizes), ranges(0, sizes)
    grid = place * ((end - begin) / (sizes - 1))[of] + begin[of]
    grid[np.cumsum(sizes) - 1] = end
    period = np.concatenate([rows.period, rows.period[first][of]])
    time = np.concatenate([rows.time, grid])
    order = np.lexsort((time, period))
    # Each point takes its data columns from the row before it in its period, or the first.
    source = np.concatenate([np.arange(len(rows.time)), first[of]])[order]
    points = rows.pick(np.maximum.accumulate(source), time=time[order]).after_doses()
    return points.for_outputs([part.number for part in model.observation.parts])


def shown_curves(model: Model, rows: Records, phi: Array) -> Array:
    """The curve (set, row) as it is set against the responses, at `phi` (set, subject, param)."""
    observation = model.observation
    return observation.expected(rows, model.curve(rows)(phi.T).T, observation.values(rows, phi))


def curves(result: Any, subjects: Array | None = None) -> xr.Dataset:
    """The population and individual curves of each period, on a grid that takes in its rows."""

    def compute(found: Inference) -> xr.Dataset:
        rows, fine = found.model.rows, subjects
        if fine is None:
            fine = finely_drawn(rows)
        else:
            rows = rows.pick(rows.rows_of(np.sort(fine)))
        points = on_grid(found.model, rows, fine)
        typical, own = shown_curves(found.model, points, found.both)
        columns = {
            "subject": points.subject,
            "period": points.period,
            "time": points.time,
            "population": typical,
            "individual": own,
        }
        columns |= {"output": points.output} if points.outputs else {}
        drawn = xr.Dataset({name: ("point", values) for name, values in columns.items()})
        hazards = list(found.model.observation.integration.outputs)
        return drawn.assign(hazards=("hazard", hazards)) if hazards else drawn

    return _stored_or(result, "curves", compute)


def npde_p_value(values: Array) -> float:
    """Bonferroni's p-value over tests of a standard normal mean, variance and shape."""
    from scipy import stats

    count = len(values)
    if count < 8:
        return np.nan
    spread = stats.chi2.cdf((count - 1) * values.var(ddof=1), count - 1)
    tests = (
        stats.ttest_1samp(values, 0).pvalue,
        2 * min(spread, 1 - spread),
        stats.jarque_bera(values).pvalue,
    )
    return float(min(1.0, 3 * min(tests)))


@takes_draws
def residuals(result: Any) -> pd.DataFrame:
    """Each observation with its population and individual prediction, iwres and npde.

    iwres is the error from the individual prediction in standard deviations, and is missing for
    a censored value; under autocorrelation it is given the error before it. npde are standard
    normal under the right model. The index is the table's. For `Ordinal` the predictions are mean
    categories. For `Event` they are hazards, iwres is the deviance residual, and npde is missing.
    """
    found = checks(result).rename(subject="subjects").rename(label="subject", y="response")
    names = ["subject", "time", "response", "censored", "population", "individual", "iwres", "npde"]
    names[2:2] = ["output"] * ("output" in found)
    return pd.DataFrame(
        {name: found[name].to_numpy() for name in names}, origin(result).data.table.index
    )
