"""Reinhard et al. (2001): give each CIELAB channel the target's mean and standard deviation."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, NamedTuple

import msgspec
import numpy as np

from isostain.color.lab import from_lab, to_lab
from isostain.color.lut import ColorFunction
from isostain.color.pixels import Floats
from isostain.color.statistics import compute_moments, subsample_columns
from isostain.errors import InputError
from isostain.methods.base import Gain, Method, clip_gains
from isostain.tissue.sampling import Sample

_Lightness = Annotated[float, msgspec.Meta(ge=0, le=100)]
_Chroma = Annotated[float, msgspec.Meta(ge=-128, le=128)]
_Deviation = Annotated[float, msgspec.Meta(gt=0, le=100)]

_MAX_PIXELS = 8192
_MIN_VARIANCE = 0.01


class LabMoments(NamedTuple):
    means: Floats  #: (3,): L*, a* and b*
    deviations: Floats  #: (3,)


class Reinhard(Method[LabMoments], frozen=True, kw_only=True):
    profile_type = LabMoments
    any_stain: ClassVar[bool] = True
    presets: ClassVar[Mapping[str, Mapping[str, Any]]] = {
        "tiatoolbox": {"white": 255, "protect_glass": False, "max_gain": 100, "patches": 512}
    }

    max_gain: Gain = 3.0
    target_means: tuple[_Lightness, _Chroma, _Chroma] | None = None
    target_deviations: tuple[_Deviation, _Deviation, _Deviation] | None = None

    def __post_init__(self) -> None:
        self.get_explicit_profile()

    def get_explicit_profile(self) -> LabMoments | None:
        if self.target_means is None and self.target_deviations is None:
            return None
        if self.target_means is None or self.target_deviations is None:
            raise InputError("target_means and target_deviations must be given together")
        return LabMoments(np.array(self.target_means), np.array(self.target_deviations))

    def measure(self, sample: Sample) -> LabMoments:
        means, covariance = compute_moments(
            to_lab(sample.density if self.patches else subsample_columns(sample.density, _MAX_PIXELS))
        )
        return LabMoments(means, np.sqrt(np.maximum(covariance.diagonal(), _MIN_VARIANCE)))

    def match(self, source: LabMoments, target: LabMoments) -> ColorFunction:
        gains = clip_gains(target.deviations / source.deviations, self.max_gain)
        scale, shift = np.array([gains, target.means - gains * source.means], np.float32)[..., None]
        return lambda density: from_lab(to_lab(density) * scale + shift)
