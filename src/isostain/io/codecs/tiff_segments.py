"""Decode the segments (tiles or strips) of a TIFF page to RGB or RGBA, at their stored bit depth."""

from collections.abc import Iterator
from math import ceil
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TIFF, TiffPage

from isostain.color.pixels import get_full_scale
from isostain.errors import InputError
from isostain.io.codecs.decoding import check_size, translate_tile_errors
from isostain.io.codecs.jpeg import check_four_channel_jpeg, decode_jpeg
from isostain.io.codecs.jpeg2000 import decode_jpeg2000, may_decode_to_ycbcr
from isostain.io.codecs.tiff import convert_to_rgb
from isostain.io.codecs.ycbcr import could_be_ycbcr, ycbcr_to_rgb
from isostain.io.files.shared_file import SharedFile
from isostain.io.slides.tile_grid import sample_items

BAND_ROWS = 64
"""Strips are grouped into bands of at least this many rows."""
_JPEG = (COMPRESSION.JPEG, COMPRESSION.OJPEG, COMPRESSION.ALT_JPEG, COMPRESSION.JPEG_LOSSY)
_JPEG2000_YCBCR = (COMPRESSION.APERIO_JP2000_YCBC, COMPRESSION.JPEG_2000_LOSSY)  # Aperio's, and libvips's
_JPEG2000 = (*_JPEG2000_YCBCR, COMPRESSION.APERIO_JP2000_RGB, COMPRESSION.JPEG2000)


