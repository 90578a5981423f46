"""Read a NONMEM-style text file into a table."""

import csv
import re
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import pandas as pd

from pmnlme.runtime.messages import listing

_COMMENT = re.compile(r"""\s*["']?\s*[#@]""")


def read_events(
    path: str | PathLike[str], columns: Mapping[str, str | None], marks: str
) -> pd.DataFrame:
    """The records as text, indexed by their line in the file.

    The header is the first line that names ID and TIME, or what `columns` pairs with them. Its
    separator is the file's: a comma, a semicolon, a tab or spaces. Lines above it, blank lines and
    remarks are passed over. A line that starts with C or with the pattern `marks` may be prose.
    """
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not UTF-8 text ({error}). Save it as UTF-8, or read it with pandas and "
            "pass the table."
        ) from None
    # A commented line is the header only if no other is, as a remark can mention ID and TIME too.
    pairs = [{old.upper(), str(new).upper()} for old, new in columns.items()]
    needed = [{key}.union(*(pair for pair in pairs if key in pair)) for key in ("ID", "TIME")]
    found = [number for number, line in enumerate(lines[:200]) if _header(line, needed)]
    if not found:
        raise ValueError(
            f"{path} has no header line that names ID and TIME. It begins {listing(lines[:2])}. "
            "If they have other names, pass those as in columns={'SUBJ': 'ID', 'HOURS': 'TIME'}."
        )
    top = next((number for number in found if not _COMMENT.match(lines[number])), found[-1])
    header, separator = _header(lines[top], needed), _separator(lines[top])
    # Spreadsheets add empty cells at the end of the header.
    records, ragged, least = {}, {}, max(at for at, name in enumerate(header) if name) + 1
    for number, line in enumerate(lines[top + 1 :], start=top + 2):
        remark = _COMMENT.match(line) or (separator != ";" and line.lstrip().startswith(";"))
        if not remark and any(cells := _cells(line, separator)) and cells != header:
            if len(cells) < least or any(cells[len(header) :]):
                ragged[number] = cells
            else:
                records[number] = (cells + [""] * len(header))[: len(header)]
    starts = {cells[0] for cells in records.values()} if ragged else set()
    for number, (first, *rest) in ragged.items():
        prose = first[:1] in ("C", "c") and first not in starts
        if not (prose or re.match(rf"C(\s|$)|{marks}", first)):
            raise ValueError(
                f"Line {number} of {path} has {len(rest) + 1} cells, but the header has "
                f"{len(header)}: {lines[number - 1][:80]!r}. Write '.' for a missing value, use "
                "'.' as the decimal mark, and start a comment with '#'."
            )
        records[number] = ["#"] + [""] * (len(header) - 1)
    # A first column with no name may hold the flags that comment rows out.
    header[0] = header[0] or "Unnamed: 0"
    table = pd.DataFrame(
        list(records.values()), pd.Index(list(records), name="line"), header, dtype="str"
    )
    return table.loc[:, table.columns != ""].sort_index()


def _separator(line: str) -> str:
    return next((each for each in ",;\t" if each in line), " ")


def _header(line: str, needed: list[set[str]]) -> list[str]:
    names = _cells(line.lstrip("#@ "), _separator(line))
    found = {name.upper().lstrip("#") for name in names} | {"ID" * (names[:1] == ["CID"])}
    return names if all(each & found for each in needed) else []


def _cells(line: str, separator: str) -> list[str]:
    line = line.strip().replace("\t", " ") if separator == " " else line
    cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return [cell.strip() for cell in cells]
