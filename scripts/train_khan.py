"""Train the classifier of the `khan` method, and write it into the package.

    python scripts/train_khan.py DATA

It uses pseudo-labels: hematoxylin is what `segment_nuclei` finds, background is nearly transparent, and
eosin is the other tissue away from nuclei. docs/classical-methods.md credits the images.
"""

import sys
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image
from scipy import ndimage
from scipy.special import expit

from isostain import io, methods
from isostain.color.density import compute_masked_density
from isostain.color.stains import MACENKO_VECTORS
from isostain.color.statistics import subsample_columns
from isostain.methods.khan_classifier import Classifier, compute_palette_histogram, compute_rbf_kernel
from isostain.nuclei.segment import segment_nuclei
from isostain.simulation import Laboratory, Variation
from isostain.tissue.sampling.overviews import estimate_white_point
from isostain.tissue.screening import find_stained_pixels

DIRECTORY_MPP = {"labs": 0.25, "train/brecahad": 0.25, "train/camelyon17": 0.5}
CROP_SIZE = 768
MAX_BACKGROUND_DENSITY = 0.15  # mean optical density
STAININGS_PER_IMAGE = 8
PIXELS_PER_CLASS = 8  # in each staining
CANDIDATE_COUNT = 150
KERNEL_WIDTH = 0.3
DESCRIPTOR_STD = 0.1  # relative to colors from 0 to 1
VARIATION = Variation(
    vectors=MACENKO_VECTORS,
    vector_std=0.15 * MACENKO_VECTORS,
    stain_strength_std=0.17,
    strength_bias=(0.1, 0.1),
    strength_std=0.3,
)


def label_pixels(path, mpp):
    """Return (4, n) for a subsample of the tissue: optical density, then the stain index, or -1 near a nuclear edge."""
    rgb = np.ascontiguousarray(io.read_image(path)[:CROP_SIZE, :CROP_SIZE, :3])
    white_point = estimate_white_point([rgb])
    tissue = find_stained_pixels(rgb, white_point)
    density = compute_masked_density(rgb, tissue, white_point)
    nuclei = segment_nuclei(rgb, mpp=mpp).mask
    inside = ndimage.binary_erosion(nuclei, iterations=round(0.5 / mpp))[tissue]
    outside = ~ndimage.binary_dilation(nuclei, iterations=round(1 / mpp))[tissue]
    return subsample_columns(
        np.vstack([density, np.select([inside, outside], [0, 1], -1)]).astype(np.float32)
    )


def restain_pixels(labeled, rng):
    """Return the colors and classes under a random staining, as the training images vary too little."""
    density = Laboratory.random(rng, variation=VARIATION).restain(labeled[:3].T).T
    is_background = density.mean(axis=0) < MAX_BACKGROUND_DENSITY
    return np.exp(-density), np.where(is_background, 2, labeled[3]).astype(int)


def make_octree_palette(colors):
    levels = np.rint(255 * colors.T.clip(0, 1)).astype(np.uint8)
    image = Image.fromarray(levels[None]).quantize(256, Image.Quantize.FASTOCTREE)
    return np.unique(np.reshape(image.getpalette(), (-1, 3)), axis=0) / 255


def fit_relevance_weights(design, targets):
    """Tipping's (2001) sparse Bayesian logistic regression. `design` is (pixels, functions)."""
    weights, precisions = np.zeros(design.shape[1]), np.full(design.shape[1], 0.1)
    for _ in range(300):
        is_active = precisions < 1e4
        weights[~is_active] = 0
        active_design = design[:, is_active]
        for _ in range(2):  # Newton steps toward the posterior mode
            probability = expit(active_design @ weights[is_active])
            covariance = np.linalg.inv(
                (active_design.T * probability * (1 - probability)) @ active_design
                + np.diag(precisions[is_active])
            )
            weights[is_active] += covariance @ (
                active_design.T @ (targets - probability) - precisions[is_active] * weights[is_active]
            )
        determined = 1 - precisions[is_active] * covariance.diagonal()
        precisions[is_active] = np.maximum(determined / weights[is_active] ** 2, 1e-3)
    return weights


def main(data_directory):
    rng = np.random.default_rng(0)
    paths = [
        (path, mpp)
        for directory, mpp in DIRECTORY_MPP.items()
        for path, _ in io.find_inputs([data_directory / directory])
    ]
    labeled = [label_pixels(path, mpp) for path, mpp in paths]
    images = [restain_pixels(pixels, rng) for pixels in labeled for _ in range(STAININGS_PER_IMAGE)]
    palette = make_octree_palette(np.hstack([rng.choice(colors, 500, axis=1) for colors, _ in images]))
    histograms = np.array([compute_palette_histogram(colors, palette) for colors, _ in images])
    loadings = np.linalg.svd(histograms - histograms.mean(axis=0), full_matrices=False)[2][0]
    loadings *= DESCRIPTOR_STD / (histograms @ loadings).std()
    descriptors = histograms @ loadings

    selections = [
        np.concatenate(
            [rng.permutation(np.flatnonzero(classes == index))[:PIXELS_PER_CLASS] for index in range(3)]
        )
        for _, classes in images
    ]
    subsamples = [
        (colors[:, indices], descriptor)
        for (colors, _), indices, descriptor in zip(images, selections, descriptors, strict=True)
    ]
    targets = np.concatenate(
        [classes[indices] for (_, classes), indices in zip(images, selections, strict=True)]
    )
    features = np.hstack(
        [np.vstack([colors, np.full(colors.shape[1], descriptor)]) for colors, descriptor in subsamples]
    )
    centers = rng.choice(features.T, CANDIDATE_COUNT, replace=False)
    design = np.hstack(
        [compute_rbf_kernel(colors, descriptor, centers, KERNEL_WIDTH) for colors, descriptor in subsamples]
    ).T
    design = np.column_stack([np.ones(len(design)), design])
    weights = np.column_stack([fit_relevance_weights(design, targets == index) for index in range(3)])

    relevant = weights[1:].any(axis=1)
    tables = palette, loadings, np.array(KERNEL_WIDTH), centers[relevant], weights[1:][relevant], weights[0]
    classifier = Classifier(*(table.round(5).tolist() for table in tables))
    Path(methods.__file__).with_name("khan.json").write_bytes(msgspec.json.encode(classifier) + b"\n")
    agreement = np.mean((design @ weights).argmax(axis=1) == targets)
    print(f"{len(paths)} images, {len(palette)} colors, {relevant.sum()} relevance vectors")
    print(f"agrees with {agreement:.1%} of its {len(targets)} training labels")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
