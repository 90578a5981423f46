"""Which effects a model has, as the arrays that the estimation methods work on."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.curves.params import Param
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array

type Blocks = tuple[tuple[int, ...], ...]


def canonical(blocks: Iterable[Sequence[int]]) -> Blocks:
    """Blocks in the one order by which they are compared."""
    return tuple(sorted(tuple(sorted(block)) for block in blocks if block))


def raise_variances(
    omega: Array, least: Array, moves: Array, back: Array, inflation: float
) -> Array:
    """Omega with its variance along each of the `moves` (columns) at least `least`.

    `back` is the inverse of `moves`. The small `inflation` keeps a full matrix invertible when
    effects become collinear.
    """
    variance = np.einsum("...jk,jk->...j", back @ omega, back)
    return (
        omega + moves * np.maximum(least - variance, inflation * variance)[..., None, :] @ moves.T
    )


@dataclass(frozen=True)
class Effects:
    """Labelled covariate columns on the parameter numbered `param`."""

    param: int
    labels: Sequence[str]
    values: Array


class PopulationModel:
    """The population model ``phi_i = offset_i + design_i coef + chol z_i``, with z_i ~ N(0, I).

    Parameters are those of the curve and then those of the residual. Coefficient ``p`` acts on
    parameter ``owner[p]``. Columns are standardised, and `to_user` maps coefficients back to
    the covariates as given. `blocks` lists the groups of correlated random effects. Where a
    standard deviation is held, theta gives only the direction of that row of `chol`.
    """

    def __init__(
        self, params: Mapping[str, Param], offset: Array, effects: Sequence[Effects], blocks: Blocks
    ) -> None:
        self.params, self.offset, self.blocks = params, offset, blocks
        self.names = names = list(params)
        typical = [j for j, param in enumerate(params.values()) if param.estimate]
        self.n_typical = len(typical)
        self.owner = np.array(typical + [e.param for e in effects for _ in e.labels], dtype=int)
        self.coef_labels = [names[j] for j in typical] + [
            f"beta[{names[e.param]}, {label}]" for e in effects for label in e.labels
        ]
        self._effects = effects
        raw = np.hstack([np.ones((len(offset), len(typical))), *(e.values for e in effects)])
        beside = self.owner[: len(typical), None] == self.owner
        beside[:, : len(typical)] = False
        centre = raw.mean(axis=0) * beside.any(axis=0)
        spread = np.sqrt(((raw - centre) ** 2).mean(axis=0))
        self.design = (raw - centre) / spread
        self.to_user = np.diag(1 / spread)
        self.to_user[: len(typical)] -= beside * centre / spread
        self.loading = (self.owner[:, None] == np.arange(len(names))) * 1.0

        self.random = np.array(sorted(j for block in blocks for j in block), dtype=int)
        self.pattern = np.zeros((len(names), len(names)), dtype=bool)
        for block in blocks:
            self.pattern[np.ix_(block, block)] = True
        self.order = np.arange(len(self.random))  # in which the factor of Omega takes the effects
        self.pairs = np.nonzero(np.tril(self.pattern, -1))
        self.held_omega = np.array([each.omega or 0.0 for each in params.values()]) * np.diag(
            self.pattern
        )

    @cached_property
    def entries(self) -> tuple[Array, ...]:
        """The free entries of the Cholesky factor, whose columns are the random effects."""
        rank = np.zeros(len(self.names), dtype=int)
        rank[self.random[self.order]] = np.arange(len(self.random))
        return np.nonzero((self.pattern & (rank[:, None] >= rank))[:, self.random])

    def effect_directions(self, scales: Scales) -> tuple[Array, Array]:
        """`Scales.directions` for the random effects, which move together only within a block."""
        groups = [np.searchsorted(self.random, block) for block in self.blocks]
        return scales.within(groups, self.random)

    def theta_directions(self, scales: Scales) -> tuple[Array, Array]:
        """`Scales.directions` for theta. No other entry's move changes a pivot of the factor."""
        (rows, columns), count, groups = self.entries, len(self.owner), []
        if scales.has_ridge:
            alike = self.design.T @ self.design > (1 - 1e-9) * len(self.design)
            groups = [np.flatnonzero(each) for each in np.unique(alike, axis=0)]
            for column, param in enumerate(self.random):
                own = np.flatnonzero(columns == column)
                groups.append(count + own[np.argsort(rows[own] == param, kind="stable")])
        return scales.within(groups, np.concatenate([self.owner, rows]))

    def with_blocks(self, blocks: Blocks) -> Self:
        """The same coefficients, with other random effects."""
        return type(self)(self.params, self.offset, self._effects, blocks)

    def reordered(self, order: Array) -> Self:
        """The same model, with Omega factorised in another order of the effects."""
        other = copy.copy(self)
        other.order = order
        other.__dict__.pop("entries", None)
        return other

    @property
    def size(self) -> int:
        """The length of theta."""
        return len(self.owner) + len(self.entries[0])

    @cached_property
    def estimated(self) -> Array:
        """Which of the `labels` are estimated: all but the standard deviations that are held."""
        found = np.ones(self.size, dtype=bool)
        found[len(self.owner) + np.flatnonzero(self.held_omega[self.random])] = False
        return found

    @property
    def estimated_labels(self) -> list[str]:
        """Their names."""
        return list(compress(self.labels, self.estimated))

    @cached_property
    def labels(self) -> list[str]:
        """The names of the quantities, in the order of `working_values`."""
        names = self.names
        omega = [f"omega[{names[j]}]" for j in self.random]
        corr = [f"corr[{names[j]}, {names[k]}]" for j, k in zip(*self.pairs, strict=True)]
        return self.coef_labels + omega + corr

    @property
    def effects(self) -> pd.MultiIndex:
        """The parameter and column of each coefficient that is not a typical value."""
        labels = [label for effects in self._effects for label in effects.labels]
        return pd.MultiIndex.from_arrays(
            [[self.names[j] for j in self.owner[self.n_typical :]], labels]
        )

    @property
    def full_rank(self) -> bool:
        """Whether no parameter has collinear columns."""
        return bool(
            np.linalg.eigvalsh(np.nan_to_num(self._gram)).min(initial=np.inf)
            > 1e-9 * len(self.design)
        )

    @cached_property
    def _gram(self) -> Array:
        return self.design.T @ self.design * (self.owner[:, None] == self.owner)

    def basis(self, param: int) -> Array:
        """Orthonormal columns that span one parameter's design."""
        return np.linalg.qr(self.design[:, self.owner == param])[0]

    def positions(self, effects: Effects) -> Array:
        """The coefficients of some of the effects."""
        name = self.names[effects.param]
        return np.array([self.coef_labels.index(f"beta[{name}, {x}]") for x in effects.labels])

    def mean(self, coef: Array) -> Array:
        """Each subject's expected working values: (..., subject, param)."""
        return self.offset + self.design @ (coef[..., None] * self.loading)

    def pack(self, coef: Array, omega: Array) -> Array:
        """The vector of coefficients and Cholesky entries."""
        effects = self.random[self.order]
        block = (omega * self.pattern)[..., effects[:, None], effects]
        chol = np.zeros((*omega.shape[:-1], len(effects)))
        chol[..., effects[:, None], self.order] = np.linalg.cholesky(
            block * (1 + 1e-14 * np.eye(len(effects)))
        )
        return np.concatenate(
            [coef, self._hold(chol)[..., self.entries[0], self.entries[1]]], axis=-1
        )

    def unpack(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients, and the factor of Omega with a row for every parameter."""
        chol = np.zeros((*theta.shape[:-1], len(self.names), len(self.random)))
        chol[..., self.entries[0], self.entries[1]] = theta[..., len(self.owner) :]
        return theta[..., : len(self.owner)], self._hold(chol)

    def _hold(self, chol: Array) -> Array:
        for j in np.flatnonzero(self.held_omega):
            chol[..., j, :] *= self.held_omega[j] / np.linalg.norm(
                chol[..., j, :], axis=-1, keepdims=True
            )
        return chol

    def restrain(self, theta: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
        """Derivatives on the spheres where the held rows of the factor lie.

        With r the unit row and P = I - r r', they are P g and P (H - g'r / omega I) P. A move along
        r changes nothing, so it is given a curvature that keeps Newton's method from taking it.
        """
        for j in np.flatnonzero(self.held_omega):
            own, sd = np.append(np.zeros(len(self.owner)), self.entries[0] == j), self.held_omega[j]
            radial = theta * own / np.linalg.norm(theta * own)
            along = np.outer(radial, radial)
            across = np.eye(len(theta)) - along
            hessian = across @ (hessian - gradient @ radial / sd * np.diag(own)) @ across
            gradient, hessian = across @ gradient, hessian - len(self.design) / sd**2 * along
        return gradient, hessian

    def project(self, mean: Array) -> Array:
        """The coefficients that come closest to these expected values."""
        moment = (self.design * (mean - self.offset)[:, self.owner]).sum(axis=0)
        return np.linalg.solve(self._gram, moment)

    def contract(self, slope: Array, weight: Array) -> tuple[Array, Array]:
        """Sum each subject's first and second derivatives in its mean into the coefficients'."""
        design, owner = self.design, self.owner
        matrix = np.empty((len(owner), len(owner)))
        for param in np.unique(owner):
            matrix[owner == param] = design[:, owner == param].T @ (
                weight[:, param, owner] * design
            )
        return (slope[:, owner] * design).sum(axis=0), matrix

    def working_values(self, theta: Array) -> Array:
        """Typical working values, effects per unit, standard deviations and correlations."""
        coef, chol = self.unpack(theta)
        omega = chol @ chol.swapaxes(-1, -2)
        sd = np.sqrt(np.diagonal(omega, axis1=-2, axis2=-1))
        corr = omega[..., self.pairs[0], self.pairs[1]] / (
            sd[..., self.pairs[0]] * sd[..., self.pairs[1]] + 1e-300
        )
        return np.concatenate([coef @ self.to_user.T, sd[..., self.random], corr], axis=-1)

    def jacobian(self, theta: Array) -> Array:
        """The derivatives of `working_values` (rows) in theta."""
        (rows, columns), (one, other), count = self.entries, self.pairs, len(self.owner)
        chol = self.unpack(theta)[1]
        sd = np.linalg.norm(chol, axis=1, keepdims=True) + 1e-300
        unit, own = chol / sd, np.arange(len(chol))[:, None] == rows
        corr = (unit[one] * unit[other]).sum(axis=1, keepdims=True)
        found = np.zeros((len(theta), len(theta)))
        found[:count, :count] = self.to_user
        found[count:, count:] = np.vstack(
            [
                (unit[:, columns] * own * (self.held_omega == 0)[:, None])[self.random],
                sum(
                    ((unit[k] - corr * unit[j]) / sd[j])[:, columns] * own[j]
                    for j, k in ((one, other), (other, one))
                ),
            ]
        )
        return found

    def natural_values(self, working: Array) -> Array:
        """The same with the typical values on their natural scales."""
        values = working.copy()
        for at, name in enumerate(self.coef_labels[: self.n_typical]):
            values[..., at] = self.params[name].natural(working[..., at])
        return values
