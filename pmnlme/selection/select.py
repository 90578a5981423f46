"""Choose among many candidates: the spike-and-slab path, then a search on eBIC."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pmnlme.data.cells import Array, listing
from pmnlme.likelihood.fit import iterates_of
from pmnlme.likelihood.maximum import ROUGH, Maximum, maximize
from pmnlme.model.candidates import Candidates, Pair
from pmnlme.model.inclusion import check_params, for_param, variances
from pmnlme.model.model import Model
from pmnlme.model.running import Progress, Seed, running
from pmnlme.selection.board import Board
from pmnlme.selection.moves import covariate_moves
from pmnlme.selection.path import Path, Shrinkage, supports, term_probabilities
from pmnlme.selection.penalties import Choice, Extended
from pmnlme.selection.result import PathRecord, Selection, conclude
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
    ``eBIC = -2 loglik + |S| log N + 2 log C(Q, |S|)``. Adds, drops and swaps then improve on it.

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
        a probability, or ``{param: {candidate: probability}}``. By default Beta(1, q).
    search
        ``False`` stops after the path, which is the published procedure.
    min_carriers
        Set aside candidates that differ from their commonest value in fewer subjects. By
        default 5, or a tenth of the subjects if that is fewer.
    random_seed, progressbar
        As for `fit`.
    """
    rng = np.random.default_rng(random_seed)
    with running(progressbar) as progress:
        selector = Selector(model, spikes, slab, prior, search, min_carriers)
        base, trace = maximize(model, model.structure(), rng, progress, ROUGH)
        board = selector.board(base, progress)
        path = selector.explore(board, rng, progress)
        return selector.describe(
            conclude(board, iterates_of(base, trace), trace.burn_in), board, path, rng, progress
        )


class Selector:
    """The checked settings of a selection, and its stages."""

    def __init__(
        self,
        model: Model,
        spikes: Any,
        slab: Any,
        prior: Any,
        search: bool,
        min_carriers: int | None,
    ) -> None:
        slab = model.checked_priors.slab if slab is None else slab
        if not model.candidate_designs:
            raise ValueError("The model has no candidates. List them in Model(candidates=).")
        for what, setting in (("spikes", spikes), ("slab", slab)):
            check_params(what, setting, model.candidate_designs)
            for name in model.candidate_designs:
                if (given := for_param(setting, name)) is not None:
                    variances(what, given)
        if not search and (fixed := set(model.candidate_designs) - set(model.random_effects)):
            raise ValueError(
                f"The path needs a random effect on {listing(fixed)}. Give it one, or leave "
                "search=True, which handles such candidates."
            )
        self.candidates = Candidates.prepare(model, min_carriers)
        self.inclusion = self.candidates.inclusion(prior)
        self.spikes, self.slab, self.search = spikes, slab, search

    def board(self, base: Maximum, progress: Progress, elsewhere: int = 0) -> Board:
        """A board that holds the model with no candidate."""
        board = Board(
            self.candidates, Extended(self.candidates, self.inclusion, elsewhere), progress
        )
        board.begin(Choice(frozenset(), base.structure.blocks), base, "empty")
        return board

    def explore(
        self, board: Board, rng: np.random.Generator, progress: Progress
    ) -> tuple[Path, dict[int, Shrinkage]]:
        """Score the supports of the path, then search from the best."""
        empty = board.best
        assert empty.maximum is not None
        path = Path(self.candidates, empty.maximum, self.inclusion, self.spikes, self.slab)
        parts = path.run(rng, progress) if path.settings else {}
        # Small supports go first, so that each starts from a fit that is close to it.
        for support in sorted(dict.fromkeys(supports(parts)), key=len):
            board.score([Choice(support, empty.choice.blocks)], board.best, "path")
        if self.search:
            descend(board, {"search": covariate_moves})
        return path, parts

    def describe(
        self,
        selection: Selection,
        board: Board,
        explored: tuple[Path, dict[int, Shrinkage]],
        rng: np.random.Generator,
        progress: Progress,
    ) -> Selection:
        """Add the path and the inclusion probabilities."""
        (path, parts), (support, blocks) = explored, board.best.choice
        rows = {choice: row for row, choice in enumerate(board.scored)}
        models = np.array([rows[Choice(each, blocks)] for each in supports(parts)])
        records = {}
        for param, part in parts.items():
            design = self.candidates.pools[param].design
            records[list(self.candidates.model.params)[param]] = PathRecord(
                part.spikes,
                part.slab,
                design.labels,
                design.terms[design.term_of],
                part.beta.astype(np.float32),
                part.threshold(),
                models,
            )
        found = _probabilities(path, parts, support, rng, progress)
        values = [
            found.get(param, np.isin(np.arange(len(pool)), [t for p, t in support if p == param]))
            for param, pool in self.candidates.pools.items()
        ]
        inclusion = pd.Series(np.concatenate([[], *values]), self.candidates.index, name=MAP_KIND)
        return replace(selection, inclusion=inclusion, path=records)


def _probabilities(
    path: Path,
    parts: Mapping[int, Shrinkage],
    support: frozenset[Pair],
    rng: np.random.Generator,
    progress: Progress,
) -> dict[int, Array]:
    """Slab probabilities at the widest spike whose MAP has the chosen support.

    If the path never met that support, the MAP is sought again starting from it.
    """
    if not parts:
        return {}
    wanted = frozenset(pair for pair in support if pair[0] in parts)
    if wanted not in supports(parts):
        parts = path.run(rng, progress, slice(None, None, 5), wanted)
    misses = np.array([len(each ^ wanted) for each in supports(parts)])
    run = np.flatnonzero(misses == misses.min())[-1]
    return {param: term_probabilities(part)[run] for param, part in parts.items()}
