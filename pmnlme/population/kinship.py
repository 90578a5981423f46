"""A matrix of relationships between labelled individuals."""

import numpy as np
import pandas as pd
from scipy.linalg import eigh
from scipy.linalg.lapack import dpotrf

from pmnlme.data.columns import to_labels
from pmnlme.data.limits import check_size
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

# Shares of the mean diagonal that are put down to rounding, as in a file with four decimals.
# It moves the eigenvalues of a matrix of side n about sqrt(n) times as far as the entries.
_ROUNDING, _NEGATIVE = 1e-4, 1e-3
_NULL = 1e-8  # an eigenvalue that is left out, as a share of the same


class Kinship:
    """A checked kinship: symmetric and positive semi-definite, with `labels` as text."""

    def __init__(self, table: pd.DataFrame) -> None:
        if not isinstance(table, pd.DataFrame):
            raise ValueError(
                "A kinship is matched by label, so it must be a pandas DataFrame with the labels "
                f"as its index and its columns, not {type(table).__name__}."
            )
        check_size("labels in a kinship", max(table.shape))
        self.labels, order = _labels(table)
        self.numbered = isinstance(table.index, pd.RangeIndex) and table.index[0] == 0
        if len(text := table.select_dtypes(exclude=["number", "bool"]).columns):
            raise ValueError(f"The kinship's columns {listing(text)} are not numeric.")
        self.matrix = matrix = table.to_numpy(float, na_value=np.nan)[:, order]
        if (blank := ~np.isfinite(matrix).all(axis=1)).any():
            raise ValueError(
                f"The kinship is missing or not finite in rows {listing(self.labels[blank])}."
            )
        self._size = float(np.abs(np.diag(matrix)).mean())
        self._check_covariance()
        self._root: tuple[bytes, Array] | None = None

    def _check_covariance(self) -> None:
        matrix = self.matrix
        apart = matrix - matrix.T
        row, column = np.unravel_index(apart.argmax(), apart.shape)
        if apart[row, column] > _ROUNDING * self._size:
            raise ValueError(
                f"The kinship is not symmetric: for {listing(self.labels[[row, column]])} it "
                f"holds {matrix[row, column]:.6g} one way and {matrix[column, row]:.6g} the other."
            )
        if not matrix.any():
            raise ValueError("The kinship is zero throughout.")
        apart /= 2
        matrix -= apart
        apart[:] = matrix
        apart[np.diag_indices(len(apart))] += (
            max(_NEGATIVE, _ROUNDING * len(apart) ** 0.5) * self._size
        )
        if failed := dpotrf(apart.T, overwrite_a=True)[1]:
            raise ValueError(
                "The kinship is not positive semi-definite, so it is no covariance: it has a "
                f"negative eigenvalue, which shows by row {self.labels[failed - 1]!r}. A matrix of "
                "distances, or one rounded to a few digits, does that."
            )

    def find(self, labels: pd.Index | pd.Series) -> Array:
        """The row of each label, or -1."""
        return self.labels.get_indexer(pd.Index(labels))

    def root(self, rows: Array) -> Array:
        """`square_root` of the kinship among these rows. The last one asked for is kept."""
        if self._root is None or self._root[0] != rows.tobytes():
            self._root = rows.tobytes(), self.square_root(self.matrix[np.ix_(rows, rows)])
        return self._root[1]

    def square_root(self, covariance: Array) -> Array:
        """R with orthogonal columns and ``R R' = covariance``, which is overwritten."""
        values, vectors = eigh(covariance.T, overwrite_a=True, check_finite=False, driver="evd")
        first = np.searchsorted(values, _NULL * self._size)
        return np.multiply(vectors[:, first:], np.sqrt(values[first:]), order="C")


def _labels(table: pd.DataFrame) -> tuple[pd.Index, Array]:
    """The rows' labels, and the column that has each."""
    if table.shape[0] != table.shape[1] or table.empty:
        raise ValueError(
            f"A kinship must be square, but it has {table.shape[0]} rows and {table.shape[1]} "
            "columns. If one column holds the labels, make it the index."
        )
    rows, columns = (pd.Index(to_labels(each)) for each in table.axes)
    for labels in (rows, columns):
        if labels.hasnans:
            raise ValueError("The kinship has a row or a column with no label.")
        if labels.has_duplicates:
            twice = labels[labels.duplicated()].unique()
            raise ValueError(f"The kinship lists {listing(twice)} more than once.")
    if ((order := columns.get_indexer(rows)) < 0).any():
        raise ValueError(
            "The kinship's rows and columns must have the same labels, but only the rows have "
            f"{listing(rows[order < 0])}, and only the columns "
            f"{listing(columns.difference(rows))}. If they are in one order, as in a CSV file, set "
            "its index to its columns."
        )
    return rows, order
