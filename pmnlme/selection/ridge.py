"""Ridge regression on many candidates, solved in sample space."""

import numpy as np

from pmnlme.likelihood.criteria import multiplicity
from pmnlme.population.candidate_matrix import CandidateMatrix
from pmnlme.runtime.arrays import Array, chunks


class SampleSpace:
    """The candidates' Gram matrix, decomposed once, with the always-in columns projected out.

    In its eigenvectors a common spike variance is diagonal, and the few columns that the slab
    has claimed are a low-rank update, so no system is as large as the number of candidates.
    """

    def __init__(self, pool: CandidateMatrix, always: Array) -> None:
        """`always` is an orthonormal basis (subject, k) of the columns that have no penalty."""
        self.pool, self.always = pool, always
        count, subjects = pool.matrix.shape
        if subjects <= count:
            gram = np.zeros((subjects, subjects))
            for part in chunks(count, subjects):
                block = pool.matrix[part].astype(float)
                gram += block.T @ block
            eigenvalues, axes = np.linalg.eigh(self.project(self.project(gram).T))
        else:
            columns = self.project(pool.matrix.astype(float))
            eigenvalues, axes = np.linalg.eigh(columns @ columns.T)
            axes = columns.T @ (axes / np.sqrt(np.abs(eigenvalues) + 1e-300))
        kept = eigenvalues > 1e-10 * eigenvalues[-1]
        self.eigenvalues, self.axes = eigenvalues[kept], axes[:, kept]

    def project(self, rows: Array) -> Array:
        """What the always-in columns leave of each row."""
        return rows - rows @ self.always @ self.always.T

    def solve(
        self, target: Array, noise: Array, spike: Array, wide: Array, extra: Array
    ) -> tuple[Array, Array]:
        """The coefficients (run, column) and fitted values (run, subject) of each run.

        Every coefficient has prior variance `spike` (run), and the columns `wide` have `extra`
        (run, k) more. `noise` (run) is the variance of the errors in `target`.
        """
        rotated = target @ self.axes
        diagonal = noise[:, None] + spike[:, None] * self.eigenvalues
        dual = rotated / diagonal
        scaled = np.sqrt(extra)[..., None] * (self.pool.matrix[wide] @ self.axes)
        weighted = scaled / diagonal[:, None]
        inner = np.linalg.solve(np.eye(len(wide)) + weighted @ scaled.mT, scaled @ dual[..., None])
        dual -= (inner.mT @ weighted)[:, 0]
        beta = self.pool.times(self.axes @ (dual * spike[:, None]).T).T
        beta[:, wide] += np.sqrt(extra) * inner[..., 0]
        return beta, (rotated - noise[:, None] * dual) @ self.axes.T

    def forward(self, target: Array, most: int, beyond: int = 2) -> Array:
        """The columns that forward selection on eBIC picks, run a little `beyond` its best."""
        count, subjects = self.pool.matrix.shape
        basis, chosen = self.always, list[int]()
        residual = self.project(target)
        left = self.pool.norms - (self.pool.times(basis) ** 2).sum(axis=1)
        scores = [subjects * np.log(residual @ residual + 1e-300)]
        while (
            len(chosen) < min(most, int(np.argmin(scores)) + beyond)
            and (left > 1e-4 * subjects).any()
        ):
            gain = self.pool.times(residual[:, None])[:, 0] ** 2 / left
            chosen.append(int(np.argmax(np.where(left > 1e-4 * subjects, gain, -1))))
            column = self.pool.matrix[chosen[-1]].astype(float)
            column -= basis @ (column @ basis)
            column /= np.linalg.norm(column)
            basis = np.column_stack([basis, column])
            residual = residual - column * (column @ residual)
            left -= self.pool.times(column[:, None])[:, 0] ** 2
            charge = len(chosen) * np.log(subjects) + multiplicity(count, len(chosen))
            scores.append(subjects * np.log(residual @ residual + 1e-300) + charge)
        return np.array(chosen, dtype=int)

    def least_squares(self, target: Array, columns: Array) -> tuple[Array, Array]:
        """The coefficients and fitted values of a few columns, with no penalty."""
        design = self.project(self.pool.matrix[columns].astype(float)).T
        beta = np.linalg.lstsq(design, target)[0]
        return beta, design @ beta
