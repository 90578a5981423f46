"""The maximisation step: Fisher scoring in the linear mixed model that the statistics define.

EM climbs as if the random effects had been seen, and crawls where the data say little about them.
Scoring uses the information that is really there. The Cholesky factor of Omega moves by
``chol (I + E)``, with E triangular, which is a parameter expansion (Liu, Rubin and Wu 1998): it
keeps Omega positive, and a variance of any size can shrink or grow by the same factor in a step.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.linalg import block_diag

from pmnlme.model.log_prior import Bounds
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import kernel
from pmnlme.saem.algebra import Matrices, Matrix, Vector, cholesky, product
from pmnlme.saem.statistics import Conditional

# The most by which a standard deviation changes in a step, the residual's too. Falling slowly from
# a wide start anneals the run.
_COOLING = 0.25
# Added to a standard deviation's information where a step is judged. One that is small has next to
# none, and must not pass for settled while it still grows.
_GROWTH = 20.0

type Prior = Callable[[Array], tuple[Array, Array, Bounds | None]]  # gradient and Hessian in theta


class Layout(NamedTuple):
    """A step holds the coefficients and then the free entries of E; these matrices pick them out.

    `design` is X (param, coefficient, subject). `rows` and `columns` pick each entry's row and
    column. `alike` marks the pairs of places that are both coefficients or both entries.
    """

    design: Matrices
    coef: Matrix
    entries: Matrix
    rows: Matrix
    columns: Matrix
    alike: Matrix
    identity: Matrix
    effect_identity: Matrix
    effect_ones: Vector
    least: Vector  # see `maximize`; 0 but on the diagonal of E
    widest: Vector


class Penalty(NamedTuple):
    """The priors' score and information, and how hard they pull on each place of the step.

    `scatter` is the score of a Wishart prior, as a matrix like E.
    """

    score: Vector
    information: Matrix
    pull: Vector
    scatter: Matrix


def _scoring_step(score: Any, information: Any, radius: Any, layout: Layout) -> tuple[Any, Any]:
    """``information^-1 score`` within the radius, and the damped information.

    Only an entry that asks for more than its radius is damped, so a variance on its way to zero
    does not hold the others back.
    """
    damping = pt.maximum(pt.abs(score) / radius - information, 1e-12 * information)
    information += layout.identity * (damping + 0.005 / radius**2)
    inverse = cholesky(information)[1]
    step = product(inverse, product(inverse, score), "left")
    length = pt.sqrt(product(layout.alike, (step / radius) ** 2))
    return pt.clip(step / pt.maximum(length / 2, 1), -radius, radius), information


@kernel
def maximize(
    found: Conditional,
    excess: Matrix,
    theta: Vector,
    radius: Vector,
    layout: Layout,
    prior: Penalty,
) -> list[Any]:
    """The step in the coefficients and in the free entries of E, and its information.

    The coefficients have the score ``sum X' gradient`` and the information ``sum X' weight X``.
    With W = I - C, entry jk has the score ``sum (E[z z'] - I)_jk``, and the information
    ``sum W_jl W_km + W_jm W_kl`` with entry lm. ``sum W_jj`` stays above `least`, where the data
    can just feel the effect, or it could never grow back; a prior that pulls on it lowers that
    floor.
    """
    design, coef, entries, rows, columns, _, _, identity, ones, least, widest = layout
    explained = product(identity, found.covariance, onto=identity, sign=-1)
    moment = product(identity, prior.scatter, onto=excess)
    moment = product(found.centre, found.centre, "right", total=True, onto=moment)
    moment = product(identity, explained, total=True, onto=moment, sign=-1)
    by_row, by_column = product(rows, explained), product(columns, explained)
    # The excess is symmetric only on average.
    picked = product(rows, moment, onto=product(rows, moment, "right")) * columns / 2
    jl, jm, kl, km = (product(x, y, "right") for x in (rows, columns) for y in (by_row, by_column))

    score = product(coef, product(design, found.gradient, "left", total=True), onto=prior.score)
    score = product(entries, product(picked, ones), onto=score)
    first = product(design, product(found.weight, design), "left", total=True)
    second = product(entries, jl * km + jm * kl, total=True)
    information = product(product(coef, first), coef, "right", onto=prior.information)
    information = product(second, entries, "right", onto=information)
    step, information = _scoring_step(score, information, radius, layout)

    felt = product(product(rows, explained, total=True) * rows, ones)
    weight = pt.maximum(product(entries, felt, onto=prior.pull), 1e-12)
    # The floor lifts no effect past its start, or one that the data never feel would run away.
    small = pt.abs(theta) < widest
    floor = pt.where(small, pt.minimum(pt.sqrt(least / weight) - 1, _COOLING), -np.inf)
    return [pt.maximum(step, floor), information + layout.identity * (_GROWTH * small)]


class Scoring:
    """A population model and its priors as `maximize` reads them, and the taking of its step."""

    def __init__(self, population: PopulationModel, scales: Scales, residual: Array) -> None:
        """`residual` marks the parameters of the observation model."""
        self._population, self._held = population, np.flatnonzero(population.held_omega)
        self._count = count = len(population.owner)
        moves, width = population.theta_directions(scales)
        self._moves = moves[:count, :count]
        design = population.loading.T[:, None] * population.design @ self._moves
        rows, columns = population.entries
        self._entries = rows, columns = np.searchsorted(population.random, rows), columns
        self._diagonal = np.append(np.zeros(count), rows == columns)[:, None, None]
        effects, places = (
            np.eye(n)[..., None] for n in (max(len(population.random), 1), len(width))
        )
        is_entry = np.arange(len(width)) >= count
        self.layout = Layout(
            np.ascontiguousarray(design.swapaxes(1, 2)),
            places[:, :count].copy(),
            places[:, count:].copy(),
            effects[rows],
            effects[columns],
            (is_entry[:, None] == is_entry)[..., None] * 1.0,
            places,
            effects,
            np.ones((len(effects), 1, 1)),
            0.1 * np.sqrt(len(population.design)) * self._diagonal,
            width[:, None, None] / 2 * self._diagonal,
        )
        self._spread = np.zeros((*effects.shape, len(width)))  # takes a step to E
        self._spread[rows, columns, 0, is_entry] = 1
        logs = residual & [each.transform == "log" for each in population.params.values()]
        self.radius = np.full(len(width), _COOLING)  # the longest step
        self.radius[:count] = np.where(logs[population.owner], _COOLING, width[:count] / 2)
        self._flat = Penalty(0 * self._diagonal, 0 * places, 0 * self._diagonal, 0 * effects)

    def wishart(self, freedom: float) -> Penalty:
        """The information of a Wishart prior on the precision, whose `scatter` is still to add."""
        own = 3 * freedom * self._diagonal
        return self._flat._replace(information=self.layout.identity * own, pull=10 * own)

    def penalty(
        self, theta: Array, prior: Prior | None, base: Penalty
    ) -> tuple[Penalty, Bounds | None]:
        """`base` plus the user's priors, and a curvature that holds a standard deviation."""
        if prior is None and not len(self._held):
            return base, None
        population, (rows, columns), count = self._population, self._entries, self._count
        moves, chol = np.zeros((len(theta),) * 2), population.unpack(theta)[1]
        gradient, hessian, bounds = prior(theta) if prior else (0 * theta, 0 * moves, None)
        moves[:count, :count] = self._moves
        moves[count:, count:] = chol[population.entries[0]][:, rows] * (columns[:, None] == columns)
        score, information = gradient @ moves, -moves.T @ hessian @ moves
        for j in self._held:
            along = (theta[count:] * (population.entries[0] == j)) @ moves[count:]
            along /= population.held_omega[j] ** 2
            information += 1e8 * len(population.design) * np.outer(along, along)
        # Held below its estimate, a standard deviation has more information than expected: by three
        # times its score, which balances the prior's.
        information += 3 * np.diag(self._diagonal.ravel() * (-score).clip(min=0))
        # A prior that curves upward there still must not turn the step around.
        information = block_diag(
            _magnitude(information[:count, :count]), _magnitude(information[count:, count:])
        )
        return Penalty(
            score[:, None, None],
            base.information + information[..., None],
            base.pull + 10 * (np.abs(score) + np.diag(information))[:, None, None],
            base.scatter,
        ), bounds and Bounds(bounds.normals @ moves, bounds.slack)

    def take(self, step: Array, coef: Array, chol: Array) -> tuple[Array, Array, Array, Array]:
        """The new coefficients and factor, the shift in the subjects' means, and ``I + E``."""
        expansion, own = self.layout.effect_identity + self._spread.dot(step), step[: self._count]
        chol = chol.dot(expansion[..., 0])
        for j in self._held:
            chol[j] *= self._population.held_omega[j] / np.linalg.norm(chol[j])
        return coef + self._moves.dot(own), chol, (own @ self.layout.design)[:, None], expansion


def _magnitude(matrix: Array) -> Array:
    """A symmetric matrix with its eigenvalues made positive."""
    if not matrix.any():
        return np.zeros(matrix.shape)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.abs(eigenvalues) @ eigenvectors.T
