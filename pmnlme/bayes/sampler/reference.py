"""The distribution about which the population's parameters are proposed, learnt from draws."""

from itertools import product
from typing import NamedTuple, Self

import numpy as np

from pmnlme.runtime.arrays import Array

# The bends that are tried, with their kinks in standard deviations from the mean, and widths.
_BENDS = np.array(
    [
        (sign * bend, sign * kink, width)
        for sign, bend, (kink, width) in product(
            (-1, 1), (0.15, 0.3, 0.5, 0.7, 0.85), ((0, 1.0), (0, 0.3), (0.8, 0.5))
        )
    ]
)
_PRICE = 1.5  # the log-likelihood that a bend must gain
_MOST_DRAWS = 1000  # that the bends are chosen on


class Reference(NamedTuple):
    """``y = u - bend sqrt(1 + u^2)``, with ``u = (x - kink) / width``, has this mean and root.

    The bend lets a coordinate have one long tail, as the log of a variance near zero has.
    """

    kink: Array
    width: Array
    bend: Array
    mean: Array
    root: Array

    @classmethod
    def normal(cls, mean: Array, root: Array) -> Self:
        """With no bends."""
        sd = np.linalg.norm(root, axis=1)
        return cls(mean, sd, 0 * mean, 0 * mean, root / sd[:, None])

    @property
    def spread(self) -> Array:
        """Roughly a root of the covariance of x."""
        return self.width[:, None] * self.root

    def fitted(self, path: Array, effective: float) -> Self:
        """To draws (draw, coordinate), as far as their `effective` number supports."""
        scale = np.linalg.norm(self.spread, axis=1)
        centre, sd = path.mean(axis=0), np.maximum(path.std(axis=0), 0.03 * scale)
        kink, width, bend = centre.copy(), sd.copy(), np.zeros(len(sd))
        some = ((path - centre) / sd)[:: 1 + len(path) // _MOST_DRAWS]
        for j in range(len(sd)) if effective > len(sd) else ():
            # Each bend is judged given the other coordinates, so that it straightens a ridge.
            others = np.linalg.qr(np.column_stack([np.delete(some, j, 1), np.ones(len(some))]))[0]
            u = (some[:, [j]] - _BENDS[:, 1]) / _BENDS[:, 2]
            bent = np.column_stack([_bent(u, _BENDS[:, 0]) * _BENDS[:, 2], some[:, j]])
            left = np.log((bent - others @ (others.T @ bent)).std(axis=0) + 1e-300)
            gain = np.log1p(-_BENDS[:, 0] * u / np.hypot(1, u)).mean(axis=0) + left[-1] - left[:-1]
            if gain.max() * effective > _PRICE:
                bend[j], shift, share = _BENDS[best := gain.argmax()]
                kink[j], width[j], some[:, j] = (
                    centre[j] + shift * sd[j],
                    share * sd[j],
                    bent[:, best],
                )
        y = _bent((path - kink) / width, bend)
        own = np.maximum(y.std(axis=0), 0.03)
        before = self.root / np.linalg.norm(self.root, axis=1)[:, None]
        white = np.linalg.solve(before, ((y - y.mean(axis=0)) / own).T)
        # A power below 1 shrinks the change towards none, and leaves a narrow ridge narrow.
        eigenvalues, axes = np.linalg.eigh(white @ white.T / len(y))
        eigenvalues = eigenvalues.clip(min=1e-4) ** (effective / (effective + len(sd)))
        root = before @ np.linalg.cholesky(axes * eigenvalues @ axes.T)
        root *= (own / np.linalg.norm(root, axis=1))[:, None]
        return type(self)(kink, width, bend, y.mean(axis=0), root)


def _bent(u: Array, bend: Array) -> Array:
    return u - bend * np.hypot(1, u)
