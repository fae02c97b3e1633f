"""Portable file locks, valid across processes and across the hosts of a cluster.

The holder creates a lock file and refreshes its modification time. `flock` would be simpler, but some cluster
file systems (GPFS, BeeGFS, Lustre with `localflock`) can silently restrict it to one host.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from filelock import BaseFileLock

# A dead holder on this host is detected immediately. On another host, its lease must expire.
_LEASE_SECONDS = 120  # twice the time for which NFS may cache a file's modification time
_ABANDONED_SECONDS = 600  # compared with the wall clock, so it allows for clock skew between hosts


def make_file_lock(path: Path) -> BaseFileLock:
    """Return a blocking lock, as a context manager. The file at `path` exists only while the lock is held."""
    from filelock import SoftFileLease  # imported lazily: slow, and not needed for reading

    return SoftFileLease(path, lease_duration=_LEASE_SECONDS, poll_interval=0.02)


@contextmanager
def try_lock(path: Path) -> Iterator[bool]:
    """Try to acquire the lock at `path` without waiting, and yield whether it was acquired."""
    with suppress(FileNotFoundError):
        if time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
            path.unlink()
    lock = make_file_lock(path)
    try:
        with suppress(TimeoutError):
            lock.acquire(timeout=0.1)  # the first attempt may only remove a stale lock file
        yield lock.is_locked
    finally:
        lock.release()
