"""The random effects of a PyMC model: each level's, and then the subjects'."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pmnlme.bayes.graph.subjects import Conditioned, normal_rows
from pmnlme.bayes.names import level_names
from pmnlme.bayes.specification import Specification

_DRAWS = 200  # of the groups' effects, which give their conditional variances closely enough


def add_random_effects(
    spec: Specification, means: list[Any], chols: list[Any], transformed: bool
) -> list[Any]:
    """Each parameter's working values, given its population mean and each term's factor."""
    population, working = spec.population, list(means)
    own, *sites = _conditioned(spec) if transformed else [None] * len(chols)
    for term, chol, site in zip(population.levels, chols[1:], sites, strict=True):
        dims, grouping = level_names(term.name), term.grouping
        labels = grouping.labels, [term.names[j] for j in term.random]
        pm.modelcontext(None).add_coords(dict(zip(dims, labels, strict=True)))
        shape, root = (grouping.rank, len(term.random)), grouping.root
        name, pattern = spec.level_variable(term), term.pattern[np.ix_(term.random, term.random)]
        effects = normal_rows(
            name, np.zeros(shape), chol, pattern, site, dims if root is None else None
        )
        if root is not None:
            # As a constant the root would be slow to compile.
            effects = pytensor.shared(root, shape=root.shape, borrow=True) @ effects
            effects = pm.Deterministic(spec.level_effects(term), effects, dims=dims)
        for at, j in enumerate(term.random):
            working[j] = working[j] + effects[grouping.groups.index, at]
    if len(random := population.random):
        count = len(population.design)
        if any(working[j].ndim for j in random):
            stacked = pt.stack([pt.broadcast_to(working[j], (count,)) for j in random], axis=1)
            mean = pm.Deterministic(spec.name("mu"), stacked, dims=("subject", "param"))
        else:
            stacked = pt.stack([working[j] for j in random])
            mean = np.zeros((count, 1)) + pm.Deterministic(spec.name("mu"), stacked, dims="param")
        pattern = population.pattern[np.ix_(random, random)]
        phi = normal_rows(spec.name("phi"), mean, chols[0], pattern, own, ("subject", "param"))
        for at, j in enumerate(random):
            working[j] = phi[:, at]
    return working


def _conditioned(spec: Specification) -> list[Conditioned]:
    """What the pilot fit says of each term's effects."""
    base, population = spec.base, spec.population
    near, mixed = base.point.approximation, base.mixed_model()
    near = near.moved(near.mean + mixed.shift, near.omega)
    found = [Conditioned.from_fit(near, base.felt(np.diag(near.omega)), population.subject)]
    if not population.levels:
        return found
    mixed = spec.mixed_model(spec.approximation, spec.chols[1:])
    drawn = mixed.effects[..., None] + mixed.noise(_DRAWS, np.random.default_rng(0))
    for term, chol, values in zip(
        population.levels, spec.chols[1:], mixed.components(drawn), strict=True
    ):
        values, variance = chol @ values, (chol**2).sum(axis=1)
        share = (1 - values.var(axis=2) / variance).clip(0, 1 - 1e-12)
        pattern = term.pattern[np.ix_(term.random, term.random)]
        estimate = values.mean(axis=2) / share.clip(min=0.1)
        found.append(Conditioned(estimate, share / (1 - share) / variance, pattern))
    return found
