"""JPEG decoding with corruption detection. By default, libjpeg silently fills in unreadable data."""

import re

import imagecodecs
import numpy as np
import simplejpeg
from numpy.typing import NDArray

from isostain.io.codecs.decoding import ZEROED_SECTOR

_SOI, _EOI = b"\xff\xd8", b"\xff\xd9"  # start and end of image
_SOF0, _DHT, _SOS = 0xC0, 0xC4, 0xDA  # baseline frame, Huffman tables, start of scan
_ADOBE_RGB_SEGMENT = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"  # APP14 marker: no color transform
# Cameras add padding, so fewer than 100 extraneous bytes do not count as corruption.
_CORRUPTION_MESSAGE = re.compile(r"Premature end|Corrupt JPEG data: (?!\d\d? extraneous bytes)")


def decode_jpeg(
    data: bytes, *, tables: bytes | None = None, rgb: bool = False, gray: bool = False
) -> NDArray[np.uint8]:
    """Decode `data` to (H, W, 3) RGB, or to (H, W, 1) if `gray`. Raise if it is corrupt.

    `tables` is the JPEGTables tag that the tiles of a TIFF page share. `rgb` means that the channels are encoded
    as RGB, as in Aperio files; a marker in the stream overrides it.
    """
    data, color_space = _assemble_stream(data, tables, rgb), "gray" if gray else "rgb"
    pixels = _decode_strictly(data, color_space)
    if pixels is None:  # a benign warning, or an error that this decoder raises too
        return np.atleast_3d(imagecodecs.jpeg8_decode(data, outcolorspace=color_space))
    return pixels


def check_four_channel_jpeg(data: bytes, tables: bytes | None = None) -> None:
    """Raise `ValueError` if `data`, which another decoder will read, is corrupt."""
    _decode_strictly(_assemble_stream(data, tables, False), "cmyk")


def _assemble_stream(data: bytes, tables: bytes | None, rgb: bool) -> bytes:
    if not data.startswith(_SOI):
        raise ValueError("no JPEG start marker")
    if not (tables or rgb):
        return data
    table_segments = tables[2 : tables.rfind(_EOI)] if tables else b""
    return b"".join((_SOI, _ADOBE_RGB_SEGMENT if rgb else b"", table_segments, data[2:]))


def _decode_strictly(data: bytes, color_space: str) -> NDArray[np.uint8] | None:
    """Return the pixels, or None if strict decoding fails for a reason other than corruption."""
    if ZEROED_SECTOR in data and _has_zeroed_scan_data(data):
        raise ValueError("a sector of its JPEG data is zeroed")
    try:
        return simplejpeg.decode_jpeg(data, color_space, strict=True)
    except ValueError as error:
        if _CORRUPTION_MESSAGE.search(str(error)):
            raise
    return None


def _has_zeroed_scan_data(data: bytes) -> bool:
    """Return whether the scan data contains a zeroed sector, which libjpeg may decode without a warning.

    A valid baseline image contains one only in a flat area, and only if the all-zero code of every AC table
    means "end of block" (ITU-T T.81, annex C).
    """
    offset, is_baseline, zeros_are_flat = 2, False, True
    while offset + 4 < len(data) and data[offset] == 0xFF and data[offset + 1] != _SOS:
        marker, end = data[offset + 1], offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        is_baseline |= marker == _SOF0
        tables = data[offset + 4 : end] if marker == _DHT else b""
        while len(tables) > 17:  # each table: its class, 16 code counts by length, then the symbols
            zeros_are_flat &= tables[0] < 0x10 or tables[17] == 0
            tables = tables[17 + sum(tables[1:17]) :]
        offset = end
    if zeros_are_flat or not is_baseline or data[offset : offset + 2] != bytes([0xFF, _SOS]):
        return False
    return ZEROED_SECTOR in data[offset : data.find(_EOI, offset)].rstrip(b"\0")  # trailing zeros are padding
