"""Overwrite protection: an existing output is replaced only on request, and an input never."""

import os
from collections.abc import Iterable
from pathlib import Path

from isostain._shared.type_aliases import PathLike
from isostain.errors import OutputError
from isostain.io.codecs.images import IMAGE_SUFFIXES
from isostain.io.files.discovery import SLIDE_SUFFIXES

OVERWRITE_HINT = "pass --overwrite (in Python, overwrite=True)"
_DATA_SUFFIXES = (
    *(".avif", ".gif", ".heic", ".isyntax", ".j2k", ".jp2", ".jxl", ".pdf", ".ppm", ".svg", ".vsi", ".zarr"),
    *(".csv", ".geojson", ".htm", ".html", ".json", ".jsonl", ".tsv", ".txt", ".xls", ".xlsx", ".xml"),
    *(".db", ".h5", ".hdf5", ".mat", ".npy", ".npz", ".parquet", ".pkl", ".pt", ".qpdata", ".roi", ".shp"),
    *(".7z", ".bz2", ".gz", ".tar", ".tgz", ".xz", ".zip", ".zst"),
    *(".arrow", ".feather", ".gpkg", ".h5ad", ".h5mu", ".loom", ".rdata", ".rds", ".sqlite"),
)
_FILE_SUFFIXES = (*IMAGE_SUFFIXES, *SLIDE_SUFFIXES, *_DATA_SUFFIXES)


def check_outputs(outputs: Iterable[PathLike], *, overwrite: bool, inputs: Iterable[PathLike] = ()) -> None:
    """Raise `OutputError` unless all of `outputs` may be written. Call it before the work begins."""
    existing = [Path(path) for path in outputs if _path_exists(path)]
    protect_inputs(existing, inputs)
    for path in existing:
        if os.path.isdir(path):  # noqa: PTH112
            raise OutputError(f"{path} is a directory; pass a file path as the output")
        if not overwrite:
            raise OutputError(f"{path} exists; to replace it, {OVERWRITE_HINT}")


def check_directory(path: Path, reason: str = "the results need a directory") -> None:
    """Raise `OutputError` if `path` is a file or has a file suffix. `reason` says why a directory is required."""
    if os.path.isdir(path):  # noqa: PTH112
        return
    if _path_exists(path):
        raise OutputError(f"{path} is a file, but {reason}")
    if path.name.lower().endswith(_FILE_SUFFIXES):
        raise OutputError(
            f"{path} is named like a file, but {reason}; to use it as a directory, create it first"
        )


def is_named_like_data(path: Path) -> bool:
    """Return whether `path` has the suffix of a known format other than the supported images and slides."""
    return path.name.lower().endswith(_DATA_SUFFIXES)


def _path_exists(path: PathLike) -> bool:
    try:
        os.lstat(path)
    except FileNotFoundError:
        return False
    except OSError as error:
        raise OutputError(f"cannot write {path}: {error.strerror}") from error
    return True


def protect_inputs(targets: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Raise `OutputError` if one of `targets`, the files to be replaced or deleted, is one of `inputs`."""
    by_identity = {identity: path for path in targets if (identity := get_file_identity(path))}
    for source in inputs if by_identity else ():
        if (identity := get_file_identity(source)) in by_identity:
            raise OutputError(
                f"{by_identity[identity]} is the input {source}; a file that is an input is never overwritten"
            )


def get_file_identity(path: PathLike) -> tuple[int, int] | None:
    """Return (device, inode), which identifies a file across links and letter case; None if it is missing."""
    try:
        stat = os.stat(path)  # noqa: PTH116
    except OSError:
        return None
    return stat.st_dev, stat.st_ino
