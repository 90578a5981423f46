"""Every model that a search has scored; none is fitted twice."""

from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd

from pmnlme.likelihood.maximum import FINE, Maximum
from pmnlme.likelihood.screening import check_searchable
from pmnlme.likelihood.uncertainty import assess
from pmnlme.model.candidates import Candidates, describe_support
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.jobs import describe, run_jobs
from pmnlme.runtime.running import Progress
from pmnlme.selection.adjustments import Adjustments
from pmnlme.selection.guard import Guard, Refusal
from pmnlme.selection.penalties import Choice, Penalty

REACH = 10.0  # how far behind the best a model may be and still have its neighbours tried
_SINGULAR = 0.01  # the least eigenvalue of correlations, which for two is 1 less their size


@dataclass
class Scored:
    """One model, with its maximum or the reason that it has none."""

    choice: Choice
    penalty: float
    source: str
    step: int
    move: str
    maximum: Maximum | None = None
    error: str = ""
    polished: bool = False
    led: bool = False  # whether it was the best model after its step
    expanded: set[str] = field(default_factory=set)
    refusal: Refusal | None = None
    aside: bool = False  # whether it lies outside the present stage of the search

    @property
    def criterion(self) -> float:
        """Infinite if the fit failed."""
        return np.inf if self.maximum is None else self.penalty - 2 * self.maximum.loglik

    @property
    def value(self) -> float:
        """The criterion of a model that may be chosen."""
        return np.inf if self.refusal or self.aside else self.criterion


