"""Resuming, settings, groups and output names in `run_job`."""

import os
import shutil
import sys
import unicodedata
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from isostain.cohort import Row, read_manifest, run_job
from isostain.cohort.naming import assign_bases
from isostain.errors import InputError, OutputError
from isostain.io.files.manifest_rows import MISSING_SIGNATURE

from .helpers import CopyJob, read_results, read_table, write_files

pytestmark = pytest.mark.usefixtures("tmp_working_directory")


def test_failed_input_leaves_no_outputs_and_does_not_stop_run():
    write_files(
        {"in/a.png": "a", "in/b.png": "bad", "in/sub/c.JPG": "cc", "in/._a.png": "", "in/Thumbs.db": ""}
    )
    run = run_job(CopyJob(), "in", "out")
    assert read_results() == {"a.png": "a 1", "sub/c.png": "cc 1"}
    assert [row.name for row in run.having("failed")] == ["b.png"]
    assert [(row["output"], row["status"], row["reason"], row["length"]) for row in read_table()] == [
        ("a.png; a.txt", "done", "", "1"),
        ("", "failed", "ZeroDivisionError: after one output", ""),
        ("sub/c.png; sub/c.txt", "done", "", "2"),
    ]
    assert all(row["settings"].startswith("tag=1") for row in read_table())
    assert list(read_manifest("out", "copy").rows.values()) == [
        replace(row, input=row.name) for row in run.rows
    ]


def test_rerun_processes_only_new_changed_missing_or_failed_inputs():
    write_files({f"in/{name}.png": name for name in ("same", "changed", "missing", "bad")})
    run_job(CopyJob(), "in", "out")
    original_mtime = Path("out/same.png").stat().st_mtime_ns
    write_files({"in/changed.png": "CHANGED", "in/bad.png": "repaired", "in/new.png": "new"})
    os.utime("in/changed.png", (1, 1))  # the same size, and older
    Path("out/missing.txt").unlink()
    assert run_job(CopyJob(), "in", "out").skipped == 1
    expected = {"same": "same", "changed": "CHANGED", "missing": "missing", "bad": "repaired", "new": "new"}
    assert read_results(pattern="*.txt") == {f"{name}.txt": f"{text} 1" for name, text in expected.items()}
    assert run_job(CopyJob(), "in", "out", overwrite=True).skipped == 5
    assert Path("out/same.png").stat().st_mtime_ns == original_mtime


def test_repaired_input_is_reprocessed_without_overwrite():
    write_files({"in/a.png": "a"})
    run_job(CopyJob(), "in", "out")
    write_files({"in/a.png": "bad"})
    assert run_job(CopyJob(), "in", "out").rows[0].outputs == []
    assert read_results(pattern="a.*") == {"a.png.outdated": "a 1", "a.txt.outdated": "a 1"}
    write_files({"in/a.png": "repaired"})
    run_job(CopyJob(), "in", "out")
    assert read_results(pattern="a.*") == {"a.png": "repaired 1", "a.txt": "repaired 1"}


def test_directory_never_mixes_results_of_different_settings():
    write_files({"in/a.png": "a", "in/b.png": "b", "in/c.png": "c"})
    run_job(CopyJob(), "in", "out")
    with pytest.raises(OutputError, match=r"tag was 1, is now 2.*--overwrite"):
        run_job(CopyJob("2"), "in", "out")
    with pytest.raises(OutputError, match="would not reprocess"):
        run_job(CopyJob("2"), "in/a.png", "out", overwrite=True)
    assert read_results() == {"a.png": "a 1", "b.png": "b 1", "c.png": "c 1"}

    with pytest.raises(KeyboardInterrupt):
        run_job(CopyJob("2", interrupt_at="b"), "in", "out", overwrite=True, workers=1)
    assert read_results() == {"a.png": "a 2"}
    assert read_results(pattern="*.png.outdated") == {"b.png.outdated": "b 1", "c.png.outdated": "c 1"}
    assert [row["status"] for row in read_table()] == ["done", "pending", "pending"]
    assert run_job(CopyJob("2"), "in", "out").skipped == 1
    assert read_results() == {"a.png": "a 2", "b.png": "b 2", "c.png": "c 2"}
    assert not read_results(pattern="*.outdated")


