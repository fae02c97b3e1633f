"""Choose the positions of a sample's patches, deterministically."""

from functools import lru_cache

import numpy as np

from isostain.color.pixels import Mask
from isostain.tissue.sampling.sources import Indices

_GOLDEN_RATIO_CONJUGATE = 0.6180339887
_MIN_RELATIVE_TISSUE = 0.2  # of the densest block; sparser blocks are used only if there are too few others


def count_blocks(shape: tuple[int, int], span: int) -> tuple[int, int]:
    """Count the rows and columns of blocks of `span` pixels that cover an image of `shape`."""
    return -(-shape[0] // span), -(-shape[1] // span)


def compute_patch_indices(
    shape: tuple[int, int], size: int, step: int, blocks: Indices
) -> tuple[Indices, Indices, Mask]:
    """Return the rows and columns (n, size) of the patches in `blocks`, and an in-bounds mask (n, size, size).

    Patches overlap a little, so that the last one ends at the image's edge.
    """
    span, offsets = size * step, np.arange(size) * step
    counts = count_blocks(shape, span)
    rows, columns = (
        (position * max(length - span, 0) // max(count - 1, 1))[:, None] + offsets
        for position, length, count in zip(np.divmod(blocks, counts[1]), shape, counts, strict=True)
    )
    in_bounds = (rows < shape[0])[:, :, None] & (columns < shape[1])[:, None, :]
    return np.minimum(rows, shape[0] - 1), np.minimum(columns, shape[1] - 1), in_bounds


def choose_blocks(point_blocks: Indices, count: int) -> Indices:
    """Choose up to `count` scattered blocks, given the block index of each tissue point in `point_blocks`."""
    blocks, point_counts = np.unique(point_blocks, return_counts=True)
    is_dense = point_counts >= _MIN_RELATIVE_TISSUE * point_counts.max()
    if is_dense.sum() >= count:
        blocks = blocks[is_dense]
    return blocks[sample_stratified(len(blocks), count)]


@lru_cache(maxsize=64)
def sample_stratified(total: int, count: int) -> Indices:
    """Choose one index from each of `count` equal strata of `range(total)`, at offsets that avoid aliasing."""
    if total <= count:
        return np.arange(total)
    edges = np.arange(count + 1) * total // count
    return edges[:-1] + (np.arange(count) * _GOLDEN_RATIO_CONJUGATE % 1 * np.diff(edges)).astype(np.intp)
