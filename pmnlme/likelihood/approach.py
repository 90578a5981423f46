"""Find the highest maximum: SAEM from every start, then restarts on coarse quadrature nodes."""

from dataclasses import replace

import numpy as np

from pmnlme.likelihood.marginal import MarginalLikelihood, Point
from pmnlme.likelihood.maximum import FINE, Maximum, Rival, with_all_modes
from pmnlme.likelihood.newton import climb
from pmnlme.likelihood.restarts import local_restarts, mirror_restart
from pmnlme.model.evaluator import Density
from pmnlme.model.model import Model
from pmnlme.model.scales import measure_scales, with_ridges
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.population_model import PopulationModel, canonical
from pmnlme.population.priors import Priors
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.running import Progress
from pmnlme.saem.exploration import Starts, explore
from pmnlme.saem.loop import Run, Saem, State
from pmnlme.saem.schedule import Schedule

_SETTLED = 0.06  # the drift in log-likelihood at which SAEM has converged
_CLEARLY = 5.0  # the log-likelihood by which swapped rates must win: a likelihood ratio of 150
_NEAR = 10.0  # a lower maximum is worth naming if it is within this
_APART = 12.0  # the squared distance, in standard errors, at which two maxima are not the same


def maximize(
    model: Model,
    population: PopulationModel,
    rng: np.random.Generator,
    progress: Progress,
    tolerance: float = FINE,
    finish: bool = True,
) -> tuple[Maximum, Run]:
    """The maximum from the model's starts, with the SAEM run that led to it."""
    try:
        starts = explore(model, rng)
        rough, run = approach(model, population, model.density(), starts, rng, progress, finish)
        return rough.polish(tolerance) if finish else rough.measure(run.converged), run
    except np.linalg.LinAlgError as error:
        raise ValueError(
            f"The fit lost its precision ({error}). That happens when time or the response is far "
            "from zero beside its spread: subtract an origin near the data."
        ) from error


def approach(
    model: Model,
    population: PopulationModel,
    density: Density,
    starts: Starts,
    rng: np.random.Generator,
    progress: Progress,
    finish: bool = True,
) -> tuple[Maximum, Run]:
    """The highest maximum on coarse nodes; or without `finish`, where SAEM leads.

    Levels leave each subject's own distribution as it would be with their variances added to its
    own. So SAEM and the restarts work on that model, whose subjects are independent. The mixed
    model that their Gaussian factors make then shares the variances out among the levels.
    """
    priors = model.checked_priors
    if not population.levels:
        return _independent(model, population, priors, density, starts, rng, progress, finish)
    flat, own = population.flattened(), priors.flattened(population.shared_names)
    first, run = _independent(model, flat, own, density, starts, rng, progress, finish)
    progress.show("Sharing the variances among the levels")
    best = replace(first, marginal=replace(first.marginal, priors=priors)).refit(
        population, finish=finish
    )
    unknown = np.full(population.size - len(population.owner), np.nan)
    rivals = first.rivals and tuple(
        replace(x, values=np.append(x.values[: len(population.owner)], unknown))
        for x in first.rivals
    )
    return replace(best, rivals=rivals), run


def _independent(
    model: Model,
    population: PopulationModel,
    priors: Priors,
    density: Density,
    starts: Starts,
    rng: np.random.Generator,
    progress: Progress,
    finish: bool,
) -> tuple[Maximum, Run]:
    """Run SAEM from every start and keep the best; to `finish`, also try the restarts."""
    count, typical = len(population.design), starts.points[-1]
    scales = measure_scales(model.params, density, typical)
    if any(param.transform == "identity" for param in model.template.params.values()):
        scales = with_ridges(scales, starts.pooled.curve, typical[: len(model.template.params)])
    shifts = rng.random(population.offset.shape)
    marginal = MarginalLikelihood(population, density, scales, shifts, priors)
    saem, contest = (
        Saem(population, density, model.graphs, scales, typical),
        _Contest(marginal, starts, finish),
    )
    prior = marginal.log_prior.expand if marginal.log_prior.active else None

    # One Newton step gains more than the last of SAEM's patience, the more so with many subjects.
    tolerance = _SETTLED * max(3, count / 30) if finish else _SETTLED

    def run_from(state: State) -> Run:
        return saem.run(state, Schedule(tolerance), rng, progress, prior)

    moves, width = population.subject.directions(scales)
    omega, runs = np.zeros(population.pattern.shape), []
    omega[np.ix_(population.random, population.random)] = moves * (width / 2) ** 2 @ moves.T
    for mean in starts.means(count):
        states = [saem.start(population.pack(population.project(mean), omega))]
        if prior is not None:
            # Far from the data a tight prior can drag a variance to zero, so a second run
            # goes without the priors at first.
            states.append(saem.run(states[0], Schedule(tolerance, most=60), rng, progress).state)
        for state in states:
            runs.append(run_from(state))
            contest.enter(runs[-1].iterates[-1], runs[-1].approximation)
    first = contest.highest
    if not np.isfinite(first.point.objective):
        raise ValueError(
            "The likelihood is zero or undefined wherever the fit went. Check the starts, and "
            "that each parameter's transform keeps the curve defined."
        )
    run = runs[contest.maxima.index(first)]
    if not finish:
        return first, run
    progress.show("Finishing on quadrature nodes")
    contest.restart()
    if _apart(first, best := contest.winner()):
        # The run that is reported is one that ends at the estimates.
        run = run_from(saem.start(best.theta, *best.integrals.heaviest))
    return best, run


def _height(maximum: Maximum) -> float:
    return maximum.point.objective + min(maximum.remaining, 0.5)


