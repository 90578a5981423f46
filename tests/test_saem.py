"""The SAEM step by itself, against closed forms and with no Newton finish behind it."""

from itertools import count

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytensor.tensor as pt
import pytest
from scipy import optimize, stats

import pmnlme as nl
from benchmarks import hard, reference
from benchmarks.designs import as_data, line, long_table
from model_templates import logistic
from pmnlme.model.candidates import Candidates
from pmnlme.model.scales import measure_scales
from pmnlme.population.inclusion import Inclusion
from pmnlme.runtime.running import Progress
from pmnlme.saem.loop import Saem
from pmnlme.saem.schedule import Schedule
from pmnlme.saem.simulation import Chains, random_moves, simulate
from pmnlme.saem.spike_slab import CandidateEffects, SampleSpace, SpikeAndSlab
from tests.helpers import QUIET, estimates, linear, linear_loglik, linear_model, theophylline


def alone(model, seed=1):
    return nl.fit(model, finish=False, random_seed=seed, progressbar=False)


def designs(table):
    """Each subject's Z and y in ``y = Z (a, b) + e``."""
    return [
        (np.column_stack([np.ones(len(rows)), rows["time"]]), rows["y"].to_numpy())
        for _, rows in table.groupby("id")
    ]


def conditional(subjects, mean, omega, sigma):
    """The means (subject, 2) and covariances (subject, 2, 2) of (a, b) given the data."""
    precision = np.linalg.inv(omega)
    covariance = np.linalg.inv([precision + z.T @ z / sigma**2 for z, _ in subjects])
    linear_part = mean @ precision + [z.T @ y / sigma**2 for z, y in subjects]
    return np.einsum("njk,nk->nj", covariance, linear_part), covariance


def test_the_chains_have_the_conditional_moments_of_a_linear_model():
    rng, (table, x) = np.random.default_rng(0), linear(0, n=12)
    density, sigma, chol = linear_model(table, x).density(), 1.5, np.array([[0.8, 0], [0.2, 0.3]])
    mean = np.tile([2.5, 2.2, np.log(sigma)], (12, 1))
    centre, covariance = conditional(designs(table), mean[:, :2], chol @ chol.T, sigma)
    # The proposals are centred and scaled wrongly, so only the acceptance rule can put that right.
    root = np.repeat(np.diag([0.5, 0.4])[..., None], 12, axis=2)
    place = np.full((2, 1, 12), 0.3), root
    given = mean.T[:, None].copy(), np.vstack([chol, [0, 0]])[..., None]
    u, moves = np.zeros((2, 4000, 12)), random_moves(rng, 2, 4000, 12)
    for _ in range(60):
        z, phi, _ = simulate(density, Chains(u, *place), *given, next(moves))
        u = (z - 0.3) / np.array([0.5, 0.4])[:, None, None]
    white = np.linalg.solve(
        np.linalg.cholesky(covariance), phi[:2].transpose(2, 0, 1) - centre[..., None]
    )
    assert np.abs(white.mean(axis=2)).max() < 0.07
    assert np.abs(white @ white.mT / 4000 - np.eye(2)).max() < 0.1


def dense_map(subjects, x, beta, spike, slab, scatter):
    """EM for the spike-and-slab MAP of the effects of `x` on a, with every matrix written out."""
    (n, q), design = x.shape, np.column_stack([np.ones(len(x)), x])
    coef, slope, variance, sigma, rate = np.append(3, beta), 2, np.ones(2), 1, 0.1
    for _ in range(400):
        mean = np.column_stack([design @ coef, np.full(n, slope)])
        centre, covariance = conditional(subjects, mean, np.diag(variance), sigma)
        wide, narrow = (stats.norm.pdf(coef[1:], scale=np.sqrt(v)) for v in (slab, spike))
        p = rate * wide / (rate * wide + (1 - rate) * narrow)
        penalty, rate = np.append(0, (1 - p) / spike + p / slab), p.sum() / (2 * q - 1)
        coef = np.linalg.solve(
            design.T @ design + variance[0] * np.diag(penalty), design.T @ centre[:, 0]
        )
        slope = centre[:, 1].mean()
        eta = centre - np.column_stack([design @ coef, np.full(n, slope)])
        variance = ((eta**2).sum(axis=0) + np.diag(covariance.sum(axis=0)) + scatter) / (n + 3)
        squares = [
            ((y - z @ m) ** 2).sum() + np.trace(z @ c @ z.T)
            for (z, y), m, c in zip(subjects, centre, covariance, strict=True)
        ]
        sigma = np.sqrt(sum(squares) / sum(len(y) for _, y in subjects))
    return coef[1:], p, np.sqrt(variance), sigma


