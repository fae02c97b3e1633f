"""One interface to arrays, image files and slides: low-resolution overviews and full-resolution patches."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, ValuesView
from contextlib import contextmanager
from copy import copy
from functools import lru_cache, partial
from itertools import islice, product
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain import io
from isostain._shared.kernels import kernel
from isostain._shared.threads import map_in_threads
from isostain._shared.type_aliases import PathLike
from isostain.color.pixels import Bytes, ImageLike, Mask, Pixels, as_pixels, as_scaled_mask, to_uint8
from isostain.errors import UnmeasurableError
from isostain.io.codecs.bit_depth import get_default_bit_depth
from isostain.io.codecs.pixel_size import resolve_image_mpp, validate_mpp
from isostain.io.slides.opening import resolve_slide
from isostain.tissue.sampling.batches import is_batch, iter_batch_images
from isostain.tissue.screening import ALIGNMENT

Indices = NDArray[np.intp]

OVERVIEW_STEP = 4  #: pixels between the samples of an overview, in an image of 256² to 512²
MIN_SAMPLE_COUNT = 64**2  #: a smaller image is sampled more densely, to reach this count
_MAX_IMAGE_SAMPLE_COUNT = 128**2  # a larger image is sampled more sparsely
# About 30 µm apart on a large section, which resolves a pen stroke and a needle biopsy.
_MAX_SLIDE_SAMPLE_COUNT = 768**2
_MAX_OVERVIEW_SIZE = 4096  # samples per axis, which bounds the overview of a thin strip
_READ_BLOCK_SIZE = 256  # the size in pixels of one read from a slide
_BLOCKS_PER_AXIS = 16  # rows and columns of read blocks in one overview
_MAX_OVERVIEW_COUNT = 64


class Overview(NamedTuple):
    """A low-resolution image of a source. Its height and width are multiples of the screening's `ALIGNMENT`."""

    pixels: Bytes  #: (height, width, 3 or 4)
    rows: Indices  #: (height,): the full-resolution coordinates of the samples, ascending
    columns: Indices  #: (width,)
    step: float | None = None  #: pixels between samples, if they are evenly spaced full-resolution pixels


