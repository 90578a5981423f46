"""From event records as users hold them to plain ones, in NONMEM's names and in numbers."""

import re
import warnings
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.data.clock import ORDERS, elapsed, is_clock, to_hours
from pmnlme.data.columns import is_text, numbers_in, tidy, to_labels, unknown_column
from pmnlme.data.comments import commented
from pmnlme.data.conditions import Condition
from pmnlme.data.events import EVENT_COLUMNS, event_names
from pmnlme.data.labels import NUMERAL, as_id, as_value, fold, one_spelling, recode
from pmnlme.data.missing import with_numbers, without_codes
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import LIBRARY, listing

_RESERVED = (*EVENT_COLUMNS, *ORDERS, "DVID")


@dataclass(frozen=True)
class Cleaned:
    """Plain records, what was taken out of them, and the reader with what it learnt."""

    table: pd.DataFrame
    reasons: Mapping[str, int]
    subjects: int  # how many lost every record
    renamed: Mapping[str, str]  # the ID in the file of each subject that was given a new one
    reader: "EventReader"


@dataclass(frozen=True)
class EventReader:
    """The options of `Data.from_nonmem`, kept so that a table to predict is read alike."""

    columns: Mapping[str, str | None] = field(default_factory=dict)
    ignore: Sequence[str] = ()
    returning_ids: str | None = None
    date_order: str | None = None
    missing: Sequence[float] = ()
    zero: Mapping[str, Sequence[float]] = field(default_factory=dict)  # each subject's day and hour
    form: str = "plain numbers"  # how time was written
    digests: Mapping[str, int] = field(default_factory=dict)  # of each ID's records, as given

    @classmethod
    def checked(
        cls, columns: Any, ignore: Any, returning_ids: Any, date_order: Any, missing: Any
    ) -> Self:
        """From the user's arguments."""
        ignore, missing = (
            [] if each is None else list(each) if isinstance(each, list | tuple) else [each]
            for each in (ignore, missing)
        )
        if columns is not None and not isinstance(columns, Mapping):
            raise ValueError("columns must map names to NONMEM's, such as {'CONC': 'DV'}.")
        if not all(isinstance(each, str) for each in ignore):
            raise ValueError("ignore must be a condition such as 'BLQ == 1', or a list of them.")
        if not all(isinstance(each, Real) for each in missing):
            raise ValueError(f"missing must be a number, a list of them or None, not {missing!r}.")
        if returning_ids not in (None, "same", "new"):
            raise ValueError(f"returning_ids must be 'same' or 'new', not {returning_ids!r}.")
        if date_order not in (None, *ORDERS.values()):
            raise ValueError(f"date_order must be one of {listing(ORDERS.values())}.")
        names = {
            str(old): None if new in (None, "DROP") else str(new)
            for old, new in (columns or {}).items()
        }
        ignore = [
            re.sub(r"""(?i)^\s*(IGNORE\s*=)?\s*["']?(\S)["']?\s*$""", r"\2", x) for x in ignore
        ]
        return cls(names, ignore, returning_ids, date_order, [float(each) for each in missing])

    @property
    def marks(self) -> str:
        """A pattern for the start of a line that `ignore` names by its first character."""
        single = [each for each in self.ignore if len(each) == 1]
        return "|".join("[A-Za-z@#]" if x == "@" else re.escape(x) for x in single) or "$^."

    def resolve(self, table: pd.DataFrame) -> Self:
        """With `columns` in the table's own spelling, each from its old name to its new."""
        spelling = {fold(name): name for name in table.columns}
        columns: dict[str, str | None] = {}
        for old, new in self.columns.items():
            backwards = old.upper() in _RESERVED and new is not None and fold(new) in spelling
            if backwards and (fold(old) not in spelling or str(new).upper() not in _RESERVED):
                old, new = str(new), old
            if fold(old) not in spelling:
                raise unknown_column(old, table.columns)
            columns[old if old in table else spelling[fold(old)]] = new
        targets = pd.Index([fold(new) for new in columns.values() if new is not None])
        if targets.has_duplicates:
            raise ValueError(f"columns gives two columns one name: {dict(self.columns)}.")
        return replace(self, columns=columns)

    def rename(self, table: pd.DataFrame) -> pd.DataFrame:
        """The table under its new names; a column whose name is taken by another is dropped."""
        if not self.columns:
            return table
        wanted = {fold(old): new for old, new in self.columns.items()}
        moves = {name: wanted[fold(name)] for name in table.columns if fold(name) in wanted}
        taken = {fold(new) for new in moves.values() if new is not None}
        kept = [
            moves[name] is not None if name in moves else fold(name) not in taken
            for name in table.columns
        ]
        return table.loc[:, kept].rename(columns=moves)

    def clean(
        self, given: pd.DataFrame, *, untyped: bool = False, subjects: pd.Index | None = None
    ) -> Cleaned:
        """Apply every rule.

        Text means nothing in an `untyped` table. A table to predict comes with the `subjects` of
        the fit. `ignore` was meant for the fitted records, so it applies only to a repeat of them.
        """
        table, fitting = self.rename(given), subjects is None
        names = event_names(table, ("ID", "TIME", "DV") if fitting else ("ID", "TIME"))
        used = [name for key, name in names.items() if key != "C"]
        gone = np.all([pd.isna(tidy(table[name]).array) for name in used], axis=0)
        dose = numbers_in(table[names["AMT"]]) > 0 if "AMT" in names else gone & False
        digests, again, whole = self._repeated(table, names, subjects)
        ignored = self._ignored(given, table, again, lenient=not fitting)
        comment = again & any(len(each) == 1 for each in self.ignore)
        if comment.any():
            comment &= table.iloc[:, 0].astype("str").str.strip().str.match(self.marks).to_numpy()
        if "DV" in names or "AMT" in names:  # a list of times has no comments
            settled = np.any([gone, comment, *ignored.values()], axis=0)
            comment |= commented(table, () if subjects is None else subjects, settled)
        reasons = {"commented out": (table.iloc[:, 0].notna().to_numpy() & comment).sum()}
        gone |= comment
        before = one_spelling(to_labels(table[names["ID"]][~gone])).nunique() if ignored else 0
        for text, rows in ignored.items():
            reasons[f"ignored by {text}"] = (rows & ~gone & ~dose).sum()
            reasons[f"doses ignored by {text}"] = (rows & ~gone & dose).sum()
            gone |= rows
        if not whole and (met := [text for text, rows in ignored.items() if rows.any()]):
            warnings.warn(
                f"Records that the fit ignored by {listing(met)} are left out of the prediction "
                "too. To keep them, drop the column of responses from the table.",
                stacklevel=2,
                skip_file_prefixes=LIBRARY,
            )
        if gone.all():
            raise ValueError(f"No record is left{f': {reasons}' * any(reasons.values())}.")

        # Words in a row that is gone are what made its columns text.
        worded = [
            name
            for name, cells in (table[gone].items() if gone.any() else ())
            if is_text(cells) and not cells.dropna().astype("str").str.fullmatch(NUMERAL).all()
        ]
        dated = [name for name in table.columns.tolist() if name.upper() in ORDERS]
        labelled = [names["ID"], *dated]
        table = with_numbers(table[~gone], labelled, table.columns if untyped else worded, used)
        table = without_codes(table, self.missing, labelled)
        # In a table to predict, an ID is how a subject is asked for, unless it holds whole records.
        choice = self.returning_ids if fitting else "same"
        if dose.any() or again.any():
            choice = self.returning_ids or choice
        labels, renamed = _subjects(table[names["ID"]], subjects, choice)
        lost = max(0, before - labels.nunique() + len(renamed)) if ignored else 0
        if not labels.equals(to_labels(table[names["ID"]])):
            table[names["ID"]] = labels.array
        table, reader = self._hours(table, names, dated, labels)
        if subjects is not None and reader is not self:
            self.check_clock(reader, labels[labels.isin(subjects)])
            told = dose[~gone] | ("DV" in names and ~np.isnan(numbers_in(table[names["DV"]])))
            if len(adrift := set(labels) - set(self.zero) - set(labels[told])):
                raise ValueError(
                    f"New subjects {listing(sorted(adrift, key=str))} have no dose or response "
                    "from which to count their clock times. Give TIME in hours."
                )
        return Cleaned(table, reasons, lost, renamed, replace(reader, digests=digests))

    def check_clock(self, other: Self, known: Collection[str]) -> None:
        """Refuse the times that `other` read, if they cannot be set against the fit's start."""
        if len(known) and (other.form, other.date_order) != (self.form, self.date_order):
            advice = f"as in the fit, with date_order={self.date_order!r}"
            raise ValueError(
                f"Subjects {listing(dict.fromkeys(known))} were fitted with {self.form}, so these "
                f"{other.form} are ambiguous. Give TIME in hours on the fit's scale, or write it "
                f"{advice if self.form == other.form else 'as in the fit'}."
            )

    def _repeated(
        self, table: pd.DataFrame, names: Mapping[str, str], subjects: pd.Index | None
    ) -> tuple[dict[str, int], Array, bool]:
        """Each ID's digest, the rows of IDs that come as they did to the fit, and if all do."""
        again = np.full(len(table), subjects is None)
        if "DV" not in names or not (self.ignore or self.returning_ids == "new"):
            return {}, again, subjects is None
        read = [numbers_in(table[names[key]]) for key in ("TIME", "DV", "AMT") if key in names]
        # In single precision, as a table may have been through a file since the fit.
        values = pd.DataFrame(np.nan_to_num(np.column_stack(read)).astype(np.float32) + 0)
        hashes = pd.util.hash_pandas_object(values, index=False) // 2**32 * values.any(axis=1)
        ids = to_labels(table[names["ID"]]).fillna("").map(as_id)
        digests = {str(x): int(total) for x, total in hashes.groupby(ids).sum().items() if total}
        if subjects is None or digests == self.digests:
            return digests, again | True, True
        same = [x for x in map(as_id, subjects) if digests.get(x, -1) == self.digests.get(x)]
        return digests, ids.isin(same).to_numpy(), False

    def _ignored(
        self, given: pd.DataFrame, table: pd.DataFrame, rows: Array, lenient: bool
    ) -> dict[str, Array]:
        """Those `rows` that meet each condition, which may use a column's old name or its new."""
        found = {}
        for text in (each for each in self.ignore if len(each) != 1 and rows.any()):
            both = pd.concat([table, given.loc[:, ~given.columns.isin(table.columns)]], axis=1)
            found[text] = np.zeros(len(rows), dtype=bool)
            try:
                found[text][rows] = Condition(text, both[rows], self.missing).holds()
            except KeyError as error:
                if not lenient:
                    raise error.args[0] from None
        return found

    def _hours(
        self, table: pd.DataFrame, names: Mapping[str, str], dated: list[str], labels: pd.Series
    ) -> tuple[pd.DataFrame, Self]:
        """The records with TIME, II and DUR in hours, and without their dates."""
        for name in (names[key] for key in ("II", "DUR") if key in names):
            if is_clock(table[name]):
                table[name] = to_hours(table[name])
        dated = [name for name in dated if (to_labels(tidy(table[name])).dropna() != "0").any()]
        if len(dated) > 1:
            raise ValueError(
                f"The columns {listing(dated)} all give the date. Drop all but one, as in "
                f"columns={{{dated[-1]!r}: None}}."
            )
        times = table[names["TIME"]]
        if times.dtype.kind == "m" and not dated:
            table[names["TIME"]] = to_hours(times)
        elif dated or is_clock(times):
            dates = table[dated[0]] if dated else None
            hours, order, form, zero = elapsed(
                times, dates, labels.fillna(""), self.date_order, self.zero
            )
            table[names["TIME"]] = hours
            return table.drop(columns=dated), replace(self, date_order=order, form=form, zero=zero)
        return table, self


