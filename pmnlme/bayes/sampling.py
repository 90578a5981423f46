"""Sample a generated model until it has converged, and finish the result."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pmnlme.bayes import shaping
from pmnlme.bayes.convergence import unconverged
from pmnlme.bayes.edited import adopt
from pmnlme.bayes.effects import with_dense
from pmnlme.bayes.inclusion import add_inclusion
from pmnlme.bayes.interrupts import INTERRUPTED
from pmnlme.bayes.options import Options
from pmnlme.bayes.posterior import UNUSABLE, population_of, remember
from pmnlme.bayes.runs import LOG_PRIOR, Run, thinned
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Progress

LONGEST = 16  # times the first run
_MARGIN = 1.1  # so that rounding in another program's diagnostics cannot cross a limit


def check_options(model: pm.Model, spec: Specification, options: Options) -> None:
    """Refuse those that do not suit this model."""
    known, free = ([each.name for each in x] for x in (model.unobserved_RVs, model.free_RVs))
    if wrong := set(options.var_names) - {*known, *[spec.name("beta")] * bool(spec.searched)}:
        raise ValueError(f"var_names has {listing(wrong)}; the model has {listing(known, 40)}.")
    if (
        options.log_likelihood == "subject"
        and (phi := spec.name("phi")) in known
        and phi not in free
    ):
        raise ValueError(
            f"log_likelihood='subject' needs normal random effects, but {phi} was replaced."
        )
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
    interrupted = raw.attrs.pop(INTERRUPTED, False)
    while options.automatic and thinning < LONGEST and not interrupted:
        if not unconverged(shaping.shaped(_without_log_prior(raw), spec, shrunk)[0], _MARGIN):
            break
        try:
            more = run.more(draws // 2, 2 * thinning)
        except KeyboardInterrupt:
            more = None
        if more is None or INTERRUPTED in more.attrs:
            interrupted = True
            break
        thinning *= 2
        for group in ("posterior", "sample_stats"):
            parts = [thinned(raw[group].to_dataset(), 2), more[group].to_dataset()]
            raw[group] = xr.concat(parts, "draw", data_vars="minimal").assign_coords(
                draw=np.arange(draws)
            )
    if interrupted:
        sizes = raw["posterior"].sizes
        warnings.warn(
            f"Sampling was interrupted. The result holds {sizes['draw']} draws from "
            f"{sizes['chain']} of the {options.passed['chains']} chains.",
            stacklevel=3,
        )
    raw.attrs["thinning"] = thinning
    return raw


def finish(
    raw: xr.DataTree,
    spec: Specification,
    options: Options,
    random: Sequence[str] | None,
    posterior_predictive: bool,
    rng: np.random.Generator,
    progress: Progress,
) -> xr.DataTree:
    """The result of `sample`. For an edited model, `random` names its random variables."""
    draws, asked = raw["posterior"].to_dataset(), options.var_names
    logs = {
        name: str(name).removesuffix(LOG_PRIOR) for name in draws if str(name).endswith(LOG_PRIOR)
    }
    raw = _without_log_prior(raw)
    if random is not None:
        idata = adopt(raw, asked, random)
    else:
        idata, effects = shaping.shaped(raw, spec, dict.fromkeys(spec.searched, False))
        idata["posterior"] = with_dense(idata["posterior"].to_dataset(), spec, effects, asked, rng)
        shaping.add_notes(idata, spec, spec.model.held_values)
        shaping.add_variances(idata, spec)
        if spec.searched:
            add_inclusion(idata, spec, population_of(idata, spec.model))
        _add_means(idata, spec, asked)
        shaping.tidy(idata, spec, asked)
        remember(idata, spec.model)
    idata["log_prior"] = (
        draws[list(logs)].rename(logs)
        if logs or random is not None
        else shaping.log_prior_group(draws, spec, effects)
    )
    if UNUSABLE not in idata.attrs:
        shaping.add_checks(idata, spec, options.log_likelihood, posterior_predictive, rng, progress)
    return idata


def _without_log_prior(raw: xr.DataTree) -> xr.DataTree:
    found = raw.copy()
    for group in filter(raw.children.__contains__, shaping.DRAWN):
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
