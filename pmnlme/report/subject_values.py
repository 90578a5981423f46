"""The parameters of the subjects that a prediction is about."""

import warnings

import numpy as np

from pmnlme.report.conditioning import condition
from pmnlme.report.results import Inference, new_effects
from pmnlme.report.targets import Targets
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import LIBRARY


class SubjectValues:
    """Working values (set, subject, param): the population's, or if `individual` their own."""

    def __init__(self, found: Inference, targets: Targets, individual: bool) -> None:
        self._found, self._targets, self._individual = found, targets, individual
        self._mean = mean = found.point.mean(targets.covariates)
        self.point, members, known = mean.copy(), targets.membership, targets.known >= 0
        if not individual:
            return
        members.check_unmoved(targets.subjects, targets.known)
        if problem := members.missing_labels(targets.subjects, made_up=True):
            warnings.warn(
                f"{problem} They are predicted as in unknown groups.",
                stacklevel=2,
                skip_file_prefixes=LIBRARY,
            )
        self.point += members.expected(found.point.group_effects)
        self.point[:, known] += found.eta[targets.known[known]]
        self._informed, self._own = condition(found, targets, mean[0])
        if self._own is not None:
            self.point[:, self._informed] = self._own.mode

    def draws(self, count: int, rng: np.random.Generator, varying: bool = False) -> Array:
        """Sets that carry the uncertainty. If `varying`, the population's have random effects."""
        targets, individual = self._targets, self._individual
        members, known = targets.membership, targets.known >= 0
        estimates, fitted = self._found.draws(count, rng)
        phi = estimates.mean(targets.covariates)
        if not (individual or varying):
            return phi
        # Each interval is about one subject, so all can share their random numbers.
        effects = np.repeat(new_effects(estimates, 1, count, rng), len(known), axis=1)
        if individual:
            effects[:, known] = fitted[:, targets.known[known]]
            effects += members.expected(estimates.group_effects)
        for chol, size in members.roots(estimates.level_chols, given=individual):
            effects += size[:, None] * (rng.standard_normal((count, 1, chol.shape[2])) @ chol.mT)
        if individual and (own := self._own) is not None:
            informed, mean = self._informed, self._mean
            noise = own.factor @ rng.standard_normal((own.factor.shape[2], count))
            noise -= own.pull @ (phi - mean)[:, informed].transpose(1, 2, 0)
            effects[:, informed] = own.centre - mean[0, informed] + noise.transpose(2, 0, 1)
        return phi + effects
