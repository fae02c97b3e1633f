"""Random scalars, textures and shapes."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image
from scipy import ndimage

from isostain.color.pixels import Floats, Mask

Range = tuple[float, float]


def sample_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a uniform value. A range of zero width does not advance `rng`."""
    return low if low == high else rng.uniform(low, high)


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    """Sample a value whose logarithm is uniform. A range of zero width does not advance `rng`."""
    return low if low == high else float(np.exp(rng.uniform(np.log(low), np.log(high))))


def sample_key[T](rng: np.random.Generator, weights: Mapping[T, float]) -> T:
    """Sample a key of `weights`, with a probability proportional to its value."""
    cumulative = np.cumsum(list(weights.values()))
    return list(weights)[np.searchsorted(cumulative, rng.random() * cumulative[-1], "right")]


def make_value_noise(rng: np.random.Generator, shape: tuple[int, int], frequency: float) -> Floats:
    """Interpolate a random grid with `frequency` nodes per pixel (at most 1). The variance is about 1."""
    rows, columns = (length * min(frequency, 1) for length in shape)
    grid = rng.standard_normal((int(rows) + 5, int(columns) + 5), np.float32)
    box = (2, 2, 2 + columns, 2 + rows)
    return np.asarray(Image.fromarray(grid).resize(shape[::-1], Image.Resampling.BICUBIC, box))


def smooth_mask(mask: Mask | Floats, sigma: float = 0.6) -> Floats:
    """Convert `mask` to float32 and apply a Gaussian filter of `sigma` pixels."""
    return ndimage.gaussian_filter(mask.astype(np.float32), sigma)


class RandomCanvas:
    """A random generator for images of one `shape`. Lengths are in pixels.

    As in `numpy.random.Generator`, each method is named after the distribution that it samples.
    """

    def __init__(self, rng: np.random.Generator, shape: tuple[int, int]) -> None:
        self.rng, self.shape, self.uniform = rng, shape, rng.uniform
        self.y, self.x = np.indices(shape, np.float32)
        self.size = max(shape)

    def bernoulli(self, probability: float) -> bool:
        return self.rng.random() < probability

    def log_uniform(self, low: float, high: float) -> float:
        return sample_log_uniform(self.rng, low, high)

    def choice[T](self, values: Sequence[T]) -> T:
        return values[int(self.rng.integers(len(values)))]

    def jitter_color(self, color: ArrayLike, std: float = 0.06) -> Floats:
        """Add Gaussian noise to `color` (3,), and keep it positive."""
        return (np.array(color) + self.rng.normal(0, std, 3)).clip(0.01).astype(np.float32)

    def value_noise(self, scale: float) -> Floats:
        """Sample smooth noise of about unit variance, with features about `scale` wide."""
        return make_value_noise(self.rng, self.shape, 1 / scale)

    def gaussian_noise(self, sigma: float) -> Floats:
        """Sample Gaussian-filtered noise of unit variance. It is slower than `value_noise`, but isotropic."""
        step = max(int(sigma / 1.5), 1)
        grid = self.rng.standard_normal([length // step + 1 for length in self.shape], np.float32)
        noise = ndimage.gaussian_filter(grid, sigma / step, truncate=3, mode="wrap")
        if step > 1:
            noise = np.array(Image.fromarray(noise).resize(self.shape[::-1], Image.Resampling.BICUBIC))
        return noise[: self.shape[0], : self.shape[1]] / noise.std()

    def blob_mask(self, scale: float, fraction: float, softness: float = 0.3) -> Floats:
        """Sample a soft mask of blobs about `scale` wide that cover roughly `fraction` of the image."""
        return ((self.value_noise(scale) - 3 * (0.5 - fraction)) / softness + 0.5).clip(0, 1)

    def radial_distance(self, center_std: float = 0.15) -> Floats:
        """Sample the distance to a point near the center. `center_std` is a fraction of the image size."""
        y, x = np.array(self.shape) * (0.5 + self.rng.normal(0, center_std, 2))
        return np.hypot(self.y - float(y), self.x - float(x))

    def band_mask(self, width: float | Floats, softness: float, curvature: float = 0.15) -> Floats:
        """Sample a soft mask of a curved line. With a probability of `curvature`, it is a ring."""
        if self.bernoulli(curvature):
            distance = self.radial_distance() - self.uniform(0.2, 0.5) * self.size
        else:
            angle, (y, x) = self.uniform(0, 2 * np.pi), self.uniform(0, self.shape)
            distance = (self.y - float(y)) * float(np.cos(angle)) + (self.x - float(x)) * float(np.sin(angle))
            distance += self.uniform(0, curvature) * self.size * self.value_noise(self.size / 1.5)
        return ((width / 2 - np.abs(distance)) / softness + 0.5).clip(0, 1)
