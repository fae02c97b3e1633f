"""Read and validate the pixel size (`mpp`), in µm per pixel."""

import os
import re
from contextlib import suppress
from math import isclose, log2
from pathlib import Path

from tifffile import RESUNIT, TiffFile, TiffPage

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.codecs.decoding import TIFF_SUFFIXES, translate_read_errors
from isostain.io.codecs.tiff import find_ome_pixels

PLAUSIBLE_MPP = (0.05, 10.0)
"""The accepted range for metadata. It excludes wrong units and the print resolutions that image editors write."""
MPP_RANGE = (0.05, 32.0)
"""The accepted range for an `mpp` argument."""
_MPP_TOLERANCE = 0.05
_MICRONS_PER_UNIT = {
    "pm": 1e-6,
    "å": 1e-4,
    "cm": 1e4,
    "m": 1e6,
    **dict.fromkeys(["in", "inch"], 25400.0),
    **dict.fromkeys(["nm", "nanometer", "nanometre"], 1e-3),
    **dict.fromkeys(["µm", "μm", "um", "\\u00b5m", "micron", "micrometer", "micrometre"], 1.0),
    **dict.fromkeys(["mm", "millimeter", "millimetre"], 1e3),
}


def read_metadata_mpp(path: PathLike) -> float | None:
    """Return the pixel size in a TIFF image's metadata if it is in `PLAUSIBLE_MPP`; otherwise None."""
    if os.fspath(path).lower().endswith(TIFF_SUFFIXES):
        # A corrupt file is reported later, by `read_image`.
        with suppress(InputError), translate_read_errors(Path(path)), TiffFile(path) as tiff:
            return keep_if_plausible(read_page_mpp(tiff, tiff.pages.first))
    return None


def as_mpp(mpp: float | str) -> float:
    """Convert `mpp` to a float. It may be a string, as in OpenSlide's properties."""
    try:
        return float(mpp)
    except TypeError, ValueError:
        raise InputError(f"mpp must be one number, in µm per pixel; got {mpp!r}") from None


def validate_mpp(mpp: float | None) -> float | None:
    """Return `mpp` as a float, or None. Raise `InputError` if it is outside `MPP_RANGE`."""
    if mpp is not None and not MPP_RANGE[0] <= (mpp := as_mpp(mpp)) <= MPP_RANGE[1]:
        raise InputError(f"mpp must be from {MPP_RANGE[0]:g} to {MPP_RANGE[1]:g} µm per pixel, got {mpp}")
    return mpp


def resolve_mpp(
    path: PathLike, metadata_mpp: float | None, mpp: float | None, force_mpp: bool
) -> float | None:
    """Return `mpp`, or `metadata_mpp` if it is None. Raise `InputError` if they differ, unless `force_mpp`."""
    if (mpp := validate_mpp(mpp)) is None:
        return metadata_mpp
    if metadata_mpp and not force_mpp and not isclose(metadata_mpp, mpp, rel_tol=_MPP_TOLERANCE):
        raise InputError(
            f"{path} states {metadata_mpp:.4g} µm per pixel, but --mpp is {mpp:g}: run this file without --mpp, "
            "or if its header is wrong, add --force-mpp (in Python, force_mpp=True)"
        )
    return mpp


def resolve_image_mpp(path: PathLike, mpp: float | None, force_mpp: bool) -> float | None:
    """Apply `resolve_mpp` to the metadata of the image file at `path`."""
    return resolve_mpp(path, read_metadata_mpp(path), mpp, force_mpp)


def keep_if_plausible(mpp: float | None) -> float | None:
    return mpp if mpp and PLAUSIBLE_MPP[0] <= mpp < PLAUSIBLE_MPP[1] else None


def read_page_mpp(tiff: TiffFile, page: TiffPage) -> float | None:
    """Return the pixel size of `page` from OME, Aperio, ImageJ or TIFF metadata, without a range check."""
    ome_pixels = find_ome_pixels(tiff, page)
    if ome_pixels is not None and (size := ome_pixels.get("PhysicalSizeX")):
        return float(size) * _get_unit_microns(ome_pixels.get("PhysicalSizeXUnit", "µm"))
    if page.is_svs and (match := re.search(r"\|\s*MPP\s*=\s*(\d*[.,]?\d+)", page.description)):
        return float(match[1].replace(",", "."))
    unit_microns = {RESUNIT.CENTIMETER: 1e4, RESUNIT.INCH: 25400.0}.get(RESUNIT(page.resolutionunit), 0)
    if tiff.is_imagej:
        unit_microns = _get_unit_microns(str((tiff.imagej_metadata or {}).get("unit"))) or unit_microns
    pixel_count, unit_count = page.tags.valueof("XResolution", (0, 1))
    return unit_microns * unit_count / pixel_count if pixel_count else None


def _get_unit_microns(unit: str) -> float:
    """Return the length of `unit` in µm, or 0 if it is not a unit of length."""
    return _MICRONS_PER_UNIT.get(unit.strip().lower().removesuffix("s"), 0)


def get_nominal_objective(mpp: float) -> float:
    """Return the conventional objective magnification for `mpp`: 20 near 0.5, 40 near 0.25, and so on."""
    return 10 * 2 ** round(-log2(mpp))
