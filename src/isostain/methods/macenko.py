"""Macenko et al. (2009): the stains are the extreme directions in the plane that best fits the densities."""

import math
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar

import msgspec
import numpy as np

from isostain.color.pixels import Floats
from isostain.color.stains import MACENKO_VECTORS, Vectors, as_h_and_e
from isostain.color.statistics import apply_matrix, compute_moments, compute_percentiles
from isostain.methods.deconvolution import Deconvolution

_MIN_DENSE_PIXELS = 100
_STANDARD = {"target_stains": MACENKO_VECTORS.tolist(), "target_maxima": (1.9705, 1.0308)}


class Macenko(Deconvolution, frozen=True, kw_only=True):
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "standard": _STANDARD,
        # torchstain divides level + 1 by 240; we divide it by white + 1.
        "torchstain": {
            **_STANDARD,
            "white": 239,
            "protect_glass": False,
            "keep_residual": False,
            "max_gain": 100,
            "patches": 512,
            "least_kept": 0,
            "darkest": 6,
        },
    }

    alpha: Annotated[float, msgspec.Meta(ge=0, lt=50)] = 1.0
    beta: Annotated[float, msgspec.Meta(ge=0, le=2)] = 0.15
    least_kept: Annotated[float, msgspec.Meta(ge=0, le=1)] = 0.4

    def find_vectors(self, density: Floats) -> Vectors:
        min_density = np.minimum(np.minimum(density[0], density[1]), density[2])
        min_count = min(max(self.least_kept * len(min_density), _MIN_DENSE_PIXELS), len(min_density))
        dense = min_density >= self.beta
        if np.count_nonzero(dense) < min_count:
            dense = min_density >= compute_percentiles(min_density, 100 - 100 * min_count / len(min_density))
        density = density.compress(dense, axis=1)
        mean, covariance = compute_moments(density)
        plane = np.linalg.eigh(covariance)[1].T[:0:-1]
        # Rotate the axes so that the first is the mean direction, and no angle wraps around.
        rotation = math.atan2(*(plane @ mean).tolist()[::-1])
        axes = (
            np.array([[math.cos(rotation), math.sin(rotation)], [-math.sin(rotation), math.cos(rotation)]])
            @ plane
        )
        x, y = apply_matrix(axes, density)
        extremes = compute_percentiles(np.arctan2(y, x), (self.alpha, 100 - self.alpha)).tolist()
        return as_h_and_e(np.array([[math.cos(angle), math.sin(angle)] for angle in extremes]) @ axes)
