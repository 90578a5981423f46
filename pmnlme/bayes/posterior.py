"""Read the draws of `sample`, and remember which model they belong to."""

import uuid
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack

from pmnlme.bayes.names import variable_name
from pmnlme.data.cells import Array
from pmnlme.likelihood.population import Population
from pmnlme.model.model import Detached, Model

if TYPE_CHECKING:
    from xarray import DataTree

# A DataTree holds only arrays and text, so its model is found through a token in its attributes.
_MODELS: dict[str, Model | Detached] = {}


def remember(idata: "DataTree", model: Model | Detached) -> None:
    """Tie a model to a posterior, and to its copies for as long as the original lives."""
    idata.attrs["model_token"] = token = uuid.uuid4().hex
    _MODELS[token] = model
    weakref.finalize(idata, _MODELS.pop, token, None)


def origin_of(idata: "DataTree") -> Model | Detached:
    """The model that a posterior was drawn from."""
    if (token := idata.attrs.get("model_token")) not in _MODELS:
        raise ValueError(
            "This needs a posterior as pmnlme's sample or load returned it, and still holds it. "
            "Keep posteriors between runs with pmnlme's save."
        )
    return _MODELS[token]


def flat(idata: "DataTree", name: str, group: str = "posterior") -> Array:
    """A variable with its chains laid end to end."""
    values = idata[group][name].transpose("chain", "draw", ...).to_numpy()
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def population_of(idata: "DataTree", model: Model) -> Population:
    """One set of population parameters for each draw."""
    structure = model.structure()
    random = structure.random
    count = idata["posterior"].sizes["chain"] * idata["posterior"].sizes["draw"]

    def draws(name: str) -> Array:
        return flat(idata, variable_name(name, model.params))

    typical = np.zeros((count, len(model.params)))
    for j, (name, param) in enumerate(model.params.items()):
        if variable_name(f"mu_{name}_at_zero", model.params) in idata["posterior"]:
            typical[:, j] = draws(f"mu_{name}_at_zero")
        elif param.estimate:
            typical[:, j] = param.working(flat(idata, name))
    chol = np.zeros((count, len(model.params), len(random)))
    if len(random):
        corr = np.tile(np.eye(len(random)), (count, 1, 1))
        if len(structure.pairs[0]):
            corr[:, *np.searchsorted(random, structure.pairs)] = draws("corr")
        chol[:, random] = draws("omega")[..., None] * np.linalg.cholesky(corr)

    effects, designs = structure.effects, {}
    beta = csr_array(draws("beta")[:, : len(effects)] if len(effects) else np.zeros((count, 0)))
    if "effects" in idata.children:
        visited = idata["effects"].to_dataset()
        params, labels, terms = (
            visited[key].to_numpy().astype(object) for key in ("param", "label", "covariate")
        )
        beta = csr_array(hstack([beta, visited_effects(idata)]))
        effects = pd.MultiIndex.from_arrays(
            [[*effects.get_level_values(0), *params], [*effects.get_level_values(1), *labels]]
        )
        for name, design in model.candidate_designs.items():
            designs[name] = design.take(design.terms.get_indexer(pd.unique(terms[params == name])))
    return Population(model, typical, beta, effects, chol, designs)


def visited_effects(idata: "DataTree") -> csr_array:
    """The candidates' effects per unit: a row for each draw and a column for each one visited."""
    which, value = flat(idata, "which", "effects"), flat(idata, "value", "effects")
    rows = np.nonzero(which >= 0)[0]
    shape = len(which), idata["effects"].sizes["visited"]
    return csr_array((value[which >= 0], (rows, which[which >= 0])), shape=shape)


def subject_draws(
    idata: "DataTree", population: Population, sets: Array | None = None, size: int = 250
) -> Iterator[tuple[Population, Array, Array]]:
    """Batches of draws, with the subjects' expected and own values (set, subject, param)."""
    model = population.model
    random = model.structure().random
    own = flat(idata, variable_name("phi", model.params)) if len(random) else None
    sets = np.arange(len(population)) if sets is None else sets
    for at in range(0, len(sets), size):
        batch = population.take(sets[at : at + size])
        mean = batch.mean()
        phi = mean.copy()
        if own is not None:
            phi[..., random] = own[sets[at : at + size]]
        yield batch, mean, phi
