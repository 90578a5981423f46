"""One selection for each group of candidates, joined into one result."""

import warnings
from collections.abc import Callable, Hashable, Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.columns import sort_labels, to_labels
from pmnlme.data.design import Design
from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.maximum import ROUGH, Maximum
from pmnlme.model.candidates import Candidates, describe_support
from pmnlme.model.fingerprint import digest
from pmnlme.model.model import Model
from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.inclusion import Inclusion
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.checkpoint import Checkpoint
from pmnlme.runtime.jobs import describe
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Progress, Seed, running
from pmnlme.selection.conclusion import conclude
from pmnlme.selection.moves import covariate_moves
from pmnlme.selection.penalties import Extended
from pmnlme.selection.result import Selection
from pmnlme.selection.search import Search, descend
from pmnlme.selection.select import MAP_KIND, Run, Settings


def scan(
    model: Model,
    by: pd.Series | Mapping[Any, Any] | Callable[[str], Hashable],
    *,
    spikes: Any = None,
    slab: float | Mapping[str, float] | None = None,
    prior: Any = None,
    search: bool = True,
    adjust: bool = True,
    min_carriers: int | None = None,
    executor: Executor | None = None,
    checkpoint: str | PathLike[str] | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Selection:
    """Run `select` on each group of candidates, then fit the groups' choices together.

    The search of `select` first runs on all the candidates, which settles the adjustments and
    leaves a support for the groups' choices to improve on. Every eBIC counts all the candidates of
    all the groups, so more groups do not mean more false positives.
    A group that fails is reported in ``groups``, and the others are kept.

    Parameters
    ----------
    model
        A `Model` with candidates.
    by
        Each candidate's group: a Series or mapping from candidate to group, such as
        ``genotypes.markers["chromosome"]``; a mapping from group to a list of candidates; or a
        function of the name.
    spikes, slab, prior, search, adjust, min_carriers, random_seed, progressbar
        As for `select`.
    executor
        Runs the groups in parallel, with the same result.
    checkpoint
        A folder that keeps each finished group, so that the same call resumes a killed scan.
    """
    with running(progressbar) as progress:
        settings = Settings.read(model, spikes, slab, search, adjust)
        candidates = Candidates.prepare(model, min_carriers)
        inclusion = candidates.inclusion(prior)
        members = _members(candidates, by)
        priors = [(each.a, each.b, each.log_odds) for each in inclusion.values()]
        stated = [param for param, each in inclusion.items() if each.stated_for]
        identity = partial(
            digest,
            model,
            "scan",
            members,
            priors,
            settings.spikes,
            settings.slab,
            search,
            min_carriers,
            stated,
            f"adjust={settings.adjust}",
        )
        store = Checkpoint(checkpoint, identity, random_seed)
        base = maximize(model, model.population(), store.rng(0), progress, ROUGH)[0]

        whole = Search(Extended(candidates, inclusion), base, progress, search, settings.adjust)
        if search:
            whole.run()
        empty = whole.empty()
        assert empty.maximum is not None

        # Workers get the model without its candidates, and each group's own compact columns.
        light = whole.models.adjustments.model(empty.choice).without_candidates()
        added = empty.maximum.population.size - base.population.size
        jobs = [
            _Group(
                {param: candidates.pools[param].design.take(at) for param, at in terms.items()},
                candidates.least,
                *_share(inclusion, terms),
                added,
                store.rng(1, index),
            )
            for index, terms in enumerate(members.values())
        ]
        work = partial(_select_group, light, replace(settings, adjust=False), empty.maximum)
        results = store.run(work, jobs, executor, progress, "Groups")
        failed = {
            name: result
            for name, result in zip(members, results, strict=True)
            if isinstance(result, Exception)
        }
        if failed and len(failed) == len(members):
            raise next(iter(failed.values()))
        selection = _combine(whole, search, members, results, store.rng(2), progress)
    if failed:
        warnings.warn(
            f"Groups {listing(failed)} failed and were left out; see .groups.", stacklevel=2
        )
    return selection


def _members(candidates: Candidates, by: Any) -> dict[str, dict[int, Array]]:
    """For each group, its terms in each pool."""
    if isinstance(by, Mapping) and all(pd.api.types.is_list_like(value) for value in by.values()):
        by = pd.Series(
            [group for group, names in by.items() for _ in names],
            [name for names in by.values() for name in names],
        )
    if not (isinstance(by, pd.Series | Mapping) or callable(by)):
        raise ValueError(
            "by must give each candidate's group: a Series indexed by candidate, such as "
            f"genotypes.markers['chromosome'], a mapping or a function; not {type(by).__name__}."
        )
    if not callable(by):
        by = pd.Series(by)
        by.index = by.index.astype("str")
        if by.index.has_duplicates:
            raise ValueError(f"by lists {listing(by.index[by.index.duplicated()])} more than once.")
    labels = {
        param: to_labels(pool.design.terms.map(by)) for param, pool in candidates.pools.items()
    }
    for param, groups in labels.items():
        if groups.isna().any():
            raise ValueError(
                "by gives no group for "
                f"{listing(candidates.pools[param].design.terms[groups.isna().to_numpy()])}."
            )
    positions = {param: groups.groupby(groups).indices for param, groups in labels.items()}
    names = sort_labels(
        pd.Series([name for groups in positions.values() for name in groups], dtype="str")
    )
    return {
        name: {param: groups[name] for param, groups in positions.items() if name in groups}
        for name in names
    }


def _share(
    inclusion: Mapping[int, Inclusion], terms: Mapping[int, Array]
) -> tuple[dict[int, Inclusion], int]:
    """The prior on some terms, and how many others of the whole search eBIC must count."""
    own = {param: inclusion[param].take(at) for param, at in terms.items() if len(at)}
    everywhere, here = (
        sum(int(each.unstated.sum()) for each in priors.values()) for priors in (inclusion, own)
    )
    return own, everywhere - here


@dataclass(frozen=True)
class _Group:
    designs: Mapping[int, Design]
    least: Mapping[int, int]
    inclusion: Mapping[int, Inclusion]
    elsewhere: int
    added: int
    rng: np.random.Generator


def _select_group(model: Model, settings: Settings, base: Maximum, group: _Group) -> dict[str, Any]:
    candidates = Candidates(
        model,
        {
            param: CandidateMatrix.standardise(design, list(model.params.values())[param].estimate)
            for param, design in group.designs.items()
        },
        {},
        group.least,
    )
    run = Run(
        Extended(candidates, group.inclusion, group.elsewhere, group.added),
        settings,
        base,
        group.rng,
        Progress(),
    )
    best = run.models.best
    return {
        "support": sorted(best.choice.support),
        "selected": describe_support(candidates.names(best.choice.support)),
        "ebic": best.value,
        "table": run.models.table().to_dict("list"),
    }


def _combine(
    whole: Search,
    search: bool,
    members: Mapping[str, Mapping[int, Array]],
    results: list[Any],
    rng: np.random.Generator,
    progress: Progress,
) -> Selection:
    """Score the groups' choices, which may echo one another through relatedness, and search on."""
    models, rows, tables, supports = whole.models, [], [], []
    for (name, terms), result in zip(members.items(), results, strict=True):
        size = sum(map(len, terms.values()))
        if isinstance(result, Exception):
            rows.append((name, size, "", np.nan, describe(result)))
            continue
        rows.append((name, size, result["selected"], result["ebic"], ""))
        tables.append(pd.DataFrame(result["table"]).iloc[1:].assign(group=name, best=False))
        supports.append(frozenset((j, int(terms[j][term])) for j, term in result["support"]))
    empty, supports = whole.empty(), [*supports, frozenset().union(*supports)]
    models.score([empty.choice._replace(support=each) for each in supports], empty, "groups")
    if search:
        whole.descend()
    else:
        descend(models, {"search": partial(covariate_moves, add=False)})
    selection = conclude(models, rng, progress)
    effects = selection.table["random_effects"][list(models.scored).index(empty.choice)]
    tables = [each.assign(random_effects=effects) for each in tables]
    table = pd.concat([selection.table.assign(group="all"), *tables], ignore_index=True)
    index = models.candidates.index
    chosen = index.isin([models.candidates.name(pair) for pair in models.best.choice.support])
    return replace(
        selection,
        table=table.rename_axis("model"),
        inclusion=pd.Series(chosen * 1.0, index, name=MAP_KIND),
        groups=pd.DataFrame(
            rows, columns=["group", "candidates", "selected", "ebic", "error"]
        ).set_index("group"),
    )
