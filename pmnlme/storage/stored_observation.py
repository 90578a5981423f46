"""The observation models of a file: the library's are made again, and others are passed back."""

from collections.abc import Mapping, Sequence
from typing import Any

from pmnlme.model.outputs import Residual
from pmnlme.observations.event import Event
from pmnlme.observations.gaussian import Gaussian
from pmnlme.observations.ordinal import Ordinal
from pmnlme.observations.outputs import Outputs, by_output

_KINDS = {"ordinal": Ordinal, "event": Event}


def describe_outputs(observation: Outputs) -> list[dict[str, Any]]:
    """Each output's name, the name of its model, and the arguments that make it."""
    found = []
    for _, output, model in observation.parts:
        held = {k: float(x.start or 0) for k, x in model.params.items() if not x.estimate}
        arguments = None if model.settings is None else model.settings | held
        found.append({"output": output, "name": model.name, "arguments": arguments})
    return found


def single_output(spec: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The same from format 1, which describes one residual model."""
    held = {k: x["start"] for k, x in spec["residual_params"].items() if not x["estimate"]}
    settings = {"name": spec["residual"], "autocorrelated": spec.get("autocorrelated", False)}
    arguments = settings | held if spec["gaussian"] else None
    return [{"output": "", "name": spec["residual"], "arguments": arguments}]


def rebuild_residual(
    saved: Sequence[Mapping[str, Any]], given: Residual | None, labels: Mapping[str, str]
) -> Residual:
    """`Model`'s argument, from the file and from what the user has passed back."""
    if isinstance(given, Mapping):
        given = {labels.get(str(key), str(key)): each for key, each in given.items()}
    found: dict[str, Any] = {}
    for each in saved:
        own = by_output(given, each["output"])
        if each["arguments"] is not None and (own is None or (own is given and len(saved) > 1)):
            own = _KINDS.get(each["name"], Gaussian)(**each["arguments"])
        if own is None:
            raise ValueError(
                f"The fit used a {each['name']} Observation: pass it back as residual=."
            )
        found[each["output"]] = own
    return found.get("", found)
