"""Map functions over threads."""

import os
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

from isostain.errors import InputError


def count_workers(workers: int | None) -> int:
    """Return `workers`, or by default the number of cores that this process may use.

    The default follows the CPU affinity or `PYTHON_CPU_COUNT`, and is at most `SLURM_CPUS_PER_TASK`.
    """
    if workers is None:
        core_count = os.process_cpu_count() or 1
        # Without task affinity, Slurm leaves every core of the node visible.
        allocated = os.environ.get("SLURM_CPUS_PER_TASK", "")
        return min(core_count, int(allocated) or core_count) if allocated.isdecimal() else core_count
    if workers < 1:
        raise InputError(f"workers must be 1 or more, got {workers}")
    return workers


def map_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Sequence[Item], workers: int | None = None
) -> list[Output]:
    """Apply `function` to each item in parallel, and return the outputs in order.

    The calling thread also processes items, so threading pays off from about 0.2 ms of work. After an exception,
    pending items are canceled, and the exception of the item with the lowest index is raised.
    """
    if len(items) < 2 or (thread_count := count_workers(workers)) == 1:
        return list(map(function, items))
    results: dict[int, Output] = {}
    errors: dict[int, BaseException] = {}
    pending_indices = iter(range(len(items)))

    def cancel_pending() -> None:
        deque(pending_indices, maxlen=0)  # exhausts the iterator atomically

    def process_items(error_type: type[BaseException]) -> None:
        for index in pending_indices:
            try:
                results[index] = function(items[index])
            except error_type as error:
                errors[index] = error
                cancel_pending()

    worker_threads = [
        threading.Thread(target=process_items, args=[BaseException])
        for _ in range(min(thread_count, len(items)) - 1)
    ]
    try:
        for thread in worker_threads:
            thread.start()
        process_items(Exception)  # lets KeyboardInterrupt propagate
    finally:
        cancel_pending()  # after Ctrl-C, each thread finishes only its current item
        for thread in worker_threads:
            if thread.is_alive():
                thread.join()
    if errors:
        raise errors[min(errors)]
    return [results[index] for index in range(len(items))]


def imap_in_threads[Item, Output](
    function: Callable[[Item], Output], items: Iterable[Item], workers: int | None = None
) -> Iterator[Output]:
    """Like `map_in_threads`, but lazy: it prefetches only a few items, so that memory use is bounded.

    No thread outlives the call, which keeps a later `fork` safe.
    """
    thread_count = count_workers(workers)
    if thread_count == 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(thread_count)
    try:
        yield from pool.map(function, items, buffersize=2 * thread_count)
    finally:
        pool.shutdown(cancel_futures=True)
