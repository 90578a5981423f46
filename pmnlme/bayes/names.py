"""The names of the library's own variables in a PyMC model."""

from collections.abc import Container


def variable_name(wanted: str, taken: Container[str]) -> str:
    """`wanted`, with an underscore added if the curve has a parameter of that name."""
    return f"{wanted}_" if wanted in taken else wanted
