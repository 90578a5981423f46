"""The spike-and-slab prior's share of the SAEM update (SAEMVS; Naveau et al. 2024).

``beta | delta ~ N(0, spike or slab)``, ``delta ~ Bernoulli(alpha)`` and ``alpha ~ Beta(a, b)``, on
standardised candidates. Each iteration finds the slab probabilities p, and then solves a ridge
regression of the subjects' conditional means with the penalties ``(1 - p) / spike + p / slab``.
"""

from collections.abc import Callable, Mapping
from typing import Annotated, Any, NamedTuple

import numpy as np
import pytensor.tensor as pt
from scipy.linalg.lapack import dtrtri
from scipy.special import logit

from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.inclusion import Inclusion
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import kernel

_MOVED = 0.02  # the change in a probability that keeps a run going
_WIDE = 0.01  # below this probability a column's prior variance is taken as the spike's

_Scalar = Annotated[Any, "1"]
_Vector = Annotated[Any, "row"]
_Matrix = Annotated[Any, "row column"]


class SampleSpace:
    """The candidates' Gram matrix, decomposed once, with the always-in columns projected out.

    In its eigenvectors a common spike variance is diagonal, and the few columns that the slab
    has claimed are a low-rank update, so no system is as large as the number of candidates.

    The regression is generalised least squares: `metric` multiplies (subject, k) by the inverse of
    the correlation that the levels give the subjects. The eigenvectors are orthonormal under it.
    They are kept as they are (`vectors`), times the metric (`weighted`), and that summed by unit.
    """

    def __init__(
        self, pool: CandidateMatrix, always: Array, metric: Callable[[Array], Array] = np.asarray
    ) -> None:
        self._pool, self._always, self._metric = pool, always, metric
        self.matrix = np.require(pool.matrix, np.float32, ["C", "W"])
        columns = self._project(pool.root[pool.index])
        values, vectors = np.linalg.eigh(columns.T @ metric(columns))
        kept = values > 1e-10 * values[-1]
        self.eigenvalues, self.vectors = (
            values[kept],
            columns @ (vectors[:, kept] / values[kept] ** 0.5),
        )
        self.weighted = np.ascontiguousarray(metric(self.vectors))
        self.by_unit = pool.by_unit(self.weighted)

    def _project(self, columns: Array) -> Array:
        weighted = self._metric(self._always).T
        return columns - self._always @ np.linalg.solve(weighted @ self._always, weighted @ columns)

    def least_squares(self, target: Array, columns: Array) -> tuple[Array, Array]:
        """The coefficients and fitted values of a few columns, with no penalty."""
        design = self._project(self._pool.by_subject(columns).astype(float).T)
        weighted = self._metric(design).T
        beta = np.linalg.lstsq(weighted @ design, weighted @ target)[0]
        return beta, design @ beta


class _Prior(NamedTuple):
    """Each column's `stated` log odds, whether it has the `shared` rate, and the variances."""

    stated: _Vector
    shared: _Vector
    spike: _Scalar
    slab: _Scalar


class _Columns(NamedTuple):
    """A `SampleSpace`, and the places of the few columns that the slab has claimed."""

    matrix: Annotated[Any, "column unit:float32"]
    eigenvalues: _Vector
    vectors: _Matrix
    weighted: _Matrix
    by_unit: _Matrix
    wide: Annotated[Any, "column:int64"]


def _slab_probabilities(beta: Any, odds: Any, prior: _Prior) -> list[Any]:
    """Each column's p and its prior variance beyond the spike's; and the sum of p where shared."""
    stated, shared, spike, slab = prior
    evidence = beta**2 * (1 / spike - 1 / slab) / 2 + pt.log(spike / slab) / 2
    chance = 1 / (1 + pt.exp(-(stated + shared * odds + evidence)))
    extra = pt.maximum(1 / ((1 - chance) / spike + chance / slab) - spike, 0)
    return [chance, extra, pt.dot(chance, shared)]


def _ridge(target: Any, noise: Any, spike: Any, extra: Any, columns: _Columns) -> tuple[Any, Any]:
    """``beta = D X' (noise I + X D X')^-1 target``, by Woodbury's identity, and the fitted values.

    D is `spike`, plus `extra` for the wide columns.
    """
    matrix, eigenvalues, vectors, metric_vectors, by_unit, wide = columns
    rotated, diagonal = pt.dot(target, metric_vectors), noise + spike * eigenvalues
    root = pt.sqrt(extra[wide])
    scaled = root[:, None] * pt.dot(matrix[wide].astype("float64"), by_unit)
    weighted = scaled / diagonal
    system = pt.eye(wide.shape[0]) + pt.dot(weighted, scaled.T)
    inner = pt.dot(pt.linalg.inv(system), pt.dot(weighted, rotated))
    dual = rotated / diagonal - pt.dot(inner, weighted)
    beta = pt.dot(matrix, pt.dot(by_unit, dual * spike).astype("float32")).astype("float64")
    return beta[wide].inc(root * inner), pt.dot(vectors, rotated - noise * dual)


