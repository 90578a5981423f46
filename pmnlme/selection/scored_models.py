"""Every model that a search has scored; none is fitted twice."""

from collections.abc import Iterable
from concurrent.futures import Executor
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pandas as pd

from pmnlme.likelihood.maximum import FINE, Maximum
from pmnlme.likelihood.screening import check_searchable
from pmnlme.model.candidates import Candidates, describe_support
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.jobs import describe, run_jobs
from pmnlme.runtime.running import Progress
from pmnlme.selection.penalties import Choice, Penalty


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

    @property
    def value(self) -> float:
        """The criterion."""
        return np.inf if self.maximum is None else self.penalty - 2 * self.maximum.loglik


class ScoredModels:
    """Fits models on request, each warm-started from the model that it was derived from."""

    def __init__(
        self,
        candidates: Candidates,
        penalty: Penalty,
        progress: Progress,
        executor: Executor | None = None,
    ) -> None:
        self.candidates, self.penalty = candidates, penalty
        self._progress, self._executor = progress, executor
        self.scored: dict[Choice, Scored] = {}
        self._step = 0

    @property
    def best(self) -> Scored:
        """The model with the lowest criterion."""
        return min(self.scored.values(), key=lambda each: each.value)

    def population(self, choice: Choice) -> PopulationModel:
        """The population model of a choice."""
        return self.candidates.model.population(
            self.candidates.effects(choice.support), choice.blocks
        )

    def begin(self, choice: Choice, maximum: Maximum, source: str) -> Scored:
        """Enter the first model, which is already fitted."""
        check_searchable(self.candidates, maximum)
        penalty = self.penalty.total(choice, maximum.population)
        self.scored[choice] = Scored(choice, penalty, source, 0, "", maximum, led=True)
        return self.scored[choice]

    def score(self, choices: Iterable[Choice], parent: Scored, source: str) -> None:
        """Fit those of `choices` that are new, as one step."""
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
            jobs.append((population, (penalty - leader.value) / 2))
        for done, (index, result) in enumerate(
            run_jobs(partial(_refit, parent.maximum), jobs, self._executor)
        ):
            if isinstance(result, Exception):
                rows[index].error = describe(result)
            else:
                rows[index].maximum = result
            self._progress.show(
                f"Step {self._step}: {self.penalty.name} {leader.value:.1f}", done, len(jobs)
            )
        self.scored |= zip(fresh, rows, strict=True)
        self.best.led = True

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
                    "random_effects": self._blocks(each.choice),
                    "size": len(each.choice.support),
                    "loglik": np.nan if fitted is None else fitted.loglik,
                    "loglik_se": np.nan if fitted is None else fitted.error,
                    self.penalty.name: np.nan if fitted is None else each.value,
                    "converged": fitted is not None and fitted.converged,
                    "accepted": each.led,
                    "best": each is best,
                    "error": each.error,
                }
            )
        return pd.DataFrame(rows).rename_axis("model")

    def _blocks(self, choice: Choice) -> str:
        names = list(self.candidates.model.params)
        return ", ".join("~".join(names[j] for j in block) for block in choice.blocks) or "none"

    def _move(self, before: Choice, after: Choice) -> str:
        changes = [
            "{0} {2} on {1}".format(verb, *self.candidates.name(pair))
            for verb, pairs in (
                ("drop", before.support - after.support),
                ("add", after.support - before.support),
            )
            for pair in sorted(pairs)
        ]
        if before.blocks != after.blocks:
            changes.append(f"random effects {self._blocks(after)}")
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
