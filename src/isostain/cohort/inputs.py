"""List the inputs of a run and assign them to groups."""

import hashlib
import os
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

from isostain.cohort.job import Job
from isostain.cohort.manifest import Manifest
from isostain.color.pixels import as_pixels
from isostain.errors import InputError
from isostain.io import IMAGE_SUFFIXES, is_slide, read_image
from isostain.io.files.discovery import Grouping, get_suffix, make_group_function, walk_inputs
from isostain.io.files.manifest_rows import Row, hash_location
from isostain.io.slides.opening import get_input_signature
from isostain.patches.stores import STORE_SUFFIXES, is_store, may_hold_patches


class InputListing(NamedTuple):
    rows: list[Row]  #: one pending row per input, with no outputs assigned
    excluded_paths: list[str]  #: protected non-inputs: files in the output directory, and empty stores
    overlaps_output: bool  #: whether any file was found in the output directory


def list_inputs(paths: Sequence[str], manifest: Manifest, job: Job) -> InputListing:
    """List the inputs under `paths`, excluding results in `manifest` if the output directory is among them."""
    output_directory, real_output_directory = _resolve_directory(str(manifest.directory))
    real_roots = [_resolve_directory(path)[1] for path in paths]
    roots_in_output = tuple(root for root in real_roots if root.startswith(real_output_directory))
    result_paths: set[str] | None = None  # built at the first file in the output directory
    resolve_directory = cache(_resolve_directory)
    rows, excluded_paths = [], []
    explicit_paths = {os.path.abspath(path) for path in paths}  # noqa: PTH100
    for path, name in walk_inputs(paths, STORE_SUFFIXES if job.takes_stores else ()):
        directory, filename = os.path.split(path)
        absolute_directory, real_directory = resolve_directory(directory)
        source, real_path = absolute_directory + filename, real_directory + filename
        if real_path.startswith(real_output_directory):
            if result_paths is None:
                result_paths = {path for row in manifest.rows.values() for path in row.list_paths()}
            if real_path.removeprefix(real_output_directory).replace(os.sep, "/") in result_paths:
                continue
            if not (real_path + os.sep).startswith(roots_in_output):
                excluded_paths.append(source)
                continue
        signature, stored_row = get_input_signature(source), manifest.rows.get(name)
        origin, ancestor = hash_location(absolute_directory, output_directory)
        if stored_row and stored_row.origin == origin and stored_row.stamp == signature:
            # Reuse the stored objects to save memory, and do not reopen the file.
            name, signature, is_standalone = stored_row.name, stored_row.stamp, stored_row.slide
        elif job.takes_stores and is_store(filename):
            is_standalone = True
            if not (os.path.abspath(path) in explicit_paths or may_hold_patches(source)):  # noqa: PTH100
                excluded_paths.append(source)
                continue
        else:
            # An unreadable directory is treated like a slide: processed alone, in no group.
            is_image = get_suffix(filename) in IMAGE_SUFFIXES
            is_standalone = is_slide(source) or (not is_image and os.path.isdir(source))  # noqa: PTH112
        row = Row(name, source, signature, base="", files=(), status="pending", slide=is_standalone)
        row.origin, row.ancestor = origin, ancestor
        row.keep_unnormalized = job.keep_unnormalized
        rows.append(row)
    return InputListing(rows, excluded_paths, result_paths is not None)


def _resolve_directory(directory: str) -> tuple[str, str]:
    """Return the absolute path and the real path of `directory`, each with a trailing separator."""
    real_directory = os.path.join(os.path.realpath(directory), "")  # noqa: PTH118
    has_parent_reference = os.pardir in directory.split(os.sep)  # noqa: PTH206
    absolute_directory = real_directory if has_parent_reference else os.path.abspath(directory)  # noqa: PTH100
    return os.path.join(absolute_directory, ""), real_directory  # noqa: PTH118


def assign_groups(rows: list[Row], grouping: Grouping) -> dict[str, list[str]]:
    """Set `group` and `group_stamp` on each image row, and return the paths by group. Slides are not grouped."""
    if grouping is None:
        return {}
    get_group = make_group_function(grouping)
    rows_by_group: dict[str, list[Row]] = defaultdict(list)
    for row in rows:
        if not row.slide:
            rows_by_group[get_group(row.input, row.name)].append(row)
    groups: dict[str, list[str]] = {}
    for key, group_rows in sorted(rows_by_group.items()):
        group_rows.sort(key=lambda row: row.name)  # the measurement must not depend on argument order
        # The key of a directory is its absolute path, which a manifest must not store.
        group = label = (group_rows[0].name.rpartition("/")[0] or ".") if grouping == "folder" else key
        while group in groups:  # make the name unique
            group = f"{label} ({len(groups)})" if group == label else f"{group}+"
        groups[group] = [row.input for row in group_rows]
        listing = "".join(f"{row.name}\0{row.stamp.size}\0{row.stamp.mtime_ns}\0" for row in group_rows)
        group_digest = hashlib.sha256(os.fsencode(listing)).hexdigest()[:16]
        for row in group_rows:
            row.group, row.group_stamp = group, group_digest
    return groups


def measure_readable_sources[T](measure: Callable[[list[str]], T], sources: Sequence[str]) -> T | None:
    """Call `measure` on the readable `sources`, or return None if there are none. The others fail when processed."""
    try:
        return measure(list(sources))
    except InputError:
        readable_sources = list(filter(_is_readable, sources))
        return measure(readable_sources) if readable_sources else None


def _is_readable(source: str) -> bool:
    try:
        as_pixels(read_image(source))
    except InputError:
        return False
    return True
