"""Save and load results as netCDF files, which hold no code."""

import json
import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pmnlme.bayes.posterior import remember
from pmnlme.likelihood.result import Convergence, Fit
from pmnlme.likelihood.tree import fit_fields
from pmnlme.model.checkpoint import atomically
from pmnlme.model.model import Detached, Model
from pmnlme.model.residual import Residual
from pmnlme.model.template import Template
from pmnlme.report.checks import checks, curves
from pmnlme.report.results import estimate, is_posterior, origin
from pmnlme.report.stored_model import model_groups, read_data, read_spec, rebuild
from pmnlme.selection.result import PathRecord, Selection
from pmnlme.selection.tree import selection_fields

FORMAT = 1
_STORED = "pmnlme"  # the group that holds the model and its predictions


def save(result: Any, path: str | PathLike[str]) -> None:
    """Write a fit, a selection or a posterior to one netCDF file.

    The file holds the tables, the data that the model reads, and the predictions and
    simulations behind the plots. An existing file is replaced only once the new one is whole.
    """
    source, target = origin(result), Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save in.")
    if isinstance(source, Detached):
        stored = dict(source.stored)
    else:
        visited = {name: design.terms for name, design in estimate(result).point.designs.items()}
        stored = model_groups(source, visited) | {
            "checks": checks(result),
            "curves": curves(result),
        }
    kind = "posterior" if is_posterior(result) else type(result).__name__.lower()
    groups = (result if is_posterior(result) else result.idata).to_dict()
    groups |= {f"/{_STORED}/{name}": group for name, group in stored.items()}
    tree = xr.DataTree.from_dict({name: _storable(group) for name, group in groups.items()})
    tree.attrs = {key: value for key, value in tree.attrs.items() if key != "model_token"}
    tree.attrs |= {"pmnlme_format": FORMAT, "pmnlme_kind": kind}
    with atomically(target) as scratch:
        tree.to_netcdf(scratch, engine="netcdf4")


def _storable(group: xr.Dataset) -> xr.Dataset:
    """With text as plain strings, and attributes that netCDF can hold."""
    group = group.copy()
    for name, variable in group.variables.items():
        if not isinstance(variable.dtype, np.dtype) or variable.dtype == object:
            text = np.asarray(variable.values, dtype=object)
            # An empty array of objects would be written as floats.
            group[name] = (variable.dims, text if text.size else text.astype("U1"))
    for variable in group.variables.values():
        variable.encoding = {}
    simple = (str, int, float, np.number)
    group.attrs = {
        key: value
        if isinstance(value, simple) and not isinstance(value, bool)
        else json.dumps(value, default=str)
        for key, value in group.attrs.items()
    }
    return group


def load(
    path: str | PathLike[str],
    template: Template | None = None,
    *,
    residual: Residual | None = None,
    priors: Mapping[str, Any] | None = None,
) -> Any:
    """Read what `save` wrote. Tables and plots work from the file alone.

    Parameters
    ----------
    path
        The file.
    template
        The template that was fitted, for `predict`, `simulate` and refits. Another is refused.
    residual, priors
        With `template`: the `Observation` and the ``priors`` of the model, if it had them.
    """
    file = Path(path).expanduser().resolve(strict=True)
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            xr.open_datatree(file, engine="netcdf4", decode_times=False) as opened,
        ):
            version = opened.attrs.get("pmnlme_format")
            tree = (
                opened.load()
                if isinstance(version, int | np.integer) and version == FORMAT
                else None
            )
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is cut off, damaged or not a netCDF file ({error}).") from None
    if tree is None:
        newer = f"has format {version}, but this pmnlme reads format {FORMAT}. Upgrade pmnlme."
        raise ValueError(
            f"{path} " + ("was not written by pmnlme's save." if version is None else newer)
        )
    try:
        stored = {name: node.to_dataset() for name, node in tree[_STORED].children.items()}
        spec, data = read_spec(stored), read_data(stored)
        random = tuple(name for name, each in spec["params"].items() if each["random"])
        result = _result(tree, Detached(data, spec["template"], random, stored))
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from None
    if template is None:
        return result
    result = _result(tree, rebuild(spec, data, template, residual, priors))
    before = stored["curves"]["individual"].to_numpy()
    if not np.allclose(
        curves(result)["individual"],
        before,
        rtol=1e-6,
        atol=1e-9 * np.nanmax(np.abs(before)),
        equal_nan=True,
    ):
        raise ValueError(
            f"This is a different template from the saved {spec['template']}: it predicts "
            "other values."
        )
    return result


def _result(tree: Any, source: Model | Detached) -> Any:
    kind = tree.attrs["pmnlme_kind"]
    if kind == "posterior":
        idata = tree.drop_nodes(_STORED)
        remember(idata, source)
        return idata
    fields = fit_fields(tree if kind == "fit" else tree["best"])
    fit = Fit(source, convergence=Convergence(**fields.pop("convergence")), **fields)
    if kind == "fit":
        return fit
    fields = selection_fields(tree)
    path = {name: PathRecord(**each) for name, each in fields.pop("path").items()}
    return Selection(best=fit, path=path, **fields)
