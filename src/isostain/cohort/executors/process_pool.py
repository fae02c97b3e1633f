"""Worker processes whose failures are independent."""

import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from queue import SimpleQueue
from typing import Any, Self

_STOP_SIGNALS = {signal.SIGINT, signal.SIGTERM}
_inherited_function: Callable[..., Any]  # set in each worker


class ProcessPool:
    """`worker_count` processes that inherit `function` by `fork`.

    Each has its own `ProcessPoolExecutor`, because one dead worker breaks all pending work of its executor.
    `forkserver` and `spawn` would import the caller's script again, and reload the kernels and networks.
    """

    def __init__(self, worker_count: int, function: Callable[..., Any]) -> None:
        self._worker_count, self._function = worker_count, function
        self._executors: list[ProcessPoolExecutor] = []
        self._idle_executors: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        # Serializes forks: a concurrent fork would inherit the pipe that signals a worker's death.
        self._lock = threading.Lock()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._worker_count = 0
            while self._executors:
                self._executors.pop().kill_workers()

    def start_workers(self) -> None:
        """Fork the workers that are not running."""
        with self._lock:
            while len(self._executors) < self._worker_count:
                context = multiprocessing.get_context("fork")
                executor = ProcessPoolExecutor(1, context, _initialize_worker, (self._function,))
                # Blocked until the worker has its own handlers.
                previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
                try:
                    executor.submit(os.getpid)  # an executor forks on its first call
                    self._executors.append(executor)
                    self._idle_executors.put(executor)
                finally:
                    signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)

    def call_function(self, *arguments: Any) -> Any:
        """Call `function` in an idle worker, from one of `worker_count` threads at most.

        Raises `BrokenExecutor` if the worker dies, and replaces that worker.
        """
        executor = self._idle_executors.get()
        try:
            return executor.submit(_call_inherited_function, *arguments).result()
        except BrokenExecutor:
            with self._lock:
                self._executors = [running for running in self._executors if running is not executor]
            self.start_workers()
            raise
        finally:
            if executor in self._executors or not self._worker_count:
                self._idle_executors.put(executor)


def _initialize_worker(function: Callable[..., Any]) -> None:
    """Leave SIGINT to the parent, exit silently on SIGTERM, and exit if the parent is killed."""
    global _inherited_function
    _inherited_function = function

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _call_inherited_function(*arguments: Any) -> Any:
    try:
        return _inherited_function(*arguments)
    finally:
        sys.stdout.flush()  # a job's buffered output would be lost when the worker is killed
