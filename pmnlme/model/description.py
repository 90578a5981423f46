"""A model's equations and priors, in words."""

from typing import TYPE_CHECKING

import pandas as pd

from pmnlme.population.inclusion import for_param
from pmnlme.population.priors import LKJ, SPREAD
from pmnlme.runtime.display import Display

if TYPE_CHECKING:
    from pmnlme.model.model import Model

_LEGEND = (
    "Default priors are scaled by a quick fit. m is its estimate, or under a transform the start",
    "as far as the data say little. s is its spread between subjects, covariates included; for a",
    "normal parameter, at least the error of an estimate from one subject.",
)


def describe(model: "Model") -> Display:
    """The curve, an equation for each parameter, and the priors with the verbs that use them."""
    curve = [line.strip() for line in repr(model.template).splitlines()]
    if constants := model.template.constants:
        curve.append(
            "with " + ", ".join(f"{name} = {value:g}" for name, value in constants.items())
        )
    lines = [repr(model.data), *curve, model.observation.equation]
    lines += [_equation(model, name) for name in model.template.params]
    names = list(model.params)
    if blocks := [
        "(" + ", ".join(names[j] for j in block) + ")" for block in model.blocks if len(block) > 1
    ]:
        lines.append(f"correlated random effects: {', '.join(blocks)}")
    priors = _priors(model)
    if (priors["used by"] == "sample").any():
        lines += _LEGEND
    return Display("Model", lines, [priors])


def _scaled(model: "Model", name: str) -> str:
    transform = model.params[name].transform
    return name if transform == "identity" else f"{transform}({name})"


def _equation(model: "Model", name: str) -> str:
    param = model.params[name]
    parts = ["mu" if param.estimate else f"{param.working(param.start):.4g}"]
    if name in model.designs:
        held = model.held[name]
        parts += [
            f"{held[term]:g} {term}" if term in held else f"beta {term}"
            for term in model.designs[name].terms
        ]
    if name in model.candidate_designs:
        parts.append(f"[{len(model.candidate_designs[name].terms):,} candidates]")
    return f"{_scaled(model, name)} = {' + '.join(parts + ['eta'] * param.random)}"


def _priors(model: "Model") -> pd.DataFrame:
    population, priors = model.population(), model.checked_priors
    rows = {}
    for at, (label, j) in enumerate(
        zip(population.labels, [*population.owner, *population.random], strict=False)
    ):
        normal = model.params[population.names[j]].transform == "identity"
        unit, wider = ("2 s", "") if normal else ("1", ", or 2 s if wider")
        if not population.estimated[at]:
            rows[label] = f"held at {population.held_omega[j]:g}", "every verb"
        elif label in priors.given:
            rows[label] = str(priors.given[label]), "every verb"
        elif at < population.n_typical:
            spread = f"{2 * SPREAD:g} s" if normal else f"{SPREAD:g}"
            rows[label] = f"Normal(m, {spread}) on the average {_scaled(model, label)}", "sample"
        elif at < len(population.owner):
            rows[label] = f"Normal(0, {unit}) per sd of the covariate{wider}", "sample"
        else:
            rows[label] = f"HalfNormal({unit}){wider}", "sample"
    if len(population.pairs[0]):
        rows["corr"] = f"LKJ({priors.lkj or LKJ:g})", "every verb" if priors.lkj else "sample"
    for name in model.candidate_designs:
        inclusion, slab = for_param(priors.inclusion, name), for_param(priors.slab, name)
        text = "rate ~ Beta(1, number of candidates)" if inclusion is None else "as given"
        rows[f"inclusion on {name}"] = text, "select, sample"
        variance = "that between subjects" if slab is None else f"{slab:.3g}"
        rows[f"slab on {name}"] = (
            f"Normal per sd of the candidate; variance {variance}",
            "select, sample",
        )
    return pd.DataFrame(list(rows.values()), list(rows), ["prior", "used by"])
