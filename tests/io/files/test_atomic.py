import errno
import os
import socket
import subprocess
import sys
import time

import pytest

from isostain.errors import InputError, OutputError
from isostain.io import atomic_output


def test_file_appears_only_when_complete(tmp_path):
    path = tmp_path / "new" / "directory" / "case.ome.tif"
    with atomic_output(path) as partial:
        partial.write_text("done")
        assert partial.name.startswith(".") and partial.name.endswith(".ome.tif")
        assert not path.exists()
    assert path.read_text() == "done"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize("error_type", [KeyboardInterrupt, InputError])
def test_failure_keeps_existing_file_and_removes_partial_file(tmp_path, error_type):
    path = tmp_path / "a.txt"
    path.write_text("old")
    with pytest.raises(error_type), atomic_output(path) as partial:
        partial.write_text("new")
        raise error_type
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_disk_full_error_names_output_path(tmp_path):
    with pytest.raises(OutputError, match=r"a\.txt: No space"), atomic_output(tmp_path / "a.txt"):
        raise OSError(errno.ENOSPC, "No space left on device")
    assert not list(tmp_path.iterdir())


def test_rerun_reuses_partial_file_of_killed_process(tmp_path):
    path = tmp_path / "a.txt"
    script = (
        "import os, sys; from isostain.io import atomic_output\n"
        "with atomic_output(sys.argv[1]) as partial: partial.write_text('half of it'); os._exit(9)"
    )
    assert subprocess.run([sys.executable, "-c", script, path]).returncode == 9
    assert not path.exists() and len(list(tmp_path.glob(".*.txt"))) == 1
    with atomic_output(path) as partial, partial.open("a") as file:
        file.write("complete")
    assert list(tmp_path.iterdir()) == [path] and path.read_text() == "complete"


def test_concurrent_writer_is_rejected(tmp_path):
    path = tmp_path / "a.txt"
    with atomic_output(path) as partial:
        partial.write_text("first")
        with pytest.raises(OutputError, match="another run"), atomic_output(path):
            pass
    assert path.read_text() == "first"


def test_lock_from_another_host_blocks_until_stale(tmp_path):
    path = tmp_path / "a.txt"
    with atomic_output(path):
        (lock_path,) = tmp_path.glob(".*.lock")
        lock_content = lock_path.read_text()
    assert socket.gethostname() in lock_content
    lock_path.write_text(lock_content.replace(socket.gethostname(), "another-host"))
    with pytest.raises(OutputError, match="another run"), atomic_output(path):
        pass
    os.utime(lock_path, (time.time() - 3600,) * 2)
    with atomic_output(path):
        pass
    assert list(tmp_path.iterdir()) == [path]


def test_maximum_length_file_name_is_writable(tmp_path):
    path = tmp_path / ("é" * 125 + ".png")
    with atomic_output(path) as partial:
        partial.write_text("x")
    assert path.read_text() == "x"
