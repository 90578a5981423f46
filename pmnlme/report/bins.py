"""Bins of time that follow the sampling design."""

from typing import Any

import numpy as np

from pmnlme.runtime.arrays import Array

_MOST, _FEWEST_ROWS = 25, 5
_CLEAR = 5.0  # how many times dearer a merge is than the last, where it joins two planned times
_APART = 6.0  # standard deviations between clusters; even times cut up would have 3.5
_PIECES = 200


def bin_numbers(x: Array, bins: Any) -> Array:
    """Each row's bin. By default planned times stay apart, and others fall in equal counts.

    Samples that scatter about their planned times are recognised. A time with few rows joins its
    nearer neighbour, as its percentiles would zigzag.
    """
    if bins is not None and np.ndim(bins):
        return np.digitize(x, np.sort(bins))
    if bins is None and (edges := _planned(x)) is not None:
        return np.digitize(x, _without_sparse(x, edges))
    count = bins or int(np.clip(len(x) // 12, 1, 12))
    return np.digitize(x, np.unique(np.quantile(x, np.arange(1, count) / count)), right=True)


def _planned(x: Array) -> Array | None:
    """The edges between clusters of times, by Ward's method on their clearest scale."""
    distinct, most = np.unique(x), int(min(_MOST, len(x) / _FEWEST_ROWS))
    if len(distinct) <= most:
        return distinct[1:]
    best, found, since = _CLEAR, None, x - min(x.min(), 0)
    for scaled in (x, np.sqrt(since), np.log(since + since[since > 0].min(initial=1))):
        widest = np.argsort(-np.diff(np.unique(scaled)), kind="stable")[:_PIECES]
        edges, cost = list(distinct[1:][np.sort(widest)]), np.inf
        codes = np.digitize(x, edges)
        size, total = np.bincount(codes).astype(float), np.bincount(codes, scaled)
        while len(edges) > 2:
            costs = np.diff(total / size) ** 2 / (1 / size[1:] + 1 / size[:-1])
            at = int(costs.argmin())
            within = max(scaled @ scaled - total @ (total / size), 0) / len(x)
            apart = np.median(np.diff(total / size)) > _APART * np.sqrt(within)
            if len(size) <= most and apart and costs[at] > best * cost:
                best, found = costs[at] / cost, np.array(edges)
            cost = costs[at]
            size, total = (
                np.add.reduceat(y, np.delete(np.arange(len(y)), at + 1)) for y in (size, total)
            )
            del edges[at]
    return found


def _without_sparse(x: Array, edges: Array) -> Array:
    least = max(_FEWEST_ROWS, np.median(np.bincount(np.digitize(x, edges))) / 4)
    while (size := np.bincount(codes := np.digitize(x, edges))).min() < least and len(edges):
        gaps, at = np.diff(np.bincount(codes, x) / size), int(size.argmin())
        before, after = np.concatenate([[np.inf], gaps, [np.inf]])[at : at + 2]
        edges = np.delete(edges, at - (before < after))
    return edges
