"""Run batches on a Dask cluster, which schedules them and reruns the tasks of a worker that dies."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from isostain.cohort.staging import RunCancelled
from isostain.cohort.worker import (
    WORKER_DIED,
    Attempt,
    Batch,
    Groups,
    ProgressTracker,
    Worker,
    group_batches,
    make_batches,
    make_failed_attempt,
)
from isostain.errors import InputError, IsostainError, requires_extra
from isostain.io.codecs.bit_depth import default_bit_depth, get_default_bit_depth
from isostain.io.files.manifest_rows import Row

with requires_extra("dask"):
    from distributed import Client, KilledWorker

_MAX_SUBMITTED_BATCHES = 1024  # bounds the scheduler's memory, yet saturates a large cluster
WARNING_SECONDS = 15.0  # without any worker; longer than a worker restart
TIMEOUT_SECONDS = 300.0  # after the last worker exits; unlimited for the first, which may queue for hours


def run_on_dask(
    scheduler: str | Client,
    worker: Worker,
    rows: list[Row],
    groups: Groups,
    tracker: ProgressTracker,
    workers: int | None,
) -> None:
    """Process `rows` on Dask workers, which write to the staging directory. This process commits the results."""
    with ExitStack() as stack:
        client = stack.enter_context(_connect_client(scheduler)) if isinstance(scheduler, str) else scheduler
        executor = _DaskExecutor(client, worker, groups, tracker, workers or 1)
        stack.callback(executor.cancel_run)
        killed_rows = executor.run_batches(make_batches(rows, max(1, executor.count_threads())))
        # `KilledWorker` also hits tasks that were only queued on the dead worker, so retry each file alone.
        for row in killed_rows:
            if executor.run_batches([[row]]):
                tracker.finish_batch([make_failed_attempt(row, WORKER_DIED)])


class _DaskExecutor:
    def __init__(
        self, client: Client, worker: Worker, groups: Groups, tracker: ProgressTracker, thread_count: int
    ) -> None:
        self._client, self._worker, self._groups = client, worker, groups
        self._tracker, self._thread_count = tracker, thread_count
        self._running: dict[Any, Batch] = {}
        self._finished: SimpleQueue[Any] = SimpleQueue()
        self._last_measurement: tuple[str | None, Any] = None, None
        self._had_workers = False

    def count_threads(self) -> int:
        try:
            count = sum(self._client.nthreads().values())
        except Exception as error:
            raise _make_cluster_error(error) from error
        self._had_workers |= count > 0
        return count

    def run_batches(self, batches: list[Batch]) -> list[Row]:
        """Run `batches`, and return the rows of those that raised `KilledWorker`."""
        submissions, killed_rows = self._submit_batches(batches), []
        self._running.update(islice(submissions, _MAX_SUBMITTED_BATCHES))
        while self._running:
            future = self._wait_for_result(self._finished.get)
            batch = self._running.pop(future)
            self._running.update(islice(submissions, 1))
            try:
                # Dask recomputes a result whose worker has since died, so this call may block too.
                attempts = (
                    future.result() if future.status == "error" else self._wait_for_result(future.result)
                )
            except KilledWorker:
                killed_rows += batch
            except IsostainError:
                raise
            except Exception as error:  # fatal, such as a lost scheduler or a worker without isostain
                raise _make_cluster_error(error) from error
            else:
                self._had_workers = True
                self._tracker.finish_batch(attempts)
        return killed_rows

    def cancel_run(self) -> None:
        """Release queued tasks. Running tasks stop at their next check of the staging directory."""
        self._worker.staging_directory.cancel_run()
        for future in self._running:
            future.release()

    def _submit_batches(self, batches: list[Batch]) -> Iterator[tuple[Any, Batch]]:
        # Submitted as a task instead of scattered, so that Dask can recompute it if its worker dies.
        worker = self._client.submit(_return_worker, self._worker, pure=False)
        submit = partial(self._client.submit, _call_with_bit_depth, get_default_bit_depth(), pure=False)
        for group, member_batches in group_batches(batches):
            measured_group, shared = self._last_measurement
            if group is None:
                shared = None
            elif group != measured_group or shared.status == "error":
                shared = submit(Worker.measure_group, worker, self._groups[group])
                self._last_measurement = group, shared
            for batch in member_batches:
                future = submit(_run_batch, worker, batch, shared, self._thread_count)
                future.add_done_callback(self._finished.put)
                yield future, batch

    def _wait_for_result(self, get_result: Callable[..., Any]) -> Any:
        """Poll `get_result`. While the cluster has no workers, warn and eventually time out."""
        start_time, has_warned = time.monotonic(), False
        while True:
            with suppress(Empty, TimeoutError):
                return get_result(timeout=WARNING_SECONDS / 3)
            if self.count_threads():
                start_time, has_warned = time.monotonic(), False
            elif self._had_workers and time.monotonic() - start_time > TIMEOUT_SECONDS:
                raise IsostainError("Dask has no workers left; start some, and run again to resume")
            elif not has_warned and time.monotonic() - start_time > WARNING_SECONDS:
                limit = (
                    f"for up to {TIMEOUT_SECONDS:.0f} seconds" if self._had_workers else "until one connects"
                )
                warnings.warn(f"Dask has no workers; waiting {limit}", stacklevel=2)
                has_warned = True


def _return_worker(worker: Worker) -> Worker:
    return worker


def _call_with_bit_depth(bit_depth: int | None, function: Callable[..., Any], *arguments: Any) -> Any:
    with default_bit_depth(bit_depth):
        return function(*arguments)


def _run_batch(worker: Worker, batch: Batch, shared: Any, thread_count: int) -> list[Attempt]:
    try:
        return worker.run_batch(batch, shared, thread_count)
    except RunCancelled:  # Dask would treat this BaseException as a worker shutdown
        raise IsostainError(
            f"the run has ended, or this worker cannot access {worker.staging_directory.path}"
        ) from None


def _make_cluster_error(error: Exception) -> IsostainError:
    return IsostainError(f"Dask could not run the job ({error!r}); run again to resume")


def _connect_client(address: str) -> Client:
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot reach a Dask scheduler at {address}: {error}") from error
