"""Atomic writes: write to a hidden partial file, then rename it to the output path."""

import os
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

from isostain._shared.type_aliases import PathLike
from isostain.errors import IsostainError, OutputError
from isostain.io.files.locks import try_lock

PARTIAL_PREFIX = ".partial-"
"""The name prefix of partial files, and of staging directories, which belong to a single writer."""


@contextmanager
def atomic_output(path: PathLike) -> Iterator[Path]:
    """Yield an empty hidden file beside `path`, and rename it to `path` if the block succeeds.

    Parent directories are created. On any failure the hidden file is removed, and an `OSError` becomes an
    `OutputError`. The hidden name depends only on `path`, so a rerun reuses the file that a killed run left.
    A concurrent writer of the same `path` gets an `OutputError`.
    """
    path = Path(path)
    partial = get_partial_path(path)
    is_staged = path.parent.name.startswith(PARTIAL_PREFIX)
    with (
        translate_write_errors(path),
        nullcontext() if is_staged else lock_output(partial, path),
        _rename_on_success(partial, path),
    ):
        partial.write_bytes(b"")
        yield partial


def write_bytes_atomically(path: Path, data: bytes | bytearray | memoryview) -> None:
    """Write `data` to `path` atomically. A random partial name avoids the cost of a lock for each small file."""
    partial = path.with_name(f"{PARTIAL_PREFIX}{os.urandom(8).hex()}")
    with translate_write_errors(path), _rename_on_success(partial, path):
        partial.write_bytes(data)


def get_partial_path(path: Path) -> Path:
    # Keep the last 48 characters, for the suffixes; the checksum keeps truncated names distinct.
    return path.with_name(f"{PARTIAL_PREFIX}{zlib.crc32(os.fsencode(path.name)):08x}-{path.name[-48:]}")


@contextmanager
def lock_output(partial: Path, path: Path) -> Iterator[None]:
    """Lock `partial`, the partial file of `path`. Raise `OutputError` if another run holds the lock."""
    with try_lock(Path(f"{partial}.lock")) as is_acquired:
        if not is_acquired:
            raise OutputError(f"cannot write {path}: another run is writing it")
        yield


@contextmanager
def translate_write_errors(path: PathLike) -> Iterator[None]:
    """Convert an `OSError` to an `OutputError` that names `path`."""
    try:
        yield
    except IsostainError:
        raise
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror or error}") from error


@contextmanager
def _rename_on_success(partial: Path, path: Path) -> Iterator[None]:
    if not path.parent.is_dir():
        path.parent.mkdir(parents=True, exist_ok=True)
    try:
        yield
        partial.replace(path)
    except BaseException:
        with suppress(OSError):
            partial.unlink()
        raise
