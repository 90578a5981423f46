"""The default sampler against closed forms, move by move and as a whole."""

import subprocess
import sys
import warnings
from functools import cache
from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from scipy import special, stats

import pmnlme as nl
from benchmarks import reference
from benchmarks.designs import as_data, line, long_table, oral_model, oral_table
from benchmarks.trials import linear_model as trial_model
from benchmarks.trials import linear_trial
from pmnlme.bayes import sampling
from pmnlme.bayes.convergence import unconverged
from pmnlme.bayes.graph.build import build
from pmnlme.bayes.pilot_fit import PilotFit
from pmnlme.bayes.sampler import kernels, moves
from pmnlme.bayes.sampler.sweep_step import SweepStep
from pmnlme.bayes.sampler.target import Target
from pmnlme.bayes.sampler.tuning import Tuned, tune
from pmnlme.bayes.specification import Specification
from pmnlme.model.candidates import Candidates
from pmnlme.runtime.compiler import compile_graph
from pmnlme.runtime.running import Progress, running
from tests.helpers import QUIET, linear, linear_model

TABLE, MARKERS = linear_trial(2, lines=12)
MODELS = {
    "priors": lambda: reference.theophylline(
        reference.templates.one_compartment_oral.replace(ka=nl.Param(1, "log", omega=0.6)),
        covariance="full",
        covariates={"V": ["Wt"], "CL": ["Dose"]},
        candidates={"V": ["Dose"], "ka": ["Wt"]},
        priors={
            "V": pm.Gamma.dist(5, 10),
            "beta[CL, Dose]": pm.Laplace.dist(0, 0.1),
            "omega[CL]": pm.Exponential.dist(3),
            "corr": 3,
        },
    ),
    "levels": lambda: trial_model(
        TABLE.assign(site=TABLE["id"] % 4),
        [
            nl.Level("line", ["a", "b"], covariance="full"),
            nl.Level("site", ["b"]),
            nl.Level("line", ["a"], kinship=nl.kinship(MARKERS)),
        ],
    ),
}


def tuned(model):
    with running():
        spec = Specification(PilotFit.fit(Candidates.prepare(model, None), False, Progress()))
        return tune(Target(spec), np.random.default_rng(0), Progress())


@pytest.mark.parametrize("name", MODELS)
def test_the_sampler_and_pymc_have_one_density(name):
    """They differ by the Jacobian of their variables, which is taken here by differences."""
    found = tuned(MODELS[name]())
    target, spec = found.sweep.target, found.sweep.target.spec
    generated = build(spec, transformed=False)
    step = SweepStep(generated.value_vars, found.sweep, 1, 1, model=generated)
    logp, gaps = generated.compile_logp(mode="FAST_COMPILE"), []
    for state in found.states[:5]:
        point, sizes = step.point_at(state), np.cumsum([len(state.x), len(state.white)])
        again = step.state_at(point)
        np.testing.assert_allclose(again.white, state.white, atol=1e-6)
        np.testing.assert_allclose(again.e, state.e, atol=1e-6)

        def variables(flat, state=state, sizes=sizes):
            x, white, e = np.split(flat, sizes)
            at = step.point_at(
                target.at(x, white, e.reshape(state.e.shape), state.values.regressors)
            )
            return np.concatenate(
                [
                    np.ravel(x[x != 0] if "slab" in k else x)
                    for k, x in at.items()
                    if "included" not in k
                ]
            )

        flat = np.concatenate([state.x, state.white, state.e.ravel()])
        steps = 1e-6 * np.eye(len(flat))
        jacobian = np.array([variables(flat + h) - variables(flat - h) for h in steps]) / 2e-6
        # A candidate that is out has the slab value zero, whose density the sampler leaves out.
        out = sum(
            (point[spec.candidate_names(j)[1]] == 0).sum() * stats.norm.logpdf(0, 0, x.slab**0.5)
            for j, x in spec.searched.items()
        )
        theirs = logp(point) - out + np.linalg.slogdet(jacobian)[1]
        gaps.append(theirs - state.log_density - state.log_volume)
    assert np.ptp(gaps) < 1e-3


@cache
def intercepts():
    """Six families of three subjects, and the exact posterior means of their three sds."""
    rng = np.random.default_rng(1)
    family = np.arange(6).repeat(3)
    y = (
        rng.normal(0, 0.8, 6)[family, None]
        + rng.normal(0, 0.6, (18, 1))
        + rng.normal(0, 1, (18, 2))
    )
    priors = {
        "omega": pm.HalfNormal.dist(1),
        "sigma_add": pm.HalfNormal.dist(2),
        "a": pm.Normal.dist(0, 1),
    }
    table = long_table(np.arange(2), y).assign(family=family.repeat(2))
    model = nl.Model(
        line.replace(b=0), as_data(table), levels=[nl.Level("family", ["a"])], priors=priors
    )
    own, shared, sigma = np.meshgrid(*[np.arange(0.02, 4, 0.04)] * 3, indexing="ij", sparse=True)
    means = y.mean(axis=1).reshape(6, 3)
    first, second = own**2 + sigma**2 / 2, (own**2 + sigma**2 / 2) / 3 + shared**2
    parts = [(18, 2 * y.var(axis=1).sum(), sigma**2), (12, 3 * means.var(axis=1).sum(), first)]
    parts += [(5, 6 * means.mean(axis=1).var(), second), (1, means.mean() ** 2, second / 6 + 1)]
    logp = (
        -sum(n * np.log(v) + s / v for n, s, v in parts) / 2
        - (own**2 + shared**2 + sigma**2 / 4) / 2
    )
    weight = special.softmax(logp)
    return model, [(weight * x).sum() for x in (own, shared, sigma)]


