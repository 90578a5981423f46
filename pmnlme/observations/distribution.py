"""A user's PyMC distribution for one observation, applied to many at once."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmnlme.curves.tracing import UnsupportedError, tracing
from pmnlme.runtime.pytensor_internals import category_probabilities, for_rows, stacks

# The dimensions of the curve's value and of the parameters that a function may be written for.
_LAYOUTS = ((0, 0), (1, 0), (1, 1), (2, 2))
_COUNTED = {"logp": pt.eq, "logcdf": pt.le, "logccdf": pt.gt}
_PROBE = 101  # a number of observations that no number of categories or components will equal


class Distribution:
    """A function of the curve's value and of named parameters that returns a ``.dist()``.

    It is traced on one observation, so that a list of cutpoints or a stack of probabilities has
    only the axis that its author had in mind. PyTensor then adds the axes of rows and proposals.
    """

    def __init__(self, function: Callable[..., Any], names: Sequence[str]) -> None:
        self._function, self._names, errors = function, names, []
        for self._layout in _LAYOUTS:
            try:
                self.single()
                return
            except UnsupportedError as error:
                errors.append(error)
        raise errors[0]

    def _call(self, f: Any, *values: Any) -> TensorVariable:
        with tracing("The observation model"):
            variable = self._function(f, **dict(zip(self._names, values, strict=True)))
        op = getattr(getattr(variable, "owner", None), "op", None)
        if getattr(op, "ndim_supp", None) != 0:
            raise UnsupportedError(
                "The observation model must return a univariate PyMC distribution made with "
                ".dist(), such as pm.Poisson.dist(f)."
            )
        return variable

    def single(self) -> tuple[TensorVariable, list[TensorVariable]]:
        """The distribution of one observation, and the scalars that it depends on."""
        f, *values = scalars = [pt.dscalar(name) for name in ("f", *self._names)]
        padded = (x[(None,) * self._layout[1]] for x in values)
        variable = self._call(f[(None,) * self._layout[0]], *padded)
        if any(length not in (1, None) for length in variable.type.shape):
            raise UnsupportedError(
                "The observation model must give one response for each value of the curve, but "
                f"it gives {variable.type.shape}. Put categories or components on the last axis."
            )
        return variable, scalars

    def log_probability(self, kind: str, y: Any, *arguments: Any) -> TensorVariable:
        """PyMC's ``logp``, ``logcdf`` or ``logccdf``, elementwise; minus infinity if invalid."""
        import pymc as pm

        from pmnlme.runtime.pymc_internals import without_checks

        variable, scalars = self.single()
        response = pt.dscalar("y")
        if (p := category_probabilities(variable)) is not None:
            # PyMC indexes the probabilities, which PyTensor would do in a loop over the rows.
            counted = _COUNTED[kind](pt.arange(p.type.shape[-1] or p.shape[-1]), response)
            valid = (p >= 0).all(axis=-1) & (pt.abs(p.sum(axis=-1) - 1) < 1e-5)
            graph = pt.where(valid, pt.log(pt.where(counted, p, 0).sum(axis=-1)), -np.inf)
        else:
            graph = getattr(pm, kind)(variable, response.astype(variable.dtype))
            graph = without_checks(graph, single=True)
        graph = for_rows(graph, [response, *scalars], [y, *arguments])
        return pt.second(arguments[0], graph)

    def draw(self, arguments: Iterable[Any], seed: int) -> Any:
        """One response for each entry of these equally long vectors."""
        import pymc as pm

        f, *others = vectors = [pt.constant(np.asarray(each, float)) for each in arguments]
        if self._takes_vectors():
            if (variable := self._call(*vectors)).dtype.startswith("int"):
                # NumPy takes a number of trials only as an integer.
                variable = self._call(
                    f, *(x if (x.data % 1).any() else x.astype(int) for x in others)
                )
        else:
            variable = for_rows(*self.single(), vectors)
        return pm.draw(variable, random_seed=seed, mode="FAST_COMPILE").ravel()

    def _takes_vectors(self) -> bool:
        """Whether the function is elementwise as it stands, as most are."""
        probes = [pt.vector(shape=(_PROBE,)) for _ in range(1 + len(self._names))]
        try:
            variable = self._call(*probes)
        except UnsupportedError:
            return False
        rows_first = all(x.ndim < 2 or x.type.shape[0] == _PROBE for x in stacks(variable))
        return variable.type.shape == (_PROBE,) and rows_first
