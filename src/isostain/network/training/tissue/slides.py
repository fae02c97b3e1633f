"""Load the real images that the screening and mask networks learn from, and sample labeled views of them."""

from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from scipy import ndimage

from isostain._shared.threads import map_in_threads
from isostain.color.pixels import Bytes, Floats
from isostain.network.training.corpus import UNLABELED, CorpusSlide, iter_corpus
from isostain.network.training.datasets import HELD_OUT_SLIDES, iter_slide_files, read_rgb
from isostain.phantom import LABORATORIES, phantom
from isostain.simulation import RandomCanvas
from isostain.simulation.random_fields import sample_key
from isostain.tissue.classes import BACKGROUND, FOLD, PEN, TISSUE

MIN_TISSUE_DENSITY = 0.11  #: in any channel of an image without artifacts
_STAIN_DIRECTORIES = {"dab": "DAB", "cish": "DAB", "crystalviolet": "blue", "pasab": "PAS"}
_CORPUS_IMAGE_SETS = {
    "puma": ("*.tif", 0.22),
    "brca": ("*.png", 0.5),
    "amonuseg": ("*.jpg", 0.3),
    "atnorm": ("*.png", 0.25),
}
_INKED_SLIDES = {"consep/02", "consep/04", "consep/12", "consep/15"}  # they have real, unlabeled ink
_LEVEL_COUNT = 5
_MAX_POINT_COUNT = 2000
# How often a view of an overview is centered on each kind of point.
_POINT_WEIGHTS = {"any": 12, "tissue": 22, "pale": 14, "dark": 16, "red": 7, "dirt": 10, "fold": 40, "pen": 6}


class LabeledImage(NamedTuple):
    pyramid: list[Bytes]  #: downsampled by 1, 2, 4...
    mpp: float
    labels: Bytes  #: at any resolution: one of `PIXEL_CLASSES`, or `UNLABELED`


class Slide(NamedTuple):
    regions: list[LabeledImage]
    white_point: Floats
    overview: LabeledImage | None = None
    points: dict[str, Floats] | None = None  #: (n, 2) in the overview, from 0 to 1, by `_POINT_WEIGHTS` key


class TrainingSet(NamedTuple):
    slides: dict[str, list[Slide]]  #: by dataset for H&E, and by stain class for the other stains
    inks: list[Floats]  #: the optical densities (height, width, 3) of real pen marks


def load_training_set(corpus_directory: Path, data_directory: Path) -> TrainingSet:
    """Load the training split of the corpus, the training images of the data directory, and some phantoms."""
    slides: dict[str, list[Slide]] = defaultdict(list)
    inks = [
        _extract_paired_ink(read_rgb(path)) for path in sorted(corpus_directory.glob("pen/train/*/*.jpg"))
    ]
    entries = list(iter_corpus(corpus_directory, "train"))
    corpus_slides = map_in_threads(lambda entry: _load_corpus_slide(*entry), entries, None)
    for (_, record), slide in zip(entries, corpus_slides, strict=True):
        slides["atlas" if record.stain == "H&E" else record.stain].append(slide)
        inks += _extract_inks(slide)

    records, images_by_scanner = [], defaultdict[str, list[Bytes]](list)
    for dataset, name, mpp, paths in iter_slide_files(data_directory):
        if dataset != "atlas" and f"{dataset}/{name}" not in _INKED_SLIDES:
            # A single tile may show no background, so the tiles of one scanner share a white point.
            scanner = name if dataset in ("camelyon", "oscc", "tnbc") else str(paths[0].parent)
            records.append((dataset, list(map(read_rgb, paths)), mpp, scanner))
            images_by_scanner[scanner] += records[-1][1]
    white_points = {scanner: _estimate_white_point(images) for scanner, images in images_by_scanner.items()}
    for dataset, images, mpp, scanner in records:
        slides[dataset].append(_make_unlabeled_slide(images, mpp, white_points[scanner]))

    for dataset, (pattern, mpp) in _CORPUS_IMAGE_SETS.items():
        if images := [
            read_rgb(path) for path in sorted(corpus_directory.glob(f"{dataset}/train/*/{pattern}"))
        ]:
            slides[dataset].append(_make_unlabeled_slide(images, mpp, _estimate_white_point(images)))

    corpus_cases = {record.case for _, record in iter_corpus(corpus_directory)}
    for directory in sorted(data_directory.glob("stains/*/*")):
        stain = _STAIN_DIRECTORIES.get(directory.parent.name)
        if (
            stain
            and directory.name not in HELD_OUT_SLIDES
            and directory.name.split("_")[0] not in corpus_cases
        ):
            white_point = _estimate_white_point([read_rgb(directory / "overview.jpg")])
            images = [read_rgb(path) for path in sorted(directory.glob("[0-9]*"))]
            slides[stain].append(_make_unlabeled_slide(images, 0.5, white_point))

    for index, staining in enumerate([*LABORATORIES.values()] * 4):
        mpp, density = (0.25, 0.5, 1.0)[index % 3], (1, 0, 3, 0.2)[index % 4]
        image = phantom((384, 384), seed=20 + index, staining=staining, density=density, mpp=mpp).image
        slides["phantom"].append(_make_unlabeled_slide([image], mpp, np.array(staining.white, np.float32)))
    return TrainingSet(dict(slides), inks)


