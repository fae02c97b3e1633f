"""Metrics of color constancy, and of the distortion that normalization introduces.

Images are (H, W, 3 or 4), of any dtype that a `Normalizer` accepts, and are measured at 8 bits, composited on white.
Masks are (H, W). A metric over zero pixels is NaN.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain._shared.kernels import kernel
from isostain.color.lab import ciede2000, to_lab
from isostain.color.pixels import Bytes, Floats, ImageLike, Mask, as_pixels
from isostain.errors import InputError
from isostain.io.slides.base import composite_on_white

_RGB_SUM_BINS = 3 * 255 + 1
_STEP = 2  # of the finite differences, in pixels; at 1 they are mostly noise


class Variation(NamedTuple):
    sd: float  #: the sample standard deviation
    cv: float  #: the coefficient of variation: `sd` over the mean


class Spread(NamedTuple):
    """Root mean square distances in CIELAB. Their squares add up to the total variance."""

    within: float  #: from each color to its group's mean
    between: float  #: from each color's group mean to the overall mean


class Structure(NamedTuple):
    correlation: float  #: of the gradients before and after: 1 if preserved, 0 if lost, below 0 if inverted
    contrast: float  #: the ratio of the gradients' norms, after to before


def nmi(image: ImageLike, mask: ArrayLike) -> float:
    """Normalized median intensity: the median of (R + G + B) / 3 in `mask`, over the image's 95th percentile.

    Parameters
    ----------
    image : (height, width, 3) array
    mask : (height, width) array of bool

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> gray = np.full((8, 8, 3), 119, np.uint8)
    >>> gray[:2] = 238
    >>> nmi(gray, gray[..., 0] < 200)
    0.5
    """
    rgb = as_rgb(image)
    mask_counts, image_counts = _count_sums(rgb.reshape(-1, 3), as_mask(mask, rgb).ravel())
    return _compute_quantile(mask_counts, 0.5) / (_compute_quantile(image_counts, 0.95) or np.nan)


def variation(values: ArrayLike) -> Variation:
    """The SD and CV of the values that are not NaN, such as the NMI of each image of a laboratory.

    Parameters
    ----------
    values : (n,) array

    Examples
    --------
    >>> [round(value, 2) for value in variation([1, 2, 3, np.nan])]
    [1.0, 0.5]
    """
    samples = np.asarray(values, float)
    samples = samples[~np.isnan(samples)]
    if len(samples) < 2:
        return Variation(np.nan, np.nan)
    sd = float(samples.std(ddof=1))
    return Variation(sd, sd / (float(samples.mean()) or np.nan))


def median_colour(image: ImageLike, mask: ArrayLike) -> Floats:
    """The CIELAB color (3,) of the median red, green and blue in `mask`.

    Parameters
    ----------
    image : (height, width, 3) array
    mask : (height, width) array of bool

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> gray = np.full((8, 8, 3), 119, np.uint8)
    >>> round(median_colour(gray, np.ones((8, 8), bool))[0])
    50
    """
    rgb = as_rgb(image)
    counts = _count_levels(rgb.reshape(-1, 3), as_mask(mask, rgb).ravel())
    return srgb_to_lab(np.array([_compute_quantile(channel, 0.5) for channel in counts]))


def colour_spread(colours: ArrayLike, groups: Sequence[object]) -> Spread:
    """The RMS distance of CIELAB `colours` from the mean, within and between `groups`. NaN rows are skipped.

    Parameters
    ----------
    colours : (n, 3) array
    groups : sequence of n names

    Examples
    --------
    >>> within, between = colour_spread([(50, 0, 0), (50, 0, 0), (60, 0, 0), (60, 0, 0)], list("aabb"))
    >>> within == 0 < between
    True
    """
    lab = np.asarray(colours, float)
    if lab.shape != (len(groups), 3):
        raise InputError(
            f"expected colours of shape ({len(groups)}, 3), a row for each entry of groups; got {lab.shape}"
        )
    valid = ~np.isnan(lab).any(axis=1)
    if valid.sum() < 2:
        return Spread(np.nan, np.nan)
    lab, group_indices = lab[valid], np.unique(np.asarray(groups)[valid], return_inverse=True)[1]
    centers = np.stack(
        [np.bincount(group_indices, axis) / np.bincount(group_indices) for axis in lab.T], axis=1
    )[group_indices]
    offsets = lab - centers, centers - lab.mean(axis=0)
    return Spread(*(float(np.sqrt(np.square(offset).sum(axis=1).mean())) for offset in offsets))


def structure_kept(before: ImageLike, after: ImageLike) -> Structure:
    """Compare gradients: the differences in R + G + B between pixels two apart, vertically and horizontally.

    Parameters
    ----------
    before, after : (height, width, 3) array
        Of the same size: uint8, uint16, or float from 0 to 1.

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> noise = 2 * np.random.default_rng(0).integers(128, size=(32, 32, 3), dtype=np.uint8)
    >>> [round(value, 2) for value in structure_kept(noise, noise // 2)]  # correlation, and ratio
    [1.0, 0.5]
    """
    old, new, cross = _sum_gradient_products(*_as_rgb_pair(before, after))
    if not old:
        return Structure(np.nan, np.nan)
    return Structure(cross / (float(old) * new) ** 0.5 if new else 0.0, (new / old) ** 0.5)


def glass_drift(
    before: ImageLike, after: ImageLike, glass: ArrayLike, *, white: ArrayLike | None = None
) -> float:
    """The CIELAB distance by which the median color of the background, given by the mask `glass`, changed.

    A normalizer is meant to map the background to its reference's white point. If `white` (RGB, 0 to 255) is given
    and is closer than the original color, the distance is measured from it.

    Parameters
    ----------
    before, after : (height, width, 3) array
        Of the same size: uint8, uint16, or float from 0 to 1.
    glass : (height, width) array of bool
    white : (3,) array, optional

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> gray = np.full((8, 8, 3), 119, np.uint8)
    >>> round(glass_drift(gray, gray + 5, np.ones((8, 8), bool)))
    2
    """
    old, new = (median_colour(rgb, glass) for rgb in _as_rgb_pair(before, after))
    targets = [old] if white is None else [old, srgb_to_lab(np.asarray(white))]
    return float(np.linalg.norm(np.array(targets) - new, axis=1).min())


def clipped_share(before: ImageLike, after: ImageLike) -> float:
    """The fraction of pixels that have a channel at 0 or 255 in `after` but none in `before`.

    Parameters
    ----------
    before, after : (height, width, 3) array
        Of the same size: uint8, uint16, or float from 0 to 1.

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> gray = np.full((8, 8, 3), 119, np.uint8)
    >>> clipped_share(gray, 0 * gray)
    1.0
    """
    old, new = (rgb.reshape(-1, 3) for rgb in _as_rgb_pair(before, after))
    return _count_clipped(old, new) / len(old)


def delta_e(first: ImageLike, second: ImageLike) -> float:
    """The mean CIEDE2000 difference between the pixels of two registered images.

    Parameters
    ----------
    first, second : (height, width, 3) array
        Of the same size: uint8, uint16, or float from 0 to 1.

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> gray = np.full((8, 8, 3), 119, np.uint8)
    >>> round(delta_e(gray, gray + 5), 1)
    2.0
    """
    pair = _as_rgb_pair(first, second)
    band_height = max(1, 2**16 // pair[0].shape[1])  # bounds memory: CIEDE2000 allocates dozens of arrays
    total = 0.0
    for top in range(0, len(pair[0]), band_height):
        total += float(ciede2000(*(srgb_to_lab(rgb[top : top + band_height]).T for rgb in pair)).sum())
    return total / pair[0][..., 0].size


def srgb_to_lab(levels: NDArray[np.number]) -> Floats:
    """Convert sRGB (..., 3), from 0 to 255, to CIELAB (..., 3)."""
    return to_lab(-np.log((levels.reshape(-1, 3).T + 1.0) / 256)).T.reshape(levels.shape)


def as_rgb(image: ImageLike) -> Bytes:
    return np.require(composite_on_white(as_pixels(image)), requirements=["C", "W"])


def as_mask(mask: ArrayLike, rgb: Bytes) -> Mask:
    array = np.require(mask, bool, ["C", "W"])
    if array.shape != rgb.shape[:2]:
        raise InputError(f"mask shape {array.shape} does not match image shape {rgb.shape[:2]}")
    return array


def _as_rgb_pair(first: ImageLike, second: ImageLike) -> tuple[Bytes, Bytes]:
    first_rgb, second_rgb = as_rgb(first), as_rgb(second)
    if first_rgb.shape != second_rgb.shape:
        raise InputError(
            f"expected images of the same size, got {first_rgb.shape[:2]} and {second_rgb.shape[:2]}"
        )
    return first_rgb, second_rgb


@kernel
def _compute_quantile(counts: NDArray[np.int64], fraction: float) -> float:
    """Compute a quantile from a histogram, with NumPy's linear interpolation."""
    cumulative = np.cumsum(counts)
    if not cumulative[-1]:
        return np.nan
    rank = fraction * (cumulative[-1] - 1)
    low = np.searchsorted(cumulative, int(np.floor(rank)), side="right")
    high = np.searchsorted(cumulative, int(np.ceil(rank)), side="right")
    return low + (high - low) * (rank % 1)


@kernel
def _count_sums(pixels: Bytes, mask: Mask) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    counts = np.zeros((2, _RGB_SUM_BINS), np.int64)
    for i in range(len(pixels)):
        counts[np.uint8(mask[i]), np.uint64(pixels[i, 0]) + pixels[i, 1] + pixels[i, 2]] += 1
    return counts[1], counts[0] + counts[1]


@kernel
def _count_levels(pixels: Bytes, mask: Mask) -> NDArray[np.int64]:
    counts = np.zeros((3, 256), np.int64)
    for i in range(len(pixels)):
        if mask[i]:
            for channel in range(3):
                counts[channel, pixels[i, channel]] += 1
    return counts


@kernel
def _count_clipped(old: Bytes, new: Bytes) -> int:
    count = 0
    for i in range(len(old)):
        if min(new[i, 0], new[i, 1], new[i, 2]) == 0 or max(new[i, 0], new[i, 1], new[i, 2]) == 255:
            count += min(old[i, 0], old[i, 1], old[i, 2]) > 0 and max(old[i, 0], old[i, 1], old[i, 2]) < 255
    return count


@kernel
def _sum_gradient_products(before: Bytes, after: Bytes) -> tuple[int, int, int]:
    """Return the sums of a², b² and ab, where a and b are the gradients of `before` and `after`."""
    height, width = before.shape[:2]
    rows = np.zeros((2, _STEP + 1, width), np.int32)  # a ring buffer of rows of R + G + B, for each image
    old = new = cross = 0
    for y in range(height):
        old_row, new_row = rows[0, y % (_STEP + 1)], rows[1, y % (_STEP + 1)]
        for x in range(width):
            old_row[x] = np.int32(before[y, x, 0]) + before[y, x, 1] + before[y, x, 2]
            new_row[x] = np.int32(after[y, x, 0]) + after[y, x, 1] + after[y, x, 2]
        old_above, new_above = rows[0, (y + 1) % (_STEP + 1)], rows[1, (y + 1) % (_STEP + 1)]
        for x in range(width - _STEP):
            a, b = old_row[x + _STEP] - old_row[x], new_row[x + _STEP] - new_row[x]
            old, new, cross = old + a * a, new + b * b, cross + a * b
        for x in range(width if y >= _STEP else 0):
            a, b = old_row[x] - old_above[x], new_row[x] - new_above[x]
            old, new, cross = old + a * a, new + b * b, cross + a * b
    return old, new, cross
