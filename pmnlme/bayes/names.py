"""The names of the library's own variables in a PyMC model."""

import re
from collections.abc import Container

# The variables that hold several rows of `summary`, and their dimensions.
DIMENSIONS = {
    "beta": "effect",
    "omega": "param",
    "corr": "pair",
    "level_omega": "level_param",
    "level_corr": "level_pair",
}
MODEL_ID = "model_id"
SAMPLE = ("chain", "draw")


def variable_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, with an underscore added if it is taken, as by a parameter of the curve."""
    return variable_name(f"{wanted}_", taken) if wanted in taken else wanted


def identifier(label: str) -> str:
    """A label with an underscore in place of spaces and signs, some of which a name cannot hold."""
    return re.sub(r"\W+", "_", label)


def level_names(level: str) -> tuple[str, str]:
    """The dimensions of a level's effects: its groups, and its parameters."""
    return f"group_{identifier(level)}", f"param_{identifier(level)}"
