"""The result of a search."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from pmnlme.likelihood.result import Fit
from pmnlme.model.candidates import describe_support
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.display import Display, Shown

if TYPE_CHECKING:
    from xarray import DataTree


@dataclass(frozen=True)
class PathRecord:
    """The spike-and-slab path of one parameter, on standardised candidates."""

    spikes: Array
    slab: float
    columns: pd.Index
    chosen: Array  # whether each column belongs to a selected term
    beta: Array  # (spike, column)
    threshold: Array
    models: Array  # the row of the table that each spike's support has


@dataclass(frozen=True, eq=False, repr=False)
class Selection(Shown):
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
    path
        The spike-and-slab path of each parameter, from `select`.
    groups
        From `scan`: each group's size, choice and criterion, or its error.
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
    groups: pd.DataFrame | None = None

    @cached_property
    def idata(self) -> "DataTree":
        """Everything above, labelled, with the chosen fit under ``best``."""
        from pmnlme.selection.labelled import selection_to_tree

        return selection_to_tree(self)

    def display(self) -> Display:
        """What was chosen, the closest rivals, and the chosen model's estimates."""
        name = self.criterion_name
        lines = [
            f"Selected: {describe_support(self.selected)}",
            f"Random effects: {', '.join(self.best.origin.random_effects) or 'none'}",
            f"{name} {self.criterion:.2f}, the best of {len(self.table)} models; "
            f"{len(self.set_aside)} candidates set aside",
            self.best.convergence.reason,
        ]
        for what, table in (("refits", self.table), ("groups", self.groups)):
            if table is not None and (failed := (table["error"] != "").sum()):
                lines.append(f"{failed} {what} failed; see the error column.")
        rivals = self.table.nsmallest(5, name)[["covariates", "random_effects", "loglik", name]]
        return Display("Selection", lines, [rivals, self.best.estimates])
