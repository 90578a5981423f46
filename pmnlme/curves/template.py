"""A curve with its parameters."""

import inspect
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from numbers import Real
from types import MappingProxyType
from typing import Any, Self

import pandas as pd
from numpy.typing import ArrayLike

from pmnlme.curves.params import Param
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

type Starter = Callable[[pd.DataFrame], Mapping[str, ArrayLike]]
type Mirror = Callable[..., Mapping[str, ArrayLike]]


@dataclass(frozen=True, eq=False)
class Template:
    """A mechanistic curve, made with the `template` decorator."""

    function: Callable[..., Any]
    given: Mapping[str, Param | float]
    starter: Starter | None = None
    needs_doses: bool = True  # if it has a `doses` argument; an ODE can run without
    mirror: Mirror | None = None
    compartments: Mapping[str, int] = field(default_factory=dict)  # the CMT of an ODE's outputs

    def __post_init__(self) -> None:
        signature = inspect.signature(self.function).parameters
        if not signature or any("VAR" in each.kind.name for each in signature.values()):
            raise ValueError("A curve takes time and then named arguments, with no *args.")
        arguments = list(signature.values())[1:]
        names = [each.name for each in arguments]
        given = {each.name: each.default for each in arguments if each.default is not each.empty}
        given.update(self.given)
        for name, value in given.items():
            if name not in names:
                raise ValueError(f"{self.name} has no argument {name!r}; it has {listing(names)}.")
            if not isinstance(value, Param) and not (
                isinstance(value, Real) and math.isfinite(value)
            ):
                raise ValueError(f"{name} must be a Param or a finite number, not {value!r}.")
        object.__setattr__(self, "given", {name: given[name] for name in names if name in given})

    @property
    def name(self) -> str:
        """The name of the curve's function."""
        return getattr(self.function, "__name__", "curve")

    @property
    def params(self) -> Mapping[str, Param]:
        """The parameters, in the order of the curve's arguments."""
        return MappingProxyType({k: v for k, v in self.given.items() if isinstance(v, Param)})

    @property
    def constants(self) -> Mapping[str, float]:
        """The arguments that were given a plain number."""
        return {k: float(v) for k, v in self.given.items() if not isinstance(v, Param)}

    @property
    def columns(self) -> tuple[str, ...]:
        """The arguments that are read from the data."""
        names = list(inspect.signature(self.function).parameters)[1:]
        return tuple(name for name in names if name not in self.given)

    def replace(self, **params: Param | float) -> Self:
        """The same curve with other parameters or constants."""
        return replace(self, given={**self.given, **params})

    def with_starter(self, starter: Starter) -> Self:
        """The same curve with a self-starter.

        `starter` takes a table with the columns subject, time, response, dose (the latest
        amount), since_dose, the curve's data columns, and output if it has several. It
        returns natural values for the
        parameters: numbers, or arrays that broadcast into a grid of guesses, of which the one
        that fits the pooled data best is used.
        """
        return replace(self, starter=starter)

    def with_mirror(self, mirror: Mirror) -> Self:
        """The same curve, knowing that other values of its parameters give it too.

        `mirror` takes arrays of natural values by name, and returns those that change, as in
        ``lambda ka, V, CL: {"ka": CL / V, "V": CL / ka}``. A fit then tries both solutions. For a
        curve with no self-starter it looks for them by itself.
        """
        if wrong := [
            name for name in inspect.signature(mirror).parameters if name not in self.given
        ]:
            raise ValueError(f"The mirror takes {listing(wrong)}; there are {listing(self.given)}.")
        return replace(self, mirror=mirror)

    def mirrored(self, phi: Array) -> Array:
        """The mirror images of working values (..., param); NaN where one is out of range."""
        assert self.mirror is not None
        natural = {
            name: each.natural(phi[..., j]) for j, (name, each) in enumerate(self.params.items())
        }
        known = {**self.constants, **natural}
        changed = self.mirror(
            **{name: known[name] for name in inspect.signature(self.mirror).parameters}
        )
        if wrong := [name for name in changed if name not in self.given]:
            raise ValueError(
                f"The mirror returns {listing(wrong)}; there are {listing(self.given)}."
            )
        image = phi.copy()
        for j, (name, param) in enumerate(self.params.items()):
            if name in changed:
                image[..., j] = param.working(changed[name])
        return image

    def __repr__(self) -> str:
        arguments = ", ".join(inspect.signature(self.function).parameters)
        summary = (inspect.getdoc(self.function) or "").split("\n\n")[:2]
        return "\n".join([f"Template {self.name}({arguments})", *summary]).rstrip()


def template(**params: Param | float) -> Callable[[Callable[..., Any]], Template]:
    """Turn a function into a `Template`.

    The function's first argument is time, and its body is elementwise PyTensor code. Arguments
    given a `Param` are parameters, and those given a number or a default are constants. An
    argument called ``doses`` receives the dosing history as `Doses`. The rest are data columns.
    It returns one value, or a dict with one for each output.

    Examples
    --------
    >>> @template(size=Param(700, "log"), rate=Param(0.1, "log", random=False))
    ... def growth(time, size, rate):
    ...     return size * (1 - pt.exp(-rate * time))
    """
    return lambda function: Template(function, params)
