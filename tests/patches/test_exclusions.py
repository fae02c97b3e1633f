import numpy as np
import pytest
from typer.testing import CliRunner

from isostain import extract_patches
from isostain.cli import app
from isostain.tissue.classes import BACKGROUND, BLUR, FOLD, PEN, TISSUE
from isostain.tissue.mask import TissueMask


@pytest.fixture
def classes(monkeypatch, pixels):
    """The slide's mask, with 10 × 10 samples per patch of 128. Only the first row of patches has tissue."""
    classes = np.full((60, 70), BACKGROUND, np.uint8)
    classes[:10] = TISSUE
    classes[:1, 10:20] = PEN
    classes[:3, 20:30] = FOLD
    classes[:2, 30:40] = BLUR  # 20% is under the limit
    classes[:2, 40:50], classes[2:3, 40:50] = BLUR, FOLD  # 30% together
    classes[:10, 50:60] = BLUR

    def find_tissue(*_, **__):
        return TissueMask(classes, pixels.shape[:2], 0.5, np.full(3, 255.0), "H&E", pixels)

    monkeypatch.setattr("isostain.patches.tiling.find_tissue", find_tissue)
    return classes


@pytest.mark.parametrize(
    ("options", "expected_columns", "expected_counts"),
    [
        ({}, [0, 3, 6], [1, 1, 2]),
        ({"keep_pen": True}, [0, 1, 3, 6], [0, 1, 2]),
        ({"keep_folds": True}, [0, 2, 3, 4, 6], [1, 0, 1]),
        ({"keep_blur": True}, [0, 3, 4, 5, 6], [1, 1, 0]),
    ],
)
def test_artifacts_exclude_patches_unless_kept(
    classes, slide_path, read_patch_file, tmp_path, options, expected_columns, expected_counts
):
    (row,) = extract_patches(slide_path, tmp_path / "a.h5", size=128, coords_only=True, **options).rows
    assert (read_patch_file(tmp_path / "a.h5")[0][:, 0] // 128).tolist() == expected_columns
    assert [row.details[f"excluded_{name}_patches"] for name in ("pen", "fold", "blur")] == expected_counts


def test_dataset_excludes_and_counts_patches(classes, slide_path):
    from isostain.torch import SlidePatches

    dataset = SlidePatches(slide_path, size=128, normalize=False, keep_blur=True)
    assert (len(dataset), dataset.excluded_counts) == (5, [{"pen": 1, "fold": 1, "blur": 0}])


def test_wholly_blurred_slide_fails_unless_coords_are_given(classes, slide_path, tmp_path):
    classes[:10] = BLUR
    (row,) = extract_patches(slide_path, tmp_path / "a.h5", size=128, coords_only=True).rows
    assert row.status == "failed"
    assert "blur excludes 7 of 7 candidate patches, so pass --keep-blur" in row.reason
    extract_patches(slide_path, tmp_path / "b.h5", size=128, coords_only=True, keep_blur=True)
    (row,) = extract_patches(slide_path, tmp_path / "c.h5", coords=tmp_path / "b.h5", coords_only=True).rows
    assert row.details["patches"] == 7


def test_command_reports_exclusions_and_records_options(classes, slide_path, tmp_path):
    command = [
        "patches",
        str(slide_path),
        "-o",
        str(tmp_path),
        "--size",
        "128",
        "--coords-only",
        "--workers",
        "1",
    ]
    assert "Excluded for blur: 2 patches (see --keep-blur)" in CliRunner().invoke(app, command).output
    result = CliRunner().invoke(app, [*command, "--keep-blur"])
    assert result.exit_code and "keep_blur was False" in f"{result.output}{result.exception}"
