"""Measure one stain map per slide from its pooled tiles, with bounded memory use."""

from collections.abc import Callable, Collection
from functools import lru_cache
from typing import Any

from isostain._shared.result import Result, capture_result
from isostain._shared.threads import map_in_threads
from isostain.color.pixels import Pixels
from isostain.errors import NoTissueError
from isostain.maps.stain_map import PixelMap
from isostain.methods.base import Measurement
from isostain.normalization.normalizer import Normalizer

MAX_POOLED_TILES = 64  #: per slide; at two patches per tile, this matches the sample size of a slide file
_MAP_CACHE_SIZE = 128  # maps of 0.6 to 2 MB; an evicted map is rebuilt from its measurement in milliseconds


def measure_slide_maps(
    normalizer: Normalizer,
    slides: Collection[str],
    read_tiles: Callable[[str], tuple[list[Pixels], float | None]],
    workers: int | None,
) -> Callable[[str], PixelMap | None]:
    """Measure each slide from the tiles and mpp that `read_tiles` returns. Return a lookup from slide to map.

    The lookup returns None if the sampled tiles were blank. They may have missed the only tissue, so the caller
    should then measure each tile separately.
    """

    def measure_slide(slide: str) -> Result[Measurement[Any]]:
        tiles, mpp = read_tiles(slide)
        stain = normalizer.reference.stain
        if not tiles:
            return Result(error=NoTissueError())
        return capture_result(normalizer.measure, tiles, mpp=mpp, stain=stain, workers=1)

    results = dict(zip(slides, map_in_threads(measure_slide, list(slides), workers), strict=True))

    @lru_cache(_MAP_CACHE_SIZE)
    def get_map(slide: str) -> PixelMap | None:
        result = results.get(slide)
        if result is None or isinstance(result.error, NoTissueError):
            return None
        return normalizer.method.build_map(result, normalizer.reference)

    return get_map
