"""Screen the low-resolution overviews of a source."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from isostain.color.pixels import Bytes, Floats, Mask
from isostain.tissue.classes import PEN, STAIN_CLASSES
from isostain.tissue.features import BLOCK_SIZE
from isostain.tissue.sampling.sources import Indices, Overview, Source, SourceLike, open_source
from isostain.tissue.screening import Screening, is_tissue, pool_white_points, screen_images

MIN_OPAQUE_ALPHA = 250  #: pixels with a lower alpha are not measured
_H_AND_E, _SWAPPED = STAIN_CLASSES.index("H&E"), STAIN_CLASSES.index("swapped")
# Swapped channels are far rarer in use than in training, where one image in seven has them.
_SWAPPED_PRIOR = 0.15
_MAX_BLACK_LEVEL = 64
_MIN_BORDER_FRACTION = 0.02  # of an overview; a smaller black area is not a border
_TARGET_TISSUE_BLOCK_COUNT = 400  # to choose patches from, if one overview cannot cover a slide


class ScreenedOverview(NamedTuple):
    """An overview and its screening."""

    overview: Overview
    screening: Screening

    def get_pixel_classes(self) -> Bytes:
        """Return the pixel class of each of the overview's samples."""
        return self.screening.block_classes.repeat(BLOCK_SIZE, axis=1).repeat(BLOCK_SIZE, axis=0)

    def get_classes_at(self, rows: Indices, columns: Indices) -> Bytes:
        """Return the class of the block nearest to full-resolution `rows` and `columns`, which are broadcast."""
        y, x = (
            np.searchsorted(
                (sampled[BLOCK_SIZE - 1 : -1 : BLOCK_SIZE] + sampled[BLOCK_SIZE::BLOCK_SIZE]) / 2, coordinates
            )
            for sampled, coordinates in ((self.overview.rows, rows), (self.overview.columns, columns))
        )
        return self.screening.block_classes.take(y * self.screening.block_classes.shape[1] + x)

    def compute_border_level(self) -> float:
        """Return the 90th percentile level (0 to 255) of a dark border or black ink, or 0 if there is none."""
        if not any(self.screening.class_counts[PEN:]):
            return 0.0
        colors = self.overview.pixels[self.get_pixel_classes() >= PEN, :3]
        dark = colors[colors.max(axis=1) < _MAX_BLACK_LEVEL]
        if len(dark) <= _MIN_BORDER_FRACTION * self.overview.rows.size * self.overview.columns.size:
            return 0.0
        return float(np.percentile(dark.mean(axis=1), 90))

    def get_block_centers(self, block_mask: Mask | None = None) -> tuple[Indices, Indices]:
        """Return the full-resolution rows and columns of the centers of `block_mask`, by default the tissue."""
        y, x = np.nonzero(is_tissue(self.screening.block_classes) if block_mask is None else block_mask)
        centers = slice(BLOCK_SIZE // 2, None, BLOCK_SIZE)
        return self.overview.rows[centers][y], self.overview.columns[centers][x]


def screen_overview(overview: Overview) -> ScreenedOverview:
    """Screen one overview."""
    return screen_overviews([overview])[0]


def screen_overviews(overviews: Sequence[Overview]) -> list[ScreenedOverview]:
    """Screen overviews of one shape as a batch. Transparent pixels are replaced by white."""
    images = np.array([overview.pixels for overview in overviews])
    if images.shape[-1] == 4:
        images = np.where(images[..., 3:] >= MIN_OPAQUE_ALPHA, images[..., :3], np.uint8(255))
    screenings = screen_images(images)
    for image, screening in zip(images, screenings, strict=True):
        probabilities = screening.stain_probabilities
        if probabilities.argmax() == _SWAPPED:
            # Weight this class by the probability that reversing the channels gives H&E.
            (reversed_screening,) = screen_images(image[None, ..., ::-1])
            probabilities[_SWAPPED] *= _SWAPPED_PRIOR * reversed_screening.stain_probabilities[_H_AND_E]
            probabilities /= probabilities.sum()
    return list(map(ScreenedOverview, overviews, screenings, strict=True))


def screen_source(source: Source) -> list[ScreenedOverview]:
    """Screen overviews of `source` until they contain enough tissue. Later overviews without tissue are dropped."""
    overviews: list[ScreenedOverview] = []
    total_block_count = 0
    for screened in map(screen_overview, source.iter_overviews()):
        block_count = screened.screening.tissue_block_count
        if block_count or not overviews:
            overviews.append(screened)
        total_block_count += block_count
        if total_block_count >= _TARGET_TISSUE_BLOCK_COUNT:
            break
    return overviews


def estimate_white_point(sources: Iterable[SourceLike], workers: int | None = None) -> Floats:
    """Return the pooled white point (3,) of `sources`, from 0 to 255. It is predicted if they have no background."""
    screenings = []
    for source in sources:
        with open_source(source, workers=workers) as opened:
            screenings.append(screen_overview(next(opened.iter_overviews())).screening)
    return pool_white_points(screenings)[0]
