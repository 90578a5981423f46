"""The PyMC step method for the candidates of any generated model, edited or not."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pymc as pm
from pytensor.graph import ancestors, graph_replace

from pmnlme.bayes.sampler.sites import normal_priors
from pmnlme.bayes.sampler.support import SupportProposal
from pmnlme.bayes.sampler.sweep_step import Point
from pmnlme.bayes.specification import Specification
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.pymc_internals import STEP_METHODS, BlockedStep, Competence

_SCAN_AT = range(80, 480, 20)  # the tuning steps that look for pairs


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
        assigned = [each.name for each in variables]
        self._updates = [_Update(spec, j, model, assigned) for spec, j in searches]
        self.setup_chain(np.random.default_rng(rng), 1, 0)

        # The move is made on the variables themselves, and the transforms follow.
        free, options = model.free_RVs, {"on_unused_input": "ignore", **(compile_kwargs or {})}
        self._shown = list(dict.fromkeys([*(x.name for x in free), *self._updates[0].reads]))
        shown = model.replace_rvs_by_values([model[name] for name in self._shown])
        self._evaluate = model.compile_fn(
            [model.logp(jacobian=False), *shown], inputs=model.value_vars, **options
        )
        inputs = {each: each.type(each.name) for each in free}
        moved = [each for each in free if model.rvs_to_transforms[each] is not None]
        self._transformed = [model.rvs_to_values[each].name for each in moved]
        self._plain = [each.name for each in free if each not in moved]
        forward = [model.rvs_to_transforms[x].forward(x, *x.owner.inputs) for x in moved]
        self._forward = model.compile_fn(
            graph_replace(forward, inputs, strict=False), inputs=list(inputs.values()), **options
        )
        self._free = [each.name for each in free]

    @staticmethod
    def competence(var: Any, has_grad: bool) -> Competence:
        """Ideal for the indicators and slab values that `to_pymc` made, and for nothing else."""
        return Competence.IDEAL if hasattr(var.owner.op, "search") else Competence.INCOMPATIBLE

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        """Forget what another chain found while tuning."""
        super().setup_chain(rng, tune, draws)
        self.tune, self._count = tune > 0, 0
        for update in self._updates:
            update.move.forget()

    def step(self, point: Point) -> tuple[Point, list[dict[str, float]]]:
        """One proposal for each parameter under selection."""
        current, accepted = self._evaluate(point), 0
        self._count += 1
        for update in self._updates:
            values = dict(zip(self._shown, current[1:], strict=True))
            with np.errstate(all="ignore"):
                new, correction = update.propose(
                    values, self.rng, self.tune and self._count in _SCAN_AT
                )
                forward = self._forward({name: np.asarray(new[name]) for name in self._free})
                proposal = point | {name: np.asarray(new[name]) for name in self._plain}
                proposal |= zip(self._transformed, forward, strict=True)
                evaluated = self._evaluate(proposal)
                if evaluated[0] - current[0] + correction > -self.rng.standard_exponential():
                    point, current, accepted = proposal, evaluated, accepted + 1
        return point, [{"support_accepted": accepted / len(self._updates)}]


class _Update:
    """The proposal for one parameter, fitted to the model as it now stands."""

    def __init__(self, spec: Specification, j: int, model: Any, assigned: Sequence[str]) -> None:
        population, free = spec.population, {each.name for each in model.free_RVs}
        self._spec, self._names, self._phi = spec, spec.candidate_names(j), spec.name("phi")
        self._levels = [spec.level_variable(term) for term in population.levels]
        self.reads = [*list(spec.variables)[: population.n_typical], *spec.vectors, *self._levels]
        self.reads += [self._phi] * bool(len(population.random))
        self.reads += [spec.candidate_names(each)[2] for each in spec.searched]
        missing = [name for name in self._names[:2] if name not in assigned]
        if missing := missing or [name for name in self.reads if name not in model]:
            raise ValueError(
                f"The spike-and-slab step needs {', '.join(missing)} as to_pymc made it. To fix "
                "which candidates are in, list them as covariates of the pmnlme Model."
            )
        product = model[self._names[2]]
        if model[self._names[0]] not in ancestors([product], blockers=model.free_RVs):
            raise ValueError(
                f"{self._names[2]} has been replaced, so {self._names[0]} and {self._names[1]} "
                "act on nothing. Remove them with pm.do(..., prune_vars=True)."
            )

        def reaches(name: str, sources: Sequence[str]) -> bool:
            above = ancestors([model[name]], blockers=model.free_RVs)
            return name not in free and any(
                each.name in sources for each in above if each.name in free
            )

        # Only coefficients that are still free variables move, and none without the typical value.
        searched, own = spec.searched[j], population.where("typical", "beta", on=[j])
        holders = {at: name for name, at in spec.variables.items() if isinstance(at, int)}
        holders |= dict.fromkeys(population.where("beta").tolist(), spec.name("beta"))
        usable = [holders[at] in free for at in own]
        self._typical = [at for at in own if at < population.n_typical]
        if self._typical and not usable[0]:
            searched, usable = searched._replace(pool=searched.pool.uncentred()), [False] * len(own)
        self._moving, self._searched = own[np.array(usable, dtype=bool)], searched
        self.move = SupportProposal(spec, j, searched, self._moving, normal_priors(spec))
        self._changed = {holders[at] for at in self._moving}
        sources = [*self._changed, *self._names[:2]]
        self._can_hold = self._phi in self.reads and not reaches(self._phi, sources)
        self._follows = [name for name in (self._phi, *self._levels) if name in free]
        others = set(self.reads) - {self._phi, self._names[2], *self._changed}
        if tied := sorted(name for name in others if reaches(name, [*sources, *self._follows])):
            raise ValueError(
                f"The spike-and-slab step cannot move the candidates of {population.names[j]}, as "
                f"{', '.join(tied)} has been made a function of what moves with them."
            )

    def propose(
        self, values: Mapping[str, Array], rng: np.random.Generator, scan: bool
    ) -> tuple[Point, float]:
        """New values, and the log of the ratio that turns the model's ratio into Hastings'."""
        spec, population, move, searched = (
            self._spec,
            self._spec.population,
            self.move,
            self._searched,
        )
        working, random, count = spec.read(values), population.random, len(spec.coef)
        included, slab = values[self._names[0]], values[self._names[1]]
        chosen, chols = searched.sparse(included, slab), spec.factors(working)
        mean = population.mean(population.standardise(working[:count]))
        for j, each in spec.searched.items():
            # The move must see its own effects as it makes them, whatever an edit does with them.
            beta = values[spec.candidate_names(j)[2]]
            if j == move.param:
                beta = included[each.pool.design.term_of] * slab / each.pool.spread
            mean[:, j] += each.pool.design.by_subject(np.flatnonzero(beta)) @ beta[beta != 0]
        shift, omega = (
            spec.shift([values[name] for name in self._levels]),
            np.zeros((mean.shape[1],) * 2),
        )
        omega[np.ix_(random, random)] = chols[0] @ chols[0].T
        stuck = self._phi not in self._follows and move.param in random
        if held := self._can_hold and (stuck or move.holds(rng)):
            z = np.linalg.solve(chols[0], (values[self._phi] - (mean + shift)[:, random]).T).T
            mixed = move.given_values(mean + shift, chols[0], z)
        else:
            mixed = move.given_data(
                spec.approximation.moved(spec.approximation.mean, omega), chols[1:]
            )
        centred = working[:count].copy()
        centred[self._typical] -= searched.at_zero(chosen)
        coef = population.standardise(centred)
        proposal = move.propose(mixed, mean + shift * held, coef[self._moving], chosen, rng, scan)

        coef[self._moving], moved = proposal.coef, working.copy()
        moved[:count] = population.per_unit(coef)
        moved[self._typical] += searched.at_zero(proposal.chosen)
        new = dict(values) | {k: x for k, x in spec.named(moved).items() if k in self._changed}
        fresh = searched.slab**0.5 * rng.standard_normal(len(slab))
        new |= zip(self._names, searched.dense(proposal.chosen, fresh), strict=False)
        # The slab values of those that are out come from their prior, which cancels in the ratio.
        correction = proposal.correction
        for sign, own, inside in ((1, slab, chosen), (-1, new[self._names[1]], proposal.chosen)):
            squares, out = own @ own - inside.values @ inside.values, len(own) - len(inside.values)
            correction -= (
                sign * (squares / searched.slab + out * np.log(2 * np.pi * searched.slab)) / 2
            )
        for at, param in spec.transformed:
            correction += (param.log_slope(moved[at]) - param.log_slope(working[at])).sum()
        if not held:
            self._follow(new, mixed, np.outer(proposal.change, np.arange(len(omega)) == move.param))
        return new, correction

    def _follow(self, new: Point, mixed: Any, change: Array) -> None:
        """Move the groups' and the subjects' values as their conditional means move."""
        population = self._spec.population
        if population.levels:
            response = mixed.components(mixed.response(change[..., None])[..., 0])
            levels = zip(self._levels, population.levels, mixed.factors, response, strict=True)
            moves = [
                (x @ factor[term.random].T) * (name in self._follows)
                for name, term, factor, x in levels
            ]
            new |= {name: new[name] + each for name, each in zip(self._levels, moves, strict=True)}
            change = change + self._spec.shift(moves)
        if self._phi in self._follows:
            change = change - np.matvec(mixed.near.weight, change) @ mixed.near.omega
            new[self._phi] = new[self._phi] + change[:, population.random]


STEP_METHODS.insert(0, SpikeSlabStep)
