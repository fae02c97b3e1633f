"""Batches of any library: NumPy, PyTorch, h5py, Zarr or Dask. An image is read only when it is sampled."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from isostain.color.pixels import Pixels


def is_batch(value: Any) -> bool:
    return len(getattr(value, "shape", ())) > 3


def iter_batch_images(batch: Any) -> Iterator[Any]:
    return (_LazyImage(batch, index) for index in np.ndindex(tuple(batch.shape[:-3])))


def get_image_channel_axis(sources: Any, channel_axis: int) -> int:
    """Convert the `channel_axis` of a batch to the corresponding axis of each of its images."""
    leading_axis_count = len(sources.shape) - 3 if is_batch(sources) else 0
    return channel_axis - leading_axis_count if channel_axis >= leading_axis_count else channel_axis


def to_numpy(array: Any) -> Pixels:
    """Like `np.asarray`, but also accept a tensor that has a gradient, is on a GPU, or is bfloat16."""
    if hasattr(array, "detach"):
        array = (array.float() if array.is_floating_point() else array).detach().cpu().numpy()
    return np.asarray(array)


@dataclass(slots=True)
class _LazyImage:
    batch: Any
    index: tuple[int, ...]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Pixels:
        return np.asarray(to_numpy(self.batch[self.index]), dtype, copy=copy)
