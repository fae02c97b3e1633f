"""Score each case of a cohort under each preprocessing. Only the scores are kept in memory."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from isostain._shared.type_aliases import Progress
from isostain.color.pixels import Bytes, Floats
from isostain.errors import InputError, IsostainError
from isostain.evaluation import color_metrics as metrics
from isostain.evaluation.case_pixels import CasePixels, read_case_pixels
from isostain.evaluation.cases import Case, group_cases, map_cases, read_mask
from isostain.evaluation.regions import Regions, average_blocks, find_regions
from isostain.maps.stain_map import MEASURED, Status
from isostain.normalization.normalizer import Normalizer
from isostain.nuclei.tiled_segmenter import check_mpp

ORIGINAL = "original"
SCORE_DTYPE = np.dtype(
    [(name, "f4") for name in ("nmi_hematoxylin", "nmi_eosin")]
    + [(name, "f4", 3) for name in ("nuclei_lab", "eosin_lab")]
    + [(name, "f4") for name in ("structure", "contrast", "glass_drift", "clipped", "paired_delta_e")]
)


class Preprocessing(Protocol):
    """A way to normalize a case; one column of the results."""

    def get_normalizer(self, case: Case) -> Normalizer: ...

    def apply(self, case: Case, original: CasePixels) -> tuple[Bytes, Status]:
        """Return the normalized pixels, and the status of their stain map."""


class _CaseScores(NamedTuple):
    scores: list[tuple[Any, ...]]
    statuses: list[Status]
    downsampled: list[Bytes]


@dataclass(frozen=True)
class Scores:
    """The metrics of each case of a cohort under each method."""

    cases: Sequence[Case] = field(repr=False)
    preprocessings: Mapping[str, Preprocessing]
    #: Records (cases, methods) with the fields of `SCORE_DTYPE`; NaN where a case or a region is missing.
    values: NDArray[np.void] = field(repr=False)
    #: By case: an `InputError` if it cannot be read, or an `UnmeasurableError` if it is blank or not H&E.
    excluded: dict[int, IsostainError] = field(repr=False)
    #: By case and method: why the image was returned unchanged. It is still scored.
    fallbacks: dict[tuple[int, str], str] = field(repr=False)
    #: Whether nuclei came from `frst` or a mask, as NMI needs, rather than from optical density alone.
    segmented: bool

    @property
    def methods(self) -> list[str]:
        return [ORIGINAL, *self.preprocessings]

    @cached_property
    def groups(self) -> dict[str, list[int]]:
        """The indices of each group's scored cases."""
        return group_cases(self.cases, self.excluded)


def score_cohort(
    cases: Sequence[Case],
    preprocessings: Mapping[str, Preprocessing],
    *,
    segmented: bool,
    paired: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Scores:
    def score_case(case: Case) -> _CaseScores:
        original = read_case_pixels(case.path)
        if original.origins and (paired or case.mask or case.eosin_mask):
            raise InputError(f"{case.path} is a slide; masks and registered pairs are for images only")
        normalizers = [preprocessing.get_normalizer(case) for preprocessing in preprocessings.values()]
        any_stain = any(
            normalizer.method.assume_stain or normalizer.reference.stain != "H&E"
            for normalizer in normalizers
        )
        regions = _find_case_regions(case, original, segmented, any_stain)
        scored = _CaseScores([], [], [])
        for preprocessing in (None, *preprocessings.values()):
            after, status = (
                (original.rgb, MEASURED) if preprocessing is None else preprocessing.apply(case, original)
            )
            white = None if preprocessing is None else preprocessing.get_normalizer(case).reference.white
            scored.scores.append(_compute_metrics(original.rgb, after, regions, white))
            scored.statuses.append(status)
            if paired:
                scored.downsampled.append(average_blocks(after))
        return scored

    values = np.full((len(cases), 1 + len(preprocessings)), np.nan, SCORE_DTYPE)
    result = Scores(cases, preprocessings, values, {}, {}, segmented)
    # Scans of one section are processed consecutively, so that only one section's pixels are in memory.
    order = sorted(range(len(cases)), key=lambda index: get_section_name(cases[index]) if paired else "")
    scans: dict[int, list[Bytes]] = {}
    case_scores = map_cases(score_case, [cases[index] for index in order], workers, progress)
    for index, scored in zip(order, case_scores, strict=True):
        if isinstance(scored, IsostainError):
            result.excluded[index] = scored
            continue
        values[index] = scored.scores
        for method, status in zip(result.methods, scored.statuses, strict=True):
            if not status.measured:
                result.fallbacks[index, method] = str(status)
        if paired:
            if scans and get_section_name(cases[min(scans)]) != get_section_name(cases[index]):
                _compare_scans(scans, result)
            scans[index] = scored.downsampled
    _compare_scans(scans, result)
    return result


def get_section_name(case: Case) -> str:
    """Return the key that pairs registered scans: the path within the group's directory, without the suffix."""
    return Path(case.name.removeprefix(f"{case.group}/")).with_suffix("").as_posix()


def _find_case_regions(case: Case, original: CasePixels, segmented: bool, any_stain: bool) -> Regions:
    nuclei, eosin = (
        read_mask(path, original.rgb.shape) if path else None for path in (case.mask, case.eosin_mask)
    )
    mpp = check_mpp(case.mpp or original.mpp) if segmented and nuclei is None else None
    return find_regions(original.rgb, mpp=mpp, nuclei=nuclei, eosin=eosin, any_stain=any_stain)


def _compute_metrics(before: Bytes, after: Bytes, regions: Regions, white: Floats | None) -> tuple[Any, ...]:
    stains = regions.nuclei, regions.eosin
    distortion: tuple[float, ...] = (1, 1, 0, 0)  # structure, contrast, background drift, clipped fraction
    if after is not before:
        distortion = (
            *metrics.structure_kept(before, after),
            metrics.glass_drift(before, after, regions.background, white=white),
            metrics.clipped_share(before, after),
        )
    return (
        *(metrics.nmi(after, mask) for mask in stains),
        *(metrics.median_colour(after, mask) for mask in stains),
        *distortion,
        np.nan,
    )


def _compare_scans(scans: dict[int, list[Bytes]], result: Scores) -> None:
    """Store in `result` each scan's mean ΔE to the other scans of its section, and clear `scans`."""
    differences: dict[int, list[list[float]]] = {}
    for first, second in combinations(scans, 2):
        if scans[first][0].shape != scans[second][0].shape:
            names = result.cases[first].name, result.cases[second].name
            raise InputError(f"{' and '.join(names)} differ in size, so they are not registered scans")
        by_method = list(map(metrics.delta_e, scans[first], scans[second], strict=True))
        for index in (first, second):
            differences.setdefault(index, []).append(by_method)
    for index, rows in differences.items():
        result.values["paired_delta_e"][index] = np.mean(rows, axis=0)
    scans.clear()
