"""Tables as labelled datasets, and back."""

from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from pmnlme.data.table import Data


def plain(values: Any) -> np.ndarray:
    """An array that netCDF can hold: pandas' text becomes Python's."""
    return (
        np.asarray(values, dtype=object)
        if pd.api.types.is_string_dtype(values.dtype)
        else np.asarray(values)
    )


def frame_to_dataset(table: pd.DataFrame) -> xr.Dataset:
    """A table whose index is named, with the library's own column names."""
    dim = str(table.index.name)
    return xr.Dataset(
        {name: (dim, plain(column)) for name, column in table.items()}, {dim: plain(table.index)}
    )


def dataset_to_frame(node: Any) -> pd.DataFrame:
    """The inverse of `frame_to_dataset`."""
    (dim,) = next(iter(node.data_vars.values())).dims
    index = node[dim].to_numpy()
    counted = index.dtype.kind == "i" and (index == np.arange(len(index))).all()
    labels = pd.RangeIndex(len(index), name=dim) if counted else pd.Index(index, name=dim)
    return pd.DataFrame(
        {name: values.to_numpy() for name, values in node.data_vars.items()}, labels
    )


def observations(data: Data) -> xr.Dataset:
    """The observations, labelled."""
    rows = data.rows
    columns = {
        "subject": plain(data.subjects)[rows.subject],
        "time": rows.time,
        "y": rows.response,
        "censored": rows.censored.astype(int),
    }
    if rows.outputs:
        columns["output"] = np.array(rows.outputs, dtype=object)[rows.output]
    return xr.Dataset(
        {name: ("obs", values) for name, values in columns.items()}, {"obs": np.arange(data.n_obs)}
    )


def probabilities(node: Any, values: Any, name: str) -> pd.Series:
    """Values along an ``inclusion`` group, indexed by (param, covariate)."""
    labels = [pd.Index(node[key].to_numpy(), dtype="str") for key in ("param", "covariate")]
    return pd.Series(
        np.asarray(values),
        pd.MultiIndex.from_arrays(labels, names=["param", "covariate"]),
        name=name,
    )
