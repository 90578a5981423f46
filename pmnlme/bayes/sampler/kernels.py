"""The compiled arithmetic of a sweep. It is the same for every model, so it compiles once.

Subject i has the values ``phi = mean + L z``, where z is standard normal a priori, and its data
are stood in for by a `Sites` factor with curvature T. Under that factor z is normal with the
precision ``I + L'TL = (G'G)^-1``, so ``z = G' (centre + e)`` with e nearly standard normal a
posteriori. Arrays have the subject first, but for phi, which is laid out for the log-likelihood.

Random numbers are arguments, as handing Numba a generator takes longer than most of these calls.
Numba renews its cache only when this file changes, so the routines call nothing outside it.
"""

from typing import Any

import numba
import numpy as np

from pmnlme.runtime.arrays import Array

_compiled = numba.njit(cache=True, error_model="numpy")
_HEAVY = 0.05  # the least share of a subject's proposals that have very heavy tails


@_compiled
def factor(x: Array, layout: Any) -> Any:
    """A Cholesky factor, its omegas and correlations, and the default log prior of `x`.

    `x` holds ``asinh(omega / noise)`` for the omegas that are not held, and then the inverse tanh
    of the partial correlations, as the `Layout` lists them. The first is like the log for an omega
    that the data see clearly, but has no long tail towards zero for a chain to be lost in.
    """
    held, spread, rows, columns, _, _, noise = layout
    size, used, logp = len(held), 0, 0.0
    chol, values, left = np.zeros((size, size)), np.zeros(len(spread)), np.empty(size)
    for j in range(size):
        values[j] = held[j]
        if held[j] == 0:
            values[j] = noise[j] * np.sinh(x[used])
            logp += np.log(np.cosh(x[used])) - (values[j] / spread[j]) ** 2 / 2
            logp = logp if x[used] > 0 else -np.inf
            used += 1
        left[j] = values[j]
    for at in range(len(rows)):
        j, shrink = rows[at], 1 / np.cosh(x[used + at])
        chol[j, columns[at]] = left[j] * np.tanh(x[used + at])
        left[j] *= shrink
        logp += 2 * spread[size + at] * np.log(shrink)
    for j in range(size):
        chol[j, j] = left[j]
    for at in range(len(rows)):
        j, k = rows[at], columns[at]
        for m in range(size):
            values[size + at] += chol[j, m] * chol[k, m] / (values[j] * values[k])
    return chol, values, logp


@_compiled
def unfactor(chol: Array, layout: Any) -> Array:
    """The inverse of `factor`."""
    held, spread, rows, columns, _, _, noise = layout
    x, beyond, used = np.empty(len(spread)), np.zeros((len(held), len(held) + 1)), 0
    for j in range(len(held)):
        for k in range(j, -1, -1):
            beyond[j, k] = beyond[j, k + 1] + chol[j, k] ** 2
        if held[j] == 0:
            x[used], used = np.arcsinh(np.sqrt(beyond[j, 0]) / noise[j]), used + 1
    for at in range(len(rows)):
        j, k = rows[at], columns[at]
        x[used + at] = np.arcsinh(chol[j, k] / np.sqrt(beyond[j, k + 1]))
    return x[: used + len(rows)]


