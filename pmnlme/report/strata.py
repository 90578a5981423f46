"""Split the observations by output, and by a column."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from pmnlme.data.columns import sort_labels, to_labels
from pmnlme.data.doses import AMOUNT
from pmnlme.data.table import Data
from pmnlme.data.terms import Term
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

type Wanted = str | Sequence[str] | None


def chosen_outputs(data: Data, wanted: Wanted, measured: bool = True) -> dict[int, str]:
    """The numbers and names of the outputs that are `wanted`: by default, those that are measured.

    The one output of a curve that returns no dict has the name of the response.
    """
    names = data.rows.outputs or (str(data.names["response"]),)
    seen = {at: names[at] for at in np.unique(data.rows.output).tolist()}
    if wanted is None:
        return seen
    known = list(seen.values() if measured else names)
    labels = [str(each) for each in np.atleast_1d(np.array(wanted, dtype=object))]
    labels = [data.output_of.get(label, label) for label in labels]
    if not labels or set(labels) - set(known):
        raise ValueError(f"output must be among {listing(known)}, not {wanted!r}.")
    return {names.index(label): label for label in labels}


def strata(data: Data, by: str | None) -> tuple[list[str], Array]:
    """Group the rows by a column's levels, or by thirds if it has many numeric values."""
    if by is None:
        return [""], np.zeros(data.n_obs, dtype=int)
    labels = to_labels(_by_row(data, by))
    levels, numbers = sort_labels(labels), pd.to_numeric(labels, errors="coerce")
    if labels.isna().any():
        raise ValueError(f"{by!r} is blank in rows {listing(data.table.index[labels.isna()])}.")
    if len(levels) > 8 and numbers.notna().all():
        once = numbers.groupby(data.rows.subject).unique().explode().astype(float)
        edges = np.unique(once.quantile([0, 1 / 3, 2 / 3, 1]))
        codes = np.digitize(numbers, edges[1:-1], right=True)
        return [f"{by} {low:.3g} to {high:.3g}" for low, high in pairwise(edges)], codes
    if len(levels) > 12:
        raise ValueError(
            f"{by!r} has {len(levels)} levels, too many to draw apart. Group them first."
        )
    return [f"{by} = {level}" for level in levels], levels.get_indexer(pd.Index(labels))


def _by_row(data: Data, name: str) -> pd.Series:
    """A column or term at each observation. A blank takes the subject's value before it."""
    covariates, rows = data.covariates, data.rows
    if name not in covariates:
        return pd.Series(Term(name).evaluate(covariates)[1][rows.subject, 0])
    if data.events and name.upper() == "AMT":
        return pd.Series(np.nan_to_num(rows.latest_dose[:, AMOUNT]))
    if not covariates.varies(name):
        return covariates.by_subject(name).iloc[rows.subject]
    cells = covariates.cells(covariates.records, name).groupby(covariates.owner).ffill()
    return cells.groupby(covariates.owner).bfill().iloc[data.observed]