@pytest.mark.parametrize(("q", "rejected"), [(12, None), (150, None), (12, 2)])
def test_the_map_matches_a_dense_em(q, rejected, monkeypatch):
    calls = count(1)

    def ruined_once(*arguments):
        z, phi, loglik = simulate(*arguments)
        return z, phi, loglik - 1e6 * (next(calls) == rejected)

    monkeypatch.setattr("pmnlme.saem.loop.simulate", ruined_once)
    table, x = linear(q, n=80, q=q, effects=(1.2, -0.9))
    model, spike, slab = linear_model(table, x, candidates={"a": x.columns}), 1e-3, 2.0
    population, density, start = model.population(), model.density(), model.starts[0]
    matrix = Candidates.prepare(model, None).pools[0]
    # The start has the true effects at half their size, and a false one that must leave.
    columns, beta, space = (
        np.array([0, 1, 5]),
        np.array([0.6, -0.45, 0.2]),
        SampleSpace(matrix, population.basis(0)),
    )
    part = CandidateEffects(
        space, Inclusion(1, q, np.full(q, np.nan)), np.arange(q), spike, slab, columns, beta
    )
    expected, p, sd, sigma = dense_map(
        designs(table), matrix.matrix.T, part.beta, spike, slab, 0.01
    )

    values = np.zeros((3, 1, 80))
    values[0, 0] = part.beta @ matrix.matrix
    prior = SpikeAndSlab(population, {0: part}, values, np.ones(2))
    saem = Saem(
        population, density, model.graphs, measure_scales(model.params, density, start), start
    )
    state = saem.start(population.pack(np.array([3.0, 2, 0]), np.diag([1.0, 1, 0])))
    rng = np.random.default_rng(1)
    run = saem.run(state, Schedule(1e-3, least=30), rng, Progress(), candidates=prior)
    np.testing.assert_allclose(part.beta, expected, atol=0.005)
    np.testing.assert_allclose(part.probability, p, atol=0.01)
    assert np.flatnonzero(part.probability > 0.5).tolist() == [0, 1]
    found = population.natural_values(population.working_values(run.iterates[-1]))
    np.testing.assert_allclose(found[2:], [sigma, *sd], rtol=0.02)


@pytest.mark.parametrize("name", [x for x in reference.MAXIMA if not x.startswith("wheat,")])
def test_saem_alone_reaches_the_reference_maximum(name, request):
    if name == "wheat":
        request.getfixturevalue("reference_data")
    build, maximum = reference.MAXIMA[name]
    model = build()
    for result in (alone(model, seed) for seed in range(3)):
        assert result.converged
        assert -0.05 < maximum - result.loglik < 0.5


def test_without_the_finish_the_estimates_are_the_last_iterate():
    model = theophylline()
    result = alone(model)
    last = result.iterates.iloc[-1]
    np.testing.assert_allclose(estimates(result)[last.index], last, rtol=1e-9)
    assert not np.allclose(estimates(result), estimates(nl.fit(model, **QUIET)), rtol=1e-4)


def test_saem_alone_reaches_the_maximum_with_correlated_effects():
    table, x = linear(3, n=60)
    result = alone(linear_model(table, x, covariates={"a": ["x0"]}, covariance="full"))
    start = estimates(result)
    best = optimize.minimize(
        lambda v: -linear_loglik(table, x, pd.Series(v, start.index)), start, options={"maxiter": 8}
    )
    assert linear_loglik(table, x, start) == pytest.approx(-best.fun, abs=0.2)
    assert "corr[b, a]" in start


