"""An ODE's rows and values, sorted into initial value problems."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pmnlme.curves import cyrk_api, ode_callbacks, ode_solver
from pmnlme.curves.ode_system import System
from pmnlme.curves.sensitivities import Equations
from pmnlme.data.doses import AMOUNT, COMPARTMENT, INTERVAL
from pmnlme.runtime.arrays import Array

# Columns of `Problems.places`: its doses, its column of values, its rows, and where they go.
BEGIN, END, COLUMN, FIRST_ROW, END_ROW, TARGET = range(6)
_COARSER = 100  # the absolute tolerance of a sensitivity, against that of its state


@dataclass(frozen=True)
class Problems:
    """One problem for each column of values and each run of rows that one solve can serve.

    Problem ``p`` starts from ``initial[p]`` at time ``now[p]``. `scale` is the size that each
    state is expected to reach, which sets its absolute tolerance. Both go on with the
    sensitivities of `equations`. `routes` (column, dose, layer, 2) holds each dose's lag and
    bioavailability, and in further layers their derivatives in each direction.
    """

    system: System
    equations: Equations
    stiff: bool
    tolerance: float
    doses: Array
    routes: Array
    initial: Array
    scale: Array
    arguments: Array
    now: Array
    places: Array

    @classmethod
    def of(
        cls,
        system: System,
        equations: Equations,
        stiff: bool,
        tolerance: float,
        values: Sequence[Array],
        directions: Mapping[int, Array],
        routes: Sequence[Sequence[Array]],
        *history: Array,
    ) -> Self:
        """From the inputs of `Solve`; `directions` are numbered by their place among those."""
        time, first, last, origin, doses = history
        (count, width), size = values[0].shape, len(routes[0]) // 2
        steady = (last > first) & (np.append(doses[:, INTERVAL], 0)[first] > 0)
        opens = np.ones(count, dtype=bool)
        opens[1:] = (np.diff(last) < 0) | (np.diff(time) < 0)
        # Subjects with no dose share their dose bounds, and differ only in their values.
        for each in (first[:, None], origin[:, None], steady[:, None], *values):
            if len(each) > 1:
                opens[1:] |= (each[1:] != each[:-1]).any(axis=1)
        starts = np.flatnonzero(opens)
        ends = np.append(starts[1:], count)

        packed = np.empty((len(starts), width, len(values)))
        for at, each in enumerate(values):
            packed[..., at] = each[starts] if len(each) > 1 else each
        places = np.empty((len(starts), width, 6), dtype=np.int64)
        places[..., [BEGIN, END, FIRST_ROW, END_ROW]] = np.column_stack(
            [first[starts], last[ends - 1], starts, ends]
        )[:, None]
        places[..., COLUMN] = places[..., TARGET] = np.arange(width)
        by_dose = np.zeros((width, len(doses), len(routes), 2))
        for state in range(size):
            into = doses[:, COMPARTMENT] == state + 1
            for layer, given in enumerate(routes):
                for at, each in enumerate(given[state::size]):
                    np.copyto(by_dose[..., layer, at], each.T, where=into)

        # Only the first dose sets a scale, as the later ones depend on the rows asked for.
        dose = np.append(doses[:, AMOUNT], 0)[first[starts]] * (last[ends - 1] > first[starts])
        initial = np.zeros((len(starts), width, size + system.watched))
        initial[..., :size] = packed[..., :size]
        common = np.where(dose[:, None] > 0, dose[:, None], np.abs(initial).max(axis=2))
        scale = np.where(initial != 0, np.abs(initial), np.where(common > 0, common, 1)[..., None])
        if directions:
            initials, scales = [initial], [scale]
            for at, value in directions.items():
                initials.append(np.broadcast_to(np.arange(size) == at, initial.shape))
                # The unit of a value near zero is unknown, so its tolerance errs on the fine side.
                unit = np.fmax(np.abs(value[starts] if len(value) > 1 else value), 1)
                scales.append(_COARSER * scale / unit[..., None])
            initial, scale = np.concatenate(initials, axis=2), np.concatenate(scales, axis=2)
        now = np.broadcast_to(origin[starts, None], places.shape[:2])
        flat = (
            np.array(each.reshape(len(starts) * width, *each.shape[2:]), order="C")
            for each in (initial, scale, packed[..., size:], now, places)
        )
        return cls(system, equations, stiff, tolerance, np.array(doses, order="C"), by_dose, *flat)

    def pick(self, which: Array) -> Self:
        """These problems."""
        names = ("initial", "scale", "arguments", "now", "places")
        return replace(self, **{name: getattr(self, name)[which] for name in names})

    def at_rows(self, time: Array, last: Array, width: int) -> Array:
        """The states (state, row, column)."""
        return np.ascontiguousarray(self._solve(np.array(time), np.array(last), width)[0].T)

    def until(self, time: Array) -> tuple[Array, Array]:
        """Each problem's states at its own `time`, before any dose then, and their peaks."""
        places, row = self.places.copy(), np.arange(len(time))
        places[:, FIRST_ROW], places[:, END_ROW], places[:, TARGET] = row, row + 1, 0
        found, peaks = replace(self, places=places)._solve(time.copy(), places[:, BEGIN].copy(), 1)
        return found[0], peaks

    def _solve(self, time: Array, last: Array, width: int) -> tuple[Array, Array]:
        system, size = self.system, self.initial.shape[1]
        # LSODA often fails to notice that a ramp has made the system stiff.
        names = ["dop853"] * (not self.stiff) + ["radau" if system.ramped else "lsoda"]
        slopes = ode_callbacks.slopes(self.equations)
        solver = ode_solver.Solver(
            *cyrk_api.load(*names),
            slopes=slopes,
            address=slopes.code.address,
            regime=ode_callbacks.regime(system.regime),
            jumps=ode_callbacks.jumps(self.equations),
            size=self.equations.size,
            switches=system.regime is not None,
            moves_switches=self.equations.jumps is not None,
            moves_doses=bool(self.routes[:, :, 1:].any()),
            watched=int(system.watched),
            ramped=int(system.ramped),
            rtol=np.full(1, self.tolerance),
            atol=np.empty(size),
            peak=np.empty(size),
        )
        own = self.initial, self.scale, self.arguments, self.now, self.places
        out = np.empty((width, len(time), size))
        return out, ode_solver.solve_all(solver, *own, time, last, self.doses, self.routes, out)
