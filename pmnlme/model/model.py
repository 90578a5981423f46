"""A template, data and the choices that join them."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import cloudpickle
import numpy as np
import pytensor.tensor as pt

from pmnlme.curves.params import Param
from pmnlme.curves.template import Template
from pmnlme.data.curve_columns import with_columns
from pmnlme.data.design import Design
from pmnlme.data.records import Records
from pmnlme.data.table import Data
from pmnlme.model import arguments
from pmnlme.model.description import curve_lines, describe, equation
from pmnlme.model.evaluator import Density, Evaluator
from pmnlme.model.graph import Graphs, placeholders, trace_outputs
from pmnlme.model.hazards import accurate_rule
from pmnlme.model.levels import Level, read_levels
from pmnlme.model.membership import Membership
from pmnlme.model.outputs import Residual, match_labels, observe, read_residual, refuse_several
from pmnlme.model.starts import Pooled, check_start, find_starts, refuse_rows
from pmnlme.observations.at_risk import cumulative
from pmnlme.observations.event import CUMULATIVE
from pmnlme.observations.outputs import Outputs
from pmnlme.population.population_model import Blocks, Effects, PopulationModel
from pmnlme.population.priors import Priors
from pmnlme.population.random_term import RandomTerm
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.display import Display, Shown
from pmnlme.runtime.messages import listing

type Terms = Iterable[str] | Mapping[str, float | None]


@dataclass(frozen=True, eq=False, repr=False)
class Model(Shown):
    """A nonlinear mixed-effects model.

    ``y_ij = f(t_ij, h(phi_i)) + g(f) e_ij``, with ``phi_i = mu + beta C_i + eta_i`` and
    ``eta_i ~ N(0, Omega)``. Each level adds the effect of the subject's group to ``phi_i``.

    Parameters
    ----------
    template, data
        The curve and the observations.
    covariates
        For each parameter, the terms that are always in: column names or formula terms such as
        ``"log(WT/70)"`` and ``"C(Year)"``. A mapping such as ``{"log(WT/70)": 0.75, "SEX": None}``
        holds the effects that are given a number. The residual's parameters take covariates too.
    candidates
        For each parameter, the terms that are subject to selection.
    residual
        ``"additive"``, ``"proportional"``, ``"combined"``, ``"lognormal"``, a `Gaussian`, an
        `Observation`, `Ordinal` or `Event`. With several outputs, a mapping gives each its own.
    covariance
        ``"diagonal"``, ``"full"``, or a list of blocks of correlated parameters.
    levels
        A `Level` for each kind of group above the subject, such as accessions or sites.
    priors
        PyMC ``.dist()`` priors keyed like the rows of `summary`, such as ``"sigma_add"``,
        ``"omega[V]"`` or ``"beta[V, Wt]"``. ``"omega"`` covers every omega, ``"corr"`` is the eta
        of an LKJ prior, and ``"inclusion"`` and ``"slab"`` are as `prior` and `slab` of `select`.
    """

    template: Template
    data: Data
    _: KW_ONLY
    covariates: Mapping[str, Terms] | None = None
    candidates: Mapping[str, Iterable[str]] | None = None
    residual: Residual = "additive"
    covariance: str | Sequence[Sequence[str]] = "diagonal"
    levels: Sequence[Level] = ()
    priors: Mapping[str, Any] | None = None

    observation: Outputs = field(init=False)
    params: Mapping[str, Param] = field(init=False)  # the curve's, then the residual's
    blocks: Blocks = field(init=False)
    level_terms: tuple[RandomTerm, ...] = field(init=False)
    designs: Mapping[str, Design] = field(init=False)  # the always-in terms, held ones included
    held: Mapping[str, Mapping[str, float]] = field(init=False)
    candidate_designs: Mapping[str, Design] = field(init=False)
    checked_priors: Priors = field(init=False)
    rows: Records = field(init=False)
    graphs: Graphs = field(init=False)
    starts: Array = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.template, Template) or not isinstance(self.data, Data):
            raise ValueError("Model takes a Template, made with @template, and then a Data.")
        if not self.template.params:
            raise ValueError(f"{self.template.name} has no parameter: give an argument a Param.")
        self._read_outputs()
        self._read_arguments()
        rows, residual = self.rows, self.observation
        if not self.template.needs_doses:
            _check_ode_start(rows, residual)
        graphs = Graphs(self.template, residual, rows)
        starts = find_starts(self.template, Pooled(graphs, residual, rows), rows)
        phi = np.repeat(starts[0][:, None, None], self.data.n_subjects, axis=1)
        check_start(graphs, residual, self.data, rows, phi)
        if (rule := accurate_rule(graphs, rows, starts[0])) != residual.integration:
            residual = replace(residual, integration=rule)
            graphs = Graphs(self.template, residual, rows)
        self._set(observation=residual, graphs=graphs, starts=starts)

    def replace(self, **changes: Any) -> Self:
        """A model that differs in the given arguments."""
        return replace(self, **changes)

    def display(self) -> Display:
        """The curve, an equation for each parameter, and the priors."""
        searched = self.candidate_designs
        lines = [repr(self.data), *curve_lines(self.template), *self.observation.equations]
        lines += [
            f"{self.data.names['output']} {x} is {name}"
            for x, name in self.data.output_of.items()
            if x != name
        ]
        lines += [
            equation(
                name,
                param,
                self.designs.get(name),
                self.held.get(name, {}),
                searched.get(name),
                [x.name for x in self.level_terms if list(self.params).index(name) in x.random],
            )
            for name, param in self.params.items()
            if name in self.template.params or name in self.designs
        ]
        return describe(lines, self.population(), self.checked_priors, searched)

    def __reduce__(self) -> tuple[Any, ...]:
        # A curve from a notebook has no importable name, so it travels by value.
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        return _rebuild, (cloudpickle.dumps(given),)

    @property
    def random_effects(self) -> tuple[str, ...]:
        """The names of the parameters that have a random effect."""
        return tuple(name for name, param in self.params.items() if param.random)

    @cached_property
    def membership(self) -> Membership:
        """The groups of the data's subjects."""
        return Membership.of(self.level_terms, (self.data.n_subjects, len(self.params)))

    @property
    def columns_read(self) -> list[str]:
        """`columns_of_terms`, and the columns of the observation models and the levels."""
        groups = (term.grouping.by for term in self.level_terms)
        return [*self.columns_of_terms, *self.observation.columns, *groups]

    @property
    def columns_of_terms(self) -> list[str]:
        """The data columns that the curve and the always-in terms read."""
        terms = [name for design in self.designs.values() for name in design.columns_read]
        return [name for name in [*self.template.columns, *terms] if name in self.data.covariates]

    @property
    def held_values(self) -> dict[str, Any]:
        """The rows of `summary` that are held, with their values."""
        held = {name: param.start for name, param in self.params.items() if not param.estimate}
        held |= {
            f"omega[{name}]": x.omega for name, x in self.params.items() if x.omega is not None
        }
        for name, effects in self.held.items():
            held |= {f"beta[{name}, {term}]": value for term, value in effects.items()}
        return held

    def without_candidates(self) -> Self:
        """The same model with no candidates and none of their columns, light enough to send."""
        priors = {k: v for k, v in (self.priors or {}).items() if k not in ("inclusion", "slab")}
        return self.replace(data=self.data.keep(self.columns_read), candidates=None, priors=priors)

    def rows_for(self, data: Data) -> Records:
        """The rows of `data` with the columns that the curve and the observation models read."""
        return (
            self.rows if data is self.data else self._with_columns(data, self.observation.columns)
        )

    def _with_columns(self, data: Data, observed: Sequence[str] = ()) -> Records:
        names = self.template.columns
        dosed = data.rows.n_doses > 0
        if "doses" in names and self.template.needs_doses and not dosed:
            raise ValueError(
                f"{self.template.name} needs doses. Name the column in Data(..., dose=), or use "
                "Data.from_nonmem."
            )
        if dosed and data.events and {"dose", "doses"}.isdisjoint(names):
            raise ValueError(
                f"The data hold doses, but {self.template.name} has no `dose` or `doses` argument."
            )
        observed = [name for name in observed if name not in names]
        return with_columns(data, [x for x in (*names, *observed) if x != "doses"], observed)

    def density(self) -> Density:
        """The compiled log-likelihood of each subject."""
        return Density(self.graphs.density, self.rows, compiled=True)

    def curve(self, rows: Records) -> Evaluator:
        """The curve at `rows`, which may be dosed in other ways than the data."""
        same = rows.shares_doses(self.rows)
        graphs = self.graphs if same else Graphs(self.template, self.observation, rows)
        return Evaluator(graphs.curve, rows, compiled=False)

    def draw(self, rows: Records, phi: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """The curve and simulated responses (set, row), at `phi` (set, subject, param)."""
        for part, _, own in self.observation.split(rows):
            if blank := [x for x in part.model.columns if np.isnan(own.columns[x]).any()]:
                raise ValueError(f"To simulate responses, every row needs {listing(blank)}.")
        curve = self.curve(rows)(phi.T).T
        return curve, self.observation.random(rows, curve, self.observation.values(rows, phi), rng)

    def cumulative_hazard(self, phi: Array) -> dict[str, Array]:
        """What `Outputs.values` lacks for events: the integral (set, row) at the data's rows."""
        if not self.observation.integration.outputs:
            return {}
        nodes = self.observation.integration.with_nodes(self.rows)
        return {CUMULATIVE: cumulative(nodes, self.curve(nodes)(phi.T)).T}

    def population(
        self,
        added: Sequence[Effects] = (),
        blocks: Blocks | None = None,
        levels: Sequence[RandomTerm] | None = None,
    ) -> PopulationModel:
        """The population model, with more effects or other random effects if given."""
        offset, effects = self.effects(self.designs, self.data.n_subjects)
        ordered = sorted([*effects, *added], key=lambda effect: effect.param)
        return PopulationModel(
            self.params,
            offset,
            ordered,
            self.blocks if blocks is None else blocks,
            self.level_terms if levels is None else levels,
        )

    def effects(self, designs: Mapping[str, Design], count: int) -> tuple[Array, list[Effects]]:
        """The known part of each subject's working values, and the estimated effects."""
        offset, effects = np.zeros((count, len(self.params))), []
        for index, (name, param) in enumerate(self.params.items()):
            if not param.estimate:
                offset[:, index] = param.working(param.start)
            if name in designs:
                design = designs[name]
                known = design.labels.map(lambda x, name=name: self.held[name].get(x, np.nan))
                values = known.to_numpy(float)
                free = np.isnan(values)
                offset[:, index] += design.values[:, ~free] @ values[~free]
                effects.append(Effects(index, list(design.labels[free]), design.values[:, free]))
        return offset, effects

    def _read_outputs(self) -> None:
        """Trace the curve to learn its outputs, and number the data's rows by them."""
        data, template = self.data, self.template
        data = data.with_outputs((), {}) if data.output_of or data.rows.outputs else data
        rows = self._with_columns(data)
        inputs, natural = placeholders(rows), {name: pt.dmatrix(name) for name in template.params}
        curves = trace_outputs(template, inputs, natural, rows)
        if "" in curves:
            refuse_several(data, template)
        else:
            data = data.with_outputs(list(curves), match_labels(data, template, list(curves)))
        models = read_residual(self.residual, list(curves), data.output_of)
        residual = observe(models, data.rows, curves, inputs["time"])
        if clash := {*residual.params, *residual.columns} & set(template.params):
            raise ValueError(f"The curve and the residual both have {listing(clash)}; rename one.")
        if residual.columns or data.rows.outputs:
            rows = self._with_columns(data, residual.columns)
        self._set(data=data, rows=rows, observation=residual)
        self._set(params={**template.params, **residual.params})
        if isinstance(self.residual, Mapping):
            self._set(residual=dict(self.residual))
        refuse_rows(data, *residual.check(rows))

    def _read_arguments(self) -> None:
        data, names = self.data, list(self.params)
        blocks = arguments.read_blocks(self.covariance, self.params, data.n_subjects)
        if not isinstance(self.covariance, str):
            self._set(covariance=tuple(map(tuple, self.covariance)))
        levels = () if self.levels is None else self.levels
        self._set(level_terms=read_levels(levels, data, self.template.params, self.params))
        self._set(levels=tuple(levels))
        terms = arguments.by_param("covariates", self.covariates, self.params)
        designs = {name: Design.build(data.covariates, list(each)) for name, each in terms.items()}
        held = {name: arguments.read_held(each, designs[name]) for name, each in terms.items()}
        self._set(blocks=blocks, covariates=terms, designs=designs, held=held)
        for effects in self.effects(designs, data.n_subjects)[1]:
            arguments.check_rank(
                names[effects.param], effects, self.params[names[effects.param]].estimate
            )
        listed = arguments.by_param("candidates", self.candidates, self.template.params)
        candidates = arguments.read_candidates(listed, data)
        priors = arguments.read_priors(
            self.priors, self.params, self.population().estimated_labels, candidates
        )
        self._set(candidates={name: each.terms for name, each in candidates.items()})
        self._set(
            candidate_designs=candidates, checked_priors=priors, priors=dict(self.priors or {})
        )

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(
                self, name, MappingProxyType(value) if type(value) is dict else value
            )


@dataclass(frozen=True, eq=False)
class Detached:
    """What stands in for a `Model` in a result that was loaded without its template."""

    data: Data
    name: str
    random_effects: tuple[str, ...]
    stored: Mapping[str, Any]  # the file's groups that describe the model and its predictions


def attached(origin: Model | Detached) -> Model:
    """The model, or an error that says how to get it back."""
    if isinstance(origin, Detached):
        raise ValueError(
            "This needs the curve, which a file does not hold. Use load(path, "
            f"template={origin.name})."
        )
    return origin


def _check_ode_start(rows: Records, observation: Outputs) -> None:
    """Warn where an ODE would run from time 0 to observations that are dated, say, in years."""
    if observation.integration.outputs and (rows.first_origin > 0).any():
        raise ValueError(
            "Subjects are at risk from time 0, but the ODE starts at their first record, which "
            "for some is later. Open each subject with a record at TIME 0, such as one with EVID 2."
        )
    wait = (rows.time - rows.origin).min()
    if not (rows.n_doses or observation.integration.outputs) and wait > 20 * np.ptp(rows.time) > 0:
        warnings.warn(
            f"The ODE has its initial values {wait:g} before the first observation, over 20 times "
            "as long as the observations span. If that is not meant, subtract its start from time.",
            stacklevel=4,
        )


def _rebuild(payload: bytes) -> Model:
    return Model(**cloudpickle.loads(payload))
