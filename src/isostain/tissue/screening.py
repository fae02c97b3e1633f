"""Run the screening network on images. scripts/train_tissue.py trains it."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from isostain._shared.kernels import kernel
from isostain.color.pixels import Bytes, Floats, Mask, flatten_pixels
from isostain.network.session import Session, load_weights
from isostain.tissue.classes import BACKGROUND, BORDER, FOLD, PEN, PIXEL_CLASSES, TISSUE
from isostain.tissue.features import BLOCK_SIZE, FLARE, MEAN, compute_block_features

ALIGNMENT = 2 * BLOCK_SIZE  #: the height and width of a screened image are multiples of this
BACKGROUND_NOISE = 0.06  #: the 99.5th percentile of the background's optical density
# Hysteresis thresholds on the log-odds of a fold or pen. About one real tile in fifteen has a block above the high
# threshold; real pen reaches 4 or more.
_HIGH_LOG_ODDS, _LOW_LOG_ODDS = 1.0, -1.0
_UNMARKED_CLASSES = np.array([BACKGROUND, TISSUE, BORDER], np.uint8)
_MAX_PALE_DENSITY = 0.1  # in optical density against pure white: about level 230
_WHITE_TOLERANCE = 0.015  # in optical density: about four levels
_MIN_BACKGROUND_BLOCK_COUNT = 4


class Screening(NamedTuple):
    """The screening network's predictions for one image."""

    block_classes: Bytes  #: (height / BLOCK_SIZE, width / BLOCK_SIZE), each one of `PIXEL_CLASSES`
    white: Floats  #: (3,): the white point, from 0 to 255
    has_background: bool  #: if not, `white` is an estimate
    stain_probabilities: Floats  #: the probability of each of `STAIN_CLASSES`, for its tissue
    class_counts: list[int]  #: the number of blocks of each of `PIXEL_CLASSES`

    @property
    def tissue_block_count(self) -> int:
        """The number of tissue blocks, including folds."""
        return self.class_counts[TISSUE] + self.class_counts[FOLD]


def is_tissue(classes: Bytes) -> Mask:
    """Return a mask of the tissue in `classes`, including folds."""
    return (classes == TISSUE) | (classes == FOLD)


def screen_images(images: Bytes) -> list[Screening]:
    """Screen RGB `images` (n, height, width, 3) of any scale. Height and width are multiples of `ALIGNMENT`."""
    features = compute_block_features(images)
    logits, image_outputs = _load_network().run(features)
    stain_probabilities = np.exp(np.minimum(image_outputs[:, 4:], 600, dtype=np.float64))
    stain_probabilities /= stain_probabilities.sum(axis=1, keepdims=True) + 1e-300
    classes, densities = logits.argmax(axis=1).astype(np.uint8), features[:, MEAN : MEAN + 3]
    white_outputs = image_outputs[:, :4].tolist()
    return list(
        map(_build_screening, classes, logits, densities, white_outputs, stain_probabilities, strict=True)
    )


def pool_white_points(screenings: Sequence[Screening]) -> tuple[Floats, bool]:
    """Return the white point of images from one slide, weighted by background area, and whether any has background."""
    if len(screenings) == 1:
        return screenings[0].white, screenings[0].has_background
    with_background = [screening for screening in screenings if screening.has_background]
    # Unscanned areas are pure white, and are classified as background in an image that contains nothing else.
    with_tissue = [screening for screening in with_background if screening.tissue_block_count]
    selected = with_tissue or with_background or screenings
    weights = [1 + screening.class_counts[BACKGROUND] for screening in selected]
    white = np.average([screening.white for screening in selected], axis=0, weights=weights)
    return white, bool(with_background)


def pool_stain_probabilities(screenings: Sequence[Screening]) -> Floats:
    """Average the stain probabilities of images from one slide, weighted by tissue area."""
    if len(screenings) == 1:
        return screenings[0].stain_probabilities
    weights = [screening.tissue_block_count + 1e-6 for screening in screenings]
    return np.average([screening.stain_probabilities for screening in screenings], axis=0, weights=weights)


