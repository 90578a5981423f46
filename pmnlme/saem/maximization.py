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


class Block(NamedTuple):
    """The coefficients, or the free entries of E: the prior's terms, and the longest step."""

    score: Vector
    information: Matrix
    radius: Vector
    identity: Matrix
    ones: Vector


class Layout(NamedTuple):
    """X (param, coefficient, subject), and the matrices that pick each entry's row and column."""

    design: Matrices
    rows: Matrix
    columns: Matrix
    identity: Matrix
    ones: Vector
    least: Vector  # see `maximize`; 0 off the diagonal


def _scoring_step(score: Any, information: Any, block: Block, trust: Any) -> tuple[Any, Any]:
    """``information^-1 score`` within `trust` times the radius, and the damped information.

    Only an entry that asks for more than its radius is damped, so a variance on its way to zero
    does not hold the others back.
    """
    radius, own = trust * block.radius, product(information * block.identity, block.ones)
    damping = pt.maximum(pt.abs(score) / radius - own, 0) + 0.005 / radius**2 + 1e-12 * own
    information += block.identity * damping
    inverse = cholesky(information)[1]
    step = product(inverse, product(inverse, score), "left")
    length = pt.sqrt(product(step / radius, step / radius, "left"))
    return pt.clip(step / pt.maximum(length / 2, 1), -radius, radius), information


@kernel
def maximize(
    found: Conditional,
    excess: Matrix,
    layout: Layout,
    coef: Block,
    entries: Block,
    coef_trust: Vector,
    entry_trust: Vector,
) -> list[Any]:
    """The step and information of the coefficients, then those of the free entries of E.

    The coefficients have the score ``sum X' gradient`` and the information ``sum X' weight X``.
    With W = I - C, entry jk has the score ``sum (E[z z'] - I)_jk``, and the information
    ``sum W_jl W_km + W_jm W_kl`` with entry lm. ``sum W_jj`` stays above `least`, where the data
    can just feel the effect, or it could never grow back; a prior that pulls on it lowers that
    floor.
    """
    design, rows, columns, identity, ones, least = layout
    first = _scoring_step(
        product(design, found.gradient, "left", total=True, onto=coef.score),
        product(design, product(found.weight, design), "left", total=True, onto=coef.information),
        coef,
        coef_trust,
    )
    explained = identity - found.covariance
    felt = product(identity, explained, total=True)
    moment = product(found.centre, found.centre, "right", total=True, onto=excess) - felt
    # The excess is symmetric only on average.
    picked = (product(rows, moment) * columns + product(columns, moment) * rows) / 2
    by_row, by_column = product(rows, explained), product(columns, explained)
    jl, jm, kl, km = (product(x, y, "right") for x in (rows, columns) for y in (by_row, by_column))
    step, information = _scoring_step(
        product(picked, ones, onto=entries.score),
        product(entries.identity, jl * km + jm * kl, total=True, onto=entries.information),
        entries,
        entry_trust,
    )
    prior = pt.abs(entries.score) + product(entries.information * entries.identity, entries.ones)
    weight = product(rows, product(felt * identity, ones), onto=10 * prior)
    floor = pt.minimum(pt.sqrt(least / pt.maximum(weight, 1e-12)) - 1, _COOLING)
    return [*first, pt.maximum(step, floor), information + _GROWTH * entries.identity * (least > 0)]


