"""Classify each pixel of an overview with the mask network."""

from functools import cache
from itertools import product

import numpy as np
from numpy.typing import NDArray

from isostain._shared.threads import map_in_threads
from isostain.color.pixels import Bytes, Floats
from isostain.network.session import Session, load_weights
from isostain.tissue.classes import FOLD

_ALIGNMENT = 32  # the network's largest stride
_TILE_SIZE, _MARGIN = 768, 64  # they bound the memory; the margin gives a tile's edge its context
_FOLD_PENALTY = 1.5  # in log-odds: a false fold drops nuclei, and dark epithelium resembles one
_DENSITY_SCALE = 0.05  # a smaller optical density stays linear


def compress_density(image: Bytes, white_point: Floats) -> NDArray[np.float32]:
    """Return the network's input (3, height, width): optical density, compressed so that pale tissue has contrast."""
    luts = np.arcsinh(np.log((white_point[:, None] + 4) / np.arange(4, 260)) / _DENSITY_SCALE) / 2
    return np.stack([lut.take(image[..., channel]) for channel, lut in enumerate(luts.astype(np.float32))])


def segment_overview(image: Bytes, white_point: Floats, workers: int | None) -> Bytes:
    """Return one of `PIXEL_CLASSES` for each pixel of an RGB `image`, with 0.5 to 120 µm between its samples."""
    classes, session = np.empty(image.shape[:2], np.uint8), _load_network()

    def segment_tile(origin: tuple[int, ...]) -> None:
        y, x = origin
        top, left = min(y, _MARGIN), min(x, _MARGIN)
        tile = image[y - top : y + _TILE_SIZE + _MARGIN, x - left : x + _TILE_SIZE + _MARGIN]
        padding = [(0, max(-size % _ALIGNMENT, 2 * _ALIGNMENT - size)) for size in tile.shape[:2]]
        logits = session(compress_density(np.pad(tile, [*padding, (0, 0)], "symmetric"), white_point)[None])[
            0
        ]
        logits[FOLD] -= _FOLD_PENALTY
        output = classes[y : y + _TILE_SIZE, x : x + _TILE_SIZE]
        output[:] = logits[:, top : top + len(output), left : left + output.shape[1]].argmax(axis=0)

    map_in_threads(
        segment_tile, list(product(*(range(0, size, _TILE_SIZE) for size in classes.shape))), workers
    )
    return classes


@cache
def _load_network() -> Session:
    return Session(load_weights("mask"), frugal=True)
