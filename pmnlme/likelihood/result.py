"""The result of a fit."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from pmnlme.likelihood.individuals import Individuals
from pmnlme.likelihood.level_estimates import LevelEstimates
from pmnlme.model.estimates import PointEstimate
from pmnlme.model.model import Detached, Model, attached
from pmnlme.runtime.display import Display, Shown

if TYPE_CHECKING:
    from xarray import DataTree

# The curve's parameters and then the residual's, on the working scale where they have one.
_CONDITIONAL = {
    **dict.fromkeys(("expected", "mode", "centre", "mean", "sd"), ("subject", "every_param")),
    "factor": ("subject", "every_param", "random_effect"),
    "pull": ("subject", "every_param", "other_param"),
}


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
        nothing. One at a level is named like ``size | accession``.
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
    point: PointEstimate
    conditional: Individuals
    levels: LevelEstimates | None = None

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
        import xarray as xr

        from pmnlme.likelihood.labelled import frame_to_dataset, observations, plain

        subjects, iterates = plain(self.origin.data.subjects), self.iterates
        params = plain(self.individuals.index.get_level_values("param").unique())
        individuals = {
            name: (("subject", "param"), column.to_numpy().reshape(len(subjects), -1))
            for name, column in self.individuals.items()
        }
        groups = {
            "estimates": frame_to_dataset(self.estimates),
            "charges": frame_to_dataset(self.charges),
            "individuals": xr.Dataset(individuals, {"subject": subjects, "param": params}),
            "shrinkage": frame_to_dataset(self.shrinkage.to_frame()),
            "iterates": xr.Dataset(
                {"value": (("iteration", "quantity"), iterates.to_numpy())},
                {"iteration": iterates.index.to_numpy(), "quantity": plain(iterates.columns)},
            ),
            "observed_data": observations(self.origin.data),
            "point": xr.Dataset(
                {
                    "value": ("entry", self.point.values.to_numpy()),
                    "covariance": (("entry", "other_entry"), self.point.covariance.to_numpy()),
                },
                dict.fromkeys(("entry", "other_entry"), plain(self.point.values.index)),
            ),
            "conditional": xr.Dataset(
                {
                    name: (dims, getattr(self.conditional, name))
                    for name, dims in _CONDITIONAL.items()
                },
                {"subject": subjects},
            ),
        }
        groups |= self.levels.groups() if self.levels else {}
        attrs = {
            "loglik": self.loglik,
            "loglik_se": self.loglik_se,
            "criteria": json.dumps(dict(self.criteria)),
            "convergence": json.dumps(asdict(self.convergence)),
        }
        return xr.DataTree.from_dict({"/": xr.Dataset(attrs=attrs), **groups})

    @classmethod
    def from_tree(cls, tree: Any, origin: Model | Detached) -> Self:
        """The inverse of `idata`."""
        from pmnlme.likelihood.labelled import dataset_to_frame

        point, own, iterates = tree["point"], tree["individuals"], tree["iterates"]
        index = pd.MultiIndex.from_product(
            [own["subject"].to_numpy(), own["param"].to_numpy()], names=["subject", "param"]
        )
        record = json.loads(tree.attrs["convergence"])
        record |= {key: tuple(value) for key, value in record.items() if isinstance(value, list)}
        shrinkage = dataset_to_frame(tree["shrinkage"])["shrinkage"]
        return cls(
            origin,
            loglik=float(tree.attrs["loglik"]),
            loglik_se=float(tree.attrs["loglik_se"]),
            criteria=json.loads(tree.attrs["criteria"]),
            charges=dataset_to_frame(tree["charges"]),
            convergence=Convergence(**record),
            estimates=dataset_to_frame(tree["estimates"]),
            individuals=pd.DataFrame(
                {name: values.to_numpy().ravel() for name, values in own.data_vars.items()}, index
            ),
            shrinkage=shrinkage.set_axis(shrinkage.index.astype("str")),
            iterates=pd.DataFrame(
                iterates["value"].to_numpy(),
                pd.RangeIndex(1, iterates.sizes["iteration"] + 1, name="iteration"),
                pd.Index(iterates["quantity"].to_numpy(), name="quantity"),
            ),
            point=PointEstimate.labelled(
                *(point[x].to_numpy() for x in ("entry", "value", "covariance"))
            ),
            conditional=Individuals(**{x: tree["conditional"][x].to_numpy() for x in _CONDITIONAL}),
            levels=LevelEstimates.from_tree(tree) if "group_effects" in tree.children else None,
        )

    def display(self) -> Display:
        """The estimates, under the log-likelihood and the criteria."""
        lines = [
            repr(self.origin.data),
            f"loglik {self.loglik:.3f} (numerical error {self.loglik_se:.3f})",
            ", ".join(f"{name} {value:.2f}" for name, value in self.criteria.items()),
            self.convergence.reason,
        ]
        return Display(
            "Fit",
            lines,
            [
                self.estimates,
                *(
                    [self.levels.shares.iloc[:, :4].rename(columns={"estimate": "share"})]
                    if self.levels
                    else []
                ),
            ],
        )
