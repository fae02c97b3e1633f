"""Exclude the results of earlier runs from input discovery."""

import os
import warnings
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from isostain.io.files.manifest_rows import Row, decode_row, hash_directory


def list_results_to_exclude(manifest: Path, root: Path | None) -> set[str]:
    """Return the outputs in `manifest` that are not inputs, as paths relative to its directory.

    `root` is the ancestor directory that the user passed, or None if they passed the manifest's own. In
    that case the results are the intended inputs, unless their own inputs are in that directory too.
    """
    search_root = root or manifest.parent
    directories = [path for path in manifest.parents if path.is_relative_to(search_root)]
    digests = {
        hash_directory(str(path))
        for directory in directories
        for path in (directory.absolute(), directory.resolve())
    }
    results: set[str] = set()
    contains_inputs, row = False, None
    for row in _iter_rows(manifest):
        results.update(row.list_paths())
        contains_inputs = contains_inputs or row.ancestor in digests
    if row is None or contains_inputs:
        return results
    if row.name not in results and os.path.isfile(manifest.parent / row.name):  # noqa: PTH113
        return results  # the results were written beside their inputs, and the directory was then moved
    if root is None:
        return set()
    warnings.warn(
        f"the results in {manifest.parent} are skipped; to use them, pass that directory", stacklevel=2
    )
    return results


def _iter_rows(manifest: Path) -> Iterator[Row]:
    with suppress(OSError), manifest.open("rb") as file:
        for line in file:
            with suppress(ValueError, RecursionError):  # the header, or a corrupt line
                yield decode_row(line, manifest.parent)
