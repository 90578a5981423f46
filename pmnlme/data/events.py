"""NONMEM's event records: check them, and turn them into a dosing schedule."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd

from pmnlme.data.cells import Array, listing, tidy, to_labels, to_numbers, unknown_column
from pmnlme.data.doses import Schedule, expand_records

_NUMERIC = ("TIME", "AMT", "EVID", "MDV", "CMT", "RATE", "DUR", "ADDL", "II", "SS")
EVENT_COLUMNS = ("ID", "DV", "CENS", "LIMIT", "C", *_NUMERIC)
_UNSUPPORTED = {
    r"DATE|DAT[123]": "Put the elapsed time in TIME, and drop it.",
    r"TINF|INFDUR": "Call it DUR if it is the duration of the infusion.",
    r"PCMT|CALL|CONT|L1|L2|ADM|ADMID|MDOSE|TAU|ALAG\d*": "Drop it if it does not matter.",
    r"BLQ|BQL|BLOQ": "Call it CENS, with the limit in DV, or drop those rows and the column.",
}


class Events:
    """A table of event records, with its comment rows removed and its columns recognised."""

    def __init__(self, table: pd.DataFrame) -> None:
        if not isinstance(table, pd.DataFrame):
            raise ValueError(
                f"Event records must be a table or a path, not {type(table).__name__}."
            )
        table = table.rename(
            columns=lambda name: re.sub(r"^\s*[#@]\s*(?=ID\s*$)", "", str(name), flags=re.I).strip()
        )
        upper = table.columns.str.upper()
        if (twice := upper.duplicated(keep=False) & upper.isin(EVENT_COLUMNS)).any():
            raise ValueError(
                f"The columns {listing(table.columns[twice])} mean the same. Keep one."
            )
        self.names = {
            key: name
            for key, name in zip(upper, table.columns, strict=True)
            if key in EVENT_COLUMNS
        }
        for key in ("ID", "TIME", "DV"):
            if key not in self.names:
                raise unknown_column(key, table.columns)
        lead, comment = table.iloc[:, 0].astype("str").str.strip(), np.zeros(len(table), dtype=bool)
        if upper[0] in EVENT_COLUMNS:
            marks = (
                r"[#@]|C( |$)" if upper[0] != "ID" or self._others_are_numbers(lead) else r"[#@]"
            )
            comment = lead.str.match(marks, na=False).to_numpy()
        self.comments = int(comment.sum())
        used = [name for key, name in self.names.items() if key != "C"]
        blank = table[used].apply(tidy).isna().all(axis=1)
        self.table = table[~(comment | blank.to_numpy())]
        self._check_columns()
        self.values = {key: self._numbers(key) for key in _NUMERIC}
        self._classify()

    @staticmethod
    def _others_are_numbers(ids: pd.Series) -> bool:
        """Whether a lone C among the IDs is a comment mark, and not a subject called C."""
        others = ids[~ids.str.match(r"[#@]|C( |$)", na=True)]
        return bool(pd.to_numeric(others, errors="coerce").notna().all())

    def _numbers(self, key: str) -> Array:
        return (
            to_numbers(self.table[self.names[key]])
            if key in self.names
            else np.full(len(self.table), np.nan)
        )

    def _refuse(self, where: Array, problem: str, table: pd.DataFrame | None = None) -> None:
        if where.any():
            rows = (self.table if table is None else table)[where]
            subjects = to_labels(rows[self.names["ID"]]).unique()
            raise ValueError(
                f"Records {listing(rows.index)} (subjects {listing(subjects)}): {problem}"
            )

    def _check_columns(self) -> None:
        for name in self.table.columns:
            for pattern, mend in _UNSUPPORTED.items():
                if (
                    re.fullmatch(pattern, name.upper())
                    and (to_labels(self.table[name]).dropna() != "0").any()
                ):
                    raise ValueError(f"Column {name!r} is not supported. {mend}")

    def _classify(self) -> None:
        """Decide what each record is, and refuse those that are invalid or unsupported."""
        given, refuse = self.values, self._refuse
        v = {key: np.nan_to_num(values) for key, values in given.items()}
        refuse(to_labels(self.table[self.names["ID"]]).isna().to_numpy(), "ID is blank.")
        refuse(np.isnan(given["TIME"]), "TIME is blank.")
        endless = (v["SS"] > 0) & (v["AMT"] == 0) & (v["RATE"] > 0)
        evid = np.where(np.isnan(given["EVID"]), (v["AMT"] != 0) | endless, v["EVID"])
        dose = np.isin(evid, (1, 4))
        refuse(~np.isin(evid, range(5)), "EVID must be 0, 1, 2, 3 or 4.")
        refuse(~np.isin(v["MDV"], (0, 1)), "MDV must be 0 or 1.")
        refuse(~np.isin(v["SS"], (0, 1, 2)), "SS must be 0, 1 or 2.")
        refuse(dose & np.isnan(given["AMT"]) & ~endless, "a dose needs an AMT.")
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
        refuse(
            by_rate & (v["DUR"] > 0) & ~np.isclose(duration, v["DUR"], rtol=1e-3),
            "RATE and DUR disagree.",
        )
        repeats = ((v["ADDL"] > 0) | (v["SS"] > 0)) & ~endless
        refuse(repeats & (v["II"] == 0), "ADDL and SS need an interval in II.")
        refuse(
            endless & ((v["II"] > 0) | (v["ADDL"] > 0)),
            "a constant infusion at steady state has no II or ADDL.",
        )
        refuse(
            dose & (v["II"] > 0) & {"ADDL", "SS"}.isdisjoint(self.names),
            "II is set, but there is no ADDL or SS column.",
        )

        # A constant infusion at steady state is an endless run of unit infusions that ends now.
        interval = np.where(endless, 1.0, v["II"] * (v["SS"] > 0))
        self._doses = np.column_stack(
            [
                v["TIME"] - endless,
                amount,
                duration,
                by_rate & ~endless,
                interval,
                np.maximum(v["CMT"], 1),
            ]
        )
        self._reset, self._steady = evid >= 3, v["SS"] == 1
        self.samples = evid == 0
        self.seen = self.samples & (v["MDV"] == 0)
        self.seen[self.seen] = ~np.isnan(to_numbers(self.table[self.names["DV"]][self.seen]))
        self._check_one_output()

    def _check_one_output(self) -> None:
        for name in self.table.columns[
            self.table.columns.str.upper().isin(("CMT", "DVID", "YTYPE"))
        ]:
            kinds = to_labels(self.table[name][self.seen]).dropna()
            if len(kinds := kinds[(kinds != "0") | (name.upper() != "CMT")].unique()) > 1:
                raise ValueError(
                    f"The observations have {name} {listing(kinds)}, but several outputs are not "
                    "supported. Keep the observations of one."
                )

    def schedule(self, kept: Array, owner: Array) -> tuple[Schedule, Array, Array]:
        """As `expand_records`, for the records `kept`, sorted by their subjects `owner`."""
        time, fresh = self.values["TIME"][kept], np.diff(owner, prepend=-1) > 0
        self._refuse(
            (np.diff(time, prepend=0) < 0) & ~fresh & ~self._reset[kept],
            "TIME goes backwards. Sort each subject's records by time, or start the new period "
            "with EVID 3 or 4.",
            self.table.iloc[kept],
        )
        self._refuse(
            (np.diff(kept, prepend=0) > 1) & ~fresh & self._reset[kept],
            "this ID comes back after other subjects' records, which NONMEM takes for a new "
            "subject. Give it a new ID, or keep each subject's records together.",
            self.table.iloc[kept],
        )
        additional, spacing = (np.nan_to_num(self.values[key][kept]) for key in ("ADDL", "II"))
        opens = fresh | self._reset[kept] | self._steady[kept]
        schedule, period, last = expand_records(
            opens, owner, time, self._doses[kept], additional, spacing
        )
        measured = int(np.nan_to_num(self.values["CMT"][self.seen]).max(initial=0))
        return replace(schedule, measured_in=measured or None), period, last
