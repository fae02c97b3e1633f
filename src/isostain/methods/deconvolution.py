"""The base of Ruifrok, Macenko and Vahadane: unmix two stains, rescale each, and remix with the target vectors."""

from typing import Annotated, NamedTuple

import msgspec
import numpy as np

from isostain.color.lut import ColorFunction
from isostain.color.pixels import Floats
from isostain.color.stains import Stains, Vectors, make_mixing_matrix, make_unmixing_matrix
from isostain.color.statistics import apply_matrix, compute_moments, compute_percentiles, subsample_columns
from isostain.errors import InputError
from isostain.methods.base import Gain, Method, clip_gains
from isostain.tissue.sampling import Sample

StainsOption = str | tuple[float | tuple[float, ...], ...]
_Concentration = Annotated[float, msgspec.Meta(gt=0, le=20)]

_MIN_CONCENTRATION = 0.01
_DARK_SLOPE = 0.2  # the slope of the compression curve above the optical density `darkest`
_RIDGE = 1e-3  # keeps the residual coefficient of a nearly absent stain near 0


class StainProfile(NamedTuple):
    vectors: Floats  #: (2, 3): hematoxylin, then eosin
    maxima: Floats  #: (2,): a high percentile of each stain's concentration
    tints: Floats  #: (2,): the residual per unit concentration of each stain


class Deconvolution(Method[StainProfile], frozen=True, kw_only=True):
    profile_type = StainProfile

    percentile: Annotated[float, msgspec.Meta(ge=50, le=100)] = 99.0
    max_gain: Gain = 4.0
    keep_residual: bool = True
    darkest: Annotated[float, msgspec.Meta(gt=0, le=6)] = 2.3
    target_stains: StainsOption | None = None
    target_maxima: tuple[_Concentration, _Concentration] | None = None

    def __post_init__(self) -> None:
        self.get_explicit_profile()

    def find_vectors(self, density: Floats) -> Vectors:
        """Estimate hematoxylin and eosin, as unit rows, from the optical density (3, n) of tissue."""
        raise NotImplementedError

    def compute_concentrations(self, density: Floats, vectors: Vectors) -> Floats:
        """Compute the concentrations (2, n) from which the maxima are taken; by default, by least squares."""
        return apply_matrix(make_unmixing_matrix(vectors)[:2], density)

    def get_explicit_profile(self) -> StainProfile | None:
        if self.target_stains is None and self.target_maxima is None:
            return None
        if self.target_stains is None or self.target_maxima is None:
            raise InputError("target_stains and target_maxima must be given together")
        return StainProfile(parse_stain_pair(self.target_stains), np.array(self.target_maxima), np.zeros(2))

    def measure(self, sample: Sample) -> StainProfile:
        # Neighboring pixels are correlated, so a third of them is enough, unless `patches` is set.
        max_count = min(max(sample.density.shape[1] // 3 + 1, 4096), 16_384)
        density = sample.density if self.patches else subsample_columns(sample.density, max_count)
        max_density = np.maximum(np.maximum(density[0], density[1]), density[2])
        is_reliable = max_density <= self.darkest
        if (reliable_count := np.count_nonzero(is_reliable)) == len(max_density):
            vectors = self.find_vectors(density)
        else:
            if 2 * reliable_count <= len(max_density):  # always keep the pixels up to the median
                is_reliable = max_density <= compute_percentiles(max_density, 50)
            density = self._compress_density(density)
            vectors = self.find_vectors(density.compress(is_reliable, axis=1))
        maxima = compute_percentiles(self.compute_concentrations(density, vectors), self.percentile)
        return StainProfile(
            vectors, np.maximum(maxima, _MIN_CONCENTRATION), _regress_residual(density, vectors)
        )

    def match(self, source: StainProfile, target: StainProfile) -> ColorFunction:
        gains = clip_gains(target.maxima / source.maxima, self.max_gain)
        hematoxylin_gain, eosin_gain = gains.tolist()
        residual_row = [*(target.tints * gains - source.tints), 1] if self.keep_residual else [0, 0, 0]
        gain_matrix = [[hematoxylin_gain, 0, 0], [0, eosin_gain, 0], residual_row]
        mixing, unmixing = make_mixing_matrix(target.vectors), make_unmixing_matrix(source.vectors)
        matrix = (mixing @ gain_matrix @ unmixing).astype(np.float32)

        def map_density(density: Floats) -> Floats:
            compressed = apply_matrix(matrix, self._compress_density(density))
            inverse_slope = 1 / _DARK_SLOPE  # undo the compression
            return np.maximum(compressed, compressed * inverse_slope + self.darkest * (1 - inverse_slope))

        return map_density

    def _compress_density(self, density: Floats) -> Floats:
        """Reduce the slope above `darkest`, where optical density is mostly noise."""
        return np.minimum(density, density * _DARK_SLOPE + self.darkest * (1 - _DARK_SLOPE))


def _regress_residual(density: Floats, vectors: Vectors) -> Floats:
    """Return the ridge regression coefficients (2,) of the residual (r) on the concentrations (h and e)."""
    unmixing = make_unmixing_matrix(vectors)
    mean, covariance = compute_moments(subsample_columns(density, 4096))
    second_moments = unmixing @ (covariance + mean * mean[:, None]) @ unmixing.T
    (hh, he, hr), (_, ee, er), _ = second_moments.tolist()
    hh, ee = hh + _RIDGE, ee + _RIDGE
    return np.array([hr * ee - er * he, er * hh - hr * he]) / (hh * ee - he * he)  # Cramer's rule


def parse_stain_pair(stains: StainsOption) -> Vectors:
    vectors = Stains.from_value(stains).vectors
    if len(vectors) != 2:
        raise InputError(f"expected two stain vectors (hematoxylin, then eosin), got {len(vectors)}")
    return vectors
