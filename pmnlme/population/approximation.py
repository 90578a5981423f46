"""The linear mixed model that approximates the nonlinear one near a fit."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pmnlme.population.population_model import PopulationModel
from pmnlme.population.random_term import RandomTerm
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array


def of(matrix: Array, subjects: Array) -> Array:
    """These subjects' matrices, from one for each subject or one for all."""
    return matrix if matrix.ndim == 2 else matrix[subjects]


class Nodes(NamedTuple):
    """Each subject's conditional distribution of z as a mixture of normals, one for each mode.

    Components are sorted by `owner`, their subject. `factor` is a lower-triangular root of the
    covariance.
    """

    owner: Array
    centre: Array
    factor: Array
    log_share: Array

    @classmethod
    def single(cls, centre: Array, factor: Array) -> Self:
        """One component for each subject."""
        return cls(np.arange(len(centre)), centre, factor, np.zeros(len(centre)))

    def mix(self, first: Array, second: Array) -> tuple[Array, Array]:
        """Each subject's mean of `first`, and that of `second` plus the covariance of `first`.

        This turns the components' means and covariances into the mixture's, and likewise their
        gradients and Hessians of the log mass.
        """
        if len(self.owner) == self.owner[-1] + 1:
            return first, second
        starts = np.flatnonzero(np.diff(self.owner, prepend=-1))
        share = np.exp(self.log_share)[:, None]
        mean = np.add.reduceat(share * first, starts)
        apart = first - mean[self.owner]
        spread = second + apart[:, :, None] * apart[:, None]
        return mean, np.add.reduceat(share[..., None] * spread, starts)


@dataclass(frozen=True)
class Modes:
    """An approximation of each component of `Nodes`, for when some subjects have several modes."""

    owner: Array
    log_share: Array
    each: "GaussianApproximation"