def test_new_settings_that_fail_on_every_input_change_nothing():
    write_files({"in/a.png": "a", "in/b.png": "b"})
    run_job(CopyJob(), "in", "out")
    before = read_results(pattern="*")
    run = run_job(CopyJob("bad"), "in", "out", overwrite=True)
    assert run.kept_earlier and len(run.having("failed")) == 2
    assert read_results(pattern="*") == before
    assert run_job(CopyJob(), "in", "out").skipped == 2


@pytest.mark.parametrize("failing_name", ["a", "b"])
def test_failure_under_new_settings_marks_previous_result_outdated(failing_name):
    write_files({"in/a.png": "a", "in/b.png": "b"})
    run_job(CopyJob(), "in", "out")
    run_job(
        CopyJob(f"bad for {failing_name}", output_suffixes=(".jpg",)), "in", "out", overwrite=True, workers=1
    )
    assert read_results(pattern=f"{failing_name}.*") == {
        f"{failing_name}.{suffix}.outdated": f"{failing_name} 1" for suffix in ("png", "txt")
    }
    assert sorted(row["status"] for row in read_table()) == ["done", "failed"]
    run_job(CopyJob("3"), "in", "out", overwrite=True)
    assert sorted(read_results(pattern="?.*")) == ["a.png", "a.txt", "b.png", "b.txt"]


def test_previous_result_is_kept_until_replacement_is_complete():
    write_files({"in/a.png": "a"})
    run_job(CopyJob(), "in", "out")
    write_files({"in/a.png": "changed"})
    with pytest.raises(KeyboardInterrupt):
        run_job(CopyJob(interrupt_at="changed"), "in", "out")
    assert read_results(pattern="a.*") == {"a.png": "a 1", "a.txt": "a 1"}
    run_job(CopyJob(), "in", "out")
    assert read_results(pattern="a.*") == {"a.png": "changed 1", "a.txt": "changed 1"}


def test_run_interrupted_during_commit_resumes(monkeypatch):
    def interrupt_replace(source, target, original_replace=os.replace):
        if str(target).endswith("a.txt"):
            raise KeyboardInterrupt
        original_replace(source, target)

    write_files({"in/a.png": "a"})
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", interrupt_replace)
        run_job(CopyJob(), "in", "out")
    assert run_job(CopyJob(), "in", "out").rows[0].outputs == ["a.png", "a.txt"]


@pytest.mark.parametrize("output", ["in", "in/out"])
def test_results_are_not_read_as_inputs(output):
    write_files({"in/a.jpg": "a", "in/sub/b.jpg": "b"})
    run_job(CopyJob(), "in", output)
    rerun = run_job(CopyJob(), "in", output)
    assert ([row.name for row in rerun.rows], rerun.skipped) == (["a.jpg", "sub/b.jpg"], 2)


def test_parent_reference_after_symlink_is_resolved_physically():
    write_files({"far/away/x.txt": "", "far/in/a.png": "right", "in/a.png": "wrong"})
    Path("link").symlink_to("far/away")
    run_job(CopyJob(), "link/../in", "out")
    assert read_results() == {"a.png": "right 1"}


def test_moved_project_resumes():
    write_files({"old/in/a.png": "a"})
    run_job(CopyJob(), "old/in", "old/out", group_by="folder")
    shutil.move("old", "new")
    run = run_job(CopyJob(), "new/in", "new/out", group_by="folder")
    assert (run.skipped, run.rows[0].input) == (1, str(Path("new/in/a.png").absolute()))
    write_files({"new/in/a.png": "changed"})
    assert run_job(CopyJob(), "new/in", "new/out", group_by="folder").having("done")


def test_different_file_with_same_signature_is_not_treated_as_moved():
    write_files({"x/a.png": "x", "y/a.png": "y"})
    for path in ("x/a.png", "y/a.png"):
        os.utime(path, (1, 1))
    run_job(CopyJob(), "x", "out")
    with pytest.raises(OutputError, match="--overwrite"):
        run_job(CopyJob(), "y", "out")


