"""Batches for the screening network."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from isostain.color.pixels import Bytes, Floats
from isostain.network.training.tissue.composites import make_composite
from isostain.network.training.tissue.slides import TrainingSet
from isostain.simulation import RandomCanvas
from isostain.simulation.random_fields import sample_key
from isostain.tissue.classes import BACKGROUND, PIXEL_CLASSES, STAIN_CLASSES
from isostain.tissue.features import BLOCK_SIZE, compute_block_features

_STAIN_WEIGHTS = {
    "H&E": 52,
    "DAB": 20,
    "red IHC": 2,
    "trichrome": 3,
    "blue": 5,
    "green": 2,
    "yellow": 4,
    "PAS": 7,
}
_STAIN_WEIGHTS |= {"swapped": 15, "smear": 5, "grey": 2, "darkfield": 2}
_SIZE_WEIGHTS = {16: 3, 24: 5, 32: 11, 48: 11, 56: 24, 64: 24, 96: 12, 128: 10}
_BATCH_HEIGHT = 64 * 160  # the total of its images' heights


class Batch(NamedTuple):
    features: NDArray[np.float16]
    block_classes: Bytes
    stain_indices: NDArray[np.int64]
    white_points: Floats
    clear_fractions: Floats


def sample_batch(training_set: TrainingSet, seed: int) -> Batch:
    """Sample composites of one random shape, at scales from nuclei to whole slides."""
    rng = np.random.default_rng(seed)
    height = sample_key(rng, _SIZE_WEIGHTS)
    canvas = RandomCanvas(rng, (height, height + 8 * int(rng.integers(4)) * (rng.random() < 0.3)))
    weights = {
        name: weight
        for name, weight in _STAIN_WEIGHTS.items()
        if name != "PAS" or name in training_set.slides
    }
    names = [sample_key(rng, weights) for _ in range(min(_BATCH_HEIGHT // height, 256))]
    composites = []
    for stain in names:
        mpp = canvas.log_uniform(4, 80) if canvas.bernoulli(0.22) else canvas.log_uniform(0.45, 4)
        composites.append(make_composite(canvas, training_set, stain, mpp, alias=canvas.bernoulli(0.75)))
    images, _, labels, white_points, clear_fractions = map(np.array, zip(*composites, strict=True))
    return Batch(
        compute_block_features(images).astype(np.float16),
        _pool_classes(labels),
        np.array([STAIN_CLASSES.index(stain) for stain in names]),
        white_points.astype(np.float32),
        clear_fractions.astype(np.float32),
    )


def _pool_classes(classes: Bytes) -> Bytes:
    """Give each block the rarest class that covers an eighth of it, so that no edge of a pen stroke is tissue."""
    blocks = classes.reshape(len(classes), classes.shape[1] // BLOCK_SIZE, BLOCK_SIZE, -1, BLOCK_SIZE)
    block_classes = np.full(blocks.shape[:2] + blocks.shape[3:4], BACKGROUND, np.uint8)
    for pixel_class in PIXEL_CLASSES[1:]:
        block_classes[(blocks == pixel_class).sum(axis=(2, 4)) >= 2] = pixel_class
    return block_classes
