"""Integration rules for functions that look like a standard normal density, coarse to fine."""

from dataclasses import dataclass
from functools import cache

import numpy as np

from pmnlme.runtime.arrays import Array

# By the number of dimensions: the Gauss-Hermite nodes in each, and the smallest lattice. Odd
# orders only: even ones get the value about right but bias the moments.
_LADDERS = {0: (1, 5), 1: (7, 31), 2: (5, 61), 3: (3, 127), 4: (3, 251), 5: (3, 1021), 6: (3, 2039)}
_PRIMES = (5, 31, 61, 127, 251, 509, 1021, 2039, 4093, 8191, 16381, 32749, 65521)


@dataclass(frozen=True, eq=False)
class Rule:
    """Gauss-Hermite nodes, or with no `log_weights` the points of a lattice in the unit cube."""

    points: Array
    log_weights: Array | None = None

    @property
    def size(self) -> int:
        """The number of nodes."""
        return self.points.shape[1]

    def nodes(self, shifts: Array) -> tuple[Array, Array]:
        """Nodes (subject or 1, dimension, node) and the logs of their weights.

        Each subject shifts a lattice at random, so that errors are unbiased and independent.
        Logistic tails make the integrand periodic and cover what a normal would miss; the
        denser the points, the wider the tails that they can afford.
        """
        if self.log_weights is not None:
            return self.points[None], self.log_weights
        dimension, count = self.points.shape
        tail = np.clip(0.43 * count ** (0.5 / max(dimension, 1)), 0.62, 1.1)
        cube = self.points + shifts[:, :dimension, None]
        cube -= cube >= 1
        low, high = np.log(cube + 1e-16), np.log(1 - cube)
        constant = dimension * np.log(tail / np.sqrt(2 * np.pi)) - np.log(count)
        return tail * (low - high), constant - (low + high).sum(axis=1)


def lattice_error(excess: Array) -> Array:
    """The relative error of each subject's integral, from its weights less those of a normal.

    A lattice errs by the Fourier coefficients that it mistakes for the constant, and these are
    as small as the smallest that it can see. A sharp peak
    can slip between the nodes, so a shape far from normal is not trusted on few of them.
    """
    spectrum = np.abs(np.fft.rfft(excess)[:, 1:])
    count = max(1, spectrum.shape[1] // 10)
    aliasing = np.partition(spectrum, count - 1)[:, :count].mean(axis=1)
    rough = np.abs(excess).sum(axis=1)
    floor = 2500 * rough.clip(max=0.55) ** 6 / excess.shape[1]
    return np.maximum(aliasing * (16 * rough**2).clip(0.4, 2.5), floor)


@cache
def _sizes(dimension: int) -> tuple[int, ...]:
    return _PRIMES[_PRIMES.index(_LADDERS.get(dimension, (0, 2039))[1]) :]


def top_rung(dimension: int) -> int:
    """The finest rung."""
    return len(_sizes(dimension))


@cache
def rule(dimension: int, rung: int) -> Rule:
    """Rung 0 is a coarse rule for optimising; the others are ever larger lattices."""
    if rung == 0 and dimension in _LADDERS:
        return _gauss(dimension, _LADDERS[dimension][0])
    return Rule(_lattice(dimension, _sizes(dimension)[rung - 1] if rung else 1021))


def _gauss(dimension: int, order: int) -> Rule:
    nodes, weights = np.polynomial.hermite_e.hermegauss(order)
    index = np.indices((order,) * dimension).reshape(dimension, order**dimension)
    log_weights = np.log(weights / np.sqrt(2 * np.pi)) + nodes**2 / 2
    return Rule(nodes[index], log_weights[index].sum(axis=0))


def _lattice(dimension: int, size: int) -> Array:
    """A rank-1 lattice, built one component at a time to minimise the P2 criterion."""
    steps = np.arange(size)
    bernoulli = 1 + 2 * np.pi**2 * 0.5 * ((steps / size) ** 2 - steps / size + 1 / 6)
    tried = np.unique((np.arange(1, 97) * 0.6180339887498949 % 1 * size / 2).astype(int) + 1)
    generator, product = [1], bernoulli
    for _ in range(1, dimension):
        merit = [product @ bernoulli[steps * each % size] for each in tried]
        generator.append(tried[np.argmin(merit)])
        product = product * bernoulli[steps * generator[-1] % size]
    return np.outer(generator[:dimension], steps) % size / size
