"""The local search that serves eBIC and hybrid BIC alike."""

from collections.abc import Callable, Mapping

from pmnlme.selection.penalties import Choice
from pmnlme.selection.scored_models import Scored, ScoredModels

type Moves = Callable[[ScoredModels, Scored], list[Choice]]

_REACH = 10.0  # how far behind the best a model may be and still have its neighbours tried


def descend(models: ScoredModels, kinds: Mapping[str, Moves], patience: int = 3) -> None:
    """Take each kind of move in turn until it stops helping, and repeat until none does.

    Then try the neighbours of the `patience` next best models, which finds changes that only
    pay together. A gain there resumes the descent.
    """
    order, left = list(kinds), patience
    while True:
        best = models.best
        open_rows = [
            each
            for each in models.scored.values()
            if len(each.expanded) < len(kinds) and each.value < best.value + _REACH
        ]
        parent = min(open_rows, key=lambda each: each.value, default=None)
        if parent is None or (parent is not best and not left):
            return
        while order[0] in parent.expanded:
            order.append(order.pop(0))
        parent.expanded.add(order[0])
        models.score(kinds[order[0]](models, parent), parent, order[0])
        if models.best is not best:
            left = patience
        elif parent is not best and len(parent.expanded) == len(kinds):
            left -= 1
