"""Look past the user's start for a better place to begin, and for mirror images of the curve."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from pmnlme.model.differences import curve_jacobian
from pmnlme.model.model import Model
from pmnlme.model.starts import Pooled
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array
from pmnlme.saem.pooled_search import PooledSearch, searchable

_HOPELESS = 1.0  # the log-likelihood for each observation by which a start may trail the best

type Mirror = Callable[[Array], Array]


@dataclass(frozen=True, eq=False)
class Starts:
    """Where SAEM begins: `points` (start, param), on the working scale.

    `twins` are none or two values of the curve's parameters that give one and the same curve,
    with two rates changing places. The side that the `preferred` start is on wins a near tie
    between such solutions, and with `keep_order` any contest.
    """

    model: Model
    points: Array
    preferred: Array
    twins: tuple[Array, ...] = ()
    keep_order: bool = False
    shift: Array | None = None  # (subject, param): what covariates add to the last point

    def means(self, subjects: int) -> Array:
        """The subjects' expected values (start, subject, param)."""
        means = np.repeat(self.points[:, None], subjects, axis=1)
        if self.shift is not None:
            means[-1, :, : self.shift.shape[1]] += self.shift
        return means

    @cached_property
    def pooled(self) -> Pooled:
        """One curve for a sample of the subjects."""
        return Pooled(self.model.graphs, self.model.observation, self.model.rows)

    def mirror(self, scales: Scales) -> Mirror | None:
        """The map from working values (..., param) to the others that give the same curve.

        The template may declare it. Between twins A and B it is ``B + J_B^+ J_A (phi - A)``, which
        is exact, and its own inverse, where rates on the log scale change places.
        """
        if self.model.template.mirror is not None:
            return self.model.template.mirrored
        if not self.twins:
            return None
        one, other = self.twins
        size, jacobian = len(one), _jacobian(self.pooled, np.array(self.twins), scales)
        turn = np.linalg.lstsq(jacobian[1], jacobian[0], rcond=1e-7)[0]
        turn *= scales.width[:size, None] / scales.width[:size]
        return lambda phi: np.concatenate(
            [other + (phi[..., :size] - one) @ turn.T, phi[..., size:]], axis=-1
        )


def _jacobian(pooled: Pooled, points: Array, scales: Scales) -> Array:
    """The pooled curve's derivatives (point, row, param), in units of `Scales.width`."""
    size = points.shape[1]
    return curve_jacobian(pooled.curve, points.T, 1e-3 * scales.unit[:size]) * scales.width[:size]


def _crosses_fold(pooled: Pooled, one: Array, other: Array, scales: Scales) -> bool:
    """Whether two rates meet on the way, where the curve's Jacobian changes its orientation."""
    jacobian = _jacobian(pooled, np.linspace(one, other, 40), scales)
    jacobian /= np.linalg.norm(jacobian, axis=1, keepdims=True) + 1e-300
    overlap = jacobian[:-1].mT @ jacobian[1:] + 1e-12 * np.eye(len(one))
    return bool((np.linalg.det(overlap) < 0).sum() % 2)


def explore(model: Model, rng: np.random.Generator) -> Starts:
    """The user's values unless hopeless, and the self-starter's or else the best pooled fit."""
    starts = Starts(model, model.starts, model.starts[0])
    if model.template.starter is not None and len(model.starts) == 1:
        return starts
    pooled = starts.pooled
    if model.template.starter is None and len(searchable(model)):
        search = PooledSearch(model, pooled)
        found = search.solutions(rng)
        (best, *others), shifts = search.values(found)
        if swapped := [x for x in others if _crosses_fold(pooled, best, x, search.scales)]:
            starts = replace(starts, twins=(best, swapped[0]))
        # The user's own start gets a run too, unless the pooled fit only refines it.
        own = starts.points[: int(search.distance(found[0]) > 0.5)]
        points = np.vstack([own, pooled.complete(best[:, None]).T])
        starts = replace(starts, points=points, shift=shifts[0])
    loglik = pooled.loglik(starts.points.T)
    hopeful = loglik >= loglik.max() - _HOPELESS * len(pooled.rows.time)
    hopeful[-1] |= starts.shift is not None
    if model.template.starter is not None and not hopeful[0]:
        # Starts that miss the data are no statement about the order of the rates.
        starts = replace(starts, preferred=starts.points[-1])
    return replace(starts, points=starts.points[hopeful])
