"""Choose patches of tissue from sources. The choice is deterministic, and its size is bounded."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from isostain._shared.result import Result, capture_result, map_results
from isostain.color.density import compute_masked_density
from isostain.color.pixels import Bytes, Floats, Mask
from isostain.errors import InputError
from isostain.tissue.classes import BACKGROUND, BORDER, FOLD, PEN, TISSUE
from isostain.tissue.sampling.layout import (
    choose_blocks,
    compute_patch_indices,
    count_blocks,
    sample_stratified,
)
from isostain.tissue.sampling.overviews import (
    MIN_OPAQUE_ALPHA,
    ScreenedOverview,
    screen_overviews,
    screen_source,
)
from isostain.tissue.sampling.sources import (
    MIN_SAMPLE_COUNT,
    OVERVIEW_STEP,
    Indices,
    Source,
    SourceLike,
    choose_step,
    open_source,
)
from isostain.tissue.screening import (
    Screening,
    find_stained_pixels,
    pool_stain_probabilities,
    pool_white_points,
)
from isostain.tissue.stain_type import is_debris, make_insufficient_tissue_error

DEFAULT_STEP = 3  #: about three samples across a nucleus at 10×, and ten at 40×
MIN_TISSUE_SAMPLE_COUNT = 128  #: about one nucleus at 20×, and enough for every method's percentiles
_MAX_BORDER_EDGE_FRACTION = 0.08  # a smaller fraction of near-black tissue is the blurred edge of a border
_MAX_POOLED_SOURCES = 256  # a longer list is subsampled evenly
_MAX_OVERVIEW_SAMPLE_AREA = 512**2  # pixels; up to this area, an image's overview is also its sample


@dataclass(frozen=True)
class SamplingGrid:
    """The size, spacing and number of the patches that a method requires."""

    size: int = 32  #: the patch size, in samples
    #: Source pixels between samples at 0.25 to 0.5 µm/px, or if the scale is unknown.
    step: int = DEFAULT_STEP
    count: int = 32  #: patches from an ordinary image
    min_samples: int = MIN_SAMPLE_COUNT  #: a small image is sampled more densely, to reach this count
    max_count_factor: int = 4  #: a very large source, or a list, gives up to this many times as many patches

    def with_count(self, count: int) -> SamplingGrid:
        """Return a grid of `count` patches, with `min_samples` scaled up to match."""
        return replace(self, count=count, min_samples=self.min_samples * max(count // self.count, 1))


@dataclass(frozen=True)
class Sample:
    """Patches of a source, and which of their pixels are artifact-free tissue."""

    patches: Bytes  #: (n, height, width, 3); a small image may be one patch
    tissue: Mask  #: (n, height, width); false on background, pen, borders, transparency and outside `mask`
    density: Floats  #: (3, m): optical density of the tissue pixels against `white`, in scan order
    white: Floats  #: (3,), from 0 to 255
    has_background: bool  #: if not, `white` is an estimate
    stain_probabilities: Floats  #: the probability of each of `STAIN_CLASSES`
    border_level: float  #: the level of any dark border, from 0 to 255
    background_fraction: float  #: of a source's area; for several sources, the maximum
    area: float  #: the tissue area that the patches represent, in source pixels
    step: float  #: source pixels between samples
    mpp: float | None  #: µm between samples, if known


class _SourcePatches(NamedTuple):
    """The patches from one source, before pooling."""

    patches: Bytes
    classes: Bytes  #: the pixel class of each sample; BORDER where it may not be measured
    usable: Mask | None  #: false outside the image or the mask, and where it is transparent
    screenings: list[Screening]
    border_level: float
    pixel_count: int  #: in the source
    area: float
    step: float
    mpp: float | None


def sample_tissue(
    sources: Sequence[SourceLike],
    grid: SamplingGrid = SamplingGrid(),
    *,
    mpp: float | None = None,
    force_mpp: bool = False,
    masks: Sequence[ArrayLike | None] | None = None,
    channel_axis: int = -1,
    white: float | None = None,
    only_tissue: bool = True,
    override_screening: bool = False,
    workers: int | None = None,
) -> Sample:
    """Pool patches of `sources`, which are assumed to share one staining, of any stain type.

    A mask is true where a source may be measured; it may have any resolution with the source's aspect ratio.
    `white` overrides the white point. If `only_tissue` is false, background and ink count as tissue. If
    `override_screening` is true, pixels classified as pen or debris count as tissue when there is no other tissue.
    Raises `UnmeasurableError` if the sources contain too little tissue.
    """
    if not sources:
        raise InputError("there are no images to measure: pass at least one image or slide")
    selected = sample_stratified(len(sources), _MAX_POOLED_SOURCES)

    def read_sources(full_resolution: bool) -> Iterator[_SourcePatches]:
        for index in selected:
            with open_source(sources[index], channel_axis, workers, mpp, force_mpp) as opened:
                source = opened.with_mask(None if masks is None else masks[index])
                yield _read_source_patches(
                    source, screen_source(source), grid, len(selected), only_tissue, full_resolution
                )

    sample = _collect_sample(read_sources, white, only_tissue, override_screening)
    return replace(sample, area=sample.area * len(sources) / len(selected)) if len(sources) > 1 else sample


def sample_batch(
    images: Sequence[Source],
    grid: SamplingGrid,
    *,
    white: float | None,
    only_tissue: bool,
    override_screening: bool,
) -> list[Result[Sample]]:
    """Like `sample_tissue`, for each of `images` separately. They have one shape, and are screened as a batch."""
    results = map_results(
        lambda overviews: map(Result, screen_overviews(overviews)),
        [capture_result(next, image.iter_overviews()) for image in images],
    )

    def sample_image(screened: ScreenedOverview, image: Source) -> Sample:
        return _collect_sample(
            lambda full_resolution: [
                _read_source_patches(image, [screened], grid, 1, only_tissue, full_resolution)
            ],
            white,
            only_tissue,
            override_screening,
        )

    return [result.map_value(sample_image, image) for result, image in zip(results, images, strict=True)]


def _collect_sample(
    read_sources: Callable[[bool], Iterable[_SourcePatches]],
    white: float | None,
    only_tissue: bool,
    override_screening: bool,
) -> Sample:
    """Pool the patches from `read_sources`. If they contain too little tissue, retry at full resolution."""
    parts = list(read_sources(False))
    sample = _pool_patches(parts, white, only_tissue)
    if sample is None and any(part.area and part.step > 1 for part in parts):
        sample = _pool_patches(list(read_sources(True)), white, only_tissue)
    if sample is None and override_screening:
        pen_as_tissue = [
            part._replace(classes=np.where(part.classes == PEN, TISSUE, part.classes)) for part in parts
        ]
        sample = _pool_patches(pen_as_tissue, white, only_tissue)
    screenings = [screening for part in parts for screening in part.screenings]
    tissue_block_count = sum(screening.tissue_block_count for screening in screenings)
    block_count = sum(screening.block_classes.size for screening in screenings)
    if sample is None or (
        not override_screening and is_debris(tissue_block_count, block_count, sample.stain_probabilities)
    ):
        raise make_insufficient_tissue_error(
            np.concatenate([screening.block_classes.ravel() for screening in screenings]),
            sum(part.pixel_count for part in parts),
        )
    return sample


def _pool_patches(parts: Sequence[_SourcePatches], white: float | None, only_tissue: bool) -> Sample | None:
    """Combine `parts` into one sample, or return None if there is too little tissue."""
    patches = _concatenate_arrays([part.patches for part in parts])
    classes = _concatenate_arrays([part.classes for part in parts])
    screenings = [screening for part in parts for screening in part.screenings]
    white_point, has_background = pool_white_points(screenings)
    stained = find_stained_pixels(patches, white_point)
    tissue = stained & (classes == TISSUE)
    if any(screening.class_counts[FOLD] for screening in screenings):
        folded = stained & (classes == FOLD)
        if np.count_nonzero(folded) > np.count_nonzero(tissue):  # more likely a thick or dark section
            tissue |= folded
    if border_level := max(part.border_level for part in parts):
        border_edge = tissue & (patches.mean(axis=-1) < 2 * border_level)
        if np.count_nonzero(border_edge) < _MAX_BORDER_EDGE_FRACTION * np.count_nonzero(tissue):
            tissue &= ~border_edge
    if np.count_nonzero(tissue) < MIN_TISSUE_SAMPLE_COUNT:
        return None
    if white is not None:
        white_point, has_background = np.full(3, float(white)), True
    if not only_tissue:
        tissue = np.concatenate(
            [np.ones(part.classes.shape, bool) if part.usable is None else part.usable for part in parts]
        )
    return Sample(
        patches=patches,
        tissue=tissue,
        density=compute_masked_density(patches, tissue, white_point),
        white=white_point,
        has_background=has_background,
        stain_probabilities=pool_stain_probabilities(screenings),
        border_level=border_level,
        background_fraction=max(
            screening.class_counts[BACKGROUND] / screening.block_classes.size for screening in screenings
        ),
        area=sum(part.area for part in parts),
        step=parts[0].step,
        mpp=parts[0].mpp,
    )


def _read_source_patches(
    source: Source,
    overviews: Sequence[ScreenedOverview],
    grid: SamplingGrid,
    source_count: int,
    only_tissue: bool,
    full_resolution: bool,
) -> _SourcePatches:
    """Read the patches that `source` contributes to a sample pooled from `source_count` sources."""
    step = 1.0 if full_resolution else _choose_sample_step(grid, source, source_count)
    overview, usable = overviews[0].overview, None
    # The overview of a tile is nearly as dense as the default grid, so it serves as the sample too.
    if (
        source_count == 1
        and grid.step == DEFAULT_STEP
        and overview.step
        and overview.step * DEFAULT_STEP <= step * OVERVIEW_STEP
    ):
        step = overview.step
        patches, classes = overview.pixels[None], overviews[0].get_pixel_classes()[None]
        rows, columns = overview.rows[None], overview.columns[None]
    else:
        step = round(step)
        rows, columns, usable, classes = _choose_patch_coordinates(
            source, overviews, grid, step, source_count, only_tissue
        )
        patches = source.read_patches(rows, columns)
    if patches.shape[-1] == 4:
        usable = _intersect_masks(usable, patches[..., 3] >= MIN_OPAQUE_ALPHA)
    if source.mask is not None:
        usable = _intersect_masks(usable, source.get_mask_values(rows[:, :, None], columns[:, None, :]))
    if usable is not None:
        classes[~usable] = BORDER
    pixel_count = source.shape[0] * source.shape[1]
    return _SourcePatches(
        patches=np.ascontiguousarray(patches[..., :3]),
        classes=classes,
        usable=usable,
        screenings=[screened.screening for screened in overviews],
        border_level=overviews[0].compute_border_level(),
        pixel_count=pixel_count,
        area=pixel_count * _compute_tissue_fraction(source, overviews),
        step=step,
        mpp=source.mpp and source.mpp * step,
    )


def _choose_patch_coordinates(
    source: Source,
    overviews: Sequence[ScreenedOverview],
    grid: SamplingGrid,
    step: int,
    source_count: int,
    only_tissue: bool,
) -> tuple[Indices, Indices, Mask, Bytes]:
    """Spread patches over the detected tissue. Return their `compute_patch_indices` and their pixel classes."""
    (height, width), (row_count, column_count) = source.shape, count_blocks(source.shape, grid.size * step)
    count = min(
        max(grid.count, row_count * column_count // 32),
        max(1, grid.max_count_factor * grid.count // source_count),
    )
    centers = [
        screened.get_block_centers(
            None if only_tissue else np.ones(screened.screening.block_classes.shape, bool)
        )
        for screened in overviews
    ]
    y, x = (np.concatenate(coordinates) for coordinates in zip(*centers, strict=True))
    overview_indices = np.repeat(np.arange(len(overviews)), [len(rows) for rows, _ in centers])
    if source.mask is not None:
        allowed = source.get_mask_values(y, x)
        y, x, overview_indices = y[allowed], x[allowed], overview_indices[allowed]
    if not len(y):  # a small mask may lie between the block centers: use its first true pixel
        mask = np.ones((1, 1), bool) if source.mask is None else source.mask
        mask_y, mask_x = np.unravel_index(mask.argmax(), mask.shape)
        y, x = np.array([mask_y * height // mask.shape[0]]), np.array([mask_x * width // mask.shape[1]])
        overview_indices = np.zeros(1, np.intp)
    point_blocks = y * row_count // height * column_count + x * column_count // width
    selected = choose_blocks(point_blocks, count)
    rows, columns, in_bounds = compute_patch_indices(source.shape, grid.size, step, selected)
    if len(overviews) == 1:
        return rows, columns, in_bounds, overviews[0].get_classes_at(rows[:, :, None], columns[:, None, :])
    block_overviews = (overviews[overview_indices[np.argmax(point_blocks == block)]] for block in selected)
    classes = [
        screened.get_classes_at(y[:, None], x)
        for screened, y, x in zip(block_overviews, rows, columns, strict=True)
    ]
    return rows, columns, in_bounds, np.stack(classes)


def _compute_tissue_fraction(source: Source, overviews: Sequence[ScreenedOverview]) -> float:
    if source.mask is None:
        tissue_block_count = sum(screened.screening.tissue_block_count for screened in overviews)
    else:
        tissue_block_count = sum(
            int(np.count_nonzero(source.get_mask_values(*screened.get_block_centers())))
            for screened in overviews
        )
    return tissue_block_count / sum(screened.screening.block_classes.size for screened in overviews)


def _choose_sample_step(grid: SamplingGrid, source: Source, source_count: int) -> float:
    """Return the number of pixels between samples, for one of `source_count` sources."""
    pixel_count, mpp = source.shape[0] * source.shape[1], source.mpp
    # A few small tiles are sampled at the overview step of one image of their total area.
    if (
        source_count > 1
        and grid.step == DEFAULT_STEP
        and mpp is None
        and source_count * pixel_count <= _MAX_OVERVIEW_SAMPLE_AREA
    ):
        return choose_step(source_count * pixel_count, OVERVIEW_STEP, grid.min_samples)
    scale = 1.0 if mpp is None else min(max(1.0, 0.25 / mpp), 0.5 / mpp)
    return choose_step(pixel_count, round(grid.step * scale), grid.min_samples)


def _intersect_masks(mask: Mask | None, other_mask: Mask) -> Mask:
    return other_mask if mask is None else mask & other_mask


def _concatenate_arrays(arrays: Sequence[Bytes]) -> Bytes:
    return np.concatenate(arrays) if len(arrays) > 1 else arrays[0]  # avoids a copy
