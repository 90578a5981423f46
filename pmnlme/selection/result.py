"""The result of a search."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from pmnlme.likelihood.result import Fit
from pmnlme.model.candidates import describe_support
from pmnlme.model.model import Detached, Model
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.display import Display, Shown

if TYPE_CHECKING:
    from xarray import DataTree

_PATH = {
    "chosen": ("column",),
    "beta": ("spike", "column"),
    "threshold": ("spike",),
    "models": ("spike",),
}
# The other tables, with the levels of their index that a file holds as columns.
_TABLES = {
    "groups": [],
    "adjustments": ["added"],
    "scores": ["param", "covariate"],
    "stand_ins": [],
}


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
    adjustments
        From `select` and `scan`: each random effect or correlation that was added. ``gain`` is how
        much lower eBIC is than in the best model tried without it, of ``size_without`` terms.
    scores, stand_ins
        What `scores` returns, and the members of the credible sets of `loci`.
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
    adjustments: pd.DataFrame | None = None
    scores: pd.DataFrame | None = None
    stand_ins: pd.DataFrame | None = None

    @cached_property
    def idata(self) -> "DataTree":
        """Everything above, labelled, with the chosen fit under ``best``."""
        import xarray as xr

        from pmnlme.likelihood.labelled import frame_to_dataset, plain

        attrs = {
            "criterion": self.criterion,
            "criterion_name": self.criterion_name,
            "selected": json.dumps(dict(self.selected)),
        }
        reasons = pd.Series(self.set_aside, dtype="str", name="reason")
        groups: dict[str, Any] = {
            "/": xr.Dataset(attrs=attrs),
            "best": self.best.idata,
            "table": frame_to_dataset(self.table),
            "set_aside": frame_to_dataset(
                reasons.set_axis(reasons.index.astype("str")).rename_axis("covariate").to_frame()
            ),
        }
        for name, terms in self.candidates.items():
            groups[f"candidates/{name}"] = xr.Dataset(coords={"covariate": plain(terms)})
        if (inclusion := self.inclusion) is not None:
            labels = {
                key: ("candidate", plain(inclusion.index.get_level_values(key).astype("str")))
                for key in ("param", "covariate")
            }
            groups["inclusion"] = xr.Dataset(
                {"probability": ("candidate", inclusion.to_numpy())},
                labels,
                {"kind": inclusion.name},
            )
        for name, record in (self.path or {}).items():
            groups[f"path/{name}"] = xr.Dataset(
                {key: (dims, getattr(record, key)) for key, dims in _PATH.items()},
                {"spike": record.spikes, "column": plain(record.columns)},
                {"slab": record.slab},
            )
        for name, index in _TABLES.items():
            if (table := getattr(self, name)) is not None:
                flat = table.reset_index() if index else table
                groups[name] = frame_to_dataset(flat.rename_axis(flat.index.name or "row"))
        return xr.DataTree.from_dict(groups)

    @classmethod
    def from_tree(cls, tree: Any, origin: Model | Detached) -> Self:
        """The inverse of `idata`."""
        from pmnlme.likelihood.labelled import dataset_to_frame, probabilities

        def children(name: str) -> Any:
            return tree[name].children.items() if name in tree.children else ()

        inclusion, tables = tree.children.get("inclusion"), dict[str, Any]()
        for name in filter(tree.children.__contains__, _TABLES):
            table = dataset_to_frame(tree[name]).rename_axis("group" if name == "groups" else None)
            tables[name] = table.set_index(_TABLES[name]) if _TABLES[name] else table
        return cls(
            best=Fit.from_tree(tree["best"], origin),
            selected=json.loads(tree.attrs["selected"]),
            criterion=float(tree.attrs["criterion"]),
            criterion_name=tree.attrs["criterion_name"],
            table=dataset_to_frame(tree["table"]),
            set_aside=dataset_to_frame(tree["set_aside"])["reason"].to_dict(),
            candidates={
                name: pd.Index(node["covariate"].to_numpy())
                for name, node in children("candidates")
            },
            inclusion=None
            if inclusion is None
            else probabilities(inclusion, inclusion["probability"], inclusion.attrs["kind"]),
            path={
                name: PathRecord(
                    node["spike"].to_numpy(),
                    float(node.attrs["slab"]),
                    pd.Index(node["column"].to_numpy()),
                    **{key: node[key].to_numpy() for key in _PATH},
                )
                for name, node in children("path")
            },
            **tables,
        )

    @property
    def contenders(self) -> pd.DataFrame:
        """The rows of `table` that the criterion ranks against the chosen model, which is first."""
        table, name = self.table, self.criterion_name
        kept = table.get("refused", table["error"]) == ""
        if name == "bic_hybrid" and table[name].min() < self.criterion - 1e-6:
            kept &= table["random_effects"] == table["random_effects"][table["best"]].item()
        ranked = table[kept | table["best"]].sort_values(["best", name], ascending=[False, True])
        return ranked.drop_duplicates(["covariates", "random_effects"])

    def display(self) -> Display:
        """What was chosen, the closest rivals, and the chosen model's estimates."""
        name = self.criterion_name
        omegas = self.best.estimates.index[self.best.estimates.index.str.startswith("omega[")]
        lines = [
            f"Selected: {describe_support(self.selected)}",
            f"Random effects: {', '.join(omegas.str[len('omega[') : -1]) or 'none'}",
            *describe_adjustments(self.adjustments),
            f"{name} {self.criterion:.2f}, chosen from {len(self.table)} models; "
            f"{len(self.set_aside)} candidates set aside",
            self.best.convergence.reason,
        ]
        for what, table in (("refits", self.table), ("groups", self.groups)):
            if table is not None and (failed := (table["error"] != "").sum()):
                lines.append(f"{failed} {what} failed; see the error column.")
        lower = self.table[self.table[name] < self.criterion - 1e-6]
        if name == "bic_hybrid" and len(lower):
            lines.append("The random effects were chosen by bic; only models with those are shown.")
        elif "refused" in lower and len(lower := lower[lower["refused"] != ""]):
            lines.append(
                f"{len(lower)} models with a lower {name} were refused, as in: "
                f"{lower['refused'][lower[name].idxmin()]}. See the refused column of .table."
            )
        rivals = self.contenders[["covariates", "random_effects", "loglik", name]].head()
        return Display("Selection", lines, [rivals, self.best.estimates])


def describe_adjustments(table: pd.DataFrame | None) -> list[str]:
    """A sentence for each row of `Selection.adjustments`."""
    return [
        f"Added {words}: eBIC is {gain:.1f} lower than in the best model tried without it, "
        f"which has {size} candidate{'s' * (size != 1)}."
        for words, gain, size in (() if table is None else table.itertuples())
    ]
