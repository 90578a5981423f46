"""Save and load results as netCDF files, which hold no code."""

import json
import warnings
from collections.abc import Mapping
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from pmnlme.bayes.posterior import HIDDEN, MODEL, draws_of, remember, same_draws
from pmnlme.curves.template import Template
from pmnlme.likelihood.result import Fit
from pmnlme.model.model import Detached, Model
from pmnlme.model.outputs import Residual
from pmnlme.report.checks import SOURCE, checks, curves, finely_drawn, shown_curves
from pmnlme.report.results import estimate, is_posterior, origin, takes_draws
from pmnlme.runtime.arviz_internals import leave_out_unless_named
from pmnlme.runtime.checkpoint import atomically
from pmnlme.runtime.running import running
from pmnlme.selection.result import Selection
from pmnlme.storage.format_1 import upgrade_fit, upgrade_posterior
from pmnlme.storage.stored_model import model_groups, read_data, read_spec, rebuild

FORMAT = 2
_STORED = "pmnlme"  # the group that holds the model and its predictions
# The draws that those predictions came from. They are written only where they are not the file's
# own, which is when a posterior was sliced with no template at hand to predict again.
_SOURCES = {"posterior": SOURCE, "effects": "source_effects"}


@takes_draws
def save(result: Any, path: str | PathLike[str]) -> None:
    """Write a fit, a selection or a posterior to one netCDF file.

    The file holds the tables, the data that the model reads, and the predictions and
    simulations behind the plots. An existing file is replaced only once the new one is whole,
    and keeps its permissions.
    """
    source, target = origin(result), Path(path).expanduser().resolve()
    if not target.parent.is_dir():
        raise FileNotFoundError(f"There is no folder {target.parent} to save in.")
    if isinstance(source, Detached):
        stored = dict(source.stored)
        if is_posterior(result) and same_draws(draws_of(result), stored[SOURCE]):
            stored = {name: stored[name] for name in stored if name not in _SOURCES.values()}
    else:
        visited = {name: design.terms for name, design in estimate(result).point.designs.items()}
        stored = model_groups(source, visited) | {
            "curves": curves(result),
            "checks": checks(result),
        }
    kind = "posterior" if is_posterior(result) else type(result).__name__.lower()
    groups = (result if is_posterior(result) else result.idata).to_dict()
    groups |= {f"/{_STORED}/{name}": group for name, group in stored.items()}
    tree = xr.DataTree.from_dict({name: _storable(group) for name, group in groups.items()})
    tree.attrs = {key: value for key, value in tree.attrs.items() if key != MODEL}
    tree.attrs |= {"pmnlme_format": FORMAT, "pmnlme_kind": kind}
    with atomically(target) as scratch:
        tree.to_netcdf(scratch, engine="netcdf4")


def _storable(group: xr.Dataset) -> xr.Dataset:
    """With text as plain strings, and attributes that netCDF can hold."""
    group = group.copy()
    for name, variable in group.variables.items():
        if not isinstance(variable.dtype, np.dtype) or variable.dtype == object:
            text = np.asarray(variable.values, dtype=object)
            if name == "warning":  # PyMC's own objects, under keep_warning_stat
                text = np.where(text.astype(bool), text.astype(str), "").astype(object)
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
            known = isinstance(version, int | np.integer) and 1 <= version <= FORMAT
            tree = opened.load() if known else None
    except (OSError, RuntimeError, ValueError) as error:
        raise ValueError(f"{path} is cut off, damaged or not a netCDF file ({error}).") from None
    if tree is None:
        newer = f"has format {version}, but this pmnlme reads up to {FORMAT}. Upgrade pmnlme."
        raise ValueError(
            f"{path} " + ("was not written by pmnlme's save." if version is None else newer)
        )
    try:
        stored = {name: node.to_dataset() for name, node in tree[_STORED].children.items()}
        spec, data = read_spec(stored), read_data(stored)
        kind = tree.attrs["pmnlme_kind"]
        tree = tree.drop_nodes(_STORED)
        tree.attrs = {k: v for k, v in tree.attrs.items() if not str(k).startswith("pmnlme_")}
        if kind == "posterior":
            if version == 1:
                upgrade_posterior(tree, data.rows)
            own = {key: tree[name].to_dataset() for name, key in _SOURCES.items() if name in tree}
            stored = own | stored
        elif "internal" in (fit := tree if kind == "fit" else tree["best"]).children:
            upgrade_fit(fit, spec)
        random = tuple(name for name, each in spec["params"].items() if each["random"])
        result = _result(tree, kind, Detached(data, spec["template"], random, stored))
    except (KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error!r}.") from None
    if template is None:
        return result
    model = rebuild(stored, data, template, residual, priors)
    result = saved = _result(tree, kind, model)
    if kind == "posterior":
        draws = {name: stored[key] for name, key in _SOURCES.items() if key in stored}
        saved = _result(xr.DataTree.from_dict({"/": tree.to_dataset(), **draws}), kind, model)
    if not _predicts(saved, stored):
        raise ValueError(
            f"This is a different template from the saved {spec['template']}: it predicts "
            "other values."
        )
    return result


def _predicts(result: Any, stored: Mapping[str, xr.Dataset]) -> bool:
    """Whether a result gives the stored curves again, at every observation and between them."""
    before = stored["checks"]["individual"].to_numpy()
    if np.isnan(before).all():  # format 1 took the padded draws of an interrupted run
        return True
    found, drawn = estimate(result), stored["curves"]
    rows = found.model.rows
    fine = finely_drawn(rows)
    before = np.append(before, drawn["individual"][np.isin(drawn["subject"], fine)])
    with running():
        at_rows = shown_curves(found.model, rows, found.both[1:])
    after = np.append(at_rows, curves(result, fine)["individual"])
    # An ODE repeats only to its solver's accuracy.
    rtol = 1e-6 if found.model.template.needs_doses else 1e-4
    return before.shape == after.shape and np.allclose(
        after,
        before,
        rtol=rtol,
        atol=1e-9 * np.abs(before[np.isfinite(before)]).max(),
        equal_nan=True,
    )


def _result(tree: Any, kind: str, source: Model | Detached) -> Any:
    if kind == "posterior":
        remember(tree, source)
        leave_out_unless_named(HIDDEN)
        return tree
    return (Fit if kind == "fit" else Selection).from_tree(tree, source)
