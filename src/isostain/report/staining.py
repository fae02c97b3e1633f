"""Summarize the staining of an image or a slide as two colors, which depend little on the tissue's composition."""

import numpy as np

from isostain.color.pixels import Bytes, Floats
from isostain.errors import NoTissueError
from isostain.evaluation.color_metrics import as_rgb, median_colour
from isostain.evaluation.regions import Regions, find_regions
from isostain.evaluation.summary import compute_distances_from_median
from isostain.tissue.classes import TISSUE
from isostain.tissue.mask import TissueMask
from isostain.tissue.sampling.layout import sample_stratified
from isostain.tissue.sampling.sources import Source

COLOR_COLUMNS = tuple(f"{region}_{axis}" for region in ("nuclei", "eosin") for axis in "Lab")
_PATCH_SIZE, _PATCHES_PER_ROW = 96, 6


def measure_stain_colors(rgb: Bytes, regions: Regions) -> Floats:
    """Return (6,): the CIELAB colors of the nuclei and the eosin of `regions`."""
    if not regions.eosin.any():
        raise NoTissueError
    return np.hstack([median_colour(rgb, regions.nuclei), median_colour(rgb, regions.eosin)])


def sample_stain_colors(source: Source, tissue: TissueMask) -> Floats:
    """Measure the colors in full-resolution patches centered on tissue that is not pen, fold or blur."""
    centers = np.argwhere(tissue.kinds == TISSUE)
    if not len(centers):
        raise NoTissueError
    indices = np.resize(sample_stratified(len(centers), _PATCHES_PER_ROW**2), _PATCHES_PER_ROW**2)
    centers = ((centers[indices] + 0.5) * np.divide(tissue.shape, tissue.kinds.shape)).astype(np.intp)
    size = min(_PATCH_SIZE, *tissue.shape)
    origins = (centers - size // 2).clip(0, np.subtract(tissue.shape, size))
    patches = source.read_patches(*(origins.T[..., None] + np.arange(size)))
    mosaic = as_rgb(np.vstack([np.hstack(list(row)) for row in np.split(patches, _PATCHES_PER_ROW)]))
    return measure_stain_colors(mosaic, find_regions(mosaic, any_stain=True))


def compute_staining_distances(colors: np.ndarray) -> np.ndarray:
    """Return the ΔE of each row of `colors` (n, 6) from the median, as the root mean square over its two colors."""
    return compute_distances_from_median(colors) / np.sqrt(2)
