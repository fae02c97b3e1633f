"""A dataset that reads and normalizes the patches of many slides on demand."""

import os
from collections import Counter
from collections.abc import Callable
from copy import copy
from functools import partial
from operator import index as as_integer
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from isostain._shared.kernels import kernel
from isostain._shared.result import capture_result
from isostain._shared.threads import count_workers, imap_in_threads
from isostain._shared.type_aliases import PathLike, Paths
from isostain.color.pixels import Bytes
from isostain.errors import InputError
from isostain.io import Slide, find_inputs
from isostain.io.files.discovery import split_suffix
from isostain.io.files.manifest_rows import get_file_signature
from isostain.io.files.sidecars import SidecarFinder, find_sidecar, reserve_sidecar
from isostain.io.slides.opening import confirm_mpp, resolve_slide
from isostain.maps.stain_map import MAP_SUFFIX, MEASURED, PixelMap, StainMap, Status, StatusKind
from isostain.normalization.normalizer import Normalizer
from isostain.patches.hdf5 import find_coords_file
from isostain.patches.slide_cache import SlideCache, SlideEntry
from isostain.patches.tiling import DEFAULT_MIN_TISSUE, DEFAULT_PATCH_SIZE, Tiling
from isostain.tissue.exclusions import Exclusions

_MAX_CONCURRENT_SLIDES = 4  # finding the tissue of a large one takes 300 MB
_TOO_LITTLE_TISSUE = Status("its patches have tissue, but too little to measure the stain")
_find_map: SidecarFinder = partial(find_sidecar, suffixes=[MAP_SUFFIX], description="map")


