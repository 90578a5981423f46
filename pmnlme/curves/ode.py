"""Templates whose curve is the solution of ordinary differential equations."""

import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from pytensor.graph import Apply
from pytensor.link.numba.dispatch.basic import generate_fallback_impl, numba_funcify

from pmnlme.curves.dose_op import DoseOp
from pmnlme.curves.dosing import Doses
from pmnlme.curves.ode_system import System
from pmnlme.curves.params import Param
from pmnlme.curves.sensitivities import Equations, sensitivity_equations
from pmnlme.curves.template import Template
from pmnlme.curves.tracing import UnsupportedError
from pmnlme.data.doses import INTERVAL
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

type Expression = float | str | Callable[..., Any]

_STEP = 1e-4  # of a central difference, relatively


class Solve(DoseOp):
    """The states at each row, given initial states, arguments, lags and bioavailabilities."""

    __props__ = ("system", "stiff", "tolerance", "varied")
    history = ("time", "first", "last", "origin", "doses")

    def __init__(self, system: System, stiff: bool, tolerance: float) -> None:
        self.system, self.stiff, self.tolerance = system, stiff, tolerance
        self.n_amounts = len(system.rates.outputs) - system.watched
        self.n_values = self.n_amounts + system.n_arguments
        self.n_routes = 2 * self.n_amounts

    def perform(self, node: Apply, inputs: Sequence[Any], output_storage: Any) -> None:
        """Solve for every subject and every column of values."""
        moved = tuple(
            at - self.n_amounts if self.n_amounts <= at < self.n_values else -1
            for at in self.directions(inputs)
        )
        if equations := sensitivity_equations(self.system, moved):
            found = list(self._solve(inputs, equations, self.tolerance)[: len(output_storage)])
        else:
            found = self._by_differences(inputs)
        for storage, each in zip(output_storage, found, strict=True):
            storage[0] = each

    def _solve(self, inputs: Sequence[Any], equations: Equations, tolerance: float) -> Array:
        """The states and then their sensitivities, by row and column."""
        from pmnlme.curves.ode_problems import Problems
        from pmnlme.curves.steady_state import settle

        values, (time, _, last, *_) = inputs[: self.n_values], self._history(inputs)
        directions = self.directions(inputs)[: equations.n_directions]
        routes = [inputs[self.n_values : self.n_values + self.n_routes]]
        routes += [inputs[at + 1 :][: self.n_routes * (at >= self.n_read)] for at in directions]
        problems = Problems.of(
            self.system,
            equations,
            self.stiff,
            tolerance,
            values,
            {at: inputs[at] for at in directions},
            routes,
            *self._history(inputs),
        )
        return settle(problems).at_rows(time, last, values[0].shape[1])

    def _history(self, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[self.n_values + self.n_routes : self.n_read]

    def _by_differences(self, inputs: Sequence[Any]) -> list[Array]:
        """The states and central differences, for a system with no sensitivity equations.

        A state may rest on a threshold, where no jump condition holds. A parameter moves by a share
        of its value. If that is lost in the solver's error, it is near zero, and the step grows.
        """
        plain = Equations(self.system.rates, len(self.system.rates.outputs))
        time, first, _, _, doses = self._history(inputs)
        dose_row = np.searchsorted(first, np.arange(len(doses)), side="right") - 1
        opens = (np.diff(first, prepend=-1) != 0) | (np.diff(time, prepend=np.inf) < 0)
        starts, period = np.flatnonzero(opens), np.cumsum(opens) - 1

        def moved(at: int, step: Array) -> Array:
            changed = list(inputs)
            changed[at] = inputs[at] + step
            for route in range(self.n_routes if at >= self.n_read else 0):
                change = step[dose_row] * inputs[at + 1 + route]
                changed[self.n_values + route] = inputs[self.n_values + route] + change
            return self._solve(changed, plain, max(self.tolerance / 100, 1e-13))[: self.n_amounts]

        states = self._solve(inputs, plain, self.tolerance)[: self.n_amounts]
        found, peak = list(states), np.maximum.reduceat(np.abs(states), starts, axis=1)
        for at in self.directions(inputs):
            step = _STEP * np.maximum(np.abs(np.broadcast_to(inputs[at], states[0].shape)), 1e-12)
            while True:
                up, down = moved(at, step), moved(at, -step)
                change = np.maximum.reduceat(np.abs(up - down), starts, axis=1)
                lost = ~(change > _STEP / 30 * peak).any(axis=0)[period] & (step < _STEP / 10)
                if not lost.any():
                    break
                step = np.where(lost, np.minimum(100 * step, _STEP), step)
            slope = (up - down) / (2 * step)
            if (edge := np.isnan(down) & ~np.isnan(up)).any():  # a lag of zero can only rise
                slope = np.where(edge, (up - moved(at, 0 * step)) / step, slope)
            found += list(slope)
        return found


@numba_funcify.register(Solve)
def _compile(op: Solve, node: Apply, **kwargs: Any) -> Any:
    # Python is entered once for all subjects, so PyTensor's warning about its cost does not apply.
    with warnings.catch_warnings(action="ignore"):
        return generate_fallback_impl(op, node)


def _names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def _arguments(expression: Any) -> list[str]:
    if callable(expression):
        return _names(expression)
    return [expression] if isinstance(expression, str) else []


def _evaluate(expression: Expression, known: Mapping[str, Any]) -> Any:
    if callable(expression):
        return expression(**{name: known[name] for name in _names(expression)})
    return known[expression] if isinstance(expression, str) else np.float64(expression)


def ode_template(
    *,
    states: Mapping[str, Expression],
    output: Expression | Mapping[Any, Expression],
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
    first event record. A prediction keeps the fitted start. The solver stops wherever the function
    switches in time. A solve that fails, or a steady state that does not exist, rejects the values
    that were proposed.

    Parameters
    ----------
    states
        Each state's initial value. Doses go to the states in this order: CMT 1, 2, and so on.
    output
        What is observed, or a dict of several outputs by name.
    lags, bioavailabilities
        For the doses into a state. They read the time and the columns of each dose's record.
    measured_in
        The state whose CMT the observation records must carry, if they carry one.
    stiff
        Go straight to a method for stiff systems. By default DOP853 is tried first.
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
    outputs = {str(key): x for key, x in output.items()} if isinstance(output, Mapping) else {}
    compartments: dict[str, int] = {}
    for name, each in outputs.items():
        read = [name] if name in states else [x for x in _arguments(each) if x in states]
        compartments |= {name: list(states).index(read[0]) + 1} if len(read) == 1 else {}

    def decorate(rates: Callable[..., Any]) -> Template:
        clock, *named = _names(rates)
        others = [name for name in named if name not in states]
        for each in (*before, output, *outputs.values()):
            named += _arguments(each)
        arguments = [name for name in dict.fromkeys(named) if name not in (*states, clock)]

        def curve(time: Any, doses: Doses, **known: Any) -> Any:
            if (
                doses.schedule.doses[:, INTERVAL] > 0
            ).sum() > doses.schedule.opened_at_steady_state:
                raise UnsupportedError("SS=2 adds up doses, which only linear closed forms can do.")
            doses.used.update(range(1, len(states) + 1))
            if measured_in is not None:
                doses.measured_in(list(states).index(measured_in) + 1)
            origin = known | {clock: doses.inputs["origin"][:, None]}
            values = [_evaluate(each, origin) for each in (*states.values(), *others)]
            doses.require_constant(values, "an ODE's right-hand side or initial values")
            known[clock] = time
            by_dose = [_evaluate(each, known) for each in before[len(states) :]]
            op = Solve(System.trace(rates, list(states), others), stiff, tolerance)
            solved = doses.apply(op, values, by_dose)
            known |= zip(states, solved, strict=True)
            if isinstance(output, Mapping):
                return {name: _evaluate(each, known) for name, each in outputs.items()}
            return _evaluate(output, known)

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
        return Template(curve, params, needs_doses=False, compartments=compartments)

    return decorate
