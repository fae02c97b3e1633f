"""Illumination, optics, sensor noise and compression."""

import io
from typing import Any, NamedTuple

import numpy as np
from PIL import Image

from isostain.color.pixels import Bytes, Floats
from isostain.simulation.random_fields import RandomCanvas, Range, sample_log_uniform, sample_uniform

_JPEG_OPTIONS: dict[str, dict[str, Any]] = {
    "4:4:4": {"subsampling": 0},
    "4:2:0": {"subsampling": 2},
    "RGB": {"keep_rgb": True},
}


def sample_white_point(rng: np.random.Generator, level_range: Range, tint_std: float) -> Floats:
    """Sample a white point (3,) in levels. Above 255, the background is overexposed."""
    return (sample_uniform(rng, *level_range) * np.exp(rng.normal(0, tint_std, 3))).astype(np.float32)


def sample_microscope_illumination(canvas: RandomCanvas) -> tuple[Floats, Floats]:
    """Sample the white point (3,) of a photomicrograph, and its vignetting gain (height, width)."""
    warmth = canvas.rng.normal(0.03, 0.1) + canvas.bernoulli(0.2) * canvas.uniform(0, 0.4)
    color = np.exp(np.array([0.55 * warmth, canvas.rng.normal(0, 0.04), -warmth], np.float32))
    level = canvas.uniform(90, 160) if canvas.bernoulli(0.3) else canvas.uniform(160, 275)
    falloff = canvas.uniform(0, 1) ** 2 * 0.7 * (canvas.radial_distance(0.1) / canvas.size) ** 2
    return level * color / color.max(), (1 - falloff).clip(0.3)


def make_saturation_matrix(gain: float) -> Floats:
    """Return the (3, 3) matrix that scales chroma by `gain` and preserves the mean of the channels."""
    return gain * np.eye(3) + (1 - gain) / 3


def blur_samples(samples: Floats, local_mean: Floats, amount: float, chroma_amount: float) -> Floats:
    """Move the intensity and chroma of `samples` (..., 3) toward `local_mean`. A negative amount sharpens."""
    matrix = (chroma_amount * np.eye(3) + (amount - chroma_amount) / 3).astype(np.float32)
    return samples + ((local_mean - samples).reshape(-1, 3) @ matrix).reshape(samples.shape)


def blur_image(image: Floats, amount: float) -> Floats:
    """Blur `image` (height, width, 3). An `amount` of 1 is a 3 × 3 binomial filter; a negative one sharpens."""
    sums = np.pad(image, ((1, 1), (1, 1), (0, 0)), "edge")
    sums = sums[:-2] + 2 * sums[1:-1] + sums[2:]
    sums = sums[:, :-2] + 2 * sums[:, 1:-1] + sums[:, 2:]
    return blur_samples(image, sums / 16, amount, amount)


def add_noise(image: Floats, std: float, rng: np.random.Generator, *, monochrome: bool = False) -> Floats:
    """Add Gaussian sensor noise. If `monochrome`, all channels get the same values."""
    shape = (*image.shape[:-1], 1) if monochrome else image.shape
    if not std:
        return image
    return (image + std * rng.standard_normal(shape, np.float32)).astype(image.dtype, copy=False)


def quantize_levels(levels: Floats) -> Bytes:
    """Round and clip `levels` to 8 bits."""
    return np.rint(levels).clip(0, 255).astype(np.uint8)


def compress_jpeg(image: Bytes, quality: int, mode: str = "4:2:0") -> Bytes:
    """Encode and decode `image` as JPEG. `mode` is "4:4:4", "4:2:0" or "RGB"."""
    buffer = io.BytesIO()
    Image.fromarray(image).save(buffer, "JPEG", quality=quality, **_JPEG_OPTIONS[mode])
    return np.array(Image.open(buffer))


def resize_image(image: Bytes, height: int, width: int) -> Bytes:
    """Resize `image` with bicubic interpolation."""
    return np.array(Image.fromarray(image).resize((width, height), Image.Resampling.BICUBIC))


class Degradation(NamedTuple):
    """The ranges of a scanner's blur, noise, resolution and compression. The defaults only quantize."""

    blur: Range = (0, 0)  #: the `amount` of `blur_image`
    noise_std: Range = (0, 0)  #: in levels, log-uniform
    monochrome_noise_std: Range = (0, 0)  #: in levels, log-uniform
    downsample_probability: float = 0
    downsample_factor: Range = (1, 1)
    jpeg_probability: float = 0
    jpeg_quality: Range = (95, 95)
    jpeg_modes: tuple[str, ...] = ("4:2:0",)

    def apply(self, levels: Floats, rng: np.random.Generator) -> Bytes:
        """Degrade `levels` (height, width, 3) to an 8-bit image of the same shape."""
        return self.digitize(self.apply_analog(levels, rng), rng)

    def apply_analog(self, levels: Floats, rng: np.random.Generator) -> Floats:
        """Apply the first half of `apply`: blur and noise."""
        if amount := sample_uniform(rng, *self.blur):
            levels = blur_image(levels, amount)
        levels = add_noise(levels, sample_log_uniform(rng, *self.monochrome_noise_std), rng, monochrome=True)
        return add_noise(levels, sample_log_uniform(rng, *self.noise_std), rng)

    def digitize(self, levels: Floats, rng: np.random.Generator) -> Bytes:
        """Apply the second half of `apply`: quantization, downsampling and JPEG."""
        image, (height, width, _) = quantize_levels(levels), levels.shape
        if rng.random() < self.downsample_probability:
            factor = sample_uniform(rng, *self.downsample_factor)
            image = resize_image(image, int(height / factor), int(width / factor))
        if rng.random() < self.jpeg_probability:
            quality = int(sample_uniform(rng, *self.jpeg_quality))
            image = compress_jpeg(image, quality, str(rng.choice(self.jpeg_modes)))
        return image if image.shape == levels.shape else resize_image(image, height, width)
