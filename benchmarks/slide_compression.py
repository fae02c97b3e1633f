"""What each compression of a slide loses, and its size.

    python benchmarks/slide_compression.py DATA

PSNR is against the lossless output, over the images of DATA/fields/score.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np

from isostain import normalize_slide
from isostain.io import open_slide

NAMES = ("lossless", "jpeg", "jpeg-small")


def write_and_reopen(source, output, compression):
    normalize_slide(source, output, compression=compression, mpp=0.5, overwrite=True)
    with open_slide(output) as slide:
        return slide.read(0, 0, 0, slide.levels[0].width, slide.levels[0].height), output.stat().st_size


if __name__ == "__main__":
    errors, sizes = [], []
    with tempfile.TemporaryDirectory() as scratch:
        for path in sorted(Path(sys.argv[1]).glob("fields/score/*/[0-9]*")):
            images, size = zip(
                *(write_and_reopen(path, Path(scratch, "out.ome.tif"), name) for name in NAMES), strict=True
            )
            errors.append([np.mean((image - images[0].astype(float)) ** 2) for image in images[1:]])
            sizes.append(size)
    psnr, sizes = 10 * np.log10(255**2 / np.array(errors)), np.sum(sizes, axis=0)
    losses = ["exact", *(f"{np.median(values):.0f}; {values.min():.0f}" for values in psnr.T)]
    print("| Compression | PSNR in dB: median; worst | Size |\n|---|---|---|")
    for name, loss, size in zip(NAMES, losses, sizes / sizes[1], strict=True):
        print(f"| `{name}` | {loss} | {size:.1f} |")
