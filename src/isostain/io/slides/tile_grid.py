"""Read regions from an image stored as a grid of separately encoded tiles, strips or frames."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import pairwise, product
from math import ceil
from pathlib import Path
from threading import Lock

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from isostain.io.codecs.decoding import translate_tile_errors
from isostain.io.slides.base import Level, make_white_image

CACHE_BYTES = 24 * 2**20
CACHE_STRIP_ROWS = 1280
"""Strips span the slide's width, so their cache must hold all rows that one horizontal pass reads."""
_DOWNSAMPLE_BLOCK_SIZE = 2048  # the maximum width and height read from a finer level at once


@dataclass
class _CacheEntry:
    pixels: NDArray[np.uint8] | None = None
    lock: Lock = field(default_factory=Lock)


class TileGrid:
    """One level of a slide. `decode_tile(column, row)` returns a tile as RGB, with or without its padding.

    A tile for which `is_stored` is false is downsampled from the finer level, since scanners omit some that
    contain tissue. At level 0 it is white.
    """

    finer: tuple[TileGrid, float] | None = None  #: the finer level, and the downsample factor from it

    def __init__(
        self,
        path: Path,
        size: tuple[int, int],
        tile_shape: tuple[int, int],
        decode_tile: Callable[[int, int], NDArray[np.uint8]],
        is_stored: Callable[[int, int], bool],
    ) -> None:
        self.size, self.tile_shape = size, tile_shape
        self._path, self._decode_tile, self._is_stored = path, decode_tile, is_stored
        capacity = CACHE_BYTES // (tile_shape[0] * tile_shape[1] * 3)
        if tile_shape[0] >= size[0]:
            capacity = max(capacity, CACHE_STRIP_ROWS // tile_shape[1])
        self._get_cache_entry = lru_cache(capacity + 2)(lambda column, row: _CacheEntry())

    def read(self, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Read a region within the level into a new (height, width, 3) array."""
        tile_width, tile_height = self.tile_shape
        if (width, height) == self.tile_shape and x % tile_width == y % tile_height == 0:
            return np.require(self._read_tile(x // tile_width, y // tile_height), requirements="W")
        region = np.empty((height, width, 3), np.uint8)
        for top in range(y - y % tile_height, y + height, tile_height):
            for left in range(x - x % tile_width, x + width, tile_width):
                dx, dy = left - x, top - y
                block = region[max(dy, 0) : dy + tile_height, max(dx, 0) : dx + tile_width]
                # Only a partly used tile is likely to be read again.
                is_partial = block.shape[:2] != (tile_height, tile_width)
                read_tile = self._read_cached_tile if is_partial else self._read_tile
                pixels = read_tile(left // tile_width, top // tile_height)[max(-dy, 0) :, max(-dx, 0) :]
                block[:] = pixels[: block.shape[0], : block.shape[1]]
        return region

    def clear_cache(self) -> None:
        """Empty the cache."""
        self._get_cache_entry.cache_clear()

    def _read_cached_tile(self, column: int, row: int) -> NDArray[np.uint8]:
        entry = self._get_cache_entry(column, row)
        with entry.lock:
            if entry.pixels is None:
                entry.pixels = self._read_tile(column, row)
            return entry.pixels

    def _read_tile(self, column: int, row: int) -> NDArray[np.uint8]:
        width, height = self.tile_shape
        x, y = column * width, row * height
        if not self._is_stored(column, row):
            return self._downsample_from_finer(x, y)
        with translate_tile_errors(self._path, x, y):
            pixels = self._decode_tile(column, row)[:height, :width]
            if len(pixels) < min(height, self.size[1] - y) or pixels.shape[1] < min(width, self.size[0] - x):
                raise ValueError(f"it has only {pixels.shape[1]} × {pixels.shape[0]} pixels")
        return pixels

    def _downsample_from_finer(self, x: int, y: int) -> NDArray[np.uint8]:
        (width, height), pixels = self.tile_shape, make_white_image(*self.tile_shape)
        if self.finer is None:
            return pixels
        finer, factor = self.finer
        block_size = ceil(_DOWNSAMPLE_BLOCK_SIZE / factor)
        for top, left in product(range(0, height, block_size), range(0, width, block_size)):
            block = pixels[top : top + block_size, left : left + block_size]
            x0, y0 = round((x + left) * factor), round((y + top) * factor)
            x1 = min(round((x + left + block.shape[1]) * factor), finer.size[0])
            y1 = min(round((y + top + block.shape[0]) * factor), finer.size[1])
            if finer._has_stored_tiles(x0, y0, x1, y1):
                block = block[: ceil((y1 - y0) / factor), : ceil((x1 - x0) / factor)]
                source = Image.fromarray(finer.read(x0, y0, x1 - x0, y1 - y0))
                block[:] = np.asarray(source.resize((block.shape[1], block.shape[0]), Image.Resampling.BOX))
        return pixels

    def _has_stored_tiles(self, x0: float, y0: float, x1: float, y1: float) -> bool:
        """Return whether this level or a finer one stores a tile in the box, so that empty areas can be skipped."""
        x1, y1, (width, height) = min(x1, self.size[0]), min(y1, self.size[1]), self.tile_shape
        if x0 >= x1 or y0 >= y1:
            return False
        columns, rows = range(int(x0 / width), ceil(x1 / width)), range(int(y0 / height), ceil(y1 / height))
        if any(self._is_stored(*tile) for tile in product(columns, rows)):
            return True
        if self.finer is None:
            return False
        finer, factor = self.finer
        return finer._has_stored_tiles(x0 * factor, y0 * factor, x1 * factor, y1 * factor)


def link_levels(grids: Sequence[TileGrid], levels: Sequence[Level]) -> None:
    """Set `finer` on each of `grids` to the preceding grid."""
    for (finer, finer_level), (grid, level) in pairwise(zip(grids, levels, strict=True)):
        grid.finer = finer, level.downsample / finer_level.downsample


def sample_items[Item](items: Sequence[Item], count: int) -> list[Item]:
    """Return up to `count` of `items`, sampled with a fixed seed. A stride could align with a grid's rows."""
    return [items[index] for index in np.random.default_rng(0).permutation(len(items))[:count]]
