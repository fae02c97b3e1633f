"""Time the nuclei segmenters on tiles, and `isostain nuclei` on a slide, with its peak memory.

    python benchmarks/nuclei.py DATA [--tiles 12] [--side 16384] [--scratch DIRECTORY]

Tiles are the first of DATA/nuclei/monuseg, at 0.25 µm/px, after one untimed call. The HistomicsTK row needs
histomicstk. The slide is a 40× JPEG mosaic of the lymph node images in DATA/train/camelyon17, all tissue and
dense with nuclei; its time includes Python's start. Needs Linux or macOS, for the peak memory.
"""

import argparse
import tempfile
import time
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path

import numpy as np
import tifffile
from meter import run_isostain
from scipy import ndimage
from skimage import color, filters

from isostain import segment_nuclei
from isostain.io import read_image
from isostain.nuclei.tiled_segmenter import SEGMENTERS

MPP, TILE = 0.25, 256


def detect_with_histomicstk(rgb):
    """Al-Kofahi's detector, for radii of 1.5 to 5 µm, within an Otsu mask of the hematoxylin."""
    from histomicstk.segmentation.nuclear import detect_nuclei_kofahi

    hematoxylin = color.rgb2hed(rgb)[..., 0]
    blurred = ndimage.gaussian_filter(hematoxylin, 2)
    return detect_nuclei_kofahi(
        im_nuclei_stain=255 - 255 * hematoxylin / hematoxylin.max(),
        im_nuclei_fgnd_mask=blurred > filters.threshold_otsu(blurred),
        min_radius=6,
        max_radius=20,
        min_nucleus_area=40,
        local_max_search_radius=10,
    )


def time_tiles(data, count):
    tiles = [read_image(path) for path in sorted(data.glob("nuclei/monuseg/images/*.png"))[:count]]
    runs = {"HistomicsTK": detect_with_histomicstk} if find_spec("histomicstk") else {}
    runs |= {f"`{method}`": partial(segment_nuclei, mpp=MPP, method=method) for method in SEGMENTERS}
    seconds = dict.fromkeys(runs, 0.0)
    for index, tile in enumerate([tiles[0], *tiles]):  # interleaved, so that all run under the same load
        for name, run in runs.items():
            start = time.perf_counter()
            run(tile)
            seconds[name] += (time.perf_counter() - start) * (index > 0)
    print("| Method | MP/s | Against HistomicsTK |\n|---|---|---|")
    for name, elapsed in seconds.items():
        ratio = f"{seconds['HistomicsTK'] / elapsed:.1f}×" if "HistomicsTK" in seconds else ""
        print(f"| {name} | {sum(tile[..., 0].size for tile in tiles) / elapsed / 1e6:.1f} | {ratio} |")


def write_mosaic(data, size, path):
    images = [read_image(file) for file in sorted(data.glob("train/camelyon17/*.jpg"))[:4]]
    span = len(images[0])
    tiles = (
        images[(y // span + x // span) % len(images)][y % span :, x % span :][:TILE, :TILE]
        for y, x in product(range(0, size, TILE), repeat=2)
    )
    tifffile.imwrite(
        path,
        tiles,
        shape=(size, size, 3),
        dtype=np.uint8,
        tile=(TILE, TILE),
        compression="jpeg",
        resolution=(1e4 / MPP, 1e4 / MPP),
        resolutionunit="centimeter",
    )


def time_slide(data, size, directory):
    write_mosaic(data, size, slide := directory / f"{size}.tiff")
    seconds, _, megabytes, stdout = run_isostain("nuclei", slide, "-o", directory / f"{size}")
    print(
        f"| {size}² | {stdout.split()[0]} | {seconds:.1f} | {size**2 / seconds / 1e6:.1f} | {megabytes:.0f} |"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--tiles", type=int, default=12)
    parser.add_argument("--side", type=int, default=16384)
    parser.add_argument("--scratch", type=Path)
    args = parser.parse_args()
    print("| Slide | Nuclei | Seconds | MP/s | Peak MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
        for length in (args.side // 4, args.side):
            time_slide(args.data, length, Path(scratch))
    print()
    time_tiles(args.data, args.tiles)
