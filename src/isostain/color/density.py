"""Optical density: the negative natural logarithm of each channel's transmittance relative to the white point.

One level is added to the pixel and to the white point, so that black has a finite density.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain._shared.kernels import kernel
from isostain.color.pixels import Bytes, Floats, Mask, flatten_pixels

DEFAULT_WHITE_LEVEL = 244.0  # of the background, in a typical scan
_LEVELS = np.arange(256, dtype=np.float32)


def to_density(levels: Floats, white: ArrayLike) -> Floats:
    """Convert `levels` to optical density under the white point `white`. Both are from 0 to 255, and broadcast."""
    return np.log(np.add(white, 1, dtype=np.float32) / np.add(levels, 1, dtype=np.float32))


def from_density(density: Floats, white: ArrayLike) -> Floats:
    """Invert `to_density`. The result is not clipped, but stays finite."""
    return np.add(white, 1, dtype=np.float32) * to_transmittance(density) - 1


def to_transmittance(density: Floats) -> Floats:
    """Convert optical density to transmittance, which is capped at e²."""
    return np.exp(np.minimum(-density, 2))


def make_density_lut(white: Floats) -> NDArray[np.float32]:
    """Tabulate the optical density (3, 256) of each 8-bit level under the white point `white` (3,)."""
    return to_density(_LEVELS, white[:, None]).astype(np.float32, copy=False)


def compute_masked_density(pixels: Bytes, where: Mask, white: Floats) -> Floats:
    """Return the optical density (3, m) of the 8-bit `pixels` at which the mask `where` is true."""
    out = np.empty((3, np.count_nonzero(where)), np.float32)
    _gather_density(flatten_pixels(pixels[..., :3]), where.ravel(), make_density_lut(white), out)
    return out


@kernel
def _gather_density(pixels: Bytes, tissue: Mask, lut: Floats, out: Floats) -> None:
    count = 0
    for i in range(len(tissue)):
        if count < out.shape[1]:  # always write, and advance only on tissue: a branch would mispredict
            for channel in range(3):
                out[channel, count] = lut[channel, pixels[3 * i + channel]]
            count += tissue[i]
