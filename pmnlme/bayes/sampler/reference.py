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
_LEAST_TRUST = 0.3  # of a change that chance could explain
_WIDER = 1.06  # as a reference that is too narrow does more harm than one that is too wide
_MOST_DRAWS = 1000  # that the bends are chosen on


class Bent(NamedTuple):
    """``y = u - bend sqrt(1 + u^2)``, with ``u = (x - kink) / width``, has this mean and root.

    The bend lets a coordinate have one long tail, as the log of a residual term near zero has.
    """

    kink: Array
    width: Array
    bend: Array
    mean: Array
    root: Array


class Reference(NamedTuple):
    """The `mean` of x and a `root` of its covariance, and a shape that also has its skewness."""

    mean: Array
    root: Array
    shape: tuple[Array, ...]

    @classmethod
    def normal(cls, mean: Array, root: Array) -> Self:
        """With no bends."""
        return cls(mean, root, tuple(Bent(mean, np.ones(len(mean)), 0 * mean, 0 * mean, root)))

    def fitted(self, path: Array, effective: float) -> Self:
        """To draws (draw, coordinate), as far as their `effective` number supports.

        The changes in the mean and in the covariance's log-eigenvalues are each shrunk by the share
        that chance would explain (James and Stein 1961).
        """
        size, white = len(self.mean), np.linalg.solve(self.root, (path - self.mean).T).T
        shift = white.mean(axis=0)
        eigenvalues, axes = np.linalg.eigh((white - shift).T @ (white - shift) / len(path))
        logs = np.log(eigenvalues.clip(min=1e-3))
        moved, scaled = (
            max(_LEAST_TRUST, 1 - chance / effective / (change @ change + 1e-300))
            for chance, change in ((size, shift), (size * (size + 1), logs))
        )
        mean = self.mean + self.root @ (moved * shift)
        root = self.root @ np.linalg.cholesky(axes * np.exp(scaled * logs) @ axes.T)
        if effective <= size or eigenvalues.min(initial=1) < 1e-3:
            return self.normal(mean, root)
        # The draws, with the shrunken moments.
        white = (white - shift) @ (axes * np.exp((scaled - 1) * logs / 2) @ axes.T)
        return type(self)(mean, root, tuple(_bends(mean + white @ self.root.T, effective)))


def _bends(path: Array, effective: float) -> Bent:
    """Each is judged given the other coordinates, so that it straightens a ridge."""
    kink, width, bend = path.mean(axis=0), path.std(axis=0), np.zeros(path.shape[1])
    some = ((path - kink) / width)[:: 1 + len(path) // _MOST_DRAWS]
    for j in range(len(bend)):
        others = np.linalg.qr(np.column_stack([np.delete(some, j, 1), np.ones(len(some))]))[0]
        u = (some[:, [j]] - _BENDS[:, 1]) / _BENDS[:, 2]
        bent = np.column_stack([_bent(u, _BENDS[:, 0]) * _BENDS[:, 2], some[:, j]])
        left = np.log((bent - others @ (others.T @ bent)).std(axis=0))
        gain = np.log1p(-_BENDS[:, 0] * u / np.hypot(1, u)).mean(axis=0) + left[-1] - left[:-1]
        if gain.max() * effective > _PRICE:
            bend[j], shift, share = _BENDS[best := gain.argmax()]
            kink[j], width[j], some[:, j] = (
                kink[j] + shift * width[j],
                share * width[j],
                bent[:, best],
            )
    y = _bent((path - kink) / width, bend)
    upper = np.linalg.qr((y - y.mean(axis=0)) / len(y) ** 0.5, mode="r")
    return Bent(kink, width, bend, y.mean(axis=0), np.ascontiguousarray(_WIDER * upper.T))


def _bent(u: Array, bend: Array) -> Array:
    return u - bend * np.hypot(1, u)
