"""The spike-and-slab prior's share of the SAEM update (SAEMVS; Naveau et al. 2024).

``beta | delta ~ N(0, spike or slab)``, ``delta ~ Bernoulli(alpha)`` and ``alpha ~ Beta(a, b)``, on
standardised candidates. Each iteration finds the slab probabilities p, and then solves a ridge
regression of the subjects' conditional means with the penalties ``(1 - p) / spike + p / slab``.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

import numpy as np
import pytensor.tensor as pt
from scipy.special import logit

from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.population.inclusion import Inclusion
from pmnlme.population.population_model import PopulationModel
from pmnlme.runtime.arrays import Array, chunks
from pmnlme.runtime.compiler import kernel

_WIDE = 0.01  # below this probability a column's prior variance is taken as the spike's

_Scalar = Annotated[Any, "1"]
_Vector = Annotated[Any, "row"]
_Matrix = Annotated[Any, "row column"]


@dataclass(frozen=True)
class SampleSpace:
    """The candidates' Gram matrix, decomposed once, with the always-in columns projected out.

    In its eigenvectors a common spike variance is diagonal, and the few columns that the slab
    has claimed are a low-rank update, so no system is as large as the number of candidates.
    """

    matrix: Array  # (column, subject)
    always: Array  # an orthonormal basis (subject, k) of the columns that have no penalty
    eigenvalues: Array
    eigenvectors: Array

    @classmethod
    def of(cls, candidates: CandidateMatrix, always: Array) -> Self:
        """Through the smaller of the two Gram matrices."""
        matrix = np.require(candidates.matrix, np.float32, ["C", "W"])
        count, subjects = matrix.shape

        def project(rows: Array) -> Array:
            return rows - rows @ always @ always.T

        if subjects <= count:
            blocks = (matrix[part].astype(float) for part in chunks(count, subjects))
            gram = sum((x.T @ x for x in blocks), np.zeros((subjects, subjects)))
            values, vectors = np.linalg.eigh(project(project(gram).T))
        else:
            columns = project(matrix.astype(float))
            values, vectors = np.linalg.eigh(columns @ columns.T)
            vectors = columns.T @ (vectors / np.sqrt(np.abs(values) + 1e-300))
        kept = values > 1e-10 * values[-1]
        return cls(matrix, always, values[kept], np.ascontiguousarray(vectors[:, kept]))

    def least_squares(self, target: Array, columns: Array) -> tuple[Array, Array]:
        """The coefficients and fitted values of a few columns, with no penalty."""
        design = self.matrix[columns].astype(float).T
        design -= self.always @ (self.always.T @ design)
        beta = np.linalg.lstsq(design, target)[0]
        return beta, design @ beta


@kernel
def slab_probabilities(
    beta: _Vector, stated: _Vector, shared: _Vector, rate: _Scalar, spike: _Scalar, slab: _Scalar
) -> list[Any]:
    """Each column's p and its prior variance beyond the spike's; and the sum of p where `shared`.

    The prior log odds are `rate` for the columns that share it, and else those `stated`.
    """
    evidence = beta**2 * (1 / spike - 1 / slab) / 2 + pt.log(spike / slab) / 2
    chance = 1 / (1 + pt.exp(-(stated + shared * rate + evidence)))
    extra = pt.maximum(1 / ((1 - chance) / spike + chance / slab) - spike, 0)
    return [chance, extra, pt.dot(chance, shared)]


@kernel
def ridge(
    target: _Vector,
    noise: _Scalar,
    spike: _Scalar,
    wide: _Matrix,
    extra: _Vector,
    identity: _Matrix,
    matrix: Annotated[Any, "column subject:float32"],
    eigenvalues: _Vector,
    eigenvectors: _Matrix,
) -> list[Any]:
    """``beta = D X' (noise I + X D X')^-1 target``, by Woodbury's identity, and the fitted values.

    D is `spike`, plus `extra` for the columns `wide`. The two parts of beta come apart.
    """
    rotated, diagonal = pt.dot(target, eigenvectors), noise + spike * eigenvalues
    scaled = pt.sqrt(extra)[:, None] * pt.dot(wide, eigenvectors)
    weighted = scaled / diagonal
    inner = pt.dot(pt.linalg.inv(identity + pt.dot(weighted, scaled.T)), pt.dot(weighted, rotated))
    dual = rotated / diagonal - pt.dot(inner, weighted)
    narrow = pt.dot(matrix, pt.dot(eigenvectors, dual * spike).astype("float32"))
    return [
        narrow.astype("float64"),
        pt.sqrt(extra) * inner,
        pt.dot(eigenvectors, rotated - noise * dual),
    ]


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
        self._stated, self._shared = np.nan_to_num(log_odds), np.isnan(log_odds) * 1.0
        self._count, self.beta = self._shared.sum(), np.zeros(len(term_of))
        self.beta[columns] = beta
        self.rate = (len(columns) + 0.5) / (len(term_of) + 1)
        self._weigh()

    def _weigh(self) -> None:
        numbers = np.array([[logit(self.rate)], [self.spike], [self.slab]])
        self.probability, self._extra, self._total = slab_probabilities(
            self.beta, self._stated, self._shared, *numbers
        )

    @property
    def threshold(self) -> float:
        """The size of coefficient at which p is one half, under the shared rate."""
        odds = np.log(self.slab / self.spike) / 2 - logit(self.rate)
        return float(np.sqrt(2 * max(odds, 0) / (1 / self.spike - 1 / self.slab)))

    def update(self, target: Array, noise: float) -> tuple[Array, bool]:
        """One EM step; returns the fitted values, and whether the probabilities have settled."""
        a, b, space, before = self._inclusion.a, self._inclusion.b, self._space, self.probability
        self.rate = min(
            max((float(self._total) + a - 1) / max(self._count + a + b - 2, 1), 1e-12), 1 - 1e-12
        )
        wide = np.flatnonzero(before > _WIDE) if before.max() > _WIDE else before.argmax()[None]
        if len(wide) > len(target):
            wide = wide[np.argsort(-before[wide], kind="stable")[: len(target)]]
        self.beta, more, fitted = ridge(
            target,
            np.array([noise]),
            np.array([self.spike]),
            space.matrix[wide].astype(float),
            self._extra[wide],
            np.eye(len(wide)),
            space.matrix,
            space.eigenvalues,
            space.eigenvectors,
        )
        self.beta[wide] += more
        self._weigh()
        return fitted, bool(np.abs(self.probability - before).max() < 0.02)


class SpikeAndSlab:
    """The candidates' part of the subjects' means, updated one parameter at a time."""

    _FREEDOM = 3.0

    def __init__(
        self,
        population: PopulationModel,
        parts: Mapping[int, CandidateEffects],
        start: Array,
        variance: Array,
    ) -> None:
        """`start` is that part (param, 1, subject), and `variance` what it leaves of Omega."""
        self._population, self.parts, self.start = population, parts, start
        self._scatter = 0.01 * variance

    def update(self, values: Array, centre: Array, chol: Array) -> tuple[Array, bool]:
        """That part refitted to the conditional means of z, and whether the support has settled."""
        random, settled, values = self._population.random.tolist(), True, values.copy()
        whiten, z = np.linalg.inv(chol[random]), centre[:, 0]
        for param, part in self.parts.items():
            column, own = whiten[:, random.index(param)], values[param, 0]
            noise = 1 / (column @ column)  # the effect's variance given the others
            fitted, same = part.update(own + noise * column @ z, noise)
            z, settled = z - column[:, None] * (fitted - own), settled and same
            own[:] = fitted
        return values, settled

    def omega_prior(self, theta: Array) -> tuple[Array, Array, None]:
        """Derivatives of ``-(3 log det Omega + tr(S Omega^-1)) / 2``, which keeps it off zero."""
        population = self._population
        chol, random = population.unpack(theta)[1], population.random
        whiten, slope = np.linalg.inv(chol[random]), np.zeros(chol.shape)
        slope[random] = whiten.T @ (
            whiten * self._scatter @ whiten.T - self._FREEDOM * np.eye(len(random))
        )
        gradient = np.append(np.zeros(len(population.owner)), slope[population.entries])
        curvature = np.zeros(chol.shape)
        curvature[random] = 2 * (whiten**2).sum(axis=0)[:, None] * (whiten**2 @ self._scatter)
        return (
            gradient,
            -np.diag(np.append(np.zeros(len(population.owner)), curvature[population.entries])),
            None,
        )
