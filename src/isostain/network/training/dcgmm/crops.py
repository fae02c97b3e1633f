"""Batches for the class network: crops under random scale, rotation and staining."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel
from isostain.color.density import make_density_lut
from isostain.color.hsd import to_hsd
from isostain.color.pixels import Bytes, Floats, Mask
from isostain.color.stains import NAMED_STAINS
from isostain.methods.dcgmm.model import Standardization
from isostain.simulation import Laboratory, Variation
from isostain.simulation.random_fields import sample_log_uniform
from isostain.tissue.sampling import Sample

_CROP_SIZE = 40
_CROPS_PER_IMAGE = 6  # they share one mixture, as the patches of a sample do
_ZOOM_RANGE = (0.8, 4.0)  # source pixels per crop pixel: 0.25 µm/px data covers 0.2 to 1, and 0.5 up to 2
_VARIATION = Variation(
    vectors=np.array(list(NAMED_STAINS["H&E"].values())),
    vector_std=0.03,
    stain_strength_std=0.175,
    residual_vector_std=0.03,
    residual_strength_std=0.1,
    strength_std=0.2,
    tone_std=0.1,
)


class Batch(NamedTuple):
    density: Floats  #: standardized, (images · crops, 1, size, size)
    colors: Floats  #: HSD, (images, 3, pixels)
    tissue: Floats  #: (images, pixels)


def sample_batch(samples: Sequence[Sample], image_count: int, rng: np.random.Generator) -> Batch:
    """Sample crops of `image_count` random `samples`, each under one random staining."""
    examples = [_sample_crops(samples[i], rng) for i in rng.integers(len(samples), size=image_count)]
    density, colors, tissue = (np.stack(arrays).astype(np.float32) for arrays in zip(*examples, strict=True))
    return Batch(density.reshape(-1, 1, _CROP_SIZE, _CROP_SIZE), colors, tissue)


def _sample_crops(sample: Sample, rng: np.random.Generator) -> tuple[Floats, Floats, Mask]:
    zoom = sample_log_uniform(rng, *_ZOOM_RANGE)
    # Each crop is centered on tissue, so that no mixture is left without pixels.
    centers = rng.integers(sample.tissue.size, size=64 * _CROPS_PER_IMAGE)
    centers = centers[np.argsort(~sample.tissue.ravel()[centers], kind="stable")[:_CROPS_PER_IMAGE]]
    angles = rng.uniform(0, 2 * np.pi, _CROPS_PER_IMAGE)
    density, tissue = _extract_rotated_crops(
        sample.patches, sample.tissue, make_density_lut(sample.white), centers, angles, zoom
    )
    density = Laboratory.random(rng, variation=_VARIATION).restain(density).clip(1e-4).T.copy()
    statistics = Standardization.from_density(density[:, tissue] if tissue.any() else density, sample.white)
    return (density.mean(axis=0) - statistics.mean) / statistics.deviation, to_hsd(density), tissue


@kernel
def _extract_rotated_crops(
    patches: Bytes, tissue: Mask, density_lut: Floats, centers: NDArray[np.int64], angles: Floats, zoom: float
) -> tuple[Floats, Mask]:
    """Sample nearest neighbors, as interpolating between two stains gives colors that the tissue lacks."""
    size = patches.shape[1]
    density = np.empty((len(angles) * _CROP_SIZE**2, 3), np.float32)
    is_tissue = np.empty(len(density), np.bool_)
    for crop, angle in enumerate(angles):
        patch, row, column = centers[crop] // size**2, centers[crop] // size % size, centers[crop] % size
        cos, sin = zoom * np.cos(angle), zoom * np.sin(angle)
        for i, j in np.ndindex(_CROP_SIZE, _CROP_SIZE):
            dy, dx = i - _CROP_SIZE / 2, j - _CROP_SIZE / 2
            y, x = abs(round(row + cos * dy + sin * dx)), abs(round(column - sin * dy + cos * dx))
            y, x = y % (2 * size - 2), x % (2 * size - 2)
            y, x = min(y, 2 * size - 2 - y), min(x, 2 * size - 2 - x)  # reflected at the patch's edges
            index = (crop * _CROP_SIZE + i) * _CROP_SIZE + j
            is_tissue[index] = tissue[patch, y, x]
            for channel in range(3):
                density[index, channel] = density_lut[channel, patches[patch, y, x, channel]]
    return density, is_tissue