def _make_pyramid(image: Bytes) -> list[Bytes]:
    pyramid = [image]
    for _ in range(_LEVEL_COUNT - 1):
        pyramid.append(np.asarray(Image.fromarray(pyramid[-1]).reduce(2)))
    return pyramid


def _load_corpus_slide(directory: Path, record: CorpusSlide) -> Slide:
    labels = np.array(Image.open(directory / "labels.png"))
    white_point = np.array(record.white_point, np.float32)
    pyramid = _make_pyramid(read_rgb(directory / record.overview.path))
    scale = len(labels) / (len(pyramid[0]) * record.overview.downsample)  # from full resolution to labels
    regions = []
    for region in record.regions:
        image = read_rgb(directory / region.path)
        y, x, size = (
            round(scale * length) for length in (region.y, region.x, len(image) * region.downsample)
        )
        regions.append(
            LabeledImage(
                _make_pyramid(image), record.mpp * region.downsample, labels[y : y + size, x : x + size]
            )
        )
    image = np.asarray(Image.fromarray(pyramid[0]).resize(labels.shape[::-1], Image.Resampling.NEAREST))
    contrast = 1 - image[..., 1] / white_point[1]
    masks = {
        "any": labels >= 0,
        "tissue": labels == TISSUE,
        "pale": (labels == TISSUE) & (ndimage.uniform_filter(contrast, 15) < 0.07),
        "dark": (labels == TISSUE) & (contrast > ndimage.uniform_filter(contrast, 41) + 0.25),
        "red": (labels == TISSUE) & (image[..., 0] > 1.4 * image[..., 2]),
        "dirt": (labels == BACKGROUND) & (contrast > 0.05),
        "fold": labels == FOLD,
        "pen": labels == PEN,
    }
    points: dict[str, Floats] = {}
    for kind, mask in masks.items():
        if len(indices := np.flatnonzero(mask)) > 100:
            selected = indices[:: 1 + len(indices) // _MAX_POINT_COUNT]
            points[kind] = np.column_stack(np.unravel_index(selected, labels.shape)) / labels.shape
    overview = LabeledImage(pyramid, record.mpp * record.overview.downsample, labels)
    return Slide(regions, white_point, overview, points)


def _make_unlabeled_slide(images: list[Bytes], mpp: float, white_point: Floats) -> Slide:
    """Label only the stained pixels, since a small image does not tell a gap from the background."""
    regions = []
    for pyramid in map(_make_pyramid, images):
        is_stained = (pyramid[2] < white_point * np.exp(-MIN_TISSUE_DENSITY)).any(axis=-1)
        regions.append(LabeledImage(pyramid, mpp, np.where(is_stained, TISSUE, UNLABELED).astype(np.uint8)))
    return Slide(regions, white_point)


def _estimate_white_point(images: list[Bytes]) -> Floats:
    """Return the median of the brightest unsaturated pixels. Given enough images, they are background."""
    pixels = np.concatenate([image[::3, ::3].reshape(-1, 3) for image in images])
    pixels = pixels[pixels.min(axis=1) < 255]
    brightest = np.percentile(pixels[:, 1], 99.5)
    return np.median(pixels[pixels[:, 1] >= 0.965 * brightest], axis=0).astype(np.float32)


def _extract_paired_ink(pair: Bytes) -> Floats:
    """Return the optical density of the ink, from one tissue without and with it, side by side."""
    clean, inked = (ndimage.uniform_filter(np.float32(half), (15, 15, 1)) for half in np.hsplit(pair, 2))
    return np.log((clean + 1) / (inked + 1)).clip(0)[::2, ::2]


def _extract_inks(slide: Slide) -> list[Floats]:
    """Return the optical density of each large pen mark that lies clear of tissue, at the labels' resolution."""
    assert slide.overview
    labels, inks = slide.overview.labels, []
    marks, _ = ndimage.label(labels == PEN)
    boxes = [
        (index, box) for index, box in enumerate(ndimage.find_objects(marks), 1) if marks[box].size > 5000
    ]
    image = boxes and np.asarray(Image.fromarray(slide.overview.pyramid[0]).resize(labels.shape[::-1]))
    for index, box in boxes:
        mark = ndimage.maximum_filter(marks[box] == index, 7)
        if np.mean(labels[box][mark] == TISSUE) < 0.03:
            density = np.log(slide.white_point / image[box].clip(1)).clip(0)
            inks.append((density * mark[..., None]).astype(np.float32))
    return inks


def sample_view(canvas: RandomCanvas, slide: Slide, mpp: float, *, alias: bool) -> tuple[Floats, Bytes]:
    """Return the transmittance and the labels of a random crop of `slide`, with `mpp` µm between samples.

    If `alias`, the samples are pixels of a finer level, as in a source without a pyramid.
    """
    image, center = canvas.choice(slide.regions), None
    if slide.overview and slide.points and mpp >= 0.7 * slide.overview.mpp:
        kind = sample_key(canvas.rng, {kind: _POINT_WEIGHTS[kind] for kind in slide.points})
        image, center = slide.overview, slide.points[kind][canvas.rng.integers(len(slide.points[kind]))]
    step = mpp / image.mpp
    level = int(np.clip(np.log2(step) + 0.01 - alias * canvas.uniform(1, 4), 0, _LEVEL_COUNT - 1))
    positions = []  # from 0 to 1, reflected at the image's edges
    for axis, (size, length) in enumerate(zip(canvas.shape, image.pyramid[0].shape, strict=False)):
        span = size * step / length
        start = canvas.rng.random() if center is None else center[axis] - span * canvas.uniform(0.15, 0.85)
        start = start * max(1 - span, 0) if center is None else np.clip(start, 0, max(1 - span, 0))
        position = 1 - np.abs((start + (np.arange(size) + 0.5) * step / length) % 2 - 1)
        positions.append(position[:: canvas.choice([1, -1])])

    def gather(array: NDArray[np.uint8]) -> Bytes:
        rows, columns = (
            (position * (size - 1e-3)).astype(np.intp)
            for position, size in zip(positions, array.shape, strict=False)
        )
        return array[rows[:, None], columns]

    pixels, labels = gather(image.pyramid[level]).astype(np.float32), gather(image.labels)
    if step < 0.9:  # interpolate the repeated samples
        pixels = ndimage.uniform_filter(pixels, (2, 2, 1))
    if canvas.shape[0] == canvas.shape[1] and canvas.bernoulli(0.5):
        pixels, labels = pixels.transpose(1, 0, 2), labels.T
    return np.ascontiguousarray(pixels / slide.white_point), np.ascontiguousarray(labels)
