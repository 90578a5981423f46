"""Choose among many candidates: the spike-and-slab path, then a search on eBIC."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd

from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.maximum import ROUGH, Maximum
from pmnlme.model.candidates import Candidates
from pmnlme.model.model import Model
from pmnlme.population.inclusion import check_params, for_param, variances
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Progress, Seed, running
from pmnlme.selection.conclusion import conclude
from pmnlme.selection.moves import covariate_moves
from pmnlme.selection.path import Path
from pmnlme.selection.penalties import Choice, Extended
from pmnlme.selection.result import PathRecord, Selection
from pmnlme.selection.scored_models import ScoredModels
from pmnlme.selection.search import descend

MAP_KIND = "inclusion probability, conditional on the MAP"


def select(
    model: Model,
    *,
    spikes: Any = None,
    slab: float | Mapping[str, float] | None = None,
    prior: Any = None,
    search: bool = True,
    min_carriers: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Selection:
    """Choose which candidates act on which parameters, from up to millions.

    The spike-and-slab MAP is found for each spike variance (Naveau et al. 2024). Each support
    that passes the threshold is refitted by maximum likelihood and scored by
    ``eBIC = -2 loglik + |S| log N + 2 log C(Q, |S|)``. N is the number of subjects. Adds, drops and
    swaps then improve on it.

    Parameters
    ----------
    model
        A `Model` with candidates.
    spikes, slab
        Prior variances of the effect of a standardised candidate, on the working scale; each
        may be a mapping by parameter. By default the slab is the parameter's variance between
        subjects, and there are 20 spikes from 1e-6 to 1e-2 of it.
    prior
        The inclusion prior, in place of the model's: ``(a, b)`` for a Beta prior on the rate,
        a probability, or ``{param: {candidate: probability}}``. A prior that you give also
        replaces the last term of eBIC, by twice its log odds against the support. With none the
        path uses Beta(1, q), and eBIC is plain.
    search
        ``False`` stops after the path, which is the published procedure.
    min_carriers
        Set aside candidates that differ from their commonest value in fewer subjects. By
        default 5, or a tenth of the subjects if that is fewer. Candidates that are held once for
        each group count groups.
    random_seed, progressbar
        As for `fit`.
    """
    rng = np.random.default_rng(random_seed)
    with running(progressbar) as progress:
        settings = Settings.read(model, spikes, slab, search)
        candidates = Candidates.prepare(model, min_carriers)
        penalty = Extended(candidates, candidates.inclusion(prior))
        base = maximize(model, model.population(), rng, progress, ROUGH)[0]
        run = Run(penalty, settings, base, rng, progress)
        selection = conclude(run.models, rng, progress)
        return replace(selection, inclusion=run.probabilities(), path=run.records())


@dataclass(frozen=True)
class Settings:
    """The checked options of a selection."""

    spikes: Any
    slab: Any
    search: bool

    @classmethod
    def read(cls, model: Model, spikes: Any, slab: Any, search: bool) -> Self:
        """Refuse options that cannot apply to the model."""
        if not model.candidate_designs:
            raise ValueError("The model has no candidates. List them in Model(candidates=).")
        slab = model.checked_priors.slab if slab is None else slab
        for what, setting in (("spikes", spikes), ("slab", slab)):
            check_params(what, setting, model.candidate_designs)
            for name in model.candidate_designs:
                if (given := for_param(setting, name)) is not None:
                    variances(what, given)
        if not search and (
            plain := set(model.candidate_designs)
            - {*model.random_effects, *model.population().shared_names}
        ):
            raise ValueError(
                f"The path needs a random effect on {listing(plain)}. Give it one, or leave "
                "search=True, which handles such candidates."
            )
        return cls(spikes, slab, search)


class Run:
    """Score the supports of the path, then search from the best."""

    def __init__(
        self,
        penalty: Extended,
        settings: Settings,
        base: Maximum,
        rng: np.random.Generator,
        progress: Progress,
    ) -> None:
        self._candidates, self._rng, self._progress = penalty.candidates, rng, progress
        self.models = models = ScoredModels(penalty.candidates, penalty, progress)
        blocks = base.population.blocks
        models.begin(Choice(frozenset(), blocks), base, "empty")
        self._path = Path(
            penalty.candidates, base, penalty.inclusion, settings.spikes, settings.slab
        )
        self._maps = self._path.run(rng, progress) if self._path.settings else []
        self._choices = [Choice(support, blocks) for support in self._path.supports(self._maps)]
        # Small supports go first, so that each starts from a fit that is close to it.
        for choice in sorted(dict.fromkeys(self._choices), key=lambda each: len(each.support)):
            models.score([choice], models.best, "path")
        if settings.search:
            descend(models, {"search": covariate_moves})

    def _chosen(self, param: int) -> Array:
        terms = [term for owner, term in self.models.best.choice.support if owner == param]
        return np.isin(np.arange(len(self._candidates.pools[param])), terms)

    def records(self) -> dict[str, PathRecord]:
        """The path of each parameter."""
        models = np.array([list(self.models.scored).index(choice) for choice in self._choices])
        found = {}
        for param, setting in self._path.settings.items():
            design, parts = (
                self._candidates.pools[param].design,
                [each[param] for each in self._maps],
            )
            beta = np.array([part.beta for part in parts], dtype=np.float32)
            thresholds = np.array([part.threshold for part in parts])
            found[list(self._candidates.model.params)[param]] = PathRecord(
                setting.spikes,
                setting.slab,
                design.labels,
                self._chosen(param)[design.term_of],
                beta,
                thresholds,
                models,
            )
        return found

    def probabilities(self) -> pd.Series:
        """Slab probabilities at the widest spike whose MAP has the chosen support.

        If the path never met that support, the MAP is sought again starting from it. Candidates
        on a parameter with no random effect are not on the path, and get 0 or 1.
        """
        maps, path, found = self._maps, self._path, {}
        if maps:
            wanted = frozenset(x for x in self.models.best.choice.support if x[0] in path.settings)
            if wanted not in path.supports(maps):
                maps = path.run(self._rng, self._progress, slice(None, None, 5), wanted)
            misses = np.array([len(each ^ wanted) for each in path.supports(maps)])
            found = path.probabilities(maps[np.flatnonzero(misses == misses.min())[-1]])
        values = [found.get(param, self._chosen(param)) for param in self._candidates.pools]
        return pd.Series(np.concatenate([[], *values]), self._candidates.index, name=MAP_KIND)
