"""Write a `Specification` as a PyMC model, in the form that a textbook would give it."""

from importlib import import_module
from itertools import pairwise
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmnlme.bayes.graph.distributions import (
    NORMAL,
    Correlations,
    Standardised,
    spike_and_slab,
    typical_value,
)
from pmnlme.bayes.graph.inputs import Inputs
from pmnlme.bayes.graph.observed import observe
from pmnlme.bayes.graph.random_effects import add_random_effects
from pmnlme.bayes.graph.redraws import guard_redraws
from pmnlme.bayes.names import MODEL_ID, level_names
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.pytensor_internals import independent_copy

_DIMENSIONS = {"subject", "obs", "param", "effect", "stated_effect", "pair", "chain", "draw"}
_LEVEL_DIMENSIONS = {"level_param", "level_pair", "variance_of"}
_DENSE = 250_000  # the most values of candidates that are all multiplied, whether in or not


def build(spec: Specification, transformed: bool, model_id: float | None = None) -> pm.Model:
    """The model, with the transforms that NUTS needs if it is `transformed`.

    The `model_id` goes into the ``constant_data`` of any draws, which finds their model again.
    """
    model = spec.model
    reserved = _DIMENSIONS | _LEVEL_DIMENSIONS if model.levels else _DIMENSIONS
    if clash := set(model.params) & reserved:
        raise ValueError(f"PyMC needs {listing(clash)} as a dimension. Rename that parameter.")
    coords: dict[str, Any] = {"subject": model.data.subjects, "obs": np.arange(model.data.n_obs)}
    for name, at in spec.vectors.items():
        coords[spec.dimension(name)] = spec.entries(at)
    import_module("pmnlme.bayes.sampler.spike_slab_step")  # which offers itself to pm.sample
    with pm.Model(coords=coords, model=None) as generated:
        builder = _Builder(spec, transformed, {*reserved, *coords})
        working = add_random_effects(spec, builder.means(), builder.factors(), transformed)
        mark = None if model_id is None else pm.Data(spec.name(MODEL_ID), model_id)
        observe(model, builder.inputs.rows(), working, mark)
    # Draws are stored in this order; see `subjects_first` for why it matters.
    generated.free_RVs.sort(key=lambda each: each.name != spec.name("phi"))
    guard_redraws(generated)
    return generated


