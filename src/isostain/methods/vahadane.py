"""Vahadane et al. (2016): the stains are the dictionary of a sparse, non-negative factorization of density."""

from typing import Annotated

import msgspec
import numpy as np

from isostain._shared.kernels import kernel
from isostain.color.pixels import Floats
from isostain.color.stains import MACENKO_VECTORS, Vectors, as_h_and_e
from isostain.color.statistics import subsample_columns
from isostain.methods.deconvolution import Deconvolution

_MAX_PIXELS = 4096
_MAX_ITERATIONS = 300
_TOLERANCE = 1e-4
_MIN_USAGE = 0.005


class Vahadane(Deconvolution, frozen=True, kw_only=True):
    sparsity: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.1

    def find_vectors(self, density: Floats) -> Vectors:
        density = subsample_columns(density, _MAX_PIXELS)
        vectors = _learn_dictionary(density, MACENKO_VECTORS.copy(), self.sparsity)
        usage = self.compute_concentrations(density, vectors).sum(axis=1)
        if usage.min() < _MIN_USAGE * usage.max():  # the direction of an unused vector is arbitrary
            vectors[:] = vectors[usage.argmax()]
        return as_h_and_e(vectors)

    def compute_concentrations(self, density: Floats, vectors: Vectors) -> Floats:
        return _solve_lasso(density, np.ascontiguousarray(vectors), self.sparsity)


@kernel
def _solve_lasso(density: Floats, vectors: Vectors, sparsity: float) -> Floats:
    """Compute each pixel's concentrations (2, n). With two stains, the non-negative lasso has a closed form."""
    overlap = min(
        vectors[0, 0] * vectors[1, 0] + vectors[0, 1] * vectors[1, 1] + vectors[0, 2] * vectors[1, 2], 0.9999
    )
    (a, b, c), (d, e, f) = vectors[0], vectors[1]
    out = np.empty((2, density.shape[1]), np.float32)
    for i in range(density.shape[1]):
        first = a * density[0, i] + b * density[1, i] + c * density[2, i] - sparsity
        second = d * density[0, i] + e * density[1, i] + f * density[2, i] - sparsity
        concentration = max(min((first - overlap * second) / (1 - overlap * overlap), first), 0.0)
        out[0, i], out[1, i] = concentration, max(second - overlap * concentration, 0.0)
    return out


@kernel
def _learn_dictionary(density: Floats, vectors: Vectors, sparsity: float) -> Vectors:
    """Alternate between sparse coding and updating each stain vector, until the vectors converge."""
    for _ in range(_MAX_ITERATIONS):
        concentrations = _solve_lasso(density, vectors, sparsity)
        max_change = 0.0
        for stain in range(2):
            red = green = blue = cross_term = 0.0
            for i in range(density.shape[1]):
                concentration = concentrations[stain, i]
                red, green, blue = (
                    red + concentration * density[0, i],
                    green + concentration * density[1, i],
                    blue + concentration * density[2, i],
                )
                cross_term += concentration * concentrations[1 - stain, i]
            fixed_vector = vectors[1 - stain]
            update = (
                max(red - cross_term * fixed_vector[0], 0.0),
                max(green - cross_term * fixed_vector[1], 0.0),
                max(blue - cross_term * fixed_vector[2], 0.0),
            )
            length = np.sqrt(update[0] ** 2 + update[1] ** 2 + update[2] ** 2)
            if length > 0:
                for channel in range(3):
                    max_change = max(max_change, abs(update[channel] / length - vectors[stain, channel]))
                    vectors[stain, channel] = update[channel] / length
        if max_change < _TOLERANCE:
            break
    return vectors
