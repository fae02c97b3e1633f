"""Percentiles, moments, curves and CIELAB, against NumPy and scikit-image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from skimage.color import rgb2lab

from isostain.color.curves import apply_monotone_spline
from isostain.color.lab import from_lab, to_lab
from isostain.color.statistics import apply_matrix, compute_moments, compute_percentiles, subsample_columns

COLORS = np.random.default_rng(0).random((3, 1001), np.float32)
KNOTS = st.lists(st.floats(-3, 3), min_size=6, max_size=6).map(lambda knots: np.sort([knots]))


@pytest.mark.parametrize("percents", [99, [0, 1, 50, 100]])
def test_percentiles_match_numpy(percents):
    assert compute_percentiles(COLORS, percents) == pytest.approx(np.percentile(COLORS, percents, axis=1).T)


def test_moments_and_products_match_numpy():
    mean, covariance = compute_moments(COLORS)
    assert mean == pytest.approx(COLORS.mean(axis=1))
    assert covariance == pytest.approx(np.cov(COLORS, bias=True))
    assert apply_matrix(covariance[:2], COLORS) == pytest.approx(covariance[:2] @ COLORS, abs=1e-6)


def test_subsampling_covers_every_patch_column():
    subsample = subsample_columns(np.arange(65_536)[None] % 32, 4096)
    assert 3000 < subsample.size <= 4096
    assert len(np.unique(subsample)) == 32


def test_lab_matches_scikit_image_and_round_trips():
    density = np.log(256 / (255 * COLORS + 1))
    assert to_lab(density) == pytest.approx(rgb2lab(COLORS.T).T, abs=0.02)
    assert 256 * np.exp(-from_lab(to_lab(density))) - 1 == pytest.approx(255 * COLORS, abs=0.01)


def test_spline_interpolates_knots():
    source, target = np.array([[0, 0.3, 0.5, 2]]), np.array([[0, 0.6, 0.7, 1.5]])
    assert apply_monotone_spline(source, source, target, 4) == pytest.approx(target)


@given(KNOTS, KNOTS)
def test_spline_is_increasing_with_bounded_slope(source, target):
    values = np.linspace(-4, 4, 801)[None]
    slopes = np.diff(apply_monotone_spline(values, source, target, 3)) / 0.01
    assert slopes.min() > 0
    assert slopes.max() < 1.5 * 3  # a cubic is steeper in its middle than between its ends
    assert apply_monotone_spline(values, source, source, 3) == pytest.approx(values, abs=1e-5)
