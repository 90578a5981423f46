"""Take back the draws of a generated model that the user has edited or sampled with PyMC.

Such draws carry the model's ``model_id`` in their ``constant_data``, which finds the model again.
"""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import xarray as xr

from pmnlme.bayes import groups
from pmnlme.bayes.effects import sparse_names
from pmnlme.bayes.inclusion import add_inclusion
from pmnlme.bayes.names import DIMENSIONS, MODEL_ID
from pmnlme.bayes.posterior import RESAMPLED, UNUSABLE, by_chain, flat, population_of, remember
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_MOST_BYTES, _BYTES_EACH = 600e6, 5e6  # of the models that are kept, and the least that one counts
_CHECKED = 5  # draws


class Generated(NamedTuple):
    """What a PyMC model was made from, and a checksum of each of its data variables."""

    spec: Specification
    data: Mapping[str, int]

    @property
    def size(self) -> float:
        """Roughly, in bytes."""
        pools = sum(each.pool.matrix.nbytes for each in self.spec.searched.values())
        return _BYTES_EACH + pools + 500 * self.spec.model.data.n_obs


_GENERATED: dict[float, Generated] = {}


def register(model_id: float, spec: Specification, data: Mapping[str, Array]) -> None:
    """Keep a model for its draws to find, in place of the oldest if there are too many."""
    _GENERATED.pop(model_id, None)
    _GENERATED[model_id] = Generated(spec, {name: _checksum(x) for name, x in data.items()})
    while len(_GENERATED) > 1 and sum(each.size for each in _GENERATED.values()) > _MOST_BYTES:
        del _GENERATED[next(iter(_GENERATED))]


def find(data: Mapping[Any, Any]) -> Generated | None:
    """The model with the id among these data; None if there is no id."""
    for name, value in data.items():
        if str(name).rstrip("_") == MODEL_ID and np.size(value) == 1:
            if (model_id := np.asarray(value).item()) not in _GENERATED:
                raise ValueError(
                    "This comes from a model that to_pymc made in another process, or long ago. "
                    "Call to_pymc on the same Model again first."
                )
            return _GENERATED[model_id]
    return None


def adopt(raw: xr.DataTree, asked: list[str] | None = None) -> xr.DataTree:
    """A copy laid out like a result of `sample`; or the draws themselves if they have no id."""
    if "quantities" in raw.attrs or "constant_data" not in raw.children:
        return raw
    if (generated := find(raw["constant_data"].data_vars)) is None:
        return raw
    spec, idata = generated.spec, _with_given(raw, generated.spec)
    draws = idata["posterior"].to_dataset()
    idata, _ = groups.shaped(idata, spec, {j: _shrunk(draws, spec, j) for j in spec.searched})
    groups.add_notes(idata, spec)
    if spec.searched:
        add_inclusion(idata, spec, None)
    if problem := _problem(raw, idata, generated):
        idata.attrs[UNUSABLE] = (
            f"This needs the curve and the data of the Model, but in the sampled model {problem}. "
            "Use pm.sample_posterior_predictive on that model."
        )
    else:
        groups.add_variances(idata, spec)
        remember(idata, spec.model)
        if _replaced_subjects(idata, spec):
            idata.attrs[RESAMPLED] = 1
    groups.tidy(idata, spec, asked or ())
    return idata


def _with_given(raw: xr.DataTree, spec: Specification) -> xr.DataTree:
    """With the variables that ``pm.do`` or ``pm.observe`` has fixed, as constant draws."""
    idata, draws = raw.copy(), by_chain(raw["posterior"].to_dataset())
    sample = {dim: draws[dim].to_numpy() for dim in ("chain", "draw")}
    for group in filter(raw.children.__contains__, ("constant_data", "observed_data")):
        for name in groups.library_names(spec).intersection(raw[group].data_vars) - set(draws):
            value = raw[group][name]
            scalar = (
                value.size == 1
                and name.rstrip("_") not in DIMENSIONS
                and (name in spec.model.params or name in spec.variables)
            )
            draws[name] = (value.squeeze(drop=True) if scalar else value).expand_dims(sample)
    idata["posterior"] = draws
    return idata


def _shrunk(draws: xr.Dataset, spec: Specification, j: int) -> bool:
    """Whether a parameter's effects no longer come from its indicators."""
    included, _, beta = spec.candidate_names(j)
    if sparse_names(spec, j)[0] in draws:
        return False
    if included not in draws or beta not in draws:
        return True
    return bool(
        (
            (flat(draws, beta) != 0)
            & (flat(draws, included)[:, spec.searched[j].pool.design.term_of] == 0)
        ).any()
    )


def _problem(raw: xr.DataTree, idata: xr.DataTree, generated: Generated) -> str:
    """Why the `Model` no longer describes these draws, if so."""
    spec, posterior = generated.spec, idata["posterior"].to_dataset()
    held = {
        k: x
        for name in ("constant_data", "observed_data")
        if name in raw.children
        for k, x in raw[name].data_vars.items()
    }
    if changed := [
        k
        for k, x in generated.data.items()
        if k in posterior or (k in held and _checksum(held[k]) != x)
    ]:
        return f"the data {listing(changed)} were changed"
    needed = [*list(spec.variables)[: spec.population.n_typical], *spec.vectors]
    needed += [spec.name("phi")] * bool(len(spec.population.random))
    needed += [spec.level_effects(term) for term in spec.population.levels]
    if missing := [name for name in needed if name not in posterior]:
        return f"{listing(missing)} was removed or not stored"
    if (mu := spec.name("mu")) in posterior:
        estimates = population_of(idata, spec.model).take(slice(_CHECKED))
        expected, found = (
            estimates.given_groups()[..., spec.population.random],
            flat(posterior, mu)[:_CHECKED],
        )
        scale = np.abs(expected).max(axis=(0, 1)) + np.abs(
            estimates.typical[:, spec.population.random]
        ).max(axis=0)
        if (
            np.abs(expected - found.reshape(len(found), -1, len(scale))) > 1e-6 * scale + 1e-12
        ).any():
            return f"{mu} was replaced"
    return ""


def _replaced_subjects(idata: xr.DataTree, spec: Specification) -> bool:
    """Whether some variable of the user's is the subjects' values, up to their mean and scale."""
    draws, random = idata["posterior"].to_dataset(), spec.population.random
    if not len(random) or (count := len(spec.population.design)) < 4:
        return False
    phi = flat(draws, spec.name("phi"))[0]
    own = np.hstack(
        [phi, phi - population_of(idata, spec.model).take(slice(1)).given_groups()[0][:, random]]
    )
    for name in set(map(str, draws.data_vars)) - groups.library_names(spec):
        if count in (values := flat(draws, name)[0]).shape and values.dtype.kind == "f":
            columns = np.moveaxis(values, values.shape.index(count), 0).reshape(count, -1)
            with np.errstate(all="ignore"):
                if (
                    np.abs(np.corrcoef(own.T, columns.T)[: own.shape[1], own.shape[1] :])
                    > 1 - 1e-10
                ).any():
                    return True
    return False


def _checksum(values: Any) -> int:
    return zlib.crc32(np.ascontiguousarray(values, dtype=np.float32).data)
