"""The metadata that isostain writes into image files: the normalization marker, orientation and bit depth."""

import os
import struct
import zlib
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray
from tifffile import TiffFile

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.codecs.decoding import TIFF_SIGNATURES, translate_read_errors

SOFTWARE = "isostain"
NORMALIZED_SOFTWARE = "isostain (normalized)"
"""The marker: TIFF's and PNG's Software, a JPEG comment, WebP's XMP CreatorTool, or the end of a BMP file."""
MARKER = NORMALIZED_SOFTWARE.encode()
MARKER_XMP = (
    b'<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">'
    b'<rdf:Description rdf:about="" xmlns:xmp="http://ns.adobe.com/xap/1.0/" xmp:CreatorTool="%b"/>'
    b"</rdf:RDF></x:xmpmeta>" % MARKER
)
ORIENTATION_TAG = 274
_PNG_SIGNATURE_SIZE, _PNG_IHDR_END = 8, 33
_PNG_SOFTWARE_KEY = b"Software\0"
_JPEG_APP0, _JPEG_APP1, _JPEG_COM, _JPEG_SOS = 0xE0, 0xE1, 0xFE, 0xDA
_MAX_PAYLOAD_SIZE = 2**16  # bytes read from a PNG or WebP chunk; the rest is ignored

type BytesLike = bytes | bytearray | memoryview


def is_normalized(path: PathLike) -> bool:
    """Return whether a file is marked as a normalized output of isostain. No pixel is decoded.

    The marker survives copying and renaming, but usually not re-encoding by another program.

    Parameters
    ----------
    path : path
        An image or a slide. A missing or damaged file gives False.

    Examples
    --------
    >>> from isostain.io import write_image
    >>> write_image("tile.png", np.full((4, 6, 3), 200, np.uint8), normalized=True)
    >>> is_normalized("tile.png")
    True
    """
    path = Path(path)
    with suppress(InputError), translate_read_errors(path), path.open("rb") as file:
        signature = file.read(4)
        if signature in TIFF_SIGNATURES:
            file.seek(0)
            with TiffFile(file, is_ome=False) as tiff:
                return tiff.pages.first.software == NORMALIZED_SOFTWARE
        if signature == b"\x89PNG":
            return any(MARKER in text for text in _iter_png_chunks(file, b"tEXt"))
        if signature.startswith(b"\xff\xd8"):
            return any(MARKER in comment for comment in _iter_jpeg_comments(file))
        if signature == b"RIFF":
            return any(MARKER in packet for packet in _iter_webp_xmp(file))
        if signature.startswith(b"BM"):
            file.seek(-len(MARKER), os.SEEK_END)
            return file.read() == MARKER
    return False


def encode_exif(orientation: int) -> bytes:
    """Return a little-endian EXIF block: a TIFF header and an IFD whose only entry is `orientation`, a SHORT."""
    return struct.pack("<4sIHHHIHHI", b"II*\0", 8, 1, ORIENTATION_TAG, 3, 1, orientation, 0, 0)


def add_png_metadata(data: BytesLike, *, normalized: bool, orientation: int, sbit: bytes) -> BytesLike:
    """Insert sBIT, eXIf and tEXt chunks after IHDR. `sbit` is each channel's significant bits, or empty."""
    chunks = [b"sBIT" + sbit] if sbit else []
    if orientation != 1:
        chunks.append(b"eXIf" + encode_exif(orientation))
    if normalized or sbit:
        chunks.append(b"tEXt" + _PNG_SOFTWARE_KEY + (MARKER if normalized else SOFTWARE.encode()))
    encoded = [(len(chunk) - 4).to_bytes(4) + chunk + zlib.crc32(chunk).to_bytes(4) for chunk in chunks]
    return _insert_bytes(data, _PNG_IHDR_END, encoded)


def add_jpeg_metadata(data: BytesLike, *, normalized: bool, orientation: int) -> BytesLike:
    """Insert the EXIF and comment segments after JFIF's APP0, which must stay first, or else after SOI."""
    segments = [(_JPEG_APP1, b"Exif\0\0" + encode_exif(orientation))] if orientation != 1 else []
    if normalized:
        segments.append((_JPEG_COM, MARKER))
    encoded = [struct.pack(">BBH", 0xFF, code, len(payload) + 2) + payload for code, payload in segments]
    return _insert_bytes(data, 4 + int.from_bytes(data[4:6]) if data[3] == _JPEG_APP0 else 2, encoded)


def add_bmp_marker(data: bytes) -> bytes:
    """Append `MARKER` to `data`. BMP has no metadata field, but decoders ignore bytes after the pixel array."""
    return b"BM" + (len(data) + len(MARKER)).to_bytes(4, "little") + data[6:] + MARKER


def _insert_bytes(data: BytesLike, offset: int, parts: list[bytes]) -> BytesLike:
    view = memoryview(data)
    return b"".join([view[:offset], *parts, view[offset:]]) if parts else data


def read_png_bit_depth(data: bytes, pixels: NDArray[np.uint16]) -> int | None:
    """Return the bit depth of a 16-bit PNG's decoded `pixels` from its sBIT chunk, or None if inconclusive."""
    file = BytesIO(data)
    depth = max(next(_iter_png_chunks(file, b"sBIT"), b"")[:3], default=0)
    if depth == 16:  # conclusive only if isostain wrote the file
        software_text = _PNG_SOFTWARE_KEY + SOFTWARE.encode()
        return 16 if any(text.startswith(software_text) for text in _iter_png_chunks(file, b"tEXt")) else None
    if not 8 <= depth < 16:
        return None
    # The specification requires samples scaled to the full range, but some cameras leave them unscaled.
    rgb = pixels[..., :3]
    if rgb.max() >= 2**depth:
        return 16
    # In a scaled sample below 2**depth, the low (16 - depth) bits equal 0 or 1; a larger value means unscaled.
    return depth if (rgb & (2 ** (16 - depth) - 1)).max() > 1 else None


def _iter_png_chunks(file: BinaryIO, chunk_type: bytes) -> Iterator[bytes]:
    """Yield the payload of each chunk of `chunk_type` that precedes the pixel data."""
    offset = _PNG_SIGNATURE_SIZE
    while file.seek(offset) and len(header := file.read(8)) == 8 and header[4:] != b"IDAT":
        size = int.from_bytes(header[:4])
        if header[4:] == chunk_type:
            yield file.read(min(size, _MAX_PAYLOAD_SIZE))
        offset += size + 12  # length, type and CRC


def _iter_jpeg_comments(file: BinaryIO) -> Iterator[bytes]:
    offset = 2  # after SOI
    while file.seek(offset) and len(header := file.read(4)) == 4 and header[0] == 0xFF:
        size = int.from_bytes(header[2:])
        if header[1] == _JPEG_SOS or size < 2:
            return
        if header[1] == _JPEG_COM:
            yield file.read(size - 2)
        offset += size + 2


def _iter_webp_xmp(file: BinaryIO) -> Iterator[bytes]:
    offset = 12  # after the RIFF header
    while file.seek(offset) and len(header := file.read(8)) == 8 and any(header):
        size = int.from_bytes(header[4:], "little")
        if header[:4] == b"XMP ":
            yield file.read(min(size, _MAX_PAYLOAD_SIZE))
        offset += 8 + size + size % 2  # payloads are padded to an even size