@_compiled
def condition(shared: Array, columns: Array, owner: Array, chol: Array, sites: Any) -> Any:
    """Each subject's z, and its factor with z integrated out, at the mean that `shared` gives.

    With q the site's gradient there, ``centre = G L'q`` and ``pull = G L'T``, by which the centre
    falls as the mean rises. The integrated factor has the gradient ``q - pull' centre`` and the
    weight ``T - pull' pull``. The last value is the sum of ``log det G``.
    """
    offset, location, slope, curvature, scaling, scaled, logged, random = sites
    (count, params), size = offset.shape, len(random)
    known, gradient, weight = offset.copy(), slope.copy(), curvature.copy()
    root, pull = np.zeros((count, size, size)), np.zeros((count, size, params))
    centre, lower, log_volume = np.zeros((count, size)), np.empty((size, size)), 0.0
    apart = np.empty(params)
    for n in range(count):
        for c in range(len(shared)):
            known[n, owner[c]] += shared[c] * columns[c, n]
        error, volume = 1.0, 1.0
        for p in range(params):
            apart[p] = known[n, p] - location[n, p]
            apart[p] = np.expm1(min(apart[p], 1.5)) if logged[p] else apart[p]
            error += scaling[n, p] * apart[p]
        scale = 1 / max(error, 0.02) ** 2
        for p in range(params):
            gradient[n, p] *= scale if scaled[p] else 1.0
            for q in range(params):
                if scaled[p] and scaled[q]:
                    weight[n, p, q] *= scale
                gradient[n, p] -= weight[n, p, q] * apart[q]
        for j in range(size):
            for k in range(j, size):
                if chol[k, j] != 0:
                    centre[n, j] += chol[k, j] * gradient[n, random[k]]
                    for p in range(params):
                        pull[n, j, p] += chol[k, j] * weight[n, random[k], p]
        for j in range(size):
            for k in range(j + 1):
                left = 1.0 if j == k else 0.0
                for m in range(k, size):
                    left += pull[n, j, random[m]] * chol[m, k]
                for m in range(k):
                    left -= lower[j, m] * lower[k, m]
                lower[j, k] = np.sqrt(max(left, 1.0)) if j == k else left * root[n, k, k]
            root[n, j, j] = 1 / lower[j, j]
            volume *= root[n, j, j]
        for j in range(size):
            for k in range(j):
                centre[n, j] -= lower[j, k] * centre[n, k]
                for p in range(params):
                    pull[n, j, p] -= lower[j, k] * pull[n, k, p]
                for m in range(k + 1):
                    root[n, j, m] -= lower[j, k] * root[n, k, m] * root[n, j, j]
            centre[n, j] *= root[n, j, j]
            for p in range(params):
                pull[n, j, p] *= root[n, j, j]
            for p in range(params):
                gradient[n, p] -= pull[n, j, p] * centre[n, j]
                for q in range(params):
                    weight[n, p, q] -= pull[n, j, p] * pull[n, j, q]
        log_volume += np.log(volume)
    return known, root, pull, centre, gradient, weight, log_volume


@_compiled
def regress(
    columns: Array, owner: Array, gradient: Array, weight: Array, prior: Array, pulled: Array
) -> Any:
    """Generalised least squares of the last columns, on top of the precision `prior`.

    Returns U, with the precision ``X'WX + prior = U U'``; ``U^-1 (X'g + pulled)``; and
    ``-log det U``. U is upper triangular, so each coefficient depends only on those before it.
    """
    size, first, log_volume = len(pulled), len(owner) - len(pulled), 0.0
    upper, centre = np.zeros((size, size)), pulled.copy()
    for a in range(size - 1, -1, -1):
        one, p, total = columns[first + a], owner[first + a], 0.0
        for n in range(len(one)):
            total += one[n] * gradient[n, p]
        for b in range(size - 1, a - 1, -1):
            other, q, left = columns[first + b], owner[first + b], prior[a, b]
            for n in range(len(one)):
                left += one[n] * other[n] * weight[n, p, q]
            floor = 1e-15 * abs(left) + 1e-300  # rounding may leave nothing of a pivot
            for m in range(b + 1, size):
                left -= upper[a, m] * upper[b, m]
            upper[a, b] = np.sqrt(max(left, floor)) if a == b else left / upper[b, b]
            total -= upper[a, b] * centre[b] if b > a else 0.0
        centre[a] = (centre[a] + total) / upper[a, a]
        log_volume -= np.log(upper[a, a])
    return upper, centre, log_volume


@_compiled
def normal_prior(coef: Array, mean: Array, precision: Array) -> float:
    """The log-density of independent normal priors, less its constant."""
    logp = 0.0
    for c in range(len(coef)):
        logp -= precision[c] * (coef[c] - mean[c]) ** 2 / 2
    return logp


