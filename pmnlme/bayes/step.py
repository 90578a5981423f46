"""The PyMC step method for the inclusion indicators and the effects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pmnlme.bayes.collapsed import Collapsed, SpikeSlabRegression, Weights
from pmnlme.bayes.levels import LevelSites, shared_part
from pmnlme.bayes.subjects import Conditioned, ConditionedTransform
from pmnlme.curves.params import Param
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.population.grouping import Nesting
from pmnlme.population.mixed_model import MixedModel
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.pymc_internals import STEP_METHODS, BlockedStep, Competence

# Moves between supports for each evaluation of the model; entangled candidates need many.
_MOVES, _MOVES_WITH_LEVELS, _MOVES_WITH_PAIRS = 4, 16, 30
_SCAN_AT = range(80, 480, 20)  # the tuning steps that look for pairs
_CHEAP = 5e6  # operations of a mixed model that is solved anew at every step
_HELD_SHARE = 0.25  # of the proposals that hold the subjects' values fixed


@dataclass(frozen=True)
class Coefficient:
    """Where an always-in coefficient lives: entry `index` of a variable, or a typical value."""

    variable: str
    index: tuple[int, ...] = ()
    natural: Param | None = None  # if the variable is on this parameter's natural scale


@dataclass(frozen=True, eq=False)
class SearchedParam:
    """What the step must know about one parameter's candidates. It rides on their variables."""

    param: int
    names: Mapping[str, str]  # included, slab, candidates, expected, chol and phi
    regression: SpikeSlabRegression
    coefficients: Sequence[Coefficient]
    approximation: GaussianApproximation
    random: Array
    conditioned: Conditioned
    nesting: Nesting | None
    levels: Mapping[tuple[str, str], LevelSites]  # by the names of their variables and factor
    level_chols: Mapping[str, Array]  # those of the fit, by level


