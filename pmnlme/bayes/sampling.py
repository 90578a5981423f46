"""Run PyMC's samplers on a built model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pmnlme.bayes.build import Builder
from pmnlme.bayes.interrupts import sample_until_interrupted
from pmnlme.bayes.options import Options
from pmnlme.bayes.step import SpikeSlabStep
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.pymc_internals import QuadPotentialDiagAdapt, make_initial_point_fn


def run(builder: Builder, rng: np.random.Generator, options: Options) -> xr.DataTree:
    """Sample, keeping only the few non-zero effects of each draw."""
    with builder.pymc as model:
        settings = {**options.passed, "var_names": _stored(builder, options.var_names)}
        # nutpie refuses a start where a gradient is exactly zero, as a change point's is at the
        # fit.
        scatter = 0 if settings["nuts_sampler"] == "nutpie" else 2.0
        starts = [
            _start(builder, rng, scatter or 1e-3) | _checked(model, each)
            for each in options.initvals
        ]
        if scatter:
            settings["initvals"] = starts
        else:
            # nutpie scatters its chains by 1 around one start, which suits only the variables
            # that have no units: the subjects' values, and omega and its correlations.
            names = tuple(map(builder.name, ("phi", "omega", "level_omega", "partial_corr")))
            names += tuple(builder.random.level_variables(x)[0] for x in builder.random.levels)
            unitless = {
                each
                for each in model.free_RVs
                if each.name.startswith(names)
                and each.name not in (*builder.model.params, *options.initvals[0])
            }
            settings["initvals"] = starts[0]
            settings["compile_kwargs"] = {"jitter_rvs": unitless} | settings["compile_kwargs"]
        if builder.searches:
            settings["step"] = _steps(
                builder, starts, settings.pop("nuts"), settings["compile_kwargs"]
            )
        # PyMC spawns its chains' generators, which not every generator allows.
        idata = sample_until_interrupted(random_seed=int(rng.integers(2**62)), **settings)
        if options.log_prior:
            chosen = None if options.log_prior is True else options.log_prior
            pm.stats.compute_log_prior(idata, var_names=chosen, progressbar=False)
        return idata


def sparse_names(builder: Builder, param: int) -> list[str]:
    """The variables that hold a parameter's non-zero effects: their columns, and their values."""
    name = builder.name(f"beta_{builder.population.names[param]}")
    return [f"{name} which", f"{name} value"]


def _stored(builder: Builder, asked: list[str]) -> list[str]:
    """The variables to store: those `asked` for, and all that do not grow with the candidates."""
    model, dense = builder.pymc, {builder.name("expected"), builder.name("chol")}
    dense |= {builder.random.level_variables(each)[1] for each in builder.random.levels}
    known = [each.name for each in model.unobserved_RVs]
    if wrong := set(asked) - {*known, *[builder.name("beta")] * bool(builder.searches)}:
        raise ValueError(f"var_names has {listing(wrong)}; the model has {listing(known, 40)}.")
    for j, search in builder.searches.items():
        pool, name = search.regression.pool, builder.name(f"beta_{builder.population.names[j]}")
        dense |= {name, search.names["included"], search.names["slab"]}
        at, room = pt.nonzero(model[name])[0], min(pool.matrix.shape)
        which, value = sparse_names(builder, j)
        pm.Deterministic(which, pt.full((room,), -1, "int32")[: at.size].set(at.astype("int32")))
        pm.Deterministic(value, pt.zeros(room)[: at.size].set(model[name][at]))
    return [each.name for each in model.unobserved_RVs if each.name not in dense - set(asked)]


def _checked(model: pm.Model, initvals: dict[str, Any]) -> dict[str, Any]:
    """The user's starts, if they are for variables that are sampled."""
    free = [each.name for each in model.free_RVs]
    if wrong := [key for key in initvals if key not in [*free, *map(str, model.value_vars)]]:
        raise ValueError(
            f"initvals names {listing(wrong)}, but the variables that are sampled are "
            f"{listing(free, 40)}."
        )
    for name, value in initvals.items():
        dims = model.named_vars_to_dims.get(name, ())
        shape = tuple(len(model.coords[dim]) for dim in dims)
        if dims and np.ndim(value) and np.shape(value) != shape:
            raise ValueError(
                f"initvals gives {name!r} the shape {np.shape(value)}, but it has {shape}, for "
                f"{listing(model.coords[dims[-1]])}. With adjust=False no random effect is added."
            )
    return initvals


