import numpy as np
import pytest
from PIL import Image, ImageFilter

from isostain.io import read_image
from isostain.network.training.focus.crops import defocus_luma
from isostain.phantom import LABORATORIES, phantom
from isostain.tissue.focus import find_blur
from isostain.tissue.sampling.sources import ArraySource, make_array_source


def add_blur(image, sigma, mpp=0.5):
    return np.array(Image.fromarray(image).filter(ImageFilter.GaussianBlur(sigma / mpp)))


def find_image_blur(image, mpp=0.5):
    return find_blur(make_array_source(image, mpp), np.ones(np.floor_divide(image.shape[:2], 4), bool))


@pytest.fixture(scope="module")
def sharp():
    return phantom((480, 576), glass=0).image


@pytest.mark.parametrize(("mpp", "laboratory"), [(0.25, "classic"), (0.5, "faded"), (1.0, "dark")])
def test_sharp_tissue_is_kept_and_blurred_tissue_is_found(mpp, laboratory):
    image = phantom((400, 400), mpp=mpp, glass=0, staining=LABORATORIES[laboratory]).image
    assert not find_image_blur(image, mpp).any()
    assert find_image_blur(add_blur(image, 2.5, mpp), mpp).mean() > 0.9


def test_blur_is_localized_within_the_tissue(sharp):
    image = np.concatenate([sharp[:, :288], add_blur(sharp, 2.5)[:, 288:]], axis=1)
    tissue = np.ones((60, 72), bool)
    tissue[:12] = False
    expected = tissue & (np.arange(72) >= 36)
    np.testing.assert_array_equal(find_blur(make_array_source(image, 0.5), tissue), expected)


@pytest.mark.parametrize("background", ["tissue", "featureless"])
def test_one_blurred_patch_is_not_a_region(sharp, background):
    image = sharp.copy() if background == "tissue" else np.full_like(sharp, 220)
    image[192:288, 192:288] = add_blur(sharp, 4)[192:288, 192:288]
    assert not find_image_blur(image).any()


@pytest.mark.parametrize("noise_std", [0, 3])
@pytest.mark.parametrize("color", [(0, 0, 0), (225, 150, 190), (244, 244, 244)])
def test_featureless_tissue_is_not_blur(color, noise_std):
    image = np.random.default_rng(0).normal(color, noise_std, (300, 300, 3)).clip(0, 255).astype(np.uint8)
    assert not find_image_blur(image).any()


@pytest.mark.parametrize(("mpp", "width"), [(None, 576), (2.0, 576), (0.5, 80)])
def test_unmeasurable_focus_is_none(sharp, mpp, width):
    assert find_image_blur(sharp[:, :width], mpp) is None


@pytest.mark.parametrize("tissue", [np.zeros((8, 8), bool), np.ones((1, 1), bool)])
def test_degenerate_masks_have_no_blur(sharp, tissue):
    blur = find_blur(make_array_source(add_blur(sharp, 3), 0.5), tissue)
    np.testing.assert_array_equal(blur, np.zeros_like(tissue), strict=True)


def test_a_large_source_is_measured_from_a_bounded_sample(sharp):
    images, patch_counts = np.stack([sharp, add_blur(sharp, 2.5)]), []

    def is_blurred(rows, columns):
        return np.hypot(rows - 12_000, columns - 20_000) < 7000

    def gather(rows, columns):
        patch_counts.append(len(rows))
        indices = is_blurred(rows[:, 48], columns[:, 48]).astype(int)
        return np.stack(
            [
                images[index, y % 384 :, x % 480 :][:96, :96]
                for index, y, x in zip(indices, rows[:, 0], columns[:, 0], strict=True)
            ]
        )

    blur = find_blur(ArraySource((32_768, 32_768), gather, 0.5), np.ones((512, 512), bool))
    expected = is_blurred(*np.indices(blur.shape) * 64 + 32)
    assert sum(patch_counts) <= 1100
    assert (blur & expected).sum() / (blur | expected).sum() > 0.9


def test_real_tissue(data):
    for path in sorted(data.glob("fields/score/*/[0-9]*"))[::6]:
        image = read_image(path)
        assert not find_image_blur(image).any(), path
        assert find_image_blur(add_blur(image, 2.5)).mean() > 0.5, path


@pytest.mark.parametrize("seed", range(6))
def test_simulated_defocus_has_the_requested_sigma(seed):
    luma = np.zeros((128, 128), np.float32)
    luma[64, 64] = 1
    rng = np.random.default_rng(seed)
    blurred = defocus_luma(luma, 0.5, 2.0, rng)
    kernel = blurred if blurred.sum() < 2 else blurred**2.2  # it may be applied in linear light
    assert 0.5 * np.sqrt(kernel[48:81].sum(axis=1) @ np.arange(-16, 17) ** 2) == pytest.approx(2.0, rel=0.1)


def test_transparent_pixels_are_ignored(sharp):
    image = np.pad(add_blur(sharp, 2.5), ((0, 0), (0, 0), (0, 1)), constant_values=255)
    assert find_image_blur(image).all()
    image[..., 3] = 0
    assert not find_image_blur(image).any()
