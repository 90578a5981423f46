"""Recognise a model again, so that a checkpoint is resumed only by the work that made it."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.model.evaluator import Evaluator
from pmnlme.model.graph import arrays
from pmnlme.model.model import Model
from pmnlme.runtime.arrays import chunks


def digest(model: Model, *settings: Any) -> str:
    """A fingerprint of a model's data, curve, effects and priors, and of some settings."""
    found = hashlib.sha256()

    def add(value: Any) -> None:
        if isinstance(value, Mapping | pd.Series):
            for item in value.items():
                add(item)
        elif isinstance(value, list | tuple | pd.Index):
            for item in value:
                add(item)
        elif isinstance(value, np.ndarray) and value.dtype != object:
            for part in chunks(len(value), max(1, value[:1].size)):
                found.update(np.ascontiguousarray(value[part], dtype=float).tobytes())
        else:
            found.update(f"{value}\0".encode())

    # The curve and the residual are known by what they compute, as their code may be anywhere.
    nudges = np.random.default_rng(0).uniform(
        0.97, 1.03, (len(model.params), model.data.n_subjects, 1)
    )
    pointwise = Evaluator(model.graphs.pointwise, model.rows, compiled=False)
    population, priors = model.population(), model.checked_priors
    # These are left out, so that released checkpoints are recognised.
    derived = (
        "dose_row",
        "segment",
        "previous",
        "gap",
        "turn",
        *["output"] * (not model.rows.outputs),
    )
    records = {name: each for name, each in arrays(model.rows).items() if name not in derived}
    add([records, np.round(pointwise(model.starts[0][:, None, None] * nudges), 5) + 0.0])
    add(
        [
            population.labels,
            np.round(population.design, 8) + 0.0,
            population.offset,
            *population.held_omega[population.held_omega > 0],
            priors.given,
            priors.lkj,
            priors.slab,
        ]
    )
    add([(name, design.labels, design.values) for name, design in model.candidate_designs.items()])
    for groups in (x.groups for x in model.candidate_designs.values() if x.groups is not None):
        add(groups.index)
    for each in (term.grouping for term in model.level_terms):
        add(
            [
                each.labels,
                each.groups.index,
                each.kinship and (each.kinship.labels, each.kinship.matrix),
            ]
        )
    add(settings)
    return found.hexdigest()
