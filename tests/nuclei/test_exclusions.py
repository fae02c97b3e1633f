import numpy as np
import pytest
from typer.testing import CliRunner

from isostain import FallbackWarning, find_tissue, segment_nuclei, segment_slide
from isostain.cli import app
from isostain.cohort import read_manifest
from isostain.io import write_image
from isostain.phantom import phantom
from isostain.tissue.classes import BACKGROUND, BLUR, FOLD, PEN, TISSUE
from isostain.tissue.mask import TissueMask

IMAGE = phantom((192, 400), glass=0, seed=1).image
STRIPES = [TISSUE, PEN, FOLD, BLUR, BACKGROUND]
STRIPE_WIDTH, STRIPE_MM2 = 80, 192 * 80 / 4e6


def mock_stripes(monkeypatch, classes):
    """Replace the tissue mask of `IMAGE` by equal vertical stripes of `classes`."""
    tissue = TissueMask(np.array([classes], np.uint8), IMAGE.shape[:2], 0.5, np.full(3, 255.0), "H&E", IMAGE)
    tissue = tissue.match_aspect_ratio()
    monkeypatch.setattr("isostain.nuclei.scaled_reader.find_tissue", lambda *_, **__: tissue)


@pytest.mark.parametrize("tiled", [False, True])
@pytest.mark.parametrize("kept_index", [0, 1, 2, 3])
def test_only_searched_area_is_counted(tiled, kept_index, force_tiling, monkeypatch):
    if tiled:
        force_tiling()
    mock_stripes(monkeypatch, STRIPES)
    keep = {
        name: index == kept_index for index, name in enumerate(["keep_pen", "keep_folds", "keep_blur"], 1)
    }
    nuclei = segment_nuclei(IMAGE, mpp=0.5, **keep)
    (summary,) = nuclei.summary
    searched_stripes = {0, kept_index}
    assert set(nuclei.measurements.x_px // STRIPE_WIDTH) == searched_stripes
    assert summary.tissue_mm2 == pytest.approx(3 * STRIPE_MM2)
    assert summary.searched_mm2 == pytest.approx(len(searched_stripes) * STRIPE_MM2)
    assert (summary.pen_mm2, summary.fold_mm2, summary.blur_mm2) == pytest.approx(
        [0 if is_kept else STRIPE_MM2 for is_kept in keep.values()]
    )
    assert summary.nuclei_per_mm2 == pytest.approx(nuclei.count / summary.searched_mm2)
    assert nuclei.probability[:, 260:300].any() == keep["keep_blur"]


def test_tissue_area_equals_that_of_find_tissue(synthetic, write_slide, force_tiling, tmp_path):
    expected = find_tissue(synthetic.image, mpp=0.5).area_mm2
    assert segment_nuclei(synthetic.image, mpp=0.5).summary[0].tissue_mm2 == pytest.approx(expected)
    force_tiling()
    path = write_slide(tmp_path / "case.svs", synthetic.image, 0.5)
    assert segment_slide(path, tmp_path / "case.csv").summary[0].tissue_mm2 == pytest.approx(
        find_tissue(path).area_mm2
    )


def test_wholly_blurred_source_names_the_option(write_slide, tmp_path, monkeypatch):
    mock_stripes(monkeypatch, [BLUR] * 5)
    with pytest.warns(FallbackWarning, match="blur excludes 0.0192 mm², so pass --keep-blur"):
        assert segment_nuclei(IMAGE, mpp=0.5).summary[0].nuclei_per_mm2 is None
    path = write_slide(tmp_path / "case.svs", IMAGE, 0.5)
    with pytest.warns(FallbackWarning, match="keep_blur=True"):
        assert segment_slide(path, tmp_path / "a.csv").total == 0
    result = segment_slide(path, tmp_path / "b.csv", keep_blur=True)
    assert result.total > 0 and result.fallback is None


def test_command_reports_exclusions_and_records_options(tmp_path, monkeypatch):
    mock_stripes(monkeypatch, STRIPES)
    write_image(tmp_path / "a.tif", IMAGE, mpp=0.5)
    command = ["nuclei", str(tmp_path / "a.tif"), "-o", str(tmp_path / "out"), "--workers", "1"]
    output = CliRunner().invoke(app, [*command, "--keep-folds"]).output
    assert "Excluded for blur: 0.00384 mm² (see --keep-blur)" in output and "--keep-folds" not in output
    (row,) = read_manifest(tmp_path / "out", "nuclei").rows.values()
    assert (row.details["fold_mm2"], row.details["blur_mm2"]) == (0, STRIPE_MM2)
    result = CliRunner().invoke(app, command)
    assert result.exit_code and "keep_folds was True" in f"{result.output}{result.exception}"
