"""The marginal likelihood, by quadrature around each subject's conditional distribution."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from pmnlme.curves.params import Param
from pmnlme.likelihood.louis import Louis
from pmnlme.likelihood.rules import lattice_error, rule, top_rung
from pmnlme.model.differences import differences
from pmnlme.model.evaluator import Density
from pmnlme.population.approximation import Nodes, of, square_root
from pmnlme.runtime.arrays import Array

_BATCH = 25_000  # subjects times nodes held at once
_MOST_PASSES, _MOST_ROUNDS = 25, 4
_FAINTEST = -30.0  # the least log share that a mode keeps
_DECAY = 2.2  # by how much an error falls, at least, when the nodes double


@dataclass
class Derivatives:
    """What a pass needs in order to differentiate, and the results for each component."""

    louis: Louis
    steps: Array
    score: Array
    hessian: Array
    curvature: Array  # the expected second derivative of the log-likelihood


class Integrals:
    """The subjects' likelihoods at one set of parameters.

    Subject i is integrated over z, where ``phi = mean_i + chol z``, at nodes
    ``centre + factor u`` around each of its modes. The modes share the integrand in proportion to
    their normal densities (Veach and Guibas 1995), so none of it counts twice. Every pass moves
    the nodes to the conditional moments that it finds.

    With levels, `mean` and `chol` are each subject's cavity, and the log-likelihood adds `between`.
    """

    def __init__(
        self,
        density: Density,
        shifts: Array,
        mean: Array,
        chol: Array,
        nodes: Nodes,
        params: Sequence[Param] = (),
        between: float = 0.0,
    ) -> None:
        self.density, self.mean, self.chol = density, mean, chol
        self.shifts, self.nodes, self.between = shifts, nodes, between
        self.dimension, self.top = chol.shape[-1], top_rung(chol.shape[-1])
        self.params = params  # if given, lattices also find their natural moments
        self.moments = np.zeros((2, *mean.shape))  # the conditional means and standard deviations
        self.loglik, self.error = np.full((2, len(mean)), np.nan)

    def copy(self) -> "Integrals":
        """The same nodes, free to move on their own."""
        nodes = Nodes(*(each.copy() for each in self.nodes))
        return Integrals(
            self.density, self.shifts, self.mean, self.chol, nodes, self.params, self.between
        )

    @property
    def total(self) -> float:
        """The log-likelihood of all the data."""
        return float(self.loglik.sum() + self.between)

    def values(self, z: Array) -> Array:
        """Each subject's working values at its z."""
        return self.mean + np.matvec(self.chol, z)

    @property
    def conditional(self) -> tuple[Array, Array]:
        """The mean of each subject's z, and a square root of its covariance."""
        centre, covariance = self.nodes.mix(
            self.nodes.centre, self.nodes.factor @ self.nodes.factor.mT
        )
        return centre, square_root(covariance) if self.dimension else covariance

    @property
    def heaviest(self) -> tuple[Array, Array]:
        """The same for the mode with the most mass."""
        owner, centre, factor, log_share = self.nodes
        at = np.lexsort((-log_share, owner))[np.diff(owner, prepend=-1) > 0]
        return centre[at], factor[at]

    @property
    def lesser_modes(self) -> float:
        """What the subjects' modes other than their heaviest add to the log-likelihood."""
        starts = np.flatnonzero(np.diff(self.nodes.owner, prepend=-1))
        return float(-np.maximum.reduceat(self.nodes.log_share, starts).sum())

    def evaluate(
        self, subjects: Array, rungs: Array, derivatives: Derivatives | None = None
    ) -> None:
        """Integrate these subjects, repeating for any whose nodes were badly placed."""
        misplaced = todo = self._pass(subjects, rungs, derivatives)
        for _ in range(_MOST_PASSES):
            if not len(todo):
                break
            todo = self._pass(todo, rungs, None)
        if len(misplaced) and derivatives is not None:
            self._pass(misplaced, rungs, derivatives)

    def refine(self, rungs: Array, tolerance: float) -> tuple[float, Array]:
        """Starting from `rungs`, use larger lattices until the total is good to `tolerance`.

        Returns the standard error of the total, and each subject's error at every rung tried.
        """
        everyone, reached = np.arange(len(rungs)), rungs.clip(min=1)
        history = np.full((self.top + 1, len(rungs)), np.nan)
        history[0] = np.where(rungs == 0, self.loglik, np.nan)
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

    def _afresh(self, rungs: Array) -> None:
        """Integrate every subject on new shifts.

        A total is biased if its shifts also placed the nodes, or chose which subjects to refine.
        """
        self.shifts = self.shifts * 7919 % 1
        self.evaluate(np.arange(len(rungs)), rungs)

    def _note_moments(self, batch: Array, phi: Array, weight: Array) -> None:
        for j, param in enumerate(self.params):
            if not self.chol[..., j, :].any():
                self.moments[0, batch, j] = param.natural(phi[j, :, 0])
                continue
            values = np.where(weight > 0, param.natural(phi[j]), 0)
            self.moments[0, batch, j] = mean = np.einsum("nk,nk->n", values, weight)
            self.moments[1, batch, j] = np.sqrt(
                np.einsum("nk,nk->n", (values - mean[:, None]) ** 2, weight)
            )

    def _batches(self, subjects: Array, rungs: Array) -> Iterator[tuple[Array, int]]:
        """Components (subject, mode) of subjects that have the same rung and number of modes."""
        modes = np.bincount(self.nodes.owner)
        first, kinds = np.cumsum(modes) - modes, (modes * (self.top + 1) + rungs)[subjects]
        for kind in np.flatnonzero(np.bincount(kinds)):
            group, (count, rung) = first[subjects[kinds == kind]], divmod(int(kind), self.top + 1)
            size = max(1, _BATCH // (count * rule(self.dimension, rung).size))
            for at in range(0, len(group), size):
                yield group[at : at + size, None] + np.arange(count), rung

    def _pass(self, subjects: Array, rungs: Array, derivatives: Derivatives | None) -> Array:
        misplaced = [
            self._integrate(components, rung, derivatives)
            for components, rung in self._batches(subjects, rungs)
        ]
        return np.sort(np.concatenate(misplaced))

    def _integrate(self, components: Array, rung: int, derivatives: Derivatives | None) -> Array:
        size, nodes, at = self.dimension, self.nodes, components.ravel()
        batch, owner = nodes.owner[components[:, 0]], nodes.owner[at]
        whole = len(at) == len(batch) == len(self.mean)
        density = self.density if whole else self.density.take(owner)
        u, log_rule = rule(size, rung).nodes(self.shifts[owner])
        centre, factor = nodes.centre[at], nodes.factor[at]
        z = centre[..., None] + factor @ u
        phi = np.empty((self.mean.shape[1], len(at), u.shape[-1]))
        np.add(of(self.chol, owner) @ z, self.mean[owner, :, None], out=phi.swapaxes(0, 1))
        value = density(phi)

        weight = value + log_rule - np.einsum("njk,njk->nk", z, z) / 2
        if len(at) > len(batch):
            weight += _log_claims(nodes, components, z)
        peak = weight.max(axis=1)
        lost = ~np.isfinite(peak)
        weight[lost], peak[lost] = 0, 0
        weight = np.exp(weight - peak[:, None])
        total = weight.sum(axis=1)
        weight /= total[:, None]
        if rung:
            # Dividing by the rule's value for a normal density makes it exact for linear models.
            normal = np.exp(log_rule - np.einsum("njk,njk->nk", u, u) / 2)
            total /= normal.sum(axis=1)
        volume = np.log(np.einsum("njj->nj", factor)).sum(axis=1)
        mass = np.where(lost, -np.inf, peak + np.log(total) + volume).reshape(components.shape)
        self.loglik[batch] = loglik = np.logaddexp.reduce(mass, axis=1)
        nodes.log_share[components] = np.fmax(mass - loglik[:, None], _FAINTEST)
        share = np.exp(nodes.log_share[at])
        if derivatives is not None:
            louis = derivatives.louis.take(owner)
            gradient, hessian = differences(
                density, phi, value, louis.directions, derivatives.steps[louis.moving]
            )
            derivatives.score[at], derivatives.hessian[at] = louis(weight, z, gradient, hessian)
            derivatives.curvature[at] = np.einsum("jjnk,nk->nj", hessian, weight)
        elif rung:
            error = share * lattice_error(weight - normal / normal.sum(axis=1)[:, None])
            self.error[batch] = error.reshape(components.shape).sum(axis=1)
            joint = (weight * share[:, None]).reshape(len(batch), -1)
            self._note_moments(batch, phi.reshape(len(phi), *joint.shape), joint)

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
        nodes.centre[at] = np.where(lost[:, None], 0, centre + (factor @ shift[..., None])[..., 0])
        nodes.factor[at] = np.where(lost[:, None, None], identity, factor @ square_root(spread))
        again = np.where(lost, centre.any(axis=1), off & (share > 1e-3))
        return batch[again.reshape(components.shape).any(axis=1)]


def _log_claims(nodes: Nodes, components: Array, z: Array) -> Array:
    """The log of each component's share of the mixture's density, at its own nodes `z`."""
    (count, modes), factor = components.shape, nodes.factor[components]
    apart = z.reshape(count, modes, 1, *z.shape[1:]) - nodes.centre[components][:, None, ..., None]
    u = np.linalg.inv(factor)[:, None] @ apart
    scale = nodes.log_share[components] - np.log(np.einsum("nmjj->nmj", factor)).sum(axis=2)
    each = scale[:, None, :, None] - np.einsum("nmljk,nmljk->nmlk", u, u) / 2
    own = np.einsum("nmmk->nmk", each) - np.logaddexp.reduce(each, axis=2)
    return own.reshape(count * modes, -1)


def _allocate(error: Array, room: Array, tolerance: float) -> Array:
    """How many rungs each subject must rise for the errors to add up to `tolerance`."""
    error, rise = error.copy(), np.zeros(len(error), dtype=int)
    while np.linalg.norm(error) > tolerance and (open_ := rise < room).any():
        # Doubling costs a subject what it has cost so far.
        worth = np.where(open_, error**2 / 2.0 ** (rise - room), 0)
        chosen = open_ & (worth >= 0.7 * worth.max())
        rise += chosen
        error[chosen] /= _DECAY
    return rise