@kernel
def slab_probabilities(beta: _Vector, odds: _Scalar, prior: _Prior) -> list[Any]:
    """`_slab_probabilities` at the start."""
    return _slab_probabilities(beta, odds, prior)


@kernel
def slab_update(
    old: _Vector,
    z: _Matrix,
    column: _Vector,
    before: _Vector,
    extra: _Vector,
    odds: _Scalar,
    prior: _Prior,
    columns: _Columns,
) -> list[Any]:
    """Refit one parameter's `old` values, given the other effects; `column` is its own of L^-1.

    Returns the new values, z as measured from them, beta, `_slab_probabilities`, and how many of
    the probabilities have moved from `before`.
    """
    noise = 1 / pt.dot(column, column)  # the effect's variance given the others
    beta, new = _ridge(old + noise * pt.dot(column, z), noise, prior.spike, extra, columns)
    found = _slab_probabilities(beta, odds, prior)
    moved = (pt.abs(found[0] - before) >= _MOVED).sum()
    return [new, z - column[:, None] * (new - old), beta, *found, moved]


class CandidateEffects:
    """The MAP of one parameter's candidate effects, from a start that has `columns` in."""

    def __init__(
        self,
        space: SampleSpace,
        inclusion: Inclusion,
        term_of: Array,
        spike: float,
        slab: float,
        columns: Array,
        beta: Array,
    ) -> None:
        self._space, self._inclusion, self.spike, self.slab = space, inclusion, spike, slab
        log_odds = inclusion.log_odds[term_of]
        shared = np.isnan(log_odds) * 1.0
        self._prior = _Prior(np.nan_to_num(log_odds), shared, np.array([spike]), np.array([slab]))
        self._count, self.beta = float(shared.sum()), np.zeros(len(term_of))
        self.beta[columns] = beta
        self.rate = (len(columns) + 0.5) / (len(term_of) + 1)
        self.probability, self._extra, self._total = slab_probabilities(
            self.beta, logit([self.rate]), self._prior
        )

    @property
    def threshold(self) -> float:
        """The size of coefficient at which p is one half, under the shared rate."""
        odds = np.log(self.slab / self.spike) / 2 - logit(self.rate)
        return float(np.sqrt(2 * max(odds, 0) / (1 / self.spike - 1 / self.slab)))

    def update(self, values: Array, z: Array, column: Array) -> tuple[Array, Array, bool]:
        """One EM step of `slab_update`; also says whether the probabilities have settled."""
        a, b, space, before = self._inclusion.a, self._inclusion.b, self._space, self.probability
        self.rate = min(
            max((float(self._total) + a - 1) / max(self._count + a + b - 2, 1), 1e-12), 1 - 1e-12
        )
        wide = (before > _WIDE).nonzero()[0]
        if not 0 < len(wide) <= len(values):
            most = len(values) if len(wide) else 1
            wide = np.sort(np.argpartition(-before, most - 1)[:most])
        columns = _Columns(
            space.matrix, space.eigenvalues, space.vectors, space.weighted, space.by_unit, wide
        )
        values, z, self.beta, self.probability, self._extra, self._total, moved = slab_update(
            values,
            z,
            column,
            before,
            self._extra,
            np.array([logit(self.rate)]),
            self._prior,
            columns,
        )
        return values, z, not moved


class SpikeAndSlab:
    """The candidates' part of the subjects' means, updated one parameter at a time.

    The prior ``-(FREEDOM log det Omega + tr(S Omega^-1)) / 2`` keeps Omega off zero.
    """

    FREEDOM = 3.0

    def __init__(
        self,
        population: PopulationModel,
        parts: Mapping[int, CandidateEffects],
        start: Array,
        variance: Array,
    ) -> None:
        """`start` is that part (param, 1, subject), and `variance` what it leaves of Omega."""
        self._random, self.parts, self.start = population.random, parts, start
        self._places = np.searchsorted(self._random, list(parts)).tolist()
        self._scatter, self._whiten = 0.01 * variance, np.eye(len(variance))
        self._freedom = self.FREEDOM * self._whiten

    def weigh_omega(self, chol: Array) -> Array:
        """Take note of Omega's factor; returns its prior's score, ``L^-1 S L^-T - FREEDOM I``."""
        self._whiten = whiten = dtrtri(chol[self._random], lower=1)[0]
        return (whiten * self._scatter @ whiten.T - self._freedom)[..., None]

    def update(self, values: Array, centre: Array) -> tuple[Array, bool]:
        """That part refitted to the conditional means of z, and whether the support has settled."""
        settled, values, z = True, values.copy(), centre[:, 0]
        for at, (param, part) in zip(self._places, self.parts.items(), strict=True):
            values[param, 0], z, same = part.update(values[param, 0], z, self._whiten[:, at].copy())
            settled &= same
        return values, settled
