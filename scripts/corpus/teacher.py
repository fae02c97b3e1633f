"""Label the overview of a slide, at half its resolution: about 8 µm/px.

The teacher knows the whole slide's white point and noise, and sees finer detail than the network that learns from it.
"""

import numpy as np
from PIL import Image
from scipy import ndimage

from isostain.network.training.corpus import UNLABELED
from isostain.tissue.classes import BACKGROUND, FOLD, PEN, TISSUE

MIN_DENSITY = 0.028  # of tissue; review.json raises it for a slide whose glass is stained
REVIEWED_FOLD_COUNT = 3  # of each slide's candidates
MAX_GAP_AREA = 0.02e6 / 64  # 0.02 mm², in label pixels: a large fat cell
MIN_FRAGMENT_AREA = 0.015e6 / 64


def estimate_white_point(pixels: np.ndarray) -> np.ndarray:
    """Return the most common bright color."""
    sample = pixels[::5, ::5].reshape(-1, 3)
    lightness = sample.min(axis=1)
    counts = np.bincount(lightness, minlength=256)
    counts[: int(np.percentile(lightness, 97)) - 12] = 0
    return sample[abs(lightness.astype(int) - counts.argmax()) <= 1].mean(axis=0, dtype=np.float64)


def reduce_blocks(array: np.ndarray, function: np.ufunc) -> np.ndarray:
    return function(
        function(array[::2, ::2], array[1::2, ::2]), function(array[::2, 1::2], array[1::2, 1::2])
    )


