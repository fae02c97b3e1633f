"""An evaluation accepts only raw images as originals, and never overwrites its inputs."""

import json
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

from isostain import Normalizer
from isostain.cli import app
from isostain.errors import InputError
from isostain.evaluation import evaluate_normalizers, find_cases
from isostain.evaluation.originals import check_originals
from isostain.io import write_image
from isostain.phantom import phantom

PHANTOM = phantom((128, 128))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_image("tiles/lab/a.png", PHANTOM.image)
    write_image("masks/a.png", PHANTOM.labels.astype(np.uint16))


def invoke_cli(arguments):
    return CliRunner().invoke(app, arguments.split())


def write_manifest(job, method, base, file, status="done"):
    header = {"format": "isostain manifest", "version": 2, "job": job, "settings": {"method": method}}
    row = {"name": "a", "input": "/data/a", "stamp": [1, 1], "base": base, "files": [file], "status": status}
    Path(f"tiles/{job}-manifest.jsonl").write_text(f"{json.dumps(header)}\n{json.dumps(row)}\n")


@pytest.mark.parametrize("source", ["tiles", "list.csv"])
def test_files_with_normalization_marker_are_rejected(source):
    write_image("tiles/lab/a.png", PHANTOM.image, normalized=True)
    Path("list.csv").write_text("image,group\ntiles/lab/a.png,lab\n")
    with pytest.raises(InputError, match=r"1 of 1 .*a\.png.*patches --no-normalize"):
        evaluate_normalizers(find_cases(source, mpp=0.5), [Normalizer()])
    assert "--no-normalize" in str(invoke_cli(f"evaluate {source} --mpp 0.5").exception)
    assert invoke_cli(f"evaluate {source} --mpp 0.5 --masks masks --method frst").exit_code == 0


def test_normalized_labeled_tiles_are_rejected_before_loading_encoder():
    for site, label, slide, index in np.ndindex(2, 2, 2, 3):
        write_image(f"labeled/{site}/class{label}/{slide}/{index}.png", PHANTOM.image, normalized=True)
    result = invoke_cli("evaluate labeled --labels --slides folder --encoder masks")
    assert "24 of 24 images are already normalized" in str(result.exception)


def test_unmarked_outputs_are_recognized_from_the_normalize_manifest():
    stat = Path("tiles/lab/a.png").stat()
    file = [".png", stat.st_size, stat.st_mtime_ns]
    write_manifest("normalize", "dcgmm", "lab/a", file, "fallback")
    check_originals(find_cases("tiles/lab/a.png"))
    write_manifest("normalize", "dcgmm", "lab/a", file)
    write_image("tiles/lab/raw.png", PHANTOM.image)
    check_originals(find_cases("tiles/lab/raw.png"))
    for path in (Path("tiles/lab/a.png"), Path("tiles/a.png")):
        Path("tiles/lab/a.png").rename(path)
        with pytest.raises(InputError, match=r"normalize-manifest\.jsonl"):
            check_originals(find_cases(path))


@pytest.mark.parametrize("path", ["tiles/case/renamed.png", "tiles/site/tumor/case_x0_y224.png"])
def test_unmarked_patches_are_recognized_from_their_manifest(path):
    write_image(path, PHANTOM.image)
    write_manifest("patches", "none", "case", ["/", 1, 0])
    check_originals(find_cases(path))
    write_manifest("patches", "dcgmm", "case", ["/", 1, 0])
    with pytest.raises(InputError, match=r"patches-manifest\.jsonl"):
        check_originals(find_cases(path))


@pytest.mark.parametrize(
    "arguments",
    [
        "out/images.csv",
        "list.csv",
        "tiles --reference out/images.csv",
        "tiles --model out/images.csv",
        "tiles --set model=out/images.csv",
        "tiles --template out/images.csv",
    ],
)
def test_evaluate_command_does_not_overwrite_inputs(arguments):
    Path("out").mkdir()
    Path("out/images.csv").write_text(text := "image,group\n../tiles/lab/a.png,lab\n")
    Path("list.csv").write_text("image,group,mask\ntiles/lab/a.png,lab,out/images.csv\n")
    assert "is the input" in str(invoke_cli(f"evaluate {arguments} --mpp 0.5 -o out --overwrite").exception)
    assert Path("out/images.csv").read_text() == text


def test_leave_one_out_requires_template():
    write_image("tiles/other/b.png", PHANTOM.image)
    with pytest.raises(InputError, match="needs --template"):
        evaluate_normalizers(find_cases("tiles", mpp=0.5), [Normalizer()], held_out_steps=1)
