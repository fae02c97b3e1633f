"""Positional reads, for threads and forked processes."""

import os
from pathlib import Path
from threading import Lock


class SharedFile:
    """A read-only file that threads and forked processes can read concurrently, with no shared position."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb", buffering=0)
        self._lock = Lock()

    def read(self, offset: int, size: int) -> bytes:
        if hasattr(os, "pread"):
            data = os.pread(self._file.fileno(), size, offset)
        else:  # Windows, which does not fork
            with self._lock:
                self._file.seek(offset)
                data = self._file.read(size)
        if len(data) < size:
            raise EOFError(f"expected {size} bytes at offset {offset}, got {len(data)}")
        return data

    def close(self) -> None:
        self._file.close()
