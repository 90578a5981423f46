"""MCMC-SAEM (Kuhn and Lavielle 2004), for a batch of runs that share the data."""

from dataclasses import dataclass

import numpy as np

from pmnlme.model.evaluator import Density
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.scales import Scales
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress
from pmnlme.saem.maximization import LinearUpdate, NewtonUpdate, Prior
from pmnlme.saem.schedule import Schedule
from pmnlme.saem.simulation import Chains


@dataclass(frozen=True)
class State:
    """Where each run stands. The first axis is the run; effects are the random ones."""

    coef: Array
    omega: Array  # (run, effect, effect)
    first: Array  # conditional means: (run, subject, effect)
    variance: Array  # conditional covariances: (run, subject, effect, effect)


@dataclass(frozen=True)
class Trace:
    """The iterates, with axes (iteration, run, ...)."""

    coef: Array
    omega: Array
    burn_in: int
    stationary: bool


def run_saem(
    density: Density,
    population: PopulationModel,
    scales: Scales,
    start: State,
    n_curve: int,
    rng: np.random.Generator,
    progress: Progress,
    prior: Prior | None = None,
    schedule: Schedule = Schedule(),  # noqa: B008 (frozen)
) -> tuple[State, Trace]:
    """Simulate, approximate and maximise until the iterates settle."""
    random, subjects = population.random, len(population.design)
    linear, newton = LinearUpdate(population, scales), NewtonUpdate(population, scales, n_curve)
    coef, omega = start.coef.copy(), start.omega
    phi = population.mean(coef)
    phi[..., random] = start.first
    chains = Chains(density, random, phi, start.variance, scales.directions(random)[0], rng)

    def current_mean() -> Array:
        mean = population.mean(coef)[..., random]
        return mean if prior is None else mean + prior.effects

    mean, burn_in, stationary, settled = current_mean(), None, False, True
    coefs, omegas, watched = [], [], []
    for iteration in range(schedule.most_burn_in + schedule.smoothing):
        gain = schedule.gain(iteration, burn_in)
        precision = np.linalg.inv(omega)
        if len(random):
            chains.sweep(mean, omega, precision, gain)
            if prior is not None:
                settled = prior.update(chains.first - mean, precision)
                mean = current_mean()
            coef[:, linear.which] += linear.coefficient_step(chains.first - mean, precision)
            mean = current_mean()
            omega = linear.omega(chains, mean, prior, schedule.cooling * omega * (burn_in is None))
        if len(newton.which) and iteration % schedule.newton_every == schedule.newton_every - 1:
            fall = -schedule.newton_every * np.log(schedule.cooling) / 2
            coef[:, newton.which] += newton.step(chains, gain, fall)
        coefs.append(coef.copy())
        omegas.append(omega)

        if burn_in is None:
            sd = np.sqrt(np.einsum("rjj->rj", omega))
            watched.append(np.hstack([coef, sd]))
            error = np.empty_like(watched[-1])
            # A variance on its way to zero crawls; the finish on fixed nodes completes that.
            error[:, coef.shape[1] :] = 2 * sd / np.sqrt(subjects) + 0.03 * sd
            error[:, linear.which] = error[:, coef.shape[1] + linear.owner]
            error[:, newton.which] = 3 * newton.error
            stationary = settled and schedule.stationary(watched, error)
            if stationary or iteration + 1 == schedule.most_burn_in:
                burn_in = iteration + 1
        elif iteration + 1 == burn_in + schedule.smoothing:
            break
        progress.show(f"SAEM iteration {iteration + 1}")

    first = chains.first
    variance = chains.second - first[..., None] * first[..., None, :]
    trace = Trace(np.array(coefs), np.array(omegas), burn_in or 0, stationary)
    return State(coef, omega, first, variance), trace
