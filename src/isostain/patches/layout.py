"""The coordinates and geometry of a slide's patches, and how to read them."""

from dataclasses import dataclass, field
from math import lcm

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from isostain.color.pixels import Bytes
from isostain.io import Slide
from isostain.io.slides.base import make_white_image
from isostain.io.slides.tile_grid import CACHE_BYTES, CACHE_STRIP_ROWS
from isostain.maps.stain_map import PixelMap
from isostain.slides.mapping import read_mapped_region

Coords = NDArray[np.int64]
"""(n, 2): x and y of each patch's top left corner in level 0, in OpenSlide's coordinate frame."""

MAX_PATCH_COUNT = 10**7  # per slide; a whole 25 × 75 mm slide has 150,000 patches of the default size
SCALE_TOLERANCE = (
    0.02  # 20× is 0.49 to 0.51 µm/px; skip resampling, which blurs, this close to a level's scale
)
_BAND_PATCHES = 8  # makes a batch of 64 patches square, which minimizes the tiles shared with the next batch


@dataclass(frozen=True, eq=False)
class PatchLayout:
    """The patches of one slide."""

    coords: Coords
    extent: int  #: patch size in level 0 pixels
    size: int  #: patch size in output pixels
    step: int  #: stride between neighboring patches, in level 0 pixels
    level: int  #: the pyramid level that is read
    level_size: int  #: patch size in pixels of `level`
    slide_mpp: float | None
    #: By artifact name, the number of grid patches excluded for it. Empty for a coordinate file.
    excluded_counts: dict[str, int] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.coords)

    @property
    def mpp(self) -> float | None:
        """µm per pixel of the output."""
        return self.slide_mpp and self.slide_mpp * self.extent / self.size

    def read(self, slide: Slide, indices: list[int], mapping: PixelMap | None) -> list[Bytes]:
        """Read the patches at `indices`, each (size, size, 3). Padding past the edge is white before `mapping`."""
        origins = (self.coords[indices] - slide.origin).tolist()
        if mapping is not None and mapping.margin:  # a spatial map works only at level 0
            return [self._resize_patch(_read_padded(slide, mapping, x, y, self.extent)) for x, y in origins]
        downsample, size = slide.levels[self.level].downsample, self.level_size
        level_origins = [(round(x / downsample), round(y / downsample)) for x, y in origins]
        patches: list[Bytes] = []
        for x, y, count in _group_vertical_runs(level_origins, size):
            column = slide.read(self.level, x, y, size, count * size).reshape(count, size, size, 3)
            if size != self.size:
                column = np.stack([self._resize_patch(patch) for patch in column])
            patches.extend(column if mapping is None else mapping.apply(column, 1))
        return patches

    def compute_read_order(self, slide: Slide) -> NDArray[np.intp]:
        """Order the patches by horizontal band, then column, then row, for locality in the slide's tile cache.

        Bands are aligned to the stored tiles where possible, so that each tile is decoded exactly once.
        """
        downsample = slide.levels[self.level].downsample
        if slide.tile_size is None:  # strips span the slide, so a band must fit in the cache
            band_height = max(int(CACHE_STRIP_ROWS / 2 * downsample) // self.step, 1) * self.step
        else:
            tile_extent = round(slide.tile_size * downsample)
            cached_tile_count = CACHE_BYTES // (3 * slide.tile_size**2)
            # The cache must hold three columns of tiles.
            max_band_height = max(cached_tile_count // 3, 1) * tile_extent
            alignment = lcm(self.step, tile_extent)
            unit = alignment if alignment <= max_band_height else self.step
            band_height = max(min(_BAND_PATCHES * self.step, max_band_height) // unit, 1) * unit
        x, y = (self.coords - slide.origin).T
        return np.lexsort((y, x, y // band_height))

    def _resize_patch(self, pixels: Bytes) -> Bytes:
        # With reducing_gap=1.0, an integer downsample is a fast box average.
        size = self.size, self.size
        return np.array(Image.fromarray(pixels).resize(size, Image.Resampling.BICUBIC, reducing_gap=1.0))


def _read_padded(slide: Slide, mapping: PixelMap, x: int, y: int, extent: int) -> Bytes:
    """Like `read_mapped_region` at level 0, but also map the padding, to match maps that have no margin."""
    patch, base_level = read_mapped_region(slide, mapping, 0, x, y, extent, extent), slide.levels[0]
    rows, columns = np.arange(y, y + extent), np.arange(x, x + extent)
    is_padding = (
        ((rows < 0) | (rows >= base_level.height))[:, None] | (columns < 0) | (columns >= base_level.width)
    )
    if is_padding.any():
        patch[is_padding] = mapping.apply(make_white_image(mapping.alignment, mapping.alignment), 1)[0, 0]
    return patch


def _group_vertical_runs(origins: list[tuple[int, int]], size: int) -> list[list[int]]:
    """Return [x, y, count] for each run of vertically adjacent patches, which needs only one read."""
    runs: list[list[int]] = []
    for x, y in origins:
        if runs and (x, y) == (runs[-1][0], runs[-1][1] + runs[-1][2] * size):
            runs[-1][2] += 1
        else:
            runs.append([x, y, 1])
    return runs


def choose_level(slide: Slide, scale: float) -> int:
    """Return the coarsest level with enough resolution, given `scale` level 0 pixels per output pixel."""
    max_downsample = scale * (1 + SCALE_TOLERANCE)
    return max(
        (index for index, level in enumerate(slide.levels) if level.downsample <= max_downsample), default=0
    )
