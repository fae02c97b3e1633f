"""Synthetic H&E whose nuclei, stain concentrations and stain vectors are known."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from isostain._shared.kernels import kernel
from isostain.errors import InputError
from isostain.simulation.random_fields import make_value_noise
from isostain.simulation.scanner import add_noise, quantize_levels

Plane = NDArray[np.float32]
Triple = tuple[float, float, float]


@dataclass(frozen=True)
class Staining:
    """The stain vectors, stain strengths and white point of a phantom.

    Parameters
    ----------
    hematoxylin, eosin : (float, float, float)
        Each stain's optical density in red, green and blue. It is normalized to unit length.
    hematoxylin_strength, eosin_strength : float
        A factor on each stain's concentration; 1 is typical.
    white : (float, float, float)
        The white point, which is the color of the background, from 0 to 255.

    Examples
    --------
    >>> Staining(eosin_strength=1.5).vectors.shape
    (2, 3)
    """

    hematoxylin: Triple = (0.60, 0.73, 0.33)
    eosin: Triple = (0.19, 0.90, 0.39)
    hematoxylin_strength: float = 1.0
    eosin_strength: float = 1.0
    white: Triple = (246, 244, 246)

    @property
    def vectors(self) -> NDArray[np.float64]:
        """Unit stain vectors, (2, 3): hematoxylin, then eosin."""
        vectors = np.array([self.hematoxylin, self.eosin], float)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


LABORATORIES = {
    "classic": Staining(),
    "blue": Staining((0.69, 0.68, 0.23), (0.25, 0.93, 0.26), 1.25, 0.8, (240, 242, 248)),
    "red": Staining((0.53, 0.75, 0.40), (0.13, 0.85, 0.51), 0.95, 1.35, (248, 243, 240)),
    "faded": Staining((0.63, 0.68, 0.38), (0.18, 0.85, 0.49), 0.6, 0.55, (243, 242, 238)),
    "dark": Staining((0.56, 0.73, 0.40), (0.27, 0.87, 0.42), 1.5, 1.4, (234, 230, 235)),
}

_STRENGTHS = {"-": 0.6, "": 1.0, "+": 1.5}
# The seven protocols of Monaco et al. (2012); a sign follows the stain that is under- or over-stained.
PROTOCOLS = {
    f"H{h}E{e}": Staining(hematoxylin_strength=_STRENGTHS[h], eosin_strength=_STRENGTHS[e])
    for h, e in [("", ""), ("", "-"), ("", "+"), ("-", ""), ("-", "-"), ("+", ""), ("+", "+")]
}


@dataclass(frozen=True)
class Cells:
    """The morphology of the epithelium. That of lymphocytes and fibroblasts is fixed."""

    epithelial_fraction: float = 0.45  #: of the tissue; the rest is stroma
    radius: float = 4.2  #: of a typical nucleus, in µm
    elongation: float = 1.35  #: a typical nucleus's length over its width
    spacing: float = 0.9  #: under 1, nuclei may overlap
    chromatin: float = 1.15  #: hematoxylin in a nucleus; near 0.4 it is hollow, with only a membrane
    nuclear_membrane: float = 0.75  #: hematoxylin added along the nuclear membrane
    chromatin_variation: float = 0.28  #: the chromatin's relative variation
    cytoplasm: tuple[float, float] = (0.2, 0.42)  #: its hematoxylin and eosin
    membranes: float = 0.3  #: stain added where cells meet; below 0 they shrink apart
    lymphocyte_fraction: float = 0.4  #: the fraction of the stroma's nuclei


@dataclass(frozen=True, eq=False)
class Phantom:
    """An image and its ground truth. Before noise, `image = white · exp(−concentrations @ vectors)`."""

    image: NDArray[np.uint8]  #: (H, W, 3)
    labels: NDArray[np.int32]  #: (H, W): 0, or the label of a nucleus
    concentrations: Plane  #: (H, W, 2): hematoxylin and eosin, with the staining's strengths applied
    glass: NDArray[np.bool_]  #: (H, W): the background, where both concentrations are 0
    staining: Staining
    mpp: float

    @property
    def vectors(self) -> NDArray[np.float64]:
        """Unit stain vectors, (2, 3): hematoxylin, then eosin."""
        return self.staining.vectors


def phantom(
    shape: tuple[int, int] = (512, 512),
    *,
    seed: int = 0,
    mpp: float = 0.5,
    staining: Staining = LABORATORIES["classic"],
    density: float = 1.0,
    glass: float = 0.12,
    noise: float = 1.0,
    cells: Cells = Cells(),
) -> Phantom:
    """Draw synthetic H&E: glands in fibrous stroma. A seed gives the same tissue under any staining.

    Parameters
    ----------
    shape : (int, int)
        Height and width, in pixels.
    seed : int
    mpp : float
        µm per pixel.
    staining : Staining
        Such as one of `LABORATORIES`.
    density : float
        Scales the number of nuclei. It may be 0.
    glass : float
        The fraction of the image that is background.
    noise : float
        The standard deviation of the sensor noise, in 8-bit levels.
    cells : Cells
        The size, shape and texture of the glands' cells.

    Returns
    -------
    Phantom
        The 8-bit `image`, and its ground truth: `labels`, `concentrations`, `glass` and `vectors`.

    Examples
    --------
    >>> result = phantom((128, 192), staining=LABORATORIES["faded"])
    >>> result.image.shape, result.labels.shape
    ((128, 192, 3), (128, 192))
    """
    if min(shape) < 1 or mpp <= 0 or density < 0 or not 0 <= glass <= 1:
        raise InputError(
            "a phantom needs a positive shape and mpp, density ≥ 0, and glass from 0 to 1; "
            f"got {shape=}, {mpp=}, {density=} and {glass=}"
        )
    canvas = _Canvas(shape, mpp, np.random.default_rng(seed))
    # Lumens lie where a smooth random field is lowest, and glands line them.
    level_set = canvas.sample_noise(55) + 0.25 * canvas.sample_noise(18) + 0.03 * canvas.sample_noise(4)
    lumen_level, gland_level = np.quantile(
        level_set, [glass, glass + (1 - glass) * cells.epithelial_fraction]
    )
    background = level_set <= lumen_level if glass else np.zeros(shape, bool)
    gland = level_set <= gland_level
    fibers, fiber_angle = _make_fibers(canvas)
    nuclei = _sample_nuclei(canvas, cells, density, background, gland, fiber_angle)
    labels = np.zeros(shape, np.int32)
    relative_radius, nearest_gap, second_gap = (
        np.full(shape, initial_value, np.float32) for initial_value in (1, 1e3, 1e6)
    )
    _draw_nuclei(nuclei.ellipses, labels, relative_radius, nearest_gap, second_gap)
    labels[background] = 0

    stains = np.where(
        gland, _make_cytoplasm(canvas, cells, second_gap - nearest_gap), _make_stroma(canvas, fibers)
    )
    stains[:, background] = 0
    inside = labels > 0
    chromatin = _make_chromatin(canvas, cells, nuclei, labels, relative_radius)
    stains[0][inside] = chromatin
    stains[1][inside] *= nuclei.eosin[labels[inside] - 1]
    stains = ndimage.gaussian_filter(stains, (0, 0.27 / mpp, 0.27 / mpp), truncate=2.5)
    stains[:, background] = 0

    strengths = np.array([staining.hematoxylin_strength, staining.eosin_strength], np.float32)
    concentrations = np.ascontiguousarray(np.moveaxis(stains, 0, -1)) * strengths
    levels = np.array(staining.white, np.float32) * np.exp(-concentrations @ staining.vectors.astype("f4"))
    image = quantize_levels(add_noise(levels, noise, canvas.rng))
    is_present = np.bincount(labels.ravel()) > 0
    is_present[0] = False
    labels = np.cumsum(is_present, dtype=np.int32)[labels]
    return Phantom(image, labels, concentrations, background, staining, mpp)


class _Canvas(NamedTuple):
    shape: tuple[int, int]
    mpp: float
    rng: np.random.Generator

    def sample_noise(self, microns: float) -> Plane:
        """Sample smooth noise of about unit variance, whose features are about `microns` wide."""
        return make_value_noise(self.rng, self.shape, self.mpp / microns)


class _Nuclei(NamedTuple):
    ellipses: NDArray[np.float64]  # y, x, half length, half width, angle, spacing, and three lobes' weights
    chromatin: NDArray[np.float64]
    eosin: NDArray[np.float64]  # the fraction of the surrounding eosin that lies over the nucleus
    is_vesicular: NDArray[np.bool_]  # with a stained membrane and a nucleolus


def _make_fibers(canvas: _Canvas) -> tuple[Plane, Plane]:
    """Return streaks of about unit variance along a smooth orientation field, and that field's angle."""
    y, x = np.indices(canvas.shape, np.float32) * np.float32(canvas.mpp)
    angle = canvas.rng.uniform(0, np.pi)
    cos, sin = float(np.cos(angle)), float(np.sin(angle))
    normal = y * cos - x * sin + 20 * canvas.sample_noise(70) + 1.3 * canvas.sample_noise(11)
    tangent = y * sin + x * cos
    grid = canvas.rng.standard_normal((256, 64), np.float32)
    thin, thick = (
        ndimage.map_coordinates(grid, [normal / width, tangent / length], order=1, mode="grid-wrap")
        for width, length in [(1.1, 9), (4.5, 28)]
    )
    return thin + thick, np.arctan2(-ndimage.sobel(normal, 1), ndimage.sobel(normal, 0))


