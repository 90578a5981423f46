"""Starting values from the user and the self-starter, checked against the data."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd

from pmnlme.curves.template import Template
from pmnlme.data.doses import AMOUNT, TIME
from pmnlme.data.records import Records
from pmnlme.data.table import Data
from pmnlme.model.evaluator import Density, Evaluator
from pmnlme.model.graph import Graphs
from pmnlme.observations.at_risk import by_observation
from pmnlme.observations.outputs import Outputs
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_POOLED_ROWS = 400


def sample_subjects(rows: Records) -> Array:
    """Evenly spaced subjects that hold a few hundred observations, and some of every output."""
    count = len(rows.counts)
    wanted = min(count, max(12, count * _POOLED_ROWS // len(rows.time)))
    found = np.linspace(0, count - 1, wanted).round().astype(int)
    for output in np.setdiff1d(rows.output, rows.output[rows.rows_of(found)]):
        theirs = np.unique(rows.subject[rows.output == output])
        found = np.union1d(found, theirs[:: 1 + len(theirs) // 6])
    return found


class Pooled:
    """The fit of one curve to a sample of the subjects, with the residual set from its errors."""

    def __init__(self, graphs: Graphs, residual: Outputs, rows: Records) -> None:
        self.subjects = sample_subjects(rows)
        self.rows, self.residual = rows.take(self.subjects), residual
        self._curve = Evaluator(graphs.curve, self.rows, compiled=False)
        self.graphs, self.density = graphs, Density(graphs.density, self.rows, compiled=False)

    def curve(self, guesses: Array, shift: Array | float = 0.0) -> Array:
        """The predictions for each column of working values, plus any `shift` for each subject."""
        return self._curve(self._all(guesses) + shift)

    def between_samples(self, guesses: Array) -> Array:
        """The same, at a time between each observation and the next."""
        time = self.rows.time
        later = replace(self.rows, time=time + 0.382 * np.diff(time, append=time[-1]).clip(min=0))
        return Evaluator(self.graphs.curve, later, compiled=False)(self._all(guesses))

    def complete(self, guesses: Array) -> Array:
        """Add the residual's parameters to working values of shape (param, guess)."""
        with np.errstate(all="ignore"):
            found = self.residual.guess(self.rows, self.curve(guesses))
        added = [
            param.working(found[name] if param.start is None else param.start)
            for name, param in self.residual.params.items()
        ]
        return np.vstack([guesses, *(np.broadcast_to(row, guesses.shape[1]) for row in added)])

    def loglik(self, completed: Array) -> Array:
        """The log-likelihood of each column."""
        return self.density(self._all(completed)).sum(axis=0)

    def best(self, guesses: Array) -> Array:
        """The guess that fits best, completed."""
        completed = self.complete(guesses)
        return completed[:, np.argmax(self.loglik(completed)) if guesses.shape[1] > 1 else 0]

    def _all(self, values: Array) -> Array:
        return np.repeat(values[:, None, :], len(self.subjects), axis=1)


def find_starts(template: Template, pooled: Pooled, rows: Records) -> Array:
    """Working values, one row a start: the user's, and the self-starter's if it differs."""
    params = template.params
    given = {name: param.start for name, param in params.items() if param.start is not None}
    guessed = dict(template.starter(_profiles(rows))) if template.starter else {}
    if missing := [name for name in params if name not in given and name not in guessed]:
        raise ValueError(
            f"There is no start for {listing(missing)}. Give a rough value, as in Param(1.0), or "
            "add a self-starter with Template.with_starter."
        )
    held = {name: value for name, value in given.items() if not params[name].estimate}
    options = [guessed | given]
    if any(name in guessed and name not in held for name in given):
        options.append(given | guessed | held)
    grids = [_grid(template, option) for option in options]
    if not grids[0].size:
        raise ValueError(
            f"The self-starter of {template.name} found no values within the range of every "
            "parameter. Give starts, or the identity transform to a parameter that may be negative."
        )
    return np.array([_possible(template, pooled, rows, grid) for grid in grids if grid.size])


