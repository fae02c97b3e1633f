"""Detect out-of-focus tissue from a bounded sample of full-resolution patches."""

import itertools
import math

import numpy as np
from PIL import Image

from isostain.color.pixels import Bytes, Floats, Mask
from isostain.io.slides.base import composite_on_white
from isostain.network.session import get_session, load_weights
from isostain.tissue.sampling.sources import Indices, Source

NETWORK_MPP = 0.5
PATCH_SIZE = 96  #: pixels at `NETWORK_MPP`
MAX_MPP = 1.1  #: coarser pixels cannot resolve the difference between sharp and blurred nuclei

_MAX_COARSE_COUNT = 700  # patches of the first pass
_MAX_REFINED_COUNT = 400  # patches of the second pass
_MAX_CELL_COUNT = 5400  # on tissue; about 3 × 3 per patch of the first pass
_BATCH_SIZE = 32
_TILE_SIZE = 256  # in most slides, a patch within this grid needs only one tile decoded
_NEIGHBOR_COUNT = 9
_MAX_LOG_ODDS = 3.0  # of one patch
_MIN_POOLED_LOG_ODDS = 4.0  # above `_MAX_LOG_ODDS`, so that one patch cannot make a region


def find_blur(source: Source, tissue: Mask) -> Mask | None:
    """Find the tissue that is out of focus.

    Parameters
    ----------
    source : Source
    tissue : array of bool
        A mask of any resolution that spans `source`.

    Returns
    -------
    array of bool, or None
        The blurred subset of `tissue`. None if focus cannot be measured: `source.mpp` is unknown or
        above `MAX_MPP`, or `source` is narrower than a patch of 48 µm.
    """
    if source.mpp is None or source.mpp > MAX_MPP:
        return None
    patch_size = round(PATCH_SIZE * NETWORK_MPP / source.mpp)
    if min(source.shape) < patch_size:
        return None
    tissue_area = np.count_nonzero(tissue) / tissue.size * math.prod(source.shape)
    cell_size = max(patch_size, math.sqrt(tissue_area / _MAX_CELL_COUNT))
    row_edges, column_edges = (
        np.linspace(0, length, min(length, round(source_length / cell_size) or 1) + 1).round().astype(np.intp)
        for length, source_length in zip(tissue.shape, source.shape, strict=True)
    )
    center_rows, center_columns = ((edges[:-1] + edges[1:]) / 2 for edges in (row_edges, column_edges))

    def predict_cells(cells: Indices) -> Floats:
        centers = np.stack([center_rows[cells[:, 0]], center_columns[cells[:, 1]]], axis=1)
        centers = (centers * source.shape / tissue.shape).astype(np.intp)
        origins = centers - patch_size // 2
        if cell_size > 2 * patch_size and patch_size <= _TILE_SIZE:
            tile_origins = centers - centers % _TILE_SIZE
            origins = origins.clip(tile_origins, tile_origins + _TILE_SIZE - patch_size)
        return _predict_patches(source, origins.clip(0, np.subtract(source.shape, patch_size)), patch_size)

    cells = np.argwhere(tissue[np.ix_(center_rows.astype(np.intp), center_columns.astype(np.intp))])
    indices, stride = _select_coarse_cells(cells)
    sampled_cells, remaining_cells = cells[indices], np.delete(cells, indices, axis=0)
    log_odds = predict_cells(sampled_cells)
    if not (log_odds > 0).any():
        return np.zeros_like(tissue)

    # Refine around the positive patches, starting with the most uncertain cells.
    neighbor_log_odds, pooled = _pool_log_odds(remaining_cells, sampled_cells, log_odds, stride)
    candidates = np.flatnonzero((neighbor_log_odds[:, :3] > 0).any(axis=1))
    order = np.argsort(np.abs(pooled[candidates] - _MIN_POOLED_LOG_ODDS), kind="stable")
    refined_cells = remaining_cells[np.sort(candidates[order[:_MAX_REFINED_COUNT]])]
    sampled_cells = np.concatenate([sampled_cells, refined_cells])
    log_odds = np.concatenate([log_odds, predict_cells(refined_cells)])

    grid = np.logical_or.reduceat(np.logical_or.reduceat(tissue, column_edges[:-1], axis=1), row_edges[:-1])
    neighbor_log_odds, pooled = _pool_log_odds(np.argwhere(grid), sampled_cells, log_odds, stride)
    # A cell whose nearest patch is clearly sharp is kept, whatever its other neighbors.
    grid[grid.nonzero()] = (pooled > _MIN_POOLED_LOG_ODDS) & (neighbor_log_odds[:, 0] > -_MAX_LOG_ODDS)
    return tissue & grid.repeat(np.diff(column_edges), axis=1).repeat(np.diff(row_edges), axis=0)


def resample_luma(image: Image.Image, size: int) -> Bytes:
    """Convert a square `image` to the network's input: luma of shape (`size`, `size`)."""
    return np.asarray(image.convert("L").resize((size, size), Image.Resampling.BICUBIC))


def _select_coarse_cells(cells: Indices) -> tuple[Indices, int]:
    """Return the index of the most central of `cells` (n, 2) in each block of stride², and the stride."""
    for stride in itertools.count(1):
        blocks, offsets = np.divmod(cells, stride)
        order = np.argsort(np.abs(offsets - stride // 2).sum(axis=1), kind="stable")
        _, indices = np.unique(blocks[order] @ (2**32, 1), return_index=True)
        if len(indices) <= _MAX_COARSE_COUNT:
            break
    return order[indices], stride


def _predict_patches(source: Source, origins: Indices, size: int) -> Floats:
    """Return the clipped log-odds of blur in patches of `size` pixels at `origins` (n, 2)."""
    step = max(1, size // (PATCH_SIZE - 8))  # decimation is cheaper than filtering, and cannot add blur
    log_odds = np.empty(len(origins), np.float32)
    for start in range(0, len(origins), _BATCH_SIZE):
        rows, columns = origins[start : start + _BATCH_SIZE].T[..., None] + np.arange(0, size, step)
        luma = [
            resample_luma(Image.fromarray(composite_on_white(patch)), PATCH_SIZE)
            for patch in source.read_patches(rows, columns)
        ]
        log_odds[start : start + _BATCH_SIZE] = get_session(load_weights("focus"))(np.array(luma, np.float32))
    return log_odds.clip(-_MAX_LOG_ODDS, _MAX_LOG_ODDS)


def _pool_log_odds(
    cells: Indices, sampled_cells: Indices, log_odds: Floats, stride: int
) -> tuple[Floats, Floats]:
    """Return the `log_odds` of the `sampled_cells` near each of `cells`, nearest first, and their weighted sum.

    A featureless patch has log-odds near 0, so it does not dilute the sum.
    """
    from scipy.spatial import KDTree  # slow to import

    max_distance = 2.5 * stride
    distances, indices = KDTree(sampled_cells).query(
        cells, _NEIGHBOR_COUNT, distance_upper_bound=max_distance
    )
    neighbor_log_odds = np.append(log_odds, 0)[indices]  # a missing neighbor has the index len(log_odds)
    distances = np.minimum(distances, max_distance)
    return neighbor_log_odds, (neighbor_log_odds * (1 - 0.6 * distances / distances[:, -1:])).sum(axis=1)
