"""The hidden directory in which results are written before they are moved to the output directory."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from isostain.io.files.atomic import PARTIAL_PREFIX, lock_output, translate_write_errors
from isostain.io.files.locks import try_lock

_ACTIVE_MARKER = "active"


class RunCancelled(BaseException):
    """The run was cancelled. Like `KeyboardInterrupt`, this bypasses a job's `except Exception` handlers."""


@dataclass(frozen=True)
class StagingDirectory:
    """The only directory that workers write to, so that a worker which outlives its run cannot damage results.

    A marker file exists while the run is active. Threads, processes and other machines can all poll it.
    """

    path: Path

    def cancel_run(self) -> None:
        (self.path / _ACTIVE_MARKER).unlink(missing_ok=True)

    def raise_if_cancelled(self) -> None:
        if not os.path.exists(f"{self.path}/{_ACTIVE_MARKER}"):  # noqa: PTH110
            raise RunCancelled

    @contextmanager
    def open_workspace(self) -> Iterator[Path]:
        """Create an empty temporary directory for one worker."""
        self.raise_if_cancelled()
        workspace = self.path / f"{PARTIAL_PREFIX}{os.urandom(8).hex()}"
        try:
            workspace.mkdir(exist_ok=True, parents=True)
            yield workspace
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
            try:
                self.raise_if_cancelled()
            except RunCancelled:  # the run may have cleaned up before this worker's last write
                shutil.rmtree(self.path, ignore_errors=True)


@contextmanager
def open_staging_directory(path: Path, output: Path) -> Iterator[StagingDirectory]:
    """Create a staging directory at `path` for the results of `output`, and remove it with its contents on exit."""
    staging_directory = StagingDirectory(path.absolute())
    with translate_write_errors(output), lock_output(path, output):
        try:
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(exist_ok=True)
            (path / _ACTIVE_MARKER).touch()
            yield staging_directory
        finally:
            with suppress(OSError):
                staging_directory.cancel_run()
            shutil.rmtree(path, ignore_errors=True)


def make_staging_path(directory: Path) -> Path:
    return directory / f"{PARTIAL_PREFIX}run-{os.urandom(8).hex()}"


def remove_abandoned_directories(directory: Path) -> bool:
    """Remove the staging directories of killed runs. Return whether any run is still active in `directory`."""
    has_active_runs = False
    paths = directory.glob(f"{PARTIAL_PREFIX}run-{'?' * 16}*")
    for staging_path in {str(path).removesuffix(".lock") for path in paths}:
        with try_lock(Path(f"{staging_path}.lock")) as is_abandoned:
            if is_abandoned:
                shutil.rmtree(staging_path, ignore_errors=True)
            has_active_runs |= not is_abandoned
    return has_active_runs
