import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage import measure, segmentation
from skimage import morphology as skimage_morphology

from isostain.nuclei import morphology

CROSS = ndimage.generate_binary_structure(2, 1)


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 999))
def test_reconstruction_matches_scikit_image(height, width, seed):
    rng = np.random.default_rng(seed)
    mask = rng.integers(256, size=(height, width), dtype=np.uint8)
    seed_image = mask * (rng.random(mask.shape) < 0.05)
    expected = skimage_morphology.reconstruction(seed_image, mask, footprint=CROSS)
    assert np.array_equal(morphology.reconstruct_by_dilation(seed_image, mask), expected)


def test_extended_maxima_require_prominence():
    elevation = np.array([[0, 50, 45, 52, 10, 30, 0, 9, 0]], np.uint8)
    assert morphology.label_extended_maxima(elevation, 10).tolist() == [[0, 1, 1, 1, 0, 2, 0, 0, 0]]


@given(st.integers(0, 999))
def test_watershed_matches_scikit_image(seed):
    rng = np.random.default_rng(seed)
    elevation = rng.permutation(256).astype(np.uint8).reshape(16, 16)
    mask = rng.random(elevation.shape) < 0.85
    markers = ndimage.label(skimage_morphology.local_maxima(elevation * mask, footprint=CROSS) & mask)[0]
    expected = segmentation.watershed(~elevation, markers, mask=mask)
    assert np.array_equal(morphology.watershed(elevation, markers, mask), expected)


@given(st.integers(0, 999))
def test_components_match_scikit_image_within_area_range(seed):
    labels = np.random.default_rng(seed).integers(3, size=(12, 15), dtype=np.int32)
    expected = measure.label(labels, connectivity=1)
    size = np.bincount(expected.ravel())[expected]
    expected = segmentation.relabel_sequential(expected * ((size >= 2) & (size <= 6)))[0]
    assert np.array_equal(morphology.label_components(labels, 2, 6), expected)


def test_only_small_enclosed_holes_are_filled():
    mask = np.ones((9, 9), bool)
    mask[0, 0] = mask[2, 2] = mask[5:8, 5:8] = False
    assert np.argwhere(morphology.fill_holes(mask, 4) != mask).tolist() == [[2, 2]]


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.5, 1), st.floats(1, 40), st.integers(0, 99))
def test_distance_map_matches_scipy(height, width, fraction, scale, seed):
    mask = np.random.default_rng(seed).random((height, width)) < fraction
    mask[seed % height, seed % width] = False
    expected = (ndimage.distance_transform_edt(mask) * scale).clip(0, 255).astype(np.uint8)
    assert np.array_equal(morphology.compute_distance_map(mask, scale), expected)
