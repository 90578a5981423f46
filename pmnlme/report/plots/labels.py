"""Places for the labels of points, so that none overprints another."""

from collections.abc import Sequence

import numpy as np

from pmnlme.runtime.arrays import Array

_LETTER, _LINE = 0.082, 0.17  # inches, generously, for text of 8 points


def place(
    points: Array, texts: Sequence[str], inches: tuple[float, float], right: bool
) -> list[Array | None]:
    """Each label's lower left corner, nearest first; or None where there is no room left.

    `points` (label, 2) and the corners are shares of a panel that is this many `inches` in size.
    Labels lie to the left of their points, or if they may, to the `right`.
    """
    taken, found, height = np.zeros((0, 4)), list[Array | None](), _LINE / inches[1]
    gap, rows = 0.05 / inches[0], np.arange(-round(1 / height), round(1 / height) + 1)
    rises = (rows[np.argsort(np.abs(rows - 0.25), kind="stable")] + 0.15) * height
    for (x, y), text in zip(points, texts, strict=True):
        width = len(text) * _LETTER / inches[0]
        left, low = np.meshgrid([x + gap] * right + [x - gap - width], y + rises)
        boxes = np.column_stack([left.flat, low.flat, left.ravel() + width, low.ravel() + height])
        # Labels keep off the labelled points too.
        others = np.vstack([taken, np.hstack([points, points])])
        apart = (boxes[:, None, :2] >= others[:, 2:] - 1e-9) | (
            boxes[:, None, 2:] <= others[:, :2] + 1e-9
        )
        free = apart.any(axis=2).all(axis=1) & ((boxes >= 0) & (boxes <= 1)).all(axis=1)
        found.append(boxes[free.argmax(), :2] if free.any() else None)
        taken = np.vstack([taken, boxes[free][:1]])
    return found
