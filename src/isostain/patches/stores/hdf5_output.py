"""Helpers for all HDF5 writers: deferred write errors, and the dataset of row statuses."""

import io
from collections.abc import Buffer, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

import h5py
import numpy as np
from numpy.typing import NDArray

from isostain.patches.stores.base import STATUS_NAME, PatchStatus


class DeferredErrorFile(io.FileIO):
    """A file that records its first write error, and buffers all later writes in memory.

    HDF5 cannot close a file after a failed write: h5py raises `SystemError` or `RuntimeError`, or crashes. So HDF5
    never sees the error, and the writer calls `raise_deferred_error` after each block, which bounds the buffer.
    """

    def __init__(self, path: Path) -> None:
        super().__init__(path, "r+")
        self._error: OSError | None = None
        self._buffered_writes: list[tuple[int, bytes]] = []

    def raise_deferred_error(self) -> None:
        if self._error:
            raise self._error

    def write(self, data: Buffer, /) -> int:
        view, offset, written_count = memoryview(data).cast("B"), self.tell(), 0
        try:
            while not self._error and written_count < len(view):
                written_count += super().write(view[written_count:])
        except OSError as error:
            self._error = error.with_traceback(None)  # the traceback would keep a view of HDF5's memory
        if self._error:
            self._buffered_writes.append((offset, bytes(view)))
            self.seek(offset + len(view))
        return len(view)

    def readinto(self, buffer: Buffer, /) -> int:
        view, offset = memoryview(buffer).cast("B"), self.tell()
        read_count = super().readinto(view) or 0
        view[read_count:] = bytes(len(view) - read_count)  # HDF5 expects zeros past the end of the file
        for write_offset, data in self._buffered_writes:
            start, stop = max(offset, write_offset), min(offset + len(view), write_offset + len(data))
            if start < stop:
                view[start - offset : stop - offset] = data[start - write_offset : stop - write_offset]
        self.seek(offset + len(view))
        return len(view)

    def truncate(self, size: int | None = None, /) -> int:
        try:
            super().truncate(size)
        except OSError as error:
            self._error = self._error or error
        return self.tell() if size is None else size


@contextmanager
def open_hdf5_output(path: Path, mode: Literal["w", "r+"]) -> Iterator[tuple[h5py.File, DeferredErrorFile]]:
    """Open the existing file `path` for writing. A failed write raises its `OSError` once HDF5 has closed it."""
    with DeferredErrorFile(path) as stream:
        with h5py.File(stream, mode) as file:
            yield file, stream
        stream.raise_deferred_error()


def write_statuses(file: h5py.File, statuses: NDArray[np.uint8]) -> None:
    """Write the `PatchStatus` (n,) of each row as an HDF5 enum, replacing any earlier one."""
    if STATUS_NAME in list(file):
        del file[STATUS_NAME]
    dtype = h5py.enum_dtype({status.name.lower(): status.value for status in PatchStatus}, np.uint8)
    file.create_dataset(STATUS_NAME, data=statuses, dtype=dtype)
