"""`find_tissue`: the tissue mask of any source."""

import math

import numpy as np
from PIL import Image
from scipy import ndimage

from isostain.color.pixels import Bytes, Mask
from isostain.io.slides.base import composite_on_white
from isostain.io.slides.opening import get_source_paths
from isostain.tissue.classes import BACKGROUND, BLUR, FOLD, PEN, TISSUE
from isostain.tissue.focus import find_blur
from isostain.tissue.mask import TissueMask
from isostain.tissue.refinement import fill_gaps
from isostain.tissue.sampling.overviews import screen_source
from isostain.tissue.sampling.sources import MIN_SAMPLE_COUNT, Source, SourceLike, choose_step, open_source
from isostain.tissue.screening import (
    find_stained_pixels,
    is_tissue,
    pool_stain_probabilities,
    pool_white_points,
)
from isostain.tissue.segmentation import segment_overview
from isostain.tissue.stain_type import parse_stain, predict_stain_class

_DEFAULT_MPP = 0.5  # assumed for the sizes of gaps if the scale is unknown
_SAMPLE_SPACING_UM = 4.0  # the network then sees several fat cells around each sample
_MIN_STAINED_FRACTION = 0.03  # of a piece of tissue; the membranes of fat cover more
_MIN_ARTIFACT_AREA_MM2 = 0.001  # larger than any nucleus
_MAX_SAMPLE_COUNT = 1536**2  # about 15 µm apart on a large section


def find_tissue(
    source: SourceLike,
    *,
    mpp: float | None = None,
    force_mpp: bool = False,
    assume_stain: str | None = None,
    gap_mm2: float = 0.02,
    channel_axis: int = -1,
    workers: int | None = None,
) -> TissueMask:
    """Find the tissue, folds, blur, pen and borders of an image or a slide, of any stain.

    Parameters
    ----------
    source : array, PIL image, path or Slide
        An array is (height, width, 3 or 4). Of a slide, a coarse pyramid level and up to 1,100 small patches are read.
    mpp : float, optional
        µm per full-resolution pixel, which is required for areas. By default, from the file's metadata.
    force_mpp : bool
        Use `mpp` even if it conflicts with the file's metadata, which is otherwise an error.
    assume_stain : str, optional
        The stain family to report instead of the predicted one, such as "H&E".
    gap_mm2 : float
        Smaller holes count as tissue, as fat always does.
    channel_axis : int
        The axis of an array that holds the color channels.
    workers : int, optional
        The number of threads. By default, all cores.

    Returns
    -------
    TissueMask
        With samples about 4 µm apart, and at most 1536² of them.

    Raises
    ------
    InputError
        If the source cannot be read, `mpp` is out of range, or `assume_stain` is unknown.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> tissue = find_tissue(phantom((400, 400), glass=0).image, mpp=0.5)
    >>> round(tissue.area_mm2, 2), tissue.stain
    (0.04, 'H&E')
    """
    assumed_stain = None if assume_stain is None else parse_stain(assume_stain)
    with open_source(source, channel_axis, workers, mpp, force_mpp) as opened:
        screenings = [screened.screening for screened in screen_source(opened)]
        white_point, thumbnail = pool_white_points(screenings)[0], _read_thumbnail(opened)
        classes = segment_overview(thumbnail, white_point, workers)
        _remove_unstained_components(classes, find_stained_pixels(thumbnail, white_point))
        sample_area_mm2 = math.prod(opened.shape) / classes.size * (opened.mpp or _DEFAULT_MPP) ** 2 / 1e6
        _remove_small_artifacts(classes, _MIN_ARTIFACT_AREA_MM2 / sample_area_mm2)
        classes[fill_gaps(is_tissue(classes), gap_mm2 / sample_area_mm2) & (classes == BACKGROUND)] = TISSUE
        stain = assumed_stain or predict_stain_class(pool_stain_probabilities(screenings))
        has_tissue = is_tissue(classes).any()
        if (blur := find_blur(opened, classes == TISSUE)) is not None:
            classes[blur] = BLUR
    return TissueMask(
        classes,
        opened.shape,
        opened.mpp,
        white_point,
        stain if has_tissue else None,
        thumbnail,
        focus_checked=blur is not None,
        _inputs=get_source_paths(source),
        _orientation=opened.orientation,
    ).match_aspect_ratio()


def _read_thumbnail(source: Source) -> Bytes:
    area = math.prod(source.shape)
    # Without a pixel size, a small image may be a tile or a whole slide's thumbnail.
    step = _SAMPLE_SPACING_UM / source.mpp if source.mpp else min(max(math.sqrt(area) / 512, 2), 8)
    step = max(choose_step(area, step, MIN_SAMPLE_COUNT), math.sqrt(area / _MAX_SAMPLE_COUNT))
    # Averaging four samples keeps thin membranes, where that costs little.
    factor = 2 if step >= 2 and 4 * area / step**2 <= _MAX_SAMPLE_COUNT else 1
    pixels = composite_on_white(source.read_overview(step / factor).pixels)
    return np.asarray(Image.fromarray(pixels).reduce(factor))


def _remove_unstained_components(classes: Bytes, is_stained: Mask) -> None:
    """Relabel faint streaks on the glass as background, in place."""
    labels, count = ndimage.label(is_tissue(classes))
    stained_areas = np.bincount(labels[is_stained], minlength=count + 1)
    is_unstained = stained_areas < _MIN_STAINED_FRACTION * np.bincount(labels.ravel())
    is_unstained[0] = False
    classes[is_unstained[labels]] = BACKGROUND


def _remove_small_artifacts(classes: Bytes, min_area: float) -> None:
    """Relabel specks of fold or pen in place, since a mitosis or a pigmented cell can be as dark as either."""
    is_artifact = (classes == FOLD) | (classes == PEN)
    if is_artifact.any():
        labels, _ = ndimage.label(is_artifact, np.ones((3, 3)))
        is_speck = is_artifact & (np.bincount(labels.ravel()) < min_area)[labels]
        in_tissue = np.isin(labels, labels[is_speck & ndimage.binary_dilation(classes == TISSUE)])
        classes[is_speck] = np.where(in_tissue[is_speck], TISSUE, BACKGROUND)
