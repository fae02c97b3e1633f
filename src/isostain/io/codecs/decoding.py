"""Size limits, error translation and orientation, shared by the image and slide readers."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from numpy.typing import NDArray

from isostain.errors import InputError, IsostainError, OutOfMemoryError

TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
TIFF_SUFFIXES = (".tif", ".tiff")
ZEROED_SECTOR = bytes(512)  # left by a failing disk or an interrupted transfer
MAX_IMAGE_PIXELS = 500_000_000
"""The maximum pixel count of one decoded array: a whole image, or one tile or strip of a slide."""

# These libraries log benign warnings per file. Keep them off stderr unless the program configures logging.
for _library in ("imagecodecs", "tifffile"):
    logging.getLogger(_library).addHandler(logging.NullHandler())


@contextmanager
def translate_read_errors(path: Path) -> Iterator[None]:
    """Convert any exception to an `IsostainError` that names `path`. Parsers raise many types on corrupt data."""
    try:
        yield
    except IsostainError:
        raise
    except MemoryError as error:
        raise OutOfMemoryError(f"there is not enough memory to read {path}") from error
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            raise InputError(f"cannot read {path}: {error.strerror}") from error
        raise InputError(f"{path} is damaged or truncated ({error or type(error).__name__})") from error


@contextmanager
def translate_tile_errors(path: Path, x: int, y: int) -> Iterator[None]:
    """Convert a codec's own exception to an `InputError` that names `path` and the tile's origin (`x`, `y`)."""
    try:
        yield
    except IsostainError, OSError, MemoryError:
        raise
    except Exception as error:
        raise InputError(f"{path} has a corrupt tile at x={x}, y={y} ({error})") from error


def check_size(path: Path, width: int, height: int) -> None:
    """Raise `InputError` if `width` × `height` is zero or exceeds `MAX_IMAGE_PIXELS`."""
    if not 0 < width * height <= MAX_IMAGE_PIXELS:
        raise InputError(
            f"{path} declares an image or tile of {width} × {height} pixels; the limit is "
            f"{MAX_IMAGE_PIXELS // 10**6} megapixels, beyond which an image must be a tiled or striped TIFF"
        )


def make_grayscale_error(path: Path) -> InputError:
    return InputError(f"{path} is grayscale or fluorescence; stain analysis requires a brightfield RGB image")


def as_orientation(tag_value: object) -> int:
    """Convert an EXIF or TIFF tag value to an orientation from 1 to 8. Invalid values give 1, as in viewers."""
    return int(tag_value) if isinstance(tag_value, int) and 1 <= tag_value <= 8 else 1


def apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return a view of (H, W, C) `pixels` as displayed under the EXIF or TIFF `orientation`, 1 to 8."""
    if orientation in (5, 6, 7, 8):
        pixels = pixels.swapaxes(0, 1)
    if orientation in (2, 3, 6, 7):
        pixels = pixels[:, ::-1]
    if orientation in (3, 4, 7, 8):
        pixels = pixels[::-1]
    return pixels
