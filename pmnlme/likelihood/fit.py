"""Fit a model by maximum likelihood."""

import numpy as np
import pandas as pd

from pmnlme.likelihood.approach import maximize
from pmnlme.likelihood.criteria import charges, criteria, informants
from pmnlme.likelihood.individuals import Individuals
from pmnlme.likelihood.level_estimates import LevelEstimates
from pmnlme.likelihood.maximum import Maximum, Rival
from pmnlme.likelihood.propagation import Coupling
from pmnlme.likelihood.result import Convergence, Fit
from pmnlme.likelihood.uncertainty import Uncertainty, assess
from pmnlme.model.model import Model
from pmnlme.runtime.messages import check_switches, listing
from pmnlme.runtime.running import Seed, running
from pmnlme.saem.loop import Run


def fit(
    model: Model, *, finish: bool = True, random_seed: Seed = None, progressbar: bool = True
) -> Fit:
    """Fit a model by maximum likelihood, leaving its candidates out.

    SAEM runs until its iterates settle. Newton steps on quadrature nodes then polish them.
    Priors that the user gave are added to the objective; no default prior is.

    Parameters
    ----------
    model
        The `Model`.
    finish
        ``False`` returns SAEM's own estimates, with the log-likelihood and standard errors there.
        It tries no restarts.
    random_seed
        An integer or a NumPy generator. The same seed gives the same result.
    progressbar
        Whether long work shows a progress bar.
    """
    check_switches(finish=finish)
    with running(progressbar) as progress:
        maximum, run = maximize(
            model, model.population(), np.random.default_rng(random_seed), progress, finish=finish
        )
        return complete(model, maximum, run)


def complete(model: Model, maximum: Maximum, run: Run) -> Fit:
    """Add standard errors, criteria and the subjects' own estimates to a maximum."""
    population, sizes = maximum.population, (model.data.n_subjects, model.data.n_obs)
    found, (names, units) = assess(model, maximum), informants(population, sizes[1])
    charged, chol = {"informed_by": np.array(names, dtype=str)}, population.unpack(maximum.theta)[1]
    conditional = marginal = Individuals.at(maximum.integrals, maximum.point.approximation.weight)
    levels = None
    if population.levels:
        mixed = Coupling.at(population, maximum.theta, maximum.point.approximation).mixed
        conditional = conditional.given_groups(mixed, chol)
        levels = LevelEstimates.of(population, mixed, found)
    rivals = tuple(_describe_rival(each, found.table) for each in maximum.rivals or ())
    spread = (
        (conditional.mode - conditional.expected).std(axis=0, ddof=1)
        if len(population.random)
        else np.zeros(len(model.params))
    )
    kept = (spread / np.linalg.norm(chol, axis=1))[population.random]
    return Fit(
        origin=model,
        loglik=maximum.loglik,
        loglik_se=maximum.error,
        criteria=criteria(maximum.loglik, units, *sizes),
        charges=pd.DataFrame(
            charged | charges(units, *sizes), index=found.table.index[population.estimated]
        ),
        convergence=Convergence(
            maximum.converged,
            _reason(maximum, found, rivals),
            len(run.iterates),
            run.burn_in,
            maximum.steps,
            float(maximum.remaining),
            found.collapsed,
            found.unidentified,
            rivals,
        ),
        estimates=_with_held(model, found.table),
        individuals=_individuals(model, marginal),
        shrinkage=pd.Series(
            1 - kept, pd.Index(model.random_effects, name="param", dtype="str"), name="shrinkage"
        ),
        iterates=_iterates(run, maximum),
        point=found.point,
        conditional=conditional,
        levels=levels,
    )


def _individuals(model: Model, conditional: Individuals) -> pd.DataFrame:
    params = model.template.params
    mode = np.column_stack(
        [param.natural(conditional.mode[:, j]) for j, param in enumerate(params.values())]
    )
    columns = {"mode": mode, "mean": conditional.mean, "sd": conditional.sd}
    index = pd.MultiIndex.from_product(
        [model.data.subjects, list(params)], names=["subject", "param"]
    )
    return pd.DataFrame(
        {name: values[:, : len(params)].ravel() for name, values in columns.items()}, index
    )


def _describe_rival(rival: Rival, table: pd.DataFrame) -> str:
    """By the estimates that differ most from those in `table`."""
    other = pd.Series(rival.values, table.index)
    apart = ((other - table["estimate"]).abs() / table["se"]).fillna(0)
    shown = other[
        (apart.rank(ascending=False, method="first") <= 4) & (apart >= min(2, apart.max()))
    ]
    values = ", ".join(f"{name} {value:.3g}" for name, value in shown.items())
    values += ", with the rates in the other order" * rival.swapped
    if abs(rival.deficit) < 0.5:
        return f"{values}, about as high"
    side = "lower" if rival.deficit > 0 else "higher"
    return f"{values}, {abs(rival.deficit):.1f} {side} in log-likelihood"


def _reason(maximum: Maximum, found: Uncertainty, rivals: tuple[str, ...]) -> str:
    collapsed, unidentified = found.collapsed, found.unidentified
    reason = "The maximum was reached."
    if not maximum.finished:
        reason = (
            f"SAEM alone ended about {maximum.remaining:.2g} below the maximum, so the standard "
            "errors and checks are rough. Fit with finish=True to polish it."
        )
    elif not maximum.converged:
        reason = (
            f"The log-likelihood could still rise by about {maximum.remaining:.2g} after "
            f"{maximum.steps} Newton steps. Try other starts or a simpler model."
        )
    if collapsed:
        reason += (
            f" The random effect on {listing(collapsed)} collapsed: dropping it costs nothing."
        )
    if found.dependent:
        reason += (
            f" The random effect on {listing(found.dependent)} is a sum of the others in its "
            "block, so Omega is singular."
        )
    if unidentified:
        cause = "Not identifiable from these data" if maximum.finished else "No standard error here"
        reason += f" {cause}: {listing(unidentified, 30)}."
    return reason + "".join(f" There is a rival maximum at {each}." for each in rivals)


def _with_held(model: Model, table: pd.DataFrame) -> pd.DataFrame:
    """Add the held values, and order the rows: typical values, effects, Omega, residual."""
    held = model.held_values
    others = [label for label in dict.fromkeys([*table.index, *held]) if label not in model.params]
    others.sort(key=lambda x: () if x.startswith("beta[") else (" | " in x, x.startswith("corr[")))
    table = table.reindex([*model.template.params, *others, *model.observation.params])
    table.loc[list(held), "estimate"] = np.array(list(held.values()), dtype=float)
    return table


def _iterates(run: Run, maximum: Maximum) -> pd.DataFrame:
    """The SAEM iterates on the scales of `summary`.

    With levels SAEM follows each parameter's total variance, which is shown in the fitted shares.
    """
    population, flat = maximum.population, run.population
    values = flat.natural_values(flat.working_values(run.iterates))
    if population.levels:
        table, count = np.tile(maximum.values, (len(values), 1)), len(flat.owner)
        omega, total = population.where("omega"), np.diag(population.total_omega(maximum.theta))
        params = [population.quantities[at].params[0] for at in omega]
        table[:, omega] *= values[:, count + np.searchsorted(flat.random, params)] / np.sqrt(
            total[params]
        )
        values = np.hstack([values[:, :count], table[:, count:]])
    return pd.DataFrame(
        values[:, population.estimated],
        pd.RangeIndex(1, len(values) + 1, name="iteration"),
        pd.Index(population.estimated_labels, name="quantity"),
    )
