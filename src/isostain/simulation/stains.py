"""Render real H&E tissue as other stains.

A recipe maps the normalized hematoxylin and eosin concentrations to (concentration, stain vector) pairs.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np
from scipy import ndimage

from isostain.color.pixels import Floats
from isostain.color.stains import TYPICAL_VECTORS, make_unmixing_matrix
from isostain.simulation.random_fields import RandomCanvas

Layers = Iterator[tuple[Floats, Floats]]
Recipe = Callable[[RandomCanvas, Floats, Floats], Layers]

_HEMATOXYLIN, _EOSIN = TYPICAL_VECTORS
_COUNTERSTAIN, _DAB, _FAST_RED = (0.70, 0.63, 0.33), (0.33, 0.56, 0.76), (0.15, 0.88, 0.50)
_YELLOW, _ANILINE_BLUE, _LIGHT_GREEN = (0.08, 0.30, 0.92), (0.85, 0.50, 0.15), (0.85, 0.28, 0.36)
_VIOLET_SHIFT = np.array([-0.1, 0.07, 0.04])
_FLUOROPHORES = [(0, 0.1, 1), (0, 1, 0.1), (1, 0.05, 0), (1, 0, 1), (0, 1, 1), (1, 0.6, 0), (1, 1, 1)]


def unmix_stains(density: Floats) -> Floats:
    """Return the non-negative hematoxylin and eosin concentrations (2, ...) of optical `density` (..., 3)."""
    matrix = make_unmixing_matrix(TYPICAL_VECTORS)[:2].astype(np.float32)
    return np.moveaxis((density @ matrix.T).clip(0), -1, 0)


def mix_stains(layers: Iterable[tuple[Floats, Floats]]) -> Floats:
    """Return the optical density (..., 3) of (concentration, stain vector) pairs."""
    return np.sum([concentration[..., None] * vector for concentration, vector in layers], axis=0)


def apply_recipe(canvas: RandomCanvas, density: Floats, recipe: Recipe) -> Floats:
    """Render the optical `density` of H&E with `recipe`."""
    nuclei, stroma = unmix_stains(density)
    gray = density.mean(axis=-1, keepdims=True)
    tissue = gray[..., 0] > 0.1
    if tissue.any():  # the recipe sets its own strength
        nuclei = nuclei / max(np.percentile(nuclei[tissue], 95), 0.25)
        stroma = stroma / max(np.percentile(stroma[tissue], 90), 0.25)
    rendered = mix_stains(recipe(canvas, nuclei, stroma))
    # Restore the chroma noise of the scan, or a network could recognize a rendered image by its absence.
    chroma_noise = np.roll(density - gray - ndimage.uniform_filter(density - gray, (3, 3, 1)), 3, axis=0)
    gain = canvas.uniform(0, 0.7) * (rendered.mean(axis=-1, keepdims=True) + 0.1).clip(0, 1)
    return rendered + gain * chroma_noise


def deepen_hematoxylin(canvas: RandomCanvas, density: Floats) -> Floats:
    """Model Gill's hematoxylin: nuclei nearly the color of blue ink, in tissue that is still pink."""
    nuclei, stroma = unmix_stains(density)
    blue = nuclei ** canvas.uniform(1, 1.8) * canvas.log_uniform(1, 3.5)
    vectors = canvas.jitter_color((0.72, 0.66, 0.24), 0.04), canvas.jitter_color(_EOSIN, 0.05)
    return mix_stains(zip((blue, stroma * canvas.uniform(0.3, 1)), vectors, strict=True))


def remove_hematoxylin(canvas: RandomCanvas, density: Floats) -> Floats:
    """Model necrosis, collagen, and sections whose hematoxylin has faded."""
    vector = (_HEMATOXYLIN - canvas.uniform(0, 0.6) * _EOSIN).astype(np.float32)
    return density - canvas.uniform(0.6, 1) * unmix_stains(density)[0, ..., None] * vector


