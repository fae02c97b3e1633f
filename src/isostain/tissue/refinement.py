"""Refine the block classes of a screening to pixels."""

import numpy as np
from scipy import ndimage

from isostain.color.pixels import Bytes, Mask
from isostain.tissue.classes import BACKGROUND, PEN, TISSUE
from isostain.tissue.features import BLOCK_SIZE
from isostain.tissue.screening import Screening, find_stained_pixels, is_tissue

_MIN_PEN_WIDTH_UM = 36  # a narrower region of "pen" in tissue is more often pigment, blood or dark nuclei


def refine_screening(image: Bytes, screening: Screening, mpp: float, gap_mm2: float) -> Bytes:
    """Return the class of each pixel of the screened RGB `image`, which has `mpp` µm/px."""
    block_classes = _remove_pen_specks(screening.block_classes, BLOCK_SIZE * mpp)
    classes = block_classes.repeat(BLOCK_SIZE, axis=0).repeat(BLOCK_SIZE, axis=1)
    filled = fill_gaps(
        is_tissue(classes) & find_stained_pixels(image, screening.white), 1e6 * gap_mm2 / mpp**2
    )
    classes[is_tissue(classes) & ~filled] = BACKGROUND
    classes[(classes == BACKGROUND) & filled] = TISSUE
    return classes


def fill_gaps(mask: Mask, max_area: float) -> Mask:
    """Fill the holes of `mask` that have fewer than `max_area` pixels and do not touch its edge."""
    labels, _ = ndimage.label(~mask)
    is_enclosed = np.bincount(labels.ravel()) < max_area
    is_enclosed[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = False
    return mask | is_enclosed[labels]


def _remove_pen_specks(block_classes: Bytes, block_size_um: float) -> Bytes:
    """Relabel as tissue the pen regions that touch tissue and are narrower than `_MIN_PEN_WIDTH_UM`."""
    if not (pen := block_classes == PEN).any():
        return block_classes
    eroded = ndimage.minimum_filter(pen, max(round(_MIN_PEN_WIDTH_UM / block_size_um), 2), mode="nearest")
    pen_labels, _ = ndimage.label(pen, np.ones((3, 3)))
    is_wide, touches_tissue = (
        np.bincount(pen_labels[mask], minlength=pen_labels.max() + 1) > 0
        for mask in (eroded, ndimage.maximum_filter(is_tissue(block_classes), 3))
    )
    return np.where(pen & (touches_tissue & ~is_wide)[pen_labels], np.uint8(TISSUE), block_classes)
