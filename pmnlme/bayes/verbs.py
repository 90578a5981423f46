"""The Bayesian verbs. PyMC takes seconds to import, so it is loaded when one is called."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pmnlme.bayes.pilot_fit import PilotFit
from pmnlme.model.candidates import Candidates
from pmnlme.model.model import Model
from pmnlme.runtime.running import Seed, running

if TYPE_CHECKING:
    import pymc
    from xarray import DataTree


def to_pymc(model: Model, *, adjust: bool = True, min_carriers: int | None = None) -> "pymc.Model":
    """The model as an ordinary ``pm.Model``, to read, extend and sample.

    Its variables are the typical values by name, ``beta``, ``omega``, ``corr``, the residual's
    parameters, ``phi`` (the subjects' working values) and ``y``. Levels add ``level_omega``,
    ``level_corr`` and the groups' effects ``u_<level>``. A parameter with candidates adds
    ``included_<param>``, ``slab_<param>`` and their product per unit, ``beta_<param>``, which
    ``pm.sample`` hands to `SpikeSlabStep` by itself. Print the `Model` to see the priors.

    Parameters
    ----------
    model
        The `Model`.
    adjust, min_carriers
        As for `select`, whose search decides what is added to a model with candidates.
    """
    from pmnlme.bayes.build import Builder

    with running() as progress:
        return Builder(PilotFit.fit(Candidates.prepare(model, min_carriers), adjust, progress)).pymc


def sample(
    model: Model,
    *,
    draws: int = 1000,
    tune: int = 500,
    chains: int = 4,
    adjust: bool = True,
    min_carriers: int | None = None,
    log_likelihood: str | None = "observation",
    posterior_predictive: bool = True,
    random_seed: Seed = None,
    progressbar: bool = True,
    **options: Any,
) -> "DataTree":
    """Draw from the full posterior, candidates included.

    Chains start scattered around a quick fit, which has the support that `select` would choose.
    A model with no candidates runs on nutpie. With
    candidates, NUTS takes turns with a step that integrates their effects out.

    Parameters
    ----------
    model
        The `Model`.
    draws, tune, chains, random_seed, progressbar, **options
        As for ``pm.sample``, but for ``step``, ``trace`` and ``return_inferencedata=False``. The
        variables that the reports need are always stored; ``var_names`` adds to them.
    adjust, min_carriers
        As for `select`, whose search decides what is added to a model with candidates. The
        result's attribute ``adjustments`` says what that was.
    log_likelihood
        What ``az.loo`` will leave out: ``"observation"``, or ``"subject"`` with the subject's
        own effect integrated out and its groups' effects given. None stores nothing.
    posterior_predictive
        Whether to store replicated responses, censored like the data, for ArviZ's checks.

    Returns
    -------
    xarray.DataTree
        Posterior variables are named like the rows of `summary`. ``beta`` holds the always-in
        effects and the candidates that are in at least 5% of the draws, with zeros in the rest.
        After an interrupt it holds the draws so far; if there are none, the interrupt is raised.
    """
    if log_likelihood not in ("observation", "subject", None):
        raise ValueError(
            f"log_likelihood must be 'observation', 'subject' or None, not {log_likelihood!r}."
        )
    from pmnlme.bayes import groups, sampling
    from pmnlme.bayes.build import Builder
    from pmnlme.bayes.options import Options

    rng = np.random.default_rng(random_seed)
    settings = {"draws": draws, "tune": tune, "chains": chains, "progressbar": progressbar}
    settings |= {"quiet": not progressbar} | options
    shown = bool(progressbar) and not settings["quiet"]
    with running(shown) as progress:
        candidates = Candidates.prepare(model, min_carriers)
        chosen = Options.read(settings, log_likelihood, bool(candidates.pools))
        builder = Builder(PilotFit.fit(candidates, adjust, progress), reusable=True)
    with running():
        idata = sampling.run(builder, rng, chosen)
    with running(shown) as progress:
        groups.finish(idata, builder, rng, chosen.log_likelihood, posterior_predictive, progress)
        if chosen.check:
            groups.check(idata)
    return idata
