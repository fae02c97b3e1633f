"""Outputs identify their slide uniquely, and previews are not discovered as inputs."""

import json
import re
import tarfile

from hypothesis import given
from hypothesis import strategies as st

from isostain import extract_patches
from isostain.io import find_inputs, write_image
from isostain.patches.writer import encode_key
from isostain.phantom import phantom


def test_slides_with_same_name_get_distinct_keys(tmp_path):
    for lab in "ab":
        write_image(tmp_path / "in" / lab / "case.tif", phantom((224, 224), glass=0).image, mpp=0.5)
    extract_patches(tmp_path / "in", tmp_path / "out", file_format="tar")
    for lab in "ab":
        with tarfile.open(tmp_path / "out" / lab / "case-000000.tar") as shard:
            assert json.load(shard.extractfile(f"{lab}/case_x0_y0.json"))["slide"] == f"{lab}/case"


def test_dot_and_underscore_give_distinct_keys(tmp_path):
    expected_keys = {"S23.001": "S23%2E001_x0_y0", "S23_001": "S23_001_x0_y0", "70% a": "70% a_x0_y0"}
    for name in expected_keys:
        write_image(tmp_path / f"in/{name}.tif", phantom((224, 224), glass=0).image, mpp=0.5)
    extract_patches(tmp_path / "in", tmp_path / "out", file_format="tar", normalize=False)
    for name, key in expected_keys.items():
        with tarfile.open(tmp_path / f"out/{name}-000000.tar") as shard:
            assert shard.getnames() == [f"{key}.png", f"{key}.json"]


@given(st.lists(st.sampled_from([".", "%", "2", "5", "E", "2E", "25", "_"])).map("".join))
def test_keys_are_reversible(name):
    key = encode_key(name)
    assert "." not in key
    assert re.sub("%(2E|25)", lambda match: chr(int(match[1], 16)), key) == name


def test_patch_preview_is_not_discovered_as_input(tmp_path):
    write_image(tmp_path / "case.tif", phantom((224, 224), glass=0).image, mpp=0.5)
    extract_patches(tmp_path / "case.tif", tmp_path / "out", file_format="png")
    assert [name.as_posix() for _, name in find_inputs([tmp_path / "out"])] == ["case/case_x0_y0.png"]
