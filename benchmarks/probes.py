"""Does normalizing help a model at a site that it has not seen? The probes of `isostain evaluate --labels`.

    python benchmarks/probes.py DATA [--methods dcgmm,macenko,reinhard]

DATA/mitoses/SITE/SLIDE_N.jpg are 128² patches at 0.25 µm/px, each centerd on a mitosis. The task is to tell the
42² around the mitosis from the 42² in one of the patch's corners. Both are normalized with the whole patch in
view, and enlarged to 84² for DINOv2-small. Needs the `probe` extra.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

from isostain import Normalizer
from isostain.evaluation import Encoder, find_cases
from isostain.evaluation.preprocessing import make_preprocessings
from isostain.evaluation.probes import probe_cohort
from isostain.io import find_inputs, read_image, write_image

PATCH, CROP = 128, 42
MARGIN = (PATCH - CROP) // 2


def label_tiles(patches: Path, directory: Path) -> None:
    """The other class is the same patch, rolled until a corner lies at its center; so only the center tells."""
    rng = np.random.default_rng(0)
    for path, name in find_inputs([patches]):
        patch = read_image(path)
        rolled = np.roll(patch, rng.choice([-MARGIN, MARGIN], 2), axis=(0, 1))
        for label, tile in (("mitosis", patch), ("other", rolled)):
            write_image(directory / name.parent / label / f"{name.stem}.bmp", tile)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--methods", default="dcgmm,macenko,reinhard")
    parser.add_argument("--dtype", default="bfloat16", help="float32 is faster on processors that lack it")
    options = parser.parse_args()
    encoder = Encoder("facebook/dinov2-small", size=2 * CROP, dtype=options.dtype)

    def dinov2_small(tiles: np.ndarray) -> np.ndarray:
        return encoder(tiles[:, MARGIN:-MARGIN, MARGIN:-MARGIN])

    with tempfile.TemporaryDirectory() as scratch:
        label_tiles(options.data / "mitoses", Path(scratch))
        cases = find_cases(scratch, mpp=0.25, slides=r"(\d+)_")
        preprocessings = make_preprocessings(
            cases, list(map(Normalizer, options.methods.split(","))), by_slide=True
        )
        probes = probe_cohort(cases, preprocessings, dinov2_small)
    print(probes.description)

    def format_accuracy(method: str, measure: str) -> str:
        accuracy, (_, low, high) = (
            probes.estimate_accuracy(method, measure).value,
            probes.estimate_gain(method, measure),
        )
        return f"{100 * accuracy:.1f}" + (
            "" if method == "original" else f" ({100 * low:+.1f}…{100 * high:+.1f})"
        )

    rows = [
        [method, *(format_accuracy(method, measure) for measure in probes.measures)]
        for method in probes.methods
    ]
    print("| Method | Held-out site | Trained at one | Site guessed |\n|---|---|---|---|")
    for row in rows:
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
