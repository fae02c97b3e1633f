"""Validation and conversion of image arrays."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray
from PIL import Image

from isostain.errors import InputError

Pixels = NDArray[Any]
"""RGB or RGBA on the last axis: uint8, uint16, or float from 0 to 1."""
Bytes = NDArray[np.uint8]
Floats = NDArray[np.floating[Any]]
Mask = NDArray[np.bool_]
ImageLike = ArrayLike | Image.Image

# A bicubic kernel with a = −0.75, as in PyTorch and OpenCV, has negative weights that sum to n = 3/16 on each axis,
# so it overshoots by at most 2n(1 + n) = 0.445. Lanczos exceeds that only on patterns made to match its lobes.
_MAX_OVERSHOOT = 0.45
# Lanczos overshoots by 0.14 at a black-to-white edge, so by 0.3 at a corner. Stronger ringing also exceeds 1, which
# an image standardized with a mean and deviation of 0.5 never does.
_MAX_ONE_SIDED_UNDERSHOOT = 0.3
# Ringing is confined to edges, so its mean over an image is small. Pale standardized nuclei fall below 0.
_MAX_MEAN_UNDERSHOOT, _MAX_MEAN_OVERSHOOT = 0.003, 0.02


def get_full_scale(dtype: np.dtype[Any]) -> int:
    """Return the value of pure white, and of full opacity, in `dtype`."""
    return 1 if dtype.kind == "f" else 2 ** (8 * dtype.itemsize) - 1


def to_uint8(pixels: Pixels) -> Bytes:
    """Round to 8 bits; an 8-bit array is returned as it is."""
    if pixels.dtype == np.uint8:
        return pixels
    return np.rint(pixels.astype(np.float32) * (255 / get_full_scale(pixels.dtype))).astype(np.uint8)


def flatten_pixels(pixels: Pixels, dtype: DTypeLike | None = None) -> Pixels:
    """Flatten `pixels` for a kernel. The result is read-only, so that one compiled signature serves any input."""
    flat = np.ascontiguousarray(pixels, dtype).reshape(-1)
    flat.flags.writeable = False
    return flat


def as_pixels(image: ImageLike, channel_axis: int = -1, *, batch: bool = False) -> Pixels:
    """Validate `image` and view it as (height, width, 3 or 4); with `batch`, leading axes are allowed.

    Floats that overshoot 0 to 1 after a resize are clipped, in a copy.
    """
    if isinstance(image, Image.Image) and Image.getmodebase(image.mode) != "L":
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    try:
        pixels = np.asarray(image)
    except ValueError as error:
        raise InputError("the images of a batch differ in size: pass them separately") from error
    if pixels.dtype.kind not in "biuf":
        raise InputError(f"expected an image array, got {type(image).__name__} with dtype {pixels.dtype}")
    if pixels.size == 0:
        raise InputError(f"the image is empty: its shape is {pixels.shape}")
    pixels = _move_channels_last(pixels, channel_axis)
    if pixels.ndim > 3 and not batch:
        raise InputError(f"expected one image, got a batch of shape {pixels.shape}")
    return _clip_overshoot(pixels) if pixels.dtype.kind == "f" else _check_integer_dtype(pixels)


def as_scaled_mask(mask: ArrayLike, shape: tuple[int, int]) -> Mask:
    """Validate `mask` for an image of `shape`. It may have any scale, with the same aspect ratio to within a pixel."""
    array, (height, width) = np.asarray(mask), shape
    if (
        array.ndim != 2
        or not array.size
        or abs(array.shape[0] * width - array.shape[1] * height) > height + width
    ):
        raise InputError(
            f"a mask of shape {array.shape} does not fit an image of shape {shape}: "
            "pass a 2D mask with the image's aspect ratio"
        )
    return array.astype(bool, copy=False)


def map_images(function: Callable[[Pixels], Pixels], image: ImageLike, channel_axis: int = -1) -> Pixels:
    """Check `image`, pass it channels-last to `function`, and restore the caller's layout."""
    result = function(_interleave_channels(as_pixels(image, channel_axis, batch=True)))
    return result if channel_axis == -1 else np.ascontiguousarray(np.moveaxis(result, -1, channel_axis))


