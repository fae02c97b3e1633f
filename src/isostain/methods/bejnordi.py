"""Bejnordi et al. (2016): find nuclei by shape, then align each stain's chroma and density in HSD."""

from typing import Annotated, ClassVar, NamedTuple

import msgspec
import numpy as np

from isostain.color.curves import apply_monotone_spline
from isostain.color.gaussians import compute_chroma_deficit
from isostain.color.hsd import from_hsd, to_hsd
from isostain.color.lut import ColorFunction
from isostain.color.pixels import Floats, Mask
from isostain.color.statistics import apply_matrix, compute_moments, compute_percentiles, subsample_columns
from isostain.methods.base import Gain, Method, clip_gains
from isostain.nuclei.segmenters.frst import find_by_symmetry
from isostain.tissue.sampling import Sample, SamplingGrid

_PERCENTS = (1, 25, 50, 75, 99)
_DEFAULT_MPP = 0.6  # between samples, for an image of unknown scale
_MIN_PIXELS = 64  # in each class
_MIN_VARIANCE = 1e-4
_DEVIATION_FLOOR = (
    0.04,
    0.04,
    0.08,
)  # added to the class deviations, so that a uniform image is not split between classes


class ClassStatistics(NamedTuple):
    """The classes are hematoxylin, eosin and background; the last has no axis and no knots."""

    shares: Floats  #: (3,)
    means: Floats  #: (3, 3): of cx, cy and density
    deviations: Floats  #: (3, 3)
    angles: Floats  #: (2,): of the chroma's principal axis
    knots: Floats  #: (2, 2, 5): the chroma's percentiles, along that axis and across it


class Bejnordi(Method[ClassStatistics], frozen=True, kw_only=True):
    profile_type = ClassStatistics
    lut_size: ClassVar[int] = 52
    grid: ClassVar[SamplingGrid] = SamplingGrid(size=64, step=2, count=12, min_samples=128**2)

    background: Annotated[float, msgspec.Meta(gt=0, le=1)] = 0.2
    max_gain: Gain = 3.0

    def measure(self, sample: Sample) -> ClassStatistics:
        hsd = to_hsd(sample.density)
        masks = self._classify_pixels(sample)
        groups = [subsample_columns(hsd.compress(mask, axis=1)) for mask in masks]
        means, covariances = (np.array(moment) for moment in zip(*map(compute_moments, groups), strict=True))
        angles = np.array([_compute_principal_angle(covariance) for covariance in covariances[:2]])
        knots = [
            compute_percentiles(apply_matrix(_make_rotation(angle)[:2], group), _PERCENTS)
            for angle, group in zip(angles, groups, strict=False)
        ]
        counts = np.array([np.count_nonzero(mask) for mask in masks])
        deviations = np.sqrt(covariances.diagonal(axis1=1, axis2=2) + _MIN_VARIANCE)
        return ClassStatistics(counts / counts.sum(), means, deviations, angles, np.array(knots))

    def _classify_pixels(self, sample: Sample) -> tuple[Mask, Mask, Mask]:
        """Return non-empty masks of hematoxylin, eosin and background over the sample's tissue pixels."""
        red, green, blue = sample.density
        mean_density = (red + green + blue) / 3
        min_threshold, max_threshold = compute_percentiles(mean_density, (100 * _MIN_PIXELS / len(red), 25))
        background = mean_density <= min(max(self.background, min_threshold), max_threshold)
        strip = sample.patches.reshape(-1, *sample.patches.shape[2:])
        labels = find_by_symmetry(strip, sample.mpp or _DEFAULT_MPP, sample.white)
        nuclei = (labels > 0)[sample.tissue.reshape(labels.shape)] & ~background
        if (
            np.count_nonzero(nuclei) < _MIN_PIXELS
        ):  # at low magnification, nuclei are too small to detect by shape
            nuclei = red >= compute_percentiles(red, min(95, 100 - 100 * _MIN_PIXELS / len(red)))
        # The detector misses many nuclei, so pixels that absorb as much red as its nuclei are not taken for eosin.
        eosin = ~(nuclei | background) & (red < compute_percentiles(red[nuclei], 25))
        return nuclei, eosin if np.count_nonzero(eosin) >= _MIN_PIXELS else np.ones_like(eosin), background

    def match(self, source: ClassStatistics, target: ClassStatistics) -> ColorFunction:
        gains = clip_gains(target.deviations[:, 2] / source.deviations[:, 2], self.max_gain).astype(
            np.float32
        )
        source_means, target_means = (
            profile.means.astype(np.float32)[..., None] for profile in (source, target)
        )
        deviations = np.hypot(source.deviations, _DEVIATION_FLOOR).astype(np.float32)[..., None]
        priors = np.log(source.shares[:, None] / deviations.prod(axis=1), dtype=np.float32)
        deficit = compute_chroma_deficit(source.means[:2], target.means[:2]).astype(np.float32)[:, None]

        def map_density(density: Floats) -> Floats:
            hsd = to_hsd(density)
            logits = priors - (((hsd - source_means) / deviations) ** 2).sum(axis=1) / 2
            weights = np.exp(logits - logits.max(axis=0))
            total = weights[2] * hsd - weights[0] * deficit
            for stain in range(2):
                rotated = apply_matrix(_make_rotation(source.angles[stain]), hsd)
                rotated[:2] = _align_chroma(
                    rotated[:2], source.knots[stain], target.knots[stain], self.max_gain
                )
                rotated[2] = (rotated[2] - source_means[stain, 2]) * gains[stain] + target_means[stain, 2]
                total += weights[stain] * apply_matrix(_make_rotation(target.angles[stain]).T, rotated)
            return from_hsd(total / weights.sum(axis=0))

        return map_density


def _align_chroma(chroma: Floats, source: Floats, target: Floats, max_gain: float) -> Floats:
    """Match the percentiles, then restore the median if clipping the slope has shifted it."""
    middle = len(_PERCENTS) // 2
    aligned = apply_monotone_spline(
        np.hstack([source[:, [middle]], chroma], dtype=np.float32), source, target, max_gain
    )
    return aligned[:, 1:] + (target[:, [middle]] - aligned[:, :1]).astype(np.float32)


def _compute_principal_angle(covariance: Floats) -> float:
    """Return the angle of the principal axis nearer to cx, where the stains differ, so that it cannot flip."""
    angle = np.arctan2(2 * covariance[0, 1], covariance[0, 0] - covariance[1, 1]) / 2
    return float((angle + np.pi / 4) % (np.pi / 2) - np.pi / 4)


def _make_rotation(angle: float) -> Floats:
    """Return the matrix that rotates HSD chroma onto the axis at `angle`, and keeps the density."""
    cos, sin = np.cos(angle), np.sin(angle)
    return np.array([[cos, sin, 0], [-sin, cos, 0], [0, 0, 1]])
