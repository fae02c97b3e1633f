"""Read a non-pyramidal TIFF image into one array."""

from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffFile, TiffPage

from isostain.errors import InputError
from isostain.io.codecs.bit_depth import scale_to_uint16
from isostain.io.codecs.decoding import as_orientation, check_size
from isostain.io.codecs.tiff import check_page, get_first_page, resolve_page_depth
from isostain.io.codecs.tiff_channels import check_brightfield, find_rgb_planes
from isostain.io.codecs.tiff_segments import TiffSegments
from isostain.io.files.shared_file import SharedFile


def read_tiff(path: Path, bit_depth: int | None) -> tuple[NDArray[Any], int]:
    """Return the pixels (H, W, 3 or 4) of a single-image TIFF file, unrotated, and its Orientation tag (1 to 8)."""
    with TiffFile(path) as tiff, closing(SharedFile(path)) as file:
        page = get_first_page(path, tiff)
        check_size(path, page.imagewidth, page.imagelength)
        later_pages = (frame.aspage() for frame in tiff.pages[1:]) if tiff.pages.is_multipage else ()
        pages = [page, *(candidate for candidate in later_pages if _is_separate_image(candidate, page))]
        have_same_shape = all(candidate.shape == page.shape for candidate in pages)
        planes = find_rgb_planes(path, tiff, pages) if have_same_shape else None
        if planes is None:
            if len(pages) > 1:
                raise InputError(f"{path} is a stack of {len(tiff.pages)} pages; save one RGB image per file")
            check_page(path, page)
        segments = TiffSegments(path, file, planes or pages)
        pixels = _assemble_tiles(segments)
        if pixels.dtype == np.uint16:
            _fill_missing_tiles(pixels, segments, 0)  # their white fill must not affect the bit depth
            bit_depth = resolve_page_depth(path, tiff, page, int(pixels[..., :3].max()), bit_depth)
            pixels = scale_to_uint16(path, pixels, bit_depth)
            _fill_missing_tiles(pixels, segments, 65535)
        if planes:
            check_brightfield(path, pixels[::4, ::4])
        return pixels, as_orientation(page.tags.valueof("Orientation"))


def _fill_missing_tiles(pixels: NDArray[Any], segments: TiffSegments, fill_value: int) -> None:
    width, height = segments.tile_shape
    for column, row in segments.list_coordinates():
        if not segments.is_stored(column, row):
            pixels[row * height : (row + 1) * height, column * width : (column + 1) * width] = fill_value


def _is_separate_image(page: TiffPage, first_page: TiffPage) -> bool:
    """Return whether `page` is a separate image, rather than a thumbnail or mask of `first_page`."""
    is_smaller = page.imagewidth < first_page.imagewidth and page.imagelength < first_page.imagelength
    return not (is_smaller or page.is_reduced or page.is_mask)


def _assemble_tiles(segments: TiffSegments) -> NDArray[Any]:
    first_tile, (width, height) = segments.read_cropped(0, 0), segments.tile_shape
    pixels = np.empty((segments.size[1], segments.size[0], first_tile.shape[2]), first_tile.dtype)
    for column, row in segments.list_coordinates():
        tile = first_tile if column == row == 0 else segments.read_cropped(column, row)
        pixels[row * height : (row + 1) * height, column * width : (column + 1) * width] = tile
    return pixels