def dilate(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate by an octagon."""
    for step in range(radius):
        source, mask = mask, mask.copy()
        mask[1:] |= source[:-1]
        mask[:-1] |= source[1:]
        source = mask.copy() if step % 2 else source  # a square, or a cross
        mask[:, 1:] |= source[:, :-1]
        mask[:, :-1] |= source[:, 1:]
    return mask


def erode(mask: np.ndarray, radius: int) -> np.ndarray:
    return ~dilate(~mask, radius)


def close(mask: np.ndarray, radius: int) -> np.ndarray:
    return erode(dilate(np.pad(mask, radius), radius), radius)[radius:-radius, radius:-radius]


def select_small(mask: np.ndarray, max_area: float) -> np.ndarray:
    components, _ = ndimage.label(mask)
    return mask & (np.bincount(components.ravel()) < max_area)[components]


def compute_densities(overview: Image.Image) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the white point, and for each label pixel the mean optical density (h, w, 3) and its peak (h, w)."""
    pixels = np.asarray(overview)[: overview.height // 2 * 2, : overview.width // 2 * 2]
    white = estimate_white_point(pixels)
    luts = np.log(white[:, None] / np.arange(256).clip(1)).astype(np.float32)
    channels = [luts[channel][pixels[..., channel]] for channel in range(3)]
    peak = reduce_blocks(np.maximum(np.maximum(channels[0], channels[1]), channels[2]), np.maximum)
    return white, np.dstack([reduce_blocks(channel, np.add) / 4 for channel in channels]), peak


def label_tissue(density: np.ndarray, peak: np.ndarray, is_h_and_e: bool, min_density: float) -> np.ndarray:
    """Label tissue with its fat, background, and the ink on H&E. Ambiguous pixels are `UNLABELED`."""
    # Shading and glue are smooth, and membranes are not: compare with the local minimum too.
    stained = peak - ndimage.uniform_filter(ndimage.minimum_filter(peak, 5), 5).clip(0, 0.03) > min_density
    stained &= ~select_small(stained, 3)
    if is_h_and_e:  # dust, scratches, bubbles and coverslip edges are gray, as a weak counterstain can be too
        weight = stained / (peak.clip(0) + 0.05)
        red, green, blue = (ndimage.uniform_filter(density[..., c] * weight, 13) for c in range(3))
        stained &= np.hypot(green - red, green - blue) > 0.11 * (green.clip(0) + 1e-3)
    membranes = stained & ~dilate(erode(stained, 2), 3)
    tissue = close(stained, 1) | dilate(erode(close(membranes, 7), 5), 5)
    tissue |= select_small(~tissue, MAX_GAP_AREA)
    fragments = select_small(tissue, MIN_FRAGMENT_AREA)
    labels = np.where(tissue & ~fragments, np.uint8(TISSUE), np.uint8(BACKGROUND))
    labels[fragments & ~select_small(tissue, MIN_FRAGMENT_AREA / 8)] = UNLABELED
    # Torn fat is neither clearly tissue nor clearly background.
    sparse = dilate(erode(close(stained, 14), 12), 12) & (
        ndimage.uniform_filter(np.float32(membranes), 25) > 0.03
    )
    labels[sparse & (labels == BACKGROUND)] = UNLABELED
    if is_h_and_e:  # neither stain absorbs more red than green
        ink = (density[..., 0] > 1.12 * density[..., 1]) & (density[..., 0] > 0.25)
        labels[dilate(ink, 1)] = UNLABELED
        labels[ink & ~select_small(ink, MIN_FRAGMENT_AREA / 4)] = PEN
    return labels


def find_fold_candidates(density: np.ndarray, tissue: np.ndarray, count: int) -> np.ndarray:
    """Number up to `count` narrow, elongated bands that are far darker than their surroundings, best first."""
    if not tissue.any():
        return np.zeros(tissue.shape, np.uint8)
    total = ndimage.gaussian_filter(density[..., 0] + density[..., 1] + density[..., 2], 1.0)
    surroundings = ndimage.grey_opening(ndimage.grey_closing(total, 5), 21)
    excess = total - np.maximum(1.45 * surroundings + 0.15, np.percentile(total[tissue][::7], 90))
    components, component_count = ndimage.label(close(tissue & (excess > 0), 1))
    scores = np.zeros(component_count + 1)
    for index, box in enumerate(ndimage.find_objects(components), 1):
        if max(side.stop - side.start for side in box) > 25:
            component = components[box] == index
            minor, major = np.sqrt(np.linalg.eigvalsh(np.cov(np.nonzero(component))))
            fill = component.sum() / (12 * (minor + 0.3) * major)
            scores[index] = np.log(major) * min(major / (minor + 1), 6) * fill * excess[box][component].mean()
    ranks = np.zeros(len(scores), np.uint8)
    best = np.argsort(-scores)[: min(count, np.count_nonzero(scores > 0))]
    ranks[best] = 1 + np.arange(len(best))
    return ranks[components]


def apply_review(labels: np.ndarray, peak: np.ndarray, candidates: np.ndarray, review: dict) -> np.ndarray:
    """Apply a slide's entry of review.json. Its coordinates are fractions of the overview's width and height."""
    labels, (height, width) = labels.copy(), labels.shape
    labels[dilate(candidates > REVIEWED_FOLD_COUNT, 2) & (labels == TISSUE)] = UNLABELED
    for key, label in (("folds", FOLD), ("uncertain_folds", UNLABELED)):
        for x, y in review.get(key, ()):
            if rank := candidates[int(y * height), int(x * width)]:
                labels[dilate(candidates == rank, 6) & (labels == TISSUE)] = UNLABELED
                labels[candidates == rank] = label
    for correction, left, top, right, bottom in review.get("boxes", ()):
        box = np.s_[round(top * height) : round(bottom * height), round(left * width) : round(right * width)]
        if correction == "pen":
            labels[box][labels[box] != BACKGROUND] = UNLABELED
            labels[box][dilate(erode(peak[box] > 0.2, 8), 8)] = PEN
        elif correction == "fat":  # too faint for the teacher
            labels[box][labels[box] == BACKGROUND] = UNLABELED
        else:
            labels[box] = {"background": BACKGROUND, "unlabeled": UNLABELED}[correction]
    return labels


def label_overview(overview: Image.Image, stain: str, review: dict) -> np.ndarray:
    """Return the labels of a slide, corrected by its `review`."""
    _, density, peak = compute_densities(overview)
    labels = label_tissue(density, peak, stain == "H&E", review.get("min_density", MIN_DENSITY))
    # The candidates that were not reviewed stay unlabeled. A slide with some folds usually has many.
    candidates = find_fold_candidates(density, labels == TISSUE, 80 if "folds" in review else 6)
    return apply_review(labels, peak, candidates, review)
