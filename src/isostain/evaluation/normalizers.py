"""The DCGMM paper's protocol: measure the color constancy of each laboratory's images under each method."""

import os
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence

from isostain._shared.type_aliases import PathLike, Progress
from isostain.errors import InputError
from isostain.evaluation.cases import Case
from isostain.evaluation.originals import check_originals
from isostain.evaluation.preprocessing import make_preprocessings
from isostain.evaluation.probes import check_labels, probe_cohort
from isostain.evaluation.scoring import get_section_name, score_cohort
from isostain.evaluation.summary import Evaluation
from isostain.features.encoders import Encode, as_encoder
from isostain.io import is_slide
from isostain.normalization.normalizer import Normalizer
from isostain.nuclei.tiled_segmenter import MPP_RANGE, check_mpp
from isostain.tissue.sampling import Sources


def evaluate_normalizers(
    cases: Sequence[Case],
    normalizers: Sequence[Normalizer] | Mapping[str, Normalizer],
    *,
    templates: Sources | None = None,
    paired: bool = False,
    by_slide: bool = False,
    held_out_steps: int | None = None,
    encoder: Encode | PathLike | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Evaluation:
    """Normalize each case with each normalizer, and measure the results on the original's regions.

    Parameters
    ----------
    cases : list of Case
        As from `find_cases`.
    normalizers : list of Normalizer, or a dict that names them
    templates : images, slides or directories, optional
        They replace the normalizers' own references.
    paired : bool
        Images with the same name in different groups are registered scans of a section: measure the ΔE between them.
    by_slide : bool
        Give each method a second column, in which the tiles of a slide are measured together.
    held_out_steps : int, optional
        Give each method that has a network a column in which each group is normalized by a network trained for
        this many steps, from random weights, on the other groups only. It needs `templates`.
    encoder : callable, Hugging Face name or directory, optional
        Also fit linear probes to its features, for the cases' labels and for their groups. A callable takes
        uint8 tiles (n, height, width, 3) and returns features (n, d).
    workers : int, optional
        Threads; by default, one for each core.
    progress : callable, optional
        Called with the completed count and the total count, for each stage in turn.

    Returns
    -------
    Evaluation

    Raises
    ------
    InputError
        If the cases lack what an option needs: a pixel size, pairs, slides, labels, or enough tiles.
        Also if any case is a normalized output of isostain.

    Examples
    --------
    >>> from tempfile import TemporaryDirectory
    >>> from isostain.evaluation import find_cases
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> with TemporaryDirectory() as directory:
    ...     write_image(f"{directory}/a.png", phantom().image)
    ...     evaluation = evaluate_normalizers(find_cases(directory, mpp=0.5), [Normalizer("macenko")])
    >>> evaluation.overview("macenko")["structure"] > 0.9
    True
    """
    check_originals(cases, workers)
    segmented = encoder is None and _is_segmentable(cases)  # `frst` is too slow for many labeled tiles
    if paired and max(Counter(map(get_section_name, cases)).values(), default=0) < 2:
        raise InputError(
            "paired=True, but no two images form a pair: registered scans need the same name in different groups"
        )
    if encoder is not None:
        check_labels(cases)
        encoder = as_encoder(encoder)
    preprocessings = make_preprocessings(
        cases,
        normalizers,
        templates=templates,
        by_slide=by_slide,
        held_out_steps=held_out_steps,
        workers=workers,
        progress=progress,
    )
    probes = None if encoder is None else probe_cohort(cases, preprocessings, encoder, workers, progress)
    scores = score_cohort(
        cases, preprocessings, segmented=segmented, paired=paired, workers=workers, progress=progress
    )
    return Evaluation(scores, probes)


def _is_segmentable(cases: Sequence[Case]) -> bool:
    """Return False if any image is too coarse to segment, so that all images are scored in the same way."""
    unmasked = [case for case in cases if not case.mask]
    for case in unmasked:
        if not (case.mpp or is_slide(case.path) or os.path.isdir(case.path)):  # noqa: PTH112
            check_mpp(None)
    max_mpp = max((case.mpp or 0 for case in unmasked), default=0)
    if max_mpp > MPP_RANGE[1]:
        warnings.warn(
            f"nuclei cannot be found at {max_mpp:g} µm per pixel: the darkest tissue is used as a proxy, "
            "and NMI is omitted",
            stacklevel=3,
        )
    return max_mpp <= MPP_RANGE[1]