class ScoredModels:
    """Fits models on request, each warm-started from the model that it was derived from.

    A `guard` may refuse a support, and with it any new correlation of 1 is refused too.
    """

    def __init__(
        self,
        candidates: Candidates,
        penalty: Penalty,
        progress: Progress,
        executor: Executor | None = None,
        guard: Guard | None = None,
    ) -> None:
        self.adjustments, self._guard, self._regular = (
            Adjustments(candidates),
            guard,
            list(candidates.pools) if guard else [],
        )
        self.candidates, self.penalty = candidates, penalty
        self._progress, self._executor = progress, executor
        self.scored: dict[Choice, Scored] = {}
        self._step = 0

    @property
    def best(self) -> Scored:
        """The model with the lowest criterion."""
        rows = (each for each in self.scored.values() if not each.aside)
        return min(rows, key=lambda each: (each.value, each.criterion))

    def population(self, choice: Choice) -> PopulationModel:
        """The population model of a choice."""
        effects, levels = (
            self.candidates.effects(choice.support),
            self.adjustments.terms(choice.levels),
        )
        return self.candidates.model.population(effects, choice.blocks, levels)

    def focus(self, penalty: Penalty, within: Callable[..., bool], regular: Sequence[int]) -> None:
        """From now on rank by this criterion, and only the models `within` a stage.

        Correlations of 1 are refused in any block that holds one of the `regular` parameters.
        """
        self.penalty, self._regular = penalty, list(regular)
        for choice, row in self.scored.items():
            row.aside = not within(choice)
            if row.maximum is not None:
                row.penalty = penalty.total(choice, row.maximum.population)
                if not row.aside and (not regular or not row.refusal):
                    row.refusal = self._refusal(choice, row.maximum)

    def begin(self, choice: Choice, maximum: Maximum, source: str) -> Scored:
        """Enter the first model, which is already fitted."""
        check_searchable(self.candidates, maximum)
        penalty = self.penalty.total(choice, maximum.population)
        self.scored[choice] = Scored(choice, penalty, source, 0, "", maximum, led=True)
        return self.scored[choice]

    def score(
        self, choices: Iterable[Choice], parent: Scored, source: str, complete: bool = False
    ) -> None:
        """Fit those of `choices` that are new, as one step; if `complete`, even the losers."""
        fresh = [choice for choice in dict.fromkeys(choices) if choice not in self.scored]
        if not fresh or parent.maximum is None:
            return
        self._step += 1
        leader, jobs, rows = self.best, [], []
        for choice in fresh:
            population = self.population(choice)
            penalty = self.penalty.total(choice, population)
            rows.append(
                Scored(choice, penalty, source, self._step, self._move(parent.choice, choice))
            )
            jobs.append((population, -np.inf if complete else (penalty - leader.value) / 2))
        for done, (index, result) in enumerate(
            run_jobs(partial(_refit, parent.maximum), jobs, self._executor)
        ):
            if isinstance(result, Exception):
                rows[index].error = describe(result)
            else:
                rows[index].maximum = result
                if rows[index].criterion < leader.value + REACH or not self._guard:
                    rows[index].refusal = self._refusal(rows[index].choice, result)
            self._progress.show(
                f"Step {self._step}: {self.penalty.name} {leader.value:.1f}", done, len(jobs)
            )
        self.scored |= zip(fresh, rows, strict=True)
        self.best.led = True

    def _refusal(self, choice: Choice, maximum: Maximum) -> Refusal | None:
        chol, written = maximum.population.unpack(maximum.theta)[1], self.candidates.model.blocks
        # A search on eBIC leaves the user's own correlations alone.
        for block in (each for each in choice.blocks if set(each) & set(self._regular)):
            if len(block) > 1 and not (self._guard and block in written):
                rows = chol[list(block)] / np.linalg.norm(chol[list(block)], axis=1)[:, None]
                if not np.linalg.eigvalsh(np.nan_to_num(rows @ rows.T))[0] > _SINGULAR:
                    return Refusal("its correlations are singular")
        return self._guard(choice.support, maximum) if self._guard else None

    def refuse_if_collapsed(self, params: Sequence[int]) -> bool:
        """Refuse the best model, if its random effect on any of these parameters has collapsed."""
        best, model = self.settle(), self.candidates.model
        assert best.maximum is not None
        names = [best.maximum.population.names[j] for j in params]
        if collapsed := [x for x in assess(model, best.maximum).collapsed if x in names]:
            best.refusal = Refusal(f"its random effect on {collapsed[0]} collapsed")
        else:  # the polish may have taken a correlation to 1
            best.refusal = self._refusal(best.choice, best.maximum)
        return bool(best.refusal) and self.best.refusal is None

    def repair(self) -> None:
        """Drop the terms to blame from any model that would lead if the guard admitted it."""
        while rows := [
            row
            for row in self.scored.values()
            if row.refusal
            and row.refusal.terms
            and "repair" not in row.expanded
            and row.criterion < self.best.value
        ]:
            row = min(rows, key=lambda each: each.criterion)
            row.expanded.add("repair")
            assert row.refusal is not None
            (support, *_), weak = row.choice, row.refusal.terms
            smaller = [support - set(weak), *[support - set(weak[:1])] * (len(weak) <= 3)]
            self.score([row.choice._replace(support=each) for each in smaller], row, "search")

    def settle(self) -> Scored:
        """Polish the best model, and any that its numerical error leaves in contention."""
        while True:
            best = self.best
            close = [
                each
                for each in self.scored.values()
                if not each.polished and each.value < best.value + _doubt(each) + _doubt(best)
            ]
            if not close:
                best.led = True
                return best
            row = min(close, key=lambda each: each.value)
            assert row.maximum is not None
            fine = row.maximum.polish(FINE)
            row.maximum, row.polished = fine if np.isfinite(fine.loglik) else row.maximum, True

    def table(self) -> pd.DataFrame:
        """One row for each model, in the order scored."""
        best, rows = self.best, []
        for each in self.scored.values():
            fitted = each.maximum
            rows.append(
                {
                    "step": each.step,
                    "source": each.source,
                    "move": each.move,
                    "covariates": describe_support(self.candidates.names(each.choice.support)),
                    "random_effects": self._random_effects(each.choice),
                    "size": len(each.choice.support),
                    "loglik": np.nan if fitted is None else fitted.loglik,
                    "loglik_se": np.nan if fitted is None else fitted.error,
                    self.penalty.name: np.nan if fitted is None else each.criterion,
                    "converged": fitted is not None and fitted.converged,
                    "accepted": each.led,
                    "best": each is best,
                    "refused": each.refusal.reason if each.refusal else "",
                    "error": each.error,
                }
            )
        return pd.DataFrame(rows).rename_axis("model")

    def _random_effects(self, choice: Choice) -> str:
        names = list(self.candidates.model.params)
        blocks = ["~".join(names[j] for j in block) for block in choice.blocks]
        levels = [f"{names[j]} | {kind}" for kind, j in sorted(choice.levels, reverse=True)]
        return ", ".join([*blocks, *levels]) or "none"

    def _move(self, before: Choice, after: Choice) -> str:
        changes = [
            "{0} {2} on {1}".format(verb, *self.candidates.name(pair))
            for verb, pairs in (
                ("drop", before.support - after.support),
                ("add", after.support - before.support),
            )
            for pair in sorted(pairs)
        ]
        if before[1:] != after[1:]:
            changes.append(f"random effects {self._random_effects(after)}")
        return ", ".join(changes)


def _doubt(row: Scored) -> float:
    """How far the criterion may be from its exact value."""
    if row.maximum is None or row.polished:
        return 1e-9
    return 0.1 + 4 * np.nan_to_num(row.maximum.error, nan=0.3) + 2 * min(row.maximum.remaining, 1)


def _refit(parent: Maximum, job: tuple[PopulationModel, float]) -> Maximum:
    population, bar = job
    if not population.full_rank:
        raise ValueError("The covariates are collinear.")
    maximum = parent.refit(population, bar)
    if not np.isfinite(maximum.loglik):
        raise FloatingPointError("The likelihood is zero or undefined at the warm start.")
    return maximum
