"""Turn the winner of a search into a result."""

from dataclasses import replace

import numpy as np
import pandas as pd

from pmnlme.likelihood.approach import approach
from pmnlme.likelihood.fit import complete
from pmnlme.likelihood.screening import Screen
from pmnlme.model.model import Model
from pmnlme.runtime.running import Progress
from pmnlme.saem.exploration import Starts
from pmnlme.selection.penalties import Choice
from pmnlme.selection.result import Selection
from pmnlme.selection.scored_models import ScoredModels
from pmnlme.selection.scores import score_table, stand_ins


def conclude(models: ScoredModels, rng: np.random.Generator, progress: Progress) -> Selection:
    """Settle the winner, and check its warm-started fit against SAEM from its typical values."""
    candidates, best, name = models.candidates, models.settle(), models.penalty.name
    assert best.maximum is not None
    population, density = best.maximum.population, best.maximum.marginal.density
    chosen = _model_of(models, best.choice)
    starts = Starts(chosen, best.maximum.typical[None], chosen.starts[0])
    afresh, trace = approach(chosen, population, density, starts, rng, progress)
    if afresh.point.objective > best.maximum.point.objective + 1:
        best.maximum = max(best.maximum, afresh.polish(), key=lambda each: each.loglik)
    fit = complete(chosen, replace(best.maximum, rivals=afresh.rivals), trace)
    if name == "ebic":
        paid = ~fit.charges.index.isin(candidates.population.labels)
        fit = replace(fit, charges=fit.charges.assign(ebic=fit.charges["bic"] * paid))
    screen = Screen(candidates, best.maximum, best.choice.support)
    return Selection(
        candidates.names(best.choice.support),
        best.criterion,
        name,
        replace(fit, criteria={**fit.criteria, name: best.criterion}),
        models.table(),
        dict(candidates.set_aside),
        {name: design.terms for name, design in candidates.model.candidate_designs.items()},
        adjustments=adjustment_table(models) if name == "ebic" else None,
        scores=score_table(candidates, best, screen),
        stand_ins=stand_ins(models, best, screen),
    )


def adjustment_table(models: ScoredModels) -> pd.DataFrame:
    """What the best model adds, each beside the best model without it: see `Selection`."""
    best, found = models.best, {}
    for words, holds in models.adjustments.describe(best.choice):
        others = (row for row in models.scored.values() if not holds(row.choice))
        rival = min(others, key=lambda row: row.value)
        found[words] = rival.value - best.value, len(rival.choice.support)
    gain, size = np.reshape(list(found.values()), (-1, 2)).T
    index = pd.Index(list(found), dtype="str", name="added")
    return pd.DataFrame({"gain": gain, "size_without": size.astype(int)}, index)


def _model_of(models: ScoredModels, choice: Choice) -> Model:
    """The user's model with the chosen terms always in, and the chosen random effects."""
    model = models.candidates.model
    covariates = {
        name: {term: model.held[name].get(term) for term in design.terms}
        for name, design in model.designs.items()
    }
    for name, term in map(models.candidates.name, sorted(choice.support)):
        covariates.setdefault(name, {})[term] = None
    terms = {
        name: given if model.held.get(name) else list(given) for name, given in covariates.items()
    }
    changes = models.adjustments.changes(choice)
    priors = changes.get("priors", model.priors or {})
    changes["priors"] = {k: x for k, x in priors.items() if k not in ("inclusion", "slab")}
    return model.replace(covariates=terms, candidates=None, **changes)
