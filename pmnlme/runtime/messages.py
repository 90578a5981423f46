"""Quote the user's own values in error messages."""

import os
from collections.abc import Iterable
from itertools import islice
from pathlib import Path

import numpy as np

LIBRARY = (f"{Path(__file__).parents[1]}{os.sep}",)  # the files that a warning does not blame


def listing(items: Iterable[object], most: int = 8) -> str:
    """Quote the first few items for an error message."""
    first = list(islice(items, most + 1))
    shown = [repr(x.item() if isinstance(x, np.generic) else x) for x in first[:most]]
    return ", ".join(shown + ["..."] * (len(first) > most))


def check_switches(**given: object) -> None:
    """Refuse an option that should be True or False and is neither."""
    for name, value in given.items():
        if not isinstance(value, bool | np.bool_):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
