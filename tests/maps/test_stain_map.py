import json
import pickle

import numpy as np
import pytest
from PIL import Image, ImageFilter

from isostain import FallbackWarning, IsostainError, Normalizer, StainMap
from isostain.errors import NoTissueError, UnmeasurableError
from isostain.maps.stain_map import Status, StatusKind
from isostain.phantom import LABORATORIES, phantom

SOURCE = phantom((256, 256), seed=2, staining=LABORATORIES["faded"]).image
COLORS = np.random.default_rng(0).integers(256, size=(200, 200, 3), dtype=np.uint8)


def compute_lut_accuracy(normalizer, image):
    method, source = normalizer.method, normalizer.measure(image)
    (function,) = method.match_transmittance([source.profile], normalizer.reference.profile)
    formula = method.make_color_function(function, source, normalizer.reference)
    tissue = image[image[..., 1] < 0.9 * source.white[1]]
    exact = np.rint(formula(tissue.T.astype(np.float32) / 255).T.clip(0, 1) * 255)
    return np.mean(np.abs(normalizer.mapping(image)(tissue[None])[0] - exact).max(axis=-1) <= 1)


@pytest.mark.parametrize("laboratory", LABORATORIES)
def test_lut_approximates_function(laboratory):
    assert (
        compute_lut_accuracy(Normalizer(), phantom((256, 256), staining=LABORATORIES[laboratory]).image)
        > 0.99
    )


def test_lut_approximates_function_on_real_tissue(data):
    paths = sorted([*data.glob("labs/*/*"), *data.glob("nuclei/monuseg/images/*")])[::3]
    fractions = [
        compute_lut_accuracy(Normalizer(), np.array(Image.open(path).convert("RGB"))) for path in paths
    ]
    # The LUT smooths the tone curve's knee at the black point, so the darkest tiles are less accurate.
    assert min(fractions) > 0.95 and np.mean(fractions) > 0.99
    # Very pale tissue gets the highest gain, so single tiles are less accurate.
    paths = sorted([*data.glob("paired-scanners/*/*"), *data.glob("nuclei/tnbc/images/*")])[::4]
    fractions += [
        compute_lut_accuracy(Normalizer(), np.array(Image.open(path).convert("RGB"))) for path in paths
    ]
    assert np.mean(fractions) > 0.99


def test_affine_function_is_interpolated_exactly():
    matrix = np.array([[0.7, 0.2, 0.0], [0.1, 0.5, 0.3], [0.0, 0.4, 0.9]])
    out = StainMap.from_function(lambda colors: matrix @ colors - 0.1)(COLORS / 255)
    np.testing.assert_allclose(out, (COLORS / 255 @ matrix.T - 0.1).clip(0, 1), atol=1e-6)


@pytest.mark.parametrize("count", [1, 2, 3, 255, 256, 257, 513])
@pytest.mark.parametrize("channels", [3, 4])
def test_partial_lut_maps_any_pixel_count(count, channels):
    pixels = np.random.default_rng(count).integers(256, size=(1, count, channels), dtype=np.uint8)
    out = StainMap.from_function(lambda colors: 1 - colors[::-1], only_for=pixels)(pixels)
    np.testing.assert_array_equal(out, np.dstack([255 - pixels[..., 2::-1], pixels[..., 3:]]))


def test_save_and_load_round_trip(tmp_path):
    mapping = Normalizer().mapping(SOURCE)
    mapping.save(tmp_path / "map.json")
    loaded = StainMap.load(tmp_path / "map.json")
    assert loaded.status == "measured"
    np.testing.assert_array_equal(loaded(COLORS / 255), mapping(COLORS / 255))


def test_loaded_fallback_warns_with_reason(tmp_path):
    Normalizer().mapping(SOURCE[..., [1, 1, 1]]).save(tmp_path / "map.json")
    with pytest.warns(FallbackWarning, match="grayscale"):
        np.testing.assert_array_equal(StainMap.load(tmp_path / "map.json")(COLORS), COLORS)


def test_cube_file_matches_in_pillow(tmp_path):
    mapping = Normalizer().mapping(SOURCE)
    mapping.save_cube(tmp_path / "map.cube")
    header, *rows = (tmp_path / "map.cube").read_text().splitlines()
    assert header == "LUT_3D_SIZE 37"
    pillow_output = Image.fromarray(SOURCE).filter(
        ImageFilter.Color3DLUT(37, np.loadtxt(rows).ravel().tolist())
    )
    assert np.abs(np.asarray(pillow_output).astype(int) - mapping(SOURCE)).mean() < 0.6


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"version": 3}, "newer"),
        ({"kind": None}, "damaged"),
        ({"kind": "other"}, "damaged"),
        ({"table": "AAAA"}, "damaged"),
        ({"nodes": 5}, "damaged"),
        ({"format": "x"}, "not a"),
    ],
)
def test_damaged_and_newer_maps_are_rejected(tmp_path, change, cause):
    path = tmp_path / "map.json"
    Normalizer().mapping(SOURCE).save(path)
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(IsostainError, match=cause):
        StainMap.load(path)


def test_spatial_map_cannot_be_saved(tmp_path):
    mapping = Normalizer("dcgmm-spatial").mapping(SOURCE)
    for save in (mapping.save, mapping.save_cube):
        with pytest.raises(IsostainError, match="no table"):
            save(tmp_path / "map")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("kind", StatusKind)
@pytest.mark.parametrize("reason", ["measured", NoTissueError.REASON, "reworded"])
def test_status_kind_is_stored_independently_of_text(tmp_path, kind, reason):
    StainMap(status=Status(reason, kind)).save(tmp_path / "map.json")
    status = pickle.loads(pickle.dumps(StainMap.load(tmp_path / "map.json").status))
    assert status == reason
    assert status.kind is kind
    assert (status.measured, status.blank) == (kind == "measured", kind == "blank")


def test_status_kind_depends_on_error_type():
    assert Status.from_error(NoTissueError("reworded")).blank
    assert Status.from_error(UnmeasurableError(NoTissueError.REASON)).kind == "fallback"
