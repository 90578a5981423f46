"""Turn the dates and clock times of event records into hours, by NM-TRAN's rules."""

import re
from collections.abc import Mapping, Sequence
from datetime import date

import numpy as np
import pandas as pd

from pmnlme.data.columns import tidy, to_labels, to_numbers
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
_MONTHS = "jan feb mar apr may jun jul aug sep oct nov dec".split()  # noqa: SIM905
_CLOCK = r"(?i)^(-?)(\d+):([0-5]?\d)(?::([0-5]?\d(?:\.\d*)?))?\s*(?:([ap])\.?m?\.?)?$"
_DATED = r"^(\S.*?\d)[ T]+(\d+:\d.*?)Z?$"
_LAST_20 = 50  # NM-TRAN's LAST20: two-digit years up to this one are in the 2000s


def is_clock(column: pd.Series) -> bool:
    """Whether the column holds times that are not plain numbers."""
    kind = column.dtype.kind
    return kind in "mM" or (
        kind not in "biuf" and bool(column.astype("str").str.contains(":").any())
    )


def to_hours(column: pd.Series) -> Array:
    """Durations, hh:mm and hh:mm:ss as hours; plain numbers are hours already."""
    if column.dtype.kind == "m":
        return (column / pd.Timedelta(hours=1)).to_numpy(float, na_value=np.nan)
    if not is_clock(column):
        return to_numbers(column)
    text = tidy(column.astype("str"))
    parts = text.str.extract(_CLOCK)
    hour, minute, second = (pd.to_numeric(parts[at]).fillna(0) for at in (1, 2, 3))
    hour = hour.where(parts[4].isna(), hour % 12 + 12 * (parts[4].str.lower() == "p"))
    hours = np.where(parts[0] == "-", -1, 1) * (hour + minute / 60 + second / 3600).to_numpy()
    return np.where(parts[1].notna(), hours, to_numbers(text.mask(parts[1].notna().to_numpy())))


def elapsed(
    times: pd.Series,
    dates: pd.Series | None,
    labels: pd.Series,
    order: str | None,
    zero: Mapping[str, Sequence[float]],
) -> tuple[Array, str | None, str, dict[str, Sequence[float]]]:
    """Hours since each subject's first record, or since its day and hour in `zero`.

    Also returns the order in which the dates were read, their form, and every subject's day and
    hour. Only days of one form can be compared.
    """
    if times.dtype.kind == "M":
        times = pd.to_datetime(times, utc=True).dt.strftime("%Y-%m-%d %H:%M:%S.%f")
    if (both := times.astype("str").str.strip().str.extract(_DATED))[0].notna().any():
        dates = both[0].fillna(times.astype("str")).rename(times.name)
        times = both[1].fillna("0:00").rename(times.name)
    hours, days, form = to_hours(times), np.zeros(len(times)), "clock times without dates"
    if dates is not None:
        days, order = _days(dates, labels, order)
        form = "days of the study" if days.max() < 1e5 else "dates and times"
        if dates.astype("str").str.fullmatch(r"\s*\d+[-/. ]\d+\s*").all() and days.max() >= 1e5:
            form = "dates without years"
    moments = pd.DataFrame({"day": days, "hour": hours})
    first = moments.groupby(labels.to_numpy()).first()
    late = (hours >= 24) & (days > first["day"].reindex(labels).to_numpy())
    if dates is not None and late.any() and not is_clock(times):
        raise ValueError(
            f"{times.name} is 24 or more in rows {listing(times.index[late])}, so it may be the "
            f"time elapsed and not the hour of the day in {dates.name!r}. If so, pass "
            f"columns={{{dates.name!r}: None}}; if not, write it as hh:mm."
        )
    starts = {**dict(zip(first.index, first.to_numpy().tolist(), strict=True)), **zero}
    since = moments.to_numpy() - pd.DataFrame(starts).T.reindex(labels).to_numpy()
    # Rounded like the times of additional doses, which they must be able to meet.
    return np.round(since @ [24, 1], 10), order, form, starts


