"""Shape the samplers' draws into the result of `sample`."""

import warnings

import numpy as np
import xarray as xr

from pmnlme.bayes import likelihoods
from pmnlme.bayes.build import Builder
from pmnlme.bayes.inclusion import inclusion_tables
from pmnlme.bayes.posterior import population_of, remember, visited_effects
from pmnlme.data.cells import Array, listing
from pmnlme.model.running import Progress

_SHOWN = 0.05  # the share of draws that earns a candidate a place in `beta`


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
    which, value, visited, dropped = [], [], list[tuple[str, str, str]](), []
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
    dims, labels = ("chain", "draw", "slot"), np.array(visited, dtype=np.object_).reshape(-1, 3)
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
            "The chains disagree on which candidates are in; see inclusion_groups, "
            "and try more draws."
        )
    stats = idata["sample_stats"]
    if "support_accepted" in stats and stats["support_accepted"].mean("draw").min() < 0.05:
        problems.append("The candidates' effects barely moved, so do not trust them.")
    if problems:
        warnings.warn(" ".join(problems), stacklevel=4)
