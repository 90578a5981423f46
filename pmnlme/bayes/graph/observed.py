"""The curve and the observations, in a PyMC model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmnlme.bayes.names import variable_name
from pmnlme.model.graph import trace_curve
from pmnlme.model.model import Model
from pmnlme.runtime.arrays import Array


def observe(model: Model, inputs: Mapping[str, Any], working: list[Any], mark: Any) -> None:
    """Register ``y``, given each parameter's working values.

    The curve depends on `mark` in form only, so that pruning the model keeps it.
    """
    observation, rows = model.observation, model.rows
    natural = {}
    for j, (name, param) in enumerate(model.params.items()):
        value = param.symbolic(working[j])
        natural[name] = value[inputs["subject"]][:, None] if value.ndim else value[None, None]
    curve = pt.second(inputs["time"], trace_curve(model.template, inputs, natural, rows)[:, 0])
    curve = curve if mark is None else pt.second(mark, curve)

    def logp(y: Any, f: Any, *others: Any) -> Any:
        own = {
            k: pt.atleast_1d(x)[:, None] for k, x in zip(observation.params, others, strict=True)
        }
        return observation.log_density(rows, inputs, y[:, None], f[:, None], own)[:, 0]

    def random(f: Array, *others: Any, rng: Any = None, size: Any = None) -> Array:
        own = dict(zip(observation.params, others, strict=True))
        return observation.replicate(
            rows, f if size is None else np.broadcast_to(f, size), own, rng
        )

    pm.CustomDist(
        variable_name("y", model.params),
        curve,
        *(natural[key][0, 0] for key in observation.params),
        logp=logp,
        random=random,
        observed=inputs["response"],
        dims="obs",
        class_name=observation.name.capitalize(),
    )
