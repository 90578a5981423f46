"""Choose among many candidates: a search on eBIC, and the spike-and-slab path."""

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
from pmnlme.runtime.messages import check_switches, listing
from pmnlme.runtime.running import Progress, Seed, running
from pmnlme.selection.conclusion import conclude
from pmnlme.selection.path import Path
from pmnlme.selection.penalties import Extended
from pmnlme.selection.result import PathRecord, Selection
from pmnlme.selection.search import Search

MAP_KIND = "inclusion probability, conditional on the MAP"
_MOST_PATHS = 3  # a path that leads the search elsewhere is followed again from there


def select(
    model: Model,
    *,
    spikes: Any = None,
    slab: float | Mapping[str, float] | None = None,
    prior: Any = None,
    search: bool = True,
    adjust: bool = True,
    min_carriers: int | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> Selection:
    """Choose which candidates act on which parameters, from up to millions.

    Supports are refitted by maximum likelihood and scored by
    ``eBIC = -2 loglik + |S| log N + 2 log C(Q, |S|)``, where N is the number of subjects. They come
    from a deep search, from adds, drops and swaps, and from the spike-and-slab MAP at each spike
    variance (Naveau et al. 2024). A support is admitted only if each of its terms passes an F test
    at 0.1 / Q, and there are at most N / 5 of them on a parameter.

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
        ``False`` scores only the supports of the path, admits them all and adjusts nothing. That
        is the published procedure.
    adjust
        Whether cheaper explanations compete with the candidates, at log N for each variance or
        correlation: a polygenic background, an effect of replicates, a missing random effect, and
        correlations between the searched parameters. ``False`` takes the model as written.
    min_carriers
        Set aside candidates that differ from their commonest value in fewer subjects. By
        default 5, or a tenth of the subjects if that is fewer. Candidates that are held once for
        each group count groups. Nor may two chosen markers differ from each other in fewer.
    random_seed, progressbar
        As for `fit`.
    """
    rng = np.random.default_rng(random_seed)
    with running(progressbar) as progress:
        settings = Settings.read(model, spikes, slab, search, adjust)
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
    adjust: bool

    @classmethod
    def read(cls, model: Model, spikes: Any, slab: Any, search: bool, adjust: bool) -> Self:
        """Refuse options that cannot apply to the model."""
        if not model.candidate_designs:
            raise ValueError("The model has no candidates. List them in Model(candidates=).")
        check_switches(search=search, adjust=adjust)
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
        return cls(spikes, slab, bool(search), bool(search and adjust))


class Run:
    """Search, and then follow the path from the best support and score what it passes."""

    def __init__(
        self,
        penalty: Extended,
        settings: Settings,
        base: Maximum,
        rng: np.random.Generator,
        progress: Progress,
    ) -> None:
        search = Search(penalty, base, progress, settings.search, settings.adjust)
        self._candidates, self.models = penalty.candidates, (models := search.models)
        if settings.search:
            search.run()
        for _ in range(_MOST_PATHS):
            start, empty = models.best.choice, search.empty()
            assert empty.maximum is not None
            self._path = Path(
                penalty.candidates, empty.maximum, penalty.inclusion, settings.spikes, settings.slab
            )
            support = start.support if settings.search else search.deep_support(empty)
            self._maps = self._path.run(support, rng, progress) if self._path.settings else []
            # Terms on a parameter with no random effect are not on the path, and stay as they are.
            others = frozenset(pair for pair in start.support if pair[0] not in self._path.settings)
            self._choices = [
                start._replace(support=x | others) for x in self._path.supports(self._maps)
            ]
            for choice in sorted(
                dict.fromkeys(self._choices), key=lambda x: len(x.support ^ start.support)
            ):
                models.score([choice], models.best, "path")
            if settings.search:
                search.descend()
            best = models.settle().choice
            if not settings.search or best == start or best in self._choices:
                break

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

        Candidates on a parameter with no random effect are not on the path, and get 0 or 1. So do
        all, if no spike has that support.
        """
        matches = [at for at, x in enumerate(self._choices) if x == self.models.best.choice]
        found = self._path.probabilities(self._maps[matches[-1]]) if matches else {}
        values = [found.get(param, self._chosen(param)) for param in self._candidates.pools]
        return pd.Series(np.concatenate([[], *values]), self._candidates.index, name=MAP_KIND)
