"""Color statistics that are fast enough to compute for every tile. Colors are columns: (k, n)."""

import math
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain._shared.kernels import kernel
from isostain.color.pixels import Floats


def subsample_columns(colors: Floats, max_count: int = 16_384) -> Floats:
    """Return at most `max_count` evenly spaced columns. The step is odd, to avoid aliasing with the patch width."""
    step = math.ceil(colors.shape[1] / max_count) | 1
    return np.ascontiguousarray(colors[:, ::step])


def compute_percentiles(values: Floats, percents: ArrayLike) -> NDArray[np.float64]:
    """Compute nearest-rank percentiles along the last axis. NumPy's partition uses SIMD only for a single rank."""
    ranks = (np.asarray(percents) * ((values.shape[-1] - 1) / 100) + 0.5).astype(np.intp)
    ordered = np.partition(values, ranks) if ranks.size == 1 else np.sort(values)
    return ordered.take(ranks, axis=-1).astype(np.float64)


@kernel
def compute_moments(colors: Floats) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Compute the mean (3,) and covariance (3, 3) of `colors` (3, n)."""
    x = y = z = xx = xy = xz = yy = yz = zz = 0.0
    count = colors.shape[1]
    for i in range(count):
        a, b, c = np.float64(colors[0, i]), np.float64(colors[1, i]), np.float64(colors[2, i])
        x, y, z = x + a, y + b, z + c
        xx, xy, xz, yy, yz, zz = xx + a * a, xy + a * b, xz + a * c, yy + b * b, yz + b * c, zz + c * c
    mean, covariance = np.empty(3), np.empty((3, 3))
    mean[0], mean[1], mean[2] = x / count, y / count, z / count
    for i, row in enumerate(((xx, xy, xz), (xy, yy, yz), (xz, yz, zz))):
        for j in range(3):
            covariance[i, j] = row[j] / count - mean[i] * mean[j]
    return mean, covariance


def apply_matrix(matrix: NDArray[Any], colors: Floats) -> NDArray[np.float32]:
    """Compute `matrix @ colors` for shapes (k, 3) and (3, n) without BLAS, which would start its own threads."""
    return _multiply_columns(
        np.ascontiguousarray(matrix, np.float32), np.ascontiguousarray(colors, np.float32)
    )


@kernel
def _multiply_columns(matrix: NDArray[np.float32], colors: NDArray[np.float32]) -> NDArray[np.float32]:
    out = np.empty((len(matrix), colors.shape[1]), np.float32)
    for row in range(len(matrix)):
        a, b, c = matrix[row, 0], matrix[row, 1], matrix[row, 2]
        for i in range(colors.shape[1]):
            out[row, i] = a * colors[0, i] + b * colors[1, i] + c * colors[2, i]
    return out
