"""Time `isostain normalize` on directories of tiles and on Dask, and measure its memory.

    python benchmarks/cohort.py DATA [--tiles 10000] [--large 100000] [--only NAME...] [--scratch DIRECTORY]

Tiles are 256² JPEGs cut from the images in DATA/train/camelyon17, in ten directories. The plain copy reads, decodes,
encodes and writes each, on all cores, in a running process. Every other time is of a whole command, with
Python's start. The torchstain row needs torchstain. Needs Linux or macOS, for the peak memory.
"""

import argparse
import os
import shutil
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import imagecodecs
import numpy as np
import tifffile
from meter import run_isostain, run_python

from isostain._shared.threads import count_workers
from isostain.io.codecs.images import JPEG_QUALITY

TILE_SIZE, DISTINCT_TILE_COUNT, DIRECTORY_COUNT = 256, 100, 10
TORCHSTAIN = f"""
import multiprocessing, pathlib, sys
import imagecodecs, torch, torchstain

torch.set_num_threads(1)
source, out, template = map(pathlib.Path, sys.argv[1:])
read = lambda path: torch.from_numpy(imagecodecs.jpeg8_decode(path.read_bytes())).permute(2, 0, 1).contiguous()
normalizer = torchstain.normalizers.MacenkoNormalizer(backend="torch")
normalizer.fit(read(template))

def normalize_file(path):
    image = read(path)
    try:
        pixels = normalizer.normalize(image, stains=False)[0].to(torch.uint8)
    except Exception:  # background
        pixels = image.permute(1, 2, 0)
    target = out / path.relative_to(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(imagecodecs.jpeg8_encode(pixels.contiguous().numpy(), {JPEG_QUALITY}, subsampling="444"))

with multiprocessing.get_context("fork").Pool({count_workers(None)}) as pool:
    pool.map(normalize_file, list(source.rglob("*.jpg")), 32)
"""


def make_tiles(directory, images, count):
    """Most are links to a few files, to spare the disk."""
    rng = np.random.default_rng(0)
    for index in range(count):
        slide, number = index % DIRECTORY_COUNT, index // DIRECTORY_COUNT
        path = directory / f"slide{slide}" / f"tile{number:06}.jpg"
        path.parent.mkdir(parents=True, exist_ok=True)
        if number < DISTINCT_TILE_COUNT:
            y, x = rng.integers(len(images[slide]) - TILE_SIZE, size=2)
            path.write_bytes(
                imagecodecs.jpeg8_encode(images[slide][y : y + TILE_SIZE, x : x + TILE_SIZE].copy(), 90)
            )
        else:
            os.link(path.with_name(f"tile{number % DISTINCT_TILE_COUNT:06}.jpg"), path)
    return directory


def time_plain_copy(source, out):
    def copy_directory(directory):
        (out / directory.name).mkdir(parents=True)
        for path in directory.iterdir():
            pixels = imagecodecs.jpeg8_decode(path.read_bytes())
            data = imagecodecs.jpeg8_encode(pixels, JPEG_QUALITY, subsampling="444")
            (out / directory.name / path.name).write_bytes(data)

    start = time.perf_counter()
    with ThreadPoolExecutor(count_workers(None)) as pool:
        list(pool.map(copy_directory, source.iterdir()))
    return time.perf_counter() - start


def run_normalize(*arguments):
    return run_isostain("normalize", *arguments, "--keep-unnormalized")


def print_row(job, seconds, megabytes=None, comparison=""):
    print(f"| {job} | {seconds:.2f} | {f'{megabytes:.0f}' if megabytes else ''} | {comparison} |", flush=True)


