"""CIELAB (D65) of sRGB colors that are given by their optical density. Colors are columns: (3, n)."""

from types import ModuleType
from typing import Any

import numpy as np

from isostain.color.density import to_density, to_transmittance
from isostain.color.pixels import Floats
from isostain.color.statistics import apply_matrix

_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_XYZ /= _XYZ.sum(axis=1, keepdims=True)  # relative to the white point
_LAB = np.array([[0, 116, 0], [500, -500, 0], [0, 200, -200]])
_FROM_XYZ, _FROM_LAB = np.linalg.inv(_XYZ), np.linalg.inv(_LAB)
_TOE, _OFFSET = 6 / 29, 4 / 29
_TOE_SLOPE = 3 * _TOE**2
_ENCODED_TOE = 0.04045  # of sRGB, in IEC 61966-2-1


def to_lab(density: Floats) -> Floats:
    """Convert optical density to L*, a* and b*. Zero density is white."""
    return rgb_to_lab(to_transmittance(density) * (256 / 255) - 1 / 255, np)


def rgb_to_lab(rgb: Any, xp: ModuleType) -> Any:
    """Convert RGB (..., 3, n) from 0 to 1 to CIELAB. `xp` is NumPy, or PyTorch if gradients are needed."""
    to_xyz, to_axes = (xp.asarray(matrix, dtype=rgb.dtype, device=rgb.device) for matrix in (_XYZ, _LAB))
    # Both transfer functions are linear near 0. `clip` and `exp` are faster than `where` and `**`.
    clipped = rgb.clip(min=_ENCODED_TOE)
    xyz = to_xyz @ (
        xp.exp(2.4 * xp.log(clipped * (1 / 1.055) + 0.055 / 1.055)) + (rgb - clipped) * (1 / 12.92)
    )
    return to_axes @ xp.minimum(
        xp.exp(xp.log(xyz.clip(min=_TOE**3)) * (1 / 3)) - _OFFSET, xyz * (1 / _TOE_SLOPE)
    )


def from_lab(lab: Floats) -> Floats:
    """Invert `to_lab`. Negative channels are clipped to black."""
    roots = apply_matrix(_FROM_LAB, lab) + _OFFSET
    clipped = np.maximum(roots, _TOE)
    linear = np.maximum(
        apply_matrix(_FROM_XYZ, clipped * clipped * clipped + (roots - clipped) * _TOE_SLOPE), 0
    )
    encoded = np.exp(np.log(np.maximum(linear, _ENCODED_TOE / 12.92)) * (1 / 2.4))
    return to_density(np.minimum(encoded * (255 * 1.055) - 255 * 0.055, linear * (255 * 12.92)), 255)


def ciede2000(lab1: Floats, lab2: Floats) -> Floats:
    """Compute the CIEDE2000 difference (...) between CIELAB colors (3, ...), as defined in CIE 142-2001."""

    def compute_chroma_weight(chroma: Floats) -> Floats:
        return np.sqrt(chroma**7 / (chroma**7 + 25.0**7))

    a_scale = 1.5 - compute_chroma_weight((np.hypot(lab1[1], lab1[2]) + np.hypot(lab2[1], lab2[2])) / 2) / 2
    first, second = (lab[1] * a_scale + 1j * lab[2] for lab in (lab1, lab2))
    hue_angle = np.angle(second * first.conjugate())
    hue = (np.angle(first) + hue_angle / 2) % (2 * np.pi)
    chroma, lightness = (abs(first) + abs(second)) / 2, ((lab1[0] + lab2[0]) / 2 - 50) ** 2
    hue_weight = 1 + sum(
        weight * np.cos(harmonic * hue + np.radians(shift))
        for weight, harmonic, shift in ((-0.17, 1, -30), (0.24, 2, 0), (0.32, 3, 6), (-0.2, 4, -63))
    )
    delta_l = (lab2[0] - lab1[0]) / (1 + 0.015 * lightness / np.sqrt(20 + lightness))
    delta_c = (abs(second) - abs(first)) / (1 + 0.045 * chroma)
    delta_h = 2 * np.sqrt(abs(first * second)) * np.sin(hue_angle / 2) / (1 + 0.015 * chroma * hue_weight)
    rotation = (
        -2
        * compute_chroma_weight(chroma)
        * np.sin(np.pi / 3 * np.exp(-(((np.degrees(hue) - 275) / 25) ** 2)))
    )
    return np.sqrt(delta_l**2 + delta_c**2 + delta_h**2 + rotation * delta_c * delta_h)
