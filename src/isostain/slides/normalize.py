"""Normalize a slide and write it as a tiled pyramid."""

from pathlib import Path

import numpy as np

from isostain._shared.type_aliases import PathLike, Progress
from isostain.errors import InputError, UnmeasurableError
from isostain.io import Slide, atomic_output, check_outputs, is_normalized
from isostain.io.codecs.pixel_size import PLAUSIBLE_MPP, keep_if_plausible
from isostain.io.files.regions import RegionsLike
from isostain.io.slides.opening import iter_input_files, resolve_slide
from isostain.io.slides.pyramid_writer import PyramidLayout, PyramidWriter, choose_format
from isostain.maps.stain_map import PixelMap, StainMap, StatusKind
from isostain.normalization.normalizer import Normalizer
from isostain.slides.mapping import measure_regions, resolve_map
from isostain.slides.streaming import choose_tile_size, stream_pyramid


def normalize_slide(
    source: PathLike | Slide,
    output: PathLike,
    normalizer: Normalizer | PixelMap | None = None,
    *,
    mpp: float | None = None,
    force_mpp: bool = False,
    regions: RegionsLike | None = None,
    compression: str = "jpeg",
    keep_unnormalized: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
    progress: Progress | None = None,
) -> PixelMap:
    """Measure a slide once, and write it normalized as a tiled pyramid.

    Parameters
    ----------
    source : path or Slide
    output : path
        OME-TIFF, or SVS if the name ends in `.svs`. It appears only when it is complete.
    normalizer : Normalizer or StainMap, optional
        By default, `Normalizer()`.
    mpp : float, optional
        µm per pixel. By default, the slide's own. It is written to the output.
    force_mpp : bool
        Use `mpp` even if the file's metadata contradicts it, which is otherwise an error.
    regions : path, optional
        Annotations in QuPath's GeoJSON, in which the stain is measured. The whole slide is still mapped.
    compression : {"jpeg", "jpeg-small", "lossless"}
    keep_unnormalized : bool
        Write tissue that cannot be measured unchanged, with a `FallbackWarning`.
    workers : int, optional
        The number of threads; by default, one per available core. It does not affect the output.
    overwrite : bool
        Replace an output that exists, but never a file that this call reads.
    progress : callable, optional
        Called with the number of pixels processed, and the total.

    Returns
    -------
    StainMap
        The map that was used.

    Raises
    ------
    InputError
        If the slide is damaged or not supported, or an option is invalid.
    UnmeasurableError
        If its tissue cannot be measured, unless `keep_unnormalized`.
    OutputError
        If the output exists, or cannot be written.

    Examples
    --------
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> write_image("case.tif", phantom().image, mpp=0.5)
    >>> normalize_slide("case.tif", "case.ome.tif")
    StainMap('measured')
    """
    output = Path(output)
    codec, is_svs = choose_format(output, compression)
    with resolve_slide(source, mpp, force_mpp) as slide:
        check_outputs(
            [output],
            overwrite=overwrite,
            inputs=iter_input_files([slide, regions, *getattr(normalizer, "source_files", ())]),
        )
        base_level, mpp = slide.levels[0], slide.mpp
        if mpp and not keep_if_plausible(mpp):  # the output format could not store it
            min_mpp, max_mpp = PLAUSIBLE_MPP
            raise InputError(
                f"a slide's mpp must be at least {min_mpp:g} and under {max_mpp:g} µm per pixel, got {mpp}"
            )
        if regions is not None:
            if not isinstance(normalizer, Normalizer | None):
                raise InputError(
                    "regions select where to measure, so normalizer must be a Normalizer, not a StainMap"
                )
            normalizer = measure_regions(normalizer or Normalizer(), slide, regions, mpp, workers)
        mapping = resolve_map(slide, normalizer, workers)
        if mapping.status.kind == StatusKind.FALLBACK and not keep_unnormalized:
            raise UnmeasurableError(
                f"cannot normalize {slide.path}: {mapping.status}; to write it unchanged, pass keep_unnormalized=True"
            )
        mapping.status.warn_if_fallback(str(slide.path))
        has_normalized_colors = _changes_colors(mapping) or is_normalized(slide.path)
        layout = PyramidLayout(
            base_level.width,
            base_level.height,
            choose_tile_size(slide),
            mpp,
            codec,
            is_svs,
            slide.orientation,
            has_normalized_colors,
        )
        with atomic_output(output) as partial_path, partial_path.open("r+b") as file:
            writer = PyramidWriter(file, layout)
            stream_pyramid(slide, mapping, writer, layout, workers, progress)
            slide.check_unmodified()
            writer.write_offsets()
    return mapping


def _changes_colors(mapping: PixelMap) -> bool:
    is_identity = isinstance(mapping, StainMap) and np.array_equal(mapping.table, StainMap().table)
    return mapping.status.measured and not is_identity
