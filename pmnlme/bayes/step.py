"""The PyMC step method for the inclusion indicators and the effects."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pymc as pm
import pytensor
import pytensor.tensor as pt

from pmnlme.bayes.collapsed import Collapsed, SpikeSlabRegression
from pmnlme.bayes.subjects import Conditioned, ConditionedTransform
from pmnlme.curves.params import Param
from pmnlme.population.approximation import GaussianApproximation
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.pymc_internals import STEP_METHODS, BlockedStep, Competence

# Moves between supports for each evaluation of the model; entangled candidates need many.
_MOVES, _MOVES_WITH_PAIRS = 4, 30
_SCAN_AT = range(80, 480, 20)  # the tuning steps that look for pairs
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
        shown = [model[names[key]] for key in ("expected", "chol") if names[key] in model]
        outputs = [model.logp(), *model.replace_rvs_by_values(shown)]
        self._evaluate = model.compile_fn(
            outputs, inputs=model.value_vars, on_unused_input="ignore", **(compile_kwargs or {})
        )

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        """Ideal for the variables that carry a `SearchedParam`, and for nothing else."""
        return Competence.IDEAL if hasattr(var.owner.op, "search") else Competence.INCOMPATIBLE

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Forget the pairs that another chain found while tuning."""
        super().setup_chain(rng, tune, draws)
        self.tune, self._count = tune > 0, 0
        for update in self._updates:
            update.pairs = update.pairs[:0]

    def step(self, point: dict[str, Array]) -> tuple[dict[str, Array], list[dict[str, float]]]:
        """One proposal for each parameter under selection."""
        current, accepted = self._evaluate(point), 0
        self._count += 1
        for update in self._updates:
            chol = current[2] if len(current) > 2 else np.zeros((0, 0))
            with np.errstate(all="ignore"):
                proposal, correction = update.propose(
                    point, current[1], chol, self.rng, self.tune and self._count in _SCAN_AT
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
        missing += [names[key] for key in ("candidates", "expected") if names[key] not in model]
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
        self.pairs, self._latent = np.zeros((0, 2), dtype=int), None
        if (phi := free.get(names["phi"])) is not None and isinstance(
            model.rvs_to_transforms[phi], ConditionedTransform
        ):
            self._latent = model.rvs_to_values[phi].name

    def propose(
        self,
        point: dict[str, Array],
        mean: Array,
        chol: Array,
        rng: np.random.Generator,
        scan: bool,
    ) -> tuple[dict[str, Array], float]:
        """A new point, and the log of the ratio that turns the model's ratio into Hastings'."""
        search, j, random = self.search, self.search.param, self.search.random
        names, given = search.names, self._regressors
        omega = np.zeros(search.approximation.omega.shape)
        omega[np.ix_(random, random)] = chol @ chol.T
        phi = None
        if self._latent is not None:
            phi = np.column_stack(
                search.conditioned.to_phi(point[self._latent], mean[:, random], chol)
            )
        # The approximation is taken where nothing that this move changes can reach it.
        reference = mean.copy()
        reference[:, j] = search.approximation.mean[:, j]
        if phi is not None and j in random and rng.random() < _HELD_SHARE:
            near = GaussianApproximation.from_moments(
                reference, omega, random, phi, np.zeros((len(phi), *chol.shape))
            )
        else:
            near = search.approximation.moved(reference, omega)
        gradient, weight = near.along(j, least=1e-3)

        support = np.flatnonzero(point[names["included"]]).tolist()
        stored = [point[name][index] for name, index, _ in self._coefficients]
        mapped = [
            each[2].to_working(value)
            for each, value in zip(self._coefficients, stored, strict=True)
        ]
        always, at = np.array([each[0] for each in mapped]), given.pool.design.columns(support)
        rest = mean[:, j] - always @ given.always - point[names["slab"]][at] @ given.pool.matrix[at]
        collapsed = Collapsed(
            given, gradient + weight * (reference[:, j] - rest), weight, self.pairs
        )
        correction, before = collapsed.log_density(support, always, point[names["slab"]])

        for _ in range(_MOVES_WITH_PAIRS if len(self.pairs) else _MOVES):
            support = collapsed.move(support, rng)
        if scan:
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
        if phi is not None and self._latent is not None:
            moved = mean.copy()
            moved[:, j] += after - before
            follows = (random == j) - np.nan_to_num(near.weight[:, j]) @ omega[:, random]
            phi += follows * (after - before)[:, None]
            proposal[self._latent] = np.column_stack(
                search.conditioned.to_latent(phi, moved[:, random], chol)
            )
        return proposal, correction - density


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
