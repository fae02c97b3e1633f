"""Find the tissue in files and directories, and report the quality of the slides."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from isostain.cohort.job import Job, Outcome, Task
from isostain.errors import UnmeasurableError
from isostain.io import check_outputs
from isostain.io.codecs.pixel_size import validate_mpp
from isostain.io.files.manifest_rows import Row
from isostain.io.files.protection import check_directory
from isostain.report.page import is_report
from isostain.report.slide_quality import (
    AREA_COLUMNS,
    NOT_CHECKED,
    rank_slides,
    write_quality_page,
    write_quality_table,
)
from isostain.report.staining import COLOR_COLUMNS, sample_stain_colors
from isostain.tissue.classes import IMAGE_FAULTS
from isostain.tissue.detection import find_tissue
from isostain.tissue.mask import MASK_SUFFIXES, TissueMask
from isostain.tissue.sampling.sources import open_source
from isostain.tissue.stain_type import parse_stain


@dataclass(frozen=True, kw_only=True)
class TissueJob(Job):
    """The options of `isostain tissue`. A file whose metadata contradicts `mpp` (µm/px) fails, unless `force_mpp`.

    Every run records what the report needs, so that a later one can write it without reading the inputs.
    """

    name = "tissue"
    file_suffixes = frozenset(MASK_SUFFIXES)

    mpp: float | None = None
    force_mpp: bool = False
    assume_stain: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "mpp", validate_mpp(self.mpp))
        if self.assume_stain is not None:
            object.__setattr__(self, "assume_stain", parse_stain(self.assume_stain))

    def settings(self) -> dict[str, Any]:
        return {"mpp": self.mpp, "assume_stain": self.assume_stain}

    def suffixes(self, source: str, slide: bool, requested_suffix: str | None) -> Sequence[str]:
        return (requested_suffix,) if requested_suffix else [f".tissue{suffix}" for suffix in MASK_SUFFIXES]

    def run(self, task: Task) -> Outcome:
        with open_source(task.source, workers=task.workers, mpp=self.mpp, force_mpp=self.force_mpp) as source:
            tissue = find_tissue(source, assume_stain=self.assume_stain, workers=task.workers)
            details = _describe_mask(tissue)
            with suppress(UnmeasurableError):  # the areas are valid without the colors
                colors = sample_stain_colors(source, tissue).tolist()
                details |= {name: round(value, 2) for name, value in zip(COLOR_COLUMNS, colors, strict=True)}
        for path in task.outputs:
            tissue.save(path)
        if not tissue.stain:
            return Outcome(
                "blank", "it shows pen, but no tissue" if tissue.pen.any() else "it has no tissue", details
            )
        return Outcome("done", IMAGE_FAULTS.get(tissue.stain, ""), details)


def plan_report(output_directory: Path, overwrite: bool) -> Path:
    """Return the path of the report's page, after checking that it and its CSV replace only an earlier report."""
    check_directory(output_directory, "--report needs a directory")
    path = output_directory / "tissue-report.html"
    check_outputs([path, path.with_suffix(".csv")], overwrite=overwrite or is_report(path))
    return path


def write_report(path: Path, rows: Iterable[Row]) -> None:
    """Write the page at `path`, in the output directory, and a CSV of the same name, from the manifest's `rows`."""
    slides = rank_slides(rows)
    write_quality_page(path, slides, path.parent)  # first, since it identifies the CSV as replaceable
    write_quality_table(path.with_suffix(".csv"), slides)


def _describe_mask(tissue: TissueMask) -> dict[str, float | str]:
    """Return the manifest columns of `tissue`. An area that was not measured is omitted."""
    blur_area = tissue.blur_area_mm2 if tissue.focus_checked else None
    areas = tissue.area_mm2, tissue.pen_area_mm2, tissue.fold_area_mm2, blur_area
    details: dict[str, float | str] = {
        name: round(area, 4) for name, area in zip(AREA_COLUMNS, areas, strict=True) if area is not None
    }
    details["stain"] = tissue.stain or ""
    if tissue.stain:
        artifacts = tissue.pen | tissue.folds | tissue.blur
        details["focus"] = "checked" if tissue.focus_checked else NOT_CHECKED
        details["artifact_fraction"] = round(float(artifacts.sum() / (tissue.mask | tissue.pen).sum()), 4)
    return details
