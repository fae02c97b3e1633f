"""The exceptions and warnings of isostain, and helpers that format them."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

_ABSOLUTE_PATH_START = re.compile(r"""(?<![^\s'"(=])(?:/|[A-Za-z]:\\|\\\\)""")  # POSIX, drive or UNC root
# A deleted or unmounted directory: text up to a slash, without the end of a file name or of a clause, or a unit.
_MISSING_DIRECTORY = re.compile(r"""/?(?:(?!\.[a-zA-Z]\w+,? |µm)[^/\\:;'"\n])+(?<! )[/\\]""")


class IsostainError(Exception):
    """The base class of all isostain exceptions."""


class InputError(IsostainError, ValueError):
    """An input array, file or option is invalid or unreadable."""


class OutputError(IsostainError, OSError):
    """An output cannot be written, or would overwrite a protected file."""


class OutOfMemoryError(IsostainError, MemoryError):
    """A file does not fit in the available memory."""


class UnmeasurableError(IsostainError):
    """The stain of an image cannot be measured; the message gives the reason."""


class NoTissueError(UnmeasurableError):
    """The image is blank or contains only background, so there is nothing to normalize."""

    REASON = "it has too little tissue: it is blank"

    def __init__(self, reason: str = REASON) -> None:
        super().__init__(reason)


class OtherStainError(UnmeasurableError):
    """The image is valid, but its stain is not one that the method or the reference supports."""


class MissingExtraError(IsostainError, ImportError):
    """An optional dependency is not installed."""


class FallbackWarning(UserWarning):
    """Tissue could not be measured, and was returned unchanged."""


def format_error(error: BaseException) -> str:
    """Format any exception as a one-line message for the user."""
    if isinstance(error, IsostainError):
        return str(error)
    if isinstance(error, MemoryError):
        return "there is not enough memory; reduce --workers"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return f"{type(error).__name__}: {error}"


def strip_directories(message: str) -> str:
    """Remove the directories from each absolute path in `message`, since they can identify patients."""
    for match in reversed(list(_ABSOLUTE_PATH_START.finditer(message))):
        start = match.start()
        # Directory names may contain spaces, so find the longest prefix that is an existing directory.
        ends = (index + 1 for index in range(len(message) - 1, start, -1) if message[index] in ("/", os.sep))
        end = next((end for end in ends if os.path.isdir(message[start:end])), start)  # noqa: PTH112
        while missing := _MISSING_DIRECTORY.match(message, max(end, match.end())):
            end = missing.end()
        message = message[:start] + message[end:]
    return message


@contextmanager
def requires_extra(extra: str) -> Iterator[None]:
    """Convert a `ModuleNotFoundError` in the block to a `MissingExtraError` that says how to install `extra`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f'this needs {error.name}; in the isostain source directory, run: pip install ".[{extra}]"'
        ) from error
