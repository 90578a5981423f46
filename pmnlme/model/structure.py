"""Which effects a model has, as the arrays that the estimation methods work on."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.cells import Array
from pmnlme.model.params import Param

type Blocks = tuple[tuple[int, ...], ...]


def canonical(blocks: Iterable[Sequence[int]]) -> Blocks:
    """Blocks in the one order by which they are compared."""
    return tuple(sorted(tuple(sorted(block)) for block in blocks if block))


@dataclass(frozen=True)
class Effects:
    """Labelled covariate columns on the parameter numbered `param`."""

    param: int
    labels: Sequence[str]
    values: Array


class Structure:
    """The population model ``phi_i = offset_i + design_i coef + chol z_i``, with z_i ~ N(0, I).

    Parameters are those of the curve and then those of the residual. Coefficient ``p`` acts on
    parameter ``owner[p]``. Columns are standardised, and `to_user` maps coefficients back to
    the covariates as given. `blocks` lists the groups of correlated random effects.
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

    @cached_property
    def entries(self) -> tuple[Array, ...]:
        """The free entries of the Cholesky factor, whose columns are the random effects."""
        rank = np.zeros(len(self.names), dtype=int)
        rank[self.random[self.order]] = np.arange(len(self.random))
        return np.nonzero((self.pattern & (rank[:, None] >= rank))[:, self.random])

    def reordered(self, order: Array) -> Self:
        """The same model, with Omega factorised in another order of the effects."""
        other = copy.copy(self)
        other.order = order
        other.__dict__.pop("entries", None)
        return other

    @property
    def size(self) -> int:
        """The number of estimated quantities."""
        return len(self.owner) + len(self.entries[0])

    @cached_property
    def labels(self) -> list[str]:
        """The names of the estimated quantities, in the order of `working_values`."""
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
            block * (1 + 1e-12 * np.eye(len(effects)))
        )
        return np.concatenate([coef, chol[..., self.entries[0], self.entries[1]]], axis=-1)

    def unpack(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients, and the factor of Omega with a row for every parameter."""
        chol = np.zeros((*theta.shape[:-1], len(self.names), len(self.random)))
        chol[..., self.entries[0], self.entries[1]] = theta[..., len(self.owner) :]
        return theta[..., : len(self.owner)], chol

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

    def jacobian(self, theta: Array, steps: Array) -> Array:
        """The derivatives of `working_values` (rows) in theta."""
        up, down = self.working_values(theta + np.array([np.diag(steps), -np.diag(steps)]))
        return (up - down).T / (2 * steps)

    def natural_values(self, working: Array) -> Array:
        """The same with the typical values on their natural scales."""
        values = working.copy()
        for at, name in enumerate(self.coef_labels[: self.n_typical]):
            values[..., at] = self.params[name].natural(working[..., at])
        return values
