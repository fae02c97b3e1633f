"""Parse JPEG 2000 headers for their color model, and detect corruption that the decoder ignores."""

import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
from numpy.typing import NDArray

from isostain.io.codecs.decoding import ZEROED_SECTOR

_START, _END = b"\xff\x4f\xff\x51", b"\xff\xd9"  # SOC followed by SIZ; EOC
_CODING_STYLE, _COMMENT, _START_OF_TILE = 0xFF52, 0xFF64, 0xFF90


class CodestreamHeader(NamedTuple):
    is_subsampled: bool  #: chroma is subsampled, in which case the decoder converts to RGB
    has_color_transform: bool  #: the multiple component transform, which the decoder inverts
    is_from_bio_formats: bool  #: Bio-Formats encodes RGB regardless of the photometric tag
    max_packet_count: int


def parse_header(data: bytes) -> CodestreamHeader:
    """Parse the main header of a codestream (ITU-T T.800, annex A)."""
    offset = data.index(_START) + 2
    width, height, channel_count = struct.unpack_from(">II24xH", data, offset + 6)
    sampling = data[offset + 40 : offset + 40 + 3 * channel_count]
    is_subsampled = max(sampling[1::3] + sampling[2::3]) > 1
    has_color_transform, is_from_bio_formats, max_packet_count = False, False, 0
    while (segment := struct.unpack_from(">HH", data, offset))[0] != _START_OF_TILE:
        marker, length = segment
        if marker == _CODING_STYLE:
            style, _, layers, has_color_transform, levels = struct.unpack_from(">BBH?B", data, offset + 4)
            # One byte per resolution, coarsest first, holds the exponents of the precinct width and height.
            sizes = data[offset + 14 : offset + 15 + levels] if style & 1 else b"\xff" * (levels + 1)
            precinct_count = sum(
                ((width >> level + (size & 15)) + 1) * ((height >> level + (size >> 4)) + 1)
                for level, size in enumerate(reversed(sizes))
            )
            max_packet_count = precinct_count * layers * channel_count
        elif marker == _COMMENT:
            is_from_bio_formats |= b"JJ2000" in data[offset : offset + 2 + length]
        offset += 2 + length
    return CodestreamHeader(is_subsampled, has_color_transform, is_from_bio_formats, max_packet_count)


def may_decode_to_ycbcr(data: bytes, *, allow_color_transform: bool) -> bool:
    """Return whether a tile that is tagged as YCbCr can still be YCbCr after decoding.

    `allow_color_transform` is for libvips, which converts to YCbCr and also applies the color transform.
    """
    header = parse_header(data)
    if header.is_subsampled or header.is_from_bio_formats:
        return False
    return allow_color_transform or not header.has_color_transform


def decode_jpeg2000(data: bytes) -> NDArray[Any]:
    """Decode `data` to (H, W, C) samples. Raise `ValueError` for a zeroed sector, which the decoder accepts."""
    if ZEROED_SECTOR in data:  # arithmetic coding never emits such a run, but empty packets and padding can
        packet_count, start, end = parse_header(data).max_packet_count, data.index(_START), data.rfind(_END)
        if end < 0 or ZEROED_SECTOR.ljust(packet_count + 64, b"\0") in data[start:end]:
            raise ValueError("a sector of its JPEG 2000 data is zeroed")
    return np.atleast_3d(imagecodecs.jpeg2k_decode(data))
