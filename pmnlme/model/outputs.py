"""Match the outputs of a curve to the data's labels, and give each its observation model."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pytensor.scalar as ps
import pytensor.tensor as pt
from pytensor.graph.traversal import ancestors

from pmnlme.curves.template import Template
from pmnlme.data.columns import sort_labels
from pmnlme.data.outputs import output_labels
from pmnlme.data.records import Records
from pmnlme.data.table import Data
from pmnlme.observations.at_risk import Integration
from pmnlme.observations.gaussian import Gaussian
from pmnlme.observations.outputs import Output, Outputs, by_output
from pmnlme.observations.residual import ObservationModel
from pmnlme.runtime.messages import listing

type Residual = str | ObservationModel | Mapping[Any, str | ObservationModel]

_SWITCHES = ps.LT, ps.LE, ps.GT, ps.GE, ps.Maximum, ps.Minimum, ps.Sub


def refuse_several(data: Data, template: Template) -> None:
    """A curve with one output takes data of one."""
    if data.rows.outputs:
        raise ValueError(
            f"The observations have {data.names['output']} {listing(data.rows.outputs)}, which "
            f"are several outputs, but {template.name} has one. Return a dict from the curve, or "
            "keep the observations of one output, as with ignore= for event records."
        )


def match_labels(data: Data, template: Template, names: Sequence[str]) -> dict[str, str]:
    """The output that each label in the data stands for.

    A label is an output's name, or else its number, counted from 1. A CMT is the state that an
    ODE's output reads, and those left over go to the other outputs in ascending order.
    """
    column = data.names.get("output")
    labels = sort_labels(output_labels(data.table, column)).tolist()
    if not labels and len(names) > 1:
        raise ValueError(
            f"{template.name} has the outputs {listing(names)}, but the data do not say which a "
            "row is. Give Data(output=column), or DVID in event records."
        )
    found = {label: label for label in labels if label in names}
    if str(column).upper() == "CMT":
        claimed = {str(at): name for name, at in reversed([*template.compartments.items()])}
        found = {label: claimed[label] for label in labels if label in claimed} | found
        free = [name for name in names if name not in found.values()]
        if len(left := [label for label in labels if label not in found]) == len(free):
            found |= zip(left, free, strict=True)
    elif not found and not any(map(str.isdigit, names)):
        found = {str(at): name for at, name in enumerate(names, 1) if str(at) in labels}
    if lacking := [label for label in labels if label not in found]:
        raise ValueError(
            f"Column {column!r} holds {listing(lacking)}, but the outputs of {template.name} are "
            f"{listing(names)}. Label each row with one of those, or leave it out."
        )
    return found


def read_residual(
    given: Residual, names: Sequence[str], labels: Mapping[str, str]
) -> dict[str, ObservationModel | None]:
    """Each output's observation model, if it has one. `labels` are as from `match_labels`."""
    if isinstance(given, Mapping):
        if names == [""]:
            raise ValueError("residual maps outputs to models, but the curve returns no dict.")
        given = {labels.get(str(key), str(key)): each for key, each in given.items()}
        if wrong := [key for key in given if key not in names]:
            raise ValueError(f"residual names {listing(wrong)}; the outputs are {listing(names)}.")
    elif given is None:
        given = Gaussian(given)
    found: dict[str, Any] = {name: by_output(given, name) for name in names}
    return {
        name: each if each is None or isinstance(each, ObservationModel) else Gaussian(each)
        for name, each in found.items()
    }


def observe(
    models: Mapping[str, ObservationModel | None],
    rows: Records,
    curves: Mapping[str, Any],
    time: Any,
) -> Outputs:
    """The models of the outputs that `rows` measure. `curves` are those outputs' graphs."""
    parts = []
    for number, (name, model) in enumerate(models.items()):
        if len(own := np.flatnonzero(rows.output == number)):
            if model is None:
                raise ValueError(f"residual has no model for the output {name!r}. Add one.")
            parts.append(Output(number, name, model.for_rows(rows.pick(own))))
    hazards = [part for part in parts if part.model.integrated]
    breaks = _fixed_switches([curves[part.name] for part in hazards], time)
    return Outputs(parts, Integration(tuple(part.number for part in hazards), breaks))


def _fixed_switches(curves: Sequence[Any], time: Any) -> tuple[float, ...]:
    """The numbers that these curves compare time with, or subtract from it."""

    def bare(value: Any) -> Any:
        shaped = value.owner and isinstance(value.owner.op, pt.elemwise.DimShuffle)
        return bare(value.owner.inputs[0]) if shaped else value

    found = set[float]()
    for node in filter(None, (each.owner for each in ancestors(curves))):
        if isinstance(getattr(node.op, "scalar_op", None), _SWITCHES):
            sides = list(map(bare, node.inputs))
            if any(side is time for side in sides):
                found |= {float(x) for side in sides for x in np.ravel(getattr(side, "data", ()))}
    return tuple(sorted(found))
