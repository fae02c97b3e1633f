"""Encode TIFF images, read and validate page tags, and convert TIFF color models to RGB."""

from io import BytesIO
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import numpy as np
import tifffile
from numpy.typing import NDArray
from tifffile import EXTRASAMPLE, PHOTOMETRIC, TiffPage

from isostain.color.pixels import get_full_scale
from isostain.errors import InputError
from isostain.io.codecs.bit_depth import resolve_bit_depth
from isostain.io.codecs.decoding import make_grayscale_error
from isostain.io.codecs.metadata import NORMALIZED_SOFTWARE, ORIENTATION_TAG, SOFTWARE

_GRAYSCALE_MODELS = (PHOTOMETRIC.MINISBLACK, PHOTOMETRIC.MINISWHITE)
_MAX_SAMPLE_VALUE_TAG = 281


def encode_tiff(pixels: NDArray[Any], mpp: float | None, *, normalized: bool, orientation: int) -> bytes:
    """Encode (H, W), (H, W, 3) or (H, W, 4) `pixels` as a lossless TIFF file."""
    stream, tags = BytesIO(), make_orientation_tags(orientation)
    if pixels.dtype == np.uint16 and pixels.ndim == 3:
        tags.append((_MAX_SAMPLE_VALUE_TAG, "H", pixels.shape[2], [65535] * pixels.shape[2], False))
    tifffile.imwrite(
        stream,
        pixels,
        photometric="rgb" if pixels.ndim == 3 else "minisblack",
        compression="zlib",
        compressionargs={"level": 1},
        predictor=pixels.dtype.kind in "iu" and pixels.itemsize <= 4,
        resolution=(1e4 / mpp, 1e4 / mpp) if mpp else None,
        resolutionunit="centimeter" if mpp else None,
        metadata=None,
        software=NORMALIZED_SOFTWARE if normalized else SOFTWARE,
        extratags=tags,
        maxworkers=1,
    )
    return stream.getvalue()


def make_orientation_tags(orientation: int) -> list[Any]:
    """Return tifffile's `extratags` for `orientation`; empty for the default of 1."""
    return [] if orientation == 1 else [(ORIENTATION_TAG, "H", 1, orientation, False)]


def get_first_page(path: Path, tiff: tifffile.TiffFile) -> TiffPage:
    if not tiff.pages:
        raise InputError(f"{path} is truncated: it ends before its first page")
    return tiff.pages.first


def find_ome_pixels(tiff: tifffile.TiffFile, page: TiffPage) -> ElementTree.Element | None:
    """Return the OME-XML `Pixels` element whose size matches `page`, or None."""
    if not tiff.is_ome:
        return None
    size_filter = f"[@SizeX='{page.imagewidth}'][@SizeY='{page.imagelength}']"
    try:
        return ElementTree.fromstring(tiff.pages.first.description).find(f".//{{*}}Pixels{size_filter}")
    except ElementTree.ParseError:
        return None


def read_metadata_bit_depth(tiff: tifffile.TiffFile, page: TiffPage) -> int | None:
    """Return the significant bits of the decoded uint16 samples of `page`, for `resolve_bit_depth`."""
    if (packed_depth := int(np.max(page.bitspersample))) < 16:
        return 16 if page.samplesperpixel > 1 else packed_depth  # only separate pages are decoded unscaled
    max_value = int(np.max(page.tags.valueof("MaxSampleValue", 0)))
    if max_value == 65535 and page.software in (SOFTWARE, NORMALIZED_SOFTWARE):
        return 16
    depths = [max_value.bit_length()] if max_value & (max_value + 1) == 0 else []
    ome_pixels = find_ome_pixels(tiff, page)
    if ome_pixels is not None and ome_pixels.get("SignificantBits", "").isdecimal():
        depths.insert(0, int(ome_pixels.attrib["SignificantBits"]))
    return next((depth for depth in depths if 8 <= depth < 16), None)


