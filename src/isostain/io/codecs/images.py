"""Read and write PNG, JPEG, TIFF, WebP and BMP images."""

from collections.abc import Callable
from contextlib import suppress
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import imagecodecs
import numpy as np
from numpy.typing import NDArray
from PIL import BmpImagePlugin, ExifTags, Image, JpegImagePlugin, PngImagePlugin, WebPImagePlugin

from isostain._shared.type_aliases import PathLike
from isostain.color.pixels import get_full_scale
from isostain.errors import InputError, OutputError
from isostain.io.codecs.bit_depth import check_bit_depth, resolve_bit_depth, scale_to_uint16
from isostain.io.codecs.decoding import (
    TIFF_SIGNATURES,
    TIFF_SUFFIXES,
    apply_orientation,
    as_orientation,
    check_size,
    make_grayscale_error,
    translate_read_errors,
)
from isostain.io.codecs.jpeg import check_four_channel_jpeg, decode_jpeg
from isostain.io.codecs.metadata import (
    MARKER_XMP,
    BytesLike,
    add_bmp_marker,
    add_jpeg_metadata,
    add_png_metadata,
    encode_exif,
    read_png_bit_depth,
)
from isostain.io.codecs.pixel_size import as_mpp
from isostain.io.codecs.tiff import encode_tiff
from isostain.io.codecs.tiff_image import read_tiff
from isostain.io.files.atomic import write_bytes_atomically

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
JPEG_QUALITY = 95

_HEADER_PARSERS: dict[bytes, Callable[[BytesIO], Image.Image]] = {
    b"\x89PNG": PngImagePlugin.PngImageFile,
    b"\xff\xd8\xff": JpegImagePlugin.JpegImageFile,
    b"RIFF": WebPImagePlugin.WebPImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}


def read_image(path: PathLike, *, bit_depth: int | None = None) -> NDArray[Any]:
    """Read a color image and apply its orientation tag. The format is detected from the file's content.

    No ICC profile is applied. 16-bit samples with fewer significant bits are scaled so
    that white is 65535. isostain's coordinates refer to the pixels before rotation: see `read_stored_image`.

    Parameters
    ----------
    path : path
        A PNG, JPEG, TIFF, WebP or BMP file.
    bit_depth : int, optional
        The significant bits of 16-bit samples, from 8 to 16. It overrides the file's metadata.

    Returns
    -------
    ndarray
        (height, width, 3 or 4), of uint8, uint16 or float32.

    Raises
    ------
    InputError
        If the file is missing, damaged, not in color, over 500 megapixels, or of ambiguous bit depth.

    Examples
    --------
    >>> write_image("gray.png", np.full((4, 6, 3), 200, np.uint8))
    >>> read_image("gray.png").shape
    (4, 6, 3)
    """
    return np.ascontiguousarray(apply_orientation(*read_stored_image(path, bit_depth=bit_depth)))


def read_stored_image(path: PathLike, *, bit_depth: int | None = None) -> tuple[NDArray[Any], int]:
    """Read a color image without applying its orientation tag.

    The result is in the stored frame, which Bio-Formats displays and all of isostain's coordinates refer to.

    Parameters
    ----------
    path, bit_depth
        As for `read_image`.

    Returns
    -------
    pixels : ndarray
        (height, width, 3 or 4), with no orientation applied.
    orientation : int
        The file's EXIF or TIFF orientation, 1 to 8, as `write_image` takes it.

    Raises
    ------
    InputError
        As for `read_image`.

    Examples
    --------
    >>> write_image("rotated.png", np.full((4, 6, 3), 200, np.uint8), orientation=6)
    >>> pixels, orientation = read_stored_image("rotated.png")
    >>> pixels.shape, orientation, read_image("rotated.png").shape
    ((4, 6, 3), 6, (6, 4, 3))
    """
    path, bit_depth = Path(path), check_bit_depth(bit_depth)
    with translate_read_errors(path), path.open("rb", buffering=0) as file:
        signature = file.read(4)
        if signature in TIFF_SIGNATURES:
            return read_tiff(path, bit_depth)
        file.seek(0)
        data = file.readall() if signature.startswith(tuple(_HEADER_PARSERS)) else signature
        return _decode_stored_image(path, data, bit_depth)


