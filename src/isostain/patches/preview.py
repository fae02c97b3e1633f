"""A thumbnail of a slide, with its patches outlined."""

import numpy as np
from PIL import Image, ImageDraw

from isostain.color.pixels import Bytes
from isostain.io import Slide
from isostain.patches.layout import PatchLayout
from isostain.tissue.sampling.sources import open_source

_MAX_SIZE = 1024
_OUTLINE_COLOR = (0, 110, 60)  # green, far from hematoxylin and eosin
_MIN_BOX_SIZE = 4  # pixels; smaller boxes are all outline, so they are drawn more transparently


def draw_patch_preview(slide: Slide, layout: PatchLayout, workers: int | None = None) -> Bytes:
    """Draw the patches on an RGB thumbnail of the scanned area, at most 1024 × 1024 pixels."""
    base_level = slide.levels[0]
    downsample = max(base_level.width / _MAX_SIZE, base_level.height / _MAX_SIZE, 1)
    with open_source(slide, workers=workers) as source:
        overview = Image.fromarray(source.read_overview(downsample).pixels)
    thumbnail = overview.resize(
        (max(round(base_level.width / downsample), 1), max(round(base_level.height / downsample), 1))
    )
    outlined, origins = thumbnail.copy(), layout.coords - slide.origin
    draw = ImageDraw.Draw(outlined)
    for box in np.unique(np.hstack([origins, origins + layout.extent]) // downsample, axis=0).tolist():
        draw.rectangle(box, outline=_OUTLINE_COLOR)
    return np.array(
        Image.blend(thumbnail, outlined, 0.4 if layout.step < _MIN_BOX_SIZE * downsample else 0.8)
    )