def render_fluorescence(canvas: RandomCanvas, density: Floats) -> Floats:
    """Render the optical `density` of H&E as a fluorescence image, with intensities from about 0 to 1."""
    emission = mix_stains(
        ((stain / (stain.max() + 0.1)) ** canvas.uniform(1.3, 3), canvas.jitter_color(color, 0.03))
        for stain in unmix_stains(density)[: canvas.choice([1, 2, 2])]
        for color in [canvas.choice(_FLUOROPHORES)]
    )
    return emission * canvas.log_uniform(0.4, 1.8) + canvas.uniform(0, 0.04)


def _render_counterstain(canvas: RandomCanvas, nuclei: Floats, stroma: Floats, max_excess: float) -> Layers:
    """Hematoxylin alone, from light blue to an overstained violet that also tints the cytoplasm."""
    excess = canvas.uniform(0, max_excess)
    vector = canvas.jitter_color(_COUNTERSTAIN + (excess + canvas.uniform(-0.2, 0.4)) * _VIOLET_SHIFT, 0.03)
    yield nuclei ** canvas.uniform(0.9, 1.6 - 0.6 * excess) * canvas.log_uniform(0.45, 1.7), vector
    gray = canvas.jitter_color((0.58, 0.59, 0.54), 0.02)
    tint = vector + canvas.uniform(0, 1 - 0.8 * excess) * (gray - vector)
    yield stroma * (canvas.log_uniform(0.03, 0.3) + 0.6 * excess), tint


def _sample_antigen(canvas: RandomCanvas, nuclei: Floats, stroma: Floats, fraction: float) -> Floats:
    """Sample where an antibody binds: some nuclei, vessels and membranes, or the cytoplasm of some regions."""
    if canvas.bernoulli(0.3):
        return nuclei**2 * canvas.blob_mask(canvas.log_uniform(1.5, 5), fraction)
    if canvas.bernoulli(0.25):
        distance = np.abs(canvas.value_noise(canvas.log_uniform(4, 20))) / canvas.uniform(0.05, 0.3)
        return (stroma + 0.3 * nuclei) * (1 - distance).clip(0)
    regions = canvas.blob_mask(canvas.log_uniform(2, 40), fraction, canvas.uniform(0.1, 1))
    return (stroma + canvas.uniform(0, 0.7) * nuclei) * regions


def _sample_collagen(canvas: RandomCanvas, nuclei: Floats, fraction: float) -> Floats:
    return canvas.blob_mask(canvas.log_uniform(4, 40), fraction, 0.8) * (1.2 - nuclei).clip(0, 1)


def _has_tissue(nuclei: Floats, stroma: Floats) -> bool:
    return bool((nuclei + stroma > 0.1).mean() > 0.05)


