"""The result of a fit."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING

import pandas as pd

from pmnlme.likelihood.individuals import Individuals
from pmnlme.model.model import Detached, Model, attached
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.display import Display, Shown

if TYPE_CHECKING:
    from xarray import DataTree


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
        The parameters whose random effect the data cannot tell from none: dropping it costs
        nothing.
    unidentified
        The quantities that lie on a flat direction of the likelihood, and get no standard error.
    rivals
        Other maxima that came close, or that have the order of rates of the starts and lost.
    """

    converged: bool
    reason: str
    iterations: int
    burn_in: int
    newton_steps: int
    remaining: float
    collapsed: tuple[str, ...]
    unidentified: tuple[str, ...]
    rivals: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class Fit(Shown):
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

    origin: Model | Detached
    loglik: float
    loglik_se: float
    criteria: Mapping[str, float]
    charges: pd.DataFrame
    convergence: Convergence
    estimates: pd.DataFrame
    individuals: pd.DataFrame
    shrinkage: pd.Series
    iterates: pd.DataFrame
    order: Array  # with theta and its covariance, as `PopulationModel` reads them
    theta: Array
    covariance: Array
    conditional: Individuals

    @property
    def model(self) -> Model:
        """The model that was fitted."""
        return attached(self.origin)

    @property
    def converged(self) -> bool:
        """Whether the maximum was reached; `convergence.reason` says why not."""
        return self.convergence.converged

    @cached_property
    def idata(self) -> "DataTree":
        """Everything above, labelled. It has no ``posterior`` group, as a fit has no draws."""
        from pmnlme.likelihood.labelled import fit_to_tree

        return fit_to_tree(self)

    def display(self) -> Display:
        """The estimates, under the log-likelihood and the criteria."""
        lines = [
            repr(self.origin.data),
            f"loglik {self.loglik:.3f} (numerical error {self.loglik_se:.3f})",
            ", ".join(f"{name} {value:.2f}" for name, value in self.criteria.items()),
            self.convergence.reason,
        ]
        return Display("Fit", lines, [self.estimates])