def _steps(
    builder: Builder, starts: Any, tuning: dict[str, Any], compile_kwargs: dict[str, Any]
) -> Any:
    """The spike-and-slab step, and NUTS with the fit's scales as its first mass matrix."""
    model = builder.pymc
    variables = [
        model.rvs_to_values[each] for each in model.free_RVs if not hasattr(each.owner.op, "search")
    ]
    point = make_initial_point_fn(
        model=model, overrides=starts[0], jitter_rvs=set(), return_transformed=True
    )(0)
    variance = {
        each.name: np.full(point[each.name].shape, 1.0 if each.ndim == 2 else 0.01)
        for each in variables
    }
    change = builder.sampled.standardise(builder.population.per_unit(np.eye(len(builder.coef))))
    errors = np.diag(change.T @ builder.covariance @ change)
    for place, error in zip(builder.coefficients, errors, strict=True):
        if place.variable in variance:
            variance[place.variable][place.index] = error
    mean, diagonal = (
        np.concatenate([each[v.name].ravel() for v in variables]) for each in (point, variance)
    )
    potential = QuadPotentialDiagAdapt(len(mean), mean, diagonal, 10)
    others = [each for each in model.value_vars if each not in variables]
    indicators = SpikeSlabStep(others, compile_kwargs=compile_kwargs)
    nuts = pm.NUTS(
        variables, potential=potential, initial_point=point, compile_kwargs=compile_kwargs, **tuning
    )
    # One step loads the compiled code here, so that the chains' processes need not each do so.
    for step in (indicators, nuts):
        step.step(point)
    nuts.reset_tuning()
    return [indicators, nuts]


def _start(builder: Builder, rng: np.random.Generator, scatter: float) -> dict[str, Array]:
    """The quick fit, moved by `scatter` standard errors, with a random candidate or two in."""
    population, priors = builder.population, builder.model.checked_priors.given
    coef = rng.multivariate_normal(
        builder.coef, scatter**2 * builder.covariance, check_valid="ignore"
    )
    user, fitted = population.per_unit(coef), builder.pilot.effects()
    for at in population.where("typical"):
        # With a prior it is sampled at zero candidates, not at their means.
        if (label := population.labels[at]) in priors:
            user[at] += fitted[label] - population.per_unit(builder.coef)[at]
    values = builder.sampled.standardise(user)
    start: dict[str, Any] = {}

    def within(label: str, value: Any) -> Any:
        if label not in priors:
            return value
        low, high = priors[label].support
        margin = 0.02 * min(high - low, abs(value))
        return np.clip(value, low + margin, high - margin)

    for place, label, value in zip(
        builder.coefficients, population.coef_labels, values, strict=True
    ):
        value = within(label, place.natural.natural(value) if place.natural else value)
        start[place.variable] = (
            np.append(start.get(place.variable, []), value) if place.index else value
        )
    for name, (labels, omega) in builder.random.starts.items():
        noise = rng.standard_normal(omega.shape) / np.sqrt(2 * len(population.design))
        start[name] = within(labels[0], omega * np.exp(scatter * noise))
    for search in builder.searches.values():
        pool = search.regression.pool
        start[search.names["included"]] = (rng.random(len(pool)) < 1 / (len(pool) + 1)).astype(
            np.int64
        )
        start[search.names["slab"]] = (
            0.01 * np.sqrt(search.regression.slab) * rng.standard_normal(len(pool.matrix))
        )
        for term in (term for param, term in builder.pilot.support if param == search.param):
            own, name = pool.design.columns([term]), population.names[search.param]
            effects = [fitted[f"beta[{name}, {label}]"] for label in pool.design.labels[own]]
            start[search.names["included"]][term] = 1
            start[search.names["slab"]][own] = effects * pool.spread[own]
    free = {each.name for each in builder.pymc.free_RVs}
    return {name: np.asarray(value) for name, value in start.items() if name in free}
