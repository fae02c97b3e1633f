"""What `patches` writes, omits and protects."""

import json
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from typer.testing import CliRunner

from isostain import Normalizer, extract_patches
from isostain.cli import app
from isostain.cohort import normalize_files
from isostain.errors import OutputError
from isostain.io import read_image, write_image
from isostain.io.codecs.metadata import is_normalized

FIXTURES = Path(__file__).parents[1] / "fixtures"


def run_patches(*arguments):
    return CliRunner().invoke(app, ["patches", *map(str, arguments)])


def read_statuses(path):
    with h5py.File(path) as file:
        assert len(file["isostain_status"]) == len(file["imgs"])
        return set(file["isostain_status"][:].tolist())


def read_normalized_flags(directory):
    for shard in directory.glob("*.tar"):
        shutil.unpack_archive(shard, directory / "unpacked")
    return {is_normalized(path) for path in directory.glob("*/*_x*_y*") if path.suffix != ".json"}


@pytest.fixture
def swapped_slide(make_slide, pixels, tmp_path):
    """Red and blue are swapped, so its tissue cannot be normalized."""
    return make_slide(tmp_path / "in/swapped.tiff", pixels[:448, :448, ::-1])


@pytest.mark.parametrize(
    "options", [[], ["--format", "tar"], ["--format", "png"], ["--coords-only", "--save-maps"]]
)
def test_unnormalized_slide_is_omitted_by_default(swapped_slide, options, tmp_path):
    arguments = swapped_slide.parent, "-o", tmp_path / "out", *options
    for extra_options, exit_code in ([], 1), (["--keep-unnormalized"], 0), ([], 1):
        result = run_patches(*arguments, *extra_options)
        assert result.exit_code == exit_code, result.output
        outputs = [path for path in (tmp_path / "out").rglob("swapped*") if path.suffix != ".outdated"]
        assert bool(outputs) == (exit_code == 0)


def test_coords_only_accepts_any_stain(swapped_slide, read_patch_file, tmp_path):
    assert run_patches(swapped_slide, "-o", tmp_path / "a.h5", "--coords-only").exit_code == 0
    assert len(read_patch_file(tmp_path / "a.h5")[0]) == 4


def test_hdf5_rows_record_status(slide_path, swapped_slide, make_slide, pixels, normalizer, tmp_path):
    extract_patches(slide_path, tmp_path / "0.h5", normalizer)
    extract_patches(make_slide(tmp_path / "blank.tiff", pixels[:, 640:]), tmp_path / "1.h5", min_tissue=0)
    extract_patches(swapped_slide, tmp_path / "2.h5", keep_unnormalized=True)
    extract_patches(slide_path, tmp_path / "3.h5", normalize=False)
    assert [read_statuses(tmp_path / f"{index}.h5") for index in range(4)] == [{0}, {1}, {2}, {2}]


@pytest.mark.parametrize("file_format", ["png", "jpg", "tar", "tar-jpg"])
@pytest.mark.parametrize("normalize", [True, False])
def test_only_normalized_images_are_marked(slide_path, normalizer, file_format, normalize, tmp_path):
    output = tmp_path / "out"
    extract_patches(
        slide_path,
        output,
        normalizer if normalize else None,
        size=512,
        file_format=file_format,
        normalize=normalize,
    )
    assert read_normalized_flags(output) == {normalize}
    if file_format.startswith("tar") and not normalize:
        normalize_files(output / "case.1-000000.tar", tmp_path / "rewritten", normalizer)
        assert read_normalized_flags(tmp_path / "rewritten") == {True}


def test_template_is_never_overwritten(slide_path, pixels, tmp_path):
    write_image(template := tmp_path / "case.1.patches.jpg", pixels)
    normalizer = Normalizer("reinhard", assume_stain="H&E").fit(template)
    with pytest.raises(OutputError, match="never overwritten"):
        extract_patches(slide_path, tmp_path, normalizer, overwrite=True)


def test_regions_are_never_overwritten(slide_path, normalizer, tmp_path):
    ring = [[0, 0], [600, 0], [600, 600], [0, 600], [0, 0]]
    (regions := tmp_path / "case.1.map.json").write_text(
        json.dumps({"type": "Polygon", "coordinates": [ring]})
    )
    with pytest.raises(OutputError, match="never overwritten"):
        extract_patches(slide_path, tmp_path, normalizer, regions=regions, save_maps=True, overwrite=True)


def test_version_2_file_reproduces_its_patches(read_patch_file, tmp_path):
    fixture, slide = FIXTURES / "patches-2.h5", FIXTURES / "v1/template.png"
    extract_patches(slide, tmp_path / "a.h5", coords=fixture, normalize=False)
    coords, images, _ = read_patch_file(fixture)
    assert read_statuses(fixture) == {2}
    assert np.array_equal(read_patch_file(tmp_path / "a.h5")[1], images)
    x, y = coords[0]
    assert np.array_equal(images[0], read_image(slide)[y : y + 32, x : x + 32])
