import gzip
import json

import numpy as np
import pytest
import shapely
from hypothesis import given
from hypothesis import strategies as st
from skimage import measure

from isostain.errors import InputError
from isostain.io.files.regions import Region, Regions, find_regions_file, read_regions, resolve_regions


def make_square(x, y, size):
    return [[x, y], [x + size, y], [x + size, y + size], [x, y + size], [x, y]]


def make_feature(geometry_type, coordinates, **properties):
    geometry = {"type": geometry_type, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": {"objectType": "annotation", **properties}}


RING = make_feature(
    "Polygon",
    [make_square(0, 0, 10), make_square(2, 2, 4)],
    name="Zoë",
    classification={"name": "Tumor", "color": [1, 2, 3]},
)


def write_and_read_regions(tmp_path, content):
    (tmp_path / "roi.geojson").write_text(json.dumps(content))
    return read_regions(tmp_path / "roi.geojson")


def test_read_regions_keeps_polygon_annotations_with_holes_and_classes(tmp_path):
    features = [
        make_feature("LineString", [[0, 0], [5, 5]]),
        RING,
        make_feature("Polygon", [make_square(1, 1, 1)], objectType="cell"),
        make_feature("Polygon", [make_square(1, 1, 1)], objectType="tmaCore", isMissing=True),
        make_feature(
            "MultiPolygon",
            [[make_square(20, 0, 2)], [make_square(30, 0, 3)]],
            classification={"names": ["A", "B"]},
        ),
        make_feature("Polygon", [[[0, 0], [4, 4], [4, 0], [0, 4], [0, 0]]]),  # self-intersecting
    ]
    regions = write_and_read_regions(tmp_path, {"type": "FeatureCollection", "features": features})
    actual = [(region.shape.area, region.name, region.classification) for region in regions]
    assert actual == [(84, "Zoë", "Tumor"), (13, "", "A: B"), (8, "", "")]
    assert regions.contains([1, 5, 21, 25], [8, 5, 1, 1]).tolist() == [True, False, True, False]


@pytest.mark.parametrize("content", [RING, [RING], RING["geometry"]], ids=["feature", "list", "geometry"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_geojson_structure_encoding_and_compression_give_same_area(content, encoding, tmp_path):
    text = json.dumps(content, ensure_ascii=False).encode(encoding)
    (tmp_path / "a.geojson").write_bytes(text)
    (tmp_path / "a.geojson.gz").write_bytes(gzip.compress(text))
    assert [read_regions(path).union.shape.area for path in tmp_path.iterdir()] == [84, 84]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ([], "no annotation with an area"),
        (make_feature("Point", [1, 2]), "no annotation with an area"),
        ({"shapes": []}, "has no type"),
        ([1, 2], "not GeoJSON"),
        (make_feature("Polygon", [[[0, 0], [1, 1]]]), "not GeoJSON"),
        (make_feature("Polygon", [[[0, 0], [1, float("nan")], [1, 0], [0, 0]]]), "not a number"),
    ],
)
def test_invalid_geojson_error_names_cause(content, message, tmp_path):
    with pytest.raises(InputError, match=message):
        write_and_read_regions(tmp_path, content)


def test_regions_are_clipped_to_image_and_rejected_if_outside():
    regions = Regions([Region(shapely.box(-5, 0, 5, 10)), Region(shapely.box(50, 0, 60, 10))])
    assert [region.shape.area for region in resolve_regions(regions, 55, 20)] == [50, 50]
    with pytest.raises(InputError, match=r"region 2 .* outside the image of 50 × 20"):
        resolve_regions(regions, 50, 20)


@given(st.integers(0, 10**6), st.floats(0.5, 7))
def test_mask_matches_scikit_image_at_any_downsample(seed, downsample):
    triangles = np.random.default_rng(seed).uniform(-20, 120, (2, 3, 2))
    mask = Regions(Region(shapely.Polygon(triangle)) for triangle in triangles).mask((20, 30), downsample)
    centers = (np.indices((20, 30))[::-1].reshape(2, -1).T + 0.5) * downsample
    assert np.array_equal(
        mask.ravel(), np.any([measure.points_in_poly(centers, triangle) for triangle in triangles], axis=0)
    )


def test_point_on_shared_border_belongs_to_one_region():
    quadrants = [Region(shapely.box(x, y, x + 5, y + 5)) for x in (0, 5) for y in (0, 5)]
    assert (sum(region.contains(*np.indices((10, 10))) for region in quadrants) == 1).all()


def test_regions_file_is_found_in_directory_by_input_name(tmp_path):
    (tmp_path / "lab").mkdir()
    files = {
        "/scans/lab/a.svs": "lab/a.geojson",
        "a.svs": "a.svs.geojson",
        "lab/b.1.ome.tif": "b.1.geojson.gz",
    }
    for file in files.values():
        (tmp_path / file).touch()
    assert {name: find_regions_file(tmp_path, name) for name in files} == {
        name: tmp_path / file for name, file in files.items()
    }
    with pytest.raises(InputError, match=r"no c\.geojson in"):
        find_regions_file(tmp_path, "c.svs")
