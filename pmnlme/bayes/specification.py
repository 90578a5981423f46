"""The Bayesian model in numbers: its priors, and the names of its variables.

The PyMC graph and the step methods are both made from this, so they describe one posterior.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import betaln

from pmnlme.bayes.default_priors import Defaults
from pmnlme.bayes.names import DIMENSIONS, identifier, variable_name
from pmnlme.bayes.pilot_fit import PilotFit
from pmnlme.curves.params import Param
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.inclusion import Inclusion, for_param, variances
from pmnlme.population.mixed_model import MixedModel
from pmnlme.population.priors import LKJ
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array

# The working values past which a natural value rounds to the end of its range.
_REACH = {"identity": np.inf, "log": 700.0, "logit": 30.0, "probit": 7.0}
_FARTHEST = 6.0  # prior sds; an estimate beyond them has run off to the end of its range


class Chosen(NamedTuple):
    """The terms of one parameter's candidates that are in, and their columns' effects per sd."""

    terms: list[int]
    values: Array


class Searched(NamedTuple):
    """One parameter's candidates, with the variance of their effects and their inclusion prior."""

    pool: CandidateMatrix
    slab: float
    inclusion: Inclusion

    def columns(self, terms: list[int]) -> Array:
        """Those of some terms (column, subject), standardised in double precision."""
        at = self.pool.design.columns(terms)
        return ((self.pool.design.by_subject(at) - self.pool.centre[at]) / self.pool.spread[at]).T

    def log_prior(self, terms: list[int]) -> float:
        """That of a support, with the constants of its effects' normal densities."""
        count = len(self.pool.design.columns(terms))
        return self.inclusion.log_probability(terms) - count * np.log(2 * np.pi * self.slab) / 2

    def at_zero(self, chosen: Chosen) -> float:
        """What the effects add to the mean where the candidates are zero."""
        at = self.pool.design.columns(chosen.terms)
        return -float(chosen.values @ (self.pool.centre[at] / self.pool.spread[at]))

    def dense(self, chosen: Chosen, excluded: Array) -> tuple[Array, Array]:
        """The indicators, and the slab values, which are as in `excluded` for the others."""
        included, slab = np.zeros(len(self.pool), dtype=np.int64), excluded.copy()
        included[chosen.terms], slab[self.pool.design.columns(chosen.terms)] = 1, chosen.values
        return included, slab

    def sparse(self, included: Array, slab: Array) -> Chosen:
        """The inverse of `dense`."""
        terms = np.flatnonzero(included).tolist()
        return Chosen(terms, slab[self.pool.design.columns(terms)])


