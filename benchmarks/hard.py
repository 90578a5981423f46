"""Fits whose likelihood has jumps, ridges or several maxima, with default settings.

Each simulated data set is fitted with four seeds from ordinary starts, and once from the truth.
"""

import time
from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import pytensor.tensor as pt
from scipy.special import expit, logsumexp

import pmnlme as nl
from benchmarks import runner
from benchmarks.designs import ORAL_TIMES, as_data, line, long_table, oral_model
from model_templates import logistic, one_compartment_oral

SEEDS = 4


@nl.template(a=nl.Param(1.0), c=nl.Param(1.0), k=nl.Param(10.0))
def jump(time, a, c, k):
    return a + c * (time > k)


@nl.template(a=nl.Param(1.0), c=nl.Param(1.0), k=nl.Param(10.0))
def hinge(time, a, c, k):
    return a + c * pt.maximum(time - k, 0)


@nl.template(
    level=nl.Param(8.0), size=nl.Param(2, "log"), peak=nl.Param(5.0), period=nl.Param(20, "log")
)
def rhythm(time, level, size, peak, period):
    return level + size * pt.cos(2 * np.pi * (time - peak) / period)


@nl.template(ka=nl.Param(1, "log"), V=nl.Param(50, "log"), CL=nl.Param(5, "log"))
def bateman(time, dose, ka, V, CL):
    return dose * ka / (V * ka - CL) * (pt.exp(-CL / V * time) - pt.exp(-ka * time))


def started(template, **starts):
    """The template with these starts, and everything else as it was."""
    params = template.params
    return template.replace(
        **{
            name: nl.Param(float(start), params[name].transform, random=params[name].random)
            for name, start in starts.items()
        }
    )


def oral_curve(times, ka, V, CL):
    return 320 * ka / (V * ka - CL) * (np.exp(-CL / V * times) - np.exp(-ka * times))


# Each design gives a model with ordinary starts, and the true typical values.


def change_point(seed):
    """A jump or a bend, whose time varies between subjects in three data sets of four."""
    rng, times = np.random.default_rng([1, seed]), np.arange(20.0)
    bend, varies = seed % 4 == 2, seed % 4 != 3
    a, c, k = (
        rng.standard_normal((40, 3)) * [1, 0.5, 3 * varies] + [2, 5, 10 + 0.5 * (not varies)]
    ).T[..., None]
    y = a + c * (np.maximum(times - k, 0) if bend else times > k) + rng.normal(0, 0.5, (40, 20))
    curve = (hinge if bend else jump).replace(k=nl.Param(rng.choice([7.0, 10, 14]), random=varies))
    return nl.Model(curve, as_data(long_table(times, y))), {"a": 2, "c": 5, "k": 10.4}


def lag(seed):
    """A lag that is common or varies, started on a sampling time or beside one."""
    rng, times = np.random.default_rng([2, seed]), np.array([0.5, 1, 1.5, 2, 3, 4, 6, 9, 12, 24])
    varies, proportional = seed % 2 == 0, seed % 4 < 2
    truth = {"ka": 1.2, "V": 32, "CL": 2.8, "lag": 0.25 if proportional else 0.8}
    eta = rng.standard_normal((30, 4)) * [0.4, 0.2, 0.3, (0.15 if proportional else 0.4) * varies]
    *rates, delay = (np.exp(eta) * list(truth.values())).T[..., None]
    f = oral_curve(np.maximum(times - delay, 0), *rates)
    y = f + (0.1 * f + 0.1 * (not proportional)) * rng.standard_normal(f.shape)
    start = nl.Param(rng.choice([0.1, 0.5, 1.5]), "log", random=varies)
    model = nl.Model(
        one_compartment_oral.replace(lag=start),
        as_data(long_table(times, y).assign(dose=320), dose="dose"),
        residual="proportional" if proportional else "combined",
    )
    return model, truth


