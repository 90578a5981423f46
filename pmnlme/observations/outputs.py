"""An observation model for each output, applied to the rows that measure it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt

from pmnlme.curves.params import Param
from pmnlme.data.records import Records
from pmnlme.observations.at_risk import Integration
from pmnlme.observations.event import CUMULATIVE
from pmnlme.observations.residual import ObservationModel, Values
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.pytensor_internals import NO_DERIVATIVE


class Output(NamedTuple):
    """One that the data measure. Its `name` is empty if the curve returns no dict."""

    number: int
    name: str
    model: ObservationModel

    def label(self, param: str) -> str:
        """The row of `summary` for one of its parameters."""
        return f"{param}[{self.name}]" if self.name else param

    def own(self, values: Values, pick: Callable[[Any], Any]) -> dict[str, Any]:
        """Its part of `Outputs.values`, under the names that its model knows."""
        names = {name: self.label(name) for name in self.model.params}
        names |= {name: name for name in self.model.columns}
        if self.model.integrated and CUMULATIVE in values:
            names[CUMULATIVE] = CUMULATIVE
        return {name: pick(values[key]) for name, key in names.items()}


@dataclass(frozen=True, eq=False)
class Outputs:
    """The methods are those of `ObservationModel`, for rows of any of the outputs.

    In NumPy each output is handed its own rows, which are the last axis. In a graph it sees all of
    them, and a mask keeps its own, so that the graph stays elementwise.
    """

    parts: Sequence[Output]
    integration: Integration

    @cached_property
    def params(self) -> dict[str, Param]:
        """By their rows of `summary`."""
        return {x.label(name): each for x in self.parts for name, each in x.model.params.items()}

    @property
    def columns(self) -> list[str]:
        """The data columns that they read."""
        return list(dict.fromkeys(name for x in self.parts for name in x.model.columns))

    @property
    def name(self) -> str:
        """The names of the kinds of model."""
        return " and ".join(dict.fromkeys(x.model.name for x in self.parts))

    @property
    def equations(self) -> list[str]:
        """One line for each output."""
        return [f"{x.name}: " * bool(x.name) + x.model.equation for x in self.parts]

    def values(self, rows: Records, phi: Array) -> dict[str, Array]:
        """The parameters and columns (..., row), from working values (..., segment, param).

        A parameter that is the same for all has one entry in place of the rows.
        """
        found = {name: rows.columns[name] for name in self.columns}
        for at, (name, param) in enumerate(self.params.items(), -len(self.params)):
            own = phi[..., at]
            shared = (own == own[..., :1]).all()
            found[name] = param.natural(own[..., :1] if shared else own[..., rows.segment])
        return found

    def split(self, rows: Records) -> Iterator[tuple[Output, Array | slice, Records]]:
        """Each output that has some of the rows, with their places and those rows."""
        for part in self.parts:
            if (own := rows.output == part.number).all():
                yield part, slice(None), rows
            elif own.any():
                yield part, np.flatnonzero(own), rows.pick(np.flatnonzero(own))

    def _each(
        self, rows: Records, values: Values, method: Callable[..., Array], *arrays: Array
    ) -> Array:
        """Gather ``method(model, rows, values, *arrays)``; NaN for an output with no model."""
        found = np.full(arrays[0].shape, np.nan)
        for part, at, own in self.split(rows):
            given = part.own(values, lambda x, at=at: x[..., at] if np.shape(x)[-1:] > (1,) else x)  # type: ignore[misc]
            found[..., at] = method(part.model, own, given, *(each[..., at] for each in arrays))
        return found

    def random(self, rows: Records, f: Array, values: Values, rng: Any) -> Array:
        """Simulated responses."""
        return self._each(rows, values, lambda x, own, v, f: x.random(f, v, rng, own), f)

    def replicate(self, rows: Records, f: Array, values: Values, rng: Any) -> Array:
        """The same, censored like the data. After ``pm.set_data``, `f` is at other rows."""
        if np.shape(f)[-1:] != rows.time.shape:
            (part,) = self.parts
            return part.model.random(f, part.own(values, np.asarray), rng)
        return rows.censor(self.random(rows, f, values, rng))[0]

    def expected(self, rows: Records, f: Array, values: Values) -> Array:
        """The curve as it is set against the responses."""
        return self._each(rows, values, lambda x, _, v, f: x.expected(f, v), f)

    def held_out(self, rows: Records, logp: Array, f: Array, values: Values) -> Array:
        """Each row's log-probability given all the others."""
        return self._each(rows, values, lambda x, own, v, *a: x.held_out(own, *a, v), logp, f)

    def iwres(self, rows: Records, f: Array, values: Values) -> Array:
        """Individual weighted residuals."""
        return self._each(rows, values, lambda x, own, v, f: x.iwres(own, f, v), f)

    def npde(self, rows: Records, simulated: Array, limits: Array, rng: Any) -> Array:
        """Normalised prediction distribution errors, decorrelated within each output."""
        found = np.empty(len(rows.time))
        for part, at, own in self.split(rows):
            found[at] = part.model.npde(own, simulated[:, at], limits[:, at], rng)
        return found

    def target(self, rows: Records) -> tuple[Array, Array]:
        """What least squares aims the curve at, and weights that put the outputs on a par."""
        target, weight = np.zeros((2, len(rows.time)))
        for part, at, own in self.split(rows):
            if np.isfinite(aim := part.model.target(own)).all():
                target[at], weight[at] = aim, 1 / (aim.std() or 1) if len(self.parts) > 1 else 1
        return target, weight

    def guess(self, rows: Records, f: Array) -> Values:
        """Rough parameters for each column of predictions (row, guess)."""
        return {
            part.label(name): value
            for part, at, own in self.split(rows)
            for name, value in part.model.guess(own, f[at]).items()
        }

    def check(self, rows: Records, f: Array | None = None) -> tuple[Array, str]:
        """The first kind of rows that cannot be described, given the curve `f` or any; and why."""
        wrong = ~np.isin(rows.output, [part.number for part in self.parts])
        if wrong.any():
            return wrong, "this output has no observation model, as the fitted data lack it."
        for part, at, own in self.split(rows):
            blank = [
                (np.isnan(own.columns[name]), f"the observation model needs {name!r}. Fill it in.")
                for name in part.model.columns
            ]
            own_check = (
                part.model.check(own) if f is None else part.model.impossible(own.response, f[at])
            )
            for where, problem in (*blank, own_check):
                if where.any():
                    wrong[at] = where
                    return wrong, problem
        return wrong, ""

    def _masks(self, rows: Records, inputs: Values) -> Iterator[tuple[Output, Records, Any]]:
        """Each output, its rows, and ``keep(value, other)``, which is `value` on those alone."""
        for part in self.parts:
            mask = pt.eq(inputs["output"][:, None], part.number) if len(self.parts) > 1 else None

            def keep(value: Any, other: Any = 1.0, mask: Any = mask) -> Any:
                return value if mask is None else pt.where(mask, value, other)

            yield part, rows.pick(np.flatnonzero(rows.output == part.number)), keep

    def log_density(self, rows: Records, inputs: Values, y: Any, f: Any, values: Values) -> Any:
        """The log-probability (row, set)."""
        found = 0
        for part, own, keep in self._masks(rows, inputs):
            logp = part.model.log_density(own, inputs, keep(y), keep(f), part.own(values, keep))
            found = keep(logp, found)
        return found

    def information_roots(
        self, rows: Records, inputs: Values, f: Any, values: Values, scores: Values, grad: Any
    ) -> tuple[Callable[[Any], Any], list[Any]]:
        """Roots of each row's information: as a map of the curve's derivative, and for `params`.

        `scores` are the derivatives of `log_density` in `params`, and under "" in `f`. The
        information is the expected one where that has a closed form. For the curve it is else the
        observed one, or the squared gradient where the log-density is straight.
        """
        by_curve, by_params, parts = 0, [], list(self._masks(rows, inputs))
        for part, own, keep in parts:
            expected = part.model.information_root(inputs, keep(f), part.own(values, keep), grad)
            root, *others = expected or [
                scores[x] for x in ("", *map(part.label, part.model.params))
            ]
            if not expected or own.censored.any():
                with suppress(*NO_DERIVATIVE):
                    second = grad(scores[""], [f])[0]
                    observed = pt.where(pt.eq(second, 0), scores[""], pt.sqrt(pt.abs(second)))
                    censored = inputs["censored"][:, None]
                    root = pt.where(censored, observed, root) if expected else observed
            by_curve = keep(root, by_curve)
            by_params += [keep(each, 0) for each in others]

        def of_curve(slope: Any) -> Any:
            found = errors = by_curve * slope
            for part, _, keep in parts:
                found = keep(part.model.decorrelate(inputs, errors, part.own(values, keep)), found)
            return found

        return of_curve, by_params


def by_output[T](given: T | Mapping[Any, T], name: str) -> T | None:
    """An output's entry in a mapping, or the one value that serves them all."""
    if not isinstance(given, Mapping):
        return given
    return next((each for key, each in given.items() if str(key) == name), None)
