"""The seven classical methods, with specific tests of the four nonlinear ones."""

from functools import cache
from itertools import pairwise

import numpy as np
import pytest
from skimage.color import lab2rgb, rgb2lab

from isostain import Normalizer
from isostain.color.density import compute_masked_density
from isostain.errors import InputError
from isostain.io import find_inputs, read_image
from isostain.methods.khan_classifier import load_shipped_classifier
from isostain.phantom import LABORATORIES, phantom

CLASSICAL = ("macenko", "vahadane", "ruifrok", "reinhard", "histogram", "khan", "bejnordi")


@cache
def make_phantom(laboratory):
    return phantom((384, 384), staining=LABORATORIES[laboratory], seed=1)


def compute_delta_e(image1, image2):
    return np.linalg.norm(rgb2lab(image1) - rgb2lab(image2), axis=-1).mean()


@pytest.mark.parametrize("method", CLASSICAL)
@pytest.mark.parametrize("laboratory", ["blue", "red", "faded", "dark"])
def test_normalization_reduces_color_difference(method, laboratory):
    source, truth = make_phantom(laboratory).image, make_phantom("classic").image
    residual = compute_delta_e(Normalizer(method).fit(truth).transform(source), truth)
    assert residual < (0.25 if method in ("macenko", "vahadane") else 0.5) * compute_delta_e(source, truth)


@pytest.mark.parametrize("method", CLASSICAL)
def test_equal_profiles_give_identity(method):
    normalizer = Normalizer(method)
    profile = normalizer.measure(make_phantom("red").image).profile
    density = 3 * np.random.default_rng(0).random((3, 2000), np.float32)
    assert normalizer.method.match(profile, profile)(density) == pytest.approx(density, abs=2e-3)


@pytest.mark.parametrize("method", CLASSICAL)
def test_uniform_image_stays_uniform_and_finite(method):
    uniform = np.full((96, 96, 3), (150, 110, 170), np.uint8)
    normalizer = Normalizer(method, assume_stain="H&E").fit(
        make_phantom("classic").image
    )  # otherwise it is classified as pen
    assert np.isfinite(normalizer.mapping(uniform).table).all()
    assert np.ptp(normalizer.transform(uniform), axis=(0, 1)).max() == 0


@pytest.mark.parametrize("method", CLASSICAL)
def test_averaged_reference_round_trips(method, tmp_path):
    normalizer = Normalizer(method).fit([make_phantom("blue").image, make_phantom("dark").image])
    normalizer.save(tmp_path / "lab.json")
    image = make_phantom("faded").image
    assert np.array_equal(
        Normalizer.load(tmp_path / "lab.json").transform(image), normalizer.transform(image)
    )


def test_reinhard_reaches_explicit_moments():
    means, deviations = (60, 28, -18), (12, 7, 6)
    options = {"preset": "tiatoolbox", "target_means": means, "target_deviations": deviations}
    lab = rgb2lab(Normalizer("reinhard", **options).transform(make_phantom("red").image))
    assert lab.mean(axis=(0, 1)) == pytest.approx(means, abs=0.5)
    assert lab.std(axis=(0, 1)) == pytest.approx(deviations, abs=0.3)
    with pytest.raises(InputError, match="together"):
        Normalizer("reinhard", target_means=means)


def test_histogram_matches_template_percentiles():
    source, template = (
        phantom((256, 256), staining=LABORATORIES[name], seed=seed, glass=0).image
        for seed, name in enumerate(("dark", "classic"))
    )
    out = Normalizer("histogram", white=246).fit(template).transform(source)
    actual, expected = (
        np.percentile(image[mask_image.min(axis=-1) < 231], (5, 25, 50, 75), axis=0)
        for image, mask_image in ((out, source), (template, template))
    )
    assert actual == pytest.approx(expected, abs=3)


def test_khan_classifier_separates_hematoxylin_and_eosin():
    truth = make_phantom("classic")
    density = compute_masked_density(truth.image, ~truth.glass, np.array(truth.staining.white, float))
    probabilities = load_shipped_classifier().predict_probabilities(density)
    hematoxylin, eosin = truth.concentrations[~truth.glass].T
    assert probabilities.sum(axis=0) == pytest.approx(1, abs=1e-5)
    assert np.mean(probabilities[0, hematoxylin > 1.2] > 0.75) > 0.9
    assert np.mean(probabilities[1, (hematoxylin < 0.1) & (eosin > 0.6)] > 0.75) > 0.9


def test_bejnordi_hematoxylin_class_matches_nuclei():
    truth = make_phantom("classic")
    profile = Normalizer("bejnordi").measure(truth.image, mpp=truth.mpp).profile
    density = (truth.concentrations @ truth.vectors).mean(axis=-1)
    assert profile.means[0, 2] == pytest.approx(density[truth.labels > 0].mean(), rel=0.2)
    assert profile.means[0, 0] > profile.means[1, 0] + 0.2


def estimate_paper_macenko(image):
    """Estimate vectors and concentrations as in the paper, from every pixel, with a white point of 240."""
    density = np.log(240 / (image.reshape(-1, 3) + 1.0))
    dense = density[density.min(axis=1) >= 0.15]
    plane = np.linalg.svd(dense - dense.mean(axis=0), full_matrices=False)[2][:2]
    plane[0] *= np.sign(plane[0].sum())
    angles = np.percentile(np.angle(dense @ (plane[0] + 1j * plane[1])), (1, 99))
    vectors = np.array(sorted(np.c_[np.cos(angles), np.sin(angles)] @ plane, key=lambda vector: -vector[0]))
    concentrations = density @ np.linalg.pinv(vectors)
    return vectors, concentrations, np.percentile(concentrations, 99, axis=0)


@pytest.fixture(params=["phantoms", "real"])
def pairs(request):
    if request.param == "phantoms":
        return [(make_phantom("red").image, make_phantom("blue").image)]
    images = [read_image(path) for path, _ in find_inputs([request.getfixturevalue("data") / "labs"])[::10]]
    return list(pairwise(images))


def test_torchstain_preset_matches_paper_formula(pairs):
    for source, template in pairs:
        (_, concentrations, maxima), (vectors, _, expected) = (
            estimate_paper_macenko(source),
            estimate_paper_macenko(template),
        )
        paper_output = (
            (240 * np.exp(-(concentrations * expected / maxima) @ vectors)).clip(0, 255).astype(np.uint8)
        )
        out = Normalizer("macenko", preset="torchstain").fit(template).transform(source)
        assert compute_delta_e(out, paper_output.reshape(out.shape)) < 2


@pytest.mark.filterwarnings("ignore:Conversion from CIE-LAB")
def test_tiatoolbox_preset_matches_paper_formula(pairs):
    for source, template in pairs:
        before, after = (rgb2lab(image).reshape(-1, 3) for image in (source, template))
        paper_output = lab2rgb(
            (before - before.mean(axis=0)) * after.std(axis=0) / before.std(axis=0) + after.mean(axis=0)
        )
        out = Normalizer("reinhard", preset="tiatoolbox").fit(template).transform(source)
        assert compute_delta_e(out, paper_output.reshape(out.shape)) < 1