@_compiled
def coefficients(x: Array, upper: Array, centre: Array, mean: Array, precision: Array) -> Any:
    """The coefficients and their `normal_prior`. The regressed are ``U'^-1 (centre + x)``."""
    coef, first = x.copy(), len(x) - len(centre)
    for a in range(len(centre)):
        left = centre[a] + x[first + a]
        for b in range(a):
            left -= upper[b, a] * coef[first + b]
        coef[first + a] = left / upper[a, a]
    return coef, normal_prior(coef, mean, precision)


@_compiled
def means(
    coef: Array,
    first: int,
    columns: Array,
    owner: Array,
    known: Array,
    shift: Array,
    pull: Array,
    centre: Array,
) -> Any:
    """The means and the centres, once the coefficients from `first` on and `shift` are added."""
    mean, centre = shift.copy(), centre.copy()
    for n in range(len(mean)):
        for c in range(first, len(coef)):
            mean[n, owner[c]] += coef[c] * columns[c, n]
        for p in range(mean.shape[1]):
            for j in range(centre.shape[1]):
                centre[n, j] -= pull[n, j, p] * mean[n, p]
            mean[n, p] += known[n, p]
    return mean, centre


@_compiled
def place(e: Array, centre: Array, root: Array, mean: Array, chol: Array, random: Array) -> Any:
    """z, phi (param, subject, 1) and the sum of z squared."""
    (count, params), size, squares = mean.shape, len(random), 0.0
    z, phi = np.zeros((count, size)), np.empty((params, count, 1))
    for n in range(count):
        for p in range(params):
            phi[p, n, 0] = mean[n, p]
        for j in range(size):
            for k in range(j, size):
                z[n, j] += root[n, k, j] * (centre[n, k] + e[n, k])
            squares += z[n, j] ** 2
            for k in range(j, size):
                phi[random[k], n, 0] += chol[k, j] * z[n, j]
    return z, phi, squares


@_compiled
def standardise(z: Array, centre: Array, root: Array) -> Array:
    """e, from z."""
    total, e = z.copy(), np.empty(z.shape)
    for n in range(len(z)):
        for j in range(z.shape[1] - 1, -1, -1):
            for k in range(j + 1, z.shape[1]):
                total[n, j] -= root[n, k, j] * total[n, k]
            total[n, j] /= root[n, j, j]
            e[n, j] = total[n, j] - centre[n, j]
    return e


@_compiled
def propose_subjects(e: Array, walks: Array, sides: Array, normal: Array, uniform: Array) -> Any:
    """Another e for each subject, and the bar that its log-density ratio must clear.

    With the probability in `walks` it is a random walk, of any length, in one effect or in all.
    Otherwise it is an independent Student draw, on 2 or 8 degrees of freedom, stretched by its
    `sides`. The last value marks those.
    """
    count, size = e.shape
    new, bar, drawn = e.copy(), np.empty(count), np.zeros(count)
    for n in range(count):
        bar[n] = np.log(uniform[n, 0])
        if uniform[n, 1] < walks[n]:
            length, one = 0.1 * 40.0 ** uniform[n, 2], int(2 * size * uniform[n, 3])
            for j in range(size):
                if one == j or one >= size:
                    new[n, j] += length * normal[n, j] / (1 if one == j else size**0.5)
            continue
        # A chi-square is twice a sum of exponentials.
        freedom, product, stretch = 2.0, uniform[n, 2], 1.0
        if uniform[n, 1] > 2 * walks[n] + _HEAVY:
            freedom, product = 8.0, product * uniform[n, 3] * uniform[n, 4] * uniform[n, 5]
        before, after, scale, drawn[n] = (
            freedom,
            freedom,
            np.sqrt(-freedom / 2 / np.log(product)),
            1.0,
        )
        for j in range(size):
            left, right = sides[n, j, int(e[n, j] > 0)], sides[n, j, int(normal[n, j] > 0)]
            new[n, j], stretch = scale * normal[n, j] * right, stretch * left / right
            before, after = before + (e[n, j] / left) ** 2, after + (scale * normal[n, j]) ** 2
        bar[n] += (freedom + size) / 2 * np.log(before / after) + np.log(stretch)
    return new, bar, drawn


