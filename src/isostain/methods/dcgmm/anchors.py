"""Anchor colors, which summarize a staining, and the smooth map from one set of anchors to another.

An anchor is the color of one tissue class on a slide, as (log density, cx, cy). Anchor 0 is the nuclei.
Training differentiates through these functions, so they take NumPy arrays or PyTorch tensors, with that module
as `xp`. Colors are columns, and any leading axes are batch axes.
"""

from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from isostain.color.hsd import DENSITY_OFFSET

Array = Any

FLARE = 1 / 32  #: added to transmittance before the logarithm: about 8 levels, below which hue is noise
OPPONENT = np.array([[1 / 3, 1 / 3, 1 / 3], [2 / 3, -1 / 3, -1 / 3], [0, 3**-0.5, -(3**-0.5)]], np.float32)
"""The matrix from optical density to its mean, and to the HSD chroma (cx, cy) times that mean."""

_FROM_OPPONENT = np.linalg.inv(OPPONENT)
# The network is trained with these values, which were chosen by the scores on held-out slides.
_NUCLEAR_WEIGHT = 10.0  # every other anchor has weight 1
_MAX_EXPONENT = 0.4  # of the tone curve's exponent from 1
_EXPONENT_RIDGE, _MIXING_RIDGE = 0.03, 0.002  # regularize each fit toward the identity


class Transport(NamedTuple):
    """A monotone tone curve, then a linear map of density. Black and white are fixed points."""

    exponent: Array  #: (1, 1): the curve's exponent minus 1
    pivot: Array  #: the log density at the curve's fixed point
    mixing: Array  #: (3, 3)

    def apply(self, transmittance: Array, xp: ModuleType) -> Array:
        """Map `transmittance` (3, n)."""
        density = to_soft_density(transmittance, xp)
        total = density[..., :1, :] + density[..., 1:2, :] + density[..., 2:, :]
        tone = total.clip(min=0) / 3 + DENSITY_OFFSET
        gain = xp.exp(self.exponent * (xp.log(tone) - self.pivot))
        return from_soft_density(self.mixing @ (density * gain), xp)


def to_soft_density(transmittance: Array, xp: ModuleType) -> Array:
    """Convert to optical density with `FLARE` added, which bounds the density of black."""
    return xp.log((1 + FLARE) / (transmittance + FLARE))


def from_soft_density(density: Array, xp: ModuleType) -> Array:
    """Invert `to_soft_density`, up to a transmittance of about 1.5."""
    return xp.exp(-density.clip(min=-0.4)) * (1 + FLARE) - FLARE


def anchors_to_density(anchors: Array, xp: ModuleType) -> Array:
    """Convert `anchors` (3, k) to soft density (3, k)."""
    tone = xp.exp(anchors[..., :1, :])
    return (
        _as_array_like(_FROM_OPPONENT[:, 1:], anchors, xp) @ anchors[..., 1:, :] + 1
    ) * tone - DENSITY_OFFSET


def density_to_anchors(density: Array) -> Array:
    """Invert `anchors_to_density`, for NumPy arrays only."""
    colors = OPPONENT @ density
    tone = colors[:1].clip(min=0) + DENSITY_OFFSET
    return np.concatenate([np.log(tone), colors[1:] / tone])


def fit_transport(source: Array, confidence: Array, target: Array, xp: ModuleType) -> Transport:
    """Fit the map from the `source` anchors (3, k) to the `target` anchors.

    Each difference is scaled by its `confidence`, from 0 to 1; the remainder is attributed to tissue content.
    """
    source = target + confidence * (source - target)
    weights = np.ones((source.shape[-1], 1), np.float32)
    weights[0] = _NUCLEAR_WEIGHT
    column = _as_array_like(weights / weights.sum(), source, xp)
    pivot = source[..., :1, :] @ column
    tones, changes = source[..., :1, :] - pivot, target[..., :1, :] - source[..., :1, :]
    slope = (tones * changes) @ column / ((tones * tones) @ column + _EXPONENT_RIDGE)
    exponent, gain = _MAX_EXPONENT * xp.tanh(slope / _MAX_EXPONENT), xp.exp(changes @ column)
    # Least squares on each anchor's relative error, so that pale anchors count as much as dark ones.
    relative = xp.exp(-target[..., :1, :]) * column.mT**0.5
    predicted = anchors_to_density(source, xp) * (xp.exp(exponent * tones) * gain * relative)
    residual, identity = (
        anchors_to_density(target, xp) * relative - predicted,
        _as_array_like(np.eye(3), source, xp),
    )
    change = xp.linalg.solve(predicted @ predicted.mT + _MIXING_RIDGE * identity, predicted @ residual.mT).mT
    return Transport(exponent, pivot, gain * (identity + change))


def _as_array_like(values: Array, prototype: Array, xp: ModuleType) -> Array:
    return xp.asarray(values, dtype=prototype.dtype, device=prototype.device)
