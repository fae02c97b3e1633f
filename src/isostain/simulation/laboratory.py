"""The color model of a laboratory and its scanner, which turns one slide into many."""

from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np

from isostain.color.pixels import Bytes, Floats
from isostain.color.stains import TYPICAL_VECTORS, Vectors, make_mixing_matrix
from isostain.simulation.random_fields import Range, sample_uniform
from isostain.simulation.scanner import make_saturation_matrix, quantize_levels, sample_white_point

_TRANSMITTANCE_OFFSET = 0.004  # about one level; it keeps the optical density of black finite
_TISSUE_DENSITY = np.array([0.55, 0.85, 0.45])  # typical of H&E


@dataclass(frozen=True, eq=False, kw_only=True)
class Variation:
    """The distribution that `Laboratory.random` samples. The defaults give the identity.

    Every `_std` but `tint_std` is multiplied by one draw from `magnitude`. Strengths, saturations and tone
    exponents vary in their natural logarithm.
    """

    magnitude: Range = (1, 1)
    max_z_score: float = np.inf  #: truncates the normal distributions

    vectors: Vectors = field(default_factory=TYPICAL_VECTORS.copy)  #: (2, 3): the source's stain vectors
    vector_std: float | Floats = 0  #: a scalar, or (2, 3) for each component
    stain_strength_std: float = 0  #: of each stain
    residual_vector_std: float = 0
    residual_strength_std: float = 0
    target_vectors: Vectors | None = None  #: (3, 3): where the two stains and the residual are moved
    target_weight: Range = (1, 1)  #: how far they are moved, from 0 to 1
    preserve_density: bool = False  #: whether the above leave the mean density of typical tissue unchanged
    density_saturation_std: float = 0
    strength_bias: Range = (0, 0)  #: of both stains; negative is faded
    strength_std: float = 0  #: of both stains

    tone_bias: Range = (0, 0)
    tone_std: float = 0
    channel_tone_std: float = 0
    saturation_std: float = 0  #: in transmittance
    saturation_boost_probability: float = 0  #: some scanners boost the saturation
    crosstalk_std: float = 0
    gamma: Range = (1, 1)
    black_std: float = 0
    channel_black_std: float = 0
    white_level: Range = (255, 255)
    tint_std: float = 0


TYPICAL_VARIATION = Variation(
    magnitude=(0.35, 1.35),  # most laboratories are near the mean, and a few are outliers
    vector_std=0.055,
    stain_strength_std=0.22,
    residual_vector_std=0.06,
    residual_strength_std=0.15,
    strength_bias=(0.03, 0.03),
    strength_std=0.16,
    tone_std=0.11,
    channel_tone_std=0.03,
    saturation_std=0.15,
    saturation_boost_probability=0.1,
    crosstalk_std=0.045,
    gamma=(1, 2.2),
    black_std=0.025,
    channel_black_std=0.008,
    white_level=(226, 258),
    tint_std=0.015,
)
"""Two laboratories from this distribution differ by about ΔE 12, as real ones do."""


class Laboratory(NamedTuple):
    """New stains, followed by a scanner's tone curves, channel mixing, black level and white point."""

    stain_matrix: Floats  #: (3, 3): unmixes the source's optical density, and remixes it with the new stains
    tone_exponents: Floats  #: (3,), on optical density
    channel_matrix: Floats  #: (3, 3), on transmittance; it preserves white
    gamma: Floats  #: (1,): 2.2 if channels are mixed before encoding, as by a color profile, and 1 if after
    black: Floats  #: (3,), as a fraction of `white`
    white: Floats  #: (3,), in levels

    @classmethod
    def random(
        cls, rng: np.random.Generator, spread: float = 1.0, variation: Variation = TYPICAL_VARIATION
    ) -> Self:
        """Sample a laboratory from `variation`, with its `magnitude` multiplied by `spread`."""
        magnitude = spread * sample_uniform(rng, *variation.magnitude)

        def sample_normal(std: float | Floats, *shape: int) -> Floats:
            limit = variation.max_z_score
            return magnitude * std * rng.standard_normal(shape).clip(-limit, limit)

        source = make_mixing_matrix(variation.vectors).T
        stain_strengths = np.exp(sample_normal(variation.stain_strength_std, 2, 1))
        strength = np.exp(
            sample_normal(variation.strength_std, 1) + sample_uniform(rng, *variation.strength_bias)
        )
        target = source.copy()
        target[:2] = (source[:2] + sample_normal(variation.vector_std, 2, 3)).clip(-0.03)
        if variation.target_vectors is not None:
            target += sample_uniform(rng, *variation.target_weight) * (variation.target_vectors - source)
        target[:2] *= stain_strengths
        target[2] *= np.exp(sample_normal(variation.residual_strength_std, 1))
        target[2] += sample_normal(variation.residual_vector_std, 3)
        if variation.preserve_density:
            target *= _TISSUE_DENSITY.mean() / (_TISSUE_DENSITY @ np.linalg.solve(source, target)).mean()
            target[2] *= strength  # or a faded image would keep all of its residual color
        target[:2] *= strength
        if variation.density_saturation_std:
            target @= make_saturation_matrix(
                np.exp(sample_normal(variation.density_saturation_std, 1).item())
            )

        log_saturation = sample_normal(variation.saturation_std, 1).item()
        log_saturation += (rng.random() < variation.saturation_boost_probability) * 0.3 * magnitude
        channel_matrix = make_saturation_matrix(np.exp(log_saturation))
        channel_matrix += sample_normal(variation.crosstalk_std, 3, 3)
        channel_matrix += np.diag(1 - channel_matrix.sum(axis=0))
        log_tone = sample_normal(variation.tone_std, 1) + sample_normal(variation.channel_tone_std, 3)
        parameters = {
            "stain_matrix": np.linalg.solve(source, target),
            "tone_exponents": np.exp(log_tone + sample_uniform(rng, *variation.tone_bias)),
            "channel_matrix": channel_matrix,
            "gamma": np.array([sample_uniform(rng, *variation.gamma)]),
            "black": sample_normal(variation.black_std, 1) + sample_normal(variation.channel_black_std, 3),
            "white": sample_white_point(rng, variation.white_level, variation.tint_std),
        }
        return cls(**{name: value.astype(np.float32) for name, value in parameters.items()})

    def restain(self, density: Floats) -> Floats:
        """Apply the stains and tone curves to optical `density` (..., 3)."""
        remixed = density.reshape(-1, 3) @ self.stain_matrix
        return np.copysign(np.abs(remixed) ** self.tone_exponents, remixed).reshape(density.shape)

    def transmit(self, transmittance: Floats) -> Floats:
        """Apply `restain`, the channel mixing and the black level to `transmittance` (..., 3)."""
        density = self.restain(-np.log(transmittance.reshape(-1, 3) + np.float32(_TRANSMITTANCE_OFFSET)))
        mixed = np.maximum(np.exp(-self.gamma * density) @ self.channel_matrix, 1e-5) ** (1 / self.gamma)
        return (mixed * (1 - self.black) + self.black).reshape(transmittance.shape)

    def scan(self, transmittance: Floats) -> Bytes:
        """Apply `transmit` and the white point, and return 8-bit levels."""
        return quantize_levels(self.transmit(transmittance) * self.white)