@_compiled
def propose_effects(z: Array, normal: Array, uniform: Array) -> Any:
    """As `propose_subjects`, for one entry of z: a draw from its prior, or a walk on that scale."""
    new, bar = z.copy(), np.empty(len(z))
    for n in range(len(z)):
        j, keep = int(z.shape[1] * uniform[n, 0]), max(0.0, 1 - 0.002 * 2e4 ** uniform[n, 1])
        new[n, j] = keep * z[n, j] + np.sqrt(1 - keep**2) * normal[n]
        bar[n] = (z[n, j] ** 2 - new[n, j] ** 2) / 2 + np.log(uniform[n, 2])
    return new, bar


@_compiled
def accept_subjects(old: Any, new: Any, bar: Array) -> Any:
    """Copy (e, z, phi, loglik) from `new` to `old` where it passes.

    Returns who passed, and the rise in the log-density.
    """
    e, z, phi, loglik = old
    passed, total = np.zeros(len(bar)), 0.0
    for n in range(len(bar)):
        rise = new[3][n, 0] - loglik[n, 0]
        for j in range(z.shape[1]):
            rise += (z[n, j] ** 2 - new[1][n, j] ** 2) / 2
        if rise > bar[n]:
            passed[n], total, loglik[n, 0] = 1.0, total + rise, new[3][n, 0]
            for j in range(z.shape[1]):
                e[n, j], z[n, j] = new[0][n, j], new[1][n, j]
            for p in range(len(phi)):
                phi[p, n, 0] = new[2][p, n, 0]
    return passed, total


@_compiled
def rotate(
    x: Array,
    reference: Any,
    angle: float,
    freedom: float,
    squares: float,
    afresh: bool,
    normal: Array,
) -> Any:
    """A preconditioned Crank-Nicolson proposal, and the log of the ratio of its reference.

    The whitened value goes to ``w cos(angle) + noise sin(angle)`` (Cotter et al. 2013). That is a
    short walk at a small angle, an independent draw at a right one, and antithetic beyond. The
    first entries have a Student law of the shape `Bent`, whose scale given w comes from
    the chi-square `squares` (Nishihara, Murray and Adams 2014). Any others have a normal one.
    At a right angle the scale may be drawn `afresh`.
    """
    kink, width, bend, mean, root = reference
    size, keep, add, bar = len(mean), np.cos(angle), np.sin(angle), 0.0
    white, new = np.empty(size), np.empty(len(x))
    before, after = freedom, freedom
    for j in range(size):
        u = (x[j] - kink[j]) / width[j]
        left = u - bend[j] * np.sqrt(1 + u * u) - mean[j]
        bar -= np.log(1 - bend[j] * u / np.sqrt(1 + u * u))
        for k in range(j):
            left -= root[j, k] * white[k]
        white[j] = left / root[j, j]
        before += white[j] ** 2
    scale = np.sqrt((freedom if afresh else before) / squares)
    for j in range(size):
        white[j] = keep * white[j] + add * scale * normal[j]
        after += white[j] ** 2
        y, flat = mean[j], 1 - bend[j] ** 2
        for k in range(j + 1):
            y += root[j, k] * white[k]
        u = (y + bend[j] * np.sqrt(y * y + flat)) / flat
        new[j] = kink[j] + width[j] * u
        bar += np.log(1 - bend[j] * u / np.sqrt(1 + u * u))
    bar += (freedom + size) / 2 * np.log(before / after)
    for j in range(size, len(x)):
        new[j] = keep * x[j] + add * normal[j]
        bar += (x[j] ** 2 - new[j] ** 2) / 2
    return new, bar


