"""Read the draws of `sample`, and remember which model they belong to."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack

from pmnlme.bayes.names import DIMENSIONS, SAMPLE, level_names, variable_name
from pmnlme.model.estimates import Estimates
from pmnlme.model.model import Detached, Model
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

MODEL = "model_token"  # the attribute of a posterior that holds its model
UNUSABLE = "edit_not_followed"  # the attribute that says why an edited posterior has no model
RESAMPLED = "subjects_resampled"  # that of one whose subjects have a distribution of the user's
HIDDEN = "pmnlme_hidden"  # that of a variable which ArviZ shows only if it is named


class _Holder(str):
    """The template's name, holding the model.

    xarray hands a tree's attributes on to its slices and copies, so the model lives for just as
    long as any of them. To the writers of files this is only text.
    """

    model: Model | Detached

    def __new__(cls, model: Model | Detached) -> Self:
        self = super().__new__(
            cls, model.name if isinstance(model, Detached) else model.template.name
        )
        self.model = model
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.model,)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        return self  # a model never changes


def remember(idata: "DataTree", model: Model | Detached) -> None:
    """Tie a model to a posterior, and to every slice and copy of it."""
    idata.attrs[MODEL] = _Holder(model)


def origin_of(idata: "DataTree") -> Model | Detached:
    """The model that a posterior was drawn from."""
    if UNUSABLE in idata.attrs:
        raise ValueError(idata.attrs[UNUSABLE])
    if not isinstance(holder := idata.attrs.get(MODEL), _Holder):
        raise ValueError(
            "This needs a posterior from pmnlme's sample or load or from a model of to_pymc, or a "
            "slice or copy of one. "
            "Keep posteriors between runs with pmnlme's save."
        )
    return holder.model


def subjects_first(draws: "Dataset") -> "Dataset":
    """With the subjects' values ahead of the other variables.

    ArviZ 1.3 lays out the values of a table by the order in which dimensions first appear, but
    its labels by each variable's own order. So ``phi`` (subject, param) must precede ``omega``.
    """
    order = sorted(draws.data_vars, key=lambda name: "subject" not in draws[name].dims)
    return draws.drop_vars(order).assign({name: draws[name] for name in order})


def quantities(idata: "DataTree") -> list[str]:
    """The posterior variables that `summary` shows, in its order."""
    if "quantities" in idata.attrs:
        return idata.attrs["quantities"].split("\n")
    # From pm.sample on a generated model, with no trace of which.
    variables = idata["posterior"].data_vars
    scalars = [
        str(name)
        for name, values in variables.items()
        if set(values.dims) <= set(SAMPLE) and not str(name).startswith("mu_")
    ]
    return list(dict.fromkeys([*scalars, *filter(variables.__contains__, DIMENSIONS)]))


def rows_of_summary(idata: "DataTree") -> dict[str, Array]:
    """The draws (chain, draw) of each."""
    posterior, found = draws_of(idata), {}
    for name in quantities(idata):
        values = posterior[name]
        if values.ndim == 2:
            found[name] = values.to_numpy()
        else:
            labels, kind = (
                values[values.dims[2]].to_numpy(),
                name.rstrip("_").removeprefix("level_"),
            )
            found |= {f"{kind}[{x}]": values.to_numpy()[..., at] for at, x in enumerate(labels)}
    return found


def levels_of(idata: "DataTree") -> dict[str, str]:
    """The posterior variable that holds the groups' effects, for each level."""
    posterior = idata["posterior"]
    labels: Any = (
        np.atleast_1d(posterior["level_param"]) if "level_param" in posterior.coords else []
    )
    by_dims = {values.dims[-2:]: str(name) for name, values in posterior.data_vars.items()}
    levels = (label.split(" | ", 1)[1] for label in labels)
    return {level: by_dims[level_names(level)] for level in levels}


def by_chain(group: "Dataset", dims: tuple[str, ...] = SAMPLE) -> "Dataset":
    """With these dimensions first, even those that picking one chain or draw has removed."""
    return group.expand_dims([dim for dim in dims if dim not in group.dims]).transpose(*dims, ...)


def draws_of(
    idata: "DataTree", group: str = "posterior", dims: tuple[str, ...] = SAMPLE
) -> "Dataset":
    """A group at the chains and draws that the posterior has, however that was sliced."""
    posterior = by_chain(idata["posterior"].to_dataset())
    if not all(posterior.sizes[dim] for dim in SAMPLE):
        raise ValueError("This posterior has no draws.")
    for name in quantities(idata):
        if (missing := np.isnan(posterior[name].to_numpy())).any():
            counts = (~missing.reshape(*missing.shape[:2], -1).any(axis=2)).sum(axis=1)
            raise ValueError(
                f"Some draws of {name} are NaN, as after an interrupted run: of "
                f"{missing.shape[1]}, the chains hold {counts.tolist()}. Keep those that are "
                "whole, with idata.isel(chain=..., draw=slice(...))."
            )
    found = by_chain(idata[group].to_dataset(), dims)
    for dim in dims:
        wanted, held = posterior.get_index(dim), found.get_index(dim)
        if not held.equals(wanted):
            if not (held.is_unique and wanted.isin(held).all()):
                raise ValueError(
                    f"The groups posterior and {group} hold different {dim}s. Slice the whole "
                    "result, as in idata.sel(draw=slice(100, None))."
                )
            found = found.isel({dim: held.get_indexer(wanted)})
    return found


