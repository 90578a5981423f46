"""Check that the hazard's integral is accurate."""

from dataclasses import replace

import numpy as np

from pmnlme.data.records import Records
from pmnlme.model.evaluator import Evaluator
from pmnlme.model.graph import Graphs
from pmnlme.model.starts import sample_subjects
from pmnlme.observations.at_risk import Integration, cumulative
from pmnlme.runtime.arrays import Array

_ERROR = 3e-4  # of the subjects' cumulative hazards, relatively and on average
_FINEST = 32


def accurate_rule(graphs: Graphs, rows: Records, start: Array) -> Integration:
    """The coarsest rule that agrees with one three times as fine, at values near the start."""
    rule = graphs.density.integration
    if not rule.outputs:
        return rule
    rows = rows.take(sample_subjects(rows)[::4])
    # The values are moved apart, as equal starts may hide a jump.
    shape = len(start), rows.n_subjects, 4
    phi = (
        start[:, None, None]
        + np.random.default_rng(0).uniform(-0.2, 0.2, shape)
        * np.tanh(np.abs(start) + 0.1)[:, None, None]
    )

    def by_subject(fineness: int) -> Array:
        nodes = replace(rule, fineness=fineness).with_nodes(rows)
        hazard = Evaluator(graphs.curve, nodes, compiled=False)(phi)
        return np.add.reduceat(cumulative(nodes, hazard), rows.starts)

    while rule.fineness <= _FINEST:
        coarse, fine = by_subject(rule.fineness), by_subject(3 * rule.fineness)
        usable = np.isfinite(coarse + fine) & (fine > 0)
        if np.abs(coarse[usable] / fine[usable] - 1).sum() <= _ERROR * usable.sum():
            return rule
        rule = replace(rule, fineness=2 * rule.fineness)
    raise ValueError(
        "The hazard jumps or swings too sharply to be integrated. A jump at a fixed time is fine "
        "if it is written as `time < number`. Make any other smooth, as with pt.sigmoid."
    )
