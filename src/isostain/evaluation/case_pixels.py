"""Read the pixels that represent a case: a whole image, or a 4 × 4 mosaic of slide tiles or stored patches."""

from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from isostain.color.pixels import Bytes
from isostain.errors import NoTissueError
from isostain.evaluation.color_metrics import as_rgb
from isostain.io import Slide, is_slide, open_slide, read_stored_image
from isostain.io.codecs.decoding import apply_orientation
from isostain.patches.stores import is_store, open_store
from isostain.tissue.sampling.layout import sample_stratified
from isostain.tissue.sampling.overviews import screen_source
from isostain.tissue.sampling.sources import open_source

_TILE_SIZE, TILES_PER_ROW = 256, 4
_TILE_COUNT = TILES_PER_ROW**2


class CasePixels(NamedTuple):
    rgb: Bytes
    mpp: float | None  #: from a slide's metadata
    origins: tuple[tuple[int, int], ...] = ()  #: (x, y) of each tile of a slide; empty for an image
    orientation: int = 1  #: an image's EXIF orientation; `rgb` is in the stored frame, like masks


def read_case_pixels(path: Path) -> CasePixels:
    if is_store(path):
        return CasePixels(_read_store_mosaic(path), None)
    if not is_slide(path):
        pixels, orientation = read_stored_image(path)
        return CasePixels(as_rgb(pixels), None, orientation=orientation)
    with open_slide(path) as slide:
        origins = _choose_tile_origins(slide)
        return CasePixels(_read_slide_mosaic(slide, origins), slide.mpp, origins)


def read_matching_pixels(path: Path, original: CasePixels) -> Bytes:
    """Read the same coordinates as `original` from another version of the image, slide or store."""
    if is_store(path):
        return _read_store_mosaic(path)
    with open_slide(path) as slide:
        if original.origins:
            return _read_slide_mosaic(slide, original.origins)
        rgb = slide.read(0, 0, 0, slide.levels[0].width, slide.levels[0].height)
    if (
        path.suffix.lower() == ".bmp"
    ):  # BMP has no orientation tag, so undo the orientation applied on writing
        return np.ascontiguousarray(
            apply_orientation(rgb, {6: 8, 8: 6}.get(original.orientation, original.orientation))
        )
    return rgb


def _choose_tile_origins(slide: Slide) -> tuple[tuple[int, int], ...]:
    """Spread tiles evenly over the tissue, or use the slide's center if there is none."""
    with open_source(slide, workers=1) as source:
        centers = [overview.get_block_centers() for overview in screen_source(source)]
    rows, columns = map(np.concatenate, zip(*centers, strict=True))
    size = np.array([slide.levels[0].width, slide.levels[0].height])
    if not len(rows):
        return (tuple((size // 2 - _TILE_SIZE // 2).clip(0).tolist()),) * _TILE_COUNT
    indices = ((np.arange(_TILE_COUNT) + 0.5) * len(rows) / _TILE_COUNT).astype(int)
    origins = np.stack([columns[indices], rows[indices]], axis=1) - _TILE_SIZE // 2
    return tuple(map(tuple, np.minimum(origins, size - _TILE_SIZE).clip(0).tolist()))


def _read_slide_mosaic(slide: Slide, origins: tuple[tuple[int, int], ...]) -> Bytes:
    return _assemble_mosaic([slide.read(0, x, y, _TILE_SIZE, _TILE_SIZE) for x, y in origins])


def _read_store_mosaic(path: Path) -> Bytes:
    with open_store(path) as store:
        if not len(store):
            raise NoTissueError
        patches = list(map(as_rgb, store.read(sample_stratified(len(store), _TILE_COUNT).tolist())))
    height, width = (min(_TILE_SIZE, *(patch.shape[axis] for patch in patches)) for axis in range(2))
    return _assemble_mosaic([patch[:height, :width] for patch in islice(cycle(patches), _TILE_COUNT)])


def _assemble_mosaic(tiles: list[Bytes]) -> Bytes:
    return np.vstack([np.hstack(tiles[i : i + TILES_PER_ROW]) for i in range(0, len(tiles), TILES_PER_ROW)])