@dataclass(frozen=True)
class GaussianApproximation:
    """Each subject's log marginal likelihood as a quadratic in its mean.

    `gradient` (subject, param) and `weight` (subject, param, param) are the gradient and the
    negative Hessian at `mean`, under `omega`. Treating the subject's likelihood as Gaussian extends
    them to any other mean and covariance, which places nodes, warm-starts refits and gives `Gains`.

    `omega` may differ between the subjects. In a model with levels it is the subject's own unless
    stated otherwise, and `MixedModel` adds the groups' effects.
    """

    mean: Array
    omega: Array
    gradient: Array
    weight: Array
    modes: Modes | None = None

    @classmethod
    def from_moments(
        cls, mean: Array, omega: Array, random: Array, first: Array, variance: Array
    ) -> Self:
        """From the conditional means and covariances of the random effects."""
        whiten = np.zeros((len(random), len(omega)))
        whiten[:, random] = own = np.linalg.inv(np.linalg.cholesky(omega[np.ix_(random, random)]))
        gradient = (first - mean[:, random]) @ own.T @ whiten
        weight = whiten.T @ (np.eye(len(random)) - own @ variance @ own.T) @ whiten
        return cls(mean, omega, gradient, weight)

    def moved(self, mean: Array, omega: Array) -> Self:
        """The same likelihoods under another population distribution.

        A change d in the mean takes g to ``g - W d``. A change D in omega multiplies both g and W
        by ``(I + W D)^-1``, which the Woodbury identity confines to the parameters that D touches.
        """
        modes = self.modes and replace(
            self.modes,
            each=self.modes.each.moved(mean[self.modes.owner], of(omega, self.modes.owner)),
        )
        gradient = self.gradient - (self.weight @ (mean - self.mean)[..., None])[..., 0]
        change = omega - self.omega
        at = np.flatnonzero(change.reshape(-1, change.shape[-1]).any(axis=0))
        if not len(at):
            return type(self)(mean, omega, gradient, self.weight, modes)
        change, rows = change[..., at[:, None], at], self.weight[:, at]
        system = np.eye(len(at)) + change @ rows[:, :, at]
        inverse = 1 / system if len(at) == 1 else np.linalg.inv(system)
        correction = rows.mT @ inverse @ change
        gradient -= (correction @ gradient[:, at, None])[..., 0]
        return type(self)(mean, omega, gradient, self.weight - correction @ rows, modes)

    def rise(self, other: Self) -> float:
        """The change in the log-likelihood from here to `other`, which was `moved` from here."""
        move, change = other.mean - self.mean, other.omega - self.omega
        slope = self.gradient - (self.weight @ move[..., None])[..., 0]
        widened = np.vdot(slope, change @ other.gradient[..., None])
        sign, volume = np.linalg.slogdet(np.eye(move.shape[1]) + self.weight @ change)
        rise = (np.vdot(self.gradient + slope, move) + widened - volume.sum()) / 2
        return float(rise) if (sign > 0).all() else -np.inf

    def concave(self, params: Array) -> Self:
        """With no upward curvature in these parameters."""
        scale, weight = np.sqrt(self.informed[params] + 1e-300), np.nan_to_num(self.weight)
        scale = np.outer(scale, scale)
        eigenvalues, eigenvectors = np.linalg.eigh(weight[:, params[:, None], params] / scale)
        excess = eigenvectors * eigenvalues.clip(max=0)[:, None] @ eigenvectors.mT
        weight[:, params[:, None], params] -= excess * scale
        return replace(self, weight=weight)

    @property
    def informed(self) -> Array:
        """How much the average subject says about each parameter's mean."""
        return np.nan_to_num(np.abs(np.einsum("njj->nj", self.weight)).mean(axis=0))

    def along(self, param: int, least: float) -> tuple[Array, Array]:
        """One parameter's gradients and weights, the latter at `least` a share of their mean."""
        weight = np.nan_to_num(self.weight[:, param, param])
        floor = least * self.informed[param] + 1e-300
        return np.nan_to_num(self.gradient[:, param]), weight.clip(min=floor)

    def conditional(self, chol: Array) -> Nodes:
        """Where each subject's z lies."""
        if self.modes is not None:
            nodes = self.modes.each.conditional(of(chol, self.modes.owner))
            return nodes._replace(owner=self.modes.owner, log_share=self.modes.log_share.copy())
        covariance = np.eye(chol.shape[-1]) - chol.mT @ self.weight @ chol
        centre = np.nan_to_num(np.vecmat(self.gradient, chol)).clip(-30, 30)
        return Nodes.single(centre, square_root(np.nan_to_num(covariance)))

    def within_reach(self, term: RandomTerm, omega: Array, scales: Scales) -> Array:
        """`omega` for a term, with no variance so small that the data could not feel it grow.

        Each is also raised a little, which keeps a full matrix invertible.
        """
        least = (
            np.minimum(0.03 / self.informed, (0.2 * scales.width) ** 2)[term.random] / term.scale
        )
        omega, block = omega * term.pattern, np.ix_(term.random, term.random)
        back = np.linalg.inv(moves := term.directions(scales)[0])
        variance = np.einsum("jk,jk->j", back @ omega[block], back)
        omega[block] += moves * np.maximum(least - variance, 1e-3 * variance) @ moves.T
        return omega

    def warm_start(self, population: PopulationModel, scales: Scales, rounds: int = 3) -> Array:
        """Nearly the maximum of the approximation under `population`, by least squares and EM."""
        random = population.random
        omega, block = (
            self.within_reach(population.subject, self.omega, scales),
            np.ix_(random, random),
        )
        coef = population.project(self.mean)
        linear = np.flatnonzero(np.isin(population.owner, random))
        for _ in range(rounds if len(linear) else 0):
            here = self.moved(population.mean(coef), omega)
            score, information = population.contract(here.gradient, here.weight)
            information = information[np.ix_(linear, linear)]
            if (np.diag(information) <= 0).any():
                break
            coef[linear] += np.linalg.solve(
                information + 1e-13 * np.diag(np.diag(information)), score[linear]
            )
            gradient = (
                here.gradient
                - (here.weight @ (population.mean(coef) - here.mean)[..., None])[..., 0]
            )
            excess = (gradient.T @ gradient - here.weight.sum(axis=0)) / len(gradient)
            sd = np.sqrt(np.diag(omega)[random])
            updated = (omega + omega @ excess @ omega) * population.pattern
            if not (np.linalg.eigvalsh(updated[block] / np.outer(sd, sd)) > 1e-13).all():
                break
            omega = updated
        return population.pack(coef, omega)


def square_root(covariance: Array) -> Array:
    """Lower-triangular factors, after bringing any matrix that has none back into range."""
    if covariance.shape[-1] == 1:
        return np.sqrt(np.where(covariance > 0, covariance, 0.1))
    try:
        return np.linalg.cholesky(covariance)
    except np.linalg.LinAlgError:
        eigenvalues, eigenvectors = np.linalg.eigh(covariance)
        eigenvalues = np.where(eigenvalues > 0, eigenvalues.clip(1e-12, 9), 0.1)
        return np.linalg.cholesky(eigenvectors * eigenvalues[:, None] @ eigenvectors.mT)
