"""Sample a generated model until it has converged, and finish the result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmnlme.bayes import groups
from pmnlme.bayes.convergence import unconverged
from pmnlme.bayes.edited import adopt
from pmnlme.bayes.effects import with_dense
from pmnlme.bayes.inclusion import add_inclusion
from pmnlme.bayes.interrupts import INTERRUPTED
from pmnlme.bayes.options import Options
from pmnlme.bayes.posterior import RESAMPLED, UNUSABLE, population_of, remember
from pmnlme.bayes.runs import LOG_PRIOR, Run
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Progress

LONGEST = 16  # times the first run
_MARGIN = 1.1  # so that rounding in another program's diagnostics cannot cross a limit


def check_names(model: pm.Model, spec: Specification, options: Options) -> None:
    """Refuse `var_names` and `initvals` that the model does not have."""
    known, free = ([each.name for each in x] for x in (model.unobserved_RVs, model.free_RVs))
    if wrong := set(options.var_names) - {*known, *[spec.name("beta")] * bool(spec.searched)}:
        raise ValueError(f"var_names has {listing(wrong)}; the model has {listing(known, 40)}.")
    for name, value in (item for each in options.initvals for item in each.items()):
        if name not in [*free, *map(str, model.value_vars)]:
            raise ValueError(
                f"initvals names {name!r}, but the sampled variables are {listing(free, 40)}."
            )
        dims = model.named_vars_to_dims.get(name, ())
        shape = tuple(len(model.coords[dim]) for dim in dims)
        if dims and np.ndim(value) and np.shape(value) != shape:
            raise ValueError(
                f"initvals gives {name!r} the shape {np.shape(value)}, but it has {shape}, for "
                f"{listing(model.coords[dims[-1]])}. With adjust=False no random effect is added."
            )


def until_converged(
    run: Run, spec: Specification, options: Options, shrunk: Mapping[int, bool]
) -> xr.DataTree:
    """Double the length of the chains while that is needed, keeping every other draw."""
    raw, thinning, draws = run.first(), 1, options.passed["draws"]
    while options.automatic and thinning < LONGEST and not raw.attrs.get(INTERRUPTED):
        if not unconverged(groups.shaped(_without_log_prior(raw), spec, shrunk)[0], _MARGIN):
            break
        try:
            more = run.more(draws // 2, 2 * thinning)
        except KeyboardInterrupt:
            break
        if more.attrs.get(INTERRUPTED):
            break
        thinning *= 2
        for group in ("posterior", "sample_stats"):
            parts = [raw[group].to_dataset().isel(draw=slice(1, None, 2)), more[group].to_dataset()]
            raw[group] = xr.concat(parts, "draw", data_vars="minimal").assign_coords(
                draw=np.arange(draws)
            )
    raw.attrs.pop(INTERRUPTED, None)
    raw.attrs["thinning"] = thinning
    return raw


def finish(
    raw: xr.DataTree,
    spec: Specification,
    options: Options,
    edited: bool,
    posterior_predictive: bool,
    rng: np.random.Generator,
    progress: Progress,
) -> xr.DataTree:
    """The result of `sample`."""
    draws, asked = raw["posterior"].to_dataset(), options.var_names
    logs = {
        name: str(name).removesuffix(LOG_PRIOR) for name in draws if str(name).endswith(LOG_PRIOR)
    }
    raw = _without_log_prior(raw)
    if edited:
        idata = adopt(raw, asked)
    else:
        idata, effects = groups.shaped(raw, spec, dict.fromkeys(spec.searched, False))
        idata["posterior"] = with_dense(idata["posterior"].to_dataset(), spec, effects, asked, rng)
        groups.add_notes(idata, spec)
        groups.add_variances(idata, spec)
        if spec.searched:
            add_inclusion(idata, spec, population_of(idata, spec.model))
        _add_means(idata, spec, asked)
        groups.tidy(idata, spec, asked)
        remember(idata, spec.model)
    idata["log_prior"] = (
        draws[list(logs)].rename(logs)
        if logs or edited
        else groups.log_prior_group(draws, spec, effects)
    )
    if UNUSABLE not in idata.attrs:
        kind = (
            None
            if RESAMPLED in idata.attrs and options.log_likelihood == "subject"
            else options.log_likelihood
        )
        groups.add_checks(idata, spec, kind, posterior_predictive, rng, progress)
    return idata


def _without_log_prior(raw: xr.DataTree) -> xr.DataTree:
    found = raw.copy()
    for group in filter(raw.children.__contains__, groups.DRAWN):
        draws = raw[group].to_dataset()
        found[group] = draws.drop_vars([name for name in draws if str(name).endswith(LOG_PRIOR)])
    return found


def _add_means(idata: xr.DataTree, spec: Specification, asked: Sequence[str]) -> None:
    """``mu``, for each subject, if it was asked for and the sampler did not store it."""
    draws: Any = idata["posterior"].to_dataset()
    if (name := spec.name("mu")) in asked and name not in draws:
        phi, mean = draws[spec.name("phi")], population_of(idata, spec.model).given_groups()
        idata["posterior"] = draws.assign(
            {name: (phi.dims, mean[..., spec.population.random].reshape(phi.shape))}
        )
