"""Derive the two thresholds that are applied to the screening network's output.

    python scripts/derive_tissue_thresholds.py DATA

Rounded down, they are the background noise density in tissue/screening.py, and the minimum stain probability in
tissue/stain_type.py.
"""

import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
from scipy import ndimage

from isostain.color.density import to_density
from isostain.errors import UnmeasurableError
from isostain.network.training.datasets import iter_slide_files, read_rgb
from isostain.simulation import Laboratory
from isostain.tissue.classes import BACKGROUND
from isostain.tissue.sampling import sample_tissue
from isostain.tissue.sampling.overviews import screen_source
from isostain.tissue.sampling.sources import make_array_source

TILE_SIZE = 224
TILES_PER_IMAGE = 24


def main(data_directory):
    densities, probabilities, rng = [], [], np.random.default_rng(0)
    for image in (read_rgb(path) for slide in iter_slide_files(data_directory) for path in slide.paths):
        (screened,) = screen_source(make_array_source(image))
        white_point = screened.screening.white
        background = ndimage.binary_erosion(screened.get_pixel_classes() == BACKGROUND, iterations=4)
        densities.append(to_density(screened.overview.pixels[background], white_point).max(axis=1))
        for _ in range(TILES_PER_IMAGE):
            y, x = (rng.integers(length - TILE_SIZE + 1) for length in image.shape[:2])
            transmittance = (image[y : y + TILE_SIZE, x : x + TILE_SIZE] / white_point).astype(np.float32)
            if (transmittance[..., 1] < 0.85).mean() > 0.3:
                tile = Laboratory.random(rng, 0.7).scan(transmittance)
                with suppress(UnmeasurableError):
                    probabilities.append(sample_tissue([tile]).stain_probabilities[0])
    max_density, min_probability = (
        np.percentile(np.concatenate(densities), 99.5),
        np.percentile(probabilities, 0.1),
    )
    print(f"99.5% of the background has an optical density under {max_density:.3f}")
    print(
        f"99.9% of {len(probabilities):,} restained tiles have a probability of H&E over {min_probability:.3f}"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
