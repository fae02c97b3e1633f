import csv
import json
import subprocess
import sys

import numpy as np
import pytest
import shapely
import tifffile

from isostain import IsostainError, Normalizer, find_tissue
from isostain.io import write_image
from isostain.io.files.regions import read_regions
from isostain.phantom import phantom

SIZE, MPP = 1024, 1.0
Y, X = np.indices((SIZE, SIZE + 256))
RADIUS = np.hypot(Y - 500, X - 760)
RING, STROKE = (RADIUS < 400) & (RADIUS > 150), (X > 60) & (X < 200)


@pytest.fixture(scope="module")
def image():
    """A ring of tissue, beside a stroke of green pen."""
    sample = phantom(RING.shape, mpp=MPP, glass=0)
    background = np.where(STROKE[..., None], (40, 150, 110), sample.staining.white)
    return np.where(RING[..., None], sample.image, background).astype(np.uint8)


@pytest.fixture(scope="module")
def slide(image, tmp_path_factory):
    path = tmp_path_factory.mktemp("mask") / "case.tiff"
    options = {"tile": (256, 256), "resolutionunit": "centimeter", "metadata": None}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, resolution=(1e4 / MPP,) * 2, **options)
        tiff.write(image[::4, ::4], resolution=(2500 / MPP,) * 2, subfiletype=1, **options)
    return path


def test_areas_match_ground_truth_for_array_and_slide(image, slide):
    for tissue_mask in (find_tissue(image, mpp=MPP), find_tissue(slide)):
        assert tissue_mask.area_mm2 == pytest.approx(RING.sum() / 1e6, rel=0.03)
        assert tissue_mask.pen_area_mm2 == pytest.approx(STROKE.sum() / 1e6, rel=0.25)
        assert np.mean(np.isin(tissue_mask.kinds_at(X, Y), (1, 2)) == RING) > 0.985
        assert (tissue_mask.stain, tissue_mask.shape) == ("H&E", RING.shape)


def test_unknown_mpp_gives_mask_without_area(image):
    tissue_mask = find_tissue(image)
    assert tissue_mask.area_mm2 is None
    assert Normalizer().mapping(image, mask=tissue_mask.mask).status.measured


def test_background_only_image_has_no_tissue():
    tissue_mask = find_tissue(phantom((256, 256), glass=1).image, mpp=0.5)
    assert (tissue_mask.area_mm2, tissue_mask.stain, tissue_mask.geojson()["features"]) == (0, None, [])


def test_geojson_polygons_are_valid_and_preserve_holes(image, tmp_path):
    tissue_mask = find_tissue(image, mpp=MPP)
    tissue_mask.save(tmp_path / "tissue.geojson")
    features = json.loads((tmp_path / "tissue.geojson").read_text())["features"]
    assert all(shapely.geometry.shape(feature["geometry"]).is_valid for feature in features)
    regions = read_regions(tmp_path / "tissue.geojson")
    tissue = shapely.union_all([region.shape for region in regions if region.classification == "Tissue"])
    truth = shapely.Point(760.5, 500.5).buffer(400).difference(shapely.Point(760.5, 500.5).buffer(150))
    assert tissue.symmetric_difference(truth).area < 0.03 * truth.area
    with pytest.raises(IsostainError, match="exists"):
        tissue_mask.save(tmp_path / "tissue.geojson")
    with pytest.raises(IsostainError, match=r"\.geojson or \.png"):
        tissue_mask.save(tmp_path / "tissue.csv")


def test_tissue_command_reports_area_and_stain_per_input(slide, tmp_path):
    write_image(tmp_path / "glass.png", phantom((128, 128), glass=1).image)
    subprocess.run(
        [sys.executable, "-m", "isostain", "tissue", slide, "glass.png", "-o", "out"],
        cwd=tmp_path,
        check=True,
    )
    (table,) = (tmp_path / "out").glob("*.csv")
    rows = {row["status"]: row for row in csv.DictReader(table.read_text(encoding="utf-8-sig").splitlines())}
    assert float(rows["done"]["tissue_mm2"]) == pytest.approx(RING.sum() / 1e6, rel=0.03)
    assert (rows["done"]["stain"], rows["blank"]["stain"]) == ("H&E", "")
    assert {path.name for path in (tmp_path / "out").glob("case*")} == {
        "case.tissue.geojson",
        "case.tissue.png",
    }


@pytest.mark.parametrize("shape", [(600, 400), (300, 500), (37, 900), (672, 500), (9, 9)])
def test_mask_matches_source_aspect_ratio(shape):
    image = np.tile(phantom((128, 128), glass=0).image, (8, 8, 1))[: shape[0], : shape[1]]
    tissue_mask = find_tissue(image)
    assert np.divide(shape, max(shape)) * max(tissue_mask.mask.shape) == pytest.approx(
        tissue_mask.mask.shape, abs=0.5
    )
    assert Normalizer().mapping(image, mask=tissue_mask.mask).status == Normalizer().mapping(image).status
