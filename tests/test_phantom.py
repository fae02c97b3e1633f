import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isostain.errors import InputError
from isostain.phantom import LABORATORIES, PROTOCOLS, phantom


def test_seed_determines_tissue_independently_of_staining():
    first, repeated = (phantom((96, 128), seed=3) for _ in range(2))
    overstained = phantom((96, 128), seed=3, staining=PROTOCOLS["H+E+"])
    assert np.array_equal(first.image, repeated.image)
    assert np.array_equal(first.labels, overstained.labels)
    assert np.allclose(1.5 * first.concentrations, overstained.concentrations)
    assert not np.array_equal(first.labels, phantom((96, 128), seed=4).labels)


@pytest.mark.parametrize("staining", LABORATORIES.values(), ids=LABORATORIES)
def test_image_obeys_beer_lambert_and_has_pure_pixels_of_each_stain(staining):
    truth = phantom((256, 256), staining=staining, noise=0)
    expected = np.array(staining.white) * np.exp(-truth.concentrations @ truth.vectors)
    assert np.abs(truth.image - expected).max() < 0.51
    stained = truth.concentrations[truth.concentrations.sum(axis=-1) > 0.3]
    hematoxylin_fraction = stained[:, 0] / stained.sum(axis=1)
    assert (hematoxylin_fraction < 0.02).mean() > 0.02
    assert (hematoxylin_fraction > 0.98).mean() > 0.02


@given(st.integers(1, 70), st.integers(1, 70), st.floats(0.2, 2), st.floats(0, 1), st.integers(0, 99))
def test_labels_are_consecutive_and_background_is_unstained(height, width, mpp, glass, seed):
    truth = phantom((height, width), mpp=mpp, glass=glass, seed=seed)
    assert truth.image.shape == (height, width, 3)
    assert np.array_equal(np.unique(truth.labels[truth.labels > 0]), np.arange(1, truth.labels.max() + 1))
    assert not truth.concentrations[truth.glass].any()
    assert not truth.labels[truth.glass].any()
    assert truth.glass.mean() == pytest.approx(glass, abs=0.01 + 1 / truth.glass.size)


def test_nucleus_count_increases_with_density():
    counts = [phantom((256, 256), density=density).labels.max() for density in (0, 0.2, 1)]
    assert 0 == counts[0] < counts[1] < counts[2]


def test_out_of_range_parameter_is_rejected():
    with pytest.raises(InputError, match="glass from 0 to 1"):
        phantom(glass=12)
