"""Read TIFF-based slides: SVS, OME-TIFF, and generic tiled or striped TIFF."""

from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, EXTRASAMPLE, TiffFile, TiffPage

from isostain.errors import InputError
from isostain.io.codecs.bit_depth import scale_to_uint16
from isostain.io.codecs.decoding import as_orientation
from isostain.io.codecs.pixel_size import read_page_mpp
from isostain.io.codecs.tiff import check_page, check_page_data, get_first_page, resolve_page_depth
from isostain.io.codecs.tiff_channels import check_brightfield, find_rgb_planes
from isostain.io.codecs.tiff_segments import TiffSegments
from isostain.io.files.shared_file import SharedFile
from isostain.io.slides.base import Level, Slide, check_slide_size, composite_on_white
from isostain.io.slides.levels import StoredLevel, find_levels, find_padded_factors, has_same_aspect_ratio
from isostain.io.slides.tile_grid import TileGrid, link_levels, sample_items

_COLOR_TOLERANCE = 10  # of 255; an extra YCbCr conversion shifts tissue by about 30, and background by 110
_DEPTH_SAMPLE_PIXELS = 2**22  # read from a 16-bit slide's smallest level to find its maximum value
# A page that is not a level counts as an associated image (label or overview) up to this size.
_MAX_ASSOCIATED_PIXELS = 4096 * 4096
_MAX_ASSOCIATED_FRACTION = 0.3  # of the pixel count of level 0