class SlidePatches(Dataset[dict[str, Any]]):
    """The patches that `isostain patches` would write, read and normalized on the fly.

    Tissue is found and each slide is measured once, here; a loader's workers, forked or spawned, only read.
    An item is a dict: "image", a uint8 tensor (3, size, size); "slide", one of `names`; and "coords", an int64
    tensor of the top left corner's x and y in level 0.

    Parameters
    ----------
    slides : path or iterable of paths
        Slides, or directories of them.
    normalizer : Normalizer or StainMap, optional
        By default, `Normalizer()`. A `StainMap` is applied to every slide.
    size : int
        The width and height of a patch in pixels, from 16 to 4096.
    patch_mpp : float, optional
        µm per pixel of a patch. By default 0.5, or the value implied by `coords` and `size`.
    coords : path, optional
        A coordinate file of CLAM, Trident or isostain, or a directory of them named after the slides. Patches
        follow the file's order and cover the extent that it specifies, resized to `size`.
    maps : path, optional
        A directory written by `--save-maps`, whose maps are used instead of measuring.
    normalize : bool
        False keeps the original colors.
    overlap : int
        The overlap of neighboring patches, in pixels.
    min_tissue : float
        The minimum tissue fraction of a patch, from 0 to 1.
    keep_pen, keep_folds, keep_blur : bool
        Include the patches with these artifacts, as for `extract_patches`.
    mpp : float, optional
        µm per pixel of the slides. Contradicting metadata is an error, unless `force_mpp`.
    force_mpp : bool
        Use `mpp` even if a slide's metadata contradicts it.
    keep_unnormalized : bool
        Include the raw patches of slides whose tissue cannot be normalized, such as DAB, instead of raising.
    transform : callable, optional
        Applied to each "image".
    max_open : int
        The maximum number of slides, with their maps, that each process keeps open.

    Attributes
    ----------
    names : list of str
        Each slide's relative path, without its suffix unless that is needed to make it unique.
    counts : list of int
        The number of patches of each slide. Items are indexed in this slide order.
    excluded_counts : list of dict
        For each slide, the number of patches excluded for "pen", "fold" and "blur". Empty with `coords`.
    statuses : list of str
        For each slide, "measured" or the reason why its colors are unchanged.

    Raises
    ------
    InputError
        If a slide is unreadable or lacks a pixel size, coordinates or a map; if it contradicts `mpp`, or its
        tissue cannot be normalized; or if there are no patches at all.

    Warns
    -----
    FallbackWarning
        With `keep_unnormalized`, for each slide whose tissue cannot be normalized.

    Examples
    --------
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> write_image("slides/case.tif", phantom((448, 448), glass=0).image, mpp=0.5)
    >>> patch = SlidePatches("slides")[1]
    >>> patch["image"].shape, patch["slide"], patch["coords"]
    (torch.Size([3, 224, 224]), 'case', tensor([  0, 224]))
    """

    def __init__(
        self,
        slides: Paths,
        normalizer: Normalizer | PixelMap | None = None,
        *,
        size: int = DEFAULT_PATCH_SIZE,
        patch_mpp: float | None = None,
        coords: PathLike | None = None,
        maps: PathLike | None = None,
        normalize: bool = True,
        overlap: int = 0,
        min_tissue: float = DEFAULT_MIN_TISSUE,
        keep_pen: bool = False,
        keep_folds: bool = False,
        keep_blur: bool = False,
        mpp: float | None = None,
        force_mpp: bool = False,
        keep_unnormalized: bool = False,
        transform: Callable[[torch.Tensor], Any] | None = None,
        max_open: int = 32,
    ) -> None:
        if not isinstance(normalizer, Normalizer | PixelMap | None):
            raise InputError(f"expected a Normalizer or a StainMap, got {type(normalizer).__name__}")
        if (normalizer is not None) + (maps is not None) + (not normalize) > 1:
            raise InputError("pass only one of a normalizer, maps= and normalize=False")
        if max_open < 1:
            raise InputError(f"max_open must be 1 or more, got {max_open}")
        inputs = find_inputs([slides] if isinstance(slides, str | os.PathLike) else slides)
        paths = [path.absolute() for path, _ in inputs]
        if not paths:
            raise InputError(f"there are no slides in {slides}")
        coords_paths = _find_sidecars(paths, coords, find_coords_file, "coordinates")
        map_paths = _find_sidecars(paths, maps, _find_map, "map")
        for path in paths:  # before any slide is measured, which is slow
            confirm_mpp(path, mpp, force=force_mpp)
        normalizer = normalizer or Normalizer()
        core_count = count_workers(normalizer.workers if isinstance(normalizer, Normalizer) else None)
        concurrency = min(core_count, len(paths), _MAX_CONCURRENT_SLIDES)
        thread_count = core_count // concurrency
        if isinstance(normalizer, Normalizer):
            _ = normalizer.reference  # load it once, not in each thread

        def prepare_slide(slide_index: int) -> tuple[SlideEntry, Status]:
            signature = get_file_signature(str(paths[slide_index]))
            exclusions = Exclusions(keep_pen, keep_folds, keep_blur)
            tiling = Tiling(size, patch_mpp, overlap, min_tissue, coords_paths[slide_index], exclusions)
            with resolve_slide(paths[slide_index], mpp, force_mpp) as slide:
                layout, make_map, status = tiling.make_layout(slide, workers=thread_count), None, MEASURED
                if normalize and layout:
                    make_map, status = _make_map_factory(
                        slide, map_paths[slide_index] or normalizer, thread_count
                    )
            if status.blank and coords is None and min_tissue > 0:  # its patches passed the tissue filter
                status = _TOO_LITTLE_TISSUE
            return SlideEntry(paths[slide_index], signature, layout, make_map), status

        entries, statuses = zip(*imap_in_threads(prepare_slide, range(len(paths)), concurrency), strict=True)
        self.names, self.statuses = _make_unique_names([name for _, name in inputs]), list(statuses)
        self.counts, self.transform = [len(entry.layout) for entry in entries], transform
        self.excluded_counts = [entry.layout.excluded_counts for entry in entries]
        self._start_indices, self._slides = np.cumsum([0, *self.counts]), SlideCache(entries, max_open)
        if not len(self):
            raise InputError(f"no patch of {size} pixels has enough tissue, in {paths[0]} or any other slide")
        if not keep_unnormalized:
            _check_normalized(self.names, self.statuses)
        for name, status in zip(self.names, self.statuses, strict=True):
            status.warn_if_fallback(name)
        _to_channels_first(np.zeros((1, 1, 3), np.uint8))  # load the kernel once, not in each epoch's workers

    def __len__(self) -> int:
        return int(self._start_indices[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        position = range(len(self))[as_integer(index)]
        slide_index = int(self._start_indices.searchsorted(position, "right")) - 1
        patch_index = position - int(self._start_indices[slide_index])
        image = torch.from_numpy(_to_channels_first(self._slides.read(slide_index, patch_index)))
        return {
            "image": self.transform(image) if self.transform else image,
            "slide": self.names[slide_index],
            "coords": torch.from_numpy(self._slides.slides[slide_index].layout.coords[patch_index].copy()),
        }


@kernel
def _to_channels_first(pixels: Bytes) -> Bytes:
    """Copy to channels-first order. Collating a transposed view would take a quarter of a loader's time."""
    height, width, _ = pixels.shape
    values, out = pixels.reshape(-1), np.empty((3, height * width), np.uint8)
    red, green, blue = out[0], out[1], out[2]
    for i in range(height * width):
        red[i], green[i], blue[i] = values[3 * i], values[3 * i + 1], values[3 * i + 2]
    return out.reshape(3, height, width)


def _find_sidecars(
    slides: list[Path], location: PathLike | None, find_file: SidecarFinder, description: str
) -> list[Path | None]:
    """Return each slide's sidecar file at `location`, which is a file or a directory."""
    if location is None:
        return [None] * len(slides)
    if not isinstance(location, str | os.PathLike):
        raise InputError(
            f"expected the path of a file or directory for the {description}, got {type(location).__name__}"
        )
    if not Path(location).exists():
        raise InputError(f"cannot read the {description}: {location} does not exist")
    if len(slides) > 1 and not Path(location).is_dir():
        raise InputError(
            f"{location} has the {description} of one slide; for {len(slides):,}, pass a directory"
        )
    slides_by_sidecar: dict[Path, str] = {}
    for slide in slides:
        try:
            path = find_file(location, slide).absolute()
        except InputError as error:
            raise InputError(f"cannot use {slide}: {error}") from error
        reserve_sidecar(slides_by_sidecar, path, str(slide), description)
    return [*slides_by_sidecar]


def _make_map_factory(
    slide: Slide, source: Normalizer | PixelMap | Path, workers: int
) -> tuple[Callable[[], PixelMap] | None, Status]:
    """Return a small, picklable factory for the slide's map (None if it cannot be measured), and its status."""
    if isinstance(source, PixelMap):
        return partial(copy, source), source.status
    if isinstance(source, Path):
        saved_map = StainMap.load(source)
        saved_map.check_source(slide.path)
        return partial(StainMap.load, source), saved_map.status
    measurement = capture_result(source.measure, slide, stain=source.reference.stain, workers=workers)
    if measurement.error is not None:
        return None, Status.from_error(measurement.error)
    return partial(source.method.build_map, measurement, source.reference), MEASURED


def _check_normalized(names: list[str], statuses: list[Status]) -> None:
    """List every failure in one error, since each attempt measures the whole cohort."""
    failures = [
        f"\n  {name}: {status}"
        for name, status in zip(names, statuses, strict=True)
        if status.kind == StatusKind.FALLBACK
    ]
    if failures:
        raise InputError(
            f"{len(failures):,} of {len(names):,} slides cannot be normalized: remove them from slides=, "
            f"or pass keep_unnormalized=True to include their raw patches{''.join(failures)}"
        )


def _make_unique_names(relative_paths: list[Path]) -> list[str]:
    stems = [split_suffix(path.as_posix())[0] for path in relative_paths]
    stem_counts = Counter(stems)
    return [
        stem if stem_counts[stem] == 1 else path.as_posix()
        for stem, path in zip(stems, relative_paths, strict=True)
    ]