def decode_image(path: Path, data: bytes) -> NDArray[Any]:
    """Decode the file contents `data` as `read_image` does. `path` is for error messages."""
    return np.ascontiguousarray(apply_orientation(*_decode_stored_image(path, data, None)))


def _decode_stored_image(path: Path, data: bytes, bit_depth: int | None) -> tuple[NDArray[Any], int]:
    with translate_read_errors(path):
        for signature, parse_header in _HEADER_PARSERS.items():
            if data.startswith(signature):
                pixels, orientation = _decode_pixels(path, data, parse_header(BytesIO(data)), bit_depth)
                return np.ascontiguousarray(pixels), orientation
        if data.startswith(TIFF_SIGNATURES):
            with TemporaryDirectory() as directory:  # `read_tiff` needs a file
                (temporary_path := Path(directory, path.name)).write_bytes(data)
                return read_tiff(temporary_path, bit_depth)
    raise InputError(f"{path} is {'not a PNG, JPEG, TIFF, WebP or BMP image' if data else 'empty'}")


def _decode_pixels(path: Path, data: bytes, header: Any, bit_depth: int | None) -> tuple[NDArray[Any], int]:
    """Return the pixels and orientation of `data`, given its Pillow `header`.

    PNG and RGB JPEG bypass Pillow: the other codecs are faster, keep 16 bits and release the GIL.
    """
    check_size(path, *header.size)
    if getattr(header, "n_frames", 1) > 1:
        raise InputError(f"{path} is an animation of {header.n_frames} frames; save one RGB image per file")
    if Image.getmodebase(header.mode) == "L" and header.mode != "P":
        raise make_grayscale_error(path)
    # libjpeg reports only its first warning, which may be benign. `header.fp` is at the start of the scan data.
    if header.format == "JPEG" and data.rfind(b"\xff\xd9") < header.fp.tell():
        raise InputError(f"{path} is truncated: the JPEG data has no end marker")

    if header.format == "PNG":
        pixels = imagecodecs.png_decode(data)
    elif header.format == "JPEG" and header.mode == "RGB":
        pixels = decode_jpeg(data)
    else:
        if header.format == "JPEG":
            check_four_channel_jpeg(data)
        pixels = np.array(header.convert("RGBA" if header.has_transparency_data else "RGB"))
    if pixels.shape[2] < 3:  # 16-bit gray with alpha, which Pillow reports as RGBA
        raise make_grayscale_error(path)
    if pixels.dtype == np.uint16:
        max_sample, metadata_depth = int(pixels[..., :3].max()), read_png_bit_depth(data, pixels)
        pixels = scale_to_uint16(path, pixels, resolve_bit_depth(path, max_sample, metadata_depth, bit_depth))
    if "exif" in header.info or (header.format == "PNG" and b"eXIf" in data):  # it may follow the pixels
        with suppress(SyntaxError):  # like viewers, ignore malformed EXIF
            return pixels, as_orientation(header.getexif().get(ExifTags.Base.Orientation))
    return pixels, 1