class Source(ABC):
    """An opened image or slide, with its pixel size and an optional mask of the region to measure."""

    shape: tuple[int, int]
    mpp: float | None
    mask: Mask | None = None  #: with the source's aspect ratio, at any resolution
    orientation = 1  #: its file's EXIF or TIFF orientation, which is not applied

    def with_mpp(self, mpp: float | None) -> Self:
        """Return a copy with the pixel size `mpp`, or this source if `mpp` is None."""
        if mpp is None:
            return self
        source = copy(self)
        source.mpp = mpp
        return source

    def with_mask(self, mask: ArrayLike | None) -> Self:
        """Return a copy that is measured only within `mask`, or this source if `mask` is None."""
        if mask is None:
            return self
        source = copy(self)
        source.mask = as_scaled_mask(mask, self.shape)
        return source

    def get_mask_values(self, rows: Indices, columns: Indices) -> Mask:
        """Return the mask's values at full-resolution `rows` and `columns`, which are broadcast."""
        if self.mask is None:
            return np.ones(np.broadcast_shapes(rows.shape, columns.shape), bool)
        height, width = self.mask.shape
        return self.mask[rows * height // self.shape[0], columns * width // self.shape[1]]

    @abstractmethod
    def read_overview(self, step: float) -> Overview:
        """Read the whole source, with about `step` full-resolution pixels between samples."""

    @abstractmethod
    def iter_overviews(self) -> Iterator[Overview]:
        """Yield overviews of bounded cost. If the first cannot cover the source, later ones cover other parts."""

    @abstractmethod
    def read_patches(self, rows: Indices, columns: Indices) -> Bytes:
        """Read pixels (n, size, size, 3 or 4) on the grid of each patch's ascending `rows` and `columns`."""


class ArraySource(Source):
    """An array on any device. `gather` is like `read_patches`, but returns the array's dtype."""

    is_depth_known = False  #: whether a reader has already scaled 16-bit samples to the full range

    def __init__(
        self, shape: tuple[int, int], gather: Callable[[Indices, Indices], Pixels], mpp: float | None = None
    ) -> None:
        self.shape, self._gather, self.mpp = shape, gather, mpp

    def read_overview(self, step: float) -> Overview:
        rows, columns = (_compute_sample_coordinates(length, step) for length in self.shape)
        pixels = self._gather(rows[None], columns[None])[0]
        is_depth_known = self.is_depth_known or get_default_bit_depth() == 16
        if pixels.dtype == np.uint16 and not is_depth_known and 127 < pixels[..., :3].max() < 2**14:
            raise UnmeasurableError(
                "its 16-bit pixels seem to hold fewer bits: scale them so that white is 65535"
            )
        return Overview(to_uint8(pixels), rows, columns, step)

    def iter_overviews(self) -> Iterator[Overview]:
        area = self.shape[0] * self.shape[1]
        yield self.read_overview(
            max(choose_step(area, OVERVIEW_STEP, MIN_SAMPLE_COUNT), math.sqrt(area / _MAX_IMAGE_SAMPLE_COUNT))
        )

    def read_patches(self, rows: Indices, columns: Indices) -> Bytes:
        return to_uint8(self._gather(rows, columns))


def choose_step(area: float, preferred_step: float, min_samples: int) -> float:
    """Return `preferred_step`, reduced if necessary so that `area` pixels give at least `min_samples` samples."""
    return max(1.0, min(preferred_step, math.sqrt(area / min_samples)))


@lru_cache(maxsize=32)  # consecutive tiles usually have the same size
def _compute_sample_coordinates(length: int, step: float) -> Indices:
    count = min(ALIGNMENT * max(1, round(length / step / ALIGNMENT)), _MAX_OVERVIEW_SIZE)
    return (2 * np.arange(count) + 1) * length // (2 * count)


SourceLike = ImageLike | PathLike | io.Slide | Source
Sources = SourceLike | Iterable[SourceLike]


def list_sources(sources: Sources) -> list[SourceLike]:
    """Flatten `sources` to a list, expanding each directory and batch to its images and slides."""
    return [source for source, _ in iter_sources(sources)]


def iter_sources(sources: Sources) -> Iterator[tuple[SourceLike, bool]]:
    """Yield each of `list_sources`, and whether it came from a directory, so that it may be skipped if unusable."""
    if is_batch(sources):
        yield from ((image, False) for image in iter_batch_images(sources))
    elif isinstance(sources, list | tuple | Iterator | ValuesView):
        for source in sources:
            yield from iter_sources(source)
    elif isinstance(sources, str | os.PathLike) and os.path.isdir(sources):  # noqa: PTH112
        yield from ((path, True) for path, _ in io.find_inputs([sources]))
    else:
        yield sources, False  # type: ignore[misc]


def get_source_name(source: SourceLike, index: int) -> str:
    """Return the name of a source for messages: its path, or else its `index` in a list."""
    path = source.path if isinstance(source, io.Slide) else source
    return str(path) if isinstance(path, str | os.PathLike) else f"image {index}"


@contextmanager
def open_source(
    source: SourceLike,
    channel_axis: int = -1,
    workers: int | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
) -> Iterator[Source]:
    """Yield `source` with its final pixel size. Unless `force_mpp`, `mpp` must agree with a file's metadata."""
    if isinstance(source, Source):
        yield source.with_mpp(validate_mpp(mpp))
    elif not isinstance(source, io.Slide | str | os.PathLike):
        yield make_array_source(as_pixels(source, channel_axis), validate_mpp(mpp))
    elif isinstance(source, io.Slide) or io.is_slide(source):
        with resolve_slide(source, mpp, force_mpp) as slide:
            yield _SlideSource(slide, workers)
    else:
        pixels, orientation = io.read_stored_image(source)
        image = make_array_source(as_pixels(pixels), resolve_image_mpp(source, mpp, force_mpp))
        image.orientation, image.is_depth_known = orientation, True
        yield image


def make_array_source(pixels: Pixels, mpp: float | None = None) -> ArraySource:
    """Create a source from validated `pixels` (height, width, 3 or 4)."""
    is_kernel_dtype = pixels.dtype in (np.uint8, np.uint16, np.float32, np.float64)
    pixels = (pixels if is_kernel_dtype else to_uint8(pixels)).view()
    pixels.flags.writeable = False
    return ArraySource((pixels.shape[0], pixels.shape[1]), partial(_gather_pixels, pixels), mpp)


class _SlideSource(Source):
    def __init__(self, slide: io.Slide, workers: int | None) -> None:
        self._slide, self._workers = slide, workers
        self.shape = slide.levels[0].height, slide.levels[0].width
        self.mpp, self.orientation = slide.mpp, slide.orientation

    def read_overview(self, step: float) -> Overview:
        rows, columns = (_compute_sample_coordinates(length, step) for length in self.shape)
        return self._read_level_samples(self._choose_level(step), rows, columns)

    def iter_overviews(self) -> Iterator[Overview]:
        """If even the coarsest level is large, each overview reads a different sparse grid of its blocks."""
        step = max(OVERVIEW_STEP, math.sqrt(self.shape[0] * self.shape[1] / _MAX_SLIDE_SAMPLE_COUNT))
        index = self._choose_level(step)
        level = self._slide.levels[index]
        if level.width * level.height <= (_BLOCKS_PER_AXIS * _READ_BLOCK_SIZE) ** 2:
            yield self.read_overview(step)
            return
        strides = [
            -(-length // (_BLOCKS_PER_AXIS * _READ_BLOCK_SIZE)) for length in (level.height, level.width)
        ]
        for shift in islice(np.random.default_rng(0).permutation(math.prod(strides)), _MAX_OVERVIEW_COUNT):
            coordinates = []
            for first_block, stride, length in zip(
                divmod(shift, strides[1]), strides, self.shape, strict=True
            ):
                starts = np.arange(
                    first_block * _READ_BLOCK_SIZE, length / level.downsample, stride * _READ_BLOCK_SIZE
                )
                samples = (starts[:, None] + np.arange(4, _READ_BLOCK_SIZE, 8)).ravel() * level.downsample
                coordinates.append(np.minimum(samples.astype(np.intp), length - 1))
            yield self._read_level_samples(index, *coordinates)

    def _choose_level(self, step: float) -> int:
        """Return the index of the coarsest level that has at least one pixel per sample."""
        return max(i for i, level in enumerate(self._slide.levels) if level.downsample <= max(step, 1))

    def _read_level_samples(self, index: int, rows: Indices, columns: Indices) -> Overview:
        level = self._slide.levels[index]
        y, x = (
            np.minimum((coordinates / level.downsample).astype(np.intp), length - 1)
            for coordinates, length in ((rows, level.height), (columns, level.width))
        )
        pixels = np.empty((len(y), len(x), 3), np.uint8)

        def read_block(block: tuple[slice, slice]) -> None:
            pixels[block] = self._read_grid(index, y[block[0]], x[block[1]])

        map_in_threads(read_block, list(product(_split_by_block(y), _split_by_block(x))), self._workers)
        if index:  # patches are read at full resolution, so this level's tiles are not needed again
            self._slide.clear_cache()
        return Overview(pixels, rows, columns)

    def read_patches(self, rows: Indices, columns: Indices) -> Bytes:
        return np.stack(
            map_in_threads(lambda i: self._read_grid(0, rows[i], columns[i]), range(len(rows)), self._workers)
        )

    def _read_grid(self, level: int, y: Indices, x: Indices) -> Bytes:
        region = self._slide.read(level, int(x[0]), int(y[0]), int(x[-1] - x[0]) + 1, int(y[-1] - y[0]) + 1)
        return region.take(y - y[0], axis=0).take(x - x[0], axis=1)


def _split_by_block(coordinates: Indices) -> list[slice]:
    """Split ascending `coordinates` into one slice per read block."""
    starts = np.flatnonzero(np.diff(coordinates // _READ_BLOCK_SIZE, prepend=-1)).tolist()
    return list(map(slice, starts, [*starts[1:], len(coordinates)], strict=False))


@kernel
def _gather_pixels(pixels: Pixels, rows: Indices, columns: Indices) -> Pixels:
    channels = pixels.shape[2]
    out = np.empty((len(rows), rows.shape[1], columns.shape[1], channels), pixels.dtype)
    for patch in range(len(rows)):
        for i in range(rows.shape[1]):
            row, out_row = pixels[rows[patch, i]], out[patch, i]
            for j in range(columns.shape[1]):
                x = np.uintp(columns[patch, j])
                out_row[j, 0], out_row[j, 1], out_row[j, 2] = row[x, 0], row[x, 1], row[x, 2]
                if channels == 4:
                    out_row[j, 3] = row[x, 3]
    return out