def _possible(template: Template, pooled: Pooled, rows: Records, grid: Array) -> Array:
    """The best guess; moved, if it makes some responses impossible and one parameter is to blame.

    A lag that starts at or after the first sample does so under proportional error.
    """
    curve = Evaluator(pooled.graphs.curve, rows, compiled=False)
    density = Density(pooled.graphs.density, rows, compiled=False)

    def everyone(values: Array) -> Array:
        return np.repeat(values[:, None, None], len(rows.counts), axis=1)

    start = pooled.best(grid)
    if np.isfinite(density(everyone(start))).all() or not np.isfinite(curve(everyone(start))).all():
        return start
    for factor in 2.0 ** np.array([-1, 1, -2, 2, -4, 4, -7, 7, -12, 12]):
        for j, param in enumerate(template.params.values()):
            moved = grid.copy()
            moved[j] = param.working(factor * param.natural(grid[j]))
            if param.estimate and np.isfinite(moved).all():
                other = pooled.best(moved)
                if (
                    np.isfinite(pooled.loglik(other[:, None]))
                    and np.isfinite(density(everyone(other))).all()
                ):
                    return other
    return start


def _grid(template: Template, natural: Mapping[str, object]) -> Array:
    working = [param.working(np.asarray(natural[k], float)) for k, param in template.params.items()]
    grid = np.array([axis.ravel() for axis in np.broadcast_arrays(*working)])
    return grid[:, np.isfinite(grid).all(axis=0)]


def _profiles(rows: Records) -> pd.DataFrame:
    """The table that a self-starter receives."""
    latest = rows.latest_dose
    basics = {"subject": rows.subject, "time": rows.time, "response": rows.response}
    dosing = {"dose": latest[:, AMOUNT], "since_dose": rows.time - latest[:, TIME]}
    if rows.outputs:
        basics["output"] = np.array(rows.outputs)[rows.output]
    return pd.DataFrame({**dosing, **rows.columns, **basics})


def refuse_rows(data: Data, where: Array, problem: str) -> None:
    """Raise an error that names the rows `where` there is a problem, if there are any."""
    if where.any():
        raise ValueError(
            f"Rows {listing(data.table.index[where])} (subjects "
            f"{listing(data.subjects[np.unique(data.rows.subject[where])])}): {problem}"
        )


def check_start(graphs: Graphs, residual: Outputs, data: Data, rows: Records, phi: Array) -> None:
    """Refuse a model that cannot describe the data at `phi`, of shape (param, subject, 1)."""
    refuse = partial(refuse_rows, data)
    curve = Evaluator(graphs.curve, rows, compiled=False)(phi)[:, 0]
    # Where follow-up opens or ends with no event, nothing reads the hazard.
    curve[np.isin(rows.output, residual.integration.outputs) & (rows.time == 0)] = 0
    refuse(
        ~np.isfinite(curve),
        "the curve is NaN or infinite at the start values. Change the starts, or give a "
        "transform that keeps each parameter in range."
        + (
            " A steady state may not exist there, as when elimination is saturated. In an ODE it "
            "also reads the times before its record: use pt.maximum(time, 0) if those mean nothing."
        )
        * bool(rows.schedule.opened_at_steady_state),
    )
    half = np.arange(1, len(curve), 2)
    half = half[(rows.time[half] != 0) | (curve[half] != 0)]
    if len(half):
        again = Evaluator(graphs.curve, rows.pick(half), compiled=False)(phi)[:, 0]
        if again.shape != half.shape or np.abs(again - curve[half]).max() > 1e-3 * abs(curve).max():
            raise ValueError(
                "The curve must be elementwise: its value at one row may not depend on other "
                "rows, as it does with sum, mean, max or indexing."
            )
    refuse(*residual.check(rows, curve))
    pointwise = Evaluator(graphs.pointwise, rows, compiled=False)
    if residual.integration.outputs:
        nodes = pointwise.rows
        wrong, problem = residual.check(
            nodes, Evaluator(graphs.curve, nodes, compiled=False)(phi)[:, 0]
        )
        refuse(by_observation(nodes, wrong.astype(int)) > 0, problem)
    logp = by_observation(pointwise.rows, pointwise(phi))[:, 0]
    refuse(
        ~np.isfinite(logp),
        f"the response is impossible under the {residual.name} observation model at the start "
        "values. Check those responses, and that the curve stays in the range that "
        "the model needs.",
    )
