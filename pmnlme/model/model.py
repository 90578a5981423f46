"""A template, data and the choices that join them."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from numbers import Real
from types import MappingProxyType
from typing import Any, Self

import cloudpickle
import numpy as np
import pandas as pd

from pmnlme.data.cells import Array, listing
from pmnlme.data.design import Design
from pmnlme.data.limits import check_candidates, check_size
from pmnlme.data.rows import Rows
from pmnlme.data.table import Data
from pmnlme.model.compiled import Density, Evaluator
from pmnlme.model.description import describe
from pmnlme.model.graph import Graphs
from pmnlme.model.inclusion import Inclusion, check_params, for_param, variances
from pmnlme.model.params import Param
from pmnlme.model.priors import Priors
from pmnlme.model.residual import Gaussian, Residual
from pmnlme.model.starts import Pooled, check_start, find_starts
from pmnlme.model.structure import Blocks, Effects, Structure, canonical
from pmnlme.model.template import Template

type Terms = Iterable[str] | Mapping[str, float | None]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """A nonlinear mixed-effects model.

    ``y_ij = f(t_ij, h(phi_i)) + g(f) e_ij``, with ``phi_i = mu + beta C_i + eta_i`` and
    ``eta_i ~ N(0, Omega)``.

    Parameters
    ----------
    template, data
        The curve and the observations.
    covariates
        For each parameter, the terms that are always in: column names or formula terms such as
        ``"log(WT/70)"`` and ``"C(Year)"``. A mapping such as ``{"log(WT/70)": 0.75, "SEX": None}``
        holds the effects that are given a number.
    candidates
        For each parameter, the terms that are subject to selection.
    residual
        ``"additive"``, ``"proportional"``, ``"combined"``, ``"lognormal"``, or an `Observation`.
    covariance
        ``"diagonal"``, ``"full"``, or a list of blocks of correlated parameters.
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
    residual: str | Residual = "additive"
    covariance: str | Sequence[Sequence[str]] = "diagonal"
    priors: Mapping[str, Any] | None = None

    observation: Residual = field(init=False)
    params: Mapping[str, Param] = field(init=False)  # the curve's, then the residual's
    blocks: Blocks = field(init=False)
    designs: Mapping[str, Design] = field(init=False)  # the always-in terms, held ones included
    held: Mapping[str, Mapping[str, float]] = field(init=False)
    candidate_designs: Mapping[str, Design] = field(init=False)
    checked_priors: Priors = field(init=False)
    rows: Rows = field(init=False)
    graphs: Graphs = field(init=False)
    starts: Array = field(init=False)

    def __post_init__(self) -> None:
        if not isinstance(self.template, Template) or not isinstance(self.data, Data):
            raise ValueError("Model takes a Template, made with @template, and then a Data.")
        residual = self.residual if isinstance(self.residual, Residual) else Gaussian(self.residual)
        if not self.template.params:
            raise ValueError(f"{self.template.name} has no parameter: give an argument a Param.")
        if clash := set(residual.params) & set(self.template.params):
            raise ValueError(f"The curve and the residual both have {listing(clash)}; rename one.")
        self._set(observation=residual, params={**self.template.params, **residual.params})
        self._set(blocks=self._read_blocks())
        self._read_covariates()
        self._read_candidates()
        self._read_priors()
        self._set(rows=self.rows_for(self.data))
        self._set(graphs=Graphs(self.template, residual, self.rows))
        starts = find_starts(self.template, Pooled(self.graphs, residual, self.rows), self.rows)
        self._set(starts=starts)
        phi = np.repeat(starts[0][:, None, None], self.data.n_subjects, axis=1)
        check_start(self.graphs, residual, self.data, self.rows, phi)

    def replace(self, **changes: Any) -> Self:
        """A model that differs in the given arguments."""
        return replace(self, **changes)

    def __repr__(self) -> str:
        return describe(self).text()

    def _repr_html_(self) -> str:
        return describe(self).html()

    def __reduce__(self) -> tuple[Any, ...]:
        # A curve from a notebook has no importable name, so it travels by value.
        given = {each.name: getattr(self, each.name) for each in fields(self) if each.init}
        return _rebuild, (cloudpickle.dumps(given),)

    @property
    def random_effects(self) -> tuple[str, ...]:
        """The names of the parameters that have a random effect."""
        return tuple(name for name, param in self.params.items() if param.random)

    @property
    def columns_read(self) -> list[str]:
        """The data columns that the curve and the always-in terms read."""
        terms = [name for design in self.designs.values() for name in design.columns_read]
        return [name for name in [*self.template.columns, *terms] if name in self.data.covariates]

    @property
    def held_values(self) -> dict[str, Any]:
        """The rows of `summary` that are held, with their values."""
        held = {name: param.start for name, param in self.params.items() if not param.estimate}
        for name, effects in self.held.items():
            held |= {f"beta[{name}, {term}]": value for term, value in effects.items()}
        return held

    def without_candidates(self) -> Self:
        """The same model with no candidates and none of their columns, light enough to send."""
        priors = {k: v for k, v in (self.priors or {}).items() if k not in ("inclusion", "slab")}
        return self.replace(data=self.data.keep(self.columns_read), candidates=None, priors=priors)

    def rows_for(self, data: Data) -> Rows:
        """The rows of `data` with the columns that the curve reads."""
        names = self.template.columns
        dosed = len(data.rows.schedule.doses) > 0
        if "doses" in names and self.template.needs_doses and not dosed:
            raise ValueError(
                f"{self.template.name} needs doses. Name the column in Data(..., dose=), or use "
                "Data.from_nonmem."
            )
        if dosed and not {"dose", "doses", data.names["dose"]} & set(names):
            raise ValueError(
                f"The data hold doses, but {self.template.name} has no `dose` or `doses` argument."
            )
        for name in names:
            if name not in data.covariates and name != "doses" and not (dosed and name == "dose"):
                raise ValueError(
                    f"The curve's argument {name!r} has no Param or number, so it is read from "
                    f"the data. {data.covariates.unknown(name)}"
                )
        return replace(data.rows, columns={n: data.column(n) for n in names if n != "doses"})

    def density(self) -> Density:
        """The compiled log-likelihood of each subject."""
        return Density(self.graphs.density, self.rows, compiled=True)

    def curve(self, rows: Rows) -> Evaluator:
        """The curve at `rows`, which may be dosed in other ways than the data."""
        same = rows.schedule is self.rows.schedule
        graphs = self.graphs if same else Graphs(self.template, self.observation, rows)
        return Evaluator(graphs.curve, rows, compiled=False)

    def draw(self, rows: Rows, phi: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        """The curve and simulated responses (set, row), for working values (set, subject, param)."""
        curve = self.curve(rows)(phi.T).T
        values = {
            name: param.natural(phi[:, :1, j])
            for j, (name, param) in enumerate(self.params.items())
            if name in self.observation.params
        }
        return curve, self.observation.random(curve, values, rng)

    def structure(
        self,
        added: Sequence[Effects] = (),
        blocks: Blocks | None = None,
        designs: Mapping[str, Design] | None = None,
    ) -> Structure:
        """The population model, with more effects or other random effects if given."""
        offset, effects = self.effects(designs or self.designs, self.data.n_subjects)
        ordered = sorted([*effects, *added], key=lambda effect: effect.param)
        return Structure(self.params, offset, ordered, self.blocks if blocks is None else blocks)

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

    def _set(self, **values: Any) -> None:
        for name, value in values.items():
            object.__setattr__(
                self, name, MappingProxyType(value) if type(value) is dict else value
            )

    def _by_param(self, what: str, given: Mapping[str, Any] | None) -> dict[str, Any]:
        names = self.template.params
        if given is not None and not isinstance(given, Mapping):
            raise ValueError(f"{what} must map a parameter to its terms: {{'V': ['Wt']}}.")
        found = {}
        for name, terms in (given or {}).items():
            if name not in names:
                raise ValueError(f"{what} names {name!r}, but the parameters are {listing(names)}.")
            if isinstance(terms, pd.DataFrame) or not isinstance(terms, Iterable):
                raise ValueError(
                    f"{what}[{name!r}] must list column names. Pass tables as Data(covariates=)."
                )
            listed = sorted(terms) if isinstance(terms, set | frozenset) else terms
            found[name] = [listed] if isinstance(listed, str) else listed
        return {name: found[name] for name in names if name in found}

    def _read_blocks(self) -> Blocks:
        names, random = list(self.params), self.random_effects
        check_size("random effects", len(random))
        if random and self.data.n_subjects < 2:
            raise ValueError("Random effects need at least two subjects; use Param(random=False).")
        given = self.covariance
        if isinstance(given, str) and given in ("diagonal", "full"):
            given = [random] if given == "full" else []
        elif not isinstance(given, list | tuple) or not all(
            isinstance(block, list | tuple) for block in given
        ):
            raise ValueError(
                "covariance must be 'diagonal', 'full' or a list of blocks such as "
                f"[['CL', 'V']], not {given!r}."
            )
        else:
            self._set(covariance=tuple(map(tuple, given)))
        listed = [name for block in given for name in block]
        if wrong := [name for name in listed if name not in random or listed.count(name) > 1]:
            raise ValueError(
                f"covariance lists {listing(dict.fromkeys(wrong))}, but each name must appear "
                f"once and have a random effect: {listing(random)}."
            )
        blocks = [*given, *([name] for name in random if name not in listed)]
        return canonical([names.index(name) for name in block] for block in blocks)

    def _read_covariates(self) -> None:
        terms, designs, held = {}, {}, {}
        for name, given in self._by_param("covariates", self.covariates).items():
            mapped = isinstance(given, Mapping)
            terms[name] = MappingProxyType(dict(given)) if mapped else tuple(given)
            designs[name] = Design.build(self.data.covariates, list(terms[name]))
            held[name] = {k: v for k, v in given.items() if v is not None} if mapped else {}
            for term, value in held[name].items():
                if term not in designs[name].labels or not (
                    isinstance(value, Real) and np.isfinite(value)
                ):
                    raise ValueError(
                        f"Only a numeric term can be held, at a finite number: {term!r}: {value!r}."
                    )
        self._set(covariates=terms, designs=designs, held=held)
        for effects in self.effects(designs, self.data.n_subjects)[1]:
            name = list(self.params)[effects.param]
            _check_rank(name, effects, self.params[name].estimate)

    def _read_candidates(self) -> None:
        designs: dict[str, Design] = {}
        for name, given in self._by_param("candidates", self.candidates).items():
            if isinstance(given, Mapping):
                raise ValueError("Candidates cannot be held at a value; list their names.")
            terms = pd.Index(given if isinstance(given, pd.Index) else list(given)).astype("str")
            check_candidates(self.data.n_subjects, len(terms))
            shared = [design for design in designs.values() if design.terms.equals(terms)]
            if len(terms):
                designs[name] = shared[0] if shared else Design.build(self.data.covariates, terms)
        self._set(candidates={k: v.terms for k, v in designs.items()}, candidate_designs=designs)

    def _read_priors(self) -> None:
        if self.priors is not None and not isinstance(self.priors, Mapping):
            raise ValueError(
                "priors must be a mapping, such as {'omega[V]': pm.HalfNormal.dist(1)}."
            )
        self._set(priors=dict(self.priors or {}))
        priors = Priors.read(self.priors or {}, self.params, self.structure().labels)
        self._set(checked_priors=priors)
        for what, setting in (("inclusion", priors.inclusion), ("slab", priors.slab)):
            check_params(f"priors[{what!r}]", setting, self.candidate_designs)
        for name, design in self.candidate_designs.items():
            if (given := for_param(priors.inclusion, name)) is not None:
                Inclusion.read(given, design.terms, design.terms)
            if (given := for_param(priors.slab, name)) is not None:
                variances("slab", given)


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
            f"This needs the curve, which a file does not hold. Use load(path, template={origin.name})."
        )
    return origin


def _rebuild(payload: bytes) -> Model:
    return Model(**cloudpickle.loads(payload))


def _check_rank(param: str, effects: Effects, intercept: bool) -> None:
    """Refuse always-in columns that are constant or collinear."""
    values = effects.values.astype(float)
    if not values.size:
        return
    flat = np.ptp(values, axis=0) == 0 if intercept else ~values.any(axis=0)
    if flat.any():
        raise ValueError(
            f"{listing(np.array(effects.labels)[flat])} on {param} is the same for every "
            "subject, so its effect cannot be estimated. Leave it out."
        )
    values -= values.mean(axis=0) * intercept
    values /= np.linalg.norm(values, axis=0)
    strength, directions = np.linalg.eigh(values.T @ values)
    tied = (np.abs(directions[:, strength < 1e-11]) > 1e-4).any(axis=1)
    if tied.any():
        raise ValueError(
            f"The covariates {listing(np.array(effects.labels)[tied])} on {param} are collinear. "
            "Leave one out."
        )
