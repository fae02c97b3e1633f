"""The manifest of an output directory: an append-only JSON Lines file, and a CSV table derived from it."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from sys import intern
from typing import Any

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.codecs.decoding import translate_read_errors
from isostain.io.files.atomic import atomic_output, translate_write_errors
from isostain.io.files.documents import Header
from isostain.io.files.locks import make_file_lock
from isostain.io.files.manifest_rows import (
    MANIFEST_SUFFIX,
    Row,
    decode_line,
    decode_row,
    encode_line,
    redact_row,
)
from isostain.io.files.protection import OVERWRITE_HINT
from isostain.io.files.tables import write_table

KIND, VERSION = "manifest", 3  # `decode_row` migrates versions 1 and 2, which stored absolute paths


class _Header(Header):
    job: str
    settings: dict[str, Any]
    edition: str = ""  #: regenerated on each rewrite, so that other runs reload the file from the start


@dataclass
class Manifest:
    """The settings of one job in one output directory, and a row for each input submitted to it."""

    directory: Path
    job: str
    settings: dict[str, Any] = field(default_factory=dict)
    rows: dict[str, Row] = field(default_factory=dict, repr=False)  #: by name

    def __post_init__(self) -> None:
        self._header, self._offset, self._line_count = b"", 0, 0  # the read position in the file
        self._can_append = False

    @property
    def path(self) -> Path:
        return self.directory / f"{self.job}{MANIFEST_SUFFIX}"

    @property
    def table_path(self) -> Path:
        return self.path.with_suffix(".csv")

    @property
    def has_superseded_lines(self) -> bool:
        return self._line_count - 1 > len(self.rows)

    @contextmanager
    def lock_and_reload(self, *, salvage: bool) -> Iterator[bool]:
        """Acquire the lock and read the rows that other runs have recorded. Yields whether the file changed."""
        with (
            translate_write_errors(self.path),
            make_file_lock(self.path.with_name(f".{self.path.name}.lock")),
        ):
            previous_position = self._header, self._offset
            if self.path.exists():
                self._read_new_lines(self.path, salvage)
            else:
                self._can_append = False
            yield previous_position != (self._header, self._offset)

    def record_rows(self, rows: Sequence[Row]) -> None:
        """Add or replace `rows` by name. Call this and `rewrite_file` only inside `lock_and_reload`."""
        self.rows.update((row.name, row) for row in rows)
        if not self._can_append:
            self.rewrite_file()
        elif rows:
            with self.path.open("r+b") as file:
                file.seek(self._offset)
                file.truncate()  # drop an incomplete last line left by a killed run
                file.writelines(map(encode_line, map(redact_row, rows)))
                self._offset, self._line_count = file.tell(), self._line_count + len(rows)

    def rewrite_file(self) -> None:
        """Rewrite the file with the settings and one line per row."""
        edition = os.urandom(8).hex()
        header = encode_line(_Header(f"isostain {KIND}", VERSION, self.job, self.settings, edition))
        with atomic_output(self.path) as partial_path, partial_path.open("ab") as file:
            file.write(header)
            file.writelines(map(encode_line, map(redact_row, self.rows.values())))
            offset = file.tell()
        self._header, self._offset, self._line_count = header, offset, len(self.rows) + 1
        self._can_append = True

    def write_table(self) -> None:
        rows = self.rows.values()
        detail_columns = list(dict.fromkeys(key for row in rows for key in row.details or ()))
        settings = ", ".join(f"{key}={value}" for key, value in self.settings.items() if value is not None)
        lines = (
            [row.input, "; ".join(row.outputs), row.status, row.reason, row.group or ""]
            + [(row.details or {}).get(key, "") for key in detail_columns]
            + [settings]
            for row in map(redact_row, rows)
        )
        columns = ["input", "output", "status", "reason", "group", *detail_columns, "settings"]
        with write_table(self.table_path, columns) as write_rows:
            write_rows(lines)

    def _read_new_lines(self, path: Path, salvage: bool) -> None:
        """Read from the previous position, or from the start if the file has been rewritten."""
        with translate_read_errors(path), path.open("rb") as file:
            first_line = file.readline()
            if not first_line or first_line != self._header:
                self.settings, self.rows, self._can_append = {}, {}, False
                self._header, self._offset, self._line_count = first_line, len(first_line), 1
                try:
                    decode_line(first_line, Header).check_format(path, KIND, VERSION)
                    header = decode_line(first_line, _Header)
                    self.job, self.settings = header.job, header.settings
                    self._can_append = header.version == VERSION
                except (ValueError, RecursionError) as error:
                    self._handle_damage(path, error, salvage)
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n"):  # truncated by a killed run
                    break
                self._line_count += 1
                try:
                    row = _read_row(line, self.directory)
                    self.rows[row.name] = row
                except (ValueError, RecursionError) as error:
                    self._handle_damage(path, error, salvage)
                self._offset += len(line)

    def _handle_damage(self, path: Path, error: Exception, salvage: bool) -> None:
        self._can_append = False
        if isinstance(error, InputError):
            raise error
        if not salvage:
            cause = "it is not JSON" if isinstance(error, json.JSONDecodeError) else error
            raise InputError(
                f"{path} is damaged on line {self._line_count} ({cause}); "
                f"to reprocess the affected inputs, {OVERWRITE_HINT}"
            ) from error


def read_manifest(path: PathLike, job: str = "normalize", *, salvage: bool = False) -> Manifest:
    """Read the manifest of an output directory, even during a run.

    Parameters
    ----------
    path : path
        An output directory, or a manifest's `.jsonl` file.
    job : str
        The job whose manifest to read from a directory: "normalize", "nuclei", "separate", or another job's name.
    salvage : bool
        Skip damaged lines. If the first line is damaged, the settings are empty.

    Raises
    ------
    InputError
        If the manifest is missing, damaged, or from a newer release.

    Examples
    --------
    >>> from isostain.cohort import normalize_files
    >>> from isostain.io import write_image
    >>> from isostain.phantom import phantom
    >>> write_image("case.tif", phantom().image, mpp=0.5)
    >>> _ = normalize_files("case.tif", "normalized")
    >>> read_manifest("normalized").settings["method"]
    'dcgmm'
    """
    path = Path(path)
    if os.path.isdir(path):  # noqa: PTH112
        path = Manifest(path, job).path
    manifest = Manifest(path.parent, job)
    manifest._read_new_lines(path, salvage)
    return manifest


def _read_row(line: bytes, output_directory: Path) -> Row:
    row = decode_row(line, output_directory)
    row.input = row.name if row.input == row.name else row.input  # share one string to save memory
    row.origin, row.ancestor = intern(row.origin), intern(row.ancestor)
    row.group, row.group_stamp = row.group and intern(row.group), intern(row.group_stamp)
    # A rerun may delete the listed paths, so all must be inside the output directory.
    for path in row.list_paths():
        output = path.replace(os.sep, "/")
        if os.path.isabs(output) or not {"", ".", ".."}.isdisjoint(output.removesuffix("/").split("/")):  # noqa: PTH117
            raise ValueError(f"it lists {output}, which is outside the output directory")
    return row
