"""The models that `to_pymc` has made, by the ``model_id`` that their draws carry."""

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from pmnlme.bayes.names import MODEL_ID
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array

_MOST_BYTES, _BYTES_EACH = 600e6, 5e6  # of the models that are kept, and the least that one counts


class Generated(NamedTuple):
    """What a PyMC model was made from, and a checksum of each of its data variables."""

    spec: Specification
    data: Mapping[str, int]

    @property
    def size(self) -> float:
        """Roughly, in bytes."""
        pools = sum(each.pool.matrix.nbytes for each in self.spec.searched.values())
        return _BYTES_EACH + pools + 500 * self.spec.model.data.n_obs


_GENERATED: dict[float, Generated] = {}


def register(model_id: float, spec: Specification, data: Mapping[str, Array]) -> None:
    """Keep a model for its draws to find, in place of the oldest if there are too many."""
    _GENERATED.pop(model_id, None)
    _GENERATED[model_id] = Generated(spec, {name: checksum(x) for name, x in data.items()})
    while len(_GENERATED) > 1 and sum(each.size for each in _GENERATED.values()) > _MOST_BYTES:
        del _GENERATED[next(iter(_GENERATED))]


def find(data: Mapping[Any, Any]) -> Generated | None:
    """The model with the id among these data; None if there is no id."""
    for name, value in data.items():
        if str(name).rstrip("_") == MODEL_ID and np.size(value) == 1:
            if (model_id := np.asarray(value).item()) not in _GENERATED:
                raise ValueError(
                    "This comes from a model that to_pymc made in another process, or long ago. "
                    "Call to_pymc on the same Model again first."
                )
            return _GENERATED[model_id]
    return None


def checksum(values: Any) -> int:
    """Of an array, whatever its type."""
    return zlib.crc32(np.ascontiguousarray(values, dtype=np.float32).data)
