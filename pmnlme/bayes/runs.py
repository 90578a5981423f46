"""Runs of ``pm.sample`` that can be continued: with the sweep, or with NUTS."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pmnlme.bayes.effects import sparse_names
from pmnlme.bayes.interrupts import sample_until_interrupted
from pmnlme.bayes.names import level_names
from pmnlme.bayes.options import Options
from pmnlme.bayes.processes import worthwhile_cores
from pmnlme.bayes.sampler.sweep_step import SweepStep
from pmnlme.bayes.sampler.target import Target
from pmnlme.bayes.sampler.tuning import tune
from pmnlme.bayes.specification import Specification
from pmnlme.bayes.trace import new_trace
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Progress

LOG_PRIOR = " log prior"  # ends the names of the variables that hold it
_BURN_IN = 50  # draws


class Run(Protocol):
    """Its draws have the model's documented variables, with the candidates' effects sparse."""

    def first(self) -> xr.DataTree:
        """The draws that the options ask for."""

    def more(self, draws: int, thinning: int) -> xr.DataTree:
        """Further draws, that many times as far apart."""


class SweepRun:
    """The compiled sweep, on a model that was built with no transforms."""

    def __init__(
        self,
        spec: Specification,
        model: pm.Model,
        options: Options,
        rng: np.random.Generator,
        progress: Progress,
    ) -> None:
        self._spec, self._model, self._options, self._rng = spec, model, options, rng
        tuned, chains = tune(Target(spec), rng, progress), options.passed["chains"]
        self._sweeps, self._seconds = (
            tuned.per_draw(options.passed["draws"] * chains),
            tuned.seconds,
        )
        burning = int(np.ceil(tuned.time / 4))
        self._step = SweepStep(model.value_vars, tuned.sweep, self._sweeps, burning, model=model)
        starts = zip(tuned.starts(chains, rng), options.initvals, strict=True)
        self._points = [self._start(self._step.point_at(state), given) for state, given in starts]

    def first(self) -> xr.DataTree:
        """See `Run`."""
        return self._sample({"tune": _BURN_IN} | dict(self._options.passed))

    def more(self, draws: int, thinning: int) -> xr.DataTree:
        """See `Run`."""
        self._step.sweeps = self._sweeps * thinning
        return self._sample(dict(self._options.passed) | {"draws": draws, "tune": 0})

    def _start(self, point: dict[str, Array], given: Mapping[str, Any]) -> dict[str, Array]:
        point = point | {
            k: np.broadcast_to(x, point[k].shape).astype(point[k].dtype) for k, x in given.items()
        }
        if given and not np.isfinite(self._step.state_at(point).log_density):
            raise ValueError(f"The posterior is zero at the initvals of {listing(given)}.")
        return point

    def _sample(self, settings: dict[str, Any]) -> xr.DataTree:
        count = (settings["tune"] + settings["draws"] * self._step.sweeps) * settings["chains"]
        settings.setdefault(
            "cores", worthwhile_cores(count * self._seconds, settings.get("mp_ctx"))
        )
        trace = new_trace(self._spec, self._model, self._points[0])
        settings |= {
            "step": self._step,
            "trace": trace,
            "initvals": self._points,
            "nuts_sampler": "pymc",
        }
        idata, last = sample_until_interrupted(self._model, self._rng, settings)
        self._points = [last.get(chain, point) for chain, point in enumerate(self._points)]
        for group in {"posterior", "warmup_posterior"}.intersection(idata.children):
            idata[group] = self._documented(idata[group].to_dataset())
        return idata

    def _documented(self, draws: xr.Dataset) -> xr.Dataset:
        """With the model's deterministic variables, but for the candidates' and ``mu``."""
        spec, coords, sample = self._spec, self._model.coords, ("chain", "draw")
        working = spec.read(
            {name: draws[name].to_numpy() for name in spec.variables},
            tuple(draws.sizes[x] for x in sample),
        )
        added: dict[str, Any] = {
            k: ((*sample, spec.dimension(k)), working[..., at]) for k, at in spec.vectors.items()
        }
        for term in (term for term in spec.population.levels if term.grouping.root is not None):
            values = term.grouping.root @ draws[spec.level_variable(term)].to_numpy()
            added[spec.level_effects(term)] = (*sample, *level_names(term.name)), values
        added = {name: each for name, each in added.items() if name not in draws}
        labels = {
            dim: np.array(coords[dim], object)
            for dims, _ in added.values()
            for dim in dims[2:]
            if dim not in draws
        }
        return draws.assign(added).assign_coords(labels)


class NutsRun:
    """The steps that PyMC assigns: NUTS, and `SpikeSlabStep` for any candidates."""

    def __init__(
        self, spec: Specification, model: pm.Model, options: Options, rng: np.random.Generator
    ) -> None:
        self._model, self._rng, self._settings = model, rng, dict(options.passed)
        shown, dense = [each.name for each in model.unobserved_RVs], set[str]()
        with model:
            for j, searched in spec.searched.items():
                if not searches(model, spec, j):
                    continue
                beta, room = model[spec.candidate_names(j)[2]], min(searched.pool.matrix.shape)
                (which, value), at = sparse_names(spec, j), pt.nonzero(beta)[0]
                pm.Deterministic(
                    which, pt.full((room,), -1, "int32")[: at.size].set(at.astype("int32"))
                )
                pm.Deterministic(value, pt.zeros(room)[: at.size].set(beta[at]))
                shown, dense = [*shown, which, value], dense | set(spec.candidate_names(j))
            effects = {spec.name("phi"), *map(spec.level_variable, spec.population.levels), *dense}
            rows = {"subject", *(level_names(x.name)[0] for x in spec.population.levels)}
            for each in list(model.free_RVs):
                if each.name in effects or rows.intersection(
                    model.named_vars_to_dims.get(each.name, ())
                ):
                    continue
                logp, at = pm.logp(each, each, warn_rvs=False).sum(), spec.variables.get(each.name)
                if (
                    (param := spec.model.params.get(each.name))
                    and at is not None
                    and not spec.stated[at]
                ):
                    logp += param.log_slope(param.symbolic_working(each))
                shown.append(pm.Deterministic(each.name + LOG_PRIOR, logp).name)
        self._settings["var_names"] = [
            name for name in shown if name not in dense - set(options.var_names)
        ]
        self._settings.setdefault("cores", worthwhile_cores(np.inf, None))
        if any(options.initvals):
            by_chain = self._settings["nuts_sampler"] == "pymc"
            self._settings["initvals"] = options.initvals if by_chain else options.initvals[0]

    def first(self) -> xr.DataTree:
        """See `Run`."""
        return sample_until_interrupted(self._model, self._rng, self._settings)[0]

    def more(self, draws: int, thinning: int) -> xr.DataTree:
        """See `Run`. NUTS is tuned afresh."""
        settings = self._settings | {"draws": draws * thinning, "discard_tuned_samples": True}
        idata = sample_until_interrupted(self._model, self._rng, settings)[0]
        for group in ("posterior", "sample_stats"):
            idata[group] = thinned(idata[group].to_dataset(), thinning)
        return idata


def thinned(group: xr.Dataset, step: int) -> xr.Dataset:
    """Every `step`-th draw, marked as diverging if it or any that was dropped before it did."""
    kept = group.isel(draw=slice(step - 1, None, step))
    if "diverging" in group:
        flags = group["diverging"].to_numpy()[:, : kept.sizes["draw"] * step]
        kept["diverging"] = kept["diverging"].copy(
            data=flags.reshape(len(flags), -1, step).any(axis=2)
        )
    return kept


def searches(model: pm.Model, spec: Specification, param: int) -> bool:
    """Whether a parameter's candidates still have their spike and slab."""
    return any(each.name == spec.candidate_names(param)[0] for each in model.free_RVs)
