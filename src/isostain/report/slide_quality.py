"""Rank the inputs of `isostain tissue`, and write their table and page. No input is read."""

import io
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from isostain.io.files.manifest_rows import Row
from isostain.io.files.tables import write_table
from isostain.report.page import make_data_url, write_page
from isostain.report.staining import COLOR_COLUMNS, compute_staining_distances
from isostain.tissue.classes import IMAGE_FAULTS
from isostain.tissue.preview import LEGEND, Thumbnail, encode_webp, read_thumbnail

PREVIEW_SUFFIX = ".tissue.png"
AREA_COLUMNS = ("tissue_mm2", "pen_mm2", "fold_mm2", "blur_mm2")
NOT_CHECKED = "not checked"
_STATUS_ORDER = ("failed", "unfinished", "blank", "done")
_UNIT_ARTIFACT_FRACTION, _UNIT_DELTA_E = 0.2, 10.0  # each gives a severity of 1
_MIN_SLIDES_PER_STAIN = 3  # the median of fewer cannot identify an outlier
_MAX_PAGE_ROWS, _MAX_THUMBNAIL_BYTES = 10_000, 15 * 10**6


@dataclass
class SlideQuality:
    """One row of the report."""

    name: str
    status: str  #: one of `_STATUS_ORDER`
    reason: str
    details: dict[str, Any]  #: from the manifest
    preview_path: str | None  #: relative to the output directory
    delta_e: float | None = None

    @property
    def severity(self) -> float | None:
        if self.status != "done":
            return None
        artifact_severity = float(self.details.get("artifact_fraction", 0)) / _UNIT_ARTIFACT_FRACTION
        return round(max(artifact_severity, (self.delta_e or 0) / _UNIT_DELTA_E), 3)

    @property
    def areas(self) -> list[Any]:
        """The values of `AREA_COLUMNS`: mm², None if unknown, or `NOT_CHECKED`."""
        areas = [self.details.get(column) for column in AREA_COLUMNS]
        if self.status == "done" and self.details.get("focus") != "checked":
            areas[-1] = NOT_CHECKED
        return areas


def rank_slides(rows: Iterable[Row]) -> list[SlideQuality]:
    """Compare the staining of the manifest's `rows` within each stain, and sort them worst first."""
    slides = list(map(_convert_row, rows))
    slides_by_stain = defaultdict(list)
    for slide in slides:
        if COLOR_COLUMNS[0] in slide.details:
            slides_by_stain[slide.details["stain"]].append(slide)
    for group in slides_by_stain.values():
        if len(group) >= _MIN_SLIDES_PER_STAIN:
            colors = np.array([[slide.details[column] for column in COLOR_COLUMNS] for slide in group])
            for slide, distance in zip(group, compute_staining_distances(colors).tolist(), strict=True):
                slide.delta_e = round(distance, 2)
    return sorted(
        slides,
        key=lambda slide: (
            _STATUS_ORDER.index(slide.status),
            slide.details.get("stain") not in IMAGE_FAULTS,
            -(slide.severity or 0),
            slide.name,
        ),
    )


def write_quality_table(path: Path, slides: Sequence[SlideQuality]) -> None:
    # Without the byte order mark, Excel decodes the file in the system's code page.
    columns = ["\ufeffinput", "status", "stain", *AREA_COLUMNS]
    with write_table(
        path, [*columns, "artifact_fraction", "stain_delta_e", "severity", "reason"]
    ) as write_rows:
        write_rows(
            (
                slide.name,
                slide.status,
                slide.details.get("stain"),
                *slide.areas,
                slide.details.get("artifact_fraction"),
                slide.delta_e,
                slide.severity,
                slide.reason,
            )
            for slide in slides
        )


def write_quality_page(path: Path, slides: Sequence[SlideQuality], output_directory: Path) -> None:
    """Write the page, with the thumbnails that are embedded in the previews in `output_directory`."""
    listed_slides = slides[:_MAX_PAGE_ROWS]
    max_bytes = _MAX_THUMBNAIL_BYTES // max(1, len(listed_slides))
    rows = []
    for slide in listed_slides:
        thumbnail = read_thumbnail(output_directory / slide.preview_path) if slide.preview_path else None
        rows.append((slide, thumbnail, thumbnail and make_data_url("webp", _fit_webp(thumbnail, max_bytes))))
    write_page(
        path,
        "slide_quality.html",
        title="Slide quality report",
        rows=rows,
        slide_count=len(slides),
        status_counts=Counter(slide.status for slide in slides),
        legend=LEGEND,
        unit_artifact_fraction=_UNIT_ARTIFACT_FRACTION,
        unit_delta_e=_UNIT_DELTA_E,
        min_slides_per_stain=_MIN_SLIDES_PER_STAIN,
    )


def _convert_row(row: Row) -> SlideQuality:
    if row.status not in _STATUS_ORDER:
        return SlideQuality(row.name, "unfinished", "its run has not finished; run it again", {}, None)
    preview_path = None if row.status == "failed" else row.base + PREVIEW_SUFFIX
    return SlideQuality(row.name, row.status, row.reason, row.details or {}, preview_path)


def _fit_webp(thumbnail: Thumbnail, max_bytes: int) -> bytes:
    """Return the thumbnail's image, downsampled if necessary to encode in `max_bytes`."""
    webp, scale = thumbnail.webp, 1.0
    while len(webp) > max_bytes:
        scale *= 0.85 * (max_bytes / len(webp)) ** 0.5
        image = Image.open(io.BytesIO(thumbnail.webp))
        webp = encode_webp(image.resize([max(1, round(scale * size)) for size in image.size]))
    return webp
