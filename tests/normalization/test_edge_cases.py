"""Edge cases of image content, tested with every method."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage
from skimage.color import rgb2lab

from isostain import FallbackWarning, IsostainError, Normalizer
from isostain.methods import METHODS
from isostain.phantom import LABORATORIES, Staining, phantom

SHAPE = (256, 256)
TEMPLATE = phantom(SHAPE, seed=1)
SOURCE = phantom(SHAPE, seed=2, staining=LABORATORIES["blue"])
PENS = {"green": (30, 140, 110), "blue": (20, 45, 150), "red": (200, 20, 25), "black": (8, 8, 8)}


@pytest.fixture(scope="module", params=METHODS)
def normalizer(request):
    return Normalizer(request.param).fit(TEMPLATE.image)


def compute_delta_e(image, other_image):
    return np.linalg.norm(rgb2lab(image) - rgb2lab(other_image), axis=-1)


def compute_hue(image):
    """Return the CIELAB hue in degrees, rising from blue (−70) through purple (−45) and pink (−15) to red (20)."""
    lab = rgb2lab(image)
    return np.degrees(np.arctan2(lab[..., 2], lab[..., 1]))


def transform_without_warnings(normalizer, image):
    with warnings.catch_warnings(action="ignore", category=FallbackWarning):
        return normalizer.transform(image)


def read_rgb(path):
    return np.array(Image.open(path).convert("RGB"))


@pytest.mark.parametrize("laboratory", ["blue", "red", "faded", "dark"])
def test_normalization_reduces_color_distance_to_template(normalizer, laboratory):
    source = phantom(SHAPE, seed=1, staining=LABORATORIES[laboratory]).image
    before, after = (
        compute_delta_e(image, TEMPLATE.image).mean() for image in (source, normalizer.transform(source))
    )
    # ruifrok cannot change a stain's color, only its concentration.
    assert after < (0.8 if normalizer.name == "ruifrok" else 0.4) * before


@pytest.mark.parametrize(
    "image",
    [
        np.full((64, 64, 3), 255, np.uint8),
        np.zeros((64, 64, 3), np.uint8),
        phantom(SHAPE, glass=1).image,
        np.array([[[150, 80, 160]]], np.uint8),
    ],
    ids=["white", "black", "background", "one pixel"],
)
def test_blank_image_is_unchanged_and_rejected_as_template(normalizer, image):
    out = normalizer.transform(image)  # a warning would fail the test
    assert out is not image
    np.testing.assert_array_equal(out, image)
    assert "too little tissue" in normalizer.mapping(image).status
    with pytest.raises(IsostainError, match=r"template.*too little tissue"):
        Normalizer(normalizer.name).fit(image)


@pytest.mark.parametrize("background_fraction", [0.3, 0.9, 0.99])
def test_background_maps_to_source_or_template_white_point(normalizer, background_fraction):
    source = phantom(SHAPE, seed=3, staining=LABORATORIES["faded"], glass=background_fraction)
    mapping = normalizer.mapping(source.image)
    assert mapping.status.measured
    background = mapping(source.image)[source.glass]
    white_points = [np.array(sample.staining.white, np.uint8) for sample in (source, TEMPLATE)]
    assert min(compute_delta_e(background, white).mean() for white in white_points) < 3


@pytest.mark.parametrize("laboratory", LABORATORIES)
def test_eosin_only_image_keeps_eosin_hue(normalizer, laboratory):
    source = phantom(SHAPE, staining=replace(LABORATORIES[laboratory], hematoxylin_strength=0))
    stained = source.concentrations[..., 1] > np.median(source.concentrations[..., 1])
    nuclear_hue = np.median(compute_hue(TEMPLATE.image[TEMPLATE.labels > 0]))
    assert np.percentile(compute_hue(normalizer.transform(source.image)[stained]), 5) > nuclear_hue + 15


@pytest.mark.parametrize("density", [0, 0.05])
def test_collagen_keeps_eosin_hue_at_low_nuclear_density(normalizer, density):
    source = phantom(SHAPE, seed=4, density=density, staining=LABORATORIES["red"])
    hematoxylin, eosin = np.moveaxis(source.concentrations, -1, 0)
    collagen = (eosin > np.percentile(eosin, 80)) & (hematoxylin < 0.2 * eosin)
    nuclear_hue = np.median(compute_hue(TEMPLATE.image[TEMPLATE.labels > 0]))
    assert np.percentile(compute_hue(normalizer.transform(source.image)[collagen]), 5) > nuclear_hue + 15


def test_blood_keeps_red_or_pink_hue(normalizer):
    image = SOURCE.image.copy()
    image[100:140, 100:140] = (190, 40, 70)
    assert compute_hue(normalizer.transform(image)[120, 120]) > -20


@pytest.mark.parametrize("mark", [*PENS, "fold"])
def test_pen_and_folds_do_not_bias_measurement(normalizer, mark):
    adjacent = phantom((256, 128), seed=5, staining=SOURCE.staining, glass=0).image / 255
    marked = adjacent**4 * 255 if mark == "fold" else adjacent * PENS[mark]
    out = normalizer.transform(np.hstack([SOURCE.image, marked.astype(np.uint8)]))
    assert compute_delta_e(out[:, :256], normalizer.transform(SOURCE.image)).mean() < 2.5


@pytest.mark.parametrize("illumination", [(1, 0.88, 0.65), (1, 0.9, 0.97), (0.8, 0.9, 1), (0.4, 0.4, 0.4)])
def test_output_is_invariant_to_illumination(normalizer, illumination):
    illuminated = np.rint(SOURCE.image * illumination).astype(np.uint8)
    assert compute_delta_e(normalizer.transform(illuminated), normalizer.transform(SOURCE.image)).mean() < 2.5


def test_white_padding_does_not_bias_white_point():
    dark, normalizer = phantom(SHAPE, seed=2, staining=LABORATORIES["dark"], glass=0.3).image, Normalizer()
    padded = np.pad(dark, [(0, 64), (0, 0), (0, 0)], constant_values=255)
    assert compute_delta_e(normalizer.transform(padded)[:256], normalizer.transform(dark)).mean() < 1


def test_faded_biopsy_on_large_background_is_measured():
    faded = phantom(SHAPE, staining=Staining(hematoxylin_strength=0.3, eosin_strength=0.3)).image
    assert (
        Normalizer()
        .mapping(np.pad(faded, [(0, 1500), (0, 1500), (0, 0)], constant_values=246))
        .status.measured
    )


def test_blue_ink_color_is_preserved(normalizer):
    image = SOURCE.image.copy()
    image[:20, :20] = (40, 70, 120)
    assert compute_delta_e(normalizer.transform(image)[5, 5], image[5, 5]) < 5


def test_noise_gain_is_bounded_on_uniform_image(normalizer):
    image = (np.random.default_rng(0).normal(0, 1.5, (*SHAPE, 3)) + np.array([150, 110, 170])).astype(
        np.uint8
    )
    assert transform_without_warnings(normalizer, image).std(axis=(0, 1)).max() < 8 * 1.5


def test_template_maps_to_itself(normalizer):
    assert np.abs(normalizer.transform(TEMPLATE.image).astype(int) - TEMPLATE.image).max() <= 1


def test_output_is_independent_of_worker_count_on_read_only_input(normalizer):
    image = np.tile(SOURCE.image, (3, 2, 1))
    image.flags.writeable = False
    serial, threaded = (
        Normalizer(normalizer.name, workers=n).fit(TEMPLATE.image).transform(image) for n in (1, 4)
    )
    np.testing.assert_array_equal(serial, threaded)


def iter_unsupported_images():
    dab = Staining(hematoxylin=(0.27, 0.57, 0.78), eosin=(0.65, 0.70, 0.29), eosin_strength=0.4)
    fluorescence = (np.tanh(SOURCE.concentrations[..., [1, 1, 0]] ** 4) * [60, 220, 255]).astype(np.uint8)
    yield phantom(SHAPE, staining=dab).image, "DAB"
    yield fluorescence, "fluorescence"
    yield TEMPLATE.image[..., ::-1], "swapped"
    yield TEMPLATE.image[..., [1, 1, 1]], "grayscale"
    yield (TEMPLATE.image * (np.array(PENS["green"]) / 255)).astype(np.uint8), "pen"
    yield TEMPLATE.image.astype(np.uint16), "fewer bits"
    yield TEMPLATE.image.astype(np.uint16) * 16, "fewer bits"
    yield TEMPLATE.image.astype(np.uint16) * 64, "fewer bits"


@pytest.mark.parametrize(
    ("image", "cause"),
    list(iter_unsupported_images()),
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_image_is_unchanged_and_warns_with_cause(normalizer, image, cause):
    with pytest.warns(FallbackWarning, match=cause):
        np.testing.assert_array_equal(normalizer.transform(image), image)


def test_real_h_and_e_images_are_all_measured(normalizer, data):
    paths = [*data.glob("labs/*/*"), *data.glob("nuclei/*/images/*"), *data.glob("protocols/*/[BC][04].png")]
    paths = sorted(paths)[:: 1 if normalizer.name == "dcgmm" else 6]  # the screening is the same for all
    assert {path: status for path in paths if not (status := normalizer.mapping(path).status).measured} == {}


@pytest.mark.parametrize("kind", ["black", "pen_only", "ihc_dab", "bgr_swapped"])
def test_real_tiles_without_h_and_e_are_unchanged(normalizer, data, kind):
    for path in (data / "awkward" / kind).iterdir():
        np.testing.assert_array_equal(transform_without_warnings(normalizer, read_rgb(path)), read_rgb(path))
        assert normalizer.mapping(path).status.kind == "fallback"


def test_real_near_blank_tiles_keep_background_without_warning(normalizer, data):
    for path in data.glob("awkward/*blank/*"):
        image, white = read_rgb(path), np.array(TEMPLATE.staining.white, np.uint8)
        out = normalizer.transform(image)  # a warning would fail the test
        background = np.median(out, axis=(0, 1)).astype(np.uint8)
        assert np.array_equal(out, image) or compute_delta_e(background, white) < 2, path.name


def test_real_collagen_hue_and_fat_lightness_are_preserved(normalizer, data):
    (collagen,), (fat,) = (
        map(read_rgb, (data / "awkward" / kind).iterdir()) for kind in ("mostly_eosin", "fat")
    )
    pink = (compute_hue(collagen) > 0) & (rgb2lab(collagen)[..., 1] > 30)
    nuclear_hue = np.median(compute_hue(TEMPLATE.image[TEMPLATE.labels > 0]))
    assert np.percentile(compute_hue(normalizer.transform(collagen)[pink]), 5) > nuclear_hue + 15
    vacuoles = fat.min(axis=-1) > 238
    white_points = [
        np.median(fat[vacuoles], axis=0).astype(np.uint8),
        np.array(TEMPLATE.staining.white, np.uint8),
    ]
    noise = compute_delta_e(fat[vacuoles], white_points[0]).mean()
    assert (
        min(compute_delta_e(normalizer.transform(fat)[vacuoles], white).mean() for white in white_points)
        < noise + 1
    )


def test_real_slide_with_sparse_dab_is_classified_as_dab(data):
    assert "DAB" in Normalizer().mapping(data / "slides" / "luna-at2-jp2k33003.svs").status


def test_faint_edge_of_real_pen_stroke_is_excluded_from_measurement(data):
    image, normalizer = (
        read_rgb(data / "awkward" / "pen_on_tissue" / "histolab_tcga-green-pen.png"),
        Normalizer(),
    )
    red, green, _ = np.moveaxis(ndimage.gaussian_filter(image.astype(float), (5, 5, 0)), -1, 0)
    pen_free = ~ndimage.binary_dilation((red < green + 5) & (green < 170), iterations=35)
    assert (
        compute_delta_e(normalizer.transform(image), normalizer.transform(image, mask=pen_free))[
            pen_free
        ].mean()
        < 2.5
    )
