"""Nucleus segmentation is invariant to staining."""

import numpy as np
import pytest
from scipy import ndimage
from skimage import draw

from isostain import Normalizer, segment_nuclei
from isostain.io import open_slide, read_image
from isostain.phantom import LABORATORIES, Staining, phantom

PALE = Staining(hematoxylin_strength=0.09, eosin_strength=0.15)
DEEP_BLUE = Staining((0.78, 0.62, 0.12), hematoxylin_strength=1.6, eosin_strength=0.4)


@pytest.fixture(scope="module")
def skin(data):
    with open_slide(data / "slides/CMU-1-Small-Region.svs") as slide:
        return slide.read(0, 600, 900, 1100, 1100)


@pytest.mark.parametrize(
    "staining", [PALE, DEEP_BLUE, Staining(white=(150, 140, 120))], ids=["pale", "blue", "dim"]
)
def test_nuclei_are_detected_with_extreme_staining(staining, dice):
    synthetic = phantom((384, 384), seed=2, staining=staining, noise=0.5)
    nuclei = segment_nuclei(synthetic.image, mpp=0.5)
    assert nuclei.count == pytest.approx(synthetic.labels.max(), rel=0.1)
    assert dice(nuclei.mask, synthetic.labels > 0) > 0.9


@pytest.mark.filterwarnings("ignore::isostain.FallbackWarning")
@pytest.mark.parametrize("staining", [PALE, LABORATORIES["faded"]])
def test_faded_stroma_and_blood_give_few_false_positives(staining):
    image = phantom((256, 256), density=0, glass=0.3, staining=staining).image
    assert segment_nuclei(image, mpp=0.5).count <= 3  # about 70 at the default density
    for center in np.random.default_rng(0).uniform(0, 256, (80, 2)):
        image[draw.disk(center, 6, shape=image.shape[:2])] = (230, 120, 145)
    assert segment_nuclei(ndimage.gaussian_filter(image, (0.7, 0.7, 0)), mpp=0.5).count <= 2


def test_real_faded_pink_nuclei_are_detected(data):
    nuclei = segment_nuclei(data / "awkward/faded/vahadane_source2.png", mpp=0.5)
    # Model-labeled centers, as (x, y), of the palest nuclei
    centers = np.array(
        [(20, 30), (100, 80), (145, 99), (19, 196), (96, 297), (92, 334), (346, 335), (333, 218)]
    )
    assert nuclei.mask[centers[:, 1], centers[:, 0]].all()
    assert nuclei.mask.mean() < 0.16


def test_real_deep_blue_nuclei_are_detected(data):
    image = read_image(data / "reported/nuclei/deep_blue_missed.jpg")
    blue = ndimage.binary_erosion((image[..., 0] < 40) & (image[..., 2] > 80), iterations=2)
    assert segment_nuclei(image, mpp=0.5).mask[blue].mean() > 0.9


def test_jpeg_blocks_on_background_are_not_detected(data):
    with open_slide(data / "slides/CMU-1-Small-Region.svs") as slide:
        image = slide.read(0, 0, 1200, 1200, 600)
    for variant in (image, Normalizer().transform(image)):
        assert not segment_nuclei(variant, mpp=0.5).mask[:, :550].any()


def test_normalization_preserves_count(skin):
    before, after = (segment_nuclei(image, mpp=0.5).count for image in (skin, Normalizer().transform(skin)))
    assert after == pytest.approx(before, rel=0.05)


def test_count_in_faded_tissue_is_independent_of_adjacent_tissue(skin):
    unfaded = skin[:, :544]
    faded = (244 * (unfaded / 244) ** 0.3).round().astype(np.uint8)
    alone, combined = segment_nuclei(faded, mpp=0.5), segment_nuclei(np.hstack([faded, unfaded]), mpp=0.5)
    assert (combined.measurements.x_px < 544).sum() == pytest.approx(alone.count, rel=0.05)
