"""Hue, saturation and density (van der Laak et al., 2000). Colors are columns: arrays are (3, n)."""

import numpy as np

from isostain.color.pixels import Floats

# Chroma is singular at zero density, so a small neutral density is added first.
DENSITY_OFFSET = 0.05
_MIN_DENSITY = 0.01
_ROOT_3 = 3**0.5


def to_hsd(density: Floats) -> Floats:
    """Convert RGB optical density to chroma (cx, cy) and mean density."""
    mean = np.maximum((density[0] + density[1] + density[2]) / 3 + DENSITY_OFFSET, _MIN_DENSITY)
    cx = (2 * density[0] - density[1] - density[2]) / (3 * mean)
    return np.stack([cx, (density[1] - density[2]) / (_ROOT_3 * mean), mean])


def from_hsd(hsd: Floats) -> Floats:
    cx, cy, mean = hsd
    return (
        np.stack([1 + cx, 1 + (_ROOT_3 * cy - cx) / 2, 1 - (_ROOT_3 * cy + cx) / 2]) * mean - DENSITY_OFFSET
    )


def to_log_hsd(density: Floats) -> Floats:
    """Convert to HSD with log density, in which stain strength is a shift and classes are more nearly Gaussian."""
    colors = to_hsd(density)
    np.log(colors[2], out=colors[2])
    return colors


def from_log_hsd(colors: Floats) -> Floats:
    return from_hsd(np.concatenate([colors[:2], np.exp(colors[2:])]))
