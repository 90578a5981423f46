"""Propose other candidates for one parameter, together with their effects."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pmnlme.bayes.sampler import kernels
from pmnlme.bayes.sampler.collapsed import Collapsed, SpikeSlabRegression, Weights
from pmnlme.bayes.specification import Chosen, Searched, Specification
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.mixed_model import MixedModel
from pmnlme.runtime.arrays import Array

# Moves between supports for each evaluation of the model; entangled candidates need many.
_MOVES, _MOVES_WITH_PAIRS = 10, 30
_CHEAP = 5e6  # operations of a mixed model that is solved anew for every proposal
_HELD_SHARE = 0.25  # of the proposals that hold the subjects' values fixed
_LEAST_WEIGHT = 1e-3  # of a subject, as a share of the mean
_MOST_SCANS = 40


class Proposal(NamedTuple):
    """The new always-in coefficients and candidates, and the `change` in the subjects' means.

    `correction` turns the log of the posterior's ratio into Hastings'.
    """

    coef: Array
    chosen: Chosen
    change: Array
    correction: float


class SupportProposal:
    """Births, deaths and swaps in a Gaussian approximation, and then effects given the support.

    The always-in coefficients in `moving` are drawn anew too, under the normal `priors`.
    """

    def __init__(
        self,
        spec: Specification,
        j: int,
        searched: Searched,
        moving: Array,
        priors: Sequence[Array],
    ) -> None:
        self._spec, self.param, self.moving = spec, j, moving
        always = spec.population.design[:, moving].T
        self._given = SpikeSlabRegression(searched, always, *(each[moving] for each in priors))
        count = sum(x.grouping.rank * len(x.random) for x in spec.population.levels)
        self._cheap = count**2 * (count + len(searched.pool.matrix)) < _CHEAP
        self._weighted: tuple[MixedModel, Weights] | None = None
        self._pilot: MixedModel | None = None
        self.forget()

    def forget(self) -> None:
        """Drop the pairs that were found."""
        self.pairs, self._scanned = np.zeros((0, 2), dtype=int), set[tuple[int, ...]]()

    def holds(self, rng: np.random.Generator) -> bool:
        """Whether to take the subjects' values as the data this time, and leave them in place."""
        population = self._spec.population
        share = _HELD_SHARE / (1 + 2 * bool(population.levels))
        return self.param in population.random and rng.random() < share

    def given_values(self, mean: Array, chol: Array, z: Array) -> MixedModel:
        """The regression of the subjects' values ``mean + chol z``, which is exact."""
        arrays = np.ascontiguousarray(z), np.ascontiguousarray(chol), self._spec.population.random
        gradient, weight, _ = kernels.given_values(*arrays, mean.shape[1])
        return MixedModel(GaussianApproximation(mean, np.zeros(()), gradient, weight), None, [])

    def given_data(self, near: GaussianApproximation, chols: Sequence[Array]) -> MixedModel:
        """That of their data, with the levels' effects integrated out under these factors.

        A large mixed model is solved once, at the pilot's variances, which its data pin down.
        """
        if self._cheap:
            return self._spec.mixed_model(near, chols)
        if self._pilot is None:
            self._pilot = self._spec.mixed_model(self._spec.approximation, self._spec.chols[1:])
        return self._pilot

    def propose(
        self,
        mixed: MixedModel,
        mean: Array,
        coef: Array,
        chosen: Chosen,
        rng: np.random.Generator,
        scan: bool = False,
    ) -> Proposal:
        """From the subjects' present `mean`, less any effects that `mixed` integrates out.

        With `scan`, also look for pairs of candidates that need each other. That changes later
        proposals, so it is for tuning only.
        """
        j, given, fitted = self.param, self._given, self._spec.approximation.mean
        # The approximation is taken where nothing that this move changes can reach it.
        moves = mean - mixed.near.mean
        moves[:, j] = fitted[:, j] - mixed.near.mean[:, j]
        gradient = (mixed.gradient - mixed.times(moves[..., None])[..., 0])[:, j]
        weights, before = self._weights(mixed), given.mean(coef, chosen)
        pulled = gradient + weights.times(fitted[:, j] - mean[:, j] + before)
        collapsed, terms = Collapsed(given, pulled, weights, self.pairs, chosen.terms), chosen.terms
        correction = collapsed.log_density(coef, chosen, before)
        for _ in range(_MOVES_WITH_PAIRS if len(self.pairs) else _MOVES):
            terms = collapsed.move(terms, rng)
        if scan and tuple(terms) not in self._scanned and len(self._scanned) < _MOST_SCANS:
            self._scanned.add(tuple(terms))
            self.pairs = np.unique(np.vstack([self.pairs, collapsed.find_pairs(terms)]), axis=0)
        coef, chosen = collapsed.draw(terms, rng)
        after = given.mean(coef, chosen)
        correction -= collapsed.log_density(coef, chosen, after)
        return Proposal(coef, chosen, after - before, correction)

    def _weights(self, mixed: MixedModel) -> Weights:
        if not mixed.factors:
            weight = mixed.near.weight[:, self.param, self.param]
            floor = _LEAST_WEIGHT * np.abs(weight).mean() + 1e-300
            return Weights.diagonal(self._given, np.maximum(weight, floor))
        if self._weighted is None or self._weighted[0] is not mixed:
            self._weighted = mixed, Weights.of(self._given.pool, mixed, self.param)
        return self._weighted[1]