class _Contest:
    """Local maxima of one likelihood, on coarse nodes."""

    def __init__(self, marginal: MarginalLikelihood, starts: Starts, climbs: bool) -> None:
        self._most = 25 if climbs else 0
        self._marginal, self._starts, self._mirror = (
            marginal,
            starts,
            starts.mirror(marginal.scales),
        )
        self._rungs = np.zeros(len(marginal.shifts), dtype=int)
        self.maxima: list[Maximum] = []

    @property
    def highest(self) -> Maximum:
        return max(self.maxima, key=_height)

    def enter(self, theta: Array, near: GaussianApproximation, bar: float = -np.inf) -> Maximum:
        """Climb from `theta`, unless that has no prospect of reaching `bar`."""
        steps = self.highest.point.steps if self.maxima else self._marginal.scales.steps()
        self.maxima.append(self._climb(self._marginal.at(theta, near, self._rungs, steps), bar))
        return self.maxima[-1]

    def restart(self) -> None:
        """Try the restarts of the highest maximum, for as long as that finds a higher one."""
        best, n_curve = self._add_modes(self.highest), len(self._starts.model.template.params)
        for _ in range(6):
            # Until its subjects have their other modes too, a restart looks worse than it is.
            slack, mirrored = best.point.integrals.lesser_modes, None
            bar = _height(best) - _NEAR - slack
            found = [
                self.enter(*each, bar)
                for each in local_restarts(self._marginal, best.point, n_curve)
            ]
            if self._mirror and (image := mirror_restart(self._marginal, best.point, self._mirror)):
                mirrored = self.enter(*image, -np.inf if self._swapped(best) else bar)
            for each in [*found, mirrored]:
                lead = _height(each) - _height(best) if each else -np.inf
                if each and (lead > -_CLEARLY - 2 * slack if slack > 0.1 else lead > _CLEARLY):
                    self._add_modes(each)
            near_tie = self.highest is mirrored and _height(mirrored) < _height(best) + _CLEARLY
            if near_tie or _height(self.highest) < _height(best) + 0.5:
                break
            best = self.highest

    def winner(self) -> Maximum:
        """The highest maximum, unless it has swapped rates and is not clearly better for it."""
        distinct: list[Maximum] = []
        for each in sorted(self.maxima, key=_height, reverse=True):
            if np.isfinite(each.point.objective) and all(_apart(each, x) for x in distinct):
                distinct.append(each)
        best = highest = distinct[0]
        ordered = next((each for each in distinct if not self._swapped(each)), highest)
        if ordered is not highest and (
            self._starts.keep_order
            or self._at_its_best(ordered, highest) > _height(highest) - _CLEARLY
        ):
            best = ordered
        rivals = [
            Rival(
                _height(best) - _height(each),
                each.values,
                self._swapped(each) != self._swapped(best),
            )
            for each in distinct
            if each is not best
            and (each is ordered or (each.remaining < 1 and _height(each) > _height(best) - _NEAR))
        ]
        return replace(best, rivals=tuple(rivals))

    def _at_its_best(self, ordered: Maximum, swapped: Maximum) -> float:
        """The height of the starts' order, given any random effect that only the swap gives it.

        If one rate varies between subjects and the other may not, swapping them also changes which
        process varies. That is a case for another random effect, not for another order.
        """
        population, params = ordered.population, list(ordered.population.params.values())
        assert self._mirror is not None
        change = (
            np.abs(self._mirror(ordered.typical) - ordered.typical) / self._marginal.scales.width
        )
        lacking = [
            [j]
            for j in np.flatnonzero(change > 0.1).tolist()
            if params[j].estimate and j not in population.random
        ]
        if (
            not lacking
            or not len(population.random)
            or _height(ordered) > _height(swapped) - _CLEARLY
        ):
            return _height(ordered)
        wider = ordered.refit(population.with_blocks(canonical([*population.blocks, *lacking])))
        return _height(ordered) + max(0, wider.loglik - ordered.loglik)

    def _swapped(self, maximum: Maximum) -> bool:
        """Whether the mirror takes this maximum the other way than it takes the preferred start."""
        if self._mirror is None:
            return False
        points = np.array([maximum.typical, self._starts.preferred])
        own, preferred = np.nan_to_num(self._mirror(points) - points) / self._marginal.scales.width
        return bool(own @ preferred < 0)

    def _climb(self, point: Point, bar: float = -np.inf) -> Maximum:
        top = climb(self._marginal, point, self._rungs, 0.5, noise=0.3, most=self._most, bar=bar)
        found = top.point.integrals, np.nan, top.remaining, top.steps
        return Maximum(self._marginal, top.point, top.theta, self._rungs, *found)

    def _add_modes(self, maximum: Maximum) -> Maximum:
        """Replace a maximum with the one that counts every mode of its subjects."""
        at = self.maxima.index(maximum)
        for _ in range(3):
            before = self.maxima[at]
            point = with_all_modes(self._marginal, before.point, self._rungs, self._mirror)
            if point is not before.point:
                self.maxima[at] = self._climb(point)
            if _height(self.maxima[at]) < _height(before) + 1:
                break
        return self.maxima[at]


def _apart(one: Maximum, other: Maximum) -> bool:
    """Whether two maxima differ by more than a coarse climb leaves undone."""
    population = other.population
    (coef, chol), own = population.unpack(one.point.theta), other.point.integrals.chol
    # The sign of a column of the Cholesky factor means nothing.
    chol *= np.sign(np.diag(chol[population.random] * own[population.random]))
    move = np.append(coef, chol[population.entries]) - other.point.theta
    return bool(abs(move @ other.point.hessian @ move) > _APART)
