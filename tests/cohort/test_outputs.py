"""Results with several files or directories, and the protection of files that a job did not write."""

import os
from pathlib import Path

import pytest

from isostain.cohort import Outcome, run_job
from isostain.errors import OutputError
from isostain.io import find_inputs

from .helpers import CopyJob, read_results, write_files

pytestmark = pytest.mark.usefixtures("tmp_working_directory")


class MultipleOutputsJob(CopyJob):
    """Writes one file per input letter, and a directory with as many; it never writes the reserved .txt."""

    def suffixes(self, source, slide, requested_suffix):
        return (".txt", "/")

    def run(self, task):
        task.output("/").mkdir()
        for letter in task.source.read_text():
            task.output(f".{letter}.png").write_text(letter)
            (task.output("/") / f"{letter}.png").write_text(f"{letter} {1 / (letter != '0')}")
        return Outcome()


def test_job_may_write_multiple_files_and_directories():
    write_files({"in/a.jpg": "xyz"})
    assert run_job(MultipleOutputsJob(), "in", "in").rows[0].outputs == [
        "a/",
        "a.x.png",
        "a.y.png",
        "a.z.png",
    ]
    assert run_job(MultipleOutputsJob(), "in", "in").skipped == len(find_inputs(["in"])) == 1
    Path("in/a.y.png").unlink()
    assert run_job(MultipleOutputsJob(), "in", "in").skipped == 0
    write_files({"in/a.jpg": "x0"})
    run_job(MultipleOutputsJob(), "in", "in")
    assert not read_results("in")
    assert sorted(read_results("in/a.outdated", "*")) == [
        "x.png.outdated",
        "y.png.outdated",
        "z.png.outdated",
    ]
    write_files({"in/a.jpg": "w"})
    assert len(run_job(MultipleOutputsJob(), "in", "in").rows) == 1
    assert sorted(path.name for path in Path("in").glob("a*")) == ["a", "a.jpg", "a.w.png"]
    assert sorted(read_results("in")) == ["a.w.png", "a/w.png"]


def test_unreserved_output_names_do_not_overwrite_files():
    write_files({"in/a.jpg": "x", "out/a.x.png": "the user's"})
    assert "--overwrite" in run_job(MultipleOutputsJob(), "in", "out").rows[0].reason
    assert (
        "never overwritten"
        in run_job(MultipleOutputsJob(), "in", "out", overwrite=True, keep=["out/a.x.png"]).rows[0].reason
    )
    assert read_results() == {"a.x.png": "the user's"}
    assert run_job(MultipleOutputsJob(), "in", "out", overwrite=True).having("done")


def test_directory_output_never_replaces_foreign_directory():
    write_files({"in/a.jpg": "x", "in/a/b.jpg": "y", "in/c.jpg": "z", "out/c/notes.txt": "the user's"})
    with pytest.raises(OutputError, match="move or rename it"):
        run_job(MultipleOutputsJob(), "in", "out", overwrite=True)
    Path("out/c").rename("c")
    assert [row.outputs[0] for row in run_job(MultipleOutputsJob(), "in", "out").rows] == [
        "a/b/",
        "a.jpg/",
        "c/",
    ]
    write_files({"in/c.jpg": "changed"})
    with pytest.raises(OutputError, match="never overwritten"):
        run_job(MultipleOutputsJob(), "in", "out", overwrite=True, keep=["out/c/z.png"])


@pytest.mark.parametrize("case", ["user file", "edited result", "result of another input", "unstarted"])
def test_foreign_files_are_replaced_only_with_overwrite(case):
    write_files({"in/0.png": "0", "in/a.png": "a", "other/a.png": "other"})
    if case == "unstarted":
        with pytest.raises(KeyboardInterrupt):
            run_job(CopyJob(interrupt_at="0"), "in", "out", workers=1)
    elif case != "user file":
        run_job(CopyJob(), "in" if case == "edited result" else "other", "out")
    if case != "result of another input":
        write_files({"out/a.png": "the user's"})
    before = read_results(pattern="*.*")
    with pytest.raises(OutputError, match=r"a\.png.*--overwrite"):
        run_job(CopyJob(), "in", "out")
    assert read_results(pattern="*.*") == before
    run_job(CopyJob(), "in", "out", overwrite=True)
    assert read_results()["a.png"] == "a 1"


@pytest.mark.parametrize(
    ("inputs", "output"),
    [("in", "in"), ("in/a.png", "in/a.png"), ("in", "link"), ("in", "in/sub"), ("in/a.png", "template.png")],
)
def test_inputs_and_templates_are_never_replaced(inputs, output):
    write_files({"in/a.png": "a", "in/sub/a.png": "deeper", "template.png": "template"})
    Path("link").symlink_to("in")
    with pytest.raises(OutputError, match="never overwritten"):
        run_job(CopyJob(), inputs, output, overwrite=True, keep=["template.png"])
    assert read_results("in") == {"a.png": "a", "sub/a.png": "deeper"}
    assert Path("template.png").read_text() == "template"


class NumberedFilesJob(CopyJob):
    """Writes a directory with a numbered file for each character of its input."""

    def suffixes(self, source, slide, requested_suffix):
        return ("/",)

    def run(self, task):
        task.output("/").mkdir()
        for index, character in enumerate(task.source.read_text()):
            (task.output("/") / f"{task.base.name}_{index}.png").write_text(
                f"{1 / int(character)} {self.tag}"
            )
        return Outcome()


def test_user_files_in_an_output_directory_are_kept_and_do_not_block_a_resume():
    user_files = {
        "a7/labels.csv": "labels",
        "a7/.DS_Store": "",
        "a7/a7_0_mask.png": "mask",
        "a7/b/a7_0.png": "copy",
    }
    write_files({"in/a7.jpg": "124"})
    run_job(NumberedFilesJob(), "in", "out")
    write_files({f"out/{name}": text for name, text in user_files.items()})
    assert run_job(NumberedFilesJob(), "in", "out").skipped == 1

    for text, tag, members in [
        ("12", "1", ["1.0 1", "0.5 1"]),
        ("0", "1", []),
        ("4", "1", ["0.25 1"]),
        ("1", "2", ["1.0 2"]),
    ]:
        write_files({"in/a7.jpg": text})
        os.utime("in/a7.jpg", (int(text), int(text)))
        run_job(NumberedFilesJob(tag), "in", "out", overwrite=tag == "2")
        expected = {f"a7/a7_{index}.png": member for index, member in enumerate(members)}
        assert {
            f"a7/{name}": text for name, text in read_results("out/a7", "*.*").items()
        } == expected | user_files
        assert Path("out/a7.outdated").exists() == (not members)
