"""Standard errors and intervals from the observed Fisher information."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from pmnlme.data.cells import Array
from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.model import Model
from pmnlme.model.structure import Structure

_Z = 1.959963984540054  # 95% intervals
_SINGULAR = 1e-6  # an eigenvalue of the information, scaled to a unit diagonal


@dataclass(frozen=True)
class Uncertainty:
    """The table of estimates, the covariance of theta, and what the data cannot pin down."""

    table: pd.DataFrame
    covariance: Array
    unidentified: tuple[str, ...]
    collapsed: tuple[str, ...]


def assess(model: Model, maximum: Maximum) -> Uncertainty:
    """Invert the information, leaving out and naming its singular directions."""
    structure, theta = maximum.structure, maximum.theta
    information = -maximum.point.hessian
    scale = np.sqrt(np.abs(np.diag(information))) + 1e-150
    scaled = information / scale[:, None] / scale
    flat = _curve_null_space(model, maximum) * scale[:, None]
    rest = null_space(flat.T) if flat.size else np.eye(len(theta))
    strength, axes = np.linalg.eigh(rest.T @ scaled @ rest)
    sound, axes = strength > _SINGULAR, rest @ axes
    covariance = (axes[:, sound] / strength[sound]) @ axes[:, sound].T / scale[:, None] / scale
    flat = np.hstack([flat / np.linalg.norm(flat, axis=0), axes[:, ~sound]])

    steps = np.minimum(1e-5 / scale, 1e-5 * np.abs(theta) + 1e-9 / scale)
    jacobian = structure.jacobian(theta, np.maximum(steps, 1e-11 * np.abs(theta)))
    se = np.sqrt(np.einsum("ap,pq,aq->a", jacobian, covariance, jacobian))
    along = np.linalg.norm(jacobian / scale @ flat, axis=1)
    unknown = along > 0.02 * np.linalg.norm(jacobian / scale, axis=1)

    # The variances of parameters that cannot be told apart cannot be either.
    first, last = len(structure.owner), len(structure.owner) + len(structure.random)
    tied = np.isin(
        structure.random, structure.owner[: structure.n_typical][unknown[: structure.n_typical]]
    )
    unknown[first:last] |= tied & (tied.sum() > 1)
    collapsed = _collapsed(maximum)
    working = structure.working_values(theta)
    edge = np.zeros(len(theta), dtype=bool)
    edge[last:] = np.isin(structure.pairs, collapsed).any(axis=0) | (np.abs(working[last:]) > 0.999)
    table = _table(structure, working, np.where(unknown | edge, np.nan, se))
    table.loc[edge, ["lower", "upper"]] = -1.0, 1.0
    names = tuple(structure.names[j] for j in collapsed)
    return Uncertainty(table, covariance, tuple(table.index[unknown & ~edge]), names)


def _curve_null_space(model: Model, maximum: Maximum) -> Array:
    """Directions of theta (columns) that leave every subject's typical curve as it is.

    The information shows these only at the exact maximum; the curve shows them anywhere.
    """
    structure, size = maximum.structure, len(model.template.params)
    steps = np.diag(1e-2 * maximum.point.steps)[:, :size]
    phi = maximum.integrals.mean.T[:, :, None] + np.hstack([steps, -steps])[:, None]
    up, down = np.split(np.nan_to_num(model.curve(model.rows)(phi)), 2, axis=1)
    slope = (up - down) / np.diag(steps)
    slope /= (
        np.linalg.norm(slope / (np.linalg.norm(slope, axis=0) + 1e-150), axis=1)[:, None] + 1e-6
    )
    local = np.zeros(maximum.point.surrogate.weight.shape)
    local[:, :size, :size] = np.add.reduceat(slope[:, :, None] * slope[:, None], model.rows.starts)
    gram = structure.contract(local[:, 0], local)[1]
    # A prior pins down what the curve cannot.
    moving = np.setdiff1d(np.flatnonzero(np.diag(gram) > 0), maximum.surface.log_prior.at)
    norm = np.sqrt(np.diag(gram))[moving]
    strength, axes = np.linalg.eigh(gram[np.ix_(moving, moving)] / norm[:, None] / norm)
    directions = np.zeros((structure.size, (strength < 1e-10).sum()))
    directions[moving] = axes[:, strength < 1e-10] / norm[:, None]
    return directions


def _collapsed(maximum: Maximum) -> Array:
    """The parameters whose random effect the data cannot tell from none, given the others."""
    random, chol = maximum.structure.random, maximum.integrals.chol
    share = np.diag(chol[random]) ** 2 * maximum.point.surrogate.informed[random]
    return random[share < min(0.25, 3 / np.sqrt(len(maximum.levels)))]


def _table(structure: Structure, working: Array, se: Array) -> pd.DataFrame:
    """Wald intervals, each on a scale that keeps it within the quantity's range."""
    sides = np.array([[-_Z], [_Z]])
    first, last = len(structure.owner), len(structure.owner) + len(structure.random)
    bounds = structure.natural_values(working + sides * se)
    sd, relative = working[first:last], se[first:last] / working[first:last]
    logged = sd * np.exp(sides * relative)
    bounds[:, first:last] = np.where(relative < 0.5, logged, bounds[:, first:last].clip(min=0))
    corr = working[last:]
    bounds[:, last:] = np.tanh(np.arctanh(corr) + sides * se[last:] / (1 - corr**2))
    up, down = structure.natural_values(working + np.array([[1e-4], [-1e-4]]) * se)
    columns = {
        "estimate": structure.natural_values(working),
        "se": (up - down) / 2e-4,
        "lower": bounds[0],
        "upper": bounds[1],
    }
    return pd.DataFrame(columns, index=pd.Index(structure.labels, name="quantity"))
