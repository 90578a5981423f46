"""The symbolic curve and log-density that every method shares."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.gradient import NullTypeGradError
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.graph.utils import MethodNotDefined
from pytensor.tensor import TensorVariable

from pmnlme.curves.dosing import Doses
from pmnlme.curves.params import Param
from pmnlme.curves.template import Template
from pmnlme.curves.tracing import tracing
from pmnlme.data.records import Records
from pmnlme.observations.residual import ObservationModel
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_NO_DERIVATIVE = NullTypeGradError, NotImplementedError, MethodNotDefined

type Inputs = Mapping[str, TensorVariable]


def arrays(rows: Records) -> dict[str, Array]:
    """Everything that a graph may read from the data, by the name of its input."""
    dose = rows.own_doses[0]
    return {
        "subject": rows.subject,
        "segment": rows.segment,
        "time": rows.time,
        "response": rows.response,
        "censored": rows.censored,
        "limit": rows.limit,
        **rows.series,
        **rows.dose_arrays(),
        **{f"column {name}": values for name, values in rows.columns.items()},
        **{f"dose_column {name}": values[dose] for name, values in rows.dose_columns.items()},
    }


def trace_curve(
    template: Template, inputs: Inputs, natural: Mapping[str, TensorVariable], rows: Records
) -> TensorVariable:
    """The curve, with a row for each observation and a column for each set of parameters."""
    schedule = rows.schedule
    time = inputs["time"][:, None]
    params = {name: natural[name] for name in template.params}
    columns = {name: inputs[f"column {name}"][:, None] for name in rows.columns}
    doses = Doses(dict(inputs), rows, time, params, columns)
    known = params | columns | {k: np.float64(value) for k, value in template.constants.items()}
    arguments = known | ({"doses": doses} if "doses" in template.columns else {})
    with tracing(f"The curve {template.name}"):
        curve = pt.as_tensor_variable(template.function(time, **arguments))
    if curve.ndim != 2:
        raise ValueError(
            "The curve must be elementwise and return one output; several are not supported."
        )
    if "doses" in template.columns and (stray := schedule.compartments - doses.used):
        raise ValueError(
            f"The data dose compartment {listing(stray)}, but {template.name} takes doses only "
            f"in {listing(sorted(doses.used))}. Correct CMT or use another template."
        )
    if (
        None not in (schedule.measured_in, doses.observed)
        and schedule.measured_in != doses.observed
    ):
        raise ValueError(
            f"The observations have CMT {schedule.measured_in}, but {template.name} describes "
            f"compartment {doses.observed}. Correct CMT, or set it to 0 on observations."
        )
    reached = set(ancestors([curve]))
    if unused := [name for name in template.params if natural[name] not in reached]:
        raise ValueError(f"With these data the curve does not depend on {listing(unused)}.")
    for name, at_doses in rows.dose_columns.items():
        for kind, values, where in (
            ("column", rows.columns[name], "observation"),
            ("dose_column", at_doses, "dose record"),
        ):
            if inputs[f"{kind} {name}"] in reached and np.isnan(values).any():
                raise ValueError(
                    f"Column {name!r} changes within a subject, so the curve needs its value on "
                    f"every {where}, but it is blank or missing on some. Fill it in."
                )
    return curve


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of ``phi`` (param, segment, column) and of the named data arrays."""

    frozen: FrozenFunctionGraph
    reads: tuple[str, ...]

    def arguments(self, rows: Records) -> list[Array]:
        """The data inputs."""
        available = arrays(rows)
        return [np.require(available[name], requirements=["C", "W"]) for name in self.reads]


class Graphs:
    """The curve at each observation and the log-likelihood of each subject, free of any data."""

    def __init__(self, template: Template, residual: ObservationModel, rows: Records) -> None:
        self._inputs = inputs = {
            name: pt.tensor(name, dtype=values.dtype, shape=(None,) * values.ndim)
            for name, values in arrays(rows).items()
        }
        self._phi = phi = pt.tensor("phi", dtype="float64", shape=(None, None, None))
        params: Mapping[str, Param] = {**template.params, **residual.params}
        subject, segment = inputs["subject"], inputs["segment"]
        self._working = working = [phi[index] for index in range(len(params))]
        self._transformed = list(map(Param.symbolic, params.values(), working))
        natural = {
            name: each[segment] for name, each in zip(params, self._transformed, strict=True)
        }
        self._natural, self._residual, self._censored = natural, residual, rows.censored.any()
        self.residual = np.array([name in residual.params for name in params])
        self._curve = trace_curve(template, inputs, natural, rows)
        values = {name: natural[name] for name in residual.params}
        y = inputs["response"][:, None]
        self._logp = residual.log_density(rows, inputs, y, self._curve, values)
        self.curve = self._freeze([self._curve])
        # The zeros to add onto are an input, as making them in the graph takes seconds to compile.
        zeros = pt.dmatrix("zeros")
        self.density = self._freeze([zeros[subject].inc(self._logp)], zeros)

    @cached_property
    def pointwise(self) -> Graph:
        """The log-probability of each observation."""
        return self._freeze([self._logp])

    @cached_property
    def with_curve(self) -> Graph:
        """`pointwise`, and then the curve."""
        return self._freeze([self._logp, self._curve])

    @cached_property
    def derivatives(self) -> Graph:
        """Each observation's gradient in phi, and then a root r of its information ``r r'``.

        The information about the curve is the expected one where that has a closed form, and else
        the observed one, or the squared gradient where the log-density is straight. Where PyTensor
        has no derivative they are NaN.
        """
        natural, curve, residual = self._natural, self._curve, self._residual
        values = {name: natural[name] for name in residual.params}
        own = [each for name, each in natural.items() if name not in values]

        def grad(of: TensorVariable, by: list[TensorVariable]) -> list[TensorVariable]:
            return pt.grad(
                None,
                by,
                known_grads={of: pt.ones_like(of)},
                consider_constant=by,
                disconnected_inputs="ignore",
            )

        try:
            jacobian, scores = grad(curve, own), grad(self._logp, [curve, *values.values()])
        except _NO_DERIVATIVE:
            return self._freeze([self._logp * np.nan] * (2 * len(natural)))
        expected = residual.information_root(self._inputs, curve, values, grad)
        roots = expected or list(scores)
        if not expected or self._censored:
            with suppress(*_NO_DERIVATIVE):
                second = grad(scores[0], [curve])[0]
                observed = pt.where(pt.eq(second, 0), scores[0], pt.sqrt(pt.abs(second)))
                censored = self._inputs["censored"][:, None]
                roots[0] = pt.where(censored, observed, roots[0]) if expected else observed
        segment = self._inputs["segment"]
        chain = [
            grad(each, [x])[0][segment]
            for each, x in zip(self._transformed, self._working, strict=True)
        ]
        by_natural = [
            [*(scores[0] * each for each in jacobian), *scores[1:]],
            [
                *(residual.decorrelate(self._inputs, roots[0] * x, values) for x in jacobian),
                *roots[1:],
            ],
        ]
        return self._freeze(
            [x * slope for each in by_natural for x, slope in zip(each, chain, strict=True)]
        )

    def _freeze(self, outputs: Sequence[TensorVariable], *last: TensorVariable) -> Graph:
        reached = set(ancestors(outputs))
        reads = tuple(name for name, value in self._inputs.items() if value in reached)
        inputs = [self._phi, *(self._inputs[name] for name in reads), *last]
        return Graph(FrozenFunctionGraph.from_io(inputs, outputs, dedup_nodes=True), reads)
