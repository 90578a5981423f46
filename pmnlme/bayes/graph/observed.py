"""The curve and the observations, in a PyMC model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmnlme.bayes.names import variable_name
from pmnlme.model.graph import arrays, trace_curve
from pmnlme.model.model import Model
from pmnlme.observations import at_risk
from pmnlme.observations.event import CUMULATIVE, hazard_mass
from pmnlme.runtime.arrays import Array


def observe(model: Model, inputs: Mapping[str, Any], working: list[Any], mark: Any) -> None:
    """Register ``y``, given each parameter's working values.

    The curve depends on `mark` in form only, so that pruning the model keeps it.
    """
    observation, rows = model.observation, model.rows
    nodes = observation.integration.with_nodes(rows)
    at_nodes = inputs if nodes is rows else {k: pt.constant(x) for k, x in arrays(nodes).items()}

    def natural(name: str, subject: Any) -> Any:
        value = model.params[name].symbolic(working[list(model.params).index(name)])
        return value[subject] if value.ndim else value

    params = {
        x: pt.atleast_1d(natural(x, at_nodes["subject"]))[:, None] for x in model.template.params
    }
    curve = pt.second(at_nodes["time"], trace_curve(model.template, at_nodes, params, nodes)[:, 0])
    values = {name: natural(name, inputs["subject"]) for name in observation.params}
    values |= {name: inputs[f"column {name}"] for name in observation.columns}
    if nodes is not rows:
        mass = hazard_mass(nodes.columns[at_risk.AT_RISK], curve)
        values[CUMULATIVE] = pt.zeros(len(rows.time))[at_risk.owners(nodes)].inc(mass)
        curve = curve[at_risk.observed(nodes)]
    curve = curve if mark is None else pt.second(mark, curve)
    names = list(values)

    def logp(y: Any, f: Any, *others: Any) -> Any:
        own = {k: pt.atleast_1d(x)[:, None] for k, x in zip(names, others, strict=True)}
        return observation.log_density(rows, inputs, y[:, None], f[:, None], own)[:, 0]

    def random(f: Array, *others: Any, rng: Any = None, size: Any = None) -> Array:
        own = dict(zip(names, others, strict=True))
        return observation.replicate(
            rows, f if size is None else np.broadcast_to(f, size), own, rng
        )

    pm.CustomDist(
        variable_name("y", model.params),
        curve,
        *values.values(),
        logp=logp,
        random=random,
        observed=inputs["response"],
        dims="obs",
        class_name=observation.name.title().replace(" ", ""),
    )
