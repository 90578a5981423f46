"""One view of fits, selections and posteriors, for prediction and plots."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy.sparse import csr_array

from pmnlme.bayes.posterior import origin_of, population_of, subject_draws
from pmnlme.data.cells import Array
from pmnlme.likelihood.population import Population
from pmnlme.likelihood.result import Fit
from pmnlme.model.model import Detached, Model, attached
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
class Estimate:
    """The population's parameters and the subjects' random effects (subject, param).

    `draws(count, rng)` gives that many sets of both, which carry their uncertainty.
    """

    point: Population
    eta: Array
    draws: Callable[[int, np.random.Generator], tuple[Population, Array]]

    @property
    def model(self) -> Model:
        """The model."""
        return self.point.model


def estimate(result: Any) -> Estimate:
    """From a fit: the maximum and conditional modes. From a posterior: its means."""
    model = attached(origin(result))
    if is_posterior(result):
        return _from_posterior(result, model)
    return _from_fit(result.best if isinstance(result, Selection) else result)


def _from_fit(fit: Fit) -> Estimate:
    own = fit.conditional

    def draws(count: int, rng: np.random.Generator) -> tuple[Population, Array]:
        theta = rng.multivariate_normal(fit.theta, fit.covariance, count, check_valid="ignore")
        population = Population.from_theta(fit.model, fit.order, theta)
        noise = rng.standard_normal((len(own.factor), own.factor.shape[2], count))
        moved = own.factor @ noise - own.pull @ (population.mean() - own.expected).transpose(
            1, 2, 0
        )
        return population, own.centre - own.expected + moved.transpose(2, 0, 1)

    return Estimate(
        Population.from_theta(fit.model, fit.order, fit.theta[None]), own.mode - own.expected, draws
    )


def _from_posterior(idata: Any, model: Model) -> Estimate:
    population, random = population_of(idata, model), model.structure().random

    def draws(count: int, rng: np.random.Generator) -> tuple[Population, Array]:
        sets = rng.choice(len(population), count, replace=count > len(population))
        batches = [phi - mean for _, mean, phi in subject_draws(idata, population, sets)]
        return population.take(sets), np.concatenate(batches)

    chol = np.zeros_like(population.chol[:1])
    chol[0, random] = np.linalg.cholesky(
        (population.chol[:, random] @ population.chol[:, random].mT).mean(axis=0)
    )
    beta = csr_array(population.beta.mean(axis=0)[None])
    point = replace(population, typical=population.typical.mean(axis=0)[None], beta=beta, chol=chol)
    eta = sum((phi - mean).sum(axis=0) for _, mean, phi in subject_draws(idata, population))
    return Estimate(point, np.asarray(eta) / len(population), draws)


def new_effects(
    population: Population, subjects: int, count: int, rng: np.random.Generator
) -> Array:
    """Random effects of new subjects (count, subject, param), from one set or from `count`."""
    return rng.standard_normal((count, subjects, population.chol.shape[2])) @ population.chol.mT
