"""What each subject's own data say about its parameters."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from pmnlme.likelihood.modes import ascend
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.population.mixed_model import MixedModel
from pmnlme.runtime.arrays import Array


@dataclass(frozen=True)
class Individuals:
    """Conditional distributions. The first axis is the subject, and the second the parameter.

    With levels, `expected` includes the groups' estimated effects, and `centre`, `factor` and
    `pull` take those as known. The others allow for their uncertainty.
    """

    expected: Array  # the population's mean for this subject's covariates, on the working scale
    mode: Array  # on the working scale
    centre: Array  # the conditional mean on the working scale
    factor: Array  # (subject, param, effect): a square root of the conditional covariance
    mean: Array  # on the natural scale
    sd: Array  # on the natural scale
    pull: Array  # (subject, param, param): how much of a change in `expected` its data undo

    @classmethod
    def at(cls, found: Integrals, weight: Array) -> Self:
        """From evaluated integrals; `weight` is as in `GaussianApproximation`."""
        (z, factor), chol, (mean, sd) = found.conditional, found.chol, found.moments
        centre = mode = found.values(z)
        if found.dimension:
            owner, start, root, _ = found.nodes
            peaks = ascend(found.density, found.mean, chol, owner, start, root, 1e-3)
            highest = np.lexsort((-peaks.height, owner))[np.diff(owner, prepend=-1) > 0]
            mode = found.values(peaks.z[highest])
        return cls(found.mean, mode, centre, chol @ factor, mean, sd, chol @ chol.mT @ weight)

    def given_groups(self, mixed: MixedModel, chol: Array) -> Self:
        """For subjects that were integrated against their cavities; `chol` is the subject's own."""
        near, own = mixed.near, chol.any(axis=1)
        expected, factor = (
            near.mean + mixed.shift,
            chol @ replace(near, modes=None).conditional(chol).factor,
        )
        mode, centre = (np.where(own, each, expected) for each in (self.mode, self.centre))
        found: dict[str, Any] = {
            "mode": mode,
            "centre": centre,
            "factor": factor,
            "pull": near.omega @ near.weight,
        }
        return replace(self, expected=expected, **found)
