"""Run PyMC's samplers on a built model, and shape what they return."""

import os
import warnings
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr

from pmnlme.bayes import likelihoods
from pmnlme.bayes.build import Builder
from pmnlme.bayes.inclusion import inclusion_tables
from pmnlme.bayes.posterior import population_of, remember, visited_effects
from pmnlme.bayes.step import SpikeSlabStep
from pmnlme.data.cells import Array, listing
from pmnlme.model.running import Progress

_SHOWN = 0.05  # the share of draws that earns a candidate a place in `beta`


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
        # nutpie takes one start and scatters its chains around it.
        starts = (
            [_start(builder, rng, 2.0) for _ in range(chains)]
            if builder.plans
            else _start(builder, rng, 0)
        )
        settings = {"initvals": starts, "var_names": kept, "compute_convergence_checks": False}
        # PyMC would use half of the processors, taking the rest for hyperthreads.
        settings["cores"] = min(chains, os.cpu_count() or 1)
        if builder.plans:
            settings["step"] = _steps(builder, starts, options)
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
    coef = structure.unpack(builder.base.theta)[0]
    coef = rng.multivariate_normal(coef, scatter**2 * builder.covariance, check_valid="ignore")
    values = np.linalg.solve(builder.to_user, structure.to_user @ coef)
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
    free = {each.name for each in builder.pymc.free_RVs}
    return {name: np.asarray(value) for name, value in start.items() if name in free}


def finish(
    idata: xr.DataTree,
    builder: Builder,
    rng: np.random.Generator,
    log_likelihood: str | None,
    posterior_predictive: bool,
    progress: Progress,
) -> xr.DataTree:
    """Add the candidates' tables, the log-likelihood and replicated data."""
    model, name = builder.model, builder.name("y")
    if builder.plans:
        _gather_effects(idata, builder)
    population = population_of(idata, model)
    if builder.plans:
        plans = {builder.structure.names[j]: plan for j, plan in builder.plans.items()}
        for group, table in inclusion_tables(idata, population, plans).items():
            idata[group] = table
    if builder.candidates.set_aside:
        reasons = builder.candidates.set_aside
        idata["set_aside"] = xr.Dataset(
            {"reason": ("covariate", np.array(list(reasons.values()), object))},
            {"covariate": np.array(list(reasons), object)},
        )
    if held := model.held_values:
        idata["held"] = xr.Dataset(
            {"value": ("quantity", np.array(list(held.values()), float))},
            {"quantity": np.array(list(held), object)},
        )
    sizes = idata["posterior"].sizes
    coords = {
        "chain": idata["posterior"]["chain"].to_numpy(),
        "draw": idata["posterior"]["draw"].to_numpy(),
    }

    def add(group: str, values: Array, dim: str) -> None:
        labels = {dim: np.array(builder.pymc.coords[dim])}
        shaped = values.reshape(sizes["chain"], sizes["draw"], -1)
        idata[group] = xr.Dataset({name: (("chain", "draw", dim), shaped)}, coords | labels)

    if log_likelihood == "subject":
        add(
            "log_likelihood",
            likelihoods.by_subject(idata, population, builder.base, progress),
            "subject",
        )
    elif log_likelihood:
        add("log_likelihood", likelihoods.by_observation(idata, population), "obs")
    if posterior_predictive:
        add("posterior_predictive", likelihoods.replicates(idata, population, rng), "obs")
    idata.attrs["quantities"] = "\n".join(_quantities(idata, builder))
    remember(idata, model)
    _check(idata)
    return idata


def _quantities(idata: xr.DataTree, builder: Builder) -> list[str]:
    """The posterior variables that `summary` shows, in its order."""
    model = builder.model
    names = [
        *model.template.params,
        *map(builder.name, ("beta", "omega", "corr")),
        *model.observation.params,
    ]
    return [name for name in names if name in idata["posterior"]]


def _gather_effects(idata: xr.DataTree, builder: Builder) -> None:
    """Move the sparse draws to a group of their own, and the likely candidates into `beta`."""
    posterior = idata["posterior"].to_dataset()
    which, value, visited, dropped = [], [], [], []
    for j, plan in builder.plans.items():
        design, param = plan.regressors.pool.design, builder.structure.names[j]
        keys = [f"{builder.name(f'beta_{param}')} {key}" for key in ("which", "value")]
        at = posterior[keys[0]].to_numpy()
        used = max(1, (at >= 0).sum(axis=2).max())
        at, columns = at[..., :used], np.unique(at[at >= 0])
        which.append(np.where(at >= 0, len(visited) + np.searchsorted(columns, at), -1))
        value.append(posterior[keys[1]].to_numpy()[..., :used])
        visited += zip(
            [param] * len(columns),
            design.labels[columns],
            design.terms[design.term_of[columns]],
            strict=True,
        )
        dropped += [dim for key in keys for dim in posterior[key].dims[2:]]
    dims, labels = ("chain", "draw", "slot"), np.array(visited, dtype=object).reshape(-1, 3)
    idata["effects"] = xr.Dataset(
        {
            "which": (dims, np.concatenate(which, axis=2)),
            "value": (dims, np.concatenate(value, axis=2)),
        },
        {key: ("visited", labels[:, at]) for at, key in enumerate(("param", "label", "covariate"))},
    )
    effects, name = visited_effects(idata), builder.name("beta")
    shown = np.flatnonzero((effects != 0).mean(axis=0) >= _SHOWN)
    draws = effects[:, shown].toarray().reshape(*which[0].shape[:2], len(shown))
    beta = xr.DataArray(
        draws,
        dims=("chain", "draw", "effect"),
        coords={"effect": [f"{p}, {x}" for p, x, _ in labels[shown]]},
    )
    posterior = posterior.drop_dims(dropped)
    if len(shown):
        beta = (
            xr.concat(
                [
                    posterior[name],
                    beta.assign_coords(chain=posterior["chain"], draw=posterior["draw"]),
                ],
                "effect",
            )
            if name in posterior
            else beta
        )
        posterior = posterior.drop_dims("effect", errors="ignore").assign({name: beta})
    idata["posterior"] = posterior
    constant = idata["constant_data"].to_dataset()
    idata["constant_data"] = constant.drop_dims(
        [f"column_{builder.structure.names[j]}" for j in builder.plans]
    )


def _check(idata: xr.DataTree) -> None:
    """Warn of divergences and of chains that disagree."""
    from arviz_stats import rhat

    problems = []
    if divergences := int(idata["sample_stats"]["diverging"].sum()):
        problems.append(f"There were {divergences} divergences; try target_accept=0.95.")
    if idata["posterior"].sizes["chain"] > 1:
        found = rhat(idata, var_names=idata.attrs["quantities"].split("\n")).to_dataset()
        if high := [name for name, value in found.items() if (value > 1.02).any()]:
            problems.append(f"R-hat is above 1.02 for {listing(high)}; try more draws.")
    if "groups" in idata.children and (idata["groups"]["chain_range"] > 0.15).any():
        problems.append(
            "The chains disagree on which candidates are in; see inclusion_groups, and try more draws."
        )
    if problems:
        warnings.warn(" ".join(problems), stacklevel=4)