def _make_stroma(canvas: _Canvas, fibers: Plane) -> Plane:
    noise = canvas.sample_noise
    eosin = (0.62 + 0.3 * fibers + 0.12 * noise(25) + 0.04 * noise(0.8)).clip(0.06)
    # No hematoxylin at all in the thick bundles, which are the pure eosin that stain estimation needs.
    hematoxylin = (0.03 + 0.05 * noise(6) - 0.05 * fibers).clip(0) * np.minimum(2 * eosin, 1)
    return np.stack([hematoxylin, eosin])


def _make_cytoplasm(canvas: _Canvas, cells: Cells, border_distance: Plane) -> Plane:
    noise = canvas.sample_noise
    texture = 1 + 0.16 * noise(9) + 0.14 * noise(2.5) + 0.13 * noise(0.9)
    membrane = np.exp(-((border_distance * canvas.mpp / 1.1) ** 2).clip(0, 30)) * (1 + 0.6 * noise(5)).clip(0)
    texture = (texture + cells.membranes * membrane).clip(0.05)
    basophilia = 0.15 * noise(14)
    hematoxylin, eosin = cells.cytoplasm
    return np.stack([hematoxylin * texture * (1 + basophilia), eosin * texture * (1 - basophilia)]).clip(0)


def _make_chromatin(
    canvas: _Canvas, cells: Cells, nuclei: _Nuclei, labels: NDArray[np.int32], relative_radius: Plane
) -> NDArray[np.float64]:
    """Return the hematoxylin concentration at each nuclear pixel."""
    noise = canvas.sample_noise
    inside = labels > 0
    nucleus_index, relative_radius = labels[inside] - 1, relative_radius[inside]
    level, is_vesicular = nuclei.chromatin[nucleus_index], nuclei.is_vesicular[nucleus_index]
    clumps = (0.75 * noise(0.7) + 0.6 * noise(1.6) + 0.3 * noise(4))[inside]
    depth = (1 - relative_radius) * nuclei.ellipses[nucleus_index, 3] * canvas.mpp
    membrane = np.exp(-depth / 0.7) * (0.9 + 0.35 * noise(3)[inside])
    nucleolus = (3 * (noise(2.2)[inside] - 0.7 - 1.5 * relative_radius**2)).clip(0, 1)
    texture = np.exp(np.where(is_vesicular, 1, 0.5) * cells.chromatin_variation * clumps)
    return level * texture + is_vesicular * (cells.nuclear_membrane * membrane + 0.9 * nucleolus).clip(0)


