"""The posterior density, in coordinates that are nearly independent and standard normal.

Given the variances and the parameters that all subjects share, the `Sites` make a linear mixed
model, in which the coefficients, the groups' effects and the subjects' effects are jointly normal.
The sampler works with their standardised distances from that normal distribution. So when a
variance or a coefficient moves, all that lies below it follows as far as its data allow.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple, Self

import numpy as np

from pmnlme.bayes.sampler import kernels
from pmnlme.bayes.sampler.sites import Sites, normal_priors
from pmnlme.bayes.sampler.stated import StatedPriors
from pmnlme.bayes.specification import Chosen, Specification
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.mixed_model import MixedModel
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array


class Layout(NamedTuple):
    """One random term, for the kernels.

    Its omegas may be `held`, and its correlations are at (`rows`, `columns`). `spread` is as in
    `Specification`, but infinite for an omega with the user's prior. `free` marks the blocks that
    an inverse Wishart law can propose, and `shapes` are the Beta shapes of that law's prior.
    `noise` is about the error with which the data measure one effect.
    """

    held: Array
    spread: Array
    rows: Array
    columns: Array
    free: Array
    shapes: Array
    noise: Array

    @classmethod
    def of(cls, spec: Specification, term: RandomTerm, at: Array, count: int) -> Self:
        """`at` are the term's quantities, and `count` is its number of independent effects."""
        held, same = term.held[term.random], term.pattern[np.ix_(term.random, term.random)]
        rows, columns = map(np.ascontiguousarray, np.nonzero(np.tril(same, -1)))
        sizes = same.sum(axis=1)
        free = np.ascontiguousarray(same & ~(same @ (held > 0)) & (sizes <= count))
        shapes = spec.spread[at[len(held) :]] - spec.eta - (sizes[rows] - 1) / 2
        near, subjects = spec.approximation, len(spec.population.design)
        variance = 1 / near.informed - np.diag(near.omega) * (not term.name)
        variance = np.fmax(variance, 1e-4 / near.informed)
        noise = np.sqrt(variance[term.random] * count / subjects / term.scale)
        spread = np.where(spec.stated[at], np.inf, spec.spread[at])
        return cls(
            held,
            spread,
            rows,
            columns,
            free,
            shapes,
            np.minimum(noise, spec.spread[at[: len(held)]]),
        )


class Regressors(NamedTuple):
    """The `columns` (coefficient, subject) under a support, and the parameter that owns each.

    The shared coefficients come first, then the other always-in ones, then the candidates, which
    have their `places` by parameter. `mean` and `precision` are those of the normal priors, and
    `prior` and `pulled` are the regression's terms for the stand-ins of all the priors.
    """

    terms: Mapping[int, list[int]]
    places: Mapping[int, slice]
    columns: Array
    owner: Array
    mean: Array
    precision: Array
    prior: Array
    pulled: Array
    log_prior: float


class Values(NamedTuple):
    """A point of the model. `effects` are z and then the levels' components, in prior sds."""

    variances: Array
    coef: Array
    regressors: Regressors
    effects: Sequence[Array]

    def chosen(self) -> dict[int, Chosen]:
        """The candidates that are in."""
        terms, places = self.regressors[:2]
        return {j: Chosen(terms[j], self.coef[places[j]]) for j in terms}


class Frame(NamedTuple):
    """What the variances and the shared coefficients determine; see `kernels.condition`."""

    chols: Sequence[Array]
    quantities: Sequence[Array]
    log_prior: float
    known: Array
    root: Array
    pull: Array
    centre: Array
    gradient: Array
    weight: Array
    log_volume: float
    mixed: MixedModel | None


class Regression(NamedTuple):
    """As from `kernels.regress`, with the `response` of the groups' effects to the coefficients."""

    upper: Array
    centre: Array
    log_volume: float
    response: Array | None


@dataclass(slots=True)
class State:
    """A chain's place.

    `x` holds the variances, the shared coefficients and the standardised other ones. `white` and
    `e` are the standardised effects of the groups and of the subjects. `log_density` is that of the
    `values`, and `log_volume` turns it into that of these coordinates.
    """

    x: Array
    white: Array
    e: Array
    frame: Frame
    regression: Regression
    values: Values
    mean: Array
    centre: Array
    phi: Array
    loglik: Array
    log_density: float

    @property
    def log_volume(self) -> float:
        """The log Jacobian."""
        return self.frame.log_volume + self.regression.log_volume


