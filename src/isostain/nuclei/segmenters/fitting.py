"""Fit an SCEM model to a segmenter's observations."""

from collections.abc import Sequence
from math import inf

import numpy as np
from scipy import ndimage

from isostain.color.pixels import Mask
from isostain.mrf.emissions import Emission
from isostain.mrf.model import Model
from isostain.nuclei.segmenters.base import Crop, ObservedCrop

_PATCH_BORDER = 5  # µm excluded from the fit, because nuclei are truncated there
_BAND_HEIGHT = 16  # rows; about the height of a nucleus
_TISSUE_WINDOW_RADIUS = 10  # µm
_MIN_TISSUE_FRACTION = 0.01  # within that window; background noise gives less


def fit_model[AnyEmission: Emission](
    model: Model[AnyEmission],
    observed_crops: Sequence[ObservedCrop],
    iterations: int,
    workers: int | None,
    max_sites: float = inf,
) -> Model[AnyEmission]:
    """Fit `model` to the crops. Several crops are stacked vertically, separated by their masked borders.

    If the mask has several times `max_sites` pixels, only evenly spaced horizontal bands are used.
    """
    masks = [_make_fitting_mask(crop) for crop, _ in observed_crops]
    observations = observed_crops[0].observations
    if len(observed_crops) > 1:
        border = min(round(_PATCH_BORDER / observed_crops[0].crop.mpp), -(-len(masks[0]) // 4))
        for mask in masks:
            mask[:border] = mask[-border:] = mask[:, :border] = mask[:, -border:] = False
        observations = np.concatenate([observed.observations for observed in observed_crops])
    mask = np.concatenate(masks)
    step = int(np.count_nonzero(mask) / max_sites)
    if step > 1:
        mask[::_BAND_HEIGHT] = False
        # With an even step, every band could fall on a patch border.
        rows = np.arange(len(mask)) // _BAND_HEIGHT % (step | 1) == 0
        observations, mask = observations[rows], mask[rows]
    return model.fit(observations, iterations=iterations, mask=mask, workers=workers)


def _make_fitting_mask(crop: Crop) -> Mask:
    """Mask tissue and its gaps. Open background would make the fit depend on how much of it was scanned."""
    height, width = crop.tissue.shape
    window = 2 * round(_TISSUE_WINDOW_RADIUS / 2 / crop.mpp) + 1
    near_tissue = (
        ndimage.uniform_filter(crop.tissue[::2, ::2].astype(np.float32), window) > _MIN_TISSUE_FRACTION
    )
    return ~crop.pen & near_tissue.repeat(2, axis=0).repeat(2, axis=1)[:height, :width]
