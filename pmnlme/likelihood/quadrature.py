"""The marginal likelihood, by quadrature around each subject's conditional distribution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import expit

from pmnlme.data.cells import Array
from pmnlme.likelihood.louis import Louis
from pmnlme.likelihood.rules import lattice_error, rule, top_level
from pmnlme.likelihood.surrogate import square_root
from pmnlme.model.compiled import Density
from pmnlme.model.params import Param
from pmnlme.model.stencil import differences

_BATCH = 25_000  # subjects times nodes held at once
_MOST_PASSES, _MOST_ROUNDS = 25, 4
_DECAY = 2.2  # by how much an error falls, at least, when the nodes double


@dataclass
class Derivatives:
    """What a pass needs in order to differentiate, and the per-subject results."""

    louis: Louis
    steps: Array
    score: Array
    hessian: Array
    curvature: Array  # the expected second derivative of each subject's log-likelihood


class Integrals:
    """The subjects' likelihoods at one set of parameters.

    Subject i is integrated over z, where ``phi = mean_i + chol z``, at nodes
    ``centre_i + factor_i u``. Every pass moves those to the conditional moments that it finds.
    """

    def __init__(
        self,
        density: Density,
        shifts: Array,
        mean: Array,
        chol: Array,
        centre: Array,
        factor: Array,
        params: Sequence[Param] = (),
    ) -> None:
        self.density, self.mean, self.chol = density, mean, chol
        self.shifts, self.centre, self.factor = shifts, centre, factor
        self.dimension, self.top = chol.shape[1], top_level(chol.shape[1])
        self.params = params  # if given, lattices also find their natural moments
        self.moments = np.zeros((2, *mean.shape))  # the conditional means and standard deviations
        self.loglik, self.error = np.full((2, len(mean)), np.nan)

    def copy(self) -> "Integrals":
        """The same nodes, free to move on their own."""
        nodes = self.centre.copy(), self.factor.copy()
        return Integrals(
            self.density, self.shifts, self.mean, self.chol, *nodes, params=self.params
        )

    def evaluate(
        self, subjects: Array, levels: Array, derivatives: Derivatives | None = None
    ) -> None:
        """Integrate these subjects, repeating for any whose nodes were badly placed."""
        misplaced = todo = self._pass(subjects, levels, derivatives)
        for _ in range(_MOST_PASSES):
            if not len(todo):
                break
            todo = self._pass(todo, levels, None)
        if len(misplaced) and derivatives is not None:
            self._pass(misplaced, levels, derivatives)

    def refine(self, levels: Array, tolerance: float) -> tuple[float, Array]:
        """Starting from `levels`, use larger lattices until the total is good to `tolerance`.

        Returns the standard error of the total, and each subject's error at every level tried.
        """
        everyone, reached = np.arange(len(levels)), levels.clip(min=1)
        history = np.full((self.top + 1, len(levels)), np.nan)
        history[0] = np.where(levels == 0, self.loglik, np.nan)
        self._afresh(reached)
        for _ in range(_MOST_ROUNDS):
            history[reached, everyone] = self.loglik
            rise = _allocate(self.error, self.top - reached, 0.8 * tolerance)
            if not np.linalg.norm(self.error) > tolerance or not rise.any():
                break
            before, reached = self.loglik.copy(), reached + rise
            self._afresh(reached)
            self.error = np.fmax(self.error, np.abs(self.loglik - before) / (2 * _DECAY**rise))
        history[reached, everyone] = self.loglik
        return float(np.linalg.norm(self.error)), history - self.loglik

    def _afresh(self, levels: Array) -> None:
        """Integrate every subject on new shifts.

        A total is biased if its shifts also placed the nodes, or chose which subjects to refine.
        """
        self.shifts = self.shifts * 7919 % 1
        self.evaluate(np.arange(len(levels)), levels)

    def seek_other_modes(self, levels: Array) -> bool:
        """Integrate outlying subjects again from the population's centre.

        A better mode replaces the known one, and one of like mass widens the nodes to cover
        both. Returns whether any subject changed.
        """
        size = self.dimension
        far = np.flatnonzero((self.centre**2).sum(axis=1) > size + 2 * np.sqrt(2 * size))
        if not len(far):
            return False
        fresh = np.zeros_like(self.centre), np.broadcast_to(np.eye(size), self.factor.shape).copy()
        other = Integrals(self.density, self.shifts, self.mean, self.chol, *fresh)
        other.evaluate(far, levels)
        apart = (other.centre - self.centre)[far, :, None]
        distance = np.linalg.norm(np.linalg.solve(self.factor[far], apart), axis=(1, 2))
        keep = (distance > 3) & (other.loglik[far] > self.loglik[far] - 6)
        far, apart = far[keep], apart[keep]
        share = expit(other.loglik[far] - self.loglik[far])[:, None, None]
        own, others = (each.factor[far] @ each.factor[far].mT for each in (self, other))
        mixed = (1 - share) * own + share * others + share * (1 - share) * apart @ apart.mT
        self.centre[far] += (share * apart)[..., 0]
        self.factor[far] = square_root(mixed)
        two = far[share[:, 0, 0] < 0.998]
        levels[two] = levels[two].clip(min=min(4, self.top))
        return bool(len(far))

    def _note_moments(self, batch: Array, phi: Array, weight: Array) -> None:
        for j, param in enumerate(self.params):
            if not self.chol[j].any():
                self.moments[0, batch, j] = param.natural(phi[j, :, 0])
                continue
            values = np.where(weight > 0, param.natural(phi[j]), 0)
            self.moments[0, batch, j] = mean = np.einsum("nk,nk->n", values, weight)
            self.moments[1, batch, j] = np.sqrt(
                np.einsum("nk,nk->n", (values - mean[:, None]) ** 2, weight)
            )

    def _batches(self, subjects: Array, levels: Array) -> Iterator[tuple[Array, int]]:
        own = levels[subjects]
        for level in np.flatnonzero(np.bincount(own)):
            group = subjects[own == level]
            size = max(1, _BATCH // rule(self.dimension, level).size)
            for at in range(0, len(group), size):
                yield group[at : at + size], int(level)

    def _pass(self, subjects: Array, levels: Array, derivatives: Derivatives | None) -> Array:
        misplaced = [
            self._integrate(batch, level, derivatives)
            for batch, level in self._batches(subjects, levels)
        ]
        return np.sort(np.concatenate(misplaced))

    def _integrate(self, batch: Array, level: int, derivatives: Derivatives | None) -> Array:
        size = self.dimension
        density = self.density if len(batch) == len(self.mean) else self.density.take(batch)
        u, log_rule = rule(self.dimension, level).nodes(self.shifts[batch])
        centre, factor = self.centre[batch], self.factor[batch]
        z = centre[..., None] + factor @ u
        phi = np.empty((len(self.chol), len(batch), u.shape[-1]))
        np.add(self.chol @ z, self.mean[batch, :, None], out=phi.swapaxes(0, 1))
        value = density(phi)

        weight = value + log_rule - np.einsum("njk,njk->nk", z, z) / 2
        peak = weight.max(axis=1)
        lost = ~np.isfinite(peak)
        weight[lost], peak[lost] = 0, 0
        weight = np.exp(weight - peak[:, None])
        total = weight.sum(axis=1)
        weight /= total[:, None]
        volume = np.log(np.einsum("njj->nj", factor)).sum(axis=1)
        if level:
            # Dividing by the rule's value for a normal density makes it exact for linear models.
            normal = np.exp(log_rule - np.einsum("njk,njk->nk", u, u) / 2)
            total /= normal.sum(axis=1)
            if derivatives is None:
                self.error[batch] = lattice_error(weight - normal / normal.sum(axis=1)[:, None])
                self._note_moments(batch, phi, weight)
        self.loglik[batch] = np.where(lost, -np.inf, peak + np.log(total) + volume)
        if derivatives is not None:
            louis = derivatives.louis
            gradient, hessian = differences(density, phi, value, louis.moving, derivatives.steps)
            derivatives.score[batch], derivatives.hessian[batch] = louis(
                weight, z, gradient, hessian
            )
            derivatives.curvature[batch] = np.einsum("jjnk,nk->nj", hessian, weight)

        weighted = u * weight[:, None]
        shift = weighted.sum(axis=2)
        outer = shift[:, :, None] * shift[:, None]
        spread = weighted @ u.mT - outer
        identity = np.eye(size)
        off = (np.abs(shift) > 0.6).any(axis=1) | (np.abs(spread - 1.25 * identity) > 0.75).any(
            axis=(1, 2)
        )
        # Weight piled on an outer node says little about the spread, but much about where to go.
        spread += off[:, None, None] * (0.6 * outer + 0.1 * identity) + 1e-9 * identity
        self.centre[batch] = np.where(
            lost[:, None], 0, centre + (factor @ shift[..., None])[..., 0]
        )
        self.factor[batch] = np.where(lost[:, None, None], identity, factor @ square_root(spread))
        return batch[np.where(lost, centre.any(axis=1), off)]


def _allocate(error: Array, room: Array, tolerance: float) -> Array:
    """How many levels each subject must rise for the errors to add up to `tolerance`."""
    error, rise = error.copy(), np.zeros(len(error), dtype=int)
    while np.linalg.norm(error) > tolerance and (open_ := rise < room).any():
        # Doubling costs a subject what it has cost so far.
        worth = np.where(open_, error**2 / 2.0 ** (rise - room), 0)
        chosen = open_ & (worth >= 0.7 * worth.max())
        rise += chosen
        error[chosen] /= _DECAY
    return rise