class Target:
    """Turns coordinates into a `State`, and `Values` into coordinates."""

    def __init__(self, spec: Specification) -> None:
        self.spec, self.population, self.density = spec, spec.population, spec.model.density()
        population = spec.population
        # A parameter that is one number for all subjects is seldom normal enough for a regression.
        linear = {*population.varying, *spec.searched, *population.owner[population.where("beta")]}
        linear -= set(np.flatnonzero(spec.model.graphs.residual))
        shared = ~np.isin(population.owner, list(linear))
        self.order, self.n_shared = np.argsort(~shared, kind="stable"), int(shared.sum())
        self.sites = Sites.fit(spec, np.array(sorted(linear), dtype=int))
        self.normal_priors, self._plain_sites = normal_priors(spec), tuple(self.sites)
        self.no_shift = np.zeros(population.offset.shape)

        self.counts = [len(population.design), *(x.grouping.rank for x in population.levels)]
        variances = np.flatnonzero(population.estimated)[len(population.owner) :]
        parts = zip(population.parts(np.arange(population.size)), self.counts, strict=True)
        layouts = [Layout.of(spec, term, at, count) for (term, at), count in parts]
        noise = [np.append(x.noise[x.held == 0], np.zeros(len(x.rows))) for x in layouts]
        ends, self.n_variances = np.cumsum([0, *map(len, noise)]).tolist(), len(variances)
        # Each term's place in x, and its layout as the plain tuple that Numba is quickest to read.
        self.terms = [
            (slice(*own), tuple(x)) for own, x in zip(pairwise(ends), layouts, strict=True)
        ]
        # Those of the diagonal of each term's Bartlett factor.
        self.freedom = [
            (count - np.triu(x.free, 1).sum(axis=1)).astype(float).tolist()
            for count, x in zip(self.counts, layouts, strict=True)
        ]
        self.omegas = np.flatnonzero(np.concatenate(noise))  # their places in x
        self.stated = (
            StatedPriors(spec, variances, np.concatenate(noise), self.order)
            if spec.stated.any()
            else None
        )

    def regressors(self, terms: Mapping[int, list[int]]) -> Regressors:
        """For the candidates that are in."""
        spec, order, places, log_prior = self.spec, self.order, {}, 0.0
        mean, sd = (each[order] for each in self.normal_priors)
        parts = [(self.population.design.T[order], self.population.owner[order], mean, sd)]
        for j, searched in spec.searched.items():
            columns, start = searched.columns(terms[j]), sum(len(each[1]) for each in parts)
            ones, places[j] = np.ones(len(columns)), slice(start, start + len(columns))
            parts.append((columns, np.full(len(ones), j), 0 * ones, searched.slab**0.5 * ones))
            log_prior += searched.log_prior(terms[j])
        columns, owner, mean, sd = (np.concatenate(each) for each in zip(*parts, strict=True))
        precision, rest = sd**-2, slice(self.n_shared, None)
        stand_ins = np.diag(precision[rest]), (precision * mean)[rest]
        precision[: len(order)] *= ~spec.stated[order]
        columns = np.ascontiguousarray(columns)
        return Regressors(terms, places, columns, owner, mean, precision, *stand_ins, log_prior)

    def factors(self, variances: Array) -> tuple[Sequence[Array], Sequence[Array], float]:
        """Each random term's square factor and its quantities, and their default log prior."""
        found = [kernels.factor(variances[own], layout) for own, layout in self.terms]
        chols, quantities, log_priors = zip(*found, strict=True)
        return chols, quantities, sum(log_priors)

    def variances(self, chols: Sequence[Array]) -> Array:
        """The inverse of `factors`."""
        return np.concatenate(
            [kernels.unfactor(x, own[1]) for x, own in zip(chols, self.terms, strict=True)]
        )

    def log_prior(self, variances: Array, coef: Array, regressors: Regressors) -> float:
        """That of the variances and the coefficients."""
        total = kernels.normal_prior(coef, regressors.mean, regressors.precision)
        for own, layout in self.terms:
            total += kernels.factor(variances[own], layout)[2]
        return total + self.stated(variances, coef) if self.stated else total

    def frame(self, variances: Array, shared: Array, regressors: Regressors) -> Frame:
        """Condition the subjects' and the groups' effects on these."""
        chols, quantities, log_prior = self.factors(variances)
        *own, log_volume = kernels.condition(
            shared, regressors.columns, regressors.owner, chols[0], self._plain_sites
        )
        mixed = None
        if len(chols) > 1:
            near = GaussianApproximation(own[0], np.zeros(()), own[4], own[5])
            mixed = self.spec.mixed_model(near, chols[1:])
            log_volume += mixed.log_volume
        return Frame._make((chols, quantities, log_prior, *own, log_volume, mixed))

    def regression(self, frame: Frame, regressors: Regressors) -> Regression:
        """Condition the coefficients, with all the random effects integrated out."""
        gradient, prior, response = frame.gradient, regressors.prior, None
        if (mixed := frame.mixed) is not None:
            owned = np.arange(gradient.shape[1])[:, None] == regressors.owner[self.n_shared :]
            moves = owned * regressors.columns[self.n_shared :].T[:, None]
            response, gradient = mixed.response(moves), mixed.gradient
            shifts = mixed.loading @ response[mixed.cells.index]
            prior = prior + np.tensordot(frame.weight @ moves, shifts, ((0, 1), (0, 1)))
        found = kernels.regress(
            regressors.columns, regressors.owner, gradient, frame.weight, prior, regressors.pulled
        )
        return Regression._make((*found, response))

    def at(self, x: Array, white: Array, e: Array, regressors: Regressors) -> State:
        """The state at these coordinates."""
        end = self.n_variances + self.n_shared
        frame = self.frame(x[: self.n_variances], x[self.n_variances : end], regressors)
        return self.within(frame, self.regression(frame, regressors), x, white, e, regressors)

    def within(
        self,
        frame: Frame,
        regression: Regression,
        x: Array,
        white: Array,
        e: Array,
        regressors: Regressors,
        loglik: Array | None = None,
    ) -> State:
        """As `at`, with what is known already."""
        variances, shift, levels = x[: self.n_variances], self.no_shift, list[Array]()
        coef, log_density = kernels.coefficients(
            x[self.n_variances :], *regression[:2], regressors.mean, regressors.precision
        )
        log_density += frame.log_prior + regressors.log_prior
        if self.stated is not None:
            log_density += self.stated(variances, coef)
        if (mixed := frame.mixed) is not None:
            cells = self._expected(frame, regression, coef) + mixed.colour(white[:, None])[..., 0]
            shift, levels = cells[mixed.cells.index] @ mixed.loading.T, mixed.components(cells)
            log_density -= sum(np.vdot(each, each) for each in levels) / 2
        mean, centre = self._means(frame, coef, regressors, shift)
        z, phi, squares = kernels.place(
            e, centre, frame.root, mean, frame.chols[0], self.sites.random
        )
        if loglik is None:
            loglik = self.density(phi) if log_density > -np.inf else np.zeros((len(mean), 1))
        log_density += loglik.sum() - squares / 2
        values = Values(variances, coef, regressors, [z, *levels])
        return State(x, white, e, frame, regression, values, mean, centre, phi, loglik, log_density)

    def locate(
        self, values: Values, loglik: Array | None = None, frame: Frame | None = None
    ) -> State:
        """The state at these values."""
        variances, coef, regressors, (z, *levels) = values
        frame = frame or self.frame(variances, coef[: self.n_shared], regressors)
        regression, shift, white = self.regression(frame, regressors), self.no_shift, np.zeros(0)
        if (mixed := frame.mixed) is not None:
            assert self.population.nesting is not None
            cells = self.population.nesting.by_cell(levels)
            shift = cells[mixed.cells.index] @ mixed.loading.T
            white = mixed.whiten((cells - self._expected(frame, regression, coef))[..., None])[:, 0]
        centre = self._means(frame, coef, regressors, shift)[1]
        e = kernels.standardise(np.ascontiguousarray(z), centre, frame.root)
        x = self.position(variances, coef, regression)
        return self.within(frame, regression, x, white, e, regressors, loglik)

    def position(self, variances: Array, coef: Array, regression: Regression) -> Array:
        """x, for these values."""
        standard = coef[self.n_shared :] @ regression.upper - regression.centre
        return np.concatenate([variances, coef[: self.n_shared], standard])

    def _expected(self, frame: Frame, regression: Regression, coef: Array) -> Array:
        """The groups' conditional means."""
        assert frame.mixed is not None
        return frame.mixed.effects + regression.response @ coef[self.n_shared :]

    def _means(self, frame: Frame, coef: Array, regressors: Regressors, shift: Array) -> Any:
        columns, owner = regressors.columns, regressors.owner
        return kernels.means(
            coef, self.n_shared, columns, owner, frame.known, shift, frame.pull, frame.centre
        )
