"""Separate the stains of files and directories."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import tifffile

from isostain.cohort.inputs import measure_readable_sources
from isostain.cohort.job import Job, Outcome, Task
from isostain.color.stains import Stains, Triple
from isostain.errors import InputError
from isostain.io import (
    IMAGE_SUFFIXES,
    atomic_output,
    read_stored_image,
    write_image,
)
from isostain.io.codecs.decoding import TIFF_SUFFIXES
from isostain.io.codecs.pixel_size import resolve_image_mpp, validate_mpp
from isostain.io.slides.opening import resolve_slide
from isostain.normalization.separation import (
    ESTIMATORS,
    H_AND_E,
    make_single_stain_map,
    resolve_assumed_stain,
    resolve_stains,
    separate_stains,
    validate_white_point,
)
from isostain.slides.normalize import normalize_slide


@dataclass(frozen=True, kw_only=True)
class SeparateJob(Job):
    """The options of `isostain separate`.

    An image yields its concentrations and, with `pictures`, one RGB image per stain. A slide yields only those images.
    """

    name = "separate"
    file_suffixes = IMAGE_SUFFIXES

    stains: Stains | str  #: stain vectors, text for `Stains.from_value`, or the name of an estimator
    white: float | Triple | None = None
    mpp: float | None = None
    pictures: bool = False
    force_mpp: bool = False
    assume_stain: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mpp", validate_mpp(self.mpp))
        object.__setattr__(self, "assume_stain", resolve_assumed_stain(self.stains, self.assume_stain))
        if self.white is not None:
            object.__setattr__(self, "white", validate_white_point(self.white))
        if isinstance(self.stains, str) and self.stains not in ESTIMATORS:
            object.__setattr__(self, "stains", Stains.from_value(self.stains))

    @property
    def _stain_names(self) -> tuple[str, ...]:
        return H_AND_E if isinstance(self.stains, str) else self.stains.names

    def settings(self) -> dict[str, Any]:
        if isinstance(self.stains, str):
            assumed = {"assume_stain": self.assume_stain} if self.assume_stain else {}
            return {"stains": self.stains, "white": self.white, "mpp": self.mpp} | assumed
        vectors = dict(
            zip(self._stain_names, map(_format_numbers, self.stains.vectors.tolist()), strict=True)
        )
        return {"stains": vectors, "white": self.white or self.stains.white, "mpp": self.mpp}

    def suffixes(self, source: str, slide: bool, requested_suffix: str | None) -> Sequence[str]:
        if requested_suffix and (slide or requested_suffix.lower() not in TIFF_SUFFIXES):
            raise InputError(
                "a slide gives one file per stain, so the output must be a directory"
                if slide
                else f"concentrations need a .tif file or a directory, got {requested_suffix}"
            )
        if slide:
            return [f".{stain_name}.ome.tif" for stain_name in self._stain_names]
        return [
            requested_suffix or ".stains.tif",
            *(f".{stain_name}.png" for stain_name in self._stain_names if self.pictures),
        ]

    def measure_group(self, sources: Sequence[str]) -> Stains | None:
        return measure_readable_sources(
            partial(
                resolve_stains,
                stains=self.stains,
                white=self.white,
                mpp=self.mpp,
                force_mpp=True,
                assume_stain=self.assume_stain,
                workers=1,
            ),
            sources,
        )

    def run(self, task: Task) -> Outcome:
        stains = self._separate_slide(task) if task.slide else self._separate_image(task)
        details: dict[str, float | str] = {"white": _format_numbers(stains.white or ())}
        for name, vector in zip(stains.names, stains.vectors.tolist(), strict=True):
            details[f"{name} vector"] = _format_numbers(vector)
        return Outcome(details=details)

    def _separate_image(self, task: Task) -> Stains:
        stains, mpp = task.shared or self.stains, resolve_image_mpp(task.source, self.mpp, self.force_mpp)
        pixels, orientation = read_stored_image(task.source)
        separation = separate_stains(
            pixels, stains, white=self.white, mpp=mpp, assume_stain=self.assume_stain, workers=task.workers
        )
        concentrations_path, *image_paths = task.outputs
        metadata = {"axes": "CYX", "mode": "grayscale", "Labels": separation.stains.channels}
        resolution = None
        if mpp:
            resolution, metadata["unit"] = (1 / mpp, 1 / mpp), "um"
        with atomic_output(concentrations_path) as partial_path:
            tifffile.imwrite(
                partial_path, separation.concentrations, imagej=True, resolution=resolution, metadata=metadata
            )
        for path, stain_name in zip(image_paths, self._stain_names, strict=False):
            write_image(path, separation.picture(stain_name), orientation=orientation)
        return separation.stains

    def _separate_slide(self, task: Task) -> Stains:
        with resolve_slide(task.source, self.mpp, self.force_mpp) as slide:
            stains = resolve_stains(
                slide, self.stains, white=self.white, assume_stain=self.assume_stain, workers=task.workers
            )
            for path, stain_name in zip(task.outputs, self._stain_names, strict=True):
                normalize_slide(
                    slide,
                    path,
                    make_single_stain_map(stains, stain_name),
                    workers=task.workers,
                    overwrite=True,
                )
        return stains


def _format_numbers(numbers: Sequence[float]) -> str:
    return " ".join(f"{number:.6g}" for number in numbers)
