"""Find the subjects that are replicates of one genotype, from their candidates alone."""

import numpy as np
import pandas as pd

from pmnlme.data.design import Design
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.partition import Partition

_FEWEST = 10  # groups, below which their variance is not worth estimating
_GLANCE, _PROBES = 200, 24  # columns and units that are compared first
_MOST_ODD = 10  # columns that may differ between replicates, as a treatment does


def twins(design: Design) -> Partition:
    """The subjects whose candidates are equal, but for a few that differ between most such."""
    values = design.values
    kept = np.setdiff1d(np.arange(values.shape[1]), _odd_columns(values))
    # A few columns are usually enough to tell all apart.
    for columns in (kept[:: len(kept) // _GLANCE + 1], kept):
        rows = np.ascontiguousarray(values[:, columns]) + 0
        codes = pd.factorize(np.array([hash(row.tobytes()) for row in rows]))[0]
        if codes.max() + 1 == len(codes):
            break
    return Partition(codes if design.groups is None else codes[design.groups.index])


def _odd_columns(values: Array) -> Array:
    """The few columns in which units often differ that agree in all the others."""
    most, odd, found = min(values.shape[1] // 10, _MOST_ODD), [], 0
    glance = np.ascontiguousarray(values[:, :: values.shape[1] // _GLANCE + 1])
    probes = np.unique(np.linspace(0, len(values) - 1, _PROBES).astype(int))
    for unit in probes if most else ():
        close = np.flatnonzero((glance != glance[unit]).sum(axis=1) <= most)
        apart = values[close[close != unit][:8]] != values[unit]
        near = apart[apart.sum(axis=1) <= most]
        odd.append(np.nonzero(near.any(axis=0))[0])
        found += bool(len(near))
    columns, counts = np.unique(np.concatenate([probes[:0], *odd]), return_counts=True)
    return columns[(3 * counts >= found) & (2 * found >= len(probes))][:most]


def are_replicates(design: Design, groups: Partition) -> bool:
    """Whether these `twins` are replicates, and not the cells of a design or equal by chance.

    They are if their table was given by group, or if far more combinations could occur than do.
    """
    if not _FEWEST <= len(groups) < len(groups.index):
        return False
    terms = range(min(len(design.terms), _GLANCE))
    kinds = [len(np.unique(design.values[:, design.columns([at])], axis=0)) for at in terms]
    return design.groups is not None or bool(np.log(kinds).sum() > np.log(4 * len(groups)))
