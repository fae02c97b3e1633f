"""Augmentation must not turn the noise of dark nuclei into bright or green specks."""

import numpy as np
import pytest

from isostain.phantom import phantom
from isostain.torch import RandomStaining, StainJitter

# Nuclei of an Aperio JPEG slide, where noise has clipped the red or the green channel.
DARK_COLORS = np.array(
    [(0, 14, 21), (0, 6, 48), (0, 17, 52), (2, 12, 44), (17, 42, 80), (40, 0, 60)], np.uint8
)


@pytest.fixture(scope="module")
def image():
    pixels = phantom((128, 128), glass=0.3).image.copy()
    pixels[64, : len(DARK_COLORS)] = DARK_COLORS
    return pixels


def compute_green_excess(pixels):
    return pixels[..., 1].astype(int) - pixels[..., [0, 2]].max(axis=-1)


@pytest.mark.parametrize(("strength", "hue"), [(0.4, 0.07), (1, 0.15), (3, 0), (0, 0.3), (3, 0.3)])
def test_jitter_turns_no_pixel_green(image, strength, hue):
    outputs = StainJitter(strength, hue, seed=0)(np.stack([image] * 50))
    assert (compute_green_excess(outputs) - compute_green_excess(image).clip(0)).max() <= 5


def test_default_jitter_keeps_dark_nuclei_dark(image):
    outputs = StainJitter(seed=0)(np.stack([image] * 50))
    assert outputs[:, 64, : len(DARK_COLORS), 1].max() < 100


def test_random_staining_turns_no_dark_pixel_green(image, stack):
    outputs = RandomStaining(stack, seed=0)(np.stack([image] * 20))
    assert compute_green_excess(outputs[:, 64, : len(DARK_COLORS)]).max() <= 5


def test_jitter_of_zero_strength_and_hue_changes_no_color(image):
    pixels = image.copy()
    pixels[:8] = np.random.default_rng(0).integers(256, size=pixels[:8].shape)
    np.testing.assert_array_equal(StainJitter(0, 0)(pixels), pixels)
