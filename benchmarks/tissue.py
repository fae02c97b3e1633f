"""How well the tissue mask agrees with the teacher's labels, on the corpus slides that it was not trained on.

    python benchmarks/tissue.py DATA

It reads the overviews of DATA/corpus at half their resolution. Each slide has the same weight.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image

from isostain import find_tissue
from isostain.network.training.corpus import iter_corpus
from isostain.tissue.classes import BACKGROUND, FOLD, PEN, TISSUE

CLASSES = {"Background": BACKGROUND, "Tissue": TISSUE, "Fold": FOLD, "Pen": PEN}
Image.MAX_IMAGE_PIXELS = None


def main(data):
    confusion = np.zeros((256, 6))
    for directory, slide in iter_corpus(data / "corpus", "validation"):
        overview = np.asarray(Image.open(directory / slide.overview.path).reduce(2))
        classes = find_tissue(overview, mpp=2 * slide.mpp * slide.overview.downsample).kinds
        labels = Image.open(directory / "labels.png").resize(classes.shape[::-1], Image.Resampling.NEAREST)
        np.add.at(confusion, (np.asarray(labels), classes), 1 / classes.size)
    print(f"| Label; % found as | {' | '.join(CLASSES)} |\n|---|---|---|---|---|")
    for name, label in list(CLASSES.items())[:3]:  # these slides have almost no pen
        percentages = 100 * confusion[label, list(CLASSES.values())] / confusion[label].sum()
        print(f"| {name} | {' | '.join(f'{value:.2f}' for value in percentages)} |")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
