"""The symbolic curve and log-density that every method shares."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import ancestors
from pytensor.tensor import TensorVariable

from pmnlme.curves.dosing import Doses
from pmnlme.curves.params import Param
from pmnlme.curves.template import Template
from pmnlme.curves.tracing import tracing
from pmnlme.data.records import Records
from pmnlme.observations.at_risk import AT_RISK, Integration
from pmnlme.observations.event import CUMULATIVE, hazard_mass
from pmnlme.observations.outputs import Outputs
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.pytensor_internals import NO_DERIVATIVE

type Inputs = Mapping[str, TensorVariable]


def arrays(rows: Records) -> dict[str, Array]:
    """Everything that a graph may read from the data, by the name of its input."""
    dose = rows.own_doses[0]
    return {
        "subject": rows.subject,
        "segment": rows.segment,
        "output": rows.output,
        "time": rows.time,
        "response": rows.response,
        "censored": rows.censored,
        "limit": rows.limit,
        **rows.series,
        **rows.dose_arrays(),
        **{f"column {name}": values for name, values in rows.columns.items()},
        **{f"dose_column {name}": values[dose] for name, values in rows.dose_columns.items()},
    }


def placeholders(rows: Records) -> dict[str, TensorVariable]:
    """A symbol for each of `arrays`."""
    return {
        name: pt.tensor(name, dtype=values.dtype, shape=(None,) * values.ndim)
        for name, values in arrays(rows).items()
    }


def trace_outputs(
    template: Template, inputs: Inputs, natural: Mapping[str, TensorVariable], rows: Records
) -> dict[str, TensorVariable]:
    """Each output, with a row for each observation and a column for each set of parameters.

    A curve that returns no dict has one, with an empty name.
    """
    schedule = rows.schedule
    time = inputs["time"][:, None]
    params = {name: natural[name] for name in template.params}
    columns = {name: inputs[f"column {name}"][:, None] for name in rows.columns}
    doses = Doses(dict(inputs), rows, time, params, columns)
    known = {name: doses if name == "doses" else columns[name] for name in template.columns}
    known |= params | {name: np.float64(value) for name, value in template.constants.items()}
    with tracing(f"The curve {template.name}"):
        found = template.function(time, **known)
        named = found if isinstance(found, Mapping) else {"": found}
        curves = {str(name): pt.as_tensor_variable(each) for name, each in named.items()}
    if any(each.ndim != 2 for each in curves.values()):
        raise ValueError("The curve must be elementwise. For several outputs, return a dict.")
    if isinstance(found, Mapping) and not (curves and all(x and "/" not in x for x in curves)):
        raise ValueError(f"Each output needs a name with no / in it, not [{listing(curves)}].")
    if "doses" in template.columns and (stray := schedule.compartments - doses.used):
        raise ValueError(
            f"The data dose compartment {listing(stray)}, but {template.name} takes doses only "
            f"in {listing(sorted(doses.used))}. Correct CMT or use another template."
        )
    if "" in curves and len({schedule.measured_in, doses.observed} - {None}) > 1:
        raise ValueError(
            f"The observations have CMT {schedule.measured_in}, but {template.name} describes "
            f"compartment {doses.observed}. Correct CMT, or set it to 0 on observations."
        )
    reached = set(ancestors(curves.values()))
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
    return curves


def trace_curve(
    template: Template, inputs: Inputs, natural: Mapping[str, TensorVariable], rows: Records
) -> TensorVariable:
    """At each row, the output that it measures."""
    return _choose(list(trace_outputs(template, inputs, natural, rows).values()), inputs)


def _choose(curves: Sequence[TensorVariable], inputs: Inputs) -> TensorVariable:
    found, *others = curves
    for number, curve in enumerate(others, 1):
        found = pt.where(pt.eq(inputs["output"][:, None], number), curve, found)
    return found


@dataclass(frozen=True, eq=False)
class Graph:
    """A function of ``phi`` (param, segment, column) and of the named data arrays.

    It is evaluated on rows to which `integration` has added its nodes.
    """

    frozen: FrozenFunctionGraph
    reads: tuple[str, ...]
    integration: Integration

    def arguments(self, rows: Records) -> list[Array]:
        """The data inputs."""
        available = arrays(rows)
        return [np.require(available[name], requirements=["C", "W"]) for name in self.reads]


class Graphs:
    """The curve at each observation and the log-likelihood of each subject, free of any data."""

    def __init__(self, template: Template, residual: Outputs, rows: Records) -> None:
        self._rows = rows = residual.integration.with_nodes(rows)
        self._inputs = inputs = placeholders(rows)
        self._phi = phi = pt.tensor("phi", dtype="float64", shape=(None, None, None))
        params: Mapping[str, Param] = {**template.params, **residual.params}
        subject, segment = inputs["subject"], inputs["segment"]
        self._working = working = [phi[index] for index in range(len(params))]
        self._transformed = list(map(Param.symbolic, params.values(), working))
        natural = {
            name: each[segment] for name, each in zip(params, self._transformed, strict=True)
        }
        self._natural, self._residual = natural, residual
        self.residual = np.array([name in residual.params for name in params])
        curves = list(trace_outputs(template, inputs, natural, rows).values())
        self._curve = _choose(curves, inputs)
        # For each output that is measured, which of the curve's parameters it depends on.
        self.acts = np.array(
            [
                [natural[name] in reached for name in template.params]
                for reached in (set(ancestors([curves[x.number]])) for x in residual.parts)
            ]
        )
        if unused := [x for x, acts in zip(params, self.acts.T, strict=False) if not acts.any()]:
            raise ValueError(f"With these data the curve does not depend on {listing(unused)}.")
        values = {name: natural[name] for name in residual.params}
        values |= {name: inputs[f"column {name}"][:, None] for name in residual.columns}
        if AT_RISK in rows.columns:
            values[CUMULATIVE] = hazard_mass(inputs[f"column {AT_RISK}"][:, None], self._curve)
        y, self._values = inputs["response"][:, None], values
        self._logp = residual.log_density(rows, inputs, y, self._curve, values)
        self.curve = replace(self._freeze([self._curve]), integration=Integration())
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

        Where PyTensor has no derivative they are NaN.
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
        except NO_DERIVATIVE:
            return self._freeze([self._logp * np.nan] * (2 * len(natural)))
        named = dict(zip(["", *values], scores, strict=True))
        of_curve, roots = residual.information_roots(
            self._rows, self._inputs, curve, self._values, named, grad
        )
        segment = self._inputs["segment"]
        chain = [
            grad(each, [x])[0][segment]
            for each, x in zip(self._transformed, self._working, strict=True)
        ]
        by_natural = [
            [*(scores[0] * each for each in jacobian), *scores[1:]],
            [*map(of_curve, jacobian), *roots],
        ]
        return self._freeze(
            [x * slope for each in by_natural for x, slope in zip(each, chain, strict=True)]
        )

    def _freeze(self, outputs: Sequence[TensorVariable], *last: TensorVariable) -> Graph:
        reached = set(ancestors(outputs))
        reads = tuple(name for name, value in self._inputs.items() if value in reached)
        inputs = [self._phi, *(self._inputs[name] for name in reads), *last]
        return Graph(
            FrozenFunctionGraph.from_io(inputs, outputs, dedup_nodes=True),
            reads,
            self._residual.integration,
        )
