"""DCGMM removes staining differences and preserves tissue content."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from skimage.color import rgb2lab

from isostain import Normalizer
from isostain.io import read_image
from isostain.methods.dcgmm.anchors import (
    anchors_to_density,
    density_to_anchors,
    fit_transport,
    from_soft_density,
)
from isostain.network.training.dcgmm.class_network import ClassNetwork
from isostain.network.training.dcgmm.staining_network import StainingNetwork
from isostain.network.training.dcgmm.train import export_model
from isostain.phantom import LABORATORIES, phantom
from isostain.simulation import Laboratory
from isostain.tissue.sampling import SamplingGrid, sample_tissue

ANCHORS = Normalizer().reference.profile.anchors


def compute_delta_e(image1, image2):
    return np.linalg.norm(rgb2lab(image1) - rgb2lab(image2), axis=-1).mean()


@given(seed=st.integers(0, 1000))
def test_transport_recovers_linear_stain_change(seed):
    rng = np.random.default_rng(seed)
    mixing = np.exp(rng.uniform(-0.4, 0.4)) * (np.eye(3) + rng.normal(0, 0.04, (3, 3)))
    source = anchors_to_density(ANCHORS, np)
    mapped = fit_transport(ANCHORS, 1.0, density_to_anchors(mixing @ source), np).apply(
        from_soft_density(source, np), np
    )
    assert mapped == pytest.approx(from_soft_density(mixing @ source, np), abs=0.02)


def test_zero_confidence_gives_identity():
    transmittance = np.random.default_rng(0).random((3, 100))
    assert fit_transport(ANCHORS + 0.3, 0.0, ANCHORS, np).apply(transmittance, np) == pytest.approx(
        transmittance
    )


def test_transport_agrees_in_numpy_and_torch():
    rng = np.random.default_rng(0)
    arrays = (
        ANCHORS + rng.normal(0, 0.1, ANCHORS.shape),
        rng.random(ANCHORS.shape),
        ANCHORS,
        rng.random((3, 50)),
    )
    *batched, transmittance = (torch.tensor(array)[None].repeat(2, 1, 1) for array in arrays)
    torch_output = fit_transport(*batched, torch).apply(transmittance, torch)
    assert torch_output[1].numpy() == pytest.approx(
        fit_transport(*arrays[:3], np).apply(arrays[3], np), abs=1e-6
    )


def test_confidence_grows_and_output_is_continuous_in_image_size():
    image, normalizer = phantom((640, 640), staining=LABORATORIES["red"], glass=0).image, Normalizer()
    small, large = (normalizer.measure(image[:size, :size]).profile.trust.mean() for size in (32, 640))
    assert small < large
    for size in (64, 256, 512):  # where the sampling changes
        below, above = (normalizer.mapping(image[:n, :n])(image) for n in (size - 1, size + 1))
        assert compute_delta_e(below, above) < 2


def test_profile_is_tissue_weighted_mean_of_patch_sets():
    method = Normalizer().method
    sample = sample_tissue([phantom((640, 640), glass=0).image], SamplingGrid(count=32))
    halves = [
        replace(sample, patches=sample.patches[i::2], tissue=sample.tissue[i::2].copy()) for i in (0, 1)
    ]
    whole, *half_profiles = (
        np.array(result.get_value()) for result in method.measure_batch([sample, *halves], 2)
    )
    assert whole == pytest.approx(
        np.average(half_profiles, 0, [half.tissue.sum() for half in halves]), abs=1e-5
    )
    sample.tissue[1::2] = False
    assert np.array(method.measure(sample)) == pytest.approx(half_profiles[0], abs=1e-5)


@pytest.fixture(scope="module")
def held_out(data):
    """For each real slide that no network was trained on: its images, and a simulated restaining of them."""
    slides, rng = [], np.random.default_rng(0)
    for directory in sorted((data / "fields" / "score").iterdir()):
        images = np.array([read_image(path) for path in sorted(directory.glob("[0-9]*"))])
        slides.append((images, Laboratory.random(rng, 1.2).scan(images / np.float32(243))))
    return slides


def compute_tile_errors(normalizer, held_out, size):
    """Return the mean ΔE from the original, before and after normalizing one dense tile of each image."""
    errors = []
    for truth, restained in held_out:
        normalizer.fit(np.vstack(truth))
        for pair in zip(truth, restained, strict=True):
            tiles = [
                image.reshape(672 // size, size, -1, size, 3).swapaxes(1, 2).reshape(-1, size, size, 3)
                for image in pair
            ]
            expected, tile = (
                stack[np.argsort(tiles[0].mean(axis=(1, 2, 3)))[len(stack) // 3]] for stack in tiles
            )
            errors.append(
                (
                    compute_delta_e(tile, expected),
                    compute_delta_e(normalizer.transform(tile, return_status=True)[0], expected),
                )
            )
    return np.mean(errors, axis=0)


@pytest.mark.parametrize(("size", "max_ratio"), [(32, 0.8), (96, 0.65), (224, 0.55)])
def test_real_tiles_recover_original_staining(held_out, size, max_ratio):
    before, after = compute_tile_errors(Normalizer(), held_out, size)
    assert after < max_ratio * before


def test_untrained_network_has_higher_error(held_out):
    torch.manual_seed(0)
    untrained = Normalizer(model=export_model(StainingNetwork(), ClassNetwork(3), "H&E"))
    assert (
        compute_tile_errors(untrained, held_out, 224)[1]
        > 1.3 * compute_tile_errors(Normalizer(), held_out, 224)[1]
    )


@pytest.mark.parametrize(("mpp", "max_ratio"), [(1, 0.5), (2, 0.6), (8, 0.75)])
@pytest.mark.parametrize("pass_mpp", [False, True])
def test_low_resolution_measurement_reduces_error(held_out, mpp, max_ratio, pass_mpp):
    errors = []
    for truth, restained in held_out:
        coarse = np.array(Image.fromarray(np.vstack(restained)).reduce(2 * mpp))
        mapping = Normalizer().fit(np.vstack(truth)).mapping(coarse, mpp=mpp if pass_mpp else None)
        errors.append(
            [
                compute_delta_e(images[:, ::8, ::8], truth[:, ::8, ::8])
                for images in (restained, mapping(restained))
            ]
        )
    before, after = np.mean(errors, axis=0)
    assert after < max_ratio * before
