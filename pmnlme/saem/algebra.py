"""Small matrices, one for each subject, as PyTensor operations. Axes are (row, column, subject).

With the subjects last, a product is a few long vector operations. PyTensor's own batched products
and factorisations call LAPACK for each subject, which at these sizes runs ten times slower, and
they take half a minute to compile where these take two seconds.
"""

from typing import Annotated, Any

import numba
import numpy as np
import pytensor.tensor as pt
from pytensor.graph import Apply

from pmnlme.runtime.arrays import Array
from pmnlme.runtime.compiler import NumbaOp

# The shapes of a kernel's arguments. A 1 is an axis that broadcasts.
Number = Annotated[Any, "1 1 1"]
Vector = Annotated[Any, "row 1 1"]  # one for all subjects
Matrix = Annotated[Any, "row column 1"]
Vectors = Annotated[Any, "row 1 subject"]  # one for each subject
Matrices = Annotated[Any, "row column subject"]
Draws = Annotated[Any, "row chain subject"]  # a vector for each chain of each subject
PerChain = Annotated[Any, "1 chain subject"]

ARRAY, _INDEX = (
    numba.types.Array(kind, ndim, "C", readonly=True)
    for kind, ndim in ((numba.float64, 3), (numba.int64, 1))
)


def _product(left: Array, right: Array, onto: Array, flags: Array) -> Array:
    turn_left, turn_right, total, sign = flags[0], flags[1], flags[2], flags[3]
    rows, inner = left.shape[turn_left], left.shape[1 - turn_left]
    columns, count = right.shape[1 - turn_right], right.shape[2]
    kept = 1 if total else count
    out, each, shape = np.empty((rows, columns, kept)), np.empty(count), onto.shape
    for i in range(rows):
        for j in range(columns):
            for n in range(count):
                each[n] = 0.0
            for k in range(inner):
                a, c = k if turn_left else i, j if turn_right else k
                b, d = i + k - a, j + k - c
                shared = left[a, b, 0]
                if left.shape[2] == count:
                    for n in range(count):
                        each[n] += left[a, b, n] * right[c, d, n]
                elif shared != 0:
                    for n in range(count):
                        each[n] += shared * right[c, d, n]
            for n in range(kept, count):
                each[0] += each[n]
            a, b, own = i * (shape[0] > 1), j * (shape[1] > 1), int(shape[2] > 1)
            for n in range(kept):
                out[i, j, n] = onto[a, b, n * own] + sign * each[n]
    return out


def _by_subject(values: Array, bounds: Array) -> Array:
    out = np.empty((values.shape[0], values.shape[1], len(bounds) - 1))
    for i in range(values.shape[0]):
        for j in range(values.shape[1]):
            for n in range(len(bounds) - 1):
                total = 0.0
                for row in range(bounds[n], bounds[n + 1]):
                    total += values[i, j, row]
                out[i, j, n] = total
    return out


def _cholesky(matrix: Array) -> tuple[Array, Array]:
    size, _, count = matrix.shape
    factor, inverse = np.empty(matrix.shape), np.empty(matrix.shape)
    for n in range(count):
        for i in range(size):
            for j in range(size):
                left = matrix[i, j, n]
                for k in range(min(i, j)):
                    left -= factor[i, k, n] * factor[j, k, n] if j <= i else 0.0
                if j < i:
                    factor[i, j, n] = left / factor[j, j, n]
                else:
                    # Rounding may leave nothing of a pivot that is positive.
                    factor[i, j, n] = np.sqrt(max(left, 1e-14 * matrix[i, i, n])) if j == i else 0.0
            for j in range(size):
                left = 1.0 if j == i else 0.0
                for k in range(j, i):
                    left -= factor[i, k, n] * inverse[k, j, n]
                inverse[i, j, n] = left / factor[i, i, n]
    return factor, inverse


class _Product(NumbaOp):
    __props__, routine, signature = (), _product, (ARRAY, ARRAY, ARRAY, _INDEX)

    def make_node(self, left: Any, right: Any, onto: Any, flags: Any) -> Apply:
        turn_left, turn_right, total, _ = flags.data.tolist()
        rows, columns = left.type.shape[turn_left], right.type.shape[1 - turn_right]
        shape = rows, columns, 1 if total else right.type.shape[2]
        return Apply(self, [left, right, onto, flags], [pt.tensor(dtype="float64", shape=shape)])


class _BySubject(NumbaOp):
    __props__, routine, signature = (), _by_subject, (ARRAY, _INDEX)

    def make_node(self, values: Any, bounds: Any) -> Apply:
        return Apply(self, [values, bounds], [values.type()])


class _Cholesky(NumbaOp):
    __props__, routine, signature = (), _cholesky, (ARRAY,)

    def make_node(self, matrix: Any) -> Apply:
        return Apply(self, [matrix], [matrix.type(), matrix.type()])


def product(
    left: Any, right: Any, turn: str = "", *, total: bool = False, onto: Any = None, sign: int = 1
) -> Any:
    """Each subject's ``onto + sign left @ right``; one `left` or `onto` may serve them all.

    `turn` says what is transposed: "left", "right" or "both". With `total` the subjects' products
    are added up.
    """
    flags = np.array([turn in ("left", "both"), turn in ("right", "both"), total, sign])
    onto = pt.constant(np.zeros((1, 1, 1))) if onto is None else onto
    return _Product()(left, right, onto, pt.constant(flags))


def by_subject(values: Any, bounds: Any) -> Any:
    """Add up the observations on the last axis, of which subject n has ``bounds[n:n + 2]``."""
    return _BySubject()(values, bounds)


def cholesky(matrix: Any) -> tuple[Any, Any]:
    """Each subject's lower Cholesky factor, and the inverse of that."""
    return _Cholesky()(matrix)