class SpikeSlabStep(BlockedStep):
    """Update which candidates are in, with their effects integrated out.

    Births, deaths and swaps run in the Gaussian approximation, the effects are drawn given
    the new support, and the subjects' values follow their means. The result is then accepted or
    rejected on the PyMC model's own log-density, so it stays exact however that model is edited.
    Some proposals use the subjects' current values in place of their data, which is right whatever
    has been added downstream of them. `pm.sample` assigns this step by itself.
    """

    name = "spike_slab"
    stats_dtypes_shapes: ClassVar[dict[str, Any]] = {"support_accepted": (np.float64, [])}

    def __init__(
        self,
        vars: Sequence[Any],
        *,
        model: Any = None,
        rng: Any = None,
        compile_kwargs: Mapping[str, Any] | None = None,
        **_: Any,
    ) -> None:
        model = pm.modelcontext(model)
        variables = [model.values_to_rvs.get(each, each) for each in vars]
        self.vars = [model.rvs_to_values[each] for each in variables]
        searches = dict.fromkeys(each.owner.op.search for each in variables)
        self._updates = [
            _Update(search, model, [each.name for each in variables]) for search in searches
        ]
        self.setup_chain(np.random.default_rng(rng), 1, 0)
        names = self._updates[0].search.names
        levels = [name for pair in self._updates[0].search.levels for name in pair]
        self._shown = [x for x in (names["expected"], names["chol"], *levels) if x in model]
        shown = [model[name] for name in self._shown]
        outputs = [model.logp(), *model.replace_rvs_by_values(shown)]
        self._evaluate = model.compile_fn(
            outputs, inputs=model.value_vars, on_unused_input="ignore", **(compile_kwargs or {})
        )

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        """Ideal for the variables that carry a `SearchedParam`, and for nothing else."""
        return Competence.IDEAL if hasattr(var.owner.op, "search") else Competence.INCOMPATIBLE

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Forget what another chain found while tuning."""
        super().setup_chain(rng, tune, draws)
        self.tune, self._count = tune > 0, 0
        for update in self._updates:
            update.reset()

    def step(self, point: dict[str, Array]) -> tuple[dict[str, Array], list[dict[str, float]]]:
        """One proposal for each parameter under selection."""
        current, accepted = self._evaluate(point), 0
        self._count += 1
        for update in self._updates:
            values = dict(zip(self._shown, current[1:], strict=True))
            with np.errstate(all="ignore"):
                proposal, correction = update.propose(
                    point, values, self.rng, self.tune and self._count in _SCAN_AT
                )
                evaluated = self._evaluate(proposal)
                if evaluated[0] - current[0] + correction > -self.rng.standard_exponential():
                    point, current, accepted = proposal, evaluated, accepted + 1
        return point, [{"support_accepted": accepted / len(self._updates)}]


class _Update:
    """The proposal for one parameter, fitted to the model as it now stands."""

    def __init__(self, search: SearchedParam, model: Any, assigned: Sequence[str]) -> None:
        self.search, names = search, search.names
        free = {each.name: each for each in model.free_RVs}
        missing = [names[key] for key in ("included", "slab") if names[key] not in assigned]
        wanted = [
            names["candidates"],
            names["expected"],
            *(x for pair in search.levels for x in pair),
        ]
        missing += [name for name in wanted if name not in model]
        if missing:
            raise ValueError(
                f"The spike-and-slab step needs {', '.join(missing)} as to_pymc made it. To fix "
                "which candidates are in, list them as covariates of the pmnlme Model."
            )
        given, data = search.regression, model[names["candidates"]]
        matrix = data.get_value(borrow=True) if hasattr(data, "get_value") else data.eval()
        # A coefficient that an edit has fixed or removed stays out of the move.
        kept = np.array([each.variable in free for each in search.coefficients], dtype=bool)
        self._regressors = replace(
            given,
            pool=replace(given.pool, matrix=matrix.astype(given.pool.matrix.dtype)),
            always=given.always[kept],
            prior_mean=given.prior_mean[kept],
            prior_sd=given.prior_sd[kept],
        )
        self._coefficients = [
            (model.rvs_to_values[free[each.variable]].name, each.index, _mapping(model, each))
            for each in search.coefficients
            if each.variable in free
        ]
        # The value variables of the random effects that are still sampled as `to_pymc` made them.
        self._latent = {
            name: model.rvs_to_values[free[name]].name
            for name in (names["phi"], *(variable for variable, _ in search.levels))
            if name in free
            and isinstance(model.rvs_to_transforms[free[name]], ConditionedTransform)
        }

    def reset(self) -> None:
        """Start a chain, with no pairs and with the variances of the fit."""
        self.pairs, self._omegas = np.zeros((0, 2), dtype=int), list[list[Array]]()
        if self.search.levels:
            self._integrate_groups(
                self.search.approximation.omega, list(self.search.level_chols.values())
            )

    def _integrate_groups(self, omega: Array, chols: Sequence[Array]) -> None:
        """Solve the mixed model under these covariances."""
        search, near = self.search, self.search.approximation
        varying = np.flatnonzero(np.hstack([omega, *chols]).any(axis=1))
        self._mixed = MixedModel(
            near.concave(varying).moved(near.mean, omega), search.nesting, chols
        )
        self._weights = Weights.of(self._regressors.pool, self._mixed, search.param)

    @cached_property
    def _cheap(self) -> bool:
        """Whether the mixed model is small. A large one's variances vary little."""
        count = sum(x.precision.size for x in self.search.levels.values())
        return count**2 * (count + len(self._regressors.pool.matrix)) < _CHEAP

    def _follow_variances(self, omega: Array, values: Mapping[str, Array]) -> None:
        """Take the present covariances if that is cheap, else the mean of those that tuning saw."""
        drawn = {x.term.name: (x.term, values[chol]) for (_, chol), x in self.search.levels.items()}
        terms, chols = zip(*map(drawn.__getitem__, self.search.level_chols), strict=True)
        earlier = [] if self._cheap else self._omegas
        self._omegas = [*earlier, [omega, *(chol @ chol.T for chol in chols)]]
        omega, *means = (np.mean(each, axis=0) for each in zip(*self._omegas, strict=True))
        factors = [
            np.eye(len(omega))[:, x.random] @ np.linalg.cholesky(mean)
            for x, mean in zip(terms, means, strict=True)
        ]
        self._integrate_groups(omega, factors)

    def propose(
        self,
        point: dict[str, Array],
        values: Mapping[str, Array],
        rng: np.random.Generator,
        tune: bool,
    ) -> tuple[dict[str, Array], float]:
        """A new point, and the log of the ratio that turns the model's ratio into Hastings'.

        `values` holds the subjects' population means, and the levels' effects and factors.
        """
        search, j, random = self.search, self.search.param, self.search.random
        names, given, fitted = search.names, self._regressors, search.approximation
        chol, omega = values.get(names["chol"], np.zeros((0, 0))), np.zeros(fitted.omega.shape)
        omega[np.ix_(random, random)] = chol @ chol.T
        if search.levels and (tune or self._cheap):
            self._follow_variances(omega, values)
        mean, levels = values[names["expected"]], list(search.levels.values())
        total = mean + shared_part(levels, [values[name] for name, _ in search.levels], mean)
        phi = None
        if (latent := self._latent.get(names["phi"])) is not None:
            phi = np.column_stack(search.conditioned.to_phi(point[latent], total[:, random], chol))
        held = (
            phi is not None and j in random and rng.random() < _HELD_SHARE / (1 + 2 * bool(levels))
        )
        mixed = self._mixed if levels and not held else None
        # The approximation is taken where nothing that this move changes can reach it.
        start = mean if mixed else total
        reference = np.where(np.arange(len(omega)) == j, fitted.mean, start)
        if mixed:
            near, weights = mixed.near, self._weights
            gradient = (mixed.gradient - mixed.times((reference - near.mean)[..., None])[..., 0])[
                :, j
            ]
        else:
            if held and phi is not None:
                known = np.zeros((len(phi), *chol.shape))
                near = GaussianApproximation.from_moments(reference, omega, random, phi, known)
            else:
                near = fitted.moved(reference, omega)
            gradient, weight = near.along(j, least=1e-3)
            weights = Weights.diagonal(given, weight)

        support = np.flatnonzero(point[names["included"]]).tolist()
        stored = [point[name][index] for name, index, _ in self._coefficients]
        mapped = [
            each[2].to_working(value)
            for each, value in zip(self._coefficients, stored, strict=True)
        ]
        always, at = np.array([each[0] for each in mapped]), given.pool.design.columns(support)
        rest = (
            start[:, j]
            - always @ given.always
            - point[names["slab"]][at] @ given.pool.by_subject(at)
        )
        collapsed = Collapsed(
            given, gradient + weights.times(reference[:, j] - rest), weights, self.pairs
        )
        correction, before = collapsed.log_density(support, always, point[names["slab"]])

        moves = _MOVES_WITH_LEVELS if mixed else _MOVES
        for _ in range(_MOVES_WITH_PAIRS if len(self.pairs) else moves):
            support = collapsed.move(support, rng)
        if tune:
            self.pairs = np.unique(np.vstack([self.pairs, collapsed.find_pairs(support)]), axis=0)
        always, slab = collapsed.draw(support, rng)
        density, after = collapsed.log_density(support, always, slab)
        included = np.zeros_like(point[names["included"]])
        included[support] = 1
        proposal = point | {names["included"]: included, names["slab"]: slab}
        for (name, index, mapping), working, old in zip(
            self._coefficients, always, mapped, strict=True
        ):
            proposal[name] = np.array(proposal[name])
            proposal[name][index] = mapping.to_value(working)
            correction += old[1] - mapping.to_working(proposal[name][index])[1]
        moved = mean + np.outer(after - before, np.arange(len(omega)) == j)
        moved = self._follow(proposal, values, mixed, moved)
        if phi is not None and latent is not None:
            change = moved - total
            phi += (change - np.matvec(np.nan_to_num(near.weight), change) @ near.omega)[:, random]
            proposal[latent] = np.column_stack(
                search.conditioned.to_latent(phi, moved[:, random], chol)
            )
        return proposal, correction - density

    def _follow(
        self,
        proposal: dict[str, Array],
        values: Mapping[str, Array],
        mixed: MixedModel | None,
        mean: Array,
    ) -> Array:
        """Move the groups' effects with their conditional means; returns `mean` plus them."""
        search, changes = self.search, {}
        if mixed:
            response = mixed.response((mean - values[search.names["expected"]])[..., None])
            changes = dict(zip(search.level_chols, mixed.by_group(response), strict=True))
        for (name, chol), level in search.levels.items():
            variables, term = values[name], level.term
            if name in self._latent:
                if changes:
                    variables = variables + level.variables(changes[term.name][0][:, term.random])
                latent = level.conditioned(mean[:, term.random]).to_latent(
                    variables, 0 * variables, values[chol]
                )
                proposal[self._latent[name]] = np.column_stack(latent)
            mean = mean + shared_part([level], [variables], mean)
        return mean


@dataclass(frozen=True)
class _Mapping:
    """Between a sampler's value and a working value; `to_working` adds the log Jacobian."""

    to_working: Callable[[Any], Any]
    to_value: Callable[[Any], Any]


def _mapping(model: Any, coefficient: Coefficient) -> _Mapping:
    param, variable = coefficient.natural, model[coefficient.variable]
    if param is None:
        return _Mapping(lambda value: (value, 0.0), lambda working: working)
    transform, x = model.rvs_to_transforms[variable], pt.dscalar()
    working = param.symbolic_working(
        x if transform is None else transform.backward(x, *variable.owner.inputs)
    )
    value = (
        param.symbolic(x)
        if transform is None
        else transform.forward(param.symbolic(x), *variable.owner.inputs)
    )
    outputs = [working, pt.log(pt.abs(pt.grad(working, x)))], value
    return _Mapping(*(pytensor.function([x], each, mode="FAST_COMPILE") for each in outputs))


STEP_METHODS.insert(0, SpikeSlabStep)
