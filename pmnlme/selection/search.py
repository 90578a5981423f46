"""The local search that serves eBIC and hybrid BIC alike."""

from collections.abc import Callable, Mapping

from pmnlme.selection.board import Board, Scored
from pmnlme.selection.penalties import Choice

type Moves = Callable[[Board, Scored], list[Choice]]

_REACH = 10.0  # how far behind the best a model may be and still have its neighbours tried


def descend(board: Board, kinds: Mapping[str, Moves], patience: int = 3) -> None:
    """Take each kind of move in turn until it stops helping, and repeat until none does.

    Then try the neighbours of the `patience` next best models, which finds changes that only
    pay together. A gain there resumes the descent.
    """
    order, left = list(kinds), patience
    while True:
        best = board.best
        open_rows = [
            each
            for each in board.scored.values()
            if len(each.expanded) < len(kinds) and each.value < best.value + _REACH
        ]
        parent = min(open_rows, key=lambda each: each.value, default=None)
        if parent is None or (parent is not best and not left):
            return
        while order[0] in parent.expanded:
            order.append(order.pop(0))
        parent.expanded.add(order[0])
        board.score(kinds[order[0]](board, parent), parent, order[0])
        if board.best is not best:
            left = patience
        elif parent is not best and len(parent.expanded) == len(kinds):
            left -= 1
