"""Recognise a label that is spelt in another way."""

import re
import unicodedata
from collections.abc import Iterable
from decimal import Decimal

import pandas as pd

NUMERAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
TRUTH = {"true": "1", "false": "0"}


def _key(label: str, numbers: bool) -> str | Decimal:
    """What the spellings of one label have in common."""
    if numbers and re.fullmatch(NUMERAL, number := TRUTH.get(label.lower(), label)):
        # Single precision prints 0.1 as 0.10000000149011612.
        return Decimal(f"{float(number):.7g}" if re.search(r"\.\d{11}", number) else number)
    return unicodedata.normalize("NFC", label)


def recode(labels: pd.Series, known: Iterable[str], *, numbers: bool = True) -> pd.Series:
    """The labels, each in the spelling of the one `known` label that it stands for, if any.

    Unicode forms are alike. With `numbers`, so are 1, "01" and True.
    """
    known = pd.Index(known, dtype="str")
    strange = labels[~labels.isin(known)].dropna().unique()
    if not len(strange):
        return labels
    spellings: dict[str | Decimal, str | None] = {}
    for label in known:
        key = _key(label, numbers)
        spellings[key] = None if key in spellings else label
    found = {label: spellings.get(_key(label, numbers)) or label for label in strange}
    return labels.mask(labels.isin(strange), labels.map(found).astype("str"))


def one_spelling(labels: pd.Series) -> pd.Series:
    """The labels, with the shortest spelling of a number in place of its others."""
    longest_first = sorted(labels.dropna().unique(), key=lambda label: (-len(label), label))
    numerals = [label for label in longest_first if re.fullmatch(NUMERAL, label)]
    return recode(labels, {_key(label, True): label for label in numerals}.values())


def fold(name: str) -> str:
    """A column name, whatever its letter case and Unicode form."""
    return unicodedata.normalize("NFC", name).strip().lower()
