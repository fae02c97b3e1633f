"""Folds, dirt, ink and borders. Each `add_` function returns a new image, and most also the artifact's mask."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from isostain.color.pixels import Floats, Mask
from isostain.simulation.random_fields import RandomCanvas, sample_key

# Optical densities: green, teal, blue, deep blue, two blacks, red, crimson, purple, orange, brown.
INK_VECTORS: list[tuple[float, float, float]] = [(1, 0.3, 0.65), (1, 0.25, 0.35), (1, 0.55, 0.12)]
INK_VECTORS += [(1, 0.85, 0.2), (1, 1, 1), (1, 1, 1.1)]
INK_VECTORS += [(0.08, 1, 1), (0.1, 1, 0.6), (0.5, 1, 0.2), (0.05, 0.45, 1), (0.5, 0.8, 1)]
_MARGIN_INK_VECTORS = [*INK_VECTORS[:3], (1, 0.6, 0.4), (1, 1, 1), (1, 1, 1), (0.05, 0.3, 1)]


def add_fold(canvas: RandomCanvas, transmittance: Floats, width: float = 8) -> tuple[Floats, Mask]:
    """Overlay one or two more layers of the section, along a tapering band of about `width` pixels."""
    widths = width * (0.7 + 0.5 * canvas.value_noise(max(canvas.log_uniform(4, 16) * width, 24))).clip(-1, 2)
    band = canvas.band_mask(widths, canvas.uniform(0.7, 1 + width / 12), curvature=0.05)
    shifts = canvas.rng.integers(1, int(2 + width), (2, 2)) * canvas.bernoulli(0.7)
    layers = sum(np.log(np.roll(transmittance, shift, (0, 1)).clip(0.02, 1)) for shift in shifts)
    return transmittance * np.exp(band[..., None] * layers * canvas.uniform(0.5, 1.2)), band > 0.5


def add_dirt(canvas: RandomCanvas, transmittance: Floats) -> Floats:
    """Add dust, a coverslip edge, bubbles or smudges. They have no mask, as they count as background."""
    uniform, log_uniform, noise = canvas.uniform, canvas.log_uniform, canvas.value_noise
    match canvas.choice(["dust", "coverslip", "bubbles", "smudges"]):
        case "dust":
            density = (noise(log_uniform(1, 3)) - uniform(1.7, 2.8)).clip(0) * log_uniform(0.3, 4)
        case "coverslip":
            density = canvas.band_mask(log_uniform(0.5, 5), log_uniform(1, 3)) * log_uniform(0.1, 2)
        case "bubbles":
            density = np.zeros(canvas.shape, np.float32)
            for _ in range(canvas.rng.integers(1, 8)):
                radius = log_uniform(0.7, canvas.choice([6, 0.5 * canvas.size]))
                distance = canvas.radial_distance(0.3) - radius
                ring = (1 - np.abs(distance) / log_uniform(1, 1.1 + radius / 12)).clip(0)
                density += (distance < 0) * uniform(0, 0.03)
                density += ring * log_uniform(0.1, 1) * (1 + uniform(0, 1) * noise(1.5)).clip(-0.2)
        case _:
            density = canvas.blob_mask(log_uniform(8, 60), 0.4, log_uniform(0.05, 2)) * uniform(0.01, 0.1)
    return transmittance * np.exp(-density[..., None] * canvas.jitter_color((1, 1, 1.05), 0.05))


def add_pen(canvas: RandomCanvas, transmittance: Floats) -> tuple[Floats, Mask]:
    """Add a marker stroke on the coverslip: defocused, streaky, and from translucent to opaque."""
    uniform, log_uniform = canvas.uniform, canvas.log_uniform
    covers_image = canvas.bernoulli(0.12)
    width = 9 * canvas.size if covers_image else log_uniform(3, 1.2 * canvas.size)
    stroke = canvas.band_mask(width, max(width * uniform(0.02, 0.4), 0.7))
    if canvas.bernoulli(0.2) and not covers_image:
        stroke = canvas.blob_mask(log_uniform(8, 50), uniform(0.1, 0.5), log_uniform(0.1, 1))
    elif canvas.bernoulli(0.3) and not covers_image:  # handwriting and small rings, as on a thumbnail
        width = log_uniform(2.5, 9)
        scale = width * log_uniform(3.5, 12)
        stroke = (width / 2 + 0.5 - 0.7 * scale * np.abs(canvas.value_noise(scale) - uniform(0, 1))).clip(
            0, 1
        )
        stroke *= canvas.blob_mask(3 * scale, uniform(0.3, 0.9), 0.1)
    thickness = stroke * np.exp(uniform(0, 0.35) * canvas.value_noise(log_uniform(3, 30)))
    thickness *= log_uniform(1.6 if covers_image else 0.45, 5)
    vector = canvas.jitter_color(canvas.choice(INK_VECTORS), 0.08)
    if canvas.bernoulli(0.15):
        vector = canvas.rng.random(3, np.float32) ** 2
    if canvas.bernoulli(0.5):  # ink also scatters light
        local_mean = ndimage.uniform_filter(transmittance, (5, 5, 1))
        transmittance = transmittance + stroke[..., None] * uniform(0, 0.8) * (local_mean - transmittance)
    return _apply_ink(transmittance, thickness, vector / vector.max(), uniform(0, 0.08)), thickness > 0.11


def paste_ink(canvas: RandomCanvas, transmittance: Floats, inks: Sequence[Floats]) -> tuple[Floats, Mask]:
    """Paste part of a real pen mark from `inks` (optical densities), at a random scale and often in another color."""
    ink = inks[sample_key(canvas.rng, {index: len(ink) ** 1.5 for index, ink in enumerate(inks)})]
    step, marked = (
        canvas.log_uniform(0.4, 6),
        np.argwhere(ink[::4, ::4].max(axis=-1) >= ink[::4, ::4].max() / 2),
    )
    rows, columns = (
        (4 * center + step * (np.arange(size) - canvas.uniform(0, size))).astype(np.intp)[
            :: canvas.choice([1, -1])
        ]
        for center, size in zip(marked[canvas.rng.integers(len(marked))], canvas.shape, strict=True)
    )
    density = ink[_reflect(rows, len(ink))[:, None], _reflect(columns, ink.shape[1])]
    if canvas.bernoulli(0.6):
        vector = canvas.jitter_color(canvas.choice(INK_VECTORS), 0.08)
        density = density.max(axis=-1, keepdims=True) * vector / vector.max()
    if np.mean(density.max(axis=-1) > 0.05) > 0.8:  # ink over a whole image resembles a dim white point
        width = canvas.log_uniform(0.1, 1) * canvas.size
        density = density * canvas.band_mask(width, max(width * canvas.uniform(0.02, 0.3), 1))[..., None]
    density = density * canvas.log_uniform(0.5, 1.5)
    return transmittance * np.exp(-density), density.max(axis=-1) > 0.11


def _reflect(indices: NDArray[np.intp], length: int) -> NDArray[np.intp]:
    return np.abs((indices + length - 1) % (2 * length - 2) - length + 1)


def add_margin_ink(canvas: RandomCanvas, transmittance: Floats) -> tuple[Floats, Mask]:
    """Add surgical margin ink. Its clumps are larger than nuclei, which may have the same color."""
    uniform, log_uniform, green = canvas.uniform, canvas.log_uniform, transmittance[..., 1]
    if (green < 0.85).mean() < 0.35:  # in loose tissue it seeps along the strands
        clumps = canvas.blob_mask(log_uniform(15, 50), uniform(0.2, 0.6)) * (4 * (0.9 - green)).clip(0, 1)
    else:
        clumps = canvas.band_mask(log_uniform(3, 25), 2)
        clumps *= canvas.blob_mask(log_uniform(4, 10), uniform(0.6, 1), 0.6)
    vector = canvas.jitter_color(canvas.choice(_MARGIN_INK_VECTORS)) * uniform(1.8, 4)
    return _apply_ink(transmittance, clumps, vector, uniform(0, 0.1)), clumps > 0.4


def _apply_ink(transmittance: Floats, thickness: Floats, vector: Floats, flare: float) -> Floats:
    ink = np.exp(-thickness[..., None] * vector)
    return transmittance * ink + flare * (1 - ink)


def add_dark_border(canvas: RandomCanvas, levels: Floats) -> tuple[Floats, Mask]:
    """Add the dark ring around an eyepiece's field of view, or black margins that were not scanned."""
    if canvas.bernoulli(0.6):
        distance = canvas.radial_distance(0.07) - canvas.uniform(0.25, 0.62) * canvas.size
        opacity = (distance / canvas.log_uniform(0.5, 0.06 * canvas.size + 1) + 0.5).clip(0, 1)
        color = canvas.log_uniform(1, 55) * canvas.jitter_color((1, 1, 1), 0.3)
        border = color * np.exp(0.5 * canvas.value_noise(25))[..., None]
    else:
        opacity = _sample_margins(canvas).astype(np.float32)
        border = np.full(3, canvas.choice([0, 0, canvas.uniform(0, 30)]), np.float32)
    return levels + opacity[..., None] * (border - levels), opacity > 0.15


