"""The Bayesian verbs. PyMC takes seconds to import, so it is loaded when one is called."""

from typing import TYPE_CHECKING, Any

import numpy as np

from pmnlme.bayes.pilot_fit import PilotFit
from pmnlme.model.candidates import Candidates
from pmnlme.model.fingerprint import digest
from pmnlme.model.model import Model
from pmnlme.runtime.running import Progress, Seed, running

if TYPE_CHECKING:
    import pymc
    from xarray import DataTree

    from pmnlme.bayes.specification import Specification


def to_pymc(model: Model, *, adjust: bool = True, min_carriers: int | None = None) -> "pymc.Model":
    """The model as an ordinary ``pm.Model``, to read, edit and sample.

    Its variables are named like the rows of `summary`, and are on the same scales: the typical
    values, ``beta``, ``omega``, ``corr`` and the residual's parameters. They give ``mu``, the mean
    of the subjects' working values ``phi``, and those give ``y``. Levels add ``level_omega``,
    ``level_corr`` and the groups' effects ``u_<level>``. A parameter with candidates adds
    ``included_<param>``, ``slab_<param>`` and their product per unit, ``beta_<param>``, which
    ``pm.sample`` hands to `SpikeSlabStep` by itself.

    The reports take the draws of this model, and of any that ``pm.do`` or ``pm.observe`` makes
    from it, whether they come from ``pm.sample`` or from `sample`.

    Parameters
    ----------
    model
        The `Model`.
    adjust, min_carriers
        As for `select`, whose search decides what is added to a model with candidates.
    """
    from pmnlme.bayes.graph.build import build
    from pmnlme.bayes.registry import register

    with running() as progress:
        spec = _specify(model, adjust, min_carriers, progress)
        params = [(name, each.transform, each.bounds) for name, each in model.params.items()]
        inclusion = [
            (x.inclusion.a, x.inclusion.b, x.inclusion.log_odds) for x in spec.searched.values()
        ]
        model_id = float(int(digest(model, params, inclusion, adjust, min_carriers)[:12], 16))
        generated = build(spec, transformed=True, model_id=model_id)
    data = {each.name: each.get_value(borrow=True) for each in generated.data_vars}
    register(model_id, spec, data | {spec.name("y"): model.rows.response})
    return generated


def sample(
    model: "Model | pymc.Model",
    *,
    draws: int | None = None,
    tune: int | None = None,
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

    This is ``pm.sample`` on the generated model, with a step method that uses a quick fit and the
    independence of the subjects. It needs no gradient, and compiles nothing for a new data set or
    new covariates. An edited model runs on NUTS, and so does any model if a setting of NUTS such
    as ``target_accept`` is given.

    Parameters
    ----------
    model
        The `Model`, or a model from `to_pymc` with any edits.
    draws
        How many to keep from each chain. By default 1,000, and the chains go on until every row
        of `summary` and every likely candidate has an R-hat under 1.01 and a bulk ESS over 400,
        or until they are 16 times as long. They are thinned to 1,000 as they grow.
    tune
        How many draws to discard first. By default 50, as the step is tuned before the chains
        start; on NUTS, PyMC's default.
    chains, random_seed, progressbar, **options
        As for ``pm.sample``, but for ``step``, ``trace`` and ``return_inferencedata=False``. The
        variables that the reports need are always stored; ``var_names`` adds to them.
    adjust, min_carriers
        As for `select`, whose search decides what is added to a model with candidates. The
        result's attribute ``adjustments`` says what that was. For an edited model, give them to
        `to_pymc`.
    log_likelihood
        What ``az.loo`` will leave out: ``"observation"``, or ``"subject"`` as in `loo`. None
        stores nothing.
    posterior_predictive
        Whether to store replicated responses, censored like the data, for ArviZ's checks.

    Returns
    -------
    xarray.DataTree
        Posterior variables are named like the rows of `summary`. ``beta`` holds the always-in
        effects and the candidates that are in at least 5% of the draws, with zeros in the rest.
        ArviZ shows ``phi`` and the groups' effects only if they are named in its ``var_names``.
        After an interrupt it holds the draws so far; if there are none, the interrupt is raised.
    """
    if log_likelihood not in ("observation", "subject", None):
        raise ValueError(
            f"log_likelihood must be 'observation', 'subject' or None, not {log_likelihood!r}."
        )
    from pmnlme.bayes import sampling
    from pmnlme.bayes.convergence import UNCHECKED, warn_if_unconverged
    from pmnlme.bayes.graph.build import build
    from pmnlme.bayes.options import Options
    from pmnlme.bayes.runs import NutsRun, Run, SweepRun, searches

    rng, edited = np.random.default_rng(random_seed), not isinstance(model, Model)
    settings = {"draws": draws, "tune": tune, "chains": chains, "progressbar": progressbar}
    settings |= {"quiet": not progressbar} | options
    shown = bool(progressbar) and not settings["quiet"]
    with running(shown) as progress:
        if isinstance(model, Model):
            candidates = Candidates.prepare(model, min_carriers)
            chosen = Options.read(settings, log_likelihood, bool(candidates.pools), edited)
            spec = _specify(candidates, adjust, min_carriers, progress)
            generated = build(spec, transformed=chosen.nuts)
        else:
            if adjust is not True or min_carriers is not None:
                raise ValueError("For a PyMC model, give adjust and min_carriers to to_pymc.")
            spec, generated = specification_of(model), model.copy()
            searched = any(searches(generated, spec, j) for j in spec.searched)
            chosen = Options.read(settings, log_likelihood, searched, edited)
        sampling.check_options(generated, spec, chosen)
        run: Run = (
            NutsRun(spec, generated, chosen, rng)
            if chosen.nuts
            else SweepRun(spec, generated, chosen, rng, progress)
        )
    with running():
        shrunk = {j: not searches(generated, spec, j) for j in spec.searched}
        raw = sampling.until_converged(run, spec, chosen, shrunk)
    random = [each.name for each in generated.basic_RVs] if edited else None
    with running(shown) as progress:
        idata = sampling.finish(raw, spec, chosen, random, posterior_predictive, rng, progress)
        if not chosen.check:
            idata.attrs[UNCHECKED] = 1
        warn_if_unconverged(idata, stacklevel=2)
    return idata


def specification_of(generated: Any) -> "Specification":
    """What a model from `to_pymc` was made from, however it has been edited since."""
    from pmnlme.bayes.registry import find

    data = {
        x.name: x.get_value(borrow=True)
        for x in getattr(generated, "data_vars", ())
        if hasattr(x, "get_value")
    }
    if (found := find(data)) is None:
        raise ValueError(
            f"Expected a pmnlme Model or a model from to_pymc, not this {type(generated).__name__}."
        )
    return found.spec


def _specify(
    model: Model | Candidates, adjust: bool, min_carriers: int | None, progress: Progress
) -> "Specification":
    from pmnlme.bayes.specification import Specification

    if not isinstance(model, Model | Candidates):
        raise ValueError(f"Expected a pmnlme Model, not {type(model).__name__}.")
    candidates = Candidates.prepare(model, min_carriers) if isinstance(model, Model) else model
    return Specification(PilotFit.fit(candidates, adjust, progress))