def _sample_nuclei(
    canvas: _Canvas,
    cells: Cells,
    density: float,
    background: NDArray[np.bool_],
    gland: NDArray[np.bool_],
    fiber_angle: Plane,
) -> _Nuclei:
    """Sample more candidates than fit. `_draw_nuclei` drops those that overlap an earlier one."""
    rng = canvas.rng
    count = round(0.02 * density * background.size * canvas.mpp**2)
    y, x = (rng.uniform(0, length, count) for length in canvas.shape)
    indices = y.astype(int), x.astype(int)
    epithelial = gland[indices] & (rng.random(count) > 0.02)
    # Stroma has few nuclei, except where it is inflamed.
    inflammation = (canvas.sample_noise(45)[indices] + 4 * (cells.lymphocyte_fraction - 0.6)).clip(0)
    lymphocyte = ~epithelial & (rng.random(count) < cells.lymphocyte_fraction + inflammation)
    is_in_tissue = ~ndimage.maximum_filter(background, 1 + round(1.6 * cells.radius / canvas.mpp))[indices]
    is_kept = is_in_tissue & (gland[indices] | (rng.random(count) < 0.1 + 0.5 * inflammation))
    cell_type = np.where(epithelial, 0, np.where(lymphocyte, 1, 2))

    def sample_value(
        epithelium: float, immune: float, fibroblast: float, log_std: float
    ) -> NDArray[np.float64]:
        return np.array([epithelium, immune, fibroblast])[cell_type] * np.exp(
            log_std * rng.standard_normal(count)
        )

    radius = sample_value(cells.radius, 2.7, 2.8, 0.16) / canvas.mpp
    stretch = np.sqrt(1 + sample_value(cells.elongation - 1, 0.17, 2.0, 0.45))
    angle = (
        fiber_angle[indices]
        + (cell_type == 0) * np.pi / 2
        + np.array([0.6, 3, 0.15])[cell_type] * rng.standard_normal(count)
    )
    spacing = sample_value(cells.spacing, 0.95, 1.1, 0.1)
    lobes = rng.standard_normal((3, count)) * np.array([0.04, 0.035, 0.08])[cell_type]
    ellipses = np.column_stack([y, x, radius * stretch, radius / stretch, angle, spacing, *lobes])
    chromatin = sample_value(cells.chromatin, 2.1, 1.5, 0.2)
    eosin = rng.uniform(-0.4, 0.7, count).clip(0)
    return _Nuclei(ellipses[is_kept], chromatin[is_kept], eosin[is_kept], (cell_type == 0)[is_kept])