def nothing(target, state, *_):
    return state


@pytest.mark.parametrize(
    "without", [(), ("population", "walk_to", "groups"), ("each_group", "single_effects")], ids=str
)
def test_each_set_of_moves_keeps_the_exact_posterior(without, monkeypatch):
    model, exact = intercepts()
    sweep, (state, *_), *_ = tuned(model)
    sweep.settings.careful_every = 1 if without else 4
    for name in without:
        monkeypatch.setattr(moves, name, nothing)
    if "each_group" in without:
        monkeypatch.setattr(moves.Centred, "_covariances", lambda self: None)
    rng, drawn = np.random.default_rng(1), []
    with running():
        for count in range(5000):
            state = sweep(state, rng, count)
            drawn.append([*np.concatenate(state.frame.quantities), np.exp(state.values.coef[0])])
    for values, mean in zip(np.array(drawn).T, exact, strict=True):
        error = float(az.mcse(values[None]))
        assert error < 0.035 and abs(values.mean() - mean) < 4 * error


def test_the_covariance_proposal_is_inverse_wishart():
    rng, pattern = np.random.default_rng(0), np.ones((3, 3), dtype=bool)
    z, (rows, columns) = rng.standard_normal((12, 3)), map(np.copy, np.tril_indices(3, -1))
    layout = np.zeros(3), np.ones(6), rows, columns, pattern, np.zeros(3), np.ones(3)
    chol = kernels.factor(x := rng.random(6), layout)[0]
    total, effects = np.zeros((3, 3)), z @ chol.T
    for _ in range(20_000):
        noise = rng.standard_normal((3, 3)), rng.chisquare([10, 11, 12])
        _, new, moved, _ = kernels.propose_covariance(x, chol, z, layout, *noise)
        total += new @ new.T / 20_000
    np.testing.assert_allclose(moved @ new.T, effects)
    np.testing.assert_allclose(total, effects.T @ effects / (12 - 3 - 1), rtol=0.04, atol=0.004)


def test_subjects_with_two_modes_visit_both():
    """With ka near the rate of loss, a subject's rates can swap. The shares are by a grid."""
    table = oral_table(0, 12, omega=(0.5, 0.3, 0.3), shift=np.log([0.4 / 1.5, 30 / 32, 7 / 2.8]))
    curve = reference.templates.one_compartment_oral.replace(
        **{
            k: nl.Param(x, "log", estimate=False, omega=0.4)
            for k, x in {"ka": 0.4, "V": 30, "CL": 7}.items()
        }
    )
    model = oral_model(table, residual=nl.Gaussian("proportional", sigma_prop=0.15)).replace(
        template=curve
    )
    phi = nl.sample(
        model, draws=1500, chains=2, cores=1, compute_convergence_checks=False, **QUIET
    )["posterior"]["phi"]
    found = (phi[..., 0] > phi[..., 2] - phi[..., 1]).mean(("chain", "draw"))
    z = np.array(np.meshgrid(*[np.linspace(-3.6, 3.6, 56)] * 3)).reshape(3, -1)
    grid = np.log([[0.4], [30], [7]]) + 0.4 * z
    values = np.vstack([grid, np.full(len(z.T), np.log(0.15))])
    weight = special.softmax(
        model.density()(np.repeat(values[:, None], 12, 1)) - (z**2).sum(axis=0) / 2, axis=1
    )
    exact = weight @ (grid[0] > grid[2] - grid[1])
    assert ((exact > 0.15) & (exact < 0.85)).sum() >= 3
    np.testing.assert_allclose(found, exact, atol=0.07)


def test_a_change_point_converges_with_no_settings():
    rng, times = np.random.default_rng(0), np.arange(20.0)
    change = rng.normal(10, 3, (30, 1))
    y = rng.normal(5, 1, (30, 1)) + 4 * (times > change) + rng.normal(0, 0.5, (30, 20))
    curve = nl.template(a=nl.Param(4), c=nl.Param(3, random=False), k=nl.Param(9))(
        lambda time, a, c, k: a + c * (time > k)
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "This posterior")
        idata = nl.sample(nl.Model(curve, as_data(long_table(times, y))), cores=1, **QUIET)
    table = az.summary(idata, round_to="none")
    assert table["r_hat"].max() < 1.01 and table["ess_bulk"].min() > 400
    np.testing.assert_allclose(
        idata["posterior"]["phi"].sel(param="k").mean(("chain", "draw")),
        np.floor(change[:, 0]) + 0.5,
        atol=0.15,
    )


