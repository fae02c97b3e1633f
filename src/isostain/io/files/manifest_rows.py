"""The rows of a manifest. Cohort runs write them, and input discovery reads them to skip earlier results."""

import hashlib
import json
import os
from functools import lru_cache
from pathlib import Path
from typing import Literal, NamedTuple

import msgspec

from isostain.errors import strip_directories

MANIFEST_SUFFIX = "-manifest.jsonl"
FINISHED_STATUSES = ("done", "blank", "fallback")
OUTDATED_SUFFIX = ".outdated"
"""Appended to the name of a result that no longer matches its input, until a new result replaces it."""

SignedPath = tuple[str, int, int]
"""A path or suffix, followed by the two fields of its `FileSignature`. A directory's path ends in a slash."""


class FileSignature(NamedTuple):
    """A file's size and modification time, which detect a change without reading the file."""

    size: int = -1  #: in bytes; for an output directory, its number of files
    mtime_ns: int = -1  #: the modification time, in nanoseconds


MISSING_SIGNATURE = FileSignature()


def get_file_signature(path: str) -> FileSignature:
    try:
        stat = os.stat(path)  # noqa: PTH116 (several times faster than Path.stat)
    except OSError:
        return MISSING_SIGNATURE
    return FileSignature(stat.st_size, stat.st_mtime_ns)


class Row(msgspec.Struct, gc=False, omit_defaults=True):
    """The manifest record of one input: its identity, status and outputs.

    The field names are the keys of the manifest's JSON lines.

    Attributes
    ----------
    name : str
        The input's relative path, as from `find_inputs`, with forward slashes. It is the row's key.
    input : str
        The input's absolute path in a `Run`. A stored manifest repeats `name` here, because directory names
        can identify patients.
    stamp : FileSignature
        The input's size and modification time. If either changes, the input is processed again.
    base : str
        The path prefix of the outputs, relative to the output directory.
    files : tuple of (str, int, int)
        The suffix, size and modification time of each output, whose path is `base` + suffix. A size of -1
        means that the path is reserved but not written. A directory's suffix ends in a slash.
    status : str
        "pending"; "running" (its outputs are being moved to their paths); "done"; "blank" (background only);
        "fallback" (the stains could not be measured); or "failed".
    reason : str
        The message that explains `status`, such as the error of a failed input.
    slide : bool
        Whether the input is streamed, like a slide, rather than loaded as an image.
    group : str or None
        The key of the group of images that share one measurement, if any.
    group_stamp : str
        A digest of the `name` and `stamp` of every member of the group, followed by the signature of the
        input's sidecar files. If it changes, the input is processed again.
    details : dict or None
        Job-specific values, such as the nucleus count. They become columns of the CSV manifest.
    earlier : tuple of (str, int, int)
        The relative path, size and modification time of each output of a previous run that this one replaces.
    origin : str
        A digest of the absolute path of the input's directory. It distinguishes inputs with the same `name`.
    ancestor : str
        A digest of the deepest directory that contains both the input and the output directory. Input
        discovery uses it to detect results that are stored with their inputs.
    fingerprint : str
        A digest of the input's content, which identifies it after a move.
    patterns : tuple of str
        The names of the files in the output directories of `files`, with each number replaced by "#".
    earlier_patterns : tuple of str
        The same, for the directories of `earlier`.
    keep_unnormalized : bool or None
        The job's `keep_unnormalized` option; None in a finished row whose result does not depend on it.
    """

    name: str
    input: str
    stamp: FileSignature
    base: str
    files: tuple[SignedPath, ...]
    status: Literal["pending", "running", "done", "blank", "fallback", "failed"]
    reason: str = ""
    slide: bool = False
    group: str | None = None
    group_stamp: str = ""
    details: dict[str, int | float | str] | None = None
    earlier: tuple[SignedPath, ...] = ()
    origin: str = ""
    ancestor: str = ""
    fingerprint: str = ""
    patterns: tuple[str, ...] = ()
    earlier_patterns: tuple[str, ...] = ()
    keep_unnormalized: bool | None = None

    @property
    def has_result(self) -> bool:
        """Whether the row is finished, and is not a fallback without outputs."""
        return self.status in FINISHED_STATUSES and (self.status != "fallback" or bool(self.outputs))

    @property
    def owned_patterns(self) -> tuple[str, ...]:
        """The file name patterns of both the current and the previous outputs."""
        return self.patterns + self.earlier_patterns

    @property
    def has_unnormalized_tissue(self) -> bool:
        """Whether the input, or a patch of a store, has tissue that could not be measured."""
        return self.status == "fallback" or bool(self.details and self.details.get("unchanged_patches"))

    @property
    def outputs(self) -> list[str]:
        """The output paths, relative to the output directory; empty unless the row is finished."""
        return [
            self.base + suffix
            for suffix, size, _ in self.files
            if size >= 0 and self.status in FINISHED_STATUSES
        ]

    def list_paths(self) -> list[str]:
        """Return all paths that the row has reserved, has written, or will replace."""
        return [self.base + file[0] for file in self.files] + [file[0] for file in self.earlier]


@lru_cache(4096)
def hash_directory(path: str) -> str:
    """Return the digest that represents the absolute `path` in a manifest."""
    return hashlib.sha256(os.fsencode(os.path.normpath(path))).hexdigest()[:16]


@lru_cache(4096)
def hash_location(input_directory: str, output_directory: str) -> tuple[str, str]:
    """Return `Row.origin` and `Row.ancestor` for two absolute paths."""
    try:
        ancestor = hash_directory(os.path.commonpath([input_directory, output_directory]))
    except ValueError:  # on different drives
        ancestor = ""
    return hash_directory(input_directory), ancestor


def redact_row(row: Row) -> Row:
    """Return `row` as a manifest stores it: without the parent directories of its input and outputs."""
    return msgspec.structs.replace(row, input=row.name, reason=strip_directories(row.reason))


def decode_row(line: bytes, output_directory: Path) -> Row:
    """Decode a `line` of the manifest in `output_directory`, migrated to the current version."""
    row = decode_line(line, Row)
    if not row.origin:  # versions 1 and 2, in which only patches were written as directories
        row.origin, row.ancestor = hash_location(os.path.dirname(row.input), str(output_directory.absolute()))  # noqa: PTH120
        if any(path.endswith("/") for path in row.list_paths()):
            stem = row.base.rpartition("/")[2]
            row.patterns = f"{stem}_x#_y#.png", f"{stem}_x#_y#.jpg"
    return row


def encode_line(line: msgspec.Struct) -> bytes:
    try:
        return msgspec.json.encode(line) + b"\n"
    except UnicodeEncodeError:  # a file name that is not UTF-8, which only the slower `json` can escape
        return json.dumps(msgspec.to_builtins(line)).encode() + b"\n"


def decode_line[Line](line: bytes, line_type: type[Line]) -> Line:
    try:
        return msgspec.json.decode(line, type=line_type)
    except msgspec.DecodeError:  # possibly an escaped file name that is not UTF-8
        return msgspec.convert(json.loads(line), line_type)