def _render_dab(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    antigen = _sample_antigen(canvas, nuclei, stroma, canvas.uniform(-0.1, 0.9))
    dab = canvas.bernoulli(0.8) * antigen * canvas.log_uniform(0.4, 3)
    visibility = 1 - canvas.uniform(0, 0.8) * dab.clip(0, 1)
    # A strong counterstain without any DAB is excluded, as H&E with weak eosin looks the same.
    max_excess = 1 if (dab > 0.4).mean() > 0.004 else 0.3
    yield from _render_counterstain(canvas, nuclei * visibility, stroma * visibility, max_excess)
    yield dab, canvas.jitter_color(_DAB)


def _render_red_ihc(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    yield from _render_counterstain(canvas, nuclei, stroma, 0.4)
    antigen = _sample_antigen(canvas, nuclei, stroma, canvas.uniform(0.15, 0.4))
    yield antigen * canvas.log_uniform(1, 2.5), canvas.jitter_color(_FAST_RED)


def _render_trichrome(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    collagen = _sample_collagen(canvas, nuclei, canvas.uniform(0.3, 0.9))
    collagen_vector = canvas.jitter_color(canvas.choice([_ANILINE_BLUE, _LIGHT_GREEN]))
    yield nuclei * (1 - collagen) * canvas.uniform(0.4, 1.3), canvas.jitter_color((0.5, 0.72, 0.52))
    yield stroma * (1 - collagen) * canvas.log_uniform(0.6, 2), canvas.jitter_color((0.25, 0.85, 0.55))
    yield (stroma + nuclei / 2) * collagen * canvas.log_uniform(0.7, 2), collagen_vector


def _render_blue_stain(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    if canvas.bernoulli(0.2):  # alcian blue or Perls, on nuclear fast red
        deposits = canvas.blob_mask(canvas.log_uniform(2, 15), 0.5)
        yield (nuclei + stroma / 4) * canvas.uniform(0.3, 0.9), canvas.jitter_color((0.25, 0.8, 0.5))
        yield (stroma + 0.2 * (stroma > 0.1)) * deposits * 1.3, canvas.jitter_color((0.92, 0.38, 0.1))
    else:
        strength, vector = canvas.log_uniform(0.6, 2.5), canvas.jitter_color((0.7, 0.69, 0.17), 0.05)
        stroma_vector = canvas.jitter_color(vector + canvas.uniform(0, 0.1) * np.array((1, -1, 0)), 0.02)
        yield nuclei * strength, vector
        yield stroma * strength * canvas.uniform(0.3, 0.9), stroma_vector


def _render_green_stain(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    yield (stroma + nuclei / 2) * canvas.log_uniform(0.4, 1.6), canvas.jitter_color(_LIGHT_GREEN, 0.08)
    yield nuclei**3 * canvas.uniform(0, 1), canvas.jitter_color((0.58, 0.58, 0.58))


def _render_yellow_stain(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    if canvas.bernoulli(0.25):  # black reticulin or elastic fibers, on a gray or brown counterstain
        fibers = (1 - np.abs(canvas.value_noise(canvas.log_uniform(2, 12))) / 0.35).clip(0)
        yield fibers * stroma * canvas.log_uniform(0.8, 3), canvas.jitter_color((0.55, 0.6, 0.58), 0.03)
        yield (
            (nuclei + stroma / 2) * canvas.log_uniform(0.3, 1.2),
            canvas.jitter_color((0.48, 0.62, 0.6), 0.04),
        )
        return
    collagen = _sample_collagen(canvas, nuclei, canvas.uniform(0, 0.6))
    collagen_vector = canvas.jitter_color(canvas.choice([(0.15, 0.8, 0.62), (0.5, 0.58, 0.62)]))
    yield (
        (stroma + nuclei / 2) * (1 - collagen) * canvas.log_uniform(0.5, 2),
        canvas.jitter_color(_YELLOW, 0.08),
    )
    yield nuclei * canvas.uniform(0.2, 1.5), canvas.jitter_color((0.4, 0.58, 0.72))
    yield stroma * collagen * canvas.uniform(0.5, 2), collagen_vector


def _render_smear(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    """Smooth erythrocytes on the background, and a few violet leukocytes."""
    if canvas.bernoulli(0.35):  # cytology: separate clusters of cells, in Giemsa or Papanicolaou stain
        clusters = canvas.blob_mask(canvas.log_uniform(1.5, 14), canvas.uniform(0.2, 0.6), 0.2)
        nuclear, cytoplasmic = canvas.choice(
            [((0.55, 0.8, 0.22), (0.7, 0.68, 0.2)), ((0.6, 0.66, 0.45), _LIGHT_GREEN)]
        )
        yield clusters * nuclei * canvas.log_uniform(0.8, 2.5), canvas.jitter_color(nuclear, 0.04)
        yield clusters * stroma * canvas.log_uniform(0.4, 1.4), canvas.jitter_color(cytoplasmic, 0.04)
        return
    size, has_tissue = canvas.log_uniform(1, 25), _has_tissue(nuclei, stroma)
    leukocytes = canvas.blob_mask(1.5 * size + 1, canvas.uniform(-0.2, 0.15), 0.5) * has_tissue
    erythrocytes = canvas.blob_mask(size, canvas.uniform(0.35, 0.7), 0.25) * has_tissue * (1 - leukocytes)
    erythrocytes *= 1 + 0.15 * canvas.value_noise(size / 2 + 1)
    yield erythrocytes * canvas.log_uniform(0.25, 0.9), canvas.jitter_color((0.3, 0.7, 0.62), 0.08)
    yield leukocytes * (0.5 + nuclei) * canvas.log_uniform(0.5, 1.4), canvas.jitter_color((0.52, 0.82, 0.12))


def _render_weak_eosin(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    """H&E in which a violet hematoxylin tints everything, with almost no eosin."""
    violet = canvas.jitter_color(_COUNTERSTAIN + canvas.uniform(0.7, 1.6) * _VIOLET_SHIFT, 0.025)
    strength = canvas.log_uniform(0.35, 1.3)
    yield (nuclei + canvas.uniform(0.3, 0.9) * stroma) * strength, violet
    yield stroma * strength * canvas.uniform(0, 0.15), canvas.jitter_color(_EOSIN)


def _render_hemorrhage(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    """H&E with pools of erythrocytes."""
    size = canvas.log_uniform(0.8, 6)
    pool = canvas.blob_mask(canvas.log_uniform(15, 80), canvas.uniform(0.35, 0.85)) * _has_tissue(
        nuclei, stroma
    )
    cells = canvas.blob_mask(size, canvas.uniform(0.5, 0.9), 0.4) * (
        1 + 0.2 * canvas.value_noise(size / 2 + 1)
    )
    nuclei = nuclei * (1 - canvas.uniform(0.5, 1) * pool)
    yield nuclei * canvas.log_uniform(0.5, 1.5), canvas.jitter_color(_HEMATOXYLIN, 0.04)
    yield stroma * (1 - pool) * canvas.log_uniform(0.3, 1), canvas.jitter_color(_EOSIN, 0.05)
    yield pool * cells * canvas.log_uniform(0.5, 1.8), canvas.jitter_color((0.14, 0.8, 0.6))


def _render_navy_nuclei(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    """H&E with isolated dark blue nuclei in nearly clear stroma, which resemble drops of ink."""
    mask = ((nuclei - canvas.uniform(0.3, 0.7)) / 0.3).clip(0, 1)
    yield mask * canvas.log_uniform(1.5, 5) + 0.2 * nuclei, canvas.jitter_color((0.74, 0.64, 0.18), 0.04)
    yield stroma * canvas.log_uniform(0.12, 0.6), canvas.jitter_color(_EOSIN, 0.05)


def _render_diffuse_dab(canvas: RandomCanvas, nuclei: Floats, stroma: Floats) -> Layers:
    """DAB throughout the tissue, where H&E has eosin."""
    yield nuclei * canvas.log_uniform(0.45, 1.5), canvas.jitter_color(_COUNTERSTAIN, 0.04)
    yield stroma * canvas.log_uniform(0.25, 1.5), canvas.jitter_color(_DAB, 0.04)


RECIPES: dict[str, Recipe] = {
    "DAB": _render_dab,
    "red IHC": _render_red_ihc,
    "trichrome": _render_trichrome,
    "blue": _render_blue_stain,
    "green": _render_green_stain,
    "yellow": _render_yellow_stain,
    "smear": _render_smear,
}
HARD_RECIPES: dict[str, list[Recipe]] = {
    "H&E": [_render_weak_eosin, _render_hemorrhage, _render_navy_nuclei],
    "DAB": [_render_diffuse_dab],
}
"""Variants that are easily mistaken for another stain, or for ink."""
