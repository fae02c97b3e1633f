"""Normalize files and directories."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from isostain._shared.type_aliases import PathLike, Paths, Progress
from isostain.cohort.inputs import measure_readable_sources
from isostain.cohort.job import Job, Outcome, Task
from isostain.cohort.jobs.maps import check_maps_can_be_saved
from isostain.cohort.jobs.sidecars import check_regions, hash_regions_files, list_regions_files
from isostain.cohort.jobs.stores import get_store_suffixes, normalize_store
from isostain.cohort.runner import Run, Scheduler, run_job
from isostain.cohort.shards import Shard
from isostain.color.pixels import Pixels, as_pixels
from isostain.errors import InputError
from isostain.io import IMAGE_SUFFIXES, read_stored_image, write_image
from isostain.io.codecs.pixel_size import resolve_image_mpp, validate_mpp
from isostain.io.files.discovery import Grouping, split_suffix
from isostain.io.files.manifest_rows import get_file_signature
from isostain.io.files.regions import find_regions_file
from isostain.io.slides.opening import resolve_slide
from isostain.io.slides.pyramid_writer import choose_format
from isostain.maps.stain_map import MAP_SUFFIX, PixelMap, StainMap, Status
from isostain.normalization.normalizer import Normalizer
from isostain.normalization.pooled import MAX_POOLED_TILES
from isostain.patches.stores import STORE_SUFFIXES, is_store
from isostain.slides.mapping import measure_regions
from isostain.slides.normalize import normalize_slide

_PYRAMID_SUFFIXES = (".ome.tif", ".ome.tiff", ".svs")
_FORMATS = ("png", "jpg", "tif", "webp", "svs")
_FORMAT_ALIASES = {"jpeg": "jpg", "tiff": "tif"}


def normalize_files(
    inputs: Paths,
    output: PathLike,
    normalizer: Normalizer | None = None,
    *,
    mpp: float | None = None,
    force_mpp: bool = False,
    regions: PathLike | None = None,
    file_format: str | None = None,
    compression: str = "jpeg",
    save_maps: bool = False,
    keep_unnormalized: bool = False,
    group_by: Grouping = None,
    shard: Shard = None,
    overwrite: bool = False,
    workers: int | None = None,
    scheduler: Scheduler = None,
    progress: Progress | None = None,
    keep: Iterable[PathLike] = (),
) -> Run:
    """Normalize images, slides, patch stores and directories of them, as `isostain normalize` does.

    Parameters
    ----------
    inputs, output, shard, overwrite, workers, scheduler, progress, keep
        As for `run_job`.
    normalizer : Normalizer, optional
        By default, `Normalizer()`.
    mpp : float, optional
        µm per pixel, for every input.
    force_mpp : bool
        Use `mpp` even if a file's metadata contradicts it. By default such a file fails.
    regions : path, optional
        A GeoJSON file, or a directory of them named after the inputs. The stain is measured only in these regions.
    file_format : {"png", "jpg", "tif", "webp", "svs"}, optional
        By default images and stores keep their format, and slides become OME-TIFF. Only "svs" is for slides.
    compression : {"jpeg", "jpeg-small", "lossless"}
        For slides.
    save_maps : bool
        Write each slide's `StainMap` and `.cube` look-up table beside it.
    keep_unnormalized : bool
        Write tissue that cannot be measured with its original colors. By default it gets the status "fallback" and no
        output. Blank images are always written.
    group_by : str or pattern, optional
        "folder", or a regular expression whose capture group names an image's group. The images of a group share
        one measurement. In a tar, the pattern is matched against member names.

    Returns
    -------
    Run
        An input that fails raises nothing: see `Run.having("failed")`.

    Raises
    ------
    InputError, OutputError
        As for `run_job`.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> write_image("tiles/a.png", phantom((256, 256)).image)
    >>> [row.name for row in normalize_files("tiles", "normalized").having("done")]
    ['a.png']
    """
    job = NormalizeJob(
        normalizer=normalizer or Normalizer(),
        mpp=mpp,
        force_mpp=force_mpp,
        regions=regions,
        file_format=file_format,
        compression=compression,
        save_maps=save_maps,
        keep_unnormalized=keep_unnormalized,
        group_by=group_by,
    )
    return run_job(
        job,
        inputs,
        output,
        group_by=group_by,
        shard=shard,
        overwrite=overwrite,
        workers=workers,
        scheduler=scheduler,
        progress=progress,
        keep=keep,
    )


@dataclass(frozen=True, kw_only=True)
class NormalizeJob(Job):
    """The options of `isostain normalize` and `normalize_files`, which documents them."""

    name = "normalize"
    file_suffixes = IMAGE_SUFFIXES | frozenset(_PYRAMID_SUFFIXES + STORE_SUFFIXES)
    takes_stores = True

    normalizer: Normalizer
    mpp: float | None = None
    force_mpp: bool = False
    regions: PathLike | None = None
    file_format: str | None = None
    compression: str = "jpeg"
    save_maps: bool = False
    keep_unnormalized: bool = False
    group_by: Grouping = None  #: groups the patches in a tar; pass it to `run_job` too, which groups files

    def __post_init__(self) -> None:
        if self.regions is not None and self.group_by is not None:
            raise InputError(
                "regions apply to single images and slides, not to groups: omit regions or group_by"
            )
        object.__setattr__(self, "mpp", validate_mpp(self.mpp))
        object.__setattr__(self, "regions", check_regions(self.regions))
        object.__setattr__(self, "file_format", self.file_format and _parse_format(self.file_format))
        if self.file_format not in (None, *_FORMATS):
            raise InputError(f"the format must be one of {', '.join(_FORMATS)}; got {self.file_format!r}")
        choose_format(Path("any.svs"), self.compression)
        if self.save_maps:
            check_maps_can_be_saved(self.normalizer)

    def settings(self) -> dict[str, Any]:
        stored = self.normalizer.to_stored_reference()
        options = {
            key: value for key, value in stored.options.items() if isinstance(value, str | int | float)
        }
        return {
            "method": stored.method,
            **options,
            "reference": stored.compute_digest(),
            "mpp": self.mpp,
            "format": self.file_format,
            "compression": self.compression,
        } | ({"regions": True} if self.regions else {})

    def side_inputs(self, sources: Sequence[str]) -> list[Path]:
        return [*list_regions_files(self.regions, sources), *self.normalizer.source_files]

    def side_stamps(self, sources: Sequence[str]) -> Sequence[str]:
        return hash_regions_files(self.regions, sources)

    def suffixes(self, source: str, slide: bool, requested_suffix: str | None) -> Sequence[str]:
        if is_store(source):
            return get_store_suffixes(source, requested_suffix)
        if requested_suffix and self.file_format not in (None, _parse_format(requested_suffix)):
            raise InputError(
                f"the format is {self.file_format}, but the output's name ends in {requested_suffix}"
            )
        if slide:
            pyramid_suffix = requested_suffix or (".svs" if self.file_format == "svs" else ".ome.tif")
            return (pyramid_suffix, MAP_SUFFIX, ".cube") if self.save_maps else (pyramid_suffix,)
        if requested_suffix or self.file_format not in (None, "svs"):
            return (requested_suffix or f".{self.file_format}",)
        source_suffix = split_suffix(source)[1]
        return (source_suffix if source_suffix.lower() in self.file_suffixes else ".png",)

    def measure_group(self, sources: Sequence[str]) -> PixelMap | None:
        # `force_mpp`, because `run` checks the pixel size of each image.
        measure = partial(self.normalizer.mapping, mpp=self.mpp, force_mpp=True, workers=1)
        mapping = measure_readable_sources(measure, _sample_by_file_size(sources))
        # A sample of the group may miss its only tissue, so measure each image individually in that case.
        return None if mapping is None or mapping.status.blank else mapping

    def run(self, task: Task) -> Outcome:
        if is_store(task.source):
            if self.regions:
                raise InputError(
                    "regions apply to images and slides, but this is a patch store: omit regions"
                )
            return normalize_store(task, self.normalizer, self.mpp, self.group_by, self.keep_unnormalized)
        status = self._normalize_slide(task, self.compression) if task.slide else self._normalize_image(task)
        return Outcome() if status.measured else Outcome("blank" if status.blank else "fallback", str(status))

    def _normalize_image(self, task: Task) -> Status:
        mpp, normalizer = resolve_image_mpp(task.source, self.mpp, self.force_mpp), self.normalizer
        pixels, orientation = read_stored_image(task.source)
        pixels, output = as_pixels(pixels), task.outputs[0]
        if self.regions:
            regions = find_regions_file(self.regions, task.source)
            task = task._replace(shared=measure_regions(normalizer, pixels, regions, mpp, task.workers))
        if output.name.lower().endswith(_PYRAMID_SUFFIXES) and _is_rgb_uint8(pixels):
            # Lossless, like any other TIFF image.
            is_source_pyramid = task.source.name.lower().endswith(_PYRAMID_SUFFIXES)
            mapping = task.shared or normalizer.mapping(pixels, mpp=mpp, workers=task.workers)
            return self._normalize_slide(
                task._replace(shared=mapping), "lossless" if is_source_pyramid else self.compression
            )
        if task.shared is None:
            pixels, (status,) = normalizer.transform(
                pixels, mpp=mpp, workers=task.workers, return_status=True
            )
        else:
            pixels, status = task.shared.apply(pixels, task.workers), task.shared.status
            if not status.measured:  # a blank tile of such a group is still written
                tile_status = normalizer.mapping(pixels, mpp=mpp, workers=task.workers).status
                status = tile_status if tile_status.blank else status
        if self._should_write(status):
            write_image(output, pixels, mpp=mpp, orientation=orientation, normalized=status.measured)
        return status

    def _should_write(self, status: Status) -> bool:
        return status.measured or status.blank or self.keep_unnormalized

    def _normalize_slide(self, task: Task, compression: str) -> Status:
        (output, *map_paths), mapping = task.outputs, task.shared
        choose_format(output, compression)
        with resolve_slide(task.source, self.mpp, self.force_mpp) as slide:
            if mapping is None and self.regions:
                regions = find_regions_file(self.regions, task.source)
                mapping = measure_regions(self.normalizer, slide, regions, None, task.workers)
            if mapping is None:
                mapping = self.normalizer.mapping(slide, workers=task.workers)
            if not self._should_write(mapping.status):
                return mapping.status
            normalize_slide(
                slide,
                output,
                mapping if mapping.status.measured else StainMap(),  # no warning: the manifest records it
                compression=compression,
                workers=task.workers,
                overwrite=True,
                progress=task.progress,
            )
        if map_paths:
            mapping.save(map_paths[0])
            mapping.save_cube(map_paths[1])
        return mapping.status


def _parse_format(text: str) -> str:
    """Return the canonical name of a format, given its name or suffix."""
    name = text.rpartition(".")[2].lower()
    return _FORMAT_ALIASES.get(name, name)


def _sample_by_file_size(sources: Sequence[str]) -> list[str]:
    """Sample files in proportion to their size, which favors tissue, because background compresses well."""
    if len(sources) <= MAX_POOLED_TILES:
        return list(sources)
    sizes = np.array([max(get_file_signature(source).size, 1) for source in sources])
    # Cap the sizes, so that one large image, such as an overview, cannot dominate the sample.
    cumulative_sizes = np.minimum(sizes, 16 * np.median(sizes)).cumsum()
    offsets = (np.arange(MAX_POOLED_TILES) + 0.5) * cumulative_sizes[-1] / MAX_POOLED_TILES
    return [sources[index] for index in np.unique(cumulative_sizes.searchsorted(offsets))]


def _is_rgb_uint8(pixels: Pixels) -> bool:
    return pixels.dtype == np.uint8 and pixels.shape[2] == 3
