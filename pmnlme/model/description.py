"""A model's equations and priors, in words."""

from collections.abc import Iterable, Mapping, Sequence

import pandas as pd

from pmnlme.curves.params import Param
from pmnlme.curves.template import Template
from pmnlme.data.design import Design
from pmnlme.population.inclusion import for_param
from pmnlme.population.population_model import PopulationModel
from pmnlme.population.priors import LKJ, SPREAD, Priors
from pmnlme.runtime.display import Display

_LEGEND = (
    "Default priors are scaled by a quick fit. m is its estimate, or under a transform the start",
    "as far as the data say little. s is its spread between subjects, covariates included; for a",
    "normal parameter, at least the error of an estimate from one subject.",
)


def describe(
    lines: Sequence[str], population: PopulationModel, priors: Priors, searched: Iterable[str]
) -> Display:
    """The `lines`, what is correlated, and the priors with the verbs that use them."""
    lines = list(lines)
    for term in population.random_terms:
        if term.name:
            related = ", related by a kinship" * (term.grouping.kinship is not None)
            lines.append(
                f"{term.name}: {len(term.grouping.labels):,} groups by {term.grouping.by}{related}"
            )
        if blocks := [", ".join(population.names[j] for j in x) for x in term.blocks if len(x) > 1]:
            lines.append(f"correlated random effects{term.suffix}: ({'), ('.join(blocks)})")
    table = _priors(population, priors, searched)
    return Display("Model", [*lines, *_LEGEND * ("sample" in set(table["used by"]))], [table])


def curve_lines(template: Template) -> list[str]:
    """The template and its constants."""
    lines = [line.strip() for line in repr(template).splitlines()]
    constants = ", ".join(f"{name} = {value:g}" for name, value in template.constants.items())
    return [*lines, f"with {constants}"] if constants else lines


def _scaled(name: str, param: Param) -> str:
    return name if param.transform == "identity" else f"{param.transform}({name})"


def equation(
    name: str,
    param: Param,
    always: Design | None,
    held: Mapping[str, float],
    candidates: Design | None,
    levels: Sequence[str],
) -> str:
    """One parameter as the sum of its terms."""
    parts = ["mu" if param.estimate else f"{param.working(param.start):.4g}"]
    for term in () if always is None else always.terms:
        parts.append(f"{held[term]:g} {term}" if term in held else f"beta {term}")
    if candidates is not None:
        parts.append(f"[{len(candidates.terms):,} candidates]")
    parts += [f"u[{level}]" for level in levels]
    return f"{_scaled(name, param)} = {' + '.join(parts + ['eta'] * param.random)}"


def _priors(population: PopulationModel, priors: Priors, searched: Iterable[str]) -> pd.DataFrame:
    rows = {}
    for label, kind, (j, *_), level in population.quantities:
        param = population.params[population.names[j]]
        normal = param.transform == "identity"
        unit, wider = ("2 s", "") if normal else ("1", ", or 2 s if wider")
        if kind == "corr":
            rows[kind] = f"LKJ({priors.lkj or LKJ:g})", "every verb" if priors.lkj else "sample"
        elif kind == "omega" and param.omega and not level:
            rows[label] = f"held at {param.omega:g}", "every verb"
        elif label in priors.given:
            rows[label] = str(priors.given[label]), "every verb"
        elif kind == "typical":
            spread = f"{2 * SPREAD:g} s" if normal else f"{SPREAD:g}"
            rows[label] = f"Normal(m, {spread}) on the average {_scaled(label, param)}", "sample"
        elif kind == "beta":
            rows[label] = f"Normal(0, {unit}) per sd of the covariate{wider}", "sample"
        else:
            rows[label] = f"HalfNormal({unit}){wider}", "sample"
    for name in searched:
        inclusion, slab = for_param(priors.inclusion, name), for_param(priors.slab, name)
        text = "rate ~ Beta(1, number of candidates)" if inclusion is None else "as given"
        rows[f"inclusion on {name}"] = text, "select, sample"
        variance = "that between subjects" if slab is None else f"{slab:.3g}"
        rows[f"slab on {name}"] = (
            f"Normal per sd of the candidate; variance {variance}",
            "select, sample",
        )
    return pd.DataFrame(list(rows.values()), list(rows), ["prior", "used by"])
