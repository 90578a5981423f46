"""Weak default priors, scaled to the data."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

import numpy as np

from pmnlme.data.cells import Array
from pmnlme.model.compiled import Density
from pmnlme.model.running import running
from pmnlme.model.scales import Scales

if TYPE_CHECKING:
    from pmnlme.model.model import Model

LKJ = 2.0


@dataclass(frozen=True)
class Defaults:
    """On each parameter's working scale: where its priors are centred, and their unit.

    The unit is 1 under a transform. Otherwise it is twice the start, or twice a move that
    the data notice if that is larger. The average subject's value is
    Normal(centre, 2.5 units), a standardised effect is Normal(0, 1 unit), and omega is
    HalfNormal(1 unit).
    """

    centre: Array
    unit: Array

    @classmethod
    def of(cls, model: "Model") -> Self:
        """From the model's starts; nothing is compiled or fitted."""
        start = model.starts[-1]
        with running():
            width = Scales.measure(
                model.params, Density(model.graphs.density, model.rows, compiled=False), start
            ).width
        free = np.array([param.transform == "identity" for param in model.params.values()])
        return cls(start, np.where(free, 2 * np.maximum(np.abs(start), width), 1.0))

    @property
    def spread(self) -> Array:
        """The standard deviation of each typical value's prior."""
        return 2.5 * self.unit
