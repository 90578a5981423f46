"""Refit on resampled or simulated data."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pmnlme.likelihood.approach import approach
from pmnlme.likelihood.maximum import ROUGH
from pmnlme.likelihood.result import Fit
from pmnlme.model.estimates import PointEstimate
from pmnlme.model.evaluator import Density
from pmnlme.model.event_times import Redraw
from pmnlme.model.fingerprint import digest
from pmnlme.model.model import Model
from pmnlme.runtime.arrays import ranges
from pmnlme.runtime.checkpoint import Checkpoint
from pmnlme.runtime.display import Display, Shown
from pmnlme.runtime.jobs import describe
from pmnlme.runtime.partition import Partition
from pmnlme.runtime.running import Progress, Seed, running
from pmnlme.saem.exploration import Starts

if TYPE_CHECKING:
    from xarray import DataTree

_FEWEST = 10  # groups, below which resamples of them vary far too little


@dataclass(frozen=True, eq=False, repr=False)
class Bootstrap(Shown):
    """The result of `bootstrap`.

    Attributes
    ----------
    kind
        What was resampled: "subjects" or the name of a level; or else "parametric".
    replicates
        The estimates of each replicate; a row of NaN where it failed.
    failures
        The reason for each replicate that failed.
    estimates
        The fit's estimates, with the standard deviation and 95% percentile interval of the rest.
    """

    kind: str
    replicates: pd.DataFrame
    failures: Mapping[int, str]
    estimates: pd.DataFrame

    @cached_property
    def idata(self) -> "DataTree":
        """The tables above, labelled."""
        import xarray as xr

        from pmnlme.likelihood.labelled import frame_to_dataset, plain

        reasons = np.array(
            [self.failures.get(at, "") for at in self.replicates.index], dtype=object
        )
        replicates = xr.Dataset(
            {
                "value": (("replicate", "quantity"), self.replicates.to_numpy()),
                "failure": ("replicate", reasons),
            },
            {
                "replicate": self.replicates.index.to_numpy(),
                "quantity": plain(self.replicates.columns),
            },
            {"kind": self.kind},
        )
        return xr.DataTree.from_dict(
            {"replicates": replicates, "estimates": frame_to_dataset(self.estimates)}
        )

    def display(self) -> Display:
        """The table, under the count of failures."""
        line = (
            f"{len(self.replicates)} replicates ({self.kind}), of which {len(self.failures)} failed"
        )
        return Display("Bootstrap", [line], [self.estimates])


def bootstrap(
    fit: Fit,
    *,
    replicates: int = 200,
    kind: str = "subjects",
    executor: Executor | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Bootstrap:
    """Standard errors and percentile intervals from refits.

    Parameters
    ----------
    fit
        A `Fit`; for a selection, its ``best``, whose choice of model is then taken as given.
    replicates
        How many refits.
    kind
        ``"subjects"`` resamples whole subjects, or with nested levels the groups of the top one.
        ``"parametric"`` simulates from the fit. So does the default under crossed levels or a
        kinship, which leave no independent units, and with under ten groups to resample. The
        result's ``kind`` says so.
    executor
        Runs the refits in parallel, with the same result.
    checkpoint
        A folder that keeps each finished refit, so that the same call resumes killed work.
    random_seed, progressbar
        As for `fit`.
    """
    if not isinstance(fit, Fit):
        raise ValueError("bootstrap takes a Fit; for a selection, pass its .best.")
    if kind not in ("subjects", "parametric"):
        raise ValueError(f"kind must be 'subjects' or 'parametric', not {kind!r}.")
    if not isinstance(replicates, int | np.integer) or replicates < 2:
        raise ValueError(f"replicates must be a whole number, at least 2, not {replicates!r}.")
    model, labels = fit.model, fit.charges.index
    nesting = model.population().nesting
    if nesting and (nesting.top is None or len(nesting.top.groups) < _FEWEST):
        kind = "parametric"
    with running(progressbar) as progress:
        store = Checkpoint(
            checkpoint,
            partial(digest, model, "bootstrap", kind, np.round(fit.point.values.to_numpy(), 8)),
            random_seed,
        )
        light = model.without_candidates()
        jobs = [store.rng(at) for at in range(replicates)]
        results = store.run(
            partial(_replicate, light, fit.point, kind), jobs, executor, progress, "Replicates"
        )
    failures = {
        at: describe(each) for at, each in enumerate(results) if isinstance(each, Exception)
    }
    values = [[np.nan] * len(labels) if at in failures else each for at, each in enumerate(results)]
    table = pd.DataFrame(values, pd.RangeIndex(replicates, name="replicate"), labels)
    spread = {"se": table.std(), "lower": table.quantile(0.025), "upper": table.quantile(0.975)}
    kind = nesting.top.name if nesting and nesting.top and kind == "subjects" else kind
    return Bootstrap(kind, table, failures, fit.estimates.assign(**spread))


def _replicate(
    model: Model, point: PointEstimate, kind: str, rng: np.random.Generator
) -> list[float]:
    population, rows, count = model.population(), model.rows, model.data.n_subjects
    coef, (chol, *level_chols) = population.read(point.values.to_frame().T)
    mean = population.mean(coef[0])
    if kind == "subjects":
        top = population.nesting and population.nesting.top
        units = top.groups if top else Partition(np.arange(count))
        drawn = rng.integers(len(units), size=len(units))
        starts, sizes = (np.cumsum(units.sizes) - units.sizes)[drawn], units.sizes[drawn]
        picked = np.argsort(units.index, kind="stable")[ranges(starts, sizes)]
        population = population.take(picked, np.arange(len(units)).repeat(sizes))
        rows = rows.take(picked)
        if not population.full_rank:
            raise ValueError("A covariate is constant or collinear in this resample.")
    else:
        phi = mean + rng.standard_normal((count, chol.shape[2])) @ chol[0].T
        phi += model.membership.draw(level_chols, 1, rng)[0]
        response, flags = rows.censor(model.draw(rows, phi[None], rng)[1][0])
        if not np.isfinite(
            response[~np.isin(rows.output, model.observation.integration.outputs)]
        ).all():
            raise ValueError("The curve is undefined for a simulated subject.")
        limit = np.where(flags == rows.censored, rows.limit, np.where(flags < 0, np.inf, -np.inf))
        rows = replace(rows, response=response, censored=flags.astype(float), limit=limit)
        rows = Redraw(model, model.rows).records(rows, phi, rng)
    density = Density(model.graphs.density, rows, compiled=True)
    # Replicates whose rates had changed places would say nothing of this fit's uncertainty.
    starts = Starts(model, mean.mean(axis=0)[None], mean.mean(axis=0), keep_order=True)
    maximum = approach(model, population, density, starts, rng, Progress())[0].polish(ROUGH / 2)
    if not maximum.converged:
        raise ArithmeticError("The refit did not converge.")
    return maximum.values[population.estimated].tolist()
