import gc
import os
import subprocess
import sys
import threading
import time

import numpy as np
import pytest

from isostain._shared.kernels import kernel
from isostain._shared.threads import count_workers, map_in_threads


@pytest.mark.parametrize("workers", [1, 2, 5])
def test_results_are_ordered_and_threads_are_joined(workers):
    def square_with_delay(number):
        time.sleep(number % 3 / 1000)
        return number**2

    initial_thread_count = threading.active_count()
    assert map_in_threads(square_with_delay, range(20), workers) == [number**2 for number in range(20)]
    assert threading.active_count() == initial_thread_count


def test_first_error_is_raised_and_cancels_pending_items():
    started = []

    def process_item(number):
        started.append(number)
        time.sleep(0.001)
        if number >= 3:
            raise ValueError(number)

    with pytest.raises(ValueError, match=r"^3$"):
        map_in_threads(process_item, range(1000), 3)
    assert len(started) < 100


def test_keyboard_interrupt_takes_precedence_and_is_active_while_threads_are_joined():
    barrier, active_exceptions = threading.Barrier(2, timeout=30), []

    def process_item(_):
        barrier.wait()
        if threading.current_thread() is threading.main_thread():
            raise KeyboardInterrupt
        time.sleep(0.05)
        active_exceptions.append(sys._current_exceptions()[threading.main_thread().ident])
        raise ValueError

    with pytest.raises(KeyboardInterrupt):
        map_in_threads(process_item, range(2), 2)
    assert "KeyboardInterrupt" in repr(active_exceptions)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_compilation_restores_garbage_collector_state(was_enabled):
    @kernel
    def get_first(values):
        return values[0]

    (gc.enable if was_enabled else gc.disable)()
    try:
        assert (get_first(np.ones(1)), gc.isenabled()) == (1, was_enabled)
    finally:
        gc.enable()


@pytest.mark.parametrize(("allocated", "expected"), [("3", 3), ("64", 8), ("0", 8), ("", 8), ("2(x3)", 8)])
def test_default_worker_count_is_bounded_by_slurm_allocation(monkeypatch, allocated, expected):
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", allocated)
    assert (count_workers(None), count_workers(5)) == (expected, 5)


def test_default_worker_count_follows_python_cpu_count():
    code = "from isostain._shared.threads import count_workers; print(count_workers(None))"
    environment = os.environ | {"PYTHON_CPU_COUNT": "37", "SLURM_CPUS_PER_TASK": ""}
    assert subprocess.check_output([sys.executable, "-c", code], env=environment).strip() == b"37"
