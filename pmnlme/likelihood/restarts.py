"""Places from which a climb might reach a higher maximum than the one that it is at.

Newton's method cannot leave its hill. Four kinds of hill are common enough to try every time: the
mirror image of the whole fit, another account of an outlying subject, a population that has
gathered in one of several modes, as the phases of a rhythm can, and the next step of a
likelihood that is a staircase in some parameter.
"""

from collections.abc import Iterator
from itertools import combinations

import numpy as np
from scipy.special import chdtri

from pmnlme.likelihood.marginal import MarginalLikelihood, Point
from pmnlme.likelihood.modes import ascend, distances
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.runtime.arrays import Array
from pmnlme.saem.exploration import Mirror

type Restart = tuple[Array, GaussianApproximation]  # theta, and what places its nodes

_WIDER = 6.0  # by how much the population is widened, to let an outlying subject speak for itself
_MOST_OUTLIERS = 4
# Moves in widths. At a smooth maximum only a long one can find anything.
_LONG = np.append(0, np.outer([1, -1], 2.0 ** np.arange(-3, 2)))
_EVERY = np.append(0, np.outer([1, -1], np.append(2.0 ** np.arange(-10, -3), np.arange(1, 25) / 8)))
_MOST_PAIRED, _RATIOS = 4, np.outer([1, -1], [0.25, 0.5, 1, 2, 4]).ravel()


def mirror_restart(marginal: MarginalLikelihood, point: Point, mirror: Mirror) -> Restart | None:
    """The population of the subjects' mirror images, if most of them have one."""
    phi, spread = _subjects(point)
    image = mirror(phi)
    turned = (mirror(phi[:, None] + 0.01 * spread.mT) - image[:, None]).mT / 0.01
    valid = np.isfinite(turned).all(axis=(1, 2)) & np.isfinite(image).all(axis=1)
    if valid.mean() < 0.5:
        return None
    image[~valid], turned[~valid] = image[valid].mean(axis=0), spread[~valid]
    return _from_subjects(marginal, image, turned[:, marginal.population.random])


def local_restarts(marginal: MarginalLikelihood, point: Point, n_curve: int) -> Iterator[Restart]:
    """Other accounts of outlying subjects, one mode for all, a wider variance, a higher step."""
    found, random, (phi, spread) = point.integrals, marginal.population.random, _subjects(point)
    for subject, own, root in _other_accounts(
        point, marginal.population.pattern[np.ix_(random, random)]
    ):
        moved, roots = phi.copy(), spread.copy()
        moved[subject], roots[subject] = found.mean[subject] + found.chol @ own, found.chol @ root
        yield _from_subjects(marginal, moved, roots[:, random])
    if found.lesser_modes > 0.5:
        centre, factor = found.heaviest
        middle = centre[np.argmin(np.abs(centre - np.median(centre, axis=0)).sum(axis=1))]
        everyone, starts = np.arange(len(centre)), np.tile(middle, (len(centre), 1))
        z, root, _ = ascend(found.density, found.mean, found.chol, everyone, starts, factor)
        yield _from_subjects(marginal, found.mean + z @ found.chol.T, found.chol[random] @ root)
    # One subject that says far more than the rest can make zero a local maximum of a variance.
    near, population = point.approximation, marginal.population
    own = np.diag(near.omega)[random] * np.einsum("njj->nj", near.weight)[:, random]
    lopsided = own.max(axis=0, initial=0) > 0.25 * np.abs(own).sum(axis=0)
    for param in random[lopsided & (own.mean(axis=0) < 0.1)]:
        omega = near.omega.copy()
        omega[param, param] += (0.2 * marginal.scales.width[param]) ** 2
        yield population.pack(population.unpack(point.theta)[0], omega), near
    if (theta := _higher_step(marginal, point, phi, n_curve)) is not None:
        yield theta, _unmoved(marginal, point, theta)


def _subjects(point: Point) -> tuple[Array, Array]:
    """Each subject's working values at its heaviest mode, and a root of their covariance."""
    found = point.integrals
    centre, factor = found.heaviest
    return found.values(centre), found.chol @ factor


def _from_subjects(marginal: MarginalLikelihood, phi: Array, root: Array) -> Restart:
    """The EM update from the subjects' values, and square roots of their covariances."""
    population, random = marginal.population, marginal.population.random
    coef = population.project(phi)
    mean, variance = population.mean(coef), root @ root.mT
    variance += np.diag(1e-12 * marginal.scales.unit[random] ** 2)
    eta, omega = (phi - mean)[:, random], np.zeros(population.pattern.shape)
    omega[np.ix_(random, random)] = eta.T @ eta / len(eta) + variance.mean(axis=0)
    theta = population.pack(coef, omega)
    chol = population.unpack(theta)[1]
    return theta, GaussianApproximation.from_moments(
        mean, chol @ chol.T, random, phi[:, random], variance
    )