def period(seed):
    """A daily rhythm over three to six days, with the period started at 20 or 30."""
    rng = np.random.default_rng([3, seed])
    times, varies = np.arange(0, rng.choice([72, 96, 144]), 3.0), seed % 4 < 2
    level, size, peak, length = rng.standard_normal((4, 25, 1))
    angle = 2 * np.pi * (times - 6 - 1.5 * peak) / (24 * np.exp(0.02 * varies * length))
    y = 10 + level + 3 * np.exp(0.2 * size) * np.cos(angle) + rng.normal(0, 0.8, angle.shape)
    curve = rhythm.replace(period=nl.Param([20, 30][seed % 2], "log", random=varies))
    truth = {"level": 10, "size": 3, "peak": 6, "period": 24}
    return nl.Model(curve, as_data(long_table(times, y))), truth


def oral_study(rng, truth, omega, error, times=ORAL_TIMES, n=40):
    values = np.exp(rng.standard_normal((n, 3)) * omega) * list(truth.values())
    f = oral_curve(np.array(times), *values.T[..., None])
    return long_table(times, f * (1 + error * rng.standard_normal(f.shape))).assign(dose=320)


def absorption_order(seed):
    """Absorption slower or faster than elimination, by the catalogue's curve or a written one."""
    rng = np.random.default_rng([4, seed])
    truth = {"ka": [0.05, 0.15, 2.0][seed % 3], "V": 30, "CL": 15}
    times = (0.5, 1, 2, 4, 6, 8, 12, 24, 36, 48) if seed % 3 < 2 else ORAL_TIMES[:-1]
    model = oral_model(oral_study(rng, truth, (0.4, 0.2, 0.3), 0.1, times))
    return (model.replace(template=bateman) if seed % 2 else model), truth


def two_modes(seed):
    """Close rates and a small error, so that each subject's curve has two solutions."""
    truth = {"ka": 0.4, "V": 30, "CL": 7}
    model = oral_model(oral_study(np.random.default_rng([5, seed]), truth, (0.5, 0.3, 0.3), 0.02))
    return (model.replace(template=bateman) if seed % 2 else model), truth


def outlying_pair(seed):
    """Logistic growth, with one subject ten times as large and another very early."""
    rng, times = np.random.default_rng([6, seed]), np.arange(2.0, 39, 4)
    values = np.exp(rng.standard_normal((40, 3)) * [0.2, 0.15, 0.2]) * [100, 20, 4]
    large, early = rng.choice(40, 2, replace=False)
    values[large, 0] *= 10
    values[early, 1] = 2.7
    size, midpoint, scale = values.T[..., None]
    y = size * expit((times - midpoint) / scale) + rng.normal(0, 3, (40, 10))
    truth = {"asymptote": 100, "midpoint": 20, "scale": 4}
    return nl.Model(logistic, as_data(long_table(times, y))), truth


def time_origin(seed):
    """Straight lines in calendar years, or in seconds since 1970 over days or years."""
    rng, steps = np.random.default_rng([7, seed]), np.arange(8.0)
    origin, unit = [(2010, 1), (1.7e9, 86400), (1.7e9, 3.15e7)][seed % 3]
    varies = seed % 4 != 3
    a, b = (rng.standard_normal((40, 2)) * [2, 0.5 * varies] + [10, 1]).T[..., None]
    table = long_table(origin + unit * steps, a + b * steps + rng.normal(0, 0.3, (40, 8)))
    curve = line.replace(b=nl.Param(1.0, random=varies))
    truth = {"a": 10 - origin / unit, "b": 1 / unit}
    return nl.Model(curve, as_data(table), covariance="full"), truth


KINDS: dict[str, Callable] = {
    "change points": change_point,
    "lags": lag,
    "periods": period,
    "orders of absorption": absorption_order,
    "two modes": two_modes,
    "outlying pairs": outlying_pair,
    "time origins": time_origin,
}