class TiffSlide(Slide):
    def __init__(self, path: Path, bit_depth: int | None = None) -> None:
        with TiffFile(path) as tiff:
            pyramid = _find_pyramid(path, tiff)
            base = pyramid[0][0]
            self.orientation = as_orientation(base.tags.valueof("Orientation"))
            levels_by_index = find_levels([_read_stored_level(planes[0]) for planes in pyramid])
            levels = list(levels_by_index.values())
            super().__init__(path, levels, read_page_mpp(tiff, base))
            self._file = SharedFile(path)
            segments = [TiffSegments(path, self._file, pyramid[0])]
            segments += [
                TiffSegments(path, self._file, pyramid[index], segments[0])
                for index in levels_by_index
                if index
            ]
            depth = 16
            if base.dtype == np.uint16:
                try:
                    sample = _sample_pixels(segments[-1], levels[-1])
                    depth = resolve_page_depth(path, tiff, base, int(sample.max(initial=0)), bit_depth)
                    if len(pyramid[0]) > 1 and len(sample):
                        check_brightfield(path, scale_to_uint16(path, sample, depth))
                except BaseException:
                    self.close()
                    raise
        # An unspecified fourth channel is not alpha.
        channel_count = 3 if base.extrasamples[:1] == (EXTRASAMPLE.UNSPECIFIED,) else 4
        self._grids = [_build_tile_grid(path, level, depth, channel_count) for level in segments]
        link_levels(self._grids, levels)
        if (
            base.compression == COMPRESSION.JPEG_2000_LOSSY
            and len(levels) > 1
            and not _have_same_color(self._grids[0], self._grids[1], levels[1])
        ):
            # libvips converts the JPEG 2000 of each reduced level to YCbCr once more than the level before.
            self.levels, self.canvas = self.levels[:1], self.canvas[:1]
        if base.is_tiled and base.tilewidth == base.tilelength:
            self.tile_size = base.tilewidth

    def _read_inside(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        return self._grids[level].read(x, y, width, height)

    def clear_cache(self) -> None:
        for grid in self._grids:
            grid.clear_cache()

    def close(self) -> None:
        self._file.close()


def _build_tile_grid(path: Path, segments: TiffSegments, bit_depth: int, channel_count: int) -> TileGrid:
    def decode_tile(column: int, row: int) -> NDArray[np.uint8]:
        if bit_depth == 16:
            pixels = segments.read(column, row)
        else:
            pixels = scale_to_uint16(path, segments.read_cropped(column, row), bit_depth)
        return composite_on_white(pixels[..., :channel_count])

    return TileGrid(path, segments.size, segments.tile_shape, decode_tile, segments.is_stored)


def _have_same_color(base: TileGrid, reduced: TileGrid, level: Level) -> bool:
    """Return whether the center of the `reduced` level has the mean color of the same region in `base`."""
    size = (min(32, (length + 1) // 2) for length in (level.width, level.height))
    box = [level.width // 2, level.height // 2, *size]
    x, y, width, height = (int(value * level.downsample) for value in box)
    expected = base.read(x, y, min(width, base.size[0] - x), min(height, base.size[1] - y))
    return np.abs(expected.mean(axis=(0, 1)) - reduced.read(*box).mean(axis=(0, 1))).max() < _COLOR_TOLERANCE


def _sample_pixels(segments: TiffSegments, level: Level) -> NDArray[np.uint16]:
    """Return (N, 1, 3) RGB pixels from randomly sampled tiles, excluding black borders."""
    coordinates = [tile for tile in segments.list_coordinates() if segments.is_stored(*tile)]
    width, height = segments.tile_shape
    chunks = [np.empty((0, 3), np.uint16)]
    for column, row in sample_items(coordinates, max(4, _DEPTH_SAMPLE_PIXELS // (width * height))):
        with suppress(InputError):  # a corrupt tile is reported when it is requested
            tile = segments.read_cropped(column, row)
            pixels = tile[: level.height - row * height, : level.width - column * width, :3]
            chunks.append(pixels[::2, ::2].reshape(-1, 3))
    sample = np.concatenate(chunks)
    return sample[sample.any(axis=1)][:, None]


def _read_stored_level(page: TiffPage) -> StoredLevel:
    pixel_count, unit_count = page.tags.valueof("XResolution", (0, 1))
    tile_shape = (page.tilewidth, page.tilelength) if page.is_tiled else None
    return StoredLevel(_get_size(page), tile_shape, unit_count / pixel_count if pixel_count else None)


def _get_size(page: TiffPage) -> tuple[int, int]:
    return page.imagewidth, page.imagelength


def _count_pixels(page: TiffPage) -> int:
    return page.imagewidth * page.imagelength


def _find_pyramid(path: Path, tiff: TiffFile) -> list[list[TiffPage]]:
    """Return each level's page, or its red, green and blue pages. Associated images are excluded."""
    first_page = get_first_page(path, tiff)
    pages = [page.aspage() for page in tiff.pages]
    pages = [page for page in pages if not page.is_mask]
    base = first_page if first_page.is_svs else max(pages, key=_count_pixels)
    check_slide_size(path, *_get_size(base))
    planes = [page for page in pages if _get_size(page) == _get_size(base)]
    if rgb_planes := find_rgb_planes(path, tiff, planes):
        planes = rgb_planes
    else:
        check_page(path, base)
        planes = [page for page in planes if page is base or not _is_svs_associated_image(tiff, page)]
        if len(planes) > 1:
            raise InputError(f"{path} is a stack of {len(planes)} images; export one of them")

    def list_padded_factors(page: TiffPage) -> list[int]:
        size, tile_shape, _ = _read_stored_level(page)
        return find_padded_factors(_get_size(base), size, tile_shape) if tile_shape else []

    def is_level(page: TiffPage) -> bool:
        has_same_format = (page.samplesperpixel, page.dtype) == (base.samplesperpixel, base.dtype)
        has_level_size = has_same_aspect_ratio(_get_size(base), _get_size(page)) or bool(
            list_padded_factors(page)
        )
        return has_same_format and has_level_size and not _is_svs_associated_image(tiff, page)

    other_pages = [page for page in pages if _get_size(page) != _get_size(base)]
    for page in other_pages:
        is_padded_half = 2 in list_padded_factors(page)  # padding can take such a level over the fraction
        is_large = _count_pixels(page) > _MAX_ASSOCIATED_FRACTION * _count_pixels(base) and not is_padded_half
        is_large |= _count_pixels(page) > _MAX_ASSOCIATED_PIXELS and not is_level(page)
        if is_large and not (page.is_reduced or _is_svs_associated_image(tiff, page)):
            raise InputError(f"{path} contains several scans; export one of them")
    if base.subifds:
        subifds = ([page.aspage() for page in plane.pages or ()] for plane in planes)
        reduced = [list(level) for level in zip(*subifds, strict=True)]
    else:
        reduced = [[page] for page in other_pages if len(planes) == 1 and page.is_tiled == base.is_tiled]
    levels = [level for level in reduced if is_level(level[0])]
    for level in levels:
        check_page_data(path, level[0])
    return [planes, *sorted(levels, key=lambda level: -_count_pixels(level[0]))]


def _is_svs_associated_image(tiff: TiffFile, page: TiffPage) -> bool:
    """Return whether `page` is an SVS thumbnail, label or overview: those are striped, and levels are tiled."""
    return tiff.pages.first.is_svs and tiff.pages.first.is_tiled and not page.is_tiled
