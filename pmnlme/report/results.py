"""What prediction and plots need, whether from a fit, a selection or a posterior."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pmnlme.bayes.posterior import origin_of, population_of, subject_draws
from pmnlme.likelihood.result import Fit
from pmnlme.model.estimates import Estimates
from pmnlme.model.model import Detached, Model, attached
from pmnlme.runtime.arrays import Array
from pmnlme.selection.result import Selection


def is_posterior(result: Any) -> bool:
    """Whether this is a DataTree of draws; asked without importing xarray."""
    return "posterior" in getattr(result, "children", ())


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
    """The population's parameters and the subjects' random effects (subject, param).

    `draws(count, rng)` gives that many sets of both, which carry their uncertainty.
    """

    point: Estimates
    eta: Array
    draws: Callable[[int, np.random.Generator], tuple[Estimates, Array]]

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
    own = fit.conditional

    def draws(count: int, rng: np.random.Generator) -> tuple[Estimates, Array]:
        estimates = fit.point.draws(fit.model, count, rng)
        noise = rng.standard_normal((len(own.factor), own.factor.shape[2], count))
        moved = own.factor @ noise - own.pull @ (estimates.mean() - own.expected).transpose(1, 2, 0)
        return estimates, own.centre - own.expected + moved.transpose(2, 0, 1)

    return Inference(fit.point.estimates(fit.model), own.mode - own.expected, draws)


def _from_posterior(idata: Any, model: Model) -> Inference:
    estimates, random = population_of(idata, model), model.population().random

    def draws(count: int, rng: np.random.Generator) -> tuple[Estimates, Array]:
        sets = rng.choice(len(estimates), count, replace=count > len(estimates))
        batches = [phi - mean for _, mean, phi in subject_draws(idata, estimates, sets)]
        return estimates.take(sets), np.concatenate(batches)

    chol = np.zeros_like(estimates.chol[:1])
    chol[0, random] = np.linalg.cholesky(
        (estimates.chol[:, random] @ estimates.chol[:, random].mT).mean(axis=0)
    )
    beta = csr_array(estimates.beta.mean(axis=0)[None])
    point = replace(estimates, typical=estimates.typical.mean(axis=0)[None], beta=beta, chol=chol)
    eta = sum((phi - mean).sum(axis=0) for _, mean, phi in subject_draws(idata, estimates))
    return Inference(point, np.asarray(eta) / len(estimates), draws)


def new_effects(estimates: Estimates, subjects: int, count: int, rng: np.random.Generator) -> Array:
    """Random effects of new subjects (count, subject, param), from one set or from `count`."""
    return rng.standard_normal((count, subjects, estimates.chol.shape[2])) @ estimates.chol.mT
