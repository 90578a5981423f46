"""Recognise a label that is spelt in another way."""

import re
import unicodedata
from collections.abc import Callable, Iterable
from decimal import Decimal

import pandas as pd

NUMERAL = r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,2})?"
TRUTH = {"true": "1", "false": "0"}


def as_text(label: str) -> str:
    """What the spellings of one label have in common: its Unicode forms are alike."""
    return unicodedata.normalize("NFC", label)


def as_id(label: str) -> str:
    """As `as_text`, and 01 is 1. But 1.10 is not 1.1, nor 1E2 100."""
    return re.sub(r"^0+(?=\d+$)", "", as_text(label))


def as_value(label: str) -> str | Decimal:
    """As `as_text`, and 1, "01", "1E0" and True are alike."""
    if re.fullmatch(NUMERAL, number := TRUTH.get(label.lower(), label)):
        # Single precision prints 0.1 as 0.10000000149011612.
        return Decimal(f"{float(number):.7g}" if re.search(r"\.\d{11}", number) else number)
    return as_text(label)


def recode(
    labels: pd.Series, known: Iterable[str], key: Callable[[str], object] = as_value
) -> pd.Series:
    """The labels, each in the spelling of the one `known` label with the same `key`, if any."""
    known = pd.Index(known, dtype="str").tolist()
    strange = {x for x in pd.unique(labels.to_numpy(object)) if isinstance(x, str)} - set(known)
    spellings: dict[object, str | None] = {}
    for label in known if strange else ():
        spellings[key(label)] = None if key(label) in spellings else label
    found = {label: other for label in strange if (other := spellings.get(key(label)))}
    return labels.mask(labels.isin(found), labels.map(found).astype("str")) if found else labels


def one_spelling(labels: pd.Series) -> pd.Series:
    """The IDs, with the shortest spelling of each in place of its others."""
    longest_first = sorted(labels.dropna().unique().tolist(), key=len, reverse=True)
    return recode(labels, list({as_id(x): x for x in longest_first}.values()), as_id)


def fold(name: str) -> str:
    """A column name, whatever its letter case and Unicode form."""
    return unicodedata.normalize("NFC", name).strip().lower()
