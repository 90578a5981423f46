"""What each subject's own data say about its parameters."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pmnlme.likelihood.modes import ascend
from pmnlme.likelihood.quadrature import Integrals
from pmnlme.runtime.arrays import Array


@dataclass(frozen=True)
class Individuals:
    """Conditional distributions. The first axis is the subject, and the second the parameter."""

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
        centre = mode = found.mean + z @ chol.T
        if found.dimension:
            owner, start, root, _ = found.nodes
            peaks = ascend(found.density, found.mean, chol, owner, start, root, 1e-3)
            highest = np.lexsort((-peaks.height, owner))[np.diff(owner, prepend=-1) > 0]
            mode = found.mean + peaks.z[highest] @ chol.T
        return cls(found.mean, mode, centre, chol @ factor, mean, sd, chol @ chol.T @ weight)