def test_sampling_goes_on_until_it_has_converged_or_says_that_it_has_not(monkeypatch):
    model = linear_model(*linear(0, n=10))
    monkeypatch.setattr(Tuned, "per_draw", lambda self, draws: 1)
    monkeypatch.setattr(SweepStep, "step", lazy(SweepStep.step))
    idata = nl.sample(model, cores=1, **QUIET)
    assert 1 < idata.attrs["thinning"] <= 16 and idata["log_likelihood"]["y"].shape[:2] == (4, 1000)
    assert az.summary(idata, round_to="none")["ess_bulk"].min() > 400
    with pytest.warns(UserWarning, match="has not converged.*ESS"):
        assert nl.sample(model, draws=1000, cores=1, **QUIET).attrs["thinning"] == 1
    monkeypatch.setattr(sampling, "LONGEST", 1)
    with pytest.warns(UserWarning, match="has not converged"):
        idata = nl.sample(model, cores=1, **QUIET)
    for report in (nl.summary, nl.predict, nl.plot_fit, nl.residuals):
        with pytest.warns(UserWarning, match="has not converged") as caught:
            report(idata)
        assert len(caught) == 1 and caught[0].filename == __file__


def test_the_chains_are_separate_and_their_disagreement_is_seen():
    curve = nl.template(a=nl.Param(3), b=nl.Param(1, random=False))(
        lambda time, a, b: a + b**2 * time
    )
    model, starts = linear_model(*linear(0, n=10), curve), [{"b": -1.4}, {"b": 1.4}]
    with pytest.warns(UserWarning, match="R-hat.*'b'"):
        one, two = (
            nl.sample(model, draws=200, chains=2, cores=n, initvals=starts, **QUIET) for n in (1, 2)
        )
    assert list(np.sign(one["posterior"]["b"].mean("draw"))) == [-1, 1]
    assert one["posterior"].to_dataset().equals(two["posterior"].to_dataset())


def test_an_indicator_that_mixes_slowly_calls_for_more_draws():
    rng = np.random.default_rng(0)
    effect = rng.standard_normal((4, 1000, 1)) * np.tile([0, 1], (4, 5)).repeat(100, 1)[..., None]
    draws = xr.Dataset(
        {"beta": (("chain", "draw", "effect"), effect)},
        {"chain": range(4), "draw": range(1000), "effect": ["a, x"]},
    )
    idata = xr.DataTree.from_dict({"posterior": draws, "effects": xr.Dataset()})
    assert "for 'the inclusion of beta[a, x]'" in unconverged(idata)[-1]


def lazy(step):
    """The same step, which makes only one sweep in twelve."""

    def slower(self, point):
        wanted = self.sweeps
        self.sweeps, self.tune = self.rng.binomial(wanted, 1 / 12), False
        try:
            return step(self, point)
        finally:
            self.sweeps = wanted

    return slower


@pytest.mark.filterwarnings("ignore:This posterior has not converged")
def test_other_data_and_priors_compile_nothing():
    def run(seed, n, sd):
        priors = {"a": pm.Normal.dist(1.5 * sd, sd), "omega": pm.HalfNormal.dist(sd)}
        nl.sample(linear_model(*linear(seed, n=n), priors=priors), draws=10, chains=1, **QUIET)
        compiled = [x for x in vars(kernels).values() if hasattr(x, "signatures")]
        return compile_graph.cache_info().misses, [len(each.signatures) for each in compiled]

    assert run(0, 10, 2.1) == run(1, 17, 3.3)


@pytest.mark.slow
def test_a_script_with_no_guard_samples_in_spawned_processes(tmp_path):
    (script := tmp_path / "script.py").write_text(
        "import pmnlme as nl\n"
        "print('started')\n"
        "table = nl.load_data('orange')\n"
        "data = nl.Data(table, subject='Tree', time='age', response='circumference')\n"
        "@nl.template(a=nl.Param(20), b=nl.Param(0.1))\n"
        "def curve(time, a, b):\n"
        "    return a + b * time\n"
        "options = dict(draws=30, chains=2, random_seed=1, progressbar=False)\n"
        "model = nl.Model(curve, data)\n"
        "one, two = (nl.sample(model, cores=n, mp_ctx='spawn', **options) for n in (1, 2))\n"
        "print(one['posterior'].to_dataset().equals(two['posterior'].to_dataset()))\n"
    )
    command = [
        sys.executable,
        "-c",
        f"import runpy; runpy.run_path({str(script)!r}, run_name='__main__')",
    ]
    done = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=300
    )
    assert done.stdout.split() == ["started", "True"], done.stderr
