"""Templates whose curve is the solution of ordinary differential equations."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph import Apply
from pytensor.graph.fg import FrozenFunctionGraph
from pytensor.graph.traversal import toposort
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify
from pytensor.tensor.elemwise import Elemwise

from pmnlme.data.cells import listing
from pmnlme.data.doses import INTERVAL
from pmnlme.model.dosing import Doses, UnsupportedError
from pmnlme.model.history_op import HistoryOp
from pmnlme.model.params import Param
from pmnlme.model.template import Template

type Expression = float | str | Callable[..., Any]


class Solve(HistoryOp):
    """The states at each row, given initial states, lags, bioavailabilities and arguments."""

    __props__ = ("rates", "stiff", "tolerance")
    n_data, relative_step = 5, 1e-4

    def __init__(self, rates: FrozenFunctionGraph, stiff: bool, tolerance: float) -> None:
        self.rates, self.stiff, self.tolerance = rates, stiff, tolerance
        self.n_outputs = len(rates.outputs)

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        """Split the rows into runs that one solve can serve."""
        from pmnlme.model import ode_solver

        *values, time, first, last, origin, doses = inputs
        count, width = values[0].shape
        opens = np.ones(count, dtype=bool)
        opens[1:] = (
            (np.diff(first) != 0)
            | (np.diff(last) < 0)
            | (np.diff(time) < 0)
            | (np.diff(origin) != 0)
        )
        # Subjects with no dose share their dose bounds, and differ only in their values.
        for each in values:
            if len(each) > 1:
                opens[1:] |= (each[1:] != each[:-1]).any(axis=1)
        starts = np.flatnonzero(opens)
        packed = np.empty((len(starts), width, len(values)))
        for at, each in enumerate(values):
            packed[..., at] = each[starts] if len(each) > 1 else each
        library, method = ode_solver.cyrk()
        methods = np.array([method(name) for name in ["dop853"] * (not self.stiff) + ["lsoda"]])
        address = ode_solver.callback(self.rates).address
        solver = (
            library,
            address,
            methods,
            np.full(2, self.tolerance),
        )
        history = [np.array(each, order="C") for each in (time, first, last, origin, doses)]
        states = ode_solver.solve_all(
            solver, packed, self.n_outputs, np.append(starts, count), *history
        )
        for storage, state in zip(output_storage, states.T, strict=True):
            storage[0] = np.ascontiguousarray(state)


@numba_funcify.register(Solve)
def _compile(op: Solve, node: Apply, **kwargs: Any) -> Any:
    # Python is entered once for all subjects, so PyTensor's warning about its cost does not apply.
    with warnings.catch_warnings(action="ignore"):
        return generate_fallback_impl(op, node)


def _names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _evaluate(expression: Expression, known: Mapping[str, Any]) -> Any:
    if callable(expression):
        return expression(**{name: known[name] for name in _names(expression)})
    return known[expression] if isinstance(expression, str) else np.float64(expression)


def _scalar_graph(
    rates: Callable[..., Any], states: Sequence[str], others: Sequence[str]
) -> FrozenFunctionGraph:
    """The right-hand side on plain scalars, which compile to code that allocates nothing."""
    clock, *wanted = _names(rates)
    tensors = {name: pt.dscalar(name) for name in [clock, *states, *others]}
    found = rates(tensors[clock], **{name: tensors[name] for name in wanted})
    if not isinstance(found, Mapping) or set(found) != set(states):
        raise UnsupportedError(
            f"The right-hand side must return a dict with the keys {listing(states)}."
        )
    outputs = [pt.as_tensor_variable(found[name]) for name in states]
    scalars = {tensor: ps.float64(name) for name, tensor in tensors.items()}
    inputs = list(scalars.values())

    def scalar(tensor: Any) -> Any:
        return (
            scalars[tensor]
            if tensor in scalars
            else ps.constant(tensor.data[()], dtype=tensor.dtype)
        )

    for node in toposort(outputs):
        if not isinstance(node.op, Elemwise) or node.outputs[0].ndim:
            raise UnsupportedError(
                f"The right-hand side must be elementwise, but it uses {node.op}."
            )
        scalars |= zip(
            node.outputs,
            node.op.scalar_op.make_node(*map(scalar, node.inputs)).outputs,
            strict=True,
        )
    return FrozenFunctionGraph.from_io(
        inputs, [ps.cast(scalar(each), "float64") for each in outputs]
    )


def ode_template(
    *,
    states: Mapping[str, Expression],
    output: Expression,
    lags: Mapping[str, Expression] | None = None,
    bioavailabilities: Mapping[str, Expression] | None = None,
    measured_in: str | None = None,
    stiff: bool = False,
    tolerance: float = 1e-7,
    **params: Param | float,
) -> Callable[[Callable[..., Any]], Template]:
    """Turn the right-hand side of a system of ODEs into a `Template`.

    The function takes time and then, by name, the states and other arguments that it needs. It
    returns each state's derivative in a dict. The system starts at time 0, or at a subject's
    first event record. A solve that fails rejects the values that were proposed.

    Parameters
    ----------
    states
        Each state's initial value. Doses go to the states in this order: CMT 1, 2, and so on.
    output
        What is observed.
    lags, bioavailabilities
        For the doses into a state.
    measured_in
        The state whose CMT the observation records must carry, if they carry one.
    stiff
        Go straight to LSODA, which handles stiff systems. By default DOP853 is tried first.
    tolerance
        The solver's relative tolerance.
    **params
        As for `template`.

    Initial values, lags, bioavailabilities and the output are each a number, the name of an
    argument, or a function of arguments by name. The output may also use the states.

    Examples
    --------
    >>> @ode_template(states={"amount": 0}, output=lambda amount, V: amount / V,
    ...               V=Param(50, "log"), CL=Param(5, "log"))
    ... def one_compartment(time, amount, V, CL):
    ...     return {"amount": -CL / V * amount}
    """
    routes = [
        dict(states),
        dict.fromkeys(states, 0) | dict(lags or {}),
        dict.fromkeys(states, 1) | dict(bioavailabilities or {}),
    ]
    if wrong := [
        name
        for name in [*routes[1], *routes[2], *filter(None, [measured_in])]
        if name not in states
    ]:
        raise ValueError(f"{listing(wrong)} is not one of the states, {listing(states)}.")
    if not states or not 0 < tolerance < 1e-2:
        raise ValueError("An ODE needs at least one state, and a tolerance between 0 and 0.01.")
    before = [each for route in routes for each in route.values()]

    def decorate(rates: Callable[..., Any]) -> Template:
        clock, *named = _names(rates)
        others = [name for name in named if name not in states]
        for each in (*before, output):
            named += _names(each) if callable(each) else [each] if isinstance(each, str) else []
        arguments = [name for name in dict.fromkeys(named) if name not in (*states, clock)]

        def curve(time: Any, doses: Doses, **known: Any) -> Any:
            if (
                doses.schedule.doses[:, INTERVAL] > 0
            ).sum() > doses.schedule.opened_at_steady_state:
                raise UnsupportedError("SS=2 adds up doses, which only linear closed forms can do.")
            if varying := [name for name in arguments if name in doses.varying]:
                raise UnsupportedError(
                    f"{listing(varying)} changes within a subject, which an ODE's inputs may not."
                )
            doses.used.update(range(1, len(states) + 1))
            if measured_in is not None:
                doses.measured_in(list(states).index(measured_in) + 1)
            values = [
                pt.atleast_2d(pt.cast(_evaluate(each, known), "float64"))
                for each in (*before, *others)
            ]
            history = [doses.inputs[name] for name in ("time", "first", "last", "origin", "doses")]
            op = Solve(_scalar_graph(rates, list(states), others), stiff, tolerance)
            solved = op.make_node(pt.second(doses.like, values[0]), *values[1:], *history).outputs
            return _evaluate(output, known | dict(zip(states, solved, strict=True)) | {clock: time})

        defaults = inspect.signature(rates).parameters
        keywords = [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=defaults[name].default if name in defaults else inspect.Parameter.empty,
            )
            for name in ("doses", *arguments)
        ]
        curve.__signature__ = inspect.Signature([defaults[clock], *keywords])  # type: ignore[attr-defined]
        curve.__name__, curve.__doc__ = rates.__name__, rates.__doc__
        return Template(curve, params, needs_doses=False)

    return decorate
