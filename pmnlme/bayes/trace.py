"""Where ``pm.sample`` records the sweep's draws."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pytensor.tensor as pt

from pmnlme.bayes.effects import sparse_names
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.pymc_internals import NDArray


def new_trace(spec: Specification, model: Any, point: Mapping[str, Array]) -> NDArray:
    """For points like this one. It compiles nothing, and keeps the candidates' effects sparse."""
    names = list(point)
    pools: list[Any] = [
        (x.pool, *map(names.index, spec.candidate_names(j)[:2])) for j, x in spec.searched.items()
    ]
    kept = [at for at in range(len(names)) if all(at not in each[1:] for each in pools)]

    def stored(*values: Array) -> list[Array]:
        found = [values[at] for at in kept]
        for pool, included, slab in pools:
            at = pool.design.columns(np.flatnonzero(values[included] != 0))
            which, effects = (
                np.full(min(pool.matrix.shape), -1, np.int32),
                np.zeros(min(pool.matrix.shape)),
            )
            which[: len(at)], effects[: len(at)] = at, values[slab][at] / pool.spread[at]
            found += [which, effects]
        return found

    labels = [
        *(names[at] for at in kept),
        *(x for j in spec.searched for x in sparse_names(spec, j)),
    ]
    first = dict(zip(labels, stored(*point.values()), strict=True))
    return _Trace(
        model=model,
        vars=[pt.scalar(name) for name in first],
        fn=stored,
        var_shapes={name: x.shape for name, x in first.items()},
        var_dtypes={name: x.dtype for name, x in first.items()},
    )


class _Trace(NDArray):
    def setup(self, *args: Any, **kwargs: Any) -> None:
        """PyMC gives each chain a shallow copy, so they would all write to the same arrays."""
        self.samples: dict[str, Array] = {}
        super().setup(*args, **kwargs)
