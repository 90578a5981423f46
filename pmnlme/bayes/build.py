"""Write a `Model` as a PyMC model."""

from dataclasses import replace
from itertools import count as count_from
from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pmnlme.bayes.collapsed import SpikeSlabRegression
from pmnlme.bayes.default_priors import Defaults
from pmnlme.bayes.names import variable_name
from pmnlme.bayes.observed import observe
from pmnlme.bayes.pilot_fit import PilotFit
from pmnlme.bayes.random_effects import RandomEffects
from pmnlme.bayes.redraws import guard_redraws
from pmnlme.bayes.step import Coefficient, SearchedParam
from pmnlme.population.inclusion import for_param, variances
from pmnlme.population.population_model import population_mean
from pmnlme.runtime.messages import listing
from pmnlme.runtime.pytensor_internals import independent_copy

_DIMENSIONS = {"subject", "obs", "param", "effect", "pair", "every_param", "chain", "draw"}
_LEVEL_DIMENSIONS = {"level_param", "level_pair", "component"}


class Builder:
    """Builds `pymc`, and keeps what sampling needs to start it and to read its draws.

    A `reusable` model keeps every number that comes from the data out of its graph, so that
    other data reuse its compiled code.
    """

    def __init__(self, pilot: PilotFit, reusable: bool = False) -> None:
        self._reusable, self._numbers = reusable, count_from()
        self.pilot, self.candidates, model = pilot, pilot.candidates, pilot.candidates.model
        self.model, self.population = model, model.population()
        # nutpie compiles afresh each time, and is quicker at it with constants.
        self._reusable &= bool(self.candidates.pools)
        self._inclusion = self.candidates.inclusion()
        self._priors = model.checked_priors.given
        if clash := set(model.params) & (
            _DIMENSIONS | _LEVEL_DIMENSIONS if model.levels else _DIMENSIONS
        ):
            raise ValueError(f"PyMC needs {listing(clash)} as a dimension. Rename that parameter.")
        self.base = base = self.pilot.maximum
        population = self.population
        # The priors are scaled by all the spread between subjects, the candidates' part included.
        spread = pilot.empty.population.total_omega(pilot.empty.point.theta)
        near = replace(base.point.approximation, omega=spread)
        at = [base.population.coef_labels.index(label) for label in population.coef_labels]
        # The standardised coefficients of `population`, and roughly their covariance.
        self.coef = base.population.unpack(base.theta)[0][at]
        information, width = -base.point.hessian[np.ix_(at, at)], base.marginal.scales.width
        self.defaults = Defaults.around(
            population, model.starts[-1], self.coef, information, near, width
        )
        units = np.outer(*[population.by_coefficient(self.defaults.unit)] * 2)
        eigenvalues, eigenvectors = np.linalg.eigh(np.eye(len(at)) + information * units)
        self.covariance = eigenvectors / np.abs(eigenvalues) @ eigenvectors.T * units
        # The coordinates that are sampled are standardised, unless a prior speaks of the raw ones.
        self._stated = np.array([x in self._priors for x in population.coef_labels], dtype=bool)
        self.sampled = population.unstandardised(self._stated)
        self.searches: dict[int, SearchedParam] = {}
        self.random = RandomEffects(model, base, self.defaults.unit, self._number)
        coords = {
            "subject": model.data.subjects,
            "obs": np.arange(model.data.n_obs),
            "effect": [f"{name}, {label}" for name, label in population.effects],
        }
        with pm.Model(coords={k: v for k, v in coords.items() if len(v)}, model=None) as self.pymc:
            mean = self._means()
            phi = self._random_effects(mean)
            observe(model, [phi.get(j, each) for j, each in enumerate(mean)])
        # Draws are stored in this order; see `subjects_first` for why it matters.
        self.pymc.free_RVs.sort(key=lambda each: each.name != self.name("phi"))
        guard_redraws(self.pymc)

    def name(self, wanted: str) -> str:
        """The name of one of the library's variables, which gives way to the user's."""
        return variable_name(wanted, self.model.params)

    def _number(self, value: Any) -> Any:
        """A number or array that depends on the data."""
        value = np.asarray(value, dtype=float)
        if not self._reusable:
            return pt.constant(value)
        return pytensor.shared(value, f"number {next(self._numbers)}", shape=value.shape)

    def _given(self, name: str, label: str) -> Any:
        """Register a copy of the user's prior."""
        return self.pymc.register_rv(independent_copy(self._priors[label].distribution), name)

    def _means(self) -> list[Any]:
        """Each parameter's expected working value: one number, or one for each subject."""
        population, (self.coefficients, values) = self.sampled, self._coefficients()
        user, covariates = values, None
        if len(effects := population.where("beta")):
            user = population.per_unit(pt.stack(values), self._number)
            pm.Deterministic(self.name("beta"), user[effects], dims="effect")
            covariates = pm.Data(
                self.name("covariates"), population.design[:, effects], dims=("subject", "effect")
            )
        means = population.symbolic_mean(values, covariates, self._number)
        for j, (name, param) in enumerate(population.params.items()):
            centred, at_zero = param.estimate and name not in self._priors, 0.0
            if j in self.candidates.pools:
                beta, columns, at_zero = self._candidates(j, centred)
                population_mean(means, [(j, beta, columns)])
            if centred:
                working = user[population.where("typical", on=[j])[0]] + at_zero
                if (
                    means[j].ndim or population.offset[:, j].any()
                ) and param.transform != "identity":
                    # Far from the data, the natural value can round to the end of its range.
                    working = pm.Deterministic(self.name(f"mu_{name}_at_zero"), working)
                pm.Deterministic(name, param.symbolic(working))
        return means

    def _coefficients(self) -> tuple[list[Coefficient], list[Any]]:
        population, defaults, stated = self.population, self.defaults, self._stated
        effects = population.where("beta")
        if len(default := effects[~stated[effects]]):
            unit = population.by_coefficient(defaults.unit)[default]
            scaled = pm.Normal(self.name("beta_scaled"), 0, self._number(unit))
        places, values = [], []
        for at in population.where("typical", "beta"):
            label, kind, (j,), _ = population.quantities[at]
            if kind == "typical" and stated[at]:
                places.append(Coefficient(label, natural=population.params[label]))
                values.append(population.params[label].symbolic_working(self._given(label, label)))
            elif kind == "typical":
                places.append(Coefficient(self.name(f"mu_{label}")))
                prior = map(self._number, (defaults.centre[j], defaults.spread[j]))
                values.append(pm.Normal(places[-1].variable, *prior))
            elif stated[at]:
                places.append(Coefficient(self.name(f"beta_{np.searchsorted(effects, at)}")))
                values.append(self._given(places[-1].variable, label))
            else:
                places.append(Coefficient(scaled.name, (int(np.searchsorted(default, at)),)))
                values.append(scaled[places[-1].index])
        return places, values

    def _candidates(self, j: int, centred: bool) -> tuple[Any, Any, Any]:
        """The effects and columns of the candidates that are in, and their sum at zero."""
        population, pool, inclusion = self.population, self.candidates.pools[j], self._inclusion[j]
        param = population.names[j]
        names = {key: self.name(f"{key}_{param}") for key in ("included", "slab", "candidates")}
        names |= {key: self.name(key) for key in ("expected", "chol", "phi")}
        given = for_param(self.model.checked_priors.slab, param)
        slab = float(self.pilot.slab[j] if given is None else variances("slab", given)[0])
        if not centred:
            pool = pool.uncentred()
        terms, columns = f"candidate_{param}", f"column_{param}"
        self.pymc.add_coords({terms: pool.design.terms, columns: pool.design.labels})

        included = pm.CustomDist(
            names["included"],
            logp=lambda value: (
                pt.where(
                    ((value < 0) | (value > 1)).any(), -np.inf, inclusion.logp(value, pt.gammaln)
                )
                / len(pool)
                + pt.zeros(value.shape)
            ),
            random=lambda rng=None, size=None: inclusion.random(rng, size),
            support_point=lambda rv, size: pt.zeros(size, dtype="int64"),
            dtype="int64",
            dims=terms,
            class_name="BetaBernoulli",
        )
        effects = pm.CustomDist(
            names["slab"],
            self._number(np.sqrt(slab)),
            logp=lambda value, sd: -0.5 * (value / sd) ** 2 - pt.log(sd * np.sqrt(2 * np.pi)),
            random=lambda sd, rng=None, size=None: rng.normal(0, sd, size),
            dims=columns,
            class_name="Slab",
        )
        is_in = included if len(pool) == len(pool.matrix) else included[pool.design.term_of]
        pm.Deterministic(
            self.name(f"beta_{param}"), is_in * effects / self._number(pool.spread), dims=columns
        )
        unit = "subject" if pool.design.groups is None else f"unit_{param}"
        matrix = pm.Data(names["candidates"], pool.matrix.astype(float), dims=(columns, unit))

        moving = population.where("typical", "beta", on=[j])
        typical = np.isin(moving, population.where("typical"))
        moving, typical = (each[typical | ~self._stated[moving]] for each in (moving, typical))
        prior = (
            self.defaults.centre[j] * typical,
            np.where(typical, self.defaults.spread[j], self.defaults.unit[j]),
        )
        regression = SpikeSlabRegression(
            pool, slab, inclusion, self.sampled.design[:, moving].T, *prior
        )
        places = [self.coefficients[at] for at in moving]
        self.searches[j] = SearchedParam(
            j,
            names,
            regression,
            places,
            self.base.point.approximation,
            population.random,
            self.random.conditioned,
            population.nesting,
            {self.random.level_variables(each): each for each in self.random.levels},
            {
                term.name: x
                for term, x in zip(
                    population.levels,
                    self.base.population.factors(self.base.point.theta)[1:],
                    strict=True,
                )
            },
        )
        included.owner.op.search = effects.owner.op.search = self.searches[j]
        at = pt.nonzero(is_in)[0]
        return (
            effects[at],
            matrix[at][:, pool.index],
            -effects[at] @ self._number(pool.centre / pool.spread)[at],
        )

    def _random_effects(self, means: list[Any]) -> dict[int, Any]:
        """The working values of the parameters that have a random effect at any level."""
        population = self.population
        columns = [mean + np.zeros(len(population.design)) for mean in means]
        if self.searches:
            self.pymc.add_coord("every_param", population.names)
            expected = pm.Deterministic(
                self.name("expected"), pt.stack(columns, axis=1), dims=("subject", "every_param")
            )
            columns = [expected[:, j] for j in range(len(columns))]
        return self.random.register(columns, exposed=bool(self.searches))
