"""The marks that stand for a missing covariate, and the count of what was left out."""

import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.columns import MISSING, is_text
from pmnlme.data.labels import NUMERAL
from pmnlme.runtime.arrays import Array

_MARK = re.compile("(?i)[-*?._/|\N{EN DASH}\N{EM DASH}]+|#?n/a|nan|<na>|null")
_NUMBER = re.compile(rf"(?!0\d){NUMERAL}")  # a leading zero makes it a code


class LeftOut(dict[str, int]):
    """The totals of what was left out, with a count for each reason in `reasons`."""

    def __init__(self, totals: Mapping[str, int], reasons: Mapping[str, int]) -> None:
        super().__init__({key: int(count) for key, count in totals.items()})
        self.reasons = {why: int(count) for why, count in reasons.items() if count}

    def describe(self) -> str:
        """The totals and the reasons, in words."""
        why = ", ".join(f"{reason}: {count}" for reason, count in self.reasons.items())
        return f"{self['rows']} rows and {self['subjects']} subjects" + f" ({why})" * bool(why)


def _marks(words: Collection[str]) -> set[str]:
    """Those of a covariate's distinct words that stand for a missing value."""
    marks = set(filter(_MARK.fullmatch, words))
    # As in the result of a test, - may be the opposite of +.
    if marks and any("+" in word and not word.strip("+-/") for word in words):
        marks = {word for word in marks if word.strip("-/")}
    uncalled = {"NN", "00"}.intersection(words)
    if uncalled and (pairs := set(words) - marks - uncalled):
        marks |= uncalled if all(re.fullmatch("[ACGT]{2}", pair) for pair in pairs) else set()
    return marks


def without_marks(column: pd.Series, levels: Collection[str] = ()) -> pd.Series:
    """A tidy covariate, blank where it holds a mark such as - or * that is not one of `levels`."""
    if not is_text(column) and not isinstance(column.dtype, pd.CategoricalDtype):
        return column
    blanks = _marks([word for word in column.unique() if isinstance(word, str)]) - set(levels)
    return column.mask(column.isin(blanks)) if blanks else column


def _of_kinds(table: pd.DataFrame, test: Callable[[Any], bool]) -> Array:
    """Which columns have a type that passes the test; quick on a whole genome."""
    codes, kinds = pd.factorize(table.dtypes.to_numpy())
    return np.array([test(kind) for kind in kinds], dtype=bool)[codes]


def with_numbers(
    table: pd.DataFrame,
    skip: Collection[str | None],
    untyped: Collection[str] = (),
    strict: Collection[str] = (),
) -> pd.DataFrame:
    """The table with numbers in the columns that are text for some reason other than choice.

    Those are the `untyped` columns, and any in which a mark such as "." stands among the numbers.
    The `strict` columns are no covariates, so only a blank, "." and "NA" are missing in them.
    """
    text, table = _of_kinds(table, pd.api.types.is_string_dtype), table.copy(deep=False)
    for at in np.flatnonzero(text & ~table.columns.isin(skip)):
        name, column = table.columns[at], table.iloc[:, at]
        try:
            codes, cells = pd.factorize(column.to_numpy(object))
        except TypeError:  # cells such as lists
            continue
        words = [str(cell).strip() for cell in cells]
        blanks = {*MISSING, *(() if name in strict else _marks(words))}.intersection(words)
        # "nan" is what str() makes of a blank, so there the text was a choice.
        explained = blanks - {"nan"} or not all(isinstance(cell, str) for cell in cells)
        if (
            (explained or name in untyped)
            and len(blanks) < len(set(words))
            and all(word in blanks or _NUMBER.fullmatch(word) for word in words)
        ):
            numbers = pd.to_numeric(np.array([None if x in blanks else x for x in words], object))
            table.isetitem(at, pd.api.extensions.take(numbers, codes, allow_fill=True))
    return table


def without_codes(
    table: pd.DataFrame, codes: Collection[float], skip: Collection[str | None]
) -> pd.DataFrame:
    """The table, blank where it holds a number such as -99 that stands for a missing value."""
    numeric = _of_kinds(table, lambda kind: isinstance(kind, np.dtype) and kind.kind in "biuf")
    table = table.copy(deep=False)
    suspect = ~numeric
    for code in codes:
        suspect[numeric] |= (table.loc[:, numeric] == code).any().to_numpy()
    for at in np.flatnonzero(suspect & ~table.columns.isin(skip)):
        column = table.iloc[:, at]
        distinct = pd.Series((text := column.astype("str")).unique())
        coded = distinct[pd.to_numeric(distinct, errors="coerce").isin(codes)]
        if len(coded):
            table.isetitem(at, column.mask(text.isin(coded).to_numpy()))
    return table
