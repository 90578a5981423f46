"""Simulated trials with levels, and the dense closed form of the linear ones."""

import numpy as np
import pandas as pd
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


def nested_growth(seed, families=30, plants=4, times=range(2, 40, 4)):
    """Logistic curves of plants in families, half of which are treated."""
    rng, times = np.random.default_rng(seed), np.asarray(times, float)
    family = np.arange(families).repeat(plants)
    phi = np.log([100, 20]) + rng.normal(0, (0.2, 0.1), (families, 2))[family]
    phi += rng.normal(0, (0.12, 0.08), phi.shape) + np.outer(family % 2, [0.15, 0])
    top, middle = np.exp(phi).T[..., None]
    y = top / (1 + np.exp((middle - times) / 4)) + rng.normal(0, 3, (len(family), len(times)))
    table = long_table(times, y).assign(family=family.repeat(len(times)))
    return nl.Model(
        GROWTH,
        as_data(table.assign(treated=table["family"] % 2)),
        covariates={"asymptote": ["treated"]},
        levels=[nl.Level("family", ["asymptote", "midpoint"])],
    )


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
