"""Take back the draws of a generated model that the user has edited or sampled with PyMC."""

from collections.abc import Collection

import numpy as np
import xarray as xr

from pmnlme.bayes import shaping
from pmnlme.bayes.effects import sparse_names
from pmnlme.bayes.inclusion import add_inclusion
from pmnlme.bayes.names import DIMENSIONS, SAMPLE
from pmnlme.bayes.posterior import (
    RESAMPLED,
    UNUSABLE,
    by_chain,
    flat,
    population_of,
    remember,
    rows_of_summary,
)
from pmnlme.bayes.registry import Generated, checksum, find
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_CHECKED = 30  # the draws in which an edit is looked for


def adopt(
    raw: xr.DataTree, asked: Collection[str] = (), random: Collection[str] | None = None
) -> xr.DataTree:
    """A copy laid out like a result of `sample`; or the draws themselves if they have no id.

    `random` names the model's random variables. If that is not known, the draws are searched for
    signs that the random effects were replaced.
    """
    if "quantities" in raw.attrs or "constant_data" not in raw.children:
        return raw
    if (generated := find(raw["constant_data"].data_vars)) is None:
        return raw
    spec, idata = generated.spec, _with_given(raw, generated.spec)
    draws = idata["posterior"].to_dataset()
    idata, _ = shaping.shaped(idata, spec, {j: _shrunk(draws, spec, j) for j in spec.searched})
    rows = rows_of_summary(idata)
    held = {name: x for name, x in spec.model.held_values.items() if name not in rows}
    held |= {name: x.flat[0] for name, x in rows.items() if x.size > 1 and np.ptp(x) == 0}
    shaping.add_notes(idata, spec, held)
    if spec.searched:
        add_inclusion(idata, spec, None)
    problem = _other_data(raw, generated) or _other_mean(idata, spec)
    replaced = [] if problem else _replaced(idata, spec, random)
    if levels := [name for name in replaced if name != spec.name("phi")]:
        problem = f"{listing(levels)} was replaced"
    if problem:
        idata.attrs[UNUSABLE] = (
            f"This needs the curve and the data of the Model, but in the sampled model {problem}. "
            "Use pm.sample_posterior_predictive on that model."
        )
    else:
        shaping.add_variances(idata, spec)
        remember(idata, spec.model)
        idata.attrs |= {RESAMPLED: 1} if replaced else {}
    shaping.tidy(idata, spec, asked)
    return idata


def _with_given(raw: xr.DataTree, spec: Specification) -> xr.DataTree:
    """With the variables that ``pm.do`` or ``pm.observe`` has fixed, as constant draws."""
    idata, draws = raw.copy(), by_chain(raw["posterior"].to_dataset())
    sample = {dim: draws[dim].to_numpy() for dim in SAMPLE}
    scalars = {*spec.model.params, *spec.variables} - set(map(spec.name, DIMENSIONS))
    for group in filter(raw.children.__contains__, ("constant_data", "observed_data")):
        for name in shaping.library_names(spec).intersection(raw[group].data_vars) - set(draws):
            value = raw[group][name]
            draws[name] = (value.squeeze(drop=True) if name in scalars else value).expand_dims(
                sample
            )
    idata["posterior"] = draws
    return idata


def _shrunk(draws: xr.Dataset, spec: Specification, j: int) -> bool:
    """Whether a parameter's effects no longer come from its indicators."""
    included, _, beta = spec.candidate_names(j)
    if sparse_names(spec, j)[0] in draws:
        return False
    if included not in draws or beta not in draws:
        return True
    out = flat(draws, included)[:, spec.searched[j].pool.design.term_of] == 0
    return bool((flat(draws, beta)[out] != 0).any())


def _other_data(raw: xr.DataTree, generated: Generated) -> str:
    """How the data differ from the `Model`'s, if they do."""
    groups = filter(raw.children.__contains__, ("constant_data", "observed_data"))
    held = {name: each for group in groups for name, each in raw[group].data_vars.items()}
    y = generated.spec.name("y")
    if "observed_data" not in raw.children or y not in raw["observed_data"]:
        return f"{y} is no longer observed"
    changed = [
        "response" if name == y else name
        for name, expected in generated.data.items()
        if name in raw["posterior"] or (name in held and checksum(held[name]) != expected)
    ]
    return f"{listing(dict.fromkeys(changed))} was changed" if changed else ""


def _other_mean(idata: xr.DataTree, spec: Specification) -> str:
    """Why the draws do not give the subjects' means as the `Model` does, if so."""
    population, posterior = spec.population, idata["posterior"].to_dataset()
    needed = [*list(spec.variables)[: population.n_typical], *spec.vectors]
    needed += [spec.name("phi")] * bool(len(population.random))
    needed += map(spec.level_effects, population.levels)
    if missing := [name for name in needed if name not in posterior]:
        return f"{listing(missing)} was removed or not stored"
    if (mu := spec.name("mu")) not in posterior:
        return ""
    estimates = population_of(idata, spec.model).take(slice(_CHECKED))
    expected = estimates.given_groups()[..., population.random]
    found = flat(posterior, mu)[:_CHECKED].reshape(len(expected), -1, expected.shape[2])
    scale = np.abs(expected) + np.abs(estimates.typical[:, None, population.random])
    return f"{mu} was replaced" if (np.abs(expected - found) > 1e-6 * scale + 1e-9).any() else ""


def _replaced(idata: xr.DataTree, spec: Specification, random: Collection[str] | None) -> list[str]:
    """The random effects that have a distribution of the user's."""
    population, draws = (
        spec.population,
        idata["posterior"].to_dataset().isel(chain=[0], draw=slice(_CHECKED)),
    )
    values = {name: flat(draws, name) for name in map(spec.level_effects, population.levels)}
    if len(population.random):
        phi, estimates = flat(draws, spec.name("phi")), population_of(idata, spec.model)
        mean = estimates.take(slice(len(phi))).given_groups()[..., population.random]
        values[spec.name("phi")] = np.dstack([phi, phi - mean])
    if random is not None:
        free = {spec.level_effects(x): spec.level_variable(x) for x in population.levels}
        return [
            name
            for name in values
            if free.get(name, name) not in random and np.ptp(values[name], axis=0).any()
        ]
    others = [flat(draws, str(name)) for name in draws if name not in shaping.library_names(spec)]
    return [name for name, own in values.items() if any(_makes(each, own) for each in others)]


def _makes(variable: Array, effects: Array) -> bool:
    """Whether a column of `effects` (draw, row, column) is one of a variable's, or a multiple."""
    if (count := effects.shape[1]) not in variable.shape[1:]:
        return False
    columns = np.moveaxis(variable, 1 + variable.shape[1:].index(count), 1).reshape(
        len(effects) * count, 1, -1
    )
    own = effects.reshape(len(columns), -1, 1)
    both_signs = (own > 0).any(axis=0) & (own < 0).any(axis=0)
    alike = np.isclose(own, columns).all(axis=0) | (both_signs & (own * columns > 0).all(axis=0))
    return bool(alike.any())
