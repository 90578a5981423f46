"""The array type, and index arithmetic for ragged and large arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

type Array = NDArray[Any]


def chunks(rows: int, columns: int) -> Iterator[slice]:
    """Slices of the rows of a large matrix that keep a temporary copy small."""
    size = max(1, 500_000 // columns)
    return (slice(at, at + size) for at in range(0, rows, size))


def ranges(starts: Array | int, counts: Array) -> Array:
    """The runs ``start, start + 1, ...`` of these lengths, laid end to end."""
    return np.repeat(starts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
