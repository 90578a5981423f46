"""Ordered categories, by the proportional odds model (McCullagh 1980)."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable
from scipy.special import expit, logit

from pmnlme.curves.params import Param
from pmnlme.data.records import Records
from pmnlme.observations.residual import ObservationModel, Values
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.messages import listing

_MOST = 30  # categories


class Ordinal(ObservationModel):
    """Ordered categories: ``P(y <= k) = sigmoid(cut_k - f)``, so a higher curve means higher ones.

    The first cut is at 0, and ``step_k = cut_k - cut_(k-1)`` is estimated for each later one. With
    two categories this is logistic regression.

    Parameters
    ----------
    categories
        The numbers that a response may be. By default they are the responses that occur, which
        must then be whole numbers.
    **params
        A `Param` for ``step_2``, ``step_3`` and so on, or a number to hold it at.
    """

    name, equation, discrete = "ordinal", "P(y <= k) = sigmoid(cut_k - f), cut_1 = 0", True

    def __init__(self, categories: Sequence[float] | None = None, **params: Param | float) -> None:
        self._given, self.params = params, {}
        self.categories = () if categories is None else tuple(map(float, categories))
        if categories is None:
            return
        if not 2 <= len(self.categories) <= _MOST or not (np.diff(self.categories) > 0).all():
            raise ValueError(
                f"Ordinal needs 2 to {_MOST} categories in increasing order, not "
                f"{listing(f'{x:g}' for x in self.categories)}."
            )
        names = [f"step_{k}" for k in range(2, len(self.categories))]
        if extra := set(params) - set(names):
            raise ValueError(f"These categories have [{listing(names)}], not {listing(extra)}.")
        self.params = {
            key: replace(value, transform="log", random=False, bounds=None)
            if isinstance(value := params.get(key, Param()), Param)
            else Param(value, "log", random=False, estimate=False)
            for key in names
        }

    @property
    def settings(self) -> dict[str, Any]:
        """See `ObservationModel`."""
        return {"categories": list(self.categories)}

    def for_rows(self, rows: Records) -> Self:
        """With the categories that occur, unless they were given."""
        if self.categories:
            return self
        found = np.unique(rows.response)
        if len(fractions := found[found != np.round(found)]):
            raise ValueError(
                f"The responses {listing(f'{x:g}' for x in fractions)} are no categories: Ordinal "
                "takes whole numbers. If they are meant, list all in Ordinal(categories=...)."
            )
        return type(self)(found.tolist(), **self._given)

    def check(self, rows: Records) -> tuple[Array, str]:
        """Every response is a category."""
        known = listing([f"{x:g}" for x in self.categories], _MOST)
        return ~np.isin(rows.response, self.categories), f"the response is no category of {known}."

    def _cut(self, count: Any, values: Values) -> Any:
        """The cut above the lowest `count` categories; NumPy or PyTensor."""
        return sum(values[name] * (count >= k) for k, name in enumerate(self.params, 2))

    def _below(self, y: Any) -> Any:
        """The number of categories under `y`."""
        return sum((y > np.float64(each)) * np.float64(1) for each in self.categories)

    def logp(self, y: Any, f: Any, values: Values) -> TensorVariable:
        """``sigmoid(b - f) - sigmoid(a - f) = sigmoid(b - f) sigmoid(f - a) (1 - exp(a - b))``."""
        below = self._below(y)
        widths = (pt.eq(below, k) * pt.log1mexp(-values[x]) for k, x in enumerate(self.params, 1))
        return sum(widths, self._at_most(below + 1, f, values) + self._above(below, f, values))

    def log_tail(self, y: Any, side: Any, f: Any, values: Values) -> TensorVariable:
        """The limit itself belongs to neither tail."""
        below = self._below(y)
        under = pt.where(below > 0, self._at_most(below, f, values), -np.inf)
        over = pt.where(y < self.categories[-1], self._above(below + 1, f, values), -np.inf)
        return pt.where(side < 0, over, under)

    def _at_most(self, count: Any, f: Any, values: Values) -> Any:
        return -pt.softplus(f - self._cut(count, values)) * (count < len(self.categories))

    def _above(self, count: Any, f: Any, values: Values) -> Any:
        return -pt.softplus(self._cut(count, values) - f) * (count > 0)

    def random(self, f: Any, values: Values, rng: Any, rows: Records | None = None) -> Any:
        """The category in which the curve plus a logistic error falls."""
        latent = f + rng.logistic(size=np.shape(f))
        passed = sum(latent > self._cut(k, values) for k in range(1, len(self.categories)))
        return np.where(np.isnan(latent), np.nan, np.array(self.categories)[passed])

    def expected(self, f: Array, values: Values) -> Array:
        """The mean category."""
        return self._moment(np.array(self.categories), f, values)

    def weighted(self, y: Array, f: Array, values: Values) -> Array:
        """Pearson's residuals."""
        mean, square = self.expected(f, values), self._moment(np.square(self.categories), f, values)
        return (y - mean) / np.sqrt(np.where(square > mean**2, square - mean**2, np.nan))

    def _moment(self, scores: Array, f: Array, values: Values) -> Array:
        rises = enumerate(np.diff(scores), 1)
        return sum((rise * expit(f - self._cut(k, values)) for k, rise in rises), scores[0])

    def _quantiles(self, rows: Records) -> tuple[Array, Array]:
        """The cuts, and a value within each category, of a logistic law with the data's shares."""
        counts = (rows.response[:, None] == np.array(self.categories)).sum(axis=0) + 0.5
        shares = np.cumsum(counts) / counts.sum()
        return logit(shares[:-1]), logit(shares - counts / counts.sum() / 2)

    def target(self, rows: Records) -> Array:
        """Each category's place on the scale of the curve."""
        cuts, middles = self._quantiles(rows)
        return (middles - cuts[0])[np.searchsorted(self.categories, rows.response)]

    def guess(self, rows: Records, f: Array) -> Values:
        """The steps between the logits of the data's cumulative shares."""
        return dict(zip(self.params, np.diff(self._quantiles(rows)[0]), strict=True))
