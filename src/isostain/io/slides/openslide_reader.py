"""Read vendor formats through OpenSlide: NDPI, MRXS, SCN, BIF, Philips TIFF and others."""

from math import ceil
from pathlib import Path

import numpy as np
import openslide
import tifffile
from numpy.typing import NDArray

from isostain._shared.threads import count_workers
from isostain.errors import InputError
from isostain.io.slides.base import Level, Slide, composite_rgba

CACHE_BYTES = 64 * 2**20
"""Twice OpenSlide's default: NDPI's tiles are thousands of pixels wide, and many threads share them."""
_SMALL_TILE_VENDORS = ("leica", "mirax", "philips")  # tiles of about 512 pixels or less
_CACHE_BYTES_PER_CORE = 9 * 2**20  # nine such tiles cover the block that one thread processes
_UNSUPPORTED_FORMATS = {  # keyed by a substring of OpenSlide's error message
    "JPEG XR": "a CZI file compressed with JPEG XR",
    "Bad direction attribute": "a BIF file from a newer Ventana scanner, such as the DP 200",
}


class OpenSlideReader(Slide):
    def __init__(self, path: Path) -> None:
        if path.suffix.lower() == ".ndpi":
            _check_ndpi_brightfield(path)
        if path.suffix.lower() == ".mrxs" and not path.with_suffix("").is_dir():
            raise InputError(f"{path} lacks its data directory {path.with_suffix('')}; copy both together")
        try:
            self._slide = slide = openslide.OpenSlide(path)
        except openslide.OpenSlideError as error:
            for substring, description in _UNSUPPORTED_FORMATS.items():
                if substring in str(error):
                    raise InputError(
                        f"{path} is {description}, which OpenSlide cannot read; "
                        "export it as a pyramidal OME-TIFF, with QuPath, Bio-Formats or the scanner's software"
                    ) from error
            raise InputError(f"{path} is damaged, or in an unsupported slide format ({error})") from error
        properties = slide.properties
        has_small_tiles = properties.get(openslide.PROPERTY_NAME_VENDOR) in _SMALL_TILE_VENDORS
        self._cache_bytes = (
            min(CACHE_BYTES, _CACHE_BYTES_PER_CORE * count_workers(None)) if has_small_tiles else CACHE_BYTES
        )
        self.clear_cache()
        width = int(properties.get(openslide.PROPERTY_NAME_BOUNDS_WIDTH, slide.dimensions[0]))
        height = int(properties.get(openslide.PROPERTY_NAME_BOUNDS_HEIGHT, slide.dimensions[1]))
        levels = [
            Level(min(ceil(width / factor), canvas[0]), min(ceil(height / factor), canvas[1]), factor)
            for factor, canvas in zip(slide.level_downsamples, slide.level_dimensions, strict=True)
        ]
        super().__init__(path, levels, float(properties.get(openslide.PROPERTY_NAME_MPP_X, 0)))
        self.origin = (
            int(properties.get("openslide.bounds-x", 0)),
            int(properties.get("openslide.bounds-y", 0)),
        )
        self.canvas = slide.level_dimensions

    def _read_inside(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        factor = self.levels[level].downsample
        location = self.origin[0] + round(x * factor), self.origin[1] + round(y * factor)
        return composite_rgba(self._slide.read_region(location, level, (width, height)))

    def clear_cache(self) -> None:
        self._slide.set_cache(openslide.OpenSlideCache(self._cache_bytes))

    def close(self) -> None:
        self._slide.close()


def is_scanner_tiff(path: Path) -> bool:
    """Return whether a TIFF file has a vendor-specific tile layout, which `TiffSlide` cannot read."""
    return openslide.OpenSlide.detect_format(path) not in (None, "aperio", "generic-tiff")


def _check_ndpi_brightfield(path: Path) -> None:
    """Raise `InputError` for a fluorescence NDPI, which OpenSlide reads as RGB. CaptureMode 0 is brightfield."""
    with tifffile.TiffFile(path) as tiff:
        tags = tiff.pages.first.ndpi_tags or {}
    if tags.get("CaptureMode") and tags.get("Fluorescence"):
        raise InputError(f"{path} is a fluorescence scan ({tags['Fluorescence']}), not a brightfield slide")
