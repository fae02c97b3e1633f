"""Detect brightfield images that ImageJ and OME-TIFF store as three pages, one per color channel."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import PHOTOMETRIC, TiffFile, TiffPage

from isostain.color.pixels import get_full_scale
from isostain.io.codecs.decoding import make_grayscale_error
from isostain.io.codecs.tiff import check_page_data, find_ome_pixels

_RGB = ["r", "g", "b"]
_COLOR_NAMES = {"red": "r", "green": "g", "blue": "b"}
_OME_COLORS = {0xFF0000: "r", 0x00FF00: "g", 0x0000FF: "b"}
_IMAGEJ_LUT_COLORS = {(255, 0, 0): "r", (0, 255, 0): "g", (0, 0, 255): "b", (255, 255, 255): ""}
_FLUORESCENCE_ATTRIBUTES = {"Fluor", "EmissionWavelength", "ExcitationWavelength"}


def find_rgb_planes(path: Path, tiff: TiffFile, pages: list[TiffPage]) -> list[TiffPage] | None:
    """Return the equal-sized `pages` in RGB order, or None unless they are three non-fluorescence channels."""
    first_page = pages[0]
    if (
        len(pages) != 3
        or first_page.dtype not in (np.uint8, np.uint16)
        or first_page.photometric == PHOTOMETRIC.MINISWHITE
    ):
        return None
    if any((page.samplesperpixel, page.dtype) != (1, first_page.dtype) for page in pages):
        return None
    colors = _read_ome_colors(tiff, first_page) if tiff.is_ome else _read_imagej_colors(tiff)
    if colors is None:
        return None
    for page in pages:
        check_page_data(path, page)
    return [pages[colors.index(color)] for color in _RGB] if sorted(colors) == sorted(_RGB) else pages


def check_brightfield(path: Path, pixels: NDArray[Any]) -> None:
    """Raise `InputError` if `pixels` are mostly dark: fluorescence uses the same page layout."""
    if np.median(pixels.max(axis=-1)) < get_full_scale(pixels.dtype) / 4:
        raise make_grayscale_error(path)


def _read_ome_colors(tiff: TiffFile, page: TiffPage) -> list[str] | None:
    """Return each channel's color ("r", "g", "b" or its name), or None if the channels cannot be RGB."""
    ome_pixels = find_ome_pixels(tiff, page)
    if ome_pixels is None or ome_pixels.get("SizeC") != "3":
        return None
    channels = ome_pixels.findall("{*}Channel")
    if any(_FLUORESCENCE_ATTRIBUTES & set(channel.keys()) for channel in channels):
        return None
    return [
        _OME_COLORS.get(int(channel.get("Color", 0)) >> 8 & 0xFFFFFF)
        or _parse_color_name(channel.get("Name", ""))
        for channel in channels
    ]


def _read_imagej_colors(tiff: TiffFile) -> list[str] | None:
    """As `_read_ome_colors`, from ImageJ's look-up tables or else its labels."""
    metadata = tiff.imagej_metadata or {}
    if metadata.get("channels") != 3:
        return None
    last_entries = [tuple(np.asarray(lut)[:, -1].tolist()) for lut in metadata.get("LUTs", ())]
    if not set(last_entries) <= _IMAGEJ_LUT_COLORS.keys():
        return None
    colors = [_IMAGEJ_LUT_COLORS[entry] for entry in last_entries if _IMAGEJ_LUT_COLORS[entry]]
    return colors or [_parse_color_name(name) for name in metadata.get("Labels", ())]


def _parse_color_name(name: str) -> str:
    return _COLOR_NAMES.get(name.strip().lower(), name.strip().lower())
