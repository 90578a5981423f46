"""The predictions and simulations that the diagnostic plots are drawn from."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import ndtri

from pmnlme.data.cells import Array
from pmnlme.data.doses import TIME
from pmnlme.data.rows import Rows
from pmnlme.likelihood.tree import observations, plain
from pmnlme.model.model import Detached
from pmnlme.model.running import running
from pmnlme.report.results import Estimate, estimate, is_posterior, new_effects, origin

_GRID = 120  # points on each curve


def _stored_or(result: Any, group: str, compute: Any) -> xr.Dataset:
    """A group from the file if the result has no template, and otherwise computed afresh."""
    if isinstance(source := origin(result), Detached):
        return source.stored[group]
    with running():
        return compute(estimate(result))


def checks(result: Any) -> xr.Dataset:
    """Predictions, residuals, random effects and simulated data sets. The seed is fixed."""

    def compute(found: Estimate) -> xr.Dataset:
        model, rows, rng = found.model, found.model.rows, np.random.default_rng(0)
        mean, count = found.point.mean(), int(np.clip(3_000_000 // model.data.n_obs, 200, 1000))
        typical, own = model.curve(rows)(np.vstack([mean, mean + found.eta]).T).T
        values = {
            name: model.params[name].natural(mean[0, 0, j])
            for j, name in enumerate(model.params)
            if name in model.observation.params
        }
        population = found.draws(count, rng)[0] if is_posterior(result) else found.point
        simulated = model.draw(
            rows, population.mean() + new_effects(population, mean.shape[1], count, rng), rng
        )[1]
        simulated = simulated[np.isfinite(simulated).mean(axis=1) > 0.5]
        # Where the curve is undefined for a simulated subject, another replicate stands in.
        simulated = (
            pd.DataFrame(simulated).where(np.isfinite(simulated)).ffill().bfill().to_numpy()
            if not np.isfinite(simulated).all()
            else simulated
        )
        by_obs = {
            "since_dose": rows.time - rows.latest_dose[:, TIME],
            "population": typical,
            "individual": own,
            "iwres": np.where(
                rows.censored == 0, model.observation.weighted(rows.response, own, values), np.nan
            ),
            "npde": npde(rows, simulated, model.observation.discrete, rng),
        }
        terms = [term for design in model.designs.values() for term in design.terms]
        return (
            observations(model.data)
            .rename(subject="label")
            .assign(
                {name: ("obs", column) for name, column in by_obs.items()},
            )
            .assign(
                simulated=(("replicate", "obs"), simulated.astype(np.float32)),
                eta=(("subject", "param"), found.eta[:, model.structure().random]),
                terms=("term", np.array(list(dict.fromkeys(terms)), dtype=object)),
            )
            .assign_coords(
                subject=plain(model.data.subjects),
                param=np.array(model.random_effects, dtype=object),
            )
        )

    return _stored_or(result, "checks", compute)


def curves(result: Any, subjects: Array | None = None) -> xr.Dataset:
    """The population and individual curves of each period, on a grid that takes in its rows."""

    def compute(found: Estimate) -> xr.Dataset:
        rows = found.model.rows
        if subjects is not None:
            rows = rows.pick(rows.rows_of(np.sort(subjects)))
        first = np.flatnonzero(np.diff(rows.period, prepend=-1))
        begin = np.where(
            np.diff(rows.schedule.bounds)[rows.period[first]] > 0,
            rows.schedule.origin[rows.period[first]],
            rows.time[first],
        )
        grid = np.linspace(begin, np.maximum.reduceat(rows.time, first), _GRID, axis=1).ravel()
        period = np.concatenate([rows.period, np.repeat(rows.period[first], _GRID)])
        time = np.concatenate([rows.time, grid])
        order = np.lexsort((time, period))
        # Each point takes its data columns from the row before it in its period, or the first.
        source = np.concatenate([np.arange(len(rows.time)), np.repeat(first, _GRID)])[order]
        points = rows.pick(np.maximum.accumulate(source))
        points = replace(
            points, time=time[order], last=rows.schedule.given_by(points.period, time[order])
        )
        mean = found.point.mean()
        typical, own = found.model.curve(points)(np.vstack([mean, mean + found.eta]).T).T
        columns = {
            "subject": points.subject,
            "period": points.period,
            "time": points.time,
            "population": typical,
            "individual": own,
        }
        return xr.Dataset({name: ("point", values) for name, values in columns.items()})

    return _stored_or(result, "curves", compute)


def npde(rows: Rows, simulated: Array, discrete: bool, rng: np.random.Generator) -> Array:
    """Normalised prediction distribution errors (Brendel et al. 2006).

    The data are treated exactly like one more simulation, so under the model each value is
    standard normal however few the simulations. A censored value, real or simulated, is replaced
    by a simulated one from beyond the same limit (Nguyen et al. 2012).
    """
    series, flags = (
        np.vstack([rows.response, simulated]),
        np.vstack([rows.censored, rows.censor(simulated)[1]]),
    )
    for side in (1, -1):
        for row in np.flatnonzero((flags == side).any(axis=0) & (flags[1:] == side).any(axis=0)):
            beyond = flags[:, row] == side
            series[beyond, row] = rng.choice(simulated[beyond[1:], row], beyond.sum())
    if discrete:
        series += rng.uniform(-0.5, 0.5, series.shape)
    series -= series.mean(axis=0)
    series /= series.std(axis=0) + 1e-300
    below = np.empty(len(rows.time))
    for size in np.unique(rows.counts):
        at = rows.starts[rows.counts == size, None] + np.arange(size)
        block = series.T[at]
        if 2 * size < len(series):
            root = np.linalg.cholesky(block @ block.mT / len(series) + 1e-8 * np.eye(size))
            block = np.linalg.inv(root) @ block
        below[at] = (block[..., 1:] < block[..., :1]).sum(axis=-1)
    return ndtri((below + rng.uniform(0.05, 0.95, len(below))) / len(series))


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


def residuals(result: Any) -> pd.DataFrame:
    """Each observation with its population and individual prediction, iwres and npde.

    iwres is the error from the individual prediction in standard deviations, and is missing for
    a censored value. npde are standard normal under the right model. The index is the table's.
    """
    found = checks(result).rename(subject="subjects").rename(label="subject", y="response")
    names = ["subject", "time", "response", "censored", "population", "individual", "iwres", "npde"]
    return pd.DataFrame(
        {name: found[name].to_numpy() for name in names}, origin(result).data.table.index
    )
