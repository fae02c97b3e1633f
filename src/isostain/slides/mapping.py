"""Measure the map of a slide, and read regions through it."""

from isostain.color.pixels import Bytes, Pixels
from isostain.errors import InputError
from isostain.io import Slide
from isostain.io.files.regions import RegionsLike, resolve_regions
from isostain.io.slides.base import make_white_image
from isostain.maps.stain_map import PixelMap
from isostain.normalization.normalizer import Normalizer


def measure_regions(
    normalizer: Normalizer,
    source: Slide | Pixels,
    regions: RegionsLike,
    mpp: float | None,
    workers: int | None,
) -> PixelMap:
    """Measure `source` only inside `regions`. Blank regions are an error, since there may be tissue elsewhere."""
    height, width = (
        (source.levels[0].height, source.levels[0].width) if isinstance(source, Slide) else source.shape[:2]
    )
    mapping = normalizer.mapping(
        source,
        mpp=mpp,
        mask=resolve_regions(regions, width, height).make_thumbnail_mask(width, height),
        workers=workers,
    )
    if mapping.status.blank:
        raise InputError("the regions contain too little tissue to measure the stain; draw larger regions")
    return mapping


def resolve_map(slide: Slide, normalizer: Normalizer | PixelMap | None, workers: int | None) -> PixelMap:
    """Return `normalizer` if it is already a map; otherwise measure `slide` with it."""
    if normalizer is None:
        normalizer = Normalizer()
    if not isinstance(normalizer, Normalizer | PixelMap):
        raise InputError(f"expected a Normalizer or a StainMap, got {type(normalizer).__name__}")
    return normalizer if isinstance(normalizer, PixelMap) else normalizer.mapping(slide, workers=workers)


def read_mapped_region(
    slide: Slide, mapping: PixelMap, level: int, x: int, y: int, width: int, height: int
) -> Bytes:
    """Read a region as `Slide.read` does, with the same pixels as if the whole level had been mapped."""
    margin = mapping.margin
    if not margin:
        return mapping.apply(slide.read(level, x, y, width, height), 1)
    if level:
        raise InputError(
            f"dcgmm-spatial works at full resolution only, got level={level}; read level 0, or use dcgmm"
        )
    region, base_level = make_white_image(width, height), slide.levels[0]
    x0, y0 = max(x, 0), max(y, 0)
    x1, y1 = min(x + width, base_level.width), min(y + height, base_level.height)
    if x0 < x1 and y0 < y1:
        left, top = (max(start - margin, 0) // mapping.alignment * mapping.alignment for start in (x0, y0))
        right, bottom = min(x1 + margin, base_level.width), min(y1 + margin, base_level.height)
        mapped = mapping.apply(slide.read(0, left, top, right - left, bottom - top), 1)
        region[y0 - y : y1 - y, x0 - x : x1 - x] = mapped[y0 - top : y1 - top, x0 - left : x1 - left]
    return region
