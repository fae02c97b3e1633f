import os
import random
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil
import pytest

from isostain import Normalizer
from isostain.cohort import normalize_files
from isostain.cohort.executors import local
from isostain.cohort.jobs import normalize as job

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs signals and fork")


def test_repeatedly_killed_run_matches_uninterrupted_run(make_tiles, make_slide, read_contents, tmp_path):
    tiles, output_directory = make_tiles(400, size=64), tmp_path / "out"
    make_slide(tiles / "case.svs")
    normalize_files(tiles, tmp_path / "uninterrupted", Normalizer("macenko"), group_by="folder", workers=1)
    expected = read_contents(tmp_path / "uninterrupted")
    command = [
        sys.executable,
        "-c",
        "from isostain.cli import main; main()",
        "normalize",
        tiles,
        "-o",
        output_directory,
    ]
    command += ["--method", "macenko", "--group-by", "folder", "--workers", "2"]
    kill_points = sorted(random.Random(0).sample(range(1, 500), 4))
    for kill_point, signal_number in zip(
        kill_points, [signal.SIGKILL, signal.SIGINT, signal.SIGKILL, signal.SIGTERM], strict=True
    ):
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
            target = max(kill_point, len(list(output_directory.glob("*/[br]*.png"))) + 1)
            while process.poll() is None and len(list(output_directory.glob("*/[br]*.png"))) < target:
                time.sleep(0.002)
            children = []
            with suppress(psutil.NoSuchProcess):
                children = psutil.Process(process.pid).children()
            process.send_signal(signal_number)
        for child in children:
            deadline = time.monotonic() + 20
            with suppress(psutil.NoSuchProcess):
                while child.status() != psutil.STATUS_ZOMBIE:
                    assert time.monotonic() < deadline, "a worker outlived the command"
                    time.sleep(0.01)
        visible = {
            name: data
            for name, data in read_contents(output_directory).items()
            if name.endswith(".png") and "/." not in name
        }
        assert visible.items() <= expected.items()
        assert kill_point != kill_points[0] or len(visible) < 800
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
    assert read_contents(output_directory) == expected


def test_only_input_that_crashes_process_fails(make_tiles, tmp_path, monkeypatch):
    def read_or_crash(path, read_image=job.read_stored_image):
        return os._exit(1) if path.name == "blue_x1.png" else read_image(path)

    monkeypatch.setattr(job, "read_stored_image", read_or_crash)
    monkeypatch.setattr(local, "MIN_IMAGES_FOR_PROCESSES", 1)
    run = normalize_files(make_tiles(8), tmp_path / "out", workers=2)
    assert [row.name for row in run.having("failed")] == ["blue/blue_x1.png"]
    assert sum(len(row.outputs) for row in run.rows) == 15


def test_killed_process_is_replaced_and_only_its_batch_is_retried(make_tiles, tmp_path, monkeypatch):
    def log_and_read(path, read_image=job.read_stored_image):
        with (tmp_path / "reads").open("a") as log:
            log.write(f"{os.getpid()}\n")
        if path.name == "blue_x1.png" and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return read_image(path)

    monkeypatch.setattr(job, "read_stored_image", log_and_read)
    run = normalize_files(make_tiles(100, size=64), tmp_path / "out", Normalizer("macenko"), workers=2)
    assert sum(len(row.outputs) for row in run.rows) == 200
    reads = (tmp_path / "reads").read_text().split()
    assert (len(set(reads)), len(reads)) == (3, 202)


SLOW_COMMAND = """
import sys, time
from isostain.cli import main
from isostain.cohort.jobs.normalize import NormalizeJob, Outcome

def run(self, task):
    with open(sys.argv[2] + "/started", "a") as log:
        log.write("x")
    task.outputs[0].touch()
    time.sleep(0.5)
    return Outcome()

NormalizeJob.run = run
main()
"""


@pytest.mark.parametrize(
    ("image_count", "signals"),
    [(800, [signal.SIGINT] * 2), (800, [signal.SIGTERM]), (160, [signal.SIGINT] * 2)],
)
def test_signals_to_process_group_stop_run_promptly(image_count, signals, tmp_path):
    for index in range(image_count):
        (tmp_path / f"{index}.png").touch()
    command = [
        sys.executable,
        "-c",
        SLOW_COMMAND,
        "normalize",
        tmp_path,
        "-o",
        tmp_path / "out",
        "--workers",
        "2",
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        while not (tmp_path / "started").exists() and process.poll() is None:
            time.sleep(0.01)
        for signal_number in signals:
            os.killpg(process.pid, signal_number)
            time.sleep(0.02)
        try:
            errors = process.communicate(timeout=60)[1]
        finally:
            process.kill()
    assert (process.returncode, errors.count("\n")) == (130, 1) and "interrupted" in errors
    assert len((tmp_path / "started").read_text()) < 10  # a batch holds 20 or more
    assert sorted(path.suffix for path in (tmp_path / "out").iterdir()) == [".csv", ".jsonl"]


def test_concurrent_shards_match_single_run(make_tiles, make_slide, read_contents, tmp_path):
    tiles = make_tiles(30, size=64)
    make_slide(tiles / "case.svs")
    normalize_files(tiles, tmp_path / "one", Normalizer("macenko"))
    command = [
        sys.executable,
        "-m",
        "isostain",
        "normalize",
        tiles,
        "-o",
        tiles / "out",
        "--method",
        "macenko",
    ]
    jobs = [subprocess.Popen([*command, "--shard", f"{index}/3", "--workers", "1"]) for index in (1, 2, 3)]
    assert [job.wait() for job in jobs] == [0, 0, 0]
    assert read_contents(tiles / "out") == read_contents(tmp_path / "one")


def test_signal_during_finalizer_is_not_lost():
    script = """
import signal, time
from isostain import cli

class SignalOnDelete:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(1)

@cli.app.command()
def wait():
    SignalOnDelete()
    time.sleep(20)

cli.main()
"""
    process = subprocess.run([sys.executable, "-c", script, "wait"], capture_output=True, text=True)
    assert (process.returncode, process.stderr.count("\n")) == (130, 1)
