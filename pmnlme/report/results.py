"""What prediction and plots need, whether from a fit, a selection or a posterior."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial, wraps
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pmnlme.bayes.posterior import origin_of, population_of, subject_draws
from pmnlme.likelihood.result import Fit
from pmnlme.model.estimates import Estimates
from pmnlme.model.model import Detached, Model, attached
from pmnlme.population.mixed_model import MixedModel
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array
from pmnlme.selection.result import Selection


def is_posterior(result: Any) -> bool:
    """Whether this is a DataTree of draws; asked without importing xarray."""
    return "posterior" in getattr(result, "children", ())


_REPORTING = ContextVar("reporting", default=False)


def takes_draws[**P, R](report: Callable[P, R]) -> Callable[P, R]:
    """Let a report take the draws of an edited model, and warn once if any have not converged."""

    def checked(result: Any) -> Any:
        if not is_posterior(result):
            return result
        from pmnlme.bayes.convergence import warn_if_unconverged
        from pmnlme.bayes.edited import adopt

        warn_if_unconverged(result := adopt(result), stacklevel=3)
        return result

    @wraps(report)
    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if _REPORTING.get():
            return report(*args, **kwargs)
        token = _REPORTING.set(True)
        try:
            given: Any = [checked(x) for x in args], {k: checked(x) for k, x in kwargs.items()}
            return report(*given[0], **given[1])
        finally:
            _REPORTING.reset(token)

    return wrapped


def origin(result: Any) -> Model | Detached:
    """The model behind a result."""
    if is_posterior(result):
        return origin_of(result)
    if not isinstance(result, Fit | Selection):
        raise ValueError(
            "Expected the result of fit, select, stepwise, scan or sample, not "
            f"{type(result).__name__}."
        )
    return (result.best if isinstance(result, Selection) else result).origin


@dataclass(frozen=True)
class Inference:
    """The population's parameters with the groups' effects, and the subjects' own (subject, param).

    `draws(count, rng)` gives that many sets of both, which carry their uncertainty. `given` is the
    same for the groups' effects alone, with a fit's estimates taken as known. `cavity` gives the
    mean and covariance of those effects for each subject when its own data are left out.
    """

    point: Estimates
    eta: Array
    draws: Callable[[int, np.random.Generator], tuple[Estimates, Array]]
    given: Callable[[int, np.random.Generator], Estimates]
    cavity: Callable[[], tuple[Array, Array]]

    @property
    def both(self) -> Array:
        """The working values (2, subject, param) of the population, and the subjects' own."""
        return np.vstack([self.point.mean(), self.point.given_groups() + self.eta])

    @property
    def model(self) -> Model:
        """The model."""
        return self.point.model


def estimate(result: Any) -> Inference:
    """From a fit: the maximum and conditional modes. From a posterior: its means."""
    model = attached(origin(result))
    if is_posterior(result):
        return _from_posterior(result, model)
    return _from_fit(result.best if isinstance(result, Selection) else result)


def _from_fit(fit: Fit) -> Inference:
    own, levels, terms = fit.conditional, fit.levels, fit.model.level_terms
    point = fit.point.estimates(fit.model)
    if levels is not None:
        table = levels.effects["estimate"]
        effects = [table.xs(x.name).to_numpy().reshape(1, -1, len(x.random)) for x in terms]
        point = replace(point, group_effects=effects)

    @cache
    def mixed() -> MixedModel:
        assert levels is not None
        nesting = fit.model.population().nesting
        return MixedModel(levels.factors, nesting, [chol[0] for chol in point.level_chols])

    def with_groups(estimates: Estimates, count: int, rng: np.random.Generator) -> Estimates:
        if levels is None:
            return estimates
        moves = (estimates.mean() - levels.factors.mean).transpose(1, 2, 0)
        drawn = mixed().effects[..., None] + mixed().response(moves) + mixed().noise(count, rng)
        effects = [
            x[..., term.random] for x, term in zip(mixed().by_group(drawn), terms, strict=True)
        ]
        return replace(estimates, group_effects=effects)

    def draws(count: int, rng: np.random.Generator) -> tuple[Estimates, Array]:
        estimates = with_groups(fit.point.draws(fit.model, count, rng), count, rng)
        noise = rng.standard_normal((len(own.factor), own.factor.shape[2], count))
        moves = (estimates.given_groups() - own.expected).transpose(1, 2, 0)
        moved = own.factor @ noise - own.pull @ moves
        return estimates, own.centre - own.expected + moved.transpose(2, 0, 1)

    given = partial(with_groups, point)
    return Inference(point, own.mode - own.expected, draws, given, lambda: mixed().cavity)


def _from_posterior(idata: Any, model: Model) -> Inference:
    estimates = population_of(idata, model)

    def pick(count: int, rng: np.random.Generator) -> Array:
        return rng.choice(len(estimates), count, replace=count > len(estimates))

    def draws(count: int, rng: np.random.Generator) -> tuple[Estimates, Array]:
        sets = pick(count, rng)
        batches = [phi - mean for _, mean, phi in subject_draws(idata, estimates, sets)]
        return estimates.take(sets), np.concatenate(batches)

    def average(chol: Array, term: RandomTerm) -> Array:
        return term.unpack(term.pack((chol @ chol.mT).mean(axis=0)))[None]

    terms = model.population().random_terms
    chol, *level_chols = map(average, [estimates.chol, *estimates.level_chols], terms)
    point = replace(
        estimates,
        typical=estimates.typical.mean(axis=0)[None],
        beta=csr_array(estimates.beta.mean(axis=0)[None]),
        chol=chol,
        level_chols=level_chols,
        subject_effects=None,
        group_effects=[each.mean(axis=0)[None] for each in estimates.group_effects],
    )
    eta = sum((phi - mean).sum(axis=0) for _, mean, phi in subject_draws(idata, estimates))

    def cavity() -> tuple[Array, Array]:
        """Draws cannot leave a subject out, so its groups' effects are taken as known."""
        shift = model.membership.expected(point.group_effects)[0]
        return shift, np.zeros((*shift.shape, shift.shape[1]))

    own = np.asarray(eta) / len(estimates)
    return Inference(point, own, draws, lambda *given: estimates.take(pick(*given)), cavity)


def new_effects(estimates: Estimates, subjects: int, count: int, rng: np.random.Generator) -> Array:
    """New subjects' own random effects (count, subject, param), from one set or from `count`."""
    if (own := estimates.subject_effects) is not None:
        sets = np.arange(count)[:, None] % len(own)
        return own[sets, rng.integers(own.shape[1], size=(count, subjects))]
    return rng.standard_normal((count, subjects, estimates.chol.shape[2])) @ estimates.chol.mT