def _days(dates: pd.Series, labels: pd.Series, order: str | None) -> tuple[Array, str | None]:
    """Day numbers. NONMEM's name for the column gives the order, unless the dates belie it."""
    name = str(dates.name)
    text = to_labels(tidy(dates.astype("str"))).str.replace(_DATED, r"\1", regex=True)
    if text.isna().any():
        raise ValueError(f"{name} is blank in rows {listing(dates.index[text.isna()])}.")
    codes, distinct = pd.factorize(text)

    def read(order: str) -> Array:
        return np.array([_day(cell, order) for cell in distinct])[codes]

    def span(days: Array) -> float:
        steps = pd.Series(days).groupby(labels.to_numpy()).diff().dropna()
        return np.inf if (steps < 0).any() else float(steps.sum())

    named = ORDERS.get(name.upper(), "mdy")
    days = read(chosen := order or named)
    if order is None and named == "mdy" and not np.isnan(other := read("dmy")).any():
        # Dates are written with dots where the day comes first.
        dotted = text.str.contains(".", regex=False).any() and span(other) < np.inf
        if not np.isnan(days).any() and (
            span(other) < span(days) or (dotted and span(other) != span(days))
        ):
            raise ValueError(
                f"The dates in {name!r}, such as {listing(distinct, 3)}, are ambiguous: NONMEM "
                "takes the month first, but they look as if the day comes first. Pass "
                "date_order='dmy' or date_order='mdy'."
            )
        if np.isnan(days).any() and text.str.contains(r"\d{4}").all():
            days, chosen = other, "dmy"
    if (bad := np.isnan(days)).any():
        raise ValueError(
            f"Column {name!r} holds {text[bad].iloc[0]!r} in row {listing(dates.index[bad][:1])}, "
            f"which is no date in the order {chosen!r}. Correct it, or pass date_order= as one "
            f"of {listing(ORDERS.values())}."
        )
    if (yearless := text.str.fullmatch(r"\d+\D+\d+").to_numpy()).any():
        leap = date(2000, 2, 29).toordinal()
        ends = pd.Series(days).groupby(labels.to_numpy()).agg(["min", "max"])
        unsure = (ends["min"] < leap) & (ends["max"] > leap) & (leap not in days)
        if unsure.any() or pd.Series(yearless).groupby(labels.to_numpy()).nunique().max() > 1:
            raise ValueError(
                f"The dates in {name!r} are ambiguous without their years, as they pass the end "
                "of February or stand among full dates. Add the years."
            )
    return days, chosen


def _day(cell: str, order: str) -> float:
    """The number of a day, or NaN if there is no such date."""
    if re.fullmatch(r"(19|20)\d{6}", cell):
        cell = f"{cell[:4]}-{cell[4:6]}-{cell[6:]}"
    if re.fullmatch(r"-?\d{1,5}", cell):
        return float(cell)
    parts = re.findall(r"\d+|[a-z]+", cell.lower())
    months = [part for part in parts if part[:3] in _MONTHS]
    if len(parts) == 3 and len(parts[0]) == 4 and parts[0].isdigit() and order[0] != "y":
        order = "ymd"
    elif len(parts) == 2:
        order = order.replace("y", "")
    if len(months) == 1:
        at = parts.index(months[0])
        parts[at], rest = str(_MONTHS.index(months[0][:3]) + 1), order.replace("m", "")
        order = rest[:at] + "m" + rest[at:]
    try:
        found = dict(zip(order, map(int, parts), strict=True))
        year = found.get("y", 2000)
        year += 0 if year > 99 else 2000 if year <= _LAST_20 else 1900
        return date(year, found["m"], found["d"]).toordinal()
    except (ValueError, OverflowError):
        return np.nan
