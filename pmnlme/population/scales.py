"""Lengths and directions in the parameters, measured from the data.

Steps, tolerances and first guesses at Omega are all taken from here, so that a fit depends on
neither the unit nor the origin of a parameter or of time.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pmnlme.runtime.arrays import Array


@dataclass(frozen=True)
class Scales:
    """Lengths on each parameter's working scale.

    `unit` is a move that one subject's data just notice. `width` is a generous guess at the
    spread between subjects, and the longest move that an update may make. A move ``d`` of several
    parameters is ``|root @ d|`` widths long. `root` is diagonal unless they lie on a ridge, as an
    intercept and a slope do when time is in calendar years.
    """

    unit: Array
    width: Array
    root: Array

    @property
    def has_ridge(self) -> bool:
        """Whether any parameters must move together."""
        return bool(np.count_nonzero(self.root) > len(self.root))

    def directions(self, params: Sequence[int] | Array) -> tuple[Array, Array]:
        """Unrelated moves of these parameters (columns), and how many of each make one width.

        Each moves its own parameter by 1, and those listed before it so as to follow any ridge.
        """
        if not self.has_ridge or not len(params):
            return np.eye(len(params)), self.width[params]
        triangle = np.linalg.qr(self.root[:, params], mode="r")
        return np.linalg.inv(triangle / np.diag(triangle)[:, None]), 1 / np.abs(np.diag(triangle))

    def within(self, groups: Sequence[Array], params: Array) -> tuple[Array, Array]:
        """`directions` for entries that stand for `params`, and move together only in `groups`."""
        moves, width = np.eye(len(params)), self.width[params]
        for group in groups if self.has_ridge else ():
            moves[np.ix_(group, group)], width[group] = self.directions(params[group])
        return moves, width

    def steps(self, curvature: Array | None = None) -> Array:
        """Steps for `differences`, given the typical second derivative where it is known."""
        if curvature is None:
            return 0.01 * self.unit
        return 0.01 / np.sqrt(np.abs(curvature) + 1 / self.width**2)
