"""The column that says which output a record measures."""

import numpy as np
import pandas as pd

from pmnlme.data.columns import sort_labels, tidy, to_labels
from pmnlme.runtime.arrays import Array

_RESERVED = ("DVID", "YTYPE", "CMT")  # in the order in which they are heeded


def output_names(table: pd.DataFrame) -> list[str]:
    """The columns of event records that may say which output a record is of."""
    return [name for key in _RESERVED for name in table.columns.tolist() if name.upper() == key]


def output_labels(table: pd.DataFrame, name: str | None) -> pd.Series:
    """Each row's label, blank where it has none. CMT 0 names no compartment."""
    if name is None or name not in table:
        return pd.Series(None, range(len(table)), dtype="str")
    labels = to_labels(tidy(table[name]))
    return labels.mask(labels == "0") if name.upper() == "CMT" else labels


def output_column(observations: pd.DataFrame) -> str | None:
    """The first of `output_names` that tells these apart, or else the first that is filled in."""
    counts = {x: output_labels(observations, x).nunique() for x in output_names(observations)}
    several = (name for name, count in counts.items() if count > 1)
    return next(several, next(filter(counts.get, counts), None))


def number_outputs(table: pd.DataFrame, name: str | None) -> tuple[Array, tuple[str, ...]]:
    """Each row's number among the sorted labels, or -1; and the labels, if there are several."""
    labels = output_labels(table, name)
    if len(distinct := sort_labels(labels)) < 2:
        return np.zeros(len(table), np.int64), ()
    return distinct.get_indexer(pd.Index(labels)), tuple(distinct)
