"""Turn the winner of a search into a result."""

from dataclasses import replace

import numpy as np

from pmnlme.likelihood.approach import approach
from pmnlme.likelihood.fit import complete
from pmnlme.model.candidates import Candidates
from pmnlme.model.model import Model
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.running import Progress
from pmnlme.saem.exploration import Starts
from pmnlme.selection.penalties import Choice
from pmnlme.selection.result import Selection
from pmnlme.selection.scored_models import ScoredModels


def conclude(models: ScoredModels, rng: np.random.Generator, progress: Progress) -> Selection:
    """Settle the winner, and check its warm-started fit against SAEM from its typical values."""
    candidates, best = models.candidates, models.settle()
    assert best.maximum is not None
    population, density = best.maximum.population, best.maximum.marginal.density
    chosen = _model_of(candidates, best.choice, population)
    starts = Starts(chosen, best.maximum.typical[None], chosen.starts[0])
    afresh, trace = approach(chosen, population, density, starts, rng, progress)
    if afresh.point.objective > best.maximum.point.objective + 1:
        best.maximum = max(best.maximum, afresh.polish(), key=lambda each: each.loglik)
    fit = complete(chosen, replace(best.maximum, rivals=afresh.rivals), trace)
    if models.penalty.name == "ebic":
        paid = ~fit.charges.index.isin(candidates.model.population().labels)
        fit = replace(fit, charges=fit.charges.assign(ebic=fit.charges["bic"] * paid))
    return Selection(
        candidates.names(best.choice.support),
        best.value,
        models.penalty.name,
        replace(fit, criteria={**fit.criteria, models.penalty.name: best.value}),
        models.table(),
        dict(candidates.set_aside),
        {name: design.terms for name, design in candidates.model.candidate_designs.items()},
    )


def _model_of(candidates: Candidates, choice: Choice, population: PopulationModel) -> Model:
    """The user's model with the chosen terms always in, and the chosen random effects."""
    model, names = candidates.model, population.names
    covariates = {
        name: {term: model.held[name].get(term) for term in design.terms}
        for name, design in model.designs.items()
    }
    for name, term in map(candidates.name, sorted(choice.support)):
        covariates.setdefault(name, {})[term] = None
    changes = {}
    if choice.blocks != model.blocks:
        params = {
            name: replace(param, random=bool(names.index(name) in population.random))
            for name, param in model.template.params.items()
        }
        blocks = [[names[j] for j in block] for block in choice.blocks if len(block) > 1]
        changes = {"template": model.template.replace(**params), "covariance": blocks or "diagonal"}
    terms = {
        name: given if model.held.get(name) else list(given) for name, given in covariates.items()
    }
    kept = {*population.labels, "omega", "corr"}
    priors = {key: prior for key, prior in (model.priors or {}).items() if key in kept}
    return model.replace(covariates=terms, candidates=None, priors=priors, **changes)
