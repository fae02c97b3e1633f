"""A before-and-after image of phantoms."""

from contextlib import suppress
from pathlib import Path

import numpy as np

from isostain.color.pixels import Bytes
from isostain.errors import InputError
from isostain.io import check_outputs, read_image, write_image
from isostain.normalization.normalizer import Normalizer
from isostain.phantom import LABORATORIES, phantom

_TILE_SIZE, _PADDING = 256, 3


def draw_demo() -> Bytes:
    """Draw a phantom from each laboratory: the original in the top row, and normalized in the bottom row."""
    tiles = np.stack(
        [
            phantom((_TILE_SIZE, _TILE_SIZE), seed=seed, staining=lab).image
            for seed, lab in enumerate(LABORATORIES.values())
        ]
    )
    rows = np.stack([tiles, Normalizer().transform(tiles)])
    padded = np.pad(
        rows, [(0, 0), (0, 0), (_PADDING, _PADDING), (_PADDING, _PADDING), (0, 0)], constant_values=255
    )
    return np.vstack([np.hstack(row) for row in padded])


def write_demo(path: Path, *, overwrite: bool = False) -> None:
    image = draw_demo()
    with suppress(InputError):  # no such file, or not an image
        if np.array_equal(read_image(path), image):  # repeating the demo needs no --overwrite
            return
    check_outputs([path], overwrite=overwrite)
    write_image(path, image)
