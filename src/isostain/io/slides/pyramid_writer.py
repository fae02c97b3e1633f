"""Write tiled pyramids, as OME-TIFF or SVS, from tiles that arrive in any order.

tifffile writes the pages without pixel data. Tiles are then appended, and their offsets written last, so
one pass over a slide writes all its levels.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise, repeat
from math import ceil
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import Image
from tifffile import TiffFile, TiffWriter

from isostain.errors import InputError, OutputError
from isostain.io.codecs.metadata import NORMALIZED_SOFTWARE, SOFTWARE
from isostain.io.codecs.pixel_size import get_nominal_objective
from isostain.io.codecs.tiff import make_orientation_tags
from isostain.io.slides.tiff_reader import TiffSlide

PYRAMID_SUFFIXES = (".tif", ".tiff", ".svs")
LEVEL_FACTOR = 4
"""The downsample factor between consecutive levels. The reduced levels add 1/15 to the pixel count."""
_MAX_TOP_LEVEL_SIZE = 1024
_TAG_BYTES = 20  # in BigTIFF


@dataclass(frozen=True)
class Codec:
    """A tile encoder, and the matching options for `TiffWriter.write`."""

    encode: Callable[[NDArray[np.uint8]], Any]
    options: dict[str, Any]


CODECS = {
    # Encoded as RGB: chroma subsampling loses stain color, and Bio-Formats misreads YCbCr 4:4:4.
    "jpeg": Codec(
        lambda tile: imagecodecs.jpeg8_encode(tile, 90, colorspace="rgb", outcolorspace="rgb"),
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}},
    ),
    "jpeg-small": Codec(
        lambda tile: imagecodecs.jpeg8_encode(tile, 85, subsampling="420"),
        {"compression": "jpeg", "subsampling": (2, 2)},
    ),
    "lossless": Codec(
        lambda tile: imagecodecs.deflate_encode(imagecodecs.delta_encode(tile, axis=1).tobytes(), 1),
        {"compression": "zlib", "predictor": True},
    ),
}


@dataclass(frozen=True)
class PyramidLayout:
    """All metadata of a pyramid file. No source metadata is copied, so the output cannot identify a patient."""

    width: int
    height: int
    tile_size: int  #: the tile size, in pixels
    mpp: float | None
    codec: Codec
    is_svs: bool  #: write Aperio SVS instead of OME-TIFF
    orientation: int = 1
    normalized: bool = False

    @property
    def sizes(self) -> list[tuple[int, int]]:
        """The width and height of each level."""
        sizes = [(self.width, self.height)]
        while max(sizes[-1]) > _MAX_TOP_LEVEL_SIZE and min(sizes[-1]) >= LEVEL_FACTOR:
            sizes.append((sizes[-1][0] // LEVEL_FACTOR, sizes[-1][1] // LEVEL_FACTOR))
        return sizes


def choose_format(path: Path, compression: str) -> tuple[Codec, bool]:
    """Return the codec for `compression`, and whether `path` has the SVS suffix."""
    if compression not in CODECS:
        raise InputError(f"compression must be one of {', '.join(CODECS)}; got {compression!r}")
    if path.suffix.lower() not in PYRAMID_SUFFIXES:
        raise OutputError(f"cannot write {path}: a slide's name must end in .ome.tif, .tif, .tiff or .svs")
    return CODECS[compression], path.suffix.lower() == ".svs"


class PyramidWriter:
    """Writes to `file`, which must be empty and open for update. Call `add_tile` per tile, then `write_offsets`."""

    def __init__(self, file: BinaryIO, layout: PyramidLayout) -> None:
        self._file, self._layout = file, layout
        grids = [
            (ceil(height / layout.tile_size), ceil(width / layout.tile_size))
            for width, height in layout.sizes
        ]
        self._byte_ranges = [np.zeros((*grid, 2), np.uint64) for grid in grids]  # offset and length
        self._shared_offsets: dict[bytes, int] = {}
        self._write_empty_pages()
        self._end_offset = file.seek(0, 2)

    def add_tile(self, level: int, column: int, row: int, data: bytes, *, shared: bool = False) -> None:
        """Append the encoded tile `data`. Identical tiles added with `shared=True` are stored once."""
        offset = self._shared_offsets.setdefault(data, self._end_offset) if shared else self._end_offset
        if offset == self._end_offset:
            self._end_offset += self._file.write(data)
        self._byte_ranges[level][row, column] = offset, len(data)

    def write_offsets(self) -> None:
        """Write the tile offsets and byte counts into the pages, which completes the file."""
        self._file.seek(0)
        with TiffFile(self._file, is_ome=False) as tiff:
            first_page = tiff.pages.first
            pages = [page.aspage() for page in (first_page, *(first_page.pages or ()), *tiff.pages[1:])]
            for page, byte_ranges in zip(
                [page for page in pages if page.is_tiled], self._byte_ranges, strict=True
            ):
                page.tags["TileOffsets"].overwrite(byte_ranges[..., 0].ravel().tolist())
                page.tags["TileByteCounts"].overwrite(byte_ranges[..., 1].ravel().tolist())
            if self._layout.is_svs:
                # Bio-Formats treats a page as the label unless its NewSubfileType tag is present and 0.
                # Some tifffile versions omit the tag if it is 0, so it is written as 1 and overwritten here.
                for page in pages:
                    page.tags["NewSubfileType"].overwrite(0)
                self._file.flush()
                thumbnail = CODECS["jpeg"].encode(self._make_thumbnail())
                offset = self._file.seek(0, 2)
                self._file.write(thumbnail)
                pages[1].tags["StripOffsets"].overwrite(offset)
                pages[1].tags["StripByteCounts"].overwrite(len(thumbnail))
            elif first_page.subifds:
                # Bio-Formats finds levels only as SubIFDs, and OpenSlide only in the IFD chain, so link both.
                for offset, next_offset in pairwise([first_page.offset, *first_page.subifds]):
                    self._file.seek(offset)
                    (tag_count,) = struct.unpack("<Q", self._file.read(8))
                    self._file.seek(offset + 8 + tag_count * _TAG_BYTES)
                    self._file.write(struct.pack("<Q", next_offset))

    def _write_empty_pages(self) -> None:
        layout = self._layout
        # OpenSlide decodes JPEG itself; other codecs use libtiff, which applies this tag to each tile.
        orientation = layout.orientation if layout.codec.options["compression"] == "jpeg" else 1
        common_options: dict[str, Any] = {
            "photometric": "rgb",
            "metadata": None,
            "software": NORMALIZED_SOFTWARE if layout.normalized else SOFTWARE,
            "extratags": make_orientation_tags(orientation),
        }
        with TiffWriter(self._file, bigtiff=True, byteorder="<", ome=False) as tiff:
            for level, (width, height) in enumerate(layout.sizes):
                pixels_per_cm = 1e4 / layout.mpp / LEVEL_FACTOR**level if layout.mpp else 1
                tiff.write(
                    repeat(b"", self._byte_ranges[level].size // 2),
                    shape=(height, width, 3),
                    dtype=np.uint8,
                    tile=(layout.tile_size, layout.tile_size),
                    description=_format_description(layout, width, height),
                    subifds=None if level or layout.is_svs else len(layout.sizes) - 1,
                    subfiletype=int(level > 0 or layout.is_svs),  # `write_offsets` sets it to 0 for SVS
                    resolution=(pixels_per_cm, pixels_per_cm),
                    resolutionunit="centimeter" if layout.mpp else "none",
                    **common_options,
                    **layout.codec.options,
                )
                if layout.is_svs and level == 0:
                    width, height = self._get_thumbnail_size()
                    placeholder = np.zeros((height, width, 3), np.uint8)
                    description = _format_description(layout, width, height)
                    options = common_options | CODECS["jpeg"].options
                    tiff.write(
                        placeholder, rowsperstrip=height, subfiletype=1, description=description, **options
                    )

    def _get_thumbnail_size(self) -> tuple[int, int]:
        """Return a size below the last level's; otherwise Bio-Formats drops that level with the thumbnail."""
        width, height = (min(ceil(length / 2), _MAX_TOP_LEVEL_SIZE) for length in self._layout.sizes[-1])
        return width, height

    def _make_thumbnail(self) -> NDArray[np.uint8]:
        with TiffSlide(Path(self._file.name)) as slide:
            top_level = slide.read(len(slide.levels) - 1, 0, 0, *self._layout.sizes[-1])
        return np.asarray(Image.fromarray(top_level).resize(self._get_thumbnail_size()))


