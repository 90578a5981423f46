"""Normal errors: additive, proportional, combined and lognormal."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pmnlme.curves.params import Param
from pmnlme.data.records import Records
from pmnlme.observations import autocorrelation
from pmnlme.observations.autocorrelation import TIME
from pmnlme.observations.residual import ObservationModel, Values, root_mean_square
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import check_switches, listing


class Gaussian(ObservationModel):
    """Normal errors on the response or on its logarithm.

    Parameters
    ----------
    name
        ``"additive"``, ``"proportional"``, ``"combined"`` (sd = a + b f) or ``"lognormal"``.
    autocorrelated
        Whether a subject's standardised errors e correlate as
        ``exp(-|t - t'| / autocorrelation_time)``, at any spacing of the times.
    **params
        A `Param` for ``sigma_add``, ``sigma_prop``, ``sigma_log`` or ``autocorrelation_time``, or
        a number to hold it at.
    """

    KINDS: Mapping[str, tuple[tuple[str, ...], str]] = {
        "additive": (("sigma_add",), "y = f + sigma_add e"),
        "proportional": (("sigma_prop",), "y = f + sigma_prop |f| e"),
        "combined": (("sigma_add", "sigma_prop"), "y = f + (sigma_add + sigma_prop |f|) e"),
        "lognormal": (("sigma_log",), "log y = log f + sigma_log e"),
    }

    def __init__(self, name: str, *, autocorrelated: bool = False, **params: Param | float) -> None:
        if not isinstance(name, str) or name not in self.KINDS:
            raise ValueError(
                f"residual must be one of {listing(self.KINDS)}, an Observation, Ordinal() or "
                f"Event(), not {name!r}."
            )
        check_switches(autocorrelated=autocorrelated)
        self.name, self.autocorrelated = name, bool(autocorrelated)
        names, self.equation = self.KINDS[name]
        if autocorrelated:
            names = (*names, TIME)
            self.equation += f", cor(e, e') = exp(-|t - t'| / {TIME})"
        if extra := set(params) - set(names):
            raise ValueError(
                f"{name} error has {listing(names)}, not {listing(extra)}."
                + " Give autocorrelated=True." * (TIME in extra)
            )
        given = {key: params.get(key, Param()) for key in names}
        self.params = {
            key: replace(value, transform="log", random=False, bounds=None)
            if isinstance(value, Param)
            else Param(value, "log", random=False, estimate=False)
            for key, value in given.items()
        }

    @property
    def settings(self) -> dict[str, Any]:
        """See `ObservationModel`."""
        return {"name": self.name, "autocorrelated": self.autocorrelated}

    def for_rows(self, rows: Records) -> Self:
        """Autocorrelation needs a series."""
        if self.autocorrelated and np.isinf(rows.series["gap"]).all():
            raise ValueError("Autocorrelation needs a subject with more than one observation.")
        return self

    def _sd(self, f: Any, values: Values) -> Any:
        terms = [
            sigma * abs(f) if key == "sigma_prop" else sigma
            for key, sigma in values.items()
            if key != TIME
        ]
        return sum(terms[1:], terms[0])

    def information_root(self, inputs: Values, f: Any, values: Values, grad: Any) -> list[Any]:
        """A normal's information is ``(d mean ** 2 + 2 d sd ** 2) / sd ** 2``."""
        sd, sigmas = self._sd(f, values), [x for key, x in values.items() if key != TIME]
        by_f, *by_sigma = (np.sqrt(2) * each / sd for each in grad(sd, [f, *sigmas]))
        location = 1 / (sd * f) if self.name == "lognormal" else 1 / sd
        by_time = [autocorrelation.information_root(inputs, values[TIME])] if TIME in values else []
        return [pt.sqrt(location**2 + by_f**2), *by_sigma, *by_time]

    def decorrelate(self, inputs: Values, errors: Any, values: Values) -> Any:
        """Under autocorrelation, what the row before does not predict."""
        if not self.autocorrelated:
            return errors
        return autocorrelation.innovations(inputs, errors, values[TIME], pt)[0]

    def log_density(self, rows: Records, inputs: Values, y: Any, f: Any, values: Values) -> Any:
        """Under autocorrelation, that of each response given the one before it."""
        if not self.autocorrelated:
            return super().log_density(rows, inputs, y, f, values)
        errors = self.weighted(y, f, values, pt.log)
        new, spread = autocorrelation.innovations(inputs, errors, values[TIME], pt)
        return self._logp(new, y, f, values) - pt.log(spread)

    def iwres(self, rows: Records, f: Array, values: Values) -> Array:
        """Under autocorrelation, given the residual before."""
        errors = super().iwres(rows, f, values)
        if not self.autocorrelated:
            return errors
        tau = np.reshape(values[TIME], (-1, 1))
        return autocorrelation.innovations(rows.series, errors[:, None], tau, np)[0][:, 0]

    def held_out(self, rows: Records, logp: Array, f: Array, values: Values) -> Array:
        """Under autocorrelation, the next response has a say too."""
        if not self.autocorrelated:
            return logp
        errors = self.weighted(rows.response, f, values)
        return logp + autocorrelation.later_evidence(rows.series, errors.T, values[TIME].T).T

    def weighted(self, y: Any, f: Any, values: Values, log: Any = np.log) -> Any:
        """The errors in units of their standard deviation."""
        error = log(y) - log(f) if self.name == "lognormal" else y - f
        return error / self._sd(f, values)

    def logp(self, y: Any, f: Any, values: Values) -> TensorVariable:
        """The normal log-density, on the scale of the response."""
        return self._logp(self.weighted(y, f, values, pt.log), y, f, values)

    def _logp(self, z: Any, y: Any, f: Any, values: Values) -> TensorVariable:
        jacobian = pt.log(y) if self.name == "lognormal" else 0
        return -0.5 * z**2 - pt.log(self._sd(f, values)) - jacobian - 0.5 * np.log(2 * np.pi)

    def log_tail(self, y: Any, side: Any, f: Any, values: Values) -> TensorVariable:
        """The log of the normal distribution function, by its asymptotic series far out."""
        if self.name == "lognormal":
            y = pt.maximum(y, 1e-300)
        z = side * self.weighted(y, f, values, pt.log)
        near, far = pt.maximum(z, -25.0), pt.minimum(z, -25.0)
        series = pt.log((3 / far**4 - 1 / far**2 + 1) / (-far * np.sqrt(2 * np.pi))) - far**2 / 2
        return pt.where(z < -25.0, series, pt.log(0.5 * pt.erfc(-near / np.sqrt(2))))

    def random(self, f: Any, values: Values, rng: Any, rows: Records | None = None) -> Any:
        """Simulated responses, which are correlated only if they are at `rows`."""
        noise = rng.standard_normal(np.shape(f))
        if self.autocorrelated and rows is not None:
            noise = autocorrelation.correlate(rows.series, noise, values[TIME])
        error = self._sd(f, values) * noise
        return f * np.exp(error) if self.name == "lognormal" else f + error

    def guess(self, rows: Records, f: Array) -> Values:
        """The root mean square error in the units of each parameter, and the usual gap in time."""
        gaps = rows.series["gap"]
        gaps = gaps[(gaps > 0) & np.isfinite(gaps)]
        return {
            **self._sigmas(rows.response[:, None], f),
            TIME: np.median(gaps) if len(gaps) else 1.0,
        }

    def check(self, rows: Records) -> tuple[Array, str]:
        """Autocorrelation needs exact responses at distinct times."""
        if not self.autocorrelated:
            return super().check(rows)
        if rows.censored.any():
            return (
                rows.censored != 0,
                "censored responses cannot have autocorrelated errors. Leave one of the two out.",
            )
        return rows.series["gap"] == 0, (
            "the subject has another observation at this time, and autocorrelated errors at one "
            "time would be equal. Average them, or make them subjects of their own within a Level."
        )

    def _sigmas(self, y: Array, f: Array) -> Values:
        if self.name == "lognormal":
            return {"sigma_log": root_mean_square(np.log(y / f))}
        if self.name == "proportional":
            return {"sigma_prop": root_mean_square(y / f - 1)}
        spread = root_mean_square(y - f)
        if self.name == "additive":
            return {"sigma_add": spread}
        floor = np.quantile(np.abs(y), 0.25) + 1e-3 * np.abs(y).mean()
        relative = root_mean_square((y - f) / (floor + np.abs(f)))
        return {"sigma_add": floor * relative, "sigma_prop": relative}

    def impossible(self, y: Array, f: Array) -> tuple[Array, str]:
        """Zeros, under the models whose error vanishes there."""
        mend = "Use residual='combined', or leave those rows out."
        if self.name == "lognormal" and (y <= 0).any():
            return y <= 0, f"Lognormal error needs a positive response. {mend}"
        if self.name == "lognormal":
            return f <= 0, f"Lognormal error needs a positive prediction. {mend}"
        if self.name == "proportional":
            return f == 0, f"Proportional error needs a prediction that is not zero. {mend}"
        return super().impossible(y, f)