def same_draws(one: "Dataset", other: "Dataset") -> bool:
    """Whether two groups hold the same chains and draws, in any order."""
    one, other = by_chain(one), by_chain(other)
    return all(np.array_equal(np.sort(one[dim]), np.sort(other[dim])) for dim in SAMPLE)


def flat(draws: "Dataset", name: str) -> Array:
    """A variable of `draws_of` with its chains laid end to end."""
    values = draws[name].to_numpy()
    return values.reshape(values.shape[0] * values.shape[1], *values.shape[2:])


def population_of(idata: "DataTree", model: Model) -> Estimates:
    """One set of population parameters for each draw."""
    population, posterior = model.population(), draws_of(idata)
    count = posterior.sizes["chain"] * posterior.sizes["draw"]
    _check_labels(posterior, model, population)

    def draws(name: str) -> Array:
        return flat(posterior, variable_name(name, model.params))

    typical = np.zeros((count, len(model.params)))
    for j, (name, param) in enumerate(model.params.items()):
        if variable_name(f"mu_{name}_at_zero", model.params) in posterior:
            typical[:, j] = draws(f"mu_{name}_at_zero")
        elif param.estimate:
            typical[:, j] = param.working(flat(posterior, name))
    working = np.zeros((count, population.size))
    of_level = np.array([bool(each.level) for each in population.quantities], dtype=bool)
    for kind, prefix in product(("omega", "corr"), ("", "level_")):
        at = population.where(kind)
        if len(at := at[of_level[at] == bool(prefix)]):
            working[:, at] = draws(prefix + kind)
    chol, *level_chols = (term.factor(values) for term, values in population.parts(working))
    groups = [flat(posterior, name) for name in levels_of(idata).values()]
    effects, designs = population.effects, {}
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
    found = Estimates(model, typical, beta, effects, chol, designs, level_chols, groups)
    if RESAMPLED not in idata.attrs:
        return found
    own = [phi - mean for _, mean, phi in subject_draws(idata, found)]
    return replace(found, subject_effects=np.concatenate(own))


def _check_labels(posterior: "Dataset", model: Model, population: PopulationModel) -> None:
    """The draws are read by position, so no other dimension than chain and draw may be sliced."""
    expected: dict[str, Any] = {
        "subject": model.data.subjects,
        "effect": [", ".join(x) for x in population.effects],
    }
    for each in population.quantities[len(population.owner) :]:
        dim = DIMENSIONS["level_" * bool(each.level) + each.kind]
        expected.setdefault(dim, []).append(each.label.partition("[")[2][:-1])
    expected |= {level_names(x.name)[0]: x.grouping.labels for x in population.levels}
    for dim in filter(posterior.coords.__contains__, expected):
        found, wanted = (
            np.atleast_1d(x).astype(str).tolist() for x in (posterior[dim], expected[dim])
        )
        if found[: len(wanted)] != wanted or not posterior[dim].ndim:
            raise ValueError(
                f"This needs the whole of the dimension {dim!r}, in its first order. Slice a "
                "posterior only by chain and draw."
            )


def visited_effects(idata: "DataTree") -> csr_array:
    """The candidates' effects per unit: a row for each draw and a column for each one visited."""
    effects = draws_of(idata, "effects")
    which, value = flat(effects, "which"), flat(effects, "value")
    rows = np.nonzero(which >= 0)[0]
    shape = len(which), effects.sizes["visited"]
    return csr_array((value[which >= 0], (rows, which[which >= 0])), shape=shape)


def subject_draws(
    idata: "DataTree", estimates: Estimates, sets: Array | None = None, size: int = 250
) -> Iterator[tuple[Estimates, Array, Array]]:
    """Batches of draws, with the subjects' expected and own values (set, subject, param).

    The expected ones include the effects of their groups.
    """
    model = estimates.model
    random = model.population().random
    own = flat(draws_of(idata), variable_name("phi", model.params)) if len(random) else None
    sets = np.arange(len(estimates)) if sets is None else sets
    for at in range(0, len(sets), size):
        batch = estimates.take(sets[at : at + size])
        mean = batch.given_groups()
        phi = mean.copy()
        if own is not None:
            phi[..., random] = own[sets[at : at + size]]
        yield batch, mean, phi