class Specification:
    """A pilot fit's model, with a prior for everything in it.

    Attributes
    ----------
    population
        In the coordinates in which the coefficients' priors are independent: standardised, unless
        the user's prior speaks of the raw ones.
    stated
        Which of its quantities have a prior of the user's.
    centre, spread
        A coefficient's default prior is Normal(`centre`, `spread`). An omega's is
        HalfNormal(`spread`), and a correlation's `spread` is the shape of the Beta prior on its
        partial correlation, which makes an LKJ prior (Lewandowski, Kurowicka and Joe 2009).
    coef, covariance, chosen, chols
        The pilot's coefficients with roughly their covariance, its candidates and its factors.
    """

    def __init__(self, pilot: PilotFit) -> None:
        self.pilot, self.model, self.base = pilot, pilot.candidates.model, pilot.maximum
        plain, base = self.model.population(), pilot.maximum
        self.priors, self.eta = (
            self.model.checked_priors.given,
            self.model.checked_priors.lkj or LKJ,
        )
        self.stated = np.isin(plain.labels, list(self.priors)) & plain.estimated
        self.population = population = plain.unstandardised(self.stated[: len(plain.owner)])

        # The priors are scaled by all the spread between subjects, the candidates' part included.
        spread = pilot.empty.population.total_omega(pilot.empty.point.theta)
        near = replace(base.point.approximation, omega=spread)
        at = [base.population.coef_labels.index(label) for label in plain.coef_labels]
        coef, information = (
            base.population.unpack(base.theta)[0],
            -base.point.hessian[np.ix_(at, at)],
        )
        defaults = Defaults.around(
            plain, self.model.starts[-1], coef[at], information, near, base.marginal.scales.width
        )
        units = np.outer(*[plain.by_coefficient(defaults.unit)] * 2)
        eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(at)) + information * units)
        change = population.standardise(plain.per_unit(np.eye(len(at))))
        self.covariance = change.T @ (eigenvectors / np.abs(eigenvalues) @ eigenvectors.T * units)
        self.covariance = self.covariance @ change
        self.centre, self.spread = self._defaults(defaults)

        self.searched = {j: self._searched(j) for j in pilot.candidates.pools}
        self.chosen = {j: self._chosen(j) for j in self.searched}
        mean = base.population.mean(coef)
        for j, (terms, values) in self.chosen.items():
            mean[:, j] -= values @ self.searched[j].columns(terms)
        self.coef = np.array([self.inside(*x) for x in enumerate(population.project(mean))])
        self.chols = self._chols()

    def name(self, wanted: str) -> str:
        """The name of one of the library's variables, which gives way to the user's."""
        return variable_name(wanted, self.model.params)

    def entries(self, quantities: Array) -> list[str]:
        """The labels of these quantities within one of the `vectors`."""
        return [self.population.labels[at].partition("[")[2][:-1] for at in quantities]

    def dimension(self, vector: str) -> str:
        """That of one of the `vectors`. A posterior's ``effect`` has likely candidates too."""
        name = DIMENSIONS[vector.rstrip("_")]
        return "stated_effect" if name == "effect" and self.searched else name

    def candidate_names(self, param: int) -> tuple[str, str, str]:
        """Those of a parameter's indicators, its slab values and its effects per unit."""
        own = self.population.names[param]
        return self.name(f"included_{own}"), self.name(f"slab_{own}"), self.name(f"beta_{own}")

    def level_effects(self, term: RandomTerm) -> str:
        """The name of the groups' effects."""
        return self.name(f"u_{identifier(term.name)}")

    def level_variable(self, term: RandomTerm) -> str:
        """The name of a level's free variable: its effects, or a kinship's components."""
        if term.grouping.kinship is None:
            return self.level_effects(term)
        return self.name(f"components_{identifier(term.name)}")

    @cached_property
    def vectors(self) -> dict[str, Array]:
        """The quantities that ``beta``, ``omega``, ``corr`` and the levels' variables hold."""
        found: dict[str, list[int]] = {}
        for at, each in enumerate(self.population.quantities):
            if each.kind != "typical":
                found.setdefault(self.name("level_" * bool(each.level) + each.kind), []).append(at)
        return {name: np.array(at) for name, at in found.items()}

    @cached_property
    def variables(self) -> dict[str, Array | int]:
        """The same for the free variables.

        A vector whose entries have different priors, or are held, is made of scalar variables.
        """
        population, found = self.population, dict[str, Array | int]()
        for at in population.where("typical").tolist():
            label = population.labels[at]
            found[self.name(f"mu_{label}_at_zero") if self.far[at] else label] = at
        for name, entries in self.vectors.items():
            if not (self.stated | ~population.estimated)[entries].any():
                found[name] = entries
                continue
            for at in entries[population.estimated[entries]].tolist():
                own = identifier(population.labels[at].replace("[", " ", 1)).rstrip("_")
                found[variable_name(own, {*found, *self.model.params})] = at
        return found

    @cached_property
    def far(self) -> Array:
        """The typical values that would round to the end of their range at zero covariates.

        Their variables are on the working scale.
        """
        population, count = self.population, self.population.n_typical
        rows = population.to_user[:count]
        value = np.abs(self.working(self.coef, self.chosen)[:count])
        variance = rows**2 @ self.spread[: rows.shape[1]] ** 2
        for at, j in enumerate(population.owner[:count]):
            if j in self.searched:
                pool, slab, _ = self.searched[j]
                variance[at] += slab * ((pool.centre / pool.spread) ** 2).max()
        params = list(population.params.values())
        reach = [_REACH[params[j].transform] for j in population.owner[:count]]
        # A default prior that is wide by itself is no reason.
        moved = np.sqrt((variance - self.spread[:count] ** 2).clip(min=0))
        return (value + 4 * moved > reach) & (moved > 0) & ~self.stated[:count]

    def working(self, coef: Array, chosen: Mapping[int, Chosen]) -> Array:
        """The typical working values at zero covariates, and the effects per unit."""
        values = self.population.to_user @ coef
        for j, at in self._typical.items():
            values[at] += self.searched[j].at_zero(chosen[j])
        return values

    def coefficients(self, working: Array, chosen: Mapping[int, Chosen]) -> Array:
        """The inverse of `working`."""
        return self.population.standardise(working - self.working(0 * working, chosen))

    def named(self, working: Array) -> dict[str, Array]:
        """The free `variables`, from the quantities as in `PopulationModel.working_values`."""
        values = working.copy()
        for at, param in self.transformed:
            values[at] = param.natural(working[at])
        return {name: values[at] for name, at in self._selections}

    @cached_property
    def _selections(self) -> list[tuple[str, Any]]:
        """`variables` as indices that give arrays, of no dimension for a scalar."""
        return [(name, (at, ...)) for name, at in self.variables.items()]

    def read(self, values: Mapping[str, Any], shape: tuple[int, ...] = ()) -> Array:
        """The inverse of `named`, for draws of this shape. Any of the `vectors` take precedence."""
        population = self.population
        working = np.zeros((*shape, population.size))
        working[..., population.where("omega", level="")] = population.held_omega[population.random]
        for name, at in (*self.variables.items(), *self.vectors.items()):
            if name in values:
                working[..., at] = values[name]
        for at, param in self.transformed:
            working[..., at] = param.working(working[..., at])
        return working

    def factors(self, working: Array) -> list[Array]:
        """Each random term's square Cholesky factor, from the quantities."""
        return [term.factor(own)[term.random] for term, own in self.population.parts(working)]

    def shift(self, variables: Sequence[Array]) -> Array:
        """What these values of the levels' variables add to the subjects' means."""
        total = np.zeros(self.population.offset.shape)
        for term, values in zip(self.population.levels, variables, strict=True):
            total[:, term.random] += term.grouping.effects(values)[term.grouping.groups.index]
        return total

    def inside(self, at: int, value: float) -> float:
        """A quantity's working value, moved to where its prior has some mass."""
        if not self.stated[at]:
            return np.clip(
                value, *self.centre[at] + np.array([-_FARTHEST, _FARTHEST]) * self.spread[at]
            )
        label = self.population.labels[at]
        low, high = self.priors[label].support
        if (param := self.population.params.get(label)) is not None:
            low, high = param.working(np.clip([low, high], *param.range))
        scale = np.sqrt(self.covariance[at, at]) if at < len(self.covariance) else value
        margin = 0.1 * min(high - low, scale)
        return np.clip(value, low + margin, high - margin)

    @cached_property
    def transformed(self) -> list[tuple[Array, Param]]:
        """The typical values whose variables are not on the working scale, by their transform."""
        found: dict[Param, list[int]] = {}
        for at in np.flatnonzero(~self.far).tolist():
            if (
                param := self.population.params[self.population.labels[at]]
            ).transform != "identity":
                found.setdefault(
                    Param(
                        None,
                        param.transform,
                        bounds=param.bounds and (param.bounds[0], param.bounds[1]),
                    ),
                    [],
                ).append(at)
        return [(np.array(at), param) for param, at in found.items()]

    def log_priors(self, working: Array, at_zero: Array) -> dict[str, Array]:
        """Each free variable's log prior density, for draws (..., quantity).

        A default prior's is that of the working value. `at_zero` (..., param) is the candidates'
        part of the typical values.
        """
        population, count = self.population, len(self.population.owner)
        values, typical = working.copy(), population.where("typical")
        values[..., typical] -= at_zero[..., population.owner[typical]]
        values[..., :count] = values[..., :count] @ np.linalg.inv(population.to_user).T
        found = -(((values - self.centre) / self.spread) ** 2 + np.log(2 * np.pi)) / 2
        found -= np.log(
            self.spread * np.append(np.diag(population.to_user), np.ones(population.size - count))
        )
        found[..., population.where("omega")] += np.log(2)
        natural = working.copy()
        for at, param in self.transformed:
            natural[..., at] = param.natural(working[..., at])
        for one in np.flatnonzero(self.stated):
            logp = self.priors[population.labels[one]].logp(natural[..., one].ravel())
            found[..., one] = logp.reshape(found.shape[:-1])
        for term, own in population.parts(working):
            if len(at := population.where("corr", level=term.name)):
                chol = term.factor(own)[..., term.random, :]
                squares = np.einsum("...jj->...j", chol) ** 2 / (chol**2).sum(axis=-1)
                total = (self.eta - 1) * np.log(squares).sum(axis=-1)
                found[..., at] = (total - lkj_constant(self.spread[at]))[..., None] / len(at)
        return {
            name: found[..., np.atleast_1d(at)].sum(axis=-1) for name, at in self.variables.items()
        }

    def mixed_model(self, near: GaussianApproximation, chols: Sequence[Array]) -> MixedModel:
        """The groups' effects given these subjects, under the levels' square factors."""
        population, rows = self.population, np.eye(len(self.population.names))
        factors = [
            rows[:, x.random] @ chol for x, chol in zip(population.levels, chols, strict=True)
        ]
        return MixedModel(near, population.nesting, factors)

    @cached_property
    def approximation(self) -> GaussianApproximation:
        """The pilot's, with no upward curvature where there are random effects."""
        near = self.base.point.approximation
        near = GaussianApproximation(
            near.mean, near.omega, np.nan_to_num(near.gradient), np.nan_to_num(near.weight)
        )
        return near.concave(self.population.varying) if self.population.levels else near

    @cached_property
    def _typical(self) -> dict[int, int]:
        """The place of each searched parameter's typical value."""
        owners = self.population.owner[: self.population.n_typical].tolist()
        return {j: at for at, j in enumerate(owners) if j in self.searched}

    def _defaults(self, defaults: Defaults) -> tuple[Array, Array]:
        population = self.population
        centre, spread = np.zeros((2, population.size))
        for at, (_, kind, (j, *other), level) in enumerate(population.quantities):
            term = next(each for each in population.random_terms if each.name == level)
            if kind == "typical":
                centre[at], spread[at] = defaults.centre[j], defaults.spread[j]
            elif kind == "corr":
                block = next(each for each in term.blocks if j in each)
                spread[at] = self.eta + (len(block) - 2 - block.index(other[0])) / 2
            else:
                spread[at] = defaults.unit[j] / term.scale**0.5
        return centre, spread

    def _searched(self, j: int) -> Searched:
        candidates, (name, param) = self.pilot.candidates, list(self.model.params.items())[j]
        given = for_param(self.model.checked_priors.slab, name)
        slab = float(self.pilot.slab[j] if given is None else variances("slab", given)[0])
        pool = candidates.pools[j]
        # The user's prior is on the typical value at zero candidates, not at their means.
        pool = pool.uncentred() if name in self.priors and param.estimate else pool
        return Searched(pool, slab, candidates.inclusion()[j])

    def _chosen(self, j: int) -> Chosen:
        pool, name, fitted = self.searched[j].pool, self.population.names[j], self.pilot.effects()
        terms = sorted(int(term) for param, term in self.pilot.support if param == j)
        at = pool.design.columns(terms)
        effects = [fitted[f"beta[{name}, {label}]"] for label in pool.design.labels[at]]
        return Chosen(terms, pool.spread[at] * effects)

    def _chols(self) -> list[Array]:
        """Square factors, with no variance so small that the data could not feel it grow."""
        base, found = self.base, []
        fitted = zip(base.population.random_terms, base.population.factors(base.theta), strict=True)
        omegas = {term.name: chol @ chol.T for term, chol in fitted}
        near, scales = base.point.approximation, base.marginal.scales
        for term in self.population.random_terms:
            omega = (
                near.within_reach(term, omegas[term.name], scales) if term.blocks else omegas[""]
            )
            chol = term.unpack(term.pack(omega))[term.random]
            sds = zip(
                self.population.where("omega", level=term.name),
                np.linalg.norm(chol, axis=1),
                strict=True,
            )
            found.append(chol * np.array([self.inside(at, sd) / sd for at, sd in sds])[:, None])
        return found


def lkj_constant(shapes: Array) -> float:
    """The log of the integral of ``det(R) ** (eta - 1)``, from the partial correlations' shapes."""
    return float(((2 * shapes - 1) * np.log(2) + betaln(shapes, shapes)).sum())
