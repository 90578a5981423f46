"""Standard errors and intervals from the observed Fisher information."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.linalg import null_space
from scipy.special import chdtri, ndtr, stdtrit

from pmnlme.likelihood.collapse import vanishing_effects
from pmnlme.likelihood.information import observed_hessian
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
    omegas: Array  # the standard deviations, and with levels then draws from their intervals' law


def assess(model: Model, maximum: Maximum) -> Uncertainty:
    """Invert the information, leaving out and naming its singular directions."""
    population, theta = maximum.population, maximum.theta
    # The work is done along moves that follow any ridge, each about one standard error long.
    moves, hessian = maximum.marginal.directions[0], observed_hessian(maximum)
    moves = moves / (np.sqrt(np.abs(np.diag(moves.T @ hessian @ moves))) + 1e-150)
    scaled = -moves.T @ hessian @ moves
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
    for term in population.random_terms:
        if len(variances := population.where("omega", on=tied, level=term.name)) > 1:
            unknown[variances] = True
    collapsed, dependent = vanishing_effects(
        maximum, np.linalg.norm(moves @ root, axis=1), unknown[omega]
    )
    working, edge = population.working_values(theta), np.zeros(len(theta), dtype=bool)
    for each in (*dependent, *collapsed):
        own = population.where("corr", on=each.params, level=each.level)
        edge[own] |= each in collapsed or np.abs(working[own]) > 0.999
    table = _table(population, working, np.where(unknown | edge, np.nan, se))
    omegas = working[None, omega]
    if population.levels:
        omegas = np.vstack(
            [omegas, _omega_draws(population, working[omega], (jacobian @ root)[omega])]
        )
    table.loc[edge, ["lower", "upper"]] = -1.0, 1.0
    names = [tuple(x.label[len("omega[") : -1] for x in each) for each in (collapsed, dependent)]
    table.loc[~population.estimated, ["se", "lower", "upper"]] = np.nan
    point = PointEstimate.labelled(population.theta_labels, theta, covariance)
    return Uncertainty(
        table,
        point,
        tuple(table.index[unknown & ~edge & population.estimated]),
        names[0],
        names[1],
        omegas,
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
    rows = model.observation.integration.with_nodes(model.rows)
    up, down = np.split(np.nan_to_num(model.curve(rows)(phi), posinf=0), 2, axis=1)
    sensitivity = (up - down) / step
    sensitivity /= (
        np.linalg.norm(sensitivity / (np.linalg.norm(sensitivity, axis=0) + 1e-150), axis=1)[
            :, None
        ]
        + 1e-6
    )
    local = np.add.reduceat(sensitivity[:, :, None] * sensitivity[:, None], rows.starts)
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


def _groups(population: PopulationModel) -> Array:
    """For each quantity that rests on a level, its groups and the coefficients that they bear."""
    found = np.zeros((2, population.size))
    for term in sorted(population.levels, key=lambda each: -each.grouping.rank):
        for j in term.random:
            own = population.where("typical", "beta", on=[j])
            own = own[[term.grouping.groups.determines(population.design[:, at]) for at in own]]
            own = own if term.grouping.kinship is None else own[:0]  # relatives are no sample
            at = np.append(own, population.where("omega", on=[j], level=term.name))
            found[:, at] = [[term.grouping.rank], [len(own)]]
    return found


def _omega_quantiles(population: PopulationModel, sd: Array, se: Array, z: Array) -> Array:
    """The bounds of the standard deviations that lie `z` normal deviates out.

    The subject's is taken to be normal on the log scale, if it is over two errors from zero. A
    level's may rest on few groups. Its variance plus that of a group's noise is a scaled
    chi-square, as in a one-way analysis of variance, and the error of the variance gives their sum.
    """
    normal = (sd + z * se).clip(min=0)
    bounds = np.where(se < sd / 2, sd * np.exp(z * se / sd), normal)
    groups, spent = _groups(population)[:, population.where("omega")]
    total = np.maximum(sd**2, 2 * sd * se * np.sqrt(groups / 2))
    freedom = 2 * (total / (2 * sd * se)) ** 2
    left = (freedom - spent).clip(min=1)
    own = np.sqrt((sd**2 + total * (freedom / chdtri(left, ndtr(z)) - 1)).clip(min=0))
    # At zero the variance has no error of its own, but the standard deviation has.
    return np.where(groups == 0, bounds, np.where(z > 0, np.fmax(own, normal), own))


def _omega_draws(population: PopulationModel, sd: Array, root: Array) -> Array:
    """Draws that have those quantiles, and the correlations of the covariance ``root root'``."""
    se = np.linalg.norm(root, axis=1) + 1e-300
    z = np.random.default_rng(0).standard_normal((2000, root.shape[1])) @ root.T / se
    return np.nan_to_num(_omega_quantiles(population, sd, se, np.vstack([z, -z])) - sd) + sd


def _table(population: PopulationModel, working: Array, se: Array) -> pd.DataFrame:
    """Wald intervals, each on a scale that keeps it within the quantity's range."""
    sides = np.array([[-_Z], [_Z]])
    omega, corr = population.where("omega"), population.where("corr")
    # As in an analysis of variance, a coefficient that rests on groups has Student's t.
    groups, spent = _groups(population)
    left = (groups - spent).clip(min=1)
    wider = np.where(groups > 0, stdtrit(left, 0.975) * np.sqrt(groups / left) / _Z, 1)
    bounds = population.natural_values(working + sides * se * wider)
    bounds[:, omega] = _omega_quantiles(population, working[omega], se[omega], sides)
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
