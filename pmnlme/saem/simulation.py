"""Markov chains on the subjects' parameters, for several runs at once."""

import numpy as np

from pmnlme.model.evaluator import Density
from pmnlme.runtime.arrays import Array
from pmnlme.saem.transition import transition

_LEAST_DRAWS = 60  # subjects times chains
_FREEDOM = 6  # of the proposal from the population


class Chains:
    """The simulated parameters and their running moments.

    `phi` has axes (param, subject, column), with `count` adjacent columns for each run. Means
    and moments are exchanged with axes (run, subject, param).
    """

    def __init__(
        self,
        density: Density,
        random: Array,
        phi: Array,
        variance: Array,
        moves: Array,
        rng: np.random.Generator,
    ) -> None:
        """The walks go along `moves` (columns), at first as far as `variance` suggests."""
        back, self._moves = np.linalg.inv(moves), moves
        spread = 2 * np.sqrt(np.abs(np.einsum("rnjk,jk->rnj", back @ variance, back)))
        self.density, self.random, self.rng = density, random, rng
        self.runs, self.count = len(phi), -(-_LEAST_DRAWS // phi.shape[1])
        self.phi = self.widen(phi)
        self.loglik = density(self.phi)
        self._first = self.phi[random]
        self._second = self._first[:, None] * self._first[None]
        self._length = self.widen(np.broadcast_to(spread, phi[..., random].shape))
        self._turn = 0

    def widen(self, by_run: Array) -> Array:
        """Reverse the axes and repeat each run for its chains."""
        return np.ascontiguousarray(np.repeat(by_run.T, self.count, axis=-1))

    def narrow(self, by_column: Array) -> Array:
        """Average each run's chains and reverse the axes."""
        if self.count > 1:
            by_column = by_column.reshape(*by_column.shape[:-1], self.runs, self.count)
            by_column = by_column @ np.full(self.count, 1 / self.count)
        return by_column.T

    def sweep(self, mean: Array, omega: Array, precision: Array, gain: float) -> None:
        """Three kernels take turns: a draw from the population, one effect, and all of them."""
        size = len(self.random)
        mean, precision = self.widen(mean), self.widen(precision)
        self._turn += 1
        if self._turn % 3 == 1:
            # Student tails let a chain that is stuck in a far mode come home.
            noise = self.rng.standard_normal(mean.shape)
            noise *= np.sqrt(_FREEDOM / self.rng.chisquare(_FREEDOM, mean.shape[1:]))
            draw = np.einsum("lik,lnk->ink", self.widen(np.linalg.cholesky(omega)), noise)
            eta = self.phi[self.random] - mean
            here = np.einsum("ink,ink->nk", eta, np.einsum("ilk,lnk->ink", precision, eta))
            there = np.einsum("ink,ink->nk", noise, noise)
            hastings = (_FREEDOM + size) / 2 * np.log((_FREEDOM + there) / (_FREEDOM + here))
            self._move(mean + draw, mean, precision, np.zeros(size), gain * (size == 1), hastings)
        elif size > 1:
            jump = self.rng.standard_normal(mean.shape) * self._length / size
            jump = (self._moves @ jump.reshape(size, -1)).reshape(jump.shape)
            self._move(self.phi[self.random] + jump, mean, precision, np.zeros(size), 0.0)
        if size > 1 or self._turn % 3 != 1:
            which = self._turn % size
            jump = self._length[which] * self.rng.standard_normal(mean.shape[1:])
            proposal = self.phi[self.random] + self._moves[:, which, None, None] * jump
            self._move(proposal, mean, precision, 0.7 * (np.arange(size) == which), gain)

    def _move(
        self,
        proposal: Array,
        mean: Array,
        precision: Array,
        tuning: Array,
        gain: float,
        hastings: Array | float = 0.0,
    ) -> None:
        current = self.phi[self.random]
        self.phi[self.random] = proposal = np.ascontiguousarray(proposal)
        threshold = -self.rng.standard_exponential(self.loglik.shape) - hastings
        state = (current, self.loglik, self._length, self._first, self._second)
        move = (proposal, self.density(self.phi), threshold)
        result = transition()(*state, *move, mean, precision, tuning, np.asarray(gain))
        self.phi[self.random], self.loglik, self._length, self._first, self._second = result

    @property
    def first(self) -> Array:
        """The approximate conditional means: (run, subject, effect)."""
        return self.narrow(self._first)

    @property
    def second(self) -> Array:
        """The approximate conditional second moments: (run, subject, effect, effect)."""
        return self.narrow(self._second)
