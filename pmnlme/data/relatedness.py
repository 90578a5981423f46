"""The principal components and the kinship of some markers."""

import numpy as np
import pandas as pd

from pmnlme.data.alleles import MarkerTable
from pmnlme.data.genotypes import Genotypes
from pmnlme.data.limits import check_size
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


def principal_components(markers: Genotypes | pd.DataFrame, count: int = 5) -> pd.DataFrame:
    """The leading principal components of standardised markers, as columns pc1, pc2, ...

    Each has variance 1. List them as always-in covariates to allow for population structure.

    Parameters
    ----------
    markers
        `Genotypes`, or a numeric table indexed by subject.
    count
        How many components.
    """
    table = _marker_table(markers)
    subjects, width = table.shape
    if not 0 < count < min(subjects, width + 1):
        raise ValueError(f"count must be from 1 to {min(subjects - 1, width)}, not {count}.")
    if subjects <= width:
        axes = np.linalg.eigh(_gram(table)[0])[1][:, : -count - 1 : -1]
    else:
        axes = np.linalg.svd(_standardised(table), full_matrices=False)[0][:, :count]
    axes = axes * np.sign((axes**3).sum(axis=0) + 1e-300) * np.sqrt(subjects)
    return MarkerTable(axes, table.index, [f"pc{at + 1}" for at in range(count)])


def kinship(genotypes_or_table: Genotypes | pd.DataFrame) -> pd.DataFrame:
    """The genomic relationships ``Z Z' / q`` (VanRaden 2008), as a labelled table for a `Level`.

    Z holds the q markers that vary, centred and scaled to variance 1 with divisor N. So the
    diagonal averages 1.

    Parameters
    ----------
    genotypes_or_table
        `Genotypes`, or a numeric table with a labelled row for each individual.
    """
    table = _marker_table(genotypes_or_table)
    check_size("labels in a kinship", len(table))
    if table.index.has_duplicates:
        raise ValueError(
            f"The markers list {listing(table.index[table.index.duplicated()].unique())} more "
            "than once. Keep one row for each individual."
        )
    gram, count = _gram(table)
    if not count:
        raise ValueError("No marker varies, so there is no kinship to compute.")
    gram /= count
    return pd.DataFrame(gram, table.index, table.index, copy=False)


def _marker_table(markers: Genotypes | pd.DataFrame) -> pd.DataFrame:
    table = markers.table if isinstance(markers, Genotypes) else markers
    if not isinstance(table, pd.DataFrame) or table.empty:
        raise ValueError("The markers must be Genotypes, or a pandas DataFrame that is not empty.")
    if len(text := table.select_dtypes(exclude=["number", "bool"]).columns):
        raise ValueError(f"{listing(text)} is not numeric. Make the subject column the index.")
    first = table.iloc[:, 0]
    unlabelled = isinstance(table.index, pd.RangeIndex) and len(table) > 3
    if unlabelled and first.dtype.kind in "iu" and first.is_unique:
        raise ValueError(f"{first.name!r} looks like the subjects' labels. Make it the index.")
    return table


def _standardised(table: pd.DataFrame) -> Array:
    """The columns that vary, with mean 0 and variance 1."""
    block = table.to_numpy(float, na_value=np.nan)
    if not (finite := np.isfinite(block).all(axis=0)).all():
        raise ValueError(f"{listing(table.columns[~finite])} has missing values.")
    block = block[:, np.ptp(block, axis=0) > 0]
    block -= block.mean(axis=0)
    return block / block.std(axis=0)


def _gram(table: pd.DataFrame) -> tuple[Array, int]:
    """``Z Z'`` and the number of columns in Z."""
    gram, count, step = np.zeros((len(table),) * 2), 0, 2000
    plain = pd.DataFrame(table)
    for at in range(0, table.shape[1], step):
        block = _standardised(plain.iloc[:, at : at + step])
        gram += block @ block.T
        count += block.shape[1]
    return gram, count