def add_figure_overlay(canvas: RandomCanvas, levels: Floats) -> tuple[Floats, Mask]:
    """Draw the margins, scale bar box or caption of a published figure."""
    mask = _sample_margins(canvas) if canvas.bernoulli(0.45) else _sample_rectangle(canvas)
    level = canvas.choice([255, 255, 255, 255, 254, 0])
    overlay = np.full(levels.shape, level, np.float32)
    if canvas.bernoulli(0.4):  # text
        overlay[(canvas.value_noise(1) > 0.8) & (_sample_rectangle(canvas) | (canvas.y % 12 < 4))] = (
            255 - level
        )
    return np.where(mask[..., None], overlay, levels), mask


def _sample_margins(canvas: RandomCanvas) -> Mask:
    mask = np.zeros(canvas.shape, bool)
    for coordinates, length in zip((canvas.y, canvas.x), canvas.shape, strict=True):
        leading, trailing = (
            canvas.bernoulli(0.5) * canvas.log_uniform(0.02, 0.45) * length for _ in range(2)
        )
        mask |= (coordinates < leading) | (coordinates >= length - trailing)
    return mask


def _sample_rectangle(canvas: RandomCanvas) -> Mask:
    height, width = (max(1, int(canvas.log_uniform(0.04, 0.5) * length)) for length in canvas.shape)
    top, left = canvas.rng.integers(np.subtract(canvas.shape, (height, width)) + 1)
    mask = np.zeros(canvas.shape, bool)
    mask[top : top + height, left : left + width] = True
    return mask
