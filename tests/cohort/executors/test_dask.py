import os
import signal
import time

import dask
import distributed
import pytest

from isostain.cohort import Job, Outcome, normalize_files, run_job
from isostain.cohort.executors import dask as dask_executor
from isostain.cohort.jobs.nuclei import NucleiJob
from isostain.errors import IsostainError


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": None, "scheduler_kwargs": {"allowed_failures": 1}}
    with (
        # Otherwise the cluster retires a worker for good if, 15 seconds after one death, it is restarting from another.
        dask.config.set({"distributed.deploy.lost-worker-timeout": "1h"}),
        distributed.LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


def test_killed_worker_does_not_change_results(client, make_tiles, make_slide, read_contents, tmp_path):
    tiles = make_tiles(100, size=64)
    make_slide(tiles / "case.svs")
    (tiles / "red/empty.png").touch()
    normalize_files(tiles, tmp_path / "local", group_by="folder", save_maps=True)
    worker_pids, killed_at = list(client.run(os.getpid).values()), []

    def kill_worker_once(done, total):
        if not killed_at:
            os.kill(worker_pids[0], getattr(signal, "SIGKILL", signal.SIGTERM))
            killed_at.append(done / total)

    run = normalize_files(
        tiles,
        tmp_path / "dask",
        group_by="folder",
        save_maps=True,
        scheduler=client,
        progress=kill_worker_once,
    )
    assert killed_at[0] < 0.5
    assert [row.name for row in run.having("failed")] == ["red/empty.png"]
    assert read_contents(tmp_path / "dask") == read_contents(tmp_path / "local")


def test_nuclei_job_runs_by_scheduler_address_and_resumes(client, make_tiles, read_contents, tmp_path):
    tiles, job = make_tiles(1), NucleiJob(mpp=0.5)
    run_job(job, tiles, tmp_path / "local")
    assert len(run_job(job, tiles, tmp_path / "dask", scheduler=client.scheduler.address).having("done")) == 2
    assert read_contents(tmp_path / "dask") == read_contents(tmp_path / "local")
    assert run_job(job, tiles, tmp_path / "dask").skipped == 2


def test_only_input_that_crashes_workers_fails(client, make_tiles, tmp_path):
    class CrashingJob(Job):
        name, file_suffixes = "deadly", frozenset()

        def settings(self):
            return {}

        def suffixes(self, source, slide, requested_suffix):
            return [".txt"]

        def run(self, task):
            if task.source.name == "blue_x0.png":
                os._exit(1)
            task.outputs[0].touch()
            return Outcome()

    client.wait_for_workers(2)
    run = run_job(CrashingJob(), make_tiles(5), tmp_path / "out", scheduler=client)
    assert [row.name for row in run.having("failed")] == ["blue/blue_x0.png"]
    assert len(run.having("done")) == 9


def test_interrupted_run_stops_workers_and_resumes(client, make_tiles, tmp_path):
    class BlockingJob(NucleiJob):
        def run(self, task):
            while task.source.name != "blue_x0.png" or not (tmp_path / "started").exists():
                if task.source.name != "blue_x0.png":
                    (tmp_path / "started").touch()
                task.outputs[0].parent.mkdir(parents=True, exist_ok=True)
                task.outputs[0].touch()
                task.progress(0, 1)
                time.sleep(0.01)
            return super().run(task)

    def raise_interrupt(done, total):
        raise KeyboardInterrupt

    tiles, output_directory = make_tiles(1), tmp_path / "out"
    client.wait_for_workers(2)
    with pytest.raises(KeyboardInterrupt):
        run_job(BlockingJob(mpp=0.5), tiles, output_directory, scheduler=client, progress=raise_interrupt)
    deadline = time.monotonic() + 30
    while any(client.run(lambda dask_worker: len(dask_worker.active_threads)).values()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    assert sorted(path.name for path in output_directory.iterdir()) == [
        "blue",
        "nuclei-manifest.csv",
        "nuclei-manifest.jsonl",
    ]
    run = run_job(NucleiJob(mpp=0.5), tiles, output_directory, scheduler=client)
    assert (run.skipped, len(run.having("done"))) == (1, 2)


@pytest.mark.parametrize("max_submitted", [1, 9], ids=["pending batches", "lost results"])
def test_run_without_workers_warns_and_times_out(max_submitted, make_tiles, tmp_path, monkeypatch):
    monkeypatch.setattr(dask_executor, "WARNING_SECONDS", 1)
    monkeypatch.setattr(dask_executor, "TIMEOUT_SECONDS", 3)
    monkeypatch.setattr(dask_executor, "_MAX_SUBMITTED_BATCHES", max_submitted)

    def retire_workers(*_):
        while any(client.processing().values()):
            time.sleep(0.02)
        cluster.scale(0)
        while client.nthreads():
            time.sleep(0.02)

    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "processes": False, "protocol": "tcp"}
    with (
        distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
        pytest.warns(UserWarning, match="no workers"),
        pytest.raises(IsostainError, match="no workers left"),
    ):
        normalize_files(make_tiles(), tmp_path / "out", scheduler=client, progress=retire_workers)
