"""Bring a result from a file of format 1 to the present layout."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import xarray as xr

from pmnlme.bayes.counts import with_leads
from pmnlme.bayes.posterior import subjects_first
from pmnlme.data.records import Records
from pmnlme.population.random_term import RandomTerm


def upgrade_fit(tree: Any, spec: Mapping[str, Any]) -> None:
    """Label theta, which was stored bare with the order in which Omega was factorised."""
    internal, names = tree["internal"].to_dataset(), [*spec["params"], *spec["residual_params"]]
    blocks = tuple(tuple(map(names.index, block)) for block in spec["blocks"])
    term = RandomTerm(names, blocks, np.zeros(len(names)), internal["order"].to_numpy())
    chol = term.labels(term.entries)
    coef = tree["charges"]["quantity"].to_numpy()[: internal.sizes["entry"] - len(chol)]
    point = internal[["theta", "covariance"]].rename(theta="value")
    tree["point"] = point.assign_coords(entry=np.array([*coef, *chol], dtype=object))
    tree["conditional"] = internal


def upgrade_posterior(tree: xr.DataTree, rows: Records) -> None:
    """Order the variables for ArviZ, censor the replicates, and label what slices rely on."""
    for name in filter(tree.children.__contains__, ("posterior", "warmup_posterior")):
        tree[name] = subjects_first(tree[name].to_dataset())
    if "posterior_predictive" in tree.children:
        for values in tree["posterior_predictive"].data_vars.values():
            if values.name in ("y", "y_") and values.shape[-1:] == rows.time.shape:
                values[...] = rows.censor(values.to_numpy())[0]
    if "effects" not in tree.children:
        return
    chain, draw = (tree["posterior"][dim].to_numpy() for dim in ("chain", "draw"))
    inclusion, effects = tree["inclusion"].to_dataset(), tree["effects"].to_dataset()
    tree["inclusion"] = inclusion.assign_coords(chain=chain).assign_attrs(draws=np.max(draw) + 1)
    visited = list(zip(effects["param"].to_numpy(), effects["covariate"].to_numpy(), strict=True))
    # The members were kept only as one text, and a name may itself hold a comma.
    groups = [
        (
            param,
            [
                lead,
                *(x for p, x in visited if p == param and f", {x}, " in f"{text[len(lead) :]}, "),
            ],
        )
        for param, lead, text in zip(
            *(tree["groups"][key].to_numpy() for key in ("param", "lead", "members")), strict=True
        )
    ]
    tree["effects"] = with_leads(effects.assign_coords(chain=chain, draw=draw), groups)
