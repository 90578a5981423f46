"""A selection as a labelled DataTree, and back."""

import json
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pmnlme.likelihood.labelled import dataset_to_frame, frame_to_dataset, plain

if TYPE_CHECKING:
    from pmnlme.selection.result import Selection

_PATH = {
    "chosen": ("column",),
    "beta": ("spike", "column"),
    "threshold": ("spike",),
    "models": ("spike",),
}


def selection_to_tree(selection: "Selection") -> xr.DataTree:
    """See `Selection.idata`."""
    attrs = {
        "criterion": selection.criterion,
        "criterion_name": selection.criterion_name,
        "selected": json.dumps(dict(selection.selected)),
    }
    reasons = pd.Series(selection.set_aside, dtype="str", name="reason")
    groups: dict[str, Any] = {
        "/": xr.Dataset(attrs=attrs),
        "best": selection.best.idata,
        "table": frame_to_dataset(selection.table),
        "set_aside": frame_to_dataset(
            reasons.set_axis(reasons.index.astype("str")).rename_axis("covariate").to_frame()
        ),
    }
    for name, terms in selection.candidates.items():
        groups[f"candidates/{name}"] = xr.Dataset(coords={"covariate": plain(terms)})
    if (inclusion := selection.inclusion) is not None:
        labels = {
            key: ("candidate", plain(inclusion.index.get_level_values(key).astype("str")))
            for key in ("param", "covariate")
        }
        groups["inclusion"] = xr.Dataset(
            {"probability": ("candidate", inclusion.to_numpy())}, labels, {"kind": inclusion.name}
        )
    for name, record in (selection.path or {}).items():
        groups[f"path/{name}"] = xr.Dataset(
            {key: (dims, getattr(record, key)) for key, dims in _PATH.items()},
            {"spike": record.spikes, "column": plain(record.columns)},
            {"slab": record.slab},
        )
    if selection.groups is not None:
        groups["groups"] = frame_to_dataset(selection.groups)
    return xr.DataTree.from_dict(groups)


def probabilities(node: Any, values: Any, name: str) -> pd.Series:
    """Values along an ``inclusion`` group, indexed by (param, covariate)."""
    labels = [pd.Index(node[key].to_numpy(), dtype="str") for key in ("param", "covariate")]
    return pd.Series(
        np.asarray(values),
        pd.MultiIndex.from_arrays(labels, names=["param", "covariate"]),
        name=name,
    )


def selection_fields(tree: Any) -> dict[str, Any]:
    """The fields of a `Selection`, but for its best fit and with each path as a dict."""

    def children(name: str) -> Any:
        return tree[name].children.items() if name in tree.children else ()

    inclusion = tree.children.get("inclusion")
    return {
        "selected": json.loads(tree.attrs["selected"]),
        "criterion": float(tree.attrs["criterion"]),
        "criterion_name": tree.attrs["criterion_name"],
        "table": dataset_to_frame(tree["table"]),
        "set_aside": dataset_to_frame(tree["set_aside"])["reason"].to_dict(),
        "candidates": {
            name: pd.Index(node["covariate"].to_numpy()) for name, node in children("candidates")
        },
        "inclusion": None
        if inclusion is None
        else probabilities(inclusion, inclusion["probability"], inclusion.attrs["kind"]),
        "path": {
            name: {key: node[key].to_numpy() for key in _PATH}
            | {
                "spikes": node["spike"].to_numpy(),
                "slab": float(node.attrs["slab"]),
                "columns": pd.Index(node["column"].to_numpy()),
            }
            for name, node in children("path")
        },
        "groups": dataset_to_frame(tree["groups"]) if "groups" in tree.children else None,
    }
