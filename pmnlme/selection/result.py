"""The result of a search."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import pandas as pd

from pmnlme.data.cells import Array
from pmnlme.likelihood.fit import Fit
from pmnlme.selection.board import Board


@dataclass(frozen=True)
class PathRecord:
    """The spike-and-slab path of one parameter, on standardised candidates."""

    spikes: Array
    slab: float
    columns: pd.Index
    terms: pd.Index  # the term of each column
    beta: Array  # (spike, column)
    threshold: Array
    models: Array  # the row of the table that each spike's support has


@dataclass(frozen=True, eq=False, repr=False)
class Selection:
    """The result of `select`, `stepwise` or `scan`.

    Attributes
    ----------
    selected
        For each parameter that had candidates, those chosen.
    criterion, criterion_name
        The best value, and which criterion it is.
    best
        The maximum-likelihood `Fit` of the chosen model.
    table
        Every model scored, with the step and move that led to it.
    set_aside
        The candidates that were not searched, each with its reason.
    inclusion
        What `inclusion_probabilities` returns; None from `stepwise`.
    """

    selected: Mapping[str, list[str]]
    criterion: float
    criterion_name: str
    best: Fit
    table: pd.DataFrame
    set_aside: Mapping[str, str]
    candidates: Mapping[str, pd.Index]
    inclusion: pd.Series | None = None
    path: Mapping[str, PathRecord] | None = None


def conclude(board: Board, iterates: pd.DataFrame, burn_in: int) -> Selection:
    """Settle the winner and give it a model of its own. `iterates` are the first model's."""
    candidates, best = board.candidates, board.settle()
    assert best.maximum is not None
    model, names = candidates.model, list(candidates.model.params)
    covariates = {
        name: {term: model.held[name].get(term) for term in design.terms}
        for name, design in model.designs.items()
    }
    for name, term in map(candidates.name, sorted(best.choice.support)):
        covariates.setdefault(name, {})[term] = None
    changes = {}
    if best.choice.blocks != model.blocks:
        params = {
            name: replace(param, random=names.index(name) in best.maximum.structure.random)
            for name, param in model.template.params.items()
        }
        blocks = [[names[j] for j in block] for block in best.choice.blocks if len(block) > 1]
        changes = {"template": model.template.replace(**params), "covariance": blocks or "diagonal"}
    terms = {
        name: given if model.held.get(name) else list(given) for name, given in covariates.items()
    }
    kept = {*best.maximum.structure.labels, "omega", "corr"}
    priors = {key: prior for key, prior in (model.priors or {}).items() if key in kept}
    chosen = model.replace(covariates=terms, candidates=None, priors=priors, **changes)
    fit = Fit.from_maximum(chosen, best.maximum, iterates, burn_in)
    return Selection(
        candidates.names(best.choice.support),
        best.value,
        board.penalty.name,
        replace(fit, criteria={**fit.criteria, board.penalty.name: best.value}),
        board.table(),
        dict(candidates.set_aside),
        {name: design.terms for name, design in model.candidate_designs.items()},
    )
