import pickle

import numpy as np
import openslide
import pytest
from hypothesis import given
from hypothesis import strategies as st
from openslide.deepzoom import DeepZoomGenerator
from PIL import Image

from isostain import NormalizedSlide, Normalizer
from isostain.errors import InputError


def test_reader_equals_openslide_followed_by_map(leica, stain_map):
    with NormalizedSlide(leica[0], stain_map) as slide, openslide.OpenSlide(leica[0]) as reference_slide:
        assert slide.level_dimensions == reference_slide.level_dimensions
        assert slide.level_downsamples == reference_slide.level_downsamples
        for name, value in slide.properties.items():
            assert float(value) == pytest.approx(float(reference_slide.properties[name])), name
        for factor in (0.5, 1, 3.9, 4, 100):
            assert slide.get_best_level_for_downsample(
                factor
            ) == reference_slide.get_best_level_for_downsample(factor)
        for level in (0, 1):
            expected = stain_map(np.asarray(reference_slide.read_region((2400, 1000), level, (200, 150))))
            np.testing.assert_array_equal(slide.read_region((2400, 1000), level, (200, 150)), expected)


def test_reader_measures_same_map_as_normalizer(slide_path, pixels):
    with NormalizedSlide(slide_path) as slide:
        expected = Normalizer().mapping(slide_path)(pixels[100:356, 300:556])
        np.testing.assert_array_equal(slide.read_region((300, 100), 0, (256, 256)).convert("RGB"), expected)
        assert slide.get_thumbnail((100, 100)).size == (100, 83)
        tiles = DeepZoomGenerator(slide, 256, 0, limit_bounds=True)
        np.testing.assert_array_equal(
            tiles.get_tile(tiles.level_count - 1, (0, 0)), slide.mapping(pixels[:256, :256])
        )


@pytest.fixture(scope="module", params=["synthetic", "dcgmm-spatial"])
def spatial_case(request, slide_path, pixels, spatial_map):
    """A spatial map, its result on the whole image, and the tolerance in 8-bit levels."""
    is_synthetic = request.param == "synthetic"
    mapping = spatial_map if is_synthetic else Normalizer(request.param).mapping(slide_path)
    assert mapping.margin
    return mapping, Image.fromarray(mapping(pixels)), 0 if is_synthetic else 1


@given(x=st.integers(-300, 1400), y=st.integers(-300, 1200))
def test_spatial_map_has_no_seams(slide_path, spatial_case, x, y):
    mapping, mapped_image, tolerance = spatial_case
    expected = Image.new("RGB", (200, 150), "white")
    expected.paste(mapped_image, (-x, -y))
    with NormalizedSlide(slide_path, mapping) as slide:
        region = slide.read_region((x, y), 0, (200, 150)).convert("RGB")
    assert np.abs(np.asarray(region, int) - expected).max() <= tolerance


def test_unsupported_levels_are_rejected(slide_path, spatial_map):
    with NormalizedSlide(slide_path, spatial_map) as slide:
        with pytest.raises(InputError, match="full resolution only"):
            slide.read_region((0, 0), 1, (8, 8))
        with pytest.raises(InputError, match="levels 0 to 1"):
            slide.read_region((0, 0), 2, (8, 8))


def test_pickling_preserves_map_and_mpp(slide_path, stain_map):
    with (
        NormalizedSlide(slide_path, stain_map, mpp=0.25, force_mpp=True) as slide,
        pickle.loads(pickle.dumps(slide)) as restored,
    ):
        assert restored.mpp == 0.25
        assert restored.read_region((5, 5), 0, (64, 64)) == slide.read_region((5, 5), 0, (64, 64))
