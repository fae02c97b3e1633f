"""Older, truncated and invalid manifests."""

import json
from importlib.metadata import version
from pathlib import Path

import pytest

from isostain.cohort import read_manifest, run_job
from isostain.errors import InputError, OutputError

from .helpers import CopyJob, read_results, write_files

pytestmark = pytest.mark.usefixtures("tmp_working_directory")

FIXTURES = Path(__file__).parents[1] / "fixtures"


def test_version_1_manifest_resumes():
    def make_row(name, status, written):
        files = [
            [suffix, *(get_signature(f"out/{name}{suffix}") if written else (-1, -1))]
            for suffix in (".png", ".txt")
        ]
        source = str(Path(f"in/{name}.png").absolute())
        return {
            "name": f"{name}.png",
            "input": source,
            "stamp": get_signature(source),
            "base": name,
            "files": files,
            "status": status,
        }

    def get_signature(path):
        return [Path(path).stat().st_size, Path(path).stat().st_mtime_ns]

    write_files({f"in/{name}.png": name for name in "abc"})
    write_files({f"out/{name}": "old" for name in ("a.png", "a.txt", "b.png", "c.png", "c.txt")})
    settings = {"tag": "1", "group_by": None, "isostain": version("isostain")}
    header = {"format": "isostain manifest", "version": 1, "job": "copy", "settings": settings}
    lines = [
        header,
        make_row("a", "done", True),
        make_row("b", "running", False),
        make_row("c", "failed", True),
    ]
    write_files({"out/copy-manifest.jsonl": "".join(json.dumps(line) + "\n" for line in lines)})
    assert run_job(CopyJob(), "in", "out").skipped == 1
    assert read_results() == {"a.png": "old", "b.png": "b 1", "c.png": "c 1"}

    settings["isostain"] = "0.1.0"  # a release with different output pixels
    write_files({"out/copy-manifest.jsonl": "".join(json.dumps(line) + "\n" for line in lines[:2])})
    with pytest.raises(OutputError, match="--overwrite"):
        run_job(CopyJob(), "in", "out")
    run_job(CopyJob(), "in", "out", overwrite=True)
    assert read_results()["a.png"] == "a 1"


def test_input_of_truncated_manifest_line_is_reprocessed():
    write_files({"in/a.png": "a", "in/b.png": "b"})
    with pytest.raises(KeyboardInterrupt):
        run_job(CopyJob(interrupt_at="b"), "in", "out", workers=1)
    with Path("out/copy-manifest.jsonl").open("a") as file:
        file.write('{"name":"b.png","inp')
    assert run_job(CopyJob(), "in", "out").skipped == 1
    assert [row.status for row in read_manifest("out", "copy").rows.values()] == ["done", "done"]


@pytest.mark.parametrize("filename", ["manifest-1.jsonl", "manifest-2.jsonl", "manifest-3.jsonl"])
def test_all_manifest_versions_load(filename):
    manifest = read_manifest(FIXTURES / filename)
    assert (manifest.job, manifest.settings["method"]) == ("normalize", "dcgmm")
    assert [(row.name, row.status, row.outputs) for row in manifest.rows.values()] == [
        ("lab/a.png", "done", ["lab/a.png"]),
        ("lab/b.png", "failed", []),
        ("case.svs", "fallback", ["case.ome.tif"]),
    ]


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"version":1', '"version":4', "newer"),
        ("isostain manifest", "other", "not a manifest"),
        ('"failed"', "", "damaged"),
        ('"base":"case"', '"base":"../case"', "outside"),
        ('"slide":true', '"earlier":[["./",1,0]]', "outside"),
    ],
)
def test_invalid_manifest_is_rejected(old, new, cause):
    write_files({"m.jsonl": (FIXTURES / "manifest-1.jsonl").read_text().replace(old, new)})
    with pytest.raises(InputError, match=cause):
        read_manifest("m.jsonl")
