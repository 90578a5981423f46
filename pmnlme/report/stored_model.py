"""A model's data and choices as DataTree groups, with no code in them."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmnlme.data.cells import listing
from pmnlme.data.events import EVENT_COLUMNS
from pmnlme.data.table import Data
from pmnlme.model.model import Model
from pmnlme.model.params import Param
from pmnlme.model.residual import Gaussian, Residual
from pmnlme.model.template import Template

_OTHER_COLUMNS = (
    100  # of a table this narrow, even the columns that the model does not read are kept
)
_FIXED = ("transform", "bounds", "estimate")


def _pack(table: pd.DataFrame) -> xr.Dataset:
    """Any table, as a block of numbers and a block of text; its names are data, not netCDF's."""
    nullable = [
        at
        for at, kind in enumerate(table.dtypes)
        if kind.kind in "biuf" and not isinstance(kind, np.dtype)
    ]
    table = table.copy(deep=False)
    for at in nullable:
        column = table.iloc[:, at]
        table.isetitem(at, column.astype("str" if column.hasnans else column.dtype.numpy_dtype))
    numeric = np.array([kind.kind in "biuf" for kind in table.dtypes], dtype=bool)
    text = table.loc[:, ~numeric]
    layout = {
        "columns": list(map(str, table.columns)),
        "numeric": numeric.tolist(),
        "types": [str(kind) for kind in table.dtypes[numeric]],
        "levels": {
            str(name): list(map(str, column.cat.categories))
            for name, column in text.items()
            if column.dtype == "category"
        },
    }
    index = (
        table.index.to_numpy()
        if table.index.dtype.kind == "i"
        else np.array(list(map(str, table.index)), dtype=object)
    )
    blocks = {
        "numbers": (("row", "number"), table.loc[:, numeric].to_numpy(float, na_value=np.nan)),
        "text": (("row", "word"), text.astype(object).astype("str").fillna("").to_numpy(object)),
        "label": ("row", index),
        "layout": ((), json.dumps(layout)),
    }
    # Labels such as 20-digit IDs do not survive as floats.
    whole = [at for at, kind in enumerate(layout["types"]) if kind == "int64"]
    blocks["integers"] = (
        ("row", "integer"),
        table.loc[:, numeric].iloc[:, whole].to_numpy(np.int64),
    )
    return xr.Dataset(blocks)


def _unpack(node: xr.Dataset) -> pd.DataFrame:
    layout = json.loads(node["layout"].item())
    numbers, text, integers = (
        iter(node[key].to_numpy().T) for key in ("numbers", "text", "integers")
    )
    types, columns = iter(layout["types"]), []
    for name, numeric in zip(layout["columns"], layout["numeric"], strict=True):
        if numeric:
            kind, values = next(types), next(numbers)
            columns.append(pd.Series(next(integers) if kind == "int64" else values.astype(kind)))
        else:
            words = pd.Series(next(text), dtype="str").replace("", np.nan)
            columns.append(
                words.astype(pd.CategoricalDtype(layout["levels"][name]))
                if name in layout["levels"]
                else words
            )
    table = (
        pd.concat(columns, axis=1, keys=layout["columns"])
        if columns
        else pd.DataFrame(index=range(node.sizes["row"]))
    )
    return table.set_axis(node["label"].to_numpy())


def _describe(params: Mapping[str, Param]) -> dict[str, Any]:
    return {
        name: {
            "transform": each.transform,
            "bounds": None if each.bounds is None else list(map(float, each.bounds)),
            "estimate": bool(each.estimate),
            "random": bool(each.random),
            "start": None if each.start is None else float(each.start),
        }
        for name, each in params.items()
    }


