"""Color deconvolution: the concentration of each stain at each pixel."""

import math
import os
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain import io
from isostain._shared.threads import map_in_threads
from isostain._shared.type_aliases import PathLike
from isostain.color.density import from_density, to_density
from isostain.color.pixels import Bytes, Floats, ImageLike, as_pixels, get_full_scale
from isostain.color.stains import MACENKO_VECTORS, Stains, Triple, make_mixing_matrix, make_unmixing_matrix
from isostain.color.statistics import apply_matrix
from isostain.errors import InputError, NoTissueError, UnmeasurableError
from isostain.io.codecs.pixel_size import resolve_image_mpp
from isostain.maps.stain_map import StainMap
from isostain.normalization.normalizer import Normalizer
from isostain.tissue.sampling import Sources, list_sources
from isostain.tissue.sampling.overviews import estimate_white_point
from isostain.tissue.stain_type import parse_stain

ESTIMATORS = ("macenko", "vahadane")
StainsLike = Stains | str | ArrayLike

H_AND_E = ("hematoxylin", "eosin")
_PIXELS_PER_TASK = 2**16  # so that a task's arrays fit in the CPU cache
_MAX_WHITE_POINT_SOURCES = 16  # a longer list is subsampled


@dataclass(frozen=True, eq=False)
class Separation:
    """The stain concentrations of an image. `separation["hematoxylin"]` selects one channel by name."""

    #: (3, height, width), in the order of `stains.channels`; for a batch, (3, ..., height, width). The unit is
    #: natural-log optical density along the stain's unit vector. Nothing is clipped, so noise may be below 0.
    concentrations: NDArray[np.float32]
    stains: Stains  #: the stain vectors and the white point that were used

    def __getitem__(self, name: str) -> NDArray[np.float32]:
        return self.concentrations[_get_channel_index(self.stains, name)]

    def picture(self, name: str) -> Bytes:
        """Render the image with only the stain `name`, as 8-bit RGB (..., height, width, 3)."""
        rgb = _render_stain(self.stains, name, self[name].reshape(-1))
        return (255 * rgb + 0.5).astype(np.uint8).T.reshape(*self.concentrations.shape[1:], 3).copy()


def estimate_stains(
    source: Sources,
    method: str = "macenko",
    *,
    mpp: float | None = None,
    force_mpp: bool = False,
    mask: ArrayLike | None = None,
    channel_axis: int = -1,
    **options: Any,
) -> Stains:
    """Estimate the hematoxylin and eosin vectors and the white point of a source.

    Parameters
    ----------
    source : array, PIL image, path, Slide, or a list of them
        A path may be an image, a slide or a directory. Several sources are pooled.
    method : {"macenko", "vahadane"}
        The stain vector estimator.
    mpp, force_mpp, mask, channel_axis
        As for `Normalizer.fit`.
    **options
        Options of the method, as listed by `Normalizer`.

    Returns
    -------
    Stains
        Its `vectors` are (2, 3) unit rows of optical density, and its `white` is from 0 to 255.

    Raises
    ------
    InputError
        If the source cannot be read, or an option is invalid.
    UnmeasurableError
        If the source has too little tissue, or is not H&E.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> estimate_stains(phantom().image).vectors.shape
    (2, 3)
    """
    if method not in ESTIMATORS:
        raise InputError(f"method={method!r} cannot estimate stains: use {' or '.join(ESTIMATORS)}")
    measurement = Normalizer(method, **options).measure(
        source, mpp=mpp, force_mpp=force_mpp, mask=mask, channel_axis=channel_axis
    )
    return Stains(measurement.profile.vectors, H_AND_E, tuple(measurement.white.tolist()))


