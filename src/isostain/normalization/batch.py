"""Measure, match and map a batch of images. A single image is a batch of size 1."""

from collections.abc import Callable, Sequence
from itertools import chain
from operator import call
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from isostain._shared.result import Result
from isostain._shared.threads import map_in_threads
from isostain.color.lut import NodeIndices, find_used_nodes
from isostain.color.pixels import Pixels
from isostain.maps.stain_map import Status
from isostain.methods.base import Measurement, Method
from isostain.tissue.sampling.sample import sample_batch
from isostain.tissue.sampling.sources import make_array_source

_PIXELS_PER_GROUP = 2**19  # eight tiles of 256², whose samples and look-up tables fit a core's cache


def normalize_batch(
    method: Method[Any],
    reference: Measurement[Any],
    pixels: Pixels,
    mpp: float | None,
    masks: Sequence[ArrayLike | None],
    workers: int | None,
) -> tuple[Pixels, list[Status]]:
    """Normalize each image of validated `pixels` (..., height, width, 3 or 4) separately, with its own mask."""
    images = [pixels[index] for index in np.ndindex(pixels.shape[:-3])]
    out = np.empty(pixels.shape, pixels.dtype)
    results = out.reshape(-1, *out.shape[-3:])
    group_size = max(1, _PIXELS_PER_GROUP // (pixels.shape[-3] * pixels.shape[-2]))
    groups = [slice(start, start + group_size) for start in range(0, len(images), group_size)]
    # Parallelize over groups or, if there is only one group, within its images.
    workers_per_group = 1 if len(groups) > 1 else workers

    def normalize_slice(group: slice) -> list[Status]:
        return _normalize_group(
            method, reference, images[group], mpp, masks[group], results[group], workers_per_group
        )

    return out, list(chain.from_iterable(map_in_threads(normalize_slice, groups, workers)))


def _normalize_group(
    method: Method[Any],
    reference: Measurement[Any],
    images: Sequence[Pixels],
    mpp: float | None,
    masks: Sequence[ArrayLike | None],
    outputs: Pixels,
    workers: int | None,
) -> list[Status]:
    """Run each step on all images before the next step, so that its code and data stay in the CPU cache."""
    sources = [
        make_array_source(image, mpp).with_mask(mask) for image, mask in zip(images, masks, strict=True)
    ]

    def measure_images() -> list[Result[Measurement[Any]]]:
        return method.measure_samples(
            sample_batch(sources, **method.sampling_options), reference.stain, workers
        )

    def find_nodes() -> list[NodeIndices]:
        return [find_used_nodes(image, method.lut_size) for image in images]

    # The steps are independent, so for a large image they run in parallel.
    steps: list[Callable[[], Any]] = [measure_images, find_nodes]
    results, nodes = map_in_threads(call, steps, workers if images[0].size > 3 * _PIXELS_PER_GROUP else 1)
    maps = method.build_maps(results, reference, nodes)
    for mapping, image, out in zip(maps, images, outputs, strict=True):
        mapping.apply_into(image, out, workers)
    return [mapping.status for mapping in maps]
