import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, stats

from isostain.color.gaussians import VARIANCE_FLOOR, Mixture, compute_transport
from isostain.color.hsd import DENSITY_OFFSET, from_hsd, to_hsd


def make_covariance(rng):
    factor = rng.normal(size=(3, 6))
    return factor @ factor.T


@given(st.integers(0, 1000))
def test_transport_reaches_target_at_wasserstein_cost(seed):
    rng = np.random.default_rng(seed)
    source, target = make_covariance(rng), make_covariance(rng)
    gain = compute_transport(source, target)
    np.testing.assert_allclose(gain @ source @ gain.T, target, atol=1e-8)
    cost = np.trace((gain - np.eye(3)) @ source @ (gain - np.eye(3)).T)
    assert cost == pytest.approx(np.trace(source + target - 2 * linalg.sqrtm(source @ target).real))


def test_transport_gain_is_clipped():
    np.testing.assert_allclose(compute_transport(np.eye(3), np.diag([100, 1, 0.01]), 2), np.diag([2, 1, 0.5]))


def test_moments_and_posterior_agree_with_numpy_and_scipy():
    rng = np.random.default_rng(0)
    colors = rng.multivariate_normal([1, 2, 3], make_covariance(rng), 100_000).T
    upper = stats.norm.cdf(colors[0] - 1)
    responsibilities = np.stack([upper, 1 - upper])
    mixture = Mixture.from_responsibilities(colors, responsibilities)
    for k, weights in enumerate(responsibilities):
        np.testing.assert_allclose(mixture.means[k], np.average(colors, 1, weights), atol=1e-3)
        np.testing.assert_allclose(mixture.covariances[k], np.cov(colors, aweights=weights), atol=5e-3)
    pooled = np.cov(colors, bias=True) + VARIANCE_FLOOR * np.eye(3)
    np.testing.assert_allclose(mixture.merge_classes(slice(None))[1], pooled, atol=1e-8)
    joint = np.array(
        [
            weight * stats.multivariate_normal(*moments).pdf(colors.T)
            for weight, *moments in zip(*mixture, strict=True)
        ]
    )
    np.testing.assert_allclose(mixture.compute_posterior(colors), joint / joint.sum(axis=0), atol=1e-8)


def test_hsd_matches_definition_and_round_trips():
    density = np.random.default_rng(0).uniform(0, 3, (3, 100))
    red, green, blue = offset_density = density + DENSITY_OFFSET
    mean = offset_density.mean(axis=0)
    np.testing.assert_allclose(to_hsd(density), [red / mean - 1, (green - blue) / (3**0.5 * mean), mean])
    np.testing.assert_allclose(from_hsd(to_hsd(density)), density)
