"""The correlations between random effects, in a PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmnlme.bayes.names import variable_name
from pmnlme.model.model import Model
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.priors import LKJ


def correlation_factor(model: Model, population: PopulationModel) -> Any:
    """The Cholesky factor of the correlations, with an LKJ prior on each block.

    That prior is a Beta on each partial correlation (Lewandowski, Kurowicka and Joe 2009).
    """
    size = len(population.random)
    if not len(population.pairs[0]):
        return np.eye(size)
    block_of = {j: block for block in population.blocks for j in block}
    eta = model.checked_priors.lkj or LKJ
    shape = np.array(
        [
            eta + (len(block_of[k]) - 2 - block_of[k].index(k)) / 2
            for k in population.pairs[1].tolist()
        ]
    )
    partial = (
        2 * pm.Beta(variable_name("partial_corr", model.params), shape, shape, dims="pair") - 1
    )
    rows, columns = np.searchsorted(population.random, population.pairs)
    entries = pt.zeros((size, size))[rows, columns].set(partial)
    left = pt.exp(pt.log1p(-(entries**2)) @ np.triu(np.ones((size, size)), 1) / 2)
    factor = (entries + np.eye(size)) * left
    pm.Deterministic(
        variable_name("corr", model.params), (factor @ factor.T)[rows, columns], dims="pair"
    )
    return factor
