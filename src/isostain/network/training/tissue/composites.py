"""Composites of real tissue, real pen and simulated artifacts, with ground truth."""

from typing import NamedTuple

import numpy as np
from scipy import ndimage

from isostain.color.pixels import Bytes, Floats
from isostain.network.training.corpus import UNLABELED
from isostain.network.training.tissue.slides import MIN_TISSUE_DENSITY, TrainingSet, sample_view
from isostain.simulation import Degradation, Laboratory, RandomCanvas, artifacts, scanner, stains
from isostain.simulation.random_fields import sample_key
from isostain.tissue.classes import BACKGROUND, BORDER, FOLD, PEN, TISSUE

_DATASET_WEIGHTS = {"atlas": 55, "camelyon": 7, "oral": 4, "oscc": 4, "brecahad": 5, "labs": 9, "consep": 5}
_DATASET_WEIGHTS |= {
    "tnbc": 5,
    "nuinsseg": 12,
    "phantom": 3,
    "puma": 3,
    "brca": 8,
    "amonuseg": 2,
    "atnorm": 5,
}
_MAX_REGION_MPP = 4.0  # coarser views mostly come from overviews
_MAX_CLEAR_DENSITY = 0.04  # below this, a pixel shows the white point
_DEGRADATION = Degradation(
    noise_std=(0.05, 3), monochrome_noise_std=(0.05, 2.2), jpeg_probability=0.15, jpeg_quality=(70, 95)
)
_NOISY_DEGRADATION = _DEGRADATION._replace(monochrome_noise_std=(0.17, 7.7))


class Composite(NamedTuple):
    image: Bytes
    labels: (
        Bytes  #: of each pixel, from `PIXEL_CLASSES`, or `UNLABELED`. Tissue includes its fat and small gaps
    )
    stained_labels: Bytes  #: the same, but only stained pixels are tissue, and none is `UNLABELED`
    white_point: Floats
    clear_fraction: float  #: of the pixels that show the white point


def make_composite(
    canvas: RandomCanvas, training_set: TrainingSet, stain: str, mpp: float, *, alias: bool
) -> Composite:
    """Sample an image of `stain` from `STAIN_CLASSES`, with `mpp` µm between samples and random artifacts."""
    transmittance, max_density, labels = _sample_stained_tissue(canvas, training_set, stain, mpp, alias)
    is_stained = max_density > np.where(labels == TISSUE, 0.7, 1) * MIN_TISSUE_DENSITY
    size_factor = min(canvas.size / 48, 1)  # small images have fewer artifacts
    if canvas.bernoulli(0.15) and canvas.size >= 32 and mpp < 40:
        width = np.clip(canvas.log_uniform(25, 220) / mpp, 2, 0.45 * canvas.size)
        folded, mask = artifacts.add_fold(canvas, transmittance, width)
        transmittance = np.where((labels == TISSUE)[..., None], folded, transmittance)
        mask &= labels == TISSUE
        labels[mask] = UNLABELED  # a fold of fat looks like a septum
        labels[mask & (ndimage.uniform_filter(np.float32(is_stained), 9) > 0.6)] = FOLD
    while canvas.bernoulli(0.25 if is_stained.mean() > 0.2 else 0.5):
        transmittance = artifacts.add_dirt(canvas, transmittance)
    if stain != "darkfield":
        while canvas.bernoulli(0.17 * size_factor):
            transmittance, mask = artifacts.add_pen(canvas, transmittance)
            labels[mask] = PEN
        if training_set.inks and canvas.bernoulli(0.1 * size_factor):
            transmittance, mask = artifacts.paste_ink(canvas, transmittance, training_set.inks)
            labels[mask] = PEN
        if mpp < _MAX_REGION_MPP and canvas.bernoulli(0.07 * size_factor):
            transmittance, mask = artifacts.add_margin_ink(canvas, transmittance)
            labels[mask] = PEN

    is_photograph = canvas.bernoulli(0.25 if mpp < _MAX_REGION_MPP else 0.05)
    if is_photograph:
        white_point, gain = scanner.sample_microscope_illumination(canvas)
    else:
        level_range, tint_std = ((254, 275), 0) if canvas.bernoulli(0.08) else ((222, 256), 0.012)
        white_point = scanner.sample_white_point(canvas.rng, level_range, tint_std)
        gain = np.ones(canvas.shape, np.float32)
    levels: Floats = transmittance * (gain[..., None] * white_point)
    if stain == "darkfield":
        levels = 255 * stains.render_fluorescence(canvas, -np.log(transmittance.clip(0.01)))
    elif canvas.bernoulli((0.35 if is_photograph else 0.04) * size_factor):
        levels, mask = artifacts.add_dark_border(canvas, levels)
        labels[mask] = BORDER
    degradation = _NOISY_DEGRADATION if canvas.bernoulli(0.15) else _DEGRADATION
    levels = degradation.apply_analog(levels, canvas.rng)
    if canvas.bernoulli(0.12) and white_point.min() < 250:  # otherwise a white overlay equals the background
        levels, mask = artifacts.add_figure_overlay(canvas, levels)
        labels[mask] = BORDER
    if stain == "grey":
        levels = levels.mean(axis=-1, keepdims=True).repeat(3, axis=-1)
        white_point = np.full(3, white_point.mean())
    if stain == "swapped":
        levels, white_point = levels[..., ::-1], white_point[::-1]

    stained_labels = np.where((labels == TISSUE) | (labels == UNLABELED), TISSUE * is_stained, labels)
    is_unobstructed = stained_labels <= TISSUE
    mean_gain = gain[is_unobstructed].mean() if is_unobstructed.any() else 1
    return Composite(
        image=degradation.digitize(np.ascontiguousarray(levels), canvas.rng),
        labels=labels,
        stained_labels=stained_labels.astype(np.uint8),
        white_point=(white_point * mean_gain).clip(1, 255),
        clear_fraction=float(np.mean((stained_labels == BACKGROUND) & (max_density < _MAX_CLEAR_DENSITY))),
    )