class TiffSegments:
    """A TIFF image as a grid of tiles. For a striped page, each tile is a band of strips.

    `pages` is one page, or the red, green and blue pages. `base_level` is level 0 of the same pyramid, whose
    color model the other levels share. Construct it while the `TiffFile` is open.
    """

    def __init__(
        self, path: Path, file: SharedFile, pages: list[TiffPage], base_level: TiffSegments | None = None
    ) -> None:
        self._path, self._file, self._pages = path, file, pages
        self._page = page = pages[0]
        if page.compression != COMPRESSION.NONE and page.compression not in TIFF.DECOMPRESSORS:
            name = getattr(page.compression, "name", page.compression)
            raise InputError(
                f"{path} uses an unsupported compression ({name}); convert it to Deflate or JPEG"
            )
        # Both properties are loaded lazily, and need the file open.
        self._tifffile_decode, _ = page.decode, page.colormap
        self.size = page.imagewidth, page.imagelength
        self._plane_count = page.samplesperpixel if page.planarconfig == PLANARCONFIG.SEPARATE else 1
        self._samples_per_plane = page.samplesperpixel // self._plane_count
        self._segment_width = page.tilewidth if page.is_tiled else page.imagewidth
        self._segment_height = page.tilelength if page.is_tiled else min(page.rowsperstrip, page.imagelength)
        self._column_count = ceil(page.imagewidth / self._segment_width)
        self._row_count = ceil(page.imagelength / self._segment_height)
        self._segment_count = self._column_count * self._row_count  # per plane
        if any(len(page.dataoffsets) < self._plane_count * self._segment_count for page in pages):
            raise InputError(
                f"{path} is damaged: it declares {self.size[0]} × {self.size[1]} pixels but lacks their tiles"
            )
        self._all_stored = not page.is_tiled or all(
            all(page.dataoffsets) and all(page.databytecounts) for page in pages
        )
        # One uncompressed strip may hold the whole slide, but it can be split at any row.
        self._is_raw = all(
            page.compression == COMPRESSION.NONE and not page.is_tiled and page.is_final for page in pages
        )
        self._segments_per_tile = 1 if page.is_tiled else ceil(BAND_ROWS / self._segment_height)
        tile_height = BAND_ROWS if self._is_raw else self._segment_height * self._segments_per_tile
        self.tile_shape = self._segment_width, tile_height
        check_size(path, *self.tile_shape)
        self._encoding = page.compression, page.photometric
        if base_level and base_level._encoding == self._encoding:
            self._is_ycbcr: bool = base_level._is_ycbcr
        else:
            self._is_ycbcr = self._detect_ycbcr()

    def is_stored(self, column: int, row: int) -> bool:
        """Return whether the file contains the tile at (`column`, `row`)."""
        return self._all_stored or self._get_byte_ranges(row * self._column_count + column) is not None

    def read(self, column: int, row: int) -> NDArray[Any]:
        """Decode a tile, including any padding beyond the image's edge. Missing segments are white."""
        if self._is_raw:
            return self._convert_to_rgb(self._read_raw_band(row))
        start, rgb = row * self._segments_per_tile, []
        for segment_row in range(start, min(start + self._segments_per_tile, self._row_count)):
            samples = self._decode_segment(segment_row * self._column_count + column)
            rgb.append(self._make_white_segment() if samples is None else self._convert_to_rgb(samples))
        return rgb[0] if len(rgb) == 1 else np.concatenate(rgb)

    def read_cropped(self, column: int, row: int) -> NDArray[Any]:
        """Decode a tile without its padding. Raise `InputError` if it is corrupt."""
        x, y = column * self.tile_shape[0], row * self.tile_shape[1]
        with translate_tile_errors(self._path, x, y):
            return self.read(column, row)[: self.size[1] - y, : self.size[0] - x]

    def list_coordinates(self) -> list[tuple[int, int]]:
        """Return the (column, row) of each tile."""
        rows = range(ceil(self.size[1] / self.tile_shape[1]))
        return [(column, row) for row in rows for column in range(self._column_count)]

    def _convert_to_rgb(self, samples: NDArray[Any]) -> NDArray[Any]:
        if len(self._pages) > 1:
            return samples
        return convert_to_rgb(self._page, ycbcr_to_rgb(samples) if self._is_ycbcr else samples)

    def _make_white_segment(self) -> NDArray[Any]:
        channel_count = self._page.samplesperpixel * len(self._pages)
        pixel = self._convert_to_rgb(np.zeros((1, 1, channel_count), self._page.dtype))
        shape = self._segment_height, self._segment_width, pixel.shape[2]
        return np.full(shape, get_full_scale(pixel.dtype), pixel.dtype)

    def _detect_ycbcr(self) -> bool:
        """Return whether decoded samples are YCbCr. The tags are unreliable, so ambiguous cases sample tiles."""
        page, is_tagged_ycbcr = self._page, self._page.photometric == PHOTOMETRIC.YCBCR
        if page.samplesperpixel < 3 or not (is_tagged_ycbcr or page.compression in _JPEG2000_YCBCR):
            return False
        if page.compression not in (*_JPEG, *_JPEG2000):
            return page.compression not in TIFF.IMAGE_COMPRESSIONS
        if page.compression in _JPEG and self._plane_count == 1:
            return False
        if self._plane_count > 1 and "Bio-Formats" in page.software:
            return False
        offsets, lengths = page.dataoffsets, page.databytecounts
        indices = [index for index in range(self._segment_count) if lengths[index] and offsets[index]]
        if indices and page.compression in _JPEG2000:
            data = self._file.read(offsets[indices[0]], lengths[indices[0]])
            with translate_tile_errors(self._path, *self._get_origin(indices[0])):
                if not may_decode_to_ycbcr(data, allow_color_transform=page.compression in _JPEG2000_YCBCR):
                    return False
        return could_be_ycbcr(self._iter_cropped_segments(sample_items(indices, 5)))

    def _iter_cropped_segments(self, indices: list[int]) -> Iterator[NDArray[Any]]:
        for index in indices:
            x, y = self._get_origin(index)
            with translate_tile_errors(self._path, x, y):
                samples = self._decode_segment(index)
            if samples is not None:
                yield samples[: self.size[1] - y, : self.size[0] - x]

    def _get_origin(self, index: int) -> tuple[int, int]:
        row, column = divmod(index, self._column_count)
        return column * self._segment_width, row * self._segment_height

    def _read_raw_band(self, band_index: int) -> NDArray[Any]:
        page, top = self._page, band_index * BAND_ROWS
        row_count = min(BAND_ROWS, page.imagelength - top)
        row_bytes = page.nbytes // self._plane_count // page.imagelength
        offsets = [
            channel_page.dataoffsets[0] + (plane * page.imagelength + top) * row_bytes
            for channel_page in self._pages
            for plane in range(self._plane_count)
        ]
        stored_dtype = np.dtype(page.dtype).newbyteorder(page.parent.byteorder)
        planes = [
            np.frombuffer(self._file.read(offset, row_count * row_bytes), stored_dtype) for offset in offsets
        ]
        samples = _merge_planes([plane.reshape(row_count, self._segment_width, -1) for plane in planes])
        return samples.astype(page.dtype, copy=False)

    def _get_byte_ranges(self, index: int) -> list[tuple[int, int]] | None:
        """Return the (offset, length) of each plane of a segment, or None if any plane is missing."""
        byte_ranges = [
            (page.dataoffsets[entry], page.databytecounts[entry])
            for page in self._pages
            for entry in range(index, self._plane_count * self._segment_count, self._segment_count)
        ]
        return byte_ranges if all(map(all, byte_ranges)) else None

    def _get_cropped_size(self, index: int) -> tuple[int, int]:
        """Return the (width, height) of the part of a segment that lies inside the image."""
        x, y = self._get_origin(index)
        return min(self._segment_width, self.size[0] - x), min(self._segment_height, self.size[1] - y)

    def _decode_segment(self, index: int) -> NDArray[Any] | None:
        if (byte_ranges := self._get_byte_ranges(index)) is None:
            return None
        planes = [self._decode_plane(self._file.read(*byte_range), index) for byte_range in byte_ranges]
        samples = _merge_planes(planes)
        width, height = self._get_cropped_size(index)
        if samples.shape[0] < height or samples.shape[1] < width:
            raise ValueError(f"it has only {samples.shape[1]} × {samples.shape[0]} pixels")
        return samples[: self._segment_height, : self._segment_width]

    def _decode_plane(self, data: bytes, index: int) -> NDArray[Any]:
        page = self._page
        if page.compression == COMPRESSION.JPEG and page.bitspersample == 8:
            if self._samples_per_plane == 1:
                return decode_jpeg(data, tables=page.jpegtables, gray=True)
            if self._samples_per_plane == 3 and page.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR):
                return decode_jpeg(data, tables=page.jpegtables, rgb=page.photometric == PHOTOMETRIC.RGB)
            check_four_channel_jpeg(data, page.jpegtables)
        elif page.compression in _JPEG2000:
            return decode_jpeg2000(data)
        samples: Any = self._tifffile_decode(data, index, jpegtables=page.jpegtables)[0]
        if page.compression not in TIFF.IMAGE_COMPRESSIONS:
            self._check_data_length(data, index, samples[0])
        return samples[0]

    def _check_data_length(self, data: bytes, index: int, samples: NDArray[Any]) -> None:
        """Raise `ValueError` if `data` decompresses to fewer bytes than its segment needs.

        tifffile 2026.11.12 and later pad short data with zeros, which a predictor turns into repeated values.
        Only a segment that ends in that way is decompressed again.
        """
        page, last_row = self._page, samples[-1, :, -1]
        if last_row[-1] and not (page.predictor > 1 and len(last_row) > 1 and last_row[-1] == last_row[-2]):
            return
        if page.fillorder != 1:
            return
        width, height = self._get_cropped_size(index)
        pixel_bits = self._samples_per_plane * int(np.max(page.bitspersample))
        expected_bytes = height * ceil(self._segment_width * pixel_bits / 8)
        cropped_bytes = height * ceil(width * pixel_bits / 8)
        if page.compression != COMPRESSION.NONE:
            max_bytes = (
                self._segment_height * self._segment_width * self._samples_per_plane * samples.itemsize
            )
            data = TIFF.DECOMPRESSORS[page.compression](data, out=max_bytes)
        if len(data) < expected_bytes and len(data) != cropped_bytes:
            raise ValueError(f"it has {len(data)} of {expected_bytes} bytes")


def _merge_planes(planes: list[NDArray[Any]]) -> NDArray[Any]:
    return planes[0] if len(planes) == 1 else np.concatenate(planes, axis=2)
