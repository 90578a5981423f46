"""Count the candidates in the draws that a posterior has, with no need of its model."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from pmnlme.bayes.posterior import draws_of, visited_effects
from pmnlme.model.candidates import describe_support
from pmnlme.runtime.arrays import Array

if TYPE_CHECKING:
    from xarray import Dataset, DataTree

GROUP_COLUMNS = ["param", "lead", "size", "members"]
OFTEN = 0.05  # a candidate that is in this share of the draws is always shown
_SUPPORTS = 20


class Counts:
    """Which of the visited `terms`, as (param, covariate), are `included` in each draw."""

    def __init__(self, idata: "DataTree") -> None:
        self._idata, self._posterior = idata, draws_of(idata)
        visited = idata["effects"].to_dataset()
        columns, counted = _pairs(visited), np.ones(visited.sizes["visited"], dtype=bool)
        if "shrunk" in visited:  # these have no indicators
            counted = visited["shrunk"].to_numpy() == 0
        self._first = np.flatnonzero(~columns.duplicated() & counted)
        self.terms = columns[self._first]
        term_of = self.terms.get_indexer(columns[counted])
        effects = visited_effects(idata)[:, np.flatnonzero(counted)].tocoo()
        shape = effects.shape[0], len(self.terms)
        self.included = (
            csr_array((np.ones(effects.nnz), (effects.row, term_of[effects.col])), shape) > 0
        )
        self._shares = self.included.sum(axis=0) / shape[0]

    def probabilities(self) -> Array:
        """Of every candidate in the group ``inclusion``.

        Whole chains have their conditional probabilities, averaged as they were drawn. Those are
        too many to keep for each draw, so a part of a chain gives the share of its draws.
        """
        stored, draws = (
            draws_of(self._idata, "inclusion", ("chain",)),
            self._posterior.get_index("draw"),
        )
        if draws.is_unique and len(draws) == stored.attrs["draws"]:
            return stored["probability"].mean("chain").to_numpy()
        found = np.zeros(stored.sizes["candidate"])
        found[_pairs(stored).get_indexer(self.terms)] = self._shares
        return found

    def groups(self, table: pd.DataFrame) -> pd.DataFrame:
        """How often any member is in, for the groups of `table` and any that this slice adds."""
        params = self.terms.get_level_values(0)
        leads = self._idata["effects"]["lead"].to_numpy()[self._first]
        rows, counted = [], self.included.tocsc()
        for param, lead, *others in table[GROUP_COLUMNS].itertuples(index=False):
            members = np.flatnonzero((params == param) & (leads == lead))
            rows.append((param, lead, *others, *self._share(counted[:, members].sum(axis=1) > 0)))
        for at in np.flatnonzero((leads == "") & (self._shares >= OFTEN)):
            param, term = self.terms[at]
            rows.append((param, term, 1, term, *self._share(counted[:, [at]].sum(axis=1) > 0)))
        return (
            pd.DataFrame(rows, columns=[*GROUP_COLUMNS, "probability", "chain_range"])
            .astype({"param": "str", "lead": "str", "size": int, "members": "str"})
            .astype({"probability": float, "chain_range": float})
            .sort_values("probability", ascending=False, kind="stable", ignore_index=True)
            .rename_axis("group")
        )

    def supports(self) -> pd.DataFrame:
        """The commonest sets of candidates."""
        rows = np.split(self.included.indices, self.included.indptr[1:-1])
        keys, found = [tuple(sorted(terms.tolist())) for terms in rows], []
        for key, count in Counter(keys).most_common(_SUPPORTS):
            names: dict[str, list[str]] = {}
            for param, term in self.terms[list(key)]:
                names.setdefault(param, []).append(term)
            spread = self._share(np.array([each == key for each in keys]))[1]
            found.append((describe_support(names), count / len(keys), spread))
        columns = ["covariates", "probability", "chain_range"]
        return pd.DataFrame(found, columns=columns).rename_axis("rank")

    def _share(self, hits: Array) -> tuple[float, float]:
        """The share of the draws, and the largest difference between two chains' shares."""
        by_chain = hits.reshape(self._posterior.sizes["chain"], -1).mean(axis=1)
        return by_chain.mean(), np.ptp(by_chain)


def with_leads(effects: "Dataset", groups: Iterable[tuple[str, Sequence[str]]]) -> "Dataset":
    """Label each visited column with the first member of its (param, members) group, if any."""
    leads = {(param, term): members[0] for param, members in groups for term in members}
    found = np.array([leads.get(pair, "") for pair in _pairs(effects)], dtype=object)
    return effects.assign_coords(lead=("visited", found))


def _pairs(group: "Dataset") -> pd.MultiIndex:
    return pd.MultiIndex.from_arrays(
        [group[key].to_numpy().astype(object) for key in ("param", "covariate")]
    )
