"""Concurrent runs and shards in one output directory."""

from pathlib import Path

import pytest

from isostain.cohort import run_job
from isostain.errors import InputError, OutputError

from .helpers import CopyJob, read_results, read_table, write_files

pytestmark = pytest.mark.usefixtures("tmp_working_directory")


@pytest.mark.parametrize("concurrent_input", ["in/b.png", "in/a.png"])
def test_concurrent_runs_share_output_directory(concurrent_input):
    write_files({"in/a.png": "a", "in/b.png": "b"})
    run = run_job(
        CopyJob(on_first_input=lambda: run_job(CopyJob(), concurrent_input, "out")), "in/a.png", "out"
    )
    assert run.rows[0].outputs == ["a.png", "a.txt"]
    assert {row["output"][:5]: row["status"] for row in read_table()} == {
        "a.png": "done",
        concurrent_input[3:]: "done",
    }
    assert not list(Path("out").glob(".*"))


def test_concurrent_runs_do_not_assign_one_name_to_two_inputs():
    write_files({"x/a.png": "x", "y/a.png": "y"})
    run = run_job(CopyJob(on_first_input=lambda: run_job(CopyJob(), "y", "out")), "x", "out")
    assert "another run" in run.having("failed")[0].reason
    assert read_results() == {"a.png": "y 1"}
    assert run_job(CopyJob(), "y", "out").skipped == 1


@pytest.mark.parametrize("overwrite", [False, True])
def test_concurrent_runs_do_not_mix_settings(overwrite):
    write_files({"in/a.png": "a"})
    with pytest.raises(OutputError, match="other settings"):
        run_job(
            CopyJob(on_first_input=lambda: run_job(CopyJob("2"), "in", "out")),
            "in",
            "out",
            overwrite=overwrite,
        )
    assert read_results() == {"a.png": "a 2"}


def test_shards_process_each_input_once_when_inputs_are_added():
    write_files({f"in/{name}": name for name in ("b.svs", "b.ndpi", "c.png", "d.png", "e.png")})
    runs = [run_job(CopyJob(), "in", "out", shard="2/3")]
    write_files({"in/a.png": "late"})
    runs += [run_job(CopyJob(), "in", "out", shard=shard) for shard in ((3, 3), "1/3")]
    assert [(len(run.rows), run.skipped, run.pending_in_other_shards) for run in runs] == [
        (2, 0, 3),
        (2, 0, 2),
        (2, 0, 0),
    ]
    assert sorted(read_results()) == ["a.png", "b.ndpi.png", "b.svs.png", "c.png", "d.png", "e.png"]
    assert run_job(CopyJob(), "in", "out", shard="9/9").rows == []


def test_group_is_assigned_to_one_shard():
    write_files({"in/p/1.png": "1", "in/p/2.png": "2", "in/q/3.png": "3"})
    run_job(CopyJob(), "in", "out", group_by="folder", shard="1/2")
    assert read_results() == {"p/1.png": "1+2 1", "p/2.png": "1+2 1"}


def test_concurrent_shards_can_change_settings():
    write_files({"in/a.png": "a", "in/b.png": "b"})
    run_job(CopyJob(), "in", "out")
    second = CopyJob(
        "2", on_first_input=lambda: run_job(CopyJob("2"), "in", "out", shard="2/2", overwrite=True)
    )
    run_job(second, "in", "out", shard="1/2", overwrite=True)
    assert read_results(pattern="*.png*") == {"a.png": "a 2", "b.png": "b 2"}
    assert run_job(CopyJob("2"), "in", "out").skipped == 2


@pytest.mark.parametrize("shard", ["0/4", "5/4", "3", "/4", (1, 0)])
def test_invalid_shard_is_rejected(shard):
    with pytest.raises(InputError, match="INDEX from 1 to COUNT"):
        run_job(CopyJob(), "in", "out", shard=shard)
