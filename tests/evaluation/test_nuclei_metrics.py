import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from isostain import IsostainError
from isostain.evaluation import aji, auc, dice, mask_beta, match_nuclei, roc_curve

seeds = st.integers(0, 10**6)


@given(seeds, st.integers(1, 30))
def test_auc_equals_fraction_of_correctly_ranked_pairs(seed, levels):
    rng = np.random.default_rng(seed)
    score, truth = rng.integers(0, levels, (6, 7)), rng.permutation(42).reshape(6, 7) < 12
    differences = np.subtract.outer(score[truth], score[~truth])
    assert auc(score, truth) == pytest.approx((differences > 0).mean() + (differences == 0).mean() / 2)


def test_roc_curve_matches_worked_example():
    false_rates, true_rates = roc_curve([[0.1, 0.4, 0.35, 0.8]], [[0, 0, 1, 1]])
    assert false_rates.tolist() == [0, 0, 0.5, 0.5, 1]
    assert true_rates.tolist() == [0, 0.5, 0.5, 1, 1]


@given(seeds)
def test_aji_matches_naive_implementation(seed):
    rng = np.random.default_rng(seed)
    predicted, truth = rng.choice([0, 0, 3, 4, 9, 10**6], (2, 9, 9))
    total_intersection, total_union, unused = 0, 0, set(predicted[predicted > 0])
    for label in np.unique(truth[truth > 0]):
        candidates = []
        for predicted_id in np.unique(predicted[predicted > 0]):
            intersection = ((truth == label) & (predicted == predicted_id)).sum()
            union = ((truth == label) | (predicted == predicted_id)).sum()
            candidates.append((intersection / union, -predicted_id, intersection, union))
        _, partner, intersection, union = max(candidates)
        total_intersection, total_union = total_intersection + intersection, total_union + union
        unused.discard(-partner)
    assert aji(predicted, truth) == pytest.approx(
        total_intersection / (total_union + np.isin(predicted, list(unused)).sum())
    )


@given(seeds)
def test_f1_and_pq_match_naive_implementation(seed):
    rng = np.random.default_rng(seed)
    truth = rng.choice([0, 3, 4, 9, 10**6], (9, 9))
    predicted = np.where(rng.random((9, 9)) < 0.35, rng.choice([0, 6, 8, 77], (9, 9)), 2 * truth)
    predicted_masks, true_masks = (
        [labels == label for label in np.unique(labels[labels > 0])] for labels in (predicted, truth)
    )
    matches = [
        jaccard
        for a in predicted_masks
        for b in true_masks
        if (jaccard := (a & b).sum() / (a | b).sum()) > 0.5
    ]
    f1 = len(matches) / (
        len(matches) + (len(predicted_masks) - len(matches)) / 2 + (len(true_masks) - len(matches)) / 2
    )
    assert match_nuclei(predicted, truth) == pytest.approx(
        (f1, f1 * np.mean(matches or 0), len(predicted_masks), len(true_masks))
    )


def test_merged_nuclei_reduce_aji_but_not_dice():
    truth, merged = np.array([[1, 1, 2, 2, 0, 3]]), np.array([[5, 5, 5, 5, 0, 0]])
    assert dice(merged, truth) == 8 / 9
    assert aji(merged, truth) == 4 / 9


def test_metrics_handle_empty_masks_and_reject_invalid_input():
    empty, diagonal = np.zeros((3, 3), int), np.eye(3, dtype=int)
    assert dice(empty, empty) == aji(empty, empty) == 1
    assert dice(empty, diagonal) == aji(empty, diagonal) == aji(diagonal, empty) == 0
    assert match_nuclei(empty, empty) == (1, 1, 0, 0)
    assert match_nuclei(empty, diagonal) == (0, 0, 0, 1)
    assert np.isnan(auc(diagonal, empty))
    with pytest.raises(IsostainError, match="shape"):
        dice(empty, empty[1:])
    with pytest.raises(IsostainError, match="NaN"):
        auc(empty * np.nan, diagonal)


def test_beta_is_zero_for_noise_and_large_for_blobs():
    noise = np.random.default_rng(0).integers(0, 2, (200, 200))
    assert mask_beta(noise * 255) < 0.03
    assert mask_beta(np.kron(noise[:40, :40], np.full((5, 5), 9))) > 2
