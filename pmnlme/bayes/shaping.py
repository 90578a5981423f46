"""Shape a sampler's draws into a posterior that the reports and ArviZ read."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np
import xarray as xr
from scipy.sparse import csr_array

from pmnlme.bayes import likelihoods
from pmnlme.bayes.effects import effects_group, often_in, take_effects, with_rows
from pmnlme.bayes.names import DIMENSIONS, SAMPLE
from pmnlme.bayes.posterior import HIDDEN, by_chain, population_of, subjects_first
from pmnlme.bayes.specification import Specification
from pmnlme.likelihood.level_estimates import components
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.arviz_internals import leave_out_unless_named
from pmnlme.runtime.running import Progress
from pmnlme.selection.result import describe_adjustments

DRAWN = ("posterior", "warmup_posterior")
_MOST_CONSTANT = 500_000  # values of the candidates that are kept with the draws


def shaped(
    raw: xr.DataTree, spec: Specification, shrunk: Mapping[int, bool]
) -> tuple[xr.DataTree, dict[int, csr_array]]:
    """A copy with the rows of `summary` and the group ``effects``; and the effects by parameter.

    `shrunk` is as for `effects_group`.
    """
    idata, effects, shown = raw.copy(), {}, None
    for group in filter(raw.children.__contains__, DRAWN):
        draws, own = take_effects(by_chain(raw[group].to_dataset()), spec)
        if shown is None:
            effects, shown = own, often_in(own)
            if own:
                idata["effects"] = effects_group(draws, spec, own, shrunk)
        for name, at in spec.variables.items():
            if isinstance(at, int) and at < len(spec.far) and spec.far[at] and name in draws:
                label = spec.population.labels[at]
                draws[label] = SAMPLE, spec.model.params[label].natural(draws[name].to_numpy())
        idata[group] = subjects_first(with_rows(draws, spec, own, shown) if own else draws)
    model, posterior = spec.model, idata["posterior"]
    names = [*model.template.params, *map(spec.name, DIMENSIONS), *model.observation.params]
    own_names = library_names(spec)
    names += [
        str(x) for x, each in posterior.data_vars.items() if each.ndim == 2 and x not in own_names
    ]
    idata.attrs["quantities"] = "\n".join(dict.fromkeys(filter(posterior.__contains__, names)))
    return idata, effects


def library_names(spec: Specification) -> set[str]:
    """The variables of the generated model."""
    names = {*spec.variables, *spec.vectors, *spec.model.params, spec.name("phi"), spec.name("mu")}
    for term in spec.population.levels:
        names |= {spec.level_variable(term), spec.level_effects(term)}
    return names.union(*map(spec.candidate_names, spec.searched))


def add_notes(idata: xr.DataTree, spec: Specification, held: Mapping[str, float]) -> None:
    """What was added to the model, set aside or held."""
    if added := describe_adjustments(spec.pilot.adjustments):
        idata.attrs["adjustments"] = "\n".join(added)
    if reasons := spec.pilot.candidates.set_aside:
        idata["set_aside"] = xr.Dataset(
            {"reason": ("covariate", np.array(list(reasons.values()), object))},
            {"covariate": np.array(list(reasons), object)},
        )
    if held:
        idata["held"] = xr.Dataset(
            {"value": ("quantity", np.array(list(held.values()), float))},
            {"quantity": np.array(list(held), object)},
        )


def add_variances(idata: xr.DataTree, spec: Specification) -> None:
    """Each level's variance of each parameter, in a model with levels."""
    if not spec.model.levels:
        return
    estimates, posterior = population_of(idata, spec.model), idata["posterior"].to_dataset()
    chols = zip(spec.population.random_terms, [estimates.chol, *estimates.level_chols], strict=True)
    omegas = np.hstack([np.linalg.norm(x[:, term.random], axis=2) for term, x in chols])
    index, values = components(spec.population, omegas)
    own = (
        (*SAMPLE, "variance_of"),
        values.reshape(posterior.sizes["chain"], posterior.sizes["draw"], -1),
    )
    posterior = posterior.assign({spec.name("variance"): own})
    idata["posterior"] = posterior.assign_coords(variance_of=list(map(" | ".join, index)))


def add_checks(
    idata: xr.DataTree,
    spec: Specification,
    log_likelihood: str | None,
    posterior_predictive: bool,
    rng: np.random.Generator,
    progress: Progress,
) -> None:
    """The log-likelihood and the replicated data."""
    estimates, name = population_of(idata, spec.model), spec.name("y")
    rows = {"obs": np.arange(spec.model.data.n_obs)}
    scored = log_likelihood == "observation"
    logp, replicates = likelihoods.by_observation(
        idata, estimates, scored, rng if posterior_predictive else None
    )
    if scored:
        idata["log_likelihood"] = likelihoods.labelled(idata, name, logp, rows)
    elif log_likelihood:
        idata["log_likelihood"] = likelihoods.by_subject(idata, estimates, name, progress)
    if posterior_predictive:
        idata["posterior_predictive"] = likelihoods.labelled(idata, name, replicates, rows)


def log_prior_group(
    draws: xr.Dataset, spec: Specification, effects: Mapping[int, csr_array]
) -> xr.Dataset:
    """The log prior of each of the population's free variables."""
    shape = draws.sizes["chain"], draws.sizes["draw"]
    values = {name: draws[name].to_numpy() for name in spec.variables}
    at_zero: Array = np.zeros((*shape, len(spec.population.names)))
    for j, own in effects.items():
        at_zero[..., j] = -(own @ spec.searched[j].pool.centre).reshape(shape)
    found = spec.log_priors(spec.read(values, shape), at_zero)
    return xr.Dataset(
        {k: (SAMPLE, x) for k, x in found.items()}, {x: draws[x].to_numpy() for x in SAMPLE}
    )


def tidy(idata: xr.DataTree, spec: Specification, asked: Collection[str]) -> None:
    """Have ArviZ show only the rows of `summary`, the user's own variables and those `asked` for.

    The others stay, as PyMC needs them to predict, but for what is large and can be made again.
    """
    leave_out_unless_named(HIDDEN)
    hidden = {*library_names(spec), *[spec.name("variance")] * bool(spec.model.levels)} - {
        *idata.attrs["quantities"].split("\n"),
        *asked,
    }
    unwanted = hidden & {spec.name("mu"), *(spec.candidate_names(j)[2] for j in spec.searched)}
    for group in filter(idata.children.__contains__, DRAWN):
        draws: Any = idata[group].to_dataset().drop_vars(unwanted, errors="ignore").copy()
        for name in hidden.intersection(draws):
            draws[name].attrs[HIDDEN] = 1
        idata[group] = _without_idle_dimensions(draws)
    if "constant_data" in idata.children:
        constant = idata["constant_data"].to_dataset()
        large = [
            name
            for name, each in constant.data_vars.items()
            if each.ndim == 2 and each.size > _MOST_CONSTANT
        ]
        constant = _without_idle_dimensions(constant.drop_vars(large))
        if spec.searched and len(at := spec.population.where("beta")):
            constant.coords["stated_effect"] = spec.entries(at)
        idata["constant_data"] = constant


def _without_idle_dimensions(group: xr.Dataset) -> xr.Dataset:
    used = {dim for each in group.data_vars.values() for dim in each.dims}
    return group.drop_dims(set(group.dims) - used - {"chain", "draw"})
