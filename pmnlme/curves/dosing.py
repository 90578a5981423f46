"""The dosing history as a curve sees it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph import vectorize_graph
from pytensor.graph.traversal import ancestors, walk
from pytensor.scalar import Second
from pytensor.tensor import TensorVariable

from pmnlme.curves.dose_op import DoseOp
from pmnlme.curves.superposition import Superpose
from pmnlme.curves.tracing import UnsupportedError
from pmnlme.data.doses import TIME, DoseHistory
from pmnlme.data.records import Records
from pmnlme.runtime.messages import listing

# Rates closer than this, relatively, are pushed apart. It costs about 1e-9 in accuracy.
_CLOSEST = 5e-5


@dataclass
class Doses:
    """The ``doses`` argument of a curve.

    Its methods add up boluses, infusions, repeats and steady states for linear kinetics. Their
    arguments are numbers or elementwise PyTensor expressions. The data may dose only the
    compartments that the curve asks about.

    A rate must be constant from one reset to the next. A lag or a bioavailability is worked out
    for each dose, from that dose's time and the columns of its record.
    """

    inputs: dict[str, TensorVariable]
    rows: Records
    time: TensorVariable  # this, `params` and `columns` are the curve's arguments
    params: Mapping[str, TensorVariable]
    columns: Mapping[str, TensorVariable]
    used: set[int] = field(default_factory=set)
    observed: int | None = None

    def remaining(
        self, rate: Any, *, compartment: int = 1, lag: Any = 0.0, bioavailability: Any = 1.0
    ) -> Any:
        """The amount left of the doses into `compartment`, if it is lost at `rate`.

        For boluses this is ``sum(bioavailability * amount * exp(-rate * (time - given - lag)))``.
        """
        self.used.add(compartment)
        if compartment not in self.schedule.compartments:
            return np.float64(0)
        # `dose` changes only from zero, before there is anything to lose.
        self.require_constant([rate := _matrix(rate)], "the rate of loss of the doses", "dose")
        return self.apply(Superpose(int(compartment)), [rate], [lag, bioavailability])[0]

    def absorbed(self, ka: Any, rate: Any, **route: Any) -> Any:
        """The amount that has left the dosed compartment at `ka` and is not yet lost at `rate`.

        This is ``ka / (ka - rate) * (remaining(rate) - remaining(ka))``, which stays finite and
        smooth where the rates meet. `route` takes the keywords of `remaining`.
        """
        middle, half = (ka + rate) / 2, (ka - rate) / 2
        least = _CLOSEST * pt.abs(middle)
        close = pt.abs(half) < least
        fast, slow = pt.where(close, middle + least, ka), pt.where(close, middle - least, rate)
        return ka / (fast - slow) * (self.remaining(slow, **route) - self.remaining(fast, **route))

    def measured_in(self, compartment: int) -> None:
        """Declare the curve's compartment, so that observations of others are refused."""
        self.observed = compartment

    @property
    def schedule(self) -> DoseHistory:
        """The doses of the data."""
        return self.rows.schedule

    def require_constant(self, values: Sequence[Any], what: str, *exempt: str) -> None:
        """Refuse values that change along a history: each row's would rewrite its whole past."""
        read = self._read_by(values)
        names = sorted(k for k in self.rows.changing if self.columns[k] in read and k not in exempt)
        if names:
            raise UnsupportedError(
                f"Column {listing(names)} changes within a subject (dose and other records count "
                f"too), but it enters {what}, which must be constant between resets. Use a "
                "baseline or mean value."
            )
        if self.inputs["time"] in read:
            raise UnsupportedError(
                f"Time enters {what}, which must be constant between resets. Write a rate that "
                "changes with time as an ODE, with ode_template."
            )

    def apply(self, op: DoseOp, values: Sequence[Any], routes: Sequence[Any]) -> list[Any]:
        """The amounts from `op`, given `values` for each row and `routes` to work out by dose."""
        values, routes = list(map(_matrix, values)), list(map(_matrix, routes))
        if any(values[0].type.broadcastable):
            values[0] = pt.second(pt.second(self.time, next(iter(self.params.values()))), values[0])
        read = self._read_by(routes)
        if any(each.owner and isinstance(each.owner.op, DoseOp) for each in read):
            raise UnsupportedError("A lag or a bioavailability cannot depend on the amounts left.")
        row = self.inputs["dose_row"]
        at_doses = {self.time: self.inputs["doses"][:, TIME, None]}
        for each in (*self.params.values(), *self.columns.values()):
            at_doses[each] = each if each.type.broadcastable[0] else each[row]
        for name in self.rows.dose_columns:
            at_doses[self.columns[name]] = self.inputs[f"dose_column {name}"][:, None]
        moving = []
        for each in filter(read.__contains__, self.params.values()):
            moving += [each, *(_derivative(route, each, at_doses) for route in routes)]
        params = set(self.params.values())
        op = op.varying([at for at, each in enumerate(values) if params & self._read_by([each])])
        history = [self.inputs[name] for name in op.history]
        node = op.make_node(*values, *vectorize_graph(routes, at_doses), *history, *moving)
        return node.outputs[: op.n_amounts]

    def _read_by(self, values: Sequence[Any]) -> set[Any]:
        """What `values` are computed from; ``ones_like(time)`` takes only a shape from time."""
        params = set(self.params.values())

        def sources(value: Any) -> Sequence[Any]:
            if value.owner is None or value in params:
                return []
            fills = isinstance(getattr(value.owner.op, "scalar_op", None), Second)
            return value.owner.inputs[fills:]

        return set(walk(list(map(_matrix, values)), sources))


def _derivative(route: Any, parameter: Any, at_doses: Mapping[Any, Any]) -> Any:
    """The derivative of a lag or a bioavailability at each dose; NaN if PyTensor has none."""
    # A full matrix stands in, as the gradient in a broadcast parameter would add up the doses.
    full = pt.dmatrix()
    stand_ins = {each: full if each is parameter else each.type() for each in at_doses}
    route = vectorize_graph(route, stand_ins)
    if full not in ancestors([route]):
        return _matrix(0)
    try:
        found = pt.grad(
            None, full, known_grads={route: route.ones_like()}, disconnected_inputs="ignore"
        )
    except NullTypeGradError:
        return pt.constant([[np.nan]])
    return vectorize_graph(found, {stand_ins[each]: value for each, value in at_doses.items()})


def _matrix(value: Any) -> TensorVariable:
    return pt.atleast_2d(pt.cast(value, "float64"))