def _other_accounts(point: Point, pattern: Array) -> Iterator[tuple[int, Array, Array]]:
    """Other modes of outlying subjects that could pay once Omega has adapted to them.

    An outlier widens the variance that explains it, so at the present Omega no other explanation
    can compete. With Omega profiled out, moving one subject gains the rise in its log-likelihood
    less ``N / 2`` times that in the log-determinant of the scatter of the effects.
    """
    found = point.integrals
    (centre, factor), (count, size) = found.heaviest, (len(found.mean), found.dimension)
    if not size:
        return
    # Each distance is in the standard deviations of the other subjects.
    squares = (centre**2 / (1 - centre**2 / count).clip(min=0.01)).sum(axis=1)
    worst = np.argsort(-squares)[:_MOST_OUTLIERS]
    if not len(outliers := worst[squares[worst] > chdtri(size, 0.01 / count)]):
        return
    starts = np.random.default_rng(0).normal(0, 3, (len(outliers), 8, size))
    starts[:, 0] = centre[outliers]
    starts = np.concatenate(
        [starts, np.tile(np.vstack([4 * np.eye(size), -4 * np.eye(size)]), (len(outliers), 1, 1))],
        axis=1,
    )
    owner = np.repeat(outliers, starts.shape[1])
    wide = _WIDER * found.chol
    z, root, height = ascend(
        found.density,
        found.mean,
        wide,
        owner,
        starts.reshape(-1, size) / _WIDER,
        factor[owner] / _WIDER,
    )
    loglik, z, root = height + (z**2).sum(axis=1) / 2, _WIDER * z, _WIDER * root
    here = (found.mean + centre @ found.chol.T)[owner]
    before = found.density.take(owner)(here.T[..., None])[:, 0]
    change = z[:, :, None] * z[:, None] - centre[owner, :, None] * centre[owner, None]
    scatter = (centre.T @ centre + (factor @ factor.mT).sum(axis=0)) * pattern
    widening = np.linalg.slogdet(scatter + change * pattern)[1] - np.linalg.slogdet(scatter)[1]
    gain = np.nan_to_num(loglik - before - count / 2 * widening, nan=-np.inf)
    gain[distances(z - centre[owner], factor[owner]) < 4] = -np.inf
    for subject in outliers:
        best = np.argmax(np.where(owner == subject, gain, -np.inf))
        if owner[best] == subject and gain[best] > -5:
            yield subject, z[best], root[best]


def _higher_step(
    marginal: MarginalLikelihood, point: Point, phi: Array, n_curve: int
) -> Array | None:
    """Theta with better coefficients of the parameters that have no random effect, if any are.

    A common change point has a likelihood that is flat between sampling times, with no slope to
    follow. Moves of every length are tried with the subjects' values held.
    """
    population, width, theta = marginal.population, marginal.scales.width, point.theta.copy()
    owner, flat = population.owner, marginal.flat(point)[population.owner]
    common = (owner < n_curve) & ~np.isin(owner, population.random)
    axes = np.diag(width[owner])
    lines = [
        (axes[at], _LONG) for at in np.flatnonzero(common & ~flat) if at < population.n_typical
    ]
    # Two edges that share a coefficient move one at a time only if two coefficients move together.
    steps = list(axes[common & flat])
    pairs = [
        one + ratio * other
        for one, other in combinations(steps[:_MOST_PAIRED], 2)
        for ratio in _RATIOS
    ]
    lines += [(move, _EVERY) for move in steps + pairs]
    values, moved = phi.T[..., None].copy(), False
    for _ in range(20):
        improved = False
        for move, ladder in lines:
            shift = (population.mean(move) - population.offset).T[..., None]
            trials = values + shift * ladder
            total = marginal.density(trials).sum(axis=0)
            if total[best := total.argmax()] > total[0] + 0.5:
                theta[: len(owner)] += ladder[best] * move
                values, improved, moved = trials[..., best, None], True, True
        if not improved:
            break
    return theta if moved else None


def _unmoved(marginal: MarginalLikelihood, point: Point, theta: Array) -> GaussianApproximation:
    """The point's surrogate as if made at `theta`, since a jump says nothing of the slope."""
    near, population = point.approximation, marginal.population
    return GaussianApproximation(
        population.mean(population.unpack(theta)[0]), near.omega, near.gradient, near.weight
    )
