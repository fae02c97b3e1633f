"""Read DICOM whole-slide images: a series of files in one directory, with one or more files per level."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from itertools import combinations, pairwise
from math import ceil, dist
from pathlib import Path

import numpy as np
import pydicom
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import parse_basic_offsets, parse_fragments
from pydicom.filereader import read_partial

from isostain.errors import InputError
from isostain.io.codecs.decoding import (
    check_size,
    make_grayscale_error,
    translate_read_errors,
    translate_tile_errors,
)
from isostain.io.codecs.jpeg import decode_jpeg
from isostain.io.codecs.jpeg2000 import decode_jpeg2000, may_decode_to_ycbcr
from isostain.io.codecs.ycbcr import could_be_ycbcr, ycbcr_to_rgb
from isostain.io.files.manifest_rows import FileSignature, get_file_signature
from isostain.io.files.shared_file import SharedFile
from isostain.io.slides.base import Slide, check_slide_size
from isostain.io.slides.levels import StoredLevel, covers_same_area, find_levels
from isostain.io.slides.tile_grid import TileGrid, link_levels, sample_items

_SERIES_TAG = 0x0020000E
_EXPLICIT_VR_HEADER, _IMPLICIT_VR_HEADER, _ITEM_HEADER = 12, 8, 8  # bytes
_UNCOMPRESSED_SYNTAXES = (uid.ExplicitVRLittleEndian, uid.ImplicitVRLittleEndian)
_ORIGIN_TOLERANCE = 0.1  # of the scan's size; writers round the origin, or shift it by half a pixel per level
# The first bytes of a JPEG stream, a JPEG 2000 codestream and a JP2 container.
_FRAME_SIGNATURES = (b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP")

Frame = list[tuple[int, int]]
"""The (offset, length) of each fragment of a tile."""


def read_series_uid(path: Path) -> str | None:
    """Return the SeriesInstanceUID of `path`, or None if it cannot be read."""
    return _read_series_uid(path.absolute(), get_file_signature(str(path)))


@lru_cache(2**14)  # opening each series reads the UID of every file in the directory
def _read_series_uid(path: Path, _signature: FileSignature) -> str | None:
    try:
        with translate_read_errors(path), path.open("rb") as file:
            return read_partial(file, lambda tag, *_: tag > _SERIES_TAG).get("SeriesInstanceUID")
    except InputError:
        return None


def list_series_files(path: Path) -> list[Path]:
    """Return the sorted files in the directory of `path` that belong to its series."""
    series = read_series_uid(path)
    siblings = (file for file in sorted(path.parent.iterdir()) if file.name[0] != "." and file.is_file())
    return [file for file in siblings if read_series_uid(file) == series] if series else [path]


class DicomSlide(Slide):
    """A DICOM series. OpenSlide is slower, and misreads padded levels and JPEG 2000 converted from Aperio."""

    def __init__(self, path: Path) -> None:
        _Instance(path)  # raises unless `path` is a whole-slide image, before its siblings are read
        volumes = {
            instance.header.SOPInstanceUID: instance
            for instance in map(_Instance, list_series_files(path))
            if "VOLUME" in instance.header.ImageType
        }
        if not volumes:
            raise InputError(f"{path} is a label or an overview, and its slide is not in the same directory")
        by_level: dict[StoredLevel, list[_Instance]] = defaultdict(list)
        for instance in volumes.values():
            by_level[instance.level].append(instance)
        stored_levels = sorted(
            by_level, key=lambda level: (-level.size[0], -level.size[1], level.spacing or 0)
        )
        _check_single_scan([instance for level in stored_levels for instance in by_level[level]])
        levels, base = find_levels(stored_levels), stored_levels[0]
        super().__init__(path, list(levels.values()), base.spacing and 1000 * base.spacing)
        self._instances = [instance for index in levels for instance in by_level[stored_levels[index]]]
        self._grids = [_build_tile_grid(by_level[stored_levels[index]]) for index in levels]
        link_levels(self._grids, self.levels)
        if base.tile_shape and base.tile_shape[0] == base.tile_shape[1]:
            self.tile_size = base.tile_shape[0]

    def _read_inside(self, level: int, x: int, y: int, width: int, height: int) -> NDArray[np.uint8]:
        return self._grids[level].read(x, y, width, height)

    def clear_cache(self) -> None:
        for grid in self._grids:
            grid.clear_cache()

    def close(self) -> None:
        for instance in self._instances:
            instance.file.close()


def _check_single_scan(instances: list[_Instance]) -> None:
    """Raise `InputError` if the series has several scan regions. `instances` start with the largest level."""
    for first, second in combinations(instances, 2):
        if reason := _compare_scans(first, second, compare_area=first is instances[0]):
            raise InputError(
                f"{first.path} and {second.path.name} are several scans in one DICOM series ({reason}); "
                "move the files of each scan to a directory of their own"
            )


def _compare_scans(first: _Instance, second: _Instance, *, compare_area: bool) -> str | None:
    """Return the reason why `first` and `second` cannot belong to one pyramid, or None."""
    pyramid_uids = {instance.header.get("PyramidUID") or None for instance in (first, second)} - {None}
    if len(pyramid_uids) > 1:
        return "their PyramidUID differs"
    larger, smaller = first.level, second.level
    if larger.spacing and larger.spacing == smaller.spacing and larger.size != smaller.size:
        return "they have the same pixel spacing but different sizes"
    if compare_area and not covers_same_area(larger, smaller):
        return "they cover areas of different sizes"
    if first.origin and second.origin and larger.spacing and smaller.spacing:
        tolerance = _ORIGIN_TOLERANCE * max(larger.size) * larger.spacing + smaller.spacing
        if dist(first.origin, second.origin) > tolerance:
            return "their origins on the slide differ"
    return None


def _build_tile_grid(instances: list[_Instance]) -> TileGrid:
    """Build one level from the `instances` that contain its tiles."""
    first, tiles = instances[0], {}
    for instance in instances:
        for coordinates, frame in instance.open_frames():
            if coordinates in tiles:
                raise InputError(
                    f"{instance.path} is one of several focal planes or optical paths; export one of them"
                )
            tiles[coordinates] = instance, frame
    (width, height), tile_shape = first.level.size, first.tile_shape
    if not first.is_sparse and len(tiles) < ceil(width / tile_shape[0]) * ceil(height / tile_shape[1]):
        raise InputError(f"{first.path} lacks some of its tiles; is a file of its series missing?")

    def decode_tile(column: int, row: int) -> NDArray[np.uint8]:
        instance, frame = tiles[column, row]
        return instance.decode_frame(frame)

    return TileGrid(first.path, (width, height), tile_shape, decode_tile, lambda *key: key in tiles)


class _Instance:
    """One file of a series."""

    file: SharedFile

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            self.header = header = pydicom.dcmread(file, stop_before_pixels=True)
            is_implicit_vr, _ = header.original_encoding
            self._data_offset = file.tell() + (_IMPLICIT_VR_HEADER if is_implicit_vr else _EXPLICIT_VR_HEADER)
        if "TotalPixelMatrixColumns" not in header:
            raise InputError(f"{path} is DICOM, but truncated or not a whole-slide image")
        try:
            spacing = float(header.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0].PixelSpacing[1])
        except AttributeError, IndexError, TypeError:
            spacing = None
        self.origin: tuple[float, float] | None = None  # on the glass slide, in mm
        with suppress(AttributeError, IndexError, TypeError, ValueError):
            origin = header.TotalPixelMatrixOriginSequence[0]
            self.origin = (
                float(origin.XOffsetInSlideCoordinateSystem),
                float(origin.YOffsetInSlideCoordinateSystem),
            )
        self.path, self.tile_shape, self._is_ycbcr = path, (header.Columns, header.Rows), False
        size = header.TotalPixelMatrixColumns, header.TotalPixelMatrixRows
        self.level = StoredLevel(size, self.tile_shape, spacing)
        self._syntax = header.file_meta.TransferSyntaxUID

    @property
    def is_sparse(self) -> bool:
        """Whether each frame has its own position (TILED_SPARSE)."""
        frame_groups = self.header.get("PerFrameFunctionalGroupsSequence")
        tiled_full = self.header.get("DimensionOrganizationType") == "TILED_FULL"
        return not tiled_full and bool(frame_groups) and "PlanePositionSlideSequence" in frame_groups[0]

    def open_frames(self) -> Iterator[tuple[tuple[int, int], Frame]]:
        """Open the file, and return the (column, row) and the frame of each tile."""
        self._check_header()
        self.file = SharedFile(self.path)
        frames = self._index_frames()
        coordinates = self._list_coordinates(len(frames))
        if self.header.PhotometricInterpretation.startswith("YBR") and self._syntax != uid.JPEGBaseline8Bit:
            self._is_ycbcr = not self._syntax.is_encapsulated or self._detect_ycbcr(coordinates, frames)
        return zip(coordinates, frames, strict=True)

    def decode_frame(self, frame: Frame) -> NDArray[np.uint8]:
        data, (width, height) = self._read_frame(frame), self.tile_shape
        if self._syntax == uid.JPEGBaseline8Bit:
            return decode_jpeg(data, rgb=self.header.PhotometricInterpretation == "RGB")
        if self._syntax.is_encapsulated:
            samples = decode_jpeg2000(data)
        elif self.header.get("PlanarConfiguration"):
            samples = np.frombuffer(data, np.uint8).reshape(3, height, width).transpose(1, 2, 0)
        else:
            samples = np.frombuffer(data, np.uint8).reshape(height, width, 3)
        return ycbcr_to_rgb(samples) if self._is_ycbcr else samples

    def _read_frame(self, frame: Frame) -> bytes:
        return b"".join(self.file.read(*fragment) for fragment in frame)

    def _check_header(self) -> None:
        header, path = self.header, self.path
        check_slide_size(path, *self.level.size)
        check_size(path, *self.tile_shape)
        if header.SamplesPerPixel == 1:
            raise make_grayscale_error(path)
        if (header.get("TotalPixelMatrixFocalPlanes") or 1) > 1:
            raise InputError(f"{path} is a stack of focal planes; export one of them")
        photometric = header.PhotometricInterpretation
        is_raw = self._syntax in _UNCOMPRESSED_SYNTAXES and photometric in ("RGB", "YBR_FULL")
        is_compressed = self._syntax in (uid.JPEGBaseline8Bit, *uid.JPEG2000TransferSyntaxes)
        if not (is_raw or is_compressed) or header.BitsAllocated != 8:
            raise InputError(
                f"{path} holds {header.BitsAllocated}-bit {photometric} as {self._syntax.name}; "
                "convert it to 8 bits as JPEG Baseline, JPEG 2000, or uncompressed RGB or YBR_FULL "
                "(Explicit or Implicit VR Little Endian)"
            )

    def _detect_ycbcr(self, coordinates: list[tuple[int, int]], frames: list[Frame]) -> bool:
        """Return whether decoded frames are YCbCr.

        Frames copied from Aperio are, even under YBR_ICT, which should mean the codec's own color transform.
        """
        tiles, (width, height) = [], self.level.size
        for index in sample_items(range(len(frames)), 5):
            column, row = coordinates[index]
            x, y = column * self.tile_shape[0], row * self.tile_shape[1]
            with translate_tile_errors(self.path, x, y):
                if not may_decode_to_ycbcr(self._read_frame(frames[index]), allow_color_transform=False):
                    return False
                tiles.append(self.decode_frame(frames[index])[: height - y, : width - x])
        return could_be_ycbcr(tiles)

    def _list_coordinates(self, frame_count: int) -> list[tuple[int, int]]:
        (width, height), coordinates = self.tile_shape, []
        if not self.is_sparse:
            column_count, row_count = ceil(self.level.size[0] / width), ceil(self.level.size[1] / height)
            first_index = self.header.get("ConcatenationFrameOffsetNumber") or 0
            return [
                (index % column_count, index // column_count % row_count)
                for index in range(first_index, first_index + frame_count)
            ]
        for groups in self.header.PerFrameFunctionalGroupsSequence:
            position = groups.PlanePositionSlideSequence[0]
            x = position.ColumnPositionInTotalImagePixelMatrix - 1
            y = position.RowPositionInTotalImagePixelMatrix - 1
            if x % width or y % height:
                raise InputError(
                    f"{self.path} has tiles that overlap or are not aligned to its grid, which is not supported"
                )
            coordinates.append((x // width, y // height))
        return coordinates

    def _index_frames(self) -> list[Frame]:
        frame_count, file_size = int(self.header.get("NumberOfFrames") or 1), self.path.stat().st_size
        if not self._syntax.is_encapsulated:
            length = self.tile_shape[0] * self.tile_shape[1] * 3
            offsets = range(self._data_offset, file_size - length + 1, length)[:frame_count]
            fragments = [(offset, length) for offset in offsets]
        else:
            with self.path.open("rb") as file:
                file.seek(self._data_offset)
                parse_basic_offsets(file)
                starts = parse_fragments(file)[1]
                if starts:
                    file.seek(starts[-1] + 4)  # the last item's length follows its tag
                    starts.append(starts[-1] + _ITEM_HEADER + int.from_bytes(file.read(4), "little"))
            fragments = [
                (start + _ITEM_HEADER, stop - start - _ITEM_HEADER) for start, stop in pairwise(starts)
            ]
        if len(fragments) < frame_count or sum(fragments[-1]) > file_size:
            raise InputError(f"{self.path} is truncated: its pixels run past the end of the file")
        frames: list[Frame] = []
        for offset, length in fragments:
            if len(fragments) == frame_count or self.file.read(offset, min(6, length)).startswith(
                _FRAME_SIGNATURES
            ):
                frames.append([])
            frames[-1].append((offset, length))
        if len(frames) != frame_count:
            raise InputError(
                f"{self.path} is damaged: it declares {frame_count} tiles but contains {len(frames)}"
            )
        return frames
