"""Versioned JSON documents. Each file records its format name and version."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import ClassVar, Self

import msgspec

from isostain._shared.type_aliases import PathLike
from isostain.errors import InputError
from isostain.io.files.atomic import atomic_output
from isostain.io.files.protection import check_outputs

_MAX_FILE_BYTES = 32 * 2**20


def read_bounded(path: PathLike, max_bytes: int, kind: str) -> bytes:
    """Read a file of `kind`, such as "model". Raise `InputError` if it exceeds `max_bytes`."""
    try:
        with Path(path).open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read the {kind} {path}: {error.strerror}") from error
    if len(content) > max_bytes:
        raise InputError(f"{path} is oversized: the limit for a {kind} is {max_bytes // 2**20} MiB")
    return content


def check_save_path(
    path: PathLike, has_format: Callable[[PathLike], bool], *, overwrite: bool, inputs: Iterable[PathLike]
) -> None:
    """Raise `OutputError` if `path` is one of `inputs`, or holds another format and `overwrite` is false."""
    # An empty file, as from `tempfile`, has no content to lose.
    is_replaceable = os.path.isfile(path) and (os.path.getsize(path) == 0 or has_format(path))  # noqa: PTH113, PTH202
    check_outputs([path], overwrite=overwrite or is_replaceable, inputs=inputs)


class Header(msgspec.Struct):
    """The fields that every stored file starts with."""

    format: str
    version: int

    def check_format(self, path: PathLike, kind: str, max_version: int) -> None:
        """Raise `InputError` if the format is not `kind`, or the version exceeds `max_version`."""
        if self.format != f"isostain {kind}":
            raise InputError(f"{path} is not a {kind}: its format is {self.format!r}")
        if self.version > max_version:
            raise InputError(f"{path} has version {self.version}, from a newer isostain: upgrade it")


class Document(msgspec.Struct, frozen=True):
    """The base of stored formats. To change the fields, increment `VERSION` and extend `migrate_from`."""

    KIND: ClassVar[str]
    VERSION: ClassVar[int]

    def write(self, path: PathLike, *, overwrite: bool = False, inputs: Iterable[PathLike] = ()) -> None:
        """Write `path`, if `check_save_path` allows it."""
        check_save_path(path, self.has_format, overwrite=overwrite, inputs=inputs)
        fields = {"format": f"isostain {self.KIND}", "version": self.VERSION} | msgspec.to_builtins(self)
        with atomic_output(path) as partial:
            partial.write_bytes(msgspec.json.format(msgspec.json.encode(fields), indent=1) + b"\n")

    def migrate_from(self, version: int) -> Self:
        """Return this document, which was read from a file of `version`, migrated to `VERSION`."""
        return self

    @classmethod
    def has_format(cls, path: PathLike) -> bool:
        """Return whether `path` is a file of this kind, from this release or an earlier one."""
        try:
            cls._read_text(path)
        except InputError, msgspec.DecodeError, UnicodeError, RecursionError:
            return False
        return True

    @classmethod
    def read(cls, path: PathLike) -> Self:
        try:
            text, version = cls._read_text(path)
            return msgspec.json.decode(text, type=cls).migrate_from(version)
        except InputError:
            raise
        except (msgspec.DecodeError, ValueError, TypeError, LookupError, RecursionError) as error:
            raise InputError(f"{path} is damaged, or is not an isostain {cls.KIND}: {error}") from error

    @classmethod
    def _read_text(cls, path: PathLike) -> tuple[str, int]:
        """Validate the header, and return the JSON text and its format version."""
        text = read_bounded(path, _MAX_FILE_BYTES, cls.KIND).decode("utf-8-sig")
        header = msgspec.json.decode(text, type=Header)
        header.check_format(path, cls.KIND, cls.VERSION)
        return text, header.version
