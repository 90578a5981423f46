"""Tell event records that are commented out from subjects whose labels begin with C."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from pmnlme.data.columns import numbers_in, tidy, to_labels
from pmnlme.data.labels import NUMERAL, as_id
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_FLAG = r"[Cc]+\d*$|[Cc]\s"
_NAMES_OF_FLAGS = r"C$|TIME$|DV$|.*FLA?G|COMM|IGN|EXCL|OMIT|SKIP|REM(ARK)?S?$|NOTE|UNNAMED|[#@]"


def commented(table: pd.DataFrame, subjects: Collection[str], settled: Array) -> Array:
    """The rows that start with # or @, or with a C as for NONMEM's IGNORE=C.

    The labels `subjects` are known to be real, and the rows `settled` are left out in any case.
    """
    upper, found = [name.upper() for name in table.columns.tolist()], np.zeros(len(table), bool)
    for at in {0, upper.index("C") if "C" in upper else 0}:
        if table.iloc[:, at].dtype.kind in "biufmM":
            continue
        cells = tidy(table.iloc[:, at].astype("str"))
        remark, with_c = cells.str.match("[#@]").to_numpy(), cells.str.match("[Cc]").to_numpy()
        if upper[at] == "ID":
            found |= remark
            if with_c.any():
                times = table.iloc[:, upper.index("TIME")]
                found |= _commented_ids(cells.mask(remark), times, subjects, settled)
            continue
        # A column of flags holds no other words.
        others, marks = cells[~remark & ~with_c], cells.str.match(_FLAG).to_numpy()
        flags = len(others) > 0 and others.dropna().str.fullmatch(NUMERAL).all()
        if at == 0 and upper[at] in ("C", "TIME", "DV"):
            found |= remark | (with_c if flags else marks)
        elif flags and _are_flags(cells, marks, table.iloc[:, upper.index("ID")], settled):
            found |= remark | marks
        elif at == 0:
            found |= (cells == "#").to_numpy()
    return found


def _are_flags(cells: pd.Series, marks: Array, ids: pd.Series, settled: Array) -> bool:
    """Whether the `marks` among blanks and numbers are flags, and not a covariate such as C1."""
    owner, words = pd.factorize(ids)[0], cells[marks]
    if np.nan_to_num(numbers_in(cells)).any() and cells.groupby(owner).nunique().max() == 1:
        return False
    if re.match(_NAMES_OF_FLAGS, str(cells.name).upper()) or settled[marks].all():
        return True
    opening = marks[np.unique(owner, return_index=True)[1]]
    if not words.str.fullmatch(r"[Cc]+\d+").all():
        return not opening.all()
    if words.nunique() == 1 and not opening.any():
        return True
    if len(np.unique(owner[marks])) > len(opening) / 2:
        return False
    raise ValueError(
        f"Column {cells.name!r} holds {listing(words.unique())} in rows {listing(words.index)}, "
        "which may be labels, or flags that comment the rows out. Pass ignore='C' to leave out "
        "every row that starts with C. To keep them, put the ID column first."
    )


def _commented_ids(
    cells: pd.Series, times: pd.Series, subjects: Collection[str], settled: Array
) -> Array:
    """A C is a mark on rows that are no subject's whole records."""
    labels = to_labels(cells)
    timed, hours = times.astype("str").str.match(r"\s*[-+.]*\d").to_numpy(), numbers_in(times)
    places = {
        as_id(str(label)): np.asarray(at) for label, at in labels.groupby(labels).indices.items()
    }
    plain = [label for label in places if label[0] not in "Cc"]
    numbered = bool(plain) and all(re.fullmatch(NUMERAL, label) for label in plain)
    several = all(len(places[label]) > 1 for label in plain)
    found = np.zeros(len(labels), dtype=bool)
    for label, own in places.items():
        if label[0] not in "Cc" or label in subjects:
            continue
        stems = [as_id(stem.strip()) for stem in (label[1:], label.lstrip("Cc"))]
        other = next((places[stem] for stem in stems if stem in places), None)
        if not timed[own].any() or (numbered and re.match(r"[Cc]+($|\s)", label)):
            mark, unsure = True, False
        elif other is None:
            mark, unsure = False, numbered and several and len(own) == 1
        else:
            # A subject in its own right has a block of records, from as early as its namesake's.
            block = own[-1] - own[0] + 1 == len(own) and not other[0] < own[0] < other[-1]
            block &= len(own) > 1 or len(other) == 1
            early = not hours[own[0]] > hours[other[0]]
            leads, follows = own[-1] + 1 == other[0], own[0] - 1 == other[-1]
            joins = (follows and not early) or (leads and hours[own[-1]] <= hours[other[0]])
            mark = not block or (joins and len(own) + len(other) > 2)
            unsure = not mark and stems[1].isdigit() and (leads or follows or not early)
        if unsure and not settled[own].all():
            raise ValueError(
                f"ID {label!r} in rows {listing(cells.index[own])} may be a subject, or records "
                "that are commented out. Pass ignore='C' to leave out every row that starts with "
                "C, or give the subject another label."
            )
        found[own] = mark
    return found
