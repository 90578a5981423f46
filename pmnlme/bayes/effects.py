"""The candidates' effects in a posterior, which are kept sparse as few are in at a time."""

from collections.abc import Mapping

import numpy as np
import xarray as xr
from scipy.sparse import csr_array, hstack

from pmnlme.bayes.counts import OFTEN
from pmnlme.bayes.names import SAMPLE
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array

_MOST_DENSE = 2_100_000  # values of a parameter's candidates, over all the draws, kept for PyMC


def sparse_names(spec: Specification, param: int) -> tuple[str, str]:
    """The variables that hold a parameter's non-zero effects: their columns, and their values."""
    name = spec.candidate_names(param)[2]
    return f"{name} which", f"{name} value"


def take_effects(draws: xr.Dataset, spec: Specification) -> tuple[xr.Dataset, dict[int, csr_array]]:
    """The draws without their sparse variables, and each parameter's effects (draw, column)."""
    found = {}
    for j, searched in spec.searched.items():
        (which, value), width = sparse_names(spec, j), len(searched.pool.matrix)
        if which in draws:
            at, values = (
                draws[x].to_numpy().reshape(-1, draws[x].shape[2]) for x in (which, value)
            )
            found[j] = csr_array(
                (values[at >= 0], (np.nonzero(at >= 0)[0], at[at >= 0])), (len(at), width)
            )
            draws = draws.drop_dims({draws[which].dims[2], draws[value].dims[2]})
        elif (name := spec.candidate_names(j)[2]) in draws:
            found[j] = csr_array(draws[name].to_numpy().reshape(-1, width))
        else:
            raise ValueError(f"These draws lack {name}. Leave it in the var_names of pm.sample.")
    return draws, found


def effects_group(
    draws: xr.Dataset,
    spec: Specification,
    effects: Mapping[int, csr_array],
    shrunk: Mapping[int, bool],
) -> xr.Dataset:
    """Each draw's effects, by their number among the columns that were ever visited.

    The effects of a parameter are `shrunk` if an edit has replaced its spike and slab.
    """
    parts, labels = [], list[tuple[str, str, str, bool]]()
    for j, own in effects.items():
        design, at = spec.searched[j].pool.design, np.unique(own.indices)
        parts.append(own[:, at])
        names = zip(design.labels[at], design.terms[design.term_of[at]], strict=True)
        labels += [(spec.population.names[j], *each, shrunk[j]) for each in names]
    joined = csr_array(hstack(parts))
    counts = np.diff(joined.indptr)
    filled = np.arange(max(1, counts.max())) < counts[:, None]
    which, value = np.full(filled.shape, -1), np.zeros(filled.shape)
    which[filled], value[filled] = joined.indices, joined.data
    shape, table = (
        (draws.sizes["chain"], draws.sizes["draw"], -1),
        np.array(labels, object).reshape(-1, 4),
    )
    coords = {
        key: ("visited", table[:, at]) for at, key in enumerate(("param", "label", "covariate"))
    }
    return xr.Dataset(
        {
            key: ((*SAMPLE, "slot"), x.reshape(shape))
            for key, x in (("which", which), ("value", value))
        },
        {dim: draws[dim].to_numpy() for dim in SAMPLE}
        | coords
        | {"shrunk": ("visited", table[:, 3].astype(np.int8))},
    )


def often_in(effects: Mapping[int, csr_array]) -> dict[int, Array]:
    """The columns that get a row of `summary`."""
    return {
        j: np.flatnonzero((x != 0).sum(axis=0) >= OFTEN * x.shape[0]) for j, x in effects.items()
    }


def with_rows(
    draws: xr.Dataset,
    spec: Specification,
    effects: Mapping[int, csr_array],
    shown: Mapping[int, Array],
) -> xr.Dataset:
    """The draws with these columns' effects at the end of ``beta``."""
    name, names = spec.name("beta"), spec.population.names
    labels = [
        f"{names[j]}, {x}"
        for j, at in shown.items()
        for x in spec.searched[j].pool.design.labels[at]
    ]
    values = np.hstack(
        [
            np.zeros((draws.sizes["chain"] * draws.sizes["draw"], 0)),
            *(effects[j][:, at].toarray() for j, at in shown.items()),
        ]
    )
    values = values.reshape(draws.sizes["chain"], draws.sizes["draw"], len(labels))
    if name in draws:
        stated = draws[name]
        values, labels = (
            np.dstack([stated, values]),
            [*stated[stated.dims[2]].to_numpy().tolist(), *labels],
        )
    if not labels:
        return draws
    beta = (*SAMPLE, "effect"), values
    return (
        draws.drop_vars(name, errors="ignore")
        .assign({name: beta})
        .assign_coords(effect=np.array(labels, object))
    )


def with_dense(
    draws: xr.Dataset,
    spec: Specification,
    effects: Mapping[int, csr_array],
    asked: list[str],
    rng: np.random.Generator,
) -> xr.Dataset:
    """With the candidates' variables of the PyMC model, if they are small or were `asked` for.

    The slab value of a candidate that is out comes from its prior.
    """
    for j, own in effects.items():
        (pool, slab, _), names = spec.searched[j], spec.candidate_names(j)
        small = np.prod(own.shape) <= _MOST_DENSE
        if not (wanted := {*names[: 2 * small], *asked}.intersection(names) - set(draws)):
            continue
        entries, param = own.tocoo(), spec.population.names[j]
        values = rng.standard_normal(own.shape, np.float32) * np.float64(slab**0.5)
        values[entries.row, entries.col] = entries.data * pool.spread[entries.col]
        included = np.zeros((len(values), len(pool)), np.int8)
        included[entries.row, pool.design.term_of[entries.col]] = 1
        terms, columns = f"candidate_{param}", f"column_{param}"
        found = [
            (terms, included),
            (columns, values),
            (columns, own.toarray() if names[2] in wanted else values),
        ]
        labels = {terms: pool.design.terms, columns: pool.design.labels}
        for name, (dim, each) in zip(names, found, strict=True):
            if name in wanted:
                draws = draws.assign(
                    {
                        name: (
                            (*SAMPLE, dim),
                            each.reshape(draws.sizes["chain"], draws.sizes["draw"], -1),
                        )
                    }
                ).assign_coords({dim: labels[dim].to_numpy(object)})
    return draws
