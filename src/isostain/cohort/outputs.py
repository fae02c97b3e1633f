"""Check the ownership of files in the output directory, and replace them.

Paths are strings, because `Path` is too costly for a million tiles. Each `directory` ends in a separator.
"""

import errno
import os
import shutil
from collections.abc import Collection, Iterable
from contextlib import suppress
from pathlib import Path

from isostain.cohort.members import (
    get_output_signature,
    list_members,
    remove_empty_directories,
    remove_members,
)
from isostain.errors import OutputError
from isostain.io.files.atomic import get_partial_path
from isostain.io.files.identity import compute_fingerprint
from isostain.io.files.manifest_rows import FINISHED_STATUSES, OUTDATED_SUFFIX, Row, SignedPath
from isostain.io.files.protection import OVERWRITE_HINT, get_file_identity, protect_inputs


def is_same_input(stored_row: Row, row: Row) -> bool:
    """Whether both rows have the same input path, or the same file after a move."""
    if stored_row.origin == row.origin:
        return True
    may_have_moved = stored_row.stamp == row.stamp and stored_row.fingerprint != ""
    return may_have_moved and stored_row.fingerprint == compute_fingerprint(row.input)


def is_finished(directory: str, stored_row: Row, row: Row) -> bool:
    """Whether `stored_row` is a complete result for the current input of `row`, with all of its suffixes."""
    is_unchanged = (stored_row.stamp, stored_row.group_stamp) == (row.stamp, row.group_stamp)
    if stored_row.status not in FINISHED_STATUSES or not is_unchanged:
        return False
    if stored_row.keep_unnormalized not in (None, row.keep_unnormalized):
        return False
    # Compare sizes only, because copying a file changes its modification time.
    sizes = {suffix: size for suffix, size, _ in stored_row.files}
    return all(file[0] in sizes for file in row.files) and all(
        size < 0
        or get_output_signature(directory + stored_row.base + suffix, stored_row.patterns).size == size
        for suffix, size in sizes.items()
    )


def list_recorded_outputs(directory: str, row: Row) -> tuple[SignedPath, ...]:
    """Return the paths and signatures of the outputs that `row` has written and not yet removed."""
    files = [(row.base + suffix, size, modified) for suffix, size, modified in row.files]
    if row.status == "running":  # killed while its files were being moved
        files = [(path, *get_output_signature(directory + path, row.owned_patterns)) for path, _, _ in files]
    return (*row.earlier, *(file for file in files if file[1] >= 0))


def filter_existing(directory: str, paths: Iterable[str]) -> list[str]:
    return [path for path in dict.fromkeys(paths) if os.path.lexists(directory + path.removesuffix("/"))]


def find_unmodified(directory: str, row: Row) -> set[str]:
    """Return the paths in `row.earlier` whose signature is unchanged, and directories that have no members left."""
    signatures = (
        (path, signature, get_output_signature(directory + path, row.owned_patterns))
        for path, *signature in row.earlier
    )
    return {path for path, recorded, current in signatures if current in (tuple(recorded), (0, 0))}


def find_conflicts(directory: str, row: Row, include_reserved: bool) -> tuple[list[str], list[str]]:
    """Return the existing paths that `row` would replace: (its unmodified previous outputs, all others).

    With `include_reserved`, paths that are reserved but not written count too.
    """
    target_paths = [row.base + suffix for suffix, size, _ in row.files if include_reserved or size >= 0]
    previous_paths = [path for path, _, _ in row.earlier]
    existing_paths = filter_existing(directory, target_paths + previous_paths)
    if not existing_paths:
        return [], []
    for path in existing_paths:
        if path not in previous_paths and os.path.isdir(directory + path):  # noqa: PTH112
            raise OutputError(
                f"{directory + path} is a directory that is not a result of {row.name}; move or rename it"
            )
    owned_paths = find_unmodified(directory, row)
    return [path for path in existing_paths if path in owned_paths], [
        path for path in existing_paths if path not in owned_paths
    ]


