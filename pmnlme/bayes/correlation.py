"""The correlations between random effects, in a PyMC model."""

from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmnlme.population.random_term import RandomTerm


def correlation_factor(
    term: RandomTerm, eta: float, name: str, dims: str | None
) -> tuple[Any, Any]:
    """The Cholesky factor of a term's correlations, with an LKJ prior on each block; and those.

    That prior is a Beta on each partial correlation (Lewandowski, Kurowicka and Joe 2009). The
    variable that holds them gets this `name` and `dims`.
    """
    size = len(term.random)
    if not len(term.pairs[0]):
        return np.eye(size), pt.zeros(0)
    block_of = {j: block for block in term.blocks for j in block}
    shape = np.array(
        [eta + (len(block_of[k]) - 2 - block_of[k].index(k)) / 2 for k in term.pairs[1].tolist()]
    )
    partial = 2 * pm.Beta(name, shape, shape, dims=dims) - 1
    rows, columns = np.searchsorted(term.random, term.pairs)
    entries = pt.zeros((size, size))[rows, columns].set(partial)
    left = pt.exp(pt.log1p(-(entries**2)) @ np.triu(np.ones((size, size)), 1) / 2)
    factor = (entries + np.eye(size)) * left
    return factor, (factor @ factor.T)[rows, columns]
