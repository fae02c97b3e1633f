"""Time `isostain normalize` on slides, beside a plain copy, and measure its memory.

    python benchmarks/slides.py DATA [--side 32768] [--only NAME...] [--scratch DIRECTORY]

Slides are assembled from the images in DATA/train/camelyon17. The plain copy decodes each tile and
encodes it again, on all cores, in a running process; it builds no pyramid and writes nothing. The command's
time includes starting Python and measuring the slide. Needs Linux or macOS, for the peak memory.
"""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import product
from pathlib import Path

import imagecodecs
import numpy as np
import openslide
import tifffile
from meter import run_isostain

from isostain._shared.threads import count_workers
from isostain.io import open_slide

TILE, IMAGE_SIZE, MPP = 256, 2048, 0.5
LEICA = """<?xml version="1.0"?><scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection sizeX="75000000" sizeY="75000000"><image><creationDate>2020-01-01T00:00:00Z</creationDate>
<device model="Leica SCN400" version="1"/><pixels sizeX="{side}" sizeY="{side}">{levels}</pixels>
<view sizeX="{nm}" sizeY="{nm}" offsetX="0" offsetY="0"/><scanSettings>
<objectiveSettings><objective>20</objective></objectiveSettings><illuminationSettings>
<numericalAperture>0.4</numericalAperture><illuminationSource>brightfield</illuminationSource>
</illuminationSettings></scanSettings></image></collection></scn>"""
STEPS = (1, 4, 8)


def write_slide(path, images, side, compression):
    """A pyramid in which images repeat, so that each distinct tile is encoded once."""

    distinct = {id(image): image for image in images}

    @cache
    def encode_tile(image, step, top, left):
        tile = np.ascontiguousarray(distinct[image][::step, ::step][top : top + TILE, left : left + TILE])
        if compression == "jpeg2000":
            return imagecodecs.jpeg2k_encode(tile, 40, codecformat="j2k", reversible=False)
        return imagecodecs.jpeg8_encode(tile, 85)

    def iter_tiles(step):
        size = IMAGE_SIZE // step
        for y, x in product(range(0, side // step, TILE), repeat=2):
            yield encode_tile(
                id(images[(y // size * 37 + x // size) % len(images)]), step, y % size, x % size
            )

    description = None
    if path.suffix == ".scn":
        levels = (
            f'<dimension sizeX="{side // s}" sizeY="{side // s}" r="{i}" ifd="{i}"/>'
            for i, s in enumerate(STEPS)
        )
        description = LEICA.format(side=side, nm=int(side * MPP * 1000), levels="".join(levels))
    with tifffile.TiffWriter(path, bigtiff=True) as tiff:
        for step in STEPS:
            tiff.write(
                iter_tiles(step),
                shape=(side // step, side // step, 3),
                dtype=np.uint8,
                tile=(TILE, TILE),
                photometric="rgb",
                compression=compression,
                resolution=(1e4 / MPP / step,) * 2,
                resolutionunit="centimeter",
                subfiletype=int(step > 1),
                description=description if step == 1 else None,
                metadata=None,
            )


def time_copy(path, side):
    with tifffile.TiffFile(path) as tiff, ThreadPoolExecutor(count_workers(None)) as pool:
        page, scan = tiff.pages.first, openslide.OpenSlide(path) if path.suffix == ".scn" else None

        def copy_tile(index):
            if scan:
                origin = index % (side // TILE) * TILE, index // (side // TILE) * TILE
                tile = np.asarray(scan.read_region(origin, 0, (TILE, TILE)).convert("RGB"))
            else:
                data = os.pread(tiff.filehandle.fileno(), page.databytecounts[index], page.dataoffsets[index])
                tile = page.decode(data, index)[0][0]
            imagecodecs.jpeg8_encode(tile, 90, colorspace="rgb", outcolorspace="rgb")

        start = time.perf_counter()
        list(pool.map(copy_tile, range(len(page.dataoffsets))))
        return time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--side", type=int, default=32768, help=f"a multiple of {IMAGE_SIZE}")
    parser.add_argument("--only", nargs="+", metavar="NAME", help="rows to run")
    parser.add_argument("--scratch", type=Path, help="needs 1.5 bytes for each pixel")
    args = parser.parse_args()
    tissue = [imagecodecs.imread(path) for path in sorted((args.data / "train/camelyon17").glob("*.jpg"))]
    with open_slide(args.data / "slides/luna-at2-jp2k33003.svs") as scan:
        biopsy = tissue + [scan.read(0, 8192, 0, IMAGE_SIZE, IMAGE_SIZE)] * (
            9 * len(tissue)
        )  # background, with its noise
    cases = {  # name: fields, side, file, its compression, the command's options
        "tissue": (tissue, args.side, "in.tiff", "jpeg", []),
        "90% background": (biopsy, args.side, "in.tiff", "jpeg", []),
        "JPEG 2000": (tissue, 8192, "in.tiff", "jpeg2000", []),
        "OpenSlide": (tissue, 16384, "in.scn", "jpeg", []),
        "jpeg-small": (tissue, 16384, "in.tiff", "jpeg", ["--compression", "jpeg-small"]),
        "lossless": (tissue, 16384, "in.tiff", "jpeg", ["--compression", "lossless"]),
    }
    print("| Slide | Side | Seconds | × the copy | Peak MB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory(dir=args.scratch) as directory:
        output = Path(directory, "out.ome.tif")
        write_slide(Path(directory, "in.tiff"), tissue, 4096, "jpeg")
        run_isostain("normalize", Path(directory, "in.tiff"), "-o", output)  # compiles, on the first run ever
        for name in args.only or cases:
            images, side, file, compression, options = cases[name]
            output.unlink()
            write_slide(source := Path(directory, file), images, side, compression)
            copy = time_copy(source, side)
            seconds, _, peak, _ = run_isostain("normalize", source, "-o", output, *options)
            print(f"| {name} | {side} | {seconds:.1f} | {seconds / copy:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