def check_replaceable(
    directory: str,
    owned_paths: list[str],
    foreign_paths: list[str],
    protected_paths: list[str],
    overwrite: bool,
) -> None:
    """Raise if a path is or contains a protected file, or if there are `foreign_paths` without `overwrite`."""
    replaced_paths = [directory + path for path in owned_paths + foreign_paths]
    parents: set[Path] = set()
    if any(path.endswith("/") for path in replaced_paths):
        parents = {parent for path in protected_paths for parent in Path(path).resolve().parents}
    protect_inputs(replaced_paths, [*protected_paths, *parents])
    if foreign_paths and not overwrite:
        raise OutputError(
            f"{format_paths(directory, foreign_paths)} exists, and is not an unchanged result of the same input; "
            f"to replace it, {OVERWRITE_HINT}"
        )


def format_paths(directory: str, paths: list[str]) -> str:
    return directory + paths[0] + (f" (and {len(paths) - 1:,} more)" if len(paths) > 1 else "")


def install_outputs(directory: str, row: Row, staged: dict[str, str]) -> None:
    """Move the `staged` files (keyed by suffix) to their final paths, then remove the previous result."""
    for suffix, source in staged.items():
        target = directory + row.base + suffix
        if suffix.endswith("/"):
            _install_directory(source, target, row)
        else:
            _move_path(source, target)
    written_paths = {row.base + suffix for suffix in staged}
    for path, _, _ in row.earlier:
        _remove_output(directory + _add_outdated_suffix(path), row.earlier_patterns)
        # On a case-insensitive file system, an old path may now refer to a new file.
        if not any(_is_same_file(directory + path, directory + new_path) for new_path in written_paths):
            _remove_output(directory + path, row.earlier_patterns)


def _install_directory(source: str, target: str, row: Row) -> None:
    """Replace the members of the directory `target`, and keep the user's own files in it."""
    remove_members(target, row.earlier_patterns)
    if not os.path.lexists(target[:-1]):
        _move_path(source, target[:-1])
        return
    for name in list_members(source, row.patterns):
        _move_path(f"{source}/{name}", target + name)


def mark_outdated(directory: str, paths: Iterable[str], patterns: Collection[str]) -> None:
    """Append `OUTDATED_SUFFIX` to `paths`, and to each member of a directory, so that none is read as current."""
    for path in filter_existing(directory, paths):
        if path.endswith("/"):
            outdated_directory = directory + _add_outdated_suffix(path)
            for name in list_members(directory + path, patterns):
                _move_path(directory + path + name, outdated_directory + _add_outdated_suffix(name))
            remove_empty_directories(directory + path)
        else:
            _move_path(directory + path, directory + _add_outdated_suffix(path))


def _remove_output(path: str, patterns: Collection[str]) -> None:
    if path.endswith("/"):
        remove_members(path, patterns)
    else:
        remove_path(path)


def remove_path(path: str) -> None:
    with suppress(FileNotFoundError, NotADirectoryError):
        if path.endswith("/") and not os.path.islink(path[:-1]):  # noqa: PTH114
            shutil.rmtree(path)
        else:
            os.unlink(path.removesuffix("/"))  # noqa: PTH108


def _add_outdated_suffix(path: str) -> str:
    return f"{path[:-1]}{OUTDATED_SUFFIX}/" if path.endswith("/") else path + OUTDATED_SUFFIX


def _is_same_file(old_path: str, new_path: str) -> bool:
    return old_path == new_path or (
        old_path.casefold() == new_path.casefold()
        and get_file_identity(old_path) == get_file_identity(new_path)
    )


def _move_path(source: str, target: str) -> None:
    try:
        os.replace(source, target)  # noqa: PTH105
    except FileNotFoundError:
        Path(target).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(source, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # A subdirectory of the output is a symlink to another file system.
        Path(shutil.move(source, get_partial_path(Path(target)))).replace(target)
