"""Standard errors and intervals from the observed Fisher information."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import null_space

from pmnlme.likelihood.collapse import vanishing_effects
from pmnlme.likelihood.maximum import Maximum
from pmnlme.model.estimates import PointEstimate
from pmnlme.model.model import Model
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array

_Z = 1.959963984540054  # 95% intervals
_SINGULAR = 1e-6  # an eigenvalue of the information, scaled to a unit diagonal


@dataclass(frozen=True)
class Uncertainty:
    """The table of estimates, the point with its covariance, and what the data cannot pin down."""

    table: pd.DataFrame
    point: PointEstimate
    unidentified: tuple[str, ...]
    collapsed: tuple[str, ...]
    dependent: tuple[str, ...]


def assess(model: Model, maximum: Maximum) -> Uncertainty:
    """Invert the information, leaving out and naming its singular directions."""
    population, theta = maximum.population, maximum.theta
    # The work is done along moves that follow any ridge, each about one standard error long.
    moves = maximum.marginal.directions[0]
    moves = moves / (np.sqrt(np.abs(np.diag(moves.T @ maximum.point.hessian @ moves))) + 1e-150)
    scaled = -moves.T @ maximum.point.hessian @ moves
    flat = _curve_null_space(model, maximum) / np.diag(moves)[:, None]
    rest = null_space(flat.T) if flat.size else np.eye(len(theta))
    eigenvalues, eigenvectors = np.linalg.eigh(rest.T @ scaled @ rest)
    sound, eigenvectors = eigenvalues > _SINGULAR, rest @ eigenvectors
    root = eigenvectors[:, sound] / np.sqrt(eigenvalues[sound])
    covariance = (moves @ root) @ (moves @ root).T
    flat = np.hstack([flat / np.linalg.norm(flat, axis=0), eigenvectors[:, ~sound]])

    jacobian = population.jacobian(theta) @ moves
    se = np.linalg.norm(jacobian @ root, axis=1)
    unknown = np.linalg.norm(jacobian @ flat, axis=1) > 0.02 * np.linalg.norm(jacobian, axis=1)

    # The variances of parameters that cannot be told apart cannot be either.
    omega = population.where("omega")
    tied = [
        j
        for at in population.where("typical")
        if unknown[at]
        for j in population.quantities[at].params
    ]
    if len(variances := population.where("omega", on=tied)) > 1:
        unknown[variances] = True
    collapsed, dependent = vanishing_effects(
        maximum, np.linalg.norm(moves @ root, axis=1), unknown[omega]
    )
    working, singular = population.working_values(theta), population.where("corr", on=dependent)
    edge = np.zeros(len(theta), dtype=bool)
    edge[singular] = np.abs(working[singular]) > 0.999
    edge[population.where("corr", on=collapsed)] = True
    table = _table(population, working, np.where(unknown | edge, np.nan, se))
    table.loc[edge, ["lower", "upper"]] = -1.0, 1.0
    names = (tuple(population.names[j] for j in each) for each in (collapsed, dependent))
    table.loc[~population.estimated, ["se", "lower", "upper"]] = np.nan
    point = PointEstimate.labelled(population.theta_labels, theta, covariance)
    return Uncertainty(
        table, point, tuple(table.index[unknown & ~edge & population.estimated]), *names
    )


def _curve_null_space(model: Model, maximum: Maximum) -> Array:
    """Sums of the moves of theta (columns) that leave every typical curve as it is.

    The information shows these only at the exact maximum; the curve shows them anywhere.
    """
    population, size = maximum.population, len(model.template.params)
    coef, scales = population.where("typical", "beta"), maximum.marginal.scales
    moves = maximum.marginal.directions[0][np.ix_(coef, coef)]
    along, width = scales.directions(np.arange(size))
    step = 1e-2 * maximum.point.steps[:size] * width / scales.width[:size]
    nudges = np.eye(len(model.params), size) @ along * step
    phi = maximum.integrals.mean.T[:, :, None] + np.hstack([nudges, -nudges])[:, None]
    up, down = np.split(np.nan_to_num(model.curve(model.rows)(phi)), 2, axis=1)
    sensitivity = (up - down) / step
    sensitivity /= (
        np.linalg.norm(sensitivity / (np.linalg.norm(sensitivity, axis=0) + 1e-150), axis=1)[
            :, None
        ]
        + 1e-6
    )
    local = np.add.reduceat(sensitivity[:, :, None] * sensitivity[:, None], model.rows.starts)
    # How each move changes each subject's parameters, counted along the curve's own directions.
    acts = np.linalg.solve(along, population.by_coefficient(np.eye(size, len(model.params))))
    change = (acts * population.design[:, None]) @ moves
    gram = np.tensordot(change, local @ change, axes=([0, 1], [0, 1]))
    # A prior pins down what the curve cannot.
    moving = np.setdiff1d(np.flatnonzero(np.diag(gram) > 0), maximum.marginal.log_prior.at)
    norm = np.sqrt(np.diag(gram))[moving]
    eigenvalues, eigenvectors = np.linalg.eigh(gram[np.ix_(moving, moving)] / norm[:, None] / norm)
    directions = np.zeros((population.size, (eigenvalues < 1e-10).sum()))
    directions[moving] = eigenvectors[:, eigenvalues < 1e-10] / norm[:, None]
    return directions


def _table(population: PopulationModel, working: Array, se: Array) -> pd.DataFrame:
    """Wald intervals, each on a scale that keeps it within the quantity's range."""
    sides = np.array([[-_Z], [_Z]])
    omega, corr = population.where("omega"), population.where("corr")
    bounds = population.natural_values(working + sides * se)
    relative = se[omega] / working[omega]
    logged = working[omega] * np.exp(sides * relative)
    bounds[:, omega] = np.where(relative < 0.5, logged, bounds[:, omega].clip(min=0))
    bounds[:, corr] = np.tanh(
        np.arctanh(working[corr]) + sides * se[corr] / (1 - working[corr] ** 2)
    )
    up, down = population.natural_values(working + np.array([[1e-4], [-1e-4]]) * se)
    columns = {
        "estimate": population.natural_values(working),
        "se": (up - down) / 2e-4,
        "lower": bounds[0],
        "upper": bounds[1],
    }
    return pd.DataFrame(columns, index=pd.Index(population.labels, name="quantity"))