def resolve_page_depth(
    path: Path, tiff: tifffile.TiffFile, page: TiffPage, max_sample: int, bit_depth: int | None
) -> int:
    """Apply `resolve_bit_depth` to a `page` of uint16 samples."""
    if np.max(page.bitspersample) < 16:  # BitsPerSample is exact, so `bit_depth` is ignored
        bit_depth = None
    lossy = page.compression in tifffile.TIFF.IMAGE_COMPRESSIONS
    return resolve_bit_depth(path, max_sample, read_metadata_bit_depth(tiff, page), bit_depth, lossy=lossy)


def check_page(path: Path, page: TiffPage) -> None:
    """Raise `InputError` if `convert_to_rgb` cannot convert `page`."""
    if page.photometric in _GRAYSCALE_MODELS and page.samplesperpixel != 3:
        raise make_grayscale_error(path)
    models = (
        *_GRAYSCALE_MODELS,
        PHOTOMETRIC.RGB,
        PHOTOMETRIC.YCBCR,
        PHOTOMETRIC.PALETTE,
        PHOTOMETRIC.SEPARATED,
    )
    if page.photometric not in models:
        name = getattr(page.photometric, "name", "unknown")
        raise InputError(f"{path} has an unsupported color model ({name}); save it as RGB")
    check_page_data(path, page)


def check_page_data(path: Path, page: TiffPage) -> None:
    """Raise `InputError` if `page` is a volume, has an unsupported dtype, or is truncated."""
    if page.imagedepth > 1:
        raise InputError(f"{path} is a stack of {page.imagedepth} planes; save one RGB image per file")
    if page.dtype not in (np.uint8, np.uint16, np.float16, np.float32, np.float64):
        raise InputError(f"{path} has {page.dtype} samples; expected 8-bit, 16-bit or float")
    ends = np.add(page.dataoffsets, page.databytecounts)
    if not ends.size or ends.max() > page.parent.filehandle.size:
        raise InputError(f"{path} is truncated: its pixels run past the end of the file")


def convert_to_rgb(page: TiffPage, samples: NDArray[Any]) -> NDArray[Any]:
    """Convert (H, W, S) `samples` of `page` to full-range RGB or non-premultiplied RGBA. YCbCr is not handled."""
    if page.photometric == PHOTOMETRIC.PALETTE:
        palette = np.asarray(page.colormap).T
        # Some writers store 8-bit values in the 16-bit palette.
        return (palette >> 8 if palette.max() > 255 else palette).astype(np.uint8)[samples[..., 0]]
    if samples.dtype.kind == "f":
        samples = samples.astype(np.float32, copy=False)
    full_scale = get_full_scale(samples.dtype)
    if full_scale > 1 and (stored_max := 2 ** int(np.max(page.bitspersample)) - 1) < full_scale:
        samples = _round_to_dtype(samples * np.float32(full_scale / stored_max), samples.dtype)

    if page.photometric == PHOTOMETRIC.SEPARATED:
        transmittance = full_scale - samples[..., :4].astype(np.float32)
        return _round_to_dtype(transmittance[..., :3] * transmittance[..., 3:] / full_scale, samples.dtype)
    if page.photometric == PHOTOMETRIC.MINISWHITE:
        return full_scale - samples
    if samples.shape[2] > 3 and page.extrasamples[:1] == (EXTRASAMPLE.ASSOCALPHA,):
        alpha = samples[..., 3:4].astype(np.float32)
        rgb = np.divide(samples[..., :3] * np.float32(full_scale), np.where(alpha > 0, alpha, np.inf))
        return _round_to_dtype(np.concatenate([rgb, alpha], axis=2), samples.dtype)
    return samples[..., :4]


def _round_to_dtype(values: NDArray[Any], dtype: np.dtype[Any]) -> NDArray[Any]:
    return (values if dtype.kind == "f" else np.rint(values).clip(0, get_full_scale(dtype))).astype(dtype)
