import numpy as np
import pytest

from isostain.phantom import phantom
from isostain.simulation import Degradation
from isostain.simulation.scanner import blur_image, blur_samples

IMAGE = phantom((64, 96)).image


def degrade_image(**parameters):
    return Degradation(**parameters).apply(IMAGE.astype(np.float32), np.random.default_rng(0)).astype(int)


def test_default_degradation_is_identity():
    np.testing.assert_array_equal(degrade_image(), IMAGE)


def test_impulse_response_of_blur_is_binomial():
    impulse = np.zeros((5, 5, 3), np.float32)
    impulse[2, 2] = 16
    np.testing.assert_allclose(blur_image(impulse, 1)[1:4, 1:4, 0], np.outer([1, 2, 1], [1, 2, 1]))
    assert blur_image(impulse, -1)[2, 2, 0] == 28


def test_chroma_blur_preserves_intensity():
    blurred = blur_samples(np.float32([[90, 30, 60]]), np.full((1, 3), 200, np.float32), 0, 1)
    np.testing.assert_allclose(blurred, [[60, 60, 60]], atol=1e-4)


def test_noise_has_requested_standard_deviation():
    assert (degrade_image(noise_std=(3, 3)) - IMAGE).std() == pytest.approx(3, rel=0.05)
    assert np.median(np.ptp(degrade_image(monochrome_noise_std=(3, 3)) - IMAGE, axis=-1)) == 0


@pytest.mark.parametrize("mode", ["4:4:4", "4:2:0", "RGB"])
def test_jpeg_error_decreases_with_quality(mode):
    low, high = (
        np.abs(
            degrade_image(jpeg_probability=1, jpeg_quality=(quality, quality), jpeg_modes=(mode,)) - IMAGE
        ).mean()
        for quality in (30, 95)
    )
    assert 0 < high < low


def test_downsampling_preserves_shape_and_reduces_gradients():
    image = degrade_image(downsample_probability=1, downsample_factor=(3, 3))
    assert image.shape == IMAGE.shape
    assert np.diff(image, axis=0).std() < 0.8 * np.diff(IMAGE.astype(int), axis=0).std()
