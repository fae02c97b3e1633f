"""Histogram matching: a monotone spline gives each of red, green and blue the target's percentiles."""

from typing import ClassVar, NamedTuple

import numpy as np

from isostain.color.curves import apply_monotone_spline
from isostain.color.lut import ColorFunction
from isostain.color.pixels import Floats
from isostain.color.statistics import compute_percentiles, subsample_columns
from isostain.methods.base import Gain, Method
from isostain.tissue.sampling import Sample

_PERCENTS = np.array([1, 5, 10, 20, 30, 40, 50, 60, 70, 80, 90, 95, 98, 99.5])


class Percentiles(NamedTuple):
    densities: Floats  #: (3, percentiles)


class Histogram(Method[Percentiles], frozen=True, kw_only=True):
    profile_type = Percentiles
    any_stain: ClassVar[bool] = True

    max_gain: Gain = 4.0

    def measure(self, sample: Sample) -> Percentiles:
        return Percentiles(compute_percentiles(subsample_columns(sample.density), _PERCENTS))

    def match(self, source: Percentiles, target: Percentiles) -> ColorFunction:
        # Every spline starts at the white point, which has zero density.
        source_knots, target_knots = (
            np.hstack([np.zeros((3, 1)), profile.densities]) for profile in (source, target)
        )
        return lambda density: apply_monotone_spline(density, source_knots, target_knots, self.max_gain)