@_compiled
def propose_covariance(
    x: Array, chol: Array, effects: Array, layout: Any, normal: Array, chi: Array
) -> Any:
    """One term's x, factor and standardised effects, with the effects themselves unchanged.

    The covariance is drawn from its inverse Wishart law, by Bartlett's decomposition. That is the
    exact conditional under the prior ``det(Omega) ** (-(k + 1) / 2)`` on each block of k effects.
    The last value is the fall in the log of that prior, as a density of x.
    """
    _, _, rows, _, free, shapes, _ = layout
    (count, size), fall = effects.shape, 0.0
    # With effects' effects = C C' and Bartlett's factor B, the factor is multiplied by C B^-1.
    squares, change, bartlett = np.zeros(chol.shape), np.zeros(chol.shape), normal.copy()
    for j in range(size):
        for k in range(j + 1):
            left = 0.0
            for n in range(count if free[j, k] else 0):
                left += effects[n, j] * effects[n, k]
            for m in range(k):
                left -= squares[j, m] * squares[k, m]
            if k < j:
                squares[j, k], bartlett[j, k] = left / squares[k, k], free[j, k] * normal[j, k]
            else:
                squares[j, j] = np.sqrt(left) if free[j, j] else 1.0
                bartlett[j, j] = np.sqrt(chi[j]) if free[j, j] else 1.0
    new, moved = np.zeros((size, size)), effects.copy()
    for j in range(size):
        for k in range(j, -1, -1):
            left = squares[j, k]
            for m in range(k + 1, j + 1):
                left -= change[j, m] * bartlett[m, k]
            change[j, k] = left / bartlett[k, k]
        for k in range(j + 1):
            for m in range(k, j + 1):
                new[j, k] += chol[j, m] * change[m, k]
        for n in range(count):
            for k in range(j):
                moved[n, j] -= change[j, k] * moved[n, k]
            moved[n, j] /= change[j, j]
    after = unfactor(new, layout)
    for at in range(len(x) - len(rows)):
        fall += np.log(np.tanh(after[at]) / np.tanh(x[at]))
    for at in range(1, len(rows) + 1):
        fall += 2 * shapes[-at] * np.log(np.cosh(after[-at]) / np.cosh(x[-at]))
    return after, new, moved, fall


@_compiled
def given_values(z: Array, chol: Array, random: Array, params: int) -> Any:
    """Gradients and weights as from `condition`, if the subjects' values were known; and L^-1."""
    (count, size), inverse = z.shape, np.zeros((len(random), params))
    gradient, weight = np.zeros((count, params)), np.zeros((count, params, params))
    for j in range(size):
        inverse[j, random[j]] = 1.0
        for p in range(params):
            for k in range(j):
                inverse[j, p] -= chol[j, k] * inverse[k, p]
            inverse[j, p] /= chol[j, j]
    for n in range(count):
        for j in range(size):
            for p in range(params):
                gradient[n, p] += z[n, j] * inverse[j, p]
                for q in range(params):
                    weight[n, p, q] += inverse[j, p] * inverse[j, q]
    return gradient, weight, inverse


@_compiled
def propose_coefficients(
    coef: Array, z: Array, chol: Array, random: Array, params: int, regressors: Any, noise: Array
) -> Any:
    """The random parameters' coefficients from their regression on the subjects' values, and z.

    The last value is the fall in the log of the normal priors that the regression assumes.
    """
    columns, owner, prior, pulled = regressors
    gradient, weight, inverse = given_values(z, chol, random, params)
    first, left, fall = len(coef) - len(pulled), pulled.copy(), 0.0
    for a in range(len(pulled)):
        left[a] -= prior[a, a] * coef[first + a]
    upper, centre, _ = regress(columns, owner, gradient, weight, prior, left)
    step, new, moved = coefficients(noise, upper, centre, left, left)[0], coef.copy(), z.copy()
    for a in range(len(pulled)):
        c = first + a
        if weight[0, owner[c], owner[c]] > 0:
            new[c] += step[a]
            fall += step[a] * (prior[a, a] * step[a] / 2 - left[a])
            for n in range(len(z)):
                for j in range(len(random)):
                    moved[n, j] -= step[a] * columns[c, n] * inverse[j, owner[c]]
    return new, moved, fall
