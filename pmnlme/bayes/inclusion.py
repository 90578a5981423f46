"""What the draws say about the candidates."""

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.sparse import csr_array
from scipy.special import expit

from pmnlme.bayes.counts import GROUP_COLUMNS, OFTEN, Counts, with_leads
from pmnlme.bayes.posterior import subject_draws, visited_effects
from pmnlme.bayes.specification import Specification
from pmnlme.likelihood.labelled import frame_to_dataset
from pmnlme.model.estimates import Estimates
from pmnlme.population.candidate_matrix import Precision
from pmnlme.population.gains import log_bayes_factors
from pmnlme.runtime.arrays import Array

_GROUPED = 0.8  # the correlation with a group's lead that makes a candidate a member
_LEAST_LEAD = 0.01
_MOST_TERMS = 20_000_000  # draws times candidates, whose conditional probabilities are averaged


class Visits:
    """The sparse draws of one parameter's candidates, by column of its pool."""

    def __init__(self, idata: xr.DataTree, spec: Specification, param: int) -> None:
        self._population, self._param, self._searched = spec.population, param, spec.searched[param]
        self.name, self.pool = spec.population.names[param], self._searched.pool
        visited, design = idata["effects"].to_dataset(), self.pool.design
        own = np.flatnonzero(visited["param"].to_numpy() == self.name)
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

    def conditional(self, sets: Array, estimates: Estimates, mean: Array, phi: Array) -> Array:
        """Each term's probability given the rest of each draw, with its effect integrated out."""
        random, given, pool = self._population.random, self._searched, self.pool
        included = self.included[sets].toarray()
        if self._param not in random:
            return included
        at = np.searchsorted(random, self._param)
        inverse = np.linalg.inv(estimates.chol[:, random])
        precision = (inverse.mT @ inverse)[:, at]
        score = pool.times(((phi - mean)[..., random] @ precision[..., None])[..., 0].T).T
        shared = included & given.inclusion.shared
        odds = given.inclusion.entry_log_odds(shared.sum(axis=1, keepdims=True) - shared)
        beta = self.beta[sets].toarray()
        for terms, columns, gram in self._grams:
            information = precision[:, at, None, None, None] * gram
            own = score[:, columns] + np.einsum("stwv,stv->stw", information, beta[:, columns])
            odds[:, terms] += log_bayes_factors(information, own, given.slab)
        # The samplers admit no more columns than there are units.
        widths = pool.design.widths
        fits = included | ((included @ widths)[:, None] + widths <= pool.matrix.shape[1])
        return expit(odds) * fits

    @cached_property
    def _grams(self) -> list[tuple[Array, Array, Array]]:
        ones = Precision(self.pool.by_unit(np.ones(len(self._population.design))))
        return [(terms, at, self.pool.gram(at, ones)) for terms, at in self.pool.by_width]

    def groups(self, probability: Array) -> list[pd.Index]:
        """Clump correlated candidates around the likeliest, which comes first in its group."""
        pool, found = self.pool, []
        first, single = pool.design.bounds[:-1], pool.design.widths == 1
        free, order = np.ones(len(pool), dtype=bool), np.argsort(-probability, kind="stable")
        shares = self.included.sum(axis=0) / self.included.shape[0]
        for lead in order[((probability > _LEAST_LEAD) | (shares >= OFTEN))[order]]:
            if not free[lead]:
                continue
            column = pool.by_subject(first[lead]) - pool.mean[first[lead]]
            close = np.abs(pool.times(column[:, None]))[first, 0] >= _GROUPED * len(column)
            free[lead] = False
            others = np.flatnonzero(close & free & single & single[lead])
            free[others] = False
            ranked = others[np.argsort(-probability[others], kind="stable")]
            found.append(pool.design.terms[np.append(lead, ranked)])
        return found


def add_inclusion(idata: xr.DataTree, spec: Specification, estimates: Estimates | None) -> None:
    """Add the groups `inclusion`, `groups` and `supports`, and each visited candidate's lead.

    The conditional probabilities hold only in the model as generated. Without its `estimates`, the
    probabilities are the shares of the draws.
    """
    chains, draws = (idata["posterior"].sizes[dim] for dim in ("chain", "draw"))
    shrunk = set(idata["effects"]["param"].to_numpy()[idata["effects"]["shrunk"].to_numpy() > 0])
    if not (
        visits := [
            Visits(idata, spec, j) for j in spec.searched if spec.population.names[j] not in shrunk
        ]
    ):
        return
    everything = np.arange(chains * draws).reshape(chains, -1)
    totals = [
        np.array([x.included[sets].sum(axis=0) / draws for sets in everything]) for x in visits
    ]
    if estimates is not None:
        width = max(len(each.pool.matrix) for each in visits)
        size, step = (
            max(1, min(250, 1_000_000 // width)),
            min(4, 1 + everything.size * width // _MOST_TERMS),
        )
        for chain, sets in enumerate(everything[:, ::step]):
            sums: list[Any] = [0] * len(visits)
            for at, batch in enumerate(subject_draws(idata, estimates, sets, size)):
                own = sets[at * size : (at + 1) * size]
                sums = [
                    x + each.conditional(own, *batch).sum(axis=0)
                    for x, each in zip(sums, visits, strict=True)
                ]
            for total, each in zip(totals, sums, strict=True):
                total[chain] = each / len(sets)
    labels = {
        "chain": idata["posterior"]["chain"].to_numpy(),
        "param": (
            "candidate",
            np.repeat([each.name for each in visits], [len(each.pool) for each in visits]).astype(
                object
            ),
        ),
        "covariate": (
            "candidate",
            np.concatenate([each.pool.design.terms.to_numpy(object) for each in visits]),
        ),
    }
    idata["inclusion"] = xr.Dataset(
        {"probability": (("chain", "candidate"), np.hstack(totals))},
        labels,
        {"draws": idata["posterior"].sizes["draw"]},
    )
    groups = [
        (each.name, members)
        for each, total in zip(visits, totals, strict=True)
        for members in each.groups(total.mean(axis=0))
    ]
    idata["effects"] = with_leads(idata["effects"].to_dataset(), groups)
    rows = [(name, members[0], len(members), ", ".join(members)) for name, members in groups]
    counts = Counts(idata)
    idata["groups"] = frame_to_dataset(counts.groups(pd.DataFrame(rows, columns=GROUP_COLUMNS)))
    idata["supports"] = frame_to_dataset(counts.supports())
