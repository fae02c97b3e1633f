"""Metrics that compare a segmentation with the ground truth. All arrays are (H, W); 0 is background."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from isostain.color.pixels import Floats
from isostain.errors import InputError
from isostain.mrf import estimate_beta


def roc_curve(score: ArrayLike, truth: ArrayLike) -> tuple[Floats, Floats]:
    """False and true positive rates, from (0, 0) to (1, 1), as the threshold on `score` falls.

    They are NaN if `truth` is all nucleus or all background.

    Parameters
    ----------
    score : (height, width) array
        Higher for nuclei, such as a probability.
    truth : (height, width) array
        Nuclear wherever it is not 0.

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> [rates.tolist() for rates in roc_curve([[0.1, 0.9]], [[0, 1]])]
    [[0.0, 0.0, 1.0], [0.0, 1.0, 1.0]]
    """
    scores, labels = _as_array_pair(score, truth)
    if np.isnan(scores).any():
        raise InputError(f"score must not contain NaN; got {np.isnan(scores).sum():,} NaN values")
    negatives, positives = np.sort(scores[labels == 0]), np.sort(scores[labels != 0])
    if not (len(negatives) and len(positives)):
        return np.full(2, np.nan), np.full(2, np.nan)
    thresholds = np.unique(scores)
    false_rates, true_rates = (
        np.append(0, 1 - class_scores.searchsorted(thresholds)[::-1] / len(class_scores))
        for class_scores in (negatives, positives)
    )
    return false_rates, true_rates


def auc(score: ArrayLike, truth: ArrayLike) -> float:
    """The area under the ROC curve: the probability that a nuclear pixel outscores a background one (ties count half).

    Parameters
    ----------
    score : (height, width) array
        Higher for nuclei, such as a probability.
    truth : (height, width) array
        Nuclear wherever it is not 0.

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> auc([[0.1, 0.6, 0.4, 0.9]], [[0, 0, 1, 1]])
    0.75
    """
    false_rates, true_rates = roc_curve(score, truth)
    return float(np.trapezoid(true_rates, false_rates))


def dice(found: ArrayLike, truth: ArrayLike) -> float:
    """Twice the overlap of two masks, over the sum of their areas; 1 if both are empty.

    Parameters
    ----------
    found, truth : (height, width) array
        Nuclear wherever it is not 0.

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> dice([[1, 1, 0, 0]], [[0, 1, 1, 0]])
    0.5
    """
    predicted, true = (array != 0 for array in _as_array_pair(found, truth))
    total = np.count_nonzero(predicted) + np.count_nonzero(true)
    return float(2 * np.count_nonzero(predicted & true) / total) if total else 1.0


def aji(found: ArrayLike, truth: ArrayLike) -> float:
    """The aggregated Jaccard index of two label images (Kumar et al. 2017); 1 if both are empty.

    Each true nucleus is paired with the predicted one of greatest Jaccard index. The result is the sum of the
    pairs' intersections, divided by the sum of their unions and of the unpaired nuclei's areas.

    Parameters
    ----------
    found, truth : (height, width) array
        0, or the label of a nucleus.

    Raises
    ------
    InputError
        If the sizes differ.

    Examples
    --------
    >>> aji([[1, 1, 0, 0]], [[1, 1, 0, 2]]) == 2 / 3
    True
    """
    predicted_areas, true_areas, predicted_indices, true_indices, intersections, jaccard = _compute_overlaps(
        found, truth
    )
    if not len(intersections):
        return float(not (len(true_areas) or len(predicted_areas)))
    order = np.lexsort((-jaccard, true_indices))
    best = order[np.unique(true_indices[order], return_index=True)[1]]
    paired_excess = (predicted_areas[predicted_indices[best]] - intersections[best]).sum()
    unpaired_area = np.delete(predicted_areas, predicted_indices[best]).sum()
    return float(intersections[best].sum() / (true_areas.sum() + paired_excess + unpaired_area))


class Matching(NamedTuple):
    """The result of `match_nuclei`."""

    f1: float  #: the matched pairs, over the mean of the two counts
    pq: float  #: panoptic quality: `f1` times the mean Jaccard index of those pairs
    found: int  #: the number of predicted nuclei
    true: int  #: the number of annotated nuclei


def match_nuclei(found: ArrayLike, truth: ArrayLike) -> Matching:
    """Pair the nuclei of two label images whose intersection over union exceeds 0.5 (Kirillov et al. 2019).

    Parameters
    ----------
    found, truth : (H, W) arrays of integers
        0 for background, and any other number for each nucleus.

    Returns
    -------
    Matching
        F1, panoptic quality and both counts. The scores are 1 if both label images are empty.

    Raises
    ------
    InputError
        If the shapes differ.

    Examples
    --------
    >>> match_nuclei([[1, 1, 1, 0, 0, 0]], [[7, 7, 7, 7, 0, 2]])
    Matching(f1=0.6666666666666666, pq=0.5, found=1, true=2)
    """
    predicted_areas, true_areas, *_, jaccard = _compute_overlaps(found, truth)
    counts = len(predicted_areas), len(true_areas)
    matched, mean_count = jaccard[jaccard > 0.5], sum(counts) / 2
    if not mean_count:
        return Matching(1.0, 1.0, 0, 0)
    return Matching(len(matched) / mean_count, float(matched.sum() / mean_count), *counts)


def _compute_overlaps(prediction: ArrayLike, truth: ArrayLike) -> tuple[NDArray[Any], ...]:
    """Return the areas of the predicted and the true nuclei, then four arrays over the overlapping pairs.

    Those are the predicted index, the true index, the intersection's area and the Jaccard index.
    """
    predicted, true = _as_array_pair(prediction, truth)
    predicted_ids, predicted_areas = np.unique(predicted[predicted != 0], return_counts=True)
    true_ids, true_areas = np.unique(true[true != 0], return_counts=True)
    overlap = (predicted != 0) & (true != 0)
    pair_codes = true_ids.searchsorted(true[overlap]) * len(predicted_ids)
    pair_codes += predicted_ids.searchsorted(predicted[overlap])
    pairs, intersections = np.unique(pair_codes, return_counts=True)
    true_indices, predicted_indices = np.divmod(pairs, max(len(predicted_ids), 1))
    unions = true_areas[true_indices] + predicted_areas[predicted_indices] - intersections
    return predicted_areas, true_areas, predicted_indices, true_indices, intersections, intersections / unions


def mask_beta(truth: ArrayLike) -> float:
    """The "true β" of the SCEM paper: the maximum pseudo-likelihood coupling of a four-neighbor Ising model.

    Parameters
    ----------
    truth : (height, width) array
        Nuclear wherever it is not 0.

    Examples
    --------
    >>> mask_beta(np.random.default_rng(0).random((200, 200)) < 0.5) < 0.05
    True
    """
    return estimate_beta(np.asarray(truth) != 0)


def _as_array_pair(prediction: ArrayLike, truth: ArrayLike) -> tuple[NDArray[Any], NDArray[Any]]:
    predicted, true = np.asarray(prediction), np.asarray(truth)
    if predicted.shape != true.shape:
        raise InputError(f"the prediction has shape {predicted.shape}, but truth has shape {true.shape}")
    return predicted, true
