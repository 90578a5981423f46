"""What the draws say about the candidates."""

from collections import Counter
from collections.abc import Mapping
from functools import cached_property

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array
from scipy.special import expit

from pmnlme.bayes.collapsed import log_bayes_factors
from pmnlme.bayes.posterior import subject_draws, visited_effects
from pmnlme.bayes.step import Plan
from pmnlme.data.cells import Array
from pmnlme.likelihood.population import Population
from pmnlme.likelihood.tree import frame_to_dataset
from pmnlme.model.candidates import describe_support

_GROUPED = 0.8  # the correlation with a group's lead that makes a candidate a member
_LEAST_LEAD = 0.01
_SUPPORTS = 20


class Visits:
    """The sparse draws of one parameter's candidates, by column of its pool."""

    def __init__(self, idata: xr.DataTree, name: str, plan: Plan) -> None:
        self.name, self.plan, self.pool = name, plan, plan.regressors.pool
        visited, design = idata["effects"].to_dataset(), self.pool.design
        own = np.flatnonzero(visited["param"].to_numpy() == name)
        at = design.labels.get_indexer(visited["label"].to_numpy()[own])
        effects = visited_effects(idata)[:, own].tocoo()
        rows, columns = effects.row, at[effects.col]
        self.beta = csr_array(
            (effects.data * self.pool.spread[columns], (rows, columns)),
            (effects.shape[0], len(design.labels)),
        )
        self.included = (
            csr_array(
                (np.ones(len(rows)), (rows, design.term_of[columns])),
                (effects.shape[0], len(self.pool)),
            )
            > 0
        )

    def conditional(self, sets: Array, population: Population, mean: Array, phi: Array) -> Array:
        """Each term's probability given the rest of each draw, with its effect integrated out."""
        plan, given, pool = self.plan, self.plan.regressors, self.pool
        included = self.included[sets].toarray()
        if plan.param not in plan.random:
            return included
        at = np.searchsorted(plan.random, plan.param)
        inverse = np.linalg.inv(population.chol[:, plan.random])
        precision = (inverse.mT @ inverse)[:, at]
        score = pool.times(((phi - mean)[..., plan.random] @ precision[..., None])[..., 0].T).T
        shared = included & given.inclusion.shared
        odds = given.inclusion.entry_log_odds(shared.sum(axis=1, keepdims=True) - shared)
        beta = self.beta[sets].toarray()
        for terms, columns, gram in self._grams:
            information = precision[:, at, None, None, None] * gram
            own = score[:, columns] + np.einsum("stwv,stv->stw", information, beta[:, columns])
            odds[:, terms] += log_bayes_factors(information, own, given.slab)
        return expit(odds)

    @cached_property
    def _grams(self) -> list[tuple[Array, Array, Array]]:
        ones = np.ones(self.pool.matrix.shape[1])
        return [(terms, at, self.pool.gram(at, ones)) for terms, at in self.pool.by_width]

    def groups(self, probability: Array, chains: int) -> list[dict[str, object]]:
        """Clump correlated candidates around the likeliest, and count the draws that hold any."""
        pool, found = self.pool, []
        first, single = pool.design.bounds[:-1], pool.design.widths == 1
        free, counted = np.ones(len(pool), dtype=bool), self.included.tocsc()
        for lead in np.argsort(-probability, kind="stable")[
            : np.count_nonzero(probability > _LEAST_LEAD)
        ]:
            if not free[lead]:
                continue
            column = pool.matrix[first[lead]] - pool.matrix[first[lead]].mean()
            close = np.abs(pool.matrix @ column)[first] >= _GROUPED * len(column)
            members = np.union1d(np.flatnonzero(close & free & single & single[lead]), [lead])
            free[members] = False
            by_chain = (counted[:, members].sum(axis=1) > 0).reshape(chains, -1).mean(axis=1)
            terms = pool.design.terms
            found.append(
                {
                    "param": self.name,
                    "lead": terms[lead],
                    "size": len(members),
                    "members": ", ".join(
                        terms[members[np.argsort(-probability[members], kind="stable")]]
                    ),
                    "probability": by_chain.mean(),
                    "chain_range": np.ptp(by_chain),
                }
            )
        return found


def inclusion_tables(
    idata: xr.DataTree, population: Population, plans: Mapping[str, Plan]
) -> dict[str, xr.Dataset]:
    """The groups `inclusion`, `groups` and `supports` of a posterior."""
    chains = idata["posterior"].sizes["chain"]
    visits = [Visits(idata, name, plan) for name, plan in plans.items()]
    totals = [np.zeros((chains, len(each.pool))) for each in visits]
    size = max(1, min(250, 1_000_000 // max(len(each.pool.matrix) for each in visits)))
    for chain, sets in enumerate(np.arange(len(population)).reshape(chains, -1)):
        for at, batch in enumerate(subject_draws(idata, population, sets, size)):
            for each, total in zip(visits, totals, strict=True):
                total[chain] += each.conditional(sets[at * size : (at + 1) * size], *batch).sum(
                    axis=0
                ) / len(sets)
    labels = {
        "param": (
            "candidate",
            np.repeat(list(plans), [len(each.pool) for each in visits]).astype(object),
        ),
        "covariate": (
            "candidate",
            np.concatenate([each.pool.design.terms.to_numpy(object) for each in visits]),
        ),
    }
    groups = [
        row
        for each, total in zip(visits, totals, strict=True)
        for row in each.groups(total.mean(axis=0), chains)
    ]
    columns = ["param", "lead", "size", "members", "probability", "chain_range"]
    ranked = pd.DataFrame(groups, columns=columns).sort_values(
        "probability", ascending=False, ignore_index=True
    )
    return {
        "inclusion": xr.Dataset(
            {"probability": (("chain", "candidate"), np.hstack(totals))}, labels
        ),
        "groups": frame_to_dataset(ranked.rename_axis("group")),
        "supports": frame_to_dataset(_supports(visits, chains).rename_axis("rank")),
    }


def _supports(visits: list[Visits], chains: int) -> pd.DataFrame:
    rows = [np.split(each.included.indices, each.included.indptr[1:-1]) for each in visits]
    keys = [
        tuple(tuple(sorted(terms.tolist())) for terms in draw) for draw in zip(*rows, strict=True)
    ]
    found = []
    for key, count in Counter(keys).most_common(_SUPPORTS):
        by_chain = np.array([each == key for each in keys]).reshape(chains, -1).mean(axis=1)
        names = {
            each.name: list(each.pool.design.terms[list(terms)])
            for each, terms in zip(visits, key, strict=True)
        }
        found.append((describe_support(names), count / len(keys), np.ptp(by_chain)))
    return pd.DataFrame(found, columns=["covariates", "probability", "chain_range"])