def _interleave_channels(pixels: Pixels) -> Pixels:
    """Return `pixels` with interleaved channels. Copying by plane is three times as fast as a plain copy."""
    if abs(pixels.strides[-1]) <= pixels.itemsize:
        return pixels
    out = np.empty(pixels.shape, pixels.dtype)
    for channel in range(pixels.shape[-1]):
        out[..., channel] = pixels[..., channel]
    return out


def _move_channels_last(pixels: Pixels, axis: int) -> Pixels:
    shape = pixels.shape
    if pixels.ndim >= 3:
        if not -pixels.ndim <= axis < pixels.ndim:
            raise InputError(f"channel_axis={axis} does not exist in an array of shape {shape}")
        if shape[axis] in (3, 4):
            return pixels if axis == -1 else np.moveaxis(pixels, axis, -1)
    if pixels.ndim == 2 or (pixels.ndim > 2 and shape[axis] <= 2):
        raise InputError(f"the image is grayscale (shape {shape}); pass an RGB image")
    if pixels.ndim >= 3:
        for candidate in (pixels.ndim - 3, pixels.ndim - 1):
            if shape[candidate] in (3, 4):
                raise InputError(
                    f"shape {shape} has its channels on axis {candidate}: pass channel_axis={candidate}"
                )
    raise InputError(f"expected RGB or RGBA of shape (height, width, 3 or 4), got shape {shape}")


def _check_integer_dtype(pixels: Pixels) -> Pixels:
    if pixels.dtype.kind != "u" or pixels.dtype.itemsize > 2:
        raise InputError(
            f"expected uint8, uint16 or float pixels, got {pixels.dtype}, whose full scale is unknown"
        )
    return pixels


def _clip_overshoot(pixels: Pixels) -> Pixels:
    if pixels.min() >= 0 and pixels.max() <= 1:
        return pixels
    for index in np.ndindex(pixels.shape[:-3]):
        image = pixels[index]
        with np.errstate(over="ignore"):
            undershoot = -np.minimum(image, 0).mean(dtype=np.float64)
            overshoot = (np.maximum(image, 1) - 1).mean(dtype=np.float64)
        check_float_range(float(image.min()), float(image.max()), float(undershoot), float(overshoot))
    return pixels.clip(0, 1).astype(pixels.dtype, copy=False)  # `clip` alone would drop the byte order


def check_float_range(low: float, high: float, mean_undershoot: float, mean_overshoot: float) -> None:
    """Raise unless a float image lies from 0 to 1, apart from the ringing of a bicubic or Lanczos resize.

    Parameters
    ----------
    low, high : float
        The image's minimum and maximum.
    mean_undershoot, mean_overshoot : float
        The means of `max(-value, 0)` and of `max(value - 1, 0)` over all its values.

    Raises
    ------
    InputError
        If a value is not finite, or the image has another scale.
    """
    if not (np.isfinite(low) and np.isfinite(high)):
        raise InputError("the image holds NaN or infinite values")
    if (
        low >= -(_MAX_OVERSHOOT if high > 1 else _MAX_ONE_SIDED_UNDERSHOOT)
        and high <= 1 + _MAX_OVERSHOOT
        and mean_undershoot <= _MAX_MEAN_UNDERSHOOT
        and mean_overshoot <= _MAX_MEAN_OVERSHOOT
    ):
        return
    # ImageNet's standardization takes white to 2.64.
    if 3 < high <= 255 * (1 + _MAX_OVERSHOOT) and low >= -_MAX_OVERSHOOT * high and mean_overshoot > 1:
        remedy = "divide by 255, or convert to uint8"
    else:
        remedy = "if they are standardized, subtract the mean after this step; otherwise rescale or clip them"
    raise InputError(f"float pixels must lie from 0 to 1, got {low:g} to {high:g}: {remedy}")
