"""Select crops of real tissue, and simulate sharp and defocused scans of them."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image
from scipy import fft, special

from isostain.color.pixels import Bytes, Floats
from isostain.network.training.corpus import iter_corpus
from isostain.network.training.datasets import iter_slide_files, read_rgb
from isostain.phantom import LABORATORIES, phantom
from isostain.simulation import Laboratory
from isostain.simulation.random_fields import sample_log_uniform
from isostain.simulation.scanner import add_noise, compress_jpeg, quantize_levels
from isostain.tissue.focus import MAX_MPP, NETWORK_MPP, resample_luma

CROP_SIZE = 128  #: pixels at `NETWORK_MPP`; each batch takes random patches from these crops
MIN_CONTRAST = 0.012  #: a smaller standard deviation of optical density is featureless

_MAX_SHARP_SIGMA = 0.7  # µm, added to the image's own blur
_MIN_BLUR_SIGMA = 1.4  # µm
_CANDIDATE_COUNT = 8  # crops per image
_PHANTOM_COUNT = 80
_LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)


def iter_images(corpus_directory: Path, data_directory: Path) -> Iterator[tuple[Bytes, float]]:
    """Yield each training image, and its µm per pixel."""
    scored_cases = {path.name.replace("-", "") for path in data_directory.glob("fields/score/*")}
    for directory, slide in iter_corpus(corpus_directory, "train"):
        if slide.is_mpp_recorded and slide.case.replace("-", "") not in scored_cases:
            for region in slide.regions:
                yield read_rgb(directory / region.path), slide.mpp * region.downsample
    validation_cases = tuple(slide.case for _, slide in iter_corpus(corpus_directory, "validation"))
    for files in iter_slide_files(data_directory):
        if not files.name.startswith(validation_cases):
            for path in files.paths:
                yield read_rgb(path), files.mpp
    stainings = list(LABORATORIES.values())
    for index in range(_PHANTOM_COUNT):
        mpp, density = (0.25, 0.5, 1.0)[index % 3], (1.0, 1.0, 0.3, 0.0)[index % 4]
        staining = stainings[index % len(stainings)]
        yield phantom((384, 384), seed=1000 + index, mpp=mpp, staining=staining, density=density).image, mpp


def compute_frequencies(size: int, mpp: float) -> Floats:
    """Return the radial frequency of each coefficient of a `size`² DCT, in radians per µm."""
    frequencies = np.arange(size, dtype=np.float32) * np.float32(np.pi / size / mpp)
    return np.hypot(frequencies[:, None], frequencies)


def measure_crops(crops: list[Bytes]) -> tuple[Floats, Floats]:
    """Return each crop's contrast, and its sharpness: the amplitude at periods of 2 to 5 µm over 8 to 20 µm."""
    luma = np.array([resample_luma(Image.fromarray(crop), CROP_SIZE // 2) for crop in crops], np.float32)
    density = -np.log(luma + 4)
    power = fft.dctn(density, axes=(1, 2), norm="ortho") ** 2
    frequencies = compute_frequencies(CROP_SIZE // 2, 2 * NETWORK_MPP) / (2 * np.pi)
    fine, coarse = (
        power[:, (frequencies > 1 / longest) & (frequencies < 1 / shortest)].sum(axis=1)
        for shortest, longest in ((2, 5), (8, 20))
    )
    return density.std(axis=(1, 2)), np.sqrt(fine / (coarse + 1e-6))


def select_crops(image: Bytes, mpp: float, rng: np.random.Generator) -> list[Bytes]:
    """Return up to four crops of `image`, including the smoothest and the palest, which resemble blur most."""
    size = fft.next_fast_len(round(CROP_SIZE * NETWORK_MPP / mpp * rng.uniform(0.85, 1.1)), real=True)
    if mpp > MAX_MPP or size > min(image.shape[:2]):
        return []
    origins = rng.integers(0, np.subtract(image.shape[:2], size - 1), (_CANDIDATE_COUNT, 2))
    crops = [image[y : y + size, x : x + size] for y, x in origins]
    contrast, sharpness = measure_crops(crops)
    indices = np.flatnonzero(contrast > MIN_CONTRAST)
    if not len(indices):
        return crops[:1]
    selected = {*indices[:2], indices[contrast[indices].argmin()], indices[sharpness[indices].argmin()]}
    return [crops[index] for index in sorted(selected)]


def defocus_luma(luma: Floats, mpp: float, sigma: float, rng: np.random.Generator) -> Floats:
    """Blur `luma` with a Gaussian, a disk or a mixture of disks, of standard deviation `sigma` µm."""
    phase = np.maximum(sigma * compute_frequencies(len(luma), mpp), 1e-4)
    if rng.random() < 0.4:
        transfer = np.exp(-np.minimum(phase**2 / 2, 30))
    else:
        spread = rng.uniform(
            0, 0.3
        )  # the layers of a section are at different distances from the focal plane
        transfer = (
            sum(special.j1(2 * scale * phase) / (scale * phase) for scale in (1 - spread, 1 + spread)) / 2
        )
    gamma = 2.2 if rng.random() < 0.5 else 1.0  # in linear light, or in encoded values
    return np.maximum(fft.idctn(fft.dctn(luma**gamma) * transfer), 0) ** (1 / gamma)


def scan_luma(luma: Floats, sigma: float, rng: np.random.Generator) -> Bytes:
    """Defocus `luma` by `sigma` µm, then apply a random pixel size, noise and JPEG quality."""
    mpp = CROP_SIZE * NETWORK_MPP / len(luma)
    if sigma:
        luma = defocus_luma(luma, mpp, sigma, rng)
    if rng.random() < 0.3:
        size = round(len(luma) * mpp / max(mpp, rng.uniform(0.5, MAX_MPP)))
        resample = Image.Resampling.BILINEAR if rng.random() < 0.5 else Image.Resampling.LANCZOS
        luma = np.asarray(Image.fromarray(luma).resize((size, size), resample))
    if rng.random() < 0.6:
        luma = add_noise(luma, sample_log_uniform(rng, 0.4, 4), rng)
    levels = quantize_levels(luma)
    if rng.random() < 0.65:
        levels = compress_jpeg(levels, int(rng.integers(30, 96)), "4:4:4")
    return resample_luma(Image.fromarray(levels), CROP_SIZE)


def simulate_pair(crop: Bytes, rng: np.random.Generator) -> Bytes:
    """Return a sharp and a defocused scan (2, `CROP_SIZE`, `CROP_SIZE`) of `crop`."""
    if rng.random() < 0.5:
        crop = Laboratory.random(rng).scan(crop / np.float32(245))
    luma = crop @ _LUMA_WEIGHTS
    if rng.random() < 0.2:  # faded
        luma = 245 * (luma / 245) ** rng.uniform(0.3, 0.8)
    sharp_sigma = rng.uniform(0.2, _MAX_SHARP_SIGMA) if rng.random() < 0.5 else 0
    blur_sigma = sample_log_uniform(rng, _MIN_BLUR_SIGMA, 3 if rng.random() < 0.6 else 10)
    return np.stack([scan_luma(luma, float(sigma), rng) for sigma in (sharp_sigma, blur_sigma)])


def make_pairs(corpus_directory: Path, data_directory: Path) -> list[Bytes]:
    """Return a `simulate_pair` of each selected training crop."""
    rng = np.random.default_rng(0)
    return [
        simulate_pair(crop, rng)
        for image, mpp in iter_images(corpus_directory, data_directory)
        for crop in select_crops(image, mpp, rng)
    ]