def time_grouped(scratch, images, options):
    previous_seconds = None
    for count in filter(None, (options.tiles, options.large)):
        tiles, out = make_tiles(scratch / str(count), images, count), scratch / "out"
        if previous_seconds is None:
            copy_seconds = time_plain_copy(tiles, out)
            print_row(f"{count:,} tiles, plain copy", copy_seconds)
            shutil.rmtree(out)
        command = tiles, "-o", out, "--group-by", "folder"
        seconds, _, memory, _ = run_normalize(*command)
        ratio = (
            f"{seconds / previous_seconds:.1f}× the smaller run"
            if previous_seconds
            else f"{seconds / copy_seconds:.2f}× the copy"
        )
        print_row(f"{count:,} tiles, `--group-by folder`", seconds, memory, ratio)
        if previous_seconds is None:
            resume_seconds, _, memory, _ = run_normalize(*command)
            print_row("The same, when finished", resume_seconds, memory)
        previous_seconds = seconds
        shutil.rmtree(out)


def time_separate(scratch, images, options):
    tiles = make_tiles(scratch / "tiles", images, options.tiles)
    template, peer = tiles / "slide0" / "tile000000.jpg", None
    if find_spec("torchstain"):
        peer, _, memory, _ = run_python("-c", TORCHSTAIN, tiles, scratch / "torchstain", template)
        print_row(f"{options.tiles:,} separate tiles, torchstain on all cores", peer, memory)
    for method in ("macenko", "dcgmm"):
        seconds, _, memory, _ = run_normalize(
            tiles, "-o", scratch / method, "--method", method, "--template", template
        )
        ratio = f"{peer / seconds:.1f}× as fast" if peer else ""
        print_row(f"{options.tiles:,} separate tiles, `{method}`", seconds, memory, ratio)


def time_dask(scratch, images, options):
    from distributed import LocalCluster

    slides, slide_size = scratch / "slides", 16384
    slides.mkdir()
    tile = [
        imagecodecs.jpeg8_encode(images[0][y : y + TILE_SIZE, :TILE_SIZE].copy(), 85)
        for y in range(0, 2048, TILE_SIZE)
    ]
    for index in range(4):
        tifffile.imwrite(
            slides / f"{index}.tif",
            (tile[i % len(tile)] for i in range((slide_size // TILE_SIZE) ** 2)),
            shape=(slide_size, slide_size, 3),
            dtype=np.uint8,
            tile=(TILE_SIZE, TILE_SIZE),
            compression="jpeg",
        )
    run_normalize(slides / "0.tif", "-o", scratch / "warm")
    local, _, memory, _ = run_normalize(slides, "-o", scratch / "local", "--workers", 2)
    print_row(f"4 slides of {slide_size}², two threads", local, memory)
    with LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as cluster:
        for state in ("fresh", "warm"):  # a fresh worker has yet to import isostain
            seconds, *_ = run_normalize(
                slides, "-o", scratch / state, "--scheduler", cluster.scheduler_address
            )
            ratio = f"{seconds / local:.2f}× the local run"
            print_row(f"4 slides of {slide_size}², two {state} Dask workers", seconds, None, ratio)


def main():
    parts = {"grouped": time_grouped, "separate": time_separate, "dask": time_dask}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path)
    parser.add_argument("--tiles", type=int, default=10_000)
    parser.add_argument("--large", type=int, default=0, help="also run this many tiles, such as 100000")
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    parser.add_argument("--scratch", type=Path)
    options = parser.parse_args()
    paths = sorted(path for path in (options.data / "train/camelyon17").rglob("*") if path.is_file())
    images = [imagecodecs.imread(path)[..., :3] for path in paths[:DIRECTORY_COUNT]]
    print("| Job | Seconds | Peak MB | Comparison |\n|---|---|---|---|")
    for name in options.only:
        with tempfile.TemporaryDirectory(dir=options.scratch) as directory:
            scratch = Path(directory)
            for method in ("macenko", "dcgmm"):  # compile the kernels
                run_normalize(paths[0], "-o", scratch / f"{method}.jpg", "--method", method)
            parts[name](scratch, images, options)


if __name__ == "__main__":
    main()
