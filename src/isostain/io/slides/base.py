"""The `Slide` interface that all whole-slide readers implement, and compositing on white."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from isostain.color.pixels import get_full_scale
from isostain.errors import InputError
from isostain.io.codecs.decoding import MAX_IMAGE_PIXELS, translate_read_errors
from isostain.io.codecs.pixel_size import keep_if_plausible, resolve_mpp
from isostain.io.files.manifest_rows import get_file_signature

MAX_SLIDE_DIMENSION = 1_000_000
MAX_SLIDE_PIXELS = 250 * 10**9


@dataclass(frozen=True)
class Level:
    """One image of a pyramid. A pixel of it spans `downsample` pixels of level 0."""

    width: int
    height: int
    downsample: float


class Slide(ABC):
    """An open brightfield slide, from `open_slide`. Threads and forked processes may read it at once."""

    path: Path
    levels: tuple[Level, ...]
    """The pyramid levels, full resolution first. There may be only one, and the last may be large."""
    mpp: float | None
    """Microns per pixel at level 0, or None if the metadata has no plausible value."""
    canvas: tuple[tuple[int, int], ...]
    """Each level's (width, height) as OpenSlide reports it, including the empty space around the scanned area."""
    origin = 0, 0
    """The (x, y) of the scanned area on the canvas of level 0."""
    orientation = 1
    """The file's EXIF or TIFF orientation, 1 to 8. It is not applied: `read` returns the stored frame."""
    tile_size: int | None = None
    """The size of level 0's stored tiles, if they are square. Reads aligned to that grid are the fastest."""

    def __init__(self, path: Path, levels: Sequence[Level], mpp: float | None) -> None:
        check_slide_size(path, levels[0].width, levels[0].height)
        self.path = path
        self.levels = tuple(levels)
        self.canvas = tuple((level.width, level.height) for level in levels)
        self.mpp = keep_if_plausible(mpp)
        self._absolute_path = str(path.absolute())
        self._signature = get_file_signature(self._absolute_path)

    def with_mpp(self, mpp: float | None, force_mpp: bool = False) -> Self:
        """Return a view of this slide with the pixel size `mpp`. It must match the metadata, unless `force_mpp`."""
        view = copy(self)
        view.mpp = resolve_mpp(self.path, self.mpp, mpp, force_mpp)
        return view

    def check_unmodified(self) -> None:
        """Raise `InputError` if the file has changed since it was opened: its tiles could mix two versions."""
        if get_file_signature(self._absolute_path) != self._signature:
            raise InputError(f"{self.path} was modified while it was read; run again when it is complete")

    def read(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Read a region into a new (height, width, 3) RGB array. (`x`, `y`) is in the pixels of `level`.

        (0, 0) is the top-left corner of the scanned area. Unscanned and out-of-bounds pixels are white.
        """
        if not 0 <= level < len(self.levels):
            raise InputError(f"{self.path} has levels 0 to {len(self.levels) - 1}, got {level}")
        x, y, width, height = int(x), int(y), int(width), int(height)
        if width < 0 or height < 0 or width * height > MAX_IMAGE_PIXELS:
            max_megapixels = MAX_IMAGE_PIXELS // 10**6
            raise InputError(f"a region must have 0 to {max_megapixels} megapixels, got {width} × {height}")
        left, right = max(x, 0), min(x + width, self.levels[level].width)
        top, bottom = max(y, 0), min(y + height, self.levels[level].height)
        if left >= right or top >= bottom:
            return make_white_image(width, height)
        with translate_read_errors(self.path):
            pixels = self._read_inside(level, left, top, right - left, bottom - top)
        if pixels.shape[:2] == (height, width):
            return np.ascontiguousarray(pixels)
        region = make_white_image(width, height)
        region[top - y : bottom - y, left - x : right - x] = pixels
        return region

    @abstractmethod
    def _read_inside(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        """Read a non-empty region that lies within `level`."""

    def clear_cache(self) -> None:  # noqa: B027 (a cache is optional)
        """Free the cache of decoded tiles."""

    @abstractmethod
    def close(self) -> None:
        """Close the slide's files."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        base = self.levels[0]
        return f"<Slide {self.path}: {base.width} × {base.height}, {len(self.levels)} levels, mpp={self.mpp}>"


def check_slide_size(path: Path, width: int, height: int) -> None:
    """Raise `InputError` if `width` × `height` is empty or exceeds the limits for a slide."""
    if (
        min(width, height) < 1
        or max(width, height) > MAX_SLIDE_DIMENSION
        or width * height > MAX_SLIDE_PIXELS
    ):
        raise InputError(
            f"{path} declares {width} × {height} pixels; the limit is {MAX_SLIDE_DIMENSION:,} pixels per dimension "
            f"and {MAX_SLIDE_PIXELS // 10**9} gigapixels"
        )


def make_white_image(width: int, height: int) -> NDArray[np.uint8]:
    return np.full((height, width, 3), 255, np.uint8)


def composite_on_white(pixels: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert RGB or RGBA `pixels` of any dtype to 8-bit RGB, alpha-composited on white."""
    if pixels.dtype != np.uint8:
        scaled = pixels * np.float32(255 / get_full_scale(pixels.dtype))
        if not (scaled.min() > -1 and scaled.max() < 256):
            raise InputError(
                f"a float slide must have values from 0 to 1, got {pixels.min():g} to {pixels.max():g}"
            )
        pixels = np.rint(scaled).clip(0, 255).astype(np.uint8)
    return pixels if pixels.shape[2] == 3 else composite_rgba(Image.fromarray(pixels))


def composite_rgba(rgba: Image.Image) -> NDArray[np.uint8]:
    """Alpha-composite `rgba` on white, and return an (H, W, 3) array."""
    canvas = Image.new("RGB", rgba.size, "white")
    canvas.paste(rgba, mask=rgba)
    return np.array(canvas)
