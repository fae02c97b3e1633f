"""The staining network's inputs. Nothing here is learned, so training and inference share it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isostain._shared.kernels import kernel
from isostain.color.hsd import DENSITY_OFFSET
from isostain.color.pixels import Bytes, Floats, Mask, flatten_pixels
from isostain.methods.dcgmm.anchors import OPPONENT, to_soft_density

PLANE_COUNT, TERM_COUNT, SCALAR_COUNT = 6, 10, 9
_MIN_DENSITY, _FULL_DENSITY = 0.04, 0.1  # a pixel's weight rises to 1 between these densities
_MIN_DEVIATION = (0.05, 0.02, 0.02)  # relative to the mean density; avoids amplifying noise in flat tissue
_TYPICAL_CHROMA = 0.25  # typical tissue has cx = −0.25 and cy = 0.25
_MAX_INPUT = 6.0  # inputs are clipped at this many standard deviations
_TILE_AREA, _IMAGE_AREA = 1e4, 1.2e5  # pixels: about 100² and 350², between which confidence grows fastest
_LEVELS = np.arange(256, dtype=np.float32)


class PatchSet(NamedTuple):
    """The network's view of a `Sample`, or of a subset of its patches. Patch sizes are multiples of 4."""

    patches: Bytes
    tissue: Mask
    white: Floats
    has_background: bool
    area: float
    mpp: float | None


class NetworkInputs(NamedTuple):
    """The network's inputs for n patch sets."""

    #: (n · patches, 6, height, width): each pixel's color, whitened over its set and relative to the mean.
    #: Both are invariant to stain strength, and the first is nearly invariant to hue.
    planes: NDArray[np.float32]
    #: (n, 10, pixels): each pixel's weight, alone and times its color's 3 offsets from the mean and their products
    terms: NDArray[np.float32]
    #: (n, 9): the mean color and its scale, the tissue area, whether there is background, and the pixel size
    scalars: NDArray[np.float32]


def compute_network_inputs(patch_sets: Sequence[PatchSet]) -> NetworkInputs:
    """Compute the inputs for `patch_sets`, which must all have the same shape."""
    count, (patches, height, width) = len(patch_sets), patch_sets[0].tissue.shape
    colors = np.empty((count, 4, patches * height * width), np.float32)
    terms = np.empty((count, TERM_COUNT, colors.shape[2]), np.float32)
    luts = to_soft_density(
        _LEVELS / np.array([patch_set.white for patch_set in patch_sets], np.float32)[..., None], np
    )
    for patch_set, lut, out, set_terms in zip(patch_sets, luts, colors, terms, strict=True):
        _fill_colors_and_weights(
            flatten_pixels(patch_set.patches), flatten_pixels(patch_set.tissue), lut, out, set_terms[0]
        )
    weights = terms[:, :1]
    moments = (np.multiply(colors, weights, out=terms[:, 1:5]) @ colors.mT).tolist()
    matrices, scalars = (
        np.array(column, np.float32)
        for column in zip(*map(_summarize_moments, patch_sets, moments, strict=True), strict=True)
    )
    planes = matrices[:, None, :PLANE_COUNT] @ colors.reshape(count, 4, patches, -1).swapaxes(1, 2)
    offsets = matrices[:, PLANE_COUNT:] @ colors
    weighted = np.multiply(weights, offsets, out=terms[:, 1:4])
    np.multiply(weighted, offsets, out=terms[:, 4:7])
    np.multiply(weighted[:, :1], offsets[:, 1:], out=terms[:, 7:9])
    np.multiply(weighted[:, 1], offsets[:, 2], out=terms[:, 9])
    planes.clip(-_MAX_INPUT, _MAX_INPUT, out=planes)
    return NetworkInputs(planes.reshape(-1, PLANE_COUNT, height, width), terms, scalars)


@kernel
def _fill_colors_and_weights(
    pixels: Bytes, tissue: Mask, lut: Floats, colors: Floats, weights: Floats
) -> None:
    """Fill `colors` (4, n) with tone, the two parts of chroma and 1; and `weights` (n,), which sum to 1."""
    total = np.float64(1e-6)
    for i in range(len(tissue)):
        is_tissue = np.float32(tissue[i])  # other pixels get zero density, like the background
        red, green, blue = lut[0, pixels[3 * i]], lut[1, pixels[3 * i + 1]], lut[2, pixels[3 * i + 2]]
        for row in range(3):
            colors[row, i] = is_tissue * (
                OPPONENT[row, 0] * red + OPPONENT[row, 1] * green + OPPONENT[row, 2] * blue
            )
        colors[3, i] = 1
        weights[i] = weight = is_tissue * min(
            max((colors[0, i] - _MIN_DENSITY) * (1 / (_FULL_DENSITY - _MIN_DENSITY)), 0.01), 1.0
        )
        total += weight
    for i in range(len(weights)):
        weights[i] *= np.float32(1 / total)


def _summarize_moments(
    patch_set: PatchSet, moments: list[list[float]]
) -> tuple[list[list[float]], list[float]]:
    """Return the matrix (9, 4) from a patch set's colors to its planes and offsets, and its scalar inputs."""
    (tt, tx, ty, t), (_, xx, xy, x), (_, _, yy, y), _ = moments
    scale = max(t, 0.0) + DENSITY_OFFSET
    # The Cholesky factor of the covariance: tone first, then the chroma that tone does not explain.
    a = math.sqrt(max(tt - t * t, 0.0) + (_MIN_DEVIATION[0] * scale) ** 2)
    b, d = (tx - t * x) / a, (ty - t * y) / a
    c = math.sqrt(max(xx - x * x - b * b, 0.0) + (_MIN_DEVIATION[1] * scale) ** 2)
    e = (xy - x * y - b * d) / c
    f = math.sqrt(max(yy - y * y - d * d - e * e, 0.0) + (_MIN_DEVIATION[2] * scale) ** 2)

    def make_centered_row(tone_gain: float, x_gain: float, y_gain: float) -> list[float]:
        return [tone_gain, x_gain, y_gain, -(tone_gain * t + x_gain * x + y_gain * y)]

    matrix = [
        make_centered_row(1 / a, 0.0, 0.0),
        make_centered_row(-b / a / c, 1 / c, 0.0),
        make_centered_row((b * e / c - d) / a / f, -e / c / f, 1 / f),
        [1 / scale, 0.0, 0.0, -1.0],
        [0.0, 3 / scale, 0.0, 3 * _TYPICAL_CHROMA],
        [0.0, 0.0, 3 / scale, -3 * _TYPICAL_CHROMA],
        make_centered_row(1 / scale, 0.0, 0.0),
        make_centered_row(0.0, 1 / scale, 0.0),
        make_centered_row(0.0, 0.0, 1 / scale),
    ]
    # Both area features saturate, so that a whole slide stays within the training distribution.
    context = [
        2 * (_TILE_AREA / (patch_set.area + _TILE_AREA / 10)) ** 0.3 - 1,
        2 * patch_set.area / (patch_set.area + _IMAGE_AREA) - 1,
        patch_set.has_background,
        patch_set.mpp is not None,
        math.log(min(max(patch_set.mpp or 2, 0.25), 16) / 2),
    ]
    return matrix, [t, x, y, scale, *context]
