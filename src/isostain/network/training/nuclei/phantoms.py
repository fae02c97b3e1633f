"""Synthetic training images: phantoms with random morphology, texture and artifacts, at about 0.5 µm/px."""

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from isostain.color.pixels import Bytes, Floats, Mask
from isostain.color.stains import normalize_vectors
from isostain.phantom import Cells, phantom
from isostain.simulation import Degradation, RandomCanvas, debris
from isostain.simulation.random_fields import smooth_mask

Labels = NDArray[np.int32]

_SHAPE = (256, 256)
_VECTOR_RANGE = [(0.5, 0.72, 0.22), (0.08, 0.9, 0.25)], [(0.72, 0.72, 0.5), (0.36, 0.9, 0.62)]  # lower, upper
_TISSUE_DEGRADATION = Degradation(
    blur=(0, 0.7), jpeg_probability=1, jpeg_quality=(70, 100), jpeg_modes=("4:4:4", "4:4:4", "4:2:0")
)
_BACKGROUND_DEGRADATION = Degradation(
    noise_std=(0.3, 1.5), jpeg_probability=1, jpeg_quality=(20, 85), jpeg_modes=("RGB", "4:2:0")
)


def make_tissue_image(seed: int, *, has_nuclei: bool = True) -> tuple[Bytes, Labels]:
    """Return an 8-bit image and its labels."""
    canvas = RandomCanvas(np.random.default_rng(seed), _SHAPE)
    stains, labels, tissue = _sample_tissue(canvas, has_nuclei)
    stains = _add_texture(canvas, stains, labels > 0, tissue)
    if canvas.bernoulli(0.2):
        stains, labels = _convert_to_adipose(canvas, stains, labels)
    vectors = normalize_vectors(canvas.uniform(*_VECTOR_RANGE))
    density: Floats = np.moveaxis(stains, 0, -1) * np.exp(canvas.uniform(-0.4, 0.25, 2)) @ vectors
    if canvas.bernoulli(0.25):
        density = debris.add_blood(canvas, density, labels > 0, _sample_ellipses)
    if canvas.bernoulli(0.1):
        if canvas.bernoulli(0.5):  # ink on the background
            density, labels = 0.03 * density, 0 * labels
        density = debris.add_granular_ink(canvas, density, labels > 0)
    return _TISSUE_DEGRADATION.apply(250 * np.exp(-density) + canvas.uniform(0, 5), canvas.rng), labels


def make_background_image(seed: int) -> Bytes:
    """Return only background, on which JPEG leaves faint blocks as large as nuclei."""
    canvas = RandomCanvas(np.random.default_rng(seed), _SHAPE)
    drift = np.dstack([canvas.gaussian_noise(canvas.log_uniform(2, 20)) for _ in range(3)])
    levels = canvas.uniform(238, 250, 3) + drift * canvas.log_uniform(0.3, 1.5)
    return _BACKGROUND_DEGRADATION.apply(levels, canvas.rng)


def make_debris_layer(seed: int) -> Floats:
    """Return a layer for `debris.add_debris`."""
    return debris.make_debris(RandomCanvas(np.random.default_rng(seed), _SHAPE), _sample_ellipses)


def _sample_ellipses(canvas: RandomCanvas, radius: float, density: float) -> Floats:
    cells = Cells(canvas.uniform(0.3, 1), radius, canvas.uniform(1.1, 1.8), lymphocyte_fraction=1)
    seed = int(canvas.rng.integers(1 << 30))
    labels = phantom(canvas.shape, seed=seed, density=density, glass=0, cells=cells).labels
    return smooth_mask(labels > 0, canvas.uniform(0.5, 1.3))


def _sample_tissue(canvas: RandomCanvas, has_nuclei: bool) -> tuple[Floats, Labels, Mask]:
    """Return the concentrations (2, height, width), the labels and the tissue mask."""
    uniform, log_uniform, noise = canvas.uniform, canvas.log_uniform, canvas.gaussian_noise
    is_vesicular = canvas.bernoulli(0.4)  # such nuclei are paler than their cytoplasm
    chromatin = log_uniform(0.1, 0.6) if is_vesicular else log_uniform(0.45, 2.0)
    cells = Cells(
        epithelial_fraction=np.clip(uniform(0.3 if is_vesicular else -0.1, 1.3), 0, 1),
        radius=log_uniform(3.2, 7.5) if is_vesicular else log_uniform(2.6, 7),
        elongation=1.1 + canvas.rng.exponential(0.25 if is_vesicular else 0.45),
        spacing=uniform(0.75, 1.1),
        chromatin=chromatin,
        nuclear_membrane=uniform(0.45, 1.4) if is_vesicular else uniform(0, 0.9),
        chromatin_variation=uniform(0.3, 0.75) if is_vesicular else uniform(0.1, 0.45),
        cytoplasm=(uniform(0.03, 0.3 + 0.27 * chromatin), uniform(0.05, 0.85)),
        membranes=canvas.choice([uniform(-1, 0), uniform(0, 0.6), uniform(0, 0.6), uniform(0.5, 2)]),
        lymphocyte_fraction=uniform(0, 1),
    )
    truth = phantom(
        _SHAPE,
        seed=int(canvas.rng.integers(1 << 30)),
        mpp=log_uniform(0.43, 0.6),
        density=log_uniform(0.1, 5) * has_nuclei,
        glass=canvas.choice([0, uniform(0, 0.2), uniform(0, 0.5)]),
        cells=cells,
    )
    # An elastic deformation at two scales, as real nuclei are indented and bent.
    fine, coarse = uniform(0, 0.6), uniform(0, 2)
    coordinates = np.indices(_SHAPE) + np.array([fine * noise(3) + coarse * noise(9) for _ in range(2)])
    planes = [*np.moveaxis(truth.concentrations, -1, 0), truth.labels, truth.glass]
    hematoxylin, eosin, labels, background = (
        ndimage.map_coordinates(plane, coordinates, order=order, mode="nearest")
        for plane, order in zip(planes, (1, 1, 0, 0), strict=True)
    )
    # Nuclei that lie mostly outside the section are faint.
    gains = 1 - uniform(0, 0.55) * canvas.rng.random(labels.max() + 1) ** 2
    hematoxylin *= smooth_mask(np.where(labels, gains[labels], 1))
    hematoxylin *= np.exp(uniform(0.03, 0.2) * noise(uniform(1.5, 4)))
    if canvas.bernoulli(0.7 if is_vesicular else 0.3):
        nucleoli = _sample_nucleoli(canvas, labels)
        hematoxylin += uniform(0.6, 1.6) * nucleoli
        eosin += uniform(0, 0.9) * nucleoli
    return np.stack([hematoxylin, eosin]), labels, ~background


