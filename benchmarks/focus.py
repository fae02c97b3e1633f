"""How much sharp tissue is taken for blur, and how much blurred tissue is found.

    python benchmarks/focus.py DATA [CORPUS]

It reads images that the focus network was not trained on, and adds Gaussian blur and then JPEG compression.
Each value is the percentage of the tissue that is reported as blur.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageFilter

from isostain.io import open_slide, read_image
from isostain.network.training.corpus import iter_corpus
from isostain.simulation.scanner import compress_jpeg
from isostain.tissue.focus import find_blur
from isostain.tissue.sampling.sources import make_array_source

SIGMAS = 0, 0.7, 1.5, 2.5, 5  # µm


def add_blur(image, mpp, sigma):
    if not sigma:
        return image
    return compress_jpeg(np.asarray(Image.fromarray(image).filter(ImageFilter.GaussianBlur(sigma / mpp))), 80)


def threshold_tissue(image):
    """Use a fixed threshold, so that the results do not depend on the tissue mask's network."""
    return np.asarray(Image.fromarray(image).reduce(8)).min(axis=2) < 215


def print_row(name, fractions):
    print(f"| {name} | {' | '.join(f'{100 * fraction:.1f}' for fraction in fractions)} |", flush=True)


def score_images(images):
    """Return the fraction of the tissue in (image, mpp) pairs that is reported as blur, at each of `SIGMAS`."""
    tissue_count, blur_counts = 0, np.zeros(len(SIGMAS))
    for image, mpp in images:
        tissue = threshold_tissue(image)
        sources = [make_array_source(add_blur(image, mpp, sigma), mpp) for sigma in SIGMAS]
        tissue_count += tissue.sum()
        blur_counts += [np.count_nonzero(find_blur(source, tissue)) for source in sources]
    return blur_counts / tissue_count


def score_halves(path):
    """Blur the lower half of a slide, and return the fractions of `score_images` for both halves."""
    with open_slide(path) as slide:
        image, mpp = slide.read(0, 0, 0, slide.levels[0].width, slide.levels[0].height), slide.mpp
    tissue, fractions = threshold_tissue(image), []
    for sigma in SIGMAS:
        halves = image[: len(image) // 2], add_blur(image, mpp, sigma)[len(image) // 2 :]
        blur = find_blur(make_array_source(np.concatenate(halves), mpp), tissue)
        fractions.append(
            [
                half.mean(where=mask)
                for half, mask in zip(np.array_split(blur, 2), np.array_split(tissue, 2), strict=True)
            ]
        )
    return np.transpose(fractions)


def main(data, corpus=None):
    def read_images(pattern, mpp):
        return [(read_image(path)[..., :3], mpp) for path in sorted(data.glob(pattern))]

    image_sets = {
        "Nine slides, 0.5 µm/px": read_images("fields/score/*/[0-9]*", 0.5),
        "MoNuSeg, 0.25 µm/px": read_images("nuclei/monuseg/images/*", 0.25),
        "Mitoses from six sites, mirrored to 96 µm": [
            (np.pad(image, ((128, 128), (128, 128), (0, 0)), "symmetric"), mpp)
            for image, mpp in read_images("mitoses/*/*", 0.25)[::4]
        ],
        "Three scanners and a spectral reference, 1 µm/px": read_images("paired-scanners/*/*", 1.0),
    }
    if corpus:
        image_sets["Validation cases of the corpus"] = [
            (read_image(directory / region.path), slide.mpp * region.downsample)
            for directory, slide in iter_corpus(corpus, "validation")
            for region in slide.regions[::3]
            if slide.is_mpp_recorded
        ]
    print(f"| Reported as blur, % | Unchanged | {' | '.join(f'σ = {sigma} µm' for sigma in SIGMAS[1:])} |")
    print("|---" * (len(SIGMAS) + 1) + "|")
    for name, images in image_sets.items():
        print_row(name, score_images(images))
    sharp_half, blurred_half = score_halves(data / "slides/CMU-1-Small-Region.svs")
    print_row("A slide, in its blurred half", blurred_half)
    print_row("The same slide, in its sharp half", sharp_half)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
