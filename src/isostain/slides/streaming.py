"""Stream a slide through a map into a pyramid, in one pass and constant memory.

Each thread renders a block of 4 × 4 tiles, and returns the encoded level-0 tiles, the level-1 tile that they
downsample to, and a patch of level 2. The calling thread writes the tiles and builds higher levels from the patches.
"""

from collections.abc import Iterator
from contextlib import closing
from functools import lru_cache
from itertools import islice, product
from math import ceil
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel
from isostain._shared.threads import imap_in_threads
from isostain._shared.type_aliases import Progress
from isostain.color.pixels import Bytes, Pixels, flatten_pixels
from isostain.io import Slide
from isostain.io.slides.pyramid_writer import LEVEL_FACTOR, PyramidLayout, PyramidWriter
from isostain.maps.dense_lut import choose_fastest_map
from isostain.maps.stain_map import PixelMap
from isostain.slides.mapping import read_mapped_region

Color = tuple[int, int, int]


class _Tile(NamedTuple):
    level: int
    column: int
    row: int
    data: bytes
    blank: bool


def choose_tile_size(slide: Slide) -> int:
    """Return the source's tile size if it is usable, so that each stored tile is decoded once; otherwise 256."""
    tile_size = slide.tile_size or 0
    return tile_size if 200 <= tile_size <= 1024 and tile_size % 16 == 0 else 256


def stream_pyramid(
    slide: Slide,
    mapping: PixelMap,
    writer: PyramidWriter,
    layout: PyramidLayout,
    workers: int | None,
    progress: Progress | None,
) -> None:
    """Map `slide`, and pass every tile of every level to `writer`."""
    if slide.tile_size:  # tiles cached while measuring are scattered, but cached strips will be reused
        slide.clear_cache()
    renderer = _BlockRenderer(
        slide, choose_fastest_map(mapping, layout.width * layout.height, workers), layout
    )
    block_size = LEVEL_FACTOR * layout.tile_size
    column_count, row_count = ceil(layout.width / block_size), ceil(layout.height / block_size)

    def write_tiles(tiles: list[_Tile]) -> None:
        for tile in tiles:
            writer.add_tile(tile.level, tile.column, tile.row, tile.data, shared=tile.blank)

    def iter_level_2_strips(blocks: Iterator[tuple[list[_Tile], Bytes]]) -> Iterator[Bytes]:
        for row in range(row_count):
            patches = []
            for tiles, patch in islice(blocks, column_count):
                write_tiles(tiles)
                patches.append(patch)
                if progress:
                    block_height = min(block_size, layout.height - row * block_size)
                    width_done = min(len(patches) * block_size, layout.width)
                    pixels_done = row * block_size * layout.width + block_height * width_done
                    progress(pixels_done, layout.width * layout.height)
            yield np.hstack(patches)

    def write_and_downsample(level: int, strips: Iterator[Bytes]) -> Iterator[Bytes]:
        row = 0
        while group := list(islice(strips, LEVEL_FACTOR)):
            band = np.vstack(group)
            for column, left in enumerate(range(0, band.shape[1], layout.tile_size)):
                write_tiles(renderer.encode_tile(level, column, row, band[:, left : left + layout.tile_size]))
            yield _downsample_pixels(band)
            row += 1

    block_indices = product(range(row_count), range(column_count))
    with closing(imap_in_threads(renderer.render_block, block_indices, workers)) as blocks:  # type: ignore[type-var]
        strips = iter_level_2_strips(blocks)
        for level in range(2, len(layout.sizes)):
            strips = write_and_downsample(level, strips)
        for _ in strips:
            pass


class _UniformRegionCache(PixelMap):
    """Wraps `mapping`, and caches its results for uniform regions. Callers must not modify the results."""

    def __init__(self, mapping: PixelMap) -> None:
        self._mapping, self.margin, self.alignment = mapping, mapping.margin, mapping.alignment
        self._map_uniform = lru_cache(4)(
            lambda color, shape: mapping.apply(_make_uniform_image(color, *shape), 1)
        )

    def apply(self, pixels: Pixels, workers: int | None = None) -> Pixels:
        color = _get_uniform_color(pixels)
        return self._map_uniform(color, pixels.shape[:2]) if color else self._mapping.apply(pixels, workers)


