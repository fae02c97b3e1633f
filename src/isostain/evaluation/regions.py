"""The regions in which color is scored. They are found in the original, so they are the same for every method."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from isostain.color.density import compute_masked_density
from isostain.color.pixels import Bytes, ImageLike, Mask
from isostain.evaluation.color_metrics import as_mask, as_rgb
from isostain.nuclei.segment import find_nuclei
from isostain.nuclei.segmenters.frst import Frst
from isostain.tissue.classes import BACKGROUND, TISSUE
from isostain.tissue.sampling import sample_tissue
from isostain.tissue.sampling.overviews import screen_source
from isostain.tissue.sampling.sources import make_array_source
from isostain.tissue.stain_type import choose_stain

_BLOCK_SIZE = 4  # pixels are classified in averaged blocks, so that noise does not bias the selection
_MIN_EOSIN_DENSITY, _MAX_BACKGROUND_DENSITY = 0.15, 0.04  # optical density in the green channel
_NUCLEI_FRACTION = 0.15  # the darkest fraction of the tissue, used as a proxy for nuclei


class Regions(NamedTuple):
    """Masks (H, W). Any of them may be empty."""

    nuclei: Mask
    eosin: Mask
    background: Mask


def find_regions(
    image: ImageLike,
    *,
    mpp: float | None = None,
    nuclei: ArrayLike | None = None,
    eosin: ArrayLike | None = None,
    any_stain: bool = False,
) -> Regions:
    """Find the nuclei, eosin and background masks of an H&E image.

    Unless their mask is given, nuclei are found by `frst` at `mpp` µm/px. Without `mpp`, the 15% of the tissue
    with the highest red optical density is their proxy. Unless given, eosin is the pinker half of the other tissue.

    Parameters
    ----------
    image : (height, width, 3) array
    mpp : float, optional
    nuclei, eosin : (height, width) array of bool, optional
    any_stain : bool
        Treat another stain as if it were H&E.

    Raises
    ------
    UnmeasurableError
        If the image is not H&E.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> find_regions(phantom((256, 256)).image, mpp=0.5).eosin.shape
    (256, 256)
    """
    rgb = as_rgb(image)
    sample = sample_tissue([rgb], mpp=mpp)
    if not any_stain:
        choose_stain(sample.stain_probabilities, ["H&E"])
    blocks = average_blocks(rgb)
    (overview,) = screen_source(make_array_source(rgb))
    rows, columns = np.ogrid[: blocks.shape[0], : blocks.shape[1]]
    classes = overview.get_classes_at(_BLOCK_SIZE * rows, _BLOCK_SIZE * columns)
    density = compute_masked_density(blocks, np.ones(classes.shape, bool), sample.white)
    red, green, _ = density.reshape(3, *classes.shape)
    stained = (classes == TISSUE) & (green > _MIN_EOSIN_DENSITY)

    def upsample_mask(block_mask: Mask) -> Mask:
        widened = block_mask.repeat(_BLOCK_SIZE, 1)[:, : rgb.shape[1]]
        return np.ascontiguousarray(widened.repeat(_BLOCK_SIZE, 0)[: len(rgb)])

    if nuclei is None and mpp is None:
        nuclei = upsample_mask(_select_lowest(-red, stained, _NUCLEI_FRACTION))
    elif nuclei is None:
        nuclei = find_nuclei(rgb, Frst(), mpp, None, 1).mask
    nuclei = as_mask(nuclei, rgb)
    if eosin is None:
        non_nuclear = stained & (average_blocks(nuclei * np.uint8(255)) == 0)
        eosin = upsample_mask(_select_lowest(red / np.maximum(green, _MIN_EOSIN_DENSITY), non_nuclear, 0.5))
    background = (
        np.isin(classes, (BACKGROUND, TISSUE))
        & (np.abs(red) < _MAX_BACKGROUND_DENSITY)
        & (green < _MAX_BACKGROUND_DENSITY)
        & sample.has_background
    )
    return Regions(nuclei, as_mask(eosin, rgb), upsample_mask(background))


def _select_lowest(values: np.ndarray, mask: Mask, fraction: float) -> Mask:
    """Return the `fraction` of `mask` that has the lowest `values`."""
    candidates = np.sort(values[mask])
    return mask & (values <= candidates[int(fraction * len(candidates))]) if len(candidates) else mask


def average_blocks(pixels: Bytes) -> Bytes:
    """Downsample by averaging blocks of 4 × 4 pixels."""
    return np.array(Image.fromarray(pixels).reduce(_BLOCK_SIZE))
