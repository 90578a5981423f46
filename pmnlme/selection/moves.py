"""The neighbours of a model: other covariates, or other random effects."""

from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np

from pmnlme.likelihood.screening import Screen
from pmnlme.population.population_model import Blocks, PopulationModel, canonical
from pmnlme.selection.guard import Guard
from pmnlme.selection.penalties import Choice
from pmnlme.selection.scored_models import Scored, ScoredModels

_MOST = 5  # moves fitted exactly from one model
_DOUBT = 3.0  # how far, in the criterion, a screened move may be misjudged


def covariate_moves(
    models: ScoredModels,
    parent: Scored,
    *,
    add: bool = True,
    drop: bool = True,
    guard: Guard | None = None,
) -> list[Choice]:
    """The few adds, drops and swaps that the screen expects most from.

    From the best model its most promising add and drop are always fitted, as a check on the screen.
    """
    assert parent.maximum is not None
    support, penalty = parent.choice.support, models.penalty
    screen = Screen(models.candidates, parent.maximum, support)
    smaller = {pair: parent.choice._replace(support=support - {pair}) for pair in sorted(support)}
    saved = {pair: penalty.entry(choice, pair[0])[pair[1]] for pair, choice in smaller.items()}
    drops = {smaller[pair]: screen.drop(pair) - saved[pair] for pair in smaller if drop}
    adds: dict[Choice, float] = {}
    swaps: dict[Choice, float] = {}
    for param in models.candidates.pools if add else ():
        chosen = [term for owner, term in support if owner == param]
        room = _has_room(models, parent.maximum.population, param, chosen)
        for pair, change in screen.entries(param, smaller if drop else ()):
            if not room and (pair is None or pair[0] != param):
                continue
            rest = parent.choice if pair is None else smaller[pair]
            change = change + penalty.entry(rest, param) - (0 if pair is None else saved[pair])
            change[chosen] = np.inf
            top = np.argpartition(change, min(2 * _MOST, len(change) - 1))[: 2 * _MOST]
            kept = [term for owner, term in rest.support if owner == param]
            for term in np.sort(top[np.isfinite(change[top])]).tolist():
                if guard and change[term] < _DOUBT and guard.twin(param, term, kept) is not None:
                    continue
                choice = rest._replace(support=rest.support | {(param, term)})
                (adds if pair is None else swaps)[choice] = change[term]

    expected = adds | drops | swaps
    lead = min(expected.values(), default=0)
    bar = min(models.best.value - parent.value, 0.7 * lead if lead < 0 else 0) + _DOUBT
    ranked = sorted(expected, key=expected.__getitem__)
    moves = [choice for choice in ranked if expected[choice] < bar and choice not in models.scored][
        :_MOST
    ]
    if parent is models.best and lead > -_DOUBT:
        moves += [min(kind, key=kind.__getitem__) for kind in (adds, drops) if kind]
    return moves


def _has_room(
    models: ScoredModels, population: PopulationModel, param: int, chosen: list[int]
) -> bool:
    """Whether a parameter may take another candidate: near one for each unit, any would fit."""
    design, columns = models.candidates.pools[param].design, population.columns(param)
    taken = design.widths[chosen].sum()
    spare = len(design.values) - design.between_units(columns) + taken
    return bool(taken < max(spare / 2, min(spare - (param in population.varying), 3)))


def random_effect_moves(
    models: ScoredModels, parent: Scored, *, params: Sequence[int]
) -> list[Choice]:
    """Add, drop or swap one random effect, join two blocks, or free one effect from its block."""
    support, blocks, _ = parent.choice
    present = [j for j in params if any(j in block for block in blocks)]
    absent = [j for j in params if j not in present]

    def without(param: int) -> list[Sequence[int]]:
        return [[j for j in block if j != param] for block in blocks]

    searched = [block for block in blocks if set(block) <= set(params)]
    options: list[Sequence[Sequence[int]]] = [[*blocks, [j]] for j in absent]
    options += [_joined(blocks, block, [j]) for j in absent for block in searched]
    options += [_joined(blocks, *two) for two in combinations(searched, 2)]
    options += [without(j) for j in present] + [[*without(j), [j]] for j in present]
    options += [[*without(j), [k]] for j in present for k in absent]
    return [Choice(support, canonical(option)) for option in options]


def _joined(blocks: Blocks, one: Sequence[int], other: Sequence[int]) -> list[Sequence[int]]:
    return [*(block for block in blocks if block not in (one, other)), [*one, *other]]


def every_structure(params: Sequence[int]) -> Iterator[Blocks]:
    """Every subset of the parameters, in every partition into blocks."""
    if not params:
        yield ()
        return
    for blocks in every_structure(params[1:]):
        yield blocks
        yield canonical([*blocks, params[:1]])
        yield from (canonical(_joined(blocks, block, params[:1])) for block in blocks)