class Scoring:
    """Hands a population model and its priors to `maximize`, and takes the step that it returns."""

    def __init__(self, population: PopulationModel, scales: Scales, residual: Array) -> None:
        """`residual` marks the parameters of the observation model."""
        self._population, self._count = population, len(population.owner)
        moves, width = population.theta_directions(scales)
        self._moves = moves[: self._count, : self._count]
        design = population.loading.T[:, None] * population.design @ self._moves
        rows, columns = population.entries
        self._entries = rows, columns = np.searchsorted(population.random, rows), columns
        identity = np.eye(max(len(population.random), 1))[..., None]
        least = 0.1 * np.sqrt(len(population.design)) * (rows == columns)[:, None, None]
        self._layout = Layout(
            np.ascontiguousarray(design.swapaxes(1, 2)),
            identity[rows],
            identity[columns],
            identity,
            np.ones((len(identity), 1, 1)),
            least,
        )
        logs = residual & [each.transform == "log" for each in population.params.values()]
        radius = np.where(logs[population.owner], _COOLING, width[: self._count] / 2)
        self._widest = width[self._count :] / 2
        self._blocks = [_block(radius), _block(np.full(len(rows), _COOLING))]

    def step(
        self, theta: Array, found: Conditional, excess: Array, trust: Array, prior: Prior | None
    ) -> tuple[Array, Array]:
        """The step in the coefficients and in the entries of E, and its information.

        `trust` is the share of its longest step that each may take.
        """
        blocks, bounds, count = self._blocks, None, self._count
        if prior is not None or self._population.held_omega.any():
            blocks, bounds = self._with_prior(theta, prior)
        # The floor lifts no effect past its start, or one that the data never feel would run away.
        small = np.abs(theta[count:]) < self._widest
        layout = self._layout._replace(least=self._layout.least * small[:, None, None])
        coef, first, entries, second = maximize(
            found,
            excess,
            layout,
            *blocks,
            trust[:count, None, None],
            trust[count:, None, None],
        )
        step, information = np.append(coef, entries), np.zeros((len(theta),) * 2)
        information[:count, :count], information[count:, count:] = first[..., 0], second[..., 0]
        return (step if bounds is None else bounds.nearest(step, information)), information

    def _with_prior(self, theta: Array, prior: Prior | None) -> tuple[list[Block], Bounds | None]:
        """The priors' scores and curvatures, and a curvature that holds a standard deviation."""
        population, (rows, columns), count = self._population, self._entries, self._count
        moves, chol = np.zeros((len(theta),) * 2), population.unpack(theta)[1]
        gradient, hessian, bounds = prior(theta) if prior else (0 * theta, 0 * moves, None)
        moves[:count, :count] = self._moves
        moves[count:, count:] = chol[population.entries[0]][:, rows] * (columns[:, None] == columns)
        score, information = gradient @ moves, -moves.T @ hessian @ moves
        for j in np.flatnonzero(population.held_omega):
            along = (theta[count:] * (population.entries[0] == j)) @ moves[count:]
            along /= population.held_omega[j] ** 2
            information += 1e8 * len(population.design) * np.outer(along, along)
        # Held below its estimate, a standard deviation has more information than expected: by three
        # times its score, which balances the prior's.
        pull = np.append(np.zeros(count), rows == columns) * (-score).clip(min=0)
        information += 3 * np.diag(pull)
        # A prior that curves upward there still must not turn the step around.
        return [
            Block(score[at, None, None], _magnitude(information[at, at])[..., None], *block[2:])
            for block, at in zip(self._blocks, (slice(count), slice(count, None)), strict=True)
        ], bounds and Bounds(bounds.normals @ moves, bounds.slack)

    def take(self, step: Array, coef: Array, chol: Array) -> tuple[Array, Array, Array, Array]:
        """The new coefficients and factor, the shift in the subjects' means, and ``I + E``."""
        expansion, own = self._layout.identity.copy(), step[: self._count]
        expansion[*self._entries, 0] += step[self._count :]
        chol, held = chol @ expansion[..., 0], self._population.held_omega
        for j in np.flatnonzero(held):
            chol[j] *= held[j] / np.linalg.norm(chol[j])
        return coef + self._moves @ own, chol, (own @ self._layout.design)[:, None], expansion


def _block(radius: Array) -> Block:
    identity, ones = np.eye(len(radius))[..., None], np.ones((len(radius), 1, 1))
    return Block(0 * ones, 0 * identity, radius[:, None, None], identity, ones)


def _magnitude(matrix: Array) -> Array:
    """A symmetric matrix with its eigenvalues made positive."""
    if not matrix.any():
        return np.zeros(matrix.shape)
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    return eigenvectors * np.abs(eigenvalues) @ eigenvectors.T
