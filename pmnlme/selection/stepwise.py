"""Choose covariates and random effects together (Delattre and Poursat 2020)."""

from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import combinations, islice

import numpy as np

from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.criteria import CRITERIA
from pmnlme.likelihood.maximum import ROUGH
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.model.model import Model
from pmnlme.population.population_model import Blocks, canonical
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Seed, running
from pmnlme.selection.conclusion import conclude
from pmnlme.selection.moves import covariate_moves, every_structure, random_effect_moves
from pmnlme.selection.penalties import Choice, Counted
from pmnlme.selection.result import Selection
from pmnlme.selection.scored_models import ScoredModels
from pmnlme.selection.search import Moves, descend

MOST_EXHAUSTIVE = 4096
_STAGES = ("random effects", "covariates")
_DIRECTIONS = ("both", "forward", "backward", "exhaustive")


def stepwise(
    model: Model,
    *,
    criterion: str = "bic_hybrid",
    random_effects: bool | Sequence[str] = True,
    direction: str = "both",
    start: str | Mapping[str, Iterable[str]] | None = None,
    executor: Executor | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Selection:
    """Choose the covariates, the random effects and their correlations, among a few dozen.

    The search alternates until nothing changes: random effects with the covariates held, then
    covariates with the random effects held. A factor enters or leaves whole.

    By default each stage has its own criterion (Delattre and Poursat 2020). The covariates are
    chosen by the hybrid BIC, and the random effects by ``-2 loglik + dim(Omega) log N``. Random
    effects that collapse, or have a correlation of 1, are then refused.

    Parameters
    ----------
    model
        A `Model`. Its random effects and covariance are where the search starts.
    criterion
        ``"bic_hybrid"`` for those two; or ``"bic"``, ``"bic_ntot"`` or ``"aic"`` for both stages.
    random_effects
        Whether to search the random effects too, or the names of the parameters to search.
    direction
        For the covariates: ``"both"``, ``"forward"`` or ``"backward"``. ``"exhaustive"`` fits
        every model, and refuses more than 4,096.
    start
        The candidates that are in at first: ``"empty"``, ``"full"``, or a mapping like
        `candidates`. By default full for a backward search and otherwise empty.
    executor
        Fits the models of each step in parallel, with the same result.
    random_seed, progressbar
        As for `fit`.
    """
    if criterion not in CRITERIA:
        raise ValueError(f"criterion must be one of {listing(CRITERIA)}, not {criterion!r}.")
    if direction not in _DIRECTIONS:
        raise ValueError(f"direction must be one of {listing(_DIRECTIONS)}, not {direction!r}.")
    params = _searched(model, random_effects)
    if not params and not model.candidate_designs:
        raise ValueError("There is nothing to search: give candidates or random_effects=True.")
    with running(progressbar) as progress:
        candidates = Candidates.prepare(model, min_carriers=1)
        two = criterion == "bic_hybrid" and bool(params)
        models = ScoredModels(candidates, Counted(criterion, candidates), progress, executor)
        start = ("full" if direction == "backward" else "empty") if start is None else start
        first = Choice(_support(candidates, start), model.blocks)
        structures = _structures(candidates, params) if direction == "exhaustive" else []
        population = models.population(first)
        if not population.full_rank:
            raise ValueError("The starting covariates are collinear or too many; start with fewer.")
        rng = np.random.default_rng(random_seed)
        base = maximize(model, population, rng, progress, ROUGH)[0]
        models.begin(first, base, "start")

        kinds: dict[str, Moves] = {}
        if params:
            kinds["random effects"] = partial(random_effect_moves, params=params)
        if candidates.pools:
            add, drop = direction != "backward", direction != "forward"
            kinds["covariates"] = partial(covariate_moves, add=add, drop=drop)
        if structures:
            _exhaust(models, structures)
        if two:
            _alternate(models, kinds, first, params)
        elif not structures:
            descend(models, kinds)
        return conclude(models, rng, progress)


def _alternate(
    models: ScoredModels, kinds: Mapping[str, Moves], choice: Choice, params: Sequence[int]
) -> None:
    """Take the two stages in turn until a model repeats, and leave that one the best.

    With the covariates held, ``bic`` charges just the entries of Omega, at log N.
    """
    hybrid, plain, seen = models.penalty, Counted("bic", models.candidates), set[Choice]()
    effects, covariates = ({k: x for k, x in kinds.items() if k == name} for name in _STAGES)
    while True:
        models.focus(plain, lambda x, held=choice.support: x.support == held, regular=params)
        descend(models, effects)
        while models.refuse_if_collapsed(params):
            descend(models, effects)
        if (choice := models.best.choice) in seen:
            return models.focus(hybrid, choice.__eq__, regular=params)
        seen.add(choice)
        # A covariate may leave a correlation at 1, which the next stage then removes.
        models.focus(hybrid, lambda x, held=choice.blocks: x.blocks == held, regular=())
        descend(models, covariates)
        choice = models.settle().choice


def _searched(model: Model, given: bool | Sequence[str]) -> list[int]:
    """The parameters whose random effect is in question; never one that is known."""
    params = model.template.params
    if isinstance(given, bool | np.bool_):
        return [
            j
            for j, each in enumerate(params.values())
            if given and (each.estimate or each.random) and each.omega is None
        ]
    names = [given] if isinstance(given, str) else given
    if wrong := [name for name in names if name not in params]:
        raise ValueError(f"random_effects names {listing(wrong)}; there are {listing(params)}.")
    if held := [name for name in names if params[name].omega is not None]:
        raise ValueError(f"The omega of {listing(held)} is held, so it cannot be searched.")
    return [j for j, name in enumerate(params) if name in names]


def _pairs(candidates: Candidates) -> list[Pair]:
    return [(param, term) for param, pool in candidates.pools.items() for term in range(len(pool))]


def _support(candidates: Candidates, start: str | Mapping[str, Iterable[str]]) -> frozenset[Pair]:
    if not isinstance(start, Mapping):
        if start not in ("empty", "full"):
            raise ValueError(f"start must be 'empty', 'full' or a mapping, not {start!r}.")
        return frozenset(_pairs(candidates) if start == "full" else ())
    known = {candidates.name(pair): pair for pair in _pairs(candidates)}
    wanted = [(name, term) for name, terms in start.items() for term in terms]
    if wrong := [pair for pair in wanted if pair not in known]:
        raise ValueError(f"start holds {listing(wrong)}, which are not candidates in the search.")
    return frozenset(known[pair] for pair in wanted)


def _structures(candidates: Candidates, params: Sequence[int]) -> list[Blocks]:
    """Every set of random effects, or an error if the models would be too many."""
    room = MOST_EXHAUSTIVE >> candidates.count
    kept = [[j for j in block if j not in params] for block in candidates.model.blocks]
    found = [canonical([*kept, *blocks]) for blocks in islice(every_structure(params), room + 1)]
    if len(found) > room:
        raise ValueError(
            f"An exhaustive search of {candidates.count} candidate effects "
            f"and {len(params)} random "
            f"effects is past the limit of {MOST_EXHAUSTIVE:,} models. Use direction='both'."
        )
    return found


def _exhaust(models: ScoredModels, structures: Sequence[Blocks]) -> None:
    """Fit every model: the structures for each support, from that support's first fit."""
    pairs, first = _pairs(models.candidates), models.best
    for size in range(len(pairs) + 1):
        bases = [Choice(frozenset(each), first.choice.blocks) for each in combinations(pairs, size)]
        models.score(bases, first, "exhaustive")
        for base in bases:
            parent = models.scored[base] if models.scored[base].maximum else first
            models.score([Choice(base.support, each) for each in structures], parent, "exhaustive")
