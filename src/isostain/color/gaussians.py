"""Gaussian mixtures of colors, and optimal transport between Gaussians."""

from typing import NamedTuple, Self

import numpy as np

from isostain.color.pixels import Floats

VARIANCE_FLOOR = 1e-4
_MAX_SEPARATION_GAIN = 3.0
_PRIOR_PIXELS = 8  # pseudo-count of the pooled statistics in each class, so that an empty class is defined


class Mixture(NamedTuple):
    shares: Floats  #: (classes,): the mixing weights; the name is a key in stored references
    means: Floats  #: (classes, 3)
    covariances: Floats  #: (classes, 3, 3)

    @classmethod
    def from_responsibilities(cls, colors: Floats, responsibilities: Floats) -> Self:
        """Fit to `colors` (3, n) given their `responsibilities` (classes, n): the M step of EM."""
        center = colors.mean(axis=1, keepdims=True)
        x, y, z = colors - center
        terms = np.stack([np.ones_like(x), x, y, z, x * x, x * y, x * z, y * y, y * z, z * z])
        # Not BLAS, whose sums depend on its thread count.
        sums = np.einsum("kn,tn->kt", responsibilities, terms).astype(np.float64)
        sums += _PRIOR_PIXELS * sums.sum(axis=0) / sums[:, 0].sum()
        means = sums[:, 1:4] / sums[:, :1]
        squares = sums[:, [[4, 5, 6], [5, 7, 8], [6, 8, 9]]] / sums[:, :1, None]
        covariances = squares - means[:, None] * means[..., None] + VARIANCE_FLOOR * np.eye(3)
        return cls(sums[:, 0] / sums[:, 0].sum(), means + center.T, covariances)

    def merge_classes(self, classes: slice) -> tuple[Floats, Floats]:
        """Return the pooled mean and covariance of `classes`."""
        if not len(self.shares) == len(self.means) == len(self.covariances):
            raise ValueError("shares, means and covariances must have the same number of classes")
        weights = self.shares[classes] / self.shares[classes].sum()
        mean = weights @ self.means[classes]
        offsets = self.means[classes] - mean
        second_moments = self.covariances[classes] + offsets[:, None] * offsets[..., None]
        return mean, (weights[:, None, None] * second_moments).sum(axis=0)

    def compute_posterior(self, colors: Floats) -> Floats:
        """Return p(class | color), as (classes, n)."""
        whiten = _matrix_power(self.covariances, -0.5)
        distances = np.square(whiten @ (colors - self.means[..., None])).sum(axis=1)
        return softmax(np.log(self.shares * np.linalg.det(whiten))[:, None] - distances / 2)


def softmax(logits: Floats) -> Floats:
    """Compute the softmax over the first axis."""
    weights = np.exp(logits - logits.max(axis=0))
    weights /= weights.sum(axis=0)
    return weights


def _matrix_power(matrices: Floats, exponent: float) -> Floats:
    """Raise symmetric positive definite `matrices` (..., d, d) to `exponent`."""
    values, vectors = np.linalg.eigh(matrices)
    return (vectors * values[..., None, :] ** exponent) @ vectors.mT


def compute_transport(source: Floats, target: Floats, max_gain: float = np.inf) -> Floats:
    """Return the optimal transport matrices A from covariances `source` to `target`: A S Aᵀ = T.

    Unlike a map between eigenvectors, A is unique and never flips an axis. Its eigenvalues are clipped to the range
    1 / `max_gain` to `max_gain`.
    """
    root = _matrix_power(source, 0.5)
    inverse_root = np.linalg.inv(root)
    gains, axes = np.linalg.eigh(inverse_root @ _matrix_power(root @ target @ root, 0.5) @ inverse_root)
    return (axes * gains.clip(1 / max_gain, max_gain)[..., None, :]) @ axes.mT


def compute_chroma_deficit(source: Floats, target: Floats) -> Floats:
    """Return the offset (3,) to subtract from the target mean of class 0, given the class means (k, 3) in HSD.

    Its chroma difference from the other classes may grow by at most _MAX_SEPARATION_GAIN. So in tissue without
    nuclei, where class 0 is only the denser stroma, it keeps the color of the stroma.
    """
    source_offset, target_offset = (means[0, :2] - means[1:, :2].mean(axis=0) for means in (source, target))
    fraction = np.clip(
        _MAX_SEPARATION_GAIN * (source_offset @ target_offset) / (target_offset @ target_offset + 1e-9), 0, 1
    )
    return np.append((1 - fraction) * (target_offset - source_offset), 0)
