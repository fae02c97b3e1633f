"""Khan et al. (2014): a classifier finds each stain's pixels, and splines match the concentrations."""

from typing import Annotated, ClassVar, NamedTuple

import msgspec
import numpy as np

from isostain.color.curves import apply_monotone_spline
from isostain.color.lut import ColorFunction
from isostain.color.pixels import Floats
from isostain.color.stains import (
    MACENKO_VECTORS,
    Vectors,
    as_h_and_e,
    make_mixing_matrix,
    make_unmixing_matrix,
    normalize_vectors,
)
from isostain.color.statistics import apply_matrix, compute_percentiles, subsample_columns
from isostain.methods.base import Gain, Method
from isostain.methods.khan_classifier import Classifier, load_shipped_classifier
from isostain.tissue.sampling import Sample

_MAX_PIXELS = 8192
_PERCENTS = (5, 50, 95)
# A fixed threshold picks the same colors in every image, which leaves little to correct. So a class is limited
# to between these percentages of the tissue.
_MIN_PERCENT, _MAX_PERCENT = 20, 40
_SEPARATION = np.radians(30)
# Defines the plane of the stain vectors when both classes have the same color.
_PERTURBATION = 0.02 * (MACENKO_VECTORS[0] - MACENKO_VECTORS[1])
_END_KNOTS = np.array([[-8.0, 8.0]] * 2)  # fixed points, beyond the concentrations of any 8-bit color


class Landmarks(NamedTuple):
    vectors: Floats  #: (2, 3): hematoxylin, then eosin
    knots: Floats  #: (2, 9): each stain's percentiles among its own, background and other pixels, sorted


class Khan(Method[Landmarks], frozen=True, kw_only=True):
    profile_type = Landmarks
    lut_size: ClassVar[int] = 52

    threshold: Annotated[float, msgspec.Meta(ge=0.5, lt=1)] = 0.75
    max_gain: Gain = 3.0
    classifier: Classifier = msgspec.field(default_factory=load_shipped_classifier)

    def measure(self, sample: Sample) -> Landmarks:
        density = subsample_columns(sample.density, _MAX_PIXELS)
        probabilities = self.classifier.predict_probabilities(density)
        min_threshold, max_threshold = compute_percentiles(
            probabilities[:2], (100 - _MAX_PERCENT, 100 - _MIN_PERCENT)
        ).T
        stained = probabilities[:2] >= np.clip(self.threshold, min_threshold, max_threshold)[:, None]
        total_density = density.sum(axis=0)
        background = (probabilities[2] >= self.threshold) | (
            total_density <= compute_percentiles(total_density, _MIN_PERCENT)
        )
        vectors = _separate_vectors(
            np.array([density[:, mask].mean(axis=1, dtype=np.float64) for mask in stained])
        )
        knots = [
            [
                compute_percentiles(concentrations[group] if group.any() else concentrations, _PERCENTS)
                for group in (mask, background, ~(mask | background))
            ]
            for mask, concentrations in zip(
                stained, apply_matrix(make_unmixing_matrix(vectors)[:2], density), strict=True
            )
        ]
        return Landmarks(vectors, np.sort(np.reshape(knots, (2, -1))))

    def match(self, source: Landmarks, target: Landmarks) -> ColorFunction:
        unmix, remix = make_unmixing_matrix(source.vectors), make_mixing_matrix(target.vectors)
        source_knots, target_knots = (
            np.sort(np.hstack([_END_KNOTS, profile.knots])) for profile in (source, target)
        )

        def map_density(density: Floats) -> Floats:
            concentrations = apply_matrix(unmix, density)
            concentrations[:2] = apply_monotone_spline(
                concentrations[:2], source_knots, target_knots, self.max_gain
            )
            return apply_matrix(remix, concentrations)

        return map_density


def _separate_vectors(means: Floats) -> Vectors:
    """Rotate the classes' mean colors apart, within their plane, to the angle between pure stains.

    Each class contains both stains. With nearly parallel vectors, the splines could invert the contrast.
    """
    hematoxylin, eosin = normalize_vectors(means)
    bisector, normal = normalize_vectors(hematoxylin + eosin), hematoxylin - eosin + _PERTURBATION
    normal = normalize_vectors(normal - bisector * (normal @ bisector))
    parallel, perpendicular = np.cos(_SEPARATION / 2) * bisector, np.sin(_SEPARATION / 2) * normal
    return as_h_and_e(np.array([parallel + perpendicular, parallel - perpendicular]))