def _subjects(
    ids: pd.Series, subjects: pd.Index | None, returning: str | None
) -> tuple[pd.Series, dict[str, str]]:
    """Each record's subject, and the IDs behind the labels that were made up."""
    labels = to_labels(ids, exact=subjects is not None)
    if subjects is not None:
        labels = recode(labels, subjects, as_value if ids.dtype.kind == "f" else as_id)
    if ids.dtype.kind not in "iuf":
        known = labels.isin(() if subjects is None else subjects)
        labels = labels.where(known, one_spelling(to_labels(labels)))
    if returning == "same":
        return labels, {}
    visit = (labels != labels.ffill().shift()).groupby(labels).cumsum()
    if not (back := visit > 1).any():
        return labels, {}
    if returning is None:
        raise ValueError(
            f"IDs {listing(labels[back].unique())} come back after other subjects' records, "
            f"first in row {listing(ids.index[back.to_numpy()][:1])}. NONMEM takes each "
            "block of records for a new subject. Pass returning_ids='new' to read them so, or "
            "returning_ids='same' if each ID is one subject."
        )
    fresh = labels[back] + " (" + visit[back].astype(int).astype("str") + ")"
    return labels.mask(back, fresh), dict(zip(fresh, labels[back], strict=True))


def plain_header(table: Any) -> pd.DataFrame:
    """The table without spaces around its names, or the mark that comments its header out."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"Event records must be a table or a path, not {type(table).__name__}.")
    mark = re.compile(r"(?i)^\s*[#@]\s*(?=ID\s*$)")
    names = [mark.sub("", str(name)).strip() for name in table.columns.tolist()]
    if names[:1] == ["CID"] and "ID" not in map(str.upper, names):
        names[0] = "ID"
    return table.set_axis(pd.Index(names, dtype="str"), axis=1)
