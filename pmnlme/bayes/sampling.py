"""Run PyMC's samplers on a built model."""

import os
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pmnlme.bayes.build import Builder
from pmnlme.bayes.step import SpikeSlabStep
from pmnlme.data.cells import Array


def run(
    builder: Builder, rng: np.random.Generator, chains: int, options: dict[str, Any]
) -> xr.DataTree:
    """Sample, keeping only the few non-zero effects of each draw."""
    model, dense = builder.pymc, {builder.name("expected"), builder.name("chol")}
    with model:
        for j, plan in builder.plans.items():
            pool, name = plan.regressors.pool, builder.name(f"beta_{builder.structure.names[j]}")
            dense |= {name, plan.names["included"], plan.names["slab"]}
            at, room = pt.nonzero(model[name])[0], min(pool.matrix.shape)
            pm.Deterministic(
                f"{name} which", pt.full((room,), -1, "int32")[: at.size].set(at.astype("int32"))
            )
            pm.Deterministic(f"{name} value", pt.zeros(room)[: at.size].set(model[name][at]))
        kept = [
            each.name for each in [*model.free_RVs, *model.deterministics] if each.name not in dense
        ]
        # PyMC would use half of the processors, taking the rest for hyperthreads.
        cores = min(chains, os.cpu_count() or 1)
        settings: dict[str, Any] = {
            "var_names": kept,
            "cores": cores,
            "compute_convergence_checks": False,
        }
        if builder.plans or options.get("nuts_sampler", "nutpie") != "nutpie":
            settings["initvals"] = starts = [_start(builder, rng, 2.0) for _ in range(chains)]
            if builder.plans:
                settings["step"] = _steps(builder, starts, options)
        elif options.keys().isdisjoint({"step", "init", "initvals", "callback", "trace"}):
            # nutpie scatters its chains by 1 around one start, which suits only the variables
            # that have no units: the subjects' values, and omega and its correlations.
            names = tuple(map(builder.name, ("phi", "omega", "partial_corr")))
            unitless = {
                each
                for each in model.free_RVs
                if each.name.startswith(names) and each.name not in builder.model.params
            }
            settings |= {"initvals": _start(builder, rng, 0), "nuts_sampler": "nutpie"}
            options["compile_kwargs"] = {"jitter_rvs": unitless} | options.get("compile_kwargs", {})
        return pm.sample(chains=chains, random_seed=rng, **(settings | options))


def _steps(builder: Builder, starts: Any, options: dict[str, Any]) -> Any:
    """The spike-and-slab step, and NUTS with the fit's scales as its first mass matrix."""
    from pymc.step_methods.hmc.quadpotential import QuadPotentialDiagAdapt

    model = builder.pymc
    variables = [
        model.rvs_to_values[each] for each in model.free_RVs if not hasattr(each.owner.op, "plan")
    ]
    point = pm.initial_point.make_initial_point_fn(
        model=model, overrides=starts[0], jitter_rvs=set(), return_transformed=True
    )(0)
    variance = {
        each.name: np.full(point[each.name].shape, 1.0 if each.ndim == 2 else 0.01)
        for each in variables
    }
    change = np.linalg.solve(builder.to_user, builder.structure.to_user)
    errors = np.diag(change @ builder.covariance @ change.T)
    for place, error in zip(builder.coefficients, errors, strict=True):
        if place.variable in variance:
            variance[place.variable][place.index] = error
    mean, diagonal = (
        np.concatenate([each[v.name].ravel() for v in variables]) for each in (point, variance)
    )
    potential = QuadPotentialDiagAdapt(len(mean), mean, diagonal, 10)
    tuning = options.pop("nuts", {}) | (
        {"target_accept": options.pop("target_accept")} if "target_accept" in options else {}
    )
    indicators = SpikeSlabStep([each for each in model.value_vars if each not in variables])
    nuts = pm.NUTS(variables, potential=potential, initial_point=point, **tuning)
    # One step loads the compiled code here, so that the chains' processes need not each do so.
    for step in (indicators, nuts):
        step.step(point)
    nuts.reset_tuning()
    return [indicators, nuts]


def _start(builder: Builder, rng: np.random.Generator, scatter: float) -> dict[str, Array]:
    """The quick fit, moved by `scatter` standard errors, with a random candidate or two in."""
    structure, priors = builder.structure, builder.model.checked_priors.given
    coef = rng.multivariate_normal(
        builder.coef, scatter**2 * builder.covariance, check_valid="ignore"
    )
    user, fitted = structure.to_user @ coef, builder.anchor.effects()
    for at, label in enumerate(structure.coef_labels[: structure.n_typical]):
        if label in priors:  # it is sampled at zero candidates, not at their means
            user[at] += fitted[label] - structure.to_user[at] @ builder.coef
    values = np.linalg.solve(builder.to_user, user)
    start: dict[str, Any] = {}

    def within(label: str, value: Any) -> Any:
        low, high = priors[label].support if label in priors else (-np.inf, np.inf)
        margin = 0.02 * min(high - low, abs(value))
        return np.clip(value, low + margin, high - margin)

    for place, label, value in zip(
        builder.coefficients, structure.coef_labels, values, strict=True
    ):
        value = within(label, place.natural.natural(value) if place.natural else value)
        start[place.variable] = (
            np.append(start.get(place.variable, []), value) if place.index else value
        )
    names = [structure.names[j] for j in structure.random]
    omega = np.sqrt(builder.base.between_variance[structure.random])
    omega *= np.exp(scatter * rng.standard_normal(len(names)) / np.sqrt(2 * len(structure.design)))
    start[builder.name("omega")] = omega
    start |= {
        builder.name(f"omega_{name}"): within(f"omega[{name}]", sd)
        for name, sd in zip(names, omega, strict=True)
    }
    for plan in builder.plans.values():
        pool = plan.regressors.pool
        start[plan.names["included"]] = (rng.random(len(pool)) < 1 / (len(pool) + 1)).astype(
            np.int64
        )
        start[plan.names["slab"]] = (
            0.01 * np.sqrt(plan.regressors.slab) * rng.standard_normal(len(pool.matrix))
        )
        for term in (term for param, term in builder.anchor.support if param == plan.param):
            own, name = pool.design.columns([term]), structure.names[plan.param]
            effects = [fitted[f"beta[{name}, {label}]"] for label in pool.design.labels[own]]
            start[plan.names["included"]][term] = 1
            start[plan.names["slab"]][own] = effects * pool.spread[own]
    free = {each.name for each in builder.pymc.free_RVs}
    return {name: np.asarray(value) for name, value in start.items() if name in free}
