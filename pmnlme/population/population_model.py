"""The fixed and random terms of a model, and their places in the parameter vector theta."""

import copy
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import compress
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from pmnlme.curves.params import Param
from pmnlme.population.grouping import Nesting
from pmnlme.population.random_term import Blocks as Blocks
from pmnlme.population.random_term import Quantity, RandomTerm
from pmnlme.population.random_term import canonical as canonical
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array


@dataclass(frozen=True)
class Effects:
    """Labelled covariate columns on the parameter numbered `param`."""

    param: int
    labels: Sequence[str]
    values: Array


def population_mean(known: Any, terms: Iterable[tuple[int, Any, Any]]) -> Any:
    """``m_j = known_j + sum of beta X`` over the terms (j, beta, X), where X is (column, subject).

    `known` is indexed by parameter and is added to in place. `beta` may be sparse, and hold many
    sets.
    """
    for param, beta, columns in terms:
        known[param] += beta @ columns
    return known


class PopulationModel:
    """The population model ``phi_i = offset_i + design_i coef + u_i``, and the layout of theta.

    Parameters are those of the curve and then those of the observation model. Coefficient ``p``
    acts on parameter ``owner[p]``, the typical values first. Columns are standardised, and
    `to_user` maps coefficients back to the covariates as given. ``u_i`` is the sum of the
    `random_terms`, which are the `subject`'s own and those of the `levels` above it.

    Theta holds the coefficients and then the entries of each random term. Only the maximisers read
    that layout. Other code goes by `quantities`, `where` and `theta_labels`.
    """

    def __init__(
        self,
        params: Mapping[str, Param],
        offset: Array,
        effects: Sequence[Effects],
        blocks: Blocks,
        levels: Sequence[RandomTerm] = (),
    ) -> None:
        self.params, self.offset, self.blocks, self.levels = params, offset, blocks, tuple(levels)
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
        # The parameters with a random effect at any level.
        self.varying = np.unique(np.concatenate([each.random for each in self.random_terms]))

    @property
    def random_terms(self) -> tuple[RandomTerm, ...]:
        """The subject's, and one for each level."""
        return (self.subject, *self.levels)

    @cached_property
    def nesting(self) -> Nesting | None:
        """How the levels lie within one another, if there are any."""
        return Nesting.of([each.grouping for each in self.levels]) if self.levels else None

    @property
    def shared_names(self) -> list[str]:
        """The parameters that have an effect at some level above the subject."""
        return [self.names[j] for j in self.varying if any(j in x.random for x in self.levels)]

    @property
    def acts_on(self) -> Array:
        """The parameter that each entry of theta moves."""
        return np.concatenate([self.owner, *(term.entries[0] for term in self.random_terms)])

    @property
    def entries(self) -> tuple[Array, ...]:
        """The rows and columns of the free entries in the subject's factor."""
        return self.subject.entries

    def parts(self, theta: Array) -> list[tuple[RandomTerm, Array]]:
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

    def where(
        self, *kinds: str, on: Iterable[int] | None = None, level: str | None = None
    ) -> Array:
        """The places of the quantities of these kinds.

        They may be narrowed to those `on` any of some parameters, or to one `level`: "" is the
        subject's.
        """
        params = set(range(len(self.names)) if on is None else on)
        found = [
            x.kind in kinds and not params.isdisjoint(x.params) and level in (None, x.level)
            for x in self.quantities
        ]
        return np.flatnonzero(found)

    def by_coefficient(self, values: Array) -> Array:
        """For each coefficient, the value (..., param) of the parameter that it acts on."""
        return values[..., self.owner]

    def by_param(self, values: Array, kind: str) -> Array:
        """For each parameter, the sum of `values` (..., coefficient) over one kind of them."""
        at = self.where(kind)
        return values[..., at] @ self.loading[at]

    @cached_property
    def pivots(self) -> Array:
        """The places in theta of the diagonals of the factors, in the order of the omegas."""
        parts = self.parts(np.arange(self.size))
        return np.concatenate([at[x.entries[0] == x.random[x.entries[1]]] for x, at in parts])

    @property
    def theta_labels(self) -> list[str]:
        """A name for each entry of theta, by which `read` finds it in any order."""
        return self.coef_labels + [
            x for term in self.random_terms for x in term.labels(term.entries)
        ]

    def read(self, values: pd.DataFrame) -> tuple[Array, list[Array]]:
        """The coefficients and `factors`, for rows of values under their `theta_labels`."""
        return values[self.coef_labels].to_numpy(), [x.read(values) for x in self.random_terms]

    def theta_directions(self, scales: Scales) -> tuple[Array, Array]:
        """`Scales.directions` for theta. No other entry's move changes a pivot of the factor."""
        groups = []
        if scales.has_ridge:
            alike = self.design.T @ self.design > (1 - 1e-9) * len(self.design)
            groups = [np.flatnonzero(each) for each in np.unique(alike, axis=0)]
            for term, places in self.parts(np.arange(self.size)):
                for column, param in enumerate(term.random):
                    own = np.flatnonzero(term.entries[1] == column)
                    last = np.argsort(term.entries[0][own] == param, kind="stable")
                    groups.append(places[own[last]])
        return scales.within(groups, self.acts_on)

    def with_blocks(self, blocks: Blocks) -> Self:
        """The same coefficients and levels, with other random effects of the subject's own."""
        return type(self)(self.params, self.offset, self._effects, blocks, self.levels)

    def without(self, level: str, param: int) -> Self:
        """The same, less one random effect at one level."""
        blocks, *others = (
            canonical(
                [j for j in block if (term.name, j) != (level, param)] for block in term.blocks
            )
            for term in self.random_terms
        )
        levels = [x.with_blocks(own) for x, own in zip(self.levels, others, strict=True) if own]
        return type(self)(self.params, self.offset, self._effects, blocks, levels)

    def flattened(self) -> Self:
        """As if each subject drew its groups' effects anew, which leaves its own distribution."""
        blocks: list[set[int]] = []
        for block in (set(block) for term in self.random_terms for block in term.blocks):
            joined = block.union(*(each for each in blocks if each & block))
            blocks = [*(each for each in blocks if not each & block), joined]
        params = dict(self.params)
        for name in self.shared_names:
            params[name] = replace(params[name], omega=None)
        return type(self)(params, self.offset, self._effects, canonical(map(list, blocks)))

    def take(self, subjects: Array, copies: Array) -> Self:
        """For a resample of the subjects; see `Grouping.take`."""
        effects = [replace(each, values=each.values[subjects]) for each in self._effects]
        levels = [
            RandomTerm.level(self.names, x.blocks, x.grouping.take(subjects, copies))
            for x in self.levels
        ]
        return type(self)(self.params, self.offset[subjects], effects, self.blocks, levels)

    def reordered(self, orders: Sequence[Array]) -> Self:
        """The same model, with each term factorised in another order of its effects."""
        other = copy.copy(self)
        terms = [
            x.with_blocks(x.blocks, at) for x, at in zip(self.random_terms, orders, strict=True)
        ]
        other.subject, other.levels = terms[0], tuple(terms[1:])
        vars(other).pop("pivots", None)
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

    def per_unit(self, coef: Array) -> Array:
        """Typical working values at zero covariates and effects per unit, along the last axis."""
        return coef @ self.to_user.T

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

    def columns(self, param: int) -> Array:
        """One parameter's design."""
        return self.design[:, self.owner == param]

    def basis(self, param: int) -> Array:
        """Orthonormal columns that span it."""
        return np.linalg.qr(self.columns(param))[0]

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

    def pack(self, coef: Array, *omegas: Array) -> Array:
        """Theta, from the coefficients and each random term's covariance."""
        entries = [term.pack(x) for term, x in zip(self.random_terms, omegas, strict=True)]
        return np.concatenate([coef, *entries], axis=-1)

    def normalised(self, theta: Array) -> Array:
        """The same theta, with the rows of held standard deviations at their lengths."""
        entries = [term.unpack(values)[term.entries] for term, values in self.parts(theta)]
        return np.concatenate([theta[: len(self.owner)], *entries])

    def factors(self, theta: Array) -> list[Array]:
        """Each random term's factor, with a row for every parameter."""
        return [term.unpack(entries) for term, entries in self.parts(theta)]

    def total_omega(self, theta: Array) -> Array:
        """The covariance between the average subject's values that all the terms add up to."""
        pairs = zip(self.random_terms, self.factors(theta), strict=True)
        return np.sum([term.scale * chol @ chol.T for term, chol in pairs], axis=0)

    def unpack(self, theta: Array) -> tuple[Array, Array]:
        """The coefficients, and the subject's factor with a row for every parameter."""
        return theta[..., : len(self.owner)], self.subject.unpack(self.parts(theta)[0][1])

    def restrain(self, theta: Array, gradient: Array, hessian: Array) -> tuple[Array, Array]:
        """Derivatives on the spheres where the held rows of the factor lie.

        With r the unit row and P = I - r r', they are P g and P (H - g'r / omega I) P. A move along
        r changes nothing, so it is given a curvature that keeps Newton's method from taking it.
        """
        for j in np.flatnonzero(self.held_omega):
            own, sd = np.zeros(len(theta)), self.held_omega[j]
            self.parts(own)[0][1][:] = self.entries[0] == j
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

    @property
    def mean_jacobian(self) -> Array:
        """The derivatives (subject, param, coefficient) of `mean`."""
        return self.loading.T * self.design[:, None]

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
        parts = [term.values(entries) for term, entries in self.parts(theta)]
        return np.concatenate([self.per_unit(theta[..., : len(self.owner)]), *parts], axis=-1)

    def jacobian(self, theta: Array) -> Array:
        """The derivatives of `working_values` (rows) in theta."""
        return block_diag(self.to_user, *(term.jacobian(x) for term, x in self.parts(theta)))

    def natural_values(self, working: Array) -> Array:
        """The same with the typical values on their natural scales."""
        values = working.copy()
        for at, name in enumerate(self.coef_labels[: self.n_typical]):
            values[..., at] = self.params[name].natural(working[..., at])
        return values
