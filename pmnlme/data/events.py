"""NONMEM's event records: check them, and turn them into a dosing schedule."""

import re
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from pmnlme.data.columns import numbers_in, tidy, to_labels, to_numbers, unknown_column
from pmnlme.data.doses import DoseHistory, expand_records
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_NUMERIC = ("TIME", "AMT", "EVID", "MDV", "CMT", "RATE", "DUR", "ADDL", "II", "SS")
EVENT_COLUMNS = ("ID", "DV", "CENS", "LIMIT", "C", *_NUMERIC)
ROLES = {"subject": "ID", "time": "TIME", "response": "DV", "censored": "CENS", "limit": "LIMIT"}
DOSE_COLUMNS = ("AMT", "RATE", "DUR", "ADDL", "II", "SS")
_UNSUPPORTED = {
    r"TINF|INFDUR": "If it is the duration of the infusion, pass columns={{{name!r}: 'DUR'}}.",
    r"PCMT|CALL|CONT|L1|L2|ADM|ADMID|MDOSE|TAU|ALAG\d*": (
        "If it does not matter, drop it with columns={{{name!r}: None}}."
    ),
}
# What other programs and people call NONMEM's columns.
_SYNONYMS = {
    "ID": r"U?SUBJ(ECT)?_?(ID)?|PATIENT|PAT|PID",
    "TIME": r"T|TIM|TAFD|HOURS?|HR|DAY",
    "DV": r"CONC\w*|OBS\w*|Y|CP|COBS|L?N?I?DV",
    "AMT": r"AMOUNT|DOSE",
}


def event_names(table: pd.DataFrame, needed: Iterable[str] = ()) -> dict[str, str]:
    """The table's spelling of each of NONMEM's columns that it has."""
    reserved = [name for name in table.columns.tolist() if name.upper() in EVENT_COLUMNS]
    names = {name.upper(): name for name in reserved}
    if len(names) < len(reserved):
        keys = [name.upper() for name in reserved]
        twice = [name for name in reserved if keys.count(name.upper()) > 1]
        raise ValueError(f"The columns {listing(twice)} mean the same. Keep one.")
    if lacking := [key for key in needed if key not in names]:
        mend = _renaming(table, [key for key in _SYNONYMS if key not in names])
        raise ValueError(
            f"{unknown_column(lacking[0], table.columns)} "
            + (mend or f"To rename one, pass columns={{'its name': {lacking[0]!r}}}.")
        )
    return names


def numbers_of(table: pd.DataFrame, name: str | None) -> Array:
    """A column as numbers; one that the table lacks is blank."""
    return np.full(len(table), np.nan) if name is None else to_numbers(table[name])


def _renaming(table: pd.DataFrame, keys: Iterable[str]) -> str:
    """Advice on the columns that may stand for `keys`, if there are any."""
    upper = table.columns.str.upper()
    guesses = {
        name: key for key in keys for name in table.columns[upper.str.fullmatch(_SYNONYMS[key])][:1]
    }
    return f"If that is what they mean, pass columns={guesses}." if guesses else ""


def _is_set(column: pd.Series) -> Array:
    if column.dtype.kind in "biuf":
        return column.to_numpy(float, na_value=0) != 0
    labels = to_labels(tidy(column)).str.lower()
    return (labels.notna() & ~labels.isin(("0", "false", "n", "no"))).to_numpy()


def check_flags(table: pd.DataFrame) -> None:
    """Refuse amounts and flags under names that are not NONMEM's, which would go unread."""
    names = event_names(table)
    explained = np.zeros(len(table), dtype=bool)
    for key in {"CENS", "MDV", "EVID", "AMT"}.intersection(names):
        explained |= _is_set(table[names[key]])
    for name in table.columns.tolist():
        if str(name).upper() == "AMOUNT" and "AMT" not in names:
            raise ValueError(
                f"There is no column 'AMT'. If {name!r} holds the doses, pass "
                f"columns={{{name!r}: 'AMT'}}; if not, give it another name with columns=."
            )
        if (
            re.fullmatch("BLQ|BQL|BLOQ", str(name).upper())
            and (flagged := _is_set(table[name]) & ~explained).any()
        ):
            flag = to_labels(table[name][flagged])[0]
            raise ValueError(
                f"Column {name!r} is not supported under that name. To censor the rows that it "
                f"flags, with the limit in DV, pass columns={{{name!r}: 'CENS'}}. To leave them "
                f'out, pass ignore="{name} == {flag if flag.isdigit() else repr(flag)}".'
            )


