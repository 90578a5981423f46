"""A linear mixed model that imitates the nonlinear one near a fit, with no curve to evaluate."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from pmnlme.data.cells import Array
from pmnlme.model.structure import Structure


@dataclass(frozen=True)
class Surrogate:
    """Each subject's log marginal likelihood as a quadratic in its mean.

    `slope` (subject, param) and `weight` (subject, param, param) are the gradient and the negative
    Hessian at `mean`, under `omega`. Treating the subject's likelihood as Gaussian extends them to
    any other mean and covariance, which places nodes, warm-starts refits and screens candidates.
    """

    mean: Array
    omega: Array
    slope: Array
    weight: Array

    @classmethod
    def from_moments(
        cls, mean: Array, omega: Array, random: Array, first: Array, variance: Array
    ) -> Self:
        """From the conditional means and covariances of the random effects."""
        precision = np.zeros((len(omega), len(random)))
        precision[random] = np.linalg.inv(omega[np.ix_(random, random)])
        slope = (first - mean[:, random]) @ precision.T
        weight = precision @ (omega[np.ix_(random, random)] - variance) @ precision.T
        return cls(mean, omega, slope, weight)

    def moved(self, mean: Array, omega: Array) -> Self:
        """The same likelihoods under another population distribution."""
        slope = self.slope - (self.weight @ (mean - self.mean)[..., None])[..., 0]
        change = omega - self.omega
        at = np.flatnonzero(change.any(axis=0))
        if not len(at):
            return type(self)(mean, omega, slope, self.weight)
        change, rows = change[np.ix_(at, at)], self.weight[:, at]
        system = np.eye(len(at)) + change @ rows[:, :, at]
        inverse = 1 / system if len(at) == 1 else np.linalg.inv(system)
        correction = rows.mT @ inverse @ change
        slope -= (correction @ slope[:, at, None])[..., 0]
        return type(self)(mean, omega, slope, self.weight - correction @ rows)

    @property
    def informed(self) -> Array:
        """How much the average subject says about each parameter's mean."""
        return np.nan_to_num(np.abs(np.einsum("njj->nj", self.weight)).mean(axis=0))

    def conditional(self, chol: Array) -> tuple[Array, Array]:
        """The mean of each subject's z, and a square root of its covariance."""
        covariance = np.eye(chol.shape[1]) - chol.T @ self.weight @ chol
        return np.nan_to_num(self.slope @ chol).clip(-30, 30), square_root(
            np.nan_to_num(covariance)
        )

    def warm_start(self, structure: Structure, width: Array, rounds: int = 3) -> Array:
        """Nearly the maximum of the surrogate under `structure`, by least squares and EM."""
        random = structure.random
        # A new or collapsed effect starts where the data can feel it, or it could never grow.
        least = np.minimum(0.03 / self.informed, (0.2 * width) ** 2) * np.diag(structure.pattern)
        omega = self.omega * structure.pattern
        omega += np.diag((least - np.diag(omega)).clip(min=0) + 1e-3 * np.diag(omega))
        coef = structure.project(self.mean)
        linear = np.flatnonzero(np.isin(structure.owner, random))
        for _ in range(rounds if len(linear) else 0):
            here = self.moved(structure.mean(coef), omega)
            score, information = structure.contract(here.slope, here.weight)
            information = information[np.ix_(linear, linear)]
            if (np.diag(information) <= 0).any():
                break
            coef[linear] += np.linalg.solve(
                information + 1e-6 * np.diag(np.diag(information)), score[linear]
            )
            slope = (
                here.slope - (here.weight @ (structure.mean(coef) - here.mean)[..., None])[..., 0]
            )
            excess = (slope.T @ slope - here.weight.sum(axis=0)) / len(slope)
            updated = (omega + omega @ excess @ omega) * structure.pattern
            if not (np.linalg.eigvalsh(updated[np.ix_(random, random)]) > 0).all():
                break
            omega = updated
        return structure.pack(coef, omega)


def square_root(covariance: Array) -> Array:
    """Lower-triangular factors, after bringing any matrix that has none back into range."""
    if covariance.shape[-1] == 1:
        return np.sqrt(np.where(covariance > 0, covariance, 0.1))
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        strength, axes = np.linalg.eigh(covariance)
        strength = np.where(strength > 0, strength.clip(1e-12, 9), 0.1)
        return np.linalg.cholesky(axes * strength[:, None] @ axes.mT)
