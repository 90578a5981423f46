"""From event records as users hold them to plain ones, in NONMEM's names and in numbers."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.data.clock import ORDERS, elapsed, is_clock, to_hours
from pmnlme.data.columns import is_text, tidy, to_labels, unknown_column
from pmnlme.data.comments import commented
from pmnlme.data.conditions import Condition
from pmnlme.data.events import EVENT_COLUMNS, event_names
from pmnlme.data.labels import NUMERAL, fold, one_spelling, recode
from pmnlme.data.missing import with_numbers, without_codes
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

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
        wanted = {fold(old): new for old, new in self.columns.items()}
        moves = {name: wanted[fold(name)] for name in table.columns if fold(name) in wanted}
        taken = {fold(new) for new in moves.values() if new is not None}
        kept = [
            moves[name] is not None if name in moves else fold(name) not in taken
            for name in table.columns
        ]
        return table.loc[:, kept].rename(columns=moves)

    def clean(
        self,
        given: pd.DataFrame,
        *,
        untyped: bool = False,
        subjects: Collection[str] | None = None,
        whole: bool = False,
    ) -> Cleaned:
        """Apply every rule.

        Text means nothing in an `untyped` table. A table to predict comes with the `subjects` of
        the fit, and need not have the columns that `ignore` reads. One taken `whole` loses no row.
        """
        table = self.rename(given)
        names = event_names(table, ("ID", "TIME", "DV") if subjects is None else ("ID", "TIME"))
        used = [name for key, name in names.items() if key != "C"]
        gone = np.array(table[used].apply(tidy).isna().all(axis=1), dtype=bool)
        reasons, before = {}, 0
        if not whole:
            ignored = self._ignored(given, table, lenient=subjects is not None)
            comment = table.iloc[:, 0].astype("str").str.strip().str.match(self.marks).to_numpy()
            settled = np.any([gone, comment, *ignored.values()], axis=0)
            comment = comment | commented(table, () if subjects is None else subjects, settled)
            flagged = table.iloc[:, 0].notna().to_numpy() & comment
            reasons["commented out"], gone = flagged.sum(), gone | comment
            before = one_spelling(to_labels(table[names["ID"]][~gone])).nunique() if ignored else 0
            dose = _is_dose(table, names)
            for text, rows in ignored.items():
                reasons[f"ignored by {text}"] = (rows & ~gone & ~dose).sum()
                reasons[f"doses ignored by {text}"] = (rows & ~gone & dose).sum()
                gone = gone | rows
        if gone.all():
            raise ValueError(f"No record is left{f': {reasons}' * any(reasons.values())}.")

        # Words in a row that is gone are what made its columns text.
        worded = [
            name
            for name, cells in table[gone].items()
            if is_text(cells) and not cells.dropna().astype("str").str.fullmatch(NUMERAL).all()
        ]
        dated = [name for name in table if name.upper() in ORDERS]
        labelled = [names["ID"], *dated]
        table = with_numbers(table[~gone], labelled, table.columns if untyped else worded, used)
        table = without_codes(table, self.missing, labelled)
        labels, renamed = self._subjects(table, names["ID"], subjects)
        lost = max(0, before - labels.nunique() + len(renamed))
        if not labels.equals(to_labels(table[names["ID"]])):
            table[names["ID"]] = labels.array
        table, reader = self._hours(table, names, dated, labels)
        return Cleaned(table, reasons, lost, renamed, reader)

    def _ignored(self, given: pd.DataFrame, table: pd.DataFrame, lenient: bool) -> dict[str, Array]:
        """The rows that meet each condition, which may use a column's old name or its new."""
        both = pd.concat([table, given.loc[:, ~given.columns.isin(table.columns)]], axis=1)
        found = {}
        for text in (each for each in self.ignore if len(each) != 1):
            try:
                found[str(text)] = Condition(text, both).holds()
            except KeyError as error:
                if not lenient:
                    raise error.args[0] from None
        return found

    def _subjects(
        self, table: pd.DataFrame, name: str, subjects: Collection[str] | None
    ) -> tuple[pd.Series, dict[str, str]]:
        """Each record's subject, and the IDs behind the labels that were made up."""
        labels = to_labels(table[name])
        if subjects is not None:
            labels = recode(to_labels(table[name], exact=True), subjects)
            labels = labels.where(labels.isin(subjects), one_spelling(to_labels(labels)))
        elif table[name].dtype.kind not in "iuf":
            labels = one_spelling(labels)
        visit = (labels != labels.ffill().shift()).groupby(labels).cumsum()
        back = visit > 1
        # In a table to predict, an ID is how a subject is asked for.
        choice = self.returning_ids or (None if subjects is None else "same")
        if not back.any() or choice == "same":
            return labels, {}
        if choice is None:
            raise ValueError(
                f"IDs {listing(labels[back].unique())} come back after other subjects' records, "
                f"first in row {listing(table.index[back.to_numpy()][:1])}. NONMEM takes each "
                "block of records for a new subject. Pass returning_ids='new' to read them so, or "
                "returning_ids='same' if each ID is one subject."
            )
        fresh = labels[back] + " (" + visit[back].astype(int).astype("str") + ")"
        return labels.mask(back, fresh), dict(zip(fresh, labels[back], strict=True))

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
            hours, order, zero = elapsed(
                times, dates, labels.fillna(""), self.date_order, self.zero
            )
            table[names["TIME"]] = hours
            return table.drop(columns=dated), replace(self, date_order=order, zero=zero)
        return table, self


def _is_dose(table: pd.DataFrame, names: Mapping[str, str]) -> Array:
    if "AMT" not in names:
        return np.zeros(len(table), dtype=bool)
    return pd.to_numeric(table[names["AMT"]], errors="coerce").to_numpy(float, na_value=np.nan) > 0


def plain_header(table: Any) -> pd.DataFrame:
    """The table without spaces around its names, or the mark that comments its header out."""
    if not isinstance(table, pd.DataFrame):
        raise ValueError(f"Event records must be a table or a path, not {type(table).__name__}.")
    names = [re.sub(r"(?i)^\s*[#@]\s*(?=ID\s*$)", "", str(name)).strip() for name in table.columns]
    if names[:1] == ["CID"] and "ID" not in map(str.upper, names):
        names[0] = "ID"
    return table.set_axis(pd.Index(names, dtype="str"), axis=1)
