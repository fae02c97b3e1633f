"""Detect and convert samples that a codec returns as YCbCr."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isostain.color.pixels import get_full_scale

# Full-range ITU-R BT.601, as used by TIFF, DICOM and JPEG 2000. Rows: Y, Cb, Cr.
_RGB_FROM_YCBCR = np.array([[1, 1, 1], [0, -0.344136, 1.772], [1.402, -0.714136, 0]], np.float32)
# Pale RGB misread as YCbCr converts to 1.5 to 1.7 times full scale. Codec overshoot is smaller and rare.
_MAX_OVERSHOOT, _MAX_OUT_OF_GAMUT_FRACTION = 1.2, 0.05


def ycbcr_to_rgb(samples: NDArray[Any]) -> NDArray[Any]:
    """Convert the first three channels of (H, W, 3 or more) integer `samples` from YCbCr to RGB."""
    rgb = samples.copy()
    rgb[..., :3] = np.rint(_convert_unclipped(samples)).clip(0, get_full_scale(samples.dtype))
    return rgb


def could_be_ycbcr(tiles: Iterable[NDArray[Any]]) -> bool:
    """Return whether `tiles`, read as YCbCr, lie within the RGB gamut. Writers often tag RGB data as YCbCr."""
    out_of_gamut_count = pixel_count = 0
    for tile in tiles:
        max_channel = _convert_unclipped(tile[::4, ::4]).max(axis=2)
        out_of_gamut_count += int(np.count_nonzero(max_channel > _MAX_OVERSHOOT * get_full_scale(tile.dtype)))
        pixel_count += max_channel.size
    return out_of_gamut_count <= _MAX_OUT_OF_GAMUT_FRACTION * pixel_count


def _convert_unclipped(samples: NDArray[Any]) -> NDArray[np.float32]:
    chroma_offset = np.array([0, 1, 1], np.float32) * ((get_full_scale(samples.dtype) + 1) // 2)
    return (samples[..., :3] - chroma_offset) @ _RGB_FROM_YCBCR
