"""A normalized slide as a lazy Dask array."""

from pathlib import Path
from typing import Any

import numpy as np

from isostain._shared.type_aliases import PathLike
from isostain.color.pixels import Bytes, Pixels, as_pixels
from isostain.errors import InputError, requires_extra
from isostain.io import open_slide
from isostain.io.codecs.bit_depth import default_bit_depth, get_default_bit_depth
from isostain.io.slides.opening import resolve_slide
from isostain.maps.stain_map import PixelMap
from isostain.normalization.normalizer import Normalizer
from isostain.slides.mapping import read_mapped_region, resolve_map

with requires_extra("dask"):
    import dask.array as da
    from dask.delayed import delayed


def lazy_slide(
    path: PathLike,
    normalizer: Normalizer | PixelMap | None = None,
    *,
    mpp: float | None = None,
    force_mpp: bool = False,
    block: int = 4096,
) -> da.Array:
    """Measure a slide now, and normalize its blocks when they are computed.

    Parameters
    ----------
    path, normalizer, mpp, force_mpp
        As for `NormalizedSlide`.
    block : int
        The width and height of a chunk, in pixels.

    Returns
    -------
    dask.array.Array
        The full resolution, as (height, width, 3) of uint8.

    Raises
    ------
    InputError
        If the slide is damaged or not supported.

    Examples
    --------
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> write_image("case.tif", phantom().image, mpp=0.5)
    >>> lazy_slide("case.tif")[:64, :64].compute().shape
    (64, 64, 3)
    """
    path = Path(path).absolute()
    with resolve_slide(path, mpp, force_mpp) as slide:
        mapping = resolve_map(slide, normalizer, None)
        mapping.status.warn_if_fallback(str(path))
        shape = slide.levels[0].height, slide.levels[0].width, 3
    chunks = da.core.normalize_chunks((block, block, 3), shape)
    meta = np.empty((0, 0, 3), np.uint8)
    return da.map_blocks(
        _read_block, path, delayed(mapping), get_default_bit_depth(), chunks=chunks, dtype=np.uint8, meta=meta
    )


def map_lazily(array: da.Array, mapping: PixelMap) -> da.Array:
    """Apply a map to a Dask array, block by block, with no seams.

    Parameters
    ----------
    array : dask.array.Array
        (height, width, 3 or 4): uint8, uint16, or float from 0 to 1.
    mapping : StainMap
        The result of `Normalizer.mapping`.

    Returns
    -------
    dask.array.Array
        Of the same shape and dtype.

    Raises
    ------
    InputError
        If `array` has a different shape, or `mapping` is not a map.

    Examples
    --------
    >>> from isostain.phantom import phantom
    >>> image = phantom().image
    >>> map_lazily(da.from_array(image, (128, 128, 3)), Normalizer().mapping(image)).compute().shape
    (512, 512, 3)
    """
    if not isinstance(mapping, PixelMap):
        raise InputError(
            f"mapping must be a StainMap, got {type(mapping).__name__}; "
            "blocks must share one measurement, so pass the result of `normalizer.mapping(slide)`"
        )
    if array.ndim != 3 or array.shape[2] not in (3, 4):
        raise InputError(f"expected RGB or RGBA of shape (height, width, 3 or 4), got shape {array.shape}")
    mapping.status.warn_if_fallback()
    array, meta = array.rechunk({2: -1}), np.empty((0, 0, 0), array.dtype)
    if not mapping.margin:
        return da.map_blocks(_map_block, array, delayed(mapping), dtype=array.dtype, meta=meta)
    depth = mapping.margin + -mapping.margin % mapping.alignment
    chunks = {}
    for axis in (0, 1):  # aligned, with the remainder in the last block, so that Dask moves no boundary
        chunk_size = max(depth, array.chunksize[axis] // mapping.alignment * mapping.alignment)
        full_chunk_count = max(array.shape[axis] // chunk_size - 1, 0)
        chunks[axis] = (*[chunk_size] * full_chunk_count, array.shape[axis] - full_chunk_count * chunk_size)
    depths = {axis: depth if len(sizes) > 1 else 0 for axis, sizes in chunks.items()}
    return da.map_overlap(
        _map_block, array.rechunk(chunks), depth=depths, boundary="none", meta=meta, mapping=delayed(mapping)
    )


def _read_block(path: Path, mapping: PixelMap, bit_depth: int | None, block_info: Any = None) -> Bytes:
    (top, bottom), (left, right), _ = block_info[None]["array-location"]
    with default_bit_depth(bit_depth), open_slide(path) as slide:
        return read_mapped_region(slide, mapping, 0, left, top, right - left, bottom - top)


def _map_block(pixels: Pixels, mapping: PixelMap) -> Pixels:
    return mapping.apply(as_pixels(pixels), 1) if pixels.size else pixels
