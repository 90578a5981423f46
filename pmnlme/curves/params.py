"""A parameter and the transform between its natural and working scales."""

from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np
import pytensor.tensor as pt
from numpy.typing import ArrayLike
from pytensor.tensor import TensorVariable
from scipy import special

from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


def _same(x: Any) -> Any:
    return x


# name: (to the natural scale, to the working scale), in NumPy and then in PyTensor
_TRANSFORMS: dict[str, tuple[Any, Any, Any, Any]] = {
    "identity": (_same, _same, _same, _same),
    "log": (np.exp, np.log, pt.exp, pt.log),
    "logit": (special.expit, special.logit, pt.sigmoid, lambda p: pt.log(p / (1 - p))),
    "probit": (
        special.ndtr,
        special.ndtri,
        lambda x: pt.erfc(-x / np.sqrt(2)) / 2,
        lambda p: -np.sqrt(2) * pt.erfcinv(2 * p),
    ),
}


@dataclass(frozen=True)
class Param:
    """One parameter of a curve or of an observation model.

    Covariate effects and the random effect add up on the working scale, which `transform`
    maps to the natural one: ``value = h(mu + beta C + eta)``.

    Parameters
    ----------
    start
        A rough value on the natural scale. ``None`` asks the template's self-starter.
    transform
        ``"identity"``, ``"log"``, ``"logit"`` or ``"probit"``.
    random
        Whether the parameter has a random effect.
    estimate
        ``False`` holds the typical value at `start`. Subjects still vary around it unless
        `random` is also ``False``.
    omega
        Holds the standard deviation of the random effect, on the working scale. No criterion
        charges for it.
    prior
        A PyMC ``.dist()`` for the typical value, on the natural scale.
    bounds
        The open interval of a logit or probit parameter; (0, 1) by default.
    """

    start: float | None = None
    transform: str = "identity"
    _: KW_ONLY
    random: bool = True
    estimate: bool = True
    omega: float | None = None
    prior: TensorVariable | None = None
    bounds: tuple[float, float] | None = None

    def __post_init__(self) -> None:
        if self.transform not in _TRANSFORMS:
            raise ValueError(f"transform must be one of {listing(_TRANSFORMS)}: {self.transform!r}")
        for name, hint in (("random", "omega="), ("estimate", "start")):
            flag = getattr(self, name)
            if not (isinstance(flag, int | np.integer | np.bool_) and flag in (0, 1)):
                raise ValueError(
                    f"{name} must be True or False, not {flag!r}. To hold a value, use {hint}."
                )
        if self.omega is not None:
            if isinstance(self.omega, bool) or not (
                isinstance(self.omega, Real) and 0 < float(self.omega) < np.inf
            ):
                raise ValueError(
                    f"omega must be a positive standard deviation, not {self.omega!r}. For no "
                    "random effect write random=False."
                )
            if not self.random:
                raise ValueError("omega= holds a random effect, so it needs random=True.")
        if self.bounds is not None:
            if self.transform not in ("logit", "probit"):
                raise ValueError("bounds need transform='logit' or 'probit'.")
            if not (np.isfinite(self.bounds).all() and self.bounds[0] < self.bounds[1]):
                raise ValueError(f"bounds must be finite and increasing, not {self.bounds}.")
        if not self.estimate and (self.start is None or self.prior is not None):
            raise ValueError("A Param with estimate=False needs its value as start, and no prior.")
        if self.start is not None and not (
            isinstance(self.start, Real) and np.isfinite(self.working(self.start))
        ):
            raise ValueError(
                f"start must be a number strictly inside {self.range} for the "
                f"{self.transform} transform, not {self.start!r}."
            )

    @property
    def range(self) -> tuple[float, float]:
        """The open interval of natural values."""
        low, high = self.natural(np.array([-np.inf, np.inf]))
        return float(low), float(high)

    def natural(self, working: ArrayLike) -> Array:
        """The natural value."""
        with np.errstate(over="ignore"):
            return np.asarray(self._stretch(_TRANSFORMS[self.transform][0](working)))

    def working(self, natural: Any) -> Array:
        """The working value; not finite outside the parameter's range."""
        with np.errstate(all="ignore"):
            return np.asarray(_TRANSFORMS[self.transform][1](self._shrink(natural)))

    def symbolic(self, working: TensorVariable) -> TensorVariable:
        """The natural value, in PyTensor."""
        return self._stretch(_TRANSFORMS[self.transform][2](working))

    def symbolic_working(self, natural: TensorVariable) -> TensorVariable:
        """The working value, in PyTensor."""
        return _TRANSFORMS[self.transform][3](self._shrink(natural))

    def log_slope(self, working: Any) -> Any:
        """The log of the natural value's derivative, for NumPy or PyTensor."""
        math: Any = pt if isinstance(working, TensorVariable) else np
        slope = working if self.transform == "log" else 0 * working
        if self.transform == "logit":
            slope = -math.logaddexp(0, working) - math.logaddexp(0, -working)
        elif self.transform == "probit":
            slope = -(working**2 + np.log(2 * np.pi)) / 2
        return slope if self.bounds is None else slope + np.log(np.ptp(self.bounds))

    def _stretch(self, value: Any) -> Any:
        return (
            value
            if self.bounds is None
            else np.float64(self.bounds[0]) + np.ptp(self.bounds) * value
        )

    def _shrink(self, value: Any) -> Any:
        return (
            value
            if self.bounds is None
            else (value - np.float64(self.bounds[0])) / np.ptp(self.bounds)
        )
