"""The public images that the shipped networks are trained on. docs/model-card.md credits them."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from isostain.color.pixels import Bytes


class Dataset(NamedTuple):
    pattern: str  #: a glob, relative to the data directory
    mpp: float
    get_slide_name: Callable[[Path], str] = lambda path: path.stem
    stride: int = 1  #: subsamples a set whose images overlap, or would outnumber the others


class SlideFiles(NamedTuple):
    dataset: str
    name: str
    mpp: float
    paths: list[Path]


H_AND_E_DATASETS = {
    "atlas": Dataset("fields/train/*/[0-9]*", 0.5, lambda path: path.parent.name),
    "camelyon": Dataset("train/camelyon17/*", 0.5, lambda path: path.stem[:11]),
    "oral": Dataset("train/oral/1009009*", 0.5, lambda _: "1009009"),
    "oscc": Dataset("train/oral/OSCC*", 0.25),
    "brecahad": Dataset("train/brecahad/*", 0.25, stride=2),
    "labs": Dataset("labs/*/hag*", 0.25),
    "consep": Dataset("nuclei/consep-train/images/*", 0.25),
    "tnbc": Dataset("nuclei/tnbc/images/*", 0.25, lambda path: path.stem[:2]),
    "nuinsseg": Dataset("nuclei/nuinsseg/images/*", 0.33, lambda path: path.stem.rpartition("_")[0], 2),
}
HELD_OUT_SLIDES = {
    "metaplasia_trypsin",
    "her2-cish_cish",
}
"""Slides of other stains, outside the corpus, that are kept for scoring the screening network."""
_SLIDE_MPP = {
    "chorioamnionitis": 1.0,
    "kidneyoncocytoma": 1.0,
}  # scanned at 10×, unlike the rest of their set


def iter_slide_files(
    data_directory: Path, datasets: Mapping[str, Dataset] = H_AND_E_DATASETS
) -> Iterator[SlideFiles]:
    """Yield the image files of `datasets`, grouped by slide."""
    for dataset_name, dataset in datasets.items():
        paths_by_slide = defaultdict(list)
        for path in sorted(data_directory.glob(dataset.pattern))[:: dataset.stride]:
            paths_by_slide[dataset.get_slide_name(path)].append(path)
        for name, paths in paths_by_slide.items():
            yield SlideFiles(dataset_name, name, _SLIDE_MPP.get(name, dataset.mpp), paths)


def read_rgb(path: Path) -> Bytes:
    """Read an image as 8-bit RGB."""
    with Image.open(path) as image:
        return np.array(image.convert("RGB"))
