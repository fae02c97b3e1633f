"""Choose the template images of a cohort, to which a reference is fitted."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageOps

from isostain._shared.type_aliases import Progress
from isostain.color.pixels import Bytes, Floats
from isostain.errors import InputError, IsostainError, UnmeasurableError
from isostain.evaluation.case_pixels import read_case_pixels
from isostain.evaluation.cases import Case, map_cases, select_evenly
from isostain.evaluation.regions import find_regions
from isostain.report.staining import compute_staining_distances, measure_stain_colors

RULES = ("typical", "robust")
_OUTLIER_DELTA_E, _OUTLIER_MEDIAN_RATIO = 10.0, 2.0  # an outlier's distance from the median exceeds both
_MIN_RATIO_TO_MEDIAN = 0.8  # for a template's tissue fraction, and for its contrast between the stains
_THUMBNAIL_SIZE, _THUMBNAILS_PER_ROW = 192, 8


class Candidate(NamedTuple):
    path: Path
    distance: float  #: ΔE from the cohort's median, as the root mean square over nuclei and eosin
    rejection_reason: str  #: why it was not chosen; empty if it was


class TemplateSelection(NamedTuple):
    ranked: list[Candidate]  #: the most typical first
    unusable: list[tuple[Path, str]]  #: those that could not be measured, and why

    @property
    def paths(self) -> list[Path]:
        """The chosen templates, to pass to `Normalizer.fit`."""
        return [candidate.path for candidate in self.ranked if not candidate.rejection_reason]

    def draw_montage(self) -> Bytes:
        """Draw the first eight chosen images, above eight that span the cohort from most to least typical."""
        measured = [candidate.path for candidate in self.ranked]
        rows = self.paths[:_THUMBNAILS_PER_ROW], select_evenly(measured, _THUMBNAILS_PER_ROW)
        step = _THUMBNAIL_SIZE + 4
        montage = Image.new("RGB", (len(rows[1]) * step, 2 * step), "white")
        for row, paths in enumerate(rows):
            for column, path in enumerate(paths):
                thumbnail = ImageOps.fit(Image.fromarray(read_case_pixels(path).rgb), (_THUMBNAIL_SIZE,) * 2)
                montage.paste(thumbnail, (column * step + 2, row * step + 2))
        return np.array(montage)


def choose_templates(
    paths: Sequence[Path],
    rule: str = "typical",
    *,
    any_stain: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> TemplateSelection:
    """Rank images and slides by the distance of their nuclei and eosin colors from the cohort's median.

    "typical" chooses the nearest one that is well stained, and "robust" all but the outliers.

    Parameters
    ----------
    paths : paths
        Images and slides.
    rule : {"typical", "robust"}
    any_stain : bool
        Also accept stains other than H&E.
    workers : int, optional
        Threads. By default, the cores that this process may use.
    progress : callable, optional
        Called with the completed and the total image counts.

    Raises
    ------
    InputError
        If the rule is unknown.
    UnmeasurableError
        If none can be a template.

    Examples
    --------
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> sample = phantom((256, 256))
    >>> write_image("tiles/lab_a/1.png", sample.image)
    >>> [path.name for path in choose_templates(["tiles/lab_a/1.png"]).paths]
    ['1.png']
    """
    if rule not in RULES:
        raise InputError(f"rule (--choose) must be {' or '.join(RULES)}; got {rule!r}")
    cases = [Case(Path(path), "") for path in paths]
    results = map_cases(partial(_measure_candidate, any_stain), cases, workers, progress)
    usable, measurements, unusable = [], [], []
    for case, result in zip(cases, results, strict=True):
        if isinstance(result, IsostainError):
            unusable.append((case.path, str(result)))
        else:
            usable.append(case.path)
            measurements.append(result)
    if not usable:
        example = f"; for {unusable[0][0]}, {unusable[0][1]}" if unusable else ""
        raise UnmeasurableError(f"none of the {len(paths)} images can be a template{example}")
    features = np.array(measurements)
    distances = compute_staining_distances(features[:, :6])
    contrast, tissue_fraction = np.linalg.norm(features[:, :3] - features[:, 3:6], axis=1), features[:, 6]
    rejection_reasons = np.full(len(usable), "", object)
    if rule == "robust":
        limit = max(_OUTLIER_DELTA_E, _OUTLIER_MEDIAN_RATIO * np.median(distances))
        rejection_reasons[distances > limit] = "its colors are far from the cohort's"
    else:
        low_contrast = contrast < _MIN_RATIO_TO_MEDIAN * np.median(contrast)
        rejection_reasons[low_contrast] = "its nuclei differ little from its eosin"
        rejection_reasons[
            ~low_contrast
            & (tissue_fraction < _MIN_RATIO_TO_MEDIAN * np.median(tissue_fraction[~low_contrast]))
        ] = "it has less tissue than most"
        eligible = np.flatnonzero(rejection_reasons == "")
        rejection_reasons[np.delete(eligible, distances[eligible].argmin())] = "it is less typical"
    order = np.argsort(distances, kind="stable")
    return TemplateSelection(
        [Candidate(usable[i], float(distances[i]), rejection_reasons[i]) for i in order], unusable
    )


def _measure_candidate(any_stain: bool, case: Case) -> Floats:
    """Return (7,): the CIELAB colors of nuclei and eosin, and a value proportional to the tissue fraction."""
    rgb = read_case_pixels(case.path).rgb
    regions = find_regions(rgb, any_stain=any_stain)
    return np.hstack([measure_stain_colors(rgb, regions), regions.nuclei.mean()])
