"""Compare fits by a criterion, and test one random effect."""

import re
from collections.abc import Mapping

import numpy as np
import pandas as pd

from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.collapse import boundary_p_value
from pmnlme.likelihood.result import Fit
from pmnlme.runtime.messages import listing
from pmnlme.runtime.running import Seed, running
from pmnlme.selection.result import Selection


def compare(fits: Mapping[str, Fit | Selection], *, criterion: str | None = None) -> pd.DataFrame:
    """One row for each fit of the same data, best first.

    ``delta`` is the criterion less the best, and ``weight`` is ``exp(-delta / 2)`` scaled to
    sum to 1.

    Parameters
    ----------
    fits
        Fits by name; a `Selection` stands for its best.
    criterion
        What to rank by: by default ebic if every fit comes from a selection with the same
        always-in terms, random effects and number of candidates, else bic_hybrid.
    """
    if (
        not isinstance(fits, Mapping)
        or not fits
        or not all(isinstance(x, Fit | Selection) for x in fits.values())
    ):
        raise ValueError("compare takes {name: fit}. For posteriors use az.compare.")
    found = {
        name: each.best if isinstance(each, Selection) else each for name, each in fits.items()
    }
    first, *_ = found
    data = found[first].origin.data
    if others := [
        name for name, fit in found.items() if fit.origin.data.fingerprint != data.fingerprint
    ]:
        raise ValueError(
            f"{listing(others)} and {first!r} were fitted to different data, so their likelihoods "
            "cannot be compared. Fit them to the same observations."
        )
    table = pd.DataFrame(
        [
            {"loglik": x.loglik, "loglik_se": x.loglik_se, "n_params": len(x.charges), **x.criteria}
            for x in found.values()
        ],
        pd.Index(list(found), name="model"),
    )
    shared = [name for name in table.columns[3:] if table[name].notna().all()]
    # eBIC charges only for what was selected, so it can rank only models that share the rest.
    if (
        "ebic" in shared
        and len({frozenset(x.charges.query("ebic == 0").index) for x in found.values()}) > 1
    ):
        shared.remove("ebic")
    searched = (x.candidates for x in fits.values() if isinstance(x, Selection))
    if "ebic" in shared and len({sum(map(len, each.values())) for each in searched}) > 1:
        shared.remove("ebic")  # whose charge for the search depends on their number
    criterion = criterion or ("ebic" if "ebic" in shared else "bic_hybrid")
    if criterion not in shared:
        raise ValueError(
            f"criterion must be one that can rank these fits, {listing(shared)}; not {criterion!r}."
        )
    delta = table[criterion] - table[criterion].min()
    weight = np.exp(-delta / 2)
    table = table.assign(
        delta=delta, weight=weight / weight.sum(), converged=[x.converged for x in found.values()]
    )
    table.attrs["criterion"] = criterion
    return table.sort_values("delta", kind="stable")


def random_effect_test(
    fit: Fit,
    param: str,
    *,
    level: str | None = None,
    random_seed: Seed = None,
    progressbar: bool = True,
) -> pd.Series:
    """The likelihood-ratio test of dropping one random effect.

    Zero is on the boundary of a variance, so with k covariances dropped beside it the statistic
    is an equal mixture of chi-squares on k and k + 1 degrees of freedom (Stram and Lee 1994).

    Parameters
    ----------
    fit
        The fit that has the random effect.
    param
        Its parameter. For an effect above the subject, add the level as `summary` does, as in
        ``"size | accession"``.
    level
        Or name that level here.
    random_seed, progressbar
        As for `fit`.

    Returns
    -------
    pandas.Series
        statistic, p_value, covariances (k), loglik and loglik_without.
    """
    model, population = fit.model, fit.model.population()
    omegas = (population.quantities[at] for at in population.where("omega"))
    effects = {each.label[len("omega[") : -1]: each for each in omegas}
    parts = re.sub(r"^omega\[(.*)\]$", r"\1", str(param)).split("|", 1)
    param = " | ".join([*map(str.strip, parts), *filter(None, [level])])
    if param not in effects:
        raise ValueError(f"{param!r} has no random effect to test; {listing(effects)} do.")
    label, _, (dropped,), level = effects[param]
    if label in model.held_values:
        raise ValueError(f"{label} is held, so there is no variance to test. Estimate it.")
    if model.checked_priors.given or model.checked_priors.lkj:
        raise ValueError(
            "A likelihood-ratio test needs maximum likelihood: fit the model with no priors."
        )
    with running(progressbar) as progress:
        smaller = population.without(level, dropped)
        without = maximize(model, smaller, np.random.default_rng(random_seed), progress)[0]
    statistic = max(0.0, 2 * (fit.loglik - without.loglik))
    count = len(population.where("corr", on=[dropped], level=level))
    # A statistic within the numerical error is the mixture's point mass at zero.
    felt = statistic > 2 * np.hypot(fit.loglik_se, without.error)
    found = {
        "statistic": statistic,
        "p_value": boundary_p_value(statistic, count) if felt else 1.0,
        "covariances": count,
        "loglik": fit.loglik,
        "loglik_without": without.loglik,
    }
    return pd.Series(found, name=f"random effect on {param}")
