"""Shape the samplers' draws into the result of `sample`."""

import warnings

import numpy as np
import xarray as xr

from pmnlme.bayes import likelihoods
from pmnlme.bayes.build import Builder
from pmnlme.bayes.counts import OFTEN
from pmnlme.bayes.inclusion import add_inclusion
from pmnlme.bayes.posterior import VECTORS, population_of, remember, subjects_first, visited_effects
from pmnlme.bayes.sampling import sparse_names
from pmnlme.likelihood.level_estimates import components
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Progress
from pmnlme.selection.result import describe_adjustments

_DRAWN = ("posterior", "warmup_posterior")


def finish(
    idata: xr.DataTree,
    builder: Builder,
    rng: np.random.Generator,
    log_likelihood: str | None,
    posterior_predictive: bool,
    progress: Progress,
) -> None:
    """Add the candidates' tables, the log-likelihood and replicated data."""
    model, name = builder.model, builder.name("y")
    if builder.searches:
        _gather_effects(idata, builder)
    for group in filter(idata.children.__contains__, _DRAWN):
        idata[group] = subjects_first(idata[group].to_dataset())
    idata.attrs["quantities"] = "\n".join(_quantities(idata, builder))
    estimates = population_of(idata, model)
    if builder.searches:
        searches = {builder.population.names[j]: search for j, search in builder.searches.items()}
        add_inclusion(idata, estimates, searches)
    if added := describe_adjustments(builder.pilot.adjustments):
        idata.attrs["adjustments"] = "\n".join(added)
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

    if model.levels:
        chols = zip(
            builder.population.random_terms, [estimates.chol, *estimates.level_chols], strict=True
        )
        index, values = components(
            builder.population,
            np.hstack([np.linalg.norm(x[:, term.random], axis=2) for term, x in chols]),
        )
        own = ("chain", "draw", "component"), values.reshape(sizes["chain"], sizes["draw"], -1)
        posterior = idata["posterior"].to_dataset().assign({builder.name("variance"): own})
        idata["posterior"] = posterior.assign_coords(component=list(map(" | ".join, index)))
    if log_likelihood == "subject":
        add(
            "log_likelihood",
            likelihoods.by_subject(idata, estimates, builder.base, progress),
            "subject",
        )
    elif log_likelihood:
        add("log_likelihood", likelihoods.by_observation(idata, estimates), "obs")
    if posterior_predictive:
        add("posterior_predictive", likelihoods.replicates(idata, estimates, rng), "obs")
    remember(idata, model)


def _quantities(idata: xr.DataTree, builder: Builder) -> list[str]:
    """The posterior variables that `summary` shows, in its order."""
    model = builder.model
    names = [
        *model.template.params,
        *map(builder.name, VECTORS),
        *model.observation.params,
    ]
    return [name for name in names if name in idata["posterior"]]


def _gather_effects(idata: xr.DataTree, builder: Builder) -> None:
    """Move the sparse draws to a group of their own, and the likely candidates into `beta`."""
    posterior = idata["posterior"].to_dataset()
    which, value, visited = [], [], list[tuple[str, str, str]]()
    sources: list[tuple[list[str], int]] = []  # each visited column's variables, and its number
    for j, search in builder.searches.items():
        design, param = search.regression.pool.design, builder.population.names[j]
        keys = sparse_names(builder, j)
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
        sources += [(keys, column) for column in columns]
    dims, labels = ("chain", "draw", "slot"), np.array(visited, dtype=np.object_).reshape(-1, 3)
    idata["effects"] = xr.Dataset(
        {
            "which": (dims, np.concatenate(which, axis=2)),
            "value": (dims, np.concatenate(value, axis=2)),
        },
        {dim: posterior[dim].to_numpy() for dim in dims[:2]}
        | {
            key: ("visited", labels[:, at])
            for at, key in enumerate(("param", "label", "covariate"))
        },
    )
    effects, name = visited_effects(idata), builder.name("beta")
    shown = np.flatnonzero((effects != 0).sum(axis=0) / effects.shape[0] >= OFTEN)
    for group in filter(idata.children.__contains__, _DRAWN):
        draws = idata[group].to_dataset()
        if len(shown):
            dense = [
                np.where(draws[keys[0]] == column, draws[keys[1]], 0).sum(axis=2)
                for keys, column in (sources[at] for at in shown)
            ]
            beta = xr.DataArray(
                np.stack(dense, axis=2),
                {dim: draws[dim] for dim in dims[:2]}
                | {"effect": [f"{param}, {label}" for param, label, _ in labels[shown]]},
                ("chain", "draw", "effect"),
            )
            beta = xr.concat([draws[name], beta], "effect") if name in draws else beta
            draws = draws.drop_dims("effect", errors="ignore").assign({name: beta})
        idata[group] = draws.drop_dims(
            [draws[key].dims[2] for j in builder.searches for key in sparse_names(builder, j)]
        )
    # The candidates' matrices go, unless their effects were asked for in full.
    matrices = {f"column_{builder.population.names[j]}" for j in builder.searches}
    constant = idata["constant_data"].to_dataset()
    idata["constant_data"] = constant.drop_dims(matrices - set(posterior.dims))


def check(idata: xr.DataTree) -> None:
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
        warnings.warn(" ".join(problems), stacklevel=3)
