"""Which allele each marker counts, so that new genotypes are counted like the fitted ones."""

import warnings
from collections.abc import Collection, Sequence
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.data.columns import to_numbers
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import LIBRARY, listing

# The key in a table's attrs. Its value is one string, of "marker counted other" for each marker,
# because pandas deep-copies attrs at every step and writes them to Parquet as JSON.
ALLELES = "pmnlme_alleles"
_UNSEEN = ("0", ".")  # PLINK's marks for an allele that no subject of the file carries
_SPACE = "\N{OPEN BOX}"  # for one in a name
_MIXED = "mixed"  # in place of the alleles of a marker whose rows do not all count the same one
_STACKED = (
    "count different alleles in the tables that were stacked. Predict for each file apart, or "
    "merge the files with PLINK."
)


def write_alleles(alleles: pd.DataFrame) -> str:
    """The text that `read_alleles` reads."""
    fields = alleles.reset_index().to_numpy(object).ravel()
    return " ".join(each.replace(" ", _SPACE) for each in fields)


@lru_cache(maxsize=4)
def read_alleles(text: str) -> pd.DataFrame:
    """The counted and the other allele, indexed by marker."""
    words = [each.replace(_SPACE, " ") for each in text.split(" ")] if text else []
    fields = np.array(words, dtype=object).reshape(-1, 3)
    table = pd.DataFrame(fields, columns=["marker", "counted", "other"], dtype="str")
    return table.drop_duplicates("marker").set_index("marker")


def alleles_of(text: str, markers: Collection[str | None]) -> str:
    """The part of the text that is about these markers."""
    if not text:
        return text
    alleles = read_alleles(text)
    return write_alleles(alleles[alleles.index.isin(pd.Index(markers))])


def take_alleles(tables: Sequence[pd.DataFrame]) -> str:
    """Move the alleles out of these tables, which must be the caller's own copies."""
    texts = []
    for table in tables:
        text = table.attrs.pop(ALLELES, "")
        # Part of a panel still lists every marker, though others may come from another file.
        whole = text.count(" ") + 1 == 3 * table.shape[1]
        texts.append(text if whole else alleles_of(text, table.columns))
    return " ".join(filter(None, texts))


def _agree(ours: pd.DataFrame, theirs: pd.DataFrame) -> Array:
    """Whether each marker has the same counted and the same other allele in both."""
    one, other = (each.map(str.upper).to_numpy(object) for each in (ours, theirs))
    equal, unseen = one == other, np.isin(one, _UNSEEN) | np.isin(other, _UNSEEN)
    return ((equal | unseen).all(axis=1) & (equal & ~unseen).any(axis=1)) | equal.all(axis=1)


class MarkerTable(pd.DataFrame):
    """Counts of alleles, whose alleles pandas keeps when it merges or stacks other tables on.

    pandas asks only the first table of a merge or a concat, so a plain one there loses them.
    """

    @property
    def _constructor(self) -> type[Self]:
        return type(self)

    def __finalize__(self, other: Any, method: str | None = None, **kwargs: Any) -> Self:
        super().__finalize__(other, method, **kwargs)  # type: ignore[misc]
        if ALLELES not in self.attrs and hasattr(other, "input_objs"):
            self.attrs[ALLELES] = _combined(other.input_objs, self.columns)
        return self


def _combined(parts: Sequence[pd.DataFrame | pd.Series], columns: pd.Index) -> str:
    """The alleles of a table made of `parts`. A marker has none if any part's counts have none."""
    found = []
    for part in parts:
        own = pd.DataFrame(part).columns.to_flat_index().intersection(columns.to_flat_index())
        found.append(read_alleles(part.attrs.get(ALLELES, "")).reindex(own.astype("str")))
    every = pd.concat(found)
    shared = every.index.duplicated(keep=False)
    again = every[shared].drop(every.index[shared & every["counted"].isna()]).rename_axis("marker")
    first = again.mask(again.isin(_UNSEEN)).groupby("marker").first().fillna(_UNSEEN[0])
    if len(mixed := again.index[~_agree(first.loc[again.index], again)].unique()):
        warnings.warn(f"Markers {listing(mixed)} {_STACKED}", stacklevel=5)
        first.loc[mixed] = _MIXED
    return write_alleles(pd.concat([every[~shared].dropna(), first]))


def warn_of_unknown_alleles(columns: pd.Index, given: str, fitted: str) -> None:
    """Warn if any of these columns was fitted as a marker, but comes with no alleles."""
    if not fitted:
        return
    old = read_alleles(fitted)
    if len(bare := columns.intersection(old.index).difference(read_alleles(given).index)):
        counted = (f"{marker} counts {allele}" for marker, allele in old["counted"][bare].items())
        warnings.warn(
            "The table does not say which alleles its markers count, so they are taken to be as in "
            f"the fit: {listing(counted)}. If its file has them the other way round, the result is "
            "wrong. Pass the genotypes as covariates= of a Data, or put their table first in a "
            "merge or join.",
            stacklevel=2,
            skip_file_prefixes=LIBRARY,
        )


def align(table: pd.DataFrame, given: str, fitted: str) -> pd.DataFrame:
    """The table, whose alleles are `given`, with counts of the alleles that were `fitted`."""
    if not given or not fitted:
        return table
    new, old = read_alleles(given), read_alleles(fitted)
    markers = table.columns.intersection(new.index).intersection(old.index)
    ours, theirs = old.loc[markers], new.loc[markers]
    same, swapped = _agree(ours, theirs), _agree(ours, theirs.iloc[:, ::-1])
    if len(mixed := markers[~same & (theirs["counted"] == _MIXED)]):
        raise ValueError(f"Markers {listing(mixed)} {_STACKED}")
    if len(other := markers[~same & ~swapped]):
        has, had = ("/".join(each.loc[other[0]]) for each in (new, old))
        raise ValueError(
            f"Markers {listing(other)} have other alleles than in the fit: the first has {has}, "
            f"but was fitted with {had}. Put both files on one strand and one assembly."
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
