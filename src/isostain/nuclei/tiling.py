"""Split an image into tiles that share one pixel grid at a segmenter's working resolution."""

from collections.abc import Iterator
from itertools import product
from math import ceil
from typing import NamedTuple

BLOCK_SIZE = 16  # working pixels; every tile origin is aligned to a block
MARGIN = 16.0  # µm: more than a nucleus's radius plus the context needed to segment it
MAX_TILE_SIZE = 576  # working pixels, excluding the margin
MAX_UNTILED_PIXELS = 1300**2  # working pixels
_MAX_SOURCE_TILE_SIZE = 1280  # image pixels


class Box(NamedTuple):
    x: int
    y: int
    width: int
    height: int

    def to_slices(self, within: Box | None = None) -> tuple[slice, slice]:
        x, y = (self.x - within.x, self.y - within.y) if within else (self.x, self.y)
        return slice(y, y + self.height), slice(x, x + self.width)


class Tile(NamedTuple):
    core: Box  #: the cores of all tiles partition the image
    outer: Box  #: the core plus the margin


class Tiling:
    """Tiles of a `height` × `width` image of `mpp` µm/px, for a working resolution of about `target_mpp`."""

    def __init__(self, height: int, width: int, mpp: float, target_mpp: float) -> None:
        self.height, self.width = height, width
        self.block_size = round(BLOCK_SIZE * target_mpp / mpp)  #: image pixels per block
        self.factor = self.block_size / BLOCK_SIZE  #: image pixels per working pixel
        self.working_mpp = mpp * self.factor
        self._margin = self.block_size * ceil(MARGIN / (self.block_size * mpp) - 0.25)
        self.is_single_tile = height * width <= MAX_UNTILED_PIXELS * min(self.factor, 3) ** 2
        max_size = self.block_size * min(
            MAX_TILE_SIZE // BLOCK_SIZE, _MAX_SOURCE_TILE_SIZE // self.block_size
        )
        self._core_shape = [
            length
            if self.is_single_tile
            else self.block_size * ceil(length / ceil(length / max_size) / self.block_size)
            for length in (height, width)
        ]

    def __iter__(self) -> Iterator[Tile]:
        (core_height, core_width), margin = self._core_shape, self._margin
        for y, x in product(range(0, self.height, core_height), range(0, self.width, core_width)):
            yield Tile(
                self._clip_box(x, y, x + core_width, y + core_height),
                self._clip_box(x - margin, y - margin, x + core_width + margin, y + core_height + margin),
            )

    def _clip_box(self, left: int, top: int, right: int, bottom: int) -> Box:
        left, top = max(left, 0), max(top, 0)
        return Box(left, top, min(right, self.width) - left, min(bottom, self.height) - top)