class Events:
    """Plain event records, as `EventReader` leaves them, and what each one is."""

    def __init__(self, table: pd.DataFrame) -> None:
        self.table, self.names = table, event_names(table, ("ID", "TIME", "DV"))
        self.values = {key: numbers_of(table, self.names.get(key)) for key in _NUMERIC}
        self._classify()

    def _refuse(self, where: Array, problem: str, table: pd.DataFrame | None = None) -> None:
        if where.any():
            rows = (self.table if table is None else table)[where]
            subjects = to_labels(rows[self.names["ID"]]).unique()
            raise ValueError(
                f"Records {listing(rows.index)} (subjects {listing(subjects)}): {problem}"
            )

    def check_nothing_is_lost(self) -> None:
        """Refuse columns and flags that say something which the fit would not hear."""
        for pattern, mend in _UNSUPPORTED.items():
            for name in filter(re.compile(pattern, re.I).fullmatch, self.table.columns.tolist()):
                if _is_set(self.table[name]).any():
                    raise ValueError(f"Column {name!r} is not supported. {mend.format(name=name)}")
        flagged = "CENS" in self.names and _is_set(self.table[self.names["CENS"]])
        self._refuse(
            flagged & self.samples & (self.values["MDV"] != 1) & ~self.seen,
            f"CENS is set, but DV is missing. Put the limit in DV, or leave such rows out with "
            f"ignore='{self.names.get('CENS')} != 0'.",
        )

    @property
    def unused_responses(self) -> dict[str, int]:
        """How many values of DV stand on records that are no observations; 0 is a filler."""
        cells = tidy(self.table[self.names["DV"]][~self.samples])
        filled = cells.notna().to_numpy() & (numbers_in(cells) != 0)
        dose = np.isin(self.evid[~self.samples], (1, 4))
        return {
            "DV on a dose record": int((filled & dose).sum()),
            "DV on a record with EVID 2 or 3": int((filled & ~dose).sum()),
        }

    def _classify(self) -> None:
        """Decide what each record is, and refuse those that are invalid or unsupported."""
        given, refuse = self.values, self._refuse
        v = {key: np.where(np.isnan(values), 0.0, values) for key, values in given.items()}
        refuse(to_labels(self.table[self.names["ID"]]).isna().to_numpy(), "ID is blank.")
        refuse(np.isnan(given["TIME"]), "TIME is blank or missing.")
        endless = (v["SS"] > 0) & (v["AMT"] == 0) & (v["RATE"] > 0)
        evid = np.where(np.isnan(given["EVID"]), (v["AMT"] != 0) | endless, v["EVID"])
        dose = np.isin(evid, (1, 4))
        refuse(~np.isin(evid, range(5)), "EVID must be 0, 1, 2, 3 or 4.")
        refuse(~np.isin(v["MDV"], (0, 1)), "MDV must be 0 or 1.")
        refuse(~np.isin(v["SS"], (0, 1, 2)), "SS must be 0, 1 or 2.")
        mend = "" if "AMT" in self.names or not dose.any() else _renaming(self.table, ["AMT"])
        refuse(dose & np.isnan(given["AMT"]) & ~endless, f"a dose needs an AMT. {mend}".strip())
        for key in ("AMT", "DUR", "ADDL", "II"):
            refuse(v[key] < 0, f"{key} is negative.")
        for key in ("AMT", "RATE", "DUR", "ADDL", "SS"):
            refuse(~dose & (v[key] != 0), f"{key} is set, but EVID does not mark a dose (1 or 4).")
        for key in ("ADDL", "CMT"):
            refuse(v[key] != np.round(v[key]), f"{key} must be a whole number.")
        refuse(v["CMT"] < 0, "a negative CMT, which switches a compartment off, is not supported.")
        by_rate = v["RATE"] > 0
        refuse(
            (v["RATE"] < 0) & ~((v["RATE"] == -2) & (v["DUR"] > 0)),
            "a negative RATE, for a modelled rate or duration, is not supported. Give RATE or DUR.",
        )
        amount = np.where(endless, v["RATE"], v["AMT"])
        duration = np.where(by_rate, amount / np.where(by_rate, v["RATE"], 1), v["DUR"])
        differ = (v["DUR"] > 0) & ~np.isclose(duration, v["DUR"], rtol=1e-3)
        refuse(differ, "RATE and DUR disagree.")
        repeats = ((v["ADDL"] > 0) | (v["SS"] > 0)) & ~endless
        refuse(repeats & (v["II"] == 0), "ADDL and SS need an interval in II.")
        repeated = (v["II"] > 0) | (v["ADDL"] > 0)
        refuse(endless & repeated, "a constant infusion at steady state has no II or ADDL.")
        if {"ADDL", "SS"}.isdisjoint(self.names):
            refuse(dose & repeated, "II is set, but there is no ADDL or SS column.")

        interval = np.where(endless, np.inf, v["II"] * (v["SS"] > 0))
        infusion = duration * ~endless, by_rate & ~endless
        self._doses = np.column_stack([v["TIME"], amount, *infusion, interval, v["CMT"].clip(1)])
        self.starts = (evid >= 3) | (v["SS"] == 1)
        self.evid, self.samples = evid, evid == 0
        self.seen = self.samples & (v["MDV"] == 0)
        self.response = np.full(len(evid), np.nan)
        self.response[self.seen] = to_numbers(self.table[self.names["DV"]].iloc[self.seen])
        self.seen = ~np.isnan(self.response)

    def schedule(self, kept: Array, owner: Array) -> tuple[DoseHistory, Array, Array]:
        """As `expand_records`, for the records `kept`, sorted by their subjects `owner`."""
        time, fresh = self.values["TIME"][kept], np.diff(owner, prepend=-1) > 0
        self._refuse(
            (np.diff(time, prepend=0) < 0) & ~fresh & (self.evid[kept] < 3),
            "TIME goes backwards. Sort each subject's records by time, or start the new period "
            "with EVID 3 or 4.",
            self.table.iloc[kept],
        )
        additional, spacing = (np.nan_to_num(self.values[key][kept]) for key in ("ADDL", "II"))
        opens = fresh | self.starts[kept]
        schedule, period, last = expand_records(
            opens, owner, time, self._doses[kept], additional, spacing
        )
        measured = int(np.nan_to_num(self.values["CMT"][self.seen]).max(initial=0))
        return replace(schedule, measured_in=measured or None), period, last
