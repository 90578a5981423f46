"""A model's equations and priors, in words."""

from typing import TYPE_CHECKING

import pandas as pd

from pmnlme.model.defaults import LKJ, Defaults
from pmnlme.model.display import Display
from pmnlme.model.inclusion import for_param

if TYPE_CHECKING:
    from pmnlme.model.model import Model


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
    return Display("Model", lines, [_priors(model)])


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
    structure, priors, defaults = model.structure(), model.checked_priors, Defaults.of(model)
    rows = {}
    for at, (label, j) in enumerate(
        zip(structure.labels, [*structure.owner, *structure.random], strict=False)
    ):
        if label in priors.given:
            rows[label] = str(priors.given[label]), "every verb"
        elif at < structure.n_typical:
            normal = f"Normal({defaults.centre[j]:.3g}, {defaults.spread[j]:.3g})"
            rows[label] = f"{normal} on the average {_scaled(model, label)}", "sample"
        elif at < len(structure.owner):
            rows[label] = f"Normal(0, {defaults.unit[j]:.3g}) per sd of the covariate", "sample"
        else:
            rows[label] = f"HalfNormal({defaults.unit[j]:.3g})", "sample"
    if len(structure.pairs[0]):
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
