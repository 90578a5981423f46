"""The curve and the observations, in a PyMC model."""

from functools import partial
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pmnlme.bayes.names import variable_name
from pmnlme.model.graph import arrays, trace_curve
from pmnlme.model.model import Model
from pmnlme.runtime.arrays import Array


def observe(model: Model, working: list[Any]) -> None:
    """Register the data and ``y``, given each parameter's working values."""
    observation, rows, own_name = (
        model.observation,
        model.rows,
        partial(variable_name, taken=model.params),
    )
    reads, values = model.graphs.density.reads, arrays(rows)
    inputs = {key: pt.constant(value) for key, value in values.items()}
    for key in reads:
        name = {"subject": "subject_index"}.get(key, key).removeprefix("column ")
        name = own_name(name.replace("dose_column ", "dose_") + "_data")
        inputs[key] = pm.Data(name, values[key], dims=None if key.startswith("dose") else "obs")
    natural = {}
    for j, (name, param) in enumerate(model.params.items()):
        value = param.symbolic(working[j])
        natural[name] = value[inputs["subject"]][:, None] if value.ndim else value[None, None]
    curve = pt.second(inputs["time"], trace_curve(model.template, inputs, natural, rows)[:, 0])
    keys = [*observation.params, *observation.reads]

    def logp(y: Any, f: Any, *others: Any) -> Any:
        columns = {key: pt.atleast_1d(each) for key, each in zip(keys, others, strict=True)}
        own = {key: columns[key][:, None] for key in observation.params}
        return observation.log_density(rows, columns, y[:, None], f[:, None], own)[:, 0]

    def random(f: Array, *others: Any, rng: Any = None, size: Any = None) -> Array:
        own = dict(zip(observation.params, others, strict=False))
        return observation.replicate(
            rows, f if size is None else np.broadcast_to(f, size), own, rng
        )

    others = [natural[key][0, 0] for key in observation.params] + [
        inputs[key] for key in observation.reads
    ]
    pm.CustomDist(
        own_name("y"),
        curve,
        *others,
        logp=logp,
        random=random,
        observed=inputs["response"],
        dims="obs",
        class_name=observation.name.capitalize(),
    )
