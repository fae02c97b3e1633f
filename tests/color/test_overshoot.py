"""Floats that overshoot 0 to 1 after a resize are clipped; floats on another scale are rejected."""

import numpy as np
import pytest
from PIL import Image

from isostain import Normalizer
from isostain.color.pixels import as_pixels
from isostain.errors import InputError
from isostain.phantom import phantom

TILE = phantom((128, 128), glass=0.3).image.astype(np.float32) / 255
IMAGENET_MEAN, IMAGENET_DEVIATION = np.array([(0.485, 0.456, 0.406), (0.229, 0.224, 0.225)])


def resize_image(image, size, resampling):
    planes = [Image.fromarray(plane).resize((size, size), resampling) for plane in np.moveaxis(image, -1, 0)]
    return np.stack(planes, axis=-1)


@pytest.mark.parametrize("resampling", [Image.Resampling.BICUBIC, Image.Resampling.LANCZOS])
@pytest.mark.parametrize("size", [112, 300])
def test_overshoot_is_clipped_before_normalizing(resampling, size):
    saturated = (1.1 * TILE).clip(0, 1)
    saturated[:40, :40] = saturated[100:, 100:] = 0
    resized = resize_image(saturated, size, resampling)
    resized.flags.writeable = False
    assert resized.min() < -0.02 and resized.max() > 1.02
    normalizer = Normalizer("macenko")
    np.testing.assert_array_equal(normalizer.transform(resized), normalizer.transform(resized.clip(0, 1)))


@pytest.mark.parametrize("dtype", ["<f2", "<f4", ">f4", "<f8"])
def test_resized_noise_is_clipped_in_its_dtype(dtype):
    noise = np.random.default_rng(0).random((64, 64, 4), np.float32)
    resized = resize_image(noise, 150, Image.Resampling.LANCZOS).astype(dtype)
    np.testing.assert_array_equal(as_pixels(resized), resized.clip(0, 1).astype(dtype), strict=True)


def test_floats_in_range_are_not_copied():
    assert as_pixels(TILE) is TILE


@pytest.mark.parametrize(
    "image",
    [
        2 * TILE - 1,
        2 * TILE.clip(0.4) - 1,  # no lower than ringing, but over whole nuclei
        np.pad(np.full((2, 2, 3), -0.4), [(30, 30), (30, 30), (0, 0)], constant_values=0.9),
        (TILE - IMAGENET_MEAN) / IMAGENET_DEVIATION,
        (TILE.clip(0.7) - IMAGENET_MEAN) / IMAGENET_DEVIATION,
        np.full((8, 8, 3), 1.2),
    ],
)
def test_standardized_image_in_valid_batch_is_rejected(image):
    batch = np.stack([np.full_like(image, 0.5)] * 20 + [image])
    with pytest.raises(InputError, match=r"from 0 to 1.*standardized"):
        as_pixels(batch, batch=True)


def test_resized_floats_from_0_to_255_are_rejected():
    with pytest.raises(InputError, match="divide by 255"):
        as_pixels(np.linspace(-10, 270, 192).reshape(8, 8, 3))
