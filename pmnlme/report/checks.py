"""The predictions and simulations that the diagnostic plots are drawn from."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmnlme.bayes.posterior import same_draws
from pmnlme.data.doses import TIME
from pmnlme.data.records import Records
from pmnlme.likelihood.labelled import observations, plain
from pmnlme.model.estimates import Estimates
from pmnlme.model.model import Detached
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
        observation, values = model.observation, model.observation.values(mean[0, 0])
        estimates = found.draws(count, rng)[0] if is_posterior(result) else found.point
        size = len(rows.time)
        kept = np.empty((np.clip(_KEPT // size, _FEWEST, count), size), np.float32)
        iwres, errors = observation.iwres(rows, own, values), np.empty(size)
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
            .assign_coords(
                subject=plain(model.data.subjects),
                param=np.array(model.random_effects, dtype=object),
            )
        )

    return _stored_or(result, "checks", compute)


def _simulations(
    estimates: Estimates, mean: Array, count: int, rng: np.random.Generator
) -> Iterator[tuple[Array, Records, Array]]:
    """`count` data sets of new subjects, a block at a time: its row numbers, rows and responses."""
    model, rows, step = estimates.model, estimates.model.rows, _BLOCK // count
    ends = np.flatnonzero(np.diff(rows.starts // step)) + 1
    for subjects in np.split(np.arange(len(rows.starts)), ends):
        phi = mean[:, subjects] + new_effects(estimates, len(subjects), count, rng)
        block, numbers = rows.take(subjects), rows.rows_of(subjects)
        # Only a subject with too many rows for one window of `npde` reaches past the first cut.
        for at in np.split(np.arange(len(numbers)), np.arange(step + count, len(numbers), step)):
            part = block.pick(at)
            simulated = model.draw(part, phi, rng)[1]
            if not (usable := np.isfinite(simulated)).all():
                # Where the curve is undefined for a simulated subject, another replicate stands in.
                simulated = pd.DataFrame(simulated).where(usable).ffill().bfill().to_numpy()
            yield numbers[at], part, simulated


def spaced(count: int, most: int = 12) -> Array:
    """The numbers of evenly spaced subjects."""
    return np.unique(np.linspace(0, count - 1, most).round().astype(int))


def finely_drawn(rows: Records) -> Array:
    """The subjects whose curves keep the full grid when everyone's are drawn: all, if they fit."""
    count, periods = len(rows.counts), len(np.unique(rows.period))
    return np.union1d(
        spaced(count), spaced(count, min(count, count * _POINTS // (_GRID * periods)))
    )


def on_grid(rows: Records, fine: Array) -> Records:
    """The rows and a grid through each period, which is coarse but for the subjects in `fine`."""
    first = np.flatnonzero(np.diff(rows.period, prepend=-1))
    begin = np.where(rows.dosed, rows.origin, rows.time)[first]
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
    return rows.pick(np.maximum.accumulate(source), time=time[order]).after_doses()


def curves(result: Any, subjects: Array | None = None) -> xr.Dataset:
    """The population and individual curves of each period, on a grid that takes in its rows."""

    def compute(found: Inference) -> xr.Dataset:
        rows, fine = found.model.rows, subjects
        if fine is None:
            fine = finely_drawn(rows)
        else:
            rows = rows.pick(rows.rows_of(np.sort(fine)))
        points = on_grid(rows, fine)
        typical, own = found.model.curve(points)(found.both.T).T
        columns = {
            "subject": points.subject,
            "period": points.period,
            "time": points.time,
            "population": typical,
            "individual": own,
        }
        return xr.Dataset({name: ("point", values) for name, values in columns.items()})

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
    normal under the right model. The index is the table's.
    """
    found = checks(result).rename(subject="subjects").rename(label="subject", y="response")
    names = ["subject", "time", "response", "censored", "population", "individual", "iwres", "npde"]
    return pd.DataFrame(
        {name: found[name].to_numpy() for name in names}, origin(result).data.table.index
    )
