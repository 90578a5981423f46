"""The fixed and random terms of a model, and their places in the parameter vector theta."""

import copy
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy.linalg import block_diag

from pmnlme.curves.params import Param
from pmnlme.population.random_term import Blocks as Blocks
from pmnlme.population.random_term import Quantity, RandomTerm
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array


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


def population_mean(known: Any, terms: Iterable[tuple[int, Any, Any]]) -> Any:
    """``m_j = known_j + sum of beta X`` over the terms (j, beta, X), where X is (column, subject).

    `known` is indexed by parameter and is added to in place. It may be an array, under which `beta`
    may be sparse and hold many sets, or a list of PyTensor variables.
    """
    for param, beta, columns in terms:
        known[param] += beta @ columns
    return known


class PopulationModel:
    """The population model ``phi_i = offset_i + design_i coef + u_i``, and the layout of theta.

    Parameters are those of the curve and then those of the observation model. Coefficient ``p``
    acts on parameter ``owner[p]``, the typical values first. Columns are standardised, and
    `to_user` maps coefficients back to the covariates as given. ``u_i`` is the sum of the
    `random_terms`, the first of which is the `subject`'s own.

    Theta holds the coefficients and then the entries of each random term. Only the maximisers read
    that layout. Other code goes by `quantities`, `where` and `theta_labels`.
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
        held = np.array([each.omega or 0.0 for each in params.values()])
        self.subject = term = RandomTerm(names, blocks, held)
        self.random, self.pattern, self.pairs = term.random, term.pattern, term.pairs
        self.held_omega = term.held

    @property
    def random_terms(self) -> tuple[RandomTerm, ...]:
        """One for each level."""
        return (self.subject,)

    @property
    def entries(self) -> tuple[Array, ...]:
        """The rows and columns of the free entries in the subject's factor."""
        return self.subject.entries

    def _parts(self, theta: Array) -> list[tuple[RandomTerm, Array]]:
        """Each random term with its entries."""
        parts, end = [], len(self.owner)
        for term in self.random_terms:
            start, end = end, end + len(term.entries[0])
            parts.append((term, theta[..., start:end]))
        return parts

    @cached_property
    def quantities(self) -> list[Quantity]:
        """What `working_values` holds. A coefficient has the same place here and in theta."""
        return [
            Quantity(label, "typical" if at < self.n_typical else "beta", (int(self.owner[at]),))
            for at, label in enumerate(self.coef_labels)
        ] + [each for term in self.random_terms for each in term.quantities]

    def where(self, *kinds: str, on: Iterable[int] | None = None) -> Array:
        """The places of the quantities of these kinds, or of those `on` any of some parameters."""
        params = set(range(len(self.names)) if on is None else on)
        found = [x.kind in kinds and not params.isdisjoint(x.params) for x in self.quantities]
        return np.flatnonzero(found)

    def by_coefficient(self, values: Array) -> Array:
        """For each coefficient, the value (..., param) of the parameter that it acts on."""
        return values[..., self.owner]

    def by_param(self, values: Array, kind: str) -> Array:
        """For each parameter, the sum of `values` (..., coefficient) over one kind of them."""
        at = self.where(kind)
        return values[..., at] @ self.loading[at]

    @property
    def pivots(self) -> Array:
        """The places in theta of the diagonal of the subject's factor."""
        rows, columns = self.entries
        return len(self.owner) + np.flatnonzero(rows == self.random[columns])

    @property
    def theta_labels(self) -> list[str]:
        """A name for each entry of theta, by which `read` finds it in any order."""
        return self.coef_labels + [
            x for term in self.random_terms for x in term.labels(term.entries)
        ]

    def read(self, values: pd.DataFrame) -> tuple[Array, Array]:
        """`unpack` for rows of values under their `theta_labels`."""
        return values[self.coef_labels].to_numpy(), self.subject.read(values)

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
        other.subject = RandomTerm(self.names, self.blocks, self.held_omega, order)
        return other

    def unstandardised(self, raw: Array) -> Self:
        """The same model, with the coefficients marked `raw` as the rows of `summary` have them."""
        other, count = copy.copy(self), self.n_typical
        other.to_user = self.to_user.copy()
        other.to_user[:count, count:] *= ~raw[:count, None]
        other.to_user[:, raw] /= np.diag(other.to_user)[raw]
        other.design = self.design @ np.linalg.solve(self.to_user, other.to_user)
        for cached in ("_gram", "_columns"):
            vars(other).pop(cached, None)
        return other

    def per_unit(self, coef: Any, constant: Callable[[Array], Any] = np.asarray) -> Any:
        """Typical working values at zero covariates and effects per unit, along the last axis."""
        return coef @ constant(self.to_user.T)

    def standardise(self, per_unit: Array) -> Array:
        """The inverse of `per_unit`."""
        return np.linalg.solve(self.to_user, per_unit.T).T

    @property
    def size(self) -> int:
        """The length of theta."""
        return len(self.owner) + sum(len(term.entries[0]) for term in self.random_terms)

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
        return [each.label for each in self.quantities]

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

    @cached_property
    def _columns(self) -> list[tuple[int, Array, Array]]:
        places = {int(j): np.flatnonzero(self.owner == j) for j in self.owner}
        return [(j, at, self.design.T[at]) for j, at in places.items()]

    def mean(self, coef: Array) -> Array:
        """Each subject's expected working values: (..., subject, param)."""
        mean = np.empty((*coef.shape[:-1], *self.offset.shape))
        mean[:] = self.offset
        terms = ((j, coef[..., at], columns) for j, at, columns in self._columns)
        population_mean(mean.transpose(-1, *range(coef.ndim)), terms)
        return mean

    def symbolic_mean(
        self, coef: Sequence[Any], covariates: Any, constant: Callable[[Array], Any]
    ) -> list[Any]:
        """`mean` by parameter, from PyTensor scalars. One that no covariate moves stays a scalar.

        `covariates` (subject, effect) stands for the design, and `constant` wraps other data.
        """
        known, terms = [], []
        for j, offset in enumerate(self.offset.T):
            parts = [coef[at] for at in self.where("typical", on=[j])]
            if offset.any() or not parts:
                parts.append(constant(offset if np.ptp(offset) else offset[0]))
            known.append(sum(parts[1:], parts[0]))
            if len(own := self.where("beta", on=[j])):
                beta = pt.stack([coef[at] for at in own])
                terms.append((j, beta, covariates[:, own - self.n_typical].T))
        return population_mean(known, terms)

    def pack(self, coef: Array, omega: Array) -> Array:
        """Theta, from the coefficients and the subjects' covariance."""
        return np.concatenate([coef, self.subject.pack(omega)], axis=-1)

    def unpack(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients, and the factor of Omega with a row for every parameter."""
        return theta[..., : len(self.owner)], self.subject.unpack(self._parts(theta)[0][1])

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

    def contract(self, gradient: Array, weight: Array) -> tuple[Array, Array]:
        """Sum each subject's first and second derivatives in its mean into the coefficients'."""
        design, owner = self.design, self.owner
        matrix = np.empty((len(owner), len(owner)))
        for param in np.unique(owner):
            matrix[owner == param] = design[:, owner == param].T @ (
                weight[:, param, owner] * design
            )
        return (gradient[:, owner] * design).sum(axis=0), matrix

    def working_values(self, theta: Array) -> Array:
        """Typical working values, effects per unit, standard deviations and correlations."""
        parts = [term.values(entries) for term, entries in self._parts(theta)]
        return np.concatenate([self.per_unit(theta[..., : len(self.owner)]), *parts], axis=-1)

    def jacobian(self, theta: Array) -> Array:
        """The derivatives of `working_values` (rows) in theta."""
        return block_diag(self.to_user, *(term.jacobian(x) for term, x in self._parts(theta)))

    def natural_values(self, working: Array) -> Array:
        """The same with the typical values on their natural scales."""
        values = working.copy()
        for at, name in enumerate(self.coef_labels[: self.n_typical]):
            values[..., at] = self.params[name].natural(working[..., at])
        return values
