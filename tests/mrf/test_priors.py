import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, optimize, special

from isostain.errors import InputError
from isostain.mrf import Potts, Proportions, estimate_beta


def count_neighbors(labelings, class_count, neighbor_count):
    """Return one-hot labels and per-class neighbor counts, (N, K, H, W), of (N, H, W) labelings; −1 is masked."""
    footprint = ndimage.generate_binary_structure(2, neighbor_count // 4).astype(int)
    footprint[1, 1] = 0
    one_hot = labelings[:, None] == np.arange(class_count)[:, None, None]
    return one_hot, ndimage.correlate(one_hot.astype(int), footprint[None, None], mode="constant")


def compute_log_pseudo_likelihood(labelings, class_count, neighbor_count, beta):
    one_hot, counts = count_neighbors(labelings, class_count, neighbor_count)
    return (one_hot * special.log_softmax(beta * counts, axis=1)).sum(axis=(1, 2, 3)) / (
        labelings[0] >= 0
    ).sum()


@pytest.mark.parametrize(
    ("class_count", "neighbor_count", "shape", "masked_indices"),
    [
        (2, 4, (3, 4), []),
        (2, 4, (3, 5), [6, 14]),
        (2, 8, (4, 3), []),
        (3, 4, (3, 3), []),
        (3, 8, (3, 3), [0]),
    ],
)
def test_marginals_and_pseudo_likelihood_match_exact_enumeration(
    class_count, neighbor_count, shape, masked_indices
):
    beta = 3.2 / neighbor_count
    log_likelihood = np.random.default_rng(1).normal(size=(class_count, *shape))
    mask = ~np.isin(np.arange(np.prod(shape)), masked_indices).reshape(shape)
    labelings = np.full((class_count ** mask.sum(), *shape), -1)
    labelings[:, mask] = list(itertools.product(range(class_count), repeat=mask.sum()))
    one_hot, counts = count_neighbors(labelings, class_count, neighbor_count)
    probabilities = special.softmax((one_hot * (log_likelihood + beta * counts / 2)).sum(axis=(1, 2, 3)))

    actual = Potts(beta, neighbor_count, chains=2, sweeps=4000).expect(log_likelihood, mask=mask, learn=True)

    assert actual.probabilities == pytest.approx(np.tensordot(probabilities, one_hot, 1), abs=0.025)
    for trial_beta in (0.3, 1.5):
        expected = probabilities @ compute_log_pseudo_likelihood(
            labelings, class_count, neighbor_count, trial_beta
        )
        assert actual.neighborhoods.log_pseudo_likelihood(trial_beta) == pytest.approx(expected, abs=0.015)


def test_pseudo_likelihood_is_exact_when_neighborhood_covers_image():
    log_likelihood = np.random.default_rng(2).normal(size=(2, 2, 2))
    labelings = np.array(list(itertools.product(range(2), repeat=4))).reshape(-1, 2, 2)
    one_hot, counts = count_neighbors(labelings, 2, 8)
    probabilities = special.softmax((one_hot * (log_likelihood + 0.7 * counts / 2)).sum(axis=(1, 2, 3)))
    actual = Potts(0.7, 8, chains=1, burn_in=0, sweeps=1).expect(log_likelihood, learn=True)
    expected = probabilities @ compute_log_pseudo_likelihood(labelings, 2, 8, 1.1)
    assert actual.neighborhoods.log_pseudo_likelihood(1.1) == pytest.approx(expected, abs=1e-6)


@given(st.integers(1, 9), st.integers(1, 9), st.integers(2, 3), st.integers(0, 99))
def test_marginals_are_exact_at_zero_beta(height, width, class_count, seed):
    log_likelihood = np.random.default_rng(seed).normal(0, 5, (class_count, height, width))
    for prior in (Potts(0, chains=1, burn_in=0, sweeps=1), Proportions()):
        actual = prior.expect(log_likelihood).probabilities
        assert actual == pytest.approx(special.softmax(log_likelihood, axis=0), abs=1e-5)


@pytest.mark.parametrize(
    ("class_count", "neighbor_count", "beta"), [(2, 4, 0.3), (2, 4, 0.8), (3, 4, 0.7), (2, 8, 0.3)]
)
def test_estimate_beta_recovers_sampling_beta(sample_potts, class_count, neighbor_count, beta):
    labels = sample_potts(class_count, neighbor_count, beta)
    actual = estimate_beta(labels, neighbours=neighbor_count)
    assert actual == pytest.approx(beta, abs=0.04)
    optimum = optimize.minimize_scalar(
        lambda b: -compute_log_pseudo_likelihood(labels[None], class_count, neighbor_count, b)[0]
    )
    assert actual == pytest.approx(optimum.x, abs=1e-3)


def test_overlapping_tiles_have_equal_marginals():
    log_likelihood = np.random.default_rng(3).normal(0, 2, (2, 80, 90))
    untiled = Potts().expect(log_likelihood).probabilities
    tile = Potts().expect(log_likelihood[:, 20:, 30:], origin=(20, 30)).probabilities
    assert tile[:, 20:, 20:] == pytest.approx(untiled[:, 40:, 50:], abs=1e-6)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Potts(neighbours=6), "4 or 8"),
        (lambda: Potts(beta=-1), "beta must be"),
        (lambda: Potts(chains=0), "1 or more"),
        (lambda: Potts().expect(np.full((2, 3, 3), np.nan)), "NaN"),
        (lambda: estimate_beta(np.eye(4, dtype=np.uint8) * 255), "labels > 0"),
        (lambda: estimate_beta(np.eye(4)), "float64"),
    ],
)
def test_invalid_input_raises_input_error(call, message):
    with pytest.raises(InputError, match=message):
        call()
