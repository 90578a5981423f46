"""The sweep as a PyMC step method, for a generated model that has not been edited."""

from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from pmnlme.bayes.sampler.sweep import Sweep
from pmnlme.bayes.sampler.target import State, Values
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.pymc_internals import BlockedStep

type Point = dict[str, Array]


class SweepStep(BlockedStep):
    """Updates every variable of a model that was built with no transforms, by some `sweeps`.

    A draw that is to be discarded takes only `burning` sweeps. The slab values of the candidates
    that are out follow their prior whatever the data, so they are left at zero here, and drawn
    afterwards if they are wanted.
    """

    name = "sweep"
    # No move integrates a trajectory, so none diverges; ArviZ and users' scripts read the column.
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {
        "lp": (np.float64, []),
        "diverging": (bool, []),
    }

    def __init__(self, vars: Any, sweep: Sweep, sweeps: int, burning: int, **_: Any) -> None:
        self.vars, self._sweep, self.sweeps = vars, sweep, sweeps
        self._target, self._spec = sweep.target, sweep.target.spec
        population, spec = self._target.population, self._spec
        self._burning = burning
        self._places = np.argsort(self._target.order)
        self._effects = [spec.name("phi"), *map(spec.level_variable, population.levels)]
        self._names = [each.name for each in vars]
        self._state: State | None = None

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Forget the last chain."""
        super().setup_chain(rng, tune, draws)
        self._state, self._count, self.tune = None, 0, tune > 0

    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        """Only a chain's first point is read, as no other step changes it."""
        with np.errstate(all="ignore"):
            state = self._state or self.state_at(point)
            for _ in range(self._burning if self.tune else self.sweeps):
                self._count += 1
                state = self._sweep(state, self.rng, self._count)
            self._state = state
            return self.point_at(state), [{"lp": state.log_density, "diverging": False}]

    def point_at(self, state: State) -> Point:
        """The values of the model's variables."""
        spec, frame, values = self._spec, state.frame, state.values
        chosen = values.chosen()
        working = np.concatenate(
            [spec.working(values.coef[self._places], chosen), *frame.quantities]
        )
        point = spec.named(working)
        point[self._effects[0]] = state.phi[self._target.sites.random, :, 0].T
        for name, chol, own in zip(
            self._effects[1:], frame.chols[1:], values.effects[1:], strict=True
        ):
            point[name] = own @ chol.T
        for j, searched in spec.searched.items():
            dense = searched.dense(chosen[j], np.zeros(len(searched.pool.matrix)))
            point |= zip(spec.candidate_names(j), dense, strict=False)
        return {name: point[name] for name in self._names}

    def state_at(self, point: Mapping[str, Array]) -> State:
        """The inverse of `point_at`."""
        spec, target, population = self._spec, self._target, self._target.population
        chosen = {
            j: each.sparse(*map(point.__getitem__, spec.candidate_names(j)[:2]))
            for j, each in spec.searched.items()
        }
        working, regressors = (
            spec.read(point),
            target.regressors({j: x.terms for j, x in chosen.items()}),
        )
        coef = spec.coefficients(working[: len(spec.coef)], chosen)[target.order]
        coef = np.concatenate([coef, *(each.values for each in chosen.values())])
        chols = spec.factors(working)
        levels = [point[name] for name in self._effects[1:]]
        mean = population.offset + spec.shift(levels)
        np.add.at(mean.T, regressors.owner, coef[:, None] * regressors.columns)
        own = point[self._effects[0]] if len(population.random) else mean[:, :0]
        effects = [
            np.linalg.solve(chol, each.T).T
            for chol, each in zip(chols, [own - mean[:, population.random], *levels], strict=True)
        ]
        return target.locate(Values(target.variances(chols), coef, regressors, effects))