def _sample_stained_tissue(
    canvas: RandomCanvas, training_set: TrainingSet, stain: str, mpp: float, alias: bool
) -> tuple[Floats, Floats, Bytes]:
    """Return the transmittance in a random laboratory, the peak optical density before that, and the labels."""
    slides = training_set.slides
    # The fewer real slides a stain has, the more often it is rendered from H&E.
    real_probability = min(0.25 + 0.04 * len(slides.get(stain, ())), 0.6) if stain in stains.RECIPES else 1
    is_real = stain in slides and canvas.bernoulli(real_probability)
    dataset = sample_key(
        canvas.rng, {name: _DATASET_WEIGHTS[name] for name in _DATASET_WEIGHTS if name in slides}
    )
    if mpp > _MAX_REGION_MPP and "atlas" in slides and canvas.bernoulli(0.7):
        dataset = "atlas"
    slide = canvas.choice(slides[stain if is_real else dataset])
    transmittance, labels = sample_view(canvas, slide, mpp, alias=alias)
    if alias and canvas.bernoulli(0.1):  # a mosaic of patches from different locations
        checkerboard = (canvas.y // 32 + canvas.x // 32) % 2 > 0
        second_transmittance, second_labels = sample_view(canvas, slide, mpp, alias=alias)
        transmittance[checkerboard], labels[checkerboard] = (
            second_transmittance[checkerboard],
            second_labels[checkerboard],
        )
    if canvas.bernoulli(0.24):  # mostly or only background
        fraction = canvas.choice([-9, canvas.uniform(-0.1, 0.2), *[canvas.uniform(0.1, 0.7)] * 2])
        scale = canvas.log_uniform(0.15, 1.3) * max(canvas.size, 56)
        opacity = canvas.blob_mask(scale, fraction, canvas.log_uniform(1, 5) / scale)
        transmittance = 1 + (transmittance - 1) * opacity[..., None]
        labels[opacity < 0.5] = BACKGROUND

    recipe = None if is_real else stains.RECIPES.get(stain)
    if stain in stains.HARD_RECIPES and not is_real and canvas.bernoulli(0.07):
        recipe = canvas.choice(stains.HARD_RECIPES[stain])
    density = -np.log(transmittance.clip(0.01))
    if recipe:
        density = np.where((labels == PEN)[..., None], density, stains.apply_recipe(canvas, density, recipe))
        transmittance = np.exp(-density)
    elif stain == "H&E" and canvas.bernoulli(0.05):
        transmittance = np.exp(-stains.remove_hematoxylin(canvas, density))
    elif stain in ("H&E", "swapped") and canvas.bernoulli(0.08):
        transmittance = np.exp(-stains.deepen_hematoxylin(canvas, density))
    if canvas.bernoulli(0.8):
        spread = canvas.uniform(0.2, 0.7) if recipe or is_real else canvas.uniform(0.4, 1.3)
        transmittance = Laboratory.random(canvas.rng, spread).transmit(transmittance).clip(0)
    if canvas.bernoulli(0.15):  # more contrast: nuclei and epithelium are then as dark as a fold
        gray = -np.log(transmittance[..., 1:2].clip(0.01, 1))
        transmittance = transmittance ** (1 + canvas.uniform(0.3, 1) * (gray - 0.5).clip(-0.3, 0.7))
    if canvas.bernoulli(0.16):  # faded, or a thick section
        transmittance = transmittance ** canvas.choice([canvas.uniform(0.3, 0.7), canvas.uniform(1.3, 2.3)])
    return transmittance, np.maximum(np.maximum(density[..., 0], density[..., 1]), density[..., 2]), labels
