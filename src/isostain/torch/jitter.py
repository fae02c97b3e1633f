"""Replace the stain vectors of H&E colors without amplifying the noise of dark pixels."""

import numpy as np

from isostain.color.density import from_density, to_density
from isostain.color.pixels import Floats
from isostain.color.stains import TYPICAL_VECTORS
from isostain.color.statistics import apply_matrix

_SOURCE_VECTORS = TYPICAL_VECTORS.astype(np.float32)
_GRAM_TERMS = _SOURCE_VECTORS[[0, 0, 1]] * _SOURCE_VECTORS[[0, 1, 1]]  # H·H, H·E and E·E for each channel
_NOISE_FLOOR = 8  # 8-bit levels; it keeps the weighted fit well conditioned where two channels are 0


def replace_stains(stain_vectors: Floats, white_point: Floats, colors: Floats) -> Floats:
    """Render `colors` with `stain_vectors` in place of typical hematoxylin and eosin.

    Sensor and JPEG noise is additive in intensity, so it is large in the optical density of a dark channel. A
    linear map of density would read it as a negative concentration, and scale that into a bright speck. So the
    concentrations are non-negative, and the residual is carried over as an intensity, with a gain of at most 1.

    Parameters
    ----------
    stain_vectors : (2, 3) ndarray
        The RGB optical density of one unit of hematoxylin and of eosin.
    white_point : (3,) ndarray
        The background's RGB, from 0 to 255.
    colors : (3, n) ndarray
        RGB from 0 to 1.

    Returns
    -------
    (3, n) ndarray
        RGB on the same scale, not clipped.
    """
    levels, white_column = 255 * colors, white_point[:, None]
    hematoxylin, eosin = _fit_concentrations(to_density(levels, white_column), (levels + _NOISE_FLOOR) ** 2)
    fitted, rendered = (
        from_density(vectors[0] * hematoxylin + vectors[1] * eosin, white_column)
        for vectors in (_SOURCE_VECTORS[..., None], stain_vectors.astype(np.float32)[..., None])
    )
    residual_gain = np.minimum((rendered + 1) / (fitted + 1), 1)
    result = rendered + residual_gain * (levels - fitted)
    # A large hue shift can make hematoxylin neutral or green. H&E is never green, so no color may become greener.
    green_excess = np.maximum(levels[1] - np.maximum(levels[0], levels[2]), 0)
    result[1] = np.minimum(result[1], np.maximum(result[0], result[2]) + green_excess)
    return result / 255


def _fit_concentrations(density: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """Weighted non-negative least squares: hematoxylin and eosin (n,) from `density` and `weights`, both (3, n)."""
    hh, he, ee = apply_matrix(_GRAM_TERMS, weights)
    h_projection, e_projection = apply_matrix(_SOURCE_VECTORS, weights * density)
    unconstrained_eosin = (hh * e_projection - he * h_projection) / (hh * ee - he * he)
    hematoxylin = np.maximum((h_projection - he * np.maximum(unconstrained_eosin, 0)) / hh, 0)
    return hematoxylin, np.maximum((e_projection - he * hematoxylin) / ee, 0)