def _format_ome_xml(layout: PyramidLayout) -> str:
    # OME's default unit is µm.
    physical_size = f' PhysicalSizeX="{layout.mpp}" PhysicalSizeY="{layout.mpp}"' if layout.mpp else ""
    return (
        '<?xml version="1.0" encoding="UTF-8"?>'
        '<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" Creator="isostain">'
        '<Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint8" Interleaved="true"'
        f' SizeX="{layout.width}" SizeY="{layout.height}" SizeC="3" SizeZ="1" SizeT="1"{physical_size}>'
        '<Channel ID="Channel:0:0" SamplesPerPixel="3"/><TiffData IFD="0" PlaneCount="1"/>'
        "</Pixels></Image></OME>"
    )


def _format_description(layout: PyramidLayout, width: int, height: int) -> str | None:
    is_reduced = (width, height) != (layout.width, layout.height)
    if not layout.is_svs:
        return None if is_reduced else _format_ome_xml(layout)
    text = f"Aperio Image Library format, written by isostain\r\n{layout.width}x{layout.height}"
    text += f" -> {width}x{height}" if is_reduced else f" ({layout.tile_size}x{layout.tile_size})"
    if layout.mpp and not is_reduced:
        text += f"|AppMag = {get_nominal_objective(layout.mpp)}|MPP = {layout.mpp}"
    return text
