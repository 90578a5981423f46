"""Compare posteriors by how well they predict a subject that they have not seen."""

from typing import Any

from pmnlme.bayes.names import variable_name
from pmnlme.bayes.posterior import RESAMPLED, draws_of, population_of
from pmnlme.model.model import attached
from pmnlme.report.results import is_posterior, origin, takes_draws
from pmnlme.runtime.running import running


@takes_draws
def loo(idata: Any, *, progressbar: bool = True) -> Any:
    """Leave-one-subject-out cross-validation, as ArviZ's ``ELPDData``.

    Each subject's own random effects are integrated out in every draw, given its groups' effects.
    ``az.loo`` then reweights the draws by Pareto-smoothed importance sampling (Vehtari, Gelman and
    Gabry 2017). A Pareto k above 0.7 marks a subject that sways the posterior too much for that.

    Parameters
    ----------
    idata
        A posterior.
    progressbar
        As for `fit`.

    Examples
    --------
    >>> az.compare({"plain": loo(plain), "with weight": loo(with_weight)})
    """
    import xarray as xr
    from arviz_stats import loo as importance_sampling

    from pmnlme.bayes.likelihoods import by_subject

    if not is_posterior(idata):
        raise ValueError(
            f"loo takes a posterior, not {type(idata).__name__}. For fits, use compare."
        )
    model = attached(origin(idata))
    if RESAMPLED in idata.attrs:
        raise ValueError(
            "loo integrates over normal random effects, but this model gives the subjects another "
            "distribution. az.loo leaves out one observation instead."
        )
    with running(progressbar) as progress:
        found = by_subject(
            idata, population_of(idata, model), variable_name("y", model.params), progress
        )
    posterior = draws_of(idata)[idata.attrs["quantities"].split("\n")]
    tree = xr.DataTree.from_dict({"posterior": posterior, "log_likelihood": found})
    return importance_sampling(tree, pointwise=True)
