"""Patches that cross the slide's edge are padded, and a slide without patches names the cause."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
from skimage.color import rgb2lab

from isostain import Normalizer, extract_patches
from isostain.io import open_slide
from isostain.methods import METHODS
from isostain.patches.tiling import Tiling


def write_rectangle(path, left, top, right, bottom):
    ring = [[left, top], [right, top], [right, bottom], [left, bottom], [left, top]]
    path.write_text(json.dumps({"type": "Polygon", "coordinates": [ring]}))
    return path


def test_tissue_at_the_right_and_bottom_edges_is_kept(make_slide, pixels, read_patch_file, tmp_path):
    image = pixels[:, ::-1]  # the tissue starts at x = 256
    extract_patches(
        make_slide(tmp_path / "a.tiff", image), tmp_path / "a.h5", size=512, min_tissue=0.3, normalize=False
    )
    coords, images, _ = read_patch_file(tmp_path / "a.h5")
    assert sorted(coords.tolist()) == [[0, 0], [512, 0], [512, 512]]
    padded = np.pad(image, ((0, 256), (0, 128), (0, 0)), constant_values=255)
    assert np.array_equal(images, [padded[y : y + 512, x : x + 512] for x, y in coords])


@pytest.mark.parametrize("method", METHODS)
def test_padding_normalizes_to_the_background(slide_path, method):
    with open_slide(slide_path) as slide:
        mapping = Normalizer(method, assume_stain="H&E").mapping(slide)
        (patch,) = Tiling(1024).make_layout(slide).read(slide, [0], mapping)  # larger than the slide
    assert mapping.status.measured
    background = np.median(patch[:768, 700:896], axis=(0, 1))
    for padding in patch[768:], patch[:, 896:]:
        (color,) = np.unique(padding.reshape(-1, 3), axis=0)
        assert (color >= background).all()
        assert np.linalg.norm(rgb2lab(color / 255) - rgb2lab(background / 255)) < 5


def test_regions_use_the_center_without_padding(make_slide, pixels, tmp_path):
    path = make_slide(tmp_path / "core.tiff", pixels[:448, :96])
    regions = write_rectangle(tmp_path / "core.geojson", 0, 0, 96, 448)
    (row,) = extract_patches(path, tmp_path / "out", regions=regions, coords_only=True).rows
    assert row.details["patches"] == 2


def test_slide_below_min_tissue_fails(slide_path, tmp_path):
    (row,) = extract_patches(slide_path, tmp_path / "out", size=2048, coords_only=True).rows
    assert (row.status, row.outputs) == ("failed", [])
    assert "min_tissue=0.25, so lower --min-tissue" in row.reason
    assert "pen excludes" not in row.reason


@pytest.mark.parametrize(("debris_size", "expected_status"), [(16, "blank"), (64, "failed")])
def test_only_small_debris_is_blank(make_slide, debris_size, expected_status, tmp_path, monkeypatch):
    mask = np.zeros((768, 896), bool)
    mask[:debris_size, :debris_size] = True
    tissue = SimpleNamespace(mask=mask, **dict.fromkeys(("pen", "folds", "blur"), np.zeros_like(mask)))
    monkeypatch.setattr("isostain.patches.tiling.find_tissue", lambda *_, **__: tissue)
    (row,) = extract_patches(make_slide(tmp_path / "a.tiff"), tmp_path / "out", coords_only=True).rows
    assert row.status == expected_status


def test_pen_on_every_patch_fails(make_slide, pixels, tmp_path):
    marked = pixels[:, :640].copy()
    marked[256:384] = marked[256:384] * np.array([0.1, 0.6, 0.3])
    path = make_slide(tmp_path / "pen.tiff", marked)
    (row,) = extract_patches(path, tmp_path / "out", size=768, coords_only=True).rows
    assert row.status == "failed"
    assert "pen excludes 1 of 1" in row.reason
    assert "--min-tissue" not in row.reason


def test_regions_or_coordinates_that_select_nothing_are_blank(slide_path, write_coords, tmp_path):
    regions = write_rectangle(tmp_path / "a.geojson", 760, 0, 896, 768)
    coords = write_coords(tmp_path / "a.h5", np.zeros((0, 2)), patch_size=224)
    for name, path in ("regions", regions), ("coords", coords):
        (row,) = extract_patches(slide_path, tmp_path / name, normalize=False, **{name: path}).rows
        assert (row.status, row.details["patches"]) == ("blank", 0)