@pytest.mark.parametrize(
    "options",
    [
        {"priors": {"a": pm.Normal.dist(1, 0.2)}},
        {"priors": {"omega[a]": pm.HalfNormal.dist(0.15)}},
        {"priors": {"a": pm.Laplace.dist(1, 0.05)}},
        {"template": line.replace(a=nl.Param(3, transform="identity", omega=0.4))},
    ],
    ids=["typical value", "omega", "a corner", "held omega"],
)
def test_saem_heeds_priors_and_held_values(options):
    table, x = linear(2, n=40)
    model = linear_model(table, x, **options)
    finished, free = nl.summary(nl.fit(model, **QUIET)), alone(linear_model(table, x))
    assert ((estimates(free) - finished["estimate"]).abs() / nl.summary(free)["se"]).max() > 2
    runs = [alone(model, seed) for seed in range(32)]
    assert all(each.converged for each in runs)
    average = sum(map(estimates, runs)) / len(runs)
    assert ((average - finished["estimate"]).abs() / finished["se"]).max() < 0.25


def growth(seed):
    rng, times = np.random.default_rng(seed), np.linspace(1, 20, 6)
    a, m, s = (np.exp(rng.normal(0, (0.2, 0.15, 0.1), (30, 3))) * [100, 10, 2.5]).T[..., None]
    return long_table(times, a / (1 + np.exp((m - times) / s)) + rng.normal(0, 3, (30, 6)))


@pytest.mark.parametrize("censored", [0, 0.3])
def test_a_small_variance_grows_back_before_saem_stops(censored):
    for table in map(growth, range(6)):
        limit = table["y"].quantile(censored)
        table = table.assign(low=table["y"] < limit, y=table["y"].clip(lower=limit))
        model = nl.Model(logistic, as_data(table, censored="low"))
        assert nl.fit(model, **QUIET).loglik - alone(model).loglik < 0.5


def test_a_tight_prior_does_not_drag_the_variances_to_zero():
    model = nl.Model(logistic, as_data(growth(0)), priors={"omega": pm.Exponential.dist(200)})
    result = nl.fit(model, **QUIET)
    assert result.converged
    assert estimates(result)[["omega[asymptote]", "omega[midpoint]"]].min() > 0.05


def test_saem_alone_fits_large_counts():
    curve = nl.template(a=nl.Param(0.0), b=nl.Param(0.1, random=False))(
        lambda time, a, b: pt.exp(a + b * time)
    )
    counts, times = nl.Observation(lambda f: pm.Poisson.dist(f)), np.arange(4.0)
    for rng in map(np.random.default_rng, range(4)):
        y = rng.poisson(np.exp(rng.normal(0, 2, (60, 1)) + 0.3 * times))
        model = nl.Model(curve, as_data(long_table(times, y)), residual=counts)
        assert nl.fit(model, **QUIET).loglik - alone(model).loglik < 0.5


def test_a_scale_in_large_units_is_reached():
    table, x = linear(0)
    normal = nl.Observation(lambda f, s: pm.Normal.dist(f, s), s=nl.Param(2000, "identity"))
    found = alone(linear_model(table.assign(y=1000 * table["y"]), x, residual=normal))
    expected = nl.fit(linear_model(table, x), **QUIET).loglik - len(table) * np.log(1000)
    assert found.loglik == pytest.approx(expected, abs=0.5)


@pytensor.wrap_py(itypes=[pt.dmatrix], otypes=[pt.dmatrix])
def opaque(a):
    return a * 1.0


@pytest.mark.filterwarnings("ignore:Numba will use object mode")
def test_a_curve_with_no_derivative_is_fitted_by_differences():
    table, x = linear(0)
    curve = nl.template(a=nl.Param(3), b=nl.Param(2))(lambda time, a, b: opaque(a) + b * time)
    expected = nl.fit(linear_model(table, x), **QUIET).loglik
    assert alone(linear_model(table, x, curve)).loglik == pytest.approx(expected, abs=0.5)


def test_finish_must_be_true_or_false():
    with pytest.raises(ValueError, match="finish must be True or False, not 'no'"):
        nl.fit(theophylline(), finish="no")


def test_a_lag_beside_a_sample_is_not_taken_for_a_jump():
    model = hard.lag(100)[0]  # Every lag ends before the first sample.
    for seed in range(4):
        assert nl.fit(model, random_seed=seed, progressbar=False).iterates["omega[lag]"].max() < 10
