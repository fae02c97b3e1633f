"""Determine the pending inputs of a run, and reject it if it would destroy a file. Planning writes nothing."""

import os
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from isostain.cohort.job import Job
from isostain.cohort.manifest import Manifest
from isostain.cohort.naming import assign_bases
from isostain.cohort.outputs import (
    check_replaceable,
    filter_existing,
    find_conflicts,
    format_paths,
    is_finished,
    is_same_input,
    list_recorded_outputs,
)
from isostain.errors import OutputError
from isostain.io.files.discovery import split_suffix
from isostain.io.files.manifest_rows import MISSING_SIGNATURE, Row, SignedPath
from isostain.io.files.protection import OVERWRITE_HINT, check_outputs


class Plan(NamedTuple):
    rows: list[Row]  #: the rows of this run's shard, each finished or pending
    entries: list[Row]  #: rows to record in the manifest, possibly including rows of other shards
    foreign_paths: set[str]  #: conflicting files that `overwrite` allows the run to replace


def plan_file(job: Job, row: Row, output: Path, overwrite: bool, protected_paths: list[str]) -> None:
    """Assign the single-file `output` to `row`, and check that it may be written."""
    row.base, requested_suffix = split_suffix(output.name)
    row.files = _reserve_suffixes(*job.suffixes(row.input, row.slide, requested_suffix))
    check_outputs(
        [output.parent / path for path in row.list_paths()], overwrite=overwrite, inputs=protected_paths
    )


def plan_directory(
    job: Job,
    settings: dict[str, Any],
    rows: list[Row],
    shard_rows: list[Row],
    manifest: Manifest,
    overwrite: bool,
    protected_paths: list[str],
) -> Plan:
    """Assign output names to `rows`, and determine which of `shard_rows` are already finished."""
    directory = os.path.join(manifest.directory, "")  # noqa: PTH118
    is_resuming = manifest.settings == settings
    if not is_resuming:
        check_settings_change(settings, (row.name for row in rows), manifest, overwrite)
    planned_rows, entries = {row.name: row for row in shard_rows}, []
    for row in rows:
        stored_row = manifest.rows.get(row.name)
        if stored_row and is_resuming and row.name not in planned_rows:
            continue
        row.files = _reserve_suffixes(*job.suffixes(row.input, row.slide, None))
        if stored_row and is_resuming and is_same_input(stored_row, row):
            if is_finished(directory, stored_row, row):
                stored_row.input = row.input
                if (stored_row.origin, stored_row.ancestor) != (row.origin, row.ancestor):
                    stored_row = replace(
                        stored_row, origin=row.origin, ancestor=row.ancestor, group=row.group
                    )
                    entries.append(stored_row)
                planned_rows[row.name] = stored_row
                continue
            if {file[0] for file in row.files} <= {file[0] for file in stored_row.files}:
                row.base = stored_row.base
        inherit_result(directory, stored_row, row, overwrite)
        entries.append(row)
    all_rows = (manifest.rows if is_resuming else {}) | {row.name: row for row in entries}
    assign_bases([row for row in entries if not row.base], (row for row in all_rows.values() if row.base))

    owned_paths: list[str] = []
    foreign_paths: list[str] = []
    for row in entries:
        if row.status == "pending" and (row.name in planned_rows or not is_resuming):
            owned, foreign = find_conflicts(directory, row, include_reserved=True)
            owned_paths += owned
            foreign_paths += foreign
    check_replaceable(directory, owned_paths, foreign_paths, protected_paths, overwrite)
    return Plan(list(planned_rows.values()), entries, set(foreign_paths))


def inherit_result(directory: str, stored_row: Row | None, row: Row, overwrite: bool) -> None:
    """Set `row.earlier` to the result that it replaces. That of a different input requires `overwrite`."""
    if stored_row and (overwrite or is_same_input(stored_row, row)):
        row.earlier = list_recorded_outputs(directory, stored_row)
        row.earlier_patterns = tuple(dict.fromkeys(stored_row.owned_patterns))
    else:
        row.earlier = row.earlier_patterns = ()


def list_results(manifest: Manifest) -> dict[str, list[str]]:
    """Return the paths of the existing results by input name, omitting inputs that have none."""
    directory = os.path.join(manifest.directory, "")  # noqa: PTH118
    paths_by_name = (
        (row.name, filter_existing(directory, (file[0] for file in list_recorded_outputs(directory, row))))
        for row in manifest.rows.values()
    )
    return {name: paths for name, paths in paths_by_name if paths}


def check_settings_change(
    settings: dict[str, Any], names: Iterable[str], manifest: Manifest, overwrite: bool
) -> None:
    """Raise unless the directory has no results, or `overwrite` is set and `names` covers all of them."""
    results, directory = list_results(manifest), os.path.join(manifest.directory, "")  # noqa: PTH118
    changes = "; ".join(
        f"{key} was {manifest.settings.get(key)}, is now {settings.get(key)}"
        for key in manifest.settings | settings
        if manifest.settings.get(key) != settings.get(key)
    )
    problem = (
        f"{manifest.directory} holds results of other settings ({changes}): choose another directory, or"
    )
    orphaned_paths = [path for name in sorted(results.keys() - set(names)) for path in results[name]]
    if orphaned_paths:
        raise OutputError(
            f"{problem} remove the results that this run would not reprocess: {format_paths(directory, orphaned_paths)}"
        )
    if results and not overwrite:
        raise OutputError(f"{problem} to reprocess all inputs, {OVERWRITE_HINT}")


@lru_cache
def _reserve_suffixes(*suffixes: str) -> tuple[SignedPath, ...]:
    return tuple((suffix, *MISSING_SIGNATURE) for suffix in suffixes)
