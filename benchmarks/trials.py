"""Simulated trials with levels, and the dense closed form of the linear ones."""

from itertools import product

import numpy as np
import pandas as pd
from scipy import special, stats
from scipy.linalg import cho_factor, cho_solve

import pmnlme as nl
from benchmarks.designs import as_data, line, long_table
from model_templates import logistic

GROWTH = logistic.replace(
    asymptote=nl.Param(100, "log"),
    midpoint=nl.Param(20, "log"),
    scale=nl.Param(4, "log", random=False),
)
NESTED_TRUTH = {
    "asymptote": 100,
    "midpoint": 20,
    "scale": 4,
    "beta[asymptote, treated]": 0.15,
    "omega[asymptote]": 0.12,
    "omega[midpoint]": 0.08,
    "omega[asymptote | family]": 0.2,
    "omega[midpoint | family]": 0.1,
    "sigma_add": 3,
}


def related_markers(rng, count, markers=200):
    """Allele counts of lines L0, L1, ... that come in families of five."""
    parents = rng.uniform(0.05, 0.95, (count // 5 + 1, markers)).repeat(5, axis=0)[:count]
    counts = rng.binomial(2, parents).astype(np.int8)
    return pd.DataFrame(counts, [f"L{at}" for at in range(count)]).add_prefix("m")


def root(kinship):
    values, vectors = np.linalg.eigh(kinship)
    return vectors * np.sqrt(values.clip(min=0))


def nested_growth(seed, families=30, plants=4, keep=10):
    """Logistic curves of plants in families, half of them treated, each seen `keep` times."""
    rng, times = np.random.default_rng(seed), np.arange(2.0, 40, 4)
    family = np.arange(families).repeat(plants)
    phi = np.log([100, 20]) + rng.normal(0, (0.2, 0.1), (families, 2))[family]
    phi += rng.normal(0, (0.12, 0.08), phi.shape) + np.outer(family % 2, [0.15, 0])
    top, middle = np.exp(phi).T[..., None]
    y = top / (1 + np.exp((middle - times) / 4)) + rng.normal(0, 3, (len(family), len(times)))
    table = long_table(times, y).assign(family=family.repeat(len(times)))
    table = table[rng.random(y.shape).argsort(axis=1).ravel() < keep]
    return nl.Model(
        GROWTH,
        as_data(table.assign(treated=table["family"] % 2)),
        covariates={"asymptote": ["treated"]},
        levels=[nl.Level("family", ["asymptote", "midpoint"])],
    )


def importance_loglik(table, values, draws=200_000):
    """The log-likelihood of `nested_growth` and its error, by sampling each family at once.

    The proposal is a Student t, which takes its moments from rounds of sampling with tempered data.
    """
    rng, total, variance = np.random.default_rng(0), 0.0, 0.0
    own, shared = (
        np.diag([values[f"omega[{name}{level}]"] ** 2 for name in ("asymptote", "midpoint")])
        for level in ("", " | family")
    )
    for _, rows in table.groupby("family"):
        plant, plants = pd.factorize(rows["id"])
        time, y, count = rows["time"].to_numpy(), rows["y"].to_numpy(), len(plants)
        mean = np.log([values["asymptote"], values["midpoint"]])
        mean[0] += values["beta[asymptote, treated]"] * rows["treated"].iloc[0]
        covariance = np.kron(np.eye(count), own) + np.kron(np.ones((count, count)), shared)
        prior = stats.multivariate_normal(np.tile(mean, count), covariance)
        centre = prior.mean
        for power in (0.02, 0.1, 0.3, 1, 1, None):
            proposal = stats.multivariate_t(centre, covariance, df=8)
            phi = proposal.rvs(draws // 10 if power else draws, rng)
            top, middle = np.exp(phi[:, 2 * plant]), np.exp(phi[:, 2 * plant + 1])
            curve = top * special.expit((time - middle) / values["scale"])
            loglik = stats.norm.logpdf(y, curve, values["sigma_add"]).sum(axis=1)
            weights = (power or 1) * loglik + prior.logpdf(phi) - proposal.logpdf(phi)
            shares = special.softmax(weights)
            centre, covariance = shares @ phi, np.cov(phi.T, aweights=shares)
        total += special.logsumexp(weights) - np.log(draws)
        variance += shares @ shares - 1 / draws
    return total, np.sqrt(variance)


def enumerable_trial(seed, lines=40, plants=2):
    """Random intercepts with a kinship and ten candidates, and their exact inclusion probabilities.

    All is normal given the support and the two standard deviations, which are summed over a grid.
    """
    import pymc as pm

    rng, times, slab = np.random.default_rng(seed), np.arange(3.0), 0.6
    markers = related_markers(rng, lines)
    kinship, line_of = nl.kinship(markers), np.arange(lines).repeat(plants)
    x = markers.iloc[:, :10].assign(m1=markers["m0"] + rng.normal(0, 0.4, lines))
    genetic = x.to_numpy()[:, [0, 2, 5]] @ [0.7, 0.6, 0.5] + root(kinship) @ rng.normal(
        0, 0.6, lines
    )
    a = genetic[line_of] + rng.normal(0, 0.5, len(line_of))
    y = a[:, None] + times + rng.normal(0, 1, (len(a), 3))
    table = long_table(times, y).assign(line=markers.index[line_of].repeat(3))
    model = nl.Model(
        line.replace(a=nl.Param(1, prior=pm.Normal.dist(0, 2)), b=1),
        as_data(table, {"line": x}),
        candidates={"a": x.columns},
        residual=nl.Gaussian("additive", sigma_add=1.0),
        levels=[nl.Level("line", ["a"], kinship=kinship)],
        priors={"omega": pm.HalfNormal.dist(1), "slab": slab, "inclusion": (1, 3)},
    )
    # The lines' means and the plants' deviations from them are independent.
    z, means = (x / x.std(ddof=0)).to_numpy(), (y - times).mean(axis=1).reshape(lines, plants)
    supports, grid = np.array(list(product([0, 1], repeat=10))), np.arange(0.02, 2.5, 0.04)
    noise, weights = grid**2 + 1 / 3, []
    within = (
        -((means.var(axis=1).sum() * plants) / noise + lines * (plants - 1) * np.log(noise)) / 2
    )
    for support in supports:
        known = 4 + slab * (z * support) @ z.T
        values, vectors = np.linalg.eigh(known + grid[:, None, None] ** 2 * kinship.to_numpy())
        variance = values + noise[:, None, None] / plants
        squares = (means.mean(axis=1) @ vectors) ** 2
        loglik = within[:, None] - (squares / variance + np.log(variance)).sum(axis=2) / 2
        prior = special.betaln(1 + support.sum(), 13 - support.sum())
        weights.append(special.logsumexp(loglik - np.add.outer(grid**2, grid**2) / 2) + prior)
    return model, special.softmax(weights) @ supports


def linear_trial(seed, lines=20, plants=3, tau=0.0):
    """Straight lines at uneven times: plants of related lines, in families and crossed with trays.

    Returns the table and the markers, which also hold five lines with no plant.
    """
    rng, count = np.random.default_rng(seed), lines * plants
    markers = related_markers(rng, lines + 5)
    line_of, tray = np.arange(lines).repeat(plants), rng.integers(6, size=count)
    own = rng.normal(0, (0.7, 0.3), (count, 2)) + rng.normal(0, (1, 0.2), (6, 2))[tray]
    shared = rng.normal(0, (0.8, 0.4), (lines, 2)) @ [[1, 0.2], [0, 1]]
    shared[:, 0] += rng.normal(0, 1.5, lines)[np.arange(lines) // 5]
    shared[:, 0] += (root(nl.kinship(markers)) @ rng.normal(0, 1, lines + 5))[:lines]
    x = rng.standard_normal(count)
    a, b = ([3, 2] + own + shared[line_of] + np.outer(x, [0.5, 0])).T[..., None]
    times = rng.uniform(0.3, 1.5, (count, 5)).cumsum(axis=1) - 2
    errors = rng.standard_normal(times.shape)
    for at in range(1, 5 if tau else 0):
        rho = np.exp((times[:, at - 1] - times[:, at]) / tau)
        errors[:, at] = rho * errors[:, at - 1] + np.sqrt(1 - rho**2) * errors[:, at]
    columns = {
        "id": np.arange(count),
        "line": markers.index[line_of],
        "family": line_of // 5,
        "tray": tray,
        "x": x,
    }
    table = pd.DataFrame({name: np.repeat(values, 5) for name, values in columns.items()})
    table = table.assign(time=times.ravel(), y=(a + b * times + 0.7 * errors).ravel())
    return table[(rng.random(len(table)) < 0.8) | (table.index % 5 == 0)], markers


def linear_model(table, levels, template=line, tables=None, **options):
    options = {"covariates": {"a": ["x"]}} | options
    return nl.Model(template, as_data(table, tables), levels=levels, **options)


def dense_moments(table, levels, values):
    """The mean and covariance of ``a + b time`` plus error, from values keyed like `summary`."""
    time, same = table["time"].to_numpy(), np.equal.outer(*[table["id"].to_numpy()] * 2)
    z = np.column_stack([np.ones(len(time)), time])
    effects = [[values.get(f"beta[{p}, {x}]", 0) for p in "ab"] for x in table.columns]
    mean = (z * [values["a"], values["b"]]).sum(axis=1)
    for (a, b), name in zip(effects, table.columns, strict=True):
        mean += (a + b * time) * table[name].to_numpy() if a or b else 0
    terms = {"": same}
    for level in levels:
        labels = table[level.by].to_numpy()
        if level.kinship is None:
            terms[f" | {level.by}"] = np.equal.outer(labels, labels)
        else:
            terms[" | kinship"] = level.kinship.loc[labels, labels].to_numpy()
    tau = values.get("autocorrelation_time", 1e-300)
    covariance = values["sigma_add"] ** 2 * same * np.exp(-np.abs(time - time[:, None]) / tau)
    for suffix, related in terms.items():
        sd, corr = (
            [values.get(f"omega[{p}{suffix}]", 0) for p in "ab"],
            values.get(f"corr[b, a{suffix}]", 0),
        )
        covariance += related * (z @ (np.outer(sd, sd) * [[1, corr], [corr, 1]]) @ z.T)
    return mean, covariance


def dense_loglik(table, levels, values):
    mean, covariance = dense_moments(table, levels, values)
    factor, errors = cho_factor(covariance), table["y"].to_numpy() - mean
    squares = errors @ cho_solve(factor, errors) + len(errors) * np.log(2 * np.pi)
    return -squares / 2 - np.log(np.diag(factor[0])).sum()


def dense_errors(table, levels, summary):
    """By differences of `dense_loglik`: standard errors, and what a Newton step would gain."""
    centre, steps = summary["estimate"], np.diag(0.02 * summary["se"])

    def at(move):
        return dense_loglik(table, levels, (centre + move).to_dict())

    gradient, hessian = np.array([at(x) - at(-x) for x in steps]) / 2, np.zeros(steps.shape)
    for j, k in zip(*np.tril_indices(len(steps)), strict=True):
        both, apart = steps[j] + steps[k], steps[j] - steps[k]
        hessian[j, k] = hessian[k, j] = (at(both) + at(-both) - at(apart) - at(-apart)) / 4
    inverse = np.linalg.inv(-hessian)
    return np.sqrt(np.diag(inverse)) * np.diag(steps), gradient @ inverse @ gradient / 2
