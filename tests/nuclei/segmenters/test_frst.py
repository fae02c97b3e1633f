import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage import draw

from isostain.nuclei.segmenters.frst import find_by_symmetry
from isostain.phantom import LABORATORIES, phantom

WHITE_POINT = np.full(3, 245.0)


@pytest.mark.parametrize("mpp", [0.25, 0.5])
def test_disks_are_detected_and_fiber_is_rejected(mpp):
    rgb = np.full((int(60 / mpp), int(60 / mpp), 3), (225, 160, 200), np.uint8)
    disks = [draw.disk((y / mpp, x / mpp), r / mpp) for y, x, r in [(12, 12, 3), (14, 40, 5), (32, 25, 4)]]
    for disk in disks:
        rgb[disk] = (80, 50, 140)
    rgb[int(50 / mpp) : int(52 / mpp)] = (80, 50, 140)
    labels = find_by_symmetry(rgb, mpp, WHITE_POINT)
    assert labels.max() == 3
    for disk in disks:
        label = int(np.median(labels[disk]))
        assert (labels[disk] == label).mean() > 0.8
        assert (labels == label).sum() < 1.3 * len(disk[0])


@pytest.mark.parametrize("staining", LABORATORIES.values(), ids=LABORATORIES)
def test_pixel_precision_and_recall_on_phantom(staining):
    synthetic = phantom((256, 256), staining=staining)
    predicted, truth = (
        find_by_symmetry(synthetic.image, synthetic.mpp, staining.white) > 0,
        synthetic.labels > 0,
    )
    assert truth[predicted].mean() > 0.8
    assert predicted[truth].mean() > 0.6


@given(st.integers(1, 40), st.integers(1, 40), st.floats(0.2, 2), st.integers(0, 99))
def test_labels_are_sequential_for_any_patch_size(height, width, mpp, seed):
    labels = find_by_symmetry(phantom((height, width), mpp=mpp, seed=seed).image, mpp, WHITE_POINT)
    assert labels.shape == (height, width)
    assert np.array_equal(np.unique(labels[labels > 0]), np.arange(1, labels.max() + 1))
