"""Read a NONMEM-style text file into a table."""

import csv
import re
from os import PathLike
from pathlib import Path

import pandas as pd

from pmnlme.data.cells import listing

_COMMENT = re.compile(r"""\s*["']?\s*[#@]""")


def read_events(path: str | PathLike[str]) -> pd.DataFrame:
    """The records as text, indexed by their line in the file.

    The header is the first line that names ID and TIME, and its separator is the file's: a
    comma, a semicolon, a tab or spaces. Lines above it, blank lines and comments are passed over.
    """
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error}). Save it as UTF-8, or read it with pandas and "
            "pass the table."
        ) from None
    # A commented line is the header only if no other is, as a remark can mention ID and TIME too.
    found = [number for number, line in enumerate(lines[:200]) if _header(line)]
    if not found:
        raise ValueError(
            f"{path} has no header line that names ID and TIME. It begins {listing(lines[:2])}."
        )
    top = next((number for number in found if not _COMMENT.match(lines[number])), found[-1])
    header, separator, records = _header(lines[top]), _separator(lines[top]), {}
    for number, line in enumerate(lines[top + 1 :], start=top + 2):
        remark = _COMMENT.match(line) or (separator != ";" and line.lstrip().startswith(";"))
        if not remark and any(cells := _cells(line, separator)) and cells != header:
            if not _is_flagged(cells[0]) and (
                len(cells) < len(_trim(header)) or any(cells[len(header) :])
            ):
                raise ValueError(
                    f"Line {number} of {path} has {len(cells)} cells, but the header has "
                    f"{len(header)}: {line[:80]!r}. Write '.' for a missing value, use '.' as the "
                    "decimal mark, and start a comment with '#'."
                )
            records[number] = (cells + [""] * len(header))[: len(header)]
    table = pd.DataFrame(
        list(records.values()), pd.Index(list(records), name="line"), header, dtype="str"
    )
    return table.loc[:, table.columns != ""]


def _separator(line: str) -> str:
    return next((each for each in ",;\t" if each in line), " ")


def _header(line: str) -> list[str]:
    names = _cells(line.lstrip("#@ "), _separator(line))
    return names if {"ID", "TIME"} <= {name.upper().lstrip("#") for name in names} else []


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip().replace("\t", " ") if separator == " " else line
    return [
        cell.strip()
        for cell in next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    ]


def _trim(header: list[str]) -> list[str]:
    """The header without the empty cells that spreadsheets add at its end."""
    return header[: max(at for at, name in enumerate(header) if name) + 1]


def _is_flagged(cell: str) -> bool:
    return cell == "C" or cell.startswith("C ")
