"""A LUT of every 8-bit color, which is faster than interpolation on a large slide."""

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel
from isostain._shared.threads import map_in_threads
from isostain.color.pixels import Bytes, Pixels
from isostain.maps.stain_map import PixelMap, StainMap

_COLOR_COUNT = 2**24
_CHUNK_SIZE = 256  # pixels per pass


class DenseLutMap(PixelMap):
    """Gives the same output as `mapping`, a `StainMap`, for 8-bit RGB. Uses 64 MiB."""

    def __init__(self, mapping: PixelMap, workers: int | None = None) -> None:
        self._lut = np.empty(_COLOR_COUNT, np.uint32)

        def fill_plane(red: int) -> None:
            colors = _make_color_plane(red)
            _store_colors(self._lut, colors.reshape(-1), mapping.apply(colors, 1).reshape(-1))

        map_in_threads(fill_plane, range(256), workers)

    def apply(self, pixels: Pixels, workers: int | None = None) -> Pixels:
        return _look_up_colors(self._lut, pixels.reshape(-1)).reshape(pixels.shape)


def choose_fastest_map(mapping: PixelMap, pixels: int, workers: int | None) -> PixelMap:
    """Return a `DenseLutMap` of `mapping` if the pixel count `pixels` amortizes building it, else `mapping`."""
    return (
        DenseLutMap(mapping, workers)
        if isinstance(mapping, StainMap) and pixels >= 4 * _COLOR_COUNT
        else mapping
    )


@kernel
def _compute_index(red: int, green: int, blue: int) -> np.uint32:
    """Return a color's LUT index, with bits interleaved so that similar colors share a cache line."""
    coarse = (red >> 1) << 17 | (green >> 1) << 10 | (blue >> 2) << 4
    return np.uint32(coarse | (red & 1) << 3 | (green & 1) << 2 | blue & 3)


@kernel
def _make_color_plane(red: int) -> Bytes:
    colors = np.empty((256, 256, 3), np.uint8)
    for green in range(256):
        for blue in range(256):
            colors[green, blue, 0], colors[green, blue, 1], colors[green, blue, 2] = red, green, blue
    return colors


@kernel
def _store_colors(lut: NDArray[np.uint32], colors: Bytes, mapped: Bytes) -> None:
    for i in range(0, len(colors), 3):
        packed = mapped[i] | mapped[i + 1] << 8 | mapped[i + 2] << 16
        lut[_compute_index(colors[i], colors[i + 1], colors[i + 2])] = packed


@kernel
def _look_up_colors(lut: NDArray[np.uint32], values: Bytes) -> Bytes:
    # Three short loops in place of one: two vectorize, and the other keeps many cache misses in flight.
    out, packed = np.empty_like(values), np.empty(_CHUNK_SIZE, np.uint32)
    for start in range(0, len(values), 3 * _CHUNK_SIZE):
        chunk, result = values[start : start + 3 * _CHUNK_SIZE], out[start : start + 3 * _CHUNK_SIZE]
        count = len(chunk) // 3
        for i in range(count):
            packed[i] = _compute_index(chunk[3 * i], chunk[3 * i + 1], chunk[3 * i + 2])
        for i in range(count):
            packed[i] = lut[packed[i]]
        for i in range(count):
            result[3 * i], result[3 * i + 1], result[3 * i + 2] = packed[i], packed[i] >> 8, packed[i] >> 16
    return out