class _Builder:
    """Registers the population's parameters."""

    def __init__(self, spec: Specification, transformed: bool, taken: set[str]) -> None:
        self.spec, self.population, self.pymc = spec, spec.population, pm.modelcontext(None)
        self._transformed = transformed
        self._plain: dict[str, Any] = {} if transformed else {"default_transform": None}
        self._error = np.sqrt(np.diag(spec.covariance))
        self._scalars = {at: name for name, at in spec.variables.items() if isinstance(at, int)}
        taken |= {*spec.model.params, *spec.variables, *spec.vectors}
        taken |= set(map(spec.name, ("mu", "phi", "y", MODEL_ID)))
        for j in spec.searched:
            taken |= {*spec.candidate_names(j), f"candidates_{self.population.names[j]}"}
        for term in self.population.levels:
            taken |= {*level_names(term.name), spec.level_variable(term), spec.level_effects(term)}
        self.inputs = Inputs(spec.model, taken)

    def means(self) -> list[Any]:
        """Each parameter's expected working value: one number, or one for each subject."""
        spec, population, found = self.spec, self.population, []
        name, effects = spec.name("beta"), population.where("beta")
        beta = self._vector(name, self._effect) if len(effects) else None
        for j, (label, param) in enumerate(population.params.items()):
            own = population.where("beta", on=[j])
            coef = beta[own - effects[0]] if beta is not None and len(own) else None
            terms, centring = self._covariates(label, coef), []
            if j in spec.searched:
                product, at_zero = self._candidates(j)
                terms, centring = [*terms, product], [at_zero]
            if param.estimate:
                (at,) = population.where("typical", on=[j])
                if coef is not None:
                    to_user = population.to_user
                    centring.append(coef @ (to_user[at, own] / to_user[own, own]))
                typical = self._typical(int(at), centring)
            else:
                typical = pt.constant(param.working(np.float64(param.start)))
            found.append(sum(terms, typical))
        return found

    def factors(self) -> list[Any]:
        """Each random term's Cholesky factor. The levels share one ``omega`` and one ``corr``."""
        spec, found = self.spec, []
        for prefix, terms in (("", [self.population.subject]), ("level_", self.population.levels)):
            if spec.name(f"{prefix}omega") not in spec.vectors:
                found += [None] * len(terms)
                continue
            omega = self._vector(spec.name(f"{prefix}omega"), self._omega)
            ends = np.cumsum([0, *(len(term.random) for term in terms)])
            chol = pt.diag(omega)
            if (name := spec.name(f"{prefix}corr")) in spec.vectors:
                pairs = [
                    x + np.searchsorted(t.random, t.pairs)
                    for x, t in zip(ends, terms, strict=False)
                ]
                rows, columns = np.hstack(pairs)
                prior = Correlations(
                    ends[-1], rows, columns, spec.spread[spec.vectors[name]], spec.eta
                )
                corr = prior.register(name, f"{prefix}pair", self._transformed)
                chol = omega[:, None] * prior.factor(corr)
            found += [chol[a:b, a:b] for a, b in pairwise(ends)]
        return found

    def _vector(self, name: str, default: Any) -> Any:
        """One of the `vectors`, whose `default` priors take a name, the quantities and dims."""
        spec, at, dims = self.spec, self.spec.vectors[name], self.spec.dimension(name)
        if name in spec.variables:
            return default(name, at, dims)

        def entry(at: int) -> Any:
            if at not in self._scalars:
                return self.population.held_omega[self.population.quantities[at].params[0]]
            return self._given(at) if spec.stated[at] else default(self._scalars[at], at, None)

        return pm.Deterministic(name, pt.stack(list(map(entry, at.tolist()))), dims=dims)

    def _given(self, at: int) -> Any:
        """Register a copy of the user's prior."""
        prior = self.spec.priors[self.population.labels[at]].distribution
        return self.pymc.register_rv(independent_copy(prior), self._scalars[at], **self._plain)

    def _omega(self, name: str, at: Array | int, dims: str | None) -> Any:
        return pm.HalfNormal(name, self.spec.spread[at], dims=dims, **self._plain)

    def _effect(self, name: str, at: Array | int, dims: str | None) -> Any:
        spec, unit = self.spec, np.diag(self.population.to_user)[at]
        transform = Standardised(NORMAL, spec.coef[at] * unit, self._error[at] * unit)
        own = {"default_transform": transform} | self._plain
        return pm.Normal(name, 0.0, spec.spread[at] * unit, dims=dims, **own)

    def _typical(self, at: int, centring: list[Any]) -> Any:
        """The working value at zero covariates, whose default prior is on the average subject."""
        spec, param = self.spec, self.population.params[self.population.labels[at]]
        if spec.stated[at]:
            return param.symbolic_working(self._given(at))
        param = NORMAL if spec.far[at] else param
        transform = Standardised(param, 0.0, self._error[at]) if self._transformed else None
        mean = sum(centring, spec.centre[at])
        value = typical_value(self._scalars[at], param, mean, spec.spread[at], transform)
        return param.symbolic_working(value)

    def _covariates(self, name: str, coef: Any) -> list[Any]:
        """Each always-in column's part of the mean. Their estimated effects are `coef`."""
        model, found, used = self.spec.model, [], 0
        if (design := model.designs.get(name)) is None:
            return []
        for number in range(len(design.terms)):
            effects = []
            for label in design.labels[design.columns([number])]:
                held = label in model.held[name]
                effects.append(np.float64(model.held[name][label]) if held else coef[used])
                used += not held
            values = self.inputs.term(design, number)
            found += [effect * values[:, at] for at, effect in enumerate(effects)]
        return found

    def _candidates(self, j: int) -> tuple[Any, Any]:
        """The candidates' part of the mean, and minus its average over the subjects."""
        spec, name = self.spec, self.population.names[j]
        pool, (*names, product) = spec.searched[j].pool, spec.candidate_names(j)
        design, dims = pool.design, (f"candidate_{name}", f"column_{name}")
        self.pymc.add_coords(dict(zip(dims, (design.terms, design.labels), strict=True)))
        included, slab = spike_and_slab(
            (names[0], names[1]), dims, spec.searched[j], spec.chosen[j]
        )
        # The mark is on the operations, so that it survives pm.do.
        included.owner.op.search = slab.owner.op.search = spec, j
        is_in = included if len(pool) == len(pool.matrix) else included[design.term_of]
        beta = pm.Deterministic(product, is_in * slab / pool.spread, dims=dims[1])
        unit = "subject" if design.groups is None else f"unit_{name}"
        matrix = self.inputs.candidates(spec.name(f"candidates_{name}"), design, (unit, dims[1]))
        at = slice(None) if design.values.size <= _DENSE else pt.nonzero(beta)[0]
        return (matrix[:, at] @ beta[at])[pool.index], -beta @ pool.centre
