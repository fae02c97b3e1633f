import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import color

from isostain import IsostainError
from isostain.evaluation import (
    clipped_share,
    colour_spread,
    delta_e,
    find_regions,
    glass_drift,
    median_colour,
    nmi,
    structure_kept,
    variation,
)
from isostain.phantom import LABORATORIES, phantom

seeds, sizes = st.integers(0, 10**6), st.integers(3, 24)


def make_noise_image(seed, height, width):
    rng = np.random.default_rng(seed)
    mask = rng.random((height, width)) < 0.4
    mask[0, 0] = True
    return rng.integers(0, 256, (height, width, 3), np.uint8), mask


@given(seeds, sizes, sizes)
def test_nmi_and_median_color_match_numpy_and_skimage(seed, height, width):
    image, mask = make_noise_image(seed, height, width)
    mean = image.mean(axis=2)
    assert nmi(image, mask) == pytest.approx(np.median(mean[mask]) / np.percentile(mean, 95))
    expected = color.rgb2lab(np.median(image[mask], axis=0) / 255)
    assert median_colour(image, mask) == pytest.approx(expected, abs=0.02)


@given(seeds, sizes, sizes)
def test_structure_equals_gradient_correlation(seed, height, width):
    before = make_noise_image(seed, height, width)[0]
    after = before // 2 + make_noise_image(seed + 1, height, width)[0] // 4
    sums = (image.sum(axis=2, dtype=float) for image in (before, after))
    old, new = (np.append(s[2:] - s[:-2], s[:, 2:] - s[:, :-2]) for s in sums)
    norms = np.linalg.norm(old), np.linalg.norm(new)
    assert structure_kept(before, after) == pytest.approx((old @ new / np.prod(norms), norms[1] / norms[0]))


def test_uniform_gray_has_unit_nmi_and_zero_structure():
    image, mask = make_noise_image(0, 20, 20)
    gray = np.full_like(image, 128)
    assert nmi(gray, mask) == 1
    assert structure_kept(image, gray) == (0, 0)
    assert structure_kept(image, 255 - image) == pytest.approx((-1, 1))


def test_nmi_is_independent_of_dtype_and_layout():
    image, mask = make_noise_image(0, 20, 20)
    opaque = np.dstack([image, np.full(mask.shape, 255, np.uint8)])
    for variant in (image / 255, image.astype(np.uint16) * 257, opaque, np.asfortranarray(image)):
        assert nmi(variant, mask * 7) == nmi(image, mask)


def test_empty_mask_returns_nan_and_shape_mismatch_raises():
    image, mask = make_noise_image(0, 8, 8)
    assert np.isnan(
        [nmi(image, mask & False), nmi(image * 0, mask), *median_colour(image, mask & False)]
    ).all()
    assert np.isnan([*variation([0.5, np.nan]), *structure_kept(image * 0, image)]).all()
    with pytest.raises(IsostainError, match="does not match"):
        nmi(image, mask[1:])
    with pytest.raises(IsostainError, match="same size"):
        structure_kept(image, image[1:])


def test_variation_uses_sample_standard_deviation():
    assert variation([1, 2, 3, np.nan]) == (1, 0.5)


def test_spread_decomposes_into_within_and_between_groups():
    colors = [[0, 3, 0], [0, -3, 0], [8, 0, 3], [8, 0, -3], [np.nan] * 3]
    assert colour_spread(colors, list("aabbc")) == pytest.approx((3, 4))


def test_background_drift_uses_closer_of_original_and_white_point():
    before, after = (np.full((4, 4, 3), level, np.uint8) for level in ((240, 240, 240), (250, 230, 240)))
    background = np.ones((4, 4), bool)
    expected = color.deltaE_cie76(color.rgb2lab(before), color.rgb2lab(after)).mean()
    assert glass_drift(before, after, background) == pytest.approx(expected, abs=0.02)
    assert glass_drift(before, after, background, white=(250, 230, 240)) == 0
    assert glass_drift(before, before, background, white=(250, 230, 240)) == 0


def test_only_newly_clipped_pixels_are_counted():
    before = np.array([[[255, 9, 9], [9, 9, 9], [9, 9, 9], [9, 9, 9]]], np.uint8)
    after = np.array([[[255, 9, 9], [9, 0, 9], [9, 9, 255], [1, 9, 254]]], np.uint8)
    assert clipped_share(before, after) == 0.5


def test_delta_e_matches_skimage_on_multiple_bands():
    first, second = make_noise_image(0, 300, 300)[0], make_noise_image(1, 300, 300)[0]
    expected = color.deltaE_ciede2000(color.rgb2lab(first), color.rgb2lab(second)).mean()
    assert delta_e(first, second) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize("lab", ["classic", "faded", "dark"])
@pytest.mark.parametrize("mpp", [0.5, None])
def test_regions_match_phantom_ground_truth(lab, mpp):
    sample = phantom((254, 301), staining=LABORATORIES[lab])
    regions = find_regions(sample.image, mpp=mpp)
    assert min(region.mean() for region in regions) > 0.03
    assert (sample.labels[regions.nuclei] > 0).mean() > 0.7
    assert (sample.labels[regions.eosin] == 0).mean() > 0.98
    assert sample.glass[regions.background].mean() > 0.9
    assert sample.glass[regions.eosin].mean() < 0.02
