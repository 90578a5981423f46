"""A maximum-likelihood fit."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd

from pmnlme.data.cells import Array, listing
from pmnlme.likelihood.criteria import charges, criteria, informed_by_subjects
from pmnlme.likelihood.individuals import Individuals
from pmnlme.likelihood.maximum import Maximum, maximize
from pmnlme.likelihood.uncertainty import assess
from pmnlme.model.model import Model
from pmnlme.model.running import Seed, running
from pmnlme.saem.loop import Trace


@dataclass(frozen=True)
class Convergence:
    """How a fit ended.

    Attributes
    ----------
    converged, reason
        Whether the maximum was reached, and in words why or why not.
    iterations, burn_in, newton_steps
        The SAEM iterations, how many of them had gain 1, and the steps of the finish.
    remaining
        The rise in log-likelihood that may be left.
    collapsed
        The parameters whose random effect the data cannot tell from none.
    unidentified
        The quantities that lie on a flat direction of the likelihood, and get no standard error.
    """

    converged: bool
    reason: str
    iterations: int
    burn_in: int
    newton_steps: int
    remaining: float
    collapsed: tuple[str, ...]
    unidentified: tuple[str, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Fit:
    """The result of `fit`.

    Attributes
    ----------
    loglik, loglik_se
        The marginal log-likelihood and its numerical standard error.
    criteria
        aic, bic, bic_ntot and bic_hybrid, and ebic if the fit comes from `select`.
    charges
        What each criterion charges for each estimated quantity.
    convergence
        The `Convergence` record.
    estimates
        The table that `summary` returns.
    individuals
        Each subject's conditional mode, mean and standard deviation, on the natural scale.
    shrinkage
        For each random effect, one less the spread of the conditional modes over omega.
    iterates
        The SAEM iterates, which are not posterior draws.
    """

    model: Model
    loglik: float
    loglik_se: float
    criteria: Mapping[str, float]
    charges: pd.DataFrame
    convergence: Convergence
    estimates: pd.DataFrame
    iterates: pd.DataFrame
    theta: Array = field(repr=False)
    covariance: Array = field(repr=False)
    conditional: Individuals = field(repr=False)

    @classmethod
    def from_maximum(
        cls, model: Model, maximum: Maximum, iterates: pd.DataFrame, burn_in: int
    ) -> Self:
        """Add standard errors, criteria and the subjects' own estimates to a maximum."""
        structure, sizes = maximum.structure, (model.data.n_subjects, model.data.n_obs)
        found, by_subjects = assess(model, maximum), informed_by_subjects(structure)
        charged = {"informed_by": np.where(by_subjects, "subjects", "observations")}
        convergence = Convergence(
            maximum.converged,
            _reason(maximum, found.collapsed, found.unidentified),
            len(iterates),
            burn_in,
            maximum.steps,
            maximum.remaining,
            found.collapsed,
            found.unidentified,
        )
        return cls(
            model,
            maximum.loglik,
            maximum.error,
            criteria(maximum.loglik, by_subjects, *sizes),
            pd.DataFrame(charged | charges(by_subjects, *sizes), index=found.table.index),
            convergence,
            _with_held(model, found.table),
            iterates,
            maximum.theta,
            found.covariance,
            Individuals.at(maximum),
        )

    @property
    def converged(self) -> bool:
        """Whether the maximum was reached; `convergence.reason` says why not."""
        return self.convergence.converged


def _reason(maximum: Maximum, collapsed: tuple[str, ...], unidentified: tuple[str, ...]) -> str:
    reason = "The maximum was reached."
    if not maximum.converged:
        reason = (
            f"The log-likelihood could still rise by about {maximum.remaining:.2g} after "
            f"{maximum.steps} Newton steps. Try other starts or a simpler model."
        )
    if collapsed:
        reason += f" The random effect on {listing(collapsed)} collapsed towards zero."
    if unidentified:
        reason += f" Not identifiable from these data: {listing(unidentified, 30)}."
    return reason


def _with_held(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Add the held values, and order the rows: typical values, effects, Omega, residual."""
    held = {name: param.start for name, param in model.params.items() if not param.estimate}
    for name, effects in model.held.items():
        held |= {f"beta[{name}, {term}]": value for term, value in effects.items()}
    others = [label for label in [*table.index, *held] if label not in model.params]
    others.sort(key=lambda label: not label.startswith("beta["))
    table = table.reindex([*model.template.params, *others, *model.observation.params])
    table.loc[list(held), "estimate"] = np.array(list(held.values()), dtype=float)
    return table


def iterates_of(maximum: Maximum, trace: Trace) -> pd.DataFrame:
    """The SAEM iterates on the scales of `summary`."""
    structure = maximum.structure
    chol = np.zeros((len(trace.coef), *maximum.integrals.chol.shape))
    chol[:, structure.random] = np.linalg.cholesky(trace.omega)
    theta = np.hstack([trace.coef, chol[:, *structure.entries]])
    values = structure.natural_values(structure.working_values(theta))
    return pd.DataFrame(
        values, pd.RangeIndex(1, len(values) + 1, name="iteration"), structure.labels
    )


def fit(model: Model, *, random_seed: Seed = None, progressbar: bool = True) -> Fit:
    """Fit a model by maximum likelihood, leaving its candidates out.

    SAEM runs until its iterates settle, and Newton steps on quadrature nodes finish the climb.
    Priors that the user gave are added to the objective; no default prior is.

    Parameters
    ----------
    model
        The `Model`.
    random_seed
        An integer or a NumPy generator. The same seed gives the same result.
    progressbar
        Whether long work shows a progress bar.
    """
    with running(progressbar) as progress:
        maximum, trace = maximize(
            model, model.structure(), np.random.default_rng(random_seed), progress
        )
        return Fit.from_maximum(model, maximum, iterates_of(maximum, trace), trace.burn_in)
