"""Tell event records that are commented out from subjects whose labels begin with C."""

from collections.abc import Collection

import numpy as np
import pandas as pd

from pmnlme.data.columns import tidy, to_labels
from pmnlme.data.labels import NUMERAL, recode
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_FLAG = r"[Cc]+\d*$|[Cc]\s"


def commented(table: pd.DataFrame, subjects: Collection[str], settled: Array) -> Array:
    """The rows that start with # or @, or with a C as for NONMEM's IGNORE=C.

    The labels `subjects` are known to be real, and the rows `settled` are left out in any case.
    """
    upper, found = table.columns.str.upper(), np.zeros(len(table), dtype=bool)
    for at in {0, *np.flatnonzero(upper == "C")}:
        if table.dtypes.iloc[at].kind in "biufmM":
            continue
        cells = tidy(table.iloc[:, at].astype("str")).reset_index(drop=True)
        remark, with_c = cells.str.match("[#@]"), cells.str.match("[Cc]")
        # A column of flags holds no other words.
        others = cells[~remark & ~with_c]
        flags = len(others) > 0 and others.dropna().str.fullmatch(NUMERAL).all()
        if upper[at] == "ID":
            marked = remark | _commented_ids(table, cells.mask(remark), subjects, settled)
        elif at == 0 and upper[at] in ("C", "TIME", "DV"):
            marked = remark | cells.str.match("[Cc]" if flags else _FLAG)
        else:
            # A label such as C1 among 2 and 3, on every row of its subjects, is a covariate.
            ids = table.iloc[:, list(upper).index("ID")].astype("str").to_numpy()
            labels = (others.dropna() != "0").any() and cells.groupby(ids).nunique().max() == 1
            marked = (cells == "#") & (at == 0)
            marked |= (remark | cells.str.match(_FLAG)) & (flags and not labels)
        found |= marked.to_numpy()
    return found


def _commented_ids(
    table: pd.DataFrame, cells: pd.Series, subjects: Collection[str], settled: Array
) -> pd.Series:
    """A C is a mark where it stands before an ID of the study, or on what is no record."""
    labels = to_labels(cells)
    with_c = labels.str.match("[Cc]") & ~labels.isin(subjects)
    if not with_c.any():
        return with_c
    times = table.iloc[:, list(table.columns.str.upper()).index("TIME")].reset_index(drop=True)
    timed = times.astype("str").str.match(r"\s*[-+.]*\d")
    times = pd.to_numeric(times, errors="coerce")
    places, every = labels.groupby(labels).indices, pd.Index(labels.dropna().unique())
    numbers = pd.to_numeric(labels[~with_c].dropna().unique(), errors="coerce")
    numbered = len(numbers) > 0 and not np.isnan(numbers).any()

    suspects = pd.Series(labels[with_c].unique())
    stems = recode(to_labels(suspects.str[1:]), every)
    stems = stems.where(stems.isin(every), recode(to_labels(suspects.str.lstrip("Cc")), every))
    values = pd.to_numeric(stems, errors="coerce")
    # The numbers of subjects that are commented out whole continue those of the others.
    run = np.unique([*numbers, *values.dropna()]) if numbered else np.zeros(0)
    stretch = np.cumsum(np.diff(run, prepend=run[:1]) > 1)
    continued = run[np.isin(stretch, stretch[np.isin(run, numbers)])] if numbered else run

    marks = []
    for label, stem, value in zip(suspects, stems, values, strict=True):
        own = places[label]
        if not timed[own].any():
            mark = True
        elif stem in places:
            other = places[stem]
            together = own[-1] - own[0] + 1 == len(own) and not other[0] < own[0] < other[-1]
            # A subject in its own right has several records, from as early a time as its namesake.
            whole = together and len(own) > 1 and not times[own[0]] > times[other[0]]
            if whole and own[-1] + 1 == other[0]:
                whole = times[own[-1]] > times[other[0]]
            beside = own[-1] + 1 == other[0] or own[0] - 1 == other[-1]
            if whole and beside and not np.isnan(value) and not settled[own].all():
                raise ValueError(
                    f"ID {label!r} in rows {listing(table.index[own])} may be a subject, or "
                    f"records of {stem!r} that are commented out. Pass ignore='C' to leave out "
                    "every row that starts with C, or give the subject another label."
                )
            mark = not whole and (len(own) < len(other) or len(other) == 1 or not together)
            mark |= not whole and numbered
        elif np.isnan(value):
            mark = numbered and (label in ("C", "c", "CC") or label[1].isspace())
        else:
            mark = numbered and (value in continued or numbers.min() < value < numbers.max())
        if mark:
            marks.append(label)
    return labels.isin(marks)
