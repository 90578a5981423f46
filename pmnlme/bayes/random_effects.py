"""The random effects of a PyMC model: each level's from the top down, and then the subjects'."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmnlme.bayes.correlation import correlation_factor
from pmnlme.bayes.levels import LevelSites
from pmnlme.bayes.names import identifier, level_names, variable_name
from pmnlme.bayes.subjects import Conditioned, subject_values
from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.model import Model
from pmnlme.population.priors import LKJ
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.pytensor_internals import independent_copy


class RandomEffects:
    """Registers them, with coordinates and `starts` from the fit `base`.

    Omega has the prior HalfNormal(`unit`) by default, and `number` wraps what depends on the data.
    """

    def __init__(
        self, model: Model, base: Maximum, unit: Array, number: Callable[[Any], Any]
    ) -> None:
        self._model, self._base, self._unit, self._number = model, base, unit, number
        self._population = population = model.population()
        self._eta = model.checked_priors.lkj or LKJ
        self.starts: dict[str, tuple[list[str], Array]] = {}  # each variable's omegas and values
        near, own = base.point.approximation, np.diag(population.pattern)
        if population.levels:
            near = near.moved(near.mean + base.mixed_model().shift, near.omega)
        variance = np.where(own, base.felt(np.diag(near.omega)), base.between_variance)
        sites = Conditioned.from_fit(near, variance, population.flattened().subject)
        self.levels, at = LevelSites.top_down(base, sites), own[population.varying]
        pattern = population.pattern[np.ix_(own, own)]
        self.conditioned = Conditioned(sites.estimate[:, at], sites.precision[:, at], pattern)

    def name(self, wanted: str) -> str:
        """The name of a variable."""
        return variable_name(wanted, self._model.params)

    def level_variables(self, level: LevelSites) -> tuple[str, str]:
        """The names of a level's sampled effects, and of its Cholesky factor."""
        kind, name = "u" if level.root is None else "components", identifier(level.term.name)
        return self.name(f"{kind}_{name}"), self.name(f"chol_{name}")

    def register(self, columns: list[Any], exposed: bool) -> dict[int, Any]:
        """The working values of the parameters that vary, given each one's population mean.

        The Cholesky factors are named variables if they are to be `exposed` to a step method.
        """
        population, columns = self._population, list(columns)
        chols = self._factors(population.levels, "level_", "level_param", "level_pair")
        for level in self.levels:
            term, chol = level.term, chols[level.term.name]
            name, chol_name = self.level_variables(level)
            effects = self._groups(
                level, name, pm.Deterministic(chol_name, chol) if exposed else chol, columns
            )
            for at, j in enumerate(term.random):
                columns[j] = columns[j] + effects[term.grouping.groups.index, at]
        if len(random := population.random):
            (chol,) = self._factors([population.subject], "", "param", "pair").values()
            chol = pm.Deterministic(self.name("chol"), chol) if exposed else chol
            sites = {
                x: self._number(getattr(self.conditioned, x)) for x in ("estimate", "precision")
            }
            mean = pt.stack([columns[j] for j in random], axis=1)
            phi = subject_values(
                self.name("phi"),
                mean,
                chol,
                replace(self.conditioned, **sites),
                ("subject", "param"),
            )
            for at, j in enumerate(random):
                columns[j] = phi[:, at]
        return {j: columns[j] for j in population.varying}

    def _groups(self, level: LevelSites, name: str, chol: Any, columns: list[Any]) -> Any:
        """One level's effects (group, effect)."""
        term, dims, level = level.term, level_names(level.term.name), level.symbolic()
        labels = term.grouping.labels, [term.names[j] for j in term.random]
        pm.modelcontext(None).add_coords(dict(zip(dims, labels, strict=True)))
        sites = level.conditioned(pt.stack([columns[j] for j in term.random], axis=1), self._number)
        mean = pt.zeros(level.precision.shape)
        if level.root is None:
            return subject_values(name, mean, chol, sites, dims)
        effects = level.effects(subject_values(name, mean, chol, sites, None))
        return pm.Deterministic(self.name(f"u_{identifier(term.name)}"), effects, dims=dims)

    def _factors(
        self, terms: Sequence[RandomTerm], prefix: str, effect: str, pair: str
    ) -> dict[str, Any]:
        """Each term's Cholesky factor. All share one ``omega`` and ``corr``, with a prefix."""
        if not terms:
            return {}
        quantities = [each for term in terms for each in term.quantities]
        coords = {
            dim: [x.label[len(kind) + 1 : -1] for x in quantities if x.kind == kind]
            for dim, kind in ((effect, "omega"), (pair, "corr"))
        }
        pm.modelcontext(None).add_coords({dim: labels for dim, labels in coords.items() if labels})
        omega, found, correlations, first = self._omega(terms, f"{prefix}omega", effect), {}, [], 0
        for term in terms:
            name = self.name(identifier(f"partial_corr{term.suffix}"))
            factor, corr = correlation_factor(term, self._eta, name, None if term.name else pair)
            own = omega if len(terms) == 1 else omega[first : first + len(term.random)]
            found[term.name], first = own[:, None] * factor, first + len(term.random)
            correlations.append(corr)
        if coords[pair]:
            pm.Deterministic(self.name(f"{prefix}corr"), pt.concatenate(correlations), dims=pair)
        return found

    def _omega(self, terms: Sequence[RandomTerm], name: str, dims: str) -> Any:
        base, priors, effects = self._base, self._model.checked_priors.given, []
        fitted = zip(base.population.random_terms, base.population.factors(base.theta), strict=True)
        variances = {term.name: (chol**2).sum(axis=1) for term, chol in fitted}
        for term in terms:
            start = np.sqrt(base.felt(variances[term.name] * term.scale) / term.scale)
            effects += [
                (each.label, term.held[j], self._unit[j] / term.scale**0.5, start[j])
                for each, j in zip(term.quantities, term.random, strict=False)
            ]
        labels, held, unit, starts = zip(*effects, strict=True)
        if not any(held) and priors.keys().isdisjoint(labels):
            self.starts[self.name(name)] = list(labels), np.array(starts)
            return pm.HalfNormal(self.name(name), self._number(unit), dims=dims)

        def one(label: str, held: float, unit: float, start: float) -> Any:
            if held:
                return self._number(held)
            own = self.name(identifier(f"{name}_{label[len('omega[') : -1]}"))
            self.starts[own] = [label], np.array(start)
            if label in priors:
                return pm.modelcontext(None).register_rv(
                    independent_copy(priors[label].distribution), own
                )
            return pm.HalfNormal(own, self._number(unit))

        return pm.Deterministic(self.name(name), pt.stack([one(*x) for x in effects]), dims=dims)