class _BlockRenderer:
    def __init__(self, slide: Slide, mapping: PixelMap, layout: PyramidLayout) -> None:
        self._slide, self._mapping, self._encode = slide, _UniformRegionCache(mapping), layout.codec.encode
        self._level_sizes, self._tile_size = layout.sizes, layout.tile_size
        shape = layout.tile_size, layout.tile_size
        self._encode_uniform = lru_cache(256)(
            lambda color: bytes(layout.codec.encode(_make_uniform_image(color, *shape)))
        )

    def render_block(self, block_index: tuple[int, int]) -> tuple[list[_Tile], Bytes]:
        """Return the encoded tiles of levels 0 and 1 of the block at (row, column), and its level-2 pixels."""
        block_row, block_column = block_index
        reduced_size = self._tile_size // LEVEL_FACTOR
        level_1_tile = np.zeros((self._tile_size, self._tile_size, 3), np.uint8)
        tiles = []
        for column, row, pixels in self._iter_mapped_tiles(block_row, block_column):
            tiles += self.encode_tile(0, column, row, pixels)
            reduced = _downsample_pixels(pixels)
            top, left = row % LEVEL_FACTOR * reduced_size, column % LEVEL_FACTOR * reduced_size
            level_1_tile[top : top + reduced.shape[0], left : left + reduced.shape[1]] = reduced
        return tiles + self.encode_tile(1, block_column, block_row, level_1_tile), _downsample_pixels(
            level_1_tile
        )

    def _iter_mapped_tiles(self, block_row: int, block_column: int) -> Iterator[tuple[int, int, Bytes]]:
        """Yield the column, row and mapped pixels of each tile of a block."""
        tile_size, block_size = self._tile_size, LEVEL_FACTOR * self._tile_size
        x, y = block_column * block_size, block_row * block_size
        slide_width, slide_height = self._level_sizes[0]
        width, height = min(block_size, slide_width - x), min(block_size, slide_height - y)
        block_pixels = None
        if self._mapping.margin:  # a margin costs less around a block than around each of its tiles
            block_pixels = read_mapped_region(self._slide, self._mapping, 0, x, y, width, height)
        # Neighboring blocks start on different rows, so that their threads decode different strips.
        tops = np.roll(range(0, height, tile_size), block_column).tolist()
        for top, left in product(tops, range(0, width, tile_size)):
            if block_pixels is None:
                size = min(tile_size, width - left), min(tile_size, height - top)
                pixels = read_mapped_region(self._slide, self._mapping, 0, x + left, y + top, *size)
            else:
                pixels = np.ascontiguousarray(block_pixels[top : top + tile_size, left : left + tile_size])
            yield (x + left) // tile_size, (y + top) // tile_size, pixels

    def encode_tile(self, level: int, column: int, row: int, pixels: Bytes) -> list[_Tile]:
        """Return the encoded tile in a list, which is empty if the tile is outside the rounded-down level size."""
        width, height = self._level_sizes[level] if level < len(self._level_sizes) else (0, 0)
        width, height = width - column * self._tile_size, height - row * self._tile_size
        if width <= 0 or height <= 0:
            return []
        pixels = np.ascontiguousarray(pixels[:height, :width])
        if color := _get_uniform_color(pixels):
            return [_Tile(level, column, row, self._encode_uniform(color), True)]
        bottom_padding, right_padding = self._tile_size - pixels.shape[0], self._tile_size - pixels.shape[1]
        if bottom_padding or right_padding:  # repeating the edge keeps JPEG from ringing there
            pixels = np.pad(pixels, ((0, bottom_padding), (0, right_padding), (0, 0)), "edge")
        return [_Tile(level, column, row, self._encode(pixels), False)]


def _make_uniform_image(color: Color, height: int, width: int) -> Bytes:
    return np.full((height, width, 3), color, np.uint8)


def _get_uniform_color(pixels: Bytes) -> Color | None:
    # Tissue fails on the first row, and comparing bytes runs at memory speed.
    row = pixels[0].tobytes()
    is_uniform = row[3:] == row[:-3] and pixels.tobytes() == row * len(pixels)
    return (row[0], row[1], row[2]) if is_uniform else None


def _downsample_pixels(pixels: Bytes) -> Bytes:
    """Downsample by averaging 4 × 4 blocks. Incomplete blocks at the edges are dropped."""
    out = np.empty((pixels.shape[0] // 4, pixels.shape[1] // 4 * 3), np.uint8)
    _average_blocks(
        flatten_pixels(pixels).reshape(len(pixels), pixels.shape[1] * 3),
        np.empty(4 * out.shape[1], np.uint16),
        out,
    )
    return out.reshape(len(out), pixels.shape[1] // 4, 3)


@kernel
def _average_blocks(rows: Bytes, sums: NDArray[np.uint16], out: Bytes) -> None:
    for y in range(len(out)):
        for i in range(len(sums)):
            sums[i] = rows[4 * y, i] + rows[4 * y + 1, i] + rows[4 * y + 2, i] + rows[4 * y + 3, i]
        for x in range(len(sums) // 12):
            for channel in range(3):
                i = 12 * x + channel
                out[y, 3 * x + channel] = (sums[i] + sums[i + 3] + sums[i + 6] + sums[i + 9] + 8) >> 4
