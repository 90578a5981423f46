"""The search on eBIC: adjustments first, then leaps by the deep search, then single moves."""

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np

from pmnlme.likelihood.maximum import Maximum
from pmnlme.likelihood.screening import Screen
from pmnlme.runtime.running import Progress
from pmnlme.selection.adjustments import BACKGROUND
from pmnlme.selection.deep_search import WorkingRegression
from pmnlme.selection.guard import Guard, Refusal
from pmnlme.selection.moves import covariate_moves
from pmnlme.selection.penalties import Choice, Extended
from pmnlme.selection.scored_models import REACH, Scored, ScoredModels

type Moves = Callable[[ScoredModels, Scored], list[Choice]]

_DOUBT = 2.0  # by how much the working regression may underrate a background
_MUCH = 0.4  # of the gain from a support, when a background alone makes it
_FAR = 5  # terms whose entry changes the variances enough to leap again


def descend(models: ScoredModels, kinds: Mapping[str, Moves], patience: int = 3) -> None:
    """Take each kind of move in turn until it stops helping, and repeat until none does.

    Then try the neighbours of the `patience` next best models, which finds changes that only
    pay together. A gain there resumes the descent.
    """
    order, left = list(kinds), patience
    while True:
        models.repair()
        best = models.best
        open_rows = [
            each
            for each in models.scored.values()
            if not each.expanded >= set(kinds) and (each is best or each.value < best.value + REACH)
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
        elif parent is not best and parent.expanded >= set(kinds):
            left -= 1


class Search:
    """Scores models from the fit `base`, which has no candidate in.

    Unless `guarded`, eBIC alone decides. With `adjust`, the `Adjustments` compete too.
    """

    def __init__(
        self,
        penalty: Extended,
        base: Maximum,
        progress: Progress,
        guarded: bool = True,
        adjust: bool = False,
    ) -> None:
        candidates, self._penalty, self._adjust = penalty.candidates, penalty, adjust
        self._guard = Guard(candidates, penalty.inclusion, penalty.elsewhere)
        self.models = ScoredModels(
            candidates, penalty, progress, guard=self._guard if guarded else None
        )
        self.models.begin(Choice(frozenset(), base.population.blocks), base, "empty")
        self._regressions: dict[tuple[int, Choice], WorkingRegression] = {}

    def run(self) -> None:
        """The whole search."""
        models, starts = self.models, list[Choice]()
        if self._adjust:
            written = models.best
            descend(models, {"adjustment": self._adjustments}, patience=0)
            # A new variance may only have taken in the effects of candidates.
            assert written.maximum is not None
            if models.best.choice.levels or sum(map(len, models.best.choice.blocks)) > len(
                written.maximum.population.random
            ):
                models.score(
                    [written.choice._replace(support=self.deep_support(written))], written, "search"
                )
        while len(starts) < 4 and all(_far_apart(models.best.choice, each) for each in starts):
            starts.append(models.best.choice)
            for row in self._leap(models.best):
                starts.append(row.choice)
                self._leap(row)
            self.descend()

    def descend(self) -> None:
        """Single moves from the best model."""
        models, moves = self.models, partial(covariate_moves, guard=self._guard)
        while True:
            descend(models, {"search": moves})
            if not self._adjust or "all adjustments" in (best := models.best).expanded:
                return
            best.expanded.add("all adjustments")
            choices = [*self._adjustments(models, best), *self._backgrounds(best)]
            models.score(choices, best, "adjustment")
            # A support is to be judged under the random effects that fit it best.
            for row in (models.scored[x] for x in choices if x.support == best.choice.support):
                if row.refusal and row.refusal.terms and row.criterion < best.criterion:
                    best.refusal = Refusal(f"once adjusted, {row.refusal.reason}")

    def empty(self) -> Scored:
        """The model with no candidate in, and the random effects of the best one. It has a fit."""
        choice = (best := self.models.best).choice._replace(support=frozenset())
        self.models.score([choice], best, "empty", complete=True)
        if (row := self.models.scored[choice]).maximum is None:
            raise ValueError(
                f"The adjusted model with no candidate in failed ({row.error}). Try adjust=False."
            )
        return row

    def deep_support(self, parent: Scored) -> frozenset[tuple[int, int]]:
        """What the deep search finds from a model."""
        return _pairs(self._deep(parent))

    def _deep(self, parent: Scored) -> dict[int, list[int]]:
        """The deep search on each parameter, given the others' candidates."""
        found, choice = {}, parent.choice
        for param in self.models.candidates.pools:
            key = param, choice._replace(support=frozenset())
            self._regressions.pop(key, None)
            rest = frozenset(pair for pair in choice.support if pair[0] != param)
            entry = self._penalty.entry(choice._replace(support=rest), param)
            charge = partial(self._penalty.of_terms, rest, param)
            found[param] = self._regression(parent, param).search(entry, charge).terms
        return found

    def _regression(self, parent: Scored, param: int) -> WorkingRegression:
        """That of the latest leap under these random effects."""
        if (key := (param, parent.choice._replace(support=frozenset()))) not in self._regressions:
            assert parent.maximum is not None
            self._regressions[key] = WorkingRegression(self._guard, parent.maximum, param)
        return self._regressions[key]

    def _leap(self, parent: Scored) -> list[Scored]:
        """Score the deep search's support. Returns any model that has a new background."""
        terms = self._deep(parent)
        choice = parent.choice._replace(support=_pairs(terms))
        wider = self._with_backgrounds(parent, terms, afresh=True)
        self.models.score([choice], parent, "search")
        self.models.score(wider, parent, "adjustment", complete=True)
        return [row for each in wider if (row := self.models.scored[each]).maximum is not None]

    def _adjustments(self, models: ScoredModels, parent: Scored) -> list[Choice]:
        return list(models.adjustments.moves(parent.choice))

    def _backgrounds(self, parent: Scored) -> list[Choice]:
        assert parent.maximum is not None
        candidates, support = self.models.candidates, parent.choice.support
        if not any(map(self.models.adjustments.has_background, candidates.pools)):
            return []
        ranked = sorted(
            sorted(support), key=Screen(candidates, parent.maximum, support).drop, reverse=True
        )
        terms = {param: [term for j, term in ranked if j == param] for param in candidates.pools}
        return self._with_backgrounds(parent, terms)

    def _with_backgrounds(
        self, parent: Scored, terms: Mapping[int, list[int]], afresh: bool = False
    ) -> list[Choice]:
        """The choice that has a background wherever that promises to do better than these terms.

        If it alone explains much of what they do, they may only stand in for it, and hide the true
        ones. A search that may start `afresh` then tries it with none of them.
        """
        assert parent.maximum is not None
        adjustments, kept, levels = self.models.adjustments, dict(terms), parent.choice.levels
        price = np.log(self.models.candidates.model.data.n_subjects)
        for param, own in terms.items() if self._adjust else ():
            varies = param in parent.maximum.population.varying
            if not varies or (BACKGROUND, param) in levels or not adjustments.has_background(param):
                continue
            rest = _pairs({j: each for j, each in terms.items() if j != param})
            charge = partial(self._penalty.of_terms, rest, param)
            found = (regression := self._regression(parent, param)).with_background(own, charge)
            promising = found.value + price < regression.value(own) + charge(own) + _DOUBT
            # With fewer columns than units a background can mimic any support, which shows nothing.
            columns, units = self.models.candidates.pools[param].matrix.shape
            if afresh and own and not promising and columns >= units:
                found, empty = regression.with_background([], charge), regression.value([])
                explained = empty - (found.value - charge([]))
                promising = explained > max(price, _MUCH * (empty - regression.value(own)))
            if promising and adjustments.allows(levels | {(BACKGROUND, param)}):
                kept[param], levels = found.terms, levels | {(BACKGROUND, param)}
        choice = Choice(_pairs(kept), parent.choice.blocks, levels)
        return [choice] * (levels != parent.choice.levels)


def _pairs(terms: Mapping[int, list[int]]) -> frozenset[tuple[int, int]]:
    return frozenset((param, term) for param, own in terms.items() for term in own)


def _far_apart(one: Choice, other: Choice) -> bool:
    return one[1:] != other[1:] or len(one.support ^ other.support) >= _FAR
