"""The marks that stand for a missing covariate, and the count of what was left out."""

from collections.abc import Collection, Mapping

import numpy as np
import pandas as pd

from pmnlme.data.cells import is_text, tidy
from pmnlme.data.labels import NUMERAL

_MARKS = "(?i)[-*?._/|\N{EN DASH}\N{EM DASH}]+|#?n/a|nan|<na>|null"


class LeftOut(dict[str, int]):
    """The totals of what was left out, with a count for each reason in `reasons`."""

    def __init__(self, totals: Mapping[str, int], reasons: Mapping[str, int]) -> None:
        super().__init__({key: int(count) for key, count in totals.items()})
        self.reasons = {why: int(count) for why, count in reasons.items() if count}

    def describe(self) -> str:
        """The totals and the reasons, in words."""
        why = ", ".join(f"{reason}: {count}" for reason, count in self.reasons.items())
        return f"{self['rows']} rows and {self['subjects']} subjects" + f" ({why})" * bool(why)


def without_marks(column: pd.Series, levels: Collection[str] = ()) -> pd.Series:
    """A tidy covariate, blank where it holds a mark such as - or * that is not one of `levels`."""
    if not is_text(column) and not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    words = pd.Index(column.dropna().unique().astype(object)).astype("str")
    marks = np.asarray(words.str.fullmatch(_MARKS))
    if words.str.fullmatch(r"[-+/]*\+[-+/]*").any():  # as in a test result, - is the opposite of +
        marks = marks & ~words.str.fullmatch(r"[-/]+")
    uncalled = words.isin(("NN", "00"))
    if (pairs := words[~marks & ~uncalled]).size and pairs.str.fullmatch("[ACGT]{2}").all():
        marks = marks | uncalled
    blanks = words[marks & ~words.isin(levels)]
    return column.mask(column.isin(blanks)) if len(blanks) else column


def with_numbers(
    table: pd.DataFrame, skip: Collection[str | None], untyped: Collection[str] = ()
) -> pd.DataFrame:
    """The table with numbers in the columns that are text for some reason other than choice.

    Those are the `untyped` columns, and any in which a mark such as "." stands among the numbers.
    Codes with leading zeros stay text.
    """
    kinds, table = table.dtypes, table.copy(deep=False)
    text = kinds.isin([kind for kind in kinds.unique() if pd.api.types.is_string_dtype(kind)])
    for at in np.flatnonzero(text & ~table.columns.isin(skip)):
        codes, distinct = pd.factorize(table.iloc[:, at])
        cells = pd.Series(distinct)
        if not is_text(words := without_marks(tidy(cells))):
            continue
        filled = words.dropna()
        # "nan" is what str() makes of a blank, so there the text was a choice.
        marked = (words.isna() & (cells != "nan")).any()
        if (
            (marked or table.columns[at] in untyped)
            and len(filled)
            and (filled.str.fullmatch(NUMERAL) & ~filled.str.match(r"0\d")).all()
        ):
            numbers = pd.to_numeric(words).to_numpy()
            table.isetitem(at, pd.api.extensions.take(numbers, codes, allow_fill=True))
    return table


def without_codes(
    table: pd.DataFrame, codes: Collection[float], skip: Collection[str | None]
) -> pd.DataFrame:
    """The table, blank where it holds a number such as -99 that stands for a missing value."""
    kinds, table = table.dtypes, table.copy(deep=False)
    plain = [kind for kind in kinds.unique() if isinstance(kind, np.dtype) and kind.kind in "biuf"]
    numeric = kinds.isin(plain).to_numpy()
    suspect = ~numeric
    for code in codes:
        suspect[numeric] |= (table.loc[:, numeric] == code).any().to_numpy()
    for at in np.flatnonzero(suspect & ~table.columns.isin(skip)):
        column = table.iloc[:, at]
        distinct = pd.Series(column.dropna().unique())
        coded = distinct[pd.to_numeric(distinct.astype("str"), errors="coerce").isin(codes)]
        if len(coded):
            table.isetitem(at, column.mask(column.isin(coded)))
    return table
