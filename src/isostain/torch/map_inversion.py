"""Estimate a slide's staining from its map, which stores only a look-up table from that staining to the reference."""

import copy
import os
from collections.abc import Callable
from typing import Any

import numpy as np
from msgspec.structs import replace

from isostain._shared.type_aliases import PathLike
from isostain.color.pixels import Bytes, Floats, to_uint8
from isostain.errors import UnmeasurableError
from isostain.maps.stain_map import PixelMap, StainMap
from isostain.methods.base import Measurement
from isostain.normalization.normalizer import Normalizer
from isostain.phantom import phantom

_PHANTOM_SIZE = 160  # pixels: enough nuclei to measure, at about 0.1 s per map
_NEWTON_STEPS = 12
_DIFFERENCE_STEP, _MAX_STEP = 0.01, 0.15  # for colors from 0 to 1
_DAMPING = 1e-3  # the inverse is not unique where a map is flat, so stay near the initial estimate


def is_map(source: object) -> bool:
    return isinstance(source, PixelMap) or (
        isinstance(source, str | os.PathLike) and os.fspath(source).lower().endswith(".json")
    )


def make_staining_reader(normalizer: Normalizer) -> Callable[[PixelMap | PathLike], Measurement[Any]]:
    """Return a function that applies a map's inverse to a phantom in the reference staining, and measures it."""
    stain = normalizer.reference.stain
    fixed_stain_normalizer = copy.copy(normalizer)
    fixed_stain_normalizer.method = replace(normalizer.method, assume_stain=stain)
    # Normalize twice, since one pass does not fully reach the reference.
    reference_image = fixed_stain_normalizer.transform(
        fixed_stain_normalizer.transform(phantom((_PHANTOM_SIZE, _PHANTOM_SIZE)).image)
    )

    def measure_staining(source: PixelMap | PathLike) -> Measurement[Any]:
        mapping = source if isinstance(source, PixelMap) else StainMap.load(source)
        if not mapping.status.measured:
            raise UnmeasurableError(mapping.status)
        return fixed_stain_normalizer.measure(_apply_inverse(mapping, reference_image), stain=stain)

    return measure_staining


def _apply_inverse(mapping: PixelMap, image: Bytes) -> Bytes:
    """Return the image that `mapping` would map to `image`, by Newton's method on each pixel."""
    stain_map = mapping.as_stain_map()
    target = estimate = image.astype(np.float32) / 255
    for _ in range(_NEWTON_STEPS):
        # Step toward mid-gray, to stay inside the look-up table.
        deltas = np.where(estimate > 0.5, -_DIFFERENCE_STEP, _DIFFERENCE_STEP).astype(np.float32)
        mapped = stain_map.apply(estimate, 1)
        perturbed = [stain_map.apply(estimate + deltas * axis, 1) for axis in np.eye(3, dtype=np.float32)]
        jacobian: Floats = (np.stack(perturbed, axis=-2) - mapped[..., None, :]) / deltas[..., None]
        normal_matrix = jacobian @ jacobian.swapaxes(-1, -2) + _DAMPING * np.eye(3, dtype=np.float32)
        step = np.linalg.solve(normal_matrix, jacobian @ (target - mapped)[..., None])[..., 0]
        estimate = (estimate + step.clip(-_MAX_STEP, _MAX_STEP)).clip(0, 1)
    return to_uint8(estimate)
