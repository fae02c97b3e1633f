import numpy as np
import pytest

from isostain.color.stains import TYPICAL_VECTORS, make_mixing_matrix
from isostain.phantom import LABORATORIES, phantom
from isostain.simulation import Laboratory, Variation

TRUTH = phantom((64, 64), noise=0)
DENSITY = (TRUTH.concentrations @ TRUTH.vectors).astype(np.float32)


def sample_laboratory(seed=0, **parameters):
    return Laboratory.random(np.random.default_rng(seed), variation=Variation(**parameters))


def test_default_variation_is_identity():
    laboratory = sample_laboratory()
    np.testing.assert_allclose(laboratory.restain(DENSITY), DENSITY, atol=1e-5)
    assert np.abs(laboratory.scan(TRUTH.image / np.float32(255)).astype(int) - TRUTH.image).max() <= 1


def test_target_vectors_reproduce_phantom_with_those_stains():
    vectors = LABORATORIES["blue"].vectors
    laboratory = sample_laboratory(target_vectors=make_mixing_matrix(vectors).T)
    np.testing.assert_allclose(laboratory.restain(DENSITY), TRUTH.concentrations @ vectors, atol=1e-5)


def test_strength_and_tone_follow_their_formula():
    laboratory = sample_laboratory(strength_bias=(-0.5, -0.5), tone_bias=(0.2, 0.2))
    np.testing.assert_allclose(
        laboratory.restain(DENSITY), (np.exp(-0.5) * DENSITY) ** np.exp(0.2), atol=1e-5
    )


def test_stain_strengths_have_requested_distribution():
    restained = [
        sample_laboratory(seed, stain_strength_std=0.2).restain(TYPICAL_VECTORS) for seed in range(300)
    ]
    log_gains = np.log(restained / TYPICAL_VECTORS)
    assert np.ptp(log_gains, axis=-1).max() < 1e-4  # the directions are unchanged
    assert log_gains[..., 0].std(axis=0) == pytest.approx([0.2, 0.2], rel=0.15)
    assert abs(np.corrcoef(log_gains[..., 0].T)[0, 1]) < 0.2


@pytest.mark.parametrize("seed", range(5))
def test_background_is_scanned_as_white_point(seed):
    laboratory = Laboratory.random(np.random.default_rng(seed))
    background = np.full(3, 0.996, np.float32)  # 1, minus the offset that keeps black finite
    assert laboratory.scan(background) == pytest.approx(laboratory.white.clip(0, 255), abs=0.51)
