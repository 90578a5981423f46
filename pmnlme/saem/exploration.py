"""Look past a user's start for better places to begin, when no self-starter does."""

from collections.abc import Callable

import numpy as np

from pmnlme.data.cells import Array
from pmnlme.model.model import Model
from pmnlme.model.starts import Pooled

_STARTS, _ROUNDS, _REACH = 20, 24, np.log(30)
_HOPELESS = 1.0  # the log-likelihood for each observation by which a start may trail the best


def explore(model: Model, rng: np.random.Generator) -> Array:
    """Where SAEM starts: the user's values unless hopeless, and the self-starter's or our own."""
    if model.template.starter is not None and len(model.starts) == 1:
        return model.starts
    pooled, starts = Pooled(model.graphs, model.observation, model.rows), model.starts
    if model.template.starter is None:
        starts = np.vstack([starts, _pooled_fits(model, pooled, rng)])
    loglik = pooled.loglik(starts.T)
    return starts[loglik >= loglik.max() - _HOPELESS * len(pooled.rows.time)]


def _pooled_fits(model: Model, pooled: Pooled, rng: np.random.Generator) -> Array:
    """The best one or two least-squares fits from points scattered around the user's start.

    Two are kept because curves such as oral absorption have mirror images that only the
    mixed model can tell apart.
    """
    params = list(model.template.params.values())
    free = np.flatnonzero([param.estimate for param in params])
    if not len(free):
        return model.starts[:0]
    start = model.starts[0, : len(params), None]
    # An untransformed parameter is scattered by factors, which keeps its sign and its units.
    by_factor = np.array([[param.transform == "identity"] for param in params]) & (start != 0)

    def working(moves: Array) -> Array:
        full = np.zeros((len(params), len(moves)))
        full[free] = moves.T
        return np.where(by_factor, start * np.exp(full), start + full)

    def errors(moves: Array) -> Array:
        return (pooled.curve(working(moves)).T - pooled.rows.response).clip(-1e100, 1e100)

    scattered = rng.uniform(-_REACH, _REACH, (10 * _STARTS, len(free)))
    scattered[0] = 0
    cost = np.nan_to_num((errors(scattered) ** 2).sum(axis=1), nan=np.inf)
    moves = scattered[np.argsort(np.where(scattered.any(axis=1), cost, -1))[:_STARTS]]
    moves = _least_squares(errors, moves)

    found = pooled.complete(working(moves))
    loglik = pooled.loglik(found)
    kept: list[int] = []
    for index in np.argsort(-loglik):
        distinct = all(np.abs(moves[index] - moves[other]).max() > 0.7 for other in kept)
        if distinct and loglik[index] > loglik.max() - 1 and len(kept) < 2:
            kept.append(index)
    kept.sort(key=lambda index: np.abs(moves[index]).sum())
    far = [index for index in kept if np.abs(moves[index]).max() > 0.7]
    return found[:, far].T


def _least_squares(errors: Callable[[Array], Array], moves: Array) -> Array:
    """Levenberg-Marquardt on every row of `moves` at once."""
    count, size = moves.shape
    damping, nudges = np.full(count, 0.1), np.vstack([np.zeros(size), 1e-4 * np.eye(size)])
    best, cost = moves.copy(), np.full(count, np.inf)
    gram, slope = np.zeros((count, size, size)), np.zeros((count, size))
    for _ in range(_ROUNDS):
        around = errors((moves[:, None] + nudges).reshape(-1, size)).reshape(count, size + 1, -1)
        error, jacobian = around[:, 0], (around[:, 1:] - around[:, :1]) / 1e-4
        better = ((error**2).sum(axis=1) < cost) & np.isfinite(jacobian).all(axis=(1, 2))
        best[better], cost[better] = moves[better], (error[better] ** 2).sum(axis=1)
        gram[better] = (jacobian @ jacobian.mT)[better]
        slope[better] = (jacobian @ error[..., None])[better, :, 0]
        damping = np.where(better, damping / 4, damping * 6).clip(min=1e-8)
        ridge = damping * np.einsum("kjj->k", gram) / size + 1e-300
        step = np.linalg.solve(gram + ridge[:, None, None] * np.eye(size), slope[..., None])[..., 0]
        step /= np.abs(step).max(axis=1, keepdims=True).clip(min=1)
        if np.abs(step).max() < 0.01:
            break
        moves = (best - np.nan_to_num(step)).clip(-1.5 * _REACH, 1.5 * _REACH)
    return best