def find_stained_pixels(pixels: Bytes, white: Floats) -> Mask:
    """Return a mask of the 8-bit RGB `pixels` (..., 3) that are darker than `white` by over `BACKGROUND_NOISE`."""
    out = np.empty(pixels.shape[:-1], bool)
    red, green, blue = [int(level * math.exp(-BACKGROUND_NOISE)) for level in white.tolist()]
    _mark_darker(flatten_pixels(pixels[..., :3]), red, green, blue, out.reshape(-1))
    return out


@kernel
def _mark_darker(values: Bytes, red: int, green: int, blue: int, out: Mask) -> None:
    for i in range(len(out)):
        out[i] = (values[3 * i] < red) | (values[3 * i + 1] < green) | (values[3 * i + 2] < blue)


@cache
def _load_network() -> Session:
    return Session(load_weights("tissue"), frugal=True)


def _build_screening(
    block_classes: Bytes,
    logits: Floats,
    block_densities: Floats,
    white_outputs: list[float],
    stain_probabilities: Floats,
) -> Screening:
    """Postprocess the network's outputs for one image, given the mean optical density of each block."""
    white_density, has_background = white_outputs[:3], white_outputs[3] > 0
    class_counts = _count_classes(block_classes)
    if any(class_counts[FOLD:]):
        _threshold_artifacts(block_classes, logits)
        if _relabel_flat_background(block_classes, block_densities):
            white_density = np.median(block_densities[:, block_classes == BACKGROUND], axis=1).tolist()
            has_background = True
        class_counts = _count_classes(block_classes)
    if has_background and class_counts[BACKGROUND] >= _MIN_BACKGROUND_BLOCK_COUNT:
        background = block_densities.reshape(3, -1).compress(block_classes.ravel() == BACKGROUND, axis=1)
        white_density = _refine_white_density(white_density, background)
    white = np.array([max((255 + FLARE) * math.exp(-density) - FLARE, 1.0) for density in white_density])
    return Screening(block_classes, white, has_background, stain_probabilities, class_counts)


def _count_classes(block_classes: Bytes) -> list[int]:
    return list(map(block_classes.tobytes().count, PIXEL_CLASSES))


def _refine_white_density(white_density: list[float], background_densities: Floats) -> list[float]:
    """Correct `white_density`, which can be a few levels off, to the median of the background blocks near it."""
    distances = abs(background_densities - np.array(white_density, np.float32)[:, None]).max(axis=0)
    inliers = background_densities.compress(distances < _WHITE_TOLERANCE, axis=1)
    if inliers.shape[1] < _MIN_BACKGROUND_BLOCK_COUNT:
        return white_density
    return np.sort(inliers)[:, inliers.shape[1] // 2].tolist()


def _threshold_artifacts(block_classes: Bytes, logits: Floats) -> None:
    """Relabel folds and pen in place, by hysteresis thresholding of their log-odds.

    Dense tissue often has a weak artifact score, and the edge of a real artifact can be classified as tissue.
    """
    unmarked_logits, artifact_logits = logits[_UNMARKED_CLASSES], logits[FOLD : PEN + 1]
    block_classes[:] = _UNMARKED_CLASSES[unmarked_logits.argmax(axis=0)]
    log_odds = artifact_logits.max(axis=0) - unmarked_logits.max(axis=0)
    if log_odds.max() > _HIGH_LOG_ODDS:
        from scipy import ndimage  # slow to import, and most images have no artifacts

        labels, count = ndimage.label(log_odds > _LOW_LOG_ODDS)
        marked = np.bincount(labels[log_odds > _HIGH_LOG_ODDS], minlength=count + 1)[labels] > 0
        block_classes[marked] = FOLD + artifact_logits.argmax(axis=0)[marked]


def _relabel_flat_background(block_classes: Bytes, block_densities: Floats) -> bool:
    """Relabel noise-free background that was classified as a border, in place, and return whether there was any.

    It resembles a synthetic margin, but those are pure white.
    """
    pale = (block_classes == BORDER) & (block_densities.max(axis=0) < _MAX_PALE_DENSITY)
    if pale.sum() < max(_MIN_BACKGROUND_BLOCK_COUNT, int(np.count_nonzero(block_classes == BACKGROUND))):
        return False
    if is_background := bool(block_densities[:, pale].max(axis=0).min() > _WHITE_TOLERANCE):
        block_classes[pale] = BACKGROUND
    return is_background
