"""The spike-and-slab prior's settings: which candidates are likely, and how large effects are."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy.special import expit, gammaln, logit

from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing


def for_param(setting: Any, param: str) -> Any:
    """A setting given once for all parameters, or in a mapping by parameter."""
    return setting.get(param) if isinstance(setting, Mapping) else setting


def check_params(what: str, setting: Any, params: Mapping[str, Any]) -> None:
    """Refuse a mapping that names a parameter with no candidates."""
    if isinstance(setting, Mapping) and (wrong := [name for name in setting if name not in params]):
        raise ValueError(
            f"{what} names {listing(wrong)}, but its keys must be parameters that have "
            f"candidates: {listing(params)}."
        )


def variances(what: str, given: Any) -> Array:
    """Positive numbers, or an error that names the setting."""
    values = np.atleast_1d(pd.to_numeric(np.ravel(given), errors="coerce")).astype(float)
    if not len(values) or not (np.isfinite(values) & (values > 0)).all():
        raise ValueError(f"{what} must hold positive variances, not {given!r}.")
    return values


@dataclass(frozen=True)
class Inclusion:
    """The prior on which of one parameter's candidates are in.

    Those with a stated probability have its `log_odds`. The others, NaN there, share an unknown
    rate with a Beta(a, b) prior. If the user gave that prior, `stated_for` is how many share it,
    counting any that `take` has left out; under the default it is zero.
    """

    a: float
    b: float
    log_odds: Array
    stated_for: int = 0

    @classmethod
    def read(cls, given: Any, terms: pd.Index, known: pd.Index) -> Self:
        """From None, (a, b), a Beta distribution, a probability, or probabilities by name.

        `terms` are the candidates searched, and `known` all that the user listed.
        """
        probability = np.full(len(terms), np.nan)
        shape = stated = None
        if isinstance(given, Mapping | pd.Series):
            stated = pd.Series(given, dtype=float)
            if len(wrong := stated.index.difference(known)):
                raise ValueError(f"The inclusion prior names {listing(wrong)}: not candidates.")
            probability = stated.reindex(terms).to_numpy()
        elif isinstance(given, Real):
            stated = pd.Series([float(given)])
            probability[:] = given
        elif getattr(getattr(getattr(given, "owner", None), "op", None), "name", "") == "beta":
            shape = [x.eval(mode="FAST_COMPILE") for x in given.owner.op.dist_params(given.owner)]
        elif isinstance(given, tuple | list) and len(given) == 2:
            shape = list(given)
        elif given is not None:
            raise ValueError(
                "The inclusion prior must be (a, b) or pm.Beta.dist(a, b) for the shared rate, "
                f"a probability, or probabilities by candidate; not {given!r}."
            )
        if stated is not None and not stated.between(0, 1, inclusive="neither").all():
            raise ValueError("Prior inclusion probabilities must lie strictly between 0 and 1.")
        a, b = shape or (1, max(1, np.isnan(probability).sum()))
        if not all(
            np.ndim(x) == 0 and 0 < pd.to_numeric(x, errors="coerce") < np.inf for x in (a, b)
        ):
            raise ValueError(
                f"The inclusion prior's a and b must be positive numbers, not {a!r} and {b!r}."
            )
        return cls(float(a), float(b), logit(probability), len(terms) if shape else 0)

    @cached_property
    def shared(self) -> Array:
        """Which candidates share the unknown rate."""
        return np.isnan(self.log_odds)

    @cached_property
    def unstated(self) -> Array:
        """Which candidates the user gave no prior for."""
        return self.shared & (not self.stated_for)

    def stated_log_odds(self, count: int) -> float:
        """The log odds of one set of `count` candidates against none, under a given Beta prior.

        That is ``B(a + count, b + q - count) / B(a, b + q)``, as a product that stays accurate
        when b is huge.
        """
        before = np.arange(min(count, self.stated_for))
        return float(np.log((self.a + before) / (self.b + (self.stated_for - 1 - before))).sum())

    def take(self, terms: Array) -> Self:
        """The same prior on some of the candidates."""
        return replace(self, log_odds=self.log_odds[terms])

    def logp(self, included: Any, log_gamma: Any = gammaln) -> Any:
        """The log-probability of a 0/1 vector, with the rate integrated out; NumPy or PyTensor."""
        stated, count = np.nan_to_num(self.log_odds), (included * self.shared.astype(float)).sum()
        return self._by_count(count, log_gamma) + ((included * stated).sum() if stated.any() else 0)

    def _by_count(self, count: Any, log_gamma: Any) -> Any:
        """All but the stated odds of those that are in, if `count` of the others are."""
        return (
            log_gamma(count + self.a) + log_gamma(self._sharing - count + self.b) + self._constant
        )

    @cached_property
    def _sharing(self) -> float:
        return float(self.shared.sum())

    @cached_property
    def _constant(self) -> float:
        constant = (
            gammaln(self.a + self.b)
            - gammaln([self.a, self.b, self.a + self.b + self._sharing]).sum()
        )
        return constant - np.logaddexp(0, self.log_odds[~self.shared]).sum()

    def entry_log_odds(self, others: Any) -> Array:
        """Each candidate's prior log odds, when `others` of those that share the rate are in."""
        out = np.maximum(self._sharing - others - 1, 0)
        return np.where(self.shared, np.log((self.a + others) / (self.b + out)), self.log_odds)

    def log_probability(self, terms: list[int]) -> float:
        """`logp` of the vector that has these terms in, at a cost that only they decide."""
        own, shared = self.log_odds[terms], self.shared[terms]
        return self._by_count(int(shared.sum()), gammaln) + float(own[~shared].sum())

    def random(self, rng: np.random.Generator, size: tuple[int, ...]) -> Array:
        """Draws of the 0/1 vector."""
        rate = rng.beta(self.a, self.b, (*size[:-1], 1))
        return (rng.random(size) < np.where(self.shared, rate, expit(self.log_odds))).astype(
            np.int64
        )
