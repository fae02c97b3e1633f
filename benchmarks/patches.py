"""Time `isostain patches` and `SlidePatches` on a slide, beside OpenSlide and torchstain, and measure memory.

    python benchmarks/patches.py DATA [--slide FILE] [--only NAME...] [--workers N] [--scratch DIRECTORY]

The slide is a 32768² JPEG mosaic of DATA/train/camelyon17, or any other that has 0.5 µm pixels,
so that all rows read the same 224² patches of level 0, on as many cores. The baseline is
OpenSlide's `read_region`, then torchstain's Macenko on each patch; it is slow, so it gets a sample of the patches,
and is left out if torchstain is not installed. OpenSlide's rows read in isostain's order, which suits their cache
best, and keep nothing. The command's time includes starting Python, finding tissue, measuring and writing; a
loader's includes making the dataset and its workers. Then one loader reads 200 copies of the slide. Needs Linux.
"""

import argparse
import importlib.util
import multiprocessing
import resource
import shutil
import tempfile
import time
from contextlib import suppress
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import openslide
import torch
from meter import run_isostain
from slides import write_slide
from torch.utils.data import DataLoader, Dataset, RandomSampler

from isostain._shared.threads import count_workers
from isostain.io import read_image
from isostain.torch import SlidePatches

SIZE, BATCH = 224, 64
SAMPLE_COUNT = 3072  # patches, for the slow rows
COPIES = 200


def read_regions(path, macenko, coords):
    torch.set_num_threads(1)
    with openslide.OpenSlide(path) as slide:
        patches = (np.array(slide.read_region(xy, 0, (SIZE, SIZE)).convert("RGB")) for xy in coords.tolist())
        for patch in patches:
            if macenko:
                with suppress(RuntimeError, IndexError):  # it fails on a patch with little stain
                    macenko.normalize(torch.from_numpy(patch).permute(2, 0, 1), stains=False)


def time_openslide(path, coords, workers, normalize=False):
    macenko = None
    if normalize:
        from torchstain import normalizers

        macenko = normalizers.MacenkoNormalizer(backend="torch")
        coords = np.concatenate([part[: SAMPLE_COUNT // 48] for part in np.array_split(coords, 48)])
    with multiprocessing.get_context("fork").Pool(workers) as pool:
        pool.map(partial(read_regions, path, macenko), np.array_split(coords, 4 * workers), 1)
    return len(coords), ""


def time_command(path, coords, workers, output, *options):
    cost = run_isostain("patches", path, "-o", output, "--workers", workers, *options)
    return len(coords), round(cost.megabytes)


def time_loader(path, workers, shuffle=False):
    loader = DataLoader(SlidePatches(path), BATCH, shuffle, num_workers=workers)
    return sum(len(batch["image"]) for batch in loader), ""


class Regions(Dataset):
    def __init__(self, path, coords):
        self.slide, self.coords = openslide.OpenSlide(path), coords

    def __len__(self):
        return len(self.coords)

    def __getitem__(self, index):
        return np.array(self.slide.read_region(self.coords[index].tolist(), 0, (SIZE, SIZE)).convert("RGB"))


def time_openslide_loader(path, coords, workers):
    return sum(map(len, DataLoader(Regions(path, coords), BATCH, num_workers=workers))), ""


class MemoryReportingPatches(SlidePatches):
    """Each item also tells how much memory its worker has taken."""

    def __getitem__(self, index):
        return super().__getitem__(index) | {"peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def time_many_slides(path, directory, workers):
    """Links stand for the slides. They share one file of coordinates and one saved map, which spares measuring."""
    (cohort := directory / "cohort").mkdir()
    for number in range(COPIES):
        (cohort / f"{number:03}{path.suffix}").symlink_to(path.absolute())
        for suffix in (".h5", ".map.json"):
            (cohort / f"{number:03}{suffix}").symlink_to(directory / "coords" / (path.stem + suffix))
    print(f"\n| {COPIES} slides | Patches/s | A worker's peak MB after 1 batch | At half | At the end |")
    print("|---|---|---|---|---|")
    for name, max_open in ("in order", 32), ("shuffled", 32), ("shuffled, all open", COPIES):
        dataset = MemoryReportingPatches(cohort, coords=cohort, maps=cohort, max_open=max_open)
        starts = np.cumsum([0, *dataset.counts[:-1]])
        order = (starts[:, None] + np.arange(min(BATCH, dataset.counts[0]))).ravel().tolist()
        sampler = order if name == "in order" else RandomSampler(dataset, True, SAMPLE_COUNT)
        start = time.perf_counter()
        peaks = [
            batch["peak"].max() for batch in DataLoader(dataset, BATCH, sampler=sampler, num_workers=workers)
        ]
        rate = len(sampler) / (time.perf_counter() - start)
        print(
            f"| {name} | {rate:.0f} | {peaks[0]:.0f} | {max(peaks[: len(peaks) // 2]):.0f} | {max(peaks):.0f} |"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--slide", type=Path)
    parser.add_argument("--only", nargs="+", metavar="NAME", help="rows to run; the last table is 'many'")
    parser.add_argument("--workers", type=int, default=count_workers(None))
    parser.add_argument("--scratch", type=Path, help="needs 3 bytes for each pixel of tissue")
    args = parser.parse_args()
    path, workers = args.slide, args.workers
    with tempfile.TemporaryDirectory(dir=args.scratch) as temporary:
        directory = Path(temporary)
        if path is None:
            images = [read_image(one) for one in sorted(args.data.glob("train/camelyon17/*.jpg"))]
            write_slide(path := directory / "mosaic.tiff", images, 32768, "jpeg")
        run_isostain(
            "patches", path, "-o", directory / "coords", "--coords-only", "--save-maps"
        )  # also compiles
        with h5py.File(directory / "coords" / f"{path.stem}.h5") as file:
            coords = file["coords"][:]
        SlidePatches(path)[0]  # compiles, and loads the networks
        cases = {
            "baseline": partial(time_openslide, path, coords, workers, normalize=True),
            "read_region": partial(time_openslide, path, coords, workers),
            "patches": partial(time_command, path, coords, workers, directory / "out"),
            "patches-tar-jpg": partial(
                time_command, path, coords, workers, directory / "out", "--format", "tar-jpg"
            ),
            "read_region-loader": partial(time_openslide_loader, path, coords, workers),
            "loader": partial(time_loader, path, workers),
            "read_region-shuffled": partial(
                time_openslide, path, np.random.default_rng(0).permutation(coords)[:SAMPLE_COUNT], workers
            ),
            "loader-shuffled": partial(time_loader, path, workers, shuffle=True),
        }
        if not importlib.util.find_spec("torchstain"):
            del cases["baseline"]
        print(f"{len(coords):,} patches on {workers} cores\n")
        print("| Reader | Patches a second | Peak MB |\n|---|---|---|")
        for name in (name for name in cases if name in (args.only or cases)):
            start = time.perf_counter()
            count, peak = cases[name]()
            print(f"| {name} | {count / (time.perf_counter() - start):,.0f} | {peak} |", flush=True)
            shutil.rmtree(directory / "out", ignore_errors=True)
        if "many" in (args.only or ["many"]):
            time_many_slides(path, directory, workers)


if __name__ == "__main__":
    main()