def _sample_nucleoli(canvas: RandomCanvas, labels: Labels) -> Floats:
    mask, relative_radius = np.zeros(labels.shape), canvas.uniform(0.12, 0.36)
    for indices in ndimage.value_indices(labels, ignore_value=0).values():
        coordinates = np.transpose(indices)
        if len(coordinates) > 90 and canvas.bernoulli(0.7):
            radius = (len(coordinates) / np.pi) ** 0.5
            center = coordinates.mean(axis=0) + canvas.rng.normal(0, 0.22 * radius, 2)
            distance = np.hypot(*(coordinates - center).T)
            mask[indices] = (0.5 + radius * relative_radius * canvas.uniform(0.6, 1.2) - distance).clip(0, 1)
    return smooth_mask(mask)


def _add_texture(canvas: RandomCanvas, stains: Floats, nuclei: Mask, tissue: Mask) -> Floats:
    uniform, noise, inside = canvas.uniform, canvas.gaussian_noise, smooth_mask(nuclei)
    (hematoxylin, eosin), outside = stains.copy(), 1 - inside
    hematoxylin += uniform(0, 0.25) * (noise(uniform(3, 14)) + 0.7).clip(0) * tissue * (0.3 + eosin)
    hematoxylin += uniform(0, 0.25) * eosin
    eosin += inside * uniform(0, 0.6) * np.minimum(hematoxylin, 0.7)
    gain = np.exp(
        uniform(0.03, 0.33) * noise(uniform(0.6, 1.2)) + uniform(0.03, 0.25) * noise(uniform(1.5, 4))
    )
    if canvas.bernoulli(0.5):  # strands and specks
        strands = np.exp(-((noise(uniform(3, 8)) / uniform(0.08, 0.3)) ** 2)) * (noise(6) + 0.2).clip(0, 1.5)
        hematoxylin += outside * tissue * uniform(0, 0.6) * (strands + 2 * (noise(0.9) - 2.2).clip(0))
    if canvas.bernoulli(0.5):  # tears and clear cytoplasm
        gain *= 1 - uniform(0.5, 1) * (uniform(1, 3) * (noise(uniform(1.5, 9)) - uniform(-0.5, 1.3))).clip(
            0, 1
        )
    if canvas.bernoulli(0.25):  # vacuoles
        gain *= 1 - uniform(0.6, 1) * _sample_ellipses(canvas, uniform(2, 10), uniform(0.05, 1))
    if canvas.bernoulli(0.2):  # perinuclear halos
        width = uniform(1.5, 5) * (1 + 0.4 * noise(6))
        gain *= 1 - uniform(0.4, 0.9) * (width - ndimage.distance_transform_edt(~nuclei)).clip(0, 1)
    if canvas.bernoulli(0.25):  # fibers in cross section
        eosin += outside * uniform(0.2, 0.8) * _sample_ellipses(canvas, uniform(2, 7), uniform(0.05, 1))
    return np.stack([hematoxylin, eosin]) * (inside + outside * gain)


def _convert_to_adipose(canvas: RandomCanvas, stains: Floats, labels: Labels) -> tuple[Floats, Labels]:
    """Keep only thin septa of tissue, and crop the nuclei to them."""
    uniform, noise = canvas.uniform, canvas.gaussian_noise
    distance = ndimage.distance_transform_edt(np.abs(noise(uniform(12, 30))) > 0.03)
    septal_nuclei = np.isin(labels, labels[distance < 2]) & (labels > 0)
    septa = distance < uniform(0.5, 3) * np.exp(0.7 * noise(10)) + uniform(10, 30) * smooth_mask(
        septal_nuclei, 6
    )
    components = ndimage.label(septa & (labels > 0))[0]
    # One label for each pair of a nucleus and a connected component.
    pairs = np.where(components, components * (labels.max() + 1) + labels, 0)
    _, pieces, areas = np.unique(pairs, return_inverse=True, return_counts=True)
    is_fragment = (areas[pieces] < 25) & (pieces > 0)
    film = uniform(0, 0.3) * smooth_mask(noise(12) > 0.8, 1.5) * (labels == 0)
    gain = np.maximum(smooth_mask(septa & ~is_fragment, uniform(0.5, 1)), film)
    return stains * gain, (pieces * ~is_fragment).astype(np.int32)
