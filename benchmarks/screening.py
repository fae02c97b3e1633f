"""How often H&E is normalized, and how often anything else is taken for it.

    python benchmarks/screening.py DATA

It reads the slides that the screening was not trained on: DATA/fields/score, some of DATA/stains, and
the first eight regions with tissue of each validation slide in DATA/corpus.
"""

import sys
from itertools import islice
from pathlib import Path

import numpy as np

from isostain import Normalizer
from isostain.io import read_image
from isostain.network.training.corpus import iter_corpus
from isostain.network.training.datasets import HELD_OUT_SLIDES
from isostain.simulation import Laboratory

TILE_SIZE = 224


def cut_tissue_tiles(image):
    indices = np.ndindex(len(image) // TILE_SIZE, image.shape[1] // TILE_SIZE)
    tiles = (image[y * TILE_SIZE :, x * TILE_SIZE :][:TILE_SIZE, :TILE_SIZE] for y, x in indices)
    return [tile for tile in tiles if (tile[..., 1] < 205).mean() > 0.3]


def read_validation_regions(data, stains):
    images = []
    for directory, slide in iter_corpus(data / "corpus", "validation"):
        if slide.stain in stains:
            regions = (read_image(directory / region.path) for region in slide.regions)
            images += islice(filter(cut_tissue_tiles, regions), 8)
    return images


def main(data):
    rng, normalizer = np.random.default_rng(0), Normalizer("reinhard")
    h_and_e = [read_image(path) for path in sorted(data.glob("fields/score/*/*"))]
    h_and_e += read_validation_regions(data, ["H&E"])
    image_sets = {
        "H&E": h_and_e,
        "H&E, restained at random": [
            Laboratory.random(rng).scan(image / np.float32(243)) for image in h_and_e
        ],
        "H&E with red and blue swapped": [image[..., ::-1] for image in h_and_e],
        "DAB and GMS": read_validation_regions(data, ["DAB", "green"])
        + [
            read_image(path)
            for path in sorted(data.glob("stains/*/*/*"))
            if path.parent.name in HELD_OUT_SLIDES
        ],
        "Cytology (two slides)": read_validation_regions(data, ["smear"]),
        "PAS (one slide)": read_validation_regions(data, ["PAS"]),
    }
    print("| Normalized as H&E | Images | Tiles of 224² |\n|---|---|---|")
    for name, images in image_sets.items():
        cells = []
        for samples in (images, [tile for image in images for tile in cut_tissue_tiles(image)]):
            cells.append(
                f"{sum(normalizer.mapping(sample).status.measured for sample in samples)} of {len(samples)}"
            )
        print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
