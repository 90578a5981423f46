"""The user's priors as one compiled function, in the sampler's coordinates."""

from collections.abc import Callable, Sequence

import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Constant, graph_inputs, graph_replace

from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import compile_graph
from pmnlme.runtime.pytensor_internals import FrozenFunctionGraph


class StatedPriors:
    """Their log-density, as a function of the variances' coordinates and the coefficients.

    The priors' numbers are inputs of the compiled code, so changing one compiles nothing.
    """

    def __init__(self, spec: Specification, variances: Array, noise: Array, coefs: Array) -> None:
        """Give the quantity behind each entry of the two arguments, and each omega's `noise`."""
        x, coef, numbers = pt.dvector(), pt.dvector(), pt.dvector()
        population, terms = spec.population, []
        for vector, quantities in ((x, variances), (coef, coefs)):
            for place, at in enumerate(quantities):
                if not spec.stated[at]:
                    continue
                value, label = vector[place : place + 1], population.labels[at]
                if (param := population.params.get(label)) is not None:
                    terms.append(param.log_slope(value))
                    value = param.symbolic(value)
                terms.append(
                    spec.priors[label].symbolic(
                        pt.constant(noise[place]) * pt.sinh(value) if vector is x else value
                    )
                )
        total = pt.add(*terms) if len(terms) > 1 else terms[0]
        constants = [
            each
            for each in graph_inputs([total])
            if isinstance(each, Constant) and getattr(each, "dtype", "").startswith("float")
            if np.size(each.data) == 1
        ]
        lifted = {
            x: numbers[at][(None,) * x.ndim].astype(x.dtype) for at, x in enumerate(constants)
        }
        total = graph_replace(total, lifted) if lifted else total
        self._numbers = np.array([np.ravel(each.data)[0] for each in constants], dtype=float)
        self._graph = FrozenFunctionGraph.from_io([x, coef, numbers], [total])
        self._function: Callable[..., Sequence[Array]] | None = None

    def __call__(self, variances: Array, coef: Array) -> float:
        """Minus infinity outside a prior's support."""
        self._function = self._function or compile_graph(self._graph)
        value = self._function(variances, coef, self._numbers)[0][0]
        return value if value < np.inf else -np.inf

    def __getstate__(self) -> dict[str, object]:
        return vars(self) | {"_function": None}