def brute_force_oral(fit, points=161):
    """The log-likelihood of an oral fit with proportional error, by sums over dense grids.

    The grid in the two rates covers seven standard deviations, and is fine where the coarse grid
    finds any mass. The volume only scales the curve, so its grid sits around the best scale.
    """
    value, total = nl.summary(fit)["estimate"], 0.0
    mean = np.log(value[["ka", "V", "CL"]].to_numpy())
    sd = value[["omega[ka]", "omega[V]", "omega[CL]"]].to_numpy()
    sigma, reach = value["sigma_prop"], 7 * np.array([sd[0], np.hypot(*sd[1:])])

    def log_mass(times, y, log_ka, log_k):
        ka, k = np.exp(log_ka)[:, None], np.exp(log_k)[:, None] * (1 + 1e-9)
        shape = oral_curve(times, ka, 1.0, k)
        ratio = y / shape
        first, second = ratio.sum(axis=1)[:, None], (ratio**2).sum(axis=1)[:, None]
        step = 0.7 * sigma / np.sqrt(len(y))
        log_V = np.log(first / second) + step * np.arange(-10, 11)
        squares = second * np.exp(2 * log_V) - 2 * first * np.exp(log_V) + len(y)
        phi = np.broadcast_arrays(log_ka[:, None], log_V, log_k[:, None] + log_V)
        joint = len(y) * log_V - squares / (2 * sigma**2)
        joint -= sum(
            ((x - m) / s) ** 2 / 2 + np.log(s) for x, m, s in zip(phi, mean, sd, strict=True)
        )
        constant = np.log(step) - len(y) * np.log(sigma) - (len(y) + 3) * np.log(2 * np.pi) / 2
        return logsumexp(joint, axis=1) - np.log(shape).sum(axis=1) + constant

    cell, split = 2 * reach / (points - 1), 12
    coarse = np.indices((points, points)).reshape(2, -1).T * cell - reach
    coarse += [mean[0], mean[2] - mean[1]]
    within = (np.indices((split, split)).reshape(2, -1).T + 0.5) / split - 0.5
    for _, rows in fit.model.data.table.groupby("id"):
        at = partial(log_mass, rows["time"].to_numpy(), rows["y"].to_numpy())
        rough = at(*coarse.T)
        fine = (coarse[rough > np.nanmax(rough) - 200, None] + within * cell).reshape(-1, 2)
        total += logsumexp(at(*fine.T)) + np.log(cell.prod() / split**2)
    return total


def one(kind, seed):
    model, truth = KINDS[kind](seed)
    began = time.perf_counter()
    fits = [nl.fit(model, random_seed=at, progressbar=False) for at in range(SEEDS)]
    seconds = (time.perf_counter() - began) / SEEDS
    from_truth = model.replace(template=started(model.template, **truth))
    best = max(
        each.loglik for each in [*fits, nl.fit(from_truth, random_seed=0, progressbar=False)]
    )
    return {
        "short": [best - each.loglik for each in fits],
        "converged": [each.converged for each in fits],
        "rival": [bool(each.convergence.rivals) for each in fits],
        "seconds": seconds,
    }


def integration_error(seed):
    fit = nl.fit(two_modes(seed)[0], random_seed=seed, progressbar=False)
    return {"error": fit.loglik - brute_force_oral(fit), "loglik_se": fit.loglik_se}


def main():
    given = runner.options(__doc__, 20, "maxima", "integration")
    if "maxima" in given.parts:
        jobs = [{"kind": kind, "seed": seed} for kind in KINDS for seed in given.seeds]
        fits = runner.run("hard", one, jobs, given.workers).explode(["short", "converged", "rival"])
        fits["reached"] = fits["short"] < 0.5
        fits["silent"] = ~fits["reached"] & fits["converged"] & ~fits["rival"].astype(bool)
        table = pd.concat([fits, fits.assign(kind="all")]).groupby("kind", sort=False)
        runner.show(
            "Hard fits",
            table.agg(
                fits=("short", "size"),
                within_half=("reached", "sum"),
                converged=("converged", "sum"),
                silent_misses=("silent", "sum"),
                worst=("short", "max"),
                seconds=("seconds", "median"),
            ),
        )
    if "integration" in given.parts:
        jobs = [{"seed": seed} for seed in given.seeds]
        errors = runner.run("hard_integration", integration_error, jobs, given.workers)
        runner.show(
            "loglik less brute force", errors[["error", "loglik_se"]].describe().T.reset_index()
        )


if __name__ == "__main__":
    main()
