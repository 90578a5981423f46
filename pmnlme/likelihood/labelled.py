"""A fit as a labelled DataTree, and back."""

import json
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import xarray as xr

from pmnlme.data.table import Data
from pmnlme.likelihood.individuals import Individuals

if TYPE_CHECKING:
    from pmnlme.likelihood.result import Fit

# The curve's parameters and then the residual's, on the working scale where they have one.
_CONDITIONAL = {
    **dict.fromkeys(("expected", "mode", "centre", "mean", "sd"), ("subject", "every_param")),
    "factor": ("subject", "every_param", "random_effect"),
    "pull": ("subject", "every_param", "other_param"),
}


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
    return xr.Dataset(
        {name: ("obs", values) for name, values in columns.items()}, {"obs": np.arange(data.n_obs)}
    )


def fit_to_tree(fit: "Fit") -> xr.DataTree:
    """See `Fit.idata`."""
    subjects, iterates = plain(fit.origin.data.subjects), fit.iterates
    params = plain(fit.individuals.index.get_level_values("param").unique())
    individuals = {
        name: (("subject", "param"), column.to_numpy().reshape(len(subjects), -1))
        for name, column in fit.individuals.items()
    }
    groups = {
        "estimates": frame_to_dataset(fit.estimates),
        "charges": frame_to_dataset(fit.charges),
        "individuals": xr.Dataset(individuals, {"subject": subjects, "param": params}),
        "shrinkage": frame_to_dataset(fit.shrinkage.to_frame()),
        "iterates": xr.Dataset(
            {"value": (("iteration", "quantity"), iterates.to_numpy())},
            {"iteration": iterates.index.to_numpy(), "quantity": plain(iterates.columns)},
        ),
        "observed_data": observations(fit.origin.data),
        "internal": xr.Dataset(
            {
                "order": ("random_effect", fit.order),
                "theta": ("entry", fit.theta),
                "covariance": (("entry", "other_entry"), fit.covariance),
            }
            | {name: (dims, getattr(fit.conditional, name)) for name, dims in _CONDITIONAL.items()}
        ),
    }
    attrs = {
        "loglik": fit.loglik,
        "loglik_se": fit.loglik_se,
        "criteria": json.dumps(dict(fit.criteria)),
        "convergence": json.dumps(asdict(fit.convergence)),
    }
    return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})


def fit_fields(tree: Any) -> dict[str, Any]:
    """The fields of a `Fit`, but for its origin and with its convergence record as a dict."""
    internal, own, iterates = tree["internal"], tree["individuals"], tree["iterates"]
    index = pd.MultiIndex.from_product(
        [own["subject"].to_numpy(), own["param"].to_numpy()], names=["subject", "param"]
    )
    record = json.loads(tree.attrs["convergence"])
    shrinkage = dataset_to_frame(tree["shrinkage"])["shrinkage"]
    return {
        "loglik": float(tree.attrs["loglik"]),
        "loglik_se": float(tree.attrs["loglik_se"]),
        "criteria": json.loads(tree.attrs["criteria"]),
        "charges": dataset_to_frame(tree["charges"]),
        "convergence": {
            key: tuple(value) if isinstance(value, list) else value for key, value in record.items()
        },
        "estimates": dataset_to_frame(tree["estimates"]),
        "individuals": pd.DataFrame(
            {name: values.to_numpy().ravel() for name, values in own.data_vars.items()}, index
        ),
        "shrinkage": shrinkage.set_axis(shrinkage.index.astype("str")),
        "iterates": pd.DataFrame(
            iterates["value"].to_numpy(),
            pd.RangeIndex(1, iterates.sizes["iteration"] + 1, name="iteration"),
            pd.Index(iterates["quantity"].to_numpy(), name="quantity"),
        ),
        "order": internal["order"].to_numpy(),
        "theta": internal["theta"].to_numpy(),
        "covariance": internal["covariance"].to_numpy(),
        "conditional": Individuals(**{name: internal[name].to_numpy() for name in _CONDITIONAL}),
    }