@kernel
def _draw_nuclei(
    ellipses: NDArray[np.float64],
    labels: NDArray[np.int32],
    relative_radius: Plane,
    nearest_gap: Plane,
    second_gap: Plane,
) -> None:
    """Write each pixel's label, its relative radius in that nucleus, and its distances to the two nearest nuclei."""
    height, width = labels.shape
    for index in range(len(ellipses)):
        cy, cx, semi_major, semi_minor, angle, spacing, lobe_a, lobe_b, lobe_c = ellipses[index]
        cos, sin = np.cos(angle), np.sin(angle)
        overlaps = labels[int(cy), int(cx)] > 0
        for step in range(16):
            u = semi_major * np.cos(step * np.pi / 8) * (2 * spacing - 1)
            v = semi_minor * np.sin(step * np.pi / 8) * (2 * spacing - 1)
            y, x = int(cy + u * sin + v * cos), int(cx + u * cos - v * sin)
            overlaps |= 0 <= y < height and 0 <= x < width and labels[y, x] > 0
        if overlaps:
            continue
        max_radius = 2.6 * semi_major
        for y in range(max(0, int(cy - max_radius)), min(height, int(cy + max_radius) + 1)):
            for x in range(max(0, int(cx - max_radius)), min(width, int(cx + max_radius) + 1)):
                dy, dx = y + 0.5 - cy, x + 0.5 - cx
                u, v = (dx * cos + dy * sin) / semi_major, (dy * cos - dx * sin) / semi_minor
                r = np.sqrt(u * u + v * v) + 1e-6
                c, s = u / r, v / r
                r /= 1 + lobe_a * c * (4 * c * c - 3) + lobe_b * s * (3 - 4 * s * s) + lobe_c * c * s * c * 2
                if 0 <= r < relative_radius[y, x]:
                    relative_radius[y, x], labels[y, x] = r, index + 1
                gap = np.sqrt(dy * dy + dx * dx) * (1 - 1 / r)
                second_gap[y, x] = min(second_gap[y, x], max(gap, nearest_gap[y, x]))
                nearest_gap[y, x] = min(nearest_gap[y, x], gap)
