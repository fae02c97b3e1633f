"""Resolve the bit depth of 16-bit samples.

Cameras store 8 to 14 significant bits in 16-bit samples. The depth comes from metadata or from the caller;
an ambiguous file is rejected.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from isostain.errors import InputError

_CAMERA_DEPTHS = (8, 10, 12, 14)
_MAX_OVERSHOOT = 1.1  # ringing from lossy codecs and resampling exceeds full scale by several percent
_OPTION_HINT = "--bit-depth (in Python, bit_depth= or isostain.io.default_bit_depth)"


@dataclass(frozen=True, eq=False)
class _DefaultEntry:
    bit_depth: int | None


# A thread may not inherit the context, so it uses the last entry. A list lets blocks exit in any order.
_process_defaults: list[_DefaultEntry] = []
_context_default: ContextVar[_DefaultEntry | None] = ContextVar("default_bit_depth", default=None)


@contextmanager
def default_bit_depth(bit_depth: int | None) -> Iterator[None]:
    """Within the block, set the depth of every 16-bit file whose own depth is ambiguous.

    It applies to all threads of this process, and to processes that are forked within the block. Spawned
    processes and Dask workers must enter it themselves.

    Parameters
    ----------
    bit_depth : int or None
        Significant bits per sample, from 8 to 16. With None, ambiguous files are rejected.

    Raises
    ------
    InputError
        If `bit_depth` is out of range.

    Examples
    --------
    >>> import tifffile
    >>> from isostain.io import read_image
    >>> _ = tifffile.imwrite("camera.tif", np.full((4, 6, 3), 4095, np.uint16))
    >>> with default_bit_depth(12):
    ...     int(read_image("camera.tif").max())
    65535
    """
    default = _DefaultEntry(check_bit_depth(bit_depth))
    _process_defaults.append(default)
    try:
        with _context_default.set(default):
            yield
    finally:
        _process_defaults.remove(default)


def get_default_bit_depth() -> int | None:
    """Return the value of the innermost `default_bit_depth` block, to pass to another process."""
    default = _context_default.get() or next(iter(_process_defaults[-1:]), None)
    return default.bit_depth if default else None


def check_bit_depth(bit_depth: int | None) -> int | None:
    if bit_depth is not None and bit_depth not in range(8, 17):
        raise InputError(f"bit_depth must be an integer from 8 to 16, got {bit_depth!r}")
    return None if bit_depth is None else int(bit_depth)


def resolve_bit_depth(
    path: Path, max_sample: int, metadata_depth: int | None, bit_depth: int | None, *, lossy: bool = False
) -> int:
    """Return the number of significant bits in 16-bit samples whose maximum is `max_sample`.

    The precedence is `bit_depth`, then `metadata_depth`, then `default_bit_depth`. Pass `metadata_depth=16`
    only if it is reliable: many writers record 16 regardless of the samples.
    """
    if bit_depth is None:
        if metadata_depth and _fits_depth(max_sample, metadata_depth):
            return metadata_depth
        bit_depth = get_default_bit_depth()
        tolerance = _MAX_OVERSHOOT if lossy or bit_depth else 1
        candidates = [depth for depth in _CAMERA_DEPTHS if max_sample < tolerance * 2**depth]
        if not candidates and not (bit_depth and _fits_depth(max_sample, bit_depth)):
            return 16
        if bit_depth is None:
            if not max_sample:  # black at any depth
                return 16
            raise InputError(
                f"{path} has an ambiguous bit depth: its metadata does not specify how many of its 16 bits are "
                f"significant, and samples up to {max_sample} fit {', '.join(map(str, candidates))} or 16 bits; "
                f"pass the true value with {_OPTION_HINT}"
            )
    _check_samples(path, max_sample, bit_depth)
    return bit_depth


def scale_to_uint16(path: Path, pixels: NDArray[Any], bit_depth: int) -> NDArray[Any]:
    """Scale RGB or RGBA `pixels` of `bit_depth` bits so that white is 65535. `path` is for error messages."""
    if bit_depth == 16:
        return pixels
    _check_samples(path, int(pixels[..., :3].max()), bit_depth)
    scaled = _build_scaling_lut(bit_depth)[pixels]
    if pixels.shape[2] == 4 and not _fits_depth(pixels[..., 3].max(), bit_depth):  # 16-bit alpha
        scaled[..., 3] = pixels[..., 3]
    return scaled


def _fits_depth(max_sample: int, bit_depth: int) -> bool:
    return bool(max_sample < _MAX_OVERSHOOT * 2**bit_depth)


def _check_samples(path: Path, max_sample: int, bit_depth: int) -> None:
    if not _fits_depth(max_sample, bit_depth):
        raise InputError(
            f"{path} has a sample of {max_sample}, which does not fit a bit depth of {bit_depth}; "
            f"correct its metadata, or pass the true value with {_OPTION_HINT}"
        )


@cache
def _build_scaling_lut(bit_depth: int) -> NDArray[np.uint16]:
    return np.rint(np.arange(2**16) * (65535 / (2**bit_depth - 1))).clip(0, 65535).astype(np.uint16)
