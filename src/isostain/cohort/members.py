"""Distinguish a job's files in an output directory (its members) from files that a user has added.

Listing every patch would make the manifest too large, so it stores patterns: names with digits replaced by "#".
"""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress

from isostain.io.files.manifest_rows import (
    MISSING_SIGNATURE,
    OUTDATED_SUFFIX,
    FileSignature,
    get_file_signature,
)

_DIGITS = re.compile(r"\d+")


def collect_patterns(directory: str) -> set[str]:
    """Return the patterns of all files below `directory`."""
    return {_DIGITS.sub("#", name) for name in _iter_files(directory)}


def list_members(directory: str, patterns: Collection[str]) -> list[str]:
    """Return the relative paths of the files below `directory` that match `patterns`, outdated or not."""
    expected = {_DIGITS.sub("#", pattern) for pattern in patterns}
    return [
        name
        for name in _iter_files(directory)
        if _DIGITS.sub("#", name.removesuffix(OUTDATED_SUFFIX)) in expected
    ]


def get_output_signature(path: str, patterns: Collection[str]) -> FileSignature:
    """Return the signature of a file, or (member count, 0) for a directory, whose `path` ends in a slash."""
    if not path.endswith("/"):
        return get_file_signature(path)
    return FileSignature(len(list_members(path, patterns)), 0) if os.path.isdir(path) else MISSING_SIGNATURE  # noqa: PTH112


def remove_members(directory: str, patterns: Collection[str]) -> None:
    """Remove the members of `directory`, and the directory itself if that leaves it empty."""
    for name in list_members(directory, patterns):
        os.unlink(directory + name)  # noqa: PTH108
    remove_empty_directories(directory)


def remove_empty_directories(directory: str) -> None:
    for path, _, _ in os.walk(directory, topdown=False):
        with suppress(OSError):  # it holds a user's file
            os.rmdir(path)  # noqa: PTH106


def _iter_files(directory: str) -> Iterator[str]:
    for path, _, names in os.walk(directory):
        prefix = os.path.relpath(path, directory).replace(os.sep, "/")
        yield from names if prefix == "." else (f"{prefix}/{name}" for name in names)
