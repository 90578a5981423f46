"""Turn the cells of users' tables into numbers and labels, or say why not."""

import re
import unicodedata
from collections.abc import Iterable
from difflib import get_close_matches
from itertools import islice

import numpy as np
import pandas as pd

from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

MISSING = ("", ".", "NA")
_NUMBER_LIKE = r"[<>]?\s*[-+]?(\d[\d.,]*|[.,]\d+)([eE][-+]?\d+)?"


def unknown_column(name: object, columns: Iterable[object]) -> ValueError:
    """The error for a column that is not there, with the likeliest mend."""
    found = [str(column) for column in islice(columns, 5000)]
    message = f"There is no column {name!r}. The columns found are {listing(found, 12)}."
    if len(found) == 1 and (separators := [s for s in ";\t, " if s in found[0]]):
        message += f" The file was read as one column: read it with sep={separators[0]!r}."
    elif close := [
        each for each in found if each.strip().lower() == str(name).lower()
    ] or get_close_matches(str(name), found, n=1):
        message += f" Did you mean {close[0]!r}?"
    return ValueError(message)


def column_of(table: pd.DataFrame, name: str) -> pd.Series:
    """The one column called `name`."""
    if name not in table.columns:
        raise unknown_column(name, table.columns)
    if (table.columns == name).sum() > 1:
        raise ValueError(f"Two columns are called {name!r}. Rename or drop one.")
    return table[name]


def is_text(column: pd.Series) -> bool:
    """Whether the column holds strings or mixed objects."""
    return bool(pd.api.types.is_string_dtype(column.dtype))


def tidy(column: pd.Series) -> pd.Series:
    """Strip text cells, and mark the usual spellings of a missing value as missing."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        levels = tidy(pd.Series(column.cat.categories)).dropna().unique()
        return tidy(column.astype(object)).astype(pd.CategoricalDtype(levels))
    if not is_text(column):
        return column
    column = column.infer_objects()
    if not is_text(column):
        return column
    text = column.astype("str").str.strip()
    return text.mask(text.isin(MISSING))


def is_factor(column: pd.Series) -> bool:
    """Whether a tidy column holds levels: categories, or text with no number in it."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return True
    return is_text(column) and not column.dropna().str.fullmatch(_NUMBER_LIKE).any()


def to_numbers(column: pd.Series, advice: str = "") -> Array:
    """The column as floats, with NaN where a cell is missing. `advice` is for one with words."""
    name = column.name
    if column.dtype.kind in "biuf":
        numbers = column.to_numpy(float, na_value=np.nan)
        if not np.isinf(numbers).any():
            return numbers
    kind = pd.api.types.infer_dtype(column)
    if kind.startswith(("date", "time", "period")):
        raise ValueError(
            f"Column {name!r} holds dates or durations. Turn it into numbers, such as "
            f"(table[{name!r}] - start) / pd.Timedelta(hours=1); for a duration leave out start."
        )
    cells = tidy(column.astype(object) if kind == "categorical" else column)
    numbers = pd.to_numeric(cells, errors="coerce").to_numpy(float, na_value=np.nan)
    bad = ~np.isfinite(numbers) & cells.notna().to_numpy()
    if bad.any():
        cell, alone_at_top = str(cells[bad].iloc[0]), bad[0] and not bad[1:].any()
        raise ValueError(
            f"Column {name!r} holds {cell!r} in row {listing(cells.index[bad][:1])}, which is "
            f"not a finite number ({bad.sum()} such cells). {_mend(cell, alone_at_top, advice)}"
        )
    return numbers


def complete(column: pd.Series) -> Array:
    """The column as floats, none of which may be missing."""
    values = to_numbers(column)
    if np.isnan(values).any():
        raise ValueError(
            f"Column {column.name!r} is blank in rows {listing(column.index[np.isnan(values)])}. "
            "Fill it in or drop those rows."
        )
    return values


def _mend(cell: str, alone_at_top: bool, advice: str) -> str:
    if cell.startswith(("<", ">")) or cell.upper() in ("BLQ", "BQL", "BLOQ"):
        return (
            "To censor it, put the limit in the cell and flag the row in a column passed as "
            "censored= (CENS in event records): 1 below the limit, -1 above."
        )
    if re.search(r"\d:\d\d[\d:.]*\s*((UTC|GMT)?[-+]\d\d?(:?\d\d)?|UTC|GMT)$", cell):
        return (
            "A time with a UTC offset is not read from text. Convert the column with "
            "pandas.to_datetime(column, utc=True)."
        )
    if alone_at_top and not advice and not re.match(r"(?i)[-+.]?(\d|inf)", cell):
        return (
            "If that row holds the units, leave it out: pass skiprows=[1] to pandas.read_csv, or "
            "start its line with # in a file of event records."
        )
    if "," in cell:
        return "Read the file with pandas.read_csv, giving decimal=',' or thousands=','."
    if ":" in cell or cell.count("-") == 2 or cell.count("/") == 2:
        return "Turn dates and clock times into numbers, such as hours since the first record."
    return f"Correct it, or leave it blank if missing. {advice}".strip()


def numbers_in(column: pd.Series) -> Array:
    """The column's numbers, and NaN for anything else."""
    if column.dtype.kind in "mM":
        return np.full(len(column), np.nan)
    if column.dtype.kind not in "biuf":
        column = pd.to_numeric(tidy(column.astype(object)), errors="coerce")
    return column.to_numpy(float, na_value=np.nan)


def changes_within(values: pd.Series | Array, groups: Array) -> Array:
    """The numbers of the groups that hold more than one value. A blank is no value."""
    codes = pd.factorize(values)[0]
    codes, groups = codes[codes >= 0], groups[codes >= 0]
    some = np.zeros(groups.max(initial=0) + 1, dtype=codes.dtype)
    some[groups] = codes
    return np.unique(groups[codes != some[groups]])


def to_labels(values: pd.Series | pd.Index, *, exact: bool = False) -> pd.Series:
    """Labels as text in which 7, 7.0 and "7 " are the same; missing ones stay missing.

    So are the composed and decomposed forms of a letter in Unicode, unless `exact`.
    """
    whole = isinstance(values.dtype, np.dtype) and values.dtype.kind in "iu"
    codes, distinct = pd.factorize(np.asarray(values, dtype=None if whole else object))
    text = [_label(str(cell).strip(), exact) for cell in distinct]
    return pd.Series(pd.array(text, dtype="str").take(codes, allow_fill=True))


def _label(text: str, exact: bool) -> str | None:
    if text.isascii() and text.isdigit():
        return text
    if re.fullmatch(r"\d\.\d+[eE]\+\d+", text):
        return f"{float(text):.15g}"
    text = re.sub(r"^(-?\d+)\.0*$", r"\1", text if exact else unicodedata.normalize("NFC", text))
    return None if text in ("", ".") else text


def sort_labels(labels: pd.Series) -> pd.Index:
    """The distinct labels, in numeric order where all are numbers."""
    distinct = pd.Index(labels.dropna().unique()).sort_values()
    numbers = np.asarray(pd.to_numeric(distinct, errors="coerce"), dtype=float)
    return distinct if np.isnan(numbers).any() else distinct[np.argsort(numbers, kind="stable")]
