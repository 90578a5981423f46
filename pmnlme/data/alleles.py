"""Which allele each marker counts, so that new genotypes are counted like the fitted ones."""

from collections.abc import Collection
from functools import lru_cache

import numpy as np
import pandas as pd

from pmnlme.data.columns import to_numbers
from pmnlme.runtime.messages import listing

# The key in a table's attrs. Its value is one string, of "marker counted other" for each marker,
# because pandas deep-copies attrs at every step and writes them to Parquet as JSON.
ALLELES = "pmnlme_alleles"
_UNSEEN = ("0", ".")  # PLINK's marks for an allele that no subject of the file carries


def write_alleles(alleles: pd.DataFrame) -> str:
    """The text that `read_alleles` reads."""
    return " ".join(alleles.reset_index().to_numpy(object).ravel())


@lru_cache(maxsize=4)
def read_alleles(text: str) -> pd.DataFrame:
    """The counted and the other allele, indexed by marker."""
    fields = np.array(text.split(), dtype=object).reshape(-1, 3)
    table = pd.DataFrame(fields, columns=["marker", "counted", "other"], dtype="str")
    return table.drop_duplicates("marker").set_index("marker")


def alleles_of(text: str, markers: Collection[str | None]) -> str:
    """The part of the text that is about these markers."""
    if not text:
        return text
    alleles = read_alleles(text)
    return write_alleles(alleles[alleles.index.isin(pd.Index(markers))])


def align(table: pd.DataFrame, given: str, fitted: str) -> pd.DataFrame:
    """The table, whose alleles are `given`, with counts of the alleles that were `fitted`."""
    if not given or not fitted:
        return table
    new, old = read_alleles(given), read_alleles(fitted)
    markers = table.columns.intersection(new.index).intersection(old.index)
    ours, theirs = (each.loc[markers].map(str.upper).to_numpy(object) for each in (old, new))

    def agree(pairs: np.ndarray) -> np.ndarray:
        equal = pairs == ours
        unseen = np.isin(pairs, _UNSEEN) | np.isin(ours, _UNSEEN)
        return ((equal | unseen).all(axis=1) & (equal & ~unseen).any(axis=1)) | equal.all(axis=1)

    same, swapped = agree(theirs), agree(theirs[:, ::-1])
    if len(other := np.flatnonzero(~same & ~swapped)):
        raise ValueError(
            f"Markers {listing(markers[other])} have other alleles than in the fit: the first "
            f"has {'/'.join(theirs[other[0]])}, but was fitted with {'/'.join(ours[other[0]])}. "
            "Put both files on one strand and one assembly."
        )
    table = table.copy(deep=False)
    for marker in markers[~same]:
        counts = to_numbers(table[marker])
        if (np.abs(counts - 1) > 1).any():
            raise ValueError(
                f"Marker {marker!r} counts the other allele than in the fit, but its values are "
                "not counts from 0 to 2. Pass the counts, and transform them in a term."
            )
        table[marker] = 2 - counts
    return table
