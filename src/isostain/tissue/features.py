"""The input features of the screening network: the color and texture of each block of 4 × 4 samples."""

import math

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel
from isostain.color.pixels import Bytes, flatten_pixels

BLOCK_SIZE = 4
FEATURE_COUNT = 16
MEAN, LIGHTEST, DARKEST = 0, 3, 6  #: the first index of each of these three RGB features
FLARE = 8  #: levels added before the logarithm, to suppress the noise of the darkest pixels
DENSITY_LUT = np.log((255 + FLARE) / (np.arange(256) + FLARE)).astype(np.float32)  #: of each 8-bit level
_OFFSET_MASK = 2**32 - 1


def compute_block_features(images: Bytes) -> NDArray[np.float32]:
    """Convert RGB `images` (n, height, width, 3) to features (n, 16, height / 4, width / 4).

    The height and width must be multiples of `BLOCK_SIZE`. The features are the mean, lightest and darkest color as
    optical densities; the variance of each channel, of red minus green and of blue minus green; the difference
    between horizontal neighbors; and the fraction of pure white pixels.
    """
    image_count, height, width, _ = images.shape
    out = np.empty((image_count, FEATURE_COUNT, height // BLOCK_SIZE, width // BLOCK_SIZE), np.float32)
    _fill_block_features(flatten_pixels(images), DENSITY_LUT, out)
    return out


@kernel
def _fill_block_features(values: Bytes, density_lut: NDArray[np.float32], out: NDArray[np.float32]) -> None:
    image_count, _, row_count, column_count = out.shape
    zero, pixel_weight = np.float32(0), np.float32(1 / BLOCK_SIZE**2)
    row_stride = 3 * BLOCK_SIZE * column_count
    for block in range(image_count * row_count * column_count):
        image = block // (row_count * column_count)
        row, column = block // column_count % row_count, block % column_count
        origin = BLOCK_SIZE * (block // column_count * row_stride + 3 * column)
        r = g = b = rr = gg = bb = rg = bg = gradient_sum = white_count = previous_green = zero
        lightest, darkest = 1 << 62, -1
        for pixel in range(BLOCK_SIZE**2):
            offset = origin + pixel // BLOCK_SIZE * row_stride + 3 * (pixel % BLOCK_SIZE)
            levels = values[np.uintp(offset)], values[np.uintp(offset + 1)], values[np.uintp(offset + 2)]
            red, green, blue = density_lut[levels[0]], density_lut[levels[1]], density_lut[levels[2]]
            r, g, b = r + red, g + green, b + blue
            rr, gg, bb = rr + red * red, gg + green * green, bb + blue * blue
            rg, bg = rg + red * green, bg + blue * green
            gradient_sum += abs(green - previous_green) * np.float32(pixel % BLOCK_SIZE > 0)
            previous_green = green
            darkness = 765 - np.intp(levels[0]) - np.intp(levels[1]) - np.intp(levels[2])
            white_count += np.float32(darkness == 0)
            # These keys sort by darkness, and hold the pixel's offset in their low bits.
            lightest, darkest = min(lightest, darkness << 32 | offset), max(darkest, darkness << 32 | offset)
        means = r, g, b = r * pixel_weight, g * pixel_weight, b * pixel_weight
        lightest_offset, darkest_offset = lightest & _OFFSET_MASK, darkest & _OFFSET_MASK
        for channel in range(3):
            out[image, MEAN + channel, row, column] = means[channel]
            out[image, LIGHTEST + channel, row, column] = density_lut[values[lightest_offset + channel]]
            out[image, DARKEST + channel, row, column] = density_lut[values[darkest_offset + channel]]
        rr, gg, bb = rr * pixel_weight - r * r, gg * pixel_weight - g * g, bb * pixel_weight - b * b
        rg, bg = rg * pixel_weight - r * g, bg * pixel_weight - b * g
        variances = rr, gg, bb, rr + gg - rg - rg, bb + gg - bg - bg
        for feature in range(5):  # the fourth root spreads out the faint textures of background and ink
            out[image, 9 + feature, row, column] = math.sqrt(math.sqrt(max(variances[feature], zero)))
        out[image, 14, row, column] = math.sqrt(gradient_sum * pixel_weight)
        out[image, 15, row, column] = white_count * pixel_weight