def write_image(
    path: PathLike,
    pixels: NDArray[Any],
    *,
    mpp: float | None = None,
    normalized: bool = False,
    orientation: int = 1,
) -> None:
    """Write an image atomically, replacing any existing file.

    Parameters
    ----------
    path : path
        The suffix selects the format. Missing parent directories are created.
    pixels : ndarray
        (height, width), or (height, width, 3 or 4). A uint16 image is recorded as using all 16 bits.
    mpp : float, optional
        Pixel size in µm. Only TIFF stores it.
    normalized : bool
        Mark the file as a normalized output, for `is_normalized`.
    orientation : int
        The EXIF orientation, 1 to 8, under which viewers are to show `pixels`, which are stored as given.
        BMP has no such tag, so its pixels are rotated instead.

    Raises
    ------
    OutputError
        If the format cannot hold the pixels' precision or transparency, or the file cannot be written.

    Examples
    --------
    >>> write_image("tiles/gray.tif", np.full((4, 6, 3), 50_000, np.uint16), mpp=0.25)
    """
    path = Path(path)
    pixels, mpp = np.ascontiguousarray(pixels), mpp and as_mpp(mpp)
    write_bytes_atomically(
        path, encode_image(path, pixels, mpp, normalized=normalized, orientation=orientation)
    )


def encode_image(
    path: Path,
    pixels: NDArray[Any],
    mpp: float | None = None,
    *,
    normalized: bool = False,
    orientation: int = 1,
) -> BytesLike:
    """Return the bytes that `write_image` would write to `path`. `pixels` must be contiguous."""
    suffix = path.suffix.lower()
    if suffix not in IMAGE_SUFFIXES:
        raise OutputError(
            f"cannot write {path}: the suffix must be one of {' '.join(sorted(IMAGE_SUFFIXES))}"
        )
    if pixels.size == 0 or pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)):
        raise InputError(f"expected pixels of shape (H, W), (H, W, 3) or (H, W, 4), got {pixels.shape}")
    if orientation not in range(1, 9):
        raise InputError(f"orientation must be an EXIF orientation from 1 to 8, got {orientation!r}")
    if suffix in TIFF_SUFFIXES:
        return encode_tiff(pixels, mpp, normalized=normalized, orientation=orientation)
    if pixels.dtype != np.uint8 and not (pixels.dtype == np.uint16 and suffix == ".png"):
        alternatives = ".png or .tif" if pixels.dtype == np.uint16 else ".tif"
        raise OutputError(
            f"cannot write {path}: {suffix} cannot hold {pixels.dtype} pixels; use {alternatives}"
        )
    if suffix not in (".png", ".webp") and pixels.shape[2:] == (4,):
        if pixels[..., 3].min() < get_full_scale(pixels.dtype):
            raise OutputError(f"cannot write {path}: {suffix} cannot hold transparency; use .png or .tif")
        pixels = np.ascontiguousarray(pixels[..., :3])

    try:
        if suffix == ".png":
            # Tissue has few exact repeats, so run-length encoding is smaller and much faster than a match search.
            strategy, paeth = imagecodecs.PNG.STRATEGY.RLE, imagecodecs.PNG.FILTER.PAETH
            data = imagecodecs.png_encode(pixels, 1, strategy=strategy, filter=paeth)
            sbit = bytes([16] * pixels.shape[2]) if pixels.dtype == np.uint16 and pixels.ndim == 3 else b""
            return add_png_metadata(data, normalized=normalized, orientation=orientation, sbit=sbit)
        if suffix in (".jpg", ".jpeg"):
            data = imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY, subsampling="444")
            return add_jpeg_metadata(data, normalized=normalized, orientation=orientation)
        stream = BytesIO()
        if suffix == ".bmp":
            Image.fromarray(apply_orientation(pixels, orientation)).save(stream, "bmp")
            return add_bmp_marker(stream.getvalue()) if normalized else stream.getvalue()
        exif, xmp = encode_exif(orientation) if orientation != 1 else b"", MARKER_XMP if normalized else b""
        Image.fromarray(pixels).save(stream, "webp", lossless=True, exact=True, method=0, exif=exif, xmp=xmp)
        return stream.getvalue()
    except (RuntimeError, ValueError) as error:  # the format's maximum width or height is exceeded
        raise OutputError(f"cannot write {path}: {error}; use .tif") from error
