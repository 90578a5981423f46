"""The likelihood of subjects that share groups, by expectation propagation (Minka 2001).

Each subject is integrated against its *cavity*: its own random effect, plus what the other
subjects' data say of its groups. The result is kept as a Gaussian factor, the factors make a
`MixedModel`, and that gives new cavities. With Z_i a subject's integral, and G_i the same for its
factor, ``loglik = log of the mixed model's integral + sum (log Z_i - log G_i)``. This is exact
for a linear curve with normal errors, and for independent subjects.
"""

from collections.abc import Iterator
from typing import NamedTuple, Self

import numpy as np

from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.mixed_model import MixedModel
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array

_TINY = 1e-12  # the share of a variance that keeps a singular covariance positive


class Coupling(NamedTuple):
    """The mixed model at one theta, with each subject's factor moved to its cavity.

    `chol` (subject, param, effect) is a root of the cavities' covariances.
    """

    mixed: MixedModel
    cavities: GaussianApproximation
    chol: Array

    @classmethod
    def at(cls, population: PopulationModel, theta: Array, near: GaussianApproximation) -> Self:
        """Factors that curve upward are flattened if the groups would have no distribution."""
        (own, *level_chols), at = population.factors(theta), population.varying
        mean = population.mean(population.unpack(theta)[0])
        for each in _ever_more_concave(near, mean, own @ own.T, at):
            try:
                mixed = MixedModel(each, population.nesting, level_chols)
                shift, covariance = mixed.cavity
                chol = factors(each.omega + covariance, at)
            except np.linalg.LinAlgError:
                continue
            return cls(mixed, each.moved(mean + shift, chol @ chol.mT), chol)
        raise np.linalg.LinAlgError("the groups' effects have no covariance")

    def between(self, mean: Array, chol: Array) -> float:
        """What the log-likelihood adds to the subjects' integrals, if made with these cavities."""
        near = self.mixed.near
        return self.mixed.loglik - near.rise(near.moved(mean, chol @ chol.mT))

    def mismatch(self, tilted: GaussianApproximation) -> float:
        """The mean square distance from the cavities of `tilted`, as its data feel it."""
        move = (self.cavities.mean - tilted.mean)[..., None]
        change = tilted.weight @ (self.cavities.omega - tilted.omega)
        total = np.abs(move.mT @ tilted.weight @ move).sum() + np.vdot(change, change.mT)
        return float(total) / len(move)


def factors(covariance: Array, varying: Array) -> Array:
    """Roots (subject, param, effect) of the subjects' covariances in the parameters that vary."""
    own = covariance[:, varying[:, None], varying]
    least = _TINY * np.einsum("njj->nj", own).mean(axis=0) + 1e-200
    chol = np.zeros((*covariance.shape[:2], len(varying)))
    chol[:, varying] = np.linalg.cholesky(own + np.diag(least))
    return chol


def _ever_more_concave(
    near: GaussianApproximation, mean: Array, omega: Array, params: Array
) -> Iterator[GaussianApproximation]:
    yield (moved := near.moved(mean, omega))
    yield near.concave(params).moved(mean, omega)
    yield moved.concave(params)


def covariance_moves(population: PopulationModel, theta: Array, values: Array) -> Array:
    """``dV / d entry`` times `values` (subject, param), for each entry of each random term.

    V is the covariance of all the subjects' values, and the result is (subject, param, entry).
    """
    moves = []
    for term, chol in zip(population.random_terms, population.factors(theta), strict=True):
        (rows, columns), own = term.entries, term.grouping.spread(values) if term.name else values
        along = np.eye(len(chol))[:, rows] * (own @ chol)[:, None, columns]
        moves.append(along + chol[:, columns] * own[:, None, rows])
    return np.concatenate(moves, axis=2)


def derivatives(
    population: PopulationModel, theta: Array, mixed: MixedModel
) -> tuple[Array, Array]:
    """The gradient in theta, and a Hessian that is good enough to climb by.

    With g and -P the gradient and Hessian in the subjects' means, a change A in their covariance
    has the score ``(g'Ag - tr PA) / 2``. Two changes have about the information ``g'APBg / 2``,
    the average of the observed and the expected (Gilmour, Thompson and Cullis 1995).
    """
    gradient, weight, count = mixed.gradient, mixed.near.weight, len(population.owner)
    design = population.mean_jacobian
    moves = np.concatenate([design, covariance_moves(population, theta, gradient)], axis=2)
    hessian = -np.tensordot(moves, mixed.times(moves), ([0, 1], [0, 1]))
    hessian[count:] /= 2
    hessian[:count, count:] /= 2

    chols = population.factors(theta)
    excess = gradient.T @ gradient - (weight - weight @ mixed.spread @ weight).sum(axis=0)
    scores, found = [excess @ chols[0], *mixed.factor_scores()], [np.tensordot(gradient, design)]
    parts = population.parts(np.arange(len(theta)))
    for (term, at), chol, score in zip(parts, chols, scores, strict=True):
        rows, columns = term.entries
        found.append(score[rows, columns])
        # The covariance is quadratic in the entries, so its own gradient adds to their Hessian.
        own = np.zeros((len(chol),) * 2)
        own[:, term.random] = score @ np.linalg.pinv(chol[term.random], 1e-300)
        hessian[np.ix_(at, at)] += (
            (own + own.T)[np.ix_(rows, rows)] / 2 * (columns[:, None] == columns)
        )
    return np.concatenate(found), hessian
