"""Coordinates are in the stored frame, and outputs display as their inputs do."""

import json

import numpy as np
import openslide
import pytest
import shapely
import tifffile
from PIL import Image, ImageOps

from isostain import NormalizedSlide, StainMap, find_tissue, normalize_slide, segment_nuclei, segment_slide
from isostain.evaluation import find_cases
from isostain.evaluation.case_pixels import read_case_pixels, read_matching_pixels
from isostain.evaluation.segmenters import read_annotated_case
from isostain.io import open_slide, read_image, read_stored_image, write_image
from isostain.phantom import phantom

RGB = phantom((256, 512)).image


def write_slide(path, orientation):
    tifffile.imwrite(path, RGB, tile=(128, 128), compression="jpeg", extratags=[(274, "H", 1, orientation)])
    return path


def read_with_openslide(path):
    with openslide.OpenSlide(path) as slide:
        return np.asarray(slide.read_region((0, 0), 0, slide.dimensions).convert("RGB"))


@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".webp", ".bmp"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_written_image_keeps_display_orientation(tmp_path, suffix, orientation):
    exif, source, output = Image.Exif(), tmp_path / "source.png", tmp_path / f"output{suffix}"
    exif[274] = orientation
    Image.fromarray(RGB[:48, :80]).save(source, exif=exif)
    pixels, source_orientation = read_stored_image(source)
    np.testing.assert_array_equal(pixels, RGB[:48, :80])
    write_image(output, pixels, orientation=source_orientation, normalized=True)
    with Image.open(output) as image:
        assert np.abs(np.asarray(ImageOps.exif_transpose(image), float) - read_image(source)).mean() < 3
    assert np.abs(read_matching_pixels(output, read_case_pixels(source)) - pixels.astype(float)).mean() < 3


@pytest.mark.parametrize("name", ["out.ome.tif", "out.svs"])
@pytest.mark.parametrize("compression", ["jpeg", "jpeg-small", "lossless"])
def test_pyramid_and_source_have_same_orientation_in_openslide(tmp_path, name, compression):
    source = write_slide(tmp_path / "source.tif", 6)
    normalize_slide(source, tmp_path / name, StainMap(), compression=compression)
    assert np.abs(read_with_openslide(tmp_path / name) - read_with_openslide(source).astype(float)).mean() < 3
    with open_slide(tmp_path / name) as slide:
        assert slide.orientation == (1 if compression == "lossless" else 6)


def test_normalized_slide_uses_openslide_coordinates(tmp_path):
    source = write_slide(tmp_path / "source.tif", 6)
    with NormalizedSlide(source, StainMap()) as slide:
        region = slide.read_region((0, 0), 0, slide.dimensions).convert("RGB")
    np.testing.assert_allclose(region, read_with_openslide(source), atol=2)


def test_orientation_tag_does_not_change_slide_coordinates(tmp_path):
    regions = tmp_path / "regions.geojson"
    geometry = shapely.geometry.mapping(shapely.box(300, 0, 512, 256))
    regions.write_text(json.dumps({"type": "Feature", "geometry": geometry, "properties": {}}))
    for orientation in (1, 6):
        source = write_slide(tmp_path / f"{orientation}.svs", orientation)
        assert segment_slide(source, tmp_path / str(orientation), mpp=0.5, regions=regions).total
        find_tissue(source).save(tmp_path / f"{orientation}.tissue.geojson")
    for suffix in (".csv", ".geojson", ".tissue.geojson"):
        assert (tmp_path / f"6{suffix}").read_bytes() == (tmp_path / f"1{suffix}").read_bytes()
    assert read_stored_image(tmp_path / "6.overlay.png")[1] == 6


@pytest.mark.parametrize("suffix", [".png", ".tif"])
def test_orientation_tag_does_not_change_image_coordinates(tmp_path, suffix):
    write_image(source := tmp_path / "images" / f"a{suffix}", RGB, orientation=6)
    expected = segment_nuclei(RGB, mpp=0.5).labels
    segment_nuclei(source, mpp=0.5).save(tmp_path / "a")
    with Image.open(tmp_path / "a.labels.tif") as labels:
        np.testing.assert_array_equal(labels, expected)
    assert read_image(tmp_path / "a.overlay.png").shape == read_image(source).shape
    assert find_tissue(source).geojson() == find_tissue(RGB).geojson()
    write_image(tmp_path / "masks/a.png", expected.astype(np.uint16))
    (case,) = find_cases(source, masks=tmp_path / "masks")
    np.testing.assert_array_equal(read_annotated_case(case)[0], RGB)