def model_groups(model: Model, candidates: Mapping[str, Iterable[str]]) -> dict[str, xr.Dataset]:
    """The groups that `read_data` and `rebuild` read. Of the candidates only these are kept."""
    data, names = model.data, list(model.params)
    terms = {name: list(each) for name, each in candidates.items()}
    read = [*model.columns_read, *data.names.values()]
    for name, each in terms.items():
        design = model.candidate_designs[name]
        read += design.take(design.terms.get_indexer(each)).columns_read
    groups = {}
    for at, table in enumerate([data.covariates.records, *data.covariates.tables]):
        keep = table.columns.isin(read) | (table.shape[1] <= _OTHER_COLUMNS)
        if data.events and not at:
            keep |= table.columns.str.upper().isin(EVENT_COLUMNS)
        groups[f"table_{at}"] = _pack(table.loc[:, keep])
    spec = {
        "template": model.template.name,
        "names": {role: name if name is None else str(name) for role, name in data.names.items()},
        "events": data.events,
        "left_out": {key: int(count) for key, count in data.left_out.items()},
        "tables": len(groups),
        "params": _describe(model.template.params),
        "constants": dict(model.template.constants),
        "residual": model.observation.name,
        "gaussian": isinstance(model.observation, Gaussian),
        "residual_params": _describe(model.observation.params),
        "covariates": {
            name: [
                [term, float(model.held[name][term]) if term in model.held[name] else None]
                for term in design.terms
            ]
            for name, design in model.designs.items()
        },
        "candidates": terms,
        "blocks": [[names[j] for j in block] for block in model.blocks],
        "priors": sorted([*model.checked_priors.given, *["corr"] * bool(model.checked_priors.lkj)]),
    }
    return groups | {"model": xr.Dataset({"spec": ((), json.dumps(spec))})}


def read_spec(groups: Mapping[str, xr.Dataset]) -> dict[str, Any]:
    """The stored choices."""
    return json.loads(groups["model"]["spec"].item())


def read_data(groups: Mapping[str, xr.Dataset]) -> Data:
    """The stored data."""
    spec = read_spec(groups)
    records, *tables = (_unpack(groups[f"table_{at}"]) for at in range(spec["tables"]))
    data = (
        Data.from_nonmem(records, covariates=tables)
        if spec["events"]
        else Data(records, **spec["names"], covariates=tables)
    )
    data.left_out = spec["left_out"]
    return data


def rebuild(
    spec: Mapping[str, Any],
    data: Data,
    template: Template,
    residual: Residual | None,
    priors: Mapping[str, Any] | None,
) -> Model:
    """The model, given the parts of it that are code. Only starts and random effects may differ."""
    if not isinstance(template, Template):
        raise ValueError(f"template must be a Template, not {type(template).__name__}.")
    if residual is None and not spec["gaussian"]:
        raise ValueError(
            f"The fit used a {spec['residual']} Observation: pass it back as residual=."
        )
    if residual is None:
        held = {
            name: each["start"]
            for name, each in spec["residual_params"].items()
            if not each["estimate"]
        }
        residual = Gaussian(spec["residual"], **held)

    def essence(params: Mapping[str, Any]) -> list[Any]:
        return [
            (name, *(each[key] for key in _FIXED), None if each["estimate"] else each["start"])
            for name, each in params.items()
        ]

    for what, saved, given in (
        ("parameters", essence(spec["params"]), essence(_describe(template.params))),
        ("constants", spec["constants"], template.constants),
        (
            "residual",
            (spec["residual"], essence(spec["residual_params"])),
            (residual.name, essence(_describe(residual.params))),
        ),
    ):
        if saved != given:
            raise ValueError(
                f"This is a different template from the saved {spec['template']}: its {what} "
                f"were {saved}, not {given}."
            )
    params = {
        name: replace(each, random=spec["params"][name]["random"])
        for name, each in template.params.items()
    }
    model = Model(
        template.replace(**params),
        data,
        covariates={name: dict(terms) for name, terms in spec["covariates"].items()},
        candidates=spec["candidates"],
        residual=residual,
        covariance=spec["blocks"],
        priors={
            key: value for key, value in (priors or {}).items() if key not in ("inclusion", "slab")
        },
    )
    if lacking := set(spec["priors"]) - {*model.checked_priors.given, *(priors or ())}:
        raise ValueError(
            f"The fit had priors on {listing(sorted(lacking))}: pass them back as priors=."
        )
    return model
