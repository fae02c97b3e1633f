"""The report on a finished run of `normalize_files`: a comparison of its inputs with its outputs."""

from dataclasses import dataclass
from itertools import cycle
from pathlib import Path

import numpy as np

from isostain._shared.type_aliases import Progress
from isostain.cohort.runner import Run
from isostain.color.pixels import Bytes
from isostain.errors import InputError, strip_directories
from isostain.evaluation.case_pixels import TILES_PER_ROW, CasePixels, read_matching_pixels
from isostain.evaluation.cases import Case, get_directory_group
from isostain.evaluation.color_metrics import as_rgb
from isostain.evaluation.scoring import score_cohort
from isostain.evaluation.summary import Evaluation
from isostain.io import check_outputs
from isostain.io.files.manifest_rows import Row
from isostain.maps.stain_map import MEASURED, Status
from isostain.normalization.normalizer import Normalizer
from isostain.patches.stores import open_store
from isostain.report.contents import build_color_page, write_findings
from isostain.report.page import is_report
from isostain.tissue.sampling.layout import sample_stratified


@dataclass(frozen=True)
class _RunOutputs:
    """A `Preprocessing` that reads the outputs of a run instead of normalizing again."""

    normalizer: Normalizer
    output_directory: Path
    rows: dict[str, Row]

    def get_normalizer(self, case: Case) -> Normalizer:
        return self.normalizer

    def apply(self, case: Case, pixels: CasePixels, /) -> tuple[Bytes, Status]:
        row = self.rows[case.name]
        if row.status == "fallback" and not row.outputs:
            return pixels.rgb, MEASURED
        if not row.outputs:
            raise InputError(row.reason)
        output_path = self.output_directory / row.outputs[0]
        if row.details and row.details.get("omitted_patches"):
            return _match_patches_by_name(case.path, output_path, pixels.rgb), MEASURED
        return read_matching_pixels(output_path, pixels), MEASURED


def _match_patches_by_name(input_path: Path, output_path: Path, input_mosaic: Bytes) -> Bytes:
    """Return the output's counterpart of `input_mosaic`, for a tar whose omitted samples shifted its indices.

    An omitted patch keeps its input pixels, like an unnormalized row of an HDF5 store.
    """
    mosaic = input_mosaic.copy()
    tiles = [tile for row in np.vsplit(mosaic, TILES_PER_ROW) for tile in np.hsplit(row, TILES_PER_ROW)]
    height, width, _ = tiles[0].shape
    with open_store(input_path) as input_store, open_store(output_path) as output_store:
        index_by_name = {output_store.get_patch_name(index): index for index in range(len(output_store))}
        input_indices = sample_stratified(len(input_store), len(tiles)).tolist()
        for tile, name in zip(tiles, cycle(map(input_store.get_patch_name, input_indices)), strict=False):
            if name in index_by_name:
                (patch,) = output_store.read([index_by_name[name]])
                tile[:] = as_rgb(patch)[:height, :width]
    return mosaic


def write_report(
    run: Run,
    normalizer: Normalizer,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Path:
    """Write `report.html` in the output directory, or `NAME-report.html` beside a single output; return the path.

    A CSV of the same name lists every finding. An earlier report and its CSV are replaced.
    """
    path = run.folder / ("report.html" if run.table else f"{run.rows[0].base}-report.html")
    check_outputs(
        [path, path.with_suffix(".csv")],
        overwrite=overwrite or is_report(path),
        inputs=normalizer.source_files,
    )
    cases = [Case(Path(row.input), row.name, get_directory_group(row.name)) for row in run.rows]
    outputs = _RunOutputs(normalizer, run.folder, {row.name: row for row in run.rows})
    scores = score_cohort(
        cases, {normalizer.name: outputs}, segmented=False, workers=workers, progress=progress
    )
    for index, row in enumerate(run.rows):  # prefer the reason that the run recorded
        if row.status == "fallback":
            scores.fallbacks[index, normalizer.name] = row.reason
        elif row.status == "failed":
            scores.excluded[index] = InputError(strip_directories(row.reason))
    evaluation = Evaluation(scores)
    build_color_page(evaluation).write(path)
    write_findings(path.with_suffix(".csv"), cases, evaluation.list_findings())
    return path