def test_input_modified_during_run_fails():
    write_files({"in/a.png": "a"})
    run = run_job(CopyJob(on_first_input=lambda: write_files({"in/a.png": "rewritten"})), "in", "out")
    assert "modified during the run" in run.having("failed")[0].reason
    assert not read_results()
    run_job(CopyJob(), "in", "out")
    assert read_results() == {"a.png": "rewritten 1"}


def test_single_file_output_has_no_manifest():
    write_files({"in/a.jpg": "a"})
    assert run_job(CopyJob(), "in/a.jpg", "out/b.png").table is None
    assert read_results(pattern="*") == {"b.png": "a 1"}
    with pytest.raises(OutputError, match="--overwrite"):
        run_job(CopyJob(), "in/a.jpg", "out/b.png")


def test_colliding_names_are_disambiguated_and_stable():
    write_files({"x/in/a.jpg": "x", "y/in/a.jpg": "y", "y/in/b.svs": "svs", "y/in/b.ndpi": "ndpi"})
    run_job(CopyJob(), ["x/in", "y/in"], "out")
    first = {"x/in/a.png": "x 1", "y/in/a.png": "y 1", "y/in/b.svs.png": "svs 1", "y/in/b.ndpi.png": "ndpi 1"}
    assert read_results() == first
    write_files({"y/in/a.bmp": "late"})
    run_job(CopyJob(), ["x/in", "y/in"], "out")
    assert read_results() == first | {"y/in/a.bmp.png": "late 1"}


STEMS = st.sampled_from(["a", "A", "a-2", "a.jpg", "a.labels", "d/a", "D/a", "\xe9", "e\u0301"])
NAMES = st.tuples(STEMS, st.sampled_from([".png", ".PNG", ".jpg", ".ome.tif"])).map("".join)


@given(st.lists(NAMES, min_size=6, max_size=30, unique=True), st.integers(0, 30))
def test_output_names_are_unique_and_independent_of_resume_point(names, stop):
    def make_row(name):
        return Row(name, name, MISSING_SIGNATURE, "", ((".png", 1, 1), (".labels.png", 1, 1)), "done")

    rows = [make_row(name) for name in names]
    assign_bases(rows, [])
    outputs = [unicodedata.normalize("NFD", output).lower() for row in rows for output in row.outputs]
    assert len(set(outputs)) == 2 * len(names)
    remaining_rows = [make_row(name) for name in names[stop:]]
    assign_bases(remaining_rows, rows[:stop])
    assert remaining_rows == rows[stop:]


@pytest.mark.parametrize("group_by", ["folder", r"(\w)_x\d"])
def test_whole_group_is_reprocessed_when_member_changes(group_by):
    write_files({"in/p/p_x1.png": "1", "in/p/p_x2.png": "2", "in/q/q_x1.png": "3"})
    run_job(CopyJob(), "in", "out", group_by=group_by)
    assert read_results() == {"p/p_x1.png": "1+2 1", "p/p_x2.png": "1+2 1", "q/q_x1.png": "3 1"}
    write_files({"in/p/p_x3.png": "4"})
    assert run_job(CopyJob(), "in", "out", group_by=group_by).skipped == 1
    assert set(read_results().values()) == {"1+2+4 1", "3 1"}


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("(", "not a regular expression"), ("folders", "brackets"), ("(z)", r"match a\.png")],
)
def test_invalid_group_pattern_is_rejected(pattern, cause):
    write_files({"in/a.png": "a"})
    with pytest.raises(InputError, match=cause):
        run_job(CopyJob(), "in", "out", group_by=pattern)
    assert not Path("out").exists()


@pytest.mark.skipif(sys.platform != "linux", reason="other systems forbid these names")
def test_special_characters_in_names_are_escaped_and_resume():
    names = ["=1+1.png", "@SUM(A1).png", 'a,"b"\nc.png', "Färbung 1.png", os.fsdecode(b"caf\xe9.png")]
    write_files({f"in/{name}": "x" for name in names})
    run_job(CopyJob(), "in", "out")
    assert len(read_table()) == 5
    assert not any(cell.startswith(tuple("=+-@")) for row in read_table() for cell in row.values())
    assert set(read_manifest("out", "copy").rows) == set(read_results()) == set(names)
    assert run_job(CopyJob(), "in", "out").skipped == 5
