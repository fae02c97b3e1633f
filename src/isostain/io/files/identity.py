"""Identify the image or slide that a measurement came from."""

import hashlib
import os
from pathlib import Path

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.files.discovery import find_inputs

# Stain maps store the digest, so a change to how it is computed needs a new stain map version.
_BLOCK_BYTES = 16 * 2**10
_BLOCK_COUNT = 16


def compute_source_id(path: PathLike) -> str:
    """Return a digest of a file's size and of evenly spaced blocks, which a copy or a rename preserves.

    All files of a DICOM series, and its directory, share one digest. It contains no path or name.
    """
    path = Path(path)
    if path.is_dir() and len(inputs := find_inputs([path])) == 1:
        path = inputs[0][0]
    try:
        if series_uid := _read_series_uid(path):
            return hashlib.sha256(series_uid.encode()).hexdigest()[:32]
        return _hash_blocks(path, _BLOCK_COUNT, _BLOCK_BYTES)[:32]
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error


def compute_fingerprint(path: PathLike) -> str:
    """Return a content digest that is cheap enough for every tile of a cohort, or "" if `path` is unreadable."""
    try:
        return _hash_blocks(path, 3, 4096)[:16]
    except OSError:
        return ""


def _hash_blocks(path: PathLike, block_count: int, block_bytes: int) -> str:
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        size = file.seek(0, os.SEEK_END)
        digest = hashlib.sha256(size.to_bytes(8))
        for index in range(block_count):
            file.seek(max(size - block_bytes, 0) * index // (block_count - 1))
            digest.update(file.read(block_bytes))
    return digest.hexdigest()


def _read_series_uid(path: Path) -> str | None:
    """Return the SeriesInstanceUID, or None unless `path` is a readable DICOM file."""
    if not os.path.isfile(path):  # noqa: PTH113
        return None
    try:
        with path.open("rb") as file:
            if file.read(132)[128:] != b"DICM":
                return None
    except OSError:
        return None
    from isostain.io.slides.dicom_reader import read_series_uid  # pydicom is slow to import

    return read_series_uid(path)