def separate_stains(
    image: ImageLike | PathLike,
    stains: StainsLike = "macenko",
    *,
    white: float | ArrayLike | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
    mask: ArrayLike | None = None,
    assume_stain: str | None = None,
    channel_axis: int = -1,
    workers: int | None = None,
) -> Separation:
    """Compute the concentration of each stain at each pixel, by color deconvolution.

    Parameters
    ----------
    image : array, PIL image or path
        (height, width, 3 or 4). The images of a batch share their vectors. Transparent pixels give 0.
    stains : str, array or Stains
        "macenko" or "vahadane", to estimate H&E from the image; "H&E", "H-DAB" or "H&E-DAB"; R, G, B for each of
        2 or 3 stains; QuPath's `setColorDeconvolutionStains` line; or the result of `estimate_stains`.
    white : float or (3,) array, optional
        The white point, from 64 to 255 for any dtype. By default, that of `stains`, or else estimated from the image.
    mpp, force_mpp, mask, channel_axis
        As for `Normalizer.fit`. `mpp` and `mask` guide the estimate.
    assume_stain : str, optional
        "H&E" estimates the vectors even if another stain is detected. Given vectors apply to any stain.
    workers : int, optional
        The number of threads. By default, the cores that this process may use.

    Returns
    -------
    Separation
        Its `concentrations` are (3, height, width), in natural-log optical density.

    Raises
    ------
    InputError
        If the image cannot be read, is a whole slide, or `stains` cannot be parsed.
    UnmeasurableError
        If H&E is to be estimated, and the image has another stain.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> separation = separate_stains(phantom((256, 256)).image)
    >>> separation["hematoxylin"].shape, separation.picture("eosin").shape
    ((256, 256), (256, 256, 3))
    """
    if isinstance(image, io.Slide) or (isinstance(image, str | os.PathLike) and io.is_slide(image)):
        raise InputError(f"{image} is a whole slide: use estimate_stains on it, then separate its tiles")
    if isinstance(image, str | os.PathLike):
        mpp = resolve_image_mpp(image, mpp, force_mpp)
        image, channel_axis = io.read_stored_image(image)[0], -1
    pixels = as_pixels(image, channel_axis, batch=True)
    resolved = resolve_stains(
        pixels, stains, white=white, mpp=mpp, mask=mask, assume_stain=assume_stain, workers=workers
    )
    rows = pixels.reshape(-1, *pixels.shape[-2:])
    out = np.empty((3, *rows.shape[:2]), np.float32)
    rows_per_task = max(1, _PIXELS_PER_TASK // rows.shape[1])
    unmix = _Unmixer(resolved)

    def separate_rows(top: int) -> None:
        chunk = rows[top : top + rows_per_task]
        planes = np.ascontiguousarray(chunk.transpose(2, 0, 1)[:3], np.float32).reshape(3, -1)
        concentrations = unmix(planes, get_full_scale(chunk.dtype)).reshape(3, *chunk.shape[:2])
        out[:, top : top + rows_per_task] = (
            concentrations * (chunk[..., 3] > 0) if chunk.shape[2] == 4 else concentrations
        )

    map_in_threads(
        separate_rows, range(0, len(rows), rows_per_task), workers if len(rows) > 4 * rows_per_task else 1
    )
    return Separation(out.reshape(3, *pixels.shape[:-1]), resolved)


def resolve_stains(
    source: Sources,
    stains: StainsLike,
    *,
    white: float | ArrayLike | None = None,
    mpp: float | None = None,
    force_mpp: bool = False,
    mask: ArrayLike | None = None,
    assume_stain: str | None = None,
    workers: int | None = None,
) -> Stains:
    """Resolve the `stains` and `white` of `separate_stains`, measuring unspecified values from `source`."""
    assume_stain = resolve_assumed_stain(stains, assume_stain)
    white_point = None if white is None else validate_white_point(white)
    if isinstance(stains, str) and stains in ESTIMATORS:
        try:
            white_level = white_point and sum(white_point) / 3
            resolved = estimate_stains(
                source,
                stains,
                mpp=mpp,
                force_mpp=force_mpp,
                mask=mask,
                white=white_level,
                assume_stain=assume_stain,
                workers=workers,
            )
        except NoTissueError:  # background has zero concentration with any vectors
            resolved = Stains(MACENKO_VECTORS.copy(), H_AND_E)
        except UnmeasurableError as error:
            raise UnmeasurableError(
                f"cannot estimate H&E, as {error}; give the stains, such as H-DAB, or pass --assume-stain HE"
            ) from error
    else:
        resolved = Stains.from_value(stains)
    return replace(
        resolved, white=white_point or resolved.white or _estimate_pooled_white_point(source, workers)
    )


def resolve_assumed_stain(stains: StainsLike, assume_stain: str | None) -> str | None:
    """Validate `assume_stain`, and return its canonical name, or None if `stains` needs no estimate."""
    stain = None if assume_stain is None else parse_stain(assume_stain)
    if not (isinstance(stains, str) and stains in ESTIMATORS):
        return None
    if stain not in (None, "H&E"):
        raise InputError(
            f"assume_stain={assume_stain!r}, but {stains} estimates only H&E: give the stains, such as H-DAB"
        )
    return stain


def validate_white_point(white: float | ArrayLike) -> Triple:
    """Validate the white point `white`, and return it as three levels."""
    levels = np.asarray(white)
    if (
        levels.shape not in ((), (3,))
        or levels.dtype.kind not in "iuf"
        or not np.all((levels >= 64) & (levels <= 255))
    ):
        raise InputError(f"white must be one level, or three, from 64 to 255; got {levels.tolist()}")
    return tuple(np.full(3, levels, float).tolist())


def make_single_stain_map(stains: Stains, name: str) -> StainMap:
    """Build the equivalent of `Separation.picture` as a look-up table, for whole slides."""
    unmix, index = _Unmixer(stains), _get_channel_index(stains, name)
    return StainMap.from_function(lambda colors: _render_stain(stains, name, unmix(colors, 1.0)[index]))


class _Unmixer:
    def __init__(self, stains: Stains) -> None:
        self._matrix = make_unmixing_matrix(stains.vectors)
        self._white = np.array(stains.white)[:, None]

    def __call__(self, colors: Floats, scale: float) -> Floats:
        """Convert `colors` (3, n), from 0 to `scale`, to concentrations (3, n)."""
        return apply_matrix(self._matrix, to_density(colors * (255 / scale), self._white))


def _render_stain(stains: Stains, name: str, concentrations: Floats) -> Floats:
    """Convert `concentrations` (n,) of the stain `name` to RGB (3, n), from 0 to 1."""
    vector = make_mixing_matrix(stains.vectors)[:, [_get_channel_index(stains, name)]].astype(np.float32)
    rgb = from_density(vector * np.maximum(concentrations, 0), np.array(stains.white)[:, None])
    return (rgb / 255).clip(0, 1)


def _get_channel_index(stains: Stains, name: str) -> int:
    if name not in stains.channels:
        raise InputError(f"there is no {name!r} among these stains: choose from {', '.join(stains.channels)}")
    return stains.channels.index(name)


def _estimate_pooled_white_point(sources: Sources, workers: int | None) -> Triple:
    source_list = list_sources(sources)
    stride = math.ceil(len(source_list) / _MAX_WHITE_POINT_SOURCES)
    return tuple(estimate_white_point(source_list[::stride], workers).tolist())
